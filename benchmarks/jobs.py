"""Large jobs, with a trivial responder for a model: `python -m benchmarks.jobs --help`."""

import asyncio
import csv
import json
import multiprocessing
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import click

from benchmarks.redis_meter import LOGGED_MS, RedisMeter, metered_server
from benchmarks.support import print_machine, print_table
from dfastllm import CompletionOutput, RequestMetrics, RequestOutput, SamplingParams
from dfastllm.broker.leases import Heartbeat, Leases, Room, Write
from dfastllm.broker.redis.connection import Connection
from dfastllm.broker.stats import WorkerInfo
from dfastllm.settings import QueueSettings
from dfastllm_producer import Client

Row = tuple[object, ...]

MODEL = WorkerInfo("responder", "GSAI-ML/LLaDA-8B-Instruct", "0123456789abcdef")
ANSWER_TOKENS = 16
_CLAIM_ROWS = 128
_DISTINCT = 1000
_SIZED_ROWS = 20_000
_LONG_CALL_MS = 50
_VOCABULARY = 126_000
# A child's peak memory includes its parent's, and this process holds torch.
_LAUNCHER = """import os, sys
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print(status, usage.ru_utime + usage.ru_stime, usage.ru_maxrss)"""


def ticket(number: int) -> dict[str, str]:
    """Return a row with a prompt of about 100 characters."""
    text = f"Classify this ticket: order {number:07} arrived late and its box was open."
    return {"id": f"T{number:07}", "prompt": f"{text} Please send a replacement."}


async def _respond(url: str, tokens: int, num_seen: Any) -> None:
    leases = Leases(
        connection=Connection(QueueSettings(redis_url=url)),
        worker_id=MODEL.id,
        lease_seconds=3600,
        starvation_seconds=30,
        max_attempts=3,
    )
    # Common tokens have low ids, which take fewer bytes. A token is about four characters.
    token_ids = [round(_VOCABULARY ** ((i + 1) / tokens)) for i in range(tokens)]
    choice = CompletionOutput(0, "word" * tokens, token_ids, -1.5, None, "stop")
    output = RequestOutput("", MODEL.model, "", [0] * 25, [choice], RequestMetrics(tokens))
    info = MODEL
    writes: list[Write] = []
    while True:
        if time.time() - info.sent_at > 1:  # an update waits to hear from a worker
            info = replace(info, sent_at=time.time())
            await leases.sync(heartbeat=Heartbeat(info))
        synced = await leases.sync(writes=writes, room=Room(_CLAIM_ROWS))
        num_seen.value += len(synced.claims)
        writes = [Write(claim, 1).finishing(output) for claim in synced.claims]
        await asyncio.sleep(0 if writes else 0.01)


@contextmanager
def responder(url: str, tokens: int) -> Iterator[Any]:
    """Run a process that answers every row at once, through the workers' own scripts.

    Yield a count, whose `value` is the requests that it has seen.
    """
    num_seen = multiprocessing.get_context("fork").RawValue("q")
    process = multiprocessing.get_context("fork").Process(
        target=lambda: asyncio.run(_respond(url, tokens, num_seen))
    )
    process.start()
    try:
        yield num_seen
    finally:
        process.kill()
        process.join()


def _measure(meter: RedisMeter, num_rows: int, *arguments: str | Path) -> Row:
    """Run a command, and return what it and Redis spent."""
    command = [sys.executable, "-m", "dfastllm", *map(str, arguments), "--redis-url", meter.url]
    meter.slow_calls_ms()
    redis_before, started_at = meter.cpu_seconds(), time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        launcher = [sys.executable, "-S", "-c", _LAUNCHER, *command]
        facts = subprocess.run(launcher, stdout=subprocess.PIPE, stderr=log, check=True).stdout
        status, cpu_seconds, peak = map(float, facts.split()[-3:])
        wall, redis_cpu = time.perf_counter() - started_at, meter.cpu_seconds() - redis_before
        log.seek(0)
        if status:
            raise click.ClickException(f"{arguments[0]} failed: {log.read()}")
    calls = meter.slow_calls_ms()
    return (
        arguments[0],
        f"{num_rows:,}",
        f"{wall:.1f}",
        f"{num_rows / wall:,.0f}",
        f"{cpu_seconds:.1f}",
        f"{redis_cpu:.1f}",
        f"{peak / (1e6 if sys.platform == 'darwin' else 1e6 / 1024):.0f}",
        f"{calls[-1]:.0f}" if calls else f"under {LOGGED_MS}",
        sum(call > _LONG_CALL_MS for call in calls),
    )


def _edited(num_rows: int) -> Iterator[dict[str, str]]:
    """Yield the tickets again, with one in 200 edited, and as many dropped and added."""
    for number in range(num_rows // 200, num_rows + num_rows // 200):
        row = ticket(number)
        is_edited = number % 200 == 199 and number < num_rows
        yield row | {"prompt": row["prompt"] + " Thanks."} if is_edited else row


def _repeated(num_rows: int) -> Iterator[dict[str, str]]:
    return (ticket(n) | {"prompt": ticket(n % _DISTINCT)["prompt"]} for n in range(num_rows))


def _write_rows(path: Path, rows: Iterable[dict[str, str]]) -> None:
    if path.suffix == ".parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(rows)), path)
        return
    with path.open("w") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows(chain([ticket(0)], (row.values() for row in rows)))
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


def _runs(source: Path, num_rows: int) -> Iterator[Row]:
    """Run distinct rows, update them, and then run rows that are nearly all duplicates."""
    cases = {
        "run": (map(ticket, range(num_rows)), "--overwrite"),
        "run --update, 1% changed": (_edited(num_rows), "--update"),
        f"run, {_DISTINCT:,} distinct": (_repeated(num_rows), "--overwrite"),
    }
    arguments = ["run", source, "-o", source.with_stem("out"), f"--max-tokens={ANSWER_TOKENS}"]
    for name, (rows, flag) in cases.items():
        _write_rows(source, rows)
        with metered_server() as meter, responder(meter.url, ANSWER_TOKENS) as num_seen:
            _, *figures = _measure(meter, num_rows, *map(str, arguments), flag)
            yield name, *figures, f"{num_seen.value:,}"


def commands(folder: Path, format: str, num_rows: int, skipped: Collection[str]) -> Iterator[Row]:
    """Take a file through `run`, and through a detached job's life without a worker."""
    source, tokens = folder / f"in.{format}", f"--max-tokens={ANSWER_TOKENS}"
    if "run" not in skipped:
        yield from _runs(source, num_rows)
    if "submit" in skipped:
        return
    _write_rows(source, map(ticket, range(num_rows)))
    with metered_server() as meter:
        yield *_measure(meter, num_rows, "submit", source, "--job-id=big", tokens), 0
        for action in ("abort", "retry", "delete"):
            if action not in skipped:
                yield *_measure(meter, num_rows, action, "big"), 0


def memory(tokens: int) -> Row:
    """Return Redis's bytes for each row, before and after it is answered."""
    with metered_server() as meter, Client(meter.url) as client:
        empty = meter.data_bytes()
        job = client.submit_job(map(ticket, range(_SIZED_ROWS)), SamplingParams(max_tokens=tokens))
        waiting = meter.data_bytes()
        with responder(meter.url, tokens):
            while not job.status().finished:
                time.sleep(0.1)
        return tokens, *(round((n - empty) / _SIZED_ROWS) for n in (waiting, meter.data_bytes()))


@click.command()
@click.option("--rows", multiple=True, type=click.IntRange(1), default=[100_000, 1_000_000])
@click.option(
    "--skip", multiple=True, type=click.Choice(["run", "submit", "abort", "retry", "delete"])
)
@click.option("--format", type=click.Choice(["jsonl", "csv", "parquet"]), default="jsonl")
def main(rows: list[int], format: str, skip: list[str]) -> None:
    """Time the real commands. Redis times its calls by the clock, so use a quiet machine."""
    print_machine()
    with metered_server() as meter:
        print(f"{meter.version()} on a Unix socket, with an append-only file\n")
    print_table(
        ["Answer, tokens", "Bytes a waiting row", "Bytes a result"], map(memory, (16, 128, 512))
    )
    header = ["Command", "Rows", "Wall s", "Rows/s", "Its CPU s", "Redis CPU s", "Its peak MB"]
    header += ["Longest call, ms", f"Calls over {_LONG_CALL_MS} ms", "Requests run"]
    with tempfile.TemporaryDirectory() as folder:
        measured = (row for n in rows for row in commands(Path(folder), format, n, skip))
        print_table(header, measured)


if __name__ == "__main__":
    main()
