"""Top-k and top-p on a GPU, by bisecting for the lowest logit that stays."""

import numpy as np
import torch
import triton
import triton.language as tl

from dfastllm.engine.transfer import upload

_BLOCK = 8192


def keep_top_by_bisection(logits: torch.Tensor, limits: np.ndarray, by_mass: bool) -> None:
    """See `KeepTop`. `logits` is contiguous."""
    vocab = logits.shape[1]
    keep_top_kernel[(len(logits),)](
        logits,
        upload(limits, logits.device),
        by_mass=by_mass,
        vocab=vocab,
        block=min(_BLOCK, triton.next_power_of_2(vocab)),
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
