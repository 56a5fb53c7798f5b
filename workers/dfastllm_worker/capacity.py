"""How much a worker may claim: only what it can start soon, so that others get the rest."""

import math
import time
from collections import deque
from collections.abc import Collection

from dfastllm.broker.leases import Room
from dfastllm.engine.request import Request
from dfastllm.engine.scheduler import Scheduler
from dfastllm.validation import PRIORITIES

_SOON_SECONDS = 0.05


class Capacity:
    """The batch's budgets, plus a reserve for the requests that will probably end very soon.

    The reserve lets a freed place be filled in the very next step, not a round trip later.
    """

    def __init__(self, scheduler: Scheduler[Request], most_urgent: int) -> None:
        self._scheduler = scheduler
        self._most_urgent = most_urgent
        self._mean_tokens = scheduler.max_tokens / scheduler.max_batch_size
        self._finish_times: deque[float] = deque(maxlen=scheduler.max_batch_size)
        self.step_seconds = 0.0

    def note_finished(self) -> None:
        """Count a request that has just ended."""
        self._finish_times.append(time.monotonic())

    def room(self, held: Collection[Request]) -> Room | None:
        """Return what to ask for. A full worker takes what would displace its least urgent."""
        if limit := self._places(held, self._reserve()):
            return Room(limit, is_idle=not held)
        least_urgent = max((r.priority for r in held if not r.starved), default=0)
        staying = [r for r in held if r.priority < least_urgent or r.starved]
        if least_urgent > self._most_urgent and (limit := self._places(staying, 0)):
            return Room(limit, displacing=least_urgent)
        return None

    def accept(self, requests: list[Request], held: Collection[Request]) -> list[Request]:
        """Return which of some claimed requests to keep, now that their sizes are known."""
        reserve = self._reserve()
        ahead = [0] * len(PRIORITIES)  # tokens that a request of each priority cannot displace
        kept = []
        for request, is_new in [*((r, False) for r in held), *((r, True) for r in requests)]:
            if is_new:
                self._mean_tokens += (request.token_count() - self._mean_tokens) / 4
                if ahead[request.priority] >= self._token_limit(reserve):
                    continue
                kept.append(request)
            for priority in range(0 if request.starved else request.priority, len(ahead)):
                ahead[priority] += request.token_count()
        return kept

    def _reserve(self) -> int:
        since = time.monotonic() - max(_SOON_SECONDS, self.step_seconds)
        while self._finish_times and self._finish_times[0] < since:
            self._finish_times.popleft()
        return len(self._finish_times)

    def _token_limit(self, reserve: int) -> float:
        return self._scheduler.max_tokens + reserve * self._mean_tokens

    def _places(self, held: Collection[Request], reserve: int) -> int:
        tokens = self._token_limit(reserve) - sum(request.token_count() for request in held)
        places = self._scheduler.max_batch_size + reserve - len(held)
        # Rounded up: a request that does not fit yet must be here to reserve its room.
        return max(0, min(places, math.ceil(tokens / self._mean_tokens)))
