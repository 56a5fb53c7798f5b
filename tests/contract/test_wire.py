from contextlib import suppress
from functools import reduce

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dfastllm import SamplingParams, ValidationError
from dfastllm.api.chunks import ChunkAssembler, Delta
from dfastllm.api.outputs import CompletionOutput, RequestMetrics, RequestOutput, token_logprob
from dfastllm.api.progress import Commit, StepRecord
from dfastllm.broker import wire
from dfastllm.broker.redis.endpoint import redact
from dfastllm.broker.row_wire import SharedMessage
from dfastllm_producer.openai.schemas import CHAT_URL
from dfastllm_producer.openai.tokens import logprobs_body

VALID = wire.RequestMessage("hi", SamplingParams(seed=2**64 - 1, stop=["a"], top_p=0.5)).encode()
values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats()
    | st.text()
    | st.binary(),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["role", "content", "type", b"x"]), inner, max_size=3)
    ),
    max_leaves=6,
)


def test_a_request_keeps_big_seeds_and_big_schema_numbers():
    params = SamplingParams(seed=2**64 - 1, json_schema={"maximum": 10**30, "title": "é"})
    message = wire.RequestMessage([{"role": "user", "content": "안녕"}], params, stream=True)
    assert wire.RequestMessage.decode(message.encode()) == message


def test_a_row_can_override_a_shared_value_back_to_the_default():
    shared = SharedMessage(SamplingParams(temperature=0, max_tokens=5))
    row = shared.decode_row(shared.encode_row("a", {"temperature": 1.0}), can_chat=True)
    assert (row.prompt, row.params) == ("a", SamplingParams(max_tokens=5))


@given(st.text(), st.text("a░"))
def test_a_chunk_round_trips(text, preview):
    delta = Delta(1, text, [2, 3], preview, 4, 9)
    assert wire.decode_delta(wire.encode_delta(delta)) == delta


@given(st.lists(st.tuples(st.text("ab░"), st.integers(0, 900), st.integers(0, 400))))
def test_previews_that_share_their_ends_round_trip(steps):
    assembler, earlier = ChunkAssembler(), ""
    for start, num_fixed, num_open in steps:
        preview = start + "x░y" * num_fixed + "░" * num_open
        data = wire.encode_delta(Delta(0, "", [], preview, 4, 9), earlier)
        assert assembler.add("0", wire.decode_delta(data)).preview == preview
        earlier = preview


def test_pieces_of_a_log_concatenate():
    first = StepRecord(0, (Commit(3, 7, -0.5, ((7, -0.5),)),), "", ())
    second = StepRecord(1, (Commit(0, 8, -1.0),), "é", (8,))
    data = wire.encode_progress([first]) + wire.encode_progress([second])
    assert wire.decode_progress(data) == [first, second]


@settings(max_examples=300)
@given(
    st.binary()
    | st.builds(
        lambda at, byte: VALID[:at] + byte + VALID[at + 1 :],
        st.integers(0, len(VALID)),
        st.binary(max_size=1),
    )
    | st.builds(
        lambda prompt, params: msgpack.packb({"v": 1, "prompt": prompt, "params": params}),
        values | st.just("ok"),
        values
        | st.dictionaries(st.sampled_from(list(SamplingParams.model_fields)), values, max_size=2),
    )
)
def test_any_payload_is_a_request_or_a_validation_error(payload):
    message = None
    with suppress(ValidationError):
        message = wire.RequestMessage.decode(payload)
    assert message is None or wire.RequestMessage.decode(message.encode()) == message


@pytest.mark.parametrize(
    ("payload", "cause"),
    [
        (msgpack.packb({"v": 2, "prompt": "a"}), "format version 2"),
        (msgpack.packb({"v": 1, "promt": "a"}), "did you mean 'prompt'"),
        (b"\x91" * 5000, "not msgpack"),
        (b"\xdd\xff\xff\xff\xff", "not msgpack"),
    ],
)
def test_a_bad_payload_names_its_cause(payload, cause):
    with pytest.raises(ValidationError, match=cause):
        wire.RequestMessage.decode(payload)


@pytest.mark.parametrize(
    "url",
    [
        "redis://:secret@host:1/0",
        "rediss://user:se@c/ret@host:1/0",
        "redis://user:a://secret@host:1/0",
        "redis://host:1/0?password=secret",
        "redis://host:1/0?password=a@secret",
        "user:secret@host:1/0",
    ],
)
def test_a_url_is_shown_without_its_password(url):
    assert "ret" not in redact(url)
    assert "user" not in redact(url)
    assert redact(url).endswith("host:1/0")


@pytest.mark.parametrize("value", ["\ud800", reduce(lambda inner, _: [inner], range(2000), [])])
def test_an_error_travels_whatever_value_it_refused(value):
    data = wire.encode_error(ValidationError("no", field="regex", value=value, code="a_code"))
    error = wire.decode_error(
        {b"error": b"ValidationError", b"message": b"no", b"data": data}, None
    )
    assert (type(error), error.field, error.code) == (ValidationError, "regex", "a_code")


def test_part_of_a_character_keeps_its_bytes_as_far_as_openais_logprobs():
    entry = token_logprob(7, "🙂".encode()[:2], -1.0, [])
    choice = CompletionOutput(0, "", [7], -1.0, [entry], "length")
    data = wire.encode_row_output(RequestOutput("r", "m", "", [], [choice], RequestMetrics()))
    [back] = wire.decode_row_output({b"type": b"completed", b"data": data}).outputs
    [shown] = logprobs_body(CHAT_URL, back.logprobs)["content"]
    assert (shown["token"], shown["bytes"]) == (r"\xf0\x9f", [240, 159])
