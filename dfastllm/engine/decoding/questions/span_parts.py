"""Answering span questions: what each window of a text gives, and the answers for the whole."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from dfastllm.api.answers import OVERFLOW, encode_array
from dfastllm.api.outputs import Answer, FinishReason
from dfastllm.api.pieces import Pieces
from dfastllm.api.progress import Commit, StepRecord
from dfastllm.api.questions import Question
from dfastllm.api.spans import NUM_READINGS, SpanReader
from dfastllm.engine.decoding.questions.question_choice import Asking, QuestionChoice
from dfastllm.engine.decoding.questions.quotes import Quotable, Quoted, merged
from dfastllm.engine.decoding.questions.windows import Window
from dfastllm.engine.decoding.spec import RequestSpec
from dfastllm.engine.decoding.text.text_choice import TextChoice
from dfastllm.engine.runner.forward_batch import Projection
from dfastllm.engine.runner.heads import Features
from dfastllm.errors import GenerationError


class SpanPlan(NamedTuple):
    """What all texts with the same span questions share.

    Attributes:
        taught: Those that read the pieces' states, in the order of the projection's columns.
        quoted: Those that the model answers by quoting.
        states_for: The question that asks for the states themselves, which follow those columns.
    """

    taught: Mapping[str, SpanReader]
    quoted: Mapping[str, SpanReader]
    states_for: str | None

    @classmethod
    def of(
        cls, readers: Mapping[str, SpanReader], questions: Mapping[str, Question]
    ) -> Self | None:
        """Return the plan for a request's questions, unless none of them needs a text's pieces."""
        taught = {name: each for name, each in readers.items() if each.weights is not None}
        quoted = {name: each for name, each in readers.items() if name not in taught}
        names = [
            name for name, each in questions.items() if each.type == "features" and each.pieces
        ]
        return cls(taught, quoted, next(iter(names), None)) if readers or names else None

    def projection(self, width: int) -> Projection | None:
        """Return what is wanted of the tokens' states, if anything is."""
        weights = [each.weights for each in self.taught.values() if each.weights is not None]
        if not (weights or self.states_for):
            return None
        return Projection(np.hstack([np.zeros((width, 0), "f4"), *weights]), bool(self.states_for))


class SpanSearch:
    """One request's spans. Its parts fill it in, and may do so again if they start again.

    Attributes:
        plan: Its questions.
        pieces: The text's.
        readings: For each window, by its first piece, those of the pieces that it owns.
        quotes: For each question, what each window's reply found.
        is_cut: A reply ran out of room.
    """

    def __init__(self, plan: SpanPlan, pieces: Pieces) -> None:
        self.plan, self.pieces = plan, pieces
        self.readings: dict[int, np.ndarray] = {}
        self.quotes = defaultdict[str, dict[int, Quoted]](dict)
        self.is_cut = False

    def complete(self, answers: dict[str, Answer]) -> FinishReason:
        """Add the spans to a request's other answers, and return how it ended."""
        plan, pieces = self.plan, self.pieces
        for name, reader in plan.quoted.items():
            windows = [quoted for _, quoted in sorted(self.quotes[name].items())]
            found = merged(windows, many=reader.question.many)
            answers[name] = reader.answer(pieces, *found, is_whole=len(windows) == 1)
        if self.readings:
            readings = np.concatenate([self.readings[first] for first in sorted(self.readings)])
            for name, reader in plan.taught.items():
                own, readings = readings[:, :NUM_READINGS], readings[:, NUM_READINGS:]
                is_whole = len(self.readings) == 1
                answers[name] = reader.answer(pieces, *reader.read(pieces, own), is_whole=is_whole)
            if plan.states_for:
                states = encode_array(readings.clip(-65504, 65504), "<f2")
                answers[plan.states_for].value |= {"pieces": states, "width": readings.shape[1]}
        return "length" if self.is_cut else "stop"


class StatesChoice(QuestionChoice):
    """See `QuestionChoice`. Its pass also gives the readings of a window's pieces.

    `tokens` are what `Window.tokens` returns. A piece has the mean of its tokens' readings.
    """

    def __init__(
        self,
        search: SpanSearch,
        window: Window,
        tokens: tuple[np.ndarray, np.ndarray],
        asking: Asking,
        spec: RequestSpec,
        log: Sequence[StepRecord],
    ) -> None:
        self._search, self._window, self._tokens = search, window, tokens
        super().__init__(asking, spec, log)

    def apply(self, commits: Sequence[Commit], num_final: int, ending: int) -> StepRecord:
        """See `Choice`."""
        (firsts, ends), projected = self._tokens, Features(*self.values).projected
        sums = np.zeros((len(projected) + 1, projected.shape[1]))
        np.cumsum(projected, axis=0, dtype=np.float64, out=sums[1:])
        if not np.isfinite(sums[-1]).all():
            raise GenerationError(OVERFLOW)
        means = (sums[ends] - sums[firsts]) / (ends - firsts)[:, None]
        self._search.readings[self._window.owned.start] = means
        return super().apply(commits, num_final, ending)


class QuoteChoice(TextChoice):
    """See `TextChoice`. The reply to one question about one window."""

    def __init__(
        self,
        search: SpanSearch,
        name: str,
        number: int,
        quotable: Quotable,
        spec: RequestSpec,
        log: Sequence[StepRecord],
    ) -> None:
        self._search, self._name, self._number, self._quotable = search, name, number, quotable
        super().__init__(spec, 0, log)

    def finish(self, reason: FinishReason) -> None:
        """See `Choice`. A reply that was cut keeps its whole pieces, and has no confidence."""
        super().finish(reason)
        is_cut, last = reason != "stop", self._text.num_tokens  # the stop token counts too
        logprob = sum(commit.logprob for offset, commit in self._commits.items() if offset <= last)
        runs = self._quotable.read(self._text.text, is_cut=is_cut)
        confidence = 0.0 if is_cut else math.exp(logprob)
        self._search.quotes[self._name][self._number] = Quoted(runs, confidence)
        self._search.is_cut |= is_cut
