"""From a batch of the model's numbers to answers: calibration, and what is sure."""

import base64
import json
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dfastllm.api.outputs import Answer, CompletionOutput
from dfastllm.api.questions import Head, Question, bad_question
from dfastllm.errors import GenerationError, ValidationError

Array: TypeAlias = NDArray[Any]

OVERFLOW = "the model's numbers overflowed: try --dtype float32"


class ModelIdentity(NamedTuple):
    """What a head is checked against."""

    name: str
    fingerprint: str
    quantization: str | None


class AnswerReader:
    """One question on one model. Build it once for all the rows that ask it.

    Attributes:
        reads_features: `answers` takes texts' features, and not the logits of the labels.

    Raises:
        ValidationError: If its head is another model's, or is damaged.
    """

    def __init__(
        self, name: str, question: Question, model: ModelIdentity, num_features: int
    ) -> None:
        self._question, self._model, head = question, model, question.head
        self.reads_features = question.type == "features" or bool(head and head.reads_features)
        self._linear: _Linear | None = None
        self._cutoffs: Array | None = None
        if head is None:
            return
        shape = len(question.labels), num_features
        self._cutoffs = checked_cutoffs(name, head, model, shape[0])
        try:
            self._linear = _Linear(head, shape) if head.reads_features else None
        except ValueError:
            raise damaged(name) from None

    def answers(self, rows: Array) -> list[Answer | GenerationError]:
        """Return an answer for each row, or an error for one whose numbers are not finite.

        Args:
            rows: Each text's features if `reads_features`, and otherwise its labels' logits.
        """
        is_sound = np.asarray(
            np.isfinite(rows).all(axis=1) if self.reads_features else np.isfinite(rows.max(1))
        )
        sound = iter(self._answers(rows if is_sound.all() else rows[is_sound]))
        return [next(sound) if is_sound[i] else GenerationError(OVERFLOW) for i in range(len(rows))]

    def _answers(self, rows: Array) -> list[Answer]:
        question, model = self._question, self._model._asdict()
        if question.type == "features":
            clipped = np.clip(rows, -65504, 65504)
            return [Answer({**model, "features": encode_array(r, "<f2")}, 1.0) for r in clipped]
        if self._linear:
            logits, is_familiar = self._linear.read(rows)
        else:
            logits, is_familiar = rows.astype(np.float64), np.ones(len(rows), bool)
            if question.head:
                logits = question.head.sharpness * bounded_logits(logits)
        probabilities = softmax(logits)
        best, confidence = probabilities.argmax(axis=1), probabilities.max(axis=1)
        sure = scores = [None] * len(rows)
        if self._cutoffs is not None:
            sure = (is_familiar & (confidence >= self._cutoffs[best])).tolist()
        if question.type == "score":
            scores = (probabilities @ np.arange(logits.shape[1])).tolist()
        values, labels = question.values, question.labels
        each = zip(best.tolist(), probabilities.tolist(), sure, scores, strict=True)
        return [
            Answer(values[index], shares[index], dict(zip(labels, shares, strict=True)), *rest)
            for index, shares, *rest in each
        ]


class _Linear:
    def __init__(self, head: Head, shape: tuple[int, int]) -> None:
        self._weights = decode_array(head.weights, "<f2").reshape(shape).astype(np.float64).T
        self._biases = np.array(head.biases).reshape(shape[0])
        self._center = decode_array(head.center, "<f4").reshape(shape[1]).astype(np.float64)
        self._scale = decode_array(head.scale, "<f4").reshape(shape[1])
        self._radius = head.radius
        if not (np.isfinite(self._weights.sum() + self._center.sum()) and self._scale.min() > 0):
            raise ValueError

    def read(self, features: Array) -> tuple[Array, Array]:
        """Return the logits, and whether each text is like the examples."""
        standard = features - self._center
        standard /= self._scale
        distances = np.sqrt(np.einsum("ij,ij->i", standard, standard) / standard.shape[1])
        return standard @ self._weights + self._biases, distances <= self._radius


def checked_cutoffs(name: str, head: Head, model: ModelIdentity, count: int) -> Array | None:
    """Refuse another model's head. Return its cut-offs, unless they do not hold on this one."""
    if head.fingerprint != model.fingerprint:
        raise bad_question(
            name,
            f"it was taught on {head.model} ({head.fingerprint}), and this is {model.name} "
            f"({model.fingerprint}): use that model, config.json and chat template, or teach again",
        )
    if len(head.cutoffs) != count:
        raise damaged(name)
    cutoffs = np.array([np.inf if cutoff is None else cutoff for cutoff in head.cutoffs])
    return cutoffs if head.quantization == model.quantization else None


def damaged(name: str) -> ValidationError:
    """Build the error for a head whose arrays do not fit."""
    return bad_question(name, "its head is damaged: restore it, or teach it again")


def answered(questions: Mapping[str, Question], answers: Mapping[str, Answer]) -> CompletionOutput:
    """Return a request's one choice. Its text is the values, as a JSON object."""
    values = {n: answers[n].value for n, each in questions.items() if each.type != "features"}
    text, ordered = json.dumps(values, ensure_ascii=False), {n: answers[n] for n in questions}
    return CompletionOutput(0, text, [], 0.0, None, "stop", answers=ordered)


def softmax(logits: Array) -> Array:
    """Return each row's probabilities."""
    weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))


def bounded_logits(logits: Array) -> Array:
    """Return logits that can be scaled, since none is infinitely far below its row's best."""
    return np.asarray(np.maximum(logits - logits.max(axis=1, keepdims=True), -50.0))


def encode_array(array: Array, dtype: str) -> str:
    """Return an array as base64."""
    return base64.b64encode(array.astype(dtype).tobytes()).decode()


def decode_array(text: str, dtype: str) -> Array:
    """Return a flat array from base64."""
    return np.frombuffer(base64.b64decode(text, validate=True), dtype)
