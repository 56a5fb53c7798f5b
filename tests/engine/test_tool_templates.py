"""Templates that show and write tools in ways of their own: Gemma's, and Nemotron's XML."""

import json
import random

import jsonschema
import pytest

from dfastllm import SamplingParams
from dfastllm.api.prompts import clean_prompt
from dfastllm.engine.decoding.text.grammar import GrammarCompiler
from dfastllm.engine.decoding.text.tool_calls import CallFormat
from dfastllm.engine.models.catalog import DIFFUSION_GEMMA
from dfastllm.engine.models.checkpoint import Checkpoint
from dfastllm.engine.models.tokenizer import Tokenizer
from dfastllm.engine.models.tool_schemas import for_display
from dfastllm.engine.models.tool_templates import _XML, GEMMA, HERMES, template_input
from dfastllm.engine.tokenizing import Speller
from tests.engine.test_tools import calls_of
from tests.support.checkpoints import copy_checkpoint
from tests.support.cores import core_on, run
from tests.support.grammars import DIGIT, record
from tests.support.tiny import FIXTURES, chat, greedy
from tests.support.tool_models import function

Q = '<|"|>'
ODD_KEYS = [
    "first-name",
    "a b",
    "$filter",
    "xml:lang",
    "12:30",
    "tag[0]",
    "a,b",
    "größe",
    "a.b/c",
    "",
]
KIDS = {"type": "array", "items": {"$ref": "#/$defs/Node"}, "maxItems": 1}
TREE = {"$ref": "#/$defs/Node", "$defs": {"Node": record(n=DIGIT, kids=KIDS)}}
CHAIN = record(n=DIGIT, next={"anyOf": [{"$ref": "#"}, {"type": "null"}], "description": "More."})
DEFINITIONS = {"Size": {"enum": [1, 2], "description": "Cups."}, "a/b": record(x={"const": "y"})}


def as_gemma_writes(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{as_gemma_writes(v)}" for key, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(as_gemma_writes, value)) + "]"
    return f"{Q}{value}{Q}" if isinstance(value, str) else json.dumps(value)


def read(syntax, body, parameters=None):
    call = syntax.read(body, [function("f", parameters=parameters or {})])
    return call and json.loads(call[1])


def test_gemmas_arguments_are_read_back_whatever_their_keys():
    draw = random.Random(0)

    def anything(depth):
        if depth and draw.random() < 0.6:
            return {key: anything(depth - 1) for key in draw.sample(ODD_KEYS, draw.randrange(4))}
        if depth and draw.random() < 0.5:
            return [anything(depth - 1) for _ in range(draw.randrange(3))]
        return draw.choice([None, True, -1, 10**20 + 1, 1e-7, "", 'a:1,"b":{\\n\x01\n', "07"])

    for _ in range(300):
        arguments = {key: anything(3) for key in draw.sample(ODD_KEYS, 3)}
        assert read(GEMMA, f"call:f{as_gemma_writes(arguments)}") == arguments


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        (
            f'{{ {Q}a:1,b{Q} : 1, "c": ["d", {Q}e{Q}], g : {{}} }} ',
            {"a:1,b": 1, "c": ["d", "e"], "g": {}},
        ),
        ("{city:Paris,days:2}", None),
        (f"{{city{Q}Paris{Q},days:2}}", None),
        (f"{{a:{Q}open}}", None),
        ("{a:1}{b:2}", None),
        ("{a:1,}", None),
        ("{a:[NaN]}", None),
        ("{a:" + "[" * 5000, None),
    ],
)
def test_a_malformed_call_of_gemmas_is_never_guessed_at(text, arguments):
    assert read(GEMMA, f"call:f{text}") == arguments


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"$ref": "#/$defs/Size"}, "2", 2),
        ({"allOf": [{"$ref": "#/$defs/a~1b"}]}, '{"x": "y"}', {"x": "y"}),
        ({"anyOf": [{"$ref": "#/$defs/Size"}, {"type": "null"}]}, "None", None),
        ({"$ref": "#"}, '{"v": {}}', {"v": {}}),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"const": True}, "True", True),
        ({"items": DIGIT}, "[1]", [1]),
        ({"type": "INTEGER"}, "3.0", 3),
        ({"type": "number"}, "0.5", 0.5),
        ({"type": "string"}, "null", "null"),
        ({"type": ["string", "integer"]}, "007", "007"),
        ({"type": ["string", "integer"]}, "true", "true"),
        ({}, "[1]", [1]),
        ({"$ref": "#/nowhere"}, "word", "word"),
    ],
)
@pytest.mark.parametrize("is_behind_a_reference", [False, True])
def test_an_xml_argument_gets_its_schemas_type(schema, text, value, is_behind_a_reference):
    own = {"properties": {"v": schema}}
    root = {"$ref": "#/$defs/own"} if is_behind_a_reference else own
    body = f"<function=f><parameter=v>\n{text}\n</parameter></function>"
    found = read(_XML, body, root | {"$defs": DEFINITIONS | {"own": own}})
    assert json.dumps(found) == json.dumps({"v": value})


def shown(kind, description=None, **more):
    return {"type": kind, **more} | ({"description": description} if description else {})


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"type": "string", "title": "V", "description": "D."}, shown("string", "D.")),
        ({"enum": ["a", None]}, shown("string", nullable=True, enum=["a"])),
        ({"oneOf": [{"const": "a"}, {"const": "b"}]}, shown("string", enum=["a", "b"])),
        (
            {"type": ["integer", "null"], "minimum": 1},
            shown("integer", "(minimum: 1)", nullable=True),
        ),
        ({"$ref": "#/$defs/Size"}, shown("integer", "Cups. (enum: [1, 2])")),
        (
            {"anyOf": [{"items": {"$ref": "#/$defs/a~1b"}}, {"type": "null"}]},
            shown(
                "array",
                nullable=True,
                items=shown(
                    "object", properties={"x": shown("string", enum=["y"])}, required=["x"]
                ),
            ),
        ),
        (
            {"type": ["string", "number"]},
            shown("any", '(anyOf: [{"type": "string"}, {"type": "number"}])'),
        ),
        (
            {"additionalProperties": {"type": "boolean"}},
            shown("object", '(additionalProperties: {"type": "boolean"})', properties={}),
        ),
        ({"$ref": "#"}, shown("object", '(sameAs: "arguments")', properties={})),
        (True, shown("any")),
    ],
)
def test_gemma_is_shown_a_type_for_every_argument_and_the_rest_in_words(schema, expected):
    tool = {"name": "f", "parameters": {"properties": {"v": schema}, "$defs": DEFINITIONS}}
    given = json.dumps(tool)
    assert for_display(tool)["parameters"] == shown("object", properties={"v": expected})
    assert json.dumps(tool) == given


@pytest.mark.parametrize("length", [40, 3000])
def test_references_that_multiply_are_shown_in_bounded_space(length):
    doubling = {
        str(n): record(**{key: {"$ref": f"#/$defs/{n + 1}"} for key in "ab"}) for n in range(length)
    }
    tool = {"name": "f", "parameters": {"$ref": "#/$defs/0", "$defs": doubling}}
    assert len(json.dumps(for_display(tool))) < 300_000


def calling(*names, content="", has_ids=True):
    calls = [{"name": name} | ({"id": name} if has_ids else {}) for name in names]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def result(text, **fields):
    return {"role": "tool", "content": text, **fields}


def outline(messages, syntax):
    """Say what is shown. As in Gemma's template, a result is named by its call's id."""
    names, lines = {}, []
    for each in template_input(clean_prompt(messages), SamplingParams(), lambda: syntax).messages:
        if each["role"] == "tool":
            lines.append(f"{names.get(each.get('tool_call_id'))}={each['content']}")
            continue
        calls = each.get("tool_calls", ())
        names = {call.get("id"): call["function"]["name"] for call in calls}
        texts = [
            each.get("reasoning_content"),
            each["content"],
            *(c["function"]["name"] for c in calls),
        ]
        lines.append(f"{each['role']}: {' '.join(filter(None, texts))}")
    return lines


A, B = result("1", tool_call_id="a"), result("2", tool_call_id="b")


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        (
            [calling("a", content="Wait.") | {"reasoning": "Hm."}, A],
            ["assistant: Hm. Wait.", "assistant: a", "a=1"],
        ),
        ([calling("a", "b"), B, A], ["assistant: a b", "a=1", "b=2"]),
        ([calling("a", "b"), B], ["assistant: a b", "b=2"]),
        (
            [calling("a", "b", has_ids=False), result("1"), result("2")],
            ["assistant: a b", "a=1", "b=2"],
        ),
        ([calling("a", "b"), result("2", name="b"), result("1")], ["assistant: a b", "b=2", "a=1"]),
        (
            [calling("a"), calling("b", content="Too."), A, B],
            ["assistant: Too.", "assistant: a b", "a=1", "b=2"],
        ),
        ([result("1")], ["user: <tool_response>\n1\n</tool_response>"]),
    ],
)
def test_gemma_gets_text_before_calls_and_each_result_behind_its_call(messages, expected):
    assert outline([*chat("?"), *messages], GEMMA) == ["user: ?", *expected]


def test_other_templates_get_parallel_results_in_the_order_of_the_calls():
    messages = [calling("a", "b", content="Wait."), B, A]
    assert outline(messages, HERMES) == ["assistant: Wait. a b", "a=1", "b=2"]


ESCAPED_KEYS = ["a-b", "x:y", 'c":', "d\\", "e\n", Q, ""]


@pytest.mark.parametrize(
    ("schema", "arguments"),
    [
        (TREE, {"n": 1, "kids": [{"n": 2, "kids": []}]}),
        (CHAIN, {"n": 1, "next": {"n": 2, "next": None}}),
        (record(t=KIDS) | {"$defs": TREE["$defs"]}, {"t": [{"n": 1, "kids": []}]}),
        (record(**dict.fromkeys(ESCAPED_KEYS, DIGIT)), dict.fromkeys(ESCAPED_KEYS, 1)),
    ],
)
@pytest.mark.parametrize("name", ["gemma", "xml"])
def test_forced_calls_may_be_parallel_recursive_and_have_odd_keys(knowing, name, schema, arguments):
    core, tools = core_on(knowing(name)), [function("f", parameters=schema), function("f-2")]
    params = greedy(max_tokens=200, tools=tools, tool_choice=function("f"), temperature=1, seed=0)
    [(_, drawn)] = calls_of(run(core, [chat("a")], params)[0].outputs[0])
    jsonschema.validate(drawn, schema)

    tokenizer, params = core.model.tokenizer, params.replace(tool_choice="required")
    syntax, form = tokenizer.tool_syntax, CallFormat.of(tokenizer, params)
    grammar = GrammarCompiler(Speller(core.model)).compile(params, form)

    def is_allowed(*calls):
        text = syntax.gap.join(syntax.write(name, json.dumps(each)) for name, each in calls)
        hidden = text.replace(Q, tokenizer.specials.hide(Q))
        tokens = [*tokenizer.specials.encode(hidden), end := min(core.model.stop_ids)]
        return grammar.count_valid(tokens, [end]) == len(tokens)

    assert is_allowed(("f", arguments), ("f-2", {}), ("f", arguments))
    assert not is_allowed(
        ("f-2", {}), ("f", json.loads(json.dumps(arguments).replace(": 1", ": []")))
    )
    body = syntax.write("f", json.dumps(arguments))[len(syntax.open) : -len(syntax.close)]
    assert read(syntax, body, schema) == arguments


@pytest.mark.parametrize("has_bos_in_template", [True, False])
def test_gemmas_prompts_start_with_exactly_one_bos(tmp_path, has_bos_in_template):
    folder = FIXTURES / "tiny-diffusion-gemma"
    if not has_bos_in_template:
        folder = copy_checkpoint("tiny-diffusion-gemma", tmp_path / "gemma")
        (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    tokenizer, params = Tokenizer(Checkpoint(str(folder)), DIFFUSION_GEMMA), SamplingParams()
    bos = tokenizer.named("bos")
    asks = [("a", ()), ("<bos>a", ()), ("<bos>a", [(0, 6)]), (chat("a"), ()), (chat("<bos>"), ())]
    for prompt, cells in asks:
        ids, _ = tokenizer.encode_prompt(prompt, params, cells)
        assert (ids[0], ids.count(bos)) == (bos, 1)
        assert len(tokenizer.offsets(prompt, params, cells)) == len(ids)
    assert tokenizer.encode_prompt([7, 8])[0] == [7, 8]
