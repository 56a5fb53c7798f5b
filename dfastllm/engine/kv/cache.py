"""Each running choice's keys and values, and the prompts that others can start from."""

from copy import copy
from dataclasses import dataclass

import numpy as np

from dfastllm.engine.decoding.choice import Choice
from dfastllm.engine.decoding.query import Answer
from dfastllm.engine.kernels.segments import BlockMask
from dfastllm.engine.kv.policy import BlockCausalPolicy, CachePolicy, FullAttentionPolicy
from dfastllm.engine.kv.pool import Extent, KVPool
from dfastllm.engine.kv.prefixes import PrefixIndex

_WORTH_WAITING_TOKENS = 64


@dataclass(eq=False, slots=True)
class SequenceCache:
    """What one sequence keeps between passes.

    Attributes:
        window: Decides what a pass feeds.
        extent: Its slots in the pool.
        prompt: The whole blocks of its prompt, if others may copy their keys and values.
        priority: Its request's. No more urgent one waits for its prompt.
        last_answer: Its latest, from which drafts are made.
        passes_missed: Since it last took part in one.
    """

    window: CachePolicy
    extent: Extent
    prompt: np.ndarray | None = None
    priority: int = 0
    last_answer: Answer | None = None
    passes_missed: int = 0


class Caches:
    """Owns the pool. A prefix is reused only where that is exact: on a grid, in whole blocks.

    Args:
        pool: The memory.
        max_idle: How many finished sequences may stay, in room that nobody needs, for the sake
            of their prompts. 0 turns prefix reuse off.
    """

    def __init__(self, pool: KVPool, max_idle: int) -> None:
        self.pool = pool
        self.tokens_reused = 0
        self._max_idle = max_idle
        self._live: dict[Choice, SequenceCache] = {}
        self._idle: dict[SequenceCache, None] = {}  # least recently used first
        self._stored: PrefixIndex[SequenceCache] = PrefixIndex()
        self._filling: PrefixIndex[SequenceCache] = PrefixIndex()

    def open(self, choice: Choice, priority: int) -> SequenceCache | None:
        """Return a choice's cache; None while another is computing much of the same prompt."""
        if cache := self._live.get(choice):
            return cache
        canvas, policy = choice.task.canvas, choice.task.decoding.cache
        length, grid, prompt, contents = canvas.total_length, canvas.grid, None, range(0)
        window: CachePolicy
        if grid is None:
            window = FullAttentionPolicy(policy, length, choice.task.model.family.shift)
        else:
            if self._max_idle and policy != "none":
                prompt = _prompt_key(choice, grid)
                if (found := self._find_prefix(prompt, grid, priority)) is None:
                    return None
                contents = found
            window = BlockCausalPolicy(grid, length, len(contents), cached=policy != "none")
        extent = self._allocate(length, contents)
        cache = self._live[choice] = SequenceCache(window, extent, prompt, priority)
        self.tokens_reused += len(contents)
        if prompt is not None:
            self._filling.add(cache, prompt)
        return cache

    def note_prompt_stored(self, cache: SequenceCache) -> None:
        """Offer a sequence's prompt to others, now that it has been computed."""
        if cache in self._filling and cache.prompt is not None:
            self._filling.discard(cache)
            self._stored.add(cache, cache.prompt)

    def has_room(self, length: int) -> bool:
        """Return whether a further sequence fits beside the running ones."""
        reclaimable = sum(cache.extent.length for cache in self._idle)
        return self.pool.slots_in_use - reclaimable + length <= self.pool.capacity

    def clone(self, cache: SequenceCache, window: CachePolicy) -> SequenceCache:
        """Return a copy that belongs to no choice yet. `adopt` or `drop` it."""
        contents = self.pool.locate(cache.extent, window.num_stored)
        return SequenceCache(copy(window), self._allocate(cache.extent.length, contents))

    def adopt(self, choice: Choice, clone: SequenceCache) -> None:
        """Make a clone's contents a choice's own."""
        cache = self._live.setdefault(choice, clone)
        if cache is not clone:
            self.pool.free(cache.extent)
            cache.window, cache.extent = clone.window, clone.extent
            cache.last_answer = clone.last_answer

    def drop(self, cache: SequenceCache) -> None:
        """Free a cache that no choice holds."""
        self._idle.pop(cache, None)
        self._stored.discard(cache)
        self._filling.discard(cache)
        self.pool.free(cache.extent)

    def release(self, choice: Choice) -> None:
        """Let go of a choice's cache, if it has one."""
        if (cache := self._live.pop(choice, None)) is None:
            return
        if cache not in self._stored:
            self.drop(cache)
            return
        cache.last_answer, self._idle[cache] = None, None
        if len(self._idle) > self._max_idle:
            self.drop(next(iter(self._idle)))

    def _find_prefix(self, prompt: np.ndarray, grid: BlockMask, priority: int) -> range | None:
        """Return the slots that hold the prompt's start, or None if waiting would give more."""
        donor, matched = self._stored.best_match(prompt)
        leader, coming = self._filling.best_match(prompt)
        if leader and leader.priority <= priority and coming >= matched + _WORTH_WAITING_TOKENS:
            return None
        if donor is None:
            return range(0)
        if donor in self._idle:
            self._idle[donor] = self._idle.pop(donor)
        return self.pool.locate(donor.extent, grid.block_start(matched - 1))

    def _allocate(self, length: int, contents: range) -> Extent:
        while self._idle and not self.pool.has_gap(length):
            self.drop(next(iter(self._idle)))
        return self.pool.allocate(length, contents)


def _prompt_key(choice: Choice, grid: BlockMask) -> np.ndarray:
    """Return the prompt's whole blocks, behind one number for the grid, which must match too."""
    end = grid.block_start(len(choice.task.canvas.prompt_ids))
    return np.concatenate([[grid.size << 32 | grid.offset], choice.tokens[:end]])
