"""`dfastllm run`."""

import asyncio
import time
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Any

import click

from dfastllm.broker import jobs
from dfastllm.cli.root import CommandError, Exit
from dfastllm.errors import BrokerError, DFastLLMError, ValidationError
from dfastllm.states import RequestState
from dfastllm_producer.commands import options
from dfastllm_producer.commands.backend import Backend, wait_for_worker
from dfastllm_producer.commands.console import duration, progress_bar, report, say
from dfastllm_producer.files.writers import OutputFormat, Writer, open_writer, output_format
from dfastllm_producer.jobs.feeder import DEFAULT_WINDOW, Feeder
from dfastllm_producer.jobs.job_file import JobFile
from dfastllm_producer.jobs.journal import SUFFIX, Journal, open_journal
from dfastllm_producer.jobs.upload import job_header
from dfastllm_producer.link import Link

_RESUME_ADVICE = "run the same command again to go on"
_CLEANUP_SECONDS = 3


@click.command()
@click.option("-o", "--output", required=True, metavar="OUT", help=".jsonl, .csv, .tsv or .parquet")
@click.option("--overwrite", is_flag=True, help="Start anew, instead of resuming.")
@click.option("--retry-failed", is_flag=True, help="Run the failed rows again.")
@click.option(
    "--window",
    type=click.IntRange(1, 100_000),
    default=DEFAULT_WINDOW,
    show_default=True,
    help="The most rows in Redis at a time.",
)
@options.input_flags()
@options.model_flags()
@options.queue_flags()
def run(output: str, overwrite: bool, retry_failed: bool, window: int, **flags: Any) -> Exit:
    """Answer every row of a file. Run it again and it resumes.

    With --model it starts a private server and a worker. With only --redis-url it uses the workers
    that are there.
    """
    backend = Backend.choose(flags)
    if output == "-":
        raise ValidationError("run needs a file to resume from: give -o a name", field="output")
    for name in (output, output + SUFFIX):
        options.check_output(name, flags["input_file"])
    with options.read_job_file(flags) as file:
        format = output_format(output, is_openai=file.info.is_openai)
        with open_journal(Path(output), overwrite=overwrite) as journal:
            journal.begin(_identity(file, backend), overwrite=overwrite)
            job = _Run(file, journal, output, format, window, retry_failed)
            try:
                backend.run(lambda client: job.answer(client._link, backend))
            except KeyboardInterrupt:
                say(f"Interrupted: {_RESUME_ADVICE}")
            return report(journal.summary(file.total), file.total, output)


def _identity(file: JobFile, backend: Backend) -> dict[str, Any]:
    """Return everything that can change an output row."""
    rules = file.rules
    model_fields = {"model", "revision", "tokenizer", "family", "dtype"}
    model = backend.engine.model_dump(include=model_fields) if backend.engine else {}
    return {
        "input": [file.info.input_digest, file.source.format, file.source.encoding],
        "template": rules.template and [rules.template.pieces, rules.template.columns],
        "system": rules.system,
        "id_column": rules.id_column,
        "keep_columns": rules.keep_columns,
        **rules.params.model_dump(exclude_defaults=True),
        **model,
    }


class _Run:
    def __init__(
        self,
        file: JobFile,
        journal: Journal,
        output: str,
        format: OutputFormat,
        window: int,
        retry_failed: bool,
    ) -> None:
        self._file = file
        self._journal = journal
        self._output = output
        self._format = format
        self._window = window
        self._retry_failed = retry_failed
        self._num_written = 0

    async def answer(self, link: Link, backend: Backend) -> None:
        await link.connection.check()
        if backend.engine:
            worker = await wait_for_worker(link, is_starting=True)
            if self._journal.fingerprint not in (None, worker.fingerprint):
                raise self._journal.refusal("a different model")
        if self._retry_failed:
            self._journal.forget_failed()
        with open_writer(self._output, self._format, self._file.info.columns) as writer:
            self._catch_up(writer)
            try:
                await self._feed(link, writer)
            except BrokerError as error:
                raise CommandError(f"{error.message}; {_RESUME_ADVICE}", Exit.UNFINISHED) from None
            finally:
                with suppress(DFastLLMError, TimeoutError):
                    async with asyncio.timeout(_CLEANUP_SECONDS):
                        await jobs.sweep(link.connection, self._journal.job_id, "delete")

    async def _feed(self, link: Link, writer: Writer) -> None:
        file, journal = self._file, self._journal
        if num_done := journal.summary(file.total).rows:
            say(f"Resuming: {num_done:,} of {file.total:,} rows are done")
        rows = (file.rules.prepare(*numbered) for numbered in journal.unfinished(file.records()))
        feeder = Feeder(link, job_header(journal.job_id, file.rules, file.info), rows, self._window)
        feeder.fingerprint = journal.fingerprint
        started, tokens = time.monotonic(), 0
        with progress_bar(file.total, num_done) as advance:
            async with aclosing(feeder.results()) as batches:
                async for batch in batches:
                    ended = [result for result in batch if result.state != RequestState.ABORTED]
                    journal.store(ended, feeder.fingerprint)
                    self._catch_up(writer)
                    tokens += (new_tokens := sum(result.tokens for result in ended))
                    advance(len(ended), new_tokens)
                    if len(ended) < len(batch):
                        say(f"The job was aborted: {_RESUME_ADVICE}")
                        return
        if tokens:
            seconds = time.monotonic() - started
            say(f"{tokens:,} tokens in {duration(seconds)}, {tokens / seconds:,.0f} tokens/s")

    def _catch_up(self, writer: Writer) -> None:
        while lines := self._journal.lines(self._num_written + 1, self._file.total):
            writer.write(lines)
            self._num_written += len(lines)
