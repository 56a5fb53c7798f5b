"""One block of memory for every sequence's keys and values."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from dfastllm.engine.transfer import upload


class KVShape(NamedTuple):
    """What the cache holds for one token."""

    layers: int
    heads: int
    head_dim: int

    def bytes_per_token(self, dtype: torch.dtype) -> int:
        """Return the size of one slot, keys and values together."""
        return 2 * self.layers * self.heads * self.head_dim * dtype.itemsize


@dataclass(eq=False, slots=True)
class Extent:
    """A sequence's slots: position p is at `start + p`. The pool may move it between passes."""

    start: int
    length: int


class KVPool:
    """Hands out contiguous extents, so that attention reads the cache in place.

    When the free slots are too scattered, the extents are moved together. So an allocation
    succeeds whenever the total fits, which the scheduler's token budget ensures.

    Moves and copies are only noted, and `settle` does them all at once before a pass. Nothing is
    written until then, so a copy's source may be freed in the meantime.
    """

    def __init__(
        self, shape: KVShape, capacity: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.capacity = capacity
        self.device = device
        self.slots_in_use = 0
        self._extents: list[Extent] = []  # in order of start
        self._unsettled: dict[Extent, range] = {}  # the slots where its contents still lie
        # [layer, key or value, slot, head, dim]. A CPU commits no page until it is written.
        self._store = torch.empty(
            (shape.layers, 2, capacity, shape.heads, shape.head_dim), dtype=dtype, device=device
        )
        self.layers = [(layer[0], layer[1]) for layer in self._store]

    def locate(self, extent: Extent, count: int) -> range:
        """Return the slots that hold an extent's first positions, until the next `settle`."""
        return self._unsettled.get(extent, range(extent.start, extent.start + count))[:count]

    def has_gap(self, length: int) -> bool:
        """Return whether an allocation would move nothing."""
        return self._first_gap(length)[1] + length <= self.capacity

    def allocate(self, length: int, contents: range = range(0)) -> Extent:
        """Take the first gap that is long enough, and fill its start from the slots `contents`."""
        if self.slots_in_use + length > self.capacity:
            free = self.capacity - self.slots_in_use
            raise MemoryError(f"the KV pool has {free} of {length} slots")
        index, start = self._first_gap(length)
        if start + length > self.capacity:
            self._compact()
            start = self.slots_in_use
        extent = Extent(start, length)
        self._extents.insert(index, extent)
        self.slots_in_use += length
        if contents:
            self._unsettled[extent] = contents
        return extent

    def free(self, extent: Extent) -> None:
        """Give an extent back."""
        self._extents.remove(extent)
        self._unsettled.pop(extent, None)
        self.slots_in_use -= extent.length

    def settle(self) -> None:
        """Bring every extent's contents to its place."""
        moves = [
            np.arange(len(slots)) + np.array([[slots.start], [extent.start]])
            for extent, slots in self._unsettled.items()
            if slots.start != extent.start
        ]
        if moves:
            sources, destinations = upload(np.concatenate(moves, axis=1), self.device)
            for layer in self._store:  # one at a time, to bound the copy in between
                layer.index_copy_(1, destinations, layer.index_select(1, sources))
        self._unsettled.clear()

    def _first_gap(self, length: int) -> tuple[int, int]:
        start = 0
        for index, extent in enumerate(self._extents):
            if extent.start - start >= length:
                return index, start
            start = extent.start + extent.length
        return len(self._extents), start

    def _compact(self) -> None:
        end = 0
        for extent in self._extents:
            self._unsettled[extent] = self.locate(extent, extent.length)
            extent.start, end = end, end + extent.length
