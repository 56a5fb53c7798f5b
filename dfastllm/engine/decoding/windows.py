"""Cache policies: which positions a pass recomputes, and which it takes from the store."""

from typing import Protocol

from dfastllm.engine.attention.packed import Grid
from dfastllm.params import Cache

_VICINITY = 16
_VICINITY_REFRESH_PASSES = 8


class Window(Protocol):
    """One sequence's policy. All ranges are positions."""

    def plan(self, block: range, rows: range) -> tuple[range, int]:
        """Return what to feed so as to read output `rows`, and how many positions it sees."""

    def advance(self, block: range, fed: range) -> None:
        """Note that the planned pass has run. A pass that failed can be planned again."""


class FullAttentionWindow:
    """A block's first pass runs everything; later ones reuse stale keys and values."""

    def __init__(self, cache: Cache, total_length: int, shift: int) -> None:
        self._cache = cache
        self._everything = range(total_length)
        self._shift = shift
        self._block = range(0)
        self._passes_since_refresh = 0

    def plan(self, block: range, rows: range) -> tuple[range, int]:
        """See `Window`."""
        total = len(self._everything)
        if self._needs_refresh(block):
            return self._everything, total
        margin = _VICINITY if self._cache == "vicinity" else 0
        end = total if self._cache == "prefix" else block.stop + margin
        return range(max(0, block.start - max(margin, self._shift)), min(end, total)), total

    def advance(self, block: range, fed: range) -> None:
        """See `Window`."""
        self._passes_since_refresh = 1 + self._passes_since_refresh * (
            not self._needs_refresh(block)
        )
        self._block = block

    def _needs_refresh(self, block: range) -> bool:
        is_due = (
            self._cache == "vicinity" and self._passes_since_refresh >= _VICINITY_REFRESH_PASSES
        )
        return self._cache == "none" or block != self._block or is_due


class BlockCausalWindow:
    """The exact cache. A finished block is fed once more, with the next block's first pass."""

    def __init__(self, grid: Grid, total_length: int, *, cached: bool) -> None:
        self._grid = grid
        self._total_length = total_length
        self._cached = cached
        self._num_stored = 0

    def plan(self, block: range, rows: range) -> tuple[range, int]:
        """See `Window`."""
        end = min(self._grid.block_end(rows[-1]), self._total_length)
        return range(min(self._num_stored, rows.start), end), end

    def advance(self, block: range, fed: range) -> None:
        """See `Window`."""
        if self._cached:
            # The open block's keys and values were computed from masks.
            self._num_stored = min(self._grid.block_start(block.start), fed.stop)
