"""The right answers in a column, marking against them, and what a sample of marks can show."""

import ast
import difflib
import json
import math
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

from dfastllm.api.questions import Question, bad_question, label_words
from dfastllm.errors import ValidationError
from dfastllm_producer.inputs.records import InputRecord
from dfastllm_producer.jobs.results import RowResult
from dfastllm_producer.jobs.template import find_column

_TRUTHS = {"yes": "true", "no": "false"}
_TRUTHS_OF_CELLS = _TRUTHS | {"1": "true", "0": "false", "y": "true", "n": "false"}
_DIGITS = r"[0-9]+(?:\.[0-9]+)?"
_Z_95, _SIGNIFICANCE = 1.959964, 0.05


def right_answer(record: InputRecord, column: str) -> Any:
    """Return a row's right answer, or None if it has none."""
    name = find_column(record.fields, column)
    value = None if name is None else record.fields[name]
    if name in record.error_cells:
        message = f"row {record.place} has the spreadsheet's error {value} as its {name!r}"
        raise ValidationError(f"{message}: correct that cell, or empty it", field=column)
    return None if isinstance(value, str) and not value.strip() else value


def has_answers(columns: Collection[str], name: str) -> bool:
    """Return whether a question has a column. It raises if an earlier output has left two."""
    if find_column(columns, name) is None:
        return False
    if other := find_column(columns, f"input_{name}"):
        raise bad_question(
            name,
            f"the rows have both {name!r} and {other!r}, as an earlier output does, where the "
            f"first holds the model's answers: keep the one with the right answers, as {name!r}",
        )
    return True


def as_label(cell: Any) -> str:
    """Return a cell as text."""
    return cell.strip() if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)


def without_zero_fraction(label: str) -> str:
    """A column of whole numbers that has gaps comes as 1.0 and 2.0."""
    return re.sub(r"^(-?[0-9]+)\.0$", r"\1", label)


def number_as_written(text: str, value: str) -> str:
    """Return a number as a text spells it, since a table makes 3.0 of 3, and 7 of 7.0."""
    if not (number := re.fullmatch(rf"(-?)({_DIGITS})", value)):
        return value
    sign, digits = number.groups()
    # Not a part of 1,050, 10:01 or a date.
    written = re.findall(rf"(?<![0-9])(?<![0-9][.,:/-]){sign}({_DIGITS})(?![.,:/]?[0-9])", text)
    equal = [each for each in written if Decimal(each) == Decimal(digits)]
    return value if digits in equal or not equal else sign + equal[0]


def span_values(name: str, cell: Any, place: str, *, many: bool) -> list[str]:
    """Return the values in a span's cell. Where there may be many, text may be a list in JSON."""
    if many and isinstance(cell, str) and re.match(r'\s*\[\s*["\]]', cell):
        with suppress(ValueError, RecursionError):
            cell = json.loads(cell)
    elif many and isinstance(cell, str) and re.match(r"\s*\['", cell):  # as pandas writes a list
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            cell = [*map(str, ast.literal_eval(cell.strip()))]
    listed = cell if isinstance(cell, list) else [cell]
    values = [value for each in listed if each is not None and (value := as_label(each))]
    if len(values) > 1 and not many:
        raise bad_question(name, f'{place} has {len(values)} values: give it "many": true')
    return values


def as_set(value: str | list[str] | None) -> set[str]:
    """Return a span's answer as it is marked: a list is right if it has just the right values."""
    return {value} if isinstance(value, str) else set(value or ())


def spelling(cell: Any) -> str:
    """Return what all the spellings of a label have in common."""
    words = label_words(without_zero_fraction(as_label(cell)))
    return _TRUTHS.get(words, words)


class LabelFinder:
    """Finds a cell's label however it is spelt, unless two labels differ only so."""

    def __init__(self, name: str, question: Question) -> None:
        self._name, self._labels = name, question.labels
        self._exact = {label: index for index, label in enumerate(self._labels)}
        counts = Counter(map(spelling, self._labels))
        self._loose = {spelling(t): i for t, i in self._exact.items() if counts[spelling(t)] == 1}
        if question.type == "predicate":
            self._loose |= {word: self._exact[truth] for word, truth in _TRUTHS_OF_CELLS.items()}

    def index(self, cell: Any, place: str) -> int:
        """Return the label's index. `place` is for the error."""
        if isinstance(cell, str) and cell in self._exact:
            return self._exact[cell]
        text = as_label(cell)
        if (index := self._exact.get(text, self._loose.get(spelling(cell)))) is not None:
            return index
        near = difflib.get_close_matches(text, self._labels, 1)
        hint = f"they are {', '.join(self._labels):.200}. Correct that cell, or empty it"
        hint = f"did you mean {near[0]!r}?" if near else hint
        reason = f"{place} has {text!r:.80}, which is not one of its labels: {hint}"
        raise bad_question(self._name, reason)


def is_right(result: RowResult, answer: Any, column: str = "", labels: Sequence[str] = ()) -> bool:
    """Compare the first choice: as JSON where both are, and otherwise as trimmed text of any case.

    An object is compared with a form's blanks, and any other answer also with the blank that is
    named like its column, or is the only one. A row that failed is wrong. An answer that is none of
    the row's `labels` stands for one that it spells otherwise, as card_arrival does "card arrival".
    """
    if not result.texts:
        return False

    def matches(given: Any, wanted: Any) -> bool:
        if given in labels and _value(wanted) not in map(_value, labels):
            return spelling(given) == spelling(wanted)
        return bool(_value(given) == _value(wanted))

    expected, blanks = _value(answer), result.row.get("fields") or {}
    if isinstance(expected, dict) and blanks:
        return all(name in blanks and matches(blanks[name], v) for name, v in expected.items())
    named = [v for name, v in blanks.items() if len(blanks) == 1 or name == column]
    return any(matches(each, answer) for each in (result.texts[0], *named))


def _value(answer: Any) -> Any:
    if isinstance(answer, str):
        with suppress(ValueError, RecursionError):
            answer = json.loads(answer, parse_constant=str)
    if isinstance(answer, bool):  # or true would equal 1
        return str(answer).casefold()
    return answer.strip().casefold() if isinstance(answer, str) else answer


def span_figures(given: Sequence[set[str]], wanted: Sequence[set[str]]) -> dict[str, float | None]:
    """Return how each row's values compare with the right ones, which they must match exactly."""
    hits = sum(len(one & other) for one, other in zip(given, wanted, strict=True))
    num_given, num_wanted = sum(map(len, given)), sum(map(len, wanted))
    is_empty = [not one for one, other in zip(given, wanted, strict=True) if not other]
    shares = {
        "precision": (hits, num_given),
        "recall": (hits, num_wanted),
        "f1": (2 * hits, num_given + num_wanted),
        "absent_left_empty": (sum(is_empty), len(is_empty)),
    }
    return {name: part / whole if whole else None for name, (part, whole) in shares.items()}


def describe_spans(figures: Mapping[str, Any]) -> str:
    """Return `span_figures` as a line."""
    names = {"precision": "precision", "recall": "recall", "f1": "F1"}
    names["absent_left_empty"] = "absent values left empty"
    return ", ".join(f"{t} {figures[n]:.1%}" for n, t in names.items() if figures[n] is not None)


def interval(right: int, total: int) -> tuple[float, float]:
    """Return Wilson's 95% interval for a share."""
    share, weight = right / total, _Z_95**2 / total
    middle = (share + weight / 2) / (1 + weight)
    radius = math.sqrt(weight * share * (1 - share) + weight**2 / 4) / (1 + weight)
    return max(0.0, middle - radius), min(1.0, middle + radius)


def is_worse(marks: Sequence[bool], best: Sequence[bool]) -> bool:
    """Return whether chance alone would rarely lose so many of the rows on which two trials differ.

    This is McNemar's exact test, one-sided. Pairing the rows makes it keener than the intervals.
    """
    won = [own for own, other in zip(marks, best, strict=True) if own != other]
    ways = sum(math.comb(len(won), count) for count in range(sum(won) + 1))
    return bool(ways / 2 ** len(won) < _SIGNIFICANCE)
