"""Running a script, and then waiting until replicas hold what it wrote."""

from collections.abc import Sequence
from typing import Any

from redis import exceptions
from redis.asyncio import Redis

# The scripts whose success tells a user that their work has been accepted.
ACCEPTING_SCRIPTS = frozenset({"submit", "job_add", "gateway/record_add"})

_WAIT_MS = 1000
# WAIT covers the writes up to its own connection's last. A script that is repeated writes nothing,
# and what it found may not have been replicated either. So one more write follows it.
_MARK = "#!lua flags=allow-oom\nreturn redis.call('SET', KEYS[1] .. 'replicated', '', 'PX', 1)"


class UnreplicatedError(exceptions.RedisError):
    """The primary holds a write, but too few replicas have confirmed it."""


async def run_replicated(
    redis: Redis, sha: str, key: str, arguments: Sequence[Any], replicas: int
) -> Any:
    """Return a script's reply. One pipeline keeps it on the same connection as the WAIT."""
    async with redis.pipeline(transaction=False) as pipeline:
        pipeline.execute_command("EVALSHA", sha, 1, key, *arguments)
        pipeline.execute_command("EVAL", _MARK, 1, key)
        pipeline.execute_command("WAIT", replicas, _WAIT_MS)
        replies = await pipeline.execute(raise_on_error=False)
    for reply in replies:  # redis-py's own error would quote the command, with its prompt
        if isinstance(reply, Exception):
            raise reply
    if replies[-1] < replicas:
        raise UnreplicatedError(f"{replies[-1]} of {replicas} replicas confirmed a write")
    return replies[0]
