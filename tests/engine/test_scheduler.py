import uuid
from dataclasses import dataclass, field

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dfastllm.engine.scheduler import Scheduler, form_batch
from tests.support.cores import PREAMBLE, add, core_on, params_for, step
from tests.support.tiny import greedy


@dataclass(eq=False)
class Item:
    size: int
    priority: int = 5
    starved: bool = False
    started_at: float | None = None
    request_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    progress: int = 0

    def token_count(self):
        return self.size


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


class Memory(set):
    """Nothing is shared, and nothing grows."""

    tokens_needed = staticmethod(Item.token_count)
    tokens_promised = property(lambda self: sum(item.size for item in self))

    def allocate(self, items):
        self.update(items)

    def tokens_needed_with(self, item, others):
        return item.size + sum(other.size for other in others)

    def free(self, item):
        self.remove(item)
        return []


def admit(scheduler):
    """Return the requests that gave way, which go back in line."""
    scheduler.admit()
    evicted = scheduler.take_evicted()
    for item in evicted:
        scheduler.add(item)
    return evicted


def scheduler_with(items, places=4, tokens=100, clock=None):
    scheduler = Scheduler(Memory(), places, tokens, 30, clock or Clock())
    for item in items:
        scheduler.add(item)
    admit(scheduler)
    return scheduler


@given(st.lists(st.integers(1, 60)), st.integers(0, 8), st.integers(0, 150))
def test_form_batch_keeps_budgets_loses_nothing_and_leaves_nothing_that_fits(sizes, places, tokens):
    pending = [Item(size) for size in sizes]
    batch, remaining = form_batch(pending, places, tokens, Item.token_count)
    used = sum(item.size for item in batch)
    assert len(batch) <= places
    assert used <= tokens
    assert [item.size for item in batch] == sorted(sizes)[: len(batch)]
    assert remaining == [item for item in pending if item not in batch]
    assert len(set(batch)) + len(remaining) == len(pending)
    assert len(batch) == places or all(used + item.size > tokens for item in remaining)


@given(
    st.lists(st.tuples(st.integers(1, 100), st.integers(0, 3), st.integers(0, 20)), max_size=40),
    st.randoms(),
)
def test_the_scheduler_keeps_budgets_and_finishes_everything_once(arrivals, random):
    clock = Clock()
    scheduler, items, finished = scheduler_with([], clock=clock), [], []
    while arrivals or len(finished) < len(items):
        if arrivals and random.random() < 0.7:
            size, priority, delay = arrivals.pop()
            items.append(Item(size, priority))
            scheduler.add(items[-1])
            clock.now += delay
        admit(scheduler)
        running = list(scheduler.running)
        assert len(running) <= 4
        assert scheduler.tokens_promised == sum(item.size for item in running) <= 100
        assert len(running) + scheduler.num_waiting + len(finished) == len(items)
        assert running or not scheduler.num_waiting
        if running and (not arrivals or random.random() < 0.3):
            finished.append(random.choice(running))
            assert scheduler.remove(finished[-1])
        elif arrivals:
            items.append(Item(*arrivals.pop()[:2]))
            scheduler.add(items[-1])
    assert sorted(map(id, finished)) == sorted(map(id, items))


def test_a_large_request_is_not_starved_by_small_ones():
    large = Item(95)
    scheduler = scheduler_with([Item(10), Item(10), large])
    for _ in range(12):
        scheduler.add(Item(10))
        scheduler.remove(next(iter(scheduler.running)))
        admit(scheduler)
        if large in scheduler.running:
            return
    raise AssertionError("it never started")


def test_a_less_urgent_request_does_not_take_the_room_that_an_urgent_one_waits_for():
    scheduler = scheduler_with([Item(60, 0)])
    for item in (Item(50, 0), Item(5, 9)):
        scheduler.add(item)
    admit(scheduler)
    assert scheduler.num_waiting == 2


def test_an_urgent_request_preempts_only_as_much_as_it_needs():
    middling, older, newer, urgent = Item(30, 5), Item(30, 7), Item(30, 7), Item(35, 0)
    scheduler = scheduler_with([middling, older, newer])
    scheduler.add(urgent)
    assert admit(scheduler) == [newer]
    assert set(scheduler.running) == {middling, older, urgent}


def test_a_starved_class_gets_one_place_without_preempting_and_keeps_it():
    clock, first, low, lower = Clock(), Item(1, 0), Item(1, 9), Item(1, 9)
    scheduler = scheduler_with([first, Item(1, 0), low, lower], places=1, clock=clock)
    clock.now = 31
    assert admit(scheduler) == []
    scheduler.remove(first)
    for _ in range(3):
        admit(scheduler)
    if low not in scheduler.running:  # priority 0 had waited just as long
        scheduler.remove(next(iter(scheduler.running)))
        scheduler.add(Item(1, 0))
        admit(scheduler)
    assert admit(scheduler) == []
    assert list(scheduler.running) == [low]
    scheduler.remove(low)
    admit(scheduler)
    assert [item.priority for item in scheduler.running] == [0]


@pytest.mark.parametrize("backlog_priority", [7, 9])
def test_an_urgent_request_preempts_however_long_others_have_waited(backlog_priority):
    clock, running, urgent = Clock(), Item(1, 7), Item(1, 0)
    scheduler = scheduler_with([running, Item(1, backlog_priority)], places=1, clock=clock)
    clock.now = 3600
    scheduler.add(urgent)
    assert admit(scheduler) == [running]
    assert list(scheduler.running) == [urgent]


def test_the_least_urgent_and_newest_gives_way_to_growth_and_is_next_in_its_line():
    starved, older, newer, urgent = Item(20, 9, True), Item(20, 7), Item(20, 7), Item(20, 0)
    scheduler, order = scheduler_with([starved, older, newer, urgent]), []
    scheduler.add(Item(20, 7))
    for _ in range(4):
        scheduler.make_room()
        order += scheduler.take_evicted()
    assert order == [newer, older, urgent, starved]
    scheduler.max_batch_size = 1
    scheduler.add(newer)
    admit(scheduler)
    assert list(scheduler.running) == [newer]


def test_what_waits_for_tokens_beyond_the_limit_is_given_back_least_urgent_first():
    first, kept, *excess = Item(90, 1), Item(90, 1), Item(90, 1), Item(5, 9)
    scheduler = scheduler_with([first, excess[1], kept, excess[0]])
    assert (scheduler.num_waiting, scheduler.blocked_priority) == (3, 1)
    scheduler.max_waiting = 1
    scheduler.admit()
    assert (scheduler.take_evicted(), scheduler.num_waiting) == (excess, 1)


def test_only_one_of_two_starved_requests_gets_their_prioritys_turn():
    first, second = Item(1, 9, True), Item(1, 9, True)
    scheduler = scheduler_with([first, second], places=1)
    admit(scheduler)
    assert (list(scheduler.running), first.starved, second.starved) == ([first], True, False)


STEPS_PER_SECOND, SLICE_SECONDS = 10, 2


def run_beside_live_traffic(large, seconds, every, live_steps=6, prefill_steps=1):
    """A live request comes `every` so many steps. Each start costs `large` a prefill.

    Returns the live requests' longest wait, in seconds, and how often `large` was preempted.
    """
    clock, waiting_since, longest, preemptions, warm_steps = Clock(), {}, 0, 0, 0
    scheduler = scheduler_with([], clock=clock)
    scheduler.add(large)
    for number in range(seconds * STEPS_PER_SECOND):
        clock.now = number / STEPS_PER_SECOND
        if number % every == 0:
            scheduler.add(live := Item(10, 0))
            waiting_since[live] = clock.now
        evicted = admit(scheduler)
        preemptions += large in evicted
        waiting_since |= {item: clock.now for item in evicted if item is not large}
        warm_steps = warm_steps + 1 if large in scheduler.running else 0
        large.progress += warm_steps > prefill_steps
        for live in [item for item in scheduler.running if item is not large]:
            waiting_since.pop(live, None)
            live.progress += 1
            if live.progress == live_steps:
                scheduler.remove(live)
        longest = max(longest, clock.now - min(waiting_since.values(), default=clock.now))
    return longest, preemptions


@pytest.mark.parametrize(("every", "live_steps", "slices"), [(3, 6, 4), (200, 600, 3)])
def test_a_large_starved_request_gets_its_share_and_holds_nobody_up_for_long(
    every, live_steps, slices
):
    large = Item(100, 9)
    longest_wait, preemptions = run_beside_live_traffic(large, 145, every, live_steps)
    assert longest_wait <= 2 * SLICE_SECONDS + 0.2
    assert large.progress >= slices * (SLICE_SECONDS * STEPS_PER_SECOND - 1)
    assert preemptions == slices


@pytest.mark.parametrize("prefill_steps", [0, 5])
def test_gaps_in_live_traffic_cost_one_preemption_for_each_slice_and_are_used(prefill_steps):
    large = Item(100, 9)
    longest_wait, preemptions = run_beside_live_traffic(large, 30, 3, 1, prefill_steps)
    assert longest_wait <= SLICE_SECONDS + 0.1
    assert preemptions <= 2 + 30 / SLICE_SECONDS
    assert large.progress > 15 * STEPS_PER_SECOND


def test_a_slice_lasts_until_there_is_something_to_keep():
    large = Item(100, 9)
    assert run_beside_live_traffic(large, 75, 3, prefill_steps=50)[1] == large.progress == 2


def test_a_priority_that_is_handed_back_unserved_still_starves():
    clock, live = Clock(), Item(60, 0)
    scheduler = scheduler_with([live, Item(60, 0)], clock=clock)
    for clock.now in range(0, 40, 3):  # as a worker claims it anew, and finds no room for it
        scheduler.add(large := Item(100, 9))
        admit(scheduler)
        clock.now += SLICE_SECONDS
        admit(scheduler)
        if large in scheduler.running:
            break
        scheduler.evict(large)
        scheduler.take_evicted()
    assert (list(scheduler.running), clock.now) == ([large], 32)


@pytest.mark.parametrize(
    ("name", "fields", "is_preempted"),
    [
        ("causal", {"max_tokens": 3}, True),
        ("bd3lm", {"max_tokens": 24, "n": 2}, True),
        ("tiny-diffusion-gemma", {"max_tokens": 48, "block_length": None}, True),
        ("causal", {"form": "[[a: 1|2]] and [[b: 3|4]] and [[c: 5|6]]", "ignore_eos": False}, True),
        ("causal", {"one_of": ["123", "124"], "ignore_eos": False}, False),
    ],
)
def test_a_slice_outlasts_a_prefill_and_all_that_would_be_lost(models, name, fields, is_preempted):
    core = core_on(models(name), max_batch_size=1, max_tokens_per_pass=16, starvation_seconds=1e-9)
    large = core.input_processor.prepare(
        "large", PREAMBLE[:40], params_for(name, **fields), priority=9
    )
    large.starved = True
    core.add(large)
    core.step()
    add(core, [1], greedy(), priority=0)
    updates = []
    while not (updates and updates[-1].is_last):
        updates += [update for update in step(core) if update.request is large]
    assert updates[-1].evicted == is_preempted
    assert any(record.num_kept for update in updates for record in update.records)
