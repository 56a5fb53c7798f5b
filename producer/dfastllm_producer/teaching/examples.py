"""Reading examples: their texts, each once, and each question's right answers."""

import logging
import re
import string
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from dfastllm.api.questions import MOST_LABELS, ChoiceQuestion, Question, bad_question, label_words
from dfastllm.api.spans import Pieces
from dfastllm.broker import wire
from dfastllm.broker.jobs import QueuedRow
from dfastllm.errors import ValidationError
from dfastllm_producer.inputs.records import InputRecord
from dfastllm_producer.jobs.accuracy import (
    LabelFinder,
    as_label,
    has_answers,
    right_answer,
    spelling,
    without_zero_fraction,
)
from dfastllm_producer.jobs.row_settings import PROMPT_COLUMNS
from dfastllm_producer.jobs.rows import RowRules
from dfastllm_producer.teaching.fitting import Examples

logger = logging.getLogger(__name__)

MOST_EXAMPLES = 50_000
FEWEST_EXAMPLES = 10
_LIKE_A_GAP = re.compile("#?n/a|nan|null", re.IGNORECASE)
_PUNCTUATION = re.compile(f"[{re.escape(string.punctuation)}\u2018\u2019\u201c\u201d\u2026]")


class _Known(NamedTuple):
    text: int
    cell: Any
    place: str


class ExampleSet:
    """Checks all that can be checked before any work.

    Attributes:
        questions: Those that have labels, with the choices that were left to the examples.
        spans: The others.
        span_cells: Their examples.
        groups: For each text, one of those that differ from it only in small ways.
        rows: Each distinct text. A text's index is its row's number, less 1.
        num_examples: The first so many texts are examples, and the rest are labels' own words.
        label_rows: For a question, the texts that are its labels' words, by label.
        left_out: The texts that the model could not read.
    """

    def __init__(
        self,
        records: Iterable[InputRecord],
        columns: Collection[str],
        questions: Mapping[str, Question],
        rules: RowRules,
        place: str = "row",
    ) -> None:
        self._rules, self._place = rules, place
        self._used = self._check_columns(columns, questions)
        self.rows: list[QueuedRow] = []
        self._indexes: dict[bytes, int] = {}
        self._places: list[str] = []
        self.left_out: set[int] = set()
        self._faults: list[str] = []
        self.spans = {n: each for n, each in questions.items() if each.type == "span"}
        cells = self._read(records, questions)
        self.span_cells = {name: cells[name] for name in self.spans}
        self.num_examples = len(self.rows)
        keys = [normalized(wire.unpack(row.payload)) for row in self.rows]
        first_with = {key: index for index, key in enumerate(keys)}
        self.groups = [first_with[key] for key in keys]

        self.questions = {
            n: _completed(n, each, cells[n]) for n, each in questions.items() if n not in self.spans
        }
        self._answers: dict[str, list[tuple[int, int]]] = {}
        self.label_rows: dict[str, dict[int, int]] = {}
        for name, question in self.questions.items():
            finder = LabelFinder(name, question)
            self._answers[name] = [(k.text, finder.index(k.cell, k.place)) for k in cells[name]]
            self.examples(name)
            words = _words_of(name, question).items()
            self.label_rows[name] = {label: self._add_words(each) for label, each in words}

    def examples(self, name: str) -> Examples:
        """Return a question's examples. Duplicates count once, unless their answers differ."""
        texts: dict[tuple[int, int], int] = {}
        for text, label in self._answers[name]:
            if text not in self.left_out:
                texts.setdefault((self.groups[text], label), text)
        counts, labels = Counter(label for _, label in texts), self.questions[name].labels
        why = self.faults
        if len(texts) < FEWEST_EXAMPLES:
            reason = f"it has {len(texts)} distinct examples{why}, and needs {FEWEST_EXAMPLES}"
            raise bad_question(name, f"{reason}: add more, at least five for each label")
        where = {label: f" ({self._places[text]})" for (_, label), text in texts.items()}
        if rare := [
            f"{t!r:.60} has {counts[i]}{where.get(i, '')}"
            for i, t in enumerate(labels)
            if counts[i] < 2
        ]:
            raise bad_question(
                name,
                f"each label needs two distinct examples, and {', '.join(rare[:10])}"
                f"{' and more' * (len(rare) > 10)}{why}: correct any that is misspelt, and add "
                "examples of the others or leave them out",
            )
        groups, answers = np.array(list(texts)).T
        return Examples(np.array(list(texts.values())), answers, groups)

    @property
    def faults(self) -> str:
        """What an error that counts the examples adds, if some could not be read."""
        faults = self._faults
        return f" ({len(faults):,} could not be read; {faults[0]})" if faults else ""

    def pieces(self, text: int) -> Pieces:
        """Return a text's, as a worker finds them."""
        row = self._rules.shared.decode_row(self.rows[text].payload, can_chat=True)
        try:
            return Pieces(Pieces.text_of(row.prompt), row.slots)
        except ValidationError as error:
            self.leave_out(text, error.message)
            return Pieces("")

    def num_duplicates(self, name: str) -> int:
        """Return how many of a question's examples repeat another."""
        usable = sum(text not in self.left_out for text, _ in self._answers[name])
        return usable - len(self.examples(name).rows)

    def leave_out(self, text: int, reason: str) -> None:
        """Do without a text that the model could not read."""
        self.left_out.add(text)
        if text < self.num_examples:
            self._faults.append(f"{self._places[text]}: {reason}")
        for rows in self.label_rows.values():
            if text in rows.values():
                rows.clear()

    def warn_of_faults(self) -> None:
        """Say if examples were left out."""
        if self._faults:
            logger.warning("left out %d of the examples; %s", len(self._faults), self._faults[0])

    def _check_columns(self, columns: Collection[str], names: Iterable[str]) -> list[str]:
        """Return those that make the text."""
        rules = self._rules
        for name in names:
            if not has_answers(columns, name):
                reason = f"the examples need a column {name!r} with its right answers, and have "
                raise bad_question(name, f"{reason}only {', '.join(map(repr, columns)):.300}")
            if rules.fills_a_slot(name) or rules.request_field(name) in PROMPT_COLUMNS:
                reason = "its answers would be part of the text: give a template without its column"
                raise bad_question(name, reason)
        for column in columns:
            if rules.request_field(column) == "system":
                message = (
                    f"a head has one system message, so give it as '{{{column}}}' for all rows"
                )
                raise ValidationError(f"{message}, or rename that column", field="system")
        return [*filter(rules.gives_text, columns)]

    def _read(
        self, records: Iterable[InputRecord], names: Iterable[str]
    ) -> dict[str, list[_Known]]:
        cells: dict[str, list[_Known]] = {name: [] for name in names}
        for record in records:
            own = {
                name: right_answer(record, name) for name in cells
            }  # for a span, none is an answer
            own = {n: cell for n, cell in own.items() if cell is not None or n in self.spans}
            if not (own or record.problem):
                continue
            place = f"{self._place} {record.place}"
            fields = {name: record.fields[name] for name in self._used if name in record.fields}
            row = self._rules.prepare(0, record._replace(fields=fields))
            if row.rejection:
                self._faults.append(f"{place}: {row.rejection}")
                continue
            text = self._add(row, place)
            if text >= MOST_EXAMPLES:
                message = f"there are over {MOST_EXAMPLES:,} examples: teach from a sample of them"
                raise ValidationError(message, field="examples")
            for name, cell in own.items():
                cells[name].append(_Known(text, cell, place))
        return cells

    def _add(self, row: QueuedRow, place: str) -> int:
        index = self._indexes.setdefault(row.payload, len(self.rows))
        if index == len(self.rows):
            self.rows.append(row._replace(number=index + 1, meta=b"[0,0,{}]"))
            self._places.append(place)
        return index

    def _add_words(self, words: str) -> int:
        rules = self._rules
        slots = [*rules.system_slots, *(rules.template.columns if rules.template else ["prompt"])]
        return self._add(rules.prepare(0, InputRecord(0, dict.fromkeys(slots, words))), "")


def normalized(value: Any) -> str:
    """Return a row's text without its case, its spacing and its punctuation."""
    if isinstance(value, dict | list):
        return "\0".join(map(normalized, value.values() if isinstance(value, dict) else value))
    return " ".join(_PUNCTUATION.sub("", str(value)).casefold().split())


def _completed(name: str, question: Question, cells: list[_Known]) -> Question:
    """Give a choice that lists none the examples' labels, each in its commonest spelling."""
    if question.labels:
        return question
    if not isinstance(question, ChoiceQuestion):
        raise bad_question(name, "it needs levels, since examples cannot give their order")
    if several := next((each for each in cells if isinstance(each.cell, list | dict)), None):
        reason = f"{several.place} has a list or an object, and a choice has one answer"
        raise bad_question(name, f"{reason}: ask a predicate for each tag")
    by_spelling: dict[str, str] = {}
    for label, _ in Counter(as_label(each.cell) for each in cells).most_common():
        by_spelling.setdefault(spelling(label), label)
    if not 2 <= len(by_spelling) <= MOST_LABELS:
        reason = f"its column has {len(by_spelling):,} different answers, and a choice needs"
        raise bad_question(name, f"{reason} 2 to {MOST_LABELS}")
    labels: list[Any] = list(by_spelling.values())
    for label in filter(_LIKE_A_GAP.fullmatch, labels):
        logger.warning("question %r: %r is taught as a choice; empty it if it is none", name, label)
    whole = list(map(without_zero_fraction, labels))
    if all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", label) for label in whole) and not any(
        isinstance(each.cell, str) for each in cells
    ):
        labels = list(map(int, whole))
    return ChoiceQuestion(instructions=question.instructions, choices=sorted(labels))


def _words_of(name: str, question: Question) -> dict[int, str]:
    """A predicate's name stands for true, and nothing for false."""
    labels = {1: name} if question.type == "predicate" else dict(enumerate(question.labels))
    words = {
        i: f"{label_words(t)} {question.label_descriptions[i] or ''}" for i, t in labels.items()
    }
    return {index: text.strip() for index, text in words.items() if text.strip()}
