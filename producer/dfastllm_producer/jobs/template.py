"""Prompt templates. A row's text goes between the fixed pieces, and is never expanded itself."""

import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from dfastllm.api.questions import Question, bad_question
from dfastllm.api.validation import check_text
from dfastllm.errors import ValidationError
from dfastllm_producer.inputs.records import column_key, plain_value

_SLOT = re.compile(r"\{([^{}\"\n]+)\}")
_PART = re.compile(rf"\{{\{{|\}}\}}|{_SLOT.pattern}|[{{}}]")
_STEP = re.compile(r"\[(-?[0-9]{1,9})\]|\[([^\[\]]+)\]|\.([^.\[\]]+)")


class Template:
    """Text with `{column}` slots; `{{` and `}}` are plain braces.

    Attributes:
        pieces: The fixed text before, between and after the slots.
        columns: The name in each slot, which may reach into a column, as `turns[0].text` does.
    """

    def __init__(self, text: str) -> None:
        self.pieces = [""]
        self.columns: list[str] = []
        end = 0
        for match in _PART.finditer(check_text("template", text)):
            self.pieces[-1] += text[end : match.start()]
            end = match.end()
            if match[1]:
                self.columns.append(match[1].strip())
                self.pieces.append("")
            elif len(match[0]) == 2:
                self.pieces[-1] += match[0][0]
            else:
                raise ValidationError(
                    f"the template has a stray {match[0]} at character {end}: write a column as "
                    "{name}, and a plain brace as {{ or }}",
                    field="template",
                )
        self.pieces[-1] += text[end:]
        if not self.columns:
            message = "the template names no {column}: put a column's name in braces, as in {text}"
            raise ValidationError(message, field="template")

    @property
    def is_one_slot(self) -> bool:
        """Whether it adds nothing to a column."""
        return len(self.columns) == 1 and not "".join(self.pieces).strip()

    def values(self, fields: Mapping[str, Any], *, may_be_empty: bool = False) -> list[str]:
        """Return a row's text for each slot."""
        values = [_as_text(slot, slot_value(fields, slot)) for slot in self.columns]
        if not (may_be_empty or any(map(str.strip, values))):
            names = ", ".join(map(repr, dict.fromkeys(self.columns)))
            raise ValidationError(f"the row has nothing in {names}", field=self.columns[0])
        return values


def slots_in(text: str, columns: Collection[str]) -> list[str]:
    """Return the `{names}` in some text that name one of the columns."""
    names = (name.strip() for name in _SLOT.findall(text))
    return [name for name in names if find_slot(columns, name)]


def fill_slots(text: str, slots: Collection[str], fields: Mapping[str, Any]) -> str:
    """Fill these slots, and leave all other braces as they are. A missing column is empty."""

    def fill(match: re.Match[str]) -> str:
        if (slot := match[1].strip()) not in slots:
            return match[0]
        return _as_text(slot, slot_value(fields, slot)) if find_slot(fields, slot) else ""

    return _SLOT.sub(fill, text)


def slot_value(fields: Mapping[str, Any], slot: str) -> Any:
    """Return what a slot names in a row."""
    if not (found := find_slot(fields, slot)):
        raise ValidationError(f"the row has no column {slot!r}", field=slot)
    value = fields[found[0]]
    for step in _STEP.finditer(found[1]):
        index, key, value = step[1], _key_of(step), opened(value)
        if index and isinstance(value, list) and -len(value) <= int(index) < len(value):
            value = value[int(index)]
        elif isinstance(value, Mapping) and key in value:
            value = value[key]
        else:
            raise ValidationError(f"the row has no {step[0]} in {slot!r}", field=slot)
    return value


def slot_path(columns: Collection[str], slot: str) -> list[str]:
    """Return the column and the keys that a slot names, or nothing if it names no column."""
    found = find_slot(columns, slot)
    return [found[0], *map(_key_of, _STEP.finditer(found[1]))] if found else []


def opened(cell: Any) -> Any:
    """Return a cell to reach into. In a sheet, and in some Parquet, an object is JSON text."""
    with suppress(ValueError, RecursionError):
        return plain_value(json.loads(cell)) if isinstance(cell, str) else cell
    return cell


def _key_of(step: re.Match[str]) -> str:
    return step[1] or step[3] or step[2].strip("'")


def find_slot(columns: Collection[str], slot: str) -> tuple[str, str] | None:
    """Return the column with the longest name that a slot starts with, and the rest of the slot."""
    if (column := find_column(columns, slot)) is not None:
        return column, ""
    for mark in reversed([*re.finditer(r"[.\[]", slot)]):
        column, path = find_column(columns, slot[: mark.start()]), slot[mark.start() :]
        if column is not None and not _STEP.sub("", path):
            return column, path
    return None


def find_column(columns: Collection[str], name: str) -> str | None:
    """Return a row's own spelling of a column's name, whatever its case or padding."""
    if name in columns:
        return name
    key = column_key(name)
    return next((column for column in columns if column_key(column) == key), None)


def _as_text(slot: str, value: Any) -> str:
    if not isinstance(value, str):
        value = "" if value is None else json.dumps(value, ensure_ascii=False)
    return check_text(slot, value)


class FixedText(NamedTuple):
    """The fixed text that a job puts around its columns, as a head records it."""

    template: list[str]
    system: list[str]

    @classmethod
    def of(cls, template: Template | None, system: str | None) -> "FixedText":
        """Return a job's. Having no template is like having one that is a single column."""
        around_slots = _SLOT.split(system)[::2] if system else []
        return cls(template.pieces if template else ["", ""], around_slots)


def check_fixed_text(questions: Mapping[str, Question], fixed: FixedText) -> None:
    """Refuse a head that was taught on texts of another shape."""
    for name, question in questions.items():
        if head := question.head:
            parts = ("template", "system message"), (head.template, head.system), fixed
            for what, taught, given in zip(*parts, strict=True):
                if taught != given:
                    raise bad_question(
                        name,
                        f"it was taught with {_quoted(what, taught)}, and this job has "
                        f"{_quoted(what, given)}: give the same, or teach it again",
                    )


def _quoted(what: str, pieces: list[str]) -> str:
    return f"the {what} {'{…}'.join(pieces)!r:.300}" if pieces else f"no {what}"
