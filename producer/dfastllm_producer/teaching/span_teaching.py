"""Teaching spans: finding the examples' values in their texts, and judging the heads."""

import logging
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from dfastllm.api.answers import decode_array, encode_array
from dfastllm.api.pieces import Pieces, Run
from dfastllm.api.questions import bad_question
from dfastllm.api.spans import calibrated, calibration_terms, decode
from dfastllm.errors import ValidationError
from dfastllm_producer.jobs.accuracy import as_set, span_values
from dfastllm_producer.teaching.evaluation import evaluate_spans
from dfastllm_producer.teaching.examples import FEWEST_EXAMPLES, ExampleSet, loosely
from dfastllm_producer.teaching.fitting import calibrate
from dfastllm_producer.teaching.span_fitting import SpanExample, States, fit_spans

logger = logging.getLogger(__name__)

_FEWEST_PRESENT = 5
_MOST_NUMBERS = 2**28  # 1 GB of states


class _Example(NamedTuple):
    located: SpanExample
    values: set[str]


class _Answer(NamedTuple):
    values: set[str]
    confidence: float


class SpanTeacher:
    """Checks its examples at once, takes what the workers read of them, and then fits.

    Attributes:
        mean_pieces: Of an example's text.
    """

    def __init__(self, examples: ExampleSet) -> None:
        self._set = examples
        self._texts = list(map(examples.pieces, range(examples.num_examples)))
        self.mean_pieces = sum(map(len, self._texts)) / max(1, len(self._texts))
        self._states: States | None = None
        self._untaught: dict[str, dict[int, _Answer]] = {name: {} for name in examples.spans}
        self._unmatched: dict[str, list[dict[str, str]]] = {name: [] for name in examples.spans}
        self._located = {name: self._locate(name) for name in examples.spans}
        for name in examples.spans:
            self._distinct(name)

    def receive(self, text: int, features: Mapping[str, Any]) -> None:
        """Take the states of a text's pieces."""
        if self._states is None:
            width, count = features["width"], sum(map(len, self._texts))
            if count * width > _MOST_NUMBERS:
                raise ValidationError(
                    f"the examples have {count:,} words and signs, and on this model spans can be "
                    f"taught from {_MOST_NUMBERS // width:,}: teach from a sample of them",
                    field="examples",
                )
            self._states = States(self._texts, width)
        try:
            self._states.put(text, decode_array(features["pieces"], "<f2"))
        except ValueError:
            self._set.leave_out(text, "it has a character that the worker's Python reads otherwise")

    def receive_untaught(self, name: str, text: int, value: Any, confidence: float) -> None:
        """Take the answer that the model wrote by itself."""
        self._untaught[name][text] = _Answer(as_set(value), confidence)

    def taught(self, accuracy: float) -> dict[str, tuple[dict[str, Any], dict[str, Any]]]:
        """Return each question's own fields of a head, and its evaluation."""
        examples = {name: self._distinct(name) for name in self._located}
        assert self._states
        self._states.standardise()
        return {
            name: self._teach(name, self._states, own, accuracy) for name, own in examples.items()
        }

    def _teach(
        self, name: str, states: States, examples: list[_Example], accuracy: float
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        many, untaught = self._set.spans[name].many, self._untaught[name]
        # A text with two different answers is learnt from once, and judged by both.
        learnt = {each.located.text: each.located for each in examples}
        fitted, answers = fit_spans(states, list(learnt.values()), many=many), {}
        for text in learnt:
            scores = fitted.held_out[states.bounds[text] : states.bounds[text + 1]]
            runs, confidence = decode(self._texts[text], scores, many=many)
            answers[text] = _Answer(set(map(self._texts[text].spelling, runs)), confidence)
        head: dict[str, Any] = {
            "weights": encode_array(fitted.weights, "<f4"),
            "biases": fitted.biases.tolist(),
        }
        usable = sum(each.located.text not in self._set.left_out for each in self._located[name])
        figures: dict[str, Any] = {
            "examples": len(examples),
            "duplicates": usable - len(examples),
            "unmatched": self._unmatched[name],
            "kept": "head",
            "head_accuracy": float(_marks(examples, answers).mean()),
            "untaught_accuracy": None,
        }
        if tried := [each for each in examples if each.located.text in untaught]:
            marks = _marks(tried, untaught)
            figures["untaught_accuracy"] = float(marks.mean())
            if marks.sum() > _marks(tried, answers).sum():
                terms = calibration_terms([untaught[e.located.text].confidence for e in tried])
                sharpness, bias = calibrate(terms, marks.astype(int), num_positive=1)[0].tolist()
                head = {"sharpness": sharpness, "biases": [bias]}
                examples, figures["kept"] = tried, "untaught"
                answers = {
                    text: _Answer(values, calibrated(confidence, sharpness, bias))
                    for text, (values, confidence) in untaught.items()
                }
        given, confidences = zip(*(answers[each.located.text] for each in examples), strict=True)
        wanted = [each.values for each in examples]
        cutoffs, more = evaluate_spans(given, wanted, np.array(confidences), accuracy)
        longest = max(len(self._texts[each.located.text]) for each in examples)
        return head | {"cutoffs": cutoffs, "most_pieces": longest}, figures | more

    def _locate(self, name: str) -> list[_Example]:
        many, examples = self._set.spans[name].many, []
        for text, cell, place in self._set.span_cells[name]:
            pieces, values = self._texts[text], span_values(name, cell, place, many=many)
            found = _places(pieces, values, many=many)
            if missing := [value for value in dict.fromkeys(values) if not found[value]]:
                for value in missing:
                    self._report(name, place, value, pieces)
                continue
            places, counts = [], Counter(values)
            for value, runs in found.items():
                places += [[run] for run in runs] if counts[value] >= len(runs) else [runs]
            examples.append(_Example(SpanExample(text, self._set.groups[text], places), {*values}))
        return examples

    def _report(self, name: str, place: str, value: str, pieces: Pieces) -> None:
        is_there = any(value in pieces.text[start:end] for start, end in pieces.cells)
        fault = "is only part of a word, or of another value" if is_there else "is not in its text"
        logger.warning("question %r: left out %s, since %.200r %s", name, place, value, fault)
        self._unmatched[name].append({"place": place, "value": value})

    def _distinct(self, name: str) -> list[_Example]:
        """Duplicates count once, unless their answers differ."""
        distinct: dict[tuple[int, frozenset[str]], _Example] = {}
        for each in self._located[name]:
            if each.located.text not in self._set.left_out:
                distinct.setdefault(
                    (each.located.group, frozenset(map(loosely, each.values))), each
                )
        count, present = len(distinct), sum(bool(each.values) for each in distinct.values())
        if count < FEWEST_EXAMPLES or present < _FEWEST_PRESENT:
            raise bad_question(
                name,
                f"it has {count} distinct examples{self._set.faults}, and {present} with a value "
                f"that is in its text. It needs {FEWEST_EXAMPLES} and {_FEWEST_PRESENT}: add more, "
                "and copy each value exactly",
            )
        return list(distinct.values())


def _places(pieces: Pieces, values: Collection[str], *, many: bool) -> dict[str, list[Run]]:
    """Return where each value stands. In a list, the longer of two that overlap has the place."""
    found: dict[str, list[Run]] = {}
    is_taken = np.zeros(len(pieces), bool)
    for value in sorted(dict.fromkeys(values), key=len, reverse=True):
        found[value] = []
        for first, last in pieces.find(value):
            if not is_taken[first : last + 1].any():
                found[value].append((first, last))
                is_taken[first : last + 1] = many
    return found


def _marks(examples: list[_Example], answers: Mapping[int, _Answer]) -> np.ndarray:
    return np.array([answers[each.located.text].values == each.values for each in examples])
