"""Masked diffusion and its denoiser. An autoregressive model is its case of one-token blocks."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from dfastllm.api.params import SamplingParams
from dfastllm.api.progress import Commit, StepRecord
from dfastllm.engine.decoding import rules
from dfastllm.engine.decoding.canvas import COMMITTED, OPEN, PINNED
from dfastllm.engine.decoding.choice import LOWEST_LOGPROB
from dfastllm.engine.decoding.config import DecodingConfig, resolve_decoding
from dfastllm.engine.decoding.denoiser import (
    Commits,
    Noise,
    Reads,
    TextDenoiser,
    alternatives,
    finalise,
    without_failures,
)
from dfastllm.engine.decoding.spec import RequestSpec
from dfastllm.engine.decoding.table import (
    RUNNING,
    Columns,
    Positions,
    SequenceTable,
    block_at,
    gap_start,
)
from dfastllm.engine.kernels.sampling import random_key, random_scores
from dfastllm.engine.models.geometry import blocks_of
from dfastllm.engine.models.model import Model
from dfastllm.engine.ragged import Ragged
from dfastllm.engine.runner.forward_batch import Candidates, HeadName, Sampled

# What a step's quota means.
QUOTA_IS_EXACT, QUOTA_IS_FLOOR, QUOTA_IS_CAP = range(3)


class MaskNoise(Noise):
    """See `Noise`. Every open position holds the mask token."""

    columns: ClassVar[Columns] = (
        ("threshold", float),  # infinite if it has none
        ("edit_threshold", float),  # infinite if it has none
        ("max_parallel", int),
        ("quota_rule", int),
        ("has_schedule", bool),  # if not, the quota is always 1
        ("left_to_right", bool),
        ("random_order", bool),
        ("defers_stops", bool),
        ("first_goes_alone", bool),  # a block's first token is committed before others are read
        ("block_step", int),
        ("edit_passes", int),  # over the open block, since it had no open position
    )

    def resolve(self, params: SamplingParams, model: Model) -> DecodingConfig:
        """See `Noise`."""
        return resolve_decoding(params, model.family, model.block_length)

    def at_fixed_pace(
        self, params: SamplingParams, model: Model, per_step: float
    ) -> SamplingParams:
        """See `Noise`."""
        if per_step == 1:
            return params.replace(max_parallel_tokens=1)
        return params.replace(steps=max(1, round(params.max_tokens / per_step)))

    def settings(self, spec: RequestSpec) -> dict[str, Any]:
        """See `Noise`."""
        decoding, geometry = spec.decoding, spec.model.family.geometry
        quota_rule = QUOTA_IS_FLOOR
        if decoding.threshold is None:
            quota_rule = QUOTA_IS_EXACT
        elif decoding.steps is not None and decoding.defaults.quota_is_cap:
            quota_rule = QUOTA_IS_CAP
        has_shifted_blocks = geometry.shift and not geometry.sees_whole_canvas
        goes_alone = geometry.shifts_first or (
            has_shifted_blocks and spec.params.mode == "standard"
        )
        return {
            "threshold": _or_never(decoding.threshold),
            "edit_threshold": _or_never(decoding.edit_threshold),
            "max_parallel": decoding.max_parallel_tokens or spec.model.context_length,
            "quota_rule": quota_rule,
            "has_schedule": decoding.steps is not None and decoding.block_length > 1,
            "left_to_right": decoding.order == "left_to_right",
            "random_order": decoding.order in ("random", "origin"),
            "defers_stops": decoding.defer_stops,
            "first_goes_alone": bool(goes_alone),
        }

    def blank(self, model: Model, key: int, length: int) -> int | np.ndarray:
        """See `Noise`."""
        return model.mask_id or 0

    def denoiser(self, model: Model, table: SequenceTable) -> TextDenoiser:
        """See `Noise`."""
        return MaskedDenoiser(model, table)


def _or_never(limit: float | None) -> float:
    return math.inf if limit is None else limit


class MaskedDenoiser:
    """See `Denoiser`. It fills one block at a time, and then opens the next.

    The table's `scratch` holds the scheduled counts: at a block's i-th position, the tokens that
    its schedule has filled after i + 1 steps. They are 0 until the block needs them.
    """

    def __init__(self, model: Model, table: SequenceTable) -> None:
        self._model = model
        self._table = table

    def start(self, rows: np.ndarray) -> None:
        """See `Denoiser`."""
        table, starts = self._table, self._table.state["answer_start"][rows]
        lists, tokens = Ragged.of([table.choices[row].opening for row in rows.tolist()])
        cells = table.cells(Positions.between(rows, starts, ends := starts + lists.lengths))
        table.tokens[cells], table.status[cells] = tokens, COMMITTED
        self._open_blocks(rows, ends)
        table.state["final_end"][rows], table.state["block_step"][rows] = ends, 0

    def select(self, rows: np.ndarray) -> Positions:
        """See `Denoiser`."""
        state = self._table.state.take(rows)
        block = Positions.between(rows, state["block_start"], state["block_end"])
        status = self._table.status[self._table.cells(block)]
        is_open, edits = status == OPEN, np.isfinite(state["edit_threshold"])
        is_target = is_open | (edits[block.lists.owner] & (status != PINNED))
        if (state["left_to_right"] | state["first_goes_alone"]).any():
            most = np.where(
                state["left_to_right"], self._bounds(rows, state)[1], block.lists.lengths
            )
            is_first = blocks_of(state).start(state["block_start"]) == state["block_start"]
            most[state["first_goes_alone"] & is_first & (state["block_step"] == 0)] = 1
            is_target &= block.lists.count_before(is_target) < most[block.lists.owner]
        return block.where(is_target)

    def reads(self, targets: Positions) -> Reads:
        """See `Denoiser`."""
        state, owner = self._table.state.take(targets.rows), targets.lists.owner
        step_keys, is_drawn = np.zeros(len(state), np.int64), state["sampling"]["temperature"] > 0
        seeds = (state[name][is_drawn].tolist() for name in ("key", "step"))
        step_keys[is_drawn] = list(map(random_key, *seeds))
        keys = step_keys[owner] ^ (targets.values - state["answer_start"][owner])
        no_candidates = Candidates(Ragged(np.zeros_like(keys)), keys[:0])
        return Reads(np.full(len(keys), HeadName.VOCABULARY), keys, no_candidates)

    def commit(self, targets: Positions, sampled: Sampled) -> Commits:
        """See `Denoiser`."""
        table = self._table
        targets, sampled = without_failures(self._model, table, targets, sampled)
        rows, state, cells = targets.rows, table.state.take(targets.rows), table.cells(targets)
        is_open = table.status[cells] == OPEN
        if is_open.all():
            chosen = self._choose(state, targets, sampled)
        else:
            is_sure = sampled.confidence > state["edit_threshold"][targets.lists.owner]
            chosen = is_sure & (sampled.token_ids != table.tokens[cells])
            chosen[is_open] = self._choose(state, targets.where(is_open), sampled.take(is_open))
        written, sampled, cells = targets.where(chosen), sampled.take(chosen), cells[chosen]
        table.tokens[cells], table.status[cells] = sampled.token_ids, COMMITTED
        table.state["num_open"][rows] -= targets.lists.count(chosen & is_open)
        self._end_step(rows, was_full=state["num_open"] == 0, wrote=written.lists.lengths > 0)
        if state["has_grammar"].any():
            written, sampled = self._commit_forced(written, sampled)
        return self._commits(written, sampled)

    def replay(self, row: int, records: Sequence[StepRecord]) -> None:
        """See `Denoiser`. All tokens are written at once, and only the last step is ended."""
        table, rows = self._table, np.array([row])
        state, cells = table.state[row], table.span(row)
        answer = slice(cells.start + state["answer_start"], cells.start + state["answer_end"])
        filled_at: dict[int, int] = {}  # the step that first wrote each offset
        for step, record in enumerate(records):
            for commit in record.commits:
                filled_at.setdefault(commit.offset, step)
        tokens = {c.offset: c.token_id for record in records for c in record.commits}
        table.tokens[answer][list(tokens)] = list(tokens.values())
        table.status[answer][list(tokens)] = COMMITTED

        self._open_blocks(rows, state["answer_start"] + np.array([max(tokens)]))
        first_offset, last_step = state["block_start"] - state["answer_start"], len(records) - 1
        steps = [step for offset, step in filled_at.items() if offset >= first_offset]
        state["step"], state["block_step"] = last_step, last_step - min(steps)
        state["edit_passes"] = max(0, last_step - max(steps) - 1)
        was_full, wrote = np.array([[last_step > max(steps)], [bool(records[-1].commits)]])
        self._end_step(rows, was_full=was_full, wrote=wrote)

    def _commits(self, written: Positions, sampled: Sampled) -> Commits:
        state, lists = self._table.state.take(written.rows), written.lists

        def each() -> Iterator[list[Commit]]:  # it runs later, beside the next pass
            offsets = written.values - state["answer_start"][lists.owner]
            columns = offsets, sampled.token_ids, np.maximum(sampled.logprobs, LOWEST_LOGPROB)
            counts = state["sampling"]["num_top"][lists.owner]
            tops = alternatives(sampled, counts, self._model.tokenizer.size)
            fields = zip(*(column.tolist() for column in columns), tops, strict=False)
            yield from lists.split(list(map(Commit._make, fields)))

        return Commits(written.rows, state, each())

    def _choose(self, state: np.ndarray, targets: Positions, sampled: Sampled) -> np.ndarray:
        """Return which of some open positions to fill."""
        lists, scores = targets.lists, sampled.scores.copy()
        for number in state["random_order"].nonzero()[0].tolist():
            key = random_key(int(state["key"][number]), int(state["step"][number]))
            scores[lists.span(number)] = random_scores(key, lists.lengths[number])
        is_deferred = state["defers_stops"][lists.owner] & self._model.is_stop[sampled.token_ids]
        bounds = self._bounds(targets.rows, state)
        chosen = rules.choose(state, lists, bounds, sampled.confidence, scores, is_deferred)
        if state["has_grammar"].any():
            self._hold_to_grammars(state, targets, sampled.token_ids, chosen)
        return chosen

    def _hold_to_grammars(
        self, state: np.ndarray, targets: Positions, token_ids: np.ndarray, chosen: np.ndarray
    ) -> None:
        """The first token was drawn under the grammar's mask. The rest of the run is a draft."""
        run_lengths = np.maximum(1, targets.lists.count_leading(chosen))
        for number in state["has_grammar"].nonzero()[0].tolist():
            row, span = int(targets.rows[number]), targets.lists.span(number)
            choice, draft = self._table.choices[row], token_ids[span][: run_lengths[number]]
            assert choice.grammar is not None
            with self._table.failing_alone(row):
                count = choice.grammar.count_valid(draft.tolist(), choice.spec.stop_ids)
                chosen[span] = targets.lists.index[span] < max(1, count)

    def _commit_forced(self, written: Positions, sampled: Sampled) -> tuple[Positions, Sampled]:
        """Add to a step the text that grammars now force, such as a JSON key."""
        table, rows, forced = self._table, written.rows, list[int]()
        state, counts = table.state.take(rows), np.zeros(len(rows), np.int64)
        for number in np.flatnonzero(state["has_grammar"] & (state["ending"] == RUNNING)).tolist():
            grammar = table.choices[rows[number]].grammar
            assert grammar is not None
            with table.failing_alone(rows[number]):
                tokens = grammar.forced()[: state["max_end"][number] - state["final_end"][number]]
                counts[number], forced = len(tokens), forced + tokens
        if not forced:
            return written, sampled
        added = Positions.between(rows, state["final_end"], state["final_end"] + counts)
        table.tokens[table.cells(added)], table.status[table.cells(added)] = forced, COMMITTED
        moved, ends = rows[counts > 0], (state["final_end"] + counts)[counts > 0]
        table.state["num_open"][moved] = np.maximum(0, table.state["block_end"][moved] - ends)
        self._leave_closed_blocks(moved[table.state["num_open"][moved] == 0])
        finalise(self._model, table, moved, table.state["block_end"][moved])

        order = np.concatenate([written.lists.owner, added.lists.owner]).argsort(kind="stable")
        values = np.concatenate([written.values, added.values])[order]
        parts = [sampled, Sampled.certain(np.array(forced), sampled.top.shape[2])]
        merged = Sampled.merge(parts, np.split(order.argsort(), [len(written.values)]))
        return Positions(rows, Ragged(written.lists.lengths + counts), values), merged

    def _bounds(self, rows: np.ndarray, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the fewest and the most tokens that each sequence commits in this step."""
        size, rule = state["block_end"] - state["block_start"], state["quota_rule"]
        step = np.minimum(state["block_step"], size - 1)
        filled, quota = step + 1, np.ones_like(step)
        if (scheduled := state["has_schedule"]).any():
            cells, scheduled_counts = (
                state["base"] + state["block_start"] + step,
                self._table.scratch,
            )
            for row in rows[scheduled & (scheduled_counts[cells] == 0)].tolist():
                self._schedule_block(row)
            filled = np.where(scheduled, scheduled_counts[cells], filled)
            quota = np.where(scheduled, filled - scheduled_counts[cells - 1] * (step > 0), quota)
        limit = np.where(rule == QUOTA_IS_EXACT, quota, state["num_open"])
        if (is_cap := rule == QUOTA_IS_CAP).any():
            limit = np.where(is_cap, np.maximum(1, filled - (size - state["num_open"])), limit)
            quota = np.where(is_cap, 1, quota)
        return quota, np.minimum(limit, state["max_parallel"])

    def _schedule_block(self, row: int) -> None:
        table, state = self._table, self._table.state[row]
        base, start, end = int(state["base"]), int(state["block_start"]), int(state["block_end"])
        filled = table.scratch[base + start : base + end]
        filled[:] = np.arange(len(filled)) + 1  # for the rest of this pass, if it fails
        with table.failing_alone(row):
            filled[:] = table.choices[row].spec.canvas.scheduled_counts(
                start, end, int(state["key"])
            )

    def _end_step(self, rows: np.ndarray, *, was_full: np.ndarray, wrote: np.ndarray) -> None:
        """Count a step, move on from the blocks that it closed, and find what is now final."""
        state = self._table.state
        state["step"][rows] += 1
        state["block_step"][rows] += 1
        is_closed = state["num_open"][rows] == 0
        if (edits := np.isfinite(state["edit_threshold"][rows])).any():
            state["edit_passes"][rows] += was_full
            has_no_pass_left = (
                state["edit_passes"][rows] >= self._model.family.defaults.max_edit_passes
            )
            is_closed = np.where(edits, was_full & (~wrote | has_no_pass_left), is_closed)
        self._leave_closed_blocks(rows[is_closed])
        # A token that may still be edited is not final.
        settled = np.where(edits, state["block_start"][rows], state["block_end"][rows])
        is_running = state["ending"][rows] == RUNNING
        finalise(self._model, self._table, rows[is_running], settled[is_running])

    def _leave_closed_blocks(self, closed: np.ndarray) -> None:
        state = self._table.state
        while len(closed):  # again only past a block that a grammar has filled
            is_last = state["block_end"][closed] == state["answer_end"][closed]
            state["block_start"][closed[is_last]] = state["answer_end"][closed[is_last]]
            closed = closed[~is_last]
            self._open_blocks(closed, state["block_end"][closed])
            closed = closed[state["num_open"][closed] == 0]

    def _open_blocks(self, rows: np.ndarray, positions: np.ndarray) -> None:
        table, state = self._table, self._table.state
        own = state.take(rows)
        starts, ends = block_at(own, positions)
        block = Positions.between(rows, starts, ends)
        state["block_start"][rows], state["block_end"][rows] = starts, ends
        state["num_open"][rows] = block.lists.count(table.status[table.cells(block)] == OPEN)
        state["gap_start"][rows], state["edit_passes"][rows] = gap_start(own, ends), 0
        # A step that has written into the block counts as its first, as it does in a replay.
        state["block_step"][rows] = state["num_open"][rows] < ends - starts
