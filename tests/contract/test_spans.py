"""Spans without a model: a text's pieces, and the likeliest answer for some scores."""

import itertools
import math

import numpy as np
import pytest

from dfastllm import SamplingParams, ValidationError
from dfastllm.api.spans import Pieces, decode

FAMILY, FLAG = "👨\u200d👩\u200d👧", "🇵🇹"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(Fresno,CA) at 7pm", "( Fresno , CA ) at 7 pm"),
        ("Cafe\u0301\u00a0Zoë\u200bx_y\u3000!", "Cafe\u0301 Zoë x _ y !"),
        ("我住在北京2年", "我 住 在 北 京 2 年"),
        ("서울에서 ที่นี่", "서 울 에 서 ที่ นี่"),
        ("दिल्ली में", "दिल्ली में"),
        (f"a{FAMILY}{FLAG}{FLAG}👍🏽❤\ufe0f", f"a {FAMILY} {FLAG} {FLAG} 👍🏽 ❤\ufe0f"),
    ],
)
def test_a_span_may_end_at_a_sign_or_an_ideograph_but_never_inside_a_character(text, expected):
    pieces = Pieces(text)
    assert [pieces.spelling((n, n)) for n in range(1, len(pieces) - 1)] == expected.split()


def test_a_value_is_found_only_as_whole_pieces_of_one_cell():
    pieces = Pieces("To: Rome Romeo|RomeRome", [(4, 14), (15, 19), (19, 19), (19, 23)])
    assert [pieces.offsets(run) for run in pieces.find("Rome")] == [(0, 4, 0), (0, 4, 1), (0, 4, 3)]
    assert not any(map(pieces.find, ["To", "RomeRome", "Romeo|Rome", "ome", "", "Rome "]))


def every_answer(pieces, many):
    inner = np.flatnonzero(pieces.sides == 0).tolist()
    runs = [(a, b) for a in inner for b in inner if a <= b and not pieces.sides[a:b].any()]
    for count in range(len(inner) + 1 if many else 2):
        for chosen in itertools.combinations(runs, count):
            if all(one[1] < other[0] for one, other in itertools.pairwise(chosen)):
                yield list(chosen)


@pytest.mark.parametrize("many", [False, True])
def test_the_answer_and_its_confidence_are_those_of_trying_every_answer(many):
    pieces, sizes = Pieces("a b a | b c", [(0, 5), (8, 11)]), set()
    answers = list(every_answer(pieces, many))
    for seed in range(40):
        scores = np.random.default_rng(seed).normal(-0.8, 1.5, (len(pieces), 3))
        weights = [
            math.exp(sum(scores[a, 0] + scores[a : b + 1, 1].sum() + scores[b, 2] for a, b in each))
            for each in answers
        ]
        same = answers if many else [list(map(pieces.spelling, each)) for each in answers]
        best = int(np.argmax(weights))
        share = sum(w for w, each in zip(weights, same, strict=True) if each == same[best])
        runs, confidence = decode(pieces, scores, many=many)
        assert (runs, confidence) == (answers[best], pytest.approx(share / sum(weights)))
        sizes.add(len(runs))
    assert sizes >= {0, 1, 1 + many}


@pytest.mark.parametrize(
    ("question", "reason"),
    [
        ({"type": "span"}, "needs instructions"),
        ({"type": "span", "instructions": "Who?", "many": "yes"}, "many"),
        ({"type": "span", "instructions": "Who?", "choices": ["a", "b"]}, "choices"),
    ],
)
def test_a_bad_span_is_named(question, reason):
    with pytest.raises(ValidationError, match=f"question 'who'.*{reason}"):
        SamplingParams(questions={"who": question})
