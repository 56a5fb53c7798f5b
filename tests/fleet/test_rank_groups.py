"""Workers whose model is split."""

import signal
import sys

import pytest

from tests.support.ranks import check_only_loopback, is_gone
from tests.support.supervisors import supervisor_of, workers_of
from tests.support.tiny import chat, slow
from tests.support.waiting import until

PROMPT = chat("repeat 123 x30")


@pytest.fixture
def worker(queue):
    """Its leaders are forked, and their followers start as they always do."""
    flags = ["--tensor-parallel", 2, "--lease-seconds", 2]
    with supervisor_of(queue, "cpu,cpu", *flags, step_seconds=0.05) as supervisor:
        yield supervisor


def ranks_of(parent):
    """The leader is the child that has a child."""
    leaders = [child for child in workers_of(parent) if child.children()]
    return [*leaders, *(follower for leader in leaders for follower in leader.children())]


@pytest.mark.timeout(400)
def test_a_group_restarts_when_a_rank_is_killed_and_its_stream_has_no_seam(queue, worker, llada):
    params = slow(40, temperature=1.0, seed=5)
    handle = queue.client.submit(PROMPT, params)
    until(lambda: queue.saved_steps(handle.request_id) >= 3, timeout=180)
    _, follower = first = ranks_of(worker)
    follower.suspend()  # which holds the stream where it is
    check_only_loopback(first)
    follower.kill()
    until(lambda: all(map(is_gone, first)))
    assert 3 <= queue.saved_steps(handle.request_id) < 40
    assert "rank 1 died (status -9)" in worker.log

    chunks, output = list(handle.stream()), handle.result()
    expected = llada.generate(PROMPT, params).outputs[0].token_ids
    assert [token for chunk in chunks for token in chunk.token_ids] == expected
    assert (output.metrics.attempts, output.metrics.forward_passes) == (2, 40)

    # A whole worker is welcome on the same queue.
    queue.worker()
    leader, follower = ranks_of(worker)
    worker.send(signal.SIGSTOP)  # or it would start a third group
    if sys.platform == "linux":
        follower.suspend()  # so that it cannot notice anything itself
    leader.kill()
    until(lambda: is_gone(follower))
