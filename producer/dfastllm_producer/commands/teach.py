"""`dfastllm teach`."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click

from dfastllm.api.params import SamplingParams
from dfastllm.api.questions import DEFAULT_ACCURACY
from dfastllm.cli.root import CommandError, Exit, printable
from dfastllm.errors import GenerationError, ValidationError
from dfastllm_producer.client.async_client import InternalClient
from dfastllm_producer.commands import options
from dfastllm_producer.commands.console import say
from dfastllm_producer.commands.deployment import Deployment
from dfastllm_producer.jobs.accuracy import describe_spans
from dfastllm_producer.jobs.rows import JOB_PRIORITY, RowRules
from dfastllm_producer.progress import progress_bar
from dfastllm_producer.teaching.teacher import Teacher

_KINDS = {
    "all": ("answer", "rows"),
    "present": ("value", "values"),
    "absent": ("empty answer", "empty answers"),
    "true": ("answer of true", "answers of true"),
    "false": ("answer of false", "answers of false"),
}


@click.command()
@click.option("-o", "--output", required=True, metavar="OUT", help="The JSON file to write.")
@click.option(
    "--questions",
    required=True,
    metavar="JSON",
    help="Questions by name, or @FILE. The column with that name holds the right answers.",
)
@click.option(
    "--accuracy",
    type=float,
    default=DEFAULT_ACCURACY,
    show_default=True,
    help="How often the answers that are marked as sure must be right.",
)
@options.file_flags()
@options.request_flags(JOB_PRIORITY, skip=tuple(SamplingParams.model_fields))
@options.model_flags()
@options.worker_timeout_flag()
@options.queue_flags(submits=True)
def teach(output: str, questions: str, accuracy: float, **flags: Any) -> None:
    """Teach questions from examples, and write them for `run --questions @OUT`."""
    deployment, asked = Deployment.choose(flags), options.file_flag(questions)
    if output == "-":
        raise ValidationError("teach writes a file: give -o a name", field="output")
    options.check_output(output, *flags["input_file"])
    template, system = options.text_flag(flags["template"]), options.text_flag(flags["system"])
    rules = RowRules.of_call(None, flags["priority"], template, system)
    with options.open_job_file(flags, rules) as file:
        records = (record for _, record in file.records())
        teacher = Teacher(records, file.columns, asked, file.rules, accuracy, file.source.place)

    async def read(client: InternalClient) -> None:
        await deployment.wait_for_worker(client.session)
        with progress_bar(teacher.total, 0) as advance:
            await teacher.run(client.session, advance)

    try:
        deployment.run(read)
    except GenerationError as error:
        raise CommandError(error.message, Exit.UNFINISHED) from None
    taught = teacher.taught()
    _write(Path(output), json.dumps(taught, indent=2, ensure_ascii=False) + "\n")
    for name, question in taught.items():
        click.echo(printable("\n  ".join(_report(name, question["evaluation"]))))
    say(f"Wrote {output}: give it to run as --questions @{output}")


def _write(path: Path, text: str) -> None:
    """An earlier file stays whole until the new one is."""
    unfinished = path.with_name(f"{path.name}.part")
    try:
        unfinished.write_text(text, encoding="utf-8")
        unfinished.replace(path)
    except OSError as error:
        unfinished.unlink(missing_ok=True)
        raise CommandError(f"cannot write {path}: {error.strerror}", Exit.UNFINISHED) from None


def _report(name: str, figures: Mapping[str, Any]) -> Iterator[str]:
    low, high = figures["interval"]
    repeats = f", and {figures['duplicates']:,} repeated" if figures["duplicates"] else ""
    yield f"{name}: {figures['examples']:,} examples{repeats}"
    yield f"Held-out accuracy: {figures['accuracy']:.1%} ({low:.0%} to {high:.0%})"
    if figures["kept"] == "untaught":
        yield f"That is untaught, and is kept: a head got {figures['head_accuracy']:.1%}"
    elif figures["untaught_accuracy"] is not None:
        yield f"Untaught: {figures['untaught_accuracy']:.1%}"
    yield from _of_spans(figures) if "f1" in figures else _of_labels(figures)
    yield from _of_sure_answers(figures)


def _of_sure_answers(figures: Mapping[str, Any]) -> Iterator[str]:
    wanted, promises = f"{100 * figures['wanted_accuracy']:g}%", figures["sure"]
    if (right := figures["sure_accuracy"]) is not None:
        # Each kind apart, or easy empty answers would pass for sure values.
        shares = " and ".join(f"{p['share']:.1%} of {_KINDS[n][1]}" for n, p in promises.items())
        yield f"Sure at {wanted}: {shares}, and {right:.1%} of those were right"
    for kind, promise in promises.items():
        if promise["cutoff"] is None:
            more, lower = promise["more_examples"], promise["lower_accuracy"]
            cure = f"about {more:,} more examples if they go as well" if more else "better answers"
            cure += f", or --accuracy {lower}" if lower else ""
            yield f"No {_KINDS[kind][0]} can be sure at {wanted} yet: that takes {cure}"


def _of_labels(figures: Mapping[str, Any]) -> Iterator[str]:
    yield f"Always the commonest label: {figures['commonest_share']:.1%}"
    if "recall" in figures:
        precision = "none" if figures["precision"] is None else f"{figures['precision']:.1%}"
        yield f"Of true: precision {precision}, recall {figures['recall']:.1%}"
    else:
        for each in figures["confusions"]:
            yield "Took {label} for {answer}: {count:,}".format(**each)


def _of_spans(figures: Mapping[str, Any]) -> Iterator[str]:
    yield f"On exact values: {describe_spans(figures)}"
    if count := len({each["place"] for each in figures["unmatched"]}):
        yield f"Examples left out, since a value was not found in the text: {count:,}"
