"""Large answers, bodies with many faults, and readers who stop reading."""

import json
import socket
import threading
import tracemalloc
from contextlib import closing

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from starlette.requests import Request

from dfastllm import ValidationError
from dfastllm.settings import GatewaySettings
from dfastllm_producer.gateway.bodies import read_object
from dfastllm_producer.gateway.encoding import encode, object_pieces
from dfastllm_producer.openai.completion_request import CompletionRequest
from tests.gateway.scripted_model import LONG
from tests.gateway.support import (
    CHAT,
    RESPONSES,
    TEXT,
    ask,
    ending_of,
    refused,
    request_ids,
    slowly,
    talk,
)
from tests.support.tiny import LLADA
from tests.support.waiting import until


def keys_of(queue, answer_id):
    return {key for key in queue.keys() if answer_id in key}


def peak_growth(gateway, action):
    """Return an action's result, and the bytes that it added to the gateway at its peak."""
    sizes = [gateway.memory()]
    result = action(lambda: sizes.append(gateway.memory()))
    return result, max(sizes) - sizes[0]


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": ["a"] * 4, "n": 128, "logprobs": 20, "max_tokens": 64},
        {"prompt": ["a"] * 1024, "n": 128, "max_tokens": 64},
        {"prompt": "a" * 300_000, "n": 128, "echo": True},
        {"prompt": "a", "n": 128, "logprobs": 20, "extra_body": {"form": "a" * 900 + "[[b]]"}},
        {
            "prompt": "a",
            "n": 128,
            "extra_body": {"one_of": list(map(str, range(9999))), "probabilities": True},
        },
    ],
    ids=["logprobs", "choices", "echo", "form", "labels"],
)
def test_a_call_whose_answer_could_be_huge_is_refused_at_once(client, quick, fields):
    before = request_ids(quick)
    error = refused(openai.BadRequestError, client.completions.create, model=LLADA, **fields)
    assert ("33,554,432" in error.message, request_ids(quick) - before) == (True, set())


@pytest.mark.parametrize("stream", [False, True])
def test_a_large_answer_is_whole_and_never_held_as_objects(scripted, stream):
    """Its 86,000 logprobs would take some 50 MB."""
    fields = {"n": 64, "max_tokens": 64, "logprobs": True, "top_logprobs": 20, "ignore_eos": True}
    body = {"model": "scripted", "messages": [{"role": "user", "content": "a"}], **fields}

    def read(note_memory):
        request = ("POST", "/v1/chat/completions", body | {"stream": stream})
        with closing(scripted.gateway.send(*request)) as connection:
            response, pieces = connection.getresponse(), []
            while piece := response.read(2**16):
                pieces.append(piece)
                note_memory()
        return b"".join(pieces).decode()

    talk(scripted)
    text, growth = peak_growth(scripted.gateway, read)
    parts = [each.removeprefix("data: ") for each in text.split("\n\n")[:-2]] if stream else [text]
    choices = [c for part in parts for c in json.loads(part)["choices"] if c["finish_reason"]]
    assert [(c["index"], len(c["logprobs"]["content"])) for c in choices] == [
        (index, 64) for index in range(64)
    ]
    assert stream or json.loads(text)["usage"]["completion_tokens"] == 64 * 64
    assert growth < 20e6


BAD_LIST, BAD_OBJECT = [1] * 9000, dict.fromkeys(map(str, range(9000)), 1)


@pytest.mark.parametrize(
    "fields",
    [
        *({name: BAD_LIST} for name in ("tools", "include", "one_of")),
        *({name: BAD_OBJECT} for name in ("metadata", "text", "structured_outputs")),
        {"input": [{"role": "user", "content": BAD_LIST}]},
        {"logit_bias": dict.fromkeys(BAD_OBJECT, 101)},
        {"input": [{"role": "user"}] * 9000},
        {"input": [{"role": "user", "content": ""}] * 10_001},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_body_with_many_faults_costs_no_report_for_each(fields):
    """Such a report would take 5 MB or more."""
    body, limits = {"model": "m", "input": "a"}, GatewaySettings()
    CompletionRequest.parse(RESPONSES, body, limits)
    tracemalloc.start()
    try:
        refused(ValidationError, CompletionRequest.parse, RESPONSES, body | fields, limits)
        assert tracemalloc.get_traced_memory()[1] < 3e6
    finally:
        tracemalloc.stop()


texts = st.text('a"\\é\u2028', max_size=3)
values = st.recursive(
    st.none() | texts | st.integers(60, 130).map(lambda n: [*range(n)]),
    lambda inner: st.lists(inner, max_size=6) | st.dictionaries(texts, inner),
    max_leaves=6,
)


@settings(max_examples=25)
@given(values, st.lists(values, max_size=2))
def test_pieces_join_to_the_plain_encoding(value, items):
    whole = encode({"a": value, "b": items})
    assert "".join(object_pieces({"a": value, "b": iter(items)})) == whole


def test_a_reader_who_stops_costs_little_and_misses_nothing(scripted):
    """Its 8 MB are more than the sockets hold."""
    body = {"model": "scripted", "prompt": LONG, "n": 64, "max_tokens": 125, "stream": True}

    def read_late(note_memory):
        with closing(scripted.gateway.send("POST", TEXT, body)) as connection:
            connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
            response = connection.getresponse()
            request_id = f"{response.headers['x-request-id']}.0"
            state = f"{scripted.queue.prefix}request:{request_id}"
            until(lambda: note_memory() or scripted.queue.redis.hexists(state, "terminal"))
            talk(scripted)  # so the gateway has caught up with Redis
            note_memory()
            return response.read().decode()

    text, growth = peak_growth(scripted.gateway, read_late)
    choices = [json.loads(each[6:])["choices"][0] for each in text.split("\n\n")[:-2]]
    for index in range(64):
        *parts, last = [choice for choice in choices if choice["index"] == index]
        assert ("".join(p["text"] for p in parts), last["finish_reason"]) == (LONG * 125, "length")
    assert growth < len(LONG) * 64 * 125


@pytest.mark.parametrize("stream", [False, True])
def test_a_delivered_reply_is_freed_unless_a_retry_could_ask_for_it(client, quick, stream):
    def answer_id(**headers):
        answer = ask(client, stream=stream, extra_headers=headers)
        return (list(answer)[-1] if stream else answer).id.removeprefix("chatcmpl-")

    kept, freed = answer_id(**{"Idempotency-Key": f"keep {stream}"}), answer_id()
    until(lambda: not keys_of(quick, freed))
    assert keys_of(quick, kept) == {f"request:{kept}.0", f"reply:{kept}.0"}
    assert quick.redis.ttl(f"{quick.prefix}reply:{kept}.0") > 3000


def test_the_reply_of_a_caller_who_left_is_kept_only_briefly(client, slow):
    with ask(client, model="slow", stream=True, extra_body=slowly(400)) as stream:
        request_id = f"{stream.response.headers['x-request-id']}.0"
    assert ending_of(slow, request_id) == "aborted"
    names = [f"{slow.prefix}{kind}:{request_id}" for kind in ("request", "reply")]
    until(lambda: all(0 < slow.redis.ttl(name) <= 60 for name in names))


@pytest.mark.parametrize(("size", "is_on_the_loop"), [(1000, True), (2**20, False)])
async def test_a_large_body_is_parsed_off_the_event_loop(size, is_on_the_loop):
    async def receive():
        return {"type": "http.request", "body": json.dumps({"input": "a" * size}).encode()}

    request = Request({"type": "http", "headers": []}, receive)
    thread = await read_object(request, GatewaySettings(), lambda _: threading.current_thread())
    assert (thread is threading.current_thread()) == is_on_the_loop


def test_a_span_counts_as_the_text_that_it_could_quote():
    def parse(text, count, **span):
        questions = {
            f"q{n}": {"type": "span", "instructions": "Who?", **span} for n in range(count)
        }
        body = {
            "model": "m",
            "messages": [{"role": "user", "content": text}],
            "questions": questions,
        }
        return CompletionRequest.parse(CHAT, body, GatewaySettings())

    text = "a " * 500_000
    assert parse(text, 1, many=True).answer_bytes > 2 * len(text)
    assert 0 < parse(text, 400).answer_bytes < 2**22
    with pytest.raises(ValidationError, match="ask fewer questions"):
        parse(text, 20, many=True)
