"""The slots of the layers that have a sliding window, which are reused once it has passed them."""

import numpy as np

from dfastllm.engine.decoding.state import QUERY_DENOISER
from dfastllm.engine.decoding.table import NO_SLOT, Positions, SequenceTable
from dfastllm.engine.kv.pool import SlotAllocator
from dfastllm.engine.kv.prefixes import PrefixMatch
from dfastllm.engine.models.geometry import blocks_of


class WindowSlots:
    """Lends a window slot to each of the cache's slots, from when it is fed until it is needed.

    Sequences that share a slot thus share its window slot. One that lies in no sequence's window
    is spare, but keeps its keys for as long as it can, since a later prompt may start with them.

    Args:
        size: The window's.
        capacity: How many window slots there are.
        table: Says where the windows are.
        allocator: That of the cache's slots.
    """

    def __init__(
        self, size: int, capacity: int, table: SequenceTable, allocator: SlotAllocator
    ) -> None:
        self.size = size
        self._table = table
        self._allocator = allocator
        self._lent = np.full(allocator.capacity, NO_SLOT, np.int32)  # by the cache's slot
        self._borrowers = np.full(capacity, NO_SLOT, np.int32)  # the other way round
        self._used_at = np.zeros(capacity, np.int64)
        self._clock = 0

    def of(self, slots: np.ndarray) -> np.ndarray:
        """Return the window slot of each of some slots, or `NO_SLOT`."""
        return np.where(slots == NO_SLOT, NO_SLOT, self._lent[slots])

    def starts(self, rows: np.ndarray) -> np.ndarray:
        """Return the first position that a later pass of each row may see."""
        state = self._table.state.take(rows)
        stored, answer = state["num_stored"], blocks_of(state).start(state["answer_start"])
        # A query may rewrite any of its answer.
        fed = np.where(state["denoiser"] == QUERY_DENOISER, np.minimum(stored, answer), stored)
        starts: np.ndarray = np.maximum(0, fed - self.size)
        return starts

    def can_start_from(self, match: PrefixMatch) -> bool:
        """Return whether the window at the end of a prefix is still here, or is yet to be fed."""
        end = len(match.slots)
        known = end if match.source < 0 else min(end, self.starts(np.array([match.source]))[0])
        own = self.of(match.slots[max(0, end - self.size) : known])
        if is_whole := bool((own != NO_SLOT).all()):
            self._used_at[own] = self._clock
        return is_whole

    def reserve(self, slots: np.ndarray) -> bool:
        """Lend to those of some slots that lack a window slot, if there are enough."""
        if not len(slots := slots[self._lent[slots] == NO_SLOT]):
            return True
        if len(taken := self._spare(len(slots))) < len(slots):
            return False
        self.forget(self._borrowers[taken])
        self._clock += 1
        self._lent[slots], self._borrowers[taken], self._used_at[taken] = taken, slots, self._clock
        return True

    def forget(self, slots: np.ndarray) -> None:
        """Take back any window slots of some slots."""
        slots = slots[self.of(slots) != NO_SLOT]
        self._borrowers[self._lent[slots]], self._lent[slots] = NO_SLOT, NO_SLOT

    def _spare(self, count: int) -> np.ndarray:
        """Return up to so many: first those that hold nothing, then the least recently used."""
        table, borrowers = self._table, self._borrowers
        is_empty = (borrowers == NO_SLOT) | self._allocator.is_free(borrowers)
        if len(empty := np.flatnonzero(is_empty)) >= count:
            return empty[:count]
        rows, is_taken = np.flatnonzero(table.is_live), is_empty.copy()
        windows = Positions.between(rows, self.starts(rows), table.state["num_slots"][rows])
        needed = self.of(table.slots[table.cells(windows)])
        is_taken[needed[needed != NO_SLOT]] = True
        behind = np.flatnonzero(~is_taken)
        return np.concatenate([empty, behind[self._used_at[behind].argsort(kind="stable")]])[:count]
