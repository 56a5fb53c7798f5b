"""`dfastllm run`."""

import gc
import os
import time
from collections import Counter
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import click

from dfastllm.api.params import SamplingParams
from dfastllm.api.states import RequestState
from dfastllm.broker.stats import serving_workers
from dfastllm.broker.wire import Envelope, Event
from dfastllm.cli.root import CommandError, Exit
from dfastllm.errors import BrokerError, ValidationError
from dfastllm.settings import DFastLLMConfig, QueueSettings
from dfastllm_producer.client.session import Session
from dfastllm_producer.commands import options
from dfastllm_producer.commands.console import report, say
from dfastllm_producer.commands.deployment import Deployment
from dfastllm_producer.jobs.job_file import JobFile
from dfastllm_producer.jobs.plan import JobPlan
from dfastllm_producer.jobs.results import Origin, SureCounts, warn_of_corrections
from dfastllm_producer.jobs.resume_file import SUFFIX, Mode, ResumeFile, open_resume_file
from dfastllm_producer.jobs.runner import discard_job, read_leftovers, run_job
from dfastllm_producer.on_disk import StorageError
from dfastllm_producer.outputs.columns import TableLayout
from dfastllm_producer.outputs.writers import OutputFormat, Writer, open_writer, output_format
from dfastllm_producer.progress import duration, progress_bar

_RESUME_ADVICE = "run the same command again to go on"
_OBJECTS_PER_COLLECTION = 50_000  # at Python's 700, every page of rows is searched for cycles

_COMMON = (
    "output",
    "model",
    "template",
    "system",
    "questions",
    "json_schema",
    "max_tokens",
    "mode",
    "limit",
    "update",
    "devices",
    "redis_url",
)


class _SectionedCommand(click.Command):
    """Lists first the flags that most people need, and then the others by subject."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Write each flag in the first section that names it."""
        records = {p.name: r for p in self.get_params(ctx) if (r := p.get_help_record(ctx))}
        sections = {
            "Common options": _COMMON,
            "Sampling": SamplingParams.model_fields,
            "The model, with --model": DFastLLMConfig.model_fields,
            "The queue": QueueSettings.model_fields,
            "Other options": list(records),
        }
        for title, names in sections.items():
            with formatter.section(title):
                formatter.write_dl([records.pop(name) for name in names if name in records])


@click.command(cls=_SectionedCommand)
@click.option(
    "-o", "--output", required=True, metavar="OUT", help=".jsonl, .csv, .tsv, .xlsx or .parquet"
)
@click.option("--overwrite", is_flag=True, help="Start anew, instead of resuming.")
@click.option(
    "--update",
    is_flag=True,
    help="Take a changed input or settings, and keep the answers whose requests are the same.",
)
@click.option(
    "--retry-failed", is_flag=True, help="Run the failed rows again, with any other parameters."
)
@click.option(
    "--window",
    type=click.IntRange(1, 1_000_000),
    help="The most rows in Redis at a time; by default, enough to keep every worker busy.",
)
@options.input_flags()
@options.output_flags()
@options.model_flags()
@options.worker_timeout_flag()
@options.queue_flags(submits=True)
def run(
    output: str, overwrite: bool, update: bool, retry_failed: bool, window: int | None, **flags: Any
) -> Exit:
    """Answer every row of some files, folders or URLs. Run it again and it resumes.

    With --model it starts a private server and a worker. With only --redis-url it uses the workers
    that are there.
    """
    deployment = Deployment.choose(flags)
    if output == "-":
        raise ValidationError("run needs a file to resume from: give -o a name", field="output")
    if overwrite and update:
        raise ValidationError("give --update or --overwrite, not both", field="update")
    mode: Mode = "retry" if retry_failed else "resume"
    mode = "overwrite" if overwrite else "update" if update else mode
    for name in (output, output + SUFFIX):
        options.check_output(name, *flags["input_file"])
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    job = None
    try:
        with open_resume_file(Path(output), overwrite=overwrite) as resume_file:
            goes_on = mode in ("resume", "retry")
            with options.read_job_file(
                flags, resume_file.column_rules if goes_on else None
            ) as file:
                format = output_format(output, is_openai=file.info.is_openai, num_rows=file.total)
                if goes_on and resume_file.max_tokens == file.rules.params.max_tokens:
                    file.rules = replace(file.rules, envelope=Envelope())  # begun with a limit
                settings = _settings(file, deployment)
                keeps_rows = resume_file.keeps_rows(mode, settings, format, file)
                layout = options.read_layout(flags, format, file.info)
                job = _FileJob(
                    file, resume_file, output, format, layout, window, mode, settings, keeps_rows
                )
                return job.run(deployment)
    except StorageError as error:
        advice = job.advice if job else _RESUME_ADVICE
        raise CommandError(f"{error.message}, and {advice}", Exit.UNFINISHED) from None


def _settings(file: JobFile, deployment: Deployment) -> dict[str, Any]:
    """Return everything that can change an output row."""
    rules, engine = file.rules, deployment.engine
    model_fields = {"model", "revision", "tokenizer", "family", "dtype", "quantization"}
    model = engine.model_dump(include=model_fields) if engine else {}
    for name in ("random_weights", "adapter", "max_model_len"):  # older resume files lack them
        if value := getattr(engine, name, None):
            model[name] = value
    return {
        "input": [file.info.input_digest, *file.source.read_options],
        "template": rules.template and [rules.template.pieces, rules.template.columns],
        "system": rules.system,
        "system slots": sorted({*rules.system_slots}),  # --limit may have hidden a column
        "chat": rules.chat or None,
        "id_column": rules.id_column,
        "keep_columns": rules.keep_columns,
        "expand": rules.expand or None,
        **rules.params.model_dump(exclude_defaults=True, exclude={"questions"}),
        "questions": rules.params.questions
        and {n: q.key for n, q in rules.params.questions.items()},
        **({"max_tokens": "unlimited"} if rules.envelope.open_length else {}),
        **model,
    }


@dataclass
class _FileJob:
    file: JobFile
    resume_file: ResumeFile
    output: str
    format: OutputFormat
    layout: TableLayout
    window: int | None
    mode: Mode
    settings: dict[str, Any]
    keeps_rows: bool
    has_begun: bool = False
    num_written: int = 0
    leftovers: dict[int, Event] = field(default_factory=dict)
    origins: Counter[Origin] = field(default_factory=Counter)
    sure: SureCounts = field(default_factory=SureCounts)

    @property
    def advice(self) -> str:
        if self.mode == "overwrite" and self.has_begun:
            return "run the command again without --overwrite to go on"
        return _RESUME_ADVICE

    def run(self, deployment: Deployment) -> Exit:
        try:
            deployment.run(lambda client: self._run(client.session, deployment))
        except KeyboardInterrupt:
            if not self.has_begun:  # the resume file still describes an earlier run
                raise
            say(f"Interrupted: {self.advice}")
        summary = replace(
            self.resume_file.summary(self.file.total), origins=self.origins, sure=self.sure
        )
        status = report(summary, self.file.total, self.output)
        if self.resume_file.is_updating:
            say("That is still the old output, until the update has finished")
        return Exit.UNFINISHED if self.resume_file.is_updating else status

    async def _run(self, session: Session, deployment: Deployment) -> None:
        file, resume_file = self.file, self.resume_file
        if deployment.engine:  # nothing is changed until the model has loaded, if it ever does
            own = await deployment.wait_for_worker(session)
            begun_by = resume_file.provenance.fingerprint
            if self.keeps_rows and begun_by not in (None, own.fingerprint):
                raise resume_file.refusal("a different model")
        file.source.check_unchanged()
        if resume_file.job_id:
            if self.keeps_rows and self.mode == "resume":
                self.leftovers = await read_leftovers(session.connection, resume_file.job_id)
            await discard_job(session.connection, resume_file.job_id)
        layout = resume_file.begin(
            self.mode, self.settings, self.layout, file.total, self.keeps_rows
        )
        self.has_begun = True
        warn_of_corrections(
            resume_file.provenance.signatures, "they are kept, and --update runs them again"
        )
        target = str(resume_file.start_draft()) if resume_file.is_updating else self.output
        try:
            with open_writer(target, self.format, layout) as writer:
                self._write_ready_rows(writer)
                await self._run_rows(session, writer)
        except BrokerError as error:
            raise CommandError(f"{error.message}; {self.advice}", Exit.UNFINISHED) from None
        except BaseException as error:
            # The first Ctrl-C cancels between two writes. A second may tear one, and these formats
            # would then be closed in a way that looks like an edit.
            if self.format in ("xlsx", "parquet") and _follows_interrupt(error):
                os.truncate(target, 0)
                raise KeyboardInterrupt from None
            raise
        if resume_file.is_updating and self.num_written == file.total:
            resume_file.end_update()

    async def _run_rows(self, session: Session, writer: Writer) -> None:
        file, resume_file = self.file, self.resume_file
        if num_done := resume_file.summary(file.total).rows:
            say(f"Resuming: {num_done:,} of {file.total:,} rows are done")
        if num_done == file.total:
            return
        num_left = file.total - num_done
        plan = JobPlan.of(file.rules, file.rows(), num_left, file.info, resume_file.job_id)
        plan = plan._replace(leftovers=self.leftovers)
        started, tokens = time.perf_counter(), 0
        with progress_bar(file.total, num_done) as advance:
            async with aclosing(run_job(session, plan, resume_file, self.window)) as batches:
                async for batch in batches:
                    file.source.check_unchanged(is_quick=True)
                    ended = [result for result in batch if result.state != RequestState.ABORTED]
                    resume_file.store(ended)
                    self._write_ready_rows(writer)
                    self.origins.update(result.origin for result in ended)
                    tokens += (new_tokens := sum(result.tokens for result in ended))
                    advance(len(ended), new_tokens)
                    if len(ended) < len(batch):
                        say(f"The job was aborted: {self.advice}")
                        return
                    if file.may_warn:
                        workers, _ = await serving_workers(session.connection)
                        file.warn_of_plain_text(workers)
        file.source.check_unchanged()
        if tokens:
            seconds = time.perf_counter() - started
            say(f"{tokens:,} tokens in {duration(seconds)}, {tokens / seconds:,.0f} tokens/s")

    def _write_ready_rows(self, writer: Writer) -> None:
        for lines in self.resume_file.pages(self.num_written + 1, self.file.total):
            writer.write(lines)
            self.num_written += len(lines)
            self.sure.add(lines)


def _follows_interrupt(error: BaseException | None) -> bool:
    while error and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None
