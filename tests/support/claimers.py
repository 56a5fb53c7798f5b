"""Workers without an engine, for tests that drive the scripts call by call."""

from contextlib import asynccontextmanager

from dfastllm import CompletionOutput, RequestOutput
from dfastllm.api.outputs import RequestMetrics
from dfastllm.broker import jobs, requests
from dfastllm.broker.jobs import JobHeader, QueuedRow
from dfastllm.broker.leases import Heartbeat, Leases, Room, Write
from dfastllm.broker.redis.connection import Connection
from dfastllm.broker.stats import WorkerInfo
from dfastllm.settings import QueueSettings


class Claimer:
    def __init__(self, connection, name, tokens, **settings):
        settings = {"lease_seconds": 999, "starvation_seconds": 999, "max_attempts": 3} | settings
        self.leases = Leases(connection=connection, worker_id=name, **settings)
        self.info = WorkerInfo(
            name, "model", "fingerprint", max_tokens_per_batch=tokens, release="r"
        )
        self.claims = {}

    async def beat(self, **more):
        return await self.leases.sync(heartbeat=Heartbeat(self.info), **more)

    async def claim(self, limit, num_held=0):
        synced = await self.leases.sync(room=Room(limit, num_held))
        self.claims |= {claim.request_id: claim for claim in synced.claims}
        return [claim.request_id for claim in synced.claims]

    async def write(self, *writes):
        return (await self.leases.sync(writes=writes)).writes

    async def finish(self, *ids, text=""):
        choice = CompletionOutput(0, text, [], 0.0, None, "stop")
        output = RequestOutput("", "model", "", [], [choice], RequestMetrics())
        return await self.write(*(Write(self.claims[i], 1).finishing(output) for i in ids))


class Bench:
    """One connection to a queue, as its producer and all its workers."""

    def __init__(self, connection):
        self.connection = connection

    async def worker(self, name, tokens=100, **settings):
        await (claimer := Claimer(self.connection, name, tokens, **settings)).beat()
        return claimer

    async def submit(self, *ids, priority=5):
        await requests.submit(self.connection, [(i, b"x") for i in ids], priority, None, len(ids))

    async def job(self, name, count, shared=b"shared"):
        rows = [QueuedRow(number, 5, b"x") for number in range(1, count + 1)]
        await jobs.add_rows(self.connection, JobHeader(name, shared, b""), rows, count)


@asynccontextmanager
async def bench_on(queue):
    connection = Connection(QueueSettings(redis_url=queue.url, queue=queue.name))
    try:
        yield Bench(connection)
    finally:
        await connection.close()
