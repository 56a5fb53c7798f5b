"""Many workers on one queue, with a sleep for a GPU: `python -m benchmarks.scaling --help`."""

import asyncio
import multiprocessing
import os
import random
import resource
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import aclosing, contextmanager
from dataclasses import dataclass
from itertools import count, product
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import click
import psutil

from benchmarks.redis_meter import RedisMeter, metered_server
from benchmarks.stand_in import TOKENS_PER_STEP, Device
from benchmarks.support import print_machine, print_table
from dfastllm import SamplingParams
from dfastllm.broker.jobs import JobHeader, QueuedRow
from dfastllm.broker.row_wire import SharedMessage
from dfastllm.settings import QueueSettings
from dfastllm_producer import AsyncClient, Client
from dfastllm_producer.client.session import Session
from dfastllm_producer.jobs.plan import JobPlan
from dfastllm_producer.jobs.results import JobInfo
from dfastllm_producer.jobs.runner import run_job

Load: TypeAlias = Literal["one long job", "small jobs", "unstreamed", "streamed"]
Row = tuple[object, ...]

PROMPT = "word" * 100
# Of many lengths, so that requests do not all end in the same step.
LENGTHS = [SamplingParams(max_tokens=tokens) for tokens in range(64, 193, TOKENS_PER_STEP)]
MEAN_STEPS = statistics.mean(params.max_tokens for params in LENGTHS) / TOKENS_PER_STEP
_ROWS_IN_A_LONG_JOB = 10**6
_SAFE_SHARE = 0.5  # of Redis's one thread


class Usage(NamedTuple):
    """Counters at one moment, or their rates over a stretch of time."""

    request_steps: float
    redis_cpu: float
    workers_cpu: float
    calls: float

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
        await asyncio.sleep(1.5 * MEAN_STEPS * step_seconds)
        before = await self._usage_after_a_step()
        await asyncio.sleep(seconds)
        return _rates(before, await self._usage_after_a_step())

    async def _usage_after_a_step(self) -> tuple[Usage, float]:
        steps = self.counts[0]  # or a lone worker's rate would be off by up to a step
        while self.counts[0] == steps:  # noqa: ASYNC110
            await asyncio.sleep(0.001)
        return self.usage()

    def usage(self) -> tuple[Usage, float]:
        """Read the counters, and the time."""
        steps, now = sum(self.counts), time.perf_counter()
        workers_cpu = sum(sum(process.cpu_times()[:2]) for process in self.processes)
        return Usage(steps, self.meter.cpu_seconds(), workers_cpu, self.meter.script_calls()), now


def _rates(before: tuple[Usage, float], after: tuple[Usage, float]) -> Usage:
    seconds = after[1] - before[1]
    return Usage(*((a - b) / seconds for a, b in zip(after[0], before[0], strict=True)))


@contextmanager
def fleet(meter: RedisMeter, device: Device, size: int) -> Iterator[Fleet]:
    """Run workers, in a process for each core."""
    context, num_processes = multiprocessing.get_context("fork"), min(size, os.cpu_count() or 1)
    counts: Any = context.RawArray("q", size)
    processes = [
        context.Process(
            target=device.serve, args=(meter.url, counts, range(i, size, num_processes))
        )
        for i in range(num_processes)
    ]
    for process in processes:
        process.start()
    try:
        while meter.live_workers() < size:
            assert all(process.is_alive() for process in processes)
            time.sleep(0.1)
        yield Fleet(meter, counts, [psutil.Process(process.pid) for process in processes])
    finally:
        for process in processes:
            process.kill()
            process.join()


def scaling(device: Device, sizes: Sequence[int], seconds: float, load: Load) -> Iterator[Row]:
    """Let each number of workers work off a backlog, which nobody reads."""
    linear = None
    for size in sizes:
        batches = (seconds + 20) / device.step_seconds / MEAN_STEPS + 3
        params = random.Random(0).choices(LENGTHS, k=int(size * device.batch_size * batches))
        with metered_server() as meter:
            with Client(meter.url, max_pending=len(params)) as client:
                if load == "one long job":
                    client.submit_job(_rows(params))
                else:
                    client.submit_batch([PROMPT] * len(params), params, stream=load == "streamed")
            with fleet(meter, device, size) as workers:
                rate = asyncio.run(workers.rates(seconds, device.step_seconds))
        linear = linear or rate.requests / size
        shares = rate.requests / size / linear, rate.redis_cpu, rate.workers_cpu
        yield load, size, f"{rate.requests:.1f}", *(f"{share:.1%}" for share in shares)


def costs(
    device: Device, sizes: Sequence[int], seconds: float, loads: Sequence[Load]
) -> Iterator[Row]:
    """Count Redis's time over a request's whole life, with its producer and its reader."""
    for load, size in product(loads, sizes):
        with metered_server() as meter, fleet(meter, device, size) as workers:
            rate = asyncio.run(_under_load(workers, device, seconds, load))
        # By the request, so that workers which the machine has slowed down do not look cheap.
        cost, full_rate = rate.redis_cpu / rate.requests, device.batch_size / device.step_seconds
        yield (
            *(load, size, f"{rate.requests:.1f}", f"{rate.calls / size:.1f}"),
            *(f"{rate.redis_cpu:.1%}", f"{1000 * cost:.3f}"),
            int(_SAFE_SHARE / (cost * full_rate / MEAN_STEPS)),
        )


def idle(device: Device, sizes: Sequence[int], seconds: float) -> Iterator[Row]:
    """Count Redis's time for workers that have nothing to do."""
    for size in sizes:
        with metered_server() as meter, fleet(meter, device, size) as workers:
            time.sleep(seconds / 2)
            before = workers.usage()
            time.sleep(seconds)
            rate = _rates(before, workers.usage())
            assert meter.live_workers() == size
        yield size, f"{rate.calls / size:.2f}", f"{rate.redis_cpu:.1%}"


async def _under_load(workers: Fleet, device: Device, seconds: float, load: Load) -> Usage:
    rng, places = random.Random(0), len(workers.counts) * device.batch_size

    async def call(client: AsyncClient) -> None:
        while True:
            if load == "one long job":
                await _run_without_end(workers.meter.url, window=4 * places)
            elif load == "small jobs":
                job = await client.submit_job(_rows(rng.choices(LENGTHS, k=device.batch_size)))
                async for _ in job.results():
                    pass
            elif load == "streamed":
                async for _chunk in (await client.submit(PROMPT, rng.choice(LENGTHS))).stream():
                    pass
            else:
                await client.generate(PROMPT, rng.choice(LENGTHS))

    num_callers = {"one long job": 1, "small jobs": 2 * len(workers.counts)}.get(load, 2 * places)
    async with (
        AsyncClient(workers.meter.url, max_pending=num_callers) as client,
        asyncio.TaskGroup() as group,
    ):
        callers = [group.create_task(call(client)) for _ in range(num_callers)]
        rate = await workers.rates(seconds, device.step_seconds)
        for caller in callers:
            caller.cancel()
    return rate


async def _run_without_end(url: str, window: int) -> None:
    """Upload rows and read their results as `dfastllm run` does."""
    rng, shared = random.Random(0), SharedMessage(SamplingParams())
    payloads = [shared.encode_row(PROMPT, {"max_tokens": each.max_tokens}) for each in LENGTHS]
    meta = b"[0, 0, {}]"  # its id, line and kept columns
    rows = (QueuedRow(number, 7, rng.choice(payloads), meta) for number in count(1))
    session = Session(QueueSettings(redis_url=url))
    header = JobHeader("endless", shared.encode(), JobInfo().encode())
    try:
        plan = JobPlan(header, rows, _ROWS_IN_A_LONG_JOB)
        async with aclosing(run_job(session, plan, window=window)) as batches:
            async for batch in batches:
                assert all(result.state == "completed" for result in batch)
    finally:
        await session.close()


def _rows(params: Sequence[SamplingParams]) -> list[dict[str, Any]]:
    """They sample, or they would be duplicates and run once."""
    return [{"prompt": PROMPT, "max_tokens": each.max_tokens, "temperature": 1} for each in params]


@click.command()
@click.option("--only", multiple=True, type=click.Choice(["scaling", "costs", "idle"]))
@click.option("--workers", multiple=True, type=click.IntRange(1), help="Sizes of the fleet.")
@click.option("--load", "loads", multiple=True, type=click.Choice(get_args(Load)))
@click.option("--batch-size", default=32, show_default=True)
@click.option("--step-ms", default=100.0, show_default=True)
@click.option("--seconds", default=8.0, show_default=True, help="The length of each measurement.")
def main(
    only: list[str],
    workers: list[int],
    loads: list[Load],
    batch_size: int,
    step_ms: float,
    seconds: float,
) -> None:
    """CPU figures are CPU seconds for each second, so 100% is one core."""
    device, most_files = (
        Device(batch_size, step_ms / 1000),
        resource.getrlimit(resource.RLIMIT_NOFILE)[1],
    )
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 2**16), most_files))
    print_machine()
    with metered_server() as meter:
        print(f"{meter.version()} on a Unix socket, with an append-only file")
    print(f"Batches of {batch_size}, {step_ms:g} ms a step, {MEAN_STEPS:g} steps a request\n")
    if not only or "scaling" in only:
        backlogs: list[Load] = ["one long job", "streamed"]
        sizes = workers or [1, 2, 4, 8, 16, 32]
        print_table(
            ["Load", "Workers", "Requests/s", "Of linear", "Redis CPU", "Workers' CPU"],
            (row for load in backlogs for row in scaling(device, sizes, seconds, load)),
        )
    if not only or "costs" in only:
        header = ["Load", "Workers", "Requests/s", "Calls/s a worker", "Redis CPU"]
        header += ["Redis CPU ms a request", f"Workers at {_SAFE_SHARE:.0%} of a core"]
        print_table(header, costs(device, workers or [8, 32], 2 * seconds, loads or get_args(Load)))
    if not only or "idle" in only:
        header = ["Idle workers", "Calls/s a worker", "Redis CPU"]
        print_table(header, idle(device, workers or [10, 100, 1000], 2 * seconds))


if __name__ == "__main__":
    main()
