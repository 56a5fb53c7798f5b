"""What all of a client's waiters share: a few connections, a notifier and batched reads."""

import asyncio
import logging
import sqlite3
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from dfastllm.broker import requests
from dfastllm.broker.notifier import Notifier
from dfastllm.broker.queues import queue_names
from dfastllm.broker.redis.connection import Connection
from dfastllm.errors import BrokerError, DFastLLMError
from dfastllm.settings import QueueSettings

logger = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
_READS_PER_CALL = 200
_LOOKUP_SECONDS = 1.0
_CLEANUP_SECONDS = 4.0
_MOST_NAMES = 10
_FIRST_WARNING_SECONDS, _WARNING_INTERVAL_SECONDS = 1.5, 60.0


class Session:
    """One client's connections to its queue. It belongs to one event loop.

    Attributes:
        worker_timeout: How long a wait may go on while the queue has no worker.
        interrupted_runs: The answers of each `run` that did not return, by a digest of its call.
    """

    def __init__(self, settings: QueueSettings) -> None:
        self._connection = Connection(settings)
        self._notifier = Notifier(self._connection, _POLL_SECONDS)
        self._reads: list[tuple[tuple[str, str], asyncio.Future[requests.Reply]]] = []
        self._reader: asyncio.Task[None] | None = None
        self._unserved_since: float | None = None
        self._warn_at = 0.0
        self.worker_timeout: float | None = None
        self.interrupted_runs: dict[bytes, sqlite3.Connection] = {}
        self._is_closed = False
        self._cleanups: set[asyncio.Future[None]] = set()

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

    async def explain_no_worker(self) -> str:
        """Return that advice, with the queues that do have a worker if Redis soon tells them."""
        names: list[str] = []
        with suppress(DFastLLMError, TimeoutError):
            async with asyncio.timeout(_LOOKUP_SECONDS):
                names = await queue_names(self.connection, with_workers=True)
        if not (others := [name for name in names if name != self._connection.settings.queue]):
            return self.no_worker_advice
        listed = ", ".join(others[:_MOST_NAMES]) + ", …" * (len(others) > _MOST_NAMES)
        return f"{self.no_worker_advice}, or choose a queue that has one ({listed})"

    def watch(self, channel: str) -> AbstractContextManager[asyncio.Event]:
        """Yield an event that is set when a stream may have grown."""
        return self._notifier.listen(channel)

    @contextmanager
    def delaying_close(self) -> Iterator[Connection]:
        """Yield the connection, which `close` keeps open for a moment so that we can clean up."""
        connection, done = self.connection, asyncio.get_running_loop().create_future()
        self._cleanups.add(done)
        try:
            yield connection
        finally:
            self._cleanups.remove(done)
            done.set_result(None)

    async def read(self, request_id: str, cursor: str) -> requests.Reply:
        """Read one reply, in the same call as everyone else who is waiting to."""
        reply: asyncio.Future[requests.Reply] = asyncio.get_running_loop().create_future()
        self._reads.append(((request_id, cursor), reply))
        if self._reader is None or self._reader.done():
            self._reader = asyncio.create_task(self._serve_reads())
        return await reply

    def note_served(self) -> None:
        """Note that a worker, or an answer from one, was seen."""
        self._unserved_since = None

    async def note_workers(self, live_workers: int, *, is_one_loading: bool = False) -> None:
        """Warn, now and then, while somebody waits on a queue that has no worker.

        Raises:
            BrokerError: Once that has lasted for `worker_timeout`.
        """
        if live_workers:
            self.note_served()
            return
        now, limit = time.monotonic(), self.worker_timeout
        if self._unserved_since is None:
            self._unserved_since, self._warn_at = now, now + _FIRST_WARNING_SECONDS
        if limit is not None and now - self._unserved_since >= limit:
            cause = (
                "the model is still loading" if is_one_loading else await self.explain_no_worker()
            )
            raise BrokerError(f"gave up after {limit:g} s, because {cause}")
        if now >= self._warn_at and not is_one_loading:
            self._warn_at = now + _WARNING_INTERVAL_SECONDS
            logger.warning("waiting, because %s", await self.explain_no_worker())

    async def close(self) -> None:
        """Close the connections. Whoever still waits gets a `BrokerError`."""
        self._is_closed = True
        if self._reader:
            self._reader.cancel()
            await asyncio.wait([self._reader])
        self._fail_reads(BrokerError("the client is closed"))
        await self._notifier.close()
        if self._cleanups:
            await asyncio.wait(self._cleanups, timeout=_CLEANUP_SECONDS)
        while self.interrupted_runs:
            self.interrupted_runs.popitem()[1].close()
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
