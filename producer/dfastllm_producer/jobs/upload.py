"""Sending a job's rows to Redis, in calls of bounded size."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from dfastllm.broker import jobs
from dfastllm.broker.jobs import JobHeader, QueuedRow
from dfastllm.broker.redis.connection import Connection
from dfastllm.broker.requests import MAX_CALL_ITEMS, in_calls
from dfastllm.errors import DFastLLMError, QueueFullError, ValidationError
from dfastllm_producer.client.loop_thread import Invoke, invoke_here
from dfastllm_producer.jobs.plan import JobPlan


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

    async def end(self, total: int) -> None:
        """Say that the job has this many rows, and no more will come."""
        await jobs.add_rows(self._connection, self._header, [], total)


async def upload(
    connection: Connection, plan: JobPlan, invoke: Invoke = invoke_here, num_skipped: int = 0
) -> None:
    """Send a whole job. Sending it again adds only the rows that are missing.

    Args:
        connection: The queue.
        plan: The job.
        invoke: Reads each call's rows, while the call before is in flight.
        num_skipped: The rows before the plan's, which are known to be there.
    """
    sender, calls, total = RowSender(connection, plan.header), in_calls(plan.rows), num_skipped
    rows = await invoke(lambda: next(calls, None))
    while rows:
        total, sender.unsent = total + len(rows), rows
        sending = asyncio.ensure_future(sender.flush())
        try:
            try:
                rows = await invoke(lambda: next(calls, None))
            except Exception:
                await sending  # so that all the rows before a fault are in Redis
                raise
            await sending
        finally:
            sending.cancel()
    await sender.end(total)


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
