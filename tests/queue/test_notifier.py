import asyncio
from contextlib import ExitStack

import pytest
from redis.exceptions import ConnectionError

from dfastllm.broker.notifier import Notifier
from dfastllm.broker.redis.connection import Connection
from dfastllm.settings import QueueSettings


@pytest.mark.parametrize("turns", range(4))
async def test_it_closes_even_at_the_moment_that_its_connection_breaks(server, monkeypatch, turns):
    broken = asyncio.Event()

    async def receive(*_):
        broken.set()
        raise ConnectionError

    monkeypatch.setattr(Notifier, "_receive", receive)
    connection = Connection(QueueSettings(redis_url=server.url))
    notifier = Notifier(connection, 1)
    with notifier.listen("channel"):
        await broken.wait()
        for _ in range(turns):
            await asyncio.sleep(0)
        closed, _ = await asyncio.wait([asyncio.create_task(notifier.close())], timeout=5)
    await connection.close()
    assert closed


@pytest.mark.parametrize(("num_waiters", "woken_at_once"), [(2, 2), (100, 1)])
async def test_only_among_many_waiters_are_wakes_gathered(server, num_waiters, woken_at_once):
    connection = Connection(QueueSettings(redis_url=server.url))
    notifier = Notifier(connection, None)
    with ExitStack() as stack:
        events = [stack.enter_context(notifier.listen(str(n))) for n in range(num_waiters)]
        notifier._notify_soon(b"0")
        notifier._notify_soon(b"1")
        assert sum(event.is_set() for event in events) == woken_at_once
        await asyncio.wait_for(asyncio.gather(*(event.wait() for event in events)), 30)
    await notifier.close()
    await connection.close()
