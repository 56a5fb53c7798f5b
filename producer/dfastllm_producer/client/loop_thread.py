"""Runs coroutines for synchronous callers."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from dfastllm.errors import BrokerError

T = TypeVar("T")


class LoopThread:
    """An event loop on a daemon thread. Any number of threads can call through it."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._serve, name="dfastllm-client", daemon=True)
        self.is_closed = False
        self._thread.start()

    def start(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        """Begin a coroutine."""
        with self._lock:
            if self.is_closed:
                coroutine.close()
                raise BrokerError("the client is closed")
            return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def call(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine to its end. Ctrl-C cancels it."""
        future = self.start(coroutine)
        try:
            return future.result()
        finally:
            future.cancel()

    def iterate(self, items: AsyncGenerator[T]) -> Iterator[T]:
        """Yield what an asynchronous generator yields."""

        async def advance() -> tuple[T] | None:
            async for item in items:
                return (item,)
            return None

        async def finish() -> None:
            with suppress(RuntimeError):  # after Ctrl-C, the cancellation is already ending it
                await items.aclose()

        try:
            while box := self.call(advance()):
                yield box[0]
        finally:
            # Not waited for: the garbage collector may run this on any thread, ours included.
            with suppress(RuntimeError):
                self._loop.call_soon_threadsafe(lambda: self._loop.create_task(finish()))

    def close(self, last: Coroutine[Any, Any, None]) -> None:
        """Run a last coroutine, and stop once the others have ended."""

        async def wind_down() -> None:
            # A call that Ctrl-C has just cancelled gets a moment to abort its request.
            if cancelled := [task for task in asyncio.all_tasks() if task.cancelling()]:
                await asyncio.wait(cancelled, timeout=3)
            await last
            if others := asyncio.all_tasks() - {asyncio.current_task()}:
                await asyncio.wait(others)

        with self._lock:
            if self.is_closed:
                last.close()
                return
            self.is_closed = True
        asyncio.run_coroutine_threadsafe(wind_down(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    def _serve(self) -> None:
        self._loop.run_forever()
        self._loop.run_until_complete(self._loop.shutdown_asyncgens())
        self._loop.close()
