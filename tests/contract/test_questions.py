"""Questions, heads and answers as data: what is refused, and what survives the wire."""

import json

import numpy as np
import pytest

from dfastllm import (
    Answer,
    ChoiceQuestion,
    GenerationError,
    PredicateQuestion,
    RequestMetrics,
    RequestOutput,
    SamplingParams,
    ScoreQuestion,
    ValidationError,
)
from dfastllm.api.answers import AnswerReader, ModelIdentity, answered, encode_array
from dfastllm.api.questions import Head
from dfastllm.broker import wire
from dfastllm.broker.row_wire import SharedMessage

MODEL = ModelIdentity("m", "abc", None)
URGENT = {"type": "predicate", "instructions": "Is it urgent?"}
PLAIN = {
    "intent": {"type": "choice", "choices": {"lost": "A card is gone", "fee": None}},
    "urgent": URGENT,
    "stars": {"type": "score", "instructions": "How good?", "levels": [1, 2, 3]},
}


def taught(**changes):
    """True if the first of two features is positive. Only true is ever sure."""
    fields = {
        "model": "m",
        "fingerprint": "abc",
        "quantization": None,
        "template": ["", ""],
        "system": [],
        "question": PredicateQuestion(**URGENT).wording,
        "cutoffs": [None, 0.9],
        "weights": encode_array(np.array([[0, 0], [1, 0]]), "<f2"),
        "biases": [0.0, 0.0],
        "center": encode_array(np.array([0, 5]), "<f4"),
        "scale": encode_array(np.array([1, 2]), "<f4"),
        "radius": 4.0,
    }
    return URGENT | {"head": Head.seal(**fields | changes).model_dump(), "evaluation": {"a": 1}}


def reader(question, model=MODEL, num_features=2):
    [(name, read)] = SamplingParams(questions={"q": question}).questions.items()
    return AnswerReader(name, read, model, num_features)


def test_classes_mappings_and_json_are_the_same_questions():
    typed = {
        "intent": ChoiceQuestion(choices={"lost": "A card is gone", "fee": None}),
        "urgent": PredicateQuestion(instructions="Is it urgent?"),
        "stars": ScoreQuestion(instructions="How good?", levels=[1, 2, 3]),
    }
    for given in (typed, PLAIN, json.dumps(PLAIN)):
        params = SamplingParams(questions=given)
        assert params.questions == typed and params.temperature == 0
        assert params.model_dump(exclude_unset=True) == {"questions": PLAIN}


@pytest.mark.parametrize(
    ("question", "cause"),
    [
        ("Is it?", "must be a mapping"),
        ({"type": ["choice"]}, "choice, predicate, score or span"),
        ({"type": "choice"}, "needs choices"),
        ({"type": "choice", "choices": ["a"]}, "2 to 255"),
        ({"type": "choice", "choices": list(range(256))}, "2 to 255"),
        ({"type": "choice", "choices": ["a", "a"]}, "twice"),
        ({"type": "choice", "choices": ["a", " "]}, "blank"),
        ({"type": "choice", "choices": ["a", 1]}, "all text"),
        ({"type": "choice", "choices": [True, False]}, "list of texts"),
        ({"type": "choice", "choices": "a,b"}, "list of texts"),
        ({"type": "choice", "choices": ["a", "\ud800"]}, "surrogate"),
        ({"type": "choice", "choises": ["a", "b"]}, "did you mean 'choices'"),
        ({"type": "score"}, "levels is required"),
        ({"type": "predicate"}, "needs instructions"),
        (URGENT | {"choices": ["a", "b"]}, "unknown field 'choices'"),
        (URGENT | {"head": "x"}, "head is damaged"),
        (URGENT | {"head": taught()["head"] | {"biases": [0, 1]}}, "checksum"),
        (URGENT | {"head": {"version": 2}}, "format version 2"),
        (taught() | {"instructions": "Is it late?"}, "changed since it was taught"),
    ],
)
def test_a_bad_question_is_named(question, cause):
    with pytest.raises(ValidationError, match=f"^question 'bad': .*{cause}") as caught:
        SamplingParams(questions={"good": URGENT, "bad": question})
    assert caught.value.field == "questions"


@pytest.mark.parametrize("given", [{}, [URGENT], "q.json", '"a"', '{"a": {}, "a": {}}', 3])
def test_questions_must_be_a_mapping(given):
    with pytest.raises(ValidationError, match=r"^questions "):
        SamplingParams(questions=given)


@pytest.mark.parametrize(
    "other", [{"n": 2}, {"one_of": ["a"]}, {"temperature": 1}, {"stop": "a"}, {"mode": "turbo"}]
)
def test_what_questions_would_ignore_is_refused(other):
    with pytest.raises(ValidationError, match="with questions"):
        SamplingParams(questions=PLAIN, **other)


def test_a_request_and_its_answers_survive_the_wire():
    params = SamplingParams(questions=PLAIN | {"t": taught()})
    message = wire.RequestMessage("text", params)
    read = wire.RequestMessage.decode(message.encode(), message.envelope.encode()).params
    assert read.replace(seed=1).model_dump()["questions"] == params.model_dump()["questions"]
    assert read.questions["t"].evaluation is None
    answers = {"stars": Answer(2, 0.5, {"1": 0.25, "2": 0.5, "3": 0.25}, False, 1.0)}
    choice = answered({"stars": read.questions["stars"]}, answers)
    data = wire.encode_output(RequestOutput("r", "m", "text", [], [choice], RequestMetrics()))
    [back] = wire.decode_output({b"type": b"completed", b"data": data}, "r").outputs
    assert (back.answers, back.text, wire.unpack(data)["v"]) == (answers, '{"stars": 2}', 1)


def test_a_jobs_rows_neither_carry_its_head_nor_check_it_again(monkeypatch):
    job = SharedMessage(SamplingParams(questions={"t": taught()}))
    stored = SharedMessage.decode(job.encode())
    monkeypatch.setattr(Head, "_digest", None)
    monkeypatch.setattr(PredicateQuestion, "to_dict", None)
    row = job.encode_row("text", {"probabilities": True})
    assert len(row) < 50
    params = stored.decode_row(row, can_chat=False).params
    assert params.probabilities and params.questions["t"] is stored.params.questions["t"]


def test_a_head_is_sure_only_above_that_answers_cutoff_and_near_its_examples():
    rows = np.array([[3, 5], [1, 5], [-5, 5], [3, 25], [np.nan, 5]], np.float32)
    *answers, broken = reader(taught()).answers(rows)
    assert [(a.value, a.sure) for a in answers] == [
        (True, True),
        (True, False),
        (False, False),
        (True, False),
    ]
    assert answers[1].probabilities == pytest.approx({"false": 0.2689, "true": 0.7311}, abs=1e-4)
    assert isinstance(broken, GenerationError)
    [other] = reader(taught(), MODEL._replace(quantization="int8")).answers(rows[:1])
    assert (other.value, other.sure) == (True, None)


def test_an_untaught_score_is_the_expected_index():
    [answer] = reader(PLAIN["stars"]).answers(np.log([[1.0, 2.0, 5.0]]))
    assert (answer.value, answer.sure) == (3, None)
    assert (answer.confidence, answer.score) == pytest.approx((5 / 8, 12 / 8))


@pytest.mark.parametrize(
    ("question", "model", "cause"),
    [
        (taught(), ModelIdentity("other", "def", None), r"taught on m \(abc\), and this is other"),
        (taught(weights="AAAA"), MODEL, "damaged"),
        (taught(center="?"), MODEL, "damaged"),
        (taught(cutoffs=[0.5]), MODEL, "damaged"),
        (taught(scale=encode_array(np.zeros(2), "<f4")), MODEL, "damaged"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(question, model, cause):
    with pytest.raises(ValidationError, match=cause):
        reader(question, model)
