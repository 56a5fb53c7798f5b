"""What all of a client's waiters share: a few connections, a notifier and batched reads."""

import asyncio
import builtins
import logging
import time
from collections.abc import Awaitable
from contextlib import AbstractContextManager, suppress
from typing import TypeVar

from dfastllm.broker import requests
from dfastllm.broker.connection import Connection
from dfastllm.broker.notifier import Notifier
from dfastllm.errors import BrokerError, TimeoutError
from dfastllm.settings import QueueSettings
from dfastllm.validation import check_seconds

logger = logging.getLogger(__name__)

T = TypeVar("T")

_POLL_SECONDS = 1.0
_READS_PER_CALL = 200
_FIRST_WARNING_SECONDS, _WARNING_INTERVAL_SECONDS = 1.5, 60.0


class Link:
    """One client's way to its queue. It belongs to one event loop."""

    def __init__(self, settings: QueueSettings) -> None:
        self._connection = Connection(settings)
        self._notifier = Notifier(self._connection, _POLL_SECONDS)
        self._reads: list[tuple[tuple[str, str], asyncio.Future[requests.Reply]]] = []
        self._reader: asyncio.Task[None] | None = None
        self._warn_at: float | None = None
        self._is_closed = False

    @property
    def connection(self) -> Connection:
        """The connection, unless the client has been closed."""
        if self._is_closed:
            raise BrokerError("the client is closed")
        return self._connection

    @property
    def no_worker_advice(self) -> str:
        """What to tell someone who waits on a queue without workers."""
        queue, address = self._connection.settings.queue, self._connection.address
        return f"no worker serves queue {queue} at {address}: start one with `dfastllm worker`"

    def watch(self, channel: str) -> AbstractContextManager[asyncio.Event]:
        """Yield an event that is set when a stream may have grown."""
        return self._notifier.listen(channel)

    async def read(self, request_id: str, cursor: str) -> requests.Reply:
        """Read one reply, in the same call as everyone else who is waiting to."""
        reply: asyncio.Future[requests.Reply] = asyncio.get_running_loop().create_future()
        self._reads.append(((request_id, cursor), reply))
        if self._reader is None or self._reader.done():
            self._reader = asyncio.create_task(self._serve_reads())
        return await reply

    def note_workers(self, live_workers: int) -> None:
        """Warn, now and then, while somebody waits on a queue that has no worker."""
        now = time.monotonic()
        if live_workers:
            self._warn_at = None
        elif self._warn_at is None:
            self._warn_at = now + _FIRST_WARNING_SECONDS
        elif now >= self._warn_at:
            self._warn_at = now + _WARNING_INTERVAL_SECONDS
            logger.warning("waiting, because %s", self.no_worker_advice)

    async def close(self) -> None:
        """Close the connections. Whoever still waits gets a `BrokerError`."""
        self._is_closed = True
        if self._reader:
            self._reader.cancel()
            await asyncio.wait([self._reader])
        self._fail_reads(BrokerError("the client is closed"))
        await self._notifier.close()
        await self._connection.close()

    async def _serve_reads(self) -> None:
        try:
            while batch := self._reads[:_READS_PER_CALL]:
                replies = await requests.read(self.connection, [cursor for cursor, _ in batch])
                del self._reads[: len(batch)]
                for (_, future), reply in zip(batch, replies, strict=True):
                    if not future.done():
                        future.set_result(reply)
        except Exception as error:
            self._fail_reads(error)

    def _fail_reads(self, error: Exception) -> None:
        reads, self._reads = self._reads, []
        for _, future in reads:
            if not future.done():
                future.set_exception(error)


class Patience:
    """One caller's time limit, and what to say when it runs out."""

    _LAST_LOOK_SECONDS = 1.0

    def __init__(self, link: Link, timeout: float | None, request_id: str | None = None) -> None:
        self._link = link
        self._timeout = check_seconds("timeout", timeout)
        self._request_id = request_id
        self._live_workers: int | None = None
        self.restart()

    def restart(self) -> None:
        """Give the full time again."""
        self._deadline = None if self._timeout is None else time.monotonic() + self._timeout

    async def bound(self, call: Awaitable[T]) -> T:
        """Await a call to Redis, with enough time that even `timeout=0` gets one look."""
        left = self._seconds_left()
        try:
            async with asyncio.timeout(
                None if left is None else max(left, self._LAST_LOOK_SECONDS)
            ):
                return await call
        except builtins.TimeoutError:
            raise self.error("Redis is not answering") from None

    async def wait(self, bell: asyncio.Event, live_workers: int) -> None:
        """Wait for a notification after a look that found nothing; or raise, if the time is up."""
        self._live_workers = live_workers
        self._link.note_workers(live_workers)
        left = self._seconds_left()
        if left is not None and left <= 0:
            raise self.error()
        with suppress(asyncio.TimeoutError):
            async with asyncio.timeout(left):
                await bell.wait()

    def error(self, cause: str | None = None) -> TimeoutError:
        """Return the error for a wait that has run out."""
        cause = cause or (self._link.no_worker_advice if self._live_workers == 0 else None)
        return TimeoutError(
            f"no answer within {self._timeout:g} s" + (f", because {cause}" if cause else ""),
            timeout_seconds=self._timeout,
            request_id=self._request_id,
        )

    def _seconds_left(self) -> float | None:
        return None if self._deadline is None else self._deadline - time.monotonic()
