"""Sending a job's rows to Redis, in calls of bounded size."""

import asyncio
import hashlib
import sqlite3
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, closing, contextmanager, suppress

from dfastllm.broker import jobs
from dfastllm.broker.jobs import JobHeader, QueuedRow
from dfastllm.broker.redis.connection import Connection
from dfastllm.broker.requests import MAX_CALL_ITEMS, in_calls
from dfastllm.broker.row_wire import SharedMessage
from dfastllm.errors import DFastLLMError, QueueFullError, ValidationError
from dfastllm_producer.client.loop_thread import Invoke, invoke_here
from dfastllm_producer.jobs.plan import JobPlan
from dfastllm_producer.jobs.stores import KEY_BYTES, explaining_errors, placeholders


class RowSender:
    """Adds rows to a job.

    Attributes:
        unsent: The rows that Redis has not taken yet.
    """

    def __init__(self, connection: Connection, header: JobHeader) -> None:
        self._connection = connection
        self._header = header
        self._call_rows = MAX_CALL_ITEMS
        self.unsent: list[QueuedRow] = []

    async def flush(self, num_unread: int | None = None) -> None:
        """Send them all. After a `QueueFullError`, it can be called again.

        Args:
            num_unread: For a windowed job, the rows that are still to come after these.
        """
        while self.unsent:
            call = next(in_calls(self.unsent[: self._call_rows]))
            left = None if num_unread is None else num_unread + len(self.unsent) - len(call)
            try:
                await jobs.add_rows(self._connection, self._header, call, unsent=left)
            except QueueFullError:
                # Redis counts the call itself, so a large one might be refused for ever.
                self._call_rows = max(1, len(call) // 2)
                raise
            del self.unsent[: len(call)]
            self._call_rows = min(MAX_CALL_ITEMS, self._call_rows + 1 + self._call_rows // 4)

    async def send(self, rows: list[QueuedRow]) -> None:
        """Send some rows, in ever smaller calls until Redis has no room even for one."""
        self.unsent = rows
        for _ in range(MAX_CALL_ITEMS.bit_length()):
            with suppress(QueueFullError):
                await self.flush()
        await self.flush()


class Deduplicator:
    """Remembers the original of each request, the first row that made it, in a temporary file."""

    def __init__(self, header: JobHeader) -> None:
        self._shared = SharedMessage.decode(header.shared)
        self._database = sqlite3.connect("")
        self._database.executescript(
            "PRAGMA cache_size = -20000;"
            "CREATE TABLE originals (key BLOB PRIMARY KEY, number INTEGER) WITHOUT ROWID"
        )

    def close(self) -> None:
        """Free the file."""
        self._database.close()

    def marked(self, rows: list[QueuedRow]) -> list[QueuedRow]:
        """Give each duplicate its original. That has its priority too, so it waits no longer."""
        keys = {
            row.number: hashlib.blake2b(b"%d" % row.priority + row.payload).digest()[:KEY_BYTES]
            for row in rows
            if not row.rejection and self._shared.draws(row.payload) == "none"
        }
        with explaining_errors(None, "submit it again"):
            query = "INSERT OR IGNORE INTO originals (number, key) VALUES (?, ?)"
            if self._database.executemany(query, keys.items()).rowcount == len(keys):
                return rows
            query = f"SELECT key, number FROM originals WHERE key IN ({placeholders(keys)})"
            firsts = dict(self._database.execute(query, [*keys.values()]))
        originals = {number: firsts[key] for number, key in keys.items() if firsts[key] != number}
        return [row._replace(original=originals.get(row.number, 0)) for row in rows]


async def upload_pages(
    connection: Connection,
    header: JobHeader,
    pages: AsyncGenerator[list[QueuedRow]],
    num_sent: int = 0,
) -> None:
    """Send a whole job. To send it again adds only what is missing.

    Args:
        connection: The queue.
        header: The job.
        pages: The rest of its rows, in order. Each is read while the one before is in flight.
        num_sent: Its first rows, which are known to be there.

    Raises:
        QueueFullError: If Redis has no room. The rows that it took stay.
    """
    sender, total = RowSender(connection, header), num_sent
    async with aclosing(pages):
        rows = await anext(pages, None)
        while rows is not None:
            total += len(rows)
            sending = asyncio.ensure_future(sender.send(rows))
            try:
                try:
                    rows = await anext(pages, None)
                except Exception:
                    await sending  # so that all the rows before a fault are in Redis
                    raise
                await sending
            finally:
                sending.cancel()
    await jobs.add_rows(connection, header, [], total)


async def upload(
    connection: Connection, plan: JobPlan, invoke: Invoke = invoke_here, num_sent: int = 0
) -> None:
    """Send a plan, whose rows `invoke` reads, and queue each request once. See `upload_pages`."""
    calls = in_calls(plan.rows)

    async def pages() -> AsyncGenerator[list[QueuedRow]]:
        with closing(Deduplicator(plan.header)) as deduplicator:
            while rows := await invoke(lambda: next(calls, None)):
                yield deduplicator.marked(rows)

    await upload_pages(connection, plan.header, pages(), num_sent)


@contextmanager
def naming_the_job(job_id: str) -> Iterator[None]:
    """Tell whoever gets an error which job is left half sent, since its id may be our own."""
    try:
        yield
    except BaseException as error:
        if isinstance(error, DFastLLMError):
            error.request_id = job_id
        if not (isinstance(error, ValidationError) and error.field == "job_id"):
            error.add_note(f"Submit again with job_id={job_id!r} to go on, or delete that job.")
        raise
