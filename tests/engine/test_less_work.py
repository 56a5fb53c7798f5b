"""Prefix reuse, shared first passes, capped passes and speculation never change an answer."""

import gc
from dataclasses import replace

import pytest
import torch
from hypothesis import strategies as st

from dfastllm import GenerationError
from dfastllm.api.scores import ScoreParams
from dfastllm.broker import wire
from dfastllm_worker.attempt import Attempt
from tests.engine.test_defaults import attempt_at
from tests.support.cores import (
    PLAIN,
    PREAMBLE,
    add,
    check_nothing_is_held,
    core_on,
    finish,
    params_for,
    run,
    tokens_of,
)
from tests.support.short_forms import for_examples, long
from tests.support.tiny import TASKS, TRAINED, chat, greedy, slow


@pytest.mark.parametrize("name", ["causal", "shifted", "bd3lm", "LLaDA2.1"])
def test_a_shared_preamble_is_computed_once(models, name):
    prompts = [PREAMBLE + [row] * 8 for row in range(6)]
    plain, reusing = core_on(models(name), **PLAIN), core_on(models(name))
    expected = tokens_of(run(plain, prompts, params_for(name)))
    assert tokens_of(run(reusing, prompts, params_for(name))) == expected
    assert (reusing.stats().tokens_reused, plain.stats().tokens_reused) == (5 * 96, 0)
    assert plain.stats().tokens_fed - reusing.stats().tokens_fed == 5 * 96

    assert tokens_of(run(reusing, [[*PREAMBLE, *[0] * 8]], params_for(name))) == expected[:1]
    assert reusing.stats().tokens_reused >= 6 * 96, "a finished prompt is still there"


def test_an_urgent_request_does_not_wait_for_a_background_prompt(models):
    core = core_on(models("causal"), max_tokens_per_pass=32)
    background = add(core, PREAMBLE + [1] * 140, greedy(), priority=9)
    core.step()
    urgent = add(core, PREAMBLE[:70], greedy(), priority=0)
    for _ in range(4):
        core.step()
    assert urgent.choices[0].passes > background.choices[0].passes == 0


def test_full_attention_reuses_no_prefix(models):
    core = core_on(models("tiny-llada"))
    run(core, [[*PREAMBLE, 1], [*PREAMBLE, 2]], greedy())
    assert core.stats().tokens_reused == 0


def test_a_prompt_that_gave_nan_is_not_shared(models):
    model, prompts = models("causal"), [[*PREAMBLE, 94], [*PREAMBLE, 1]]
    embeddings = model.module.model.embed_tokens.weight
    sound, embeddings[94] = embeddings[94].clone(), torch.nan
    bad, good = run(core_on(model), prompts, greedy())
    embeddings[94] = sound
    assert isinstance(bad, GenerationError)
    assert tokens_of([good]) == tokens_of(run(core_on(model), prompts[1:], greedy()))


@pytest.mark.parametrize("name", ["tiny-llada", "tiny-dream", "causal", "bd3lm"])
def test_the_choices_of_a_request_share_its_first_pass(models, name):
    params, fed = params_for(name, temperature=1.5, seed=1, n=4), []
    for each in (params, params.replace(n=1)):
        core = core_on(models(name))
        add(core, PREAMBLE[:20], each)
        core.step()
        fed.append(core.stats().tokens_fed)
    assert fed[0] == fed[1]


@pytest.mark.parametrize("name", ["tiny-dream", "causal", "shifted", "bd3lm", "LLaDA2.1"])
@for_examples(
    4,
    12,
    requests=st.lists(
        st.tuples(
            st.integers(0, 96),
            st.integers(1, 9),
            st.integers(1, 2),
            st.sampled_from(["standard", "fast", "turbo", "streaming"]),
        ),
        min_size=1,
        max_size=6,
    ),
    pool=st.integers(260, 600),
    cap=st.sampled_from([1, 24, 100, 2048]),
    depth=st.sampled_from([0, 3]),
)
def test_no_shortcut_changes_a_token(models, name, requests, pool, cap, depth):
    prompts = [PREAMBLE[:shared] + [own] * own for shared, own, _, _ in requests]
    params = [
        params_for(name, max_tokens=11, temperature=(n - 1) * 0.8, seed=5, n=n, mode=mode)
        for _, _, n, mode in requests
    ]
    limits = {"max_tokens_per_batch": pool, "max_tokens_per_pass": cap}
    thrifty = core_on(models(name), max_batch_size=3, speculative_depth=depth, **limits)
    expected = run(core_on(models(name), **PLAIN), prompts, params)
    assert tokens_of(run(thrifty, prompts, params)) == tokens_of(expected)
    check_nothing_is_held(thrifty)


@pytest.mark.parametrize(("name", "most_fed"), [("causal", 64), ("tiny-llada", 16 + 96 + 4)])
def test_a_live_stream_keeps_its_pace_beside_long_prompts(models, name, most_fed):
    core = core_on(models(name), max_tokens_per_pass=64, prefix_reuse=False)
    live = add(core, [1] * 4, params_for(name, max_tokens=12, mode="standard"), priority=0)
    core.step()
    long = [add(core, PREAMBLE, params_for(name, max_tokens=4)) for _ in range(4)]
    for step in range(2, 13):
        before = core.stats().tokens_fed
        core.step()
        assert live.choices[0].passes == step
        assert core.stats().tokens_fed - before <= most_fed
    assert all(request.choices[0].passes for request in long)


@pytest.mark.parametrize("name", TRAINED)
@pytest.mark.parametrize("stride", [103, long(13)])
def test_speculation_gives_the_same_answers_in_fewer_passes(models, name, stride):
    prompts = [chat(task["prompt"]) for task in TASKS[::stride]]
    params = greedy(mode="standard", max_tokens=48, block_length=TRAINED[name], logprobs=0)
    plain, drafted = (
        run(core_on(models(name), speculative_depth=depth, max_batch_size=2), prompts, params)
        for depth in (0, 8)
    )
    assert tokens_of(drafted) == tokens_of(plain)
    actual, expected = (
        [o.outputs[0].cumulative_logprob for o in each] for each in (drafted, plain)
    )
    assert actual == pytest.approx(expected, abs=1e-3)
    passes = [sum(each.metrics.forward_passes for each in outputs) for outputs in (drafted, plain)]
    assert passes[0] <= passes[1] * (0.6 if name == "tiny-llada" else 0.9)


def test_drafts_take_only_spare_room(models):
    core = core_on(models("tiny-llada"), speculative_depth=8, max_tokens_per_pass=100)
    [output] = run(core, [chat("copy 1234")], slow(48))
    assert output.metrics.forward_passes == 48


def test_finished_requests_leave_no_objects_behind(models):
    core, counts = core_on(models("causal")), []
    for start in range(0, 900, 300):
        prompts = [[row % 90, row // 90, 5] for row in range(start, start + 300)]
        run(core, prompts, greedy(max_tokens=2))
        gc.collect()
        counts.append(len(gc.get_objects()))
    assert counts[2] - counts[1] < 100


def test_only_requests_with_the_same_salt_share_a_prefix(models):
    core, reused = core_on(models("causal")), []
    for salt in ("a", "b", None, "a"):
        run(core, [PREAMBLE], params_for("causal", max_tokens=1, cache_salt=salt))
        reused.append(core.stats().tokens_reused)
    assert reused == [0, 0, 0, len(PREAMBLE) - 1]


def test_a_score_takes_a_salt_too(models):
    core, reused = core_on(models("causal")), []
    for salt in ("a", "b", None, "a"):
        run(core, [PREAMBLE], ScoreParams(continuation=[1, 2], cache_salt=salt))
        reused.append(core.stats().tokens_reused)
    assert reused == [0, 0, 0, len(PREAMBLE) - 1]


def test_cached_tokens_are_those_that_a_request_did_not_compute(models):
    core, params = core_on(models("causal")), params_for("causal", max_tokens=4)
    preempted = add(core, [*PREAMBLE, 1], params)
    core.step()
    core.evict([preempted])
    core.add(preempted)
    outcome = finish(core)[-1].outcome
    assert (core.stats().tokens_reused, outcome.metrics.cached_tokens) == (len(PREAMBLE), 0)

    outputs = run(core, [[*PREAMBLE, 2], [*PREAMBLE[:40], 95], [95, 95]], params)
    assert [output.metrics.cached_tokens for output in outputs] == [len(PREAMBLE), 40, 0]


def test_a_later_attempt_does_not_count_the_first_ones_work_as_cached(models):
    core, cached = core_on(models("causal")), []
    message = wire.RequestMessage(PREAMBLE, params_for("causal", max_tokens=1))
    claim = attempt_at(core, message.encode()).claim
    for number in (1, 2, 1):
        attempt = Attempt(replace(claim, attempts=number))
        attempt.read(can_chat=False)
        attempt.prepare(core)
        core.add(attempt.request)
        cached.append(finish(core)[-1].outcome.metrics.cached_tokens)
    assert cached == [0, 0, len(PREAMBLE) - 1]
