"""What `status`, the metrics and KEDA see of a queue."""

from dfastllm.broker import jobs
from dfastllm.broker.jobs import JobHeader, QueuedRow
from dfastllm.broker.redis.connection import Connection
from dfastllm.broker.stats import queue_stats
from dfastllm.settings import QueueSettings


async def test_a_windowed_jobs_unsent_rows_count_while_its_producer_lives(queue):
    connection = Connection(QueueSettings(redis_url=queue.url, queue=queue.name))

    async def seen():
        backlog = (await queue_stats(connection)).backlogs[7]
        return backlog.waiting, backlog.unsent, queue.redis.llen(f"{queue.prefix}unsent")

    for name, unsent in (("a", 50_000), ("b", 1)):
        header = JobHeader(name, b"shared", b"info")
        await jobs.add_rows(connection, header, [QueuedRow(1, 7, b"row")], unsent=unsent)
    assert await seen() == (2, 50_001, 51)
    await jobs.drain(connection, "a", [], unsent=2_500)
    assert await seen() == (2, 2_501, 3)
    assert 0 < queue.redis.ttl(f"{queue.prefix}unsent") <= 30

    queue.redis.zadd(f"{queue.prefix}runs", {"a": 1})  # its producer was last heard long ago
    await jobs.drain(connection, "b", [], unsent=1)
    assert await seen() == (2, 1, 1)
    shown = queue.command("status").stdout
    assert "a: its run has stopped" in shown
    assert "b: running, 0 completed, 0 failed, 0 aborted, 1 pending, 1 yet to be sent" in shown

    await jobs.sweep(connection, "b", "delete")
    assert await seen() == (1, 0, 0)
    await connection.close()
