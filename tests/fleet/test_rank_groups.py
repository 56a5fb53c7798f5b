"""Workers whose model is split."""

import multiprocessing
import signal
import sys

import psutil
import pytest

from dfastllm import ValidationError
from dfastllm_worker import supervisor
from tests.support.ranks import check_only_loopback, is_gone
from tests.support.tiny import chat, slow
from tests.support.waiting import until

PROMPT = chat("repeat 123 x30")


def fork_leaders():
    """They start faster so. Their followers start as they always do."""
    multiprocessing.current_process().daemon = False
    fork = multiprocessing.get_context("fork")
    multiprocessing.get_context = lambda _: fork


def ranks_of(parent):
    """The leader is the child that has a child."""
    leaders = [child for child in psutil.Process(parent.pid).children() if child.children()]
    return [*leaders, *(follower for leader in leaders for follower in leader.children())]


@pytest.mark.timeout(400)
def test_a_group_restarts_when_a_rank_is_killed_and_its_stream_has_no_seam(queue, llada):
    flags = ["--devices", "cpu,cpu", "--tensor-parallel", 2, "--lease-seconds", 2]
    worker = queue.worker(*flags, wait=False, step_seconds=0.05, patch=fork_leaders)
    params = slow(40, temperature=1.0, seed=5)
    handle = queue.client.submit(PROMPT, params)
    until(lambda: queue.saved_steps(handle.request_id) >= 3, timeout=180)
    _, follower = first = ranks_of(worker.process)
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
    leader, follower = ranks_of(worker.process)
    worker.send(signal.SIGSTOP)  # or it would start a third group
    if sys.platform == "linux":
        follower.suspend()  # so that it cannot notice anything itself
    leader.kill()
    until(lambda: is_gone(follower))


@pytest.mark.parametrize(
    ("devices", "size", "expected"),
    [
        ("all", 2, ["cuda:0,cuda:1", "cuda:2,cuda:3"]),
        ("all", 1, ["cuda:0", "cuda:1", "cuda:2", "cuda:3"]),
        ("3,1,0,2", 2, ["cuda:3,cuda:1", "cuda:0,cuda:2"]),
        ("auto", 4, ["auto"]),
        ("all", 3, None),
        ("0", 2, None),
    ],
)
def test_devices_are_grouped_in_their_order(monkeypatch, devices, size, expected):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 4)
    if expected:
        assert supervisor._groups(devices, size) == expected
    else:
        with pytest.raises(ValidationError, match=f"needs a multiple of {size} devices"):
            supervisor._groups(devices, size)
