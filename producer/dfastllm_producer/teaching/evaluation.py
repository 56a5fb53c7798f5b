"""From held-out logits to a head's cut-offs, and to what `teach` reports."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dfastllm.api.answers import Array, softmax
from dfastllm.api.questions import Question
from dfastllm_producer.jobs.accuracy import interval, span_figures
from dfastllm_producer.teaching import statistics

_MOST_CONFUSIONS = 5


def evaluate(
    question: Question, logits: Array, labels: Array, is_familiar: Array, accuracy: float
) -> tuple[list[float | None], dict[str, Any]]:
    """Return each label's cut-off, and the figures.

    Args:
        question: What was asked.
        logits: Each example's, from a reading that did not learn from it.
        labels: The right ones.
        is_familiar: Whether an example may be sure at all.
        accuracy: What is wanted of the sure answers.
    """
    probabilities = softmax(logits)
    given, confidence = probabilities.argmax(axis=1), probabilities.max(axis=1)
    is_right, count, every = given == labels, len(labels), list(range(len(question.labels)))
    # Apart, or easy negatives would hide wrong positives.
    groups = {"false": [0], "true": [1]} if question.type == "predicate" else {"all": every}
    has_strangers = question.type == "choice" and len(every) > 2
    least = statistics.cutoff_for_strangers(logits, labels) if has_strangers else 0.0
    members = {name: np.isin(given, group) for name, group in groups.items()}
    figures = _figures(confidence, is_right, members, accuracy, is_familiar, least)
    mistakes = Counter(zip(labels[~is_right].tolist(), given[~is_right].tolist(), strict=True))
    figures |= {
        "commonest_share": int(np.bincount(labels).max()) / count,
        "confusions": [
            {"label": question.values[label], "answer": question.values[answer], "count": times}
            for (label, answer), times in mistakes.most_common(_MOST_CONFUSIONS)
        ],
    }
    if question.type == "predicate":
        figures |= {
            "precision": _share(is_right[given == 1]),
            "recall": _share(is_right[labels == 1]),
        }
    return [figures["sure"][name]["cutoff"] for name in groups for _ in groups[name]], figures


def evaluate_spans(
    given: Sequence[set[str]], wanted: Sequence[set[str]], confidence: Array, accuracy: float
) -> tuple[list[float | None], dict[str, Any]]:
    """Return the cut-offs for absent and for present values, and the figures."""
    is_right = np.array([one == other for one, other in zip(given, wanted, strict=True)])
    is_present = np.array(list(map(bool, given)))
    members = {"absent": ~is_present, "present": is_present}
    figures = _figures(confidence, is_right, members, accuracy)
    cutoffs = [figures["sure"][name]["cutoff"] for name in members]
    return cutoffs, figures | span_figures(given, wanted)


def _figures(
    confidence: Array,
    is_right: Array,
    members: Mapping[str, Array],
    accuracy: float,
    is_familiar: Array | bool = True,
    least_cutoff: float = 0.0,
) -> dict[str, Any]:
    """Return those that every kind has. `members` are the answers of each separate promise."""
    count, promises = len(is_right), {}
    is_sure = np.zeros(count, bool)
    for name, is_given in members.items():
        own = is_given & is_familiar
        cutoff = statistics.find_cutoff(confidence[own], is_right[own], accuracy)
        more = None
        if cutoff is not None:
            cutoff = max(cutoff, least_cutoff)
            is_sure |= own & (confidence >= cutoff)
        elif growth := statistics.growth_needed(confidence[own], is_right[own], accuracy):
            more = 10 * math.ceil(count * (growth - 1) / 10)
        share = _share(is_sure[is_given]) or 0.0
        promises[name] = {"cutoff": cutoff, "share": share, "more_examples": more}
    return {
        "accuracy": _share(is_right),
        "interval": list(interval(int(is_right.sum()), count)),
        "calibration_error": statistics.calibration_error(confidence, is_right),
        "wanted_accuracy": accuracy,
        "sure_share": _share(is_sure),
        "sure_accuracy": _share(is_right[is_sure]),
        "sure": promises,
    }


def _share(marks: Array) -> float | None:
    return float(marks.mean()) if len(marks) else None
