"""Which of a pass's candidates to commit. Indices count the open positions from the left."""

from collections.abc import Sequence

from dfastllm.engine.decoding.config import DecodingConfig


def choose(
    decoding: DecodingConfig,
    quota: int,
    limit: int,
    confidence: Sequence[float],
    score: Sequence[float],
    is_deferred: Sequence[bool],
) -> list[int]:
    """Return the indices to commit, in order: at least one, and at most `limit`.

    Args:
        decoding: Gives the order, and the threshold or factor.
        quota: How many of the first in order are committed, however unsure.
        limit: The most to commit.
        confidence: Each candidate's probability.
        score: Ranks the candidates, highest first.
        is_deferred: Marks stop tokens that must wait until all before them are committed.
    """
    indices = range(len(confidence))
    if decoding.order == "left_to_right":
        return list(range(min(limit, max(quota, _sure_run(decoding, confidence)), len(indices))))

    ranked = sorted(indices, key=lambda i: (is_deferred[i], i if is_deferred[i] else -score[i]))
    by_confidence = sorted(indices, key=lambda i: -confidence[i])
    sure = set(by_confidence[: _sure_run(decoding, [confidence[i] for i in by_confidence])])
    chosen = [i for rank, i in enumerate(ranked) if rank < quota or i in sure][:limit]
    run = leading_run(sorted(chosen))
    return sorted(i for i in chosen if i < run or not is_deferred[i])


def leading_run(indices: Sequence[int]) -> int:
    """Return how many of some sorted indices count up from 0 without a gap."""
    return next((count for count, index in enumerate(indices) if index != count), len(indices))


def _sure_run(decoding: DecodingConfig, confidence: Sequence[float]) -> int:
    """Return how many leading candidates the threshold or the factor rule accepts together."""
    weakest = 1.0
    for count, value in enumerate(confidence):
        weakest = min(weakest, value)
        # The factor rule: n tokens are safe together while (n + 1) * (1 - weakest) <= factor.
        needed = 1 - decoding.factor / (count + 2) if decoding.factor else decoding.threshold
        if needed is None or weakest < needed:
            return count
    return len(confidence)
