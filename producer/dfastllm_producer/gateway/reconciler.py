"""The loop, in every gateway, that leases whichever open batch is due and moves it on.

Each step is saved, and safe to repeat. So a gateway may die anywhere, and the next pass, by any
gateway, goes on from the last step.

Results can be thousands of times larger than their rows, and workers know of no quota. So a row is
queued only with room reserved for its result, and results are measured as they come.
"""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any

from dfastllm.broker.gateway_records import (
    RECORD_BYTES,
    BatchLease,
    RecordStore,
    claim_batch,
    measure_results,
)
from dfastllm.broker.jobs import MEMORY_SHARE, JobStatus
from dfastllm.broker.redis.connection import Connection
from dfastllm.broker.requests import memory_full
from dfastllm.errors import BrokerError, DFastLLMError, NotFoundError, QueueFullError
from dfastllm_producer.gateway.accounting import Accounts, Metrics, Use, log_fields
from dfastllm_producer.gateway.batch_input import (
    BatchFailedError,
    RoundRobinParser,
    end_upload,
    open_input,
)
from dfastllm_producer.gateway.batch_output import write_results
from dfastllm_producer.gateway.queues import Queues
from dfastllm_producer.gateway.records import Batch, BatchEnding, new_id
from dfastllm_producer.jobs.job import AsyncJob, ResultPage
from dfastllm_producer.openai.errors import BATCH_OVER_QUOTA, batch_fault, fault_of

logger = logging.getLogger(__name__)

_LEASE_SECONDS = 5.0
_POLL_SECONDS = 1.0
# For each key, so that no key waits for a place that others hold.
_MOST_AT_ONCE = 2

_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 5.0
# A pass that found no room in Redis may have read the whole input for nothing, so it rests longer.
_REST_PER_SECOND_SPENT = 4
_DISK_REST_SECONDS = 1.0


class BatchReconciler:
    """Batches belong to no gateway: each pass takes a lease, which lapses if its gateway dies."""

    def __init__(self, queues: Queues, metrics: Metrics, accounts: Accounts) -> None:
        self._queues, self._metrics, self._accounts = queues, metrics, accounts
        self._woken = asyncio.Event()
        self._passes_by_owner: Counter[str] = Counter()
        self._parser = RoundRobinParser()

    def wake(self) -> None:
        """Look for work now, rather than at the next poll."""
        self._woken.set()

    async def run(self) -> None:
        """Reconcile batches until cancelled."""
        async with asyncio.TaskGroup() as tasks:
            while True:
                lease = await self._next_lease()
                self._passes_by_owner[lease.owner] += 1
                tasks.create_task(self._hold_lease(lease))

    async def _next_lease(self) -> BatchLease:
        while True:
            self._woken.clear()
            busy = [owner for owner, n in self._passes_by_owner.items() if n >= _MOST_AT_ONCE]
            try:
                claim = await claim_batch(self._queues.home, _LEASE_SECONDS, busy)
            except DFastLLMError:  # the connection reports an outage itself
                claim = _POLL_SECONDS
            if isinstance(claim, BatchLease):
                return claim
            with suppress(TimeoutError):
                async with asyncio.timeout(min(claim, _POLL_SECONDS)):
                    await self._woken.wait()

    async def _hold_lease(self, lease: BatchLease) -> None:
        work = asyncio.create_task(self._reconcile(lease))
        try:
            while True:
                await asyncio.wait([work], timeout=_LEASE_SECONDS / 5)
                if work.done():
                    return work.result()
                if not await lease.hold("renew", _LEASE_SECONDS):
                    return None
        except DFastLLMError as error:
            logger.warning("A batch is left for a later pass: %s", error.message)
        except Exception:  # one unreadable record must not stop the others
            logger.exception("A batch is left for a later pass")
        finally:
            work.cancel()
            self._passes_by_owner[lease.owner] -= 1
            self.wake()

    async def _reconcile(self, lease: BatchLease) -> None:
        reconciliation = _Reconciliation(self._queues, self._parser, lease)
        await reconciliation.run()
        if reconciliation.batch.ending:
            # Shielded: the lease has been given up, and a renewal that finds so cancels the pass.
            await asyncio.shield(self._report(reconciliation.batch))

    async def _report(self, batch: Batch) -> None:
        self._metrics.batches.labels(batch.ending).inc()
        use = None
        if batch.queue and batch.model and batch.ended_at:
            waited = max(0, (batch.first_answer_at or batch.ended_at) - batch.created_at)
            use = Use(batch.queue, batch.model, batch.input_tokens, batch.output_tokens, waited)
        fields = await self._accounts.report(batch.owner, use)
        outcome = batch.faults[0]["code"] if batch.faults else batch.ending
        details = log_fields(fields | {"outcome": outcome, "x_request_id": batch.request_id})
        logger.info("%s is %s %s", batch.id, batch.ending, details)


class _Reconciliation:
    """One pass over a leased batch, which moves it as far as it can go. `batch` is as it is now."""

    def __init__(self, queues: Queues, parser: RoundRobinParser, lease: BatchLease) -> None:
        self._queues, self._parser, self._lease = queues, parser, lease
        self.batch = Batch.of(lease.record)
        self._records = RecordStore(queues.home, self.batch.owner)
        self._saved, self._reservable_bytes = self.batch, 0.0

    async def run(self) -> None:
        """Move the batch on, and give up the lease. After a `BrokerError` it just runs out."""
        started, rest_seconds = time.monotonic(), 0.0
        try:
            if not self.batch.ending:
                await self._advance()
        except QueueFullError:
            rest_seconds = _REST_PER_SECOND_SPENT * (time.monotonic() - started)
        except BrokerError:
            raise
        except Exception as error:
            if isinstance(error, OSError) and _now() < self.batch.expires_at:
                # This gateway's disk is at fault. It may recover, and another's may have room.
                logger.warning("%s waits, as its input cannot be copied: %s", self.batch.id, error)
                rest_seconds = _DISK_REST_SECONDS
            else:
                await self._save(ending="failed", ended_at=_now(), faults=self._faults(error))
        if not self.batch.ending:
            await self._lease.hold("release", self._pause_seconds(rest_seconds))
            return
        if (batch := self.batch).queue:
            with suppress(NotFoundError):
                await self._job.delete()
            await self._records.storage.charge_dead_letters(
                self._connection, f"{batch.id}:", batch.created_at, batch.quota
            )
        await self._lease.hold("end")

    @property
    def _job(self) -> AsyncJob:
        assert self.batch.queue is not None
        return AsyncJob(self._queues.client(self.batch.queue).session, self.batch.id)

    @property
    def _connection(self) -> Connection:
        assert self.batch.queue is not None
        return self._queues.connection(self.batch.queue)

    @property
    def _must_stop(self) -> bool:
        batch = self.batch
        return bool(batch.cancelling_at or batch.faults) or _now() >= batch.expires_at

    async def _advance(self) -> None:
        if not self.batch.in_progress_at:
            await self._start()
        status = await self._job.status()
        is_short = bool(self.batch.in_progress_at) and status.total != self.batch.total
        if is_short or status.total != status.submitted:  # it would never finish
            raise NotFoundError(f"Redis has lost part of job {self.batch.id}")
        if not status.finished:
            await self._charge(status)
        if not status.finished and self._must_stop:
            await self._job.abort()
            status = await self._job.status()
        await self._save_counts(status)
        if status.finished:
            await self._finish(status)

    async def _start(self) -> None:
        """Queue all the rows, or those that have found room by the time the batch must stop.

        Raises:
            QueueFullError: If it has to wait for room.
        """
        status = None
        if self.batch.queue:
            with suppress(NotFoundError):
                status = await self._job.status()
        if status is None or status.total is None:
            try:
                await self._upload(status)
            except QueueFullError:
                await self._wait_or_end_upload()
                return
        elif status.total < self.batch.total:  # an earlier pass ended the upload short
            return
        await self._save(in_progress_at=_now())

    async def _upload(self, status: JobStatus | None) -> None:
        num_queued = status.submitted if status and status.submitted == status.last_row else 0
        await self._charge(status)
        if num_queued < self.batch.total:  # not the first pass, so look before reading it all again
            used, limit = await self._connection.memory()
            if used >= MEMORY_SHARE * limit > 0:
                raise memory_full(used, limit)
            if self._reservable_bytes <= 0:
                raise QueueFullError("the batch waits for room in its key's quota")
        # Even if it is already cancelled: then, too, every request gets its line.
        async with open_input(self._records, self.batch, self._parser) as source:
            if self.batch.queue is None:
                model, total, has_questions = await source.check()
                route = await self._queues.route(model)
                name, is_alias = route.shown_name(model), bool(route.aliases)
                taught = self.batch.taught if has_questions else ""  # which 0.2 cannot read
                size = self.batch.input_bytes + len(taught)
                await self._save(
                    queue=route.queue,
                    model=name,
                    is_alias=is_alias,
                    total=total,
                    taught=taught,
                    input_bytes=size,
                )
                source = replace(source, batch=self.batch)
            await source.upload(self._connection, num_queued, self._reserve)

    def _reserve(self, size: int) -> bool:
        """With nothing else reserved, a result need not fit: few are as large as they could be."""
        reserved = self.batch.reserved_bytes
        if self._reservable_bytes <= 0 or (reserved and size > self._reservable_bytes):
            return False
        self._reservable_bytes -= size
        largest = max(size, self.batch.largest_result if reserved else 0)
        self.batch = replace(self.batch, reserved_bytes=reserved + size, largest_result=largest)
        return True

    async def _charge(self, status: JobStatus | None) -> None:
        """Bring the key's storage up to date. If that is used up, the batch must stop."""
        batch = self.batch
        if status:  # new results count in place of what was reserved for them
            last, size = await measure_results(self._connection, batch.id, batch.measured_to)
            batch = self.batch = replace(
                batch,
                measured_to=last,
                result_bytes=batch.result_bytes + size,
                reserved_bytes=min(batch.reserved_bytes, status.pending * batch.largest_result),
            )
        size = len(batch.encode()) + batch.input_bytes + batch.result_bytes
        self._reservable_bytes = 0
        with suppress(QueueFullError):  # Redis is full, and the batch must still be able to end
            made = await self._records.storage.charge(
                self._lease.key.decode(),
                size,
                batch.quota,
                reserved=batch.reserved_bytes,
                may_refuse=False,
            )
            quota = math.inf if batch.quota is None else batch.quota
            free = quota - made.others_bytes - size - RECORD_BYTES
            if free <= 0 and not self._must_stop:
                await self._save(faults=[batch_fault(**BATCH_OVER_QUOTA)])
            if not self.batch.faults:
                # Half, which leaves room for the key's calls and its other batches.
                self._reservable_bytes = (free - made.others_reserved) / 2 - batch.reserved_bytes

    async def _wait_or_end_upload(self) -> None:
        num_queued = 0
        with suppress(NotFoundError):
            status = await self._job.status()
            num_queued = status.submitted
            await self._charge(status)
            await self._save_counts(status)
        if not self._must_stop:
            raise QueueFullError("the batch waits for room")
        await end_upload(self._connection, self.batch, num_queued)

    async def _save_counts(self, status: JobStatus) -> None:
        num_unqueued = 0 if status.total is None else self.batch.total - status.total
        failed = status.failed + status.aborted + num_unqueued
        first = self.batch.first_answer_at or (_now() if status.completed else None)
        batch = replace(
            self.batch,
            completed=status.completed,
            failed=failed,
            first_answer_at=first,
            duplicates=status.duplicates,
        )
        if batch != self._saved:
            self.batch = batch
            await self._save()

    async def _finish(self, status: JobStatus) -> None:
        room = await self._room_for_files(status) if status.duplicates else math.inf
        if not self.batch.finalizing_at:
            file_ids = [new_id("file-"), new_id("file-")]
            await self._save(finalizing_at=_now(), result_file_ids=file_ids)
        batch = self.batch
        assert batch.finalizing_at is not None
        ending: BatchEnding = "completed"
        is_cut = status.aborted or status.submitted < batch.total
        if batch.cancelling_at:
            ending = "cancelled"
        elif is_cut and batch.faults:
            ending = "failed"
        elif is_cut:
            # By the window, or else by an operator's `dfastllm abort`.
            ending = "expired" if batch.finalizing_at >= batch.expires_at else "cancelled"
        async with aclosing(self._unqueued(status)) as unqueued:
            self.batch = await write_results(
                self._records, self._connection, batch, ending, unqueued, room
            )
        if ending == "completed" and self.batch.completed < status.completed:
            ending = "failed"
        faults = [batch_fault(**BATCH_OVER_QUOTA)] if ending == "failed" else None
        await self._save(ending=ending, ended_at=_now(), faults=faults)

    async def _room_for_files(self, status: JobStatus) -> float:
        """They take the place of the job, and may take half of what the key and Redis have left."""
        await self._charge(status)
        used, limit = await self._connection.memory()
        spare = min(self._reservable_bytes, (limit - used) / 2 if limit else math.inf)
        return self.batch.input_bytes + self.batch.result_bytes + max(0, spare)

    async def _unqueued(self, status: JobStatus) -> AsyncGenerator[ResultPage]:
        if status.submitted < self.batch.total:
            async with open_input(self._records, self.batch, self._parser) as source:
                async for page in source.as_aborted(status):
                    yield page

    async def _save(self, **changes: Any) -> None:
        batch = replace(self.batch, **changes)
        needs_input = not (batch.in_progress_at or batch.ending)
        record = await self._lease.save(
            (batch if needs_input else replace(batch, taught="")).encode(),
            needs_input=needs_input,
            is_closed=bool(batch.finalizing_at or batch.ending),
        )
        self.batch = self._saved = Batch.of(record)

    def _pause_seconds(self, at_least: float) -> float:
        """A young batch is checked often, and an old one at least when its window ends."""
        now = time.time()
        pause = max(min((now - self.batch.created_at) / 20, _LONGEST_PAUSE_SECONDS), at_least)
        return max(min(pause, self.batch.expires_at - now), _SHORTEST_PAUSE_SECONDS)

    def _faults(self, error: Exception) -> list[dict[str, Any]]:
        if isinstance(error, BatchFailedError):
            return error.faults
        fault = fault_of(error)
        if fault["code"] == "internal_error":
            logger.error("%s failed", self.batch.id, exc_info=error)
        return [fault]


def _now() -> int:
    return int(time.time())
