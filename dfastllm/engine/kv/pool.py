"""The memory for every sequence's keys and values."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch

# For each layer: [slot, key or value, head, dim].
KVPool: TypeAlias = list[torch.Tensor]


class KVShape(NamedTuple):
    """What one layer holds for one token."""

    heads: int
    head_dim: int


def bytes_per_token(shapes: Sequence[KVShape], dtype: torch.dtype) -> int:
    """Return the size of one slot: keys and values, in all layers."""
    return sum(2 * shape.heads * shape.head_dim * dtype.itemsize for shape in shapes)


def new_pool(
    shapes: Sequence[KVShape], num_slots: int, dtype: torch.dtype, device: torch.device
) -> KVPool:
    """Reserve the memory. A CPU commits no page of it until that is written."""
    return [torch.empty((num_slots, 2, *shape), dtype=dtype, device=device) for shape in shapes]
