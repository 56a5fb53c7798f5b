"""Where a request's answer lies in its sequence, and how it is cut into blocks."""

from collections.abc import Sequence

import numpy as np

from dfastllm.engine.decoding import schedules
from dfastllm.engine.decoding.config import DecodingConfig
from dfastllm.engine.kernels.segments import BlockMask
from dfastllm.engine.models.family import Attention
from dfastllm.errors import ValidationError


class Canvas:
    """Prompt, answer, tail. An offset counts from the answer's start, a position from the prompt's.

    Attributes:
        prompt_ids: What precedes the answer.
        tail_ids: What follows it: a suffix and an encoder's separator.
        grid: The attention pattern; None for full attention.
        max_tokens: The request's limit, lowered to what the context allows.
        length: Positions in the answer; above `max_tokens` where a grid rounds up.
    """

    def __init__(
        self,
        prompt_ids: Sequence[int],
        tail_ids: Sequence[int],
        max_tokens: int,
        context_length: int,
        attention: Attention,
        decoding: DecodingConfig,
    ) -> None:
        self.prompt_ids = prompt_ids
        self.tail_ids = tail_ids
        self._decoding = decoding
        self._requested_tokens = max_tokens
        self._on_fixed_grid = attention is Attention.GRID
        start, size = len(prompt_ids), decoding.block_length
        blocks = BlockMask(size, 0 if self._on_fixed_grid else -start % size)
        self._blocks = blocks
        self.grid = None if attention is Attention.FULL else blocks

        limit, end = context_length - len(tail_ids), start + max_tokens
        if self._on_fixed_grid:
            limit, end = blocks.block_start(limit), blocks.block_end(end - 1)
        self.length = min(end, limit) - start
        self.max_tokens = min(max_tokens, self.length)
        if self.length < 1:
            rounding = f", in whole blocks of {size}" if self._on_fixed_grid else ""
            raise ValidationError(
                f"the prompt has {start + len(tail_ids)} tokens, which leaves no room for an "
                f"answer in the model's context of {context_length}{rounding}: shorten it",
                field="prompt",
                value=start + len(tail_ids),
            )

    @property
    def total_length(self) -> int:
        """Positions in the whole sequence."""
        return len(self.prompt_ids) + self.length + len(self.tail_ids)

    def block_at(self, offset: int) -> range:
        """Return the offsets of the block, or sub-block, that starts at `offset`."""
        start = len(self.prompt_ids)
        end = self._blocks.block_end(start + offset)
        if sub_block := self._decoding.defaults.sub_block_length:
            inside = BlockMask(sub_block, -self._blocks.block_start(start + offset) % sub_block)
            end = min(end, inside.block_end(start + offset))
        return range(offset, min(end - start, self.length))

    def quotas(self, block: range, random_key: int) -> tuple[int, ...]:
        """Return how many tokens each pass over a block commits. The last entry repeats."""
        decoding = self._decoding
        size, steps, schedule = len(block), decoding.steps, decoding.defaults.schedule
        if steps is None or size == 1:
            return (1,)
        num_blocks = -(-self.length // decoding.block_length)
        if self._on_fixed_grid:
            # The makers set the steps of a whole block, however much of it the prompt fills.
            size = min(decoding.block_length, decoding.defaults.sub_block_length or 2**31)
            steps = max(1, round(steps * size / self._requested_tokens))
        elif schedule == "linear":
            steps = -(-steps // num_blocks)
        else:
            index = block.start // decoding.block_length
            steps = schedules.share_of_steps(steps, block, index, num_blocks, self.length)

        if decoding.order == "origin":
            return schedules.origin(size, steps, np.random.default_rng([random_key, block.start]))
        if schedule == "linear":
            return schedules.linear(size, steps)
        if schedule == "dream" and decoding.threshold is None:
            return schedules.dream(size, steps)
        return schedules.even(size, steps)
