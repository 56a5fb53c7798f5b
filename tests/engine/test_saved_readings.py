"""Labels and typed questions keep their passes, so they can give way like any other request."""

import random
from dataclasses import asdict
from unittest.mock import ANY

import pytest

from dfastllm import SamplingParams
from dfastllm.api.scores import ScoreParams
from dfastllm.broker.wire import decode_progress, encode_progress
from dfastllm.engine.decoding.questions import spans
from tests.engine.test_questions import FEATURES, choices
from tests.engine.test_spans import QUOTED, taught
from tests.support.cores import add, check_nothing_is_held, core_on, finish, run, step
from tests.support.tiny import chat, greedy

LABELS = ["1123", "1124", "1133", "12", "121", "2234", "2235", "23"]


def long_text(model, seed=0):
    words = random.Random(seed).choices(["copy", "12", "sort", "9"], k=model.context_length // 2)
    return " ".join(words)


def logged(updates):
    return decode_progress(encode_progress(r for update in updates for r in update.records))


def rounded(value):
    if isinstance(value, dict):
        return {key: ANY if key == "features" else rounded(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(rounded, value))
    return pytest.approx(value, abs=1e-3) if isinstance(value, float) else value


def work(model, kind):
    if kind == "labels":
        return chat("copy 1124"), SamplingParams(one_of=LABELS, probabilities=True, n=2, seed=1)
    if kind == "choices":
        return "copy 1", SamplingParams(questions=choices(12) | FEATURES)
    if kind == "quotes":
        return "copy 12 9", SamplingParams(questions={"one": QUOTED["one"]} | choices(2))
    return long_text(model), SamplingParams(questions=taught(model))


@pytest.mark.parametrize("kind", ["labels", "choices", "taught spans", "quotes"])
@pytest.mark.parametrize("name", ["tiny-llada", "causal"])
def test_another_worker_goes_on_from_any_point_and_repeats_no_pass(models, name, kind):
    model = models(name)
    prompt, params = work(model, kind)
    add(core := core_on(model, max_tokens_per_batch=600), prompt, params)
    log, expected = logged(updates := finish(core)), updates[-1].outcome.outputs
    assert len(log) > 2
    for cut in (1, len(log) // 2, len(log) - 1, len(log)):
        core = core_on(model, max_tokens_per_batch=1200)  # so its rounds are others
        request = core.input_processor.prepare("test", prompt, params)
        request.restore(log[:cut])
        core.add(request)
        updates = finish(core)
        assert len(logged(updates)) == len(log) - cut
        outputs = updates[-1].outcome.outputs
        assert list(map(asdict, outputs)) == rounded(list(map(asdict, expected)))
        check_nothing_is_held(core)


def test_readings_of_other_windows_are_not_used(models, monkeypatch):
    model = models("tiny-llada")
    prompt, params = work(model, "taught spans")
    add(core := core_on(model), prompt, params)
    log = logged(finish(core))
    monkeypatch.setattr(spans, "_STATES_WINDOW_TOKENS", 40)
    add(core, prompt, params)
    expected = finish(core)
    request = core.input_processor.prepare("test", prompt, params)
    request.restore(log)
    core.add(request)
    assert logged(updates := finish(core)) == logged(expected)
    assert updates[-1].outcome.outputs == expected[-1].outcome.outputs


@pytest.mark.parametrize("kind", ["labels", "choices", "taught spans", "quotes"])
def test_a_starved_request_hands_its_place_back_after_its_slice(models, kind):
    model = models("tiny-llada")
    core = core_on(model, max_batch_size=1, max_tokens_per_batch=600, starvation_seconds=15)
    core.scheduler.max_waiting, core.scheduler._clock = 1, lambda: core.stats().forward_passes / 2
    large = core.input_processor.prepare("large", *work(model, kind), priority=9)
    large.starved = True
    core.add(large)
    updates = step(core)
    urgent = add(core, [1], greedy(), priority=0)
    while urgent.started_at is None:
        updates += core.step()
    assert core.stats().forward_passes == 3  # its slice of a second, and the urgent one's first
    assert [update.evicted for update in updates if update.request is large][-1]
    assert logged(update for update in updates if update.request is large)


@pytest.mark.parametrize(("name", "budget"), [("tiny-diffusion-gemma", 200), ("bd3lm", 600)])
def test_rounds_and_logs_change_no_answer_while_passes_overlap_and_give_way(models, name, budget):
    model, chance = models(name), random.Random(0)
    work = {
        "labels": SamplingParams(one_of=LABELS, probabilities=True, n=3, seed=1, temperature=1),
        "questions": SamplingParams(questions=choices(5) | FEATURES),
        "form": SamplingParams(form="[[a: 3]] and [[b: x|y]]", n=2, seed=1),
    } | ({"score": ScoreParams(continuation="12 9", samples=4)} if model.noise.has_mask else {})
    limits = {"max_batch_size": 2, "max_tokens_per_batch": budget, "max_tokens_per_pass": 32}
    core = core_on(model, starvation_seconds=15, **limits)
    core._runner.executor.is_async = True
    core.scheduler._clock = lambda: core.stats().forward_passes / 2
    prompt, history, outputs = "copy 12 sort 9 " * 3, {key: [] for key in work}, {}

    def submit(key):
        request = core.input_processor.prepare(key, prompt, work[key], priority=len(key))
        request.restore(logged(history[key]))
        core.add(request)

    for key in work:
        submit(key)
    while core.has_work:
        updates = core.step()
        updates += core.evict([r for r in core.scheduler.running if chance.random() < 0.4])
        for update in updates:
            history[key := update.request.request_id].append(update)
            if update.evicted:
                submit(key)
            elif update.outcome:
                outputs[key] = update.outcome.outputs
    assert sum(update.evicted for each in history.values() for update in each) > 3
    expected = run(core_on(model), [prompt] * len(work), list(work.values()))
    for key, output in zip(work, expected, strict=True):
        assert list(map(asdict, outputs[key])) == rounded(list(map(asdict, output.outputs)))
    check_nothing_is_held(core)
