import random
from functools import partial

import pytest

from dfastllm import SamplingParams
from dfastllm.chunks import OPEN_MARK
from dfastllm.engine.decoding.form_choice import FormChoice
from dfastllm.engine.decoding.queries import Reading
from tests.support.cores import (
    PLAIN,
    PREAMBLE,
    add,
    check_nothing_is_held,
    core_on,
    finish,
    params_for,
    run,
)
from tests.support.tiny import RECORDED, TRAINED, chat, greedy

BERT, SMOL = "answerdotai/ModernBERT-base", "HuggingFaceTB/SmolLM2-135M-Instruct"
PERSON = '{"name": "[[name: 3]]", "age": [[age: 41|42|57]]}'
MIXED = "a: [[a: 5]], b=[[b: x|xy|xyz|q]] and then some pinned text [[c: 3]][[d: 1|2]] [[e]]."
NEAR = partial(pytest.approx, abs=1e-4)
PATTERNS = ["tiny-llada", "tiny-dream", "causal", "shifted", "bd3lm", "LLaDA2.1"]


def summary(output, near=lambda shares: shares):
    return [
        (
            choice.text,
            choice.token_ids,
            {name: (b.text, near(b.probabilities)) for name, b in choice.blanks.items()},
        )
        for choice in output.outputs
    ]


@pytest.mark.parametrize("name", TRAINED)
@pytest.mark.parametrize("mode", ["standard", "fast", "turbo"])
def test_the_blanks_are_filled_and_streamed(models, name, mode):
    core = core_on(models(name))
    params = greedy(
        form=PERSON, mode=mode, block_length=TRAINED[name], probabilities=True, logprobs=1
    )
    add(core, chat("json bob 42"), params.replace(max_tokens=1), stream=True)
    updates = finish(core)
    [choice], deltas = updates[-1].outcome.outputs, [d for u in updates for d in u.deltas]
    assert (choice.text, choice.finish_reason) == ('{"name": "bob", "age": 42}', "stop")
    assert {name: blank.text for name, blank in choice.blanks.items()} == {
        "name": "bob",
        "age": "42",
    }
    assert choice.blanks["age"].probabilities["42"] > 0.9 and choice.probabilities is None
    assert "".join(entry.token for entry in choice.logprobs) == choice.text
    assert "".join(delta.new_text for delta in deltas) == choice.text
    assert [token for delta in deltas for token in delta.token_ids] == choice.token_ids
    assert all(OPEN_MARK in d.preview and d.preview.endswith("}") for d in deltas[:-1])
    assert [delta.finished for delta in deltas] == [False] * (len(deltas) - 1) + [True]
    assert len(deltas) <= 6


@pytest.mark.parametrize("name", ["tiny-dream", "tiny-bd3lm"])
def test_a_blank_that_is_too_wide_does_not_spoil_the_next(engines, name):
    params = greedy(form='{"name": "[[name]]", "age": [[age]]}', block_length=TRAINED[name])
    assert engines(name).generate(chat("json bob 42"), params).outputs[0].text == (
        '{"name": "bob", "age": 42}'
    )


@pytest.mark.parametrize("name", RECORDED)
def test_every_family_fills_a_form(engines, name):
    [choice] = engines(name).generate([5, 6, 7], greedy(form=MIXED, probabilities=True)).outputs
    texts = {name: blank.text for name, blank in choice.blanks.items()}
    assert choice.text == "a: {a}, b={b} and then some pinned text {c}{d} {e}.".format(**texts)
    assert texts["b"] in ("x", "xy", "xyz", "q") and len(texts["a"]) <= 5


def test_ten_questions_take_one_pass_with_full_attention(engines):
    things = ["tennis", "music", "Paris", "cats", "dogs", "rain", "maths", "tea", "snow", "chess"]
    form = "".join(f"Does she like {thing}? [[{thing}: Yes|No]]. " for thing in things)
    output = engines(BERT).generate("Ann loves tennis.", greedy(form=form, probabilities=True))
    assert list(output.outputs[0].blanks) == things and output.metrics.forward_passes == 1


@pytest.mark.parametrize("name", PATTERNS[2:])
def test_pinned_text_costs_no_pass_from_the_left(models, name):
    form = "Some long pinned text: [[a: x|y]], and much more of it: [[b: 1]]. And the end."
    [output] = run(core_on(models(name)), [[5] * 9], params_for(name, form=form))
    assert output.metrics.forward_passes <= 3  # a lone space is not the blank's one token


@pytest.mark.parametrize("name", PATTERNS)
def test_caches_batch_mates_evictions_and_drafts_change_nothing(models, name):
    draw = random.Random(0)
    prompts = [PREAMBLE[: draw.choice([3, 70])] + [row] * draw.randint(1, 9) for row in range(8)]
    sampled = params_for(name, temperature=1.0, seed=1, n=2, confidence_threshold=None)
    params = [
        sampled.replace(form=MIXED, probabilities=row % 4 == 0) if row % 2 == 0 else sampled
        for row in range(8)
    ]
    plain = [each.replace(cache="none") if each.form else each for each in params]
    expected = [
        run(core_on(models(name), **PLAIN), [p], each)[0]
        for p, each in zip(prompts, plain, strict=True)
    ]
    core = core_on(
        models(name), max_tokens_per_batch=330, max_tokens_per_pass=96, speculative_depth=2
    )
    core._runner.executor.is_async = True
    actual = run(core, prompts, params)
    assert list(map(summary, actual[::2])) == [summary(each, NEAR) for each in expected[::2]]
    check_nothing_is_held(core)


@pytest.mark.parametrize("name", PATTERNS)
def test_a_form_goes_on_from_any_step_of_its_log(models, name):
    core = core_on(models(name))
    params = params_for(name, form=MIXED, temperature=1.0, seed=2, probabilities=True, logprobs=1)
    request = add(core, [7] * 8, params)
    updates = finish(core)
    expected = updates[-1].outcome
    for cut in range(1, len(updates) + 1):
        request.restore([record for update in updates[:cut] for record in update.records])
        core.add(request)
        output = finish(core)[-1].outcome
        assert summary(output) == summary(expected, NEAR)
        assert [e.step for e in output.outputs[0].logprobs] == [
            e.step for e in expected.outputs[0].logprobs
        ]


def test_an_abort_gives_the_text_and_the_blanks_so_far(models):
    core = core_on(models("causal"))
    request = add(core, [5], greedy(form="a [[a: x|y]] b [[b: 9]] c"))
    core.step()
    [choice] = core.abort([request])[0].outcome.outputs
    assert (choice.text, choice.finish_reason) == (f"a {choice.blanks['a'].text} b ", "abort")
    assert list(choice.blanks) == ["a"]
    check_nothing_is_held(core)


@pytest.mark.parametrize(
    ("form", "written", "text", "reason"),
    [
        ("Topic: [[x]].", " sports. Next", "sports", "stop"),
        ("Price: [[x]]. Then", " 3.50. Then", "3.50", "stop"),
        ("Mail: [[x: 12]].", " bob@example.com.\n", "bob@example.com", "stop"),
        ("Sum: [[x]], and", " 1,000, and", "1,000", "stop"),
        ('"[[x]]", then', 'Stop now."\n', "Stop now.", "stop"),
        ("The [[x]] is here", " big island is here", "big island", "stop"),
        ("I bought [[x]] a pear", " a banana and a pear", "a banana and", "stop"),
        ("Name: [[x]] [[y]]", " Ann Lee", "Ann", "stop"),
        ("Topic: [[x]]", "\nsports\nNext", "sports", "stop"),
        ("Topic: [[x]]", " sports<|im_end|>", "sports", "stop"),
        ("Age: [[x: 2]].", " 4256", "42", "length"),
        ("Age: [[x: 3]].", " 42.", "42", "stop"),
    ],
)
def test_where_free_text_ends(engines, form, written, text, reason):
    core = engines(SMOL)._core
    choice = FormChoice(core.input_processor.prepare("a", "Hi\n", greedy(form=form)).spec, 0)
    tokens = iter(core.model.tokenizer.encode(written))
    while not choice._blanks[0].result:
        choice.advance([Reading(next(tokens), 0, 1, (), None)])
    choice.finish("abort")
    output = choice.output()
    assert (output.blanks["x"].text, output.blanks["x"].finish_reason) == (text, reason)
    spelt = b"".join(map(core.model.tokenizer.spell, output.token_ids)).decode()
    assert spelt.split() == output.text.split()


def test_a_real_model_fills_a_gap_and_a_mask_in_a_prompt_draws_a_hint(engines, caplog):
    form = "The capital of France is [[city: 1]], and of Italy [[other: Rome|Madrid]]."
    [choice] = (
        engines(BERT).generate("Geography.", SamplingParams(form=form, temperature=0)).outputs
    )
    assert choice.text == "The capital of France is Paris, and of Italy Rome."
    run(core_on(engines(BERT)._core.model), ["Paris is in [MASK]."], greedy(max_tokens=1))
    assert "To fill gaps, give a form" in caplog.text
