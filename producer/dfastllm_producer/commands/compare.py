"""`dfastllm compare`."""

import json
import random
import time
from contextlib import aclosing
from dataclasses import replace
from typing import Any, get_args

import click

from dfastllm.cli.root import CommandError, Exit
from dfastllm.params import Mode
from dfastllm.states import RequestState
from dfastllm_producer.client.async_client import AsyncClient
from dfastllm_producer.client.session import Session
from dfastllm_producer.commands import options
from dfastllm_producer.commands.console import duration, say
from dfastllm_producer.commands.deployment import Deployment
from dfastllm_producer.files.records import InputRecord
from dfastllm_producer.jobs.job_file import JobFile
from dfastllm_producer.jobs.results import RowResult
from dfastllm_producer.jobs.upload import job_header
from dfastllm_producer.jobs.windowed_job import DEFAULT_WINDOW, WindowedJob, discard_job

_WARM_UP_ROWS = 4


@click.command()
@click.option(
    "--sample", type=click.IntRange(min=1), default=64, show_default=True, help="Rows to try."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@options.input_flags(skip=("mode",))
@options.model_flags()
@options.queue_flags()
def compare(sample: int, as_json: bool, **flags: Any) -> None:
    """Try a sample of a file's rows in each mode: agreement with standard, and speed."""
    deployment = Deployment.choose(flags)
    with options.read_job_file(flags) as file:
        chosen = set(random.Random(0).sample(range(1, file.total + 1), min(sample, file.total)))
        records = [record for number, record in file.records() if number in chosen]

    async def measure(client: AsyncClient) -> list[dict[str, Any]]:
        file.warn_of_plain_text([await deployment.wait_for_worker(client._session)])
        # Or the first mode would pay for what a worker does once, such as compiling a grammar.
        await _run_mode(client._session, file, records[:_WARM_UP_ROWS], "fast")
        table: list[dict[str, Any]] = []
        for mode in get_args(Mode):
            say(f"Running {len(records)} rows in {mode} mode")
            results, seconds = await _run_mode(client._session, file, records, mode)
            if mode == "standard":
                standard = {r.number: r.texts for r in results if r.state == RequestState.COMPLETED}
                if not standard:
                    raise CommandError(f"every row failed: {results[0].error}", Exit.FAILED)
            table.append(
                {
                    "mode": mode,
                    "agreement": sum(standard.get(r.number) == r.texts for r in results)
                    / len(standard),
                    "failed": sum(r.state != RequestState.COMPLETED for r in results),
                    "tokens_per_second": sum(r.tokens for r in results) / seconds,
                    "job_seconds": seconds * file.total / len(records),
                }
            )
        return table

    table = deployment.run(measure)
    if as_json:
        click.echo(json.dumps({"rows": file.total, "sample": len(records), "modes": table}))
        return
    click.echo(
        f"{'mode':<10} {'agreement':>9} {'failed':>6} {'tokens/s':>9}  all {file.total:,} rows"
    )
    for row in table:
        figures = f"{row['agreement']:>9.1%} {row['failed']:>6} {row['tokens_per_second']:>9,.1f}"
        click.echo(f"{row['mode']:<10} {figures}  {duration(row['job_seconds'])}")


async def _run_mode(
    session: Session, file: JobFile, records: list[InputRecord], mode: Mode
) -> tuple[list[RowResult], float]:
    # One seed for all modes, or sampling alone would make them disagree.
    params = file.rules.params.replace(mode=mode, seed=file.rules.params.seed or 0)
    rules = replace(file.rules, params=params, forced={"mode": mode})
    header = job_header(None, rules, file.info)
    rows = [rules.prepare(*numbered) for numbered in enumerate(records, start=1)]
    windowed_job, started = WindowedJob(session, header, rows, DEFAULT_WINDOW), time.monotonic()
    try:
        async with aclosing(windowed_job.results()) as batches:
            results = [result async for batch in batches for result in batch]
        return results, time.monotonic() - started
    finally:
        await discard_job(session, header.job_id)
