"""Tools, thoughts, echo and vLLM's fields, through the official client."""

import json
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
import torch

from dfastllm.settings import GatewaySettings
from dfastllm_producer.openai.completion_request import CompletionRequest
from tests.gateway.scripted_model import CALLS
from tests.gateway.support import (
    ADD,
    CHAT,
    CHAT_TOOLS,
    TEXT,
    ask,
    ended,
    line,
    lines_of,
    question,
    refused,
    start_batch,
    talk,
    text_of,
)
from tests.support.tiny import LLADA, chat


class Pair(pydantic.BaseModel):
    a: Literal[1, 3]
    b: Literal[2, 4]


def arguments_of(message):
    return [json.loads(call.function.arguments) for call in message.tool_calls]


def test_calls_come_back_and_their_results_reach_the_model(scripted):
    [choice] = talk(scripted, tools=CHAT_TOOLS).choices
    message = choice.message
    assert (choice.finish_reason, message.content) == ("tool_calls", "Adding those")
    assert (arguments_of(message), choice.model_extra) == (CALLS, {})
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": total}
        for call, total in zip(message.tool_calls, "37", strict=True)
    ]
    [choice] = talk(scripted, [*chat("hi"), message, *results], tools=CHAT_TOOLS).choices
    assert (choice.finish_reason, choice.message.content) == ("stop", "It makes seven")
    assert choice.message.tool_calls is None


def test_streamed_calls_join_to_the_whole_answer(scripted):
    fields = {"model": "scripted", "messages": chat("hi"), "tools": CHAT_TOOLS, "n": 2, "seed": 1}
    whole = scripted.client.chat.completions.create(**fields)
    with scripted.client.chat.completions.stream(**fields) as stream:
        joined = stream.get_final_completion()
    for one, other in zip(whole.choices, joined.choices, strict=True):
        assert (other.finish_reason, other.message.content) == ("tool_calls", "Adding those")
        assert arguments_of(other.message) == CALLS
        assert [c.id for c in one.message.tool_calls] == [c.id for c in other.message.tool_calls]


def test_tool_choice_and_parallel_tool_calls(scripted):
    def message(**fields):
        return talk(scripted, tools=CHAT_TOOLS, **fields).choices[0].message

    assert arguments_of(message(parallel_tool_calls=False)) == CALLS[:1]
    plain = message(tool_choice="none")
    assert (plain.content, plain.tool_calls) == ("Hello there", None)


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "add"}}])
def test_a_model_that_knows_no_tools_can_be_made_to_call_one(client, choice):
    [answer] = ask(client, tools=CHAT_TOOLS, tool_choice=choice, max_tokens=96).choices
    assert (answer.finish_reason, answer.message.content) == ("tool_calls", None)
    [arguments] = arguments_of(answer.message)
    jsonschema.validate(arguments, ADD["parameters"])


@pytest.mark.parametrize("stream", [False, True])
def test_but_it_cannot_choose_to(client, stream):
    error = refused(openai.BadRequestError, ask, client, tools=CHAT_TOOLS, stream=stream)
    assert (error.param, "required" in error.message) == ("tool_choice", True)
    assert ask(client, tools=CHAT_TOOLS, tool_choice="none").choices[0].message.content == "123"


def test_tool_fields_that_do_nothing_are_not_sent_so_that_stored_digests_match():
    idle = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": False}
    plain, padded = (
        CompletionRequest.parse(CHAT, question(**fields), GatewaySettings())
        for fields in ({}, idle)
    )
    assert padded.requests[0].encode() == plain.requests[0].encode()


def test_what_parse_returns_can_be_sent_back(scripted):
    def parse(messages, **fields):
        parse = scripted.client.chat.completions.parse
        return parse(model="scripted", messages=messages, **fields).choices[0].message

    first = parse(chat("hi"), response_format=Pair)
    assert isinstance(first.parsed, Pair)
    history = [*chat("hi"), first, *chat("add")]
    second = parse(history, tools=[openai.pydantic_function_tool(Pair, name="add")])
    assert second.tool_calls[0].function.parsed_arguments == Pair(**CALLS[0])
    result = {"role": "tool", "tool_call_id": second.tool_calls[0].id, "content": "7"}
    assert parse([*history, second, result]).content == "It makes seven"


@pytest.mark.parametrize(
    ("fields", "thought"),
    [
        ({"reasoning_effort": "low"}, "Let me ponder"),
        ({"chat_template_kwargs": {"enable_thinking": True}}, "Let me ponder"),
        ({"reasoning_effort": "none"}, ""),
        ({"reasoning_effort": "high", "chat_template_kwargs": {"enable_thinking": False}}, ""),
    ],
)
def test_a_thought_is_reasoning(scripted, fields, thought):
    message = talk(scripted, extra_body=fields).choices[0].message
    assert (getattr(message, "reasoning", ""), message.content) == (thought, "Hello there")
    chunks = list(talk(scripted, stream=True, extra_body=fields))
    streamed = "".join(getattr(chunk.choices[0].delta, "reasoning", "") for chunk in chunks)
    assert (streamed, text_of(chunks)) == (thought, "Hello there")


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"guided_choice": ["77", "77"]}, "77"),
        ({"guided_regex": "77"}, "77"),
        ({"guided_json": {"enum": [77]}, "guided_decoding_backend": "auto"}, "77"),
        ({"structured_outputs": {"choice": ["77"]}}, "77"),
        ({"structured_outputs": {"regex": "77", "json": None, "grammar": None}}, "77"),
        ({"structured_outputs": {"json": '{"enum": [77]}'}}, "77"),
        ({"logit_bias": {str(ord("7") - 32): 100}, "max_tokens": 2}, "77"),
        ({"temperature": 50, "min_p": 1}, "123"),
        ({"stop": "", "verbosity": "medium", "logit_bias": {}, "tool_choice": "auto"}, "123"),
        ({"stop": ["", "3"], "min_tokens": 0, "skip_special_tokens": True}, "12"),
    ],
)
def test_fields_of_vllm_and_openai_reach_the_model(client, fields, text):
    assert ask(client, extra_body=fields).choices[0].message.content == text


def test_the_fields_that_shape_a_chat_reach_its_template(scripted):
    def answer(messages, **fields):
        return talk(scripted, messages, extra_body=fields).choices[0].message.content

    begun = [*chat("hi"), {"role": "assistant", "content": "Hello"}]
    assert (answer(begun), answer(begun, continue_final_message=True)) == ("Hello there", " there")
    assert answer(chat("7"), add_generation_prompt=False) == "It makes seven"
    spelt, unopened = chat("<|assistant|>"), {"add_generation_prompt": False}
    assert answer(spelt, **unopened) == ""
    assert answer(spelt, **unopened, allow_special_tokens=True) == "Hello there"


def echo(scripted, **fields):
    """Not through the strict client: its types forbid the nulls that OpenAI's own echo has."""
    body = {"model": "scripted", "echo": True, "temperature": 0, **fields}
    status, text = scripted.gateway.fetch("POST", TEXT, body)
    assert status == 200, text
    if not fields.get("stream"):
        return json.loads(text)
    return [json.loads(each.removeprefix("data: ")) for each in text.split("\n\n")[:-2]]


@pytest.mark.parametrize("max_tokens", [0, 1, 5])
def test_echo_gives_the_stock_models_logprobs_of_each_prompt(scripted, max_tokens):
    prompts = [[ord(letter) - 32 for letter in text] for text in ("abc7", "xy7")]
    body = echo(scripted, prompt=prompts, n=2, logprobs=2, max_tokens=max_tokens)
    generated = ["It makes", " seven"][:max_tokens]
    for index, choice in enumerate(body["choices"]):
        ids, logprobs = torch.tensor(prompts[index // 2]), choice["logprobs"]
        with torch.no_grad():
            expected = scripted.stock(ids[None]).logits[0, :-1].log_softmax(-1)
        tokens = [*("abc7", "xy7")[index // 2], *generated]
        assert (choice["index"], choice["text"]) == (index, "".join(tokens))
        assert (logprobs["tokens"], logprobs["top_logprobs"][0]) == (tokens, None)
        wanted = [None, *expected.gather(1, ids[1:, None]).flatten().tolist()]
        assert logprobs["token_logprobs"][: len(ids)] == pytest.approx(wanted, abs=1e-3)
        best = list(logprobs["top_logprobs"][1].values())
        assert best == pytest.approx(expected[0].topk(2).values.tolist(), abs=1e-3)
    assert (index, body["usage"]["prompt_tokens"]) == (3, 7)
    assert body["usage"]["completion_tokens"] == 4 * len(generated)

    usage = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = echo(scripted, prompt=prompts, n=2, logprobs=2, max_tokens=max_tokens, **usage)
    uncached = {"prompt_tokens_details": None}  # the second call finds the first one's prompts
    assert last["usage"] | uncached == body["usage"] | uncached
    for choice in body["choices"]:
        own = [c["choices"][0] for c in chunks if c["choices"][0]["index"] == choice["index"]]
        tokens = [token for each in own if each["logprobs"] for token in each["logprobs"]["tokens"]]
        assert ("".join(each["text"] for each in own), tokens, own[-1]["finish_reason"]) == (
            choice["text"],
            choice["logprobs"]["tokens"],
            choice["finish_reason"],
        )


def test_echo_without_logprobs_works_on_any_model_and_with_them_only_where_exact(scripted, client):
    [choice] = echo(scripted, prompt=[ord("7") - 32])["choices"]
    assert (choice["text"], choice["logprobs"]) == ("7It makes seven", None)
    fields = {"model": LLADA, "prompt": "copy 12", "temperature": 0}
    plain = client.completions.create(**fields).choices[0].text
    assert client.completions.create(**fields, echo=True).choices[0].text == f"copy 12{plain}"
    create = client.completions.create
    assert refused(openai.BadRequestError, create, **fields, echo=True, logprobs=1).param == "echo"


@pytest.mark.parametrize(
    ("prompt", "fields", "text"),
    [
        ("Mood:", {"one_of": ["good"]}, "Mood: good"),
        ("Mood:", {"guided_choice": [" good"]}, "Mood: good"),
        (
            "Mood:",
            {"form": "so [[mood: up|down]].", "logit_bias": {ord("u") - 32: 100}},
            "Mood: so up.",
        ),
        ("Mood:", {"one_of": ["."]}, "Mood:."),
        ('Mood: "', {"one_of": ["good"]}, 'Mood: "good'),
        ("a<|assistant|>", {"one_of": ["good"]}, "a<|assistant|>good"),
        ("Mood:", {"regex": "good"}, "Mood:good"),
    ],
)
def test_echo_has_the_space_that_the_engine_put_before_a_label(scripted, prompt, fields, text):
    for choice in echo(scripted, prompt=prompt, n=2, logprobs=0, **fields)["choices"]:
        assert choice["text"] == "".join(choice["logprobs"]["tokens"]) == text
    chunks = [each["choices"][0] for each in echo(scripted, prompt=prompt, stream=True, **fields)]
    assert "".join(chunk["text"] for chunk in chunks) == text


def test_batch_lines_take_the_same_fields(scripted):
    def run(url, *bodies):
        lines = [line(str(n), {"model": "scripted", **b}, url=url) for n, b in enumerate(bodies)]
        batch = ended(scripted.client, start_batch(scripted.client, lines, endpoint=url))
        files = filter(None, (batch.output_file_id, batch.error_file_id))
        return [each["response"]["body"] for f in files for each in lines_of(scripted.client, f)]

    asked = [{"tools": CHAT_TOOLS}, {"reasoning_effort": "low", "stop": ""}, {"guided_regex": "77"}]
    bodies = run(CHAT, *({"messages": chat("hi"), **each} for each in asked))
    calls, thought, pattern = (
        openai.types.chat.ChatCompletion.model_validate(body).choices[0] for body in bodies
    )
    assert (calls.finish_reason, arguments_of(calls.message)) == ("tool_calls", CALLS)
    assert (thought.message.reasoning, pattern.message.content) == ("Let me ponder", "77")

    echoed = {"prompt": "7", "echo": True}
    *answers, refusal = run(TEXT, echoed, echoed | {"one_of": ["up"]}, echoed | {"logprobs": 1})
    assert [each["choices"][0]["text"] for each in answers] == ["7It makes seven", "7 up"]
    assert "echo" in refusal["error"]["message"]


def allowing(mode, *names):
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


def test_allowed_tools_restrict_the_calls(scripted):
    tools = [*CHAT_TOOLS, {"type": "function", "function": ADD | {"name": "other"}}]

    def called(*choice):
        answer = talk(
            scripted, tools=tools, tool_choice=allowing(*choice), parallel_tool_calls=False
        )
        return [call.function.name for call in answer.choices[0].message.tool_calls or ()]

    assert called("required", "other") == ["other"]
    assert called("auto", "add") == ["add"]
    assert called("auto", "other") == called("auto") == []  # the model only ever writes add
    for choice in (("auto", "absent"), ("required",), ("sometimes", "add")):
        assert refused(openai.BadRequestError, called, *choice).param == "tool_choice"


def test_a_refusal_is_text_and_a_call_may_have_been_broken(scripted):
    def length(**message):
        history = [*chat("hi"), {"role": "assistant", **message}, *chat("why?")]
        return talk(scripted, history).usage.prompt_tokens

    def calling(arguments):
        function = {"name": "add", "arguments": arguments}
        return length(tool_calls=[{"id": "x", "type": "function", "function": function}])

    part = {"type": "refusal", "refusal": "I cannot"}
    assert length(refusal="I cannot") == length(content=[part]) == length(content="I cannot")
    assert length(content="I cannot") > length(content="")
    for broken in ('{"a": 1', "[1]", "NaN"):
        assert calling(broken) == calling(json.dumps({"arguments": broken})) > calling("{}")


@pytest.mark.parametrize("n", [1, 2])
def test_every_chunk_can_carry_the_usage_so_far(client, n):
    options = {"include_usage": True, "continuous_usage_stats": True}
    fields = {"n": n, "extra_body": {"mode": "standard", "block_length": 1}}
    whole = ask(client, "copy 123456", **fields).usage
    chunks = list(ask(client, "copy 123456", stream=True, stream_options=options, **fields))
    assert {chunk.usage.prompt_tokens for chunk in chunks} == {whole.prompt_tokens}
    for count, chunk in enumerate(chunks, start=1):  # each of this model's tokens is a character
        assert chunk.usage.completion_tokens == len(text_of(chunks[:count]))
    assert chunks[-1].usage == whole and whole.completion_tokens > 0


def test_pydantics_formats_can_be_asked_for(scripted):
    class Login(pydantic.BaseModel):
        id: pydantic.UUID4
        host: pydantic.IPvAnyAddress
        password: pydantic.SecretStr = pydantic.Field(max_length=4)

    parse = scripted.client.chat.completions.parse
    answer = parse(model="scripted", messages=chat("hi"), response_format=Login, seed=1)
    assert answer.choices[0].message.parsed.id.version == 4
