"""Short questions to a sentinel or a Cluster's node, each on a connection of its own."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from redis import exceptions
from redis.asyncio.connection import Connection
from redis.crc import key_slot

from dfastllm.broker.url import Address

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
        self._shard: list[Address] = []
        self._slot = key_slot(key.encode())

    async def locate(self) -> Address:
        """Ask the seeds, and then the shard's nodes, until one knows."""
        fault: Exception = exceptions.ClusterDownError(f"no node serves slot {self._slot}")
        for address in dict.fromkeys(self._seeds + self._shard):
            try:
                [ranges] = await self._lookup.ask(address, ["CLUSTER", "SLOTS"])
            except LOOKUP_FAULTS as error:
                fault = error
                continue
            self._seeds.sort(key=address.__ne__)
            for first, last, *nodes in ranges:
                if first <= self._slot <= last:
                    # A node that does not know its own address leaves it empty.
                    self._shard = [((n[0] or b"").decode() or address[0], n[1]) for n in nodes]
                    return self._shard[0]
        raise fault
