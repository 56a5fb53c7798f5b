"""Failovers of a real primary with two replicas and three sentinels."""

import asyncio
import itertools
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from dfastllm import BrokerError, NotFoundError
from dfastllm.broker import requests
from dfastllm.broker.gateway_records import RecordStore
from dfastllm.broker.redis import replication
from dfastllm.broker.redis.discovery import Sentinels
from dfastllm_producer import AsyncClient, Client
from tests.support.jobs import SHORT, copies, count_lines, read_rows, write_rows
from tests.support.queues import Queue
from tests.support.server import SentinelGroup, Server
from tests.support.tiny import chat, greedy, slow
from tests.support.waiting import free_port, until


@pytest.fixture(scope="module")
def shared_group():
    with SentinelGroup("--save", "", replicas=2, sentinels=3) as running:
        yield running


@pytest.fixture
def group(shared_group):
    shared_group.wait_until_whole()
    return shared_group


@contextmanager
def submitting(client):
    """Yield the ids that have been acknowledged, while two threads go on submitting."""
    acknowledged, done = [], threading.Event()

    def flood():
        while not done.wait(0.01):
            acknowledged.append(client.submit("a", priority=9).request_id)

    with ThreadPoolExecutor() as pool:
        floods = [pool.submit(flood) for _ in range(2)]
        try:
            until(lambda: acknowledged or floods[0].done())
            yield acknowledged
            enough = len(acknowledged) + 20
            until(lambda: len(acknowledged) > enough or any(each.done() for each in floods))
        finally:
            done.set()
    assert [each.exception() for each in floods] == [None, None]


def lost(group, queue, request_ids):
    redis = group.redis
    return [each for each in request_ids if not redis.exists(f"{queue.prefix}request:{each}")]


def cut_off_replicas(primary):
    primary.redis.execute_command("ACL", "SETUSER", "default", "-psync", "-sync")
    primary.redis.execute_command("CLIENT", "KILL", "TYPE", "replica")


def test_calls_go_on_while_a_sentinel_is_frozen_or_gone(group):
    url = group.url.replace("//", f"//127.0.0.1:{free_port()},")
    frozen = group.sentinels[1].process
    frozen.send_signal(signal.SIGSTOP)
    try:
        with Queue(group, url, reconnect_seconds=0) as queue:
            assert lost(group, queue, [queue.client.submit("a").request_id]) == []
    finally:
        frozen.send_signal(signal.SIGCONT)


def test_a_planned_failover_loses_no_submit_and_no_chunk(group):
    with Queue(group, group.url) as queue:
        queue.worker("--priorities", "0-5", step_seconds=0.05)
        idle, old = queue.new_client(), group.primary
        idle.submit("a", priority=9)
        handle = queue.client.submit(chat("repeat 123 x30"), slow(40))
        stream = handle.stream()
        chunks = [next(stream)]
        with submitting(queue.client) as acknowledged:
            group.fail_over()
        acknowledged.append(idle.submit("a", priority=9).request_id)
        assert lost(group, queue, acknowledged) == []

        def subscribers(server):
            channels = server.redis.pubsub_channels() + server.redis.pubsub_shardchannels()
            return [name for name in channels if name.startswith(queue.prefix.encode())]

        until(lambda: subscribers(group.primary) and not subscribers(old))
        chunks += stream
        output = handle.result()
        assert [t for chunk in chunks for t in chunk.token_ids] == output.outputs[0].token_ids
        assert output.metrics.attempts == 1


def test_after_a_crash_work_goes_on_and_nobody_returns_to_the_restarted_primary(
    group, tmp_path, monkeypatch
):
    rows = write_rows(tmp_path / "in.jsonl", copies(range(100, 200)))
    out = tmp_path / "out.jsonl"
    with Queue(group, group.url) as queue, ThreadPoolExecutor() as pool:
        with monkeypatch.context() as patch:  # it hears no event, like one behind a firewall
            patch.setattr(Sentinels, "_watch", lambda *_: asyncio.sleep(999))
            (deaf := queue.new_client()).submit("a", priority=9)
        queue.worker("--max-batch-size", 4, "--priorities", "0-8", step_seconds=0.05)
        run = pool.submit(queue.command, "run", rows, "-o", out, *SHORT, "--window", 16)
        until(lambda: count_lines(out))

        old = group.crash()
        old.config.write_text("")  # as a container would, it starts as a primary
        old.start()
        assert lost(group, queue, [deaf.submit("a", priority=9).request_id]) == []
        assert run.result().returncode == 0
        assert [row["text"] for row in read_rows(out)] == [str(n) for n in range(100, 200)]


def test_a_crash_with_the_replicas_behind_loses_nothing_that_waited_for_one(group):
    with Queue(group, group.url) as queue, ThreadPoolExecutor() as pool:
        careful, old = queue.new_client(wait_for_replicas=1), group.primary
        with submitting(careful) as acknowledged:
            cut_off_replicas(old)
            hasty = queue.new_client(wait_for_replicas=0).submit("a")
            job = pool.submit(
                queue.new_client(wait_for_replicas=1).submit_job, ["a"] * 3, None, "j"
            )
            until(
                lambda: group.redis.exists(f"{queue.prefix}job:j") or (job.done() and job.result())
            )
            group.crash()
        assert lost(group, queue, acknowledged) == []
        assert job.result().status().pending == 3
        with pytest.raises(NotFoundError, match="Redis lost it"):
            hasty.result()
        old.start()


async def test_a_pause_of_the_client_is_not_taken_for_the_sentinels_silence(shared_group):
    async with AsyncClient(shared_group.url) as client:
        asyncio.get_running_loop().call_later(0.001, time.sleep, 1.1)
        with pytest.raises(NotFoundError):
            await client.get("a")


@pytest.mark.parametrize(
    ("right", "wrong", "cause"),
    [
        ("/main", "/other", "know no service other"),
        ("=s3", "=wrong", "sentinel_password"),
        ("+sentinel://|/main?sentinel_password=s3", "://:s3@|", "is a sentinel"),
    ],
)
def test_a_wrong_url_says_what_is_wrong_with_it(shared_group, right, wrong, cause):
    url = shared_group.url
    for old, new in zip(right.split("|"), wrong.split("|"), strict=True):
        url = url.replace(old, new)
    with Client(url) as client, pytest.raises(BrokerError, match=cause):
        client.submit("a")


def test_a_replica_that_the_sentinels_take_for_the_primary_is_not_read():
    with Server("--replicaof", "127.0.0.1", str(free_port())) as replica:
        config = f"sentinel monitor main 127.0.0.1 {replica.port} 2\n"
        with (
            Server("--sentinel", config=config) as sentinel,
            Client(f"redis+sentinel://127.0.0.1:{sentinel.port}/main") as client,
            pytest.raises(BrokerError, match="is a replica"),
        ):
            client.get("a")


async def test_without_its_replica_a_submit_fails_clearly_and_is_safe_to_repeat(monkeypatch):
    monkeypatch.setattr(replication, "_WAIT_MS", 50)
    with (
        Server("--repl-diskless-sync-delay", "0") as primary,
        Server("--replicaof", "127.0.0.1", str(primary.port)) as replica,
    ):

        def new_client(seconds):
            return AsyncClient(primary.url, wait_for_replicas=1, reconnect_seconds=seconds)

        async with new_client(30) as patient:
            await patient.submit("a")
            replica.process.send_signal(signal.SIGSTOP)
            for _ in range(2):  # the second time, on a new connection, its script writes nothing
                async with new_client(0) as client:
                    with pytest.raises(BrokerError, match="only 0 of 1 replicas") as caught:
                        await client.submit("b", request_id="b")
            assert caught.value.request_id == "b"
            async with new_client(0) as client:
                records = RecordStore(client._session.connection, "owner")
                await records.write_chunk("file", 0, b"data", 60, needs_room=False)
                with pytest.raises(BrokerError, match="only 0 of 1 replicas"):
                    await records.add_file("file", b"info", 60, 1, None)

            async with new_client(0) as client:  # they do not each wait in turn
                many = map(client.submit, itertools.repeat("c", 500), itertools.repeat(greedy()))
                errors = await asyncio.gather(*many, return_exceptions=True)
                connection = client._session.connection  # nor do calls that are not batched
                many = (requests.submit(connection, [("d", b"x")], 5, None, 1) for _ in range(100))
                errors += await asyncio.gather(*many, return_exceptions=True)
            assert {type(error) for error in errors} == {BrokerError}
            assert primary.redis.info("commandstats")["cmdstat_wait"]["calls"] < 20
            num_written = primary.redis.xlen("dfastllm:{default}:requests:5")

            replica.process.send_signal(signal.SIGCONT)
            await patient.submit("b", request_id="b")
        assert replica.redis.xlen("dfastllm:{default}:requests:5") == num_written
