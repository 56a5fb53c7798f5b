"""Compare a fast path with the plain one: in its numbers, and in time."""

import logging
import time
from collections.abc import Callable, Mapping
from statistics import median

import torch

logger = logging.getLogger(__name__)

Work = Callable[[], torch.Tensor]

TOLERANCE = 0.05  # of a row's length; rounding in bfloat16 stays well below it
_TIMED_ROUNDS, _MOST_CALLS, _ROUND_SECONDS = 3, 16, 0.02
_COMPARED_ROUNDS, _WORTH_CHANGING = 5, 0.98


def row_errors(fast: torch.Tensor, plain: torch.Tensor) -> torch.Tensor:
    """Return how far each row is from the plain path's, as a share of its length."""
    fast, plain = (each.flatten(1).cpu().float() for each in (fast, plain))
    errors: torch.Tensor = (fast - plain).norm(dim=1) / plain.norm(dim=1).clamp(min=1e-12)
    return errors


def check_close(error: torch.Tensor, tolerance: float = TOLERANCE) -> float:
    """Return an error if it is only rounding, and raise otherwise."""
    if not error <= tolerance:  # or NaN
        raise ValueError(f"its output differs from the plain path's by {float(error):.0%}")
    return float(error)


def seconds(work: Work) -> float:
    """Time a call. Short ones run several at a time, as layers do, so that no wait is counted."""

    def run(calls: int) -> float:
        started_at = time.perf_counter()
        for _ in range(calls):
            output = work()
        output[(0,) * output.dim()].item()
        return (time.perf_counter() - started_at) / calls

    run(1)  # which may compile
    calls = max(1, min(_MOST_CALLS, int(_ROUND_SECONDS / run(1))))
    return min(run(calls) for _ in range(_TIMED_ROUNDS))


def fastest(candidates: Mapping[str, Callable[[], Work]], tolerance: float) -> str:
    """Name the fastest of some ways to do one piece of work on a CPU. Each is first prepared.

    The first is the plain way. Another must give its numbers, and be clearly faster.
    """
    (plain, prepare), *others = candidates.items()
    works = {plain: prepare()}
    expected = works[plain]()
    for name, prepare in others:
        try:
            check_close(row_errors((work := prepare())(), expected).max(), tolerance)
            works[name] = work
        except (RuntimeError, AttributeError, ValueError):  # not every processor has every way
            logger.debug("%s does not work here", name, exc_info=True)

    def once(work: Work) -> float:
        started_at = time.perf_counter()
        work()
        return time.perf_counter() - started_at

    # Each round is judged by itself, so that a busy or a quiet spell does not decide it.
    rounds = [{name: once(work) for name, work in works.items()} for _ in range(_COMPARED_ROUNDS)]
    costs = {name: median(each[name] / each[plain] for each in rounds) for name in works}
    costs[plain] = _WORTH_CHANGING
    return min(costs, key=costs.__getitem__)


def random_tensor(device: torch.device | str, dtype: torch.dtype, *shape: int) -> torch.Tensor:
    """Return normal numbers that depend only on their shape."""
    generator = torch.Generator().manual_seed(hash(shape))
    return torch.randn(shape, generator=generator).to(device, dtype)
