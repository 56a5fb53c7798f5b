"""Choices that lay out their own canvas for each pass: labels, forms and scores.

Free text keeps one canvas, which the batch's arrays describe. These ask the model a new question in
each pass: a blank shrinks when it ends, a label's rivals are tried in turn, a score masks anew.
"""

from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from dfastllm.api.progress import Commit, StepRecord
from dfastllm.engine.decoding.choice import Choice
from dfastllm.engine.runner.forward_batch import HeadName

MASKED = -1  # in a query: the mask token, or noise


class Read(NamedTuple):
    """What to predict at one offset.

    Attributes:
        offset: In the answer.
        candidates: Tokens whose values are wanted.
        key: Seeds its draw.
        head: What reads it.
    """

    offset: int
    candidates: Collection[int] = ()
    key: int = 0
    head: HeadName = HeadName.VOCABULARY


class Query(NamedTuple):
    """The start of an answer, with masks; and what to read in it, from the left."""

    tokens: list[int]
    reads: list[Read]
    is_greedy: bool = False  # whatever the request's temperature, from this query on


class Reading(NamedTuple):
    """What its head gave for a `Read`: one row of `Sampled`."""

    token_id: int
    logprob: float
    confidence: float
    top: tuple[tuple[int, float], ...]
    values: Any


class QueryChoice(Choice):
    """See `Choice`. The `QueryDenoiser` runs it.

    Attributes:
        query: What its next pass asks; None once it needs no more.
    """

    query: Query | None

    @property
    def next_end(self) -> int:
        """See `Choice`."""
        assert self.query is not None
        return len(self.spec.canvas.prompt_ids) + self.query.reads[-1].offset + 1

    @property
    def group(self) -> Hashable:
        """The choices for which this is equal decide together."""
        return self

    @classmethod
    def decide(
        cls, choices: Sequence[Self], readings: Sequence[Sequence[Reading]]
    ) -> Sequence[Sequence[Commit]]:
        """Take each one's readings, set its next query, and return its decisions."""
        return [choice._decide(own) for choice, own in zip(choices, readings, strict=True)]

    def _decide(self, readings: Sequence[Reading]) -> Sequence[Commit]:
        """Do that for a choice that is in a group of its own."""
        raise NotImplementedError

    @property
    def may_end(self) -> bool:
        """Whether stop tokens can pad the end of its answer."""
        model = self.spec.model
        is_full = model.family.geometry.sees_whole_canvas
        return is_full and bool(model.stop_ids) and not self.spec.canvas.tail_ids

    def _block_end(self, offset: int) -> int:
        """Return the offset just past those that the position at `offset` sees."""
        canvas, start = self.spec.canvas, len(self.spec.canvas.prompt_ids)
        if self.spec.model.family.geometry.sees_whole_canvas:
            return canvas.length
        return min(canvas.length, int(canvas.blocks.end(start + offset)) - start)


class ReadingChoice(QueryChoice):
    """See `QueryChoice`. Each pass reads one position and commits nothing, so it logs the values.

    Attributes:
        values: What its last pass read, until that is logged.
    """

    values: Sequence[np.ndarray] = ()

    @classmethod
    def decide(
        cls, choices: Sequence[Self], readings: Sequence[Sequence[Reading]]
    ) -> list[list[Commit]]:
        """See `QueryChoice`."""
        for choice, [(*_, values)] in zip(choices, readings, strict=True):
            choice.values = values if isinstance(values, tuple) else (values,)
        cls._decide_by_values(choices)
        return [[] for _ in choices]

    @classmethod
    def _decide_by_values(cls, choices: Sequence[Self]) -> None:
        raise NotImplementedError

    def _record(self, text: str = "", token_ids: tuple[int, ...] = ()) -> StepRecord:
        arrays = [(each.shape, each.astype("<f4", copy=False).tobytes()) for each in self.values]
        self.values = ()
        return StepRecord(-1 - self.index, (), text, token_ids, tuple(arrays))

    def _replay(self, log: Sequence[StepRecord]) -> None:
        for record in log:
            self.values = [np.frombuffer(data, "<f4").reshape(size) for size, data in record.arrays]
            self._decide_by_values([self])
            self.passes += 1
            self.apply((), 0, 0)
