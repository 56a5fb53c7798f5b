"""From the sequence table to a `ForwardBatch`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from dfastllm.engine.decoding.canvas import OPEN
from dfastllm.engine.decoding.denoiser import Reads, is_stop
from dfastllm.engine.decoding.table import Positions, SequenceTable
from dfastllm.engine.kernels.attention import AttentionMetadata, Windowed
from dfastllm.engine.kv.cache import WindowSlots
from dfastllm.engine.kv.policy import CACHE_POLICIES
from dfastllm.engine.models.catalog import Family
from dfastllm.engine.models.model import Model
from dfastllm.engine.ragged import ranges
from dfastllm.engine.runner.forward_batch import (
    Candidates,
    FeatureBatch,
    ForwardBatch,
    HeadBatch,
    HeadName,
    Penalties,
    SamplingBatch,
)


class PassPlan(NamedTuple):
    """What a pass does, in positions.

    Attributes:
        fed: What each sequence feeds.
        targets: What is predicted. A sequence that feeds only a chunk of its prompt has none.
        sources: For each row of `targets`, the list in `fed` that it is read from. The forks of
            a request all read their prefill source's.
    """

    fed: Positions
    targets: Positions
    sources: np.ndarray

    @classmethod
    def join(cls, plans: Sequence["PassPlan"]) -> "PassPlan":
        """Return one pass that does the work of several."""
        firsts = np.cumsum([0, *(len(plan.fed.rows) for plan in plans[:-1])])
        return cls(
            Positions.join([plan.fed for plan in plans]),
            Positions.join([plan.targets for plan in plans]),
            np.concatenate([p.sources + first for p, first in zip(plans, firsts, strict=True)]),
        )


def outputs_for(family: Family, table: SequenceTable, targets: Positions) -> Positions:
    """Return the positions whose outputs predict some targets."""
    rows = targets.rows[targets.lists.owner]
    outputs = family.geometry.output_positions(table.state, rows, targets.values)
    return targets._replace(values=outputs)


def build_batch(model: Model, table: SequenceTable, plan: PassPlan, reads: Reads) -> ForwardBatch:
    """Return a plan as arrays. Every position that it feeds or sees must have its slot."""
    fed, targets, sources = plan
    owner, cells = fed.lists.owner, table.cells(fed)
    wanted = (sources[targets.lists.owner] << 32) + outputs_for(model.family, table, targets).values
    heads = list(_head_batches(model, table, targets, reads))
    for number, head in enumerate(heads):
        if isinstance(head.batch, FeatureBatch):
            texts, owners = head.batch.texts, sources[targets.lists.owner[head.rows]]
            places = (owners[texts.owner] << 32) + texts.index
            heads[number] = head._replace(context=range(len(wanted), len(wanted) + len(places)))
            wanted = np.concatenate([wanted, places])
    return ForwardBatch(
        token_ids=table.tokens[cells],
        slots=table.slots[cells],
        attention=_attention(model, table, fed),
        read_rows=np.searchsorted((owner << 32) + fed.values, wanted),
        heads=heads,
    )


def with_window_slots(batch: ForwardBatch, windows: WindowSlots) -> ForwardBatch:
    """Add the pass as the windowed layers see it. Their slots also hold the signals."""
    whole = batch.attention
    starts = np.maximum(0, whole.positions[whole.queries.starts] - windows.size + 1)
    shifts, lengths = starts[whole.queries.owner], whole.key_lengths - starts
    slots = windows.of(whole.key_slots[ranges(whole.key_starts + starts, lengths)])
    own = AttentionMetadata(
        whole.queries, whole.positions - shifts, whole.key_ends - shifts, lengths, slots
    )
    for head in batch.heads:
        if isinstance(head.batch, SamplingBatch) and (renoising := head.batch.renoising):
            renoising.slots[:] = windows.of(renoising.slots)
    return replace(batch, attention=replace(whole, windowed=Windowed(windows.of(batch.slots), own)))


def _head_batches(
    model: Model, table: SequenceTable, targets: Positions, reads: Reads
) -> Iterator[HeadBatch]:
    for name, pack in _PACKERS.items():
        is_its = reads.heads == name
        if len(rows := is_its.nonzero()[0]) == len(is_its) > 0:
            yield HeadBatch(name, rows, pack(model, table, targets, reads))
        elif len(rows):
            own = Reads(reads.heads[rows], reads.keys[rows], reads.candidates.take(rows))
            yield HeadBatch(name, rows, pack(model, table, targets.where(is_its), own))


def _attention(model: Model, table: SequenceTable, fed: Positions) -> AttentionMetadata:
    geometry, owner = model.family.geometry, fed.lists.owner
    if geometry.sees_whole_canvas:
        return _full_attention(table, fed)
    anchors, key_ends = geometry.visible_keys(table.state, fed.rows[owner], fed.values)
    key_lengths = fed.last + 1
    return AttentionMetadata(
        queries=fed.lists,
        positions=anchors,
        key_ends=np.minimum(key_ends, key_lengths[owner]),
        key_lengths=key_lengths,
        key_slots=_leading_slots(table, fed.rows, key_lengths),
        true_positions=fed.values,
        roles=model.noise.roles(table, fed),
    )


def _full_attention(table: SequenceTable, fed: Positions) -> AttentionMetadata:
    state, owner, places = table.state, fed.lists.owner, fed.values
    lengths = state["total_length"][fed.rows]
    if (hidden := table.count_hidden(fed.rows, lengths)).any():
        keys = table.visible(fed.rows, np.zeros_like(lengths), lengths)
        places = fed.values - hidden[owner] * (fed.values >= state["gap_end"][fed.rows][owner])
        lengths, slots = keys.lists.lengths, table.slots[table.cells(keys)]
    else:
        slots = _leading_slots(table, fed.rows, lengths)
    is_transient = bool((state["cache_policy"][fed.rows] == CACHE_POLICIES["none"]).all())
    return AttentionMetadata(
        fed.lists, places, lengths[owner], lengths, slots, fed.values, is_transient=is_transient
    )


def _leading_slots(table: SequenceTable, rows: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    spans = zip(table.state["base"][rows].tolist(), lengths.tolist(), strict=True)
    return np.concatenate([table.slots[base : base + length] for base, length in spans])


def _sampling_batch(
    model: Model, table: SequenceTable, targets: Positions, reads: Reads
) -> SamplingBatch:
    state, owner = table.state.take(targets.rows), targets.lists.owner
    offsets = targets.values - state["answer_start"][owner]
    constrained = state["has_grammar"].nonzero()[0]
    allowed = np.ones((len(constrained), model.vocab_size), bool)
    for mask, row in zip(allowed, targets.rows[constrained].tolist(), strict=True):
        choice = table.choices[row]
        assert choice.grammar is not None
        with table.failing_alone(row):
            mask[:] = choice.grammar.allowed(choice.spec.stop_ids)
    return SamplingBatch(
        settings=state["sampling"].take(owner),
        keys=reads.keys,
        bans_stops=state["bans_first_stop"][owner] & (offsets == 0),
        constrained=targets.lists.starts[constrained],
        allowed=allowed,
        penalties=_penalties(model, table, targets, state),
        candidates=reads.candidates if len(reads.candidates.token_ids) else None,
        renoising=model.noise.renoising(table, targets),
        biases=_biases(table, targets, state),
    )


def _candidates(model: Model, table: SequenceTable, targets: Positions, reads: Reads) -> Candidates:
    return reads.candidates


def _feature_batch(
    model: Model, table: SequenceTable, targets: Positions, reads: Reads
) -> FeatureBatch:
    """A text is its prompt; and the mask and the tail too, where it has one."""
    rows = targets.rows[targets.lists.owner]
    state = table.state.take(rows)
    has_tail = state["answer_end"] < state["total_length"]
    ends = np.where(has_tail, state["gap_start"], state["answer_start"])
    texts = Positions.between(rows, np.zeros_like(ends), ends)
    choices = (table.choices[row] for row in rows.tolist())
    projections = [choice.projection if choice else None for choice in choices]
    return FeatureBatch(
        texts.lists, table.tokens[table.cells(texts)], reads.candidates, projections
    )


# What each head is given, in the order in which they run.
_PACKERS: dict[HeadName, Callable[[Model, SequenceTable, Positions, Reads], Any]] = {
    HeadName.CANDIDATES: _candidates,
    HeadName.FEATURES: _feature_batch,
    HeadName.VOCABULARY: _sampling_batch,  # last: what it notes must not be of a pass that failed
}


def _biases(table: SequenceTable, targets: Positions, state: np.ndarray) -> Penalties | None:
    if not (is_biased := state["has_biases"]).any():
        return None
    each = [table.choices[row].spec.params.logit_bias or {} for row in targets.rows[is_biased]]
    counts, owner = np.zeros(len(state), np.int64), targets.lists.owner
    counts[is_biased] = list(map(len, each))
    token_ids = np.fromiter(chain.from_iterable(each), np.int64)
    costs = -np.fromiter(chain.from_iterable(biases.values() for biases in each), np.float64)
    starts = counts.cumsum() - counts
    return Penalties(starts[owner], counts[owner], token_ids, np.ones_like(costs), costs)


def _penalties(
    model: Model, table: SequenceTable, targets: Positions, state: np.ndarray
) -> Penalties | None:
    repeats = state["repetition_penalty"] != 1
    is_penalised = repeats | (state["presence_penalty"] != 0) | (state["frequency_penalty"] != 0)
    if not is_penalised.any():
        return None
    starts = np.where(repeats, 0, state["answer_start"])
    seen = Positions.between(
        targets.rows, starts, np.where(is_penalised, state["block_end"], starts)
    )
    owner, cells = seen.lists.owner, table.cells(seen)
    tokens, in_prompt = table.tokens[cells], seen.values < state["answer_start"][owner]
    # A diffusion model pads with stop tokens; counting those would forbid it to stop.
    is_counted = ~in_prompt & (table.status[cells] != OPEN) & ~is_stop(model, table, seen, tokens)
    # One sort groups each sequence's tokens. The last bit says whether an occurrence counts.
    keys = np.sort((owner << 32 | tokens << 1 | is_counted)[is_counted | in_prompt])
    if not len(keys):
        return None
    firsts = np.flatnonzero(np.diff(keys >> 1, prepend=-1))
    counts, keys = np.add.reduceat(keys & 1, firsts), keys[firsts]
    owner = keys >> 32
    num_entries = np.bincount(owner, minlength=len(state))
    return Penalties(
        starts=(num_entries.cumsum() - num_entries)[targets.lists.owner],
        counts=num_entries[targets.lists.owner],
        token_ids=(keys & (2**32 - 1)) >> 1,
        factors=state["repetition_penalty"][owner],
        costs=state["frequency_penalty"][owner] * counts
        + state["presence_penalty"][owner] * (counts > 0),
    )
