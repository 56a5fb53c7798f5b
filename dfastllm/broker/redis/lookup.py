"""Short questions to a sentinel or a Cluster's node, each on a connection of its own."""

import asyncio
import ipaddress
import ssl
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

from redis import exceptions
from redis.asyncio.connection import Connection, SSLConnection
from redis.crc import key_slot

from dfastllm.broker.redis.url import Address
from dfastllm.broker.wire import as_event

LOOKUP_FAULTS = (exceptions.RedisError, OSError)
_LOOKUP_SECONDS = 1.0


class Node(NamedTuple):
    """A server's address, and the name on its certificate if that is not the address's host."""

    host: str
    port: int
    certificate_name: str | None = None

    def options(self, connection_class: type) -> dict[str, Any]:
        """Return what a connection needs to reach it."""
        options = {"host": self.host, "port": self.port, "connection_class": connection_class}
        if self.certificate_name and connection_class is SSLConnection:
            options |= {"connection_class": _NamedConnection, "name": self.certificate_name}
        return options


class _NamedConnection(SSLConnection):
    def __init__(self, *, name: str, **options: Any) -> None:
        super().__init__(**options)
        self._name = self._expected = name

    async def _connect(self) -> None:
        try:
            await super()._connect()  # type: ignore[no-untyped-call]
        except ssl.SSLCertVerificationError:  # its certificate may list the address instead
            self._expected = self.host if self._expected == self._name else self._name
            await super()._connect()  # type: ignore[no-untyped-call]

    def _connection_arguments(self) -> Mapping[str, Any]:
        return {**super()._connection_arguments(), "server_hostname": self._expected}


class Lookup:
    """Reaches servers other than the primary, with the TLS settings and the login of `options`."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._connection_class = options["connection_class"]
        self._options = {n: v for n, v in options.items() if n.startswith(("ssl_", "user", "pass"))}
        self._options |= {"protocol": 2, "socket_timeout": None, "driver_info": None}

    @asynccontextmanager
    async def send(
        self, address: Address | Node, *commands: Sequence[str]
    ) -> AsyncIterator[Connection]:
        """Yield a connection on which some commands have been sent."""
        options = Node(*address).options(self._connection_class)
        connection = options.pop("connection_class")(**options, **self._options)
        try:
            async with asyncio.timeout(_LOOKUP_SECONDS):
                await connection.send_packed_command(connection.pack_commands(commands))
            yield connection
        finally:
            await connection.disconnect(nowait=True)

    async def ask(self, address: Address | Node, *commands: Sequence[str]) -> list[Any]:
        """Return the replies to some commands."""
        async with asyncio.timeout(_LOOKUP_SECONDS), self.send(address, *commands) as connection:
            return [await connection.read_response() for _ in commands]


class ClusterNodes:
    """Finds the primary of one key's slot."""

    def __init__(self, lookup: Lookup, seeds: list[Address], key: str) -> None:
        self._lookup = lookup
        self._seeds = [Node(*seed) for seed in seeds]
        self._learnt: list[Node] = []
        self._slot = key_slot(key.encode())

    async def locate(self) -> Node:
        """Ask the seeds, and then the nodes that they have named, until one knows."""
        fault: Exception = exceptions.ClusterDownError(f"no node serves slot {self._slot}")
        # Twice, since a pause of this process looks like their silence.
        for address in [*dict.fromkeys(self._seeds + self._learnt)] * 2:
            try:
                [ranges] = await self._lookup.ask(address, ["CLUSTER", "SLOTS"])
            except LOOKUP_FAULTS as error:
                fault = error
                continue
            self._seeds.sort(key=address.__ne__)
            for first, last, primary, *_ in ranges:
                if first <= self._slot <= last:
                    self._learnt = [_address(node, address) for each in ranges for node in each[2:]]
                    return _address(primary, address)
        raise fault


def _address(node: list[Any], asked: Node) -> Node:
    """Read a node of CLUSTER SLOTS. One that does not know its own host leaves it empty.

    Nodes mostly give an IP address, which few certificates list. Then the name to expect is the one
    that the node announces, or else that of the node which was asked.
    """
    host, port, _, *extra = node
    host, announced = (host or b"").decode() or asked.host, as_event(extra[0] if extra else [])
    seed_name = asked.certificate_name or (None if _is_ip(asked.host) else asked.host)
    name = announced.get(b"hostname", b"").decode() or seed_name
    return Node(host, port, name if _is_ip(host) else None)


def _is_ip(host: str) -> bool:
    try:
        return bool(ipaddress.ip_address(host))
    except ValueError:
        return False
