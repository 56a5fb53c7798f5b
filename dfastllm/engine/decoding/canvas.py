"""The positions of a request's sequence: which are open, which pinned, and how they form blocks."""

from collections.abc import Sequence

import numpy as np

from dfastllm.api.validation import invalid, prompt_too_long
from dfastllm.engine.decoding import rules
from dfastllm.engine.decoding.config import DecodingConfig
from dfastllm.engine.models.model import Model

# What a position holds. Its token cannot tell: a prompt may hold the mask token itself.
PINNED, OPEN, COMMITTED = range(3)


class Canvas:
    """Prompt, answer, tail. An offset counts from the answer's start, a position from the prompt's.

    The prompt and the tail are pinned, and the answer is open.

    Attributes:
        prompt_ids: What precedes the answer.
        tail_ids: What follows it: a suffix and an encoder's separator.
        thought_prefix_length: How many of the last of `prompt_ids` are an empty thought that
            lies in the first block.
        shared_blocks: The units in which a prompt's keys and values can be shared.
        shared_length: The leading positions that all choices share, and that other requests can.
        blocks: The blocks, which are finished from left to right.
        sub_block_length: A block is filled in pieces of this size.
        max_tokens: The request's limit, lowered to what the context allows.
        length: Positions in the answer; above `max_tokens` where the family rounds up.
        total_length: Positions in the whole sequence.
        spreads_steps: A fixed schedule takes just its steps, where the makers give every block the
            same number. It is for `dfastllm bench`.
    """

    spreads_steps = False

    def __init__(
        self,
        model: Model,
        decoding: DecodingConfig,
        prompt_ids: Sequence[int],
        tail_ids: Sequence[int],
        max_tokens: int,
        *,
        min_tokens: int = 1,
        thought_prefix_length: int = 0,
    ) -> None:
        """Make room for `max_tokens`, or for what the context leaves if `min_tokens` fit."""
        context_length, geometry = model.context_length, model.family.geometry
        self.prompt_ids = prompt_ids
        self.tail_ids = tail_ids
        self.thought_prefix_length = thought_prefix_length
        self._decoding = decoding
        self._requested_tokens = max_tokens
        self._on_fixed_grid = geometry.has_fixed_grid
        start, size = len(prompt_ids), decoding.block_length
        self.blocks = geometry.blocks(start - thought_prefix_length, size)
        self.shared_blocks = geometry.shared_blocks(self.blocks)
        is_cached = decoding.cache != "none"
        self.shared_length = geometry.shared_length(start, self.blocks) if is_cached else 0
        self.sub_block_length = min(size, decoding.defaults.sub_block_length or size)

        limit, end = context_length - len(tail_ids), start + max_tokens
        if self._on_fixed_grid:
            if size > context_length:
                raise invalid("block_length", size, f"cannot exceed the context, {context_length}")
            limit, end = self.blocks.start(limit), self.blocks.end(end - 1)
        end += (start - thought_prefix_length - end) % decoding.length_step
        self.length: int = min(end, limit) - start
        self.max_tokens = min(max_tokens, self.length)
        self.total_length = start + self.length + len(tail_ids)
        if self.length < 1:
            rounding = f", in whole blocks of {size}" if self._on_fixed_grid else ""
            raise prompt_too_long(
                f"it has {start + len(tail_ids)} tokens, which leaves no room for an "
                f"answer in the model's context of {context_length}{rounding}: shorten it"
                f"{model.longer_context_advice}",
                start + len(tail_ids),
            )
        if self.length < min_tokens:
            raise prompt_too_long(
                f"it has {start + len(tail_ids)} tokens and what follows it takes {min_tokens}, "
                f"which does not fit the model's context of {context_length}: shorten one of them"
                f"{model.longer_context_advice}",
                start,
            )

    def scheduled_counts(self, start: int, end: int, random_key: int) -> np.ndarray:
        """Return how many of a block's positions a fixed schedule has filled after each step.

        There is an entry for each position, since a step fills at least one.
        """
        first = len(self.prompt_ids)
        quotas = self._quotas(range(start - first, end - first), random_key)
        return np.cumsum((quotas + quotas[-1:] * (end - start))[: end - start])

    def _quotas(self, block: range, random_key: int) -> tuple[int, ...]:
        decoding = self._decoding
        size, steps, schedule = len(block), decoding.steps, decoding.defaults.schedule
        if steps is None or size == 1:
            return (1,)
        if self.spreads_steps:
            due = [round(steps * n / self._requested_tokens) for n in (block.start, block.stop)]
            return rules.even(size, max(1, due[1] - due[0]))
        num_blocks = -(-self.length // decoding.block_length)
        if decoding.steps_per_block:
            size = self.sub_block_length if self._on_fixed_grid else size
            steps = decoding.steps_per_block * self.sub_block_length // decoding.block_length
            steps = max(1, steps)
        elif self._on_fixed_grid:
            # The makers set the steps of a whole block, however much of it the prompt fills.
            size = self.sub_block_length
            steps = max(1, round(steps * size / self._requested_tokens))
        elif schedule == "linear":
            steps = -(-steps // num_blocks)
        else:
            index = block.start // decoding.block_length
            steps = rules.share_of_steps(steps, block, index, num_blocks, self.length)

        if decoding.order == "origin":
            return rules.origin(size, steps, np.random.default_rng([random_key, block.start]))
        if schedule == "linear":
            return rules.linear(size, steps)
        if schedule == "dream" and decoding.threshold is None:
            return rules.dream(size, steps)
        return rules.even(size, steps)
