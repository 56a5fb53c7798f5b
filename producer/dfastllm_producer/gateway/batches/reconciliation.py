"""One pass over a leased batch, which moves it as far as it can go.

Each step is saved, and safe to repeat. So a gateway may die anywhere, and the next pass, by any
gateway, goes on from the last step.
"""

import asyncio
import logging
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

from dfastllm.broker.gateway.records import BatchLease, RecordStore
from dfastllm.errors import BrokerError, ModelNotFoundError, NotFoundError, QueueFullError
from dfastllm_producer.gateway.batches.batch import Batch, BatchFailedError
from dfastllm_producer.gateway.batches.inputs import check_input, open_input, upload_job
from dfastllm_producer.gateway.batches.results import write_results
from dfastllm_producer.gateway.queues import Queues
from dfastllm_producer.gateway.stored import new_id
from dfastllm_producer.jobs.job import AsyncJob
from dfastllm_producer.openai.batches import BatchEnding
from dfastllm_producer.openai.errors import INTERNAL_MESSAGE, batch_fault

logger = logging.getLogger(__name__)

_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 5.0


class Reconciliation:
    """Holds `batch` as it was last saved."""

    def __init__(self, queues: Queues, lease: BatchLease) -> None:
        self._queues, self._lease = queues, lease
        self.batch = Batch.of(lease.record)
        self._records = RecordStore(queues.home, self.batch.owner)

    async def run(self) -> None:
        """Move the batch on, and give up the lease. After a `BrokerError` it just runs out."""
        try:
            if not self.batch.ending:
                await self._advance()
        except BrokerError:
            raise
        except Exception as error:
            await self._save(ending="failed", ended_at=_now(), faults=self._faults(error))
        if not self.batch.ending:
            await self._lease.hold("release", self._pause_seconds())
            return
        if self.batch.queue:
            with suppress(NotFoundError):
                await self._job.delete()
        await self._lease.hold("end")

    @property
    def _job(self) -> AsyncJob:
        assert self.batch.queue is not None
        return AsyncJob(self._queues.client(self.batch.queue)._session, self.batch.id)

    async def _advance(self) -> None:
        if not self.batch.in_progress_at:
            await self._start()
        status = await self._job.status()
        if not status.total == status.submitted == self.batch.total:  # it would never finish
            raise NotFoundError(f"Redis has lost part of job {self.batch.id}")
        if not status.finished and (self.batch.cancelling_at or _now() >= self.batch.expires_at):
            await self._job.abort()
            status = await self._job.status()
        counts = {"completed": status.completed, "failed": status.failed + status.aborted}
        if any(getattr(self.batch, name) != count for name, count in counts.items()):
            await self._save(**counts)
        if status.finished:
            await self._finish(was_cut_short=status.aborted > 0)

    async def _start(self) -> None:
        # Even if it is already cancelled: then, too, every request gets its line.
        async with open_input(self._records, self.batch) as text:
            if self.batch.queue is None:
                model, total = await asyncio.to_thread(check_input, text, self.batch.endpoint)
                route = await self._queues.route(model)
                name, is_alias = route.shown_name(model), bool(route.aliases)
                await self._save(queue=route.queue, model=name, is_alias=is_alias, total=total)
            await upload_job(self._job._session.connection, self.batch, text)
        await self._save(in_progress_at=_now())

    async def _finish(self, *, was_cut_short: bool) -> None:
        if not self.batch.finalizing_at:
            file_ids = [new_id("file-"), new_id("file-")]
            await self._save(finalizing_at=_now(), result_file_ids=file_ids)
        batch = self.batch
        assert batch.finalizing_at is not None
        ending: BatchEnding = "completed"
        if batch.cancelling_at:
            ending = "cancelled"
        elif was_cut_short:  # by the window, or else by an operator's `dfastllm abort`
            ending = "expired" if batch.finalizing_at >= batch.expires_at else "cancelled"
        self.batch = await write_results(
            self._records, self._job._session.connection, batch, ending
        )
        await self._save(ending=ending, ended_at=_now())

    async def _save(self, **changes: Any) -> None:
        batch = replace(self.batch, **changes)
        record = await self._lease.save(
            batch.encode(),
            needs_input=not (batch.in_progress_at or batch.ending),
            is_closed=bool(batch.finalizing_at or batch.ending),
        )
        self.batch = Batch.of(record)

    def _pause_seconds(self) -> float:
        """A young batch is checked often, and an old one at least when its window ends."""
        now = time.time()
        pause = min((now - self.batch.created_at) / 20, self.batch.expires_at - now)
        return min(max(pause, _SHORTEST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)

    def _faults(self, error: Exception) -> list[dict[str, Any]]:
        match error:
            case BatchFailedError():
                return error.faults
            case ModelNotFoundError():
                return [batch_fault("model_not_found", error.message, param="body.model")]
            case QueueFullError():
                message = "the queue has no room for this batch: split it, or try again later"
                return [batch_fault("rate_limit_exceeded", message)]
            case NotFoundError():
                return [
                    batch_fault(
                        "not_found", "the batch's data was deleted or lost: create it again"
                    )
                ]
        logger.error("%s failed", self.batch.id, exc_info=error)
        return [batch_fault("internal_error", INTERNAL_MESSAGE)]


def _now() -> int:
    return int(time.time())
