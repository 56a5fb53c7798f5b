"""What the commands show people. All of it goes to standard error."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import click
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from dfastllm.cli.root import Exit
from dfastllm.cli.terminal import printable
from dfastllm_producer.jobs.results import Summary

_PLAIN_REPORT_SECONDS = 15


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


def duration(seconds: float) -> str:
    """Return a length of time in a fitting unit."""
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.1f} s"


@contextmanager
def progress_bar(
    total: int, done: int, *, is_quiet: bool = False
) -> Iterator[Callable[[int, int], None]]:
    """Yield a function that takes newly finished rows and tokens. A log gets occasional lines."""
    console = Console(stderr=True)
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("rows {task.description}")
    bar = Progress(
        *columns,
        TimeRemainingColumn(),
        console=console,
        transient=True,
        speed_estimate_period=300,
    )
    started = reported = time.monotonic()
    new_rows = new_tokens = 0

    def advance(rows: int, tokens: int) -> None:
        nonlocal new_rows, new_tokens, reported
        new_rows, new_tokens, now = new_rows + rows, new_tokens + tokens, time.monotonic()
        speed = f"{new_tokens / (now - started):,.0f} tokens/s" if new_tokens else ""
        bar.update(task, advance=rows, description=speed)
        if not console.is_terminal and new_rows and now - reported >= _PLAIN_REPORT_SECONDS:
            reported, left = now, (total - done - new_rows) * (now - started) / new_rows
            parts = f"{done + new_rows:,}/{total:,} rows", speed, f"{duration(left)} left"
            say(", ".join(filter(None, parts)))

    task = bar.add_task("", total=total, completed=done)
    with bar if console.is_terminal and not is_quiet else nullcontext():
        yield advance


def report(summary: Summary, total: int | None, output: str) -> Exit:
    """Print the closing summary, and return the exit status that it calls for."""
    counts = [f"{summary.completed:,} completed", f"{summary.failed:,} failed"]
    counts += [f"{summary.aborted:,} aborted"] if summary.aborted else []
    counts += [f"{summary.cut_off:,} cut off by max_tokens", f"{summary.empty:,} empty"]
    say(f"{summary.rows:,} of {'?' if total is None else f'{total:,}'} rows: {', '.join(counts)}")
    for message, count in summary.errors.most_common(3):
        say(f"  {count:,} like: {message}")
    if output != "-":
        say(f"Output: {output}")
    if summary.rows != total:
        return Exit.UNFINISHED
    return Exit.FAILED if summary.failed or summary.aborted else Exit.OK
