"""Sampling on a GPU.

Top-k and top-p bisect for the lowest logit that stays. A step of uniform diffusion takes one read
of the logits for its soft cap, softmax, entropy and draw.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from dfastllm.engine.models.hardware import upload

_BISECTION_BLOCK = 8192

# A larger one takes so many registers that only one program fits a multiprocessor.
_RENOISING_BLOCK = 2048
_LARGEST_CAP = 70  # a vocabulary of exp(cap) fits float32

# A probability is known only at the end of its row, so what is stored is a multiple of it. The cap
# bounds every logit, and gets the weight exp(_HIGHEST), at which their sums still fit float32. A
# row whose best weight is under exp(_LOWEST) would lose its small ones, and is read a second time.
_HIGHEST, _LOWEST = tl.constexpr(60.0), tl.constexpr(-55.0)


def keep_top_by_bisection(logits: torch.Tensor, limits: np.ndarray, by_mass: bool) -> None:
    """See `KeepTop`. `logits` is contiguous."""
    vocab = logits.shape[1]
    keep_top_kernel[(len(logits),)](
        logits,
        upload(limits, logits.device),
        by_mass=by_mass,
        vocab=vocab,
        block=min(_BISECTION_BLOCK, triton.next_power_of_2(vocab)),
        num_warps=16,
        enable_fp_fusion=True,
    )


@triton.jit
def _load_finite(row: tl.tensor, ids: tl.tensor, vocab: tl.constexpr) -> tl.tensor:
    """NaN and infinity take no part, so that the search ends for a broken row too."""
    values = tl.load(row + ids, mask=ids < vocab, other=-float("inf"))
    return tl.where(values < float("inf"), values, -float("inf"))


@triton.jit
def keep_top_kernel(
    logits: tl.tensor,
    limits: tl.tensor,
    by_mass: tl.constexpr,
    vocab: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Filter one row. `low` and `high` are always logits of the row, so few rounds are needed."""
    row, columns = logits + tl.program_id(0).to(tl.int64) * vocab, tl.arange(0, block)
    lows = tl.full([block], float("inf"), tl.float32)
    highs = tl.full([block], -float("inf"), tl.float32)
    for start in range(0, vocab, block):
        values = _load_finite(row, start + columns, vocab)
        lows = tl.minimum(lows, tl.where(values > -float("inf"), values, float("inf")))
        highs = tl.maximum(highs, values)
    low, high = tl.min(lows, 0), tl.max(highs, 0)
    peak, limit = high, tl.load(limits + tl.program_id(0))
    if by_mass:
        weights = tl.zeros([block], tl.float32)
        for start in range(0, vocab, block):
            weights += tl.exp(_load_finite(row, start + columns, vocab) - peak)
        limit *= tl.sum(weights, 0)

    above_high = tl.zeros_like(limit)  # the weight of the logits above `high`
    while low < high:
        middle = low * 0.5 + high * 0.5
        middle = tl.where(middle < high, middle, low)
        weights = tl.zeros([block], tl.float32)
        lows = tl.full([block], float("inf"), tl.float32)
        highs = tl.full([block], -float("inf"), tl.float32)
        for start in range(0, vocab, block):
            values = _load_finite(row, start + columns, vocab)
            is_above = values > middle
            weights += tl.where(is_above, tl.exp(values - peak) if by_mass else 1.0, 0.0)
            lows = tl.minimum(lows, tl.where(is_above, values, float("inf")))
            highs = tl.maximum(highs, tl.where(is_above, -float("inf"), values))
        weight = tl.sum(weights, 0)
        is_enough = weight >= limit
        low = tl.where(is_enough, tl.min(lows, 0), low)
        high = tl.where(is_enough, high, tl.max(highs, 0))
        above_high = tl.where(is_enough, above_high, weight)

    tie_weight, ties_before = tl.exp(high - peak) if by_mass else 1.0, 0
    for start in range(0, vocab, block):
        ids = start + columns
        values = tl.load(row + ids, mask=ids < vocab, other=-float("inf"))
        ties = (values == high).to(tl.int32)
        before = above_high + (ties_before + tl.cumsum(ties, 0) - ties) * tie_weight
        is_dropped = (values < high) | ((values == high) & (before >= limit))
        tl.store(row + ids, -float("inf"), mask=(ids < vocab) & is_dropped)
        ties_before += tl.sum(ties, 0)


class RenoiseStep(NamedTuple):
    """What `renoise` gives. All but `weights` are float32 [rows, 1].

    Attributes:
        best: The likeliest token that is not banned.
        logprobs: Its log-probability, before bans and temperatures. NaN if a logit is.
        confidence: The drawn token's probability, likewise.
        entropy: After the bans and the step's temperature.
        draws: The drawn token.
        log_totals: What turns a capped logit into a log-probability, when it is subtracted.
        totals: The sum of a row's `weights`.
        weights: [rows, vocab]. Over `totals`, the distribution whose entropy that is.
    """

    best: torch.Tensor
    logprobs: torch.Tensor
    confidence: torch.Tensor
    entropy: torch.Tensor
    draws: torch.Tensor
    log_totals: torch.Tensor
    totals: torch.Tensor
    weights: torch.Tensor


def renoise(
    logits: torch.Tensor,
    cap: float,
    settings: torch.Tensor,
    bans: torch.Tensor,
    noise: torch.Tensor,
    dtype: torch.dtype,
) -> RenoiseStep:
    """Take a step for each row. Its draw is the one that `sampling.draw` makes.

    Args:
        logits: float32 [rows, vocab], without the cap.
        cap: The soft cap.
        settings: float32 [rows, 3]: the step's temperature; the request's, which only the draw
            has as well, or 0 for the likeliest token; and the highest of `bans` that is allowed.
        bans: int8 [vocab].
        noise: From `sampling.gumbel_noise`.
        dtype: Of the weights.
    """
    if not 0 < cap <= _LARGEST_CAP:
        raise ValueError(f"it takes a soft cap of up to {_LARGEST_CAP}, not {cap}")
    (rows, vocab), side = logits.shape, noise.shape[1] // 2
    lines = logits.new_empty(rows, len(RenoiseStep._fields) - 1)
    weights, block = logits.new_empty(rows, vocab, dtype=dtype), triton.next_power_of_2(side)
    renoise_kernel[(rows,)](
        *(logits.contiguous(), settings.contiguous(), bans, noise.contiguous(), lines, weights),
        cap=float(cap),
        has_range=dtype != torch.float16,
        vocab=vocab,
        side=side,
        tile_groups=min(block, max(1, _RENOISING_BLOCK // block)),
        tile_members=block,
        num_warps=8,
        enable_fp_fusion=True,
    )
    return RenoiseStep(*lines.split(1, dim=1), weights)  # type: ignore[call-arg]


@triton.jit
def _load_capped(
    logits: tl.tensor,
    bans: tl.tensor,
    highest_ban: tl.tensor,
    ids: tl.tensor,
    is_token: tl.tensor,
    cap: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return some capped logits, and which of them may be chosen."""
    values = tl.load(logits + ids, mask=is_token, other=0.0)
    tanh = 1 - 2 / (tl.exp(values * (2 / cap)) + 1)
    return tanh * cap, is_token & (tl.load(bans + ids, mask=is_token, other=0) <= highest_ban)


@triton.jit
def renoise_kernel(
    logits: tl.tensor,
    settings: tl.tensor,
    bans: tl.tensor,
    noise: tl.tensor,
    lines: tl.tensor,
    weights: tl.tensor,
    cap: tl.constexpr,
    has_range: tl.constexpr,  # whether `weights` has float32's exponents
    vocab: tl.constexpr,
    side: tl.constexpr,  # the tokens in each of the draw's groups, and the most groups
    tile_groups: tl.constexpr,
    tile_members: tl.constexpr,
) -> None:
    """Go through one row. Sums and scores are relative to `peak`, the highest logit so far."""
    row = tl.program_id(0).to(tl.int64)  # a pass has more than 2**31 logits
    logits, weights, noise = logits + row * vocab, weights + row * vocab, noise + row * 2 * side
    sharpness, temperature = 1 / tl.load(settings + row * 3), tl.load(settings + row * 3 + 1)
    highest_ban = tl.load(settings + row * 3 + 2).to(tl.int8)
    draw_sharpness = sharpness / tl.where(temperature > 0, temperature, 1.0)
    lanes, members = tl.arange(0, tile_groups), tl.arange(0, tile_members)
    is_member = members < side

    peak, best = tl.full([], -cap - 1, tl.float32), tl.full([], 0, tl.int32)
    untempered = tl.zeros([tile_groups, tile_members], tl.float32)
    masses, moments = tl.zeros_like(untempered), tl.zeros_like(untempered)
    # Each lane keeps the group that has won its draws so far, with that group's logits.
    won_scores, won_groups = tl.full([tile_groups], -float("inf"), tl.float32), lanes
    won = tl.full([tile_groups, tile_members], -float("inf"), tl.float32)
    for first in range(0, side, tile_groups):
        groups = first + lanes
        ids = groups[:, None] * side + members[None, :]
        is_token = is_member[None, :] & (ids < vocab)
        values, is_allowed = _load_capped(logits, bans, highest_ban, ids, is_token, cap)
        untempered += tl.where(is_token, tl.exp(values), 0.0)
        values = tl.where(is_allowed, values, -float("inf"))
        highest = tl.max(tl.max(values, 1), 0)
        if highest > peak:
            best = tl.min(tl.min(tl.where(values == highest, ids, vocab), 1), 0)
            shift = peak - highest
            moments = (moments + shift * masses) * tl.exp(shift * sharpness)
            masses *= tl.exp(shift * sharpness)
            won_scores += shift * draw_sharpness
            peak = highest
        gaps = values - peak
        own = tl.exp(gaps * sharpness)
        masses += own
        moments += own * tl.where(is_allowed, gaps, 0.0)
        if has_range:
            own *= tl.exp((peak - cap) * sharpness + _HIGHEST)
            tl.store(weights + ids, own.to(weights.dtype.element_ty), mask=is_token)
        scores = tl.log(tl.sum(tl.exp(gaps * draw_sharpness), 1))
        scores += tl.load(noise + groups, mask=groups < side, other=0.0)
        has_won = scores > won_scores
        won_scores = tl.where(has_won, scores, won_scores)
        won_groups = tl.where(has_won, groups, won_groups)
        won = tl.where(has_won[:, None], values, won)

    mass, exponent = tl.sum(tl.sum(masses, 1), 0), (peak - cap) * sharpness + _HIGHEST
    total = mass * tl.exp(exponent)
    if exponent < (_LOWEST if has_range else float("inf")):
        tl.debug_barrier()  # another thread may have made the store that this one replaces
        for start in range(0, vocab, tile_groups * tile_members):
            cells = start + tl.arange(0, tile_groups * tile_members)
            again, is_kept = _load_capped(logits, bans, highest_ban, cells, cells < vocab, cap)
            probs = tl.where(is_kept, tl.exp((again - peak) * sharpness) / mass, 0.0)
            tl.store(weights + cells, probs.to(weights.dtype.element_ty), mask=cells < vocab)
        total = tl.full([], 1.0, tl.float32)

    group = tl.min(tl.where(won_scores == tl.max(won_scores, 0), won_groups, side), 0)
    rivals = tl.max(tl.where((won_groups == group)[:, None], won, -float("inf")), 0)
    member_noise = tl.load(noise + side + members, mask=is_member, other=0.0)
    member = tl.argmax((rivals - peak) * draw_sharpness + member_noise, 0)
    drawn = tl.where(temperature > 0, tl.minimum(group * side + member, vocab - 1), best)
    drawn_value = tl.sum(tl.where(members == member, rivals, 0.0), 0)
    # Rounding must not make a probability more than 1, nor may that hide a NaN.
    log_total = tl.log(tl.sum(tl.sum(untempered, 1), 0))
    log_total = tl.where(log_total < peak, peak, log_total)

    line = lines + row * 7
    tl.store(line, best.to(tl.float32))
    tl.store(line + 1, peak - log_total)
    tl.store(line + 2, tl.exp(tl.where(temperature > 0, drawn_value, peak) - log_total))
    tl.store(line + 3, tl.log(mass) - sharpness * tl.sum(tl.sum(moments, 1), 0) / mass)
    tl.store(line + 4, drawn.to(tl.float32))
    tl.store(line + 5, log_total)
    tl.store(line + 6, total)
