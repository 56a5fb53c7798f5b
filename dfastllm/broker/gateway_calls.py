"""What gateways keep in Redis of their calls: rate limits, Idempotency-Keys and replies."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

from dfastllm.broker.keys import Keys
from dfastllm.broker.redis.connection import Argument, Connection, milliseconds
from dfastllm.errors import ValidationError

Ending: TypeAlias = Literal["answered", "failed", "abandoned"]
Standing: TypeAlias = Literal["first", "shared", "unwanted"]


class Allowance(NamedTuple):
    """What is left of a rate limit. `wait_seconds` is 0 unless the call was refused."""

    calls_left: int
    wait_seconds: float


class IdempotencyKey(NamedTuple):
    """A use of an Idempotency-Key: whose it is, its hash, and the hash of what it came with."""

    owner: str
    key_hash: str
    digest: str

    def redis_key(self, keys: Keys) -> str:
        """Return where its first use is stored."""
        return keys.idempotency(self.owner, self.key_hash)


def reused_key() -> ValidationError:
    """Return the error for an Idempotency-Key that comes with other content than at first."""
    message = "this Idempotency-Key was already used with other content: choose another"
    return ValidationError(message, field="Idempotency-Key")


async def spend_call(connection: Connection, owner: str, per_minute: int) -> Allowance:
    """Count a call against an owner's rate limit, if it has room."""
    left, wait_ms = await connection.run(
        "gateway/rate_spend", [connection.keys.rate(owner), per_minute]
    )
    return Allowance(left, wait_ms / 1000)


async def join_group(
    connection: Connection, idempotency_key: IdempotencyKey, caller: str, wait_seconds: float
) -> tuple[str, int, bool]:
    """Return the id of the key's request group, its Unix time, and whether it was answered.

    A new group's id is `caller`.
    """
    key = idempotency_key.redis_key(connection.keys)
    ttl = milliseconds(wait_seconds + connection.settings.retention_seconds)
    wait_ms = milliseconds(wait_seconds)
    arguments: list[Argument] = [key, idempotency_key.digest, caller, wait_ms, ttl]
    reply = await connection.run("gateway/group_join", arguments)
    if reply is None:
        raise reused_key()
    return reply[0].decode(), int(reply[1]) // 1000, bool(reply[2])


async def leave_group(
    connection: Connection,
    idempotency_key: IdempotencyKey,
    group_id: str,
    caller: str,
    ending: Ending,
) -> Standing:
    """Stop waiting for a request group.

    Returns:
        "first" for its first answer, "unwanted" if nobody can ask for it again, or else "shared".
    """
    key = idempotency_key.redis_key(connection.keys)
    ttl = milliseconds(connection.settings.retention_seconds)
    arguments: list[Argument] = [key, group_id, caller, ending, ttl, idempotency_key.owner]
    standing: Standing = (await connection.run("gateway/group_leave", arguments)).decode()
    return standing


async def share_key_salt(connection: Connection, salt: bytes) -> bytes:
    """Return the secret from which all gateways name the API keys. The first one offered is it."""
    return bytes(await connection.run("gateway/key_salt", [salt]))


async def expire_replies(connection: Connection, replies: Sequence[tuple[str, float]]) -> None:
    """Shorten the life of each (request id, seconds). It counts from the request's end."""
    arguments: list[Argument] = []
    for request_id, seconds in replies:
        arguments += [request_id, milliseconds(seconds)]
    await connection.run("gateway/reply_expire", arguments)
