"""The command's root: it finds the subcommands, and turns every error into one line."""

import difflib
import io
import os
import re
import sys
from copy import copy
from enum import IntEnum
from importlib.metadata import entry_points

import click

from dfastllm.errors import DFastLLMError

# Here, because importing every command to ask it would take `--help` most of a second.
SUMMARIES = {
    "Answer prompts": {
        "run": "Answer every row of a file; resumes if run again.",
        "generate": "Answer one prompt, and show it as it is denoised.",
        "teach": "Teach questions from a file of examples.",
        "compare": "Try settings on a sample of a file's rows.",
    },
    "Detached jobs": {
        "submit": "Upload a file as a job, and print the job's id.",
        "results": "Write a job's results, in input order.",
        "retry": "Queue a job's failed and aborted rows again.",
        "abort": "Abort a request, or a job's unfinished rows.",
        "delete": "Stop a job, and remove it with its results.",
    },
    "Operate": {
        "worker": "Load a model and serve a queue.",
        "gateway": "Serve OpenAI's API in front of queues.",
        "status": "Show the queue or one job, and why it is stuck.",
        "bench": "Measure a model's speed here, and show which fast paths work.",
        "dead": "List, retry or purge the requests that were given up.",
    },
}

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Exit(IntEnum):
    """Exit statuses."""

    OK = 0
    FAILED = 1
    BAD_USAGE = 2
    UNFINISHED = 3
    INTERRUPTED = 130


class CommandError(Exception):
    """Ends the command with a status other than `BAD_USAGE`."""

    def __init__(self, message: str, status: Exit) -> None:
        super().__init__(message)
        self.status = status


def printable(text: str) -> str:
    """Keep users' and models' text from steering the terminal."""
    return _CONTROL.sub("\ufffd", text)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(entry_points(group="dfastllm.commands").names)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        for entry in entry_points(group="dfastllm.commands", name=cmd_name):
            command: click.Command = entry.load()
            return command
        return None

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        # Click would suggest only the commands that it holds, which is none.
        names = self.list_commands(ctx)
        nearest = difflib.get_close_matches(args[0], names, n=1)
        if nearest and args[0] not in names and not ctx.resilient_parsing:
            ctx.fail(f"No such command {args[0]!r}. Did you mean {nearest[0]!r}?")
        name, command, rest = super().resolve_command(ctx, args)
        if command and not ctx.resilient_parsing:
            _refuse_lost_values(command, rest, ctx)
        return name, command, rest

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not args and not ctx.resilient_parsing:  # click's own way depends on its version
            click.echo(ctx.get_help(), err=True)
            ctx.exit(Exit.BAD_USAGE)
        return super().parse_args(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for section, summaries in SUMMARIES.items():
            with formatter.section(section):
                formatter.write_dl([(name.ljust(8), text) for name, text in summaries.items()])


def _refuse_lost_values(command: click.Command, args: list[str], parent: click.Context) -> None:
    """Click keeps only the last value of a flag, so a copy of the command collects them all."""
    collector = copy(command)
    collector.params = [*map(copy, command.params)]
    single = [p for p in collector.params if isinstance(p, click.Option) and not p.multiple]
    for option in single:
        option.multiple = True
    context = click.Context(collector, parent, resilient_parsing=True)  # other faults come later
    values, _, _ = collector.make_parser(context).parse_args([*args])
    for option in single:
        if len(set(values.get(option.name or "", ()))) > 1:
            flag = "/".join([max(option.opts, key=len), *option.secondary_opts])
            parent.fail(f"{flag} is given more than once, and takes one value: give only one")


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="dfastllm")
def cli() -> None:
    """Batch inference for diffusion language models, driven by a Redis queue."""


def main() -> None:
    """Run the command line."""
    # Arrow's own allocator keeps some 70 MB more, for no gain on one thread.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    if sys.platform == "win32" and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # a pipe's own code page lacks most characters
    try:
        # On Windows click would expand `*`, `~` and `%x%` in every argument, even in a prompt.
        sys.exit(cli.main(prog_name="dfastllm", standalone_mode=False, windows_expand_args=False))
    except click.ClickException as error:
        message, status = f"error: {error.format_message()}", Exit.BAD_USAGE
    except CommandError as error:
        message, status = f"error: {error}", error.status
    except DFastLLMError as error:
        message, status = f"error: {error.message}", Exit.BAD_USAGE
    except (click.Abort, KeyboardInterrupt):
        message, status = "interrupted", Exit.INTERRUPTED
    except OSError as error:
        place = f"{os.fsdecode(error.filename)}: " if error.filename else ""
        message, status = f"error: {place}{error.strerror or error}", Exit.BAD_USAGE
    click.echo(printable(message), err=True)
    sys.exit(status)
