"""How far a job has come, on standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

Advance = Callable[[int, int], None]  # takes newly finished rows and tokens

_PLAIN_REPORT_SECONDS = 15


def duration(seconds: float) -> str:
    """Return a length of time in a fitting unit."""
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.1f} s"


@contextmanager
def progress_bar(total: int, done: int, *, is_quiet: bool = False) -> Iterator[Advance]:
    """Yield a function that moves the bar. A log gets occasional lines."""
    console = Console(stderr=True)
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("rows {task.description}")
    bar = Progress(
        *columns,
        TimeRemainingColumn(),
        console=console,
        transient=True,
        speed_estimate_period=300,
    )
    # In a notebook, rich's bar would need widgets, so one line is rewritten.
    has_bar = console.is_terminal and not console.is_jupyter and not is_quiet
    has_lines = not (has_bar or is_quiet)
    interval, end, width = (
        (0.5, "\r", 60) if console.is_jupyter else (_PLAIN_REPORT_SECONDS, "\n", 0)
    )
    started = reported = time.perf_counter()  # on Windows, two monotonic readings can be equal
    new_rows = new_tokens = 0

    def advance(rows: int, tokens: int) -> None:
        nonlocal new_rows, new_tokens, reported
        new_rows, new_tokens, now = new_rows + rows, new_tokens + tokens, time.perf_counter()
        speed = f"{new_tokens / (now - started):,.0f} tokens/s" if new_tokens else ""
        bar.update(task, advance=rows, description=speed)
        if (
            has_lines
            and new_rows
            and (now - reported >= interval or (console.is_jupyter and done + new_rows == total))
        ):
            reported, left = now, (total - done - new_rows) * (now - started) / new_rows
            parts = f"{done + new_rows:,}/{total:,} rows", speed, f"{duration(left)} left"
            print(", ".join(filter(None, parts)).ljust(width), end=end, file=sys.stderr, flush=True)

    task = bar.add_task("", total=total, completed=done)
    with bar if has_bar else nullcontext():
        yield advance
