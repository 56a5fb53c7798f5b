"""Sampling in torch's own operations: random draws, top-k and top-p.

A draw depends only on (seed, prompt, choice, step, offset), on any device. Tokens rank by logit,
and equal ones by id.
"""

import hashlib
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import torch
from torch.nn.functional import pad

from dfastllm.engine.models.hardware import upload

_GOLDEN = 0x9E3779B97F4A7C15 - 2**64
_MIXERS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))

# Given float32 [rows, vocab], a limit for each row and `by_mass`, it sets the other logits to minus
# infinity, in place. A token stays if the count, or the probability, before it is below the limit.
KeepTop: TypeAlias = Callable[[torch.Tensor, np.ndarray, bool], None]

_FIRST_CANDIDATES, _GROWTH = 64, 16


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


def keep_top_by_sorting(logits: torch.Tensor, limits: np.ndarray, by_mass: bool) -> None:
    """See `KeepTop`. It is the yardstick for the others, and never waits for the device."""
    ranked, token_ids = logits.sort(dim=1, descending=True, stable=True)
    weights = ranked.softmax(dim=1) if by_mass else torch.ones_like(ranked)
    is_dropped = weights.cumsum(dim=1)[:, :-1] >= upload(limits, logits.device)[:, None]
    logits.scatter_(1, token_ids[:, 1:], ranked[:, 1:].masked_fill(is_dropped, -math.inf))


def keep_top_of_candidates(logits: torch.Tensor, limits: np.ndarray, by_mass: bool) -> None:
    """See `KeepTop`. On a CPU, it ranks a few tokens, and more only in the rows that need more."""
    (num_rows, vocab), bounds = logits.shape, torch.from_numpy(limits)[:, None]
    lowest, num_ties = logits.new_empty(num_rows, 1), torch.empty(num_rows, 1, dtype=torch.long)
    log_total = logits.logsumexp(dim=1, keepdim=True) if by_mass else None
    rows, count = torch.arange(num_rows), _FIRST_CANDIDATES if by_mass else int(limits.max())
    while len(rows):
        count = min(count, vocab)
        ranked = (logits if len(rows) == num_rows else logits[rows]).topk(count, dim=1).values
        weights = torch.ones_like(ranked) if log_total is None else (ranked - log_total[rows]).exp()
        num_below = (weights.cumsum(dim=1) < bounds[rows]).sum(dim=1, keepdim=True)
        last = num_below.clamp(max=count - 1)
        lowest[rows] = ranked.gather(1, last)
        num_ties[rows] = last + 1 - (ranked > lowest[rows]).sum(dim=1, keepdim=True)
        rows, count = rows[(num_below[:, 0] == count) & (count < vocab)], count * _GROWTH
    logits.masked_fill_(logits < lowest, -math.inf)
    tied_rows, tied_ids = ((logits == lowest) & lowest.isfinite()).nonzero().T
    rank = torch.arange(len(tied_rows)) - torch.searchsorted(*[tied_rows.contiguous()] * 2)
    is_extra = rank >= num_ties[tied_rows, 0]
    logits[tied_rows[is_extra], tied_ids[is_extra]] = -math.inf
