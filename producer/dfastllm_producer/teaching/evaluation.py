"""From held-out logits to a head's cut-offs, what those can promise, and what `teach` reports."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dfastllm.api.answers import Array, softmax
from dfastllm.api.questions import Question
from dfastllm_producer.jobs.accuracy import interval, span_figures

_MOST_CONFUSIONS = 5
_RISK = 0.05
# The error rates, as shares of the one allowed, against which the evidence is weighed.
_ALTERNATIVES = np.array([0.01, 0.3, 0.6, 0.85])
_MOST_GROWTH = 100
_ROUND_ACCURACIES = (0.99, 0.98, 0.95, 0.9, 0.85, 0.8, 0.75, 0.7)
_OUT_OF_SCOPE_SURE, _MOST_GIVEN_UP = 0.15, 1 / 3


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
    may_fit_none = question.type == "choice" and len(every) > 2
    least = out_of_scope_cutoff(logits, labels) if may_fit_none else 0.0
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
        cutoff = find_cutoff(confidence[own], is_right[own], accuracy)
        more = lower = None
        if cutoff is not None:
            cutoff = max(cutoff, least_cutoff)
            is_sure |= own & (confidence >= cutoff)
        else:
            lower = lower_accuracy(confidence[own], is_right[own], accuracy)
            if growth := growth_needed(confidence[own], is_right[own], accuracy):
                more = 10 * math.ceil(count * (growth - 1) / 10)
        share = _share(is_sure[is_given]) or 0.0
        promises[name] = {
            "cutoff": cutoff,
            "share": share,
            "more_examples": more,
            "lower_accuracy": lower,
        }
    return {
        "accuracy": _share(is_right),
        "interval": list(interval(int(is_right.sum()), count)),
        "calibration_error": calibration_error(confidence, is_right),
        "wanted_accuracy": accuracy,
        "sure_share": _share(is_sure),
        "sure_accuracy": _share(is_right[is_sure]),
        "sure": promises,
    }


def _share(marks: Array) -> float | None:
    return float(marks.mean()) if len(marks) else None


def find_cutoff(confidence: Array, is_right: Array, accuracy: float) -> float | None:
    """Return the lowest confidence from which answers are right so often, at 95% confidence.

    Every cut-off is tried, so a binomial test of each would pass by luck far more than once in
    twenty. The evidence here is a likelihood ratio, which by Ville's inequality passes 20 anywhere
    down the ranking only that rarely.
    """
    cutoffs, counts, errors = _ranked(confidence, is_right)
    passing = cutoffs[_is_shown(counts, errors, accuracy)]
    return float(passing[-1]) if len(passing) else None


def growth_needed(confidence: Array, is_right: Array, accuracy: float) -> float | None:
    """Return how many times the examples would give a cut-off, if the answers stayed as good."""
    _, counts, errors = _ranked(confidence, is_right)
    growth = 1.0
    while (growth := growth * 1.1) < _MOST_GROWTH:
        if _is_shown(counts * growth, errors * growth, accuracy).any():
            return growth
    return None


def lower_accuracy(confidence: Array, is_right: Array, accuracy: float) -> float | None:
    """Return the highest round accuracy below that one at which these answers give a cut-off."""
    _, counts, errors = _ranked(confidence, is_right)
    lower = (each for each in _ROUND_ACCURACIES if each < accuracy)
    return next((each for each in lower if _is_shown(counts, errors, each).any()), None)


def out_of_scope_cutoff(logits: Array, labels: Array) -> float:
    """Return a confidence that few texts reach if they fit none of three or more choices.

    An example with its own label struck out stands in for such a text. Where labels are so alike
    that few would be left above that, the cut-off stops at a third of the examples.
    """
    others = logits.copy()
    others[np.arange(len(labels)), labels] = -np.inf
    wanted = np.quantile(softmax(others).max(axis=1), 1 - _OUT_OF_SCOPE_SURE)
    return float(min(wanted, np.quantile(softmax(logits).max(axis=1), _MOST_GIVEN_UP)))


def calibration_error(confidence: Array, is_right: Array) -> float:
    """Return the mean gap between confidence and accuracy, in groups of like confidence."""
    num_groups = min(10, math.ceil(len(confidence) / 50))
    groups = np.array_split((confidence - is_right)[np.argsort(confidence)], num_groups)
    return float(sum(abs(group.sum()) for group in groups) / len(confidence))


def _ranked(confidence: Array, is_right: Array) -> tuple[Array, Array, Array]:
    """Return each confidence, from the top, with the answers and the errors at or above it."""
    values, places, counts = np.unique(-confidence, return_inverse=True, return_counts=True)
    return -values, counts.cumsum(), np.bincount(places, ~is_right, len(values)).cumsum()


def _is_shown(counts: Array, errors: Array, accuracy: float) -> Array:
    if_right = np.log((1 - (1 - accuracy) * _ALTERNATIVES) / accuracy)
    ratios = np.outer(errors, np.log(_ALTERNATIVES)) + np.outer(counts - errors, if_right)
    return np.asarray(np.logaddexp.reduce(ratios, axis=1) >= math.log(len(_ALTERNATIVES) / _RISK))
