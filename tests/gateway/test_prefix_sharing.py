"""Whose prompts a call may reuse, as its `cached_tokens` shows."""

import pytest

from tests.gateway.support import (
    CHAT,
    RESPONSES,
    TEXT,
    GatewayProcess,
    ended,
    line,
    lines_of,
    start_batch,
)
from tests.support.tiny import chat, greedy

SECRET = "the start of a secret prompt " * 4
MODEL = "scripted"  # the same in both of the queue's gateways, since either may take up a batch


def post(client, path, body):
    return client.post(path.removeprefix("/v1"), body={"model": MODEL, **body}, cast_to=object)


def counts(usage):
    return usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]


def by_chat(client, **fields):
    return counts(post(client, CHAT, {"messages": chat(SECRET), **fields})["usage"])


def by_stream(client, **fields):
    options = {"stream": True, "stream_options": {"include_usage": True}, "extra_body": fields}
    *_, last = client.chat.completions.create(model=MODEL, messages=chat(SECRET), n=2, **options)
    return counts(last.usage.model_dump())


def by_completion(client, **fields):
    return counts(post(client, TEXT, {"prompt": SECRET, **fields})["usage"])


def by_response(client, **fields):
    usage = post(client, RESPONSES, {"input": SECRET, **fields})["usage"]
    return usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]


def by_score(client, **fields):
    body = {"messages": chat(SECRET), "continuations": ["Hello"], **fields}
    return counts(post(client, "/v1/score", body)["usage"])


def by_batch(client, **fields):
    body = {"model": MODEL, "messages": chat(SECRET), **fields}
    batch = ended(client, start_batch(client, [line("a", body)]))
    [result] = lines_of(client, batch.output_file_id)
    total = batch.usage.input_tokens, batch.usage.input_tokens_details.cached_tokens
    assert counts(result["response"]["body"]["usage"]) == total
    return total


CALLS = [by_chat, by_stream, by_completion, by_response, by_score, by_batch]


@pytest.fixture(scope="module")
def keyed(scripted):
    """Each test has keys of its own, and so finds nothing of the others in the cache."""
    names = [call.__name__ for call in CALLS] + ["mixed"]
    keys = {"DFASTLLM_API_KEY": ",".join(f"{name}-{n}" for name in names for n in (1, 2))}
    flags = "--redis-url", scripted.queue.url, "--queue", f"{MODEL}={scripted.queue.name}"
    with GatewayProcess(*flags, environment=keys) as gateway:
        yield gateway


@pytest.mark.parametrize("call", CALLS)
def test_a_prefix_is_reused_only_by_the_same_key_with_the_same_salt(keyed, call):
    own, other = (keyed.client_with(f"{call.__name__}-{n}") for n in (1, 2))
    for fields in ({}, {"cache_salt": "known to both"}):
        total, cached = call(own, **fields)
        assert cached == 0
        assert call(other, **fields) == (total, 0)
        assert call(own, **fields) == (total, total - 1)  # the last token gives the first logits


def test_one_keys_calls_share_across_routes_but_not_with_the_queues_clients(keyed, scripted):
    client = keyed.client_with("mixed-1")
    total, cached = by_batch(client)
    assert (cached, by_score(client), by_response(client)) == (0, *[(total, total - 1)] * 2)
    direct = [scripted.queue.client.generate(SECRET).metrics.cached_tokens for _ in range(2)]
    total, cached = by_completion(client)
    assert (direct, cached) == ([0, total - 1], 0)


def test_a_batch_counts_the_tokens_of_its_thoughts(scripted):
    body = {"model": MODEL, "input": "hi", "temperature": 0, "reasoning": {"effort": "low"}}
    client, lines = (
        scripted.client,
        [line(name, body | {"input": name}, url=RESPONSES) for name in "ab"],
    )
    batch = ended(client, start_batch(client, lines, endpoint=RESPONSES))
    each = client.responses.create(**body).usage.output_tokens_details.reasoning_tokens
    assert batch.usage.output_tokens_details.reasoning_tokens == 2 * each > 0


def test_a_clients_score_takes_a_salt(scripted):
    client, prompt = scripted.queue.client, f"scored {SECRET}"
    client.score(prompt, ["Hello"], cache_salt="own")
    outputs = [client.generate(prompt, greedy(cache_salt=salt)) for salt in ("other", "own")]
    assert [bool(output.metrics.cached_tokens) for output in outputs] == [False, True]
