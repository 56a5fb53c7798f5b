"""Who used what: request ids, log lines, tokens by key, and a clock that goes back."""

import json
import re
import uuid
from contextlib import closing

import openai
import pytest

from dfastllm.broker.gateway_records import claim_batch
from dfastllm.broker.redis.connection import Connection
from dfastllm.settings import QueueSettings
from tests.gateway.support import (
    CHAT,
    DECISIONS,
    KEY,
    OTHER_KEY,
    RESPONSES,
    SYSTEMONE,
    TEXT,
    GatewayProcess,
    ask,
    ended,
    line,
    question,
    refused,
    request_ids,
    slowly,
    start_batch,
)
from tests.support.scraping import scrape
from tests.support.tiny import LLADA
from tests.support.waiting import until

HOUR = 3600
PREDICATE = {"type": "predicate", "instructions": "1"}


def entries(gateway):
    pair = re.compile(r' (\w+)=("(?:[^"\\]|\\.)*"|\S+)')
    for text in gateway.log.splitlines():
        yield {name: json.loads(value) for name, value in pair.findall(text) if "outcome=" in text}


def logged(gateway, trace, count=1):
    def found():
        own = [each for each in entries(gateway) if each.get("x_request_id") == trace]
        return len(own) == count and own

    return until(found)


def name_of(gateway, place):
    return until(lambda: re.search(rf"API key {place} has the name (\S+)", gateway.log))[1]


def tokens(gateway, name):
    counts = {"prompt": 0, "completion": 0}
    for labels, value in scrape(gateway.port).items():
        if labels[:2] == ("dfastllm_gateway_tokens_total", name):
            counts[labels[2]] += value
    return counts["prompt"], counts["completion"]


@pytest.fixture
def trace():
    return f"trace-{uuid.uuid4()}"


def test_a_callers_id_comes_back_and_may_be_repeated(gateway, client, trace):
    create, header = client.chat.completions.create, {"x-request-id": trace}
    answers = [create(**question(f"copy {n}"), extra_headers=header) for n in (123, 456)]
    assert [each.choices[0].message.content for each in answers] == ["123", "456"]
    assert [each._request_id for each in answers] == [trace, trace]
    for entry, answer in zip(logged(gateway, trace, 2), answers, strict=True):
        assert f"{answer.id.removeprefix('chatcmpl-')} POST {CHAT}: 200" in gateway.log
        assert 0 <= entry.pop("queue_seconds") < 60  # it is rounded to milliseconds
        assert entry == {
            "key": name_of(gateway, 1),
            "model": LLADA,
            "prompt_tokens": answer.usage.prompt_tokens,
            "completion_tokens": answer.usage.completion_tokens,
            "outcome": "completed",
            "x_request_id": trace,
        }


@pytest.mark.parametrize(
    ("given", "shown"),
    [('a" key="b\\ %s', 'a" key="b\\ %s'), ("é\tx\x85", "%E9%09x%85"), ("y" * 600, "y" * 512)],
)
def test_a_callers_id_stays_text(gateway, given, shown):
    with closing(gateway.send("GET", "/v1/models", x_request_id=given)) as connection:
        assert connection.getresponse().headers["x-request-id"] == shown
    assert logged(gateway, shown)[0]["key"] == name_of(gateway, 1)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, question(n=2, logprobs=True, stream=True, stream_options={"include_usage": True})),
        (TEXT, {"prompt": ["copy 1", "copy 22"], "max_tokens": 4, "echo": True}),
        (RESPONSES, {"input": "copy 123", "max_output_tokens": 8}),
        (DECISIONS, {"input": "123", "questions": [PREDICATE]}),
        (SYSTEMONE, {"state": "123", "questions": {"a": {"type": "noul", "instructions": "1"}}}),
        ("/v1/score", {"prompt": "copy 1", "continuations": ["1", "22"]}),
    ],
)
def test_every_route_logs_and_counts_the_tokens_of_its_usage(gateway, trace, path, body):
    name = name_of(gateway, 2)
    before, headers = tokens(gateway, name), {"Authorization": f"Bearer {OTHER_KEY}"}
    status, text = gateway.fetch(
        "POST", path, {"model": LLADA} | body, x_request_id=trace, **headers
    )
    assert status == 200, text
    usage = json.loads(text.split("data: ")[-2] if "stream" in body else text)["usage"]
    prompt = usage.get("prompt_tokens") or usage["input_tokens"]
    completion = usage.get("completion_tokens", usage.get("output_tokens"))
    [entry] = logged(gateway, trace)
    assert (entry["prompt_tokens"], entry["completion_tokens"]) == (prompt, completion)
    assert tokens(gateway, name) == (before[0] + prompt, before[1] + completion)


@pytest.mark.parametrize("stream", [False, True])
def test_a_caller_who_leaves_is_charged_for_what_had_run(gateway, slow, trace, stream):
    before, body = request_ids(slow), question(model="slow", stream=stream) | slowly(400)
    with closing(gateway.send("POST", CHAT, body, x_request_id=trace)):
        [request_id] = until(lambda: request_ids(slow) - before)
        until(lambda: slow.saved_steps(request_id) > 16)
    [entry] = logged(gateway, trace)
    assert (entry["outcome"], entry["model"]) == ("disconnected", "slow")
    assert entry["prompt_tokens"] > 0 and 0 < entry["completion_tokens"] < 400


def test_a_refusal_is_logged_and_a_repeated_answer_costs_nothing(gateway, client, trace):
    headers = {"extra_headers": {"x-request-id": trace, "Idempotency-Key": trace}}
    refused(openai.BadRequestError, ask, client, max_tokens=-1, **headers)
    first = ask(client, **headers)
    assert ask(client, **headers) == first
    found = [(e["outcome"], e.get("completion_tokens")) for e in logged(gateway, trace, 3)]
    count = first.usage.completion_tokens
    assert found == [("validation_error", None), ("completed", count), ("completed", 0)]


def test_a_batch_is_logged_once_under_the_id_that_created_it(fleet, client, trace):
    name = name_of(fleet[0], 1)
    before = sum(sum(tokens(each, name)) for each in fleet)
    batch = ended(client, start_batch(client, [line("a")], extra_headers={"x-request-id": trace}))
    [entry] = until(
        lambda: [
            each
            for gateway in fleet
            for each in entries(gateway)
            if each.get("x_request_id") == trace and "model" in each
        ]
    )
    assert (entry["key"], entry["model"], entry["outcome"]) == (name, LLADA, "completed")
    assert entry["completion_tokens"] == batch.usage.output_tokens > 0
    assert sum(sum(tokens(each, name)) for each in fleet) == before + batch.usage.total_tokens


def test_a_cancelled_batch_is_charged_for_what_had_run(client, slow):
    before = request_ids(slow)
    batch = start_batch(client, [line("a", question(model="slow") | slowly(400))])
    [row] = until(lambda: request_ids(slow) - before)
    until(lambda: slow.saved_steps(row))
    client.batches.cancel(batch.id)
    usage = ended(client, batch).usage
    assert usage.input_tokens > 0 and 0 < usage.output_tokens < 400


def test_a_call_that_waits_logs_an_id_that_status_finds(queue, trace):
    queue.worker("--priorities", "0")
    constants = {"gateway.middleware._SLOW_SECONDS": 1}
    with GatewayProcess(*queue.flags, "--api-key", KEY, constants=constants) as gateway:
        with closing(gateway.send("POST", CHAT, question(), x_request_id=trace)):
            pattern = rf'(\w+) has no answer after 1 s x_request_id="{trace}"'
            call_id = until(lambda: re.search(pattern, gateway.log))[1]
            for name in (call_id, f"chatcmpl-{call_id}"):
                shown = queue.command("status", name, "--json").stdout
                assert json.loads(shown)["state"] == "waiting"
        assert logged(gateway, trace)[0]["queue_seconds"] > 0


def test_a_keys_name_is_shared_by_gateways_and_cannot_be_worked_out_from_the_key(fleet, queue):
    first, second = fleet  # which list the keys in opposite orders
    assert name_of(first, 1) == name_of(second, 2) != name_of(first, 2) == name_of(second, 1)
    constants = {"gateway.accounting._SALT_FRESH_SECONDS": 0}
    with GatewayProcess(*queue.flags, "--api-key", KEY, constants=constants) as stranger:
        assert name_of(stranger, 1) != name_of(first, 1)
        salt = queue.redis.hget(f"{queue.prefix}queue", "key_salt")
        queue.redis.delete(f"{queue.prefix}queue")
        stranger.client.models.list()
        assert until(lambda: queue.redis.hget(f"{queue.prefix}queue", "key_salt")) == salt


def test_a_clock_that_goes_back_locks_a_key_out_for_one_calls_share_of_a_minute(queue):
    with GatewayProcess(*queue.flags, "--rate-limit", 60) as gateway:
        gateway.client.models.list()
        # What Redis holds after a call, and then a step of an hour back.
        ahead = (queue.redis.time()[0] + HOUR) * 10**6
        queue.redis.set(f"{queue.prefix}rate:anyone", ahead, ex=HOUR)
        error = refused(openai.RateLimitError, gateway.client.models.list)
        assert int(error.response.headers["retry-after"]) <= 1
        until(lambda: gateway.fetch("GET", "/v1/models")[0] == 200)


async def test_a_clock_that_goes_back_does_not_stall_a_batch(queue):
    connection = Connection(QueueSettings(redis_url=queue.url, queue=queue.name))
    key = connection.keys.record("batch", "owner", "b")
    queue.redis.hset(key, "info", "batch")
    queue.redis.zadd(connection.keys.open_batches, {key: (queue.redis.time()[0] + HOUR) * 1000})
    assert 0 < await claim_batch(connection, 5) <= 5
    await connection.close()
