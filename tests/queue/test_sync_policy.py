"""When a worker calls Redis, as a table. The clock is a number, and Redis is a tuple."""

from dataclasses import dataclass
from math import inf

import pytest

from dfastllm.broker.leases import Receipt, Room, Synced
from dfastllm_worker.sync_policy import Answered, Ended, Event, SyncCall, SyncPolicy, WaitUntil

LEASE = 16  # so a heartbeat renews what was claimed 4 s before it
FREE, PREEMPTING = Room(2, 6), Room(8, 8, displacing=5)


@dataclass
class Held:
    count: int
    needed: Room | None = None
    spare: Room | None = None
    has_last_write: bool = False

    def __len__(self):
        return self.count

    def room(self, *, tops_up=False):
        return (tops_up and self.spare) or self.needed


IDLE, BUSY, FULL, CROWDED = Held(0, Room(8, 0)), Held(6, FREE), Held(8), Held(8, PREEMPTING)


def synced(status="ok", workers=20, empty_below=10, renewals=()):
    return Synced(status, workers, empty_below, None, list(renewals), [], [])


def after_a_claim(is_subscribed=True, **answer):
    """Return a policy that had a heartbeat and a claim at 0. Among 20 workers, both recur at 2."""
    policy = SyncPolicy(LEASE, jitter=lambda: 1)
    policy.note(Answered(policy.first_call(0), synced(workers=answer.get("workers", 20))), 0)
    call = policy.next_call(IDLE, 0, is_subscribed=is_subscribed)
    assert call.room == IDLE.needed
    policy.note(Answered(call, synced(**answer)), 0)
    return policy


BACKLOG = {"empty_below": 5}
URGENT, PROGRESS = Event.URGENT_WRITE, Event.PROGRESS
# What Redis last answered, the events by their time, what is held, the time, and the decision.
TABLE = {
    "an idle worker waits": ({}, {}, IDLE, 0.5, WaitUntil(2)),
    "a lone worker polls often": ({"workers": 1}, {}, IDLE, 0, WaitUntil(0.1)),
    "a full worker does not poll": ({"workers": 1}, {}, FULL, 0, WaitUntil(1)),
    "a poll is no heartbeat": ({"workers": 1}, {}, IDLE, 0.1, SyncCall(IDLE.needed)),
    "one that cannot be woken polls": ({"is_subscribed": False}, {}, IDLE, 0, WaitUntil(1)),
    "idle in a large fleet": ({"workers": 1000}, {}, IDLE, 0, WaitUntil(7)),
    "leases cannot wait that long": ({"workers": 1000}, {}, BUSY, 0, WaitUntil(4)),
    "a heartbeat skips young leases": ({}, {}, FULL, 2, SyncCall(None, 2 - 4)),
    "a heartbeat claims too": ({}, {}, BUSY, 2, SyncCall(FREE, 2 - 4)),
    "a late write takes the heartbeat": ({}, {1.5: URGENT}, FULL, 1.5, SyncCall(None, 1.5 - 4)),
    "woken": ({}, {1: Event.WOKEN}, BUSY, 1, SyncCall(FREE)),
    "woken in vain": ({}, {1: Event.WOKEN}, FULL, 1, SyncCall(Room(0, 8))),
    "told to claim again": ({"status": "more"}, {}, BUSY, 0, SyncCall(FREE)),
    "told to register": ({"status": "unregistered"}, {}, FULL, 0, SyncCall(None, inf)),
    "work for all": ({}, {1: Event.WORK_ANNOUNCED}, BUSY, 1, SyncCall(FREE)),
    "others go first": ({}, {1: Event.WORK_ANNOUNCED}, CROWDED, 1, WaitUntil(1.025)),
    "then it asks": ({}, {1: Event.WORK_ANNOUNCED}, CROWDED, 1.1, SyncCall(PREEMPTING)),
    "work, but no room": ({}, {1: Event.WORK_ANNOUNCED}, FULL, 1, WaitUntil(2)),
    "room and a backlog": (BACKLOG, {}, BUSY, 0, SyncCall(FREE)),
    "a backlog of equals": (BACKLOG, {}, CROWDED, 0, WaitUntil(2)),
    "a more urgent backlog": ({"empty_below": 4}, {}, CROWDED, 0, SyncCall(PREEMPTING)),
    "spare room is worth no call": (BACKLOG, {}, Held(8, spare=FREE), 0, WaitUntil(2)),
    "but a call tops it up": (BACKLOG, {1: URGENT}, Held(8, spare=FREE), 1, SyncCall(FREE)),
    "though not at every step": (BACKLOG, {0.1: URGENT}, Held(8, spare=FREE), 0.1, SyncCall()),
    "nor for a result": (BACKLOG, {1: URGENT}, Held(8, PREEMPTING, None, True), 1, SyncCall()),
    "a chunk goes at once, alone": ({}, {1: URGENT}, BUSY, 1, SyncCall()),
    "a result tells the new load": ({}, {1: URGENT}, Held(7, FREE, None, True), 1, SyncCall(FREE)),
    "a lone result goes alone": ({}, {1: URGENT}, Held(1, Room(8, 0), None, True), 1, SyncCall()),
    "progress waits": ({}, {0.1: PROGRESS, 0.5: PROGRESS}, BUSY, 0.5, WaitUntil(1.1)),
    "but not for ever": ({}, {0.1: PROGRESS}, BUSY, 1.1, SyncCall()),
    "nor does it hold up a chunk": ({}, {0.1: URGENT, 0.2: PROGRESS}, BUSY, 0.2, SyncCall()),
    "results gather in a backlog": (BACKLOG, {0.1: Ended(5, 1)}, FULL, 0.1, WaitUntil(1.1)),
    "but not without one": (BACKLOG, {0.1: Ended(4, 1)}, FULL, 0.1, SyncCall()),
    "an abort renews all": ({}, {1: Event.ABORT_ANNOUNCED}, FULL, 1, SyncCall(None, inf)),
    "unless nothing is held": ({}, {1: Event.ABORT_ANNOUNCED}, IDLE, 1, WaitUntil(2)),
    "so does news of a row": ({"renewals": [Receipt.ABORTED]}, {}, FULL, 0, SyncCall(None, inf)),
    "draining is announced": ({}, {1: Event.DRAINING}, FULL, 1, SyncCall(None, inf)),
}


@pytest.mark.parametrize(("answer", "events", "held", "now", "wanted"), TABLE.values(), ids=TABLE)
def test_the_next_call(answer, events, held, now, wanted):
    policy = after_a_claim(**answer)
    for time, event in events.items():
        policy.note(event, time)
    decision = policy.next_call(held, now, is_subscribed=True)
    assert (type(decision), decision) == (type(wanted), wanted)
    if isinstance(decision, SyncCall):  # and once it is answered, nothing calls for another
        policy.note(Answered(decision, synced()), now)
        assert isinstance(policy.next_call(held, now, is_subscribed=True), WaitUntil)


@pytest.mark.parametrize(
    ("workers", "queue_seconds", "is_row", "wanted"),
    [
        (1, 60, False, 0),
        (21, 0, False, 0),
        (21, 1, False, 0.1),
        (21, 60, False, 0.2),
        (1000, 60, False, 2),
        (1, 0, True, 0.25),
        (1000, 0, True, 2),
    ],
)
def test_how_long_a_result_may_wait(workers, queue_seconds, is_row, wanted):
    assert after_a_claim(workers=workers).result_seconds(queue_seconds, is_row=is_row) == wanted


def test_a_claim_follows_a_lone_reply():
    policy = after_a_claim()
    policy.note(URGENT, 1)
    policy.note(Answered(policy.next_call(IDLE, 1, is_subscribed=True), synced()), 1)
    assert policy.next_call(IDLE, 1, is_subscribed=True) == WaitUntil(1.02)


@pytest.mark.parametrize(
    ("event", "wanted"),
    [
        (Event.WOKEN, SyncCall(FREE)),
        (Event.ABORT_ANNOUNCED, SyncCall(FREE, inf)),
        (URGENT, SyncCall()),
    ],
)
def test_what_happens_during_a_call_is_not_lost(event, wanted):
    policy = after_a_claim()
    policy.note(Event.WOKEN, 1)
    call = policy.next_call(IDLE, 1, is_subscribed=True)
    policy.note(event, 1.1)
    policy.note(Answered(call, synced()), 1.2)
    assert policy.next_call(BUSY, 1.2, is_subscribed=True) == wanted


def test_leases_are_renewed_beside_a_slow_call_and_only_then():
    policy = after_a_claim()
    assert policy.next_renewal(1) == WaitUntil(3)
    slow = policy.next_call(FULL, 2, is_subscribed=True)
    assert policy.next_renewal(3) == WaitUntil(4)
    beside = policy.next_renewal(4)
    assert beside == SyncCall(None, inf)
    policy.note(Answered(beside, synced()), 4)
    assert (policy.is_calling, policy.next_renewal(4)) == (True, WaitUntil(8))
    policy.note(Answered(slow, synced()), 5)
    assert (policy.is_calling, policy.next_renewal(8)) == (False, WaitUntil(10))
