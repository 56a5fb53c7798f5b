"""Every running sequence's state, in arrays that a step reads and writes for the whole batch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from dfastllm.engine.decoding.canvas import OPEN, PINNED, Canvas
from dfastllm.engine.decoding.choice import Choice, as_generation_error
from dfastllm.engine.decoding.spec import RequestSpec
from dfastllm.engine.kv.policy import CACHE_COLUMNS, cache_settings
from dfastllm.engine.models.geometry import blocks_of
from dfastllm.engine.ragged import Ragged, ranges
from dfastllm.engine.runner.forward_batch import SAMPLING_SETTINGS, sampling_settings
from dfastllm.errors import GenerationError

# Why a sequence needs no more passes. Stop strings are found later, in its text.
RUNNING, AT_STOP_TOKEN, AT_GRAMMAR_END, AT_LENGTH, ANSWERED, FAILED, REMOVED = range(7)
# Which of the runner's denoisers a sequence has.
TEXT_DENOISER, QUERY_DENOISER = range(2)
_UNLIMITED = 2**31

Columns = tuple[tuple[str, Any], ...]

_LAYOUT_COLUMNS = [
    ("base", int),  # its first cell in the table's flat arrays
    ("sequence_id", int),  # never used again, unlike a row; a draft has its source's
    ("denoiser", int),
    ("answer_start", int),
    ("answer_end", int),
    ("max_end", int),  # where `max_tokens` ends the answer
    ("total_length", int),
    ("block_size", int),
    ("block_offset", int),
    ("sub_block_size", int),
    ("lookahead", int),
]
_PROGRESS_COLUMNS = [
    ("block_start", int),  # the block, or sub-block, that is being filled
    ("block_end", int),
    ("gap_start", int),  # full attention: positions that are neither fed nor seen
    ("gap_end", int),
    ("num_open", int),  # in that block
    ("step", int),
    ("final_end", int),  # the positions before this one will not change
    ("ending", int),
]
_SAMPLING_COLUMNS = [
    ("key", int),  # seeds its draws
    ("bans_first_stop", bool),  # no stop token may stand first
    ("ignores_stops", bool),
    ("has_own_stops", bool),
    ("has_grammar", bool),
    ("has_biases", bool),
    ("presence_penalty", float),
    ("frequency_penalty", float),
    ("repetition_penalty", float),
    ("sampling", SAMPLING_SETTINGS),
]

NO_SLOT = -1


@cache
def state_dtype(noise_columns: Columns) -> np.dtype[np.void]:
    """Return a row's type: the columns that all read, the cache's, and the denoiser's own."""
    shared = [*_LAYOUT_COLUMNS, *_PROGRESS_COLUMNS, *_SAMPLING_COLUMNS]
    return np.dtype([*shared, *CACHE_COLUMNS, *noise_columns], align=True)


class Sequences(NamedTuple):
    """Some sequences outside the batch. Their positions lie end to end.

    Attributes:
        state: For each, an item of `state_dtype`.
        tokens: What the model is fed at each position.
        status: Whether each position is pinned, open or committed.
        scratch: A number for each position, which is the denoiser's own. It starts at 0.
    """

    state: np.ndarray
    tokens: np.ndarray
    status: np.ndarray
    scratch: np.ndarray


def block_at(state: Any, position: Any) -> tuple[Any, Any]:
    """Return the start and end of the block that is being filled when `position` is."""
    bounds = state["answer_start"], state["answer_end"]
    return blocks_of(state).sub_block(position, state["sub_block_size"], *bounds)


def gap_start(state: Any, block_end: Any) -> Any:
    """Return where the lookahead of a block ends."""
    return np.minimum(block_end + state["lookahead"], state["gap_end"])


def layout_of(canvas: Canvas) -> dict[str, int]:
    """Return the columns that depend on a request's prompt."""
    start = len(canvas.prompt_ids)
    return {
        "answer_start": start,
        "answer_end": start + canvas.length,
        "max_end": start + canvas.max_tokens,
        "total_length": canvas.total_length,
        "block_size": canvas.blocks.size,
        "block_offset": canvas.blocks.offset,
        "sub_block_size": canvas.sub_block_length,
    }


def new_sequences(specs: Sequence[RequestSpec], keys: Sequence[int]) -> Sequences:
    """Return sequences for a denoiser to start. Those of one job have their settings in common."""
    model = specs[0].model
    dtype = state_dtype(model.noise.columns)
    kinds = [(id(spec.params), id(spec.decoding), id(spec.grammar)) for spec in specs]
    examples = dict(zip(kinds, specs, strict=True))
    numbers = {kind: number for number, kind in enumerate(examples)}
    settings = [
        _settings(spec) | cache_settings(spec.decoding) | model.noise.settings(spec)
        for spec in examples.values()
    ]
    rows = [tuple([own.get(name, 0) for name in dtype.names or ()]) for own in settings]
    state = np.array(rows, dtype).take([numbers[kind] for kind in kinds])
    layouts = [layout_of(spec.canvas) for spec in specs]
    for name in layouts[0]:
        state[name] = [layout[name] for layout in layouts]
    state["key"], state["gap_start"], state["gap_end"] = keys, *[state["answer_end"] - 1] * 2

    ends = state["total_length"].cumsum()
    bases, tokens = ends - state["total_length"], np.empty(ends[-1], np.int32)
    for key, base, end in zip(keys, bases.tolist(), ends.tolist(), strict=True):
        tokens[base:end] = model.noise.blank(model, key, end - base)
    status = np.full(len(tokens), PINNED, np.int8)
    status[ranges(bases + state["answer_start"], state["answer_end"] - state["answer_start"])] = (
        OPEN
    )
    pinned = (part for spec in specs for part in (spec.canvas.prompt_ids, spec.canvas.tail_ids))
    tokens[status == PINNED] = np.fromiter(chain.from_iterable(pinned), np.int32)
    return Sequences(state, tokens, status, np.zeros_like(tokens))


def _settings(spec: RequestSpec) -> dict[str, Any]:
    params, decoding = spec.params, spec.decoding
    may_be_empty = spec.is_question or spec.grammar or params.suffix is not None
    return {
        "denoiser": QUERY_DENOISER if spec.is_question else TEXT_DENOISER,
        "lookahead": _UNLIMITED if decoding.lookahead is None else decoding.lookahead,
        "bans_first_stop": decoding.defer_stops and not may_be_empty,
        "ignores_stops": not spec.stop_ids,
        "has_own_stops": bool(spec.stop_ids) and spec.stop_ids != spec.model.stop_ids,
        "has_grammar": spec.grammar is not None,
        "has_biases": params.logit_bias is not None,
        "presence_penalty": params.presence_penalty,
        "frequency_penalty": params.frequency_penalty,
        "repetition_penalty": params.repetition_penalty,
        "sampling": sampling_settings(params, decoding),
    }


class Positions(NamedTuple):
    """A list of positions, in rising order, for each of some rows.

    Attributes:
        rows: The rows of the table.
        lists: Which positions are whose.
        values: The positions.
    """

    rows: np.ndarray
    lists: Ragged
    values: np.ndarray

    @classmethod
    def between(cls, rows: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> "Positions":
        """Return a range of positions for each row."""
        lists = Ragged(ends - starts)
        return cls(rows, lists, starts[lists.owner] + lists.index)

    @classmethod
    def join(cls, parts: Sequence["Positions"]) -> "Positions":
        """Return the rows of several, one after the other."""
        if len(parts) == 1:
            return parts[0]
        columns = zip(*((p.rows, p.lists.lengths, p.values) for p in parts), strict=True)
        rows, lengths, values = map(np.concatenate, columns)
        return cls(rows, Ragged(lengths), values)

    @property
    def first(self) -> np.ndarray:
        """Each row's first position."""
        first: np.ndarray = self.values[self.lists.starts]
        return first

    @property
    def last(self) -> np.ndarray:
        """Each row's last position."""
        last: np.ndarray = self.values[self.lists.starts + self.lists.lengths - 1]
        return last

    def where(self, flags: np.ndarray) -> "Positions":
        """Keep some of the positions, and all the rows."""
        return Positions(self.rows, Ragged(self.lists.count(flags)), self.values[flags])

    def take(self, numbers: np.ndarray) -> tuple["Positions", np.ndarray]:
        """Keep some of the lists. Also return the flat indices that their items had."""
        lengths = self.lists.lengths[numbers]
        items = ranges(self.lists.starts[numbers], lengths)
        return Positions(self.rows[numbers], Ragged(lengths), self.values[items]), items


class SequenceTable:
    """A row of `state` for each sequence, and a cell in the flat arrays for each of its positions.

    Position p of a row is in cell `state["base"][row] + p`. Adding a row may move the others'
    cells and replace the arrays, so neither is kept across `add` or `clone`.

    Attributes:
        state: See `state_dtype`.
        is_live: Which rows hold a sequence.
        is_in_flight: Which rows a launched pass will commit to. None of them is given out again.
        choices: The choice that each live row belongs to.
        tokens: See `Sequences`, as for `status` and `scratch`.
        slots: Where the KV cache holds each position's keys and values.
    """

    def __init__(self, noise_columns: Columns) -> None:
        self.state = np.zeros(0, state_dtype(noise_columns))
        self.is_live = np.zeros(0, bool)
        self.is_in_flight = np.zeros(0, bool)
        self.choices: dict[int, Choice] = {}
        self.tokens: np.ndarray = np.zeros(0, np.int32)
        self.scratch: np.ndarray = np.zeros(0, np.int32)
        self.slots: np.ndarray = np.zeros(0, np.int32)
        self.status: np.ndarray = np.zeros(0, np.int8)
        self._num_cells = self._num_sequences = 0

    def rows(self) -> np.ndarray:
        """Return the live rows, in the order in which they were added."""
        rows = self.is_live.nonzero()[0]
        return rows[self.state["sequence_id"][rows].argsort(kind="stable")]

    def cells(self, positions: Positions) -> np.ndarray:
        """Return the cell of each position."""
        bases = self.state["base"][positions.rows]
        cells: np.ndarray = bases[positions.lists.owner] + positions.values
        return cells

    def visible(self, rows: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> Positions:
        """Return a range of positions for each row, less the row's gap, in which none starts."""
        skipped = self.count_hidden(rows, ends)
        positions = Positions.between(rows, starts, ends - skipped)
        if skipped.any():
            owner, values = positions.lists.owner, positions.values
            values += skipped[owner] * (values >= self.state["gap_start"][rows][owner])
        return positions

    def count_hidden(self, rows: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Count the positions before `ends` that lie in each row's gap."""
        hidden = np.minimum(self.state["gap_end"][rows], ends) - self.state["gap_start"][rows]
        counts: np.ndarray = np.maximum(0, hidden)
        return counts

    def span(self, row: int) -> slice:
        """Return all the cells of one row."""
        base = self.state["base"][row]
        return slice(base, base + self.state["total_length"][row])

    def all_cells(self, rows: np.ndarray) -> np.ndarray:
        """Return all the cells of some rows, end to end."""
        return ranges(self.state["base"][rows], self.state["total_length"][rows])

    def add(self, choices: Sequence[Choice], sequences: Sequences) -> np.ndarray:
        """Give each sequence a row, with no slots, and return those."""
        count, size = len(choices), len(sequences.tokens)
        while len(rows := np.flatnonzero(~(self.is_live | self.is_in_flight))[:count]) < count:
            self._add_rows()
        if self._num_cells + size > len(self.tokens):
            self._repack(size)
        self.choices.update(zip(rows.tolist(), choices, strict=True))
        cells = slice(self._num_cells, self._num_cells + size)
        lengths = sequences.state["total_length"]
        self.state[rows], self.is_live[rows] = sequences.state, True
        self.state["base"][rows] = cells.start + lengths.cumsum() - lengths
        self.state["sequence_id"][rows] = self._num_sequences + np.arange(count)
        self._num_cells, self._num_sequences = cells.stop, self._num_sequences + count
        self.tokens[cells], self.status[cells], self.scratch[cells] = sequences[1:]
        self.slots[cells] = NO_SLOT
        return rows

    def clone(self, rows: np.ndarray) -> np.ndarray:
        """Add a copy of some rows, with the same slots, and return them."""
        clones = self.add([self.choices[row] for row in rows.tolist()], self.save(rows))
        self.state["sequence_id"][clones] = self.state["sequence_id"][rows]
        self.slots[self.all_cells(clones)] = self.slots[self.all_cells(rows)]
        return clones

    def save(self, rows: np.ndarray) -> Sequences:
        """Return a copy of some rows' sequences, from which `add` carries on."""
        cells = self.all_cells(rows)
        arrays = (each[cells] for each in (self.tokens, self.status, self.scratch))
        return Sequences(self.state.take(rows), *arrays)

    def remove(self, rows: np.ndarray) -> None:
        """Free some rows. A pass that is still running for them will commit nothing."""
        self.state["ending"][rows], self.is_live[rows] = REMOVED, False
        for row in rows.tolist():
            del self.choices[row]

    def fail(self, row: int, error: GenerationError) -> None:
        """End a row's sequence with an error, unless it has left."""
        if self.is_live[row]:
            self.state["ending"][row], self.choices[row].error = FAILED, error

    @contextmanager
    def failing_alone(self, row: int) -> Iterator[None]:
        """Let an error in one sequence's own code, such as its grammar, end only that sequence."""
        try:
            yield
        except Exception as error:
            self.fail(row, as_generation_error(error))

    def _add_rows(self) -> None:
        more, dtype = len(self.state) + 1, self.state.dtype
        self.state = np.concatenate([self.state, np.zeros(more, dtype)], dtype=dtype)
        self.is_live = np.concatenate([self.is_live, np.zeros(more, bool)])
        self.is_in_flight = np.concatenate([self.is_in_flight, np.zeros(more, bool)])

    def _repack(self, more: int) -> None:
        """Move the live rows' cells together, into arrays with as much room again."""
        rows = np.flatnonzero(self.is_live)
        spans, lengths = [self.span(row) for row in rows.tolist()], self.state["total_length"][rows]
        self._num_cells = int(lengths.sum())
        spare = self._num_cells + 2 * more
        self.tokens, self.status, self.scratch, self.slots = (
            np.concatenate([*(old[span] for span in spans), np.zeros(spare, old.dtype)])
            for old in (self.tokens, self.status, self.scratch, self.slots)
        )
        self.state["base"][rows] = lengths.cumsum() - lengths
