"""What a gateway counts. No label holds anything that a caller chose."""

import asyncio
import time
from contextlib import suppress
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from dfastllm.broker.stats import QueueStats, queue_stats
from dfastllm.errors import BrokerError
from dfastllm_producer.gateway.queues import Queues

_NAMESPACE = "dfastllm_gateway"
_SECONDS = (0.002, 0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
# /metrics needs no key, so its callers must not decide how much Redis works.
_FRESH_SECONDS = 1.0
_REFRESH_TIMEOUT_SECONDS = 2.0


class Metrics:
    """One process's metrics, all in `registry`."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        counter = partial(Counter, namespace=_NAMESPACE, registry=registry)
        gauge = partial(Gauge, namespace=_NAMESPACE, registry=registry)
        self.requests = counter("requests", "Calls that ended.", ["route", "status"])
        self.open_requests = gauge("open_requests", "Calls under way.")
        self.duration = Histogram(
            "request_duration_seconds",
            "From a call's headers to the end of its answer.",
            ["route"],
            _NAMESPACE,
            registry=registry,
            buckets=_SECONDS,
        )
        self.batches = counter("batches", "Batches that ended here.", ["status"])
        self.tokens = counter(
            "tokens", "Of the calls and batches that ended here.", ["key", "queue", "kind"]
        )
        labels = ["queue", "priority"]
        self._backlog = gauge("backlog_requests", "Waiting, or yet to be sent.", labels)
        self._ready_workers = gauge("ready_workers", "Workers that take requests.", labels)
        self._unreplicated = gauge(
            "unreplicated_submits", "Lately taken with no replica.", ["queue"]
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
