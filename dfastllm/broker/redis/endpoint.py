"""Where the queue's server is: at one address, behind Sentinel, or in a Cluster.

A queue lives on one primary in every case. So Sentinel and Cluster are only asked which that is,
whenever it is in doubt, and everything else is the same for all three.
"""

import asyncio
from contextlib import suppress
from pathlib import Path
from typing import Any

from redis import exceptions
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.connection import Connection, SSLConnection
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from dfastllm.broker.redis.discovery import LOOKUP_FAULTS, ClusterNodes, Lookup, Node, Sentinels
from dfastllm.broker.redis.url import Address, bad_url, read_url, redact
from dfastllm.broker.tasks import cancel_all
from dfastllm.broker.wire import as_event
from dfastllm.errors import ValidationError
from dfastllm.settings import QueueSettings

MAX_CONNECTIONS = 5


class Endpoint:
    """The primary that holds a key, and a pool of connections to it.

    Attributes:
        address: The URL, fit to be shown.
        kind: "sentinel" or "cluster", or "" for one server.

    Raises:
        ValidationError: If the URL, or a file that the settings name, cannot be used.
    """

    def __init__(self, settings: QueueSettings, key: str) -> None:
        url = read_url(settings.redis_url)
        self.address, self.kind = redact(settings.redis_url), url.kind
        credentials = _credentials(settings, has_password="password" in url.options)
        if "ssl_ca_certs" in credentials and url.options["connection_class"] is not SSLConnection:
            raise bad_url("redis_ca_file is only for rediss://")
        self._options = url.options | credentials
        _check_tls(self._options)
        self._group: Sentinels | ClusterNodes | None = None
        if url.kind == "sentinel":
            lookup = Lookup(self._options | {"username": None, "password": url.sentinel_password})
            self._group = Sentinels(lookup, url.seeds, url.service, self._locate_soon)
            self._options["redis_connect_func"] = self._on_connect
        elif url.kind == "cluster":
            self._group = ClusterNodes(Lookup(self._options), url.seeds, key)
        self._primary: Address | Node | None = None
        self._redis = self._open()
        self._num_invalidations, self._num_resolved = 1, 0
        self._locating = asyncio.Lock()
        self._lookups: set[asyncio.Task[None]] = set()

    async def client(self) -> Redis:
        """Return the primary's client, after a lookup that began after the last `invalidate`."""
        if self._group and (needed := self._num_invalidations) > self._num_resolved:
            async with self._locating:
                if needed > self._num_resolved:
                    needed, old = self._num_invalidations, self._redis
                    primary = await self._group.locate()
                    self._num_resolved = needed
                    if primary != self._primary:
                        self._primary = primary
                        self._redis = self._open()
                        await _disconnect(old)  # which sends its callers and subscribers here
        return self._redis

    def invalidate(self) -> None:
        """Note that the primary may have changed."""
        self._num_invalidations += 1

    async def drop_idle_connections(self) -> None:
        """Make the next calls connect anew."""
        await _disconnect(self._redis, in_use=False)

    async def close(self) -> None:
        """Close every connection."""
        if isinstance(self._group, Sentinels):
            await self._group.close()
        await cancel_all(self._lookups)
        await self._redis.aclose()

    def _open(self) -> Redis:
        options: dict[str, Any] = dict(self._options)
        if self._primary:
            options |= Node(*self._primary).options(options["connection_class"])
        # No socket timeout: with one, redis-py can swallow a cancellation on Python 3.11.
        options |= {"protocol": 2, "socket_timeout": None, "retry": Retry(NoBackoff(), 0)}
        options |= {"max_connections": MAX_CONNECTIONS, "timeout": None}
        options |= {"decode_responses": False, "encoding": "utf-8"}
        return Redis.from_pool(BlockingConnectionPool(**options))

    async def _on_connect(self, connection: Connection) -> None:
        """Under Sentinel, each new connection needs a lookup: redis-py reconnects silently."""
        self.invalidate()
        if (connection.host, connection.port) != self._primary:
            raise exceptions.ConnectionError("the primary has changed")
        await connection.on_connect()
        await connection.send_command("HELLO")  # ROLE needs an administrator's rights
        if as_event(await connection.read_response())[b"role"] != b"master":
            raise exceptions.ConnectionError("the server that the sentinels name is a replica")

    def _locate_soon(self) -> None:
        """Look at once, for the sake of subscribers and of calls that hang on the old primary."""

        async def look() -> None:
            with suppress(*LOOKUP_FAULTS):
                await self.client()

        self.invalidate()
        if len(self._lookups) < 2:  # one that is looking, and one that will look again
            self._lookups.add(task := asyncio.create_task(look()))
            task.add_done_callback(self._lookups.discard)


async def _disconnect(redis: Redis, *, in_use: bool = True) -> None:
    with suppress(*LOOKUP_FAULTS):
        await redis.connection_pool.disconnect(inuse_connections=in_use)


def _check_tls(options: dict[str, Any]) -> None:
    """Load the certificates now. At a connection, their fault would pass for an outage."""
    if not (tls := {name: value for name, value in options.items() if name.startswith("ssl_")}):
        return
    try:
        SSLConnection(**tls).ssl_context.get()
    except (OSError, ValueError, TypeError) as error:
        cause = getattr(error, "strerror", None) or error
        message = f"cannot set up TLS with {', '.join(tls)} for Redis: {cause}"
        raise ValidationError(message, field="redis_url") from None


def _credentials(settings: QueueSettings, *, has_password: bool) -> dict[str, Any]:
    """Return what the URL lacks. A variable may be meant for another server, so it comes last."""
    options: dict[str, Any] = {}
    try:
        if settings.redis_password_file and not has_password:
            options["password"] = Path(settings.redis_password_file).read_text().rstrip("\r\n")
        elif settings.redis_password and not has_password:
            options["password"] = settings.redis_password
        if settings.redis_ca_file:
            Path(settings.redis_ca_file).open().close()
            options["ssl_ca_certs"] = settings.redis_ca_file
    except OSError as error:
        raise ValidationError(f"cannot read {error.filename}: {error.strerror}") from None
    return options
