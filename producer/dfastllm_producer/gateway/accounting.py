"""What a gateway reports: its metrics, and which key used what in each call or batch."""

import asyncio
import hmac
import json
import logging
import secrets
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from dfastllm.broker.gateway_calls import share_key_salt
from dfastllm.broker.redis.connection import Connection
from dfastllm.broker.stats import QueueStats, queue_stats
from dfastllm.errors import BrokerError
from dfastllm_producer.gateway.access import ANYONE
from dfastllm_producer.gateway.queues import Queues

logger = logging.getLogger(__name__)

_SALT_FRESH_SECONDS, _RETRY_SECONDS = 60.0, 1.0
_MOST_CHARACTERS = 512

_NAMESPACE = "dfastllm_gateway"
_SECONDS = (0.002, 0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
# /metrics needs no key, so its callers must not decide how much Redis works.
_BACKLOG_FRESH_SECONDS = 1.0
_REDIS_SECONDS = 2.0


class Metrics:
    """One process's metrics, all in `registry`. No label holds anything that a caller chose."""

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
        self._stale_at = time.monotonic() + _BACKLOG_FRESH_SECONDS
        found: dict[str, QueueStats] = {}
        with suppress(BrokerError, TimeoutError):
            async with asyncio.timeout(_REDIS_SECONDS):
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


@dataclass(frozen=True, slots=True)
class Use:
    """What a call or a batch took of a queue. `model` may be the caller's own text."""

    queue: str
    model: str
    prompt_tokens: int
    completion_tokens: int
    queue_seconds: float


class Accounts:
    """Reports use by key.

    A key's name comes from a random secret in Redis. So all gateways agree on it, and whoever
    reads only the logs or the metrics cannot test a guess at the key against it.

    Args:
        connection: Where the secret is.
        owners: Of the API keys, in the operator's order.
        metrics: Where tokens are counted.
    """

    def __init__(self, connection: Connection, owners: list[str], metrics: Metrics) -> None:
        self._connection, self._owners, self._metrics = connection, owners, metrics
        self._salt = b""
        self._stale_at = 0.0
        self._refreshing = asyncio.Lock()

    async def refresh(self) -> None:
        """Read the secret now and then, and put it back if Redis has lost it."""
        async with self._refreshing:
            if not self._owners or time.monotonic() < self._stale_at:
                return
            old, fresh_seconds = self._salt, _RETRY_SECONDS
            with suppress(BrokerError, TimeoutError):
                async with asyncio.timeout(_REDIS_SECONDS):
                    offered = old or secrets.token_bytes(16)
                    self._salt = await share_key_salt(self._connection, offered)
                    fresh_seconds = _SALT_FRESH_SECONDS
            self._stale_at = time.monotonic() + fresh_seconds
            for place, owner in enumerate(self._owners if self._salt != old else (), start=1):
                logger.info("API key %d has the name %s", place, self._name(owner))

    async def report(self, owner: str, use: Use | None) -> dict[str, Any]:
        """Count some use, and return the fields for its log line."""
        await self.refresh()
        name = self._name(owner)
        if use is None:
            return {"key": name}
        self._metrics.tokens.labels(name, use.queue, "prompt").inc(use.prompt_tokens)
        self._metrics.tokens.labels(name, use.queue, "completion").inc(use.completion_tokens)
        return {
            "key": name,
            "model": use.model,
            "prompt_tokens": use.prompt_tokens,
            "completion_tokens": use.completion_tokens,
            "queue_seconds": round(use.queue_seconds, 3),
        }

    def _name(self, owner: str) -> str:
        if owner == ANYONE:
            return ANYONE
        if not self._salt:
            return "unknown"
        return "key-" + hmac.digest(self._salt, owner.encode(), "sha256")[:6].hex()


def log_fields(fields: dict[str, Any]) -> str:
    """Return name=value pairs. Values are JSON, so a caller's text can forge no field or line."""
    given = {name: value for name, value in fields.items() if value is not None}
    cut = {n: v[:_MOST_CHARACTERS] if isinstance(v, str) else v for n, v in given.items()}
    return " ".join(f"{name}={json.dumps(value)}" for name, value in cut.items())
