"""A schema is enforced as its writer meant it, or refused."""

import dataclasses
import json
from typing import Annotated, Literal

import pytest
from pydantic import (
    UUID1,
    UUID4,
    Base64Str,
    BaseModel,
    Field,
    FilePath,
    IPvAnyAddress,
    RootModel,
    SecretStr,
)

from dfastllm import SamplingParams, ValidationError
from dfastllm.engine.decoding.text.grammar import GrammarCompiler
from dfastllm.engine.tokenizing import Speller
from dfastllm_producer.outputs.columns import answer_columns
from tests.support.grammars import record
from tests.support.tiny import chat, greedy

UUID = "123e4567-e89b-{}2d3-a456-426614174000"
INTEGER, TEXT = {"type": "integer"}, {"type": "string"}
PET = record(pet={"enum": ["cat", "dog"]})
OPEN_PET = {"properties": PET["properties"], "required": ["pet"]}
NAMED = {"name": "pet", "description": "A pet", "strict": True}
DRAFT = "http://json-schema.org/draft-0{}/schema#".format


class Cat(BaseModel):
    name: str
    age: int


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"


class Fish(BaseModel):
    kind: Literal["fish"] = "fish"


class Branch(BaseModel):
    kind: Literal["branch"]
    on: "Annotated[Branch | Leaf, Field(discriminator='kind')]"


class Leaf(BaseModel):
    kind: Literal["leaf"]


@dataclasses.dataclass
class Point:
    x: int


Branch.model_rebuild()
BOB, LEAF = {"name": "bob", "age": 42}, {"kind": "leaf"}


@pytest.fixture(scope="module")
def allowed(models):
    """Returns those of some values that a schema lets an answer be."""
    model = models("tiny-llada")
    compiler = GrammarCompiler(Speller(model))

    def among(schema, values):
        matcher, end = compiler.compile(greedy(json_schema=schema)), min(model.stop_ids)
        drafts = [[*model.tokenizer.encode(json.dumps(value)), end] for value in values]
        counts = [matcher.count_valid(draft, model.stop_ids) for draft in drafts]
        return [v for v, d, n in zip(values, drafts, counts, strict=True) if n == len(d)]

    return among


@pytest.mark.parametrize(
    "wrapped",
    [
        {"schema": PET},
        NAMED | {"schema": PET},
        NAMED | {"type": "json_schema", "schema": PET},
        {"type": "json_schema", "json_schema": NAMED | {"schema": PET, "description": None}},
        {"response_format": {"type": "json_object", "schema": PET}},
        {"format": {"type": "json_schema", "schema": PET}},
        {"type": "function", "function": NAMED | {"parameters": OPEN_PET}},
        NAMED | {"type": "function", "parameters": OPEN_PET},
        NAMED | {"input_schema": OPEN_PET},
    ],
)
def test_a_wrapper_gives_way_to_its_schema(allowed, wrapped):
    values = [{"pet": "cat"}, {"pet": "ant"}, {"pet": "cat", "more": 1}, {}, 1]
    assert allowed(wrapped, values) == values[:1]
    columns = answer_columns(SamplingParams(json_schema=wrapped), expand=True)
    assert [column.name for column in columns] == ["pet"]


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({}, [1, "a", None], []),
        ({"type": "json_object"}, [{}, {"a": 1}], [1]),
        (INTEGER | {"nullable": True, "minimum": 1}, [1, None], [0, "a"]),
        (INTEGER | {"x-nullable": True}, [1, None], ["a"]),
        (INTEGER | {"nullable": False}, [1], [None]),
        (TEXT | {"enum": ["a"], "nullable": True}, ["a", None], ["b"]),
        ({"type": ["string", "null"], "enum": ["a"]}, ["a", None], ["b"]),
        (TEXT | {"enum": ["a", None]}, ["a", None], ["b"]),
        ({"const": 1, "nullable": True}, [1, None], [2]),
        ({"$ref": "#/$defs/a", "nullable": True, "$defs": {"a": INTEGER}}, [1, None], ["a"]),
        ({"allOf": [INTEGER, {"minimum": 1}], "nullable": True}, [1, None], [0]),
        (
            {
                "items": {"$ref": "#/components/schemas/a"},
                "components": {"schemas": {"a": INTEGER | {"nullable": True}}},
            },
            [[1, None]],
            [["a"], 1],
        ),
        (record(nullable=INTEGER, schema=INTEGER), [{"nullable": 1, "schema": 1}], [None]),
        ({"const": {"nullable": True}}, [{"nullable": True}], [None, {}]),
        ({"type": "INTEGER", "format": "uint8"}, [0, 255], [-1, 256]),
        (INTEGER | {"format": "int32", "example": 1, "x-order": 2, "unit": "kg"}, [-1], [2**31]),
        (OPEN_PET, [{"pet": "cat"}], [1, "a", None, {}]),
        ({"format": "date"}, ["2020-01-31"], [1, "a"]),
        (
            {"format": "date"},
            ["2024-02-29", "2000-02-29", "2023-02-28", "2023-02-19", "2023-03-29", "2023-12-29"],
            ["2023-02-29", "1900-02-29", "2024-02-30"],
        ),
        (
            {"format": "date-time", "nullable": True},
            ["1996-02-29T10:00:00Z", None],
            ["2026-02-29T10:00:00Z"],
        ),
        (INTEGER | {"format": "uint8", "minimum": -5, "maximum": 1000}, [0, 255], [-1, 256, 999]),
        (INTEGER | {"format": "uint8", "minimum": 5, "maximum": 9}, [5, 9], [4, 10]),
        ({"exclusiveMinimum": 0, "maximum": 0.5}, [0.001, 0.5], [0, 0.0, 0.6]),
        ({"exclusiveMinimum": 1, "maximum": 1.5}, [1.001, 1.5], [1, 1.0]),
        ({"minimum": -1.5, "exclusiveMaximum": -1}, [-1.5, -1.001], [-1, -1.0]),
        ({"allOf": [{"exclusiveMinimum": 0}, {"maximum": 0.5}]}, [0.5], [0]),
        ({"exclusiveMinimum": 0, "multipleOf": 0.01}, [0.01, 7], [0, 0.001]),
        (INTEGER | {"allOf": [{"exclusiveMinimum": 0, "exclusiveMaximum": 3}]}, [1, 2], [0, 3]),
        (RootModel[UUID4 | None], [UUID.format(4), None], [UUID.format(1), "a"]),
        (RootModel[UUID1], [UUID.format(1)], [UUID.format(4)]),
        (RootModel[IPvAnyAddress], ["10.0.0.1", "::1"], ["10.0.0", 1]),
        (RootModel[Base64Str], ["YQ==", "YWI=", "YWJj"], ["YQ", "a b="]),
        ({"format": "base64", "pattern": "^Y", "nullable": True}, ["YQ==", None], ["ZQ==", "Y"]),
        *((RootModel[kind], ["a/b c"], [1]) for kind in (FilePath, SecretStr, bytes)),
        ({"format": "path"}, ["a"], [1]),
        ({"type": ["string", "null"], "anyOf": [{"maxLength": 1}]}, ["a", None], ["ab"]),
        ({"anyOf": [{"maxLength": 1}, INTEGER]}, ["a", 1], ["ab", None]),
        ({"properties": {"a": INTEGER | {"required": True}}}, [{"a": 1}], [{}]),
        ({"$schema": DRAFT(4), "const": 1}, [1], [2]),
        ({"$schema": DRAFT(4), "minimum": 1, "exclusiveMinimum": True}, [2], [1]),
        ({"$schema": DRAFT(7), "prefixItems": [INTEGER], "uniqueItems": False}, [[1]], [["a"]]),
        ({"$schema": DRAFT(7), "items": [INTEGER], "additionalItems": False}, [[1]], [[1, 1]]),
        (
            record(a={"$id": "#/properties/a", "$ref": "#/definitions/a"})
            | {"$schema": DRAFT(7), "$id": "urn:a", "definitions": {"a": INTEGER}},
            [{"a": 1}],
            [{"a": "a"}],
        ),
        (
            record(a=INTEGER, b=INTEGER) | {"propertyOrdering": ["b", "a"]},
            [{"b": 1, "a": 1}],
            [{"a": 1, "b": 1}],
        ),
        ({"anyOf": [PET, {"type": "null"}], "additionalProperties": False}, [{"pet": "cat"}], [{}]),
        (RootModel[Cat], [BOB], [BOB | {"more": 1}, None]),
        (RootModel[Cat | None], [BOB, None], [{}]),
        (RootModel[Cat | Dog | int], [BOB, {"kind": "dog"}, 1], [{"kind": "cat"}]),
        (RootModel[list[Cat]], [[BOB]], [[{}]]),
        (RootModel[dict[str, int]], [{"a": 1}], [{"a": "a"}]),
        (RootModel[dict], [{"a": 1}], [1]),
        (RootModel[Point], [{"x": 1}], [{"x": 1, "y": 1}]),
        (RootModel[Annotated[Dog | Fish, Field(discriminator="kind")]], [{"kind": "fish"}], [{}]),
        (Branch, [{"kind": "branch", "on": {"kind": "branch", "on": LEAF}}], [LEAF]),
    ],
)
def test_it_allows_what_its_writer_meant(allowed, schema, good, bad):
    assert allowed(schema, good + bad) == good


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"name": "string", "age": "integer"}, "'name' at # is not a supported keyword"),
        (BOB, '"properties"'),
        ({"name": TEXT, "age": INTEGER}, "'name'"),
        ({"type": "object", "name": "string"}, "'name'"),
        ({"title": "string", "description": "string"}, "constrains nothing"),
        ({"$defs": {"pet": PET}}, "constrains nothing"),
        (NAMED, "'name'"),
        (NAMED | {"schema": PET, "required": ["a"]}, "'schema'"),
        (record(a=TEXT | {"maxlength": 3}), "#/properties/a .* did you mean 'maxLength'"),
        (record(a={"tpye": "string"}), "'tpye'"),
        (TEXT | {"regex": "a+"}, "'regex'"),
        (TEXT | {"choices": ["a"]}, "'choices'"),
        (TEXT | {"contentEncoding": "base64"}, "'contentEncoding'"),
        (TEXT | {"minimum": 3}, "only to the type number"),
        ({"type": "array", "maxLength": 3}, "only to the type string"),
        ({"anyOf": [OPEN_PET], "additionalProperties": False}, "forbid every property"),
        ({"oneOf": [INTEGER | {"maximum": 5}, INTEGER | {"minimum": 3}]}, "write anyOf instead"),
    ],
)
def test_what_would_be_ignored_is_refused(allowed, schema, reason):
    with pytest.raises(ValidationError, match=f"json_schema cannot be enforced: .*{reason}"):
        allowed(schema, [])


def test_a_model_can_answer_null_and_a_root_model(llada):
    age = {"type": "integer", "nullable": True}
    params = greedy(max_tokens=48, block_length=16)
    [n] = llada._core.model.tokenizer.encode("n")
    asks = [
        params.replace(json_schema=record(name={"enum": ["bob"]}, age=age), logit_bias={n: 100}),
        params.replace(json_schema=RootModel[Cat | None]),
    ]
    outputs = llada.generate_batch([chat("json bob 42")] * 2, asks)
    assert [json.loads(each.outputs[0].text) for each in outputs] == [BOB | {"age": None}, BOB]


def test_a_tools_parameters_are_read_alike(llada):
    def call(schema):
        tools = [{"function": {"name": "f", "parameters": record(a=schema)}}]
        ask = greedy(tools=tools, tool_choice="required", parallel_tool_calls=False, max_tokens=96)
        return llada.generate(chat("copy 1"), ask).outputs[0].tool_calls[0]

    assert json.loads(call({"enum": [], "nullable": True}).arguments) == {"a": None}
    with pytest.raises(ValidationError, match=r"tools cannot be enforced: 'maxlength'"):
        call(TEXT | {"maxlength": 3})
