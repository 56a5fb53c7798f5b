"""Following a job that lives in Redis, and reading its results in input order."""

import logging
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import Any, NamedTuple

from dfastllm.broker import jobs, wire
from dfastllm.broker.jobs import JobStatus
from dfastllm.broker.redis.connection import Connection
from dfastllm.broker.requests import MAX_CALL_ITEMS
from dfastllm.errors import BrokerError, ValidationError
from dfastllm_producer.client.session import Deadline, Session
from dfastllm_producer.jobs.results import JobInfo, RowResult, build_result, warn_of_corrections

logger = logging.getLogger(__name__)


class ResultPage(NamedTuple):
    """Consecutive rows' terminal events, from row `first` on. An unfinished row's is empty."""

    status: JobStatus
    info: JobInfo
    first: int
    events: list[wire.Event]

    def ended(self) -> Iterator[tuple[int, wire.Event]]:
        """Yield the rows that have ended, with their numbers."""
        return ((n, event) for n, event in enumerate(self.events, start=self.first) if event)

    def results(self) -> list[RowResult]:
        """Return their rows of the output."""
        job_id, info, results = self.status.job_id, self.info, []
        for number, event in self.ended():
            outcome = wire.decode_row_output(event, info.num_choices)
            result = build_result(job_id, info, number, event[b"meta"], outcome)
            results.append(result._replace(origin="duplicate") if b"original" in event else result)
        return results


def warn_of_hold(job_id: str) -> None:
    """Say why workers are leaving a job alone."""
    logger.warning(
        "job %s waits, since more results would fill Redis's memory: delete finished jobs, or "
        "raise maxmemory",
        job_id,
    )


async def read_page(
    connection: Connection, job_id: str, first: int = 1, count: int = MAX_CALL_ITEMS
) -> ResultPage:
    """Read up to `count` rows, without waiting.

    Raises:
        ValidationError: For the job of a `run`.
    """
    status, info, events = await jobs.read_rows(connection, job_id, first, count)
    # Not every such job is marked, but its rows have no `meta`.
    if status.is_windowed or any(event and not event.get(b"meta") for event in events):
        raise ValidationError(
            f"job {job_id} belongs to a run, which takes its results out of Redis as they come: "
            "they are in that run's output",
            field="job_id",
            value=job_id,
        )
    return ResultPage(status, JobInfo.decode(info), first, events)


async def follow_results(
    session: Session, job_id: str, *, partial: bool, timeout: float | None, first: int = 1
) -> AsyncGenerator[list[RowResult]]:
    """Yield the results from row `first` on, waiting for each unless `partial`."""
    deadline, count, has_warned = Deadline(session, timeout), MAX_CALL_ITEMS, False
    is_outdated = False
    with session.watch(session.connection.keys.results(job_id)) as notified:
        while True:
            notified.clear()
            page = await deadline.bound(read_page(session.connection, job_id, first, count))
            status, events = page.status, page.events
            end = status.last_row if partial else status.total
            if end is not None and first > end:
                return
            if not partial:
                del events[next((i for i, event in enumerate(events) if not event), len(events)) :]
                # Rows behind an unfinished one are read in vain, so ask for few when close.
                count = min(2 * len(events) + 1, MAX_CALL_ITEMS)
            if events:
                results = page.results()
                is_outdated = is_outdated or warn_of_corrections(
                    (result.signature for result in results), "submit them as a new job"
                )
                yield results
                first += len(events)
                deadline.restart()
                session.note_served()
            elif status.submitted < status.last_row:
                raise jobs.rows_lost(job_id, status.last_row - status.submitted)
            elif status.finished:
                raise BrokerError(f"Redis no longer holds row {first} of job {job_id}")
            else:
                if status.is_held and not has_warned:
                    warn_of_hold(job_id)
                    has_warned = True
                await deadline.wait(notified, status.workers)


class AsyncJob:
    """A submitted job. Every call raises `NotFoundError` once it has expired or been deleted."""

    def __init__(self, session: Session, job_id: str) -> None:
        self._session = session
        self.job_id = job_id

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.job_id}>"

    async def status(self) -> JobStatus:
        """Count its rows by state."""
        return await jobs.read_status(self._session.connection, self.job_id)

    async def results(
        self, *, partial: bool = False, timeout: float | None = None
    ) -> AsyncGenerator[dict[str, Any]]:
        """Yield the output rows in input order. A failed row has an `error`; it does not raise.

        Args:
            partial: Leave out unfinished rows, instead of waiting for them.
            timeout: The longest wait for any one row.
        """
        pages = follow_results(self._session, self.job_id, partial=partial, timeout=timeout)
        async with aclosing(pages):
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
