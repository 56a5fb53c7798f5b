"""Commands for detached jobs: submit, results, retry, abort and delete."""

import asyncio
import sys
from collections.abc import Iterator
from contextlib import aclosing, closing, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import click

from dfastllm.broker import jobs
from dfastllm.broker.jobs import JobHeader, QueuedRow
from dfastllm.broker.requests import in_calls
from dfastllm.broker.stats import serving_workers
from dfastllm.cli.root import CommandError, Exit
from dfastllm.errors import BrokerError, NotFoundError, QueueFullError, ValidationError
from dfastllm_producer.client.async_client import InternalClient
from dfastllm_producer.client.session import Session
from dfastllm_producer.client.sync_client import Client
from dfastllm_producer.commands import options
from dfastllm_producer.commands.console import report, say
from dfastllm_producer.commands.deployment import Deployment
from dfastllm_producer.inputs.files import has_digest
from dfastllm_producer.jobs.job import follow_results, read_page
from dfastllm_producer.jobs.job_file import JobFile
from dfastllm_producer.jobs.migrate import BegunUpload, begun_upload
from dfastllm_producer.jobs.plan import JobPlan
from dfastllm_producer.jobs.results import Summary
from dfastllm_producer.jobs.resume_file import check_not_resumable
from dfastllm_producer.jobs.upload import Deduplicator, upload
from dfastllm_producer.on_disk import StorageError
from dfastllm_producer.outputs.writers import open_writer, output_format
from dfastllm_producer.progress import Advance, progress_bar

# For the estimate of a job's size in Redis, rounded up from what benchmarks/jobs.py measures.
_BYTES_PER_ROW = 170
_BYTES_PER_RESULT = 240
_BYTES_PER_DUPLICATE = 40
_BYTES_PER_TOKEN = 7.5
_BYTES_PER_LOGPROB = 20
_SIZE_SAMPLE_ROWS = 1000
# With Python's 5 ms, a call would not leave until the next one's rows had all been read.
_THREAD_SWITCH_SECONDS = 0.0002


@click.command()
@click.option("--job-id", metavar="ID", help="With the same id, a broken upload goes on.")
@options.input_flags()
@options.queue_flags(also=("job_retention_seconds",), submits=True)
def submit(job_id: str | None, **flags: Any) -> None:
    """Upload some files, folders or URLs as a job, and print the job's id."""
    deployment, begun = Deployment(options.read_queue(flags)), BegunUpload()
    if job_id is not None:
        begun = deployment.run(lambda client: begun_upload(client.session.connection, job_id))
    sys.setswitchinterval(_THREAD_SWITCH_SECONDS)
    with options.read_job_file(flags, begun.column_rules) as file:
        deployment.run(lambda client: _submit(client.session, job_id, file, begun))


async def _submit(session: Session, job_id: str | None, file: JobFile, begun: BegunUpload) -> None:
    header = begun.continued(JobPlan.of(file.rules, (), info=file.info, job_id=job_id).header)
    # The header has the input's digest, so the rows that were begun need no comparing.
    num_skipped = min(file.total, begun.num_rows)
    await _check_room(session, header, file)
    try:
        with progress_bar(file.total, 0) as advance:
            rows = islice(_rows_to_send(file, advance), num_skipped, None)
            await upload(session.connection, JobPlan(header, rows), asyncio.to_thread, num_skipped)
    except (BrokerError, QueueFullError, StorageError, asyncio.CancelledError) as error:
        advice = f"run it again with --job-id {header.job_id} to go on"
        raise CommandError(f"{str(error) or 'interrupted'}; {advice}", Exit.UNFINISHED) from None
    click.echo(header.job_id)
    workers, _ = await serving_workers(session.connection)
    file.warn_of_plain_text(workers)
    if not workers:
        say(f"The rows will wait, because {await session.explain_no_worker()}")


def _rows_to_send(file: JobFile, advance: Advance) -> Iterator[QueuedRow]:
    for row in file.rows():
        if row.number % 1000 == 0:
            advance(1000, 0)
        yield row
    file.source.check_unchanged()


async def _check_room(session: Session, header: JobHeader, file: JobFile) -> None:
    used, limit = await session.connection.memory()
    num_left = file.total
    with suppress(NotFoundError):
        num_left -= (await jobs.read_rows(session.connection, header.job_id)).status.submitted
    if num_left <= 0 or not limit:
        return
    sample = list(islice(file.rows(), _SIZE_SAMPLE_ROWS))
    params = file.rules.params
    num_logprobs = 0 if params.logprobs is None else 1 + params.logprobs
    per_token = _BYTES_PER_TOKEN + _BYTES_PER_LOGPROB * num_logprobs
    result = _BYTES_PER_RESULT + per_token * params.max_tokens * params.n

    def size(row: QueuedRow) -> float:
        """A row's result takes the place of its request."""
        own = _BYTES_PER_DUPLICATE if row.original else max(len(row.payload), result)
        return _BYTES_PER_ROW + len(row.meta) + own

    free = limit * jobs.MEMORY_SHARE - used
    if num_left * sum(map(size, sample)) / len(sample) <= free:
        return
    needed = 0.0
    with closing(
        Deduplicator(header)
    ) as deduplicator:  # no sample shows how many rows are duplicates
        for rows in in_calls(file.rows()):
            needed += sum(map(size, deduplicator.marked(rows))) * num_left / file.total
            await asyncio.sleep(0)  # for Ctrl-C
    if needed > free:
        raise QueueFullError(
            f"the job may need {needed / 1e6:,.1f} MB of Redis's memory, and jobs have "
            f"{max(0, free) / 1e6:,.1f} MB left: raise maxmemory, split the file, or use "
            "`dfastllm run --redis-url`, which feeds it a window at a time"
        )


@click.command()
@click.argument("job_id", metavar="JOB")
@click.option(
    "-o", "--output", default="-", metavar="OUT", help="A file; by default, JSONL on stdout."
)
@click.option("--wait", is_flag=True, help="Write rows as they finish, until the job has.")
@click.option("--partial", is_flag=True, help="Write the rows that have finished so far.")
@options.output_flags()
@options.worker_timeout_flag()
@options.queue_flags()
def results(job_id: str, output: str, wait: bool, partial: bool, **flags: Any) -> Exit:
    """Write a job's results, in input order."""
    if wait and partial:
        raise ValidationError("give --wait or --partial, not both")
    if flags["worker_timeout"] is not None and not wait:
        raise ValidationError("--worker-timeout needs --wait")
    if output != "-":
        options.check_output(output)
        check_not_resumable(Path(output))

    async def fetch(client: InternalClient) -> Exit:
        job = await client.get_job(job_id)
        info = (await read_page(client.session.connection, job_id, count=0)).info
        status, summary = await job.status(), Summary()
        format = output_format(output, is_openai=info.is_openai, num_rows=status.last_row)
        layout = options.read_layout(flags, format, info)
        if output != "-" and has_digest(Path(output), [info.input_digest, *info.file_digests]):
            raise ValidationError(f"{output} is the job's input: choose another output")
        if not (status.finished or wait or partial):
            cause = "" if status.workers else f", and {await client.session.explain_no_worker()}"
            state = (
                f"{status.pending:,} rows are pending" if status.total else "it is still uploading"
            )
            raise CommandError(f"{state}{cause}; pass --wait or --partial", Exit.UNFINISHED)
        if wait and status.total is None:
            say(f"The upload has not ended; if it broke, submit again with --job-id {job_id}")
        bar = progress_bar(status.total or status.submitted, 0, is_quiet=output == "-")
        with open_writer(output, format, layout) as writer, bar as advance:
            async with aclosing(
                follow_results(client.session, job_id, partial=partial, timeout=None)
            ) as pages:
                async for page in pages:
                    lines = [result.line() for result in page]
                    writer.write(lines)
                    summary.sure.add(lines)
                    for result in page:
                        summary.add(*result.tally)
                        summary.origins[result.origin] += 1
                    advance(len(page), 0)
        return report(summary, (await job.status()).total, output)

    deployment = Deployment(options.read_queue(flags), worker_timeout=flags["worker_timeout"])
    try:
        return deployment.run(fetch)
    except StorageError as error:
        message = f"{error.message}, and run the same command again"
        raise CommandError(message, Exit.UNFINISHED) from None


@click.command()
@click.argument("job_id", metavar="JOB")
@options.queue_flags()
def retry(job_id: str, **flags: Any) -> None:
    """Queue a job's failed and aborted rows again."""
    with _client(flags) as client:
        job = client.get_job(job_id)
        count = job.retry()
        say(f"Queued {count:,} rows again")
        if count == 0 and job.status().failed:
            say("The failed rows never were valid requests: mend them and submit a new job")


@click.command()
@click.argument("name", metavar="ID")
@options.queue_flags()
def abort(name: str, **flags: Any) -> None:
    """Abort a request, or all the unfinished rows of a job."""
    with _client(flags) as client:
        for find in (client.get_job, client.get):
            with suppress(NotFoundError):
                find(name).abort()
                say(f"Aborted {name}")
                return
    raise NotFoundError(f"there is no job or request {name}: check the id and --queue")


@click.command()
@click.argument("job_id", metavar="JOB")
@options.queue_flags()
def delete(job_id: str, **flags: Any) -> None:
    """Stop a job, and remove it with its results."""
    with _client(flags) as client:
        client.get_job(job_id).delete()
    say(f"Deleted {job_id}")


def _client(flags: options.Flags) -> Client:
    return Client(**options.read_queue(flags).model_dump())
