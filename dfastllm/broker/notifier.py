"""Wakes any number of waiters over one connection."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from redis.asyncio.client import PubSub
from redis.exceptions import RedisClusterException, RedisError

from dfastllm.broker.connection import Connection

_SILENCE_SECONDS = 5.0
_PING_SECONDS = 2.0


class Notifier:
    """Notifies when a script publishes on a channel, and on a timer.

    A notification only means "look again". So a lost message costs time and nothing else, and
    the work for each event does not grow with the number of waiters, as a blocking XREAD's would.
    """

    def __init__(self, connection: Connection, poll_seconds: float) -> None:
        self._connection = connection
        self._poll_seconds = poll_seconds
        self._listeners: dict[bytes, set[asyncio.Event]] = {}
        self._changed: set[bytes] = set()
        self._has_changes = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []

    @contextmanager
    def listen(self, channel: str, event: asyncio.Event | None = None) -> Iterator[asyncio.Event]:
        """Yield an event that is set on every notification. Clear it before each look."""
        self._tasks = self._tasks or [asyncio.create_task(c) for c in (self._poll(), self._stay())]
        name, event = channel.encode(), event or asyncio.Event()
        self._listeners.setdefault(name, set()).add(event)
        self._note_change(name)
        try:
            yield event
        finally:
            self._listeners[name].remove(event)
            if not self._listeners[name]:
                del self._listeners[name]
                self._note_change(name)

    async def close(self) -> None:
        """Stop, after a last notification."""
        # Again and again: a TaskGroup swallows a cancellation that meets a broken connection.
        while running := [task for task in self._tasks if task.cancel()]:
            await asyncio.wait(running, timeout=0.05)
        self._notify_all()

    def _note_change(self, channel: bytes) -> None:
        self._changed.add(channel)
        self._has_changes.set()

    def _notify(self, channel: bytes) -> None:
        for event in self._listeners.get(channel, ()):
            event.set()

    def _notify_all(self) -> None:
        for channel in self._listeners:
            self._notify(channel)

    async def _poll(self) -> None:
        while True:
            await asyncio.sleep(self._poll_seconds)
            self._notify_all()

    async def _stay(self) -> None:
        while True:
            self._changed = set(self._listeners)
            try:
                async with await self._connection.pubsub() as pubsub, asyncio.TaskGroup() as group:
                    async with asyncio.timeout(_SILENCE_SECONDS):
                        await pubsub.connect()
                    group.create_task(self._send(pubsub))
                    group.create_task(self._receive(pubsub))
            except* (RedisError, RedisClusterException, OSError):
                await asyncio.sleep(1)

    async def _send(self, pubsub: PubSub) -> None:
        while True:
            self._has_changes.clear()
            changed, self._changed = self._changed, set()
            wanted = {channel for channel in changed if channel in self._listeners}
            if wanted:
                await pubsub.execute_command("SUBSCRIBE", *wanted)
            if changed - wanted:
                await pubsub.execute_command("UNSUBSCRIBE", *(changed - wanted))
            if not changed:
                await pubsub.execute_command("PING")
            with suppress(TimeoutError):
                async with asyncio.timeout(_PING_SECONDS):
                    await self._has_changes.wait()

    async def _receive(self, pubsub: PubSub) -> None:
        while True:
            async with asyncio.timeout(_SILENCE_SECONDS):
                message = await pubsub.parse_response()
            # A confirmation notifies too: something may have happened just before it.
            if isinstance(message, list) and message[0] in (b"message", b"subscribe"):
                self._notify(message[1])
