"""Fixed schedules: how many tokens each pass over a block commits. Empty passes are dropped."""

from functools import lru_cache

import numpy as np
import torch

_DREAM_LAST_TIME = 1e-3


def share_of_steps(steps: int, block: range, index: int, num_blocks: int, length: int) -> int:
    """Give each block one step, and the rest in proportion to its other positions."""
    spare_steps, spare_positions = max(0, steps - num_blocks), max(1, length - num_blocks)
    before, through = block.start - index, block.stop - index - 1
    return 1 + spare_steps * through // spare_positions - spare_steps * before // spare_positions


@lru_cache(maxsize=1024)
def even(size: int, steps: int) -> tuple[int, ...]:
    """LLaDA's schedule: equal parts, the remainder first."""
    return tuple(size // steps + (step < size % steps) for step in range(min(steps, size)))


@lru_cache(maxsize=1024)
def linear(size: int, steps: int) -> tuple[int, ...]:
    """The dllm project's schedule. It rounds in float32, which decides where a half goes."""
    times = np.arange(steps, -1, -1) / steps
    masked = 1 - (1 - times.astype(np.float32))
    return _apportion(size, (1 - masked[1:] / masked[:-1]).astype(np.float64), round_down=False)


@lru_cache(maxsize=1024)
def dream(size: int, steps: int) -> tuple[int, ...]:
    """Dream's schedule, in float32 like the makers'."""
    return _apportion(size, _dream_fractions(steps), round_down=True)


def origin(size: int, steps: int, rng: np.random.Generator) -> tuple[int, ...]:
    """Dream's original sampler, in which each position commits by its own coin toss."""
    times = np.linspace(1, _DREAM_LAST_TIME, steps + 1)
    chances = times[:-1] - np.append(times[1:-1], 0)
    return tuple(int(count) for count in rng.multinomial(size, chances) if count)


def _dream_fractions(steps: int) -> np.ndarray:
    times = torch.linspace(1, _DREAM_LAST_TIME, steps + 1, dtype=torch.float32).numpy()
    fractions: np.ndarray = 1 - times[1:] / times[:-1]
    fractions[-1] = 1
    return fractions


def _apportion(size: int, fractions: np.ndarray, *, round_down: bool) -> tuple[int, ...]:
    """Let each step take its fraction of what is left."""
    quotas, left, step = [], size, 0
    while left:
        # Vectorised, because `steps` may be huge and nearly all of them empty.
        shares = left * fractions[step:]
        counts = np.floor(shares) if round_down else np.round(shares)
        skipped = int(np.argmax(counts > 0))
        quotas.append(int(counts[skipped]))
        left, step = left - quotas[-1], step + skipped + 1
    return tuple(quotas)
