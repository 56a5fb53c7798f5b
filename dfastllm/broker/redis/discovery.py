"""Asking the sentinels, or a Cluster's nodes, which server is the primary."""

import asyncio
import ipaddress
import ssl
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple

from redis import exceptions
from redis.asyncio.connection import Connection, SSLConnection
from redis.crc import key_slot

from dfastllm.broker.redis.url import Address
from dfastllm.broker.tasks import cancel_all
from dfastllm.broker.wire import as_event

LOOKUP_FAULTS = (exceptions.RedisError, OSError)
_LOOKUP_SECONDS = 1.0

_EVENTS = (
    "+failover-state-select-slave",
    "+promoted-slave",
    "+switch-master",
    "+sentinel",
)
_SWITCHING = (b"select_slave", b"send_slaveof_noone", b"wait_promotion")
_SWITCH_SECONDS = 3.0
_POLL_SECONDS = 0.5
_PING_SECONDS = 3.0
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 8.0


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
    """Asks other servers, each time on a new connection, with the TLS and login of `options`."""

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


class FailoverError(exceptions.ConnectionError):
    """The sentinels have not finished choosing a primary."""


class _View(NamedTuple):
    epoch: int
    primary: Address
    is_switching: bool
    peers: list[Address]


class Sentinels:
    """The sentinels of one service: those of the URL, and those that they know.

    A primary that is failed over on purpose takes writes for ten more seconds, and so does one that
    comes back after a crash. Only the sentinels know that those writes will be thrown away. The one
    that leads a failover announces it before it detaches the replica, but the others hear of it a
    second later. So all are watched, and while one is switching, nobody is the primary.

    Args:
        lookup: Reaches them.
        seeds: Those of the URL.
        service: Their name for the primary.
        on_change: Called whenever `locate` may have a new answer.
    """

    def __init__(
        self, lookup: Lookup, seeds: list[Address], service: str, on_change: Callable[[], None]
    ) -> None:
        self._lookup = lookup
        self._seeds = seeds
        self._service = service
        self._on_change = on_change
        self._known = list(seeds)
        self._faults: dict[Address, Exception] = {}
        self._watchers: dict[Address, asyncio.Task[None]] = {}
        self._has_changed = asyncio.Event()
        self._is_closed = False

    async def locate(self) -> Address:
        """Return the primary of the newest configuration, once no failover is under way."""
        deadline = time.monotonic() + _SWITCH_SECONDS
        while True:
            self._has_changed.clear()
            views = await self._ask_all()
            if not any(view.is_switching for view in views):
                return max(views, key=lambda view: view.epoch).primary
            if time.monotonic() >= deadline:
                raise FailoverError("a failover is under way")
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    await self._has_changed.wait()

    async def close(self) -> None:
        """Stop watching."""
        self._is_closed = True
        await cancel_all(self._watchers.values())

    async def _ask_all(self) -> list[_View]:
        # One that has failed is not waited for again, until its watcher gets through.
        views = await self._ask([address for address in self._known if address not in self._faults])
        # If none answers, all are asked again: a pause of this process looks like their silence.
        if not (views := views or await self._ask(self._known)):
            raise self._fault()
        before = self._known
        self._known = list(dict.fromkeys(self._seeds + [a for view in views for a in view.peers]))
        for address in self._watchers.keys() - self._known:
            self._watchers.pop(address).cancel()
            self._faults.pop(address, None)
        for address in self._known:
            if address not in self._watchers and not self._is_closed:
                self._watchers[address] = asyncio.create_task(self._watch(address))
        return views + await self._ask([a for a in self._known if a not in before])

    async def _ask(self, addresses: list[Address]) -> list[_View]:
        return [view for view in await asyncio.gather(*map(self._view_of, addresses)) if view]

    async def _view_of(self, address: Address) -> _View | None:
        questions = "MASTER", "GET-MASTER-ADDR-BY-NAME", "SENTINELS"
        try:
            state, (host, port), peers = await self._lookup.ask(
                address, *(["SENTINEL", question, self._service] for question in questions)
            )
        except LOOKUP_FAULTS as error:
            self._faults[address] = error
            return None
        self._faults.pop(address, None)
        state = as_event(state)
        return _View(
            epoch=int(state[b"config-epoch"]),
            primary=(host.decode(), int(port)),
            is_switching=state.get(b"failover-state") in _SWITCHING,
            peers=[(p[b"ip"].decode(), int(p[b"port"])) for p in map(as_event, peers)],
        )

    def _fault(self) -> exceptions.ConnectionError:
        faults = [self._faults[address] for address in self._known if address in self._faults]
        if any(isinstance(fault, exceptions.AuthenticationError) for fault in faults):
            cause = "the sentinels refused the login: give theirs as ?sentinel_password="
        elif any("No such master" in str(fault) for fault in faults):
            cause = f"the sentinels know no service {self._service}"
        else:
            cause = f"no sentinel answers: {next(filter(None, map(str, faults)), 'all are silent')}"
        return exceptions.ConnectionError(cause)

    async def _watch(self, address: Address) -> None:
        pause = _FIRST_PAUSE_SECONDS
        while True:
            try:
                async with self._lookup.send(address, ["SUBSCRIBE", *_EVENTS]) as connection:
                    while reply := await _next_reply(connection):
                        if self._may_be_change(reply):
                            pause = _FIRST_PAUSE_SECONDS
                            self._announce(address)
            except exceptions.ResponseError:  # it may be asked, but not subscribed to
                pause = _POLL_SECONDS
                self._announce(address)
            except LOOKUP_FAULTS:
                pass
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _may_be_change(self, reply: list[Any]) -> bool:
        if reply[0] == b"subscribe":  # anything may have happened just before
            return bool(reply[2] == len(_EVENTS))
        return reply[0] == b"message" and self._service.encode() in reply[2].split()

    def _announce(self, address: Address) -> None:
        self._faults.pop(address, None)
        self._has_changed.set()
        self._on_change()


async def _next_reply(connection: Connection) -> Any:
    """Return a subscriber's next message, or None if it does not even answer a ping."""
    if reply := await connection.read_response(timeout=_PING_SECONDS):
        return reply
    await connection.send_command("PING")
    return await connection.read_response(timeout=_PING_SECONDS)
