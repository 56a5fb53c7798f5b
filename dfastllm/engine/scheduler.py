"""Decides what runs: who is admitted, who gives way, and what fits a pass. It has no tensors."""

import math
import time
from bisect import bisect_right
from collections import Counter, OrderedDict
from collections.abc import Callable, Container, Iterable, Sequence
from itertools import accumulate, islice, takewhile
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from dfastllm.api.validation import PRIORITIES

# How far down a line, in batches, a small request may come from. It bounds a step's sorting.
_LOOKAHEAD_BATCHES = 4
# Finding what a request needs is a lookup in the prefix cache, so only a few are tried at once.
_CANDIDATES = 8
_SLICE_SHARE = 1 / 15  # of `starvation_seconds`
_FREE_PREEMPTIONS = 2
_MOST_REMEMBERED = 4096  # a preempted request may end elsewhere, and never be seen again


class Schedulable(Protocol):
    """What the scheduler needs to know of a request."""

    request_id: str
    priority: int
    starved: bool
    started_at: float | None
    progress: int  # it changes when the request gains what an eviction keeps

    def token_count(self) -> int:
        """Return the most room that it can take."""


R = TypeVar("R", bound=Schedulable)


class Memory(Protocol[R]):
    """What the scheduler needs of the KV cache."""

    @property
    def tokens_promised(self) -> int:
        """The room that running requests hold, or will probably grow into."""

    def tokens_needed(self, request: R) -> int:
        """Return what admitting a request would add to it."""

    def tokens_needed_with(self, request: R, others: Iterable[R]) -> int:
        """Return what it would be if only the request and some running `others` ran."""

    def allocate(self, requests: Sequence[R]) -> None:
        """Give some requests what they need, for which there is room."""

    def free(self, request: R) -> list[R]:
        """Take a request's room back, and return the requests that cannot run without it."""


def form_batch(
    pending: Sequence[R], max_batch_size: int, max_tokens: int, size_of: Callable[[R], int]
) -> tuple[list[R], list[R]]:
    """Take requests, smallest first, while they fit both budgets.

    Returns:
        The batch, and the remaining requests in their original order.
    """
    counts = list(map(size_of, pending))
    taken: list[int] = []
    for index in sorted(range(len(pending)), key=counts.__getitem__):
        if len(taken) >= max_batch_size or counts[index] > max_tokens:
            break
        taken.append(index)
        max_tokens -= counts[index]
    left_out = sorted(set(range(len(pending))).difference(taken))
    return [pending[index] for index in taken], [pending[index] for index in left_out]


def fill_pass(
    sizes: np.ndarray,
    priorities: np.ndarray,
    passes_missed: np.ndarray,
    max_tokens: int,
    cut: Callable[[int, int], int],
) -> np.ndarray:
    """Return how many tokens each sequence feeds to a pass, of the `sizes` that they want to.

    Small feeds come first, so a live stream keeps its pace while long prompts and cache rebuilds
    take turns in the room that is left. `cut(i, room)` gives the size of a chunk of sequence i
    that could run alone, or 0. One that cannot be cut may exceed the limit, in a pass that is at
    most half full.
    """
    if sizes.sum() <= max_tokens:
        return sizes
    granted, room = np.zeros_like(sizes), max_tokens
    order = ((sizes << priorities) / (1 + passes_missed)).argsort(kind="stable")
    for number, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        if size > room > 0:
            size = cut(number, room) or size
        if size <= room or 2 * room >= max_tokens:
            granted[number] = size
            room -= size
    return granted


class _Slice(NamedTuple):
    ends_at: float
    first_progress: int


class _TimeSlices(Generic[R]):
    """While a request has a time slice it is marked `starved`, and nothing preempts it.

    A slice bounds both how long urgent work waits and how often a request is preempted. It goes on
    until the request has gained something that it keeps, or one with a long prefill would never
    end. A request that runs in rounds is removed and added again for each, and keeps its slice.
    """

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.current: dict[R, _Slice] = {}
        self._preemptions: dict[str, int] = {}  # by id: from Redis it returns as another object

    def note_preempted(self, request: R) -> None:
        self._preemptions[request.request_id] = self._preemptions.pop(request.request_id, 0) + 1
        if len(self._preemptions) > _MOST_REMEMBERED:
            del self._preemptions[next(iter(self._preemptions))]

    def is_owed(self, request: R) -> bool:
        """Return whether a request would start with a slice."""
        return request.starved or self._preemptions.get(request.request_id, 0) >= _FREE_PREEMPTIONS

    def note_started(self, request: R, now: float) -> None:
        if self.is_owed(request):
            request.starved = True
            self.current.setdefault(request, _Slice(now + self.seconds, request.progress))

    def end_expired(self, running: Container[R], now: float) -> None:
        for request, (ends_at, first_progress) in list(self.current.items()):
            if now >= ends_at and (request.progress != first_progress or request not in running):
                del self.current[request]
                request.starved = False


class _Waits:
    """How long each priority has gone without a turn."""

    def __init__(self, starvation_seconds: float) -> None:
        self.since = [0.0 for _ in PRIORITIES]
        self._limit = starvation_seconds
        self._handed_back_at = [-math.inf for _ in PRIORITIES]

    def begin(self, priority: int, now: float) -> None:
        """Note that its line is no longer empty. If that was only handed back, its wait goes on."""
        if now - self._handed_back_at[priority] > self._limit:
            self.since[priority] = now

    def note_handed_back(self, priority: int, now: float) -> None:
        self._handed_back_at[priority] = now

    def note_starved(self, priority: int, now: float) -> None:
        """Note that it has done its waiting elsewhere."""
        self.since[priority] = now - self._limit

    def is_starved(self, priority: int, now: float) -> bool:
        return self.since[priority] <= now - self._limit


class Scheduler(Generic[R]):
    """Priority first, with `form_batch` inside each priority, and two guards against starving.

    An urgent request that finds no room evicts less urgent ones. A request that a whole batch of
    later ones has overtaken is overdue: its priority admits nothing else until it fits. A priority
    that has waited `starvation_seconds` gets the next place, and keeps it for a time slice. So does
    a request that starts again after two preemptions.

    Attributes:
        max_tokens: The token budget.
        max_waiting: If tokens are short, the waiting requests beyond so many are evicted.
        blocked_priority: The priority that is waiting for tokens, if one is.
        tokens_promised: The memory's, as of the last `publish_room`, for other threads to read.
        mean_tokens: What recent requests needed when they were admitted.
    """

    def __init__(
        self,
        memory: Memory[R],
        max_batch_size: int,
        max_tokens: int,
        starvation_seconds: float,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.max_batch_size = max_batch_size
        self.max_tokens = max_tokens
        self.max_waiting: int | None = None
        self.running: dict[R, None] = {}
        self.blocked_priority: int | None = None
        self.tokens_promised = 0
        self.mean_tokens = max_tokens / max_batch_size
        self._memory = memory
        self._clock = clock
        self._slices = _TimeSlices[R](starvation_seconds * _SLICE_SHARE)
        self._waits = _Waits(starvation_seconds)
        self._arrived_starved: list[R] = []  # and still waiting for their slices
        self._saving_room_since: float | None = None
        # Each line maps a request to the number of later ones that have overtaken it.
        self._lines: list[OrderedDict[R, int]] = [OrderedDict() for _ in PRIORITIES]
        self._waiting_tokens = 0
        self._num_running: Counter[int] = Counter()  # by priority
        self._evicted: dict[R, None] = {}

    @property
    def num_waiting(self) -> int:
        """Requests that have not been admitted."""
        return sum(map(len, self._lines))

    @property
    def has_full_batch(self) -> bool:
        """Whether the waiting requests could use up a budget."""
        return self.num_waiting >= self.max_batch_size or self._waiting_tokens >= self.max_tokens

    @property
    def has_evicted(self) -> bool:
        """Whether `take_evicted` would return anything."""
        return bool(self._evicted)

    def add(self, request: R) -> None:
        """Put a request, which must fit an empty batch, in line; first, if it has run before."""
        line, now = self._lines[request.priority], self._clock()
        if request.starved and request not in self._slices.current:
            self._waits.note_starved(request.priority, now)
            self._arrived_starved.append(request)
        elif not line:
            self._waits.begin(request.priority, now)
        line[request] = 0
        line.move_to_end(request, last=request.started_at is None)
        self._waiting_tokens += request.token_count()

    def remove(self, request: R) -> bool:
        """Forget a request, and return whether it was running, waiting or just evicted."""
        if request in self.running:
            del self.running[request]
            self._num_running[request.priority] -= 1
            for orphan in self._memory.free(request):
                self.evict(orphan)
        elif self._lines[request.priority].pop(request, None) is not None:
            self._waiting_tokens -= request.token_count()
        elif request in self._evicted:
            del self._evicted[request]
        else:
            return False
        return True

    def evict(self, request: R) -> None:
        """Take a request out with its tokens kept, to be given back to its owner."""
        if request in self._lines[request.priority]:
            self._waits.note_handed_back(request.priority, self._clock())
        self._slices.current.pop(request, None)
        if self.remove(request):
            self._evicted[request] = None

    def take_evicted(self) -> list[R]:
        """Return the requests that were evicted since the last call."""
        evicted, self._evicted = list(self._evicted), {}
        return evicted

    def make_room(self) -> None:
        """Evict the least urgent, newest request, because the running ones need its room."""
        self.evict(max(reversed(self.running), key=lambda each: (not each.starved, each.priority)))

    def admit(self) -> None:
        """Start whatever may start now, and evict what must give way."""
        self._slices.end_expired(self.running, self._clock())
        may_fill = self._serve_starved()  # if not, free room is being saved for a starved priority
        for priority, line in enumerate(self._lines):
            if any(request.priority <= priority for request in self._evicted):
                break  # it will be back, at the head of its line
            while line:
                if may_fill:
                    self._fill_from(line)
                if not (line and self._preempt_for(next(iter(line)))):
                    break
                self._start_oldest(line)
            if line:
                break  # the room that frees up next is not for a less urgent request
        self._review_waiting()

    def publish_room(self) -> None:
        """Copy the memory's `tokens_promised` to where other threads read it."""
        self.tokens_promised = self._memory.tokens_promised

    def _review_waiting(self) -> None:
        waiting = [priority for priority in PRIORITIES if self._lines[priority]]
        is_blocked = waiting and len(self.running) < self.max_batch_size
        self.blocked_priority = waiting[0] if is_blocked else None
        if self.max_waiting is not None:
            self._evict_overtaken()
        if is_blocked and self.max_waiting is not None:
            in_order = (r for line in self._lines for r in line if not (r.starved or r.started_at))
            for request in list(islice(in_order, self.max_waiting, None)):
                self.evict(request)
        self.publish_room()

    def _evict_overtaken(self) -> None:
        """A request whose place went to a more urgent one between two rounds has been preempted."""
        most_urgent = min(+self._num_running, default=len(self._lines))
        for line in self._lines[most_urgent + 1 :]:
            for request in list(takewhile(lambda each: each.started_at, line)):
                if not request.starved:
                    self.evict(request)

    def _serve_starved(self) -> bool:
        """Give each starved priority a place, and return whether all of them got one."""
        now, waits, slices = self._clock(), self._waits, self._slices.current
        for priority in +self._num_running:
            waits.since[priority] = now
        # Once another has had its priority's turn, its worker must not keep a place for it.
        arrived = [
            each
            for each in self._arrived_starved
            if each in self._lines[each.priority] and each not in slices
        ]
        for request in arrived:
            request.starved = waits.is_starved(request.priority, now)
        self._arrived_starved = [each for each in arrived if each.starved]
        waiting = [priority for priority in PRIORITIES if self._lines[priority]]
        for priority in sorted(waiting, key=waits.since.__getitem__):
            oldest = next(iter(self._lines[priority]))
            needs_turn = oldest.starved or priority > waiting[0]
            is_due = oldest in slices or (needs_turn and waits.is_starved(priority, now))
            if is_due and not self._start_starved(oldest, now):
                return False
        self._saving_room_since = None
        return True

    def _start_starved(self, request: R, now: float) -> bool:
        """Nothing else starts meanwhile, so it waits only for a slice, and then takes the room."""
        if self._saving_room_since is None:
            self._saving_room_since = now
        was_starved, request.starved = request.starved, True  # which changes what it needs
        if now - self._saving_room_since >= self._slices.seconds:
            self._preempt(request, [each for each in self.running if not each.starved])
        if has_started := self._start(request):
            self._saving_room_since = None
        else:
            request.starved = was_starved
        return has_started

    def _preempt_for(self, urgent: R) -> bool:
        if max(+self._num_running, default=0) <= urgent.priority:
            return False
        weaker = [r for r in self.running if r.priority > urgent.priority and not r.starved]
        return self._preempt(urgent, weaker)

    def _preempt(self, request: R, victims: list[R]) -> bool:
        """Evict the least urgent and newest of some running requests, if that makes enough room."""
        if not victims or self._fits(request):
            return False
        others = self.running.keys() - victims
        if self._memory.tokens_needed_with(request, others) > self.max_tokens:
            return False
        victims.sort(key=lambda each: each.priority)
        while victims and not self._fits(request):
            self.evict(victim := victims.pop())
            self._slices.note_preempted(victim)
        return True

    def _fits(self, request: R) -> bool:
        has_place = len(self.running) < self.max_batch_size
        room = self._free_tokens()
        return has_place and (
            request.token_count() <= room or self._memory.tokens_needed(request) <= room
        )

    def _free_tokens(self) -> int:
        return self.max_tokens - self._memory.tokens_promised

    def _fill_from(self, line: OrderedDict[R, int]) -> None:
        while line and len(self.running) < self.max_batch_size:
            is_overdue = next(iter(line.values())) >= self.max_batch_size
            # The oldest may need little now, however large its `max_tokens`.
            if (is_overdue or not self._start_smallest(line)) and not self._start_oldest(line):
                return

    def _start_smallest(self, line: OrderedDict[R, int]) -> bool:
        """Admit in rounds, since a request needs less once one with its prefix is in."""
        front = list(islice(line, _LOOKAHEAD_BATCHES * self.max_batch_size))
        pending, num_running = sorted(front, key=lambda each: each.token_count()), len(self.running)
        while places := self.max_batch_size - len(self.running):
            sums = list(accumulate(each.token_count() for each in pending[:places]))
            if count := bisect_right(sums, self._free_tokens()):  # even if they share nothing
                self._start_all(pending[:count])
                del pending[:count]
                continue
            tried = pending[: min(places, _CANDIDATES)]
            batch, _ = form_batch(tried, places, self._free_tokens(), self._memory.tokens_needed)
            for request in batch:
                self._start(request)  # unless an admission has dropped a prompt that it counted on
            if (left := [each for each in tried if each in line]) == tried:
                break
            pending[: len(tried)] = left
        if len(self.running) == num_running:
            return False
        overtakers = 0
        for request in reversed(front):
            if request in line:
                line[request] += overtakers
            else:
                overtakers += 1
        return True

    def _start_oldest(self, line: OrderedDict[R, int]) -> bool:
        return self._start(next(iter(line)))

    def _start(self, request: R) -> bool:
        """Admit a waiting request if there is a place and room for it. Return whether there was."""
        was_starved = request.starved
        request.starved = self._slices.is_owed(request)  # which changes what it needs
        if not self._fits(request):
            request.starved = was_starved
            return False
        self._start_all([request])
        return True

    def _start_all(self, requests: list[R]) -> None:
        before, now, started_at = self._memory.tokens_promised, self._clock(), time.monotonic()
        for request in requests:
            self.remove(request)
            self.running[request] = None
            self._num_running[request.priority] += 1
            self._waits.since[request.priority] = now
            request.started_at = request.started_at or started_at
            self._slices.note_started(request, now)
        self._memory.allocate(requests)
        mean = (self._memory.tokens_promised - before) / len(requests)
        self.mean_tokens += (mean - self.mean_tokens) * (1 - 0.75 ** len(requests))
