"""Answering typed questions: one pass for each prompt, and one output for all of them."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from dfastllm.api.answers import AnswerReader, answered
from dfastllm.api.outputs import Answer, CompletionOutput, FinishReason
from dfastllm.api.progress import Commit, StepRecord
from dfastllm.api.questions import Question
from dfastllm.engine.decoding.choice import Choice
from dfastllm.engine.decoding.questions.labels import label_query
from dfastllm.engine.decoding.questions.parts import Part, Parts
from dfastllm.engine.decoding.questions.queries import ReadingChoice
from dfastllm.engine.decoding.questions.word_scores import WordScorer
from dfastllm.engine.decoding.spec import RequestSpec
from dfastllm.engine.runner.forward_batch import HeadName, Projection
from dfastllm.engine.runner.heads import Features
from dfastllm.errors import GenerationError


class Asked(NamedTuple):
    """One question, as a prompt answers it.

    Attributes:
        name: Its name.
        reader: Makes its answers.
        columns: Where its tokens are among the prompt's candidates, unless it reads features.
        scorer: What makes its labels' logits of those, unless each label is one token.
    """

    name: str
    reader: AnswerReader
    columns: Sequence[int] = ()
    scorer: WordScorer | None = None

    def answers(self, logits: np.ndarray) -> list[Answer | GenerationError]:
        """Return an answer for each row of the candidates' logits."""
        own = logits[:, self.columns]
        return self.reader.answers(self.scorer.scores(own) if self.scorer else own)


@dataclass(frozen=True, eq=False)
class Asking:
    """What is read at the answer's position of one kind of prompt, whatever the text."""

    asked: Sequence[Asked]
    candidates: tuple[int, ...]
    projection: Projection | None = None

    @property
    def reads_features(self) -> bool:
        """Whether any of its questions does."""
        return bool(self.projection) or any(each.reader.reads_features for each in self.asked)


class QuestionChoice(ReadingChoice):
    """See `ReadingChoice`. One part of a request with questions, which takes one pass."""

    def __init__(self, asking: Asking, spec: RequestSpec, log: Sequence[StepRecord]) -> None:
        super().__init__(spec, 0)
        self._asking = asking
        self._answers: dict[str, Answer | GenerationError] = {}
        self.logits, self.projection = np.zeros(0), asking.projection
        head = HeadName.FEATURES if asking.reads_features else HeadName.CANDIDATES
        self.query = label_query(self, (), (1, 1), asking.candidates, head)
        self._replay(log)

    @property
    def group(self) -> Hashable:
        """See `QueryChoice`."""
        return self._asking

    @classmethod
    def _decide_by_values(cls, choices: Sequence[Self]) -> None:
        """A question whose probes have yet to run is left to `output`."""
        asking, logits = choices[0]._asking, np.array([each.values[0] for each in choices])[..., 0]
        if asking.reads_features:
            features = np.array([Features(*each.values).features for each in choices])
        for asked in asking.asked:
            if asked.reader.reads_features:
                answers = asked.reader.answers(features)
            elif not asked.scorer or asked.scorer.is_ready:
                answers = asked.answers(logits)
            else:
                continue
            for choice, answer in zip(choices, answers, strict=True):
                choice._answers[asked.name] = answer
        for choice, own in zip(choices, logits, strict=True):
            choice.query, choice.logits = None, own

    def apply(self, commits: Sequence[Commit], num_final: int, ending: int) -> StepRecord:
        """See `Choice`."""
        for answer in self._answers.values():
            if isinstance(answer, GenerationError):
                raise answer
        self.finish("stop")
        return self._record()

    def output(self) -> CompletionOutput:
        """See `Choice`. The probes of its questions must have run."""
        output = self._output_of("", [], [])
        output.answers = {}
        for asked in self._asking.asked:
            answer = self._answers.get(asked.name) or asked.answers(self.logits[None])[0]
            assert isinstance(answer, Answer)  # logits that are not finite have failed the pass
            output.answers[asked.name] = answer
        return output


class _ProbeChoice(QuestionChoice):
    def __init__(
        self, scorer: WordScorer, number: int, spec: RequestSpec, log: Sequence[StepRecord]
    ) -> None:
        self._scorer, self._number = scorer, number
        super().__init__(Asking((), tuple(scorer.token_ids)), spec, log)

    def apply(self, commits: Sequence[Commit], num_final: int, ending: int) -> StepRecord:
        self._scorer.add_probe(self._number, self.logits)
        return super().apply(commits, num_final, ending)


class QuestionParts(Parts):
    """See `Parts`. The prompts that answer a request's questions, and then any probes.

    `add_spans` is `SpanSearch.complete`, if the request has spans.
    """

    def __init__(
        self,
        questions: Mapping[str, Question],
        parts: Sequence[Part],
        scorers: Sequence[WordScorer],
        budget: int,
        add_spans: Callable[[dict[str, Answer]], FinishReason] | None = None,
    ) -> None:
        super().__init__(parts, budget)
        self._largest = max([self._largest, *(scorer.most_tokens for scorer in scorers)])
        self._questions, self._scorers, self._add_spans = questions, scorers, add_spans
        self._ended: list[Choice] = []

    def output(self) -> CompletionOutput:
        """See `Parts`."""
        answers: dict[str, Answer] = {}
        for choice in self._ended:
            answers |= choice.output().answers or {}
        reason = self._add_spans(answers) if self._add_spans else "stop"
        output = answered(self._questions, answers)
        output.finish_reason = reason
        return output

    def _keep(self, ended: Sequence[Choice]) -> None:
        self._ended += ended

    def _further_parts(self) -> list[Part]:
        return [
            Part(scorer.probes[number], partial(_ProbeChoice, scorer, number))
            for scorer in self._scorers
            for number in scorer.take_probes()
        ]
