"""Following a job that lives in Redis."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from dfastllm.broker import jobs
from dfastllm.broker.jobs import JobStatus
from dfastllm_producer.client.session import Session
from dfastllm_producer.jobs.reader import follow_results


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
