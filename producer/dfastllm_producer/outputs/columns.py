"""The columns of an output that is a table: the fixed ones, the answers' and the input's."""

import json
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from operator import itemgetter
from typing import Any, Literal, NamedTuple, TypeAlias

from dfastllm.api.forms import parse_form
from dfastllm.api.params import SamplingParams
from dfastllm.api.questions import Question, bad_question
from dfastllm.api.schemas import alternatives, plain_schema
from dfastllm_producer.inputs.records import column_key

ColumnType: TypeAlias = Literal[
    "text", "integer", "number", "boolean", "texts", "offsets", "cell offsets"
]
LIST_TYPES = ("texts", "offsets", "cell offsets")
UNKNOWN_TYPE = "unknown"
USAGE = ("prompt_tokens", "completion_tokens", "forward_passes")
SHEET_COLUMNS = ("id", "text", "finish_reason", *USAGE, "error", "choices")
# The parts of an output row that columns hold, and how deep in each their values lie.
_PARTS = {
    "reasoning": 2,
    "tool_calls": 2,
    "fields": 1,
    "probabilities": 2,
    "label_mass": 2,
    "answers": 3,
}

_TYPES: dict[Any, ColumnType] = {"integer": "integer", "number": "number", "boolean": "boolean"}
_OF_VALUES = {int: "integer", float: "number", bool: "boolean", type(None): "null"}
_MOST_COLUMNS = 1000


class AnswerColumn(NamedTuple):
    """Its name, the keys that lead to its value in an output row, and its type."""

    name: str
    path: Sequence[str]
    type: ColumnType

    def value(self, row: Mapping[str, Any]) -> Any:
        """Return its cell in a row, or None."""
        value: Any = row
        for key in self.path:
            value = value.get(key) if type(value) is dict else None
        # A row may have labels, and its neighbour a form.
        return None if type(value) is dict and self.type != "text" else value


class Column(NamedTuple):
    """A column as an output has it: its final name, its type, and how to get a row's cell."""

    name: str
    type: ColumnType
    value: Callable[[dict[str, Any]], Any]


class TableLayout(NamedTuple):
    """The shape of a table. A resume file that lacks one of these has the default.

    Attributes:
        inputs: The input's columns, or None to hold each row's `input` as JSON.
        answers: The answers' columns.
        has_bom: A sheet starts with a byte order mark, without which Excel misreads UTF-8.
        guards_formulas: In a sheet, a cell that would open as a formula gets a leading `'`.
        id_type: The `InputType` of the ids, if they keep it; or `UNKNOWN_TYPE`, followed by the
            first one's `python_type`.
        input_types: The `InputType`s of the input's columns.
    """

    inputs: Sequence[str] | None
    answers: Sequence[AnswerColumn] = ()
    has_bom: bool = False
    guards_formulas: bool = True
    id_type: str | None = None
    input_types: Mapping[str, str] | None = None

    def extended(self, later: "TableLayout") -> "TableLayout":
        """Return a later run's layout, with this one's mark, and its columns in their places."""
        inputs = later.inputs
        if self.inputs is not None and inputs is not None:
            inputs = [*dict.fromkeys([*self.inputs, *inputs])]
        answers = [*_merge_columns({}, [*self.answers, *later.answers]).values()]
        return later._replace(inputs=inputs, answers=answers, has_bom=self.has_bom)

    def columns(self, first: Sequence[str], reserved: Iterable[str] = ()) -> list[Column]:
        """Return some of `SHEET_COLUMNS`, and then the answers' columns under free names."""
        columns = {name: self._fixed_column(name) for name in first}
        taken = {*first, *reserved}
        for column in self.answers:
            taken.add(name := free_name(column.name, taken, "field_"))
            columns[name] = Column(name, column.type, column.value)
        return [*columns.values()]

    def sheet_columns(self) -> list[Column]:
        """Return all of a sheet's, which end with the input's."""
        columns = {column.name: column for column in self.columns(SHEET_COLUMNS)}
        for path in [("input",)] if self.inputs is None else [("input", n) for n in self.inputs]:
            name = free_name(path[-1], columns, "input_")
            columns[name] = Column(name, "text", AnswerColumn(name, path, "text").value)
        return [*columns.values()]

    def _fixed_column(self, name: str) -> Column:
        if name in USAGE:
            return Column(name, "integer", lambda row: row["usage"].get(name))
        special: dict[str, Any] = {"error": _error_cell, "choices": self.choices_of}
        return Column(name, "text", special.get(name) or itemgetter(name))

    def choices_of(self, row: Mapping[str, Any]) -> Any:
        """Return a row's `choices` cell, which also takes any answer that has no column."""
        if "choices" in row or not (parts := {n: row[n] for n in _PARTS if n in row}):
            return row.get("choices")
        num_parts = sum(_count_values(value, _PARTS[name]) for name, value in parts.items())
        num_placed = sum(column.value(row) is not None for column in self.answers)
        return [parts] if num_placed < num_parts else None


class AnswerColumns:
    """Gathers a job's columns. If its rows bring too many of their own, none of those is made.

    Such answers go in `choices`, so a table's size never grows with the square of its rows.
    """

    def __init__(self, params: SamplingParams, *, expand: bool, cells: Sequence[str] = ()) -> None:
        self._expand = expand
        self._shared = _merge_columns({}, answer_columns(params, expand=expand, cells=cells))
        self._all = dict(self._shared)

    @property
    def is_full(self) -> bool:
        """Whether further rows make no difference."""
        return len(self._all) > max(_MOST_COLUMNS, len(self._shared))

    @property
    def columns(self) -> list[AnswerColumn]:
        """Those that the output has."""
        return [*(self._shared if self.is_full else self._all).values()]

    def add(self, params: SamplingParams) -> None:
        """Take note of a row's own parameters."""
        if not self.is_full:
            _merge_columns(self._all, answer_columns(params, expand=self._expand))


def answer_columns(
    params: SamplingParams, *, expand: bool, cells: Sequence[str] = ()
) -> Iterator[AnswerColumn]:
    """Yield the columns that an answer to these parameters fills. See `JobInfo` for `cells`."""
    if (params.chat_template_kwargs or {}).get("enable_thinking"):
        yield AnswerColumn("reasoning", ("reasoning",), "text")
    if params.callable_tools:
        yield AnswerColumn("tool_calls", ("tool_calls",), "text")
    for name, question in (params.questions or {}).items():
        yield from _question_columns(
            name, question, probabilities=params.probabilities, cells=cells
        )
    if params.form is not None:
        for blank in parse_form(params.form).blanks:
            yield AnswerColumn(blank.name, ("fields", blank.name), "text")
            if params.probabilities and blank.labels:
                yield from _label_columns(blank.labels, blank.name)
    elif params.probabilities and params.one_of:
        yield from _label_columns(params.one_of)
    elif expand and (schema := params.json_schema):
        with suppress(ValueError, TypeError, RecursionError):  # a worker refuses it, and says why
            schema = plain_schema(schema)
        for each in alternatives(schema, schema):
            properties = each.get("properties")
            for name, part in properties.items() if isinstance(properties, Mapping) else ():
                yield AnswerColumn(name, ("fields", name), _type_of(part, schema))


def _question_columns(
    name: str, question: Question, *, probabilities: bool, cells: Sequence[str] = ()
) -> Iterator[AnswerColumn]:
    """Yield the columns that a question's answer fills."""
    kind = _OF_VALUES.get(type(next(iter(question.values), "")))
    is_list = question.type == "span" and question.many
    yield AnswerColumn(name, ("fields", name), "texts" if is_list else _TYPES.get(kind, "text"))
    yield AnswerColumn(f"{name}_confidence", ("answers", name, "confidence"), "number")
    if question.head:
        yield AnswerColumn(f"{name}_sure", ("answers", name, "sure"), "boolean")
    if question.type == "score":
        yield AnswerColumn(f"{name}_score", ("answers", name, "score"), "number")
    if question.type == "span":
        path = "answers", name, "offsets"
        yield AnswerColumn(f"{name}_offsets", path, "cell offsets" if cells else "offsets")
    for label in question.labels if probabilities else ():
        yield AnswerColumn(f"p_{name}_{label}", ("answers", name, "probabilities", label), "number")


def check_question_names(questions: Mapping[str, Question]) -> None:
    """Refuse a question whose answer would share a column with anything else."""
    taken = {*SHEET_COLUMNS, "usage", "input"}
    for name, question in questions.items():
        for column in _question_columns(name, question, probabilities=False):
            if (key := column_key(column.name)) in taken:
                raise bad_question(name, f"the output has another column {key!r}: rename it")
            taken.add(key)


def _label_columns(labels: Any, *blank: str) -> Iterator[AnswerColumn]:
    for label in labels:
        name = "_".join(["p", *blank, label.strip()])
        yield AnswerColumn(name, ("probabilities", *blank, label), "number")
    yield AnswerColumn("_".join(["label_mass", *blank]), ("label_mass", *blank), "number")


def _type_of(schema: Any, root: Mapping[str, Any]) -> ColumnType:
    kinds: set[Any] = set()
    for each in alternatives(schema, root):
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


def _count_values(value: Any, depth: int) -> int:
    if depth and isinstance(value, Mapping):
        return sum(_count_values(each, depth - 1) for each in value.values())
    return value is not None


def _merge_columns(
    known: dict[tuple[str, ...], AnswerColumn], more: Iterable[AnswerColumn]
) -> dict[tuple[str, ...], AnswerColumn]:
    """Add columns by path, and return them all. One that has two types becomes text."""
    for column in more:
        if known.setdefault(path := tuple(column.path), column).type != column.type:
            known[path] = column._replace(type="text")
    return known


def free_name(name: str, taken: Collection[str], prefix: str) -> str:
    """Return a name, with as many prefixes as it takes to be new."""
    while name in taken:
        name = prefix + name
    return name


def as_text(value: Any) -> str | None:
    """Return text or None as it is, and any other value as JSON."""
    if value is None or isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False)


def _error_cell(row: Mapping[str, Any]) -> str | None:
    error = row["error"]
    return f"{error['type']}: {error['message']}" if error else None


def typed_cell(value: Any, kind: ColumnType) -> Any:
    """Return None for a value that the column cannot hold; the row's `text` still has it."""
    if kind == "text":
        return as_text(value)
    if kind in LIST_TYPES:
        return value if isinstance(value, list) else None
    if kind == "boolean" or isinstance(value, bool) or not isinstance(value, int | float):
        return value if kind == "boolean" and isinstance(value, bool) else None
    if kind == "integer":
        return int(value) if value == int(value) and -(2**63) <= value < 2**63 else None
    return float(value) if abs(value) <= sys.float_info.max else None
