"""All that a key makes Redis keep counts toward its storage quota."""

import asyncio
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import openai
import pytest

from dfastllm.broker import stats
from dfastllm.broker.leases import Room, Write
from tests.gateway.support import (
    CHAT,
    TEXT,
    GatewayProcess,
    batch_when,
    ended,
    line,
    lines_of,
    question,
    refused,
    request_ids,
    slowly,
    start_batch,
    upload,
)
from tests.support.claimers import bench_on
from tests.support.queues import Queue
from tests.support.server import Server
from tests.support.tiny import LLADA
from tests.support.waiting import until

QUOTA = 300_000
HEAVY = {"model": LLADA, "prompt": "a", "n": 8, "max_tokens": 32, "logprobs": 20}
KEYS = [f"sk-{number}" for number in range(9)]


@pytest.fixture(scope="module")
def small():
    with Server("--save", "", "--maxmemory", "10mb") as server, Queue(server) as queue:
        keys = [part for key in KEYS for part in ("--api-key", key)]
        with GatewayProcess(*queue.flags, *keys, "--max-storage-bytes", QUOTA) as gateway:
            queue.worker()
            yield queue, gateway, map(gateway.client_with, KEYS)


@pytest.fixture
def client(small):
    return next(small[2])


def held(queue):
    usage = (queue.redis.memory_usage(queue.prefix + key, samples=0) for key in queue.keys())
    return sum(filter(None, usage))


def kept(client, name, **fields):
    once = {"Idempotency-Key": str(name)}
    try:
        return client.completions.create(
            **HEAVY | fields, extra_body={"ignore_eos": True}, extra_headers=once
        )
    except openai.RateLimitError as error:
        assert error.param == "Idempotency-Key" and "storage quota of" in error.message
        return None


def heavy_batch(client, count=100):
    lines = [line(str(n), HEAVY | {"ignore_eos": True, "seed": n}, url=TEXT) for n in range(count)]
    return start_batch(client, lines, endpoint=TEXT)


def test_kept_replies_and_a_batchs_results_fill_little_more_than_the_quota(small, client):
    queue, _, clients = small
    before = held(queue)
    answers = [kept(client, number) for number in range(20)]
    assert all(answers[:2]) and not any(answers[4:])
    assert QUOTA * 0.8 < held(queue) - before < QUOTA * 1.5
    assert kept(client, 0) == answers[0]  # a retry needs no room
    assert client.completions.create(**HEAVY).choices  # nor does a call that is not kept
    assert "Idempotency-Key" in refused(openai.BadRequestError, heavy_batch, client).message

    client, before, peaks = next(clients), held(queue), []
    batch = heavy_batch(client)
    batch = batch_when(client, batch, lambda now: peaks.append(held(queue)) or now.failed_at)
    assert max(peaks) - before < QUOTA * 2.5  # for a moment, results and their file are both there
    assert [fault.code for fault in batch.errors.data] == ["storage_quota_exceeded"]
    done, undone = (lines_of(client, each) for each in (batch.output_file_id, batch.error_file_id))
    assert [each["custom_id"] for each in done + undone] == list(map(str, range(100)))
    assert 2 <= len(done) == batch.request_counts.completed <= 4
    assert batch.usage.output_tokens == len(done) * 8 * 32
    assert {each["error"]["code"] for each in undone} == {"storage_quota_exceeded"}
    until(lambda: held(queue) - before < QUOTA * 1.5)
    assert upload(next(clients), random.randbytes(QUOTA // 2)).id


def test_duplicates_cannot_swell_a_batchs_file_past_the_quota(small, client):
    before, body = held(small[0]), HEAVY | {"ignore_eos": True, "seed": 1, "n": 1}
    lines = [line(str(n), body, url=TEXT) for n in range(300)]
    batch = ended(client, start_batch(client, lines, endpoint=TEXT))
    assert [fault.code for fault in batch.errors.data] == ["storage_quota_exceeded"]
    done, undone = (lines_of(client, each) for each in (batch.output_file_id, batch.error_file_id))
    assert [each["custom_id"] for each in done + undone] == list(map(str, range(300)))
    assert (len(done), len(undone)) == (batch.request_counts.completed, batch.request_counts.failed)
    assert {each["error"]["code"] for each in undone} == {"storage_quota_exceeded"}
    until(lambda: held(small[0]) - before < QUOTA * 2)


def test_calls_at_once_cannot_all_take_the_same_room(small, client):
    before = held(small[0])
    with ThreadPoolExecutor(20) as pool:
        assert any(pool.map(lambda number: kept(client, number), range(20)))
    assert held(small[0]) - before < QUOTA * 1.5


def test_a_call_that_fails_gives_its_room_back(client):
    for name in range(3):
        refused(openai.BadRequestError, kept, client, name, prompt="a" * 5000)
    assert kept(client, "sound")


def test_a_batch_whose_results_could_pass_the_quota_but_do_not_is_completed(client):
    lines = [line(str(n), question(f"copy {n}23", max_tokens=8000)) for n in range(6)]
    lines = [each | {"body": each["body"] | {"stop": "3"}} for each in lines]
    batch = ended(client, start_batch(client, lines))
    assert (batch.status, batch.request_counts.completed, batch.errors) == ("completed", 6, None)


def test_a_running_batch_stops_when_the_quota_fills_and_keeps_its_results(slow):
    lines = [line(str(n), question(f"copy {n}") | slowly()) for n in range(100)]
    flags = [*slow.flags, "--api-key", "sk-running"]
    with (
        GatewayProcess(*flags, "--max-storage-bytes", QUOTA) as gateway,
        GatewayProcess(*flags) as generous,
    ):
        client = gateway.client_with("sk-running")
        batch = start_batch(client, lines)
        batch_when(client, batch, lambda now: now.in_progress_at and now.request_counts.completed)
        upload(generous.client_with("sk-running"), random.randbytes(QUOTA))
        batch = ended(client, batch)
        assert (batch.status, batch.errors.data[0].code) == ("failed", "storage_quota_exceeded")
        done, undone = (lines_of(client, f) for f in (batch.output_file_id, batch.error_file_id))
        assert len(done) == batch.request_counts.completed == 100 - len(undone)


def test_ended_batches_and_the_idempotency_keys_of_deleted_files_count(client):
    filler = upload(client, random.randbytes(QUOTA - 30_000))
    unsound, metadata = upload(client, b"no"), {str(n): "x" * 512 for n in range(16)}

    def fail_batches():
        fields = {"input_file_id": unsound.id, "endpoint": CHAT, "completion_window": "1h"}
        for _ in range(4):
            assert ended(client, client.batches.create(**fields, metadata=metadata)).failed_at

    def replace_files():
        for name in map(str, range(12)):
            client.files.delete(upload(client, b"a", extra_headers={"Idempotency-Key": name}).id)

    for fill in (fail_batches, replace_files):
        assert "storage quota" in refused(openai.BadRequestError, fill).message
    client.files.delete(filler.id)
    replace_files()


def test_a_kept_reply_stops_counting_when_it_expires(small):
    queue, flags = small[0], ["--max-storage-bytes", 50_000, "--retention-seconds", 1]
    with GatewayProcess(*queue.flags, *flags) as gateway:
        assert kept(gateway.client, "first")
        until(lambda: kept(gateway.client, "second"))


def test_calls_under_way_and_what_they_leave_behind_are_bounded_too(queue):
    flags = ["--max-storage-bytes", QUOTA, "--max-answer-bytes", QUOTA]
    large = question("a" * (QUOTA * 4 // 10))
    with GatewayProcess(*queue.flags, *flags) as gateway:
        with ExitStack() as calls:
            for _ in range(2):
                calls.enter_context(closing(gateway.send("POST", CHAT, large)))
            until(lambda: len(request_ids(queue)) == 2)
            status, message = gateway.refusal("POST", CHAT, large)
            assert (status, "calls under way" in message) == (429, True)
        until(lambda: gateway.count(f"POST {CHAT}", 499) == 2)
        assert gateway.refusal("POST", CHAT, large)[0] == 429


@pytest.mark.parametrize("in_batch", [False, True])
async def test_dead_letters_count_until_they_are_purged_and_must_fit(queue, in_batch):
    async def die(body):
        """The worker takes the request, and says that it broke a step."""
        if in_batch:
            batch = start_batch(client, [line("a", body)])
        else:
            call = threads.submit(gateway.refusal, "POST", CHAT, body)
        while not (claims := (await worker.leases.sync(room=Room(1))).claims):
            await asyncio.sleep(0.02)
        await worker.write(Write(claims[0], 1).releasing("it broke"))
        assert ended(client, batch).request_counts.failed if in_batch else call.result()[0] == 500
        until(lambda: not queue.redis.zcard(f"{queue.prefix}open-batches"))

    def fits():
        with suppress(openai.BadRequestError):
            return client.files.delete(upload(client, random.randbytes(QUOTA * 7 // 10)).id)

    flags = ["--queue", f"{LLADA}={queue.name}", "--max-storage-bytes", QUOTA]
    large = question("a" * (QUOTA * 6 // 10))
    with (
        GatewayProcess("--redis-url", queue.url, *flags) as gateway,
        ThreadPoolExecutor(1) as threads,
    ):
        async with bench_on(queue) as bench:
            client, worker = gateway.client, await bench.worker("w", max_attempts=1)
            assert fits()
            await die(large)
            until(lambda: queue.redis.keys(f"{queue.prefix}letter:*"))
            assert not fits()
            if not in_batch:  # a batch would be refused
                await die(large)
                until(lambda: "has no dead letter" in gateway.log)
            [letter] = [each async for each in stats.dead_letters(bench.connection)]
            await stats.delete_dead_letter(bench.connection, letter)
            assert fits()
