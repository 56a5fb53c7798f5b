"""The three things that cut a call short: its timeout, its caller's leaving, and a shutdown."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TypeAlias

from starlette.requests import ClientDisconnect
from starlette.types import Receive

from dfastllm_producer.openai.errors import ApiError, retry_after

_Interrupt: TypeAlias = Callable[[Exception], None]


class OpenRequests:
    """The calls under way, so that a shutdown can end each with a proper error."""

    def __init__(self) -> None:
        self._interrupts: set[_Interrupt] = set()

    @asynccontextmanager
    async def track(self) -> AsyncIterator[None]:
        """Count the block as one of them."""
        async with _interruptible() as interrupt:
            self._interrupts.add(interrupt)
            try:
                yield
            finally:
                self._interrupts.remove(interrupt)

    def cancel_all(self) -> None:
        """End them all, because the gateway stops."""
        message = "the gateway is shutting down: try again"
        for interrupt in self._interrupts:
            interrupt(ApiError(503, message, headers=retry_after(1)))


@asynccontextmanager
async def while_caller_waits(
    receive: Receive, seconds: float, explain: Callable[[], Awaitable[str]]
) -> AsyncIterator[None]:
    """Cancel the block, and raise the cause, if the caller leaves or the time runs out.

    Args:
        receive: Of a request whose body has been read.
        seconds: The time limit.
        explain: Gives the end of a timeout's message.
    """

    async def watch(interrupt: _Interrupt) -> None:
        try:
            async with asyncio.timeout(seconds):
                while (await receive())["type"] != "http.disconnect":
                    pass
        except TimeoutError:
            interrupt(ApiError(504, f"no whole answer within {seconds:g} s{await explain()}"))
        else:
            interrupt(ClientDisconnect())

    async with _interruptible() as interrupt:
        watcher = asyncio.create_task(watch(interrupt))
        try:
            yield
        finally:
            watcher.cancel()


@asynccontextmanager
async def _interruptible() -> AsyncIterator[_Interrupt]:
    """Yield a function that cancels the block, which then raises the error given. Call it once."""
    limit = asyncio.timeout(None)
    causes: list[Exception] = []

    def interrupt(cause: Exception) -> None:
        causes.append(cause)
        limit.reschedule(0)

    try:
        async with limit:
            yield interrupt
    except TimeoutError:
        if not limit.expired():  # the block's own
            raise
        raise causes[0] from None
