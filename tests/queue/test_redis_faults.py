import hashlib
import json
import pickle
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgpack
import pytest

from dfastllm import BrokerError, NotFoundError, QueueFullError
from dfastllm.broker import wire
from dfastllm.broker.redis import connection
from dfastllm.broker.redis.connection import script_source
from dfastllm_producer import Client
from tests.support.jobs import distinct
from tests.support.proxy import Proxy
from tests.support.queues import Queue
from tests.support.server import Server
from tests.support.tiny import chat, greedy, slow
from tests.support.tools import ROOT, tool
from tests.support.waiting import until

PROMPT = chat("repeat 123 x30")
PAYLOAD = wire.RequestMessage(chat("copy 123"), greedy()).encode()


def assert_whole(queue, handle, chunks):
    output = handle.result()
    assert [token for chunk in chunks for token in chunk.token_ids] == output.outputs[0].token_ids
    assert sum(event[b"type"] != b"chunk" for event in queue.events(handle.request_id)) == 1
    return output


def test_everyone_goes_on_after_a_restart_with_an_append_only_file():
    with Server("--appendonly", "yes", "--appendfsync", "always") as server, Queue(server) as queue:
        worker = queue.worker("--lease-seconds", 1, "--max-batch-size", 1, step_seconds=0.03)
        running, waiting = queue.client.submit_batch([PROMPT] * 2, slow(40), stream=True)
        stream = running.stream()
        chunks = [next(stream)]
        server.kill()
        until(lambda: "Lost Redis" in worker.log)
        server.start()
        assert_whole(queue, running, chunks + list(stream))
        assert_whole(queue, waiting, list(waiting.stream()))


def test_after_an_empty_restart_waiters_hear_of_it_and_run_submits_its_rows_again(tmp_path):
    rows, out = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    rows.write_text(
        "".join(json.dumps({"messages": chat(f"copy {n}")}) + "\n" for n in range(100, 160))
    )
    with Server("--save", "") as server, Queue(server) as queue, ThreadPoolExecutor() as pool:
        queue.worker("--max-batch-size", 1, "--priorities", "7", step_seconds=0.03)
        waiter = pool.submit(queue.client.submit("a").result, timeout=None)
        job_waiter = pool.submit(list, queue.client.submit_job(["a"], priority=0).results())
        run = pool.submit(queue.command, "run", rows, "-o", out, "--max-tokens", 8)
        until(lambda: out.exists() and out.read_text())
        server.restart()
        assert isinstance(waiter.exception(60), NotFoundError)
        assert isinstance(job_waiter.exception(60), NotFoundError)
        assert (run.result().returncode, "submitting them again" in run.result().stderr) == (
            0,
            True,
        )
    assert [json.loads(line)["text"] for line in out.read_text().splitlines()] == [
        str(n) for n in range(100, 160)
    ]


def test_a_reader_is_told_when_redis_has_lost_chunks_that_it_saw(queue):
    queue.worker(step_seconds=0.5)
    handle = queue.client.submit(PROMPT, slow(40))
    stream = handle.stream()
    queue.redis.xdel(f"{queue.prefix}reply:{handle.request_id}", next(stream).id)
    with pytest.raises(BrokerError, match="lost part of the reply"):
        list(stream)


def digest(script):
    return hashlib.sha1(script_source(script).encode()).hexdigest().encode()


@pytest.mark.parametrize(
    "marker",
    [digest("submit"), digest("sync"), b"open_tail", b"completed", digest("read")],
    ids=["submit", "claim", "publish", "finish", "read"],
)
def test_a_reply_lost_after_its_script_took_effect_doubles_and_loses_nothing(server, marker):
    with Proxy(server.port) as proxy, Queue(server, proxy.url) as queue:
        queue.worker(step_seconds=0.01)
        proxy.lose_reply_to(marker)
        handle = queue.client.submit(PROMPT, slow(20))
        output = assert_whole(queue, handle, list(handle.stream()))
        until(lambda: proxy.replies_lost == 1)
        assert (output.metrics.attempts, queue.leaks()) == (1, set())


def be_impatient():
    connection._SILENCE_SECONDS = 1


def test_connections_that_go_silent_are_replaced(server, monkeypatch):
    monkeypatch.setattr(connection, "_SILENCE_SECONDS", 1)
    with Proxy(server.port) as proxy, Queue(server, proxy.url) as queue:
        queue.worker("--lease-seconds", 60, step_seconds=0.03, patch=be_impatient)
        handle = queue.client.submit(PROMPT, slow(40))
        stream = handle.stream()
        chunks = [next(stream)]
        proxy.go_silent()
        assert assert_whole(queue, handle, chunks + list(stream)).metrics.attempts == 1


def test_a_large_call_on_a_slow_link_is_not_taken_for_silence(server, monkeypatch):
    with Proxy(server.port) as proxy, Queue(server, proxy.url) as queue:
        queue.client.submit("a")
        monkeypatch.setattr(connection, "_SILENCE_SECONDS", 0.2)
        proxy.bytes_per_second = 2e6
        handle = queue.client.submit("a" * 10**6)
        handle.abort()
        assert len(handle.result(timeout=20).prompt) == 10**6


def test_a_timeout_bounds_every_call_to_a_frozen_server():
    with Server() as server, Queue(server, reconnect_seconds=0) as queue:
        job = queue.client.submit_job(["a"])
        server.process.send_signal(signal.SIGSTOP)
        with pytest.raises(TimeoutError, match="Redis is not answering"):
            queue.client.generate("a", timeout=0)
        with pytest.raises(TimeoutError, match="Redis is not answering"):
            next(job.results(timeout=0))


def test_a_worker_outlasts_refusals_that_pass():
    with Server("--busy-reply-threshold", "10") as server, Queue(server) as queue:
        worker, redis = queue.worker("--lease-seconds", 1), server.redis

        def await_refusal(code):
            until(
                lambda: redis.info("errorstats").get(f"errorstat_{code}", {"count": 0})["count"] > 1
            )

        redis.config_set("min-replicas-to-write", 1)
        await_refusal("NOREPLICAS")
        with pytest.raises(BrokerError, match="NOREPLICAS"):
            queue.new_client(reconnect_seconds=0).submit("a")
        redis.config_set("min-replicas-to-write", 0)

        Path(server.folder, "dump.rdb").mkdir()  # so that a snapshot fails
        redis.bgsave()
        await_refusal("MISCONF")
        redis.config_set("save", "")

        redis.eval("local t = redis.call('TIME')[1] while redis.call('TIME')[1] - t < 2 do end", 0)
        await_refusal("BUSY")
        assert queue.client.generate(chat("copy 123"), greedy()).outputs[0].text == "123"
        assert worker.process.is_alive()


def test_a_call_gives_up_on_a_server_that_stays_away():
    with Server() as server, Client(server.url, reconnect_seconds=0.2) as client:
        handle = client.submit("a")
        server.kill()
        with pytest.raises(BrokerError, match="cannot reach Redis"):
            handle.result(timeout=None)


def test_at_maxmemory_submit_is_refused_but_work_finishes_and_abort_works():
    with Server("--maxmemory", "12mb") as server, Queue(server) as queue:
        with pytest.raises(QueueFullError, match="maxmemory"):
            queue.client.submit_job(distinct(30_000, "x" * 1200), job_id="big", priority=9)
        running, doomed = queue.client.submit_batch(
            [PROMPT] * 2, slow(30), stream=True
        )  # not locked out
        with pytest.raises(QueueFullError):
            for _ in range(100):
                queue.client.submit("x" * 100_000, priority=9)
        assert server.redis.set(f"{queue.prefix}abort:by-hand", 1)

        server.redis.config_set("maxmemory", "1mb")
        with pytest.raises(QueueFullError):
            queue.client.submit("a")
        doomed.abort()
        assert doomed.result().aborted
        queue.worker("--priorities", "0-5")
        assert_whole(queue, running, list(running.stream()))
        queue.client.get_job("big").delete()


def test_an_eviction_policy_is_refused_unless_allowed_even_if_it_is_hidden():
    with Server("--maxmemory-policy", "allkeys-lru") as server, Queue(server) as queue:
        with pytest.raises(BrokerError, match=r"allkeys-lru.*noeviction"):
            queue.client.submit("a")
        refused = queue.worker(wait=False)
        assert (refused.wait(), "--allow-eviction" in refused.log) == (2, True)
        queue.new_client(allow_eviction=True).submit("a")

        server.redis.execute_command("ACL", "SETUSER", "default", "-info")
        with pytest.raises(BrokerError, match=r"allkeys-lru.*noeviction"):  # as CONFIG GET tells
            queue.new_client().submit("a")
        server.redis.config_set("maxmemory-policy", "noeviction")
        queue.new_client().submit("a")

        server.redis.execute_command("ACL", "SETUSER", "default", "-config", "resetchannels")
        with pytest.raises(BrokerError, match=r"hides its maxmemory-policy.*allow_eviction"):
            queue.new_client().submit("a")
        refused = queue.worker(wait=False)
        assert (refused.wait(), "hides its maxmemory-policy" in refused.log) == (2, True)
        queue.worker("--allow-eviction")
        trusting = queue.new_client(allow_eviction=True)
        assert trusting.generate(chat("copy 123"), greedy()).outputs[0].text == "123"


def test_each_malformed_entry_fails_alone(queue):
    outside, wrong_type = f"elsewhere:{queue.name}", f"{queue.prefix}reply:taken"
    queue.redis.set(wrong_type, "mine", ex=999)
    entries = {
        "garbage": ({"payload": b"\xc1\xff"}, "not msgpack"),
        "pickled": ({"payload": pickle.dumps(print)}, "not msgpack"),
        "newer": ({"payload": msgpack.packb({"v": 99})}, "format version 99"),
        "params": (
            {"payload": msgpack.packb({"v": 1, "prompt": "a", "params": {"n": 0}})},
            "n should",
        ),
        "empty": ({"other": 1}, "no payload"),
        "huge": ({"payload": b"x" * (wire.MAX_PAYLOAD_BYTES + 1)}, "the limit is"),
        "late": ({"payload": PAYLOAD, "deadline": "soon"}, "deadline"),
        "outside": ({"payload": PAYLOAD, "reply": outside}, "reply must start with"),
    }
    unanswerable = [
        {"id": "taken"},
        {"id": b"no \xff"},
        {"job": "none", "row": "x"},
        {"id": "garbage"},
        {"id": queue.client.submit_job([]).job_id},
    ]
    stream = f"{queue.prefix}requests:5"
    for name, (fields, _) in entries.items():
        queue.redis.xadd(stream, {"id": name, **fields})
    for fields in unanswerable:
        queue.redis.xadd(stream, {"payload": PAYLOAD, **fields})
    good = queue.client.submit(chat("copy 123"), greedy())
    queue.worker()

    assert good.result().outputs[0].text == "123"
    for name, (_, cause) in entries.items():
        [event] = until(lambda name=name: queue.events(name))
        assert (event[b"error"], cause in event[b"message"].decode()) == (b"ValidationError", True)
    assert len(queue.command("dead").stdout.splitlines()) == len(unanswerable)
    assert (queue.redis.exists(outside), queue.redis.get(wrong_type)) == (0, b"mine")
    assert queue.leaks() == set()


def test_after_the_retention_time_nothing_is_left(queue):
    lifetimes = {"retention_seconds": 1, "job_retention_seconds": 1}
    client = queue.new_client(**lifetimes)
    client.submit("a").abort()
    client.submit_job(["a"] * 3).abort()
    queue.redis.xadd(f"{queue.prefix}requests:0", {"id": "not valid"})
    queue.redis.xadd(f"{queue.prefix}requests:0", {"payload": PAYLOAD})
    worker = queue.worker(
        "--retention-seconds", 1, "--job-retention-seconds", 1, "--lease-seconds", 1
    )
    list(client.submit_job(["a", None]).results())
    handle = client.submit("a")
    handle.result()
    worker.kill()
    until(lambda: not {key for key in queue.keys() if not key.startswith("requests:")} - {"queue"})
    assert queue.leaks() == set()
    with pytest.raises(NotFoundError, match="expired"):
        handle.result()


def test_the_documented_redis_cli_session_works(served):
    text = (ROOT / "docs/wire-format.md").read_text()
    session = text.split("```redis\n")[1].split("```")[0].replace("{default}", f"{{{served.name}}}")
    done = subprocess.run(
        [tool("redis-cli"), "-p", str(served.server.port)],
        input=session.encode(),
        capture_output=True,
        check=True,
    )
    assert b"completed" in done.stdout
    assert b"\xa4text\xa3321" in done.stdout


def test_a_malformed_entry_takes_no_time_from_older_dead_letters(queue):
    dead, two_hours_ago = f"{queue.prefix}dead", int(time.time() - 7200) * 1000
    queue.redis.xadd(dead, {"id": "old", "priority": 5, "reason": "x"}, id=two_hours_ago)
    queue.redis.expire(dead, 86400)
    queue.redis.set(f"{queue.prefix}reply:taken", "mine", ex=999)
    queue.redis.xadd(f"{queue.prefix}requests:5", {"id": "taken", "payload": PAYLOAD})
    queue.worker()
    until(lambda: not queue.redis.xlen(f"{queue.prefix}requests:5"))
    assert (queue.redis.xlen(dead), queue.redis.ttl(dead) > 80000) == (2, True)
