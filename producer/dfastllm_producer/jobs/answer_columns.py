"""The columns that a table gains for probabilities, a form's blanks and a schema's properties."""

from collections.abc import Iterator, Mapping
from typing import Any

from dfastllm.forms import parse_form
from dfastllm.params import SamplingParams
from dfastllm_producer.files.columns import AnswerColumn, ColumnType

_TYPES: dict[Any, ColumnType] = {"integer": "integer", "number": "number", "boolean": "boolean"}
_OF_VALUES = {int: "integer", float: "number", bool: "boolean", type(None): "null"}
_MOST_REFERENCES = 16


def answer_columns(params: SamplingParams, *, expand: bool) -> Iterator[AnswerColumn]:
    """Yield the columns that an answer to these parameters fills."""
    if (params.chat_template_kwargs or {}).get("enable_thinking"):
        yield AnswerColumn("reasoning", ("reasoning",), "text")
    if params.callable_tools:
        yield AnswerColumn("tool_calls", ("tool_calls",), "text")
    if params.form is not None:
        for blank in parse_form(params.form).blanks:
            yield AnswerColumn(blank.name, ("fields", blank.name), "text")
            if params.probabilities and blank.labels:
                yield from _label_columns(blank.labels, blank.name)
    elif params.probabilities and params.one_of:
        yield from _label_columns(params.one_of)
    elif expand and (schema := params.json_schema):
        for each in _alternatives(schema, schema):
            properties = each.get("properties")
            for name, part in properties.items() if isinstance(properties, Mapping) else ():
                yield AnswerColumn(name, ("fields", name), _type_of(part, schema))


def _label_columns(labels: Any, *blank: str) -> Iterator[AnswerColumn]:
    for label in labels:
        name = "_".join(["p", *blank, label.strip()])
        yield AnswerColumn(name, ("probabilities", *blank, label), "number")
    yield AnswerColumn("_".join(["label_mass", *blank]), ("label_mass", *blank), "number")


def _type_of(schema: Any, root: Mapping[str, Any]) -> ColumnType:
    kinds: set[Any] = set()
    for each in _alternatives(schema, root):
        values, declared = (
            [each["const"]] if "const" in each else each.get("enum"),
            each.get("type"),
        )
        if isinstance(values, list):
            kinds |= {_OF_VALUES.get(type(value)) for value in values}
        else:
            kinds |= set(map(str, declared if isinstance(declared, list) else [declared]))
    kinds -= {"null", "integer"} if "number" in kinds else {"null"}
    return _TYPES.get(kinds.pop(), "text") if len(kinds) == 1 else "text"


def _alternatives(schema: Any, root: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Follow references and unions, as pydantic writes them. A schema may refer to itself."""
    found, left, budget = [], [schema], _MOST_REFERENCES
    while left:
        each = left.pop(0)
        each = each if isinstance(each, Mapping) else {}
        unions = (each.get(name) for name in ("anyOf", "oneOf", "allOf"))
        members = [one for union in unions if isinstance(union, list) for one in union]
        if isinstance(reference := each.get("$ref"), str) and (budget := budget - 1) >= 0:
            target: Any = root
            for step in reference.split("/")[1:]:
                target = target.get(step) if isinstance(target, Mapping) else None
            members.append(target)
        left += members
        if not members or "properties" in each:
            found.append(each)
    return found
