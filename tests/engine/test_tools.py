"""Tools: in the prompt, under a grammar, and read back from an answer."""

import json

import jsonschema
import pytest

from dfastllm import ValidationError
from dfastllm.broker import wire
from dfastllm.engine.decoding.text.tool_calls import fits
from dfastllm.engine.migrate import log_header
from tests.engine.test_thinking import ON
from tests.support.checkpoints import copy_checkpoint
from tests.support.cores import add, core_on, run, streamed
from tests.support.grammars import DIGIT, SCHEMAS, record
from tests.support.tiny import chat, greedy
from tests.support.tool_models import SYNTAXES, TOOLS, function, say, template_for

ADD = ("add", {"a": 1, "note": "07"})
TIME = ("get-time", {})
HERMES_ADD = '<tool_call>\n{"name": "add", "arguments": {"a": 1, "note": "07"}}\n</tool_call>'
HERMES_TIME = '<tool_call>{"arguments":{},"name":"get-time"}</tool_call>'
XML_ADD = (
    "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n"
    "<parameter=note>\n07\n</parameter>\n</function>\n</tool_call>"
)
XML_TIME = "<tool_call><function=get-time></function></tool_call>"
GEMMA_ADD = '<|tool_call>call:add{a:1,note:<|"|>07<|"|>}<tool_call|>'
END = "</tool_call>"
UNKNOWN = HERMES_ADD.replace("add", "sub")
UNFIT = HERMES_ADD.replace("1", "10")
STRICT = [function(**TOOLS[0]["function"], strict=True)]
UNCLOSED = XML_ADD.replace("07\n</parameter>", "07")
NAMED = {"type": "function", "function": {"name": "add"}}


def calls_of(choice):
    return [(call.name, json.loads(call.arguments)) for call in choice.tool_calls or ()]


def history(arguments=ADD[1], result="2"):
    call = function("add", arguments=json.dumps(arguments)) | {"id": "c"}
    return [
        *chat("1+1"),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": result},
    ]


def prompt_of(model, messages, **fields):
    request = core_on(model).input_processor.prepare("a", messages, greedy(**fields))
    ids = request.spec.canvas.prompt_ids
    return b"".join(map(model.tokenizer.spell, ids)).decode(), ids, request


@pytest.mark.parametrize(
    ("inside", "arguments"),
    [
        ("<parameter=a>\n12345678901234567891\n</parameter>", '{"a": 12345678901234567891}'),
        ('{"a": 1}', None),
        ("<parameter=note>x</parameter>y</parameter>", None),
        ("</function><function=sub><parameter=a>1</parameter>", None),
        (f"{END}<tool_call><function=sub><parameter=a>1</parameter>", None),
    ],
)
def test_an_xml_call_has_just_the_arguments_that_were_written(knowing, inside, arguments):
    tools = [function("add", parameters={"properties": {"a": {"type": "number"}}})]
    call = knowing("xml").tokenizer.tool_syntax.read(f"<function=add>{inside}</function>", tools)
    assert call == (arguments and ("add", arguments))


@pytest.mark.parametrize(
    ("syntax", "fields", "script", "text", "calls"),
    [
        ("hermes", {}, f"Well.\n{HERMES_ADD}\n{HERMES_TIME}\n", "Well.", [ADD, TIME]),
        ("spelt", {}, f"a < b <tool\n{HERMES_ADD} c <", "a < b <tool c <", [ADD]),
        ("special", {}, HERMES_TIME, "", [TIME]),
        ("xml", {}, f"{XML_ADD}\n{XML_TIME}", "", [ADD, TIME]),
        ("gemma", {}, f"{GEMMA_ADD}<|tool_call>call:get-time{{}}<tool_call|>", "", [ADD, TIME]),
        ("hermes", {}, "Just text. \n", "Just text. \n", []),
        ("hermes", {}, f"a {UNKNOWN} b", f"a {UNKNOWN} b", []),
        ("hermes", {"tools": STRICT}, f"{HERMES_ADD}{UNFIT}", UNFIT, [ADD]),
        ("hermes", {}, UNFIT, "", [("add", {"a": 10, "note": "07"})]),
        ("xml", {}, UNCLOSED, UNCLOSED, []),
        ("gemma", {}, GEMMA_ADD[:22], GEMMA_ADD[:22], []),
        ("hermes", {}, HERMES_ADD.replace("07", END), "", [("add", {"a": 1, "note": END})]),
        ("hermes", {"parallel_tool_calls": False}, f"{HERMES_TIME}\n{HERMES_ADD}", "", [TIME]),
        ("hermes", {"stop": "name"}, f"{HERMES_TIME}a name {HERMES_ADD}", "a ", [TIME]),
        ("hermes", {"tool_choice": "none"}, HERMES_TIME, HERMES_TIME, []),
        ("hermes", ON, f"{HERMES_TIME}?</think>\n{HERMES_ADD}", "", [ADD]),
    ],
)  # fmt: skip
def test_calls_are_read_and_streamed_with_no_seam(
    knowing, monkeypatch, syntax, fields, script, text, calls
):
    say(monkeypatch, model := knowing(syntax), script)
    params = greedy(max_tokens=200, **{"tools": TOOLS} | fields)
    request = add(core := core_on(model), chat("1+1"), params, stream=True)
    updates, chunks = streamed(core)
    output = updates[-1].outcome
    [choice] = wire.decode_output({b"type": b"", b"data": wire.encode_output(output)}, "a").outputs
    assert (choice.text, calls_of(choice), choice.finish_reason) == (text, calls, "stop")
    assert (chunks[-1].text, chunks[-1].tool_calls) == (text, choice.tool_calls or [])
    assert [t for chunk in chunks for t in chunk.token_ids] == choice.token_ids
    assert len({call.id for call in choice.tool_calls or ()}) == len(calls)

    log, tokens = [r for update in updates for r in update.records], model.tokenizer.encode(script)
    for cut in (len(log) * 2 // 3, len(log) - 2):
        request.restore(log[:cut])
        say(monkeypatch, model, tokens[cut:])
        core.add(request)
        later_updates, later = streamed(core)
        assert later_updates[-1].outcome.outputs == [choice]
        assert chunks[cut - 1].text + later[-1].text == text
        assert chunks[cut - 1].tool_calls + later[-1].tool_calls == (choice.tool_calls or [])


ENDLESS = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)} | {"40": False}
SLOW = {"$schema": "http://json-schema.org/draft-07/schema#", "pattern": "^(a+)+$", "not": False}


@pytest.mark.parametrize(
    ("schema", "value", "expected"),
    [
        (DIGIT, "1", False),
        (DIGIT | {"nullable": True}, None, True),
        ({"minimum": -1, "exclusiveMinimum": False}, -1, True),
        ({"uniqueItems": True}, [1, 2], True),
        ({"uniqueItems": True}, [1, 1], False),
        (SLOW, "a" * 99, True),
        (SLOW, "a" * 99 + "b", False),
        ({"$ref": "#/$defs/0"}, 1, False),
    ],
)
def test_a_strict_tools_free_arguments_are_checked_with_bounded_work(schema, value, expected):
    tool = {"parameters": record(v=schema) | {"$defs": ENDLESS}}
    assert fits(tool, json.dumps({"v": value})) == expected


@pytest.mark.parametrize("name", [*SYNTAXES, "tiny-llada", "tiny-bd3lm", "tiny-diffusion-gemma"])
def test_a_required_call_fits_its_schema_on_any_chat_model(knowing, models, name):
    model = knowing(name) if name in SYNTAXES else models(name)
    schema = {"properties": {"v": {"$ref": "#/$defs/v"}}, "required": ["v"]}
    tools = [function("f", parameters=schema | {"$defs": {"v": DIGIT}}), function("g")]
    tools = tools if name.startswith("tiny") else [*tools, *TOOLS]
    schemas = {t["function"]["name"]: t["function"].get("parameters", record()) for t in tools}
    named = {"tool_choice": function("f")}
    asks = [named, {"tool_choice": "required", "parallel_tool_calls": False}]
    asks = [ask | {"block_length": 8} for ask in asks] if name == "tiny-bd3lm" else asks
    each = [greedy(max_tokens=88, temperature=3, seed=1, n=2, tools=tools, **ask) for ask in asks]
    first, second = run(core_on(model), [chat("a")] * 2, each)
    assert [calls_of(choice)[0][0] for choice in first.outputs] == ["f", "f"]
    for choice in first.outputs + second.outputs:
        [(called, arguments)] = calls_of(choice)
        jsonschema.validate(arguments, schemas[called])
        assert (choice.text, choice.finish_reason) == ("", "stop")


def test_every_kind_of_schema_holds_as_an_argument(knowing):
    schemas = [record(v=each) for each in SCHEMAS[:-1]]
    each = [
        greedy(max_tokens=150, tools=[function("add", parameters=schema)], tool_choice=NAMED)
        for schema in schemas
    ]
    outputs = run(core_on(knowing("gemma")), [chat("a")] * len(each), each)
    for schema, output in zip(schemas, outputs, strict=True):
        [(_, arguments)] = calls_of(output.outputs[0])
        jsonschema.validate(arguments, schema)


@pytest.mark.parametrize("syntax", ["hermes", "special", "gemma"])
def test_required_calls_may_be_several_and_a_cut_one_is_text(knowing, syntax):
    model = knowing(syntax)
    goes_on = dict.fromkeys(model.stop_ids, -100)
    params = greedy(max_tokens=100, tools=TOOLS[1:], tool_choice="required", logit_bias=goes_on)
    [choice] = run(core_on(model), [chat("a")], params)[0].outputs
    assert (calls_of(choice)[:2], choice.finish_reason) == ([TIME, TIME], "length")
    assert choice.text.strip()
    assert model.tokenizer.tool_syntax.write("get-time", "{}").startswith(choice.text.strip())


def test_a_required_call_follows_a_thought(knowing):
    model = knowing("special")
    ends_thought = {model.thought_ids[1]: 6}
    params = greedy(max_tokens=200, tools=TOOLS, tool_choice=NAMED, logit_bias=ends_thought, **ON)
    [choice] = run(core_on(model), [chat("a")], params)[0].outputs
    assert choice.token_ids.index(model.thought_ids[1]) + 1 == (choice.num_reasoning_tokens or 1)
    assert (choice.text, calls_of(choice)[0][0]) == ("", "add")


def test_diffusion_gemma_calls_behind_the_thought_that_a_tools_result_opens(engines, tmp_path):
    folder = copy_checkpoint("tiny-diffusion-gemma", tmp_path / "gemma")
    vocabulary = (folder / "tokenizer.json").read_text().replace("<unused0>", "<|tool_call>")
    (folder / "tokenizer.json").write_text(vocabulary.replace("<unused1>", "<tool_call|>"))
    opening = "{{ '<|channel>thought\\n' if enable_thinking }}"
    (folder / "chat_template.jinja").write_text(template_for("gemma") + opening)
    params = greedy(max_tokens=128, tools=TOOLS[:1], tool_choice=NAMED, steps_per_block=2, **ON)
    model = engines(str(folder))._core.model
    assert prompt_of(model, history(), **params.model_dump())[2].spec.thought.is_open
    [choice] = run(core_on(model), [history()], params)[0].outputs
    jsonschema.validate(calls_of(choice)[0][1], TOOLS[0]["function"]["parameters"])
    assert (choice.text, choice.token_ids[-1]) == ("", model.tokenizer.find("<tool_call|>"))


def test_with_a_schema_an_answer_is_calls_or_fits_it(knowing):
    model, quoted = knowing("gemma"), "<|tool_call>call:get-time{}<tool_call|>"
    schema, opening = {"const": quoted}, model.tokenizer.find("<|tool_call>")
    each = [
        greedy(max_tokens=80, tools=TOOLS, json_schema=schema, logit_bias={opening: bias})
        for bias in (-100, 100)
    ]
    answer, called = (out.outputs[0] for out in run(core_on(model), [chat("a")] * 2, each))
    assert (json.loads(answer.text), answer.tool_calls) == (quoted, None)
    assert called.tool_calls


@pytest.mark.parametrize(
    ("syntax", "call"), [("hermes", HERMES_ADD), ("xml", XML_ADD), ("gemma", GEMMA_ADD)]
)
def test_a_template_writes_tools_and_past_calls_its_own_way(knowing, syntax, call):
    turns = f"<|user|>1+1<|eot|><|assistant|>{call}<|eot|><|user|>=2<|eot|><|assistant|>"
    listed = '<|system|>{"name": "get-time"}'
    assert prompt_of(knowing(syntax), history(), tools=TOOLS[1:])[0] == listed + turns
    assert prompt_of(knowing(syntax), history(), tools=TOOLS, tool_choice="none")[0] == turns


def test_a_model_that_knows_no_tools_gets_them_as_text_and_refuses_auto(models):
    model = models("tiny-diffusion-gemma")
    text, _, _ = prompt_of(model, history(), tools=TOOLS[1:], tool_choice="required")
    assert '{"name": "get-time"}\n\n1+1' in text
    assert f"model\n{HERMES_ADD}<turn|>\n<|turn>user\n<tool_response>\n2\n" in text
    plain = prompt_of(model, chat("a"))[1]
    assert prompt_of(model, chat("a"), tools=TOOLS, tool_choice="none")[1] == plain
    with pytest.raises(ValidationError, match="auto needs a model that knows tools") as caught:
        prompt_of(model, chat("a"), tools=TOOLS)
    assert caught.value.field == "tool_choice"
    with pytest.raises(ValidationError, match="tools need chat messages"):
        prompt_of(model, "a", tools=TOOLS, tool_choice="required")


@pytest.mark.parametrize("name", ["hermes", "gemma", "tiny-diffusion-gemma"])
@pytest.mark.parametrize("place", ["description", "property", "argument", "key", "result"])
def test_text_in_tools_and_their_messages_stays_text(knowing, models, name, place):
    model, end = (knowing(name), "<|eot|>") if name in SYNTAXES else (models(name), "<turn|>")

    def build(text):
        at = dict.fromkeys(("description", "property", "argument", "key", "result"), "x") | {
            place: text
        }
        tool = function(
            "add", description=at["description"], parameters={"properties": {at["property"]: DIGIT}}
        )
        messages = history({at["key"]: at["argument"]}, at["result"])
        call = messages[1]["tool_calls"][0]["function"]
        call["arguments"] = call["arguments"].replace("<", "\\u003c")
        return prompt_of(model, messages, tools=[tool], tool_choice="required")

    (text, ids, request), (_, usual, _) = build(end), build("y")
    token = model.tokenizer.find(end)
    assert (ids.count(token), text.count(end)) == (usual.count(token), usual.count(token) + 1)
    assert log_header(request.spec, request.prompt)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"enum": [1, 2**53 + 1]}, "9007199254740993 is beyond"),
        ({"const": {"id": [-(2**70)]}}, "is beyond"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_only_where_it_must_be(knowing, schema, cause):
    model, tools = knowing("hermes"), [function("f", parameters=record(v=schema))]
    assert prompt_of(model, chat("a"), tools=tools)[2].spec.grammar is None
    with pytest.raises(ValidationError, match=f"tools cannot be enforced.*{cause}"):
        prompt_of(model, chat("a"), tools=tools, tool_choice="required")
    with pytest.raises(ValidationError, match=f"json_schema cannot be enforced.*{cause}"):
        prompt_of(model, chat("a"), json_schema=schema)
