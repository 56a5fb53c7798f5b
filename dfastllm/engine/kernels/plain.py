"""The plain kernel: one call for each sequence. It runs on any device and in any dtype."""

import math
from collections.abc import Sequence

import torch
from torch.nn.functional import scaled_dot_product_attention

from dfastllm.engine.kernels.segments import Segment


class PlainAttention:
    """See `Kernel`."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        self._segments = segments
        self._lengths = [len(segment.fed) for segment in segments]
        self._device = device
        self._masks: dict[int | None, list[torch.Tensor | None]] = {}

    def __call__(
        self,
        query: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        scale: float | None,
        window: int | None,
    ) -> torch.Tensor:
        """See `Kernel`."""
        if window not in self._masks:
            self._masks[window] = [self._mask(s, window, query.dtype) for s in self._segments]
        num_tokens, _, dim = query.shape
        num_kv_heads = keys.shape[1]
        group = query.shape[1] // num_kv_heads
        # The heads that share keys become extra rows, [1, kv heads, tokens * group, dim], so
        # that the keys are read once.
        rows = query.view(num_tokens, num_kv_heads, group, dim).transpose(0, 1)
        parts = rows.reshape(1, num_kv_heads, -1, dim).split([n * group for n in self._lengths], 2)
        keys, values = keys.transpose(0, 1)[None], values.transpose(0, 1)[None]
        outputs = [
            scaled_dot_product_attention(
                part,
                keys.narrow(2, segment.extent.start, segment.visible),
                values.narrow(2, segment.extent.start, segment.visible),
                attn_mask=mask if mask is None or group == 1 else mask.repeat_interleave(group, 0),
                scale=scale,
            )
            for segment, part, mask in zip(self._segments, parts, self._masks[window], strict=True)
        ]
        joined = torch.cat(outputs, dim=2).view(num_kv_heads, num_tokens, group, dim)
        return joined.transpose(0, 1).reshape(query.shape)

    def _mask(
        self, segment: Segment, window: int | None, dtype: torch.dtype
    ) -> torch.Tensor | None:
        grid, fed = segment.grid, segment.fed
        spans_blocks = grid is not None and grid.block_end(fed.start) < segment.visible
        if not spans_blocks and (window is None or segment.visible <= window):
            return None
        rows = torch.arange(fed.start, fed.stop, device=self._device)[:, None]
        columns = torch.arange(segment.visible, device=self._device)
        if grid is not None:
            hidden = (columns + grid.offset) // grid.size > (rows + grid.offset) // grid.size
        else:
            assert window is not None
            hidden = (columns - rows).abs() >= window
        return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -math.inf)
