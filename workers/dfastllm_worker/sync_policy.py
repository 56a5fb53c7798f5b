"""When a worker calls Redis, and what it asks for. There is no I/O and no clock here."""

import math
import random
from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple, Protocol

from dfastllm.api.validation import PRIORITIES
from dfastllm.broker.leases import Receipt, Room, Synced

# The fleet as a whole looks this often for lapsed leases, and for entries that woke nobody.
_POLL_SECONDS = 0.1
_MOST_POLLS_APART_UNSUBSCRIBED = 10
_SHORTEST_BEAT_SECONDS, _LONGEST_BEAT_SECONDS = 1.0, 7.0
_SHORTEST_GATHER_SECONDS, _LONGEST_GATHER_SECONDS = 0.25, 2.0
# A single request's result may wait only in a fleet, and for a share of its time in the queue.
_RESULT_SECONDS_A_WORKER, _RESULT_SHARE_OF_QUEUE_TIME = 0.01, 0.1
_EARLY_BEAT_SHARE = 0.3
_IDLE_WORKERS_HEAD_START_SECONDS = 0.025
_AFTER_REPLY_SECONDS = 0.02


class Event(Enum):
    """What a worker tells its policy, besides `Ended` and `Answered`."""

    WOKEN = auto()  # Redis has picked this worker for new work
    WORK_ANNOUNCED = auto()  # to every worker
    ABORT_ANNOUNCED = auto()
    DRAINING = auto()
    URGENT_WRITE = auto()  # a chunk, or a request to hand back
    PROGRESS = auto()  # tokens to save, which nobody watches


class Ended(NamedTuple):
    """A result is ready, which may wait for `seconds` if its priority has a backlog."""

    priority: int
    seconds: float


class SyncCall(NamedTuple):
    """A call to make now.

    Attributes:
        room: What to claim, if anything.
        renews_before: If set, it is a heartbeat, and renews the leases taken before this time.
    """

    room: Room | None = None
    renews_before: float | None = None


class Answered(NamedTuple):
    """Redis has answered a call."""

    call: SyncCall
    synced: Synced


class WaitUntil(NamedTuple):
    """No call is due before this time, unless something happens."""

    time: float


class Held(Protocol):
    """What the policy needs to know of a worker's requests."""

    @property
    def has_last_write(self) -> bool:
        """Whether one is about to leave the worker."""

    def __len__(self) -> int: ...

    def room(self, *, tops_up: bool = False) -> Room | None:
        """Return what the worker could take."""


class SyncPolicy:
    """Makes as few calls as it can, and the fewer the larger the fleet, but delays no lone request.

    Args:
        lease_seconds: How long a claim or a heartbeat lasts.
        jitter: Shortens each wait for a heartbeat, or workers that started together would keep
            calling together.
    """

    def __init__(
        self, lease_seconds: float, jitter: Callable[[], float] = lambda: random.uniform(0.9, 1)
    ) -> None:
        self._lease_seconds, self._draw_jitter = lease_seconds, jitter
        self._live_workers = 1
        # Nothing more urgent than this waits, and Redis will wake the worker when it does.
        self._empty_below_priority = 0
        self._must_claim = self._has_room = self._renews_all = self._has_heard_abort = False
        self._poll_at = self._last_beat_at = self._last_renewal_beside_at = -math.inf
        self._last_claim_at = -math.inf
        self._write_at = self._announced_at = math.inf
        self._jitter = 1.0
        self._in_flight: tuple[SyncCall, float] | None = None

    @property
    def is_calling(self) -> bool:
        """Whether the last call from `next_call` has yet to be answered."""
        return self._in_flight is not None

    @property
    def waits_for_room(self) -> bool:
        """Whether a step that writes nothing can make a call due, by changing the free room."""
        return self._empty_below_priority < len(PRIORITIES) or not self._has_room

    @property
    def _gather_seconds(self) -> float:
        seconds = max(_SHORTEST_GATHER_SECONDS, _POLL_SECONDS / 2 * self._live_workers)
        return min(seconds, _LONGEST_GATHER_SECONDS)

    def save_seconds(self, *, is_row: bool) -> float:
        """Return the least time between saves of unseen tokens. A crash costs a lease anyway."""
        return min((8 if is_row else 1) * self._gather_seconds, self._lease_seconds / 2)

    def result_seconds(self, queue_seconds: float, *, is_row: bool) -> float:
        """Return how long a result may wait for others, after so long in the queue."""
        if is_row:
            return self._gather_seconds
        by_fleet = _RESULT_SECONDS_A_WORKER * (self._live_workers - 1)
        return min(_RESULT_SHARE_OF_QUEUE_TIME * queue_seconds, by_fleet, self._gather_seconds)

    def heartbeat_seconds(self, *, is_idle: bool) -> float:
        """Return the longest time between two heartbeats. An idle worker has no lease to lose."""
        seconds = max(_SHORTEST_BEAT_SECONDS, _POLL_SECONDS * self._live_workers)
        return min(seconds, _LONGEST_BEAT_SECONDS, self._lease_seconds / (2 if is_idle else 4))

    def note(self, event: Event | Ended | Answered, now: float) -> None:
        """Take in what has happened."""
        match event:
            case Event.URGENT_WRITE:
                self._write_at = now
            case Event.PROGRESS:
                self._write_at = min(self._write_at, now + self._gather_seconds)
            case Ended(priority, seconds):
                has_backlog = self._empty_below_priority <= priority
                self._write_at = min(self._write_at, now + seconds * has_backlog)
            case Event.WOKEN:
                self._must_claim = True
            case Event.WORK_ANNOUNCED:
                self._announced_at = min(self._announced_at, now)
            case Event.ABORT_ANNOUNCED:
                self._has_heard_abort = True
            case Event.DRAINING:
                self._renews_all = True
            case Answered(call, synced):
                self._note_answer(call, synced)

    def first_call(self, now: float) -> SyncCall:
        """Return the call that announces the worker, and claims nothing."""
        return SyncCall(renews_before=self._take_heartbeat(now))

    def next_call(self, held: Held, now: float, *, is_subscribed: bool) -> SyncCall | WaitUntil:
        """Decide, while no call is in flight. A call counts as made, and takes all the writes."""
        # Renewals tell which requests are aborted, or have gone with their job.
        self._renews_all |= self._has_heard_abort and len(held) > 0
        self._has_heard_abort = False
        beat_seconds = self.heartbeat_seconds(is_idle=len(held) == 0)
        beat_at = now if self._renews_all else self._last_beat_at + self._jitter * beat_seconds
        room = held.room()
        self._has_room = room is not None
        if now < (due_at := min(self._write_at, beat_at, self._claim_at(room))):
            return WaitUntil(due_at)

        is_heartbeat = now >= beat_at - _EARLY_BEAT_SHARE * beat_seconds  # to save another call
        if room := self._room_to_ask_for(held, now, is_heartbeat=is_heartbeat):
            most = math.inf if is_subscribed else _MOST_POLLS_APART_UNSUBSCRIBED
            self._poll_at = now + _POLL_SECONDS * min(self._live_workers, most)
            self._last_claim_at, self._announced_at, self._must_claim = now, math.inf, False
        call = SyncCall(room, self._take_heartbeat(now) if is_heartbeat else None)
        self._write_at, self._in_flight = math.inf, (call, now)
        return call

    def next_renewal(self, now: float) -> SyncCall | WaitUntil:
        """Decide on a heartbeat beside a call that is slow, as a large or a lost one is."""
        patience = self._lease_seconds / 8
        called_at = self._in_flight[1] if self._in_flight else now
        due_at = max(called_at + patience, self._last_renewal_beside_at + 2 * patience)
        if now < due_at:
            return WaitUntil(due_at)
        self._last_renewal_beside_at = now
        return SyncCall(renews_before=math.inf)

    def _claim_at(self, room: Room | None) -> float:
        if self._must_claim:
            return -math.inf
        if room is None:
            return math.inf
        wanted_below = len(PRIORITIES) if room.displacing is None else room.displacing
        if self._empty_below_priority < wanted_below:
            return -math.inf
        head_start = 0 if room.displacing is None else _IDLE_WORKERS_HEAD_START_SECONDS
        return min(self._poll_at, self._announced_at + head_start)

    def _room_to_ask_for(self, held: Held, now: float, *, is_heartbeat: bool) -> Room | None:
        # Streams make a call for each step, which need not all claim.
        room = held.room(tops_up=now >= self._last_claim_at + _SHORTEST_GATHER_SECONDS)
        if room is None:  # a worker that was woken in vain must say so, to have another woken
            return Room(0, len(held)) if self._must_claim else None
        if is_heartbeat or now >= self._claim_at(room):
            return room
        if room.num_held == 0:  # a claim would delay a lone request's reply, so it follows that
            self._poll_at = min(self._poll_at, now + _AFTER_REPLY_SECONDS)
            return None
        # Redis wakes workers by their load, which an ending changes. In a backlog all are full.
        is_queue_empty = self._empty_below_priority == len(PRIORITIES)
        return room if held.has_last_write and is_queue_empty else None

    def _take_heartbeat(self, now: float) -> float:
        """Most rows end long before their first lease does, so young ones are left out."""
        renews_all, self._renews_all = self._renews_all, False
        self._last_beat_at, self._jitter = now, self._draw_jitter()
        return math.inf if renews_all else now - self._lease_seconds / 4

    def _note_answer(self, call: SyncCall, synced: Synced) -> None:
        if self._in_flight and self._in_flight[0] is call:
            self._in_flight = None
        self._live_workers = max(1, synced.live_workers)
        if call.room:
            self._empty_below_priority = synced.empty_below_priority
            self._must_claim |= synced.status == "more"
        # What befell one row may have befallen the others of its job, which were left out.
        has_news = any(receipt is not Receipt.TAKEN for receipt in synced.renewals)
        if synced.status == "unregistered" or (has_news and call.renews_before != math.inf):
            self._renews_all = True
