"""/v1/responses. The strict client checks every body and event against OpenAI's types."""

import json

import openai
import pytest
from openai.types.responses import Response

from dfastllm_producer.openai.requests import parse_body
from tests.gateway.scripted_model import CALLS, scripted_checkpoint
from tests.gateway.support import (
    CHAT,
    CHAT_TOOLS,
    FLAT_TOOLS,
    RESPONSES,
    GatewayProcess,
    ask,
    ended,
    line,
    lines_of,
    refused,
    slowly,
    start_batch,
)
from tests.gateway.test_chat_fields import Pair
from tests.support.tiny import LLADA, chat

THINK = {"reasoning": {"effort": "low"}}


def respond(scripted, **fields):
    return scripted.client.responses.create(**{"model": "scripted", "input": "hi", **fields})


def test_a_response_says_what_a_chat_does(client):
    same = ask(client, "reverse 1234", logprobs=True, top_logprobs=2)
    answer = client.responses.create(
        model=LLADA,
        input="reverse 1234",
        temperature=0,
        max_output_tokens=16,
        top_logprobs=2,
        metadata={"a": "b"},
        store=True,
    )
    assert (answer.output_text, answer.status, answer.model) == ("4321", "completed", LLADA)
    assert (answer.store, answer.metadata, answer.max_output_tokens) == (False, {"a": "b"}, 16)
    assert answer.usage.input_tokens == same.usage.prompt_tokens
    assert answer.usage.total_tokens == same.usage.total_tokens
    assert [(e.token, len(e.top_logprobs)) for e in answer.output[0].content[0].logprobs] == [
        (digit, 2) for digit in "4321"
    ]


def test_items_become_the_messages_of_a_chat():
    call = {"type": "function_call", "name": "add", "arguments": "{}", "status": "completed"}
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": t} for t in "ab"]},
        {"type": "item_reference", "id": "rs_1"},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}]},
        {"role": "assistant", "id": "msg_1", "content": [{"type": "output_text", "text": "so"}]},
        *(call | {"call_id": name} for name in "xy"),
        {"type": "function_call_output", "call_id": "x", "output": "3"},
        call | {"call_id": "z"},
    ]
    named = {"type": "function", "name": "add"}
    body = {"instructions": "Be brief.", "input": items, "tools": FLAT_TOOLS, "tool_choice": named}

    def calls(names):
        function = {"name": "add", "arguments": "{}"}
        return [{"id": name, "type": "function", "function": function} for name in names]

    messages = [
        {"role": "system", "content": "Be brief."},
        *chat("ab"),
        {"role": "assistant", "content": "so", "reasoning": "hm", "tool_calls": calls("xy")},
        {"role": "tool", "tool_call_id": "x", "content": "3"},
        {"role": "assistant", "content": "", "tool_calls": calls("z")},
    ]
    choice = {"type": "function", "function": {"name": "add"}}
    same = {"messages": messages, "tools": CHAT_TOOLS, "tool_choice": choice}
    assert parse_body(RESPONSES, body) == parse_body(CHAT, same)


def test_a_loop_of_function_calls(scripted):
    first = respond(scripted, tools=FLAT_TOOLS)
    text, *calls = first.output
    assert (text.content[0].text, first.tools[0].name) == ("Adding those", "add")
    assert [json.loads(call.arguments) for call in calls] == CALLS
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": total}
        for call, total in zip(calls, "37", strict=True)
    ]
    history = [*chat("hi"), *first.output, *results]
    assert respond(scripted, input=history, tools=FLAT_TOOLS).output_text == "It makes seven"


def test_a_thought_is_an_item_that_can_be_sent_back(scripted):
    answer = respond(scripted, **THINK)
    assert (answer.output[0].content[0].text, answer.output_text) == (
        "Let me ponder",
        "Hello there",
    )
    assert (answer.usage.output_tokens_details.reasoning_tokens, answer.usage.output_tokens) == (
        3,
        5,
    )
    again = respond(scripted, input=[*chat("hi"), *answer.output, *chat("more")])
    assert again.output_text == "Hello there"
    summarized = respond(scripted, reasoning={"effort": "low", "summary": "auto"})
    assert summarized.output[0].summary[0].text == "Let me ponder"


def test_parse_gives_an_instance_that_can_be_sent_back(scripted):
    answer = scripted.client.responses.parse(model="scripted", input="hi", text_format=Pair)
    assert isinstance(answer.output_parsed, Pair)
    assert respond(scripted, input=[*answer.output, *chat("more")]).status == "completed"


@pytest.mark.parametrize(
    ("fields", "kinds", "status"),
    [
        ({}, ["message"], "completed"),
        ({"top_logprobs": 1}, ["message"], "completed"),
        ({"extra_body": {"stop": "Hello"}}, ["message"], "completed"),
        ({"max_output_tokens": 1}, ["message"], "incomplete"),
        (THINK, ["reasoning", "message"], "completed"),
        (
            {"reasoning": {"effort": "low", "summary": "auto"}},
            ["reasoning", "message"],
            "completed",
        ),
        (THINK | {"max_output_tokens": 2}, ["reasoning", "message"], "incomplete"),
        ({"tools": FLAT_TOOLS}, ["message", "function_call", "function_call"], "completed"),
        (
            THINK | {"tools": FLAT_TOOLS, "tool_choice": "required", "parallel_tool_calls": False},
            ["reasoning", "function_call"],
            "completed",
        ),
    ],
)
def test_a_streams_events_build_the_whole_response(scripted, fields, kinds, status):
    created, _, *middle, last = events = list(respond(scripted, stream=True, **fields))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (created.type, last.type) == ("response.created", f"response.{status}")
    assert [item.type for item in last.response.output] == kinds
    assert [e.output_index for e in middle] == sorted(e.output_index for e in middle)
    for index, item in enumerate(last.response.output):
        added, *inner, done = [event for event in middle if event.output_index == index]
        assert (added.type, added.item.id) == ("response.output_item.added", item.id)
        assert (done.type, done.item) == ("response.output_item.done", item)
        assert {event.item_id for event in inner} == {item.id}
        whole = getattr(item, "arguments", None) or (item.content or item.summary)[0].text
        assert "".join(getattr(event, "delta", "") for event in inner) == whole
    assert last.response.output_text == respond(scripted, **fields).output_text


def test_a_thought_in_mid_text_is_an_item_of_its_own(queue, tmp_path):
    scripted_checkpoint(tmp_path / "model", thinks_late=True)
    with GatewayProcess("--redis-url", queue.url, "--queue", f"late={queue.name}") as gateway:
        queue.worker("--model", tmp_path / "model")
        with gateway.client.responses.stream(model="late", input="hi") as stream:
            deltas = [event for event in stream if event.type.endswith(".delta")]
            answer = stream.get_final_response()
    said = [(item.type, item.content[0].text) for item in answer.output]
    assert said == [("message", "Well, Hello there"), ("reasoning", "Let me ponder")]
    for index, kind in enumerate(("output_text", "reasoning_text")):
        own = [event for event in deltas if event.type == f"response.{kind}.delta"]
        assert {(e.output_index, e.item_id) for e in own} == {(index, answer.output[index].id)}
        assert "".join(event.delta for event in own) == said[index][1]
    history, _ = parse_body(RESPONSES, {"input": [item.model_dump() for item in answer.output]})
    assert history == [{"role": "assistant", "content": said[0][1], "reasoning": said[1][1]}]


def test_allowed_tools_a_refusal_and_a_broken_call(scripted):
    other = FLAT_TOOLS[0] | {"name": "other"}
    allowed = [{"type": "function", "name": "other"}]
    choice = {"type": "allowed_tools", "mode": "required", "tools": allowed}
    history = [
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]},
        {"type": "function_call", "call_id": "x", "name": "add", "arguments": '{"a": '},
        {"type": "function_call_output", "call_id": "x", "output": "bad JSON"},
        *chat("hi"),
    ]
    fields = {"tools": [*FLAT_TOOLS, other], "tool_choice": choice, "parallel_tool_calls": False}
    answer = respond(scripted, input=history, **fields)
    assert [item.name for item in answer.output] == ["other"]
    assert answer.tool_choice.to_dict() == choice and len(answer.tools) == 2
    assert parse_body(RESPONSES, {"input": history})[0][0]["content"] == "No."


def test_the_clients_own_accumulator_reads_a_stream(scripted):
    with scripted.client.responses.stream(model="scripted", input="hi", tools=FLAT_TOOLS) as stream:
        snapshots = [event.snapshot for event in stream if event.type.endswith("text.delta")]
        assert (snapshots[-1], len(stream.get_final_response().output)) == ("Adding those", 3)


def test_a_failure_in_mid_stream_raises(client, slow):
    stream = client.responses.create(model="slow", input="a", stream=True, extra_body=slowly(400))
    slow.client.get(f"{stream.response.headers['x-request-id']}.0").abort()
    assert "aborted" in refused(openai.APIError, list, stream).message


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "not stored"),
        ({"conversation": "conv_1"}, "conversation", "not stored"),
        ({"background": True}, "background", "not stored"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt", "not stored"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input", "store: false"),
        ({"input": []}, "input", "one or more"),
        ({"input": [{"type": "computer_call"}]}, "input.0", "computer_call"),
        (
            {"input": chat([{"type": "input_image"}])},
            "input.0.message.content.0.type",
            "input_text",
        ),
        ({"tools": [{"type": "web_search"}]}, "tools.0.type", "function"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice", "a function"),
        ({"text": {"verbosity": "low"}}, "verbosity", "not supported"),
        ({"n": 2}, "n", "one choice"),
        ({"input": "a" * 3000}, "prompt", "prompt is too long"),
    ],
)
def test_what_cannot_be_done_is_a_400_that_says_why(scripted, fields, param, words):
    error = refused(openai.BadRequestError, respond, scripted, extra_body=fields, stream=True)
    assert (error.param, words in error.message) == (param, True)


def test_a_response_cannot_be_fetched_later(scripted):
    responses, name = scripted.client.responses, respond(scripted).id
    for call in (
        responses.retrieve,
        responses.delete,
        responses.cancel,
        responses.input_items.list,
    ):
        assert "not stored" in refused(openai.BadRequestError, call, name).message


def test_a_batch_of_responses(scripted):
    asked = [{"instructions": "Be brief.", **THINK}, {"tools": FLAT_TOOLS}, {"conversation": "c"}]
    lines = [
        line(str(n), {"model": "scripted", "input": "hi", **each}, url=RESPONSES)
        for n, each in enumerate(asked)
    ]
    batch = ended(scripted.client, start_batch(scripted.client, lines, endpoint=RESPONSES))
    thought, calls = (
        Response.model_validate(each["response"]["body"])
        for each in lines_of(scripted.client, batch.output_file_id)
    )
    assert (thought.instructions, thought.output_text) == ("Be brief.", "Hello there")
    assert [item.type for item in thought.output] == ["reasoning", "message"]
    assert ([json.loads(c.arguments) for c in calls.output[1:]], len(calls.tools)) == (CALLS, 1)
    [refusal] = lines_of(scripted.client, batch.error_file_id)
    assert "not stored" in refusal["response"]["body"]["error"]["message"]
