"""The bounds on waiting in a simulated fleet, and that the simulation sees them broken."""

import pytest

from dfastllm.engine.scheduler import _TimeSlices
from dfastllm_worker.held import HeldRequests
from tests.support.queues import Queue
from tests.support.simulation import Simulation


@pytest.fixture
def simulate(server, llada):
    def run(seed, **options):
        with Queue(server) as queue:
            return Simulation(llada._core.model, queue, seed, **options).run()

    return run


def finds(problem, simulate, first_seed=0, **options):
    """The first seed is known to show it. The others are there for when timings change."""
    seeds = range(first_seed, first_seed + 100)
    return any(problem in simulate(seed, **options).problems for seed in seeds)


@pytest.mark.parametrize("seed", [2, 8, 166, 225, 239, 294])
def test_urgent_work_waits_a_bounded_time_starved_work_runs_and_nothing_is_lost(simulate, seed):
    done = simulate(seed)
    assert done.problems == set()
    assert min(done.counts["completed"], done.counts["evictions"], done.longest["hold"]) > 0


@pytest.mark.parametrize("kind", ["score", "questions"])
def test_it_finds_a_slice_that_lasts_until_its_request_ends(simulate, monkeypatch, kind):
    monkeypatch.setattr(_TimeSlices, "end_expired", lambda *_: None)
    assert finds(f"{kind} kept its place", simulate, only=kind)


def test_it_finds_a_last_attempt_that_does_not_give_way(simulate, monkeypatch):
    def room(held, *arguments, **options):
        return None if held._last_attempt() else real_room(held, *arguments, **options)

    real_room = HeldRequests.room
    monkeypatch.setattr(HeldRequests, "room", room)
    assert finds("last attempt kept its place", simulate, 8)


def test_it_finds_a_job_that_is_hidden_by_empty_subqueues(simulate):
    edits = {"if #names < subqueues.PAGE or claim:is_spent() then": "do"}
    assert finds("a priority got no turn", simulate, 1, edits=edits, only="cancelled jobs")


def test_it_finds_isolation_that_stops_more_urgent_work(simulate):
    edits = {"elseif not starved then": "else"}
    assert simulate(29, only="text").problems == set()
    assert finds("text kept its place", simulate, 29, edits=edits, only="text")
