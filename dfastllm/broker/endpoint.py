"""Where the queue's server is: at one address, behind Sentinel, or in a Cluster.

A queue lives on one primary in every case. So Sentinel and Cluster are only asked which that is,
at the start and after each fault, and everything else is the same for all three.
"""

import re
from contextlib import aclosing
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from redis.asyncio import BlockingConnectionPool, Redis, RedisCluster, Sentinel
from redis.asyncio.cluster import ClusterNode
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from dfastllm.errors import ValidationError
from dfastllm.settings import QueueSettings

MAX_CONNECTIONS = 5
_LOOKUP_SECONDS = 1.0
_GROUP_URL = re.compile(r"(rediss?)\+(sentinel|cluster)://([^?]*@)?([^/?]+)(/[^/?]+)?(.*)")
_DEFAULT_PORTS = {"sentinel": 26379, "cluster": 6379}


def redact(url: str) -> str:
    """Return a Redis URL without its credentials and options."""
    without_options = re.sub(r"\?\w+=.*", "", url, flags=re.DOTALL)
    return re.sub(r"^([\w+]+://)?.*@", r"\1", without_options, flags=re.DOTALL)


class Endpoint:
    """A Redis URL with its credentials.

    Raises:
        ValidationError: If the URL, or a file that the settings name, cannot be used.
    """

    def __init__(self, settings: QueueSettings) -> None:
        self._kind: str | None = None
        self._seeds: list[tuple[str, int]] = []
        self._service = ""
        self._sentinel_password: str | None = None
        try:
            self._options = self._parse(settings.redis_url)
            self._options |= _credentials(settings, has_password="password" in self._options)
            self.open(None).connection_pool.make_connection()  # which refuses an unknown option
        except (ValueError, TypeError) as error:
            advice = "or has an option, such as a CA, that its scheme does not take"
            message = (
                f"{redact(settings.redis_url)!r} is not a URL like redis://host:6379, {advice}"
            )
            raise ValidationError(message, field="redis_url") from error

    async def locate(self, key: str) -> tuple[str, int] | None:
        """Return the primary that holds a key; None if the URL already names it."""
        if self._kind is None:
            return None
        options = {n: v for n, v in self._options.items() if n.startswith(("ssl_", "user", "pass"))}
        options |= {"ssl": "connection_class" in self._options, "protocol": 2}
        options |= {"socket_timeout": _LOOKUP_SECONDS, "socket_connect_timeout": _LOOKUP_SECONDS}
        if self._kind == "sentinel":
            login = {"username": None, "password": self._sentinel_password}
            async with aclosing(Sentinel(self._seeds, sentinel_kwargs=options | login)) as sentinel:
                host, port = await sentinel.discover_master(self._service)
            return host, int(port)
        nodes = [ClusterNode(*seed) for seed in self._seeds]
        async with RedisCluster(
            startup_nodes=nodes, require_full_coverage=False, **options
        ) as cluster:
            node = cluster.get_node_from_key(key)
            assert node is not None
            return node.host, int(node.port)

    def open(self, primary: tuple[str, int] | None) -> Redis:
        """Return a client, which connects when it is first used."""
        options: dict[str, Any] = dict(self._options)
        options |= {"host": primary[0], "port": primary[1]} if primary else {}
        # No socket timeout: with one, redis-py can swallow a cancellation on Python 3.11.
        options |= {"protocol": 2, "socket_timeout": None, "retry": Retry(NoBackoff(), 0)}
        options |= {"max_connections": MAX_CONNECTIONS, "timeout": None, "decode_responses": False}
        return Redis.from_pool(BlockingConnectionPool(**options))

    def _parse(self, url: str) -> dict[str, Any]:
        if not (match := _GROUP_URL.fullmatch(url)):
            return dict(parse_url(url))
        scheme, kind, login, hosts, service, rest = match.groups(default="")
        if bool(service) != (kind == "sentinel"):
            raise ValueError("only Sentinel has a service name, and it must")
        self._kind, self._service = kind, unquote(service[1:])
        for address in map(parse_url, (f"redis://{host}" for host in hosts.split(","))):
            self._seeds.append((address["host"], address.get("port", _DEFAULT_PORTS[kind])))
        options: dict[str, Any] = dict(parse_url(f"{scheme}://{login}primary{rest}"))
        self._sentinel_password = options.pop("sentinel_password", None)
        return options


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
