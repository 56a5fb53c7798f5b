"""What all of a client's waiters share, and the time limit that each has of its own."""

import asyncio
import builtins
import logging
import sqlite3
import time
from collections.abc import Awaitable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import TypeVar

from dfastllm.api.validation import check_seconds
from dfastllm.broker import requests
from dfastllm.broker.notifier import Notifier
from dfastllm.broker.redis.connection import Connection
from dfastllm.broker.stats import queue_names
from dfastllm.broker.tasks import cancel_all
from dfastllm.errors import BrokerError, DFastLLMError, TimeoutError
from dfastllm.settings import QueueSettings
from dfastllm_producer.client.batcher import Batcher

logger = logging.getLogger(__name__)

POLL_SECONDS = 1.0
_ABANDON_SECONDS, _ABANDON_SECONDS_EACH = 2.0, 0.001
_LOOKUP_SECONDS = 1.0
_CLEANUP_SECONDS = 4.0
_MOST_NAMES = 10
_FIRST_WARNING_SECONDS, _WARNING_INTERVAL_SECONDS = 1.5, 60.0

T = TypeVar("T")


class Session:
    """One client's connections, notifier and batched calls. It belongs to one event loop.

    Attributes:
        worker_timeout: How long a wait may go on while the queue has no worker.
        interrupted_runs: The answers of each `run` that did not return, by a digest of its call.
    """

    def __init__(self, settings: QueueSettings) -> None:
        self._connection = Connection(settings)
        self._notifier = Notifier(self._connection, POLL_SECONDS)
        self._submits = Batcher(partial(requests.submit_each, self._connection))
        self._reads = Batcher(partial(requests.read, self._connection))
        self._reads_on = Batcher(partial(requests.read_on, self._connection))
        self._settles = Batcher(partial(requests.settle, self._connection))
        self._aborts = Batcher(partial(requests.abort, self._connection))
        self._abandoning: set[asyncio.Task[None]] = set()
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

    async def submit(self, submission: requests.Submission) -> None:
        """Have all of some requests accepted, or none."""
        try:
            refusal = await self._submits.ask(submission, submission.size)
        except BrokerError as error:  # it may have been accepted, so a retry needs its id
            first, *others = submission.requests
            error.request_id = None if others else first.request_id
            raise
        if refusal:
            raise refusal

    async def read(self, request_id: str, cursor: str) -> requests.Reply:
        """Look at a request, and read its reply."""
        reply = await self._reads.ask((request_id, cursor))
        if reply.status == "due":
            await self._settles.ask(request_id)
            reply = await self._reads.ask((request_id, cursor))
        return reply

    async def read_on(self, request_id: str, cursor: str, size: int) -> requests.Entries | None:
        """Return what follows an entry, in about `size` bytes, or None if only `read` can tell."""
        return await self._reads_on.ask((request_id, cursor), size)

    async def abort(self, request_ids: Sequence[str]) -> list[bool]:
        """Abort requests, and return whether each id is known."""
        wanted = set(request_ids)
        # A submit whose caller has left goes on for the rest of its batch, and must not come later.
        if calls := self._submits.calls_with(
            lambda submission: any(each.request_id in wanted for each in submission.requests)
        ):
            await asyncio.wait(calls)
        return await asyncio.gather(*map(self._aborts.ask, request_ids))

    async def abandon(self, request_ids: Sequence[str]) -> None:
        """Abort what nobody will read, without hiding or long delaying the error that led here."""

        async def abort() -> None:
            with suppress(DFastLLMError):
                await self.abort(request_ids)

        self._abandoning.add(task := asyncio.create_task(abort()))
        task.add_done_callback(self._abandoning.remove)
        seconds = _ABANDON_SECONDS + _ABANDON_SECONDS_EACH * len(request_ids)
        await asyncio.wait([task], timeout=seconds)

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
        for batcher in (self._submits, self._reads, self._reads_on, self._settles, self._aborts):
            await batcher.close()
        await cancel_all(list(self._abandoning))
        await self._notifier.close()
        if self._cleanups:
            await asyncio.wait(self._cleanups, timeout=_CLEANUP_SECONDS)
        while self.interrupted_runs:
            self.interrupted_runs.popitem()[1].close()
        await self._connection.close()


class Deadline:
    """One caller's time limit, and what to say when it runs out."""

    _LAST_LOOK_SECONDS = 1.0

    def __init__(
        self, session: Session, timeout: float | None, request_id: str | None = None
    ) -> None:
        self._session = session
        self._timeout = check_seconds("timeout", timeout)
        self._request_id = request_id
        self._live_workers: int | None = None
        self.restart()

    def restart(self) -> None:
        """Give the full time again."""
        self._expires_at = None if self._timeout is None else time.monotonic() + self._timeout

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

    async def wait(self, notified: asyncio.Event, live_workers: int) -> None:
        """Wait for a notification after a look that found nothing; or raise, if the time is up."""
        self._live_workers = live_workers
        await self._session.note_workers(live_workers)
        left = self._seconds_left()
        if left is not None and left <= 0:
            raise self.error()
        with suppress(asyncio.TimeoutError):
            async with asyncio.timeout(left):
                await notified.wait()

    def error(self, cause: str | None = None) -> TimeoutError:
        """Return the error for a wait that has run out."""
        cause = cause or (self._session.no_worker_advice if self._live_workers == 0 else None)
        return TimeoutError(
            f"no answer within {self._timeout:g} s" + (f", because {cause}" if cause else ""),
            timeout_seconds=self._timeout,
            request_id=self._request_id,
        )

    def _seconds_left(self) -> float | None:
        return None if self._expires_at is None else self._expires_at - time.monotonic()
