"""The memory for every sequence's keys and values, and who holds each slot of it."""

import math
import mmap
import sys
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import torch

# For each layer: [slot, key or value, head, dim].
KVPool: TypeAlias = list[torch.Tensor]

_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Python names it from 3.13 on


class SlotAllocator:
    """Counts references to slots. A slot holds one token, so sharing never needs a copy.

    A slot is free once no sequence uses it and the prefix cache does not keep it.

    Attributes:
        num_in_use: Slots that a sequence uses.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.num_in_use = 0
        self._users = np.zeros(capacity, np.int32)
        self._holders = np.zeros(capacity, np.int32)  # the users, and the cached prefixes
        # Freed slots are reused first, so that a CPU commits only the memory that it needs.
        self._freed = np.empty(capacity, np.int32)
        self._num_freed = self._num_ever_used = 0

    @property
    def num_free(self) -> int:
        """How many slots `allocate` can give."""
        return self._num_freed + self.capacity - self._num_ever_used

    def allocate(self, count: int) -> np.ndarray:
        """Return free slots, each with one user."""
        if count > self.num_free:
            raise MemoryError(f"the KV cache has {self.num_free} of {count} slots")
        reused = self._freed[max(0, self._num_freed - count) : self._num_freed]
        fresh = np.arange(count - len(reused)) + self._num_ever_used
        self._num_freed -= len(reused)
        self._num_ever_used += len(fresh)
        slots = np.concatenate([reused, fresh])
        self._users[slots] = self._holders[slots] = 1
        self.num_in_use += count
        return slots

    def share(self, slots: np.ndarray) -> None:
        """Add a user to each of some slots, which are not free. Here and below, they may repeat."""
        slots, counts = np.unique(slots, return_counts=True)
        self.num_in_use += len(slots) - self.count_in_use(slots)
        self._users[slots] += counts
        self._holders[slots] += counts

    def release(self, slots: np.ndarray) -> None:
        """Take a user from each of some slots."""
        slots, counts = np.unique(slots, return_counts=True)
        self._users[slots] -= counts
        self.num_in_use -= len(slots) - self.count_in_use(slots)
        self._let_go(slots, counts)

    def keep(self, slots: np.ndarray) -> None:
        """Keep slots for the prefix cache, even when nobody uses them."""
        np.add.at(self._holders, slots, np.int32(1))

    def unkeep(self, slots: np.ndarray) -> None:
        """Undo `keep`."""
        self._let_go(*np.unique(slots, return_counts=True))

    def count_in_use(self, slots: np.ndarray) -> int:
        """Return how many of some slots a sequence uses."""
        return int(np.count_nonzero(self._users.take(slots)))

    def is_free(self, slots: np.ndarray) -> np.ndarray:
        """Return which of some slots have no holder."""
        return self._holders.take(slots) < 1

    def is_shared(self, slots: np.ndarray) -> np.ndarray:
        """Return which of some slots have more than one holder."""
        return self._holders.take(slots) > 1

    def _let_go(self, slots: np.ndarray, counts: np.ndarray) -> None:
        self._holders[slots] = left = self._holders.take(slots) - counts
        freed = slots[left == 0]
        self._freed[self._num_freed : self._num_freed + len(freed)] = freed
        self._num_freed += len(freed)


class KVShape(NamedTuple):
    """What one layer holds for one token."""

    heads: int
    head_dim: int


class Window(NamedTuple):
    """The sliding window of some layers, which keep nothing that lies behind it.

    Attributes:
        size: A token sees the keys that are less than so far behind it.
        layers: Those that have it. They have a slot for each token of the budget.
        ratio: The other layers have so many times more, since they keep every token.
    """

    size: int
    layers: frozenset[int]
    ratio: int

    def budget_for(self, num_tokens: int, in_windows: int) -> int:
        """Return the budget that some tokens take, if the windows hold at most `in_windows`."""
        return max(-(-num_tokens // self.ratio), min(num_tokens, in_windows))


def new_pool(
    shapes: Sequence[KVShape],
    budget: int,
    dtype: torch.dtype,
    device: torch.device,
    window: Window | None = None,
) -> KVPool:
    """Reserve the memory. A CPU commits no page of it until that is written."""
    ratios = (window.ratio if window and n not in window.layers else 1 for n in range(len(shapes)))
    return [
        reserve((budget * ratio, 2, *shape), dtype, device)
        for shape, ratio in zip(shapes, ratios, strict=True)
    ]


def reserve(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Return an empty tensor, of which a host's share counts only as far as it is written.

    Linux counts ordinary memory whole, so a process with a few engines could no longer fork.
    """
    if device.type != "cpu" or sys.platform != "linux":
        return torch.empty(shape, dtype=dtype, device=device)
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE | _MAP_NORESERVE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def bytes_per_token(
    shapes: Sequence[KVShape], dtype: torch.dtype, window: Window | None = None
) -> int:
    """Return what one token of the budget takes: keys and values, in all layers."""
    return sum(layer.nbytes for layer in new_pool(shapes, 1, dtype, torch.device("meta"), window))
