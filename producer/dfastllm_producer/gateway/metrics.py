"""What a gateway counts. No label holds anything that a caller chose."""

import asyncio
import time
from contextlib import suppress

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from dfastllm.broker.stats import QueueStats, queue_stats
from dfastllm.errors import BrokerError
from dfastllm_producer.gateway.queues import Queues

_SECONDS = (0.002, 0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
# /metrics needs no key, so its callers must not decide how much Redis works.
_FRESH_SECONDS = 1.0
_REFRESH_TIMEOUT_SECONDS = 2.0


class Metrics:
    """One process's metrics, all in `registry`."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        space = "dfastllm_gateway"
        self.requests = Counter(
            "requests", "Calls that ended.", ["route", "status"], space, registry=registry
        )
        self.open_requests = Gauge(
            "open_requests", "Calls under way.", [], space, registry=registry
        )
        self.duration = Histogram(
            "request_duration_seconds",
            "From a call's headers to the end of its answer.",
            ["route"],
            space,
            registry=registry,
            buckets=_SECONDS,
        )
        self.batches = Counter(
            "batches", "Batches that ended here.", ["status"], space, registry=registry
        )
        self.tokens = Counter(
            "tokens",
            "Of the calls and batches that ended here.",
            ["key", "queue", "kind"],
            space,
            registry=registry,
        )
        labels = ["queue", "priority"]
        self._backlog = Gauge(
            "backlog_requests", "Waiting, or yet to be sent.", labels, space, registry=registry
        )
        self._ready_workers = Gauge(
            "ready_workers", "Workers that take requests.", labels, space, registry=registry
        )
        self._unreplicated = Gauge(
            "unreplicated_submits",
            "Lately taken with no replica.",
            ["queue"],
            space,
            registry=registry,
        )
        self._stale_at = 0.0

    async def refresh(self, queues: Queues) -> None:
        """Read each queue's backlog, which with no worker only a gateway can report."""
        if time.monotonic() < self._stale_at:
            return
        self._stale_at = time.monotonic() + _FRESH_SECONDS
        found: dict[str, QueueStats] = {}
        with suppress(BrokerError, TimeoutError):
            async with asyncio.timeout(_REFRESH_TIMEOUT_SECONDS):
                for route in await queues.routes():
                    found[route.queue] = await queue_stats(queues.connection(route.queue))
        self._backlog.clear()  # while Redis is away, no figure is better than an old one
        self._ready_workers.clear()
        self._unreplicated.clear()
        for name, queue in found.items():
            self._unreplicated.labels(name).set(queue.unreplicated_submits)
            ready = [worker for worker in queue.workers if worker.state == "ready"]
            for priority, backlog in enumerate(queue.backlogs):
                self._backlog.labels(name, priority).set(backlog.waiting + backlog.unsent)
                count = sum(priority in worker.priorities for worker in ready)
                self._ready_workers.labels(name, priority).set(count)
