"""The loop, in every gateway, that reconciles whichever open batch is due."""

import asyncio
import logging
from collections import Counter
from contextlib import suppress

from dfastllm.broker.gateway.records import BatchLease, claim_batch
from dfastllm.errors import DFastLLMError
from dfastllm_producer.gateway.accounting import Accounts, Use, log_fields
from dfastllm_producer.gateway.batches.batch import Batch
from dfastllm_producer.gateway.batches.reconciliation import Reconciliation
from dfastllm_producer.gateway.batches.turns import Turns
from dfastllm_producer.gateway.metrics import Metrics
from dfastllm_producer.gateway.queues import Queues

logger = logging.getLogger(__name__)

_LEASE_SECONDS = 5.0
_POLL_SECONDS = 1.0
# For each key, so that no key waits for a place that others hold.
_MOST_AT_ONCE = 2


class BatchReconciler:
    """Batches belong to no gateway: each pass takes a lease, which lapses if its gateway dies."""

    def __init__(self, queues: Queues, metrics: Metrics, accounts: Accounts) -> None:
        self._queues, self._metrics, self._accounts = queues, metrics, accounts
        self._woken = asyncio.Event()
        self._passes_by_owner: Counter[str] = Counter()
        self._turns = Turns()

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
        reconciliation = Reconciliation(self._queues, self._turns, lease)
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
