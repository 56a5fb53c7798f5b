"""The fused kernel: all sequences in one call. It needs CUDA and a 16-bit dtype."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.attention.varlen import varlen_attn

from dfastllm.engine.kernels.segments import Segment
from dfastllm.engine.transfer import upload

_FULL, _CAUSAL = (-1, -1), (-1, 0)


class _Span(NamedTuple):
    """Consecutive queries, and the slots that they all see."""

    num_queries: int
    first_slot: int
    num_slots: int


class _Layout(NamedTuple):
    query_starts: torch.Tensor
    first_slots: torch.Tensor
    num_slots: torch.Tensor
    most_queries: int
    most_slots: int
    band: tuple[int, int]


class VarlenAttention:
    """See `Kernel`.

    The kernel knows full, causal and banded attention, aligned at the last key. Any other
    pattern is cut into spans of full attention: a block-causal sequence into its blocks. Given
    `seqused_k`, it reads `cu_seq_k` only as each span's first slot, so spans can overlap in the
    pool and nothing is copied.
    """

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        self._segments = segments
        self._device = device
        self._layouts: dict[int | None, _Layout] = {}

    def __call__(
        self,
        query: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        scale: float | None,
        window: int | None,
    ) -> torch.Tensor:
        """See `Kernel`."""
        if window not in self._layouts:
            self._layouts[window] = self._lay_out(window, len(keys))
        layout = self._layouts[window]
        output = varlen_attn(
            query,
            keys,
            values,
            cu_seq_q=layout.query_starts,
            cu_seq_k=layout.first_slots,
            max_q=layout.most_queries,
            max_k=layout.most_slots,
            scale=scale,
            window_size=layout.band,
            enable_gqa=True,
            seqused_k=layout.num_slots,
        )
        assert isinstance(output, torch.Tensor)
        return output

    def _lay_out(self, window: int | None, pool_size: int) -> _Layout:
        segments, band = self._segments, _FULL
        if all(segment.fed.stop == segment.visible for segment in segments):
            if window is not None:
                band = (window - 1, window - 1)
            elif all(segment.grid and segment.grid.size == 1 for segment in segments):
                # Lone queries need no mask, and without one the kernel takes its decoding path.
                band = _CAUSAL if any(len(segment.fed) > 1 for segment in segments) else _FULL
        if band == _FULL:
            spans = [span for segment in segments for span in _cut(segment, window)]
        else:
            spans = [_Span(len(s.fed), s.extent.start, s.visible) for s in segments]
        queries, firsts, slots = np.array(spans).T
        table = np.stack([[0, *queries.cumsum()], [*firsts, pool_size], [*slots, 0]])
        rows = upload(table.astype(np.int32), self._device)
        return _Layout(rows[0], rows[1], rows[2, :-1], int(queries.max()), int(slots.max()), band)


def _cut(segment: Segment, window: int | None) -> Iterator[_Span]:
    fed, grid, start = segment.fed, segment.grid, segment.extent.start
    if window is not None:
        for position in fed:
            first = max(0, position - window + 1)
            yield _Span(1, start + first, min(position + window, segment.visible) - first)
    elif grid is None:
        yield _Span(len(fed), start, segment.visible)
    else:
        position = fed.start
        while position < fed.stop:
            end = min(grid.block_end(position), segment.visible)
            yield _Span(min(end, fed.stop) - position, start, end)
            position = end
