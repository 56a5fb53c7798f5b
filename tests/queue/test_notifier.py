import asyncio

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
