import re

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dfastllm import SamplingParams, ValidationError
from dfastllm.api.forms import BlankSpec, Form, parse_form
from dfastllm.broker.row_wire import SharedMessage
from dfastllm.broker.wire import RequestMessage, pack


def test_the_three_kinds_of_blank():
    assert parse_form("A [[a]], [[ b : 4 ]] [[[c: x | 1:2 | y\\|z]]]") == Form(
        ("A ", ", ", " [", "]"),
        (BlankSpec("a"), BlankSpec("b", max_tokens=4), BlankSpec("c", ("x", "1:2", "y|z"))),
    )


@given(st.text("[]|\\: an\n", max_size=12))
def test_any_text_can_be_escaped(text):
    escaped = re.sub(r"[][|\\]", r"\\\g<0>", text)
    form = parse_form(f"{escaped}[[a: x{escaped}x|y]]{escaped}")
    assert (form.pinned, form.blanks[0].labels) == ((text, text), (f"x{text}x", "y"))


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ("no blank", "has no blank"),
        ("ab [[a", "character 4 .*not closed"),
        ("[[a]] [[b [[c]]", "character 7 .*not closed"),
        ("[[a]] b]]", "character 8 .*closes no blank"),
        ("x[[]]", "character 2 .*needs a name"),
        ("[[a b]]", "needs a name"),
        ("[[yes|no]]", "needs a name"),
        ("[[a]] [[a]]", "character 7 .*second blank is named 'a'"),
        ("[[a: 0]]", "a count from 1"),
        ("[[a: yes]]", "two or more labels"),
        ("[[a: x||y]]", "empty label"),
        ("[[a: x|x]]", "same one twice"),
        ("".join(f"[[b{n}]]" for n in range(300)), "at most 256 blanks"),
    ],
)
def test_a_bad_form_is_refused_at_its_place(form, cause):
    with pytest.raises(ValidationError, match=cause) as caught:
        SamplingParams(form=form)
    assert caught.value.field == "form"


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"probabilities": True}, "probabilities"),
        ({"probabilities": True, "form": "[[a]]"}, "probabilities"),
        ({"probabilities": True, "one_of": ["a"], "presence_penalty": 1}, "presence_penalty"),
        ({"form": "[[a]]", "one_of": ["a"]}, "form"),
        ({"form": "[[a]]", "steps": 4}, "steps"),
        ({"form": "[[a]]", "stop": "."}, "stop"),
    ],
)
def test_what_would_be_ignored_is_refused(fields, field):
    with pytest.raises(ValidationError) as caught:
        SamplingParams(**fields)
    assert caught.value.field == field


def test_a_pydantic_class_allows_other_keys_only_if_it_says_so():
    class Open(pydantic.BaseModel, extra="allow"):
        name: str

    class Closed(pydantic.BaseModel):
        inner: Open

    schema = SamplingParams(json_schema=Closed).json_schema
    assert (schema["additionalProperties"], schema["required"]) == (False, ["inner"])
    assert schema["$defs"]["Open"]["additionalProperties"] is True


@pytest.mark.parametrize("penalty", [{"logit_bias": '{"5": 100}'}, {"presence_penalty": 1.0}])
def test_penalties_are_refused_with_a_forms_probabilities_unless_they_were_stored(penalty):
    fields = {"form": "[[a]] [[b: x|y]]", "probabilities": True}
    [name] = penalty
    with pytest.raises(ValidationError, match=f"{name} cannot be used with probabilities"):
        SamplingParams(**fields, **penalty)
    request = RequestMessage.decode(pack({"prompt": "a", "params": fields | penalty}))
    row = SharedMessage(SamplingParams(**fields)).decode_row(
        pack({"prompt": "a", "params": penalty}), can_chat=False
    )
    for params in (request.params, request.params.replace(n=2), row.params):
        assert params.probabilities
        assert getattr(params, name) == getattr(SamplingParams(**penalty), name)
    labels = {"one_of": ["x", "y"], "probabilities": True}
    with pytest.raises(ValidationError, match=f"{name} cannot be used with probabilities"):
        RequestMessage.decode(pack({"prompt": "a", "params": labels | penalty}))
