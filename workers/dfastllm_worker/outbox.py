"""Writes updates to Redis beside the model's step."""

import asyncio
from collections.abc import Callable

from dfastllm.broker.leases import Leases
from dfastllm_worker.attempt import Attempt


class Outbox:
    """Writes at once; while a write is in flight, later updates merge into the next.

    Args:
        leases: The queue.
        on_gone: Called when an attempt's last write is done, or its lease turns out to be lost.
            Its second argument says whether the write took effect.
    """

    def __init__(self, leases: Leases, on_gone: Callable[[Attempt, bool], None]) -> None:
        self._leases = leases
        self._on_gone = on_gone
        self._due: dict[Attempt, None] = {}
        self._has_mail = asyncio.Event()

    def post(self, attempt: Attempt) -> None:
        """Have an attempt's updates written."""
        self._due[attempt] = None
        self._has_mail.set()

    async def run(self) -> None:
        """Write until cancelled."""
        while True:
            await self._has_mail.wait()
            self._has_mail.clear()
            due, self._due = self._due, {}
            await self._write(list(due))

    async def _write(self, due: list[Attempt]) -> None:
        # Everything is taken before the first await, after which more updates can arrive.
        going_on = {a: a.take_write() for a in due if not a.is_over}
        ending = {a: (a.take_write(), a.outcome) for a in due if a.outcome is not None}
        leaving = {a: (a.take_write(), a.release_cause) for a in due if a.release_cause is not None}

        held = await self._leases.publish(list(going_on.values()))
        for attempt, is_held in zip(going_on, held, strict=True):
            if not is_held:
                self._on_gone(attempt, False)
        held = await self._leases.finish(list(ending.values()))
        held += await self._leases.release(list(leaving.values()))
        for attempt, was_held in zip([*ending, *leaving], held, strict=True):
            self._on_gone(attempt, was_held)
