"""Layers with a sliding window free the slots behind it, and no answer changes."""

from dataclasses import replace
from random import Random

import pytest
import torch
from hypothesis import strategies as st

from dfastllm import SamplingParams, ValidationError
from dfastllm.api.defaults import OpenLength
from dfastllm.engine.kernels import varlen
from dfastllm.engine.kernels.attention import PlainAttention
from dfastllm.engine.kernels.batched import BatchedAttention
from dfastllm.engine.models.catalog import FAMILIES
from dfastllm.engine.models.detection import base_config
from dfastllm.engine.models.model import build_module
from tests.support.cores import PLAIN, add, check_nothing_is_held, core_on, finish, run, step
from tests.support.full_size import GEMMA
from tests.support.ranks import split_engine
from tests.support.short_forms import for_examples
from tests.support.varlen import documented_varlen

NAME = "tiny-diffusion-gemma"  # its window is 24 tokens, and its canvas 16
TEXT = Random(0).choices(range(8, 90), k=400)
KINDS = [
    {"max_tokens": 5},
    {"max_tokens": 50},
    {"max_tokens": 40, "n": 2, "mode": "standard"},
    {"max_tokens": 20, "block_length": 4},
    {"max_tokens": 8, "cache": "none"},
    {"max_tokens": 20, "regex": "[a-z]{18}"},
    {"one_of": ["123", "124", "9"], "probabilities": True},
    {"form": "a: [[a: 3]] and then, after more than a window: [[b: 3]]"},
]


def params(**fields):
    is_text = not fields.keys() & {"regex", "one_of", "form"}
    return SamplingParams(
        seed=1, **({"steps_per_block": 2, "ignore_eos": True} if is_text else {}) | fields
    )


def freeing_nothing(model):
    vars(model := replace(model))["window"] = None
    return model


def assert_same(actual, expected):
    for output, other in zip(actual, expected, strict=True):
        for choice, wanted in zip(output.outputs, other.outputs, strict=True):
            assert choice.token_ids == wanted.token_ids
            assert choice.cumulative_logprob == pytest.approx(wanted.cumulative_logprob, abs=1e-3)


@torch.inference_mode()
def poisoned(core):
    """Put NaN in each window slot until it is first written, and whenever it is taken back."""
    pool, windows = core._runner.executor.pool, core._cache.window_slots
    layers, forget = [pool[n] for n in (*core.model.window.layers, -1)], windows.forget

    @torch.inference_mode()
    def poison_and_forget(slots):
        lent = windows.of(slots)
        for layer in layers:
            layer[lent[lent >= 0]] = torch.nan
        forget(slots)

    for layer in pool:
        layer.fill_(torch.nan)
    windows.forget = poison_and_forget
    return core


REQUESTS = st.fixed_dictionaries(
    {
        "shared": st.sampled_from([0, 20, 100, 150]),
        "own": st.sampled_from([1, 9, 70]),
        "priority": st.integers(4, 6),
        "delay": st.sampled_from([0, 0, 1, 3, 12]),
        "kind": st.sampled_from(KINDS),
    }
)


@for_examples(
    9,
    25,
    requests=st.lists(REQUESTS, min_size=2, max_size=5),
    budget=st.sampled_from([72, 120, 200]),
    cap=st.sampled_from([20, 64, 2048]),
    frees_at_once=st.booleans(),
    is_async=st.booleans(),
)
def test_no_token_changes_no_freed_slot_is_read_and_nothing_leaks(
    models, requests, budget, cap, frees_at_once, is_async
):
    core = poisoned(core_on(models(NAME), max_tokens_per_batch=budget, max_tokens_per_pass=cap))
    core._runner.executor.is_async = is_async
    core._cache._expected_tokens = 1  # so that it admits too many
    windows, submitted, outcomes = core._cache.window_slots, [], {}

    def advance():
        outcomes.update({update.request: update.outcome for update in step(core)})
        assert core.stats().tokens_in_use <= budget
        if frees_at_once:
            windows.forget(windows._borrowers[windows._spare(budget)])

    for number, each in enumerate(requests):
        prompt = TEXT[: each["shared"]] + TEXT[200 + number :][: each["own"]]
        try:
            submitted.append(add(core, prompt, params(**each["kind"]), priority=each["priority"]))
        except ValidationError:
            continue
        for _ in range(each["delay"]):
            advance()
    for _ in range(1000):
        if core.has_work:
            advance()
    assert not core.has_work
    plain = core_on(freeing_nothing(models(NAME)), **PLAIN)
    expected = run(plain, [r.prompt for r in submitted], [r.spec.params for r in submitted])
    assert_same(map(outcomes.get, submitted), expected)
    assert len(windows._spare(budget)) == budget
    check_nothing_is_held(core)


@pytest.mark.parametrize("backend", [PlainAttention, BatchedAttention, varlen.VarlenAttention])
def test_each_backend_answers_requests_that_are_longer_than_the_budget(
    models, monkeypatch, backend
):
    monkeypatch.setattr(varlen, "varlen_attn", documented_varlen)
    check_long_requests(replace(models(NAME), attention=backend), models(NAME))


def test_so_does_a_split_model(models):
    with split_engine(NAME) as engine:
        check_long_requests(engine._core.model, models(NAME))


def check_long_requests(model, whole):
    prompts, each = [TEXT[:150], TEXT[:100] + TEXT[200:240]], params(max_tokens=36)
    core = poisoned(core_on(model, max_tokens_per_batch=120))
    assert_same(run(core, prompts, each), run(core_on(freeing_nothing(whole)), prompts, each))
    assert core.stats().tokens_reused == 100


def test_long_requests_take_a_quarter_of_the_room(models):
    def num_running(model):
        core = core_on(model, max_tokens_per_batch=512)
        for row in range(12):
            add(core, [row] * 240, params(max_tokens=16))
        core.step()
        running = core.stats().requests_running
        assert not any(update.evicted for update in finish(core))
        return running

    assert (num_running(freeing_nothing(models(NAME))), num_running(models(NAME))) == (2, 8)


@pytest.mark.parametrize("is_async", [False, True])
def test_when_window_slots_run_out_a_request_gives_way_and_goes_on_later(models, is_async):
    core = poisoned(core_on(models(NAME), max_tokens_per_batch=140, max_tokens_per_pass=32))
    core._runner.executor.is_async, core._cache._expected_tokens = is_async, 1
    prompts, each = [[row] * 3 for row in range(8, 12)], params(max_tokens=96)
    requests = [add(core, prompt, each) for prompt in prompts]
    updates = finish(core)
    assert any(update.evicted for update in updates)
    outcomes = {update.request: update.outcome for update in updates}
    expected = run(core_on(freeing_nothing(models(NAME))), prompts, each)
    assert_same(map(outcomes.get, requests), expected)
    check_nothing_is_held(core)


def test_a_prefix_is_reused_only_while_its_window_is_here(models):
    core, each = poisoned(core_on(models(NAME), max_tokens_per_batch=128)), params(max_tokens=4)
    prompts = [TEXT[:100], TEXT[:40] + TEXT[200:210], TEXT[300:], TEXT[:60] + TEXT[220:230]]
    outputs = [run(core, [prompt], each)[0] for prompt in prompts]
    assert [output.metrics.cached_tokens for output in outputs] == [0, 40, 0, 0]
    assert_same(outputs, run(core_on(freeing_nothing(models(NAME)), **PLAIN), prompts, each))


@pytest.mark.parametrize(("budget", "n", "most"), [(64, 1, 240), (48, 1, 32), (100, 2, 32)])
def test_an_open_length_takes_all_the_room_and_no_more(models, budget, n, most):
    core = core_on(models(NAME), max_tokens_per_batch=budget)
    request = add(core, TEXT[:16], params(n=n, mode="standard"), open_length=OpenLength(400))
    assert len(finish(core)[-1].outcome.outputs[0].token_ids) == most
    with pytest.raises(ValidationError, match="a batch holds"):
        add(core, TEXT[:16], request.spec.params.replace(max_tokens=most + 1))


def test_at_full_size_a_long_request_holds_a_third_of_the_memory(models):
    family, meta = FAMILIES["diffusion-gemma"], torch.device("meta")
    module = build_module(family, base_config(family, GEMMA), meta, torch.bfloat16)
    model = replace(models(NAME), module=module, context_length=2**15)

    def megabytes(model, prompt_tokens):
        core = core_on(model, max_tokens_per_batch=2**15)
        request = add(core, [8] * prompt_tokens, SamplingParams(max_tokens=512, mode="standard"))
        return round(sum(layer.nbytes for layer in model.new_pool(request.token_count())) / 1e6)

    lengths = (512, 3584, 7680, 32256)
    assert [megabytes(freeing_nothing(model), n) for n in lengths] == [236, 946, 1892, 7567]
    assert [megabytes(model, n) for n in lengths] == [299, 449, 599, 2395]
