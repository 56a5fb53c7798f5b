"""Cache policies: which positions a pass recomputes, and which it takes from the store."""

from typing import Protocol

from dfastllm.engine.kernels.segments import BlockMask
from dfastllm.params import Cache

_VICINITY = 16
_VICINITY_REFRESH_PASSES = 8


class CachePolicy(Protocol):
    """One sequence's policy. All ranges are positions."""

    @property
    def num_stored(self) -> int:
        """The leading positions whose keys and values a later pass may read."""

    def plan(self, block: range, rows: range) -> tuple[range, int]:
        """Return what to feed so as to read output `rows`, and how many positions it sees."""

    def leading_piece(self, fed: range, room: int, before: int) -> range:
        """Return a start of `fed` that could run as a pass of its own; empty if there is none."""

    def advance(self, block: range, fed: range) -> None:
        """Note that the planned pass has run. A pass that failed can be planned again."""


class FullAttentionPolicy:
    """A block's first pass runs everything; later ones reuse stale keys and values."""

    def __init__(self, cache: Cache, total_length: int, shift: int) -> None:
        self._cache = cache
        self._everything = range(total_length)
        self._shift = shift
        self._block = range(0)
        self._passes_since_refresh = 0
        self.num_stored = 0 if cache == "none" else total_length

    def plan(self, block: range, rows: range) -> tuple[range, int]:
        """See `CachePolicy`."""
        total = len(self._everything)
        if self._needs_refresh(block):
            return self._everything, total
        margin = _VICINITY if self._cache == "vicinity" else 0
        end = total if self._cache == "prefix" else block.stop + margin
        return range(max(0, block.start - max(margin, self._shift)), min(end, total)), total

    def leading_piece(self, fed: range, room: int, before: int) -> range:
        """See `CachePolicy`."""
        return range(0)

    def advance(self, block: range, fed: range) -> None:
        """See `CachePolicy`."""
        if self._needs_refresh(block):
            self._passes_since_refresh = 0
        self._passes_since_refresh += 1
        self._block = block

    def _needs_refresh(self, block: range) -> bool:
        is_due = (
            self._cache == "vicinity" and self._passes_since_refresh >= _VICINITY_REFRESH_PASSES
        )
        return self._cache == "none" or block != self._block or is_due


class BlockCausalPolicy:
    """The exact cache. A finished block is fed once more, with the next block's first pass."""

    def __init__(
        self, grid: BlockMask, total_length: int, num_stored: int, *, cached: bool
    ) -> None:
        self._grid = grid
        self._total_length = total_length
        self._cached = cached
        self.num_stored = num_stored

    def plan(self, block: range, rows: range) -> tuple[range, int]:
        """See `CachePolicy`."""
        end = min(self._grid.block_end(rows[-1]), self._total_length)
        return range(min(self.num_stored, rows.start), end), end

    def leading_piece(self, fed: range, room: int, before: int) -> range:
        """See `CachePolicy`."""
        end = max(fed.start + room, self._grid.block_end(fed.start))
        end = self._grid.block_start(min(end, before))
        return range(fed.start, end) if self._cached and end > self.num_stored else range(0)

    def advance(self, block: range, fed: range) -> None:
        """See `CachePolicy`."""
        if self._cached:
            # The open block's keys and values were computed from masks.
            self.num_stored = min(self._grid.block_start(block.start), fed.stop)
