"""Uniform noise and its denoiser, as in DiffusionGemma. There is no mask: any token may be noise.

Each step predicts a whole block, keeps the draws that are surest, and turns the rest to new noise.
Nothing is committed until the block has settled. Under a grammar, a sequence is instead filled from
the left by the masked denoiser's rule, with noise in place of masks.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np

from dfastllm.api.params import SamplingParams
from dfastllm.api.progress import StepRecord
from dfastllm.engine.decoding.canvas import COMMITTED, OPEN
from dfastllm.engine.decoding.config import DecodingConfig, refuse
from dfastllm.engine.decoding.denoiser import Commits, TextDenoiser, finalise, without_failures
from dfastllm.engine.decoding.masked import MaskedDenoiser, MaskNoise
from dfastllm.engine.decoding.spec import RequestSpec
from dfastllm.engine.decoding.table import RUNNING, Positions, SequenceTable
from dfastllm.engine.decoding.text.thought import ThinkingMatcher
from dfastllm.engine.kernels.attention import (
    CAUSAL_ROLE,
    CONDITIONED_ROLE,
    GIVEN_ROLE,
    UNCONDITIONED_ROLE,
)
from dfastllm.engine.kernels.sampling import noise
from dfastllm.engine.models.catalog import Family
from dfastllm.engine.models.geometry import blocks_of
from dfastllm.engine.models.model import Model
from dfastllm.engine.runner.forward_batch import Renoising, Sampled
from dfastllm.errors import ModelLoadError
from dfastllm.settings import DFastLLMConfig

_NARROWED_CANVAS_STEP = 4
_LABEL_CANVAS = 16  # as in vLLM
_MOST_STEPS = 256  # a block that never settles takes them all, however short it is
_ONLY_FROM_THE_LEFT = ("confidence_threshold", "max_parallel_tokens")


@dataclass(frozen=True)
class UniformNoise(MaskNoise):
    """See `Noise`. The fields are the makers' sampler, as its generation config names them."""

    max_denoising_steps: int = 48
    t_min: float = 0.4
    t_max: float = 0.8
    entropy_bound: float = 0.1
    confidence_threshold: float = 0.005
    stability_threshold: int = 1

    columns = (
        *MaskNoise.columns,
        ("is_renoised", bool),  # it takes steps of uniform diffusion, and not the masked rule's
        ("max_block_steps", int),
        ("stable_steps", int),  # those since its likeliest tokens last changed
    )
    has_mask = False
    is_random = True
    has_own_sampler = True
    pads_with_stop_tokens = True

    @classmethod
    def load(cls, family: Family, generation: Mapping[str, Any], config: DFastLLMConfig) -> Self:
        """See `Noise`. A missing field has the makers' default."""
        if config.speculative_depth:
            raise ModelLoadError(f"--speculative-depth does not apply to {family.name}")
        sampler = generation.get("sampler_config") or {}
        if (kind := sampler.get("_cls_name")) and not kind.startswith("EntropyBound"):
            raise ModelLoadError(f"its sampler is {kind}, and only the entropy-bound one is run")
        given, names = {**generation, **sampler}, [field.name for field in fields(cls)]
        return cls(**{name: given[name] for name in names if given.get(name) is not None})

    def resolve(self, params: SamplingParams, model: Model) -> DecodingConfig:
        """See `Noise`. Its sampler has no schedule of commits, and is trained on whole blocks."""
        steps, name, canvas = params.steps_per_block, model.family.name, model.block_length
        decoding = super().resolve(params.model_copy(update={"steps_per_block": None}), model)
        sampler = f"does not apply to {name}, whose sampler revises a whole block in each pass"
        refuse(params, ("steps", "remasking"), f"{sampler}: steps_per_block limits those passes")
        refuse(params, () if params.grammar_field else _ONLY_FROM_THE_LEFT, sampler)
        if (steps or 0) > _MOST_STEPS:
            refuse(params, ["steps_per_block"], f"cannot exceed {_MOST_STEPS} on this model")
        if canvas and (params.block_length or 0) > canvas:
            refuse(params, ["block_length"], f"cannot exceed this model's canvas of {canvas}")
        length_step = decoding.block_length
        if params.one_of:
            length_step = min(length_step, _LABEL_CANVAS)
        elif params.mode != "standard":
            length_step = min(length_step, _NARROWED_CANVAS_STEP)
        return replace(decoding, steps_per_block=steps, length_step=length_step, defer_stops=False)

    def at_fixed_pace(
        self, params: SamplingParams, model: Model, per_step: float
    ) -> SamplingParams:
        """See `Noise`. Trained weights may settle sooner."""
        width = min(params.max_tokens, model.block_length or 1)
        return params.replace(steps_per_block=max(1, round(width / per_step)))

    def settings(self, spec: RequestSpec) -> dict[str, Any]:
        """See `Noise`."""
        own = {"max_block_steps": spec.decoding.steps_per_block or self.max_denoising_steps}
        is_free = spec.grammar is None or isinstance(spec.grammar, ThinkingMatcher)
        if is_free and not spec.is_question:
            own |= {"is_renoised": True, "left_to_right": False}
        return super().settings(spec) | own

    def blank(self, model: Model, key: int, length: int) -> np.ndarray:
        """See `Noise`."""
        return noise(key, 0, length, model.vocab_size)

    def denoiser(self, model: Model, table: SequenceTable) -> TextDenoiser:
        """See `Noise`."""
        return UniformDenoiser(model, table, self)

    def roles(self, table: SequenceTable, fed: Positions) -> np.ndarray:
        """See `Noise`."""
        state, owner = table.state.take(fed.rows), fed.lists.owner
        is_causal = fed.values < blocks_of(state).start(state["block_start"])[owner]
        is_conditioned = state["is_renoised"] & (state["block_step"] > 0)
        roles = np.where(table.status[table.cells(fed)] == OPEN, CONDITIONED_ROLE, GIVEN_ROLE)
        roles = np.where(is_conditioned[owner], roles, UNCONDITIONED_ROLE)
        return np.where(is_causal, CAUSAL_ROLE, roles)

    def renoising(self, table: SequenceTable, targets: Positions) -> Renoising:
        """See `Noise`."""
        state = table.state.take(targets.rows)
        left = 1 - state["block_step"] / state["max_block_steps"]
        temperatures = (self.t_min + (self.t_max - self.t_min) * left) * state["is_renoised"]
        return Renoising(temperatures[targets.lists.owner], table.slots[table.cells(targets)])

    def forget_signals(self, table: SequenceTable, rows: np.ndarray) -> None:
        """See `Noise`. Their blocks start again, with the same draws."""
        table.state["block_step"][rows[table.state["is_renoised"][rows]]] = 0


class UniformDenoiser(MaskedDenoiser):
    """See `Denoiser`. A row's `step` counts from its block's offset, so a block can be redone.

    The table's `scratch` holds each position's argmax of the previous step.
    """

    def __init__(self, model: Model, table: SequenceTable, schedule: UniformNoise) -> None:
        super().__init__(model, table)
        self._schedule = schedule

    def select(self, rows: np.ndarray) -> Positions:
        """See `Denoiser`. A row that has been out of the cache has lost its self-conditioning."""
        state, targets = self._table.state, super().select(rows)
        is_fresh = (state["block_step"][rows] == 0) | state["is_prefilling"][rows]
        fresh, _ = targets.take(np.flatnonzero(state["is_renoised"][rows] & is_fresh))
        offsets = (state["block_start"] - state["answer_start"])[fresh.rows]
        state["block_step"][fresh.rows], state["step"][fresh.rows] = 0, offsets << 32
        self._table.tokens[self._table.cells(fresh)] = self._noise(fresh)
        # The log lacks a thought's number of steps, so the answer's draws go by position.
        is_held = state["has_grammar"][rows] & ~state["is_renoised"][rows]
        state["step"][rows[is_held]] = targets.values[targets.lists.starts[is_held]]
        return targets

    def commit(self, targets: Positions, sampled: Sampled) -> Commits:
        """See `Denoiser`."""
        is_renoised = self._table.state["is_renoised"][targets.rows]
        renoised, items = targets.take(np.flatnonzero(is_renoised))
        commits = self._renoise(renoised, sampled.take(items))
        if is_renoised.all():
            return commits
        others, items = targets.take(np.flatnonzero(~is_renoised))
        return Commits.join([commits, super().commit(others, sampled.take(items))])

    def replay(self, row: int, records: Sequence[StepRecord]) -> None:
        """See `Denoiser`. The steps of a block that had not settled are done again."""
        state, thought = self._table.state[row], self._table.choices[row].spec.thought
        tokens = [commit.token_id for record in records for commit in record.commits]
        if state["has_grammar"] and thought and thought.close_id in tokens:
            state["is_renoised"], state["left_to_right"] = False, True
        if tokens:
            last = max(number for number, record in enumerate(records) if record.commits)
            super().replay(row, records[: last + 1])

    def _renoise(self, targets: Positions, sampled: Sampled) -> Commits:
        table, schedule = self._table, self._schedule
        targets, sampled = without_failures(self._model, table, targets, sampled)
        rows, lists, cells, state = targets.rows, targets.lists, table.cells(targets), table.state
        best, entropy, order = sampled.token_ids, sampled.scores, lists.argsort(sampled.scores)
        before = entropy[order].cumsum() - entropy[order]
        is_kept = np.empty(len(cells), bool)
        is_kept[order] = before - before[lists.starts[lists.owner]] <= schedule.entropy_bound

        previous_argmax = table.scratch
        is_same = (lists.count(best != previous_argmax[cells]) == 0) & (
            state["block_step"][rows] > 0
        )
        state["stable_steps"][rows] = (state["stable_steps"][rows] + 1) * is_same
        state["block_step"][rows] += 1
        state["step"][rows] += 1
        mean_entropy = np.bincount(lists.owner, entropy, len(rows)) / lists.lengths
        is_settled = state["stable_steps"][rows] >= schedule.stability_threshold
        is_settled &= mean_entropy < schedule.confidence_threshold
        is_settled |= state["block_step"][rows] >= state["max_block_steps"][rows]
        previous_argmax[cells] = best
        table.tokens[cells] = np.where(is_kept, sampled.draws, self._noise(targets))

        chosen = is_settled[lists.owner] & self._through_thought(targets, best, is_settled)
        table.tokens[cells[chosen]], table.status[cells[chosen]] = best[chosen], COMMITTED
        state["num_open"][rows] -= lists.count(chosen)
        self._leave_closed_blocks(rows[state["num_open"][rows] == 0])
        settled = rows[is_settled & (state["ending"][rows] == RUNNING)]
        finalise(self._model, table, settled, state["block_end"][settled])
        shown = np.where(is_kept, best, -1)
        previews = {
            int(rows[n]): shown[lists.span(n)] for n in np.flatnonzero(~is_settled).tolist()
        }
        return self._commits(targets.where(chosen), sampled.take(chosen))._replace(
            previews=previews
        )

    def _through_thought(
        self, targets: Positions, best: np.ndarray, is_settled: np.ndarray
    ) -> np.ndarray:
        """Return which tokens to keep: under a grammar, none past the end of the thought.

        A model that ends its turn inside the thought still owes the answer, so any special token
        there is turned into the thought's end.
        """
        table, lists, is_kept = self._table, targets.lists, np.ones(len(best), bool)
        has_grammar = table.state["has_grammar"][targets.rows]
        for number in np.flatnonzero(is_settled & has_grammar).tolist():
            row, span = targets.rows[number], lists.span(number)
            thought = table.choices[row].spec.thought
            if thought is None:
                continue
            enders = [*self._model.tokenizer.special_ids - {thought.open_id}, thought.close_id]
            if len(ends := np.flatnonzero(np.isin(best[span], enders))):
                best[span][ends[0]] = thought.close_id
                is_kept[span] = lists.index[span] <= ends[0]
                state, dropped = table.state[row], targets.values[span][ends[0] + 1 :]
                state["is_renoised"], state["left_to_right"] = False, True
                # As a resumed sequence would find them.
                blank = noise(int(state["key"]), 0, state["total_length"], self._model.vocab_size)
                table.tokens[state["base"] + dropped] = blank[dropped]
        return is_kept

    def _noise(self, positions: Positions) -> np.ndarray:
        state, vocab = self._table.state.take(positions.rows), self._model.vocab_size
        each = zip(
            state["key"].tolist(), state["step"].tolist(), positions.lists.lengths, strict=True
        )
        return np.concatenate([np.zeros(0, np.int32), *(noise(*own, vocab) for own in each)])
