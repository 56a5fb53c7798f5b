"""Real workers that differ, and neighbours that could spoil the fleet for others."""

import os
import signal
import time
from functools import partial

import pytest

from dfastllm import ValidationError
from tests.support.jobs import distinct
from tests.support.queues import Queue
from tests.support.server import Server
from tests.support.tiny import chat, greedy, slow
from tests.support.waiting import until
from tests.support.workers import POISON, lack_min_p


def start(queue, *each_ones_flags, **faults):
    workers = [queue.worker(*flags, wait=False, **faults) for flags in each_ones_flags]
    until(lambda: all(worker.is_ready for worker in workers))
    return workers


def test_a_request_fails_only_if_no_live_worker_has_its_tokens_and_knows_its_fields(queue):
    small = ["--max-tokens-per-batch", 40, "--log-level", "debug"]
    old = start(queue, small, small, patch=lack_min_p)
    large = queue.worker("--max-tokens-per-batch", 200, "--lease-seconds", 999)
    rows = [
        {"messages": chat(f"copy {n}"), "max_tokens": 48 if n % 3 else 16} for n in range(100, 124)
    ]
    large.send(signal.SIGSTOP)  # so that the others meet everything first
    job = queue.client.submit_job(rows, greedy())
    newer = queue.client.submit(chat("copy 123"), greedy(min_p=0.1))
    for lack in ("a larger token budget", "another release"):
        until(lambda lack=lack: any(f"left for a worker with {lack}" in w.log for w in old))
    large.send(signal.SIGCONT)
    assert [row["text"] for row in job.results()] == [str(n) for n in range(100, 124)]
    assert (newer.result().outputs[0].text, newer.result().metrics.attempts) == ("123", 1)
    with pytest.raises(ValidationError, match=r"needs \d+ tokens"):
        queue.client.generate("a", greedy(max_tokens=300))

    large.kill()
    [kind] = queue.redis.zrange(f"{queue.prefix}kinds", -1, -1)
    queue.redis.zadd(f"{queue.prefix}kinds", {kind: 1})  # as if its lease had run out
    with pytest.raises(ValidationError, match="unknown field 'min_p'"):
        queue.client.generate("a", greedy(min_p=0.1))
    assert queue.leaks() == set()


def test_neither_a_twice_failed_request_nor_a_long_job_stalls_the_rest(queue):
    start(queue, *[["--max-batch-size", 2]] * 3, step_seconds=0.05)
    held, state = [], f"{queue.prefix}request:"
    for worker in queue.workers:  # a long request each, so that none can become idle
        for other in queue.workers:
            other.send(signal.SIGCONT if other is worker else signal.SIGSTOP)
        held.append(queue.client.submit("a", slow(480), priority=4))
        until(lambda: queue.saved_steps(held[-1].request_id))
    queue.workers[-1].send(signal.SIGSTOP)
    last_attempt = queue.client.submit(chat(POISON), greedy())
    queue.redis.hset(state + last_attempt.request_id, "attempts", 3)
    for worker in queue.workers:
        worker.send(signal.SIGCONT)
    draining = until(lambda: queue.redis.get(f"{queue.prefix}isolating"))

    long, short = (queue.client.submit_job(distinct(n), slow(1), priority=5) for n in (999, 6))
    assert (len(list(short.results())), long.status().pending > 0) == (6, True)
    assert not any(
        queue.redis.hexists(state + h.request_id, "terminal") for h in [*held, last_attempt]
    )
    for handle in held:
        if queue.redis.hget(state + handle.request_id, "worker") == draining:
            handle.abort()
    assert last_attempt.result().outputs[0].text == "666"


def compile_only_once_there_is(path):
    from dfastllm.engine.decoding.text.grammar import GrammarCompiler

    real_compile = GrammarCompiler.compile

    def compile_late(self, params, *more):
        while params.json_schema and not os.path.exists(path):  # noqa: PTH110
            time.sleep(0.01)
        return real_compile(self, params, *more)

    GrammarCompiler.compile = compile_late


def test_nothing_waits_for_another_requests_schema_to_compile(queue, tmp_path):
    gate = tmp_path / "gate"
    queue.worker("--max-batch-size", 4, patch=partial(compile_only_once_there_is, gate))
    rows = [{"prompt": "a", "json_schema": {"const": n}} for n in range(3)]
    job = queue.client.submit_job(rows, greedy(), priority=9)
    leases = f"{queue.prefix}leases:9"
    until(lambda: queue.redis.zcard(leases) == 3)
    assert queue.client.generate(chat("copy 123"), greedy(), priority=9).outputs[0].text == "123"
    doomed = queue.client.submit("a", greedy(json_schema={"const": 7}), priority=9)
    until(lambda: queue.redis.zcard(leases) == 4)  # and so the worker is full
    urgent = queue.client.generate(chat("copy 123"), greedy(regex="[0-9]{3}"), priority=0)
    doomed.abort()
    assert (urgent.outputs[0].text, doomed.result().aborted) == ("123", True)
    assert job.status().pending == 3
    gate.touch()
    assert [row["text"] for row in job.results()] == ["0", "1", "2"]


def test_an_abort_takes_effect_within_the_step_without_any_polling():
    with Server() as server, Queue(server) as queue:
        queue.worker(step_seconds=1.5)
        until(lambda: len(server.redis.pubsub_channels()) == 4)
        single = queue.client.submit("a", slow(), stream=True)
        next(single.stream())
        single.abort()
        assert single.result().metrics.forward_passes <= 2
        job = queue.client.submit_job(["a"], slow(block_length=2))
        until(lambda: server.redis.exists(f"{queue.prefix}leases:7"))
        job.abort()
        assert next(job.results())["usage"]["completion_tokens"] <= 1
        assert "cmdstat_mget" not in server.redis.info("commandstats")


def test_results_hold_their_job_back_before_they_lock_out_live_requests():
    with Server("--save", "") as server, Queue(server) as queue:
        start(queue, *[["--max-batch-size", 4]] * 3)
        queue.client.generate("a", slow(1))
        server.redis.setrange("ballast", 2**23, "x")  # so that the clients' buffers count little
        limit = int((server.redis.info()["used_memory"] + 600_000) / 0.75)
        params = greedy(max_tokens=128, steps=1, mode="standard", ignore_eos=True, logprobs=20)
        for worker in queue.workers:
            worker.send(signal.SIGSTOP)
        job = queue.client.submit_job(distinct(60), params)  # 45 kB each
        server.redis.config_set("maxmemory", limit)
        for worker in queue.workers:
            worker.send(signal.SIGCONT)
        until(lambda: job.status().is_held or job.status().finished)
        assert job.status().is_held
        until(lambda: not server.redis.exists(f"{queue.prefix}leases:7"))

        assert queue.client.generate(chat("copy 123"), greedy()).outputs[0].text == "123"
        assert f"Stuck: the rows of job {job.job_id} are held" in queue.command("status").stdout
        server.redis.delete("ballast")
        assert [len(row["choices"][0]["logprobs"]) for row in job.results()] == [128] * 60
        assert not job.status().is_held
