"""The attention function that stock models call. It keeps packed sequences apart."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from dfastllm.engine.attention.kv_pool import Extent, KVPool

IMPLEMENTATION = "dfastllm_packed"


@dataclass(frozen=True, slots=True)
class Grid:
    """Block-causal attention: i sees j unless j is in a later block. Size 1 is causal."""

    size: int
    offset: int = 0

    def block_start(self, position: int) -> int:
        """Return the first position of the block that holds `position`."""
        return max(0, position - (position + self.offset) % self.size)

    def block_end(self, position: int) -> int:
        """Return the position just past the block that holds `position`."""
        return position - (position + self.offset) % self.size + self.size


@dataclass(frozen=True, slots=True)
class Segment:
    """One sequence's part in a pass.

    Attributes:
        fed: The positions that are computed.
        visible: They attend to the positions before this one.
        grid: None for full attention.
        extent: Takes the fed keys and values, and holds the rest. None if all are fed.
    """

    fed: range
    visible: int
    grid: Grid | None
    extent: Extent | None


class PackedBatch:
    """The layout of one pass, shared by all its layers."""

    def __init__(self, segments: Sequence[Segment], pool: KVPool, device: torch.device) -> None:
        self._segments = segments
        self._lengths = [len(segment.fed) for segment in segments]
        self._pool = pool
        self._device = device
        self._masks: dict[int | None, list[torch.Tensor | None]] = {}

        self.positions = np.concatenate([np.arange(s.fed.start, s.fed.stop) for s in segments])
        starts = np.repeat([s.extent.start if s.extent else -1 for s in segments], self._lengths)
        stored = np.flatnonzero(starts >= 0)
        self._slots = torch.as_tensor((starts + self.positions)[stored], device=device)
        self._stored_rows = (
            slice(None) if len(stored) == len(starts) else torch.as_tensor(stored, device=device)
        )

    def attend(
        self,
        layer: int,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scale: float | None,
        window: int | None,
    ) -> torch.Tensor:
        """Store, then attend: [1, heads, tokens, dim] -> [1, tokens, heads, dim]."""
        pool_keys, pool_values = self._pool.layers[layer]
        if len(self._slots):
            pool_keys.index_copy_(0, self._slots, key[0].transpose(0, 1)[self._stored_rows])
            pool_values.index_copy_(0, self._slots, value[0].transpose(0, 1)[self._stored_rows])
        pooled = pool_keys.transpose(0, 1)[None], pool_values.transpose(0, 1)[None]
        if window not in self._masks:
            self._masks[window] = [self._mask(segment, window) for segment in self._segments]

        outputs = []
        row = 0
        for segment, queries, mask in zip(
            self._segments, query.split(self._lengths, dim=2), self._masks[window], strict=True
        ):
            (keys, values), start = (
                (pooled, segment.extent.start) if segment.extent else ((key, value), row)
            )
            output = scaled_dot_product_attention(
                queries,
                keys.narrow(2, start, segment.visible),
                values.narrow(2, start, segment.visible),
                attn_mask=mask,
                scale=scale,
                enable_gqa=True,
            )
            outputs.append(output.transpose(1, 2))
            row += len(segment.fed)
        return torch.cat(outputs, dim=1)

    def _mask(self, segment: Segment, window: int | None) -> torch.Tensor | None:
        grid, fed = segment.grid, segment.fed
        spans_blocks = grid is not None and grid.block_end(fed.start) < segment.visible
        if not spans_blocks and (window is None or segment.visible <= window):
            return None
        rows = torch.arange(fed.start, fed.stop, device=self._device)[:, None]
        columns = torch.arange(segment.visible, device=self._device)
        if grid is not None:
            return (columns + grid.offset) // grid.size <= (rows + grid.offset) // grid.size
        assert window is not None  # only encoders have local layers, and they have no grid
        return (columns > rows - window) & (columns < rows + window)


def _packed_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    packed_batch: PackedBatch,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    return packed_batch.attend(module.layer_idx, query, key, value, scaling, sliding_window), None


AttentionInterface.register(IMPLEMENTATION, _packed_attention)
