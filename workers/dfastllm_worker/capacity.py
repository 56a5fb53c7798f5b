"""How much a worker may claim: only what it can start soon, so that others get the rest."""

import math
import time
from collections import deque
from collections.abc import Collection

from dfastllm.broker.leases import Claim, Room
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
        self._gather_ends: deque[float] = deque(maxlen=scheduler.max_batch_size)
        self.step_seconds = 0.0

    def note_finished(self, gather_seconds: float) -> None:
        """Count a request that has just ended, and whose result may wait so long for others."""
        self._finish_times.append(now := time.monotonic())
        self._gather_ends.append(now + gather_seconds)

    def room(self, held: Collection[Request | Claim], *, tops_up: bool = False) -> Room | None:
        """Return what to ask for. A full worker takes what would displace its least urgent.

        Whenever it must claim, it claims enough to last while it gathers results. With `tops_up`
        it does so even if it need not yet, as a call is being made anyway.
        """
        scheduler, now = self._scheduler, time.monotonic()
        since = now - max(_SOON_SECONDS, self.step_seconds)
        reserve = sum(finished_at >= since for finished_at in self._finish_times)
        spare = sum(gather_end > now for gather_end in self._gather_ends)
        spare = min(spare, scheduler.max_batch_size - reserve)
        blocked, fitting = scheduler.blocked_priority, 1
        if blocked is None:
            free = scheduler.max_tokens - scheduler.tokens_promised
            fitting = math.ceil(free / max(1, scheduler.mean_tokens))
        places = min(scheduler.max_batch_size, len(scheduler.running) + max(0, fitting))
        if (lacking := places + reserve - len(held)) + spare * tops_up > 0:
            # One more: a request that does not fit yet must be here to reserve its room.
            scheduler.max_waiting = reserve + spare + 1
            return Room(lacking + spare, len(held))

        # Only those that have a place or will soon get one: the others have none to give up.
        in_order = sorted(held, key=lambda r: (not r.starved, r.priority))
        placed = in_order[: scheduler.max_batch_size + reserve]
        least_urgent = max((r.priority for r in placed if not r.starved), default=0)
        least_urgent = least_urgent if blocked is None else min(least_urgent, blocked)
        limit = sum(r.priority >= least_urgent and not r.starved for r in placed)
        if least_urgent > self._most_urgent and limit > 0:
            return Room(limit, len(held), displacing=least_urgent)
        return None
