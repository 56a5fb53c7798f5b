import random
from functools import partial

import numpy as np
import pytest

from dfastllm import SamplingParams
from dfastllm.api.chunks import OPEN_MARK
from dfastllm.api.progress import CHECKED, Commit, StepRecord
from dfastllm.engine.decoding.questions.form_choice import FormChoice
from dfastllm.engine.decoding.questions.queries import MASKED, Reading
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
from tests.support.short_forms import long
from tests.support.tiny import RECORDED, TRAINED, chat, greedy

BERT, SMOL = "answerdotai/ModernBERT-base", "HuggingFaceTB/SmolLM2-135M-Instruct"
PERSON = '{"name": "[[name: 3]]", "age": [[age: 41|42|57]]}'
MIXED = "a: [[a: 5]], b=[[b: x|xy|xyz|q]] and then some pinned text [[c: 3]][[d: 1|2]] [[e]]."
DOCTOR = "The patient was seen by Dr. Lee on Monday."
NEAR = partial(pytest.approx, abs=1e-4)
PATTERNS = ["tiny-llada", "tiny-dream", "causal", "shifted", "bd3lm", "LLaDA2.1"]


def summary(output, near=lambda shares: shares):
    return [
        (
            choice.text,
            choice.token_ids,
            choice.finish_reason,
            {n: (b.text, b.finish_reason, near(b.probabilities)) for n, b in choice.blanks.items()},
        )
        for choice in output.outputs
    ]


def advance(choice, readings):
    return choice.apply(FormChoice.decide([choice], [readings])[0], 0, 0)


def write(spec, tokens):
    """Play a model that writes these tokens, one in a pass, and is sure of each."""
    choice, tokens, log = FormChoice(spec, 0), iter(tokens), []
    while not choice.finish_reason:
        log.append(advance(choice, [Reading(next(tokens), 0, 1, (), np.full((1, 2), -99))]))
    return choice, log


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
    # A lone space is not the blank's one token, and the check of a full blank reads up to two more.
    assert output.metrics.forward_passes <= 5


@pytest.mark.parametrize("name", PATTERNS)
@pytest.mark.parametrize("num_rows", [4, long(8)])
def test_caches_batch_mates_evictions_and_drafts_change_nothing(models, name, num_rows):
    draw, rows = random.Random(0), range(num_rows)
    prompts = [PREAMBLE[: draw.choice([3, 70])] + [row] * draw.randint(1, 9) for row in rows]
    sampled = params_for(name, temperature=1.0, seed=1, n=2, confidence_threshold=None)
    params = [
        sampled.replace(form=MIXED, probabilities=row % 4 == 0) if row % 2 == 0 else sampled
        for row in rows
    ]
    expected = [
        run(core_on(models(name), **PLAIN), [prompt], each.replace(cache="none"))[0]
        for prompt, each in zip(prompts[::2], params[::2], strict=True)
    ]
    core = core_on(
        models(name), max_tokens_per_batch=330, max_tokens_per_pass=96, speculative_depth=2
    )
    core._runner.executor.is_async = True
    outcomes = dict.fromkeys(add(core, *pair) for pair in zip(prompts, params, strict=True))
    while core.has_work:
        updates = core.step() + core.evict(
            [r for r in core.scheduler.running if draw.random() < 0.1]
        )
        for update in updates:
            outcomes[update.request] = update.outcome
            if update.evicted:
                core.add(update.request)
    actual = list(outcomes.values())
    assert list(map(summary, actual[::2])) == [summary(each, NEAR) for each in expected]
    check_nothing_is_held(core)


@pytest.mark.parametrize("name", PATTERNS)
@pytest.mark.parametrize("stride", [5, long(1)])
def test_a_form_goes_on_from_any_step_of_its_log(models, name, stride):
    core = core_on(models(name))
    params = params_for(name, form=MIXED, temperature=1.0, seed=2, probabilities=True, logprobs=1)
    request = add(core, [7] * 8, params)
    updates = finish(core)
    expected = updates[-1].outcome
    for cut in range(len(updates) - PATTERNS.index(name) % stride, 0, -stride):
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
        ("Doctor: [[x]]. Day", " Dr. Lee. Day", "Dr. Lee", "stop"),
        ("Doctor: [[x]].", " Prof. Dr. Lee.\n", "Prof. Dr. Lee", "stop"),
        ("Title: [[x]]. Name", " Dr. Name", "Dr", "stop"),
        ("Title: [[x]].", " Dr. She", "Dr", "stop"),
        ("Title: [[x]].", " Dr.\n", "Dr", "stop"),
        ("Author: [[x]].", " J. K. Smith. Next", "J. K. Smith", "stop"),
        ("House: [[x]].", " No. 5. Next", "No. 5", "stop"),
        ("Grade: [[x]].", " K. Next", "K", "stop"),
        ("Answer: [[x]].", " B. Paris", "B", "stop"),
        ("p = [[x]].", " .05.\n", ".05", "stop"),
        ("p [[x]].", " <.05.\n", "<.05", "stop"),
        ("Stack: [[x]].", " .NET.\n", ".NET", "stop"),
        ("Low: [[x]] - High", " -5 - High", "-5", "stop"),
        ("Range: [[x]]-3", " -.5-3", "-.5", "stop"),
        ("Sum: [[x]] + 1", " +4 + 1", "+4", "stop"),
        ("Low: [[x]] - High", " - High", "", "stop"),
        ("Note:[[x]].", ". Next", "", "stop"),
        ("Note:[[x]].", ".<|im_end|>", "", "stop"),
        ('"[[x]]" is', '"is', "", "stop"),
        # These use all their tokens, and the rest is what the check reads.
        ("Age: [[x: 2]].", " 4256", "42", "length"),
        ("Age: [[x: 2]].", " 42. Next", "42", "stop"),
        ("Age: [[x: 2]]", " 42<|im_end|>", "42", "stop"),
        ("Age: [[x: 3]].", " 42.¦. Next", "42", "stop"),
        ("Price: [[x: 1]].", " 3.5", "3", "length"),
        ("Price: [[x: 2]].", " 3.¦.5", "3", "length"),
        ("p=[[x: 1]].", ".¦.05", "", "length"),
        ("Note:[[x: 1]].", ".¦.\n", "", "stop"),
        ("Time: [[x: 1]].", " 9:3", "9", "length"),
        ("Doctor: [[x: 1]].", " Dr. Lee", "Dr", "length"),
        ("City: [[x: 1]].", " New York", "New", "length"),
        ("From [[x: 1]] to here", " Rome to", "Rome", "stop"),
        ("Code: [[x: 2]][[y: 2]]", " 4256\n", "42", "stop"),
    ],
)
def test_where_free_text_ends(engines, form, written, text, reason):
    core = engines(SMOL)._core
    prompt = "By J. K. Smith, at No. 5:\nA. Rome\nB. Paris\n"
    spec = core.input_processor.prepare("a", prompt, greedy(form=form)).spec
    parts = (*written.split("¦"), "<|im_end|>" * 2)
    choice, log = write(spec, [t for part in parts for t in core.model.tokenizer.encode(part)])
    output = choice.output()
    assert FormChoice(spec, 0, log).output() == output and output.finish_reason == reason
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


@pytest.mark.parametrize("name", [*TRAINED, "tiny-diffusion-gemma"])
def test_a_cut_blank_says_so_and_one_that_is_just_full_does_not(engines, name):
    for count, text, reason in ((5, "alice", "stop"), (4, "alic", "length")):
        form = f'{{"name": "[[name: {count}]]", "age": [[age: 2]]}}'
        params = greedy(form=form, block_length=TRAINED.get(name))
        [choice] = engines(name).generate(chat("json alice 42"), params).outputs
        blank = choice.blanks["name"]
        assert (blank.text, blank.finish_reason, choice.finish_reason) == (text, reason, reason)


@pytest.mark.parametrize(
    ("name", "prompt", "form", "expected"),
    [
        (BERT, "Your order number is 8841920375512.", "Order number: [[a: 2]].", ["884…"]),
        (
            BERT,
            "Maria is a nurse in Lisbon.",
            "Name: [[a: 1]]. City: [[b: 1]].",
            ["Maria", "Lisbon"],
        ),
        (BERT, DOCTOR, "Doctor: [[doctor: 3]]. Day: [[day: 1]].", ["Dr. Lee", "Monday"]),
        (SMOL, "Count: one, two,", "[[a: 1]], [[b: 1]], five", ["three", "four"]),
        (SMOL, "The Statue of Liberty stands in the harbor of", "[[a: 1]].", ["New…"]),
    ],
)
def test_real_models_tell_cut_blanks_from_full_ones(engines, name, prompt, form, expected):
    [choice] = engines(name).generate(prompt, greedy(form=form)).outputs
    blanks = choice.blanks.values()
    assert [blank.text + "…" * (blank.finish_reason == "length") for blank in blanks] == expected


def test_full_attention_checks_all_blanks_in_one_greedy_pass(models):
    core = core_on(models("tiny-dream"))
    form = '{"name": "[[name: 3]]", "age": [[age: 2]]}'
    add(core, chat("json bob 42"), greedy(form=form))
    *filled, checked = [record for update in finish(core) for record in update.records]
    assert [c.offset for c in checked.commits if c.offset >= CHECKED] == [CHECKED, CHECKED + 1]
    wild = core.input_processor.prepare("a", chat("json bob 42"), greedy(form=form, temperature=99))
    wild.restore(filled)
    core.add(wild)
    assert finish(core)[-1].outcome.outputs[0].finish_reason == "stop"


def test_a_log_in_which_a_first_sign_ended_a_blank_reads_the_same(engines):
    core = engines(SMOL)._core
    spec = core.input_processor.prepare("a", "Hi.\n", greedy(form="p = [[p]].")).spec
    [stop] = core.model.tokenizer.encode(" .")
    choice = FormChoice(spec, 0, [StepRecord(0, (Commit(-1, stop, 0.0),), "p = .", (1,))])
    assert (choice.output().text, choice.finish_reason) == ("p = .", "stop")


def test_a_log_of_release_0_2_keeps_the_text_that_it_has_shown(engines):
    """There, the stop of `Dr.` ended a blank, and the last text did not wait for a check."""
    core = engines(BERT)._core
    encode, form = core.model.tokenizer.encode, "Doctor: [[doctor: 3]]. Day: [[day: 1]]."
    spec = core.input_processor.prepare("a", DOCTOR, greedy(form=form)).spec
    log = [
        StepRecord(0, tuple(Commit(blank, token, 0.0) for token in encode(written)), shown, (1,))
        for blank, written, shown in (
            (-1, " Dr. Lee", "Doctor: Dr. Day: "),
            (-2, " Monday", "Monday."),
        )
    ]
    choice = FormChoice(spec, 0, log)
    readings = [Reading(token, 0, 1, (), np.zeros((1, 2))) for token in encode(".\n")]
    record = advance(choice, readings)
    delta = choice.delta(record, 0, None)
    assert (record.new_text, delta.finished) == ("", True)
    assert choice.output().text == "Doctor: Dr. Day: Monday."


def test_no_blank_is_read_behind_masks_that_stood_for_nothing(models):
    core = core_on(models("tiny-llada"))
    form = "".join(f"{name}=[[{name}: 4]];" for name in "abcdef")
    choice = FormChoice(core.input_processor.prepare("a", "q", greedy(form=form)).spec, 0)
    right, wrong, end = core.model.tokenizer.encode("rw;")
    while not choice.finish_reason:  # a model that is right only with no mask to its left
        tokens, readings = choice.query.tokens, []
        for read in choice.query.reads:
            token = wrong if MASKED in tokens[: read.offset] else right
            token = end if tokens[read.offset - 1] in (right, wrong) else token
            readings.append(Reading(token, 0, 0, (), None))
        advance(choice, readings)
    assert [blank.text for blank in choice.output().blanks.values()] == ["r"] * 6
