"""The connection to Redis: scripts, retries, and its errors as ours."""

import asyncio
import hashlib
import logging
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from redis import exceptions
from redis.asyncio import Redis
from redis.asyncio.client import PubSub

from dfastllm.broker.keys import Keys
from dfastllm.broker.redis.discovery import FailoverError
from dfastllm.broker.redis.endpoint import MAX_CONNECTIONS, Endpoint
from dfastllm.broker.redis.replication import (
    ACCEPTING_SCRIPTS,
    DefaultReplication,
    UnreplicatedError,
    run_replicated,
)
from dfastllm.broker.scripts import missing_commands, script_source
from dfastllm.broker.wire import Event
from dfastllm.errors import BrokerError, DFastLLMError, QueueFullError
from dfastllm.settings import QueueSettings

logger = logging.getLogger(__name__)

Argument: TypeAlias = bytes | str | int
T = TypeVar("T")
Command: TypeAlias = Callable[[Redis], Awaitable[T]]

_ADVICE = "use Redis 7.0 or later, or Valkey"
_SILENCE_SECONDS = 5.0
_SLOWEST_BYTES_PER_SECOND = 2**17
_MOST_DOUBLINGS = 3
# Too few replicas, a full disk, another client's slow script: each is refused before it runs.
# And a WAIT is unblocked when its server becomes a replica.
_PASSING_REFUSALS = ("NOREPLICAS ", "MISCONF ", "BUSY ", "UNBLOCKED ")
_PASSING_FAULTS = (
    exceptions.ConnectionError,
    exceptions.TimeoutError,
    exceptions.ReadOnlyError,
    exceptions.AskError,  # and MOVED
    exceptions.TryAgainError,
    exceptions.ClusterDownError,
    OSError,
)


def milliseconds(seconds: float) -> int:
    """Convert for a script."""
    return round(seconds * 1000)


class Connection:
    """A few connections to one queue. Every script is safe to repeat, so a lost one is retried."""

    def __init__(self, settings: QueueSettings) -> None:
        self.settings = settings
        self.keys = Keys(settings.queue)
        self._endpoint = Endpoint(settings, self.keys.prefix)
        self.address = self._endpoint.address
        self._hashes: dict[str, str] = {}
        self._is_reached = self._is_checked = False
        self._quiet_until = 0.0
        self._checking = asyncio.Lock()
        self._call_slots = asyncio.Semaphore(MAX_CONNECTIONS - 1)  # one is for the notifier
        self._wait_slots = asyncio.Semaphore(MAX_CONNECTIONS - 2)  # so that reads go on
        self._last_failed_wait: BrokerError | None = None
        self._replication = DefaultReplication(
            self.keys.prefix, self.address, self._endpoint.invalidate
        )

    @property
    def is_cluster(self) -> bool:
        """Whether the URL names a Cluster."""
        return self._endpoint.kind == "cluster"

    async def run(
        self,
        script: str,
        arguments: Sequence[Argument],
        count_accepted: Callable[[Any], int] = lambda reply: int(reply[0] == b"ok"),
    ) -> Any:
        """Run one of `lua/`. One that accepts work also waits for the replicas.

        If none confirms it, `count_accepted` tells from the reply how many submits that concerns.
        """
        if script not in self._hashes:
            source = script_source(script).encode()
            self._hashes[script] = hashlib.sha1(source, usedforsecurity=False).hexdigest()
        key = self.keys.prefix
        call = ("EVALSHA", self._hashes[script], 1, key, *arguments)
        replicas = self.settings.wait_for_replicas if script in ACCEPTING_SCRIPTS else 0
        is_unconfirmed = False

        async def send(redis: Redis) -> Any:
            nonlocal is_unconfirmed
            if replicas is None:
                reply, is_unconfirmed = await self._replication.run(redis, call)
                return reply
            if replicas:
                return await run_replicated(redis, call, key, replicas)
            return await redis.execute_command(*call)

        async def command(redis: Redis) -> Any:
            try:
                return await send(redis)
            except exceptions.NoScriptError:
                await redis.script_load(script_source(script))
                return await send(redis)

        size = sum(len(value) for value in arguments if not isinstance(value, int))
        reply = await (self._call if replicas == 0 else self._call_and_wait)(command, size)
        if is_unconfirmed and (count := count_accepted(reply)):
            self._replication.warn()
            await self.run("unreplicated", [count])
        return reply

    async def mget(self, *keys: str) -> Any:
        """Return the values of some string keys, with None for each that does not exist."""
        return await self._call(lambda redis: redis.mget(keys))

    async def hmget(self, key: str, *fields: str) -> Any:
        """Return some values of a hash, with None for each that it lacks."""
        return await self._call(lambda redis: redis.execute_command("HMGET", key, *fields))

    async def xrange(self, stream: str, count: int, after: str = "0") -> list[tuple[bytes, Event]]:
        """Return the ids and fields of a stream's first entries behind an id."""
        entries: Any = await self._call(
            lambda redis: redis.xrange(stream, f"({after}", count=count)
        )
        return list(entries)

    async def entries_after(
        self, streams: Sequence[str], ids: Sequence[str], count: int
    ) -> list[Any]:
        """Return (stream, entries) for each that has any after its id; none if refused."""

        async def command(redis: Redis) -> Any:
            try:
                return await redis.execute_command(
                    "XREAD", "COUNT", count, "STREAMS", *streams, *ids
                )
            except exceptions.ResponseError:  # such as for one key that is no stream
                return None

        return await self._call(command) or []

    async def memory(self) -> tuple[int, int]:
        """Return Redis's bytes in use, and its limit or else its host's; 0 if hidden."""
        info = await self._call(_info)
        limit = info.get("maxmemory") or info.get("total_system_memory", 0)
        return info.get("used_memory", 0), limit

    async def pubsub(self) -> PubSub:
        """Return a subscriber, which takes a connection of its own. A failover breaks that."""
        subscriber: PubSub = (await self._endpoint.client()).pubsub()
        return subscriber

    async def close(self) -> None:
        """Close every connection."""
        await self._endpoint.close()

    async def check(self) -> None:
        """Refuse, once, a server that is absent, cannot run the scripts or could lose requests."""
        async with self._checking:
            if self._is_checked:
                return
            info = await self._attempt(_info, size=0)
            _check_info(info, self.address)
            self._is_reached = True
            await self._attempt(self._probe, size=0)
            if not self.settings.allow_eviction:
                policy = info.get("maxmemory_policy") or await self._attempt(_policy, size=0)
                _check_policy(policy, self.address)
            self._is_checked = True

    async def _probe(self, redis: Redis) -> None:
        try:
            waits = bool(self.settings.wait_for_replicas)
            missing = await missing_commands(redis, self.keys.prefix, waits_for_replicas=waits)
            if not missing:
                return
            cause = f"it lacks {', '.join(missing)}"
        except exceptions.ResponseError as error:
            if isinstance(error, _PASSING_FAULTS) or _is_passing_refusal(error):
                raise
            cause = _cause(error)
        raise BrokerError(
            f"the server at {self.address} cannot run the queue's scripts ({cause}): {_ADVICE}, "
            "with no command renamed or denied"
        )

    async def _call(self, command: Command[T], size: int = 0) -> T:
        if not self._is_checked:
            await self.check()
        return await self._attempt(command, size)

    async def _call_and_wait(self, command: Command[T], size: int) -> T:
        """When one call gives up on the replicas, so do those in line: each would take as long."""
        failed_before = self._last_failed_wait
        async with self._wait_slots:
            if (failed := self._last_failed_wait) and failed is not failed_before:
                raise BrokerError(failed.message)
            try:
                return await self._call(command, size)
            except BrokerError as error:
                if isinstance(error.__cause__, UnreplicatedError):
                    self._last_failed_wait = error
                raise

    async def _attempt(self, command: Command[T], size: int) -> T:
        pause, deadline, num_timeouts = 0.02, None, 0
        while True:
            # A reply's size is not known ahead, so a call that ran out of time gets more.
            limit = _SILENCE_SECONDS * 2 ** min(num_timeouts, _MOST_DOUBLINGS)
            limit += size / _SLOWEST_BYTES_PER_SECOND
            try:
                async with self._call_slots, asyncio.timeout(limit):
                    return await self._on_primary(command)
            except (exceptions.RedisError, *_PASSING_FAULTS) as error:
                failure, may_pass = self._classify(error)
                deadline = deadline or time.monotonic() + self.settings.reconnect_seconds
                if not may_pass or time.monotonic() >= deadline:
                    raise failure from error
                num_timeouts += isinstance(error, TimeoutError)
                self._report_outage(error)
            await asyncio.sleep(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, 1.0)

    async def _on_primary(self, command: Command[T]) -> T:
        """A reply counts only if it came from the server that is still the primary."""
        redis = await self._endpoint.client()
        while True:
            try:
                reply = await command(redis)
            except exceptions.ReadOnlyError:  # the host's name may lead elsewhere by now
                await self._endpoint.drop_idle_connections()
                raise
            asked, redis = redis, await self._endpoint.client()
            if redis is asked:
                return reply

    def _classify(self, error: Exception) -> tuple[DFastLLMError, bool]:
        """Return a fault as our error, and whether trying again may help."""
        server = f"Redis at {self.address}"
        if isinstance(error, exceptions.AuthenticationError):
            return BrokerError(f"{server} refused the login: {_cause(error)}"), False
        if isinstance(error, exceptions.AskError) and not self.is_cluster:
            return BrokerError(f"{server} is a Cluster: use redis+cluster://"), False
        if isinstance(error, exceptions.OutOfMemoryError):
            return QueueFullError("Redis is at its maxmemory: try again later"), False
        if isinstance(error, UnreplicatedError):
            self._endpoint.invalidate()  # a replica that was promoted confirms nothing
            return BrokerError(
                f"only {error} to {server}, so the work may run or be lost: bring the replicas "
                "back or lower wait_for_replicas, and submit it again under the same id"
            ), True
        if not isinstance(error, _PASSING_FAULTS):
            message = f"{server} refused a command: {_cause(error)}"
            return BrokerError(message), _is_passing_refusal(error)
        self._endpoint.invalidate()
        if isinstance(error, FailoverError):
            return BrokerError(f"{server} has no primary, because {error}: try again later"), True
        message = f"cannot reach {server} ({_cause(error)}): start it, or correct --redis-url"
        return BrokerError(message), self._is_reached  # a wrong URL must fail at once

    def _report_outage(self, error: Exception) -> None:
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _SILENCE_SECONDS
            what = "Waiting for" if isinstance(error, UnreplicatedError) else "Lost"
            logger.warning("%s Redis at %s (%s); trying again", what, self.address, _cause(error))


def _check_info(info: dict[str, Any], address: str) -> None:
    """Judge a server by its `INFO`, which is empty if it is hidden."""
    version = str(info.get("redis_version", "7"))
    if "dragonfly_version" in info:
        raise BrokerError(
            f"{address} is Dragonfly, which cannot run the queue's scripts: {_ADVICE}"
        )
    if info.get("redis_mode", info.get("server_mode")) == "sentinel":
        raise BrokerError(f"{address} is a sentinel: use redis+sentinel://HOSTS/SERVICE")
    if int(version.partition(".")[0]) < 7:
        raise BrokerError(f"Redis at {address} is {version}; 7.0 or later is needed")


def _check_policy(policy: str | None, address: str) -> None:
    """Refuse a server that may evict keys. Hosted ones that hide the policy often do by default."""
    if policy is None:
        raise BrokerError(
            f"Redis at {address} hides its maxmemory-policy, so it may drop requests unseen: "
            "allow INFO, or make sure that it is noeviction and pass --allow-eviction "
            "(allow_eviction in Python)"
        )
    if policy != "noeviction":
        raise BrokerError(
            f"Redis at {address} has maxmemory-policy {policy}, which can drop "
            "requests unseen: set it to noeviction, or pass --allow-eviction"
        )


async def _info(redis: Redis) -> dict[str, Any]:
    return await _unless_hidden(redis.info())


async def _policy(redis: Redis) -> str | None:
    """A server that leaves it out of the default INFO may still tell it when asked."""
    config = await _unless_hidden(redis.config_get("maxmemory-policy"))
    memory = {} if config else await _unless_hidden(redis.info("memory"))
    return config.get("maxmemory-policy") or memory.get("maxmemory_policy")


async def _unless_hidden(reply: Awaitable[Any]) -> dict[str, Any]:
    try:
        return dict(await reply)
    except exceptions.ResponseError as error:
        if _is_passing_refusal(error):
            raise
        return {}  # a managed server may hide it


def _cause(error: Exception) -> str:
    """A server quotes the arguments of a command that it does not know, and AUTH is one."""
    return str(error).partition(", with args beginning with")[0] or "no answer"


def _is_passing_refusal(error: Exception) -> bool:
    return str(error).startswith(_PASSING_REFUSALS)
