"""One block of memory for every sequence's keys and values."""

from dataclasses import dataclass
from typing import NamedTuple

import torch


class KVShape(NamedTuple):
    """What the cache holds for one token."""

    layers: int
    heads: int
    head_dim: int

    @property
    def elements(self) -> int:
        """Numbers for each token, keys and values together."""
        return 2 * self.layers * self.heads * self.head_dim


@dataclass(eq=False, slots=True)
class Extent:
    """A sequence's slots: position p is at `start + p`. The pool may move it between passes."""

    start: int
    length: int


class KVPool:
    """Hands out contiguous extents, so that attention reads the cache in place.

    When the free slots are too scattered, the extents are moved together. So an allocation
    succeeds whenever the total fits, which the scheduler's token budget ensures.
    """

    def __init__(
        self, shape: KVShape, capacity: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._capacity = capacity
        self._extents: list[Extent] = []  # in order of start
        # [layer, key or value, slot, head, dim]. A CPU commits no page until it is written.
        self._store = torch.empty(
            (shape.layers, 2, capacity, shape.heads, shape.head_dim), dtype=dtype, device=device
        )
        self.layers = [(layer[0], layer[1]) for layer in self._store]

    @property
    def slots_in_use(self) -> int:
        """Slots in all live extents."""
        return sum(extent.length for extent in self._extents)

    def allocate(self, length: int) -> Extent:
        """Take the first gap that is long enough."""
        index, start = 0, 0
        for extent in self._extents:
            if extent.start - start >= length:
                break
            index, start = index + 1, extent.start + extent.length
        if start + length > self._capacity:
            start = self._compact()
            if start + length > self._capacity:
                raise MemoryError(f"the KV pool has {self._capacity - start} of {length} slots")
        self._extents.insert(index, Extent(start, length))
        return self._extents[index]

    def free(self, extent: Extent) -> None:
        """Give an extent back."""
        self._extents.remove(extent)

    def _compact(self) -> int:
        end = 0
        for extent in self._extents:
            if extent.start != end:
                # A layer at a time, to bound the copy that overlapping ranges need.
                for layer in self._store:
                    moved = layer[:, extent.start : extent.start + extent.length].clone()
                    layer[:, end : end + extent.length] = moved
                extent.start = end
            end += extent.length
        return end
