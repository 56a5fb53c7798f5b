"""Groups of flags that several commands share, and what they mean."""

import json
import os
import re
import shlex
import sqlite3
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import click

from dfastllm.api.defaults import JOB_DEFAULTS, OpenLength
from dfastllm.api.params import JSON_FIELDS, SamplingParams, refuse_joined_labels
from dfastllm.api.validation import check_seconds
from dfastllm.broker.wire import Envelope
from dfastllm.cli.flags import F, config_flag, flags_from, given
from dfastllm.errors import ValidationError
from dfastllm.settings import DFastLLMConfig, QueueSettings, WorkerSettings
from dfastllm_producer.commands.console import say, show_warnings
from dfastllm_producer.inputs.files import Inputs
from dfastllm_producer.inputs.listing import InputFormat, ListingRules, is_url, would_be_listed
from dfastllm_producer.jobs.job_file import JobFile
from dfastllm_producer.jobs.results import JobInfo
from dfastllm_producer.jobs.row_settings import PROMPT_COLUMNS, ColumnRules
from dfastllm_producer.jobs.rows import JOB_PRIORITY, RowRules
from dfastllm_producer.jobs.template import Template
from dfastllm_producer.on_disk import disk_full
from dfastllm_producer.outputs.columns import UNKNOWN_TYPE, TableLayout
from dfastllm_producer.outputs.writers import OutputFormat

Flags = Mapping[str, Any]

_VERBATIM = ("regex", *JSON_FIELDS)
# LaTeX's commands, and Windows' paths.
_MEANT_AS_TEXT = re.compile(
    r"\\(times|theta|tau|text[a-z]*|tfrac|tilde|tanh?|triangle|neq|nabla|notin|newline)(?![a-z])"
    r"|\b[A-Z]:(\\\w+)*\\[nt][a-z]+(?=[\\.]\w)"
)
_ESCAPES = {"n": "\n", "t": "\t", "\\": "\\"}


def _all(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def queue_flags(*, also: tuple[str, ...] = (), submits: bool = False) -> Callable[[F], F]:
    """Add the flags that find a queue."""
    hidden = {"max_pending", "retention_seconds", "job_retention_seconds", "redis_password"}
    hidden |= set() if submits else {"wait_for_replicas"}
    return _all(flags_from(QueueSettings, skip=hidden.difference(also)), config_flag)


def model_flags() -> Callable[[F], F]:
    """Add the flags of a worker that the command starts."""
    return _all(
        flags_from(DFastLLMConfig, skip=("starvation_seconds",)),
        flags_from(WorkerSettings, only=("devices",)),
    )


def request_flags(priority: int, *, skip: tuple[str, ...] = ()) -> Callable[[F], F]:
    """Add the flags that describe requests."""
    return _all(
        click.option("--system", metavar="TEXT", help="A system message; @FILE reads it."),
        flags_from(SamplingParams, skip=skip, defaults=JOB_DEFAULTS),
        click.option(
            "--priority",
            type=click.IntRange(0, 9),
            default=priority,
            show_default=True,
            help="0 is the most urgent.",
        ),
    )


def file_flags() -> Callable[[F], F]:
    """Add the argument and the flags that give the texts of some rows."""
    return _all(
        click.argument("input_file", nargs=-1, required=True, metavar="IN..."),
        click.option("--template", metavar="TEXT", help="A prompt with {column} slots, or @FILE."),
        click.option("--limit", type=click.IntRange(min=1), help="Take only the first rows."),
        click.option("--input-format", type=click.Choice(get_args(InputFormat))),
        click.option("--encoding", metavar="NAME", help="The input's, if it is not detected."),
        click.option("--columns", metavar="A,B", help="The columns of a file with no header."),
        click.option("--sheet", metavar="NAME", help="The sheet to read, in a workbook."),
    )


def input_flags() -> Callable[[F], F]:
    """Add the argument and the flags that describe a job file."""
    return _all(
        file_flags(),
        click.option("--chat", is_flag=True, help="Send each row's prompt as a user's message."),
        click.option("--id-column", default="id", metavar="NAME", help="The column of row ids."),
        click.option("--keep-columns", metavar="A,B", help="The columns to copy to the output."),
        click.option("--expand", is_flag=True, help="Write a schema's properties as columns."),
        request_flags(JOB_PRIORITY),
    )


def output_flags() -> Callable[[F], F]:
    """Add the flags that shape an output."""
    return _all(
        click.option(
            "--no-formula-guard",
            is_flag=True,
            help="In a sheet, put no ' before cells that start with =, +, - or @.",
        ),
        click.option(
            "--keep-types/--no-keep-types",
            default=None,
            help="In Parquet, ids and copied columns keep their types, or else are text.",
        ),
    )


def worker_timeout_flag() -> Callable[[F], F]:
    """Add the flag of a command that waits for workers."""
    return click.option(
        "--worker-timeout",
        type=float,
        metavar="SECONDS",
        callback=lambda _, __, value: check_seconds("--worker-timeout", value),
        help="Give up once there has been no worker for so long.",
    )


def read_layout(flags: Flags, format: OutputFormat, info: JobInfo) -> TableLayout:
    """Return the shape of a job's output."""
    if flags["no_formula_guard"] and format not in ("csv", "tsv"):
        raise ValidationError("--no-formula-guard is for a .csv or .tsv output", field="output")
    layout = TableLayout(info.columns, info.answers, info.has_bom, not flags["no_formula_guard"])
    if flags["keep_types"] and format != "parquet":
        raise ValidationError("--keep-types is for a .parquet output", field="output")
    if flags["keep_types"] is False or format not in ("parquet", "xlsx"):
        return layout
    id_type = info.id_type or UNKNOWN_TYPE + info.first_id_type
    return layout._replace(id_type=id_type, input_types=info.input_types)


def file_flag(value: Any) -> Any:
    """Replace `@file` by that file's text, less its last line break. `@@` is a plain `@`."""
    if not _names_a_file(value):
        return value.removeprefix("@") if isinstance(value, str) else value
    try:
        data = Path(value[1:]).expanduser().read_bytes()
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or "it is not UTF-8"
        message = f"cannot read {value[1:]}: {reason}. If the @ is plain text, write @@"
        raise ValidationError(message) from None
    return re.sub(r"\r\n?", "\n", text).removesuffix("\n")


def text_flag(value: Any) -> Any:
    r"""Return a file's text for `@file`; in typed text, `\n`, `\t` and `\\` are escapes."""
    if not isinstance(value, str) or _names_a_file(value):
        return file_flag(value)
    if found := _MEANT_AS_TEXT.search(value.replace("\\\\", "/")):
        kind = "tab" if "\\t" in found[0] else "line break"
        raise ValidationError(
            f"{found[0]} would be sent with a {kind} in it: for a backslash, write two; for a "
            f"{kind}, put the text in a file, and give @FILE"
        )
    return re.sub(r"\\([nt\\])", lambda match: _ESCAPES[match[1]], file_flag(value))


def _names_a_file(value: Any) -> bool:
    return isinstance(value, str) and value.startswith("@") and not value.startswith("@@")


def read_params(flags: Flags) -> SamplingParams:
    """Return the parameters that the flags give."""
    fields = {**JOB_DEFAULTS, **given(SamplingParams, flags)}
    for name, value in fields.items():
        if name == "one_of":
            fields[name] = [label for item in value for label in _labels(item)]
            continue
        read = file_flag if name in _VERBATIM else text_flag
        fields[name] = [read(item) for item in value] if isinstance(value, tuple) else read(value)
    params = SamplingParams(**fields)
    refuse_joined_labels(params)
    return params


def _labels(value: str) -> list[str]:
    """A file holds a label on each line, or a JSON list of them."""
    if not _names_a_file(value):
        return [text_flag(value)]
    text = file_flag(value)
    with suppress(ValueError, RecursionError):
        if isinstance(listed := json.loads(text), list):
            return listed
    if labels := [line.strip() for line in text.split("\n") if line.strip()]:
        return labels
    raise ValidationError(f"{value[1:]} has no labels: write one on each line", field="one_of")


def read_values(field: str, listed: str) -> list[Any]:
    """Return the values of `--vary FIELD=A,B`. In a JSON list, they may be empty or hold commas."""
    values: Any = [text_flag(value.strip()) for value in listed.split(",")]
    values = [] if "" in values else values
    if listed.lstrip().startswith("["):
        with suppress(ValueError, RecursionError):
            values = json.loads(listed)
    if not values:
        raise ValidationError(f"--vary needs values, as in {field}=A,B", field="vary")
    return list(values)


def as_flags(fields: Flags) -> str:
    """Return the flags that give some parameters, quoted for a shell."""
    words = []
    for name, value in fields.items():
        flag = f"--{name.replace('_', '-')}"
        for each in value if isinstance(value, list) else [value]:
            if each is True:
                words.append(flag)
            elif each is False and SamplingParams.model_fields[name].default is not False:
                words.append(f"--no-{flag[2:]}")
            elif each is not None and each is not False:
                text = each if isinstance(each, str) else json.dumps(each)
                words += [flag, as_typed(text, is_verbatim=name in _VERBATIM)]
    return shlex.join(words) or "the defaults"


def as_typed(text: str, *, is_verbatim: bool = False) -> str:
    """Return what `text_flag`, or if it `is_verbatim` what `file_flag`, reads as some text."""
    if not is_verbatim:
        text = text.replace("\\", "\\\\").replace("\n", "\\n").replace("\t", "\\t")
    return "@" * text.startswith("@") + text


def read_queue(flags: Flags) -> QueueSettings:
    """Return the queue's settings. From here on, warnings are shown."""
    show_warnings()
    return QueueSettings.load(flags["config"], **given(QueueSettings, flags))


def _names(flag: str | None) -> list[str] | None:
    if flag is None:
        return None
    return [name.strip() for name in re.split("[,\n]", file_flag(flag)) if name.strip()]


@contextmanager
def read_job_file(flags: Flags, stored: ColumnRules | None = None) -> Iterator[JobFile]:
    """Open and check the input, by the rules of any stored job that it goes on with."""
    template = text_flag(flags["template"])
    rules = RowRules(
        params=read_params(flags),
        priority=flags["priority"],
        template=None if template is None else Template(template),
        system=text_flag(flags["system"]),
        chat=flags["chat"],
        id_column=flags["id_column"],
        expand=flags["expand"],
        keep_columns=_names(flags["keep_columns"]),
        column_rules=stored or ColumnRules(),
    )
    with open_job_file(flags, rules) as file:
        if file.rules.is_openai and flags["max_tokens"] is None:
            file.rules = replace(file.rules, envelope=Envelope(open_length=OpenLength()))
        yield file


@contextmanager
def open_job_file(flags: Flags, rules: RowRules) -> Iterator[JobFile]:
    """Open and check the input that `file_flags` give."""
    wanted = rules.template.columns if rules.template else PROMPT_COLUMNS
    how = flags["input_format"], flags["encoding"], flags["sheet"], rules.setting_names
    listing = ListingRules(*rules.column_rules.listing)
    with Inputs(flags["input_file"], wanted, *how, _names(flags["columns"]), listing) as source:
        if len(files := source.sources) > 1:
            say(f"Reading {len(files):,} files, from {files[0].name} to {files[-1].name}")
        try:
            file = JobFile(source, rules, flags["limit"])
        except sqlite3.OperationalError as error:
            raise disk_full("a temporary file of the rows' ids", error) from None
        source.check_unchanged()
        yield file


def check_output(output: str, *inputs: str) -> None:
    """Refuse an output that cannot be a file, or that is an input under any name."""
    if is_url(output):
        raise ValidationError(
            "the output must be a local file: upload it afterwards", field="output"
        )
    path = Path(output)
    if not path.absolute().parent.is_dir():
        raise ValidationError(f"there is no folder {path.parent}: create it", field="output")
    if path.exists() and not path.is_file():
        raise ValidationError(f"{output} is not a plain file", field="output")
    if holder := would_be_listed(path, inputs):
        message = f"{output} would become part of the input {holder}: write it elsewhere"
        raise ValidationError(message, field="output")
    for name in inputs:
        with suppress(OSError):  # the output may be new, and a name may be a glob or a URL
            if os.path.samestat(path.stat(), os.fstat(0) if name == "-" else Path(name).stat()):
                raise ValidationError(
                    f"{output} is the input: choose another output", field="output"
                )
