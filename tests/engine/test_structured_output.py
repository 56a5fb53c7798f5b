import math
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from typing import Literal

import jsonschema
import pydantic
import pytest

from dfastllm import GenerationError, ValidationError
from dfastllm.engine.decoding.text import grammar as grammars
from dfastllm.engine.decoding.text.grammar import Matcher
from dfastllm.engine.tokenizing import Speller
from tests.support.cores import add, core_on, finish, params_for, run
from tests.support.grammars import GRAMMARS, is_valid, record
from tests.support.short_forms import all_pairs
from tests.support.tiny import TASKS, TRAINED, chat, greedy
from tests.support.tool_models import TOOLS
from tests.support.waiting import until

PERSON = record(name={"type": "string"}, age={"type": "integer"})


@pytest.mark.parametrize(
    ("name", "fields"),
    all_pairs(
        [*TRAINED, "tiny-llada2-moe"],
        [
            {"mode": "fast", "temperature": 1.0},
            {"mode": "turbo"},
            {"mode": "streaming", "temperature": 2.0, "top_k": 3},
            {"mode": "standard", "steps": 16, "remasking": "random"},
        ],
    ),
)
def test_output_is_valid_even_against_the_models_will(engines, name, fields):
    params = [greedy(max_tokens=56, seed=1, block_length=8, **fields, **each) for each in GRAMMARS]
    outputs = engines(name).generate_batch([chat("copy 1")] * len(params), params)
    assert len(outputs) >= 30
    for grammar, output in zip(GRAMMARS, outputs, strict=True):
        assert output.outputs[0].finish_reason == "stop", (grammar, output.outputs[0].text)
        assert is_valid(grammar, output.outputs[0].text), (grammar, output.outputs[0].text)


def test_a_schema_costs_few_passes_and_no_accuracy(llada):
    tasks = [task for task in TASKS if task["task"] == "json"]
    prompts, params = (
        [chat(task["prompt"]) for task in tasks],
        greedy(max_tokens=48, block_length=16),
    )
    free = llada.generate_batch(prompts, params)
    held = llada.generate_batch(prompts, params.replace(json_schema=PERSON))
    assert [output.outputs[0].text for output in held] == [task["answer"] for task in tasks]
    for a, b in zip(free, held, strict=True):
        assert b.metrics.forward_passes <= 2 * a.metrics.forward_passes + 2


def test_output_that_is_cut_says_length_and_one_that_just_fits_says_stop(llada):
    cut, exact = (
        llada.generate("a", greedy(regex="x{5}", max_tokens=n)).outputs[0] for n in (4, 5)
    )
    assert [(c.text, c.finish_reason) for c in (cut, exact)] == [
        ("xxxx", "length"),
        ("xxxxx", "stop"),
    ]


def test_the_model_ends_an_open_pattern_but_only_where_it_is_valid(llada):
    assert llada.generate(chat("copy 123"), greedy(regex="[0-9]+")).outputs[0].text == "123"
    params = greedy(regex="[0-9]{4,}", stop_token_ids=[18])  # "2"
    assert len(llada.generate(chat("copy 123"), params).outputs[0].text) >= 4


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"not": {"type": "null"}, "x-guidance": {"lenient": True}}}, "not"),
        ({"json_schema": {"type": "strnig"}}, "strnig"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"json_schema": {"$ref": "other.json"}}, "other.json"),
        ({"json_schema": {"description": "x" * 300_000}}, "the limit is"),
        ({"regex": "(a"}, "unclosed"),
        ({"regex": "a(?=b)"}, "look-around"),
        ({"one_of": ["é"]}, "no token that fits"),
    ],
)
def test_a_grammar_that_cannot_be_enforced_fails_alone(llada, fields, cause):
    bad, good = llada.generate_batch(
        [chat("copy 123")] * 2, [greedy(**fields), greedy()], return_exceptions=True
    )
    assert isinstance(bad, ValidationError)
    assert cause in bad.message
    assert ([bad.field], bad.code, good.outputs[0].text) == ([*fields], "invalid_grammar", "123")


def test_a_fault_that_depends_on_the_prompt_is_not_blamed_on_the_grammar(models):
    core = core_on(models("tiny-llada"))
    speller = core.input_processor._speller
    speller.tokens = [b"_" if data == b" " else data for data in speller.tokens]  # it has no space
    add(core, "a\n", greedy(one_of=["x"]))
    for params in (greedy(one_of=["x"]), greedy(tools=TOOLS, tool_choice="required")):
        with pytest.raises(ValidationError) as caught:
            add(core, "a:", params)
        assert (caught.value.field, caught.value.code) == (params.grammar_field, None)


@pytest.mark.parametrize("kind", ["integer", "number"])
@pytest.mark.parametrize("keyword", ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"])
def test_a_large_bound_is_either_kept_exactly_or_refused(models, kind, keyword):
    model = models("tiny-llada")
    compiler, kept = grammars.GrammarCompiler(Speller(model)), set()
    sizes = [2**53 - 1, 2**53, 2**53 + 1, 2**53 + 2, 10**18, 2**62, 2**63 - 1, 2**64, 1e30, 10**400]
    for size, sign in product(sizes, (1, -1)):
        schema = {"type": kind, keyword: (bound := size * sign)}
        try:
            matcher = compiler.compile(
                greedy(json_schema={"$defs": {"enum": schema}, "$ref": "#/$defs/enum"})
            )
        except ValidationError:
            continue
        kept.add(bound)
        for value in range(int(bound) - 1, int(bound) + 2):
            tokens = [*model.tokenizer.encode(str(value)), min(model.stop_ids)]
            is_allowed = matcher.count_valid(tokens, model.stop_ids) == len(tokens)
            assert is_allowed == jsonschema.Draft202012Validator(schema).is_valid(value), schema
    assert {2**53 - 1, 1 - 2**53} <= kept
    assert keyword != "maximum" or {10**18, 2**63 - 1 if kind == "integer" else 2**53} <= kept


def test_a_dead_end_in_mid_answer_is_an_error_and_never_a_stop(llada):
    with pytest.raises(GenerationError, match="cannot follow its grammar"):
        llada.generate("a", greedy(regex="[ab]é"))


def test_a_vocabulary_on_which_llguidance_panics_is_a_clear_refusal(models):
    speller = Speller(models("tiny-llada"))
    speller.tokens = [b"a" * 4000, *speller.tokens[1:]]
    with pytest.raises(ValidationError, match=r"regex cannot be enforced: .*vocabulary"):
        grammars.GrammarCompiler(speller).compile(greedy(regex="a+"))


@pytest.mark.parametrize(
    ("call", "kind"),
    [
        ("get_grammar_warnings", ValidationError),
        ("deep_copy", ValidationError),
        ("consume_token", GenerationError),
        ("compute_ff_tokens", GenerationError),
        ("try_consume_tokens", GenerationError),
    ],
)
def test_a_panic_in_llguidance_fails_only_its_request(llada, monkeypatch, call, kind):
    def panic(*_):
        raise type("PanicException", (BaseException,), {})("out of bounds")

    monkeypatch.setattr(grammars.LLMatcher, call, panic)
    bad, good = llada.generate_batch(
        [chat("copy 123")] * 2,
        [greedy(regex=f"[0-9]{{3}}{call}"), greedy()],
        return_exceptions=True,
    )
    assert isinstance(bad, kind)
    assert "llguidance failed: out of bounds" in bad.message
    assert good.outputs[0].text == "123"


def test_a_slow_compilation_stalls_nobody_and_has_a_time_limit(llada, monkeypatch):
    started, release, real = threading.Event(), threading.Event(), grammars._grammar

    def slow(*arguments):
        started.set()
        release.wait(60)
        return real(*arguments)

    monkeypatch.setattr(grammars, "_grammar", slow)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(llada.generate, "a", greedy(regex="slow"))
        assert started.wait(60)
        assert llada.generate(chat("copy 123"), greedy()).outputs[0].text == "123"
        monkeypatch.setattr(grammars, "MAX_COMPILE_SECONDS", 0.05)
        with pytest.raises(ValidationError, match="took over"):
            llada.generate("a", greedy(regex="slower"))
        release.set()
        assert waiting.result().outputs[0].text == "slow"
    until(lambda: not any(t.name == "dfastllm-grammar" for t in threading.enumerate()))
    assert llada.generate("a", greedy(regex="slower")).outputs[0].text == "slower"
    monkeypatch.setattr(grammars, "_grammar", None)  # it is cached, so this is not called
    assert llada.generate("a", greedy(regex="slow")).outputs[0].text == "slow"


def test_logprobs_tell_how_sure_a_label_is(llada):
    params = greedy(one_of=["1x", "2y", "3z"], logprobs=5, max_parallel_tokens=1)
    [choice] = llada.generate(chat("shuffle 123"), params).outputs
    shares = {top.token: math.exp(top.logprob) for top in choice.logprobs[0].top}
    assert set(shares) == {"1", "2", "3"}
    assert sum(shares.values()) == pytest.approx(1, abs=1e-5)
    assert math.exp(choice.cumulative_logprob) == pytest.approx(shares[choice.text[0]])
    assert max(shares.values()) < 0.9


class Address(pydantic.BaseModel):
    the_name_of_the_street: Literal["a", "b"]
    has_a_very_large_garden: bool


@pytest.mark.parametrize("name", ["tiny-llada", "causal", "shifted", "bd3lm", "LLaDA2.1"])
def test_forced_text_takes_no_pass_and_is_logged_like_any_other(models, monkeypatch, name):
    params = params_for(name, json_schema=Address, max_tokens=90, logprobs=1, max_parallel_tokens=1)
    core = core_on(models(name))
    request, updates = add(core, [7] * 9, params), finish(core)
    [choice], records = updates[-1].outcome.outputs, [r for u in updates for r in u.records]
    Address.model_validate_json(choice.text)
    assert len(records) <= 8 and len(choice.token_ids) > 55
    assert [c.offset for r in records for c in r.commits] == list(range(len(choice.token_ids)))
    steps = [step for step, record in enumerate(records, 1) for _ in record.commits]
    assert [entry.step for entry in choice.logprobs] == steps
    assert [(e.logprob, e.top[0].token) for e in choice.logprobs[2:5]] == [(0, c) for c in "the"]
    for cut in range(1, len(records)):
        request.restore(records[:cut])
        core.add(request)
        resumed = finish(core)[-1].outcome.outputs[0]
        assert name == "tiny-llada" or [(e.token, e.step) for e in resumed.logprobs] == [
            (e.token, e.step) for e in choice.logprobs
        ]
        Address.model_validate_json(resumed.text)

    monkeypatch.setattr(Matcher, "forced", lambda _: [])
    [predicted] = run(core, [[7] * 9], params)
    assert predicted.metrics.forward_passes == len(predicted.outputs[0].token_ids)
    assert name != "causal" or predicted.outputs[0].text == choice.text


def test_a_schema_with_500_optional_fields_works_and_a_far_wider_one_is_refused(llada):
    def schema(count):
        return {"type": "object", "properties": {f"f{n}": {"type": "null"} for n in range(count)}}

    wide = schema(600) | {"required": ["f599"], "additionalProperties": False}
    for each in (schema(500), wide):
        [choice] = llada.generate("a", greedy(json_schema=each, max_tokens=24)).outputs
        assert choice.text.startswith("{")
    with pytest.raises(ValidationError, match="over 1000 optional properties"):
        llada.generate("a", greedy(json_schema={"type": "array", "items": schema(1001)}))
