"""What every kind of answer must supply to be run by the one loop, and what all share."""

from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, repeat
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np

from dfastllm.api.params import SamplingParams
from dfastllm.api.progress import Commit, StepRecord
from dfastllm.engine.decoding.canvas import OPEN
from dfastllm.engine.decoding.choice import LOWEST_LOGPROB
from dfastllm.engine.decoding.config import DecodingConfig
from dfastllm.engine.decoding.spec import RequestSpec
from dfastllm.engine.decoding.table import (
    AT_GRAMMAR_END,
    AT_LENGTH,
    AT_STOP_TOKEN,
    RUNNING,
    Columns,
    Positions,
    SequenceTable,
)
from dfastllm.engine.models.catalog import Family
from dfastllm.engine.models.model import Model
from dfastllm.engine.ragged import Ragged
from dfastllm.engine.runner.forward_batch import Candidates, Renoising, Sampled
from dfastllm.errors import GenerationError
from dfastllm.settings import DFastLLMConfig


class Reads(NamedTuple):
    """How each of some positions is read.

    Attributes:
        heads: Its `HeadName`.
        keys: Seeds its draw.
        candidates: The tokens whose values it wants.
    """

    heads: np.ndarray
    keys: np.ndarray
    candidates: Candidates


class Commits(NamedTuple):
    """What one step did to some sequences. It is a copy, so it outlives their rows.

    Attributes:
        rows: The sequences.
        state: Their rows of the table, after the step.
        each: What each of them committed, for `Choice.apply`. It may be worked out as it is read.
        previews: By row, the tokens that its open positions show for now, or -1.
    """

    rows: np.ndarray
    state: np.ndarray
    each: Iterable[Sequence[Commit]]
    previews: Mapping[int, np.ndarray] = MappingProxyType({})

    @classmethod
    def join(cls, parts: Sequence["Commits"]) -> "Commits":
        """Return the sequences of several, one after the other."""
        if len(parts) == 1:
            return parts[0]
        rows, state, each, previews = zip(*parts, strict=True)
        return cls(np.concatenate(rows), np.concatenate(state), chain(*each), ChainMap(*previews))


class Denoiser(Protocol):
    """Moves some sequences of a `SequenceTable` towards their answers."""

    def start(self, rows: np.ndarray) -> None:
        """Prepare new rows for their first step."""

    def select(self, rows: np.ndarray) -> Positions:
        """Return the positions that the next pass must predict."""

    def reads(self, targets: Positions) -> Reads:
        """Return how to read the positions of those rows that the pass has room for."""

    def commit(self, targets: Positions, sampled: Sampled) -> Commits:
        """Take one step with what was read. A sequence that cannot go on ends as `FAILED`."""


class TextDenoiser(Denoiser, Protocol):
    """The denoiser of free text, whose whole state is in the table."""

    def replay(self, row: int, records: Sequence[StepRecord]) -> None:
        """Bring a row that has just started to the state that a log describes."""


class Denoisers:
    """See `Denoiser`. It hands each row to the one that the row's `denoiser` field names."""

    def __init__(self, table: SequenceTable, denoisers: Sequence[Denoiser]) -> None:
        self._table = table
        self._denoisers = denoisers

    def start(self, rows: np.ndarray) -> None:
        """See `Denoiser`."""
        for denoiser, numbers in self._split(rows):
            denoiser.start(rows[numbers])

    def select(self, rows: np.ndarray) -> Positions:
        """See `Denoiser`."""
        if len(shares := self._split(rows)) == 1:
            return shares[0][0].select(rows)
        joined = Positions.join([denoiser.select(rows[numbers]) for denoiser, numbers in shares])
        return joined.take(np.concatenate([numbers for _, numbers in shares]).argsort())[0]

    def reads(self, targets: Positions) -> Reads:
        """See `Denoiser`."""
        if len(shares := self._split(targets.rows)) == 1:
            return shares[0][0].reads(targets)
        parts = []
        for denoiser, numbers in shares:
            own, items = targets.take(numbers)
            heads, keys, (lists, token_ids) = denoiser.reads(own)
            parts.append((items, heads, keys, lists.lengths, token_ids))
        items, heads, keys, lengths, token_ids = map(np.concatenate, zip(*parts, strict=True))
        order = items.argsort()
        return Reads(heads[order], keys[order], Candidates(Ragged(lengths), token_ids).take(order))

    def commit(self, targets: Positions, sampled: Sampled) -> Commits:
        """See `Denoiser`."""
        if len(shares := self._split(targets.rows)) == 1:
            return shares[0][0].commit(targets, sampled)
        parts = []
        for denoiser, numbers in shares:
            own, items = targets.take(numbers)
            parts.append(denoiser.commit(own, sampled.take(items)))
        return Commits.join(parts)

    def _split(self, rows: np.ndarray) -> list[tuple[Denoiser, np.ndarray]]:
        kinds = self._table.state["denoiser"][rows]
        present = np.bincount(kinds).nonzero()[0].tolist() or [0]
        return [(self._denoisers[kind], (kinds == kind).nonzero()[0]) for kind in present]


class Noise(ABC):
    """A kind of noise: what stands at the open positions, and all that follows from it.

    Attributes:
        columns: Its denoiser's own columns of the sequence table.
        has_mask: An open position holds a token that says so, which scoring a text needs.
        is_random: Each choice starts from another canvas, even if it is greedy.
        has_own_sampler: The generation config describes that, and not a request's defaults.
        pads_with_stop_tokens: The model expects a stop token before its block ends.
    """

    columns: ClassVar[Columns]
    has_mask: ClassVar[bool] = True
    is_random: ClassVar[bool] = False
    has_own_sampler: ClassVar[bool] = False
    pads_with_stop_tokens: ClassVar[bool] = False

    @classmethod
    def load(cls, family: Family, generation: Mapping[str, Any], config: DFastLLMConfig) -> Self:
        """Read a generation config, and refuse the engine's settings that do not apply."""
        return cls()

    @abstractmethod
    def resolve(self, params: SamplingParams, model: Model) -> DecodingConfig:
        """Return how a request is decoded, and refuse the parameters that do not apply."""

    @abstractmethod
    def at_fixed_pace(
        self, params: SamplingParams, model: Model, per_step: float
    ) -> SamplingParams:
        """Return parameters under which a step yields so many tokens, whatever the weights."""

    @abstractmethod
    def settings(self, spec: RequestSpec) -> dict[str, Any]:
        """Return what a request puts in `columns`. The rest start at 0."""

    @abstractmethod
    def blank(self, model: Model, key: int, length: int) -> int | np.ndarray:
        """Return what a new sequence's positions hold: one token for all, or one for each."""

    @abstractmethod
    def denoiser(self, model: Model, table: SequenceTable) -> TextDenoiser:
        """Return the denoiser of a table's free text."""

    def roles(self, table: SequenceTable, fed: Positions) -> np.ndarray | None:
        """Return what each fed token is to a model with self-conditioning."""
        return None

    def renoising(self, table: SequenceTable, targets: Positions) -> Renoising | None:
        """Return what the sampler must do besides choosing each target's token."""
        return None

    def forget_signals(self, table: SequenceTable, rows: np.ndarray) -> None:
        """Note that a pass which was given up may have replaced some rows' self-conditioning."""
        return


def without_failures(
    model: Model, table: SequenceTable, targets: Positions, sampled: Sampled
) -> tuple[Positions, Sampled]:
    """Fail the sequences whose logits were NaN, and leave out all that have failed or left."""
    is_nan = np.isnan(sampled.logprobs)
    if is_nan.any():
        dtype = model.dtype_name
        cure = "check the weights" if dtype == "float32" else "try --dtype float32"
        message = f"the model's logits are NaN with dtype {dtype}: {cure}"
        for row in targets.rows[targets.lists.count(is_nan) > 0].tolist():
            table.fail(row, GenerationError(message, cause="NaN logits"))
    is_sound = table.state["ending"][targets.rows] == RUNNING
    if is_sound.all():
        return targets, sampled
    targets, items = targets.take(np.flatnonzero(is_sound))
    return targets, sampled.take(items)


def alternatives(
    sampled: Sampled, counts: np.ndarray, num_tokens: int
) -> Iterator[tuple[tuple[int, float], ...]]:
    """Yield the `counts` likeliest tokens of each row, of those that the tokenizer has."""
    if not counts.any():
        return repeat(())
    return (
        tuple(
            (int(t), value) for t, value in pairs[:n] if value > LOWEST_LOGPROB and t < num_tokens
        )
        for n, pairs in zip(counts.tolist(), sampled.top.mT.tolist(), strict=True)
    )


def finalise(model: Model, table: SequenceTable, rows: np.ndarray, settled: np.ndarray) -> None:
    """Make each row's tokens final up to its first open position, its ending, or `settled`.

    An answer ends at a stop token, with its grammar, or at `max_tokens`.
    """
    state = table.state
    starts, max_ends = state["final_end"][rows], state["max_end"][rows]
    pending = Positions.between(rows, starts, np.minimum(settled, max_ends))
    cells = table.cells(pending)
    tokens, counts = table.tokens[cells], pending.lists.count_leading(table.status[cells] != OPEN)
    has_grammar = state["has_grammar"][rows]
    before_stop = pending.lists.count_leading(~is_stop(model, table, pending, tokens))
    stops = (before_stop < counts) & ~has_grammar
    ends = starts + np.where(stops, before_stop + 1, counts)
    state["final_end"][rows] = ends
    state["ending"][rows] = np.where(
        stops, AT_STOP_TOKEN, np.where(ends == max_ends, AT_LENGTH, RUNNING)
    )
    for number in has_grammar.nonzero()[0].tolist():
        with table.failing_alone(row := int(rows[number])):
            final = tokens[pending.lists.span(number)][: counts[number]]
            _follow_grammar(table, row, starts[number], final.tolist())


def is_stop(
    model: Model, table: SequenceTable, positions: Positions, tokens: np.ndarray
) -> np.ndarray:
    """Return whether the token at each position is one of its own request's stop tokens."""
    rows, lists = positions.rows, positions.lists
    flags: np.ndarray = model.is_stop[tokens] & ~table.state["ignores_stops"][rows][lists.owner]
    for number in table.state["has_own_stops"][rows].nonzero()[0].tolist():
        span, stop_ids = lists.span(number), table.choices[rows[number]].spec.stop_ids
        flags[span] = [token in stop_ids for token in tokens[span].tolist()]
    return flags


def _follow_grammar(table: SequenceTable, row: int, start: int, tokens: list[int]) -> None:
    choice, state = table.choices[row], table.state[row]
    assert choice.grammar is not None
    for end, token in enumerate(tokens, start + 1):
        if token in choice.spec.stop_ids and choice.grammar.is_valid:
            state["final_end"], state["ending"] = end, AT_STOP_TOKEN
            return
        choice.grammar.consume(token)
        if choice.grammar.has_ended:
            state["final_end"], state["ending"] = end, AT_GRAMMAR_END
            return
