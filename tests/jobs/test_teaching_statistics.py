"""Teaching's promises, in seeded simulations where the truth is known."""

import numpy as np
import pytest

from dfastllm import ChoiceQuestion, PredicateQuestion
from dfastllm.api.answers import softmax
from dfastllm_producer.teaching import fitting
from dfastllm_producer.teaching.evaluation import (
    evaluate,
    find_cutoff,
    growth_needed,
    lower_accuracy,
)
from dfastllm_producer.teaching.fitting import Examples, Space, fit


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def fitted(features, labels, groups=None):
    rows, space = np.arange(len(labels)), Space(features.astype(np.float16))
    head = fit(space, Examples(rows, labels, rows if groups is None else groups), labels.max() + 1)
    return head, lambda new: (new - space.center) / space.scale @ head.weights.T + head.biases


def clouds(rng, means, count, shares=None):
    labels = rng.choice(len(means), count, p=shares)
    return 3 + means[labels] + rng.standard_normal((count, means.shape[1])), labels


@pytest.mark.parametrize("count", [100, 1000])
@pytest.mark.parametrize(("top", "bottom"), [(0.949, 0.949), (0.97, 0.9), (1.0, 0.7)])
def test_a_cutoff_breaks_its_promise_less_than_once_in_twenty(rng, count, top, bottom):
    broken = 0
    for _ in range(400):
        rank = rng.random(count)
        cutoff = find_cutoff(rank, rng.random(count) < bottom + (top - bottom) * rank, 0.95)
        broken += cutoff is not None and bottom + (top - bottom) * (1 + cutoff) / 2 < 0.95
    assert broken <= 20


def test_a_cutoff_keeps_most_of_what_is_good_enough(rng):
    rank = rng.random(2000)
    is_right = rng.random(2000) < np.where(rank > 0.3, 0.99, 0.6)
    assert 0.2 < find_cutoff(rank, is_right, 0.95) < 0.3


def test_answers_of_equal_confidence_are_judged_together():
    assert find_cutoff(np.ones(400), np.arange(400) < 300, 0.95) is None


def test_the_examples_that_are_asked_for_would_be_enough():
    rank, is_right = np.linspace(0, 1, 400), np.ones(400, bool)
    needed = round(30 * growth_needed(rank[:30], is_right[:30], 0.95))
    assert find_cutoff(rank[: needed + 1], is_right[: needed + 1], 0.95) is not None
    assert find_cutoff(rank[: needed - 15], is_right[: needed - 15], 0.95) is None
    assert growth_needed(rank, ~is_right, 0.95) is None


def test_the_accuracy_that_is_offered_instead_is_the_highest_that_gives_a_cutoff():
    rank, is_right = np.linspace(0, 1, 30), np.ones(30, bool)
    assert lower_accuracy(rank, is_right, 0.95) == 0.85
    assert find_cutoff(rank, is_right, 0.85) == 0 and find_cutoff(rank, is_right, 0.9) is None
    assert (
        lower_accuracy(rank, ~is_right, 0.95) is lower_accuracy(rank[:0], is_right[:0], 0.9) is None
    )


def test_easy_negatives_do_not_hide_wrong_positives():
    given, labels = np.arange(3000) < 100, (np.arange(3000) < 60).astype(int)
    logits = np.stack([np.zeros(3000), np.where(given, 9.0, -5.0)], axis=1)
    cutoffs, figures = evaluate(PredicateQuestion(), logits, labels, np.ones(3000, bool), 0.95)
    assert figures["accuracy"] > 0.98 and (figures["precision"], figures["recall"]) == (0.6, 1)
    assert cutoffs[0] is not None and cutoffs[1] is None


@pytest.mark.parametrize("shares", [[0.9, 0.1], [0.5, 0.3, 0.1, 0.1], [1 / 12] * 12])
def test_held_out_figures_and_confidence_hold_on_new_rows(rng, shares):
    means = 0.35 * rng.standard_normal((len(shares), 60))
    features, labels = clouds(rng, means, 1200, shares)
    head, logits_of = fitted(features, labels)
    question = ChoiceQuestion(choices=list(range(len(shares))))
    cutoffs, figures = evaluate(question, head.held_out, labels, np.ones(1200, bool), 0.95)
    new, truth = clouds(rng, means, 20_000, shares)
    probabilities = softmax(logits_of(new))
    confidence, is_right = probabilities.max(axis=1), probabilities.argmax(axis=1) == truth
    assert figures["accuracy"] == pytest.approx(is_right.mean(), abs=0.03)
    for part in np.array_split(np.argsort(confidence), 4):
        assert confidence[part].mean() == pytest.approx(is_right[part].mean(), abs=0.05)
    assert is_right[confidence >= cutoffs[0]].mean() >= 0.95


def test_noise_teaches_nothing_even_if_each_text_comes_with_both_answers(rng):
    features = rng.standard_normal((100, 300))
    head, _ = fitted(features, labels := np.arange(100) % 2)
    assert (head.held_out.argmax(axis=1) == labels).mean() < 0.65
    assert softmax(head.held_out).max(axis=1).mean() < 0.6
    labels, groups = np.arange(200) % 2, np.arange(200) // 2
    head, _ = fitted(features[groups], labels, groups)
    assert (head.held_out.argmax(axis=1) == labels).mean() == 0.5


def test_texts_that_the_model_cannot_tell_apart_get_the_commonest_label():
    _, logits_of = fitted(np.ones((20, 50)), (np.arange(20) < 5).astype(int))
    assert softmax(logits_of(np.ones((1, 50))))[0] == pytest.approx([0.75, 0.25], abs=0.03)


def test_the_middle_of_a_scale_can_win(rng):
    means = np.outer([-1, 0, 1], np.ones(20))
    _, logits_of = fitted(*clouds(rng, means, 300))
    new, truth = clouds(rng, means, 2000)
    assert (logits_of(new).argmax(axis=1) == 1)[truth == 1].mean() > 0.9


def test_wide_features_of_many_texts_are_fitted_in_fewer_dimensions(rng, monkeypatch):
    monkeypatch.setattr(fitting, "_MOST_DIMENSIONS", 40)
    means, mixing = 2 * np.eye(4, 10), rng.standard_normal((10, 200))
    features, labels = clouds(rng, means, 2500)
    features = features @ mixing + rng.standard_normal((2500, 200))
    assert Space(features).points.shape == (2500, 40)
    _, logits_of = fitted(features[:1500], labels[:1500])
    assert (logits_of(features[1500:]).argmax(axis=1) == labels[1500:]).mean() > 0.77  # of 0.82
