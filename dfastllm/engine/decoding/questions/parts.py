"""Answering typed questions: a pass for each prompt, and one output for all of them.

Each prompt is a part. Parts run in rounds, so they need not all fit at once.
"""

import zlib
from array import array
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from operator import ne
from typing import NamedTuple, Self

import numpy as np

from dfastllm.api.answers import AnswerReader, answered
from dfastllm.api.outputs import Answer, CompletionOutput, FinishReason
from dfastllm.api.progress import Commit, StepRecord
from dfastllm.api.questions import Question
from dfastllm.engine.decoding.choice import Choice
from dfastllm.engine.decoding.questions.labels import label_query
from dfastllm.engine.decoding.questions.queries import ReadingChoice
from dfastllm.engine.decoding.spec import RequestSpec
from dfastllm.engine.runner.forward_batch import HeadName, Projection
from dfastllm.engine.runner.heads import Features
from dfastllm.errors import GenerationError

_SIMILARITY_WEIGHT = 0.25

_ROUNDS_IN_A_BATCH = 4  # so that other requests run beside one with many parts


class WordScorer:
    """Judges an untaught choice by its labels' words, on a model that follows no instructions.

    Some words are likely behind any text. That prior is measured on *probes*: prompts in which each
    label's own words stand in for the text. So it depends on no row. A label scores by its own
    tokens, and a little by those that its probe makes likely.

    The first requests that need the probes run them, on the engine's thread.

    Attributes:
        token_ids: The tokens of all the labels, which are to be read.
        probes: A prompt for each label.
        most_tokens: The room that the largest of them takes.
    """

    def __init__(self, spellings: Sequence[Sequence[int]], probes: Sequence[RequestSpec]) -> None:
        self.token_ids = sorted({token for tokens in spellings for token in tokens})
        self.probes = probes
        self.most_tokens = max(probe.most_tokens for probe in probes)
        self._spellings = spellings
        self._probed: dict[int, np.ndarray] = {}
        self._turns = count()
        self._fitted: tuple[np.ndarray, np.ndarray] | None = None

    @property
    def is_ready(self) -> bool:
        """Whether every probe has run."""
        return self._fitted is not None

    def take_probes(self) -> list[int]:
        """Return the probes for a request to run: all for the first, and then one at a time.

        So many requests that arrive together repeat little work, and none relies on another.
        """
        if self.is_ready:
            return []
        missing = [number for number in range(len(self.probes)) if number not in self._probed]
        return [missing[turn % len(missing)]] if (turn := next(self._turns)) else missing

    def add_probe(self, number: int, logits: np.ndarray) -> None:
        """Take the logits that a probe gave for `token_ids`."""
        if self.is_ready:
            return
        self._probed.setdefault(number, logits)
        if len(self._probed) == len(self.probes):
            probed = _centred(np.array([self._probed.pop(n) for n in range(len(self.probes))]))
            prior = probed.mean(axis=0)
            own = np.array([np.isin(self.token_ids, each) for each in self._spellings], np.float32)
            self._fitted = prior, _unit(_unit(own) + _SIMILARITY_WEIGHT * _unit(probed - prior)).T

    def scores(self, logits: np.ndarray) -> np.ndarray:
        """Return [rows, labels], given [rows, `token_ids`]."""
        assert self._fitted is not None
        prior, weights = self._fitted
        return np.asarray((_centred(logits) - prior) @ weights)


def _centred(rows: np.ndarray) -> np.ndarray:
    return np.asarray(rows - rows.mean(axis=1, keepdims=True))


def _unit(rows: np.ndarray) -> np.ndarray:
    return np.asarray(rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-12))


class QuestionReadout(NamedTuple):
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
class Readout:
    """What is read at the answer's position of one kind of prompt, whatever the text."""

    asked: Sequence[QuestionReadout]
    candidates: tuple[int, ...]
    projection: Projection | None = None

    @property
    def reads_features(self) -> bool:
        """Whether any of its questions does."""
        return bool(self.projection) or any(each.reader.reads_features for each in self.asked)


class QuestionChoice(ReadingChoice):
    """See `ReadingChoice`. One part of a request with questions, which takes one pass."""

    def __init__(self, readout: Readout, spec: RequestSpec, log: Sequence[StepRecord]) -> None:
        super().__init__(spec, 0)
        self._readout = readout
        self._answers: dict[str, Answer | GenerationError] = {}
        self.logits, self.projection = np.zeros(0), readout.projection
        head = HeadName.FEATURES if readout.reads_features else HeadName.CANDIDATES
        self.query = label_query(self, (), (1, 1), readout.candidates, head)
        self._replay(log)

    @property
    def group(self) -> Hashable:
        """See `QueryChoice`."""
        return self._readout

    @classmethod
    def _decide_by_values(cls, choices: Sequence[Self]) -> None:
        """A question whose probes have yet to run is left to `output`."""
        readout, logits = (
            choices[0]._readout,
            np.array([each.values[0] for each in choices])[..., 0],
        )
        if readout.reads_features:
            features = np.array([Features(*each.values).features for each in choices])
        for asked in readout.asked:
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
        for asked in self._readout.asked:
            answer = self._answers.get(asked.name) or asked.answers(self.logits[None])[0]
            assert isinstance(answer, Answer)  # logits that are not finite have failed the pass
            output.answers[asked.name] = answer
        return output


class _ProbeChoice(QuestionChoice):
    def __init__(
        self, scorer: WordScorer, number: int, spec: RequestSpec, log: Sequence[StepRecord]
    ) -> None:
        self._scorer, self._number = scorer, number
        super().__init__(Readout((), tuple(scorer.token_ids)), spec, log)

    def apply(self, commits: Sequence[Commit], num_final: int, ending: int) -> StepRecord:
        self._scorer.add_probe(self._number, self.logits)
        return super().apply(commits, num_final, ending)


class Part(NamedTuple):
    """One prompt, and what makes its choice, from its log, when its turn comes."""

    spec: RequestSpec
    make: Callable[[RequestSpec, Sequence[StepRecord]], Choice]


class Parts:
    """The prompts that answer a request's questions, and then any probes. They have no chunks.

    `add_spans` is `SpanSearch.complete`, if the request has spans. The questions in `unfit` were
    taught on prompts of another shape, so their cut-offs promise nothing.

    Attributes:
        prompt_ids: Each prompt's tokens, less those that it begins with like the one before.
        round: The parts that run now.
        passes: The forward passes that the rounds before it took.
    """

    def __init__(
        self,
        questions: Mapping[str, Question],
        parts: Sequence[Part],
        scorers: Sequence[WordScorer],
        budget: int,
        add_spans: Callable[[dict[str, Answer]], FinishReason] | None,
        unfit: Sequence[str],
    ) -> None:
        self._unfit = unfit
        self._questions, self._scorers, self._add_spans = questions, scorers, add_spans
        self.prompt_ids: list[int] = []
        before: Sequence[int] = ()
        for part in parts:
            own = part.spec.canvas.prompt_ids
            differs = (n for n, pair in enumerate(zip(before, own, strict=False)) if ne(*pair))
            self.prompt_ids += own[next(differs, len(before)) :]
            before = own
        self.passes = 0
        self._round_tokens = budget // _ROUNDS_IN_A_BATCH
        self._largest = max(part.spec.most_tokens for part in parts)
        self._largest = max([self._largest, *(scorer.most_tokens for scorer in scorers)])
        self._waiting = deque(parts)
        self._ended: list[Choice] = []
        self._numbers = {part.make: number for number, part in enumerate(parts)}
        self._restored: dict[object, Choice] = {}  # by `make`, as the numbers are
        self._log_keys: dict[Choice, int | None] = {}
        self.round = self._take_round()

    @property
    def most_tokens(self) -> int:
        """The room that this round takes, or the largest part if that is more."""
        return max(self._largest, sum(part.spec.most_tokens for part in self.round))

    def choices(self) -> list[Choice]:
        """Make the choices of the round."""
        self._log_keys = {}
        for part in self.round:
            choice = self._restored.pop(part.make, None)
            self._log_keys[choice or part.make(part.spec, ())] = self._log_key(part)
        return list(self._log_keys)

    def restore(self, logs: Mapping[int, Sequence[StepRecord]]) -> None:
        """Replay the logs of all the rounds, before the first has begun."""
        for part in (*self.round, *self._waiting) if logs else ():
            if (key := self._log_key(part)) and key in logs:
                self._restored[part.make] = part.make(part.spec, logs[key])

    def records(self, choice: Choice, record: StepRecord) -> list[StepRecord]:
        """Return a step of one of the round's choices as the request's log has it."""
        return [] if (key := self._log_keys[choice]) is None else [StepRecord(key, *record[1:])]

    def go_on(self, ended: Sequence[Choice]) -> bool:
        """Take the choices of a round that has ended, and return whether there is another."""
        self._ended += ended
        self._waiting = self._waiting or deque(
            Part(scorer.probes[number], partial(_ProbeChoice, scorer, number))
            for scorer in self._scorers
            for number in scorer.take_probes()
        )
        if has_more := bool(self._waiting):
            self.passes += max(choice.passes for choice in ended)
            self.round = self._take_round()
        return has_more

    def output(self) -> CompletionOutput:
        """Return the request's one choice, after the last round."""
        answers: dict[str, Answer] = {}
        for choice in self._ended:
            answers |= choice.output().answers or {}
        reason = self._add_spans(answers) if self._add_spans else "stop"
        for name in self._unfit:
            answers[name].sure = None
        output = answered(self._questions, answers)
        output.finish_reason = reason
        return output

    def _log_key(self, part: Part) -> int | None:
        """A worker with another context length cuts other windows, so the prompt is in the key.

        Probes differ from worker to worker, and are not logged.
        """
        if (number := self._numbers.get(part.make)) is None:
            return None
        return -1 - (number << 32 | zlib.crc32(array("i", part.spec.canvas.prompt_ids)))

    def _take_round(self) -> list[Part]:
        taken, waiting = [self._waiting.popleft()], self._waiting
        room = self._round_tokens - taken[0].spec.most_tokens
        while waiting and (room := room - waiting[0].spec.most_tokens) >= 0:
            taken.append(waiting.popleft())
        return taken
