"""The connection to Redis: scripts, retries, and its errors as ours."""

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import cache
from importlib.resources import files
from typing import Any, TypeAlias, TypeVar

from redis import exceptions
from redis.asyncio.client import PubSub
from redis.commands.core import AsyncScript

from dfastllm.broker.endpoint import MAX_CONNECTIONS, Endpoint, redact
from dfastllm.broker.keys import Keys
from dfastllm.errors import BrokerError, QueueFullError
from dfastllm.settings import QueueSettings

logger = logging.getLogger(__name__)

Argument: TypeAlias = bytes | str | int
T = TypeVar("T")

_SILENCE_SECONDS = 5.0
_PASSING_FAULTS = (
    exceptions.ConnectionError,
    exceptions.TimeoutError,
    exceptions.ReadOnlyError,
    exceptions.AskError,  # and MOVED
    exceptions.TryAgainError,
    exceptions.ClusterDownError,
    exceptions.RedisClusterException,
    OSError,
)


def milliseconds(seconds: float) -> int:
    """Convert for a script."""
    return round(seconds * 1000)


@cache
def script_source(name: str) -> str:
    """Return a script with `common.lua` put between its first line, the flags, and its body."""
    folder = files("dfastllm.broker") / "lua"
    flags, _, body = (folder / f"{name}.lua").read_text().partition("\n")
    return f"{flags}\n{(folder / 'common.lua').read_text()}\n{body}"


class Connection:
    """A few connections to one queue. Every script is safe to repeat, so a lost one is retried."""

    def __init__(self, settings: QueueSettings) -> None:
        self.settings = settings
        self.keys = Keys(settings.queue)
        self.address = redact(settings.redis_url)
        self._endpoint = Endpoint(settings)
        self._primary: tuple[str, int] | None = None
        self._redis = self._endpoint.open(None)
        self._is_located = False
        self._locating = asyncio.Lock()
        self._scripts: dict[str, AsyncScript] = {}
        self._is_checked = False
        self._quiet_until = 0.0
        self._checking = asyncio.Lock()
        self._call_slots = asyncio.Semaphore(MAX_CONNECTIONS - 1)  # one is for the doorbell

    async def run(self, script: str, arguments: Sequence[Argument]) -> Any:
        """Run one of `lua/`."""
        if script not in self._scripts:
            self._scripts[script] = self._redis.register_script(script_source(script))
        return await self._call(
            lambda: self._scripts[script]([self.keys.prefix], arguments, self._redis)
        )

    async def exist(self, keys: Sequence[str]) -> list[bool]:
        """Return whether each string key exists."""
        values = await self._call(lambda: self._redis.mget(keys))
        return [value is not None for value in values]

    async def memory(self) -> tuple[int, int]:
        """Return Redis's bytes in use, and its limit or else its host's; 0 if hidden."""
        info = await self._call(self._info)
        return info.get("used_memory", 0), info.get("maxmemory") or info.get(
            "total_system_memory", 0
        )

    async def pubsub(self) -> PubSub:
        """Return a subscriber, which takes a connection of its own."""
        await self._locate()
        subscriber: PubSub = self._redis.pubsub()
        return subscriber

    async def close(self) -> None:
        """Close every connection."""
        await self._redis.aclose()

    async def check(self) -> None:
        """Refuse, once and without retrying, a server that is absent or could lose requests."""
        async with self._checking:
            if self._is_checked:
                return
            info = await self._attempt(self._info, patience_seconds=0)
            version = str(info.get("redis_version", "7"))
            if int(version.partition(".")[0]) < 7:
                raise BrokerError(f"Redis at {self.address} is {version}; 7.0 or later is needed")
            policy = info.get("maxmemory_policy", "noeviction")
            if policy != "noeviction" and not self.settings.allow_eviction:
                raise BrokerError(
                    f"Redis at {self.address} has maxmemory-policy {policy}, which can drop "
                    "requests unseen: set it to noeviction, or pass --allow-eviction"
                )
            self._is_checked = True

    async def _info(self) -> dict[str, Any]:
        try:
            return dict(await self._redis.info())
        except exceptions.ResponseError:  # a managed server may hide it
            return {}

    async def _call(self, command: Callable[[], Awaitable[T]]) -> T:
        if not self._is_checked:
            await self.check()
        return await self._attempt(command, self.settings.reconnect_seconds)

    async def _attempt(self, command: Callable[[], Awaitable[T]], patience_seconds: float) -> T:
        pause, deadline = 0.02, None
        while True:
            try:
                async with self._call_slots, asyncio.timeout(_SILENCE_SECONDS):
                    if not self._is_located:
                        await self._locate()
                    return await command()
            except exceptions.AuthenticationError as error:
                raise BrokerError(f"Redis at {self.address} refused the login: {error}") from error
            except _PASSING_FAULTS as error:
                if isinstance(error, exceptions.AskError) and self._primary is None:
                    message = f"Redis at {self.address} is a Cluster: use redis+cluster://"
                    raise BrokerError(message) from error
                self._is_located = False
                if deadline is None and patience_seconds:
                    self._report_outage(error)
                deadline = deadline or time.monotonic() + patience_seconds
                if time.monotonic() >= deadline:
                    raise BrokerError(
                        f"cannot reach Redis at {self.address} ({str(error) or 'no answer'}): "
                        "start it, or correct --redis-url"
                    ) from error
            except exceptions.OutOfMemoryError as error:
                raise QueueFullError("Redis is at its maxmemory: try again later") from error
            except exceptions.RedisError as error:
                raise BrokerError(f"Redis at {self.address} refused a command: {error}") from error
            await asyncio.sleep(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, 1.0)

    async def _locate(self) -> None:
        async with self._locating:
            if self._is_located:
                return
            primary, old = await self._endpoint.locate(self.keys.prefix), self._redis
            self._is_located = True
            if primary != self._primary:
                self._primary, self._redis = primary, self._endpoint.open(primary)
                await old.aclose()

    def _report_outage(self, error: Exception) -> None:
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _SILENCE_SECONDS
            cause = str(error) or "no answer"
            logger.warning("Lost Redis at %s (%s); trying again", self.address, cause)
