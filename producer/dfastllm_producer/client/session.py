"""What all of a client's waiters share: a few connections, a notifier and batched reads."""

import asyncio
import logging
import time
from contextlib import AbstractContextManager

from dfastllm.broker import requests
from dfastllm.broker.connection import Connection
from dfastllm.broker.notifier import Notifier
from dfastllm.errors import BrokerError
from dfastllm.settings import QueueSettings

logger = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
_READS_PER_CALL = 200
_FIRST_WARNING_SECONDS, _WARNING_INTERVAL_SECONDS = 1.5, 60.0


class Session:
    """One client's connections to its queue. It belongs to one event loop."""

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
