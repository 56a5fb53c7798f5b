"""What the commands show people. All of it goes to standard error."""

import logging
import sys

import click

from dfastllm.cli.root import Exit, printable
from dfastllm_producer.jobs.results import Summary, describe_reuse


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, because a progress bar replaces it to print above itself.
        print(f"warning: {printable(record.getMessage())}", file=sys.stderr)


def show_warnings() -> None:
    """Print the library's warnings as plain lines."""
    logging.basicConfig(level=logging.WARNING, handlers=[_Warnings()])


def say(message: str) -> None:
    """Print a line."""
    click.echo(printable(message), err=True)


def report(summary: Summary, total: int | None, output: str) -> Exit:
    """Print the closing summary, and return the exit status that it calls for."""
    counts = [f"{summary.completed:,} completed", f"{summary.failed:,} failed"]
    rare = {
        "aborted": summary.aborted,
        "cut off by max_tokens": summary.cut_off,
        "empty": summary.empty,
    }
    counts += [f"{count:,} {words}" for words, count in rare.items() if count]
    say(f"{summary.rows:,} of {'?' if total is None else f'{total:,}'} rows: {', '.join(counts)}")
    if reuse := describe_reuse(summary.origins):
        say(f"  {reuse}")
    for line in summary.sure.describe():
        say(f"  {line}")
    for message, count in summary.errors.most_common(3):
        say(f"  {count:,} like: {message}")
    if output != "-":
        say(f"Output: {output}")
    if summary.rows != total:
        return Exit.UNFINISHED
    return Exit.FAILED if summary.failed or summary.aborted else Exit.OK
