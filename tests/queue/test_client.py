import asyncio
import logging
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple

import msgpack
import pytest

import dfastllm
from dfastllm import BrokerError, NotFoundError, QueueFullError, SamplingParams, ValidationError
from dfastllm_producer import AsyncClient, Client
from tests.engine.test_sampling import MIXED
from tests.support.checkpoints import copy_checkpoint
from tests.support.jobs import distinct
from tests.support.queues import Queue
from tests.support.server import Server
from tests.support.tiny import LLADA, chat, greedy, slow
from tests.support.waiting import free_port, until


def test_importing_the_clients_loads_no_torch():
    program = "import sys, dfastllm_producer, dfastllm.cli.root; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


def test_every_option_gives_through_the_queue_what_the_engine_gives(served, llada):
    params = [greedy(seed=2**63 + i, **fields) for i, fields in enumerate(MIXED)]
    prompts = [chat("shuffle 1234567")] * len(params)
    handles = served.client.submit_batch(prompts, params)
    for handle, expected in zip(handles, llada.generate_batch(prompts, params), strict=True):
        output = handle.result()
        assert (output.request_id, output.model, output.prompt) == (
            handle.request_id,
            LLADA,
            prompts[0],
        )
        assert output.metrics.forward_passes == expected.metrics.forward_passes
        assert (
            output.metrics.queue_seconds
            <= output.metrics.first_chunk_seconds
            <= output.metrics.total_seconds
        )
        for got, want in zip(output.outputs, expected.outputs, strict=True):
            assert (got.text, got.token_ids, got.finish_reason) == (
                want.text,
                want.token_ids,
                want.finish_reason,
            )
            assert got.cumulative_logprob == pytest.approx(want.cumulative_logprob, abs=1e-3)
            assert [[t.token for t in e.top] for e in got.logprobs or ()] == [
                [t.token for t in e.top] for e in want.logprobs or ()
            ]
        chunks = list(handle.stream())
        assert [(c.index, c.new_text, c.finished) for c in chunks] == [
            (c.index, c.text, True) for c in output.outputs
        ]
        assert list(handle.stream(after=chunks[0].id)) == chunks[1:]


def test_each_step_is_published_and_a_stream_replays_and_resumes(queue):
    queue.worker(step_seconds=0.05)
    handle = queue.client.submit(chat("copy 0123456789"), slow(12, n=2))
    for chunk in handle.stream():
        first = chunk
        break  # which aborts nothing
    other = queue.new_client().get(handle.request_id)
    chunks = [first, *other.stream(after=first.id)]
    assert chunks == list(handle.stream())
    for index in (0, 1):
        own = [chunk for chunk in chunks if chunk.index == index]
        assert len(own) > 6  # 12, unless a loaded machine made some merge
        assert "".join(chunk.new_text for chunk in own) == own[-1].text == "0123456789"
        assert own[0].preview.count("░") == 12 - own[0].unmasked_count
    assert [event[b"type"] for event in queue.events(handle.request_id)][-2:] == [
        b"chunk",
        b"completed",
    ]
    assert queue.leaks() == set()
    with pytest.raises(ValidationError, match="after"):
        next(handle.stream(after="last"))


def test_submit_is_idempotent_by_id(served):
    first, again = (served.client.submit(chat("copy 123"), request_id="same") for _ in range(2))
    assert (
        first.result()
        == again.result()
        == served.client.submit(chat("copy 123"), request_id="same").result()
    )
    assert sum(event[b"type"] != b"chunk" for event in served.events("same")) == 1
    with pytest.raises(ValidationError, match="already used with other content"):
        served.client.submit(chat("copy 456"), request_id="same")


def test_a_workers_error_keeps_its_class_and_harms_no_other_request(served):
    bad, good = served.client.submit_batch(["a" * 600, chat("copy 123")], greedy(), stream=True)
    for read in (bad.result, lambda: list(bad.stream())):
        with pytest.raises(ValidationError, match="600 tokens") as caught:
            read()
        assert (caught.value.field, caught.value.value, caught.value.request_id) == (
            "prompt",
            600,
            bad.request_id,
        )
    assert good.result().outputs[0].text == "123"


@pytest.mark.parametrize(
    "options",
    [
        {"priority": 10},
        {"priority": True},
        {"request_id": "a b"},
        {"request_id": ""},
        {"expires_in": -1},
    ],
)
def test_bad_options_are_refused_at_the_door(queue, options):
    with pytest.raises(ValidationError, match=next(iter(options))):
        queue.client.submit("a", **options)
    assert queue.keys() == set()


def test_requests_run_by_priority_and_then_in_order(queue):
    priorities = [9, 5, 0, 5, 3, 0]
    handles = [queue.client.submit(chat("copy 123"), greedy(), priority=p) for p in priorities]
    queue.worker("--max-batch-size", 1, step_seconds=0.06)
    ended = [list(handle.stream())[-1].id for handle in handles]
    assert sorted(range(6), key=ended.__getitem__) == [2, 5, 4, 1, 3, 0]


def test_workers_share_a_queue_and_claim_only_what_they_can_start(queue):
    for _ in range(2):
        queue.worker("--max-tokens-per-batch", 130, step_seconds=0.02)
    handles = queue.client.submit_batch([chat("copy 123")] * 12, slow(48))  # two fit a batch
    until(lambda: queue.saved_steps(handles[0].request_id))
    until(lambda: 4 <= queue.redis.zcount(f"{queue.prefix}leases:5", 1, "inf") <= 6)
    assert queue.redis.xlen(f"{queue.prefix}requests:5") > 6, "the rest were left in the queue"
    assert {handle.result().metrics.attempts for handle in handles} == {1}
    assert all("completed" in worker.log for worker in queue.workers)


def test_abort_by_key_stops_a_running_request_and_a_waiting_one_never_runs(queue):
    queue.worker("--max-batch-size", 1, step_seconds=0.05)
    running = queue.client.submit(chat("copy 0123456789"), slow(400, block_length=1))
    waiting = queue.client.submit(chat("copy 1"), slow(n=3))
    next(running.stream())
    for handle in (waiting, running):
        queue.redis.set(f"{queue.prefix}abort:{handle.request_id}", 1)
    output = running.result()
    assert (output.outputs[0].finish_reason, output.metrics.forward_passes < 50) == ("abort", True)
    assert "".join(chunk.new_text for chunk in running.stream()) == output.outputs[0].text
    assert output.outputs[0].token_ids
    assert [(c.text, c.finish_reason) for c in waiting.result().outputs] == [("", "abort")] * 3
    assert waiting.result().metrics.forward_passes == 0
    assert queue.leaks() == set()


def test_with_no_worker_abort_and_expiry_still_answer_and_a_wait_is_never_silent(queue, caplog):
    handle = queue.client.submit("a", greedy(n=2))
    with caplog.at_level(logging.WARNING), pytest.raises(TimeoutError, match="no worker serves"):
        handle.result(timeout=2.5)
    assert "waiting, because no worker serves" in caplog.text
    handle.abort()
    assert [choice.finish_reason for choice in handle.result(timeout=0).outputs] == ["abort"] * 2
    with pytest.raises(dfastllm.TimeoutError, match="expired before a worker started it"):
        queue.client.submit("a", expires_in=0.05).result()
    with pytest.raises(dfastllm.TimeoutError) as caught:
        queue.client.generate("a", timeout=0.05)
    assert queue.client.get(caught.value.request_id).result(timeout=0).aborted
    assert queue.leaks() == set()


def test_a_worker_does_not_start_an_expired_request_but_finishes_a_started_one(queue):
    expired = queue.client.submit("a", expires_in=0)
    queue.worker(step_seconds=0.05)
    assert until(lambda: queue.events(expired.request_id))[0][b"error"] == b"TimeoutError"
    assert queue.client.submit("a", slow(30), expires_in=1).result().metrics.forward_passes == 30


def test_each_priority_has_its_own_capacity_and_job_rows_take_none(queue):
    client = queue.new_client(max_pending=3)
    client.submit_job(distinct(10), priority=5)
    handles = client.submit_batch(["a", "b"])
    with pytest.raises(QueueFullError) as caught:
        client.submit_batch(["c", "d"])
    assert (caught.value.queue_size, caught.value.capacity) == (2, 3)
    client.submit("c")
    with pytest.raises(QueueFullError):
        client.submit("d")
    client.submit("d", priority=4)
    handles[0].abort()
    client.submit("d")
    assert queue.redis.xlen(f"{queue.prefix}requests:5") == 13


def test_a_bare_xadd_is_served_even_from_before_the_first_worker(queue):
    payload = msgpack.packb({"v": 1, "prompt": chat("copy 123"), "params": {"temperature": 0}})
    queue.redis.xadd(f"{queue.prefix}requests:2", {"id": "bare", "payload": payload})
    own_reply = {"id": "b", "payload": payload, "reply": f"{queue.prefix}reply:mine"}
    queue.redis.xadd(f"{queue.prefix}requests:2", own_reply)
    queue.worker()
    assert until(lambda: queue.events("mine"))[0][b"id"] == b"b"
    assert [queue.client.get(name).result().outputs[0].text for name in ("bare", "b")] == [
        "123"
    ] * 2


def test_unknown_ids_and_unreachable_servers_have_typed_errors(queue):
    for find in (queue.client.get, queue.client.get_job):
        with pytest.raises(NotFoundError, match="nobody"):
            find("nobody")
    with (
        Client(f"redis://:secret@127.0.0.1:{free_port()}") as client,
        pytest.raises(BrokerError) as caught,
    ):
        client.generate("a")
    assert "cannot reach Redis" in caught.value.message
    assert "secret" not in caught.value.message
    for url in ("localhost:6379", "redis://host?no_such_option=1"):
        with pytest.raises(ValidationError, match="not a URL"):
            Client(url)


def test_a_client_is_shared_by_threads_and_wakes_waiters_on_close(served, queue):
    def copy(number):
        return served.client.generate(chat(f"copy {number}"), greedy()).outputs[0].text

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(copy, range(100, 132))) == [str(n) for n in range(100, 132)]
        waiter = pool.submit(queue.client.submit("a").result, timeout=None)
        until(lambda: queue.redis.pubsub_channels(f"{queue.prefix}*"))
        queue.client.close()
        assert isinstance(waiter.exception(30), BrokerError)


@pytest.mark.parametrize("count", [400, pytest.param(2000, marks=pytest.mark.long)])
async def test_many_streams_use_a_handful_of_connections(count):
    async def stream(client, number):
        handle = await client.submit(chat(f"copy {number}"), greedy(max_tokens=6))
        return "".join([chunk.new_text async for chunk in handle.stream(timeout=200)])

    with Server() as server, Queue(server) as queue:
        async with AsyncClient(queue.url, queue.name) as client:
            streams = asyncio.gather(*(stream(client, n) for n in range(1000, 1000 + count)))
            await asyncio.to_thread(until, lambda: len(server.redis.pubsub_channels()) == count)
            assert server.redis.info()["total_connections_received"] <= 5 + 1  # and this test's
            await asyncio.to_thread(queue.worker)
            texts = await streams
        assert sum(text == str(n) for n, text in enumerate(texts, start=1000)) > 0.995 * count


async def test_cancelling_generate_aborts_its_request(queue):
    async with AsyncClient(queue.url, queue.name) as client:
        task = asyncio.create_task(client.generate("a"))
        await asyncio.to_thread(until, queue.keys)
        task.cancel()
        await asyncio.wait([task])
    assert queue.leaks() == set()


def test_scores_labels_and_steps_come_through_the_queue_as_the_engine_gives_them(served, llada):
    prompt, texts = chat("copy 12345"), ["12345", "12354"]
    expected = llada.score(prompt, texts, samples=5, seed=4)
    assert [astuple(s) for s in served.client.score(prompt, texts, samples=5, seed=4)] == [
        pytest.approx(astuple(score), abs=1e-4) for score in expected
    ]
    with pytest.raises(ValidationError, match="does not fit"):
        served.client.score(prompt, ["1", "1" * 5000])

    handle = served.client.submit(prompt, greedy(one_of=texts, probabilities=True, n=2))
    assert [(chunk.index, chunk.text) for chunk in handle.stream()] == [(0, "12345"), (1, "12345")]
    assert handle.result().outputs[1].probabilities["12345"] > 0.99

    [choice] = served.client.generate(prompt, slow(8, logprobs=1)).outputs
    assert sorted(entry.step for entry in choice.logprobs) == list(range(1, 9))
    assert choice.logprobs[0].top[0].step == choice.logprobs[0].step


def test_a_streamed_forms_reply_grows_linearly(queue, tmp_path):
    folder = tmp_path / "tiny-bd3lm"
    copy_checkpoint("tiny-bd3lm", folder, max_position_embeddings=16384, block_size=8)
    queue.worker("--model", folder, "--max-tokens-per-batch", 16384)
    sizes = []
    for count in (16, 32):
        form = "".join(f"the next value in the list [[b{n}: 2]]\n" for n in range(count))
        params = SamplingParams(form=form, mode="standard", temperature=0)
        handle = queue.client.submit(chat("copy 12"), params)
        chunks = list(handle.stream())
        assert {(each.text + each.preview).count("the next value") for each in chunks} == {count}
        sizes.append(sum(len(event[b"data"]) for event in queue.events(handle.request_id)))
    assert sizes[1] < 2.4 * sizes[0]
