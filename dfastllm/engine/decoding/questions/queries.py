"""Choices that lay out their own canvas for each pass, and their denoiser.

Free text keeps one canvas, which the batch's arrays describe. These ask the model a new question in
each pass: a blank shrinks when it ends, a label's rivals are tried in turn, a score masks anew.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from itertools import chain
from typing import Any, NamedTuple, Self, cast

import numpy as np

from dfastllm.api.progress import Commit, StepRecord
from dfastllm.engine.decoding.canvas import OPEN, PINNED
from dfastllm.engine.decoding.choice import Choice, as_generation_error
from dfastllm.engine.decoding.denoiser import Commits, Reads, alternatives, without_failures
from dfastllm.engine.decoding.table import ANSWERED, RUNNING, Positions, SequenceTable
from dfastllm.engine.models.geometry import blocks_of
from dfastllm.engine.models.model import Model
from dfastllm.engine.ragged import Ragged
from dfastllm.engine.runner.forward_batch import Candidates, HeadName, Sampled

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
    masks_suffix: bool = False  # its first token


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

    def _with_suffix_masked(self, query: Query) -> Query:
        """Mask the first token of any suffix, but never an encoder's separator."""
        suffix = self.spec.params.suffix
        return query._replace(
            masks_suffix=bool(suffix and self.spec.model.tokenizer.encode(suffix))
        )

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


class QueryDenoiser:
    """See `Denoiser`. It writes each `QueryChoice`'s query, and hands it what was read there.

    The table's `scratch` holds what each position shows while it is masked.
    """

    def __init__(self, model: Model, table: SequenceTable) -> None:
        self._model = model
        self._table = table

    def start(self, rows: np.ndarray) -> None:
        """See `Denoiser`."""
        table, answer = self._table, self._answers(rows)
        cells = table.cells(answer)
        first = table.tokens[cells[answer.lists.starts]][answer.lists.owner]
        table.scratch[cells] = np.where(table.status[cells] == OPEN, table.tokens[cells], first)
        self._write_queries(rows)

    def select(self, rows: np.ndarray) -> Positions:
        """See `Denoiser`."""
        table, state = self._table, self._table.state
        around = Positions.between(rows, state["block_start"][rows], state["block_end"][rows])
        return around.where(table.status[table.cells(around)] == OPEN)

    def reads(self, targets: Positions) -> Reads:
        """See `Denoiser`."""
        each = (choice.query.reads for choice in self._choices(targets.rows) if choice.query)
        _, candidates, keys, heads = zip(*chain.from_iterable(each), strict=True)
        return Reads(np.array(heads), np.array(keys), Candidates(*Ragged.of(candidates)))

    def commit(self, targets: Positions, sampled: Sampled) -> Commits:
        """See `Denoiser`."""
        table = self._table
        targets, sampled = without_failures(self._model, table, targets, sampled)
        rows, choices = targets.rows, self._choices(targets.rows)
        readings, groups = self._readings(targets, sampled), defaultdict[Hashable, list[int]](list)
        for number, choice in enumerate(choices):
            groups[choice.group].append(number)
        decisions: list[Sequence[Commit]] = [()] * len(rows)
        for numbers in groups.values():
            group = [choices[number] for number in numbers]
            try:
                made = group[0].decide(group, [readings[number] for number in numbers])
                for number, own in zip(numbers, made, strict=True):
                    decisions[number] = own
            except Exception as error:
                for row in rows[numbers].tolist():
                    table.fail(row, as_generation_error(error))
        is_answered = [choice.query is None and not choice.error for choice in choices]
        table.state["ending"][rows[np.array(is_answered, bool)]] = ANSWERED
        if len(asking := rows[table.state["ending"][rows] == RUNNING]):
            self._write_queries(asking)
        return Commits(rows, table.state.take(rows), decisions)

    def _write_queries(self, rows: np.ndarray) -> None:
        table, state, choices = self._table, self._table.state, self._choices(rows)
        queries = [choice.query for choice in choices if choice.query]
        starts, ends = state["answer_start"][rows], state["total_length"][rows]
        answer = self._answers(rows)
        tokens = table.scratch[cells := table.cells(answer)]
        lists, shown = Ragged.of(
            [
                [*q.tokens, *[MASKED] * q.masks_suffix, *c.spec.canvas.tail_ids[q.masks_suffix :]]
                for q, c in zip(queries, choices, strict=True)
            ]
        )
        places, is_given = answer.lists.starts[lists.owner] + lists.index, shown != MASKED
        tokens[places[is_given]] = shown[is_given]
        first_change = starts + answer.lists.count_leading(tokens == table.tokens[cells])
        still_valid = blocks_of(state.take(rows)).start(first_change)
        state["num_stored"][rows] = np.minimum(state["num_stored"][rows], still_valid)
        table.tokens[cells], table.status[cells] = tokens, PINNED

        read_lists, offsets = Ragged.of([[read.offset for read in q.reads] for q in queries])
        reads = Positions(rows, read_lists, starts[read_lists.owner] + offsets)
        table.status[table.cells(reads)] = OPEN
        state["block_start"][rows], state["block_end"][rows] = reads.first, reads.last + 1
        state["final_end"][rows] = starts + [len(query.tokens) for query in queries]
        state["sampling"]["temperature"][rows[[query.is_greedy for query in queries]]] = 0
        if self._model.family.geometry.sees_whole_canvas:
            state["gap_start"][rows], state["gap_end"][rows] = starts + lists.lengths, ends

    def _answers(self, rows: np.ndarray) -> Positions:
        state = self._table.state
        return Positions.between(rows, state["answer_start"][rows], state["total_length"][rows])

    def _choices(self, rows: np.ndarray) -> list[QueryChoice]:
        return cast(list[QueryChoice], [self._table.choices[row] for row in rows.tolist()])

    def _readings(self, targets: Positions, sampled: Sampled) -> list[list[Reading]]:
        lists = targets.lists
        counts = self._table.state["sampling"]["num_top"][targets.rows][lists.owner]
        tops = alternatives(sampled, counts, self._model.tokenizer.size)
        columns = (c.tolist() for c in (sampled.token_ids, sampled.logprobs, sampled.confidence))
        return lists.split(list(map(Reading, *columns, tops, sampled.values)))
