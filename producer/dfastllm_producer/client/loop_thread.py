"""Runs coroutines for synchronous callers."""

import asyncio
import os
import sys
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, Protocol, TypeVar

from dfastllm.errors import BrokerError

T = TypeVar("T")

_CLEANUP_SECONDS = 4
_WAKE_SECONDS = 0.2


class Invoke(Protocol):
    """Calls a function on some thread, as `asyncio.to_thread` does."""

    def __call__(self, function: Callable[[], T], /) -> Awaitable[T]:
        """Return what it returns."""


async def invoke_here(function: Callable[[], T]) -> T:
    """Call a function on the event loop's own thread."""
    return function()


class LoopThread:
    """An event loop on a daemon thread. Any number of threads can call through it."""

    def __init__(self) -> None:
        # Windows' default loop would take over the main thread's signals, and never give them back.
        self._loop = (
            asyncio.SelectorEventLoop() if sys.platform == "win32" else asyncio.new_event_loop()
        )
        self._lock = threading.RLock()  # the garbage collector may close it during a call
        self._thread = threading.Thread(target=self._serve, name="dfastllm-client", daemon=True)
        self._process = os.getpid()
        self._closing: Future[None] | None = None
        self._thread.start()

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked child, which has neither the thread nor a right to the loop."""
        return self._process != os.getpid()

    def call(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine to its end. Ctrl-C cancels it, and waits a moment for its clean-up."""
        return self._wait(coroutine, SimpleQueue())

    def call_with_invoke(self, begin: Callable[[Invoke], Coroutine[Any, Any, T]]) -> T:
        """Run a coroutine that has some of its work done on the caller's thread."""
        calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()

        async def invoke(function: Callable[[], Any]) -> Any:
            outcome: Future[Any] = Future()
            calls.put(lambda: _settle(outcome, function))
            return await asyncio.wrap_future(outcome)

        return self._wait(begin(invoke), calls)

    def iterate(self, items: AsyncGenerator[T]) -> Iterator[T]:
        """Yield what an asynchronous generator yields. In a forked child, it just ends."""

        async def advance() -> tuple[T] | None:
            async for item in items:
                return (item,)
            return None

        async def finish() -> None:
            with suppress(RuntimeError):  # after Ctrl-C, the cancellation is already ending it
                await items.aclose()

        try:
            while not self.is_inherited and (box := self.call(advance())):
                yield box[0]
        finally:
            # Not waited for: the garbage collector may run this on any thread, ours included.
            with suppress(RuntimeError):
                if not self.is_inherited:
                    self._loop.call_soon_threadsafe(lambda: self._loop.create_task(finish()))

    def close(self, last: Callable[[], Awaitable[None]], *, wait: bool = True) -> None:
        """Run a last coroutine, and stop once the others have ended."""

        async def wind_down() -> None:
            await last()
            if others := asyncio.all_tasks() - {asyncio.current_task()}:
                await asyncio.wait(others)

        with self._lock:
            if self._closing:
                return
            self._closing = closing = asyncio.run_coroutine_threadsafe(wind_down(), self._loop)
        closing.add_done_callback(lambda _: self._loop.call_soon_threadsafe(self._loop.stop))
        if wait:
            closing.result()
            self._thread.join()

    def _wait(
        self, coroutine: Coroutine[Any, Any, T], calls: "SimpleQueue[Callable[[], None] | None]"
    ) -> T:
        has_ended = threading.Event()

        async def run() -> T:
            try:
                return await coroutine
            finally:
                has_ended.set()

        with self._lock:
            if self._closing:
                coroutine.close()
                raise BrokerError("the client is closed")
            future = asyncio.run_coroutine_threadsafe(run(), self._loop)
        try:
            future.add_done_callback(lambda _: calls.put(None))
            while call := _next_item(calls):
                call()
            return future.result()
        finally:
            if future.cancel():
                has_ended.wait(_CLEANUP_SECONDS)

    def _serve(self) -> None:
        self._loop.run_forever()
        self._loop.run_until_complete(self._loop.shutdown_asyncgens())
        self._loop.close()


def _next_item(items: "SimpleQueue[T]") -> T:
    """Wait in short turns: on Windows, or once Polars is imported, Ctrl-C ends no longer wait."""
    while True:
        with suppress(Empty):
            return items.get(timeout=_WAKE_SECONDS)


def _settle(outcome: Future[T], function: Callable[[], T]) -> None:
    if outcome.set_running_or_notify_cancel():
        try:
            outcome.set_result(function())
        except Exception as error:
            outcome.set_exception(error)
