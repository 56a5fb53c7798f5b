"""Teaching spans: fitting the field of `dfastllm.api.spans` to the examples' values."""

import logging
import re
from collections import Counter, deque
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dfastllm.api.answers import Array, decode_array, encode_array
from dfastllm.api.questions import bad_question
from dfastllm.api.spans import (
    NUM_READINGS,
    Pieces,
    Run,
    calibrated,
    calibration_terms,
    decode,
    scores_of,
)
from dfastllm.errors import ValidationError
from dfastllm_producer.jobs.accuracy import as_set, number_as_written, span_values
from dfastllm_producer.teaching.evaluation import evaluate_spans
from dfastllm_producer.teaching.examples import FEWEST_EXAMPLES, ExampleSet, normalized
from dfastllm_producer.teaching.fitting import calibrate

logger = logging.getLogger(__name__)

_FEWEST_PRESENT = 5
_MOST_NUMBERS = 2**28  # 1 GB of states

_NUM_FOLDS = 5
_PENALTY = 0.01
_MOST_STEPS, _MEMORY = 100, 8
_FIRST_BIASES = (-4.0, -0.5, 0.0)  # a span is rare, and short
# Every row adds to a bias's slope. At the weights' scale, the biases alone would set the step.
_SLOW = 0.1
_NEVER = -1e4
_CHUNK_ROWS = 8192


class States:
    """The states of all the texts' pieces, end to end. They are standardised in place.

    Attributes:
        bounds: Where each text's rows start, and where the last one's end.
    """

    def __init__(self, texts: Sequence[Pieces], width: int) -> None:
        self.bounds = np.cumsum([0, *map(len, texts)])
        self.rows = np.zeros((self.bounds[-1], width), np.float32)
        self.is_edge = np.concatenate([text.sides for text in texts]) != 0
        self._is_read = np.zeros(len(self.rows), bool)
        self._center, self._scale = np.zeros(width), np.ones(width)

    def put(self, text: int, states: Array) -> None:
        """Store a text's. It raises a ValueError if they are not one for each piece."""
        rows = slice(self.bounds[text], self.bounds[text + 1])
        self.rows[rows], self._is_read[rows] = states.reshape(self.rows[rows].shape), True

    def standardise(self) -> None:
        """Centre them, and scale them so that a row's length is about 1."""
        count, width = max(1, self._is_read.sum()), self.rows.shape[1]
        self._center = self.rows.sum(axis=0, dtype=np.float64) / count
        np.subtract(self.rows, self._center, out=self.rows, where=self._is_read[:, None])
        parts = np.array_split(self.rows, 1 + len(self.rows) // _CHUNK_ROWS)
        variance = sum((part**2).sum(axis=0, dtype=np.float64) for part in parts) / count
        # Or a number that hardly varies would have its rounding blown up into a signal.
        rounding = (2e-3 * self._center) ** 2 + 1e-6 * np.mean(variance) + 1e-12
        self._scale = np.sqrt((variance + rounding) * width)
        self.rows /= self._scale

    def on_raw(self, weights: Array, biases: Array) -> tuple[Array, Array]:
        """Return a head on these rows as one on the states as the model gives them."""
        weights = weights / self._scale[:, None]
        middle = np.tile(self._center @ weights, (3, 1))
        return weights, biases - scores_of(middle)[1]


class SpanExample(NamedTuple):
    """A text's index, its group of duplicates, and for each of its values, where it may stand."""

    text: int
    group: int
    places: list[list[Run]]


class SpanFit(NamedTuple):
    """A head's weights and biases, and each row's scores from a head that never saw its text."""

    weights: Array
    biases: Array
    held_out: Array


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
            values = [_as_written(pieces, value) for value in values]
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
                    (each.located.group, frozenset(map(normalized, each.values))), each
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


def _as_written(pieces: Pieces, value: str) -> str:
    """Return a value in the text's own case and spacing, which people seldom copy."""
    value = number_as_written(" ".join(pieces.text[slice(*cell)] for cell in pieces.cells), value)
    if pieces.find(value):
        return value
    alike = re.findall(r"\s+".join(map(re.escape, value.split())), pieces.text, re.IGNORECASE)
    return next((each for each in alike if pieces.find(each)), value)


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


def fit_spans(states: States, examples: Sequence[SpanExample], *, many: bool) -> SpanFit:
    """Return a head. Those of the folds are fitted with it, as more columns of one product."""
    width, num_heads = states.rows.shape[1], _NUM_FOLDS + 1
    loss, folds = _Loss(states, examples, many), _folds(examples)
    is_learnt = folds[:, None] != np.arange(num_heads)

    def unpacked(point: Array) -> tuple[Array, Array]:
        weights, biases = np.split(point, [-3 * num_heads])
        return weights.reshape(width, -1), biases.reshape(num_heads, 3)

    def scores_at(point: Array) -> Array:
        weights, biases = unpacked(point)
        readings = states.rows @ weights.astype(np.float32)
        return np.asarray(scores_of(readings.reshape(-1, num_heads, NUM_READINGS)) + _SLOW * biases)

    def objective(point: Array) -> tuple[float, Array]:
        value, slopes = loss(scores_at(point), is_learnt)
        of_readings = np.zeros((len(slopes), num_heads, NUM_READINGS), np.float32)
        of_readings[..., :3] = slopes
        of_readings[:-1, :, 3], of_readings[1:, :, 4] = slopes[1:, :, 0], slopes[:-1, :, 2]
        weights, _ = unpacked(point)
        of_weights = states.rows.T @ of_readings.reshape(len(slopes), -1) + _PENALTY * weights
        gradient = np.append(of_weights, _SLOW * slopes.sum(axis=0))
        return value + _PENALTY * float((weights**2).sum()) / 2, gradient

    first_biases = np.tile(_FIRST_BIASES, num_heads) / _SLOW
    point = _minimise(
        objective, np.append(np.zeros(width * num_heads * NUM_READINGS), first_biases)
    )
    fold_of_text = np.zeros(len(states.bounds) - 1, int)
    fold_of_text[[each.text for each in examples]] = folds
    own_fold = np.repeat(fold_of_text, np.diff(states.bounds))
    held_out = scores_at(point)[np.arange(len(own_fold)), own_fold]
    sharpness, shift = _calibrate(loss, held_out, len(examples))
    weights, biases = unpacked(point)
    head = sharpness * weights[:, -NUM_READINGS:], sharpness * _SLOW * biases[-1] + shift
    return SpanFit(*states.on_raw(*head), sharpness * held_out + shift)


class _Loss:
    """The examples' log loss under several heads at once, and its slope for each score."""

    def __init__(self, states: States, examples: Sequence[SpanExample], many: bool) -> None:
        self._many, self._is_edge = many, states.is_edge
        texts = np.array([each.text for each in examples])
        starts, lengths = states.bounds[texts], np.diff(states.bounds)[texts]
        # Longest first, so that the texts that reach a position are always the first so many.
        self._order = np.argsort(-lengths, kind="stable")
        starts, lengths = starts[self._order], lengths[self._order]
        self._steps = [starts[lengths > position] + position for position in range(lengths[0])]
        values = [(n, runs) for n, each in enumerate(examples) for runs in each.places]
        self._owners = np.array([number for number, _ in values])
        self._counts = np.array([len(runs) for _, runs in values])
        places = [np.array(runs) + states.bounds[texts[number]] for number, runs in values]
        self._firsts, self._lasts = np.concatenate(places).T

    def __call__(self, scores: Array, is_learnt: Array) -> tuple[float, Array]:
        """`scores` are [rows, heads, 3], and `is_learnt` is [examples, heads]."""
        scores, slopes = scores.copy(), np.zeros_like(scores)
        scores[self._is_edge] = _NEVER
        value = self._of_all_answers(scores, is_learnt[self._order], slopes)
        return value - self._of_right_answers(scores, is_learnt[self._owners], slopes), slopes

    def _of_all_answers(self, scores: Array, is_learnt: Array, slopes: Array) -> float:
        """The recurrence of `decode`, on all texts at once, and then its derivative."""
        closed, opened, shares = np.zeros(is_learnt.shape), np.full(is_learnt.shape, _NEVER), []
        for rows in self._steps:
            (start, inside, end), own = np.moveaxis(scores[rows], -1, 0), slice(len(rows))
            entry = start + closed[own] * self._many
            either = np.logaddexp(opened[own], entry)
            opened[own] = either + inside
            closed[own] = np.logaddexp(closed[own], opened[own] + end)
            shares.append((np.exp(entry - either), np.exp(opened[own] + end - closed[own])))
        outside, within = is_learnt.astype(np.float64), np.zeros(is_learnt.shape)
        for rows, (starts, ends) in zip(self._steps[::-1], shares[::-1], strict=True):
            own = slice(len(rows))
            ending = outside[own] * ends
            inside = within[own] + ending
            starting = inside * starts
            slopes[rows] = np.stack([starting, inside, ending], axis=-1)
            within[own] = inside - starting
            outside[own] += starting * self._many - ending
        return float((closed * is_learnt).sum())

    def _of_right_answers(self, scores: Array, is_learnt: Array, slopes: Array) -> float:
        """A value that stands in several places is at one of them, or with `many`, at some."""
        firsts, lasts, counts = self._firsts, self._lasts, self._counts
        inside, heads = scores[..., 1].cumsum(axis=0), counts.cumsum() - counts
        own = scores[firsts, :, 0] + inside[lasts] - inside[firsts - 1] + scores[lasts, :, 2]
        if self._many:
            with_or_without = np.logaddexp(0, own)
            any_number = np.maximum(np.add.reduceat(with_or_without, heads), 1e-300)
            totals = any_number + np.log(-np.expm1(-any_number))
            shares = own - with_or_without + np.repeat(any_number - totals, counts, axis=0)
        else:
            totals = np.logaddexp.reduceat(own, heads)
            shares = own - np.repeat(totals, counts, axis=0)
        shares, edges = np.exp(shares) * np.repeat(is_learnt, counts, axis=0), np.zeros_like(inside)
        np.subtract.at(slopes[..., 0], firsts, shares)
        np.subtract.at(slopes[..., 2], lasts, shares)
        np.add.at(edges, firsts, shares)
        np.subtract.at(edges, lasts + 1, shares)
        slopes[..., 1] -= edges.cumsum(axis=0)
        return float((totals * is_learnt).sum())


def _calibrate(loss: _Loss, held_out: Array, count: int) -> tuple[float, Array]:
    """Return a factor for the scores, and what to add to them."""
    every, to_start = np.ones((count, 1), bool), np.array([1.0, 0, 0])

    def objective(point: Array) -> tuple[float, Array]:
        scaled = np.exp(point[0]) * held_out[:, None]
        value, slopes = loss(scaled + point[1] * to_start, every)
        gradient = np.array([(slopes * scaled).sum(), slopes[..., 0].sum()])
        pull = np.array([10, 1]) * point  # it keeps a perfect record from becoming certainty
        return value + float(pull @ point) / 2, gradient + pull

    log_sharpness, shift = _minimise(objective, np.zeros(2))
    return float(np.exp(log_sharpness)), shift * to_start


def _minimise(objective: Callable[[Array], tuple[float, Array]], point: Array) -> Array:
    """L-BFGS, with steps that are halved until they gain."""
    value, gradient = objective(point)
    history: deque[tuple[Array, Array, float]] = deque(maxlen=_MEMORY)
    scale = 1 / (np.linalg.norm(gradient) + 1e-9)
    for _ in range(_MOST_STEPS):
        step, weights = -gradient, []
        for move, change, curvature in reversed(history):
            weights.append(move @ step / curvature)
            step = step - weights[-1] * change
        step = scale * step
        for (move, change, curvature), weight in zip(history, reversed(weights), strict=True):
            step = step + (weight - change @ step / curvature) * move
        while not (tried := objective(point + step))[0] <= value + 1e-4 * (gradient @ step):
            if np.abs(step := step / 2).max() < 1e-9:
                return point
        gain, change = value - tried[0], tried[1] - gradient
        point, (value, gradient) = point + step, tried
        if (curvature := step @ change) > 0:
            history.append((step, change, curvature))
            scale = curvature / (change @ change)
        if gain < 1e-5 * value:
            break
    return point


def _folds(examples: Sequence[SpanExample]) -> Array:
    """Deal out those with values in turn, then the rest, and keep duplicates together."""
    shuffled = [examples[n] for n in np.random.default_rng(0).permutation(len(examples))]
    of_group: dict[int, int] = {}
    for each in sorted(shuffled, key=lambda each: not each.places):
        of_group.setdefault(each.group, len(of_group) % _NUM_FOLDS)
    return np.array([of_group[each.group] for each in examples])
