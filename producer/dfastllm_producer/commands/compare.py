"""`dfastllm compare`."""

import json
import random
import time
import uuid
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from itertools import product
from typing import Any, get_args

import click

from dfastllm.api.forms import parse_form
from dfastllm.api.params import Mode, SamplingParams
from dfastllm.api.questions import SpanQuestion
from dfastllm.api.states import RequestState
from dfastllm.api.validation import invalid, unknown_field
from dfastllm.cli.root import CommandError, Exit, printable
from dfastllm.errors import ValidationError
from dfastllm_producer.client.async_client import InternalClient
from dfastllm_producer.client.session import Session
from dfastllm_producer.commands import options
from dfastllm_producer.commands.console import say
from dfastllm_producer.commands.deployment import Deployment
from dfastllm_producer.inputs.records import InputRecord
from dfastllm_producer.jobs import accuracy
from dfastllm_producer.jobs.accuracy import (
    LabelFinder,
    as_set,
    has_answers,
    number_as_written,
    right_answer,
    span_values,
)
from dfastllm_producer.jobs.job_file import JobFile
from dfastllm_producer.jobs.plan import JobPlan
from dfastllm_producer.jobs.results import RowResult
from dfastllm_producer.jobs.rows import RowRules, require_column
from dfastllm_producer.jobs.runner import run_job
from dfastllm_producer.jobs.template import Template
from dfastllm_producer.progress import duration

_WARM_UP_ROWS, _MOST_VARIANTS = 4, 64

Variant = dict[str, Any]  # the parameters that one trial sets, and perhaps its template
Marks = dict[str, bool]  # whether a row has each question right, or under "" its whole answer


@click.command()
@click.option(
    "--sample", type=click.IntRange(min=1), default=64, show_default=True, help="Rows to try."
)
@click.option("--answers", metavar="COLUMN", help="The column that holds the right answers.")
@click.option(
    "--vary",
    multiple=True,
    metavar="FIELD=A,B",
    help="Values to try for a parameter or the template; repeatable. By default, the four modes.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@options.input_flags()
@options.model_flags()
@options.worker_timeout_flag()
@options.queue_flags(submits=True)
def compare(
    sample: int, answers: str | None, vary: Sequence[str], as_json: bool, **flags: Any
) -> None:
    """Try settings on a sample of a file's rows, for accuracy and speed."""
    deployment, variants = Deployment.choose(flags), _variants(vary, flags)
    with options.read_job_file(flags | _as_typed_template(variants[0])) as file:
        if not file.total:
            raise ValidationError(f"{file.source.name} has no rows", field="input")
        # A bad combination is refused before the model is loaded.
        each_rules = [_rules_of(file, variant) for variant in variants]
        columns = _answer_columns(file, answers)
        questions = file.rules.params.questions or {}
        spans = {n: each for n, each in questions.items() if each.type == "span" and n in columns}
        # For a span, an empty cell is an answer.
        records = _sample(file, sample, () if spans else columns.values())
        markers = [_markers(rules, records, columns, file.source.place) for rules in each_rules]

    async def measure(client: InternalClient) -> list[tuple[list[RowResult], float]]:
        file.warn_of_plain_text([await deployment.wait_for_worker(client.session)])
        # Or the first trial would pay for what a worker does once, such as compiling a grammar.
        await _run(client.session, file, records[:_WARM_UP_ROWS], each_rules[-1])
        trials = []
        for variant, rules in zip(variants, each_rules, strict=True):
            say(f"Running {len(records)} rows with {options.as_flags(variant)}")
            trials.append(await _run(client.session, file, records, rules))
        return trials

    trials = deployment.run(measure)
    usable = [results for results, _ in trials if any(map(_is_completed, results))]
    if not usable:
        raise CommandError(f"every row failed: {trials[0][0][0].error}", Exit.FAILED)
    table = [
        _figures(variant, results, seconds, usable[0], file)
        for variant, (results, seconds) in zip(variants, trials, strict=True)
    ]
    report = {"rows": file.total, "sample": len(records), "modes": table}
    if columns:
        marks = [
            [marker(result) for marker, result in zip(own, results, strict=True)]
            for own, (results, _) in zip(markers, trials, strict=True)
        ]
        report |= _add_accuracy(table, marks)
        for row, (results, _), own in zip(table, trials, marks, strict=True):
            _add_sure(row, results, own)
    for name, question in spans.items():
        wanted = [
            _wanted(name, question, file.rules, record, columns[name], file.source.place)
            for record in records
        ]
        for row, (results, _) in zip(table, trials, strict=True):
            given = [_given(name, result) for result in results]
            row.setdefault("spans", {})[name] = accuracy.span_figures(given, wanted)
    click.echo(json.dumps(report) if as_json else printable(_as_text(report)))


def _variants(vary: Sequence[str], flags: options.Flags) -> list[Variant]:
    values: dict[str, list[Any]] = {}
    modes = [] if flags["questions"] else [f"mode={','.join(get_args(Mode))}"]
    for text in vary or modes:
        field, _, listed = text.partition("=")
        field = field.strip().lstrip("-").replace("-", "_")
        if field == "questions":
            raise ValidationError("to compare questions, run compare with each", field="vary")
        if field not in (fields := {*SamplingParams.model_fields, "template"}):
            raise unknown_field(field, fields)
        if field in values or flags[field] not in (None, ()):
            message = f"{field} is both varied and given: list all its values in one --vary"
            raise ValidationError(message, field=field)
        values[field] = options.read_values(field, listed)
    variants = [dict(zip(values, each, strict=True)) for each in product(*values.values())]
    if len(variants) > _MOST_VARIANTS:
        message = f"--vary makes {len(variants)} trials, and the limit is {_MOST_VARIANTS}"
        raise ValidationError(message, field="vary")
    if not all(isinstance(text, str) for text in values.get("template", ())):
        raise invalid("template", values["template"], "must be text")
    params = options.read_params(flags)
    for variant in variants:  # as their own types: 16, and not "16"
        checked = params.replace(**(own := _params_of(variant)))
        variant |= {name: getattr(checked, name) for name in own}
    return variants


def _params_of(variant: Variant) -> Variant:
    return {name: value for name, value in variant.items() if name != "template"}


def _as_typed_template(variant: Variant) -> dict[str, str]:
    """The file is read by the first trial's template."""
    return {name: options.as_typed(text) for name, text in variant.items() if name == "template"}


def _rules_of(file: JobFile, variant: Variant) -> RowRules:
    rules = file.rules_with(Template(variant["template"])) if "template" in variant else file.rules
    forced = _params_of(variant)
    # One seed for all trials, or sampling alone would make them disagree.
    params = rules.params.replace(**{"seed": rules.params.seed or 0} | forced)
    return replace(rules, params=params, forced=forced)


def _answer_columns(file: JobFile, answers: str | None) -> dict[str, str]:
    """Return the column of right answers for each question, or under "" for the whole answer."""
    questions = file.rules.params.questions or {}
    if answers is None:
        return {name: name for name in questions if has_answers(file.columns, name)}
    require_column(file.columns, answers, file.source.name)
    if len(questions) > 1:
        message = "several questions are scored by the columns with their names: drop --answers"
        raise ValidationError(message, field="answers")
    return {next(iter(questions), ""): answers}


def _sample(file: JobFile, size: int, columns: Collection[str]) -> list[InputRecord]:
    """Return some rows. With columns of right answers, a row that has none is left out."""
    numbers: Sequence[int] = range(1, file.total + 1)
    if columns:
        numbers = [
            n for n, r in file.records() if any(right_answer(r, c) is not None for c in columns)
        ]
        if not numbers:
            raise ValidationError(f"the column {next(iter(columns))!r} is empty", field="answers")
    chosen = set(random.Random(0).sample(numbers, min(size, len(numbers))))
    return [record for number, record in file.records() if number in chosen]


def _markers(
    rules: RowRules, records: list[InputRecord], columns: Mapping[str, str], place: str
) -> list[Callable[[RowResult], Marks]]:
    """Return what marks each row's result."""
    questions = rules.params.questions or {}
    finders = {name: LabelFinder(name, each) for name, each in questions.items() if each.labels}

    def marker(record: InputRecord) -> Callable[[RowResult], Marks]:
        cells = {
            n: cell for n, c in columns.items() if (cell := right_answer(record, c)) is not None
        }
        if "" in cells:
            params = rules.own_params(record.fields) or rules.params
            blanks = parse_form(params.form).blanks if params.form else ()
            labels = params.one_of or [label for blank in blanks for label in blank.labels]
            return lambda result: {"": accuracy.is_right(result, cells[""], columns[""], labels)}
        where = f"{place} {record.place}"
        right = {
            n: questions[n].values[finders[n].index(cell, where)]
            for n, cell in cells.items()
            if n in finders
        }
        spans = {
            n: _wanted(n, each, rules, record, columns[n], place)
            for n, each in questions.items()
            if each.type == "span" and n in columns
        }
        return lambda result: {
            **{n: result.row.get("fields", {}).get(n) == right[n] for n in right},
            **{n: _is_completed(result) and _given(n, result) == spans[n] for n in spans},
        }

    return list(map(marker, records))


def _wanted(
    name: str, span: SpanQuestion, rules: RowRules, record: InputRecord, column: str, place: str
) -> set[str]:
    cell = right_answer(record, column)
    values = span_values(name, cell, f"{place} {record.place}", many=span.many)
    text = " ".join(str(each) for n, each in record.fields.items() if rules.gives_text(n))
    return _folded(number_as_written(text, value) for value in values)


def _given(name: str, result: RowResult) -> set[str]:
    return _folded(as_set(result.row.get("fields", {}).get(name)))


def _folded(values: Iterable[str]) -> set[str]:
    return {" ".join(value.casefold().split()) for value in values}


async def _run(
    session: Session, file: JobFile, records: list[InputRecord], rules: RowRules
) -> tuple[list[RowResult], float]:
    # A salt for each trial, or the later ones would find all their prompts in the cache.
    forced = {"cache_salt": uuid.uuid4().hex, **(rules.forced or {})}
    rules = replace(rules, params=rules.params.replace(**forced), forced=forced)
    rows = [rules.prepare(*numbered) for numbered in enumerate(records, start=1)]
    plan, started = JobPlan.of(rules, rows, len(rows), file.info), time.perf_counter()
    async with aclosing(run_job(session, plan)) as batches:
        results = [result async for batch in batches for result in batch]
    return sorted(results, key=lambda result: result.number), time.perf_counter() - started


def _is_completed(result: RowResult) -> bool:
    return result.state == RequestState.COMPLETED


def _figures(
    variant: Variant,
    results: list[RowResult],
    seconds: float,
    baseline: list[RowResult],
    file: JobFile,
) -> dict[str, Any]:
    pairs = [pair for pair in zip(results, baseline, strict=True) if _is_completed(pair[1])]
    return {
        "mode": variant.get("mode", file.rules.params.mode),
        "params": variant,
        "flags": options.as_flags(variant),
        "agreement": sum(ours.texts == theirs.texts for ours, theirs in pairs) / len(pairs),
        "failed": sum(not _is_completed(result) for result in results),
        "cut_off": sum(result.is_cut_off for result in results),
        "tokens_per_second": sum(result.tokens for result in results) / seconds,
        "job_seconds": seconds * file.total / len(results),
    }


def _add_accuracy(table: list[dict[str, Any]], by_name: list[list[Marks]]) -> dict[str, Any]:
    for row, rows in zip(table, by_name, strict=True):
        for name in dict.fromkeys(name for each in rows for name in each if name):
            own = [each[name] for each in rows if name in each]
            row.setdefault("questions", {})[name] = sum(own) / len(own)
    marks = [[all(each.values()) for each in rows] for rows in by_name]
    best = max(marks, key=sum)
    for row, own in zip(table, marks, strict=True):
        row["accuracy"] = sum(own) / len(own)
        row["interval"] = accuracy.interval(sum(own), len(own))
        row["is_worse"] = accuracy.is_worse(own, best)
    # Where nothing is right, every trial is as good as the best.
    fit = [row for row in table if row["accuracy"] and not row["is_worse"]]
    return {"recommended": min(fit, key=lambda row: row["job_seconds"])["flags"] if fit else None}


def _add_sure(row: dict[str, Any], results: list[RowResult], marks: list[Marks]) -> None:
    """Check each taught question's promise on these rows."""
    for result, own in zip(results, marks, strict=True):
        for name, answer in result.row.get("answers", {}).items():
            if name in own and answer.get("sure") is not None:
                counts = row.setdefault("sure", {}).setdefault(name, Counter())
                counts.update(
                    rows=1, sure=int(answer["sure"]), right=int(answer["sure"] and own[name])
                )


def _as_text(report: Mapping[str, Any]) -> str:
    is_scored, table = "recommended" in report, report["modes"]
    header = [*table[0]["params"], *["accuracy (95% interval)"] * is_scored]
    header += table[0].get("questions", ())
    has_tokens = any(row["tokens_per_second"] for row in table)
    header += ["agreement", "failed", "cut off", *["tokens/s"] * has_tokens]
    lines = [[*header, f"all {report['rows']:,} rows"]]
    for row in table:
        cells = [
            options.as_typed(value) if isinstance(value, str) else json.dumps(value)
            for value in row["params"].values()
        ]
        if is_scored:
            cells.append("{:.1%} ({:.0%} to {:.0%})".format(row["accuracy"], *row["interval"]))
        cells += [f"{share:.1%}" for share in row.get("questions", {}).values()]
        cells += [f"{row['agreement']:.1%}", str(row["failed"]), str(row["cut_off"])]
        cells += [f"{row['tokens_per_second']:,.1f}"] * has_tokens
        lines.append([*cells, duration(row["job_seconds"])])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    text = "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
    for row in table:
        trial = f" with {row['flags']}" if len(table) > 1 else ""
        for name, figures in row.get("spans", {}).items():
            text += f"\n{name}{trial}: {accuracy.describe_spans(figures)}"
        for name, counts in row.get("sure", {}).items():
            text += f"\n{name}{trial}: {counts['sure']:,} of {counts['rows']:,} sure"
            text += f", and {counts['right']:,} of those right" if counts["sure"] else ""
    if not is_scored:
        say("Agreement is with the first line, which may be wrong too: --answers measures accuracy")
        return text
    if report["recommended"] is None:
        return f"{text}\nNo answer was right: check the prompt, and the column of answers."
    if len(table) == 1:
        return text
    return f"{text}\nThe fastest that is not measurably worse: {report['recommended']}"
