"""Which of a pass's candidates to commit, for every sequence at once."""

import numpy as np

from dfastllm.engine.ragged import Ragged


def choose(
    state: np.ndarray,
    lists: Ragged,
    bounds: tuple[np.ndarray, np.ndarray],
    confidence: np.ndarray,
    scores: np.ndarray,
    is_deferred: np.ndarray,
) -> np.ndarray:
    """Return whether to commit each candidate. Every sequence that has one commits at least one.

    Args:
        state: A row for each sequence, which gives its order, and its threshold or factor.
        lists: Each sequence's candidates: its open positions, from the left.
        bounds: For each sequence, how many of the first in order are committed however unsure,
            and the most to commit.
        confidence: Each candidate's probability.
        scores: Ranks the candidates, highest first.
        is_deferred: Marks stop tokens that must wait until all before them are committed.
    """
    owner, index = lists.owner, lists.index
    quota, limit = bounds[0][owner], bounds[1][owner]
    in_order = state["left_to_right"][owner]
    is_deferred = is_deferred & ~in_order

    ranked = lists.argsort(np.where(in_order, 0, np.where(is_deferred, np.inf, -scores)))
    is_wanted = (index < quota) | _is_sure(state, lists, confidence, in_order)[ranked]
    chosen = np.empty(len(owner), bool)
    chosen[ranked] = is_wanted & (lists.count_before(is_wanted) < limit)
    if is_deferred.any():
        chosen &= ~is_deferred | (index < lists.count_leading(chosen)[owner])
    return chosen


def _is_sure(
    state: np.ndarray, lists: Ragged, confidence: np.ndarray, in_order: np.ndarray
) -> np.ndarray:
    """Return which candidates the threshold or the factor rule accepts together."""
    owner, index = lists.owner, lists.index
    threshold, factor = state["threshold"][owner], state["factor"][owner]
    if not (factor.any() or in_order.any()):
        is_sure: np.ndarray = confidence >= threshold
        return is_sure
    tried = lists.argsort(np.where(in_order, 0, -confidence))
    # Each list is set 2 below the last, so that a running minimum starts afresh in it.
    weakest = np.minimum.accumulate(confidence[tried] - 2 * owner) + 2 * owner
    # The factor rule: n tokens are safe together while (n + 1) * (1 - weakest) <= factor.
    needed = np.where(factor > 0, 1 - factor / (index + 2), threshold)
    is_sure = np.empty(len(owner), bool)
    is_sure[tried] = index < lists.count_leading(weakest >= needed)[owner]
    return is_sure
