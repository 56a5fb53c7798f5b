"""Wakes any number of waiters over one connection."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from redis.asyncio.client import PubSub
from redis.exceptions import RedisError

from dfastllm.broker.redis.connection import Connection
from dfastllm.broker.tasks import cancel_all

_CONNECT_SECONDS, _REPLY_SECONDS = 5.0, 3.0
# Waiters that wake together share their next call to Redis. A process spends some twenty times this
# on each request anyway, so their waits grow by little.
_GATHER_SECONDS_A_WAITER = 25e-6
_SHORTEST_GATHER_SECONDS, _LONGEST_GATHER_SECONDS = 0.001, 0.02
_NOTIFYING = (b"message", b"smessage", b"subscribe", b"ssubscribe")


class Notifier:
    """Notifies when a script publishes on a channel, and on a timer.

    A notification only means "look again". So a lost message costs time and nothing else, and
    the work for each event does not grow with the number of waiters, as a blocking XREAD's would.

    Args:
        connection: The queue.
        poll_seconds: The timer's period; None for a listener that keeps its own.
        ping_seconds: How often the connection is tried.

    Attributes:
        is_subscribed: Whether messages are getting through, as far as is known.
    """

    def __init__(
        self, connection: Connection, poll_seconds: float | None, ping_seconds: float = 2.0
    ) -> None:
        self.is_subscribed = False
        self._ping_seconds = ping_seconds
        self._connection = connection
        self._poll_seconds = poll_seconds
        self._listeners: dict[bytes, set[Callable[[], object]]] = {}
        self._subscribed: set[bytes] = set()
        self._new: set[bytes] = set()
        self._has_new = asyncio.Event()
        self._gathered: set[bytes] | None = None
        self._tasks: list[asyncio.Task[None]] = []

    @contextmanager
    def listen(self, channel: str) -> Iterator[asyncio.Event]:
        """Yield an event that is set on every notification. Clear it before each look."""
        event = asyncio.Event()
        with self.calling(channel, event.set):
            yield event

    @contextmanager
    def calling(self, channel: str, listener: Callable[[], object]) -> Iterator[None]:
        """Have a function called on every notification."""
        self._tasks = self._tasks or [
            asyncio.create_task(c) for c in (self._poll(), self._stay_subscribed())
        ]
        name = channel.encode()
        if name not in self._listeners:
            self._new.add(name)
            self._has_new.set()
        self._listeners.setdefault(name, set()).add(listener)
        try:
            yield
        finally:
            self._listeners[name].remove(listener)
            if not self._listeners[name]:
                del self._listeners[name]
                self._new.discard(name)

    async def close(self) -> None:
        """Stop, after a last notification."""
        await cancel_all(self._tasks)
        self._notify_all()

    def _notify(self, channel: bytes) -> None:
        for listener in self._listeners.get(channel, ()):
            listener()

    def _notify_soon(self, channel: bytes) -> None:
        """Notify at once after a quiet spell. With many waiters, what follows is gathered."""
        if self._gathered is None:
            self._notify_and_gather({channel})
        else:
            self._gathered.add(channel)

    def _notify_and_gather(self, channels: set[bytes]) -> None:
        for channel in channels:
            self._notify(channel)
        seconds = min(_GATHER_SECONDS_A_WAITER * len(self._listeners), _LONGEST_GATHER_SECONDS)
        self._gathered = None
        if channels and seconds >= _SHORTEST_GATHER_SECONDS:
            self._gathered = set()
            asyncio.get_running_loop().call_later(seconds, self._notify_and_gather, self._gathered)

    def _notify_all(self) -> None:
        for channel in self._listeners:
            self._notify(channel)

    async def _poll(self) -> None:
        while self._poll_seconds is not None:
            await asyncio.sleep(self._poll_seconds)
            self._notify_all()

    async def _stay_subscribed(self) -> None:
        while True:
            self._subscribed, self._new = set(), set(self._listeners)
            try:
                async with await self._connection.pubsub() as pubsub, asyncio.TaskGroup() as group:
                    async with asyncio.timeout(_CONNECT_SECONDS):
                        await pubsub.connect()
                    group.create_task(self._send(pubsub))
                    group.create_task(self._receive(pubsub))
            except* (RedisError, OSError):
                if self.is_subscribed:
                    self.is_subscribed = False
                    self._notify_all()
                await asyncio.sleep(1)

    async def _send(self, pubsub: PubSub) -> None:
        """Subscribe at once. Nothing waits for an UNSUBSCRIBE, so those go with the next ping."""
        ping_at = time.monotonic() + self._ping_seconds
        while True:
            self._has_new.clear()
            new, self._new = self._new, set()
            self._subscribed |= new
            await self._ask(pubsub, "SUBSCRIBE", new)
            if time.monotonic() >= ping_at:
                ping_at = time.monotonic() + self._ping_seconds
                unwanted = self._subscribed.difference(self._listeners)
                self._subscribed -= unwanted
                await self._ask(pubsub, "UNSUBSCRIBE", unwanted)
                await pubsub.execute_command("PING")
            with suppress(TimeoutError):
                async with asyncio.timeout(ping_at - time.monotonic()):
                    await self._has_new.wait()

    async def _ask(self, pubsub: PubSub, command: str, channels: set[bytes]) -> None:
        """On a Cluster, use the shard's channels, whose messages go to no other node."""
        plain = channels
        if self._connection.is_cluster:
            plain = channels & {self._connection.keys.work_channel.encode()}
        for name, own in ((command, plain), (f"S{command}", channels - plain)):
            if own:
                await pubsub.execute_command(name, *own)

    async def _receive(self, pubsub: PubSub) -> None:
        clock, seconds = asyncio.get_running_loop().time, self._ping_seconds + _REPLY_SECONDS
        put_off_at = clock()
        async with asyncio.timeout(seconds) as silence:
            while True:
                message = await pubsub.parse_response()
                if clock() - put_off_at > _REPLY_SECONDS / 10:  # a timer for each would be slow
                    silence.reschedule((put_off_at := clock()) + seconds)
                # A confirmation notifies too: something may have happened just before it.
                if isinstance(message, list) and message[0] in _NOTIFYING:
                    self.is_subscribed = True
                    self._notify_soon(message[1])
