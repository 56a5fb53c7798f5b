"""The prefix cache: prompts whose keys and values other requests can start from."""

from array import array
from bisect import bisect_left
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

import numpy as np

from dfastllm.engine.decoding.spec import RequestSpec
from dfastllm.engine.decoding.table import SequenceTable
from dfastllm.engine.kernels.sampling import random_key
from dfastllm.engine.kv.pool import SlotAllocator
from dfastllm.engine.models.geometry import BlockMask
from dfastllm.engine.request import Request

# A request waits for another's prefill only if that saves it this much.
_WORTH_WAITING_TOKENS = 64
_SCOPE_BYTES, _TOKEN_BYTES = 8, 4


class PrefixMatch(NamedTuple):
    """The slots that hold the start of a prompt, or that will once row `source` is prefilled."""

    slots: np.ndarray
    source: int = -1


NO_MATCH = PrefixMatch(np.zeros(0, np.int32))


@dataclass(eq=False, slots=True)
class _Prompt:
    """Its key is one number for its grid, tenant and salt, and then its whole blocks."""

    key: bytes
    row: int
    priority: int
    slots: np.ndarray | None = None  # once they are computed, and for as long as they are kept


class PrefixCache:
    """Only whole blocks are shared, because a token's keys depend on all of its block.

    Args:
        table: Has the slots of the prompts that are being computed.
        allocator: Keeps the slots of those that have been.
        max_idle: How many prompts of finished sequences stay, while nobody needs their room.
    """

    def __init__(self, table: SequenceTable, allocator: SlotAllocator, max_idle: int) -> None:
        self._table = table
        self._allocator = allocator
        self._max_idle = max_idle
        self._computed, self._prefilling = _PromptIndex(), _PromptIndex()
        self._of_row: dict[int, _Prompt] = {}
        self._idle: dict[_Prompt, None] = {}  # least recently used first

    def match(self, request: Request, spec: RequestSpec, row: int | None = None) -> PrefixMatch:
        """Find the longest start of a prompt that is here. A `row` is about to compute the rest."""
        canvas = spec.canvas
        if not (self._max_idle and (most := canvas.shared_length)):
            return NO_MATCH
        blocks, match = canvas.shared_blocks, NO_MATCH
        whole = canvas.prompt_ids[: canvas.blocks.start(len(canvas.prompt_ids))]
        scope = _scope(blocks, request.spec.tenant, request.spec.params.cache_salt)
        key = scope + array("i", whole).tobytes()
        donor, length = self._computed.best_match(key)
        # One that is starved waits for nobody, since it would lose its place along with them.
        may_wait = len(whole) >= length + _WORTH_WAITING_TOKENS and not request.starved
        source, coming = self._prefilling.best_match(key) if may_wait else (None, 0)
        is_worth_it = coming >= length + _WORTH_WAITING_TOKENS
        if source and is_worth_it and source.priority <= request.priority:
            match = self._wait_for(source.row, blocks.start(coming), most)
        elif donor and donor.slots is not None:
            if donor in self._idle:
                self._idle[donor] = self._idle.pop(donor)
            match = PrefixMatch(donor.slots[: min(most, blocks.start(length))])
        if row is not None:
            self._of_row[row] = _Prompt(key, row, request.priority)
            self._prefilling.add(self._of_row[row])
        return match

    def note_computed(self, rows: list[int]) -> None:
        """Offer some rows' prompts to all."""
        slots, bases, kept = self._table.slots, self._table.state["base"][rows].tolist(), []
        for row, base in zip(rows, bases, strict=True):
            if prompt := self._of_row.get(row):
                self._prefilling.remove(prompt)
                self._computed.add(prompt)
                prompt.slots = slots[base : base + _num_tokens(len(prompt.key))].copy()
                kept.append(prompt.slots)
        if kept:
            self._allocator.keep(np.concatenate(kept))

    def note_gone(self, rows: list[int]) -> None:
        """Note that some rows have left the batch."""
        for prompt in filter(None, (self._of_row.pop(row, None) for row in rows)):
            if prompt.slots is None:
                self._prefilling.remove(prompt)
            else:
                self._idle[prompt] = None
        self._drop(list(islice(self._idle, max(0, len(self._idle) - self._max_idle))))

    def make_free(self, count: int) -> None:
        """Drop prompts until so many slots are free, or none is left."""
        while self._idle and self._allocator.num_free < count:
            self._drop([next(iter(self._idle))])
        if self._allocator.num_free < count:
            # A running row's prompt keeps any slot that the row has since replaced.
            for row, prompt in list(self._of_row.items()):
                if self._allocator.num_free < count and prompt.slots is not None:
                    self._drop([self._of_row.pop(row)])

    def _wait_for(self, row: int, length: int, most: int) -> PrefixMatch:
        """If the row is itself waiting for most of that, wait beside it, not behind it."""
        table, stored = self._table, self._table.state["num_stored"]
        sources = table.state["prefill_source"]
        while sources[row] >= 0 and length < stored[row] + _WORTH_WAITING_TOKENS:
            length, row = min(length, stored[row]), sources[row]
        slots = table.slots[table.span(row)][: min(length, most)]
        return PrefixMatch(slots, int(row)) if len(slots) else NO_MATCH

    def _drop(self, prompts: list[_Prompt]) -> None:
        for prompt in prompts:
            self._idle.pop(prompt, None)
            self._computed.remove(prompt)
        if kept := [prompt.slots for prompt in prompts if prompt.slots is not None]:
            self._allocator.unkeep(np.concatenate(kept))


@lru_cache(maxsize=256)
def _scope(blocks: BlockMask, tenant: str, salt: str | None) -> bytes:
    return random_key(*map(int, blocks), tenant, salt or "").to_bytes(_SCOPE_BYTES)


def _num_tokens(key_bytes: int) -> int:
    return (key_bytes - _SCOPE_BYTES) // _TOKEN_BYTES


class _PromptIndex:
    """A sorted list: the best match for a key is always one of its two neighbours."""

    def __init__(self) -> None:
        self._keys: list[bytes] = []
        self._prompts: list[_Prompt] = []

    def add(self, prompt: _Prompt) -> None:
        place = bisect_left(self._keys, prompt.key)
        self._keys.insert(place, prompt.key)
        self._prompts.insert(place, prompt)

    def remove(self, prompt: _Prompt) -> None:
        place = self._prompts.index(prompt, bisect_left(self._keys, prompt.key))
        del self._keys[place], self._prompts[place]

    def best_match(self, key: bytes) -> tuple[_Prompt | None, int]:
        """Return a prompt, and how many leading tokens are the same; None and 0 if none are."""
        place, best, longest = bisect_left(self._keys, key), None, 0
        for prompt in self._prompts[max(0, place - 1) : place + 1]:
            size = min(len(key), len(prompt.key))
            different = int.from_bytes(key[:size]) ^ int.from_bytes(prompt.key[:size])
            if (length := _num_tokens(size - (different.bit_length() + 7) // 8)) > longest:
                best, longest = prompt, length
        return best, longest
