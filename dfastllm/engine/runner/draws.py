"""Random draws that depend only on (seed, prompt, choice, step, offset), on any device."""

import hashlib
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch.nn.functional import pad

_GOLDEN = 0x9E3779B97F4A7C15 - 2**64
_MIXERS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))


def random_key(*parts: int | str | bytes) -> int:
    """Hash values to a key that fits a signed 64-bit integer."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def seed_for_prompt(seed: int, token_ids: Sequence[int]) -> int:
    """Mix a prompt into a seed. With the same draws, similar prompts would all choose alike."""
    return random_key(seed, np.array(token_ids, dtype="<i4").tobytes())


def random_scores(key: int, count: int) -> list[float]:
    """Return uniform numbers for committing positions in random order."""
    scores: list[float] = np.random.default_rng(key).random(count).tolist()
    return scores


def noise(key: int, step: int, count: int, vocab: int) -> np.ndarray:
    """Return random tokens."""
    return np.random.default_rng([key, step]).integers(vocab, size=count, dtype=np.int32)


def draw(logprobs: torch.Tensor, row_keys: torch.Tensor) -> torch.Tensor:
    """Sample a token from each row: [rows, vocab], int64 [rows] -> [rows].

    Gumbel-max, because a rounding error then changes the token only at a near tie; inverting the
    cumulative distribution would change it far more often. Picking a group of tokens and then a
    token within it gives the same distribution from 2 * sqrt(vocab) random numbers.
    """
    rows, vocab = logprobs.shape
    noise = gumbel_noise(row_keys, vocab)
    side = noise.shape[1] // 2
    groups = pad(logprobs, (0, side * side - vocab), value=-math.inf).view(rows, side, side)
    group = (groups.logsumexp(dim=2) + noise[:, :side]).argmax(dim=1)
    members = groups[torch.arange(rows, device=groups.device), group]
    # The clamp is for rows of NaN, which are discarded later but must index something.
    return (group * side + (members + noise[:, side:]).argmax(dim=1)).clamp(max=vocab - 1)


def gumbel_noise(row_keys: torch.Tensor, vocab: int) -> torch.Tensor:
    """Return [rows, 2 * side]: a number for each group, and then for each place in a group."""
    side = math.isqrt(vocab - 1) + 1
    counters = torch.arange(1, 2 * side + 1, device=row_keys.device)
    bits = _mix(_mix(row_keys)[:, None] + counters * _GOLDEN)
    uniform = ((bits & (2**23 - 1)).float() + 0.5) / 2**23
    return -(-uniform.log()).log()


def _mix(bits: torch.Tensor) -> torch.Tensor:
    """SplitMix64's finaliser. The masks make the shifts of signed integers logical."""
    for shift, multiplier in _MIXERS:
        bits = (bits ^ ((bits >> shift) & (2 ** (64 - shift) - 1))) * multiplier
    return bits ^ ((bits >> 31) & (2**33 - 1))
