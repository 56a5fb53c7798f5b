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
from dfastllm.errors import BrokerError, DFastLLMError, QueueFullError
from dfastllm.settings import QueueSettings

logger = logging.getLogger(__name__)

Argument: TypeAlias = bytes | str | int
T = TypeVar("T")

_SILENCE_SECONDS = 5.0
_SLOWEST_BYTES_PER_SECOND = 2**17
_MOST_DOUBLINGS = 3
# Too few replicas, a full disk, another client's slow script: each is refused before it runs.
_PASSING_REFUSALS = ("NOREPLICAS ", "MISCONF ", "BUSY ")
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
        self._call_slots = asyncio.Semaphore(MAX_CONNECTIONS - 1)  # one is for the notifier

    async def run(self, script: str, arguments: Sequence[Argument]) -> Any:
        """Run one of `lua/`."""
        if script not in self._scripts:
            self._scripts[script] = self._redis.register_script(script_source(script))
        size = sum(len(value) for value in arguments if not isinstance(value, int))
        return await self._call(
            lambda: self._scripts[script]([self.keys.prefix], arguments, self._redis), size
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
        """Refuse, once, a server that is absent or could lose requests."""
        async with self._checking:
            if self._is_checked:
                return
            info = await self._attempt(self._info, size=0)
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
        except exceptions.ResponseError as error:
            if _is_passing_refusal(error):
                raise
            return {}  # a managed server may hide it

    async def _call(self, command: Callable[[], Awaitable[T]], size: int = 0) -> T:
        if not self._is_checked:
            await self.check()
        return await self._attempt(command, size)

    async def _attempt(self, command: Callable[[], Awaitable[T]], size: int) -> T:
        pause, deadline, num_timeouts = 0.02, None, 0
        while True:
            # A reply's size is not known ahead, so a call that ran out of time gets more.
            limit = _SILENCE_SECONDS * 2 ** min(num_timeouts, _MOST_DOUBLINGS)
            limit += size / _SLOWEST_BYTES_PER_SECOND
            try:
                async with self._call_slots, asyncio.timeout(limit):
                    if not self._is_located:
                        await self._locate()
                    return await command()
            except (exceptions.RedisError, *_PASSING_FAULTS) as error:
                failure, may_pass = self._judge(error)
                deadline = deadline or time.monotonic() + self.settings.reconnect_seconds
                if not may_pass or time.monotonic() >= deadline:
                    raise failure from error
                num_timeouts += isinstance(error, TimeoutError)
                self._report_outage(error)
            await asyncio.sleep(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, 1.0)

    def _judge(self, error: Exception) -> tuple[DFastLLMError, bool]:
        """Return a fault as our error, and whether trying again may help."""
        server = f"Redis at {self.address}"
        if isinstance(error, exceptions.AuthenticationError):
            return BrokerError(f"{server} refused the login: {error}"), False
        if isinstance(error, exceptions.AskError) and self._primary is None:
            return BrokerError(f"{server} is a Cluster: use redis+cluster://"), False
        if isinstance(error, exceptions.OutOfMemoryError):
            return QueueFullError("Redis is at its maxmemory: try again later"), False
        if not isinstance(error, _PASSING_FAULTS):
            return BrokerError(f"{server} refused a command: {error}"), _is_passing_refusal(error)
        self._is_located = False
        cause = str(error) or "no answer"
        message = f"cannot reach {server} ({cause}): start it, or correct --redis-url"
        return BrokerError(message), self._is_checked  # a wrong URL must fail at once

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


def _is_passing_refusal(error: Exception) -> bool:
    return str(error).startswith(_PASSING_REFUSALS)
