"""A text's pieces, and the spans that follow from their scores.

Spans begin and end only between pieces, which depend on the text alone, and not on any tokenizer.

A span's score is the sum of its first piece's score to start, each piece's to be inside, and its
last piece's to end. An answer's probability is in proportion to the exponential of its spans'
scores, so that having none scores 0. This is a semi-Markov conditional random field.
"""

import math
import re
import unicodedata
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from dfastllm.api.answers import (
    Array,
    ModelIdentity,
    checked_cutoffs,
    damaged,
    decode_array,
    softmax,
)
from dfastllm.api.outputs import Answer
from dfastllm.api.prompts import CleanPrompt, Span
from dfastllm.api.questions import SpanQuestion
from dfastllm.errors import ValidationError

# What a piece's state says: that a span starts at it, holds it or ends at it; and that a span
# starts just after it, or ends just before it.
NUM_READINGS = 5

Run: TypeAlias = tuple[int, int]  # the first and the last of some pieces

# By the first word of a character's name. Korean has spaces, but none before its particles.
_WITHOUT_SPACES = re.compile(
    "CJK|IDEOGRAPHIC|HIRAGANA|KATAKANA|HALFWIDTH|BOPOMOFO|HANGUL|YI |THAI|LAO |KHMER|MYANMAR|"
    "TIBETAN|JAVANESE|BALINESE|TAI "
)
_MARKS = re.compile("EMOJI MODIFIER|TAG |CANCEL TAG|HANGUL JUNGSEONG|HANGUL JONGSEONG")
# Bounded, so that no run of letters, as in an encoded file, is too long for a window.
_PIECE = re.compile(r"a[amj]{0,63}|0[0m]{0,63}|(?:ff|[^ ])(?:m|jx?){0,31}")


class _Kinds(dict[int, str]):
    """Characters as letters (a), digits (0), marks, joiners, halves of flags, spaces and others."""

    def __missing__(self, code: int) -> str:
        character = chr(code)
        category, name = unicodedata.category(character), unicodedata.name(character, "")
        if character.isspace() or character in "\u200b\u200e\u200f\ufeff":
            kind = " "
        elif character in "\u00ad\u200c\u200d":
            kind = "j"
        elif category[0] == "M" or _MARKS.match(name):
            kind = "m"
        elif category[0] == "L" and not _WITHOUT_SPACES.match(name):
            kind = "a"
        else:
            kind = "0" if category == "Nd" else "f" if name.startswith("REGIONAL") else "x"
        self[code] = kind
        return kind


_KINDS = _Kinds()


class Pieces:
    """A text's words, numbers and signs, and the characters of scripts that have no spaces.

    Each cell that has any also has an empty piece at either edge, which no span may hold.

    Attributes:
        text: The whole of it.
        cells: The parts of it that spans may come from.
        starts: Each piece's, in the text.
        ends: Likewise.
        sides: -1 for the edge before a cell, 1 for the edge after one, and otherwise 0.
        owners: The index of each one's cell.
    """

    def __init__(self, text: str, cells: Sequence[Span] | None = None) -> None:
        self.text, self.cells = text, [(0, len(text))] if cells is None else cells
        kinds, rows = text.translate(_KINDS), []
        for index, cell in enumerate(self.cells):
            if own := [(*match.span(), 0, index) for match in _PIECE.finditer(kinds, *cell)]:
                first, last = own[0][0], own[-1][1]
                rows += [(first, first, -1, index), *own, (last, last, 1, index)]
        columns = np.array(rows, np.int32).reshape(-1, 4).T.copy()
        self.starts, self.ends, self.sides, self.owners = columns

    @staticmethod
    def text_of(prompt: CleanPrompt) -> str:
        """Return what a prompt's spans come from: itself, or a chat's last message."""
        if isinstance(prompt, str):
            return prompt
        if isinstance(last := prompt[-1], dict) and last["role"] == "user":
            return str(last["content"])
        message = "a span needs text, or a chat that ends with the user's message"
        raise ValidationError(message, field="prompt")

    def __len__(self) -> int:
        return len(self.starts)

    def spelling(self, run: Run) -> str:
        """Return some pieces exactly as they were written."""
        return self.text[self.starts[run[0]] : self.ends[run[1]]]

    def offsets(self, run: Run) -> tuple[int, ...]:
        """Return where they start and end in their cell, and its index if there are several."""
        start, end = int(self.starts[run[0]]), int(self.ends[run[1]])
        cell = int(self.owners[run[0]])
        offsets = start - self.cells[cell][0], end - self.cells[cell][0]
        return (*offsets, cell) if len(self.cells) > 1 else offsets

    def find(self, value: str) -> list[Run]:
        """Return each place where a value stands as whole pieces of one cell."""
        runs, start = [], -1
        while value and (start := self.text.find(value, start + 1)) >= 0:
            end = start + len(value)
            first = int(self.starts.searchsorted(np.int32(start), "right")) - 1
            last = int(self.ends.searchsorted(np.int32(end)))
            if not 0 <= first <= last < len(self) or self.sides[first : last + 1].any():
                continue
            if (self.starts[first], self.ends[last]) == (start, end):
                runs.append((first, last))
        return runs


class SpanReader:
    """One span question on one model. Build it once for all the rows that ask it.

    Attributes:
        question: What is asked.
        weights: A piece's state times these, which are [hidden, NUM_READINGS], is its readings.
            They are None if the model is to write the answer.

    Raises:
        ValidationError: If its head is another model's, or is damaged.
    """

    def __init__(self, name: str, question: SpanQuestion, model: ModelIdentity, width: int) -> None:
        self.question, self._many = question, question.many
        self._head = head = question.head
        self._cutoffs = checked_cutoffs(name, head, model, 2) if head else None
        self.weights: Array | None = None
        if head and head.reads_features:
            try:
                self.weights = decode_array(head.weights, "<f4").reshape(width, NUM_READINGS)
                self._biases = np.array(head.biases).reshape(3)
            except ValueError:
                raise damaged(name) from None

    def read(self, pieces: Pieces, readings: Array) -> tuple[list[Run], float]:
        """Return the likeliest spans, and their probability."""
        return decode(pieces, scores_of(readings) + self._biases, many=self._many)

    def answer(
        self, pieces: Pieces, runs: Sequence[Run], confidence: float, *, is_whole: bool = True
    ) -> Answer:
        """Return an answer. Its values are cut from the text here, so none can be invented.

        `is_whole` is false for a text that was read in windows, where false spans add up.
        """
        head, values, sure = self._head, [pieces.spelling(run) for run in runs], None
        if head and not head.reads_features:
            confidence = calibrated(confidence, head.sharpness, sum(head.biases))
        if head and self._cutoffs is not None and is_whole:
            is_familiar = len(pieces) <= head.most_pieces
            sure = is_familiar and bool(confidence >= self._cutoffs[int(bool(runs))])
        value = values if self._many else next(iter(values), None)
        return Answer(value, confidence, sure=sure, offsets=[pieces.offsets(run) for run in runs])


def calibration_terms(confidence: Sequence[float]) -> Array:
    """Return [quotes, 2, 2]: for being wrong and for being right, a logit and a constant."""
    right = np.clip(confidence, 1e-9, 1 - 1e-9)
    logits = np.log(np.stack([1 - right, right], axis=1))
    return np.stack([logits, np.broadcast_to([0.0, 1.0], logits.shape)], axis=2)


def calibrated(confidence: float, sharpness: float, bias: float) -> float:
    """Return how likely a quote is to be right, given the model's own probability of it."""
    return float(softmax(calibration_terms([confidence]) @ [sharpness, bias])[0, 1])


def scores_of(readings: Array) -> Array:
    """Return [pieces, ..., 3], to start, be inside and end, from [pieces, ..., NUM_READINGS]."""
    scores = readings[..., :3].astype(np.float64)
    scores[1:, ..., 0] += readings[:-1, ..., 3]
    scores[:-1, ..., 2] += readings[1:, ..., 4]
    return scores


def decode(pieces: Pieces, scores: Array, *, many: bool) -> tuple[list[Run], float]:
    """Return the best spans, and their probability. It takes time in proportion to the text."""
    # Over all answers so far, and for the best one: with no span open, and with one open.
    closed = best_closed = 0.0
    opened = best_opened = -math.inf
    chain: tuple[Run, object] | None = None  # the best spans, from the last back
    first, before = 0, chain
    rows = zip(scores.tolist(), pieces.sides.tolist(), strict=True)
    for index, ((start, inside, end), side) in enumerate(rows):
        if side:
            opened = best_opened = -math.inf
            continue
        opened = _add_logs(opened, start + closed * many) + inside
        if (entry := start + best_closed * many) > best_opened:
            best_opened, first, before = entry, index, chain if many else None
        best_opened += inside
        closed = _add_logs(closed, opened + end)
        if best_opened + end > best_closed:
            best_closed, chain = best_opened + end, ((first, index), before)
    runs: list[Run] = []
    while chain:
        run, chain = chain  # type: ignore[assignment]
        runs.append(run)
    if runs and not many:  # the same words elsewhere are the same answer
        for first, last in set(pieces.find(pieces.spelling(runs[0]))) - {runs[0]}:
            score = scores[first, 0] + scores[first : last + 1, 1].sum() + scores[last, 2]
            best_closed = _add_logs(best_closed, score)
    return runs[::-1], min(1.0, math.exp(best_closed - closed))


def _add_logs(one: float, other: float) -> float:
    return max(one, other) + math.log1p(math.exp(-abs(one - other)))
