"""Who used what: the keys' public names, and a log line and token counts for each call or batch."""

import asyncio
import hmac
import json
import logging
import secrets
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from dfastllm.broker.gateway.callers import share_key_salt
from dfastllm.broker.redis.connection import Connection
from dfastllm.errors import BrokerError
from dfastllm_producer.gateway.access import ANYONE
from dfastllm_producer.gateway.metrics import Metrics

logger = logging.getLogger(__name__)

_FRESH_SECONDS, _RETRY_SECONDS, _REDIS_SECONDS = 60.0, 1.0, 2.0
_MOST_CHARACTERS = 512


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
                    fresh_seconds = _FRESH_SECONDS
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
