"""Who is calling, and whether they may."""

import asyncio
import hashlib
import hmac
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from dfastllm.api.validation import DEFAULT_PRIORITY, invalid
from dfastllm.broker.gateway_calls import spend_call
from dfastllm.broker.redis.connection import Connection
from dfastllm.settings import GatewaySettings
from dfastllm_producer.openai.errors import ApiError, retry_after

ANYONE = "anyone"
# Slow, so that an owner's name in Redis is of little help in guessing a weak key. Stored files
# are found by that name: changing either value would hide them.
_SALT, _ROUNDS = b"dfastllm gateway owner", 50_000


@dataclass(frozen=True, slots=True)
class KeyLimits:
    """What one key may use."""

    most_urgent_priority: int
    storage_bytes: int = 0

    def priority(self, asked: int | None, default: int = DEFAULT_PRIORITY) -> int:
        """Return a request's priority. The default is moved to fit, but a given one is refused."""
        if asked is None:
            return max(default, self.most_urgent_priority)
        if asked < self.most_urgent_priority:
            rule = f"must be at least {self.most_urgent_priority} for this API key"
            raise invalid("priority", asked, rule)
        return asked


class Keyring:
    """The API keys. Each has an owner, the only trace of it that reaches Redis."""

    def __init__(self, keys: Sequence[str]) -> None:
        encoded = [key.encode(errors="surrogateescape") for key in keys]
        self._owners = [
            (hashlib.sha256(key).digest(), hashlib.pbkdf2_hmac("sha256", key, _SALT, _ROUNDS, 16))
            for key in encoded
        ]
        self._keys = {owner.hex(): key for (_, owner), key in zip(self._owners, keys, strict=True)}

    @property
    def owners(self) -> list[str]:
        """Those of the keys, in their order."""
        return [owner.hex() for _, owner in self._owners]

    def owner(self, key: str | None) -> str:
        """Return the owner of the key in a header. With no keys, all callers are one owner."""
        if not self._owners:
            return ANYONE
        # Digests have one length and all are compared, so the time taken tells nothing.
        given = hashlib.sha256((key or "").encode("latin-1")).digest()
        owners = [owner for digest, owner in self._owners if hmac.compare_digest(digest, given)]
        if not owners:
            fault = "the API key is wrong" if key else "send an API key: Authorization: Bearer KEY"
            raise ApiError(401, fault, headers={"WWW-Authenticate": "Bearer"})
        return owners[0].hex()

    def limits(self, owner: str, settings: GatewaySettings) -> KeyLimits:
        """Return the limits of an owner's key: its own, or else those for every key."""
        key = self._keys.get(owner)
        return KeyLimits(
            _own(settings.key_priority, key, settings.most_urgent_priority),
            _own(settings.key_storage_bytes, key, settings.max_storage_bytes),
        )


def _own(entries: Sequence[str], key: str | None, default: int) -> int:
    pairs = (entry.rpartition("=") for entry in entries)
    return next((int(value) for name, _, value in pairs if name == key), default)


class OpenBytes:
    """What each key's calls on this gateway hold in Redis until they are cleaned up.

    That is soon, so it is counted here and apart from the key's storage, at no cost to Redis.
    """

    def __init__(self) -> None:
        self._by_owner: Counter[str] = Counter()

    def take(self, owner: str, size: int, limit: int) -> None:
        """Count a call, if it fits beside the key's others."""
        if (held := self._by_owner[owner]) and held + size > limit:
            raise ApiError(
                429,
                f"this API key's calls under way take {held:,} bytes, and with this one they would "
                f"pass its quota of {limit:,}: send fewer at a time",
                headers=retry_after(1),
            )
        self._by_owner[owner] += size

    def release(self, owner: str, size: int, after_seconds: float) -> None:
        """Stop counting a call, once what it has left in Redis is gone."""
        if after_seconds:
            asyncio.get_running_loop().call_later(after_seconds, self.release, owner, size, 0)
        else:
            self._by_owner[owner] -= size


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
