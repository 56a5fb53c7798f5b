"""Our own attention kernel. It reads the KV cache in place, for every pattern."""

import math
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from dfastllm.engine.kernels.attention import AttentionMetadata
from dfastllm.engine.models.hardware import capability_for_products, upload
from dfastllm.engine.ragged import Ragged

MAX_HEAD_DIM = 512
_SMALL_ROWS = 16  # the least that tensor cores multiply
_NO_WINDOW = 2**30
_BUSY_PROGRAMS = 256  # for each kv head, they fill any card


class TileShape(NamedTuple):
    """One compiled form of the kernel. A row is one token's query for one head."""

    rows: int
    keys: int
    dim: int
    num_warps: int
    num_stages: int


def tile_shapes(head_dim: int) -> tuple[TileShape, TileShape]:
    """Return a tile for short blocks and one for prompts, within every card's shared memory."""
    if head_dim > MAX_HEAD_DIM:
        raise ValueError(f"it takes heads of up to {MAX_HEAD_DIM} numbers, not {head_dim}")
    dim = max(64, 1 << (head_dim - 1).bit_length())
    keys = max(16, min(64, 2**13 // dim))
    rows = max(_SMALL_ROWS, min(64, 2**14 // dim))
    return TileShape(_SMALL_ROWS, keys, dim, 4, 2), TileShape(rows, keys, dim, 4, 2)


def cut_into_tiles(
    metadata: AttentionMetadata, group: int, window: int | None, shapes: tuple[TileShape, TileShape]
) -> list[tuple[TileShape, np.ndarray]]:
    """Give each sequence tiles of the shape that suits it.

    The `group` heads that share keys are rows of one tile, so that the keys are read once: row r
    is token `r // group`.

    Returns:
        For each shape, int32 [tiles, 5]: the first row and the end of the rows, the
        start of the sequence in `key_slots`, and the first key and the end of the keys to visit.
    """
    num_rows, first_rows = metadata.queries.lengths * group, metadata.queries.starts * group
    is_large, tables = 2 * num_rows > shapes[1].rows, []
    for shape, sequences in zip(shapes, (~is_large, is_large), strict=True):
        tiles = Ragged(-(-num_rows // shape.rows) * sequences)
        starts = first_rows[tiles.owner] + tiles.index * shape.rows
        ends = np.minimum(starts + shape.rows, (first_rows + num_rows)[tiles.owner])
        first, last = starts // group, (ends - 1) // group
        first_keys, key_ends = np.zeros_like(starts), metadata.key_ends[last]
        if window is not None:
            first_keys = np.maximum(0, metadata.positions[first] - window + 1)
            key_ends = np.minimum(key_ends, metadata.positions[last] + window)
        columns = starts, ends, metadata.key_starts[tiles.owner], first_keys, key_ends
        table = np.stack(columns, axis=1).astype(np.int32)
        # The longest first, so that the device does not end by waiting for one of them.
        tables.append((shape, table[(first_keys - key_ends).argsort(kind="stable")]))
    return tables


class _Tiling(NamedTuple):
    """What decides a layer's tiles. Most models have one."""

    group: int
    window: int | None
    shapes: tuple[TileShape, TileShape]


# A shape, its table for the kernel, and how many programs share that table's tiles.
_Launch = tuple[TileShape, torch.Tensor, int]


class _Launcher:
    _columns: list[torch.Tensor]  # positions, key ends and key slots

    def __call__(
        self, query: torch.Tensor, cache: torch.Tensor, scale: float | None, window: int | None
    ) -> torch.Tensor:
        """See `AttentionBackend`."""
        kv_heads, dim = cache.shape[2:]
        capability_for_products(query, cache)
        shapes = tile_shapes(dim)
        tiling = _Tiling(query.shape[1] // kv_heads, window, shapes)
        output = torch.empty_like(query := query.contiguous())
        scale_log2 = (dim**-0.5 if scale is None else scale) * math.log2(math.e)
        for shape, table, num_programs in self._launches(tiling, len(query)):
            attention_kernel[num_programs, kv_heads](
                *(query, cache, output, table, *self._columns),
                *(scale_log2, window or _NO_WINDOW, kv_heads, tiling.group),
                head_dim=dim,
                tile_rows=shape.rows,
                tile_keys=shape.keys,
                tile_dim=shape.dim,
                num_warps=shape.num_warps,
                num_stages=shape.num_stages,
                enable_fp_fusion=True,
            )
        return output

    def _launches(self, tiling: _Tiling, num_tokens: int) -> list[_Launch]:
        raise NotImplementedError


class TritonAttention(_Launcher):
    """See `AttentionBackend`. It needs CUDA and a 16-bit dtype, or `TRITON_INTERPRET=1`."""

    def __init__(self, metadata: AttentionMetadata, device: torch.device) -> None:
        self._metadata = metadata
        self._device = device
        self._columns = [upload(column, device) for column in _columns_of(metadata)]
        self._known: dict[_Tiling, list[_Launch]] = {}

    def _launches(self, tiling: _Tiling, num_tokens: int) -> list[_Launch]:
        if tiling not in self._known:
            self._known[tiling] = [
                (shape, upload(_table(tiles), self._device), len(tiles))
                for shape, tiles in cut_into_tiles(self._metadata, *tiling)
                if len(tiles)
            ]
        return self._known[tiling]


class StaticAttention(_Launcher):
    """The same kernel on buffers that never move, for CUDA graphs.

    Its launches depend only on the number of tokens, and leave out the tokens past those that were
    loaded. Each layer must have called it once before `load`.
    """

    def __init__(self, most_tokens: int, most_keys: int, device: torch.device) -> None:
        sizes = most_tokens, most_tokens, most_keys
        self._columns = [torch.zeros(size, dtype=torch.int32, device=device) for size in sizes]
        self._tables: dict[_Tiling, list[torch.Tensor]] = {}

    def load(self, metadata: AttentionMetadata) -> None:
        """Fill the buffers for the next pass."""
        pairs = list(zip(self._columns, _columns_of(metadata), strict=True))
        for tiling, buffers in self._tables.items():
            tables = [_table(tiles) for _, tiles in cut_into_tiles(metadata, *tiling)]
            pairs += zip(buffers, tables, strict=True)
        for buffer, values in pairs:
            buffer[: len(values)] = upload(values, buffer.device)

    def _launches(self, tiling: _Tiling, num_tokens: int) -> list[_Launch]:
        like, group = self._columns[0], tiling.group
        tiles_for_a_token = triton.cdiv(group, tiling.shapes[0].rows)
        if tiling not in self._tables:
            size = 1 + len(like) * tiles_for_a_token
            self._tables[tiling] = [like.new_zeros(size, 5) for _ in tiling.shapes]
        least = min(_BUSY_PROGRAMS, num_tokens * tiles_for_a_token)
        return [
            (shape, table, max(least, num_tokens * group // shape.rows))
            for shape, table in zip(tiling.shapes, self._tables[tiling], strict=True)
        ]


def _columns_of(metadata: AttentionMetadata) -> list[np.ndarray]:
    columns = metadata.positions, metadata.key_ends, metadata.key_slots
    return [column.astype(np.int32, copy=False) for column in columns]


def _table(tiles: np.ndarray) -> np.ndarray:
    return np.concatenate([np.full((1, 5), len(tiles), np.int32), tiles])


@triton.jit
def attention_kernel(
    query: tl.tensor,  # [tokens, kv heads * group, head_dim], as is `output`
    cache: tl.tensor,  # [slots, 2, kv heads, head_dim]
    output: tl.tensor,
    tiles: tl.tensor,  # a row that holds their number, and then see `cut_into_tiles`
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
    """Attend for some tiles of rows and one kv head, with a running softmax over the keys."""
    kv_head = tl.program_id(1)
    for number in range(tl.program_id(0), tl.load(tiles), tl.num_programs(0)):
        tile = tiles + (1 + number) * 5
        row_end, own_slots = tl.load(tile + 1), key_slots + tl.load(tile + 2)
        first_key, last_key_end = tl.load(tile + 3), tl.load(tile + 4)
        rows, dims = tl.load(tile) + tl.arange(0, tile_rows), tl.arange(0, tile_dim)
        is_row, is_dim, tokens = rows < row_end, dims < head_dim, rows // group
        own_positions = tl.load(positions + tokens, mask=is_row, other=0)
        starts = own_positions - window + 1
        ends = tl.minimum(tl.load(key_ends + tokens, mask=is_row, other=0), own_positions + window)

        # Offsets have 64 bits: one layer of a large cache has more than 2**31 numbers.
        heads = (tokens.to(tl.int64) * kv_heads + kv_head) * group + rows % group
        cells, is_cell = (
            heads[:, None] * head_dim + dims[None, :],
            is_row[:, None] & is_dim[None, :],
        )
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
