"""Runs `contender.py` on this checkout, and on release 0.1 from the repository's history."""

import io
import json
import os
import statistics
import subprocess
import sys
import tarfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import click

from dfastllm import SamplingParams

CHECKOUT = Path(__file__).parents[1]
_RELEASE_COMMIT = "bc2de64"


class Cost(NamedTuple):
    """A batch's time, its passes, and the passes that its requests took part in, added up."""

    seconds: float
    passes: float
    sequence_passes: float


Engine = Callable[[Sequence[Any], Sequence[SamplingParams]], Cost]


def release_tree(folder: Path) -> Path:
    """Unpack release 0.1 under a folder, once."""
    if not (tree := folder / "release").exists():
        command = ["git", "archive", _RELEASE_COMMIT, "dfastllm", "producer", "workers"]
        archive = subprocess.run(command, cwd=CHECKOUT, capture_output=True, check=False)
        if archive.returncode:
            raise click.ClickException("comparing with release 0.1 needs a clone with its history")
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(tree, filter="data")
    return tree


@contextmanager
def contender(tree: Path, *inputs: Any) -> Iterator["subprocess.Popen[str]"]:
    """Start `contender.py` on a tree, and kill it afterwards."""
    command = [sys.executable, "-P", str(CHECKOUT / "benchmarks/contender.py"), json.dumps(inputs)]
    variables = os.environ | {"PYTHONPATH": f"{tree}{os.pathsep}{tree / 'workers'}"}
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=variables) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def engine_of(tree: Path, settings: dict[str, Any], *, stubbed: bool = False) -> Iterator[Engine]:
    """Load an engine from a tree, and yield a function that runs a batch on it."""
    with contender(tree, "engine", settings, stubbed) as process:
        requests, replies = process.stdin, process.stdout
        assert requests and replies
        if not replies.readline():
            raise click.ClickException(f"the engine in {tree} did not start")

        def run(prompts: Sequence[Any], params: Sequence[SamplingParams]) -> Cost:
            fields = [each.model_dump(exclude_defaults=True) for each in params]
            print(json.dumps([prompts, fields]), file=requests, flush=True)
            return Cost(*json.loads(replies.readline()))

        yield run


def against_release(
    folder: Path,
    rounds: int,
    settings: dict[str, Any],
    make_batch: Callable[[], tuple[Sequence[Any], Sequence[SamplingParams]]],
    *,
    stubbed: bool = False,
) -> tuple[Cost, Cost]:
    """Return the median cost of a batch on release 0.1 and on this checkout, which take turns."""
    with ExitStack() as stack:
        trees = release_tree(folder), CHECKOUT
        engines = [stack.enter_context(engine_of(t, settings, stubbed=stubbed)) for t in trees]
        batches = [make_batch() for _ in range(1 + rounds)]
        _warm_up, *costs = [[run(*batch) for run in engines] for batch in batches]
    old, new = (
        Cost(*map(statistics.median, zip(*column, strict=True)))
        for column in zip(*costs, strict=True)
    )
    return old, new
