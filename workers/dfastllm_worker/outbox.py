"""What a worker has yet to write to Redis."""

import math
import time

from dfastllm.broker.leases import Write
from dfastllm.broker.requests import MAX_CALL_BYTES
from dfastllm_worker.attempt import Attempt


class Outbox:
    """While a write waits or is in flight, later updates merge into the next.

    Attributes:
        due_at: When the most pressing write must go, by `time.monotonic`.
    """

    def __init__(self) -> None:
        self._waiting: dict[Attempt, None] = {}
        self.due_at = math.inf

    @property
    def has_last_write(self) -> bool:
        """Whether an attempt is about to leave the worker."""
        return any(attempt.is_over for attempt in self._waiting)

    def post(self, attempt: Attempt, within_seconds: float = 0) -> None:
        """Have an attempt's updates written."""
        self._waiting[attempt] = None
        self.due_at = min(self.due_at, time.monotonic() + within_seconds)

    def discard(self, attempt: Attempt) -> None:
        """Write nothing more for an attempt."""
        self._waiting.pop(attempt, None)

    def take(self) -> dict[Attempt, Write]:
        """Return a call's worth of writes, due or not."""
        writes, size = {}, 0
        while self._waiting and size < MAX_CALL_BYTES:
            self.discard(attempt := next(iter(self._waiting)))
            writes[attempt] = attempt.take_write()
            size += writes[attempt].size
        self.due_at = 0 if self._waiting else math.inf
        return writes
