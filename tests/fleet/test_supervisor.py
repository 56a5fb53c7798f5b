"""`--devices`: a process for each, which is restarted when it dies or hangs."""

import os
import signal
import time

import pytest

from dfastllm import ValidationError, heartbeat
from dfastllm.broker.stats import WorkerInfo
from dfastllm_worker import supervisor
from tests.support.ranks import is_gone
from tests.support.scraping import fetch, scrape
from tests.support.supervisors import load_for_ever, supervisor_of, workers_of
from tests.support.tiny import chat, greedy
from tests.support.waiting import free_port, until

DEVICES = ("cpu#0", "cpu#1")


def of_each(port, name, *labels):
    samples = scrape(port)
    return [samples.get((f"dfastllm_{name}", device, *labels)) for device in DEVICES]


def test_dead_and_hung_processes_are_restarted_and_served_on_one_port(queue):
    flags = ["--metrics-port", port := free_port(), "--lease-seconds", 2, "--step-timeout", 3]
    with supervisor_of(queue, "cpu,cpu", *flags) as parent:
        until(lambda: fetch(port, "/readyz") == (200, "ok\nok\n"))
        killed, frozen = workers_of(parent)
        killed.kill()
        frozen.suspend()
        handle = queue.client.submit(chat("copy 123"), greedy())
        until(lambda: of_each(port, "restarts_total") == [1, 1])
        assert handle.result().outputs[0].text == "123"
        until(lambda: fetch(port, "/readyz") == (200, "ok\nok\n"))
        until(lambda: sum(of_each(port, "requests_total", "completed")) == 1)
        assert "died (-9)" in parent.log and "killed, because no step had ended" in parent.log

        fresh = workers_of(parent)
        parent.send(signal.SIGTERM)
        assert (parent.wait(), [*map(is_gone, fresh)]) == (0, [True, True])


def load_slowly_under_a_short_limit():
    load_for_ever()
    heartbeat.LOADING_SILENCE_SECONDS = 3


def test_a_process_that_freezes_while_it_loads_is_restarted_and_a_slow_one_is_not(queue):
    flags = ["--metrics-port", port := free_port()]
    with supervisor_of(queue, "cpu,cpu", *flags, patch=load_slowly_under_a_short_limit) as parent:
        until(lambda: fetch(port, "/readyz") == (503, "loading\nloading\n"))
        until(lambda: of_each(port, "worker_ready") == [0, 0])  # both have reported
        slow, frozen = workers_of(parent)
        frozen.suspend()
        until(lambda: 1 in of_each(port, "restarts_total"))
        assert (is_gone(slow), is_gone(frozen)) == (False, True)
        assert parent.log.count("killed, because it froze while it was loading") == 1


def crash_at_once():
    supervisor._FIRST_BACKOFF_SECONDS = 0.01
    supervisor.run_worker = lambda *_: os.kill(os.getpid(), signal.SIGKILL)


def test_it_gives_up_on_a_process_that_is_never_ready_and_says_so(queue):
    with supervisor_of(queue, "cpu", patch=crash_at_once) as parent:
        assert (parent.wait(), parent.log.count("died (-9)")) == (1, 3)
        assert "has never been ready: giving up" in parent.log


def crash_once_ready():
    def run_worker(config, queue, settings, metrics):
        time.sleep(0.05)  # past the first report
        metrics.note_heartbeat(WorkerInfo("a", "model", "", max_tokens_per_batch=1), 1)
        os.kill(os.getpid(), signal.SIGKILL)

    supervisor._FIRST_BACKOFF_SECONDS, supervisor.run_worker = 0.01, run_worker


def test_it_does_not_give_up_on_a_process_that_its_first_request_kills(queue):
    with supervisor_of(queue, "cpu", patch=crash_once_ready) as parent:
        until(lambda: parent.log.count("died (-9)") > 3 or "giving up" in parent.log)
        assert "giving up" not in parent.log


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
