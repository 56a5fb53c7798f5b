"""Short questions to a sentinel or a Cluster's node, each on a connection of its own."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from redis import exceptions
from redis.asyncio.connection import Connection
from redis.crc import key_slot

from dfastllm.broker.redis.url import Address

LOOKUP_FAULTS = (exceptions.RedisError, OSError)
_LOOKUP_SECONDS = 1.0


class Lookup:
    """Reaches servers other than the primary, with the TLS settings and the login of `options`."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._connection_class = options["connection_class"]
        self._options = {n: v for n, v in options.items() if n.startswith(("ssl_", "user", "pass"))}
        self._options |= {"protocol": 2, "socket_timeout": None, "driver_info": None}

    @asynccontextmanager
    async def send(self, address: Address, *commands: Sequence[str]) -> AsyncIterator[Connection]:
        """Yield a connection on which some commands have been sent."""
        connection = self._connection_class(host=address[0], port=address[1], **self._options)
        try:
            async with asyncio.timeout(_LOOKUP_SECONDS):
                await connection.send_packed_command(connection.pack_commands(commands))
            yield connection
        finally:
            await connection.disconnect(nowait=True)

    async def ask(self, address: Address, *commands: Sequence[str]) -> list[Any]:
        """Return the replies to some commands."""
        async with asyncio.timeout(_LOOKUP_SECONDS), self.send(address, *commands) as connection:
            return [await connection.read_response() for _ in commands]


class ClusterNodes:
    """Finds the primary of one key's slot."""

    def __init__(self, lookup: Lookup, seeds: list[Address], key: str) -> None:
        self._lookup = lookup
        self._seeds = list(seeds)
        self._learnt: list[Address] = []
        self._slot = key_slot(key.encode())

    async def locate(self) -> Address:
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


def _address(node: list[Any], asked: Address) -> Address:
    """A node that does not know its own host leaves it empty."""
    return (node[0] or b"").decode() or asked[0], node[1]
