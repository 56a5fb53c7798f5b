"""Decides which waiting requests join the batch. It counts; it does no tensor work."""

import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Generic, Protocol, TypeVar

from dfastllm.validation import PRIORITIES

# How far down a line, in batches, a small request may come from. It bounds a step's sorting.
_LOOKAHEAD_BATCHES = 4


class Sized(Protocol):
    """Anything that takes room in a batch."""

    def token_count(self) -> int:
        """Return the room that it takes."""


class Schedulable(Sized, Protocol):
    """What the scheduler needs to know of a request."""

    priority: int
    starved: bool


S = TypeVar("S", bound=Sized)
R = TypeVar("R", bound=Schedulable)


def form_batch(
    pending: Sequence[S], max_batch_size: int, max_tokens: int
) -> tuple[list[S], list[S]]:
    """Take requests, smallest first, while they fit both budgets.

    Returns:
        The batch, and the remaining requests in their original order.
    """
    counts = [request.token_count() for request in pending]
    taken: list[int] = []
    for index in sorted(range(len(pending)), key=counts.__getitem__):
        if len(taken) >= max_batch_size or counts[index] > max_tokens:
            break
        taken.append(index)
        max_tokens -= counts[index]
    left_out = sorted(set(range(len(pending))).difference(taken))
    return [pending[index] for index in taken], [pending[index] for index in left_out]


class Scheduler(Generic[R]):
    """Strict priority, with `form_batch` inside each class, and two guards against starving.

    A request that a whole batch of later ones has overtaken is overdue: its class admits nothing
    else until it fits. A class that has waited `starvation_seconds` gets the next place, and keeps
    it. Otherwise an urgent request that finds no room takes the place of less urgent ones.

    Attributes:
        max_tokens: The token budget. It may be lowered; a lone request can then exceed it.
    """

    def __init__(
        self,
        max_batch_size: int,
        max_tokens: int,
        starvation_seconds: float,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.max_batch_size = max_batch_size
        self.max_tokens = max_tokens
        self._starvation_seconds = starvation_seconds
        self._clock = clock
        # Each line maps a request to the number of later ones that have overtaken it.
        self._lines: list[OrderedDict[R, int]] = [OrderedDict() for _ in PRIORITIES]
        self._unserved_since = [0.0 for _ in PRIORITIES]
        self._waiting_tokens = 0
        self.running: dict[R, None] = {}
        self.tokens_in_use = 0

    @property
    def num_waiting(self) -> int:
        """Requests that have not started."""
        return sum(map(len, self._lines))

    @property
    def has_full_batch(self) -> bool:
        """Whether the waiting requests would use up a budget."""
        return self.num_waiting >= self.max_batch_size or self._waiting_tokens >= self.max_tokens

    def add(self, request: R) -> None:
        """Put a request, which must fit an empty batch, in line."""
        line = self._lines[request.priority]
        if request.starved:
            self._unserved_since[request.priority] = self._clock() - self._starvation_seconds
        elif not line:
            self._unserved_since[request.priority] = self._clock()
        line[request] = 0
        self._waiting_tokens += request.token_count()

    def remove(self, request: R) -> bool:
        """Forget a waiting or running request, and return whether it was here."""
        if request in self.running:
            del self.running[request]
            self.tokens_in_use -= request.token_count()
        elif self._lines[request.priority].pop(request, None) is not None:
            self._waiting_tokens -= request.token_count()
        else:
            return False
        return True

    def admit(self) -> list[R]:
        """Start whatever may start now, and return the requests that had to give way."""
        preempted: list[R] = []
        may_fill = self._serve_starved()  # if not, free room is being saved for a starved class
        for line in self._lines:
            while line:
                if may_fill:
                    self._fill_from(line)
                victims = self._preempt_for(next(iter(line))) if line else []
                if not victims:
                    break
                preempted += victims
                self._start_oldest(line)
            if line:
                break  # the room that frees up next is this class's, not a less urgent one's
        return [request for request in preempted if request not in self.running]

    def _serve_starved(self) -> bool:
        """Give each starved class a place, and return whether all of them got one."""
        now = self._clock()
        due = now - self._starvation_seconds
        for request in self.running:
            self._unserved_since[request.priority] = now
        waiting = [priority for priority in PRIORITIES if self._lines[priority]]
        for priority in sorted(waiting, key=self._unserved_since.__getitem__):
            oldest = next(iter(self._lines[priority]))
            if self._unserved_since[priority] <= due and (oldest.starved or priority > waiting[0]):
                if not self._start_oldest(self._lines[priority]):
                    return False
                oldest.starved = True
        return True

    def _preempt_for(self, urgent: R) -> list[R]:
        """Put back in line the least urgent, newest requests, if that makes enough room."""
        weaker = [r for r in self.running if r.priority > urgent.priority and not r.starved]
        weaker.sort(key=lambda request: request.priority)
        victims: list[R] = []
        while not self._fits(urgent, without=victims):
            if not weaker:
                return []
            victims.append(weaker.pop())
        for victim in victims:
            self.remove(victim)
            self.add(victim)
            self._lines[victim.priority].move_to_end(victim, last=False)
        return victims

    def _fits(self, request: R, without: Sequence[R] = ()) -> bool:
        others = len(self.running) - len(without)
        tokens = self.tokens_in_use + request.token_count() - sum(r.token_count() for r in without)
        return not others or (others < self.max_batch_size and tokens <= self.max_tokens)

    def _fill_from(self, line: OrderedDict[R, int]) -> None:
        while line and (places := self.max_batch_size - len(self.running)):
            if next(iter(line.values())) >= self.max_batch_size:
                if not self._start_oldest(line):
                    return
                continue
            front = list(islice(line, _LOOKAHEAD_BATCHES * self.max_batch_size))
            batch, _ = form_batch(front, places, self.max_tokens - self.tokens_in_use)
            if not batch:
                if self._start_oldest(line):  # alone, and over a budget that has been lowered
                    continue
                return
            for request in batch:
                self._start(request)
            overtakers = 0
            for request in reversed(front):
                if request in line:
                    line[request] += overtakers
                else:
                    overtakers += 1

    def _start_oldest(self, line: OrderedDict[R, int]) -> bool:
        oldest = next(iter(line))
        if not self._fits(oldest):
            return False
        self._start(oldest)
        return True

    def _start(self, request: R) -> None:
        self.remove(request)
        self.running[request] = None
        self.tokens_in_use += request.token_count()
        self._unserved_since[request.priority] = self._clock()
