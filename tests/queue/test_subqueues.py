"""Who gets what from the scripts, call by call, and what that costs Redis."""

import random
import zlib
from itertools import takewhile

import pytest

from dfastllm import BrokerError, QueueFullError, ValidationError
from dfastllm.api.progress import StepRecord
from dfastllm.broker import jobs, requests, wire
from dfastllm.broker.jobs import JobHeader, QueuedRow
from dfastllm.broker.leases import Heartbeat, Receipt, Room, Write
from dfastllm.broker.stats import queue_load
from tests.support.claimers import bench_on
from tests.support.queues import Queue
from tests.support.server import Server


@pytest.fixture
async def bench(queue):
    async with bench_on(queue) as bench:
        yield bench


@pytest.fixture
def own():
    """A queue on a server whose counters and settings are the test's own."""
    with Server("--save", "") as server, Queue(server) as queue:
        yield queue


def too_large(claimer, request_id, tokens, seq=1):
    error = ValidationError(f"needs {tokens}", field="max_tokens")
    return Write(claimer.claims[request_id], seq).declining(error, tokens, "r")


def lapse(queue, *ids):
    queue.redis.zadd(f"{queue.prefix}leases:5", dict.fromkeys(ids, 1))


async def test_jobs_take_turns_and_single_requests_keep_their_order(bench, queue):
    workers = [await bench.worker(name) for name in "abc"]
    await bench.job("long", 400)
    await bench.submit("first", "second")
    await bench.job("short", 1)
    await bench.submit("third")
    order = [each for n in range(8) for each in await workers[n % 3].claim(1)]
    assert order == ["long:1", "first", "short:1", "long:2", "second", "long:3", "third", "long:4"]

    await bench.job("other", 400)
    assert await workers[0].claim(4) == ["long:5", "long:6", "other:1", "other:2"]
    for name in ("long", "other", "short"):
        await jobs.sweep(bench.connection, name, "delete")
    for worker in workers:
        await worker.finish(*worker.claims)
    assert queue.leaks() == set()


async def test_a_job_behind_thousands_of_rows_and_many_jobs_gets_its_turn(bench):
    worker = await bench.worker("a")
    await bench.job("long", 2500)
    for number in range(100):
        await bench.job(f"job-{number}", 2)
    while (await worker.leases.sync(room=Room(0))).status == "more":
        pass
    order = [each for _ in range(101) for each in await worker.claim(1)]
    assert order == ["long:1", *(f"job-{number}:1" for number in range(100))]


async def test_rows_that_join_their_subqueue_at_once_hide_no_entry_and_come_once(bench, queue):
    async def add(job, number):
        row = QueuedRow(number, 5, f"{job}:{number}".encode() * (2000 if number == 20 else 1))
        await jobs.add_rows(bench.connection, JobHeader(job, b"shared", b""), [row])

    worker = await bench.worker("a")
    await bench.submit("first")
    assert await worker.claim(1) == ["first"]
    for number in range(1, 41):
        await add("a", number)
        if number % 7 == 0:
            await add("b", number // 7)
        if number == 30:
            assert queue.redis.llen(f"{queue.prefix}lane:5:a") == 30
            await bench.submit("between")
    await jobs.sweep(bench.connection, "a", "abort", only_row=9)
    queue.redis.delete(f"{queue.prefix}abort:a")
    subqueue = f"{queue.prefix}lane:5:a"
    queue.redis.linsert(subqueue, "after", *[queue.redis.lindex(subqueue, 2)] * 2)

    claimed = await worker.claim(100)
    assert [each for each in claimed if each[:2] == "a:"] == [
        f"a:{number}" for number in range(1, 41) if number != 9
    ]
    assert (len(claimed), "between" in claimed) == (39 + 5 + 1, True)
    assert all(
        worker.claims[each].payload.startswith(each.encode()) for each in claimed if ":" in each
    )


async def test_a_claim_of_large_rows_stops_at_a_few_megabytes(bench):
    worker = await bench.worker("a")
    rows = [QueuedRow(number, 5, b"x" * 2**20) for number in range(1, 13)]
    await jobs.add_rows(bench.connection, JobHeader("large", b"", b""), rows)
    while (await worker.leases.sync(room=Room(0))).status == "more":
        pass
    assert [len(await worker.claim(32)) for _ in range(2)] == [8, 4]


async def test_a_subqueue_whose_last_entry_ends_in_its_turn_is_served_again(bench, queue):
    worker, ids = await bench.worker("a"), [f"r{number}" for number in range(230)]
    await requests.submit(bench.connection, [(each, b"x") for each in ids], 5, 0, len(ids))
    await worker.claim(0)
    await requests.abort(bench.connection, ids[200:])
    assert await worker.claim(32) == []  # it stops at 200 expired requests, in mid-turn
    assert queue.leaks() == set()
    await bench.submit("new")
    assert await worker.claim(1) == ["new"]


async def test_after_an_outage_a_worker_does_not_claim_the_rows_that_it_holds(bench, queue):
    worker = await bench.worker("a", max_attempts=1)
    await bench.job("job", 5)
    held = [worker.claims[each] for each in await worker.claim(4)]
    lapse(queue, *worker.claims)
    queue.redis.pexpire(f"{queue.prefix}worker:a", 200_000)  # of a lease of 999 s
    for renewed, status, claimed in [(held[:1], "unregistered", []), (held, "ok", ["job:5"])]:
        synced = await worker.leases.sync(
            heartbeat=Heartbeat(worker.info, renewed), room=Room(4, 4)
        )
        assert (synced.status, [each.request_id for each in synced.claims]) == (status, claimed)
    assert await worker.finish(*worker.claims) == [Receipt.TAKEN] * 4


async def test_one_worker_drains_for_a_last_attempt_and_the_others_go_on(bench, queue):
    dead, first, second, third = [await bench.worker(name) for name in "dabc"]
    await bench.submit("last")
    for _ in range(2):
        assert await dead.claim(1) == ["last"]
        lapse(queue, "last")
    await bench.submit(*"123456")
    await first.claim(1, num_held=1)
    assert await first.claim(2, num_held=1) == []
    assert len(await second.claim(2, num_held=1) + await third.claim(2, num_held=1)) == 4
    await bench.submit("urgent", priority=0)
    assert await first.claim(2, num_held=1) == ["urgent"]
    assert (await first.claim(2), first.claims["last"].alone) == (["last"], True)


async def test_a_starved_last_attempt_stops_only_its_own_priority_and_below(bench, queue):
    dead, busy = await bench.worker("dead"), await bench.worker("busy")
    await bench.submit("last")
    for _ in range(2):
        assert await dead.claim(1) == ["last"]
        lapse(queue, "last")
    queue.redis.hset(f"{queue.prefix}queue", "served:5", 0)
    await bench.submit("urgent", priority=0)
    await bench.submit("same")
    await bench.submit("below", priority=6)
    busy.leases.starvation_seconds = 0
    queue.redis.hset(f"{queue.prefix}queue", "served:6", 2**50)
    assert (await busy.claim(4, num_held=1))[-1:] == ["urgent"]
    queue.redis.hset(f"{queue.prefix}queue", "served:5", 2**50)
    await bench.submit("later")
    assert await busy.claim(4, num_held=1) == []
    assert (await busy.leases.sync(room=Room(4, 1))).draining_for_priority == 5


async def test_a_last_attempt_that_gives_way_is_not_blamed_for_a_crash(bench, queue):
    worker = await bench.worker("a")
    await bench.submit("last")
    for _ in range(2):
        assert await worker.claim(1) == ["last"]
        lapse(queue, "last")
    assert (await worker.claim(1), worker.claims["last"].alone) == (["last"], True)
    await bench.submit("urgent", priority=0)
    assert len((await worker.leases.sync(room=Room(1, 1, displacing=5))).claims) == 1
    lapse(queue, "last")
    assert (await worker.claim(1), worker.claims["last"].alone) == (["last"], True)
    lapse(queue, "last")
    assert (await worker.claim(1), queue.events("last")[0][b"type"]) == ([], b"failed")


@pytest.mark.parametrize("is_starved", [False, True])
@pytest.mark.parametrize("num_ended", [100, 450])
async def test_a_job_behind_many_that_have_ended_gets_the_next_turn(bench, num_ended, is_starved):
    worker = await bench.worker("a", starvation_seconds=0)
    for number in range(num_ended + 1):
        await bench.job(f"job-{number}", 1)
    await worker.claim(0)
    for number in reversed(range(num_ended)):
        await jobs.sweep(bench.connection, f"job-{number}", "abort")
    if is_starved:
        await bench.submit("urgent", priority=0)
    while (synced := await worker.leases.sync(room=Room(1))).status == "more":
        assert not synced.claims
    assert [(each.job_id, each.starved) for each in synced.claims] == [
        (f"job-{num_ended}", is_starved)
    ]


async def test_a_request_whose_entry_was_deleted_by_hand_fails_once_its_lease_ends(bench, queue):
    worker = await bench.worker("a")
    await bench.submit("deleted", "other")
    await worker.claim(2)
    queue.redis.xdel(f"{queue.prefix}requests:5", worker.claims["deleted"].entry_id)
    await worker.finish("other")
    assert await worker.claim(1) == []
    lapse(queue, "deleted")
    assert await worker.claim(1) == []
    assert (queue.events("deleted")[0][b"error"], queue.leaks()) == (b"BrokerError", set())


@pytest.mark.parametrize("has_begun", [False, True])
async def test_what_is_too_large_waits_for_a_larger_worker_as_long_as_one_lives(
    bench, queue, has_begun
):
    small, medium, large = [await bench.worker(str(size), size) for size in (100, 200, 300)]
    await bench.submit("fits", "outlives", "never")
    await small.claim(3)
    if has_begun:
        await small.write(*(Write(claim, 1, b"log") for claim in small.claims.values()))
    needs = {"fits": 300, "outlives": 201, "never": 301}
    receipts = await small.write(*(too_large(small, *need) for need in needs.items()))
    assert receipts == [Receipt.PUT_BACK, Receipt.PUT_BACK, Receipt.TAKEN]
    assert (await queue_load(bench.connection)).backlogs[5][:2] == (2, 0)
    if has_begun:
        lapse(queue, "fits")  # a worker of 0.2 leaves it a lease, beside its place in the sub-queue
    assert await small.claim(3) + await medium.claim(3) == []
    assert await large.claim(1) == ["fits"]
    assert (large.claims["fits"].attempts, large.claims["fits"].progress) == (1, b"log" * has_begun)
    await large.finish("fits")

    queue.redis.zadd(f"{queue.prefix}kinds", {"300 r 0 9": 1})  # a lease after its last heartbeat
    assert await small.claim(3) == []
    for name in ("outlives", "never"):
        with pytest.raises(ValidationError, match=f"needs {needs[name]}") as caught:
            wire.decode_output(queue.events(name)[0], name)
        assert caught.value.field == "max_tokens"
    assert queue.leaks() == set()


@pytest.mark.parametrize("who", ["one back from an outage", "another priority"])
async def test_who_counts_as_able_to_take_it(bench, queue, who):
    small = await bench.worker("small", 100)
    if who == "another priority":
        await bench.worker("large", 300, priorities=range(5))
    else:
        queue.redis.delete(f"{queue.prefix}worker:small", f"{queue.prefix}kinds")
        await small.beat()
    await bench.submit("large")
    await small.claim(1)
    expected = Receipt.TAKEN if who == "another priority" else Receipt.PUT_BACK
    assert await small.write(too_large(small, "large", 300)) == [expected]


async def test_a_small_worker_does_not_sort_through_a_whole_job(bench):
    small, large = await bench.worker("small", 100), await bench.worker("large", 300)
    await bench.job("long", 1500)
    while claimed := await small.claim(250):
        await small.write(*(too_large(small, each, 300) for each in claimed))
    assert len(small.claims) == 1000
    assert (await queue_load(bench.connection)).backlogs[5].waiting == 1500
    assert len(await large.claim(1500)) == 1500


async def test_a_submit_wakes_the_idlest_worker_alone_and_a_backlog_wakes_more(bench, queue):
    def woken():
        queue.redis.publish(f"{queue.prefix}end", "")
        channels = (message["channel"].decode() for message in listener.listen())
        return [each.split(":")[-2] for each in takewhile(lambda c: c[-3:] != "end", channels)]

    workers = {name: await bench.worker(name) for name in ("busy", "dead", "idle", "other")}
    for num_held, name in enumerate(["dead", "idle", "other", "busy"]):
        await workers[name].claim(1, num_held)
    with queue.redis.pubsub(ignore_subscribe_messages=True) as listener:
        names = [f"worker:{name}:work" for name in workers.keys() - {"dead"}] + ["work", "end"]
        listener.subscribe(*(queue.prefix + name for name in names))
        for _ in names:
            listener.parse_response()
        await bench.submit("1", "2", "3")
        assert woken() == ["idle"]
        await workers["idle"].claim(1)
        assert woken() == ["other", "busy"]


async def test_a_workers_calls_cost_the_same_in_a_fleet_of_any_size(own):
    async def cost(name):
        await bench.job(name, 8, shared=b"template" * 10_000)
        await worker.claim(1)
        own.redis.delete(f"{own.prefix}load")
        own.redis.config_resetstat()
        await worker.beat(wants_load=True)
        claimed = await worker.claim(7)
        assert {worker.claims[each].shared for each in claimed} == {b"template" * 10_000}
        await worker.finish(f"{name}:1", *claimed)
        info = own.redis.info("everything")
        calls = sum(value["calls"] for key, value in info.items() if key.startswith("cmdstat_"))
        return calls, info["total_net_output_bytes"] < 2000

    async with bench_on(own) as bench:
        worker = await bench.worker("a")
        costs = []
        for size in (40, 200):
            for number in range(size):
                await (await bench.worker(f"other-{number}")).claim(1)
            costs.append(await cost(f"job-{size}"))
        assert costs == [(costs[0][0], True)] * 2


async def test_a_chunk_costs_redis_five_commands_and_only_its_own_abort_stops_it(own):
    async def cost(seq, ids):
        own.redis.config_resetstat()
        receipts = await worker.write(*(Write(worker.claims[i], seq, b"log", [b"c"]) for i in ids))
        assert receipts == [Receipt.TAKEN] * len(ids)
        return sum(each["calls"] for each in own.redis.info("commandstats").values())

    ids = [f"r{number}" for number in range(22)]
    async with bench_on(own) as bench:
        worker = await bench.worker("a")
        await bench.submit(*ids)
        await worker.claim(len(ids))
        with own.redis.pubsub() as listener:
            listener.subscribe(*(f"{own.prefix}reply:{each}" for each in ids[:-1]))
            listener.ssubscribe(f"{own.prefix}reply:{ids[-1]}")
            for _ in ids:
                listener.parse_response()
            await cost(1, ids)
            assert len({listener.parse_response()[1] for _ in ids}) == len(ids)
            assert await cost(2, ids[:18]) - await cost(2, ids[18:20]) == 5 * 16
        own.redis.set(f"{own.prefix}abort:r1", 1)
        receipts = await worker.write(*(Write(worker.claims[i], 3, b"log") for i in ids[:3]))
        assert receipts == [Receipt.TAKEN, Receipt.ABORTED, Receipt.TAKEN]


async def test_a_job_that_is_made_again_under_its_id_is_not_run_with_the_old_template(bench, queue):
    worker = await bench.worker("a")
    for number, shared in enumerate([b"old", b"new"]):
        await bench.job("job", 1, shared)
        queue.redis.hincrby(f"{queue.prefix}job:job", "created", number)  # a millisecond later
        assert (await worker.claim(1), worker.claims["job:1"].shared) == (["job:1"], shared)
        await jobs.sweep(bench.connection, "job", "delete")


async def test_reading_works_while_redis_refuses_writes_and_status_lists_every_job(own):
    async with bench_on(own) as bench:
        worker = await bench.worker("a")
        await bench.submit("single")
        await worker.finish(*await worker.claim(1), text="kept")
        own.client.submit_job(["a"], job_id="read")
        await worker.finish(*await worker.claim(1), text="kept")
        for number in range(250):
            await bench.job(f"job-{number}", 1)
    own.redis.config_set("min-replicas-to-write", 1)
    client = own.new_client(reconnect_seconds=0)
    with pytest.raises(BrokerError, match="NOREPLICAS"):
        client.submit("a")
    assert next(client.get_job("read").results())["text"] == "kept"
    async with bench_on(own) as bench:
        [reply] = await requests.read(bench.connection, [("single", requests.TERMINAL_ONLY)])
        assert reply.entries[0][1][b"type"] == b"completed"
    shown = own.command("status", "--reconnect-seconds", 0).stdout
    assert ("Jobs: 251" in shown, shown.count(": running, ")) == (True, 250)


@pytest.mark.parametrize("is_info_hidden", [False, True])
async def test_a_result_that_does_not_fit_is_put_back_and_small_ones_go_on(own, is_info_hidden):
    if is_info_hidden:
        own.redis.execute_command("ACL", "SETUSER", "default", "-info")
    async with bench_on(own) as bench:
        worker = await bench.worker("a")
        await bench.job("grows", 3)
        rows = [QueuedRow(number, 5, b"x" * 999) for number in (1, 2)]
        await jobs.add_rows(bench.connection, JobHeader("shrinks", b"", b""), rows)
        assert await worker.claim(3) == ["grows:1", "grows:2", "shrinks:1"]
        assert await worker.finish("grows:1") == [Receipt.TAKEN]

        own.redis.config_set("maxmemory", 1)
        await worker.write(Write(worker.claims["grows:2"], 1, b"log"))
        assert not own.redis.exists(f"{own.prefix}progress:grows:2")
        assert await worker.finish("grows:2", "shrinks:1") == [Receipt.PUT_BACK, Receipt.TAKEN]
        assert await worker.claim(3) == ["shrinks:2"]
        assert (await queue_load(bench.connection)).held_jobs == 1
        with pytest.raises(QueueFullError):
            await bench.job("another", 1)

        own.redis.config_set("maxmemory", 0)
        assert await worker.claim(3) == ["grows:2", "grows:3"]
        assert worker.claims["grows:2"].attempts == 1
        assert (await queue_load(bench.connection)).held_jobs == 0


@pytest.mark.parametrize("seed", range(8))
async def test_whatever_happens_nothing_is_stranded_in_a_subqueue_or_held_twice(bench, queue, seed):
    rng, holders, singles, job_ids = random.Random(seed), {}, [], []
    workers = [await bench.worker(str(size), size) for size in (100, 200, 300)]

    async def claim(worker):
        for each in await worker.claim(rng.randint(1, 6), rng.randint(0, 1)):
            assert each not in holders
            holders[each] = worker

    async def write(each):
        worker = holders.pop(each)
        own, tokens = worker.claims[each], zlib.crc32(each.encode()) % 320
        action = rng.choice(["finish", "save", "release", "lapse", "lapse"])
        if tokens > worker.info.max_tokens_per_batch:
            await worker.write(too_large(worker, each, tokens))
        elif action == "finish":
            await worker.finish(each)
        elif action == "lapse":
            queue.redis.zadd(f"{queue.prefix}leases:5", {each: 1}, xx=True)
        else:
            progress = wire.encode_progress([StepRecord(0, (), "", ())]) * (action == "save")
            await worker.write(Write(own, own.seq + 1, progress).releasing())

    for number in range(200):
        action = rng.choices(["submit", "job", "abort", "claim", "write"], [4, 2, 1, 8, 20])[0]
        if action == "submit":
            singles.append(f"single-{number}")
            await bench.submit(singles[-1])
        elif action == "job":
            job_ids.append(f"job-{number}")
            await bench.job(job_ids[-1], rng.randint(1, 5))
        elif action == "abort" and singles and job_ids:
            await requests.abort(bench.connection, [rng.choice(singles)])
            await jobs.sweep(bench.connection, rng.choice(job_ids), rng.choice(["abort", "retry"]))
        elif action == "claim":
            await claim(rng.choice(workers))
        elif holders:
            await write(rng.choice(list(holders)))

    for each, worker in holders.items():
        await worker.finish(each)
    while claimed := await workers[-1].claim(50):
        await workers[-1].finish(*claimed)
    assert [len(queue.events(each)) for each in singles] == [1] * len(singles)
    assert [job.finished for job in await jobs.list_jobs(bench.connection)] == [True] * len(job_ids)
    assert queue.leaks() == set()


async def test_after_an_outage_nothing_fails_before_larger_workers_can_be_back(bench, queue):
    small = await bench.worker("small", 100, lease_seconds=100)
    assert queue.redis.ttl(f"{queue.prefix}kinds") > 100
    await bench.submit("large")
    await small.claim(1)
    queue.redis.delete(f"{queue.prefix}worker:small", f"{queue.prefix}kinds")
    assert await small.write(too_large(small, "large", 300)) == [Receipt.PUT_BACK]


async def test_failed_rows_are_held_too_but_a_run_that_takes_its_results_is_not(own):
    async with bench_on(own) as bench:
        worker = await bench.worker("a")
        await bench.job("fails", 2)
        rows = [QueuedRow(number, 5, b"x") for number in (1, 2)]
        await jobs.add_rows(bench.connection, JobHeader("run", b"", b""), rows, unsent=0)
        assert await worker.claim(3) == ["fails:1", "fails:2", "run:1"]
        own.redis.config_set("maxmemory", 1)
        failure = Write(worker.claims["fails:1"], 1).finishing(ValidationError("bad"))
        receipts = await worker.write(failure, too_large(worker, "fails:2", 300))
        assert receipts + await worker.finish("run:1") == [Receipt.PUT_BACK] * 2 + [Receipt.TAKEN]
        assert await worker.claim(3) == []
        await jobs.drain(bench.connection, "run", [1])
        assert await worker.claim(3) == ["run:2"]
