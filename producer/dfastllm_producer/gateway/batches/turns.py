"""Parsing on a thread, in short turns, so that no key's file holds up another's."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterator
from typing import TypeVar

T = TypeVar("T")

_TURN_SECONDS = 0.02


class Turns:
    """Keys take turns, however many batches each has.

    One turn runs at a time. More threads would parse no faster, but each would hold a line in
    memory, and compete with the event loop for the interpreter.
    """

    def __init__(self) -> None:
        self._thread = asyncio.Lock()
        self._by_owner: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def read(self, owner: str, steps: Iterator[T | None]) -> AsyncGenerator[list[T]]:
        """Yield the items of each turn. A step that has no item to give yields None."""
        has_more = True
        while has_more:
            async with self._by_owner[owner]:
                async with self._thread:
                    items, has_more, spent = await asyncio.to_thread(lambda: _one_turn(steps))
                # A line cannot be cut short, so its key pays for a long one with a rest.
                if spent > 2 * _TURN_SECONDS:
                    await asyncio.sleep(spent)
            if items:
                yield items


def _one_turn(steps: Iterator[T | None]) -> tuple[list[T], bool, float]:
    """Return some items, whether more may follow, and the processor time that they took."""
    items, end, start = [], time.monotonic() + _TURN_SECONDS, time.thread_time()
    for item in steps:
        if item is not None:
            items.append(item)
        if time.monotonic() > end:
            return items, True, time.thread_time() - start
    return items, False, time.thread_time() - start
