"""Finds, among many token sequences, the one that shares the longest start with another."""

from bisect import bisect_left
from typing import Generic, TypeVar

import numpy as np

T = TypeVar("T")


class PrefixIndex(Generic[T]):
    """A sorted list: the best match for a sequence is always one of its two neighbours."""

    def __init__(self) -> None:
        self._keys: list[bytes] = []
        self._items: list[T] = []
        self._key_of: dict[T, bytes] = {}

    def __contains__(self, item: T) -> bool:
        return item in self._key_of

    def add(self, item: T, tokens: np.ndarray) -> None:
        """File an item under a sequence of int64."""
        key = self._key_of[item] = tokens.tobytes()
        place = bisect_left(self._keys, key)
        self._keys.insert(place, key)
        self._items.insert(place, item)

    def discard(self, item: T) -> None:
        """Forget an item, if it is here."""
        if (key := self._key_of.pop(item, None)) is not None:
            place = self._items.index(item, bisect_left(self._keys, key))
            del self._keys[place], self._items[place]

    def best_match(self, tokens: np.ndarray) -> tuple[T | None, int]:
        """Return an item, and how many leading tokens it shares; None and 0 if none shares any."""
        place = bisect_left(self._keys, tokens.tobytes())
        best, longest = None, 0
        for near in range(max(0, place - 1), min(place + 1, len(self._keys))):
            other = np.frombuffer(self._keys[near], np.int64)[: len(tokens)]
            differences = np.flatnonzero(other != tokens[: len(other)])
            if (length := int(differences[0]) if len(differences) else len(other)) > longest:
                best, longest = self._items[near], length
        return best, longest
