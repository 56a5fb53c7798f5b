"""Who is calling, and whether they may."""

import hashlib
import hmac
from collections.abc import Sequence

from dfastllm.broker.connection import Connection
from dfastllm.broker.gateway.callers import spend_call
from dfastllm_producer.gateway.errors import ApiError, retry_after

_ANYONE = "anyone"
# Slow, so that an owner's name in Redis is of little help in guessing a weak key. Stored files
# are found by that name: changing either value would hide them.
_SALT, _ROUNDS = b"dfastllm gateway owner", 50_000


class Keyring:
    """The API keys. Each has an owner, the only trace of it that reaches Redis."""

    def __init__(self, keys: Sequence[str]) -> None:
        encoded = [key.encode(errors="surrogateescape") for key in keys]
        self._owners = [
            (hashlib.sha256(key).digest(), hashlib.pbkdf2_hmac("sha256", key, _SALT, _ROUNDS, 16))
            for key in encoded
        ]

    def owner(self, key: str | None) -> str:
        """Return the owner of the key in a header. With no keys, all callers are one owner."""
        if not self._owners:
            return _ANYONE
        # Digests have one length and all are compared, so the time taken tells nothing.
        given = hashlib.sha256((key or "").encode("latin-1")).digest()
        owners = [owner for digest, owner in self._owners if hmac.compare_digest(digest, given)]
        if not owners:
            fault = "the API key is wrong" if key else "send an API key: Authorization: Bearer KEY"
            raise ApiError(401, fault, headers={"WWW-Authenticate": "Bearer"})
        return owners[0].hex()


async def count_call(connection: Connection, owner: str, per_minute: int) -> dict[str, str]:
    """Count a call against the rate limit, and return the headers that report on it."""
    calls_left, wait_seconds = await spend_call(connection, owner, per_minute)
    headers = {
        "x-ratelimit-limit-requests": str(per_minute),
        "x-ratelimit-remaining-requests": str(calls_left),
    }
    if wait_seconds:
        message = f"the limit is {per_minute} calls a minute: try again in {wait_seconds:.1f} s"
        raise ApiError(429, message, headers=headers | retry_after(wait_seconds))
    return headers
