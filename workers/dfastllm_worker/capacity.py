"""How much a worker may claim: only what it can start soon, so that others get the rest."""

import math
import time
from collections import deque
from collections.abc import Collection

from dfastllm.broker.leases import Room
from dfastllm.engine.request import Request
from dfastllm.engine.scheduler import Scheduler

_SOON_SECONDS = 0.05


class Capacity:
    """The scheduler's free room, plus a reserve for the requests that will probably end very soon.

    The reserve lets a freed place be filled in the very next step, not a round trip later. This
    is only an estimate: the scheduler decides, and evicts what was claimed in excess.
    """

    def __init__(self, scheduler: Scheduler[Request], most_urgent: int) -> None:
        self._scheduler = scheduler
        self._most_urgent = most_urgent
        self._finish_times: deque[float] = deque(maxlen=scheduler.max_batch_size)
        self.step_seconds = 0.0

    def note_finished(self) -> None:
        """Count a request that has just ended."""
        self._finish_times.append(time.monotonic())

    def room(self, held: Collection[Request]) -> Room | None:
        """Return what to ask for. A full worker takes what would displace its least urgent."""
        scheduler, reserve = self._scheduler, self._reserve()
        blocked, fitting = scheduler.blocked_priority, 1
        if blocked is None:
            free = scheduler.max_tokens - scheduler.tokens_promised
            fitting = math.ceil(free / max(1, scheduler.mean_tokens))
        places = min(scheduler.max_batch_size, len(scheduler.running) + max(0, fitting))
        if (limit := places + reserve - len(held)) > 0:
            # One more: a request that does not fit yet must be here to reserve its room.
            scheduler.max_waiting = reserve + 1
            return Room(limit, is_idle=not held)

        least_urgent = max((r.priority for r in held if not r.starved), default=0)
        least_urgent = least_urgent if blocked is None else min(least_urgent, blocked)
        staying = sum(r.priority < least_urgent or r.starved for r in held)
        limit = min(scheduler.max_batch_size, len(held)) - staying
        if least_urgent > self._most_urgent and limit > 0:
            return Room(limit, displacing=least_urgent)
        return None

    def _reserve(self) -> int:
        since = time.monotonic() - max(_SOON_SECONDS, self.step_seconds)
        while self._finish_times and self._finish_times[0] < since:
            self._finish_times.popleft()
        return len(self._finish_times)
