"""The requests that a worker holds, from their claim to their last write, and its room for more."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator

from dfastllm.broker.leases import Claim, Receipt, Room, Synced, Write
from dfastllm.broker.requests import MAX_CALL_BYTES
from dfastllm.engine.loop import EngineLoop
from dfastllm.engine.request import Request, Update
from dfastllm.engine.scheduler import Scheduler
from dfastllm_worker.attempt import Attempt
from dfastllm_worker.sync_policy import Ended, Event, SyncPolicy

logger = logging.getLogger(__name__)

_SOON_SECONDS = 0.05


class Capacity:
    """The scheduler's free room, plus a reserve for the requests that will probably end very soon.

    A worker claims only what it can start soon, so that others get the rest. The reserve lets a
    freed place be filled in the very next step, not a round trip later. This is only an estimate:
    the scheduler decides, and evicts what was claimed in excess.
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


class HeldRequests:
    """Each is being prepared, is in the engine, or is finishing: its last write has yet to go.

    Args:
        engine: Gets the requests, and is told to abort or evict them.
        capacity: Says how many more there is room for.
        on_write: Told that there is something to write, and of what kind.
        on_end: Told of each attempt that has left the worker.
    """

    def __init__(
        self,
        engine: EngineLoop,
        capacity: Capacity,
        on_write: Callable[[Event | Ended], object],
        on_end: Callable[[Attempt, Receipt], object],
    ) -> None:
        self._engine, self._capacity = engine, capacity
        self._on_write, self._on_end = on_write, on_end
        self._leased: set[Attempt] = set()
        self._preparing: set[Attempt] = set()
        self._in_engine: dict[Request, Attempt] = {}
        self._unwritten: dict[Attempt, None] = {}  # in order; later updates merge into the write
        self.is_draining = False

    def __len__(self) -> int:
        return len(self._leased)

    def __iter__(self) -> Iterator[Attempt]:
        return iter(self._leased)

    @property
    def has_last_write(self) -> bool:
        """Whether an attempt is about to leave the worker."""
        return any(attempt.is_over for attempt in self._unwritten)

    def room(self, *, tops_up: bool = False) -> Room | None:
        """Return what the worker could take. See `Capacity.room`."""
        if self.is_draining:
            return None
        if last := self._last_attempt():  # it has no batch mates, but it does give way
            is_in_slice = last.request is None or last.request.starved
            return None if is_in_slice else Room(1, 1, displacing=last.claim.priority)
        held: list[Request | Claim] = [*self._in_engine, *(a.claim for a in self._preparing)]
        return self._capacity.room(held, tops_up=tops_up)

    def add(self, claims: Iterable[Claim], claimed_at: float) -> list[Attempt]:
        """Return attempts to prepare. They are held from now on, as that can outlast a lease."""
        attempts = [Attempt(claim, claimed_at) for claim in claims]
        if attempts and (last := self._last_attempt()) and last.request:
            self._engine.evict(last.request)
        self._leased.update(attempts)
        self._preparing.update(attempts)
        for attempt in attempts if self.is_draining else ():
            self._hand_back(attempt)
        return attempts

    def start(self, prepared: list[Attempt]) -> None:
        """Give the engine those that are still wanted."""
        attempts = [attempt for attempt in prepared if attempt in self._preparing]
        self._preparing.difference_update(attempts)
        ready = {attempt.request: attempt for attempt in attempts if attempt.request}
        self._in_engine |= ready
        self._engine.submit(ready)
        for attempt in attempts:
            logger.debug("claimed", extra={"request_id": attempt.claim.request_id})
            if attempt.is_over:
                self._post(attempt, Event.URGENT_WRITE)

    def absorb(self, updates: list[Update], policy: SyncPolicy) -> None:
        """Take in a step's updates."""
        for update in updates:
            attempt = self._in_engine[update.request]
            claim, is_streamed = attempt.claim, update.request.stream
            is_due = attempt.absorb(update, policy.save_seconds(is_row=bool(claim.job_id)))
            if update.is_last and attempt.outcome is not None:
                may_wait = policy.result_seconds(claim.queue_seconds, is_row=bool(claim.job_id))
                is_urgent = is_streamed or not (claim.job_id or attempt.ending == "completed")
                self._post(attempt, Ended(claim.priority, 0 if is_urgent else may_wait))
                self._capacity.note_finished(may_wait)
            elif is_due:
                is_urgent = is_streamed or attempt.is_over
                self._post(attempt, Event.URGENT_WRITE if is_urgent else Event.PROGRESS)
            if update.is_last:
                del self._in_engine[update.request]
            elif attempt.runs_out_of_time():
                self._engine.abort(update.request)
        if not self._in_engine:  # nothing is left to gather with
            self._on_write(Event.URGENT_WRITE)

    def take_writes(self) -> dict[Attempt, Write]:
        """Return a call's worth of writes."""
        writes, size = {}, 0
        while self._unwritten and size < MAX_CALL_BYTES:
            del self._unwritten[attempt := next(iter(self._unwritten))]
            writes[attempt] = attempt.take_write()
            size += writes[attempt].size
        if self._unwritten:
            self._on_write(Event.URGENT_WRITE)
        return writes

    def renewals(self, claimed_before: float, writes: dict[Attempt, Write]) -> list[Attempt]:
        """Return those to renew. A renewal also tells of an abort, so every job has one."""
        due: list[Attempt] = []
        jobs: set[str] = set()
        for attempt in self._leased:
            if attempt in writes and writes[attempt].is_last:
                continue
            if attempt.claim.job_id not in jobs or attempt.claimed_at < claimed_before:
                due.append(attempt)
            if attempt.claim.job_id:
                jobs.add(attempt.claim.job_id)
        return due

    def apply(self, synced: Synced, writes: dict[Attempt, Write], renewed: list[Attempt]) -> None:
        """Act on the receipts for a call's writes and renewals."""
        for (attempt, write), receipt in zip(writes.items(), synced.writes, strict=True):
            if write.is_last or receipt is Receipt.LOST:
                self._forget(attempt, receipt)
            elif receipt is Receipt.ABORTED:
                self.abort(attempt)
        for attempt, receipt in zip(renewed, synced.renewals, strict=True):
            if receipt is Receipt.LOST and not attempt.is_over:
                self._forget(attempt, receipt)
            elif receipt is Receipt.ABORTED:
                self.abort(attempt)
        if (priority := synced.draining_for_priority) is not None:
            for request in self._in_engine:
                if request.priority > priority and not request.starved:
                    self._engine.evict(request)

    def abort(self, attempt: Attempt) -> None:
        """Stop an attempt whose request has been aborted."""
        if attempt in self._preparing:
            self._hand_back(attempt)  # Redis ends it
        elif attempt.request in self._in_engine:
            self._engine.abort(attempt.request)

    def hand_back_unstarted(self) -> None:
        """Give up those that have not had a step."""
        for attempt in list(self._preparing):
            self._hand_back(attempt)
        for request in self._in_engine:
            if request.started_at is None:
                self._engine.evict(request)

    def hand_back_running(self) -> None:
        """Give up the rest. The step in progress may be long, so it is redone elsewhere."""
        for attempt in self._in_engine.values():
            self._hand_back(attempt)

    def _last_attempt(self) -> Attempt | None:
        if len(self._in_engine) + len(self._preparing) != 1:
            return None
        [attempt] = *self._in_engine.values(), *self._preparing
        return attempt if attempt.claim.alone else None

    def _post(self, attempt: Attempt, kind: Event | Ended) -> None:
        if attempt in self._leased:
            self._unwritten[attempt] = None
            self._on_write(kind)

    def _hand_back(self, attempt: Attempt) -> None:
        self._preparing.discard(attempt)
        attempt.release_cause = ""
        self._post(attempt, Event.URGENT_WRITE)

    def _forget(self, attempt: Attempt, receipt: Receipt) -> None:
        if attempt not in self._leased:
            return
        self._leased.remove(attempt)
        self._unwritten.pop(attempt, None)
        self._on_end(attempt, receipt)
        if attempt in self._preparing:
            self._hand_back(attempt)  # which writes nothing now, but spares it the compiler
        elif attempt.request in self._in_engine:
            self._engine.evict(attempt.request)
