"""What the benchmarks share: paired timing, a queue with a worker, and a table."""

import json
import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dfastllm import DFastLLMConfig, RequestOutput, SamplingParams
from dfastllm.engine.benchmark import device_name
from dfastllm_producer.local import local_worker, private_server

FIXTURES = Path(__file__).parents[1] / "tests/fixtures"
TINY_LLADA = str(FIXTURES / "tiny-llada")
Rows = Iterator[tuple[str, str, str]]
_random = np.random.default_rng(0)


@dataclass(frozen=True)
class Bench:
    """One run's choices."""

    folder: Path
    model: str | None
    labels: Path
    template: str
    rounds: int
    settings: dict[str, Any]

    def config(self, model: str, **more: Any) -> DFastLLMConfig:
        """Return the engine's settings for a model."""
        return DFastLLMConfig(model=model, **self.settings, **more)


def random_ids(count: int, low: int = 200, high: int = 3000) -> list[int]:
    """Return tokens that, by default, every model of SmolLM2's shape has."""
    ids: list[int] = _random.integers(low, high, count).tolist()
    return ids


def greedy(**fields: Any) -> SamplingParams:
    """Return parameters that always do the same amount of work."""
    return SamplingParams(temperature=0, ignore_eos=True, **fields)


def tiny_tasks() -> list[dict[str, Any]]:
    """Return the tiny models' 200 tasks, each with its chat `messages`."""
    tasks = map(json.loads, (FIXTURES / "tasks.jsonl").read_text().splitlines())
    return [task | {"messages": [{"role": "user", "content": task["prompt"]}]} for task in tasks]


def seconds(work: Callable[[], object]) -> float:
    """Time one call. It must return host values, so that it has waited for its device."""
    started_at = time.perf_counter()
    work()
    return time.perf_counter() - started_at


def paired(rounds: int, *contenders: Callable[[], object]) -> list[float]:
    """Return each one's median time. They take turns, so a slow spell falls on all alike."""
    times = [[seconds(contender) for contender in contenders] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


@contextmanager
def engine_process(
    config: DFastLLMConfig, threads: int
) -> Iterator[Callable[..., list[RequestOutput]]]:
    """Yield the `generate_batch` of an engine in its own process, as torch's threads are global."""
    settings = config.model_copy(update={"threads": threads}).model_dump_json(exclude_unset=True)
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        pool.submit(_generate_batch, settings, [[5]], greedy(max_tokens=1)).result()
        yield lambda *batch: pool.submit(_generate_batch, settings, *batch).result()


def _generate_batch(settings: str, prompts: Any, params: SamplingParams) -> list[RequestOutput]:
    return list(_engine(settings).generate_batch(prompts, params))


@cache
def _engine(settings: str) -> Any:
    from dfastllm import DFastLLMEngine  # not above, where `stand_in` may have replaced its parts

    return DFastLLMEngine(DFastLLMConfig(**json.loads(settings)))


@contextmanager
def served(**settings: Any) -> Iterator[str]:
    """Run a private server and a worker, and yield the URL."""
    with (
        private_server() as url,
        local_worker({"redis_url": url, "log_level": "warning", **settings}),
    ):
        yield url


def print_machine() -> None:
    """Say what the figures were measured on."""
    processor = device_name(torch.device("cpu"))
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "redis"))
    print(f"{processor}, {os.cpu_count()} cores; Python {platform.python_version()}, {packages}\n")


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print Markdown, a row as soon as it has been measured."""
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
    print()
