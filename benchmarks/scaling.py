"""Many workers on one queue, with a sleep for a GPU: `python -m benchmarks.scaling --help`."""

import asyncio
import multiprocessing
import random
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import click
import psutil

from benchmarks.redis_meter import RedisMeter, metered_server
from benchmarks.stand_in import TOKENS_PER_STEP, Device
from benchmarks.support import print_machine, print_table
from dfastllm import SamplingParams
from dfastllm_producer import AsyncClient, Client

Load: TypeAlias = Literal["job rows", "unstreamed", "streamed"]
Row = tuple[object, ...]

PROMPT = "word" * 100
# Of many lengths, so that requests do not all end in the same step.
LENGTHS = [SamplingParams(max_tokens=tokens) for tokens in range(64, 193, TOKENS_PER_STEP)]
MEAN_STEPS = statistics.mean(params.max_tokens for params in LENGTHS) / TOKENS_PER_STEP
_SAFE_SHARE = 0.5  # of Redis's one thread
_COST_WORKERS = 8


class Usage(NamedTuple):
    """Counters at one moment, or their rates over a stretch of time."""

    request_steps: float
    redis_cpu: float
    workers_cpu: float

    @property
    def requests(self) -> float:
        """The steps, as requests of the mean length."""
        return self.request_steps / MEAN_STEPS


@dataclass(frozen=True)
class Fleet:
    """Running workers, and their server."""

    meter: RedisMeter
    counts: Sequence[int]
    processes: list[psutil.Process]

    async def rates(self, seconds: float, step_seconds: float) -> Usage:
        """Measure, once every worker is busy and the first requests have begun to end."""
        while not all(self.counts):  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        await asyncio.sleep(MEAN_STEPS * step_seconds)
        before, started_at = await self._usage_after_a_step()
        await asyncio.sleep(seconds)
        after, ended_at = await self._usage_after_a_step()
        return Usage(
            *((a - b) / (ended_at - started_at) for a, b in zip(after, before, strict=True))
        )

    async def _usage_after_a_step(self) -> tuple[Usage, float]:
        count = self.counts[0]  # or a lone worker's rate would be off by up to a step
        while self.counts[0] == count:  # noqa: ASYNC110
            await asyncio.sleep(0.001)
        steps, now = sum(self.counts), time.perf_counter()
        workers_cpu = sum(sum(process.cpu_times()[:2]) for process in self.processes)
        return Usage(steps, self.meter.cpu_seconds(), workers_cpu), now


@contextmanager
def fleet(meter: RedisMeter, device: Device, size: int) -> Iterator[Fleet]:
    """Run workers."""
    context = multiprocessing.get_context("fork")
    counts: Any = context.RawArray("q", size)
    workers = [
        context.Process(target=device.serve, args=(meter.url, counts, i)) for i in range(size)
    ]
    for worker in workers:
        worker.start()
    try:
        yield Fleet(meter, counts, [psutil.Process(worker.pid) for worker in workers])
    finally:
        for worker in workers:
            worker.kill()
            worker.join()


def scaling(device: Device, sizes: Sequence[int], seconds: float, load: Load) -> Iterator[Row]:
    """Let each number of workers work off a backlog, which nobody reads."""
    linear = None
    for size in sizes:
        batches = (seconds + 20) / device.step_seconds / MEAN_STEPS + 3
        params = random.Random(0).choices(LENGTHS, k=int(size * device.batch_size * batches))
        with metered_server() as meter:
            with Client(meter.url, max_pending=len(params)) as client:
                if load == "job rows":
                    client.submit_job(_rows(params))
                else:
                    client.submit_batch([PROMPT] * len(params), params, stream=load == "streamed")
            with fleet(meter, device, size) as workers:
                rate = asyncio.run(workers.rates(seconds, device.step_seconds))
        linear = linear or rate.requests / size
        shares = rate.requests / size / linear, rate.redis_cpu, rate.workers_cpu
        yield load, size, f"{rate.requests:.1f}", *(f"{share:.1%}" for share in shares)


def costs(device: Device, seconds: float) -> Iterator[Row]:
    """Count Redis's time over a request's whole life, with its producer and its reader."""
    cost_ms: dict[Load, float] = {}
    for load in get_args(Load):
        with metered_server() as meter, fleet(meter, device, _COST_WORKERS) as workers:
            rate = asyncio.run(_under_load(workers, device, seconds, load))
        cost_ms[load] = 1000 * rate.redis_cpu / rate.requests
        chunk_ms = load == "streamed" and (cost_ms[load] - cost_ms["unstreamed"]) / MEAN_STEPS
        yield (
            load,
            f"{rate.requests:.1f}",
            f"{cost_ms[load]:.2f}",
            f"{chunk_ms:.3f}" if chunk_ms else "",
            f"{rate.redis_cpu / _COST_WORKERS:.2%}",
            int(_SAFE_SHARE * _COST_WORKERS / rate.redis_cpu),
        )


async def _under_load(workers: Fleet, device: Device, seconds: float, load: Load) -> Usage:
    rng = random.Random(0)

    async def call(client: AsyncClient) -> None:
        while True:
            if load == "job rows":
                job = await client.submit_job(_rows(rng.choices(LENGTHS, k=device.batch_size)))
                async for _ in job.results():
                    pass
            elif load == "streamed":
                async for _chunk in (await client.submit(PROMPT, rng.choice(LENGTHS))).stream():
                    pass
            else:
                await client.generate(PROMPT, rng.choice(LENGTHS))

    num_callers = 2 * _COST_WORKERS * (1 if load == "job rows" else device.batch_size)
    async with AsyncClient(workers.meter.url) as client, asyncio.TaskGroup() as group:
        callers = [group.create_task(call(client)) for _ in range(num_callers)]
        rate = await workers.rates(seconds, device.step_seconds)
        for caller in callers:
            caller.cancel()
    return rate


def _rows(params: Sequence[SamplingParams]) -> list[dict[str, Any]]:
    return [{"prompt": PROMPT, "max_tokens": each.max_tokens} for each in params]


@click.command()
@click.option("--workers", multiple=True, type=click.IntRange(1), default=[1, 2, 4, 8, 16, 32])
@click.option("--batch-size", default=32, show_default=True)
@click.option("--step-ms", default=100.0, show_default=True)
@click.option("--seconds", default=8.0, show_default=True, help="The length of each measurement.")
def main(workers: list[int], batch_size: int, step_ms: float, seconds: float) -> None:
    """CPU figures are CPU seconds for each second, so 100% is one core."""
    device = Device(batch_size, step_ms / 1000)
    print_machine()
    with metered_server() as meter:
        print(f"{meter.version()} on a Unix socket, with an append-only file")
    print(f"Batches of {batch_size}, {step_ms:g} ms a step, {MEAN_STEPS:g} steps a request\n")
    loads: tuple[Load, ...] = ("job rows", "streamed")
    print_table(
        ["Load", "Workers", "Requests/s", "Of linear", "Redis CPU", "Workers' CPU"],
        (row for load in loads for row in scaling(device, workers, seconds, load)),
    )
    header = ["Load", "Requests/s", "Redis CPU ms a request", "Of that, a chunk"]
    header += ["Redis CPU a worker", f"Workers at {_SAFE_SHARE:.0%} of a core"]
    print_table(header, costs(device, 2 * seconds))


if __name__ == "__main__":
    main()
