"""Running a script, and then waiting until replicas hold what it wrote."""

import logging
import math
import time
from collections.abc import Callable
from typing import Any, TypeAlias

from redis import exceptions
from redis.asyncio import Redis

logger = logging.getLogger(__name__)

Call: TypeAlias = tuple[bytes | str | int, ...]

# The scripts whose success tells a user that their work has been accepted.
ACCEPTING_SCRIPTS = frozenset({"submit", "job_add", "gateway/record_add"})

_WAIT_MS = 1000
_LOOK_SECONDS = 1.0
# Where INFO is hidden, the only way to look for a replica is to wait for one.
_BLIND_LOOK_SECONDS = 60.0
_WARNING_SECONDS = 60.0
# WAIT covers the writes up to its own connection's last. A script that is repeated writes nothing,
# and what it found may not have been replicated either. So one more write follows it.
_MARK = "#!lua flags=allow-oom\nreturn redis.call('SET', KEYS[1] .. 'replicated', '', 'PX', 1)"


class UnreplicatedError(exceptions.RedisError):
    """The primary holds a write, but too few replicas have confirmed it."""


async def run_replicated(redis: Redis, script: Call, key: str, replicas: int) -> Any:
    """Return a script's reply, if enough replicas confirm it."""
    reply, _, confirmed = map(_checked, await _pipeline(redis, script, *_wait(key, replicas)))
    if confirmed < replicas:
        raise UnreplicatedError(f"{confirmed} of {replicas} replicas confirmed a write")
    return reply


class DefaultReplication:
    """Waits for one replica while one answers, and otherwise only looks for one now and then.

    Waiting for an absent replica at every submit would turn its outage into the queue's.

    Args:
        key: The queue's prefix.
        address: The server, for the log.
        on_silence: Called when a wait runs out, since the replica may have been promoted.
    """

    def __init__(self, key: str, address: str, on_silence: Callable[[], None]) -> None:
        self._key, self._address, self._on_silence = key, address, on_silence
        self._primary: Redis | None = None
        self._waits = self._is_silent = False
        self._look_seconds = _LOOK_SECONDS
        self._look_at = self._warn_at = -math.inf

    async def run(self, redis: Redis, script: Call) -> tuple[Any, bool]:
        """Return a script's reply, and whether a replica should have confirmed it and has not."""
        if redis is not self._primary:  # after a failover, the old primary's silence says nothing
            self._primary, self._is_silent, self._look_at = redis, False, -math.inf
        if self._waits:
            reply, *waited = await _pipeline(redis, script, *_wait(self._key, 1))
            return _checked(reply), not self._note_wait(waited)
        if time.monotonic() < self._look_at:
            return await redis.execute_command(*script), self._is_silent
        reply, info = await _pipeline(redis, script, ("INFO", "replication"))
        _checked(reply)
        if self._is_worth_waiting(info):
            return reply, not self._note_wait(await _pipeline(redis, *_wait(self._key, 1)))
        self._look_at = time.monotonic() + self._look_seconds
        return reply, self._is_silent

    def warn(self) -> None:
        """Say, now and then, that work was accepted without a replica."""
        if time.monotonic() >= self._warn_at:
            self._warn_at = time.monotonic() + _WARNING_SECONDS
            logger.warning(
                "No replica of Redis at %s confirms new work, so a crash of the primary could "
                "lose it: bring the replica back, or set wait_for_replicas to 0 if there is none",
                self._address,
            )

    def _is_worth_waiting(self, info: Any) -> bool:
        if _is_unavailable(info) or "connected_slaves" not in _checked(info):
            self._look_seconds = _BLIND_LOOK_SECONDS
            return True
        # A primary keeps its backlog for an hour after its last replica has gone.
        if not (info["connected_slaves"] or info.get("repl_backlog_active")):
            self._is_silent = False
            return False
        # A replica reports every second, and `lag` is the age of its last report.
        replicas = (info.get(f"slave{n}", {}) for n in range(info["connected_slaves"]))
        is_one_back = any(r.get("state") == "online" and r.get("lag", 0) <= 1 for r in replicas)
        return is_one_back or not self._is_silent

    def _note_wait(self, replies: list[Any]) -> bool:
        """Return whether a replica has confirmed."""
        self._waits = not any(map(_is_unavailable, replies)) and [*map(_checked, replies)][-1] > 0
        if self._waits and self._is_silent:
            logger.info("A replica of Redis at %s confirms new work again", self._address)
        self._is_silent = not self._waits
        if self._is_silent:
            self._look_at = time.monotonic() + self._look_seconds
            self._on_silence()
        return self._waits


def _wait(key: str, replicas: int) -> list[Call]:
    return [("EVAL", _MARK, 1, key), ("WAIT", replicas, _WAIT_MS)]


async def _pipeline(redis: Redis, *calls: Call) -> list[Any]:
    """One connection, as WAIT needs. Errors are returned: redis-py's own would quote a prompt."""
    async with redis.pipeline(transaction=False) as pipeline:
        for call in calls:
            pipeline.execute_command(*call)
        return await pipeline.execute(raise_on_error=False)


def _checked(reply: Any) -> Any:
    if isinstance(reply, Exception):
        raise reply
    return reply


def _is_unavailable(reply: Any) -> bool:
    """Whether the server lacks a command, or keeps it from this user."""
    is_unknown = isinstance(reply, exceptions.ResponseError) and "unknown command" in str(reply)
    return is_unknown or isinstance(reply, exceptions.NoPermissionError)
