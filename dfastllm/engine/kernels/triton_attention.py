"""Our own attention kernel. It reads the KV cache in place, for every pattern."""

import math

import numpy as np
import torch
import triton
import triton.language as tl

from dfastllm.engine.kernels.metadata import AttentionMetadata
from dfastllm.engine.kernels.tiles import TileShape, cut_into_tiles, tile_shapes
from dfastllm.engine.transfer import upload

_NO_WINDOW = 2**30
_OLDEST_CARD, _INTERPRETED_CARD = (7, 5), (8, 0)


class TritonAttention:
    """See `AttentionBackend`. It needs CUDA and a 16-bit dtype, or `TRITON_INTERPRET=1`."""

    def __init__(self, metadata: AttentionMetadata, device: torch.device) -> None:
        self._metadata = metadata
        self._device = device
        columns = metadata.positions, metadata.key_ends, metadata.key_slots
        self._columns = [upload(column.astype(np.int32, copy=False), device) for column in columns]
        self._tiles: dict[tuple[object, ...], list[tuple[TileShape, torch.Tensor]]] = {}

    def __call__(
        self, query: torch.Tensor, cache: torch.Tensor, scale: float | None, window: int | None
    ) -> torch.Tensor:
        """See `AttentionBackend`."""
        kv_heads, dim = cache.shape[2:]
        group = query.shape[1] // kv_heads
        if (kind := (window, kv_heads, dim)) not in self._tiles:
            shapes = tile_shapes(dim, _capability(self._device, query.dtype))
            tables = cut_into_tiles(self._metadata, group, window, shapes)
            self._tiles[kind] = [(shape, upload(table, self._device)) for shape, table in tables]
        output = torch.empty_like(query := query.contiguous())
        scale_log2 = (dim**-0.5 if scale is None else scale) * math.log2(math.e)
        for shape, tiles in self._tiles[kind]:
            attention_kernel[len(tiles), kv_heads](
                *(query, cache, output, tiles, *self._columns),
                *(scale_log2, window or _NO_WINDOW, kv_heads, group),
                head_dim=dim,
                tile_rows=shape.rows,
                tile_keys=shape.keys,
                tile_dim=shape.dim,
                num_warps=shape.num_warps,
                num_stages=shape.num_stages,
            )
        return output


def _capability(device: torch.device, dtype: torch.dtype) -> tuple[int, int]:
    """Return the card's generation, or raise if the kernel cannot run here."""
    if device.type == "cpu" and triton.knobs.runtime.interpret:
        if dtype == torch.bfloat16:
            raise ValueError("Triton's interpreter multiplies bfloat16 wrongly: use float32")
        return _INTERPRETED_CARD
    if device.type != "cuda":
        raise ValueError("it needs a CUDA GPU, or TRITON_INTERPRET=1 on a CPU")
    if (capability := torch.cuda.get_device_capability(device)) < _OLDEST_CARD:
        raise ValueError("it needs a GPU of compute capability 7.5 or later")
    if dtype.itemsize != 2:
        raise ValueError("it needs --dtype bfloat16 or float16")
    return capability


@triton.jit
def attention_kernel(
    query: tl.tensor,  # [tokens, kv heads * group, head_dim], as is `output`
    cache: tl.tensor,  # [slots, 2, kv heads, head_dim]
    output: tl.tensor,
    tiles: tl.tensor,  # see `cut_into_tiles`
    positions: tl.tensor,
    key_ends: tl.tensor,
    key_slots: tl.tensor,
    scale_log2: tl.float32,
    window: tl.int32,
    kv_heads: tl.int32,
    group: tl.int32,
    head_dim: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_keys: tl.constexpr,
    tile_dim: tl.constexpr,
) -> None:
    """Attend for one tile of rows and one kv head, with a running softmax over the keys."""
    tile, kv_head = tiles + tl.program_id(0) * 5, tl.program_id(1)
    row_end, own_slots = tl.load(tile + 1), key_slots + tl.load(tile + 2)
    first_key, last_key_end = tl.load(tile + 3), tl.load(tile + 4)
    rows, dims = tl.load(tile) + tl.arange(0, tile_rows), tl.arange(0, tile_dim)
    is_row, is_dim, tokens = rows < row_end, dims < head_dim, rows // group
    own_positions = tl.load(positions + tokens, mask=is_row, other=0)
    starts = own_positions - window + 1
    ends = tl.minimum(tl.load(key_ends + tokens, mask=is_row, other=0), own_positions + window)

    # Offsets have 64 bits: one layer of a large cache has more than 2**31 numbers.
    heads = (tokens.to(tl.int64) * kv_heads + kv_head) * group + rows % group
    cells, is_cell = heads[:, None] * head_dim + dims[None, :], is_row[:, None] & is_dim[None, :]
    queries = tl.load(query + cells, mask=is_cell, other=0.0)

    # Finite, so that a row that has seen no key yet gives 0 and not NaN.
    highest = tl.full([tile_rows], -1e30, tl.float32)
    total = tl.zeros([tile_rows], tl.float32)
    weighted = tl.zeros([tile_rows, tile_dim], tl.float32)
    for start in range(first_key, last_key_end, tile_keys):
        columns = start + tl.arange(0, tile_keys)
        is_key = columns < last_key_end
        slots = tl.load(own_slots + columns, mask=is_key, other=0).to(tl.int64)
        key_cells = cache + (slots * 2 * kv_heads + kv_head)[:, None] * head_dim + dims[None, :]
        is_key_cell = is_key[:, None] & is_dim[None, :]
        keys = tl.load(key_cells, mask=is_key_cell, other=0.0)
        values = tl.load(key_cells + kv_heads * head_dim, mask=is_key_cell, other=0.0)

        is_seen = (columns[None, :] >= starts[:, None]) & (columns[None, :] < ends[:, None])
        scores = tl.where(is_seen, tl.dot(queries, tl.trans(keys)) * scale_log2, -float("inf"))
        new_highest = tl.maximum(highest, tl.max(scores, 1))
        decay, weights = tl.exp2(highest - new_highest), tl.exp2(scores - new_highest[:, None])
        total = total * decay + tl.sum(weights, 1)
        weighted = tl.dot(weights.to(values.dtype), values, weighted * decay[:, None])
        highest = new_highest

    result = weighted / tl.where(is_row, total, 1.0)[:, None]
    tl.store(output + cells, result.to(output.dtype.element_ty), mask=is_cell)
