"""Following a job that lives in Redis."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from dfastllm.broker import jobs, wire
from dfastllm.broker.jobs import JobStatus
from dfastllm.broker.requests import MAX_CALL_ITEMS
from dfastllm.errors import BrokerError
from dfastllm_producer.client.deadline import Deadline
from dfastllm_producer.client.session import Session
from dfastllm_producer.jobs.results import JobInfo, RowResult, build_result


class AsyncJob:
    """A submitted job. Every call raises `NotFoundError` once it has expired or been deleted."""

    def __init__(self, session: Session, job_id: str) -> None:
        self._session = session
        self.job_id = job_id

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.job_id}>"

    async def status(self) -> JobStatus:
        """Count its rows by state."""
        return (await jobs.read_rows(self._session.connection, self.job_id)).status

    async def results(
        self, *, partial: bool = False, timeout: float | None = None
    ) -> AsyncGenerator[dict[str, Any]]:
        """Yield the output rows in input order. A failed row has an `error`; it does not raise.

        Args:
            partial: Leave out unfinished rows, instead of waiting for them.
            timeout: The longest wait for any one row.
        """
        async with aclosing(self._pages(partial=partial, timeout=timeout)) as pages:
            async for page in pages:
                for result in page:
                    yield result.row

    async def abort(self) -> None:
        """End all its unfinished rows: the waiting ones at once, the running ones within a step."""
        await jobs.sweep(self._session.connection, self.job_id, "abort")

    async def retry(self) -> int:
        """Queue its failed and aborted rows again, and return how many."""
        return await jobs.sweep(self._session.connection, self.job_id, "retry")

    async def delete(self) -> None:
        """Stop it, and remove it with its results."""
        await jobs.sweep(self._session.connection, self.job_id, "delete")

    async def _pages(
        self, *, partial: bool, timeout: float | None
    ) -> AsyncGenerator[list[RowResult]]:
        deadline = Deadline(self._session, timeout)
        number, count = 1, MAX_CALL_ITEMS
        with self._session.watch(self._session.connection.keys.results(self.job_id)) as notified:
            while True:
                notified.clear()
                status, info, events = await deadline.bound(
                    jobs.read_rows(self._session.connection, self.job_id, number, count)
                )
                end = status.last_row if partial else status.total
                if end is not None and number > end:
                    return
                if not partial:
                    events = events[: next((i for i, e in enumerate(events) if not e), len(events))]
                    # Rows behind an unfinished one are read in vain, so ask for few when close.
                    count = min(2 * len(events) + 1, MAX_CALL_ITEMS)
                if events:
                    yield self._results(JobInfo.decode(info), number, events)
                    number += len(events)
                    deadline.restart()
                    self._session.note_served()
                elif status.submitted < status.last_row:
                    raise jobs.rows_lost(self.job_id, status.last_row - status.submitted)
                elif status.finished:
                    raise BrokerError(f"Redis no longer holds row {number} of job {self.job_id}")
                else:
                    await deadline.wait(notified, status.workers)

    def _results(self, info: JobInfo, first: int, events: list[wire.Event]) -> list[RowResult]:
        return [
            build_result(
                self.job_id,
                info,
                number,
                event[b"meta"],
                wire.decode_row_output(event, info.num_choices),
            )
            for number, event in enumerate(events, start=first)
            if event
        ]
