"""Calls that are ready together go together, and each request still fares as it would alone."""

import asyncio

import pytest

from dfastllm import BrokerError, NotFoundError, QueueFullError, ValidationError
from dfastllm.broker import requests
from dfastllm.broker.leases import Write
from dfastllm.broker.redis.connection import Connection
from dfastllm.broker.requests import MAX_CALL_BYTES
from dfastllm.broker.tasks import cancel_all
from dfastllm_producer import AsyncClient
from dfastllm_producer.client import batcher as batcher_module
from dfastllm_producer.client import handle as handle_module
from dfastllm_producer.client.async_client import InternalClient
from dfastllm_producer.client.batcher import MOST_ITEMS, Batcher
from tests.support.claimers import bench_on
from tests.support.proxy import Proxy
from tests.support.server import Server


class Far:
    """The far end of a batcher. It doubles each item, once it is let go."""

    def __init__(self):
        self.calls, self.may_answer, self.num_cancelled = [], asyncio.Event(), 0
        self.batcher = Batcher(self.send)

    async def send(self, items):
        self.calls.append(items)
        try:
            await self.may_answer.wait()
        except asyncio.CancelledError:
            self.num_cancelled += 1
            raise
        return [2 * item for item in items]

    async def ask(self, *items, size=0):
        tasks = [asyncio.create_task(self.batcher.ask(item, size)) for item in items]
        await turns()
        return tasks


async def turns():
    for _ in range(10):
        await asyncio.sleep(0)


@pytest.fixture
def patient(monkeypatch):
    monkeypatch.setattr(batcher_module, "_PATIENCE_SECONDS", 999)


@pytest.fixture(scope="module")
def server():
    """Scripts are counted for a whole server, and on the shared one a worker keeps calling."""
    with Server("--save", "") as own:
        yield own


def scripts_run(queue):
    return queue.redis.info("commandstats").get("cmdstat_evalsha", {"calls": 0})["calls"]


async def test_a_lone_item_goes_at_once_and_others_gather_behind_it(patient):
    far = Far()
    tasks = await far.ask(1)
    assert far.calls == [[1]]
    tasks += await far.ask(2) + await far.ask(3, 4)
    tasks.pop(2).cancel()
    far.may_answer.set()
    assert (await asyncio.gather(*tasks), far.calls) == ([2, 4, 8], [[1], [2, 4]])


@pytest.mark.parametrize(
    ("count", "size", "lengths"),
    [(MOST_ITEMS + 1, 0, [MOST_ITEMS, 1]), (5, MAX_CALL_BYTES // 2, [2, 2, 1]), (2, 2**24, [1, 1])],
)
async def test_a_call_is_bounded_in_count_and_in_bytes(count, size, lengths):
    far = Far()
    far.may_answer.set()
    answers = await asyncio.gather(*await far.ask(*range(count), size=size))
    assert (answers, [*map(len, far.calls)]) == ([2 * n for n in range(count)], lengths)


async def test_a_slow_call_does_not_hold_up_the_next_and_closing_answers_all():
    far = Far()
    tasks = await far.ask(1) + await far.ask(2)
    async with asyncio.timeout(30):
        while len(far.calls) < 2:
            await asyncio.sleep(0.01)
    tasks += await far.ask(3)
    await far.batcher.close()
    errors = await asyncio.gather(*tasks, far.batcher.ask(4), return_exceptions=True)
    assert [type(error) for error in errors] == [BrokerError] * 4


async def test_a_call_is_cancelled_only_with_its_last_caller():
    far = Far()
    for num_cancelled, task in enumerate(await far.ask(1, 2)):
        task.cancel()
        await turns()
        assert far.num_cancelled == num_cancelled


async def test_each_submit_of_a_call_is_accepted_or_refused_alone(queue):
    queue.client.submit("a", request_id="used", priority=0).abort()  # so both scripts are loaded
    queue.client.submit_job(["a"], job_id="job")
    queue.redis.set(f"{queue.prefix}requests:3", "no stream")
    async with AsyncClient(queue.url, queue.name, max_pending=2) as client:
        await client.get("used")
        before = scripts_run(queue)
        cases = [
            (client.submit("b", request_id="used", priority=0), ValidationError),
            (client.submit("a", request_id="used", priority=0), None),
            (client.submit("a", request_id="job"), ValidationError),
            (client.submit("a", priority=3), BrokerError),
            (client.submit("a", request_id="twin"), None),
            (client.submit("a", request_id="twin"), None),
            (client.submit("b", request_id="twin"), ValidationError),
            (client.submit_batch(["a", "b"]), QueueFullError),
            (client.submit("a", request_id="hasty", expires_in=0), None),
            (client.submit("a"), QueueFullError),
            (client.submit("a", request_id="other", priority=4), None),
        ]
        ends = await asyncio.gather(*(call for call, _ in cases), return_exceptions=True)
        assert scripts_run(queue) - before == 2  # the second aborts what `submit_batch` had sent
        assert [type(e) if isinstance(e, Exception) else None for e in ends] == [
            c[1] for c in cases
        ]
        entries = [fields for _, fields in queue.redis.xrange(f"{queue.prefix}requests:5")]
        assert [(e[b"id"], b"deadline" in e) for e in entries] == [(b"twin", 0), (b"hasty", 1)]
        assert queue.redis.hmget(f"{queue.prefix}queue", "waiting:4", "waiting:5") == [b"1", b"2"]

        await asyncio.gather(ends[4].abort(), ends[5].abort())
        queue.redis.set(f"{queue.prefix}request:broken", "no hash")
        reads = [ends[4].result(), ends[8].result(), client.get("broken"), client.get("other")]
        aborted, expired, broken, other = await asyncio.gather(*reads, return_exceptions=True)
    assert aborted.aborted and "expired" in expired.message
    assert (type(broken), other.request_id) == (NotFoundError, "other")


async def test_a_batch_that_is_sent_again_doubles_nothing_and_leaves_no_orphan(server, queue):
    with Proxy(server.port) as proxy:
        async with AsyncClient(proxy.url, queue.name) as client:
            await client.submit("first", priority=0)
            proxy.go_silent()
            leaving = asyncio.create_task(client.generate("a"))
            staying = asyncio.gather(*(client.submit("a", request_id=f"r{n}") for n in range(3)))
            await turns()
            leaving.cancel()
            await asyncio.wait([leaving])  # its caller has gone long before the call is repeated
            proxy.cut()
            await staying
            stream = f"{queue.prefix}requests:5"
            async with asyncio.timeout(30):
                while queue.redis.xlen(stream) > 3:
                    await asyncio.sleep(0.01)
    assert [fields[b"id"] for _, fields in queue.redis.xrange(stream)] == [b"r0", b"r1", b"r2"]


async def test_when_redis_is_away_each_error_names_its_own_request(queue):
    pytest.importorskip("tblib.pickling_support").install(BrokerError)  # as Dask does
    async with AsyncClient("unix:///no/such/socket", queue.name) as client:
        submits = (client.submit("a", request_id=name) for name in "xy")
        errors = await asyncio.gather(*submits, return_exceptions=True)
    assert [(type(error), error.request_id) for error in errors] == [(BrokerError, n) for n in "xy"]


async def test_large_results_are_read_a_few_at_a_time(queue):
    names = [f"r{n}" for n in range(5)]
    async with bench_on(queue) as bench, AsyncClient(queue.url, queue.name) as client:
        await bench.submit(*names)
        worker = await bench.worker("w")
        for name in await worker.claim(5):
            await worker.finish(name, text=name * (MAX_CALL_BYTES // 4))
        cursors = [(name, requests.TERMINAL_ONLY) for name in names]
        assert len(await requests.read(bench.connection, cursors)) == 2
        handles = await asyncio.gather(*map(client.get, names))
        outputs = await asyncio.gather(*(handle.result() for handle in handles))
    assert [output.outputs[0].text[:2] for output in outputs] == names


async def test_a_stream_is_read_on_only_from_an_entry_of_its_own_that_is_still_there(queue):
    async with bench_on(queue) as bench:
        await bench.submit("a", "b")
        worker = await bench.worker("w")
        await worker.claim(2)
        await worker.write(*(Write(worker.claims[n], 1, b"", [b"0", b"1", b"2"]) for n in "ab"))
        a, b = (
            [entry_id.decode() for entry_id, _ in queue.redis.xrange(f"{queue.prefix}reply:{name}")]
            for name in "ab"
        )
        queue.redis.xdel(f"{queue.prefix}reply:b", b[1])
        queue.redis.xadd(f"{queue.prefix}reply:shared", {"id": "another"}, id=a[0])

        async def read_on(*cursors):
            pages = await requests.read_on(bench.connection, cursors)
            return [page and [event[b"data"] for _, event in page] for page in pages]

        own = [("a", entry_id) for entry_id in a]
        others = ("b", b[1]), ("shared", a[0]), ("gone", a[0])
        assert await read_on(*own, *others) == [[b"1", b"2"], [b"2"], [], None, None, None]
        queue.redis.set(f"{queue.prefix}reply:gone", "no stream")
        assert await read_on(own[0], ("gone", a[0])) == [None, None]  # so `read` will tell


async def test_streams_with_large_chunks_are_not_read_on_all_in_one_call(queue, monkeypatch):
    async def entries_after(connection, streams, *others):
        calls.append(len(streams))
        return await real(connection, streams, *others)

    async def follow(name):
        async for _ in client.events(name, with_chunks=True):
            seen.append(name)

    real, calls, seen, names = Connection.entries_after, [], [], list("abcdef")
    monkeypatch.setattr(Connection, "entries_after", entries_after)
    monkeypatch.setattr(handle_module, "POLL_SECONDS", 60)
    chunk = b"x" * (MAX_CALL_BYTES // requests.READ_PAGE // 3)
    async with bench_on(queue) as bench, InternalClient(bench.connection.settings) as client:
        await bench.submit(*names)
        worker = await bench.worker("w")
        await worker.claim(len(names))
        followers = [asyncio.create_task(follow(name)) for name in names]
        for seq in (1, 2, 3):
            await worker.write(*(Write(worker.claims[n], seq, b"", [chunk]) for n in names))
            while len(seen) < seq * len(names):
                await asyncio.sleep(0.01)
        await cancel_all(followers)
    assert max(calls) == 2
