"""The step: its limits, and what happens beside a pass on a device that works by itself."""

import gc
import sys
from random import Random
from types import SimpleNamespace

import pytest
import torch
from hypothesis import strategies as st

from dfastllm import DFastLLMConfig, DFastLLMEngine, SamplingParams
from dfastllm.engine import limits
from dfastllm.engine.decoding import rules
from dfastllm.engine.decoding.text.detokenizer import Detokenizer
from tests.support.cores import add, check_nothing_is_held, core_on, finish, run, step, tokens_of
from tests.support.short_forms import for_examples
from tests.support.tiny import LLADA, chat, greedy, slow


@pytest.mark.parametrize("mode", ["standard", "streaming"])
def test_an_error_in_one_requests_schedule_fails_only_that_request(models, monkeypatch, mode):
    monkeypatch.setattr(rules, "even", lambda *_: 1 / 0)
    params = [greedy(mode=mode, steps=4), greedy()]
    bad, good = run(core_on(models("tiny-llada")), [chat("copy 123")] * 2, params)
    assert ("ZeroDivisionError" in bad.message, good.outputs[0].text) == (True, "123")


def overlapping(model, events, **settings):
    core = core_on(model, **settings)
    executor, launch = core._runner.executor, core._runner.executor.launch

    def launch_and_note(batch):
        events.append("launch")
        wait = launch(batch)
        return lambda: events.append("wait") or wait()

    executor.is_async, executor.launch = True, launch_and_note
    return core


def test_text_and_updates_are_made_while_the_next_pass_runs(models, monkeypatch):
    events, real = [], Detokenizer.add
    monkeypatch.setattr(Detokenizer, "add", lambda *a: events.append("text") or real(*a))
    core = overlapping(models("causal"), events)
    add(core, [1], greedy(max_tokens=3, ignore_eos=True), stream=True)
    assert [len(core.step(lambda _: events.append("deliver"))) for _ in range(3)] == [0, 0, 1]
    beside = ["launch", "text", "deliver", "wait"]
    assert events == ["launch", "wait", *beside, *beside, "text"]
    assert not core.has_work


@pytest.mark.parametrize("depth", [0, 3])
def test_a_stop_string_that_is_found_a_pass_late_changes_nothing(models, depth):
    prompts = [chat(f"copy {n}") for n in (123456, 987654, 5555)]
    params = slow(16, stop=["34", "76"], ignore_eos=False, n=2, block_length=8, logprobs=1)
    late = overlapping(models("tiny-bd3lm"), [], speculative_depth=depth)
    actual = run(late, prompts, params)
    expected = run(core_on(models("tiny-bd3lm"), speculative_depth=depth), prompts, params)
    assert [output.outputs[0].text for output in actual] == ["12", "98", "5555"]
    assert tokens_of(actual) == tokens_of(expected)
    assert [o.metrics.forward_passes for o in actual] == [
        o.metrics.forward_passes for o in expected
    ]
    check_nothing_is_held(late)


@pytest.mark.parametrize("leave", ["abort", "evict"])
def test_a_request_leaves_with_the_tokens_of_its_last_pass(models, leave):
    core = overlapping(models("causal"), [])
    request = add(core, [1], greedy(ignore_eos=True))
    updates = core.step() + core.step() + getattr(core, leave)([request])
    assert sum(len(record.commits) for update in updates for record in update.records) == 2
    assert (updates[-1].is_last, updates[-1].evicted) == (True, leave == "evict")
    assert (core.has_work, core.stats().requests_aborted) == (False, leave == "abort")
    check_nothing_is_held(core)


@pytest.mark.parametrize("name", ["causal", "tiny-diffusion-gemma"])
def test_an_error_that_shows_only_when_the_device_is_awaited_is_retried(models, name):
    core, prompts = overlapping(models(name), []), [chat("sort 918273"), chat("hello")]
    launch, failures = core._runner.executor.launch, [lambda: 1 / 0]

    def launch_and_fail_once(batch):
        wait = launch(batch)
        return failures.pop() if failures and core.stats().forward_passes == 1 else wait

    core._runner.executor.launch = launch_and_fail_once
    params = greedy(ignore_eos=True, **({} if name == "causal" else {"steps_per_block": 2}))
    actual, expected = (run(each, prompts, params) for each in (core, core_on(models(name))))
    assert tokens_of(actual) == tokens_of(expected)
    assert [each.outputs[0].cumulative_logprob for each in actual] == pytest.approx(
        [each.outputs[0].cumulative_logprob for each in expected], abs=1e-3
    )
    assert not failures


def test_rows_that_a_pass_leaves_out_are_launched_before_it_is_awaited(models):
    core = overlapping(models("causal"), events := [], max_tokens_per_pass=16)
    run(core, [[row] * 8 for row in range(8)], greedy(max_tokens=1))
    assert events == ["launch", *["launch", "wait"] * 3, "wait"]


@pytest.mark.parametrize(
    ("first", "size", "priority", "prompts"),
    [
        pytest.param(greedy(max_tokens=1), 7, 5, [[2] * 7] * 2, id="it would be under half full"),
        pytest.param(greedy(max_tokens=1), 16, 0, [[2] * 16], id="an urgent row is in flight"),
        pytest.param(
            greedy(ignore_eos=True), 1, 5, [[n] * 15 for n in range(4)], id="so is a stream"
        ),
    ],
)
def test_no_pass_is_launched_ahead_if(models, first, size, priority, prompts):
    core = overlapping(models("causal"), events := [], max_tokens_per_pass=16)
    add(core, [1] * size, first, priority=priority)
    if first.max_tokens > 1:
        core.step()
    for prompt in prompts:
        add(core, prompt, greedy(max_tokens=1))
    events.clear()
    core.step()
    assert events == ["launch", "wait"]


@pytest.mark.parametrize("leave", ["abort", "evict"])
def test_a_pass_gives_nothing_to_a_request_that_takes_the_place_of_one_in_it(models, leave):
    core = overlapping(models("causal"), [], max_tokens_per_pass=16)
    *_, last = (add(core, [row] * 8, greedy(ignore_eos=True)) for row in range(4))
    core.step()
    assert core._runner.table.is_in_flight[last.choices[0].row]
    getattr(core, leave)([last])
    late = add(core, [5] * 8, params := greedy(ignore_eos=True))
    [outcome] = [each.outcome for each in finish(core) if each.request is late and each.outcome]
    assert tokens_of([outcome]) == tokens_of(run(core_on(models("causal")), [[5] * 8], params))
    check_nothing_is_held(core)


ROWS = st.fixed_dictionaries(
    {
        "length": st.sampled_from([3, 12, 30, 80]),
        "priority": st.sampled_from([5, 5, 5, 4]),
        "delay": st.sampled_from([0, 0, 0, 2]),
        "leave": st.sampled_from([None, None, "evict", "abort"]),
        "fields": st.sampled_from(
            [{}, {"n": 2}, {"stop": ["a", "1"]}, {"one_of": ["ab", "ac", "d"]}, {"regex": "[a-z]+"}]
        ),
    }
)


@pytest.mark.parametrize("name", ["tiny-diffusion-gemma", "bd3lm", "tiny-llada"])
@for_examples(
    3, 8, rows=st.lists(ROWS, min_size=5, max_size=8), random=st.integers(0, 999).map(Random)
)
def test_passes_launched_ahead_change_no_answer_whatever_leaves_or_fails(
    models, name, rows, random
):
    limits = {"max_batch_size": 4, "max_tokens_per_batch": 300, "max_tokens_per_pass": 16}
    core = overlapping(models(name), [], **limits)
    launch, requests, aborted, outcomes = core._runner.executor.launch, [], set(), {}

    def plan_and_pick_a_fault(current, plan_ahead=core._runner.plan_ahead):
        """Only a pass that is launched ahead fails, so no request is ever to blame."""
        if plan := plan_ahead(current):
            faults.append(random.choice(["early", "late", *[None] * 6]))
        return plan

    def launch_or_fail(batch):
        fault = faults.pop() if faults else None
        if fault == "early":
            raise torch.OutOfMemoryError
        wait = launch(batch)
        return (lambda: 1 / 0) if fault else wait

    def note(updates):
        outcomes.update({update.request: update.outcome for update in updates if update.outcome})

    core._runner.executor.launch, faults = launch_or_fail, []
    core._runner.plan_ahead = plan_and_pick_a_fault
    for number, row in enumerate(rows):
        pace = {"steps_per_block": 2, "block_length": 8} if "one_of" not in row["fields"] else {}
        params = SamplingParams(max_tokens=16, seed=number, mode="standard", **pace | row["fields"])
        prompt = [9] * (row["length"] - 1) + [10 + number]
        requests.append(add(core, prompt, params, priority=row["priority"]))
        for _ in range(row["delay"]):
            note(step(core))
    for request, row in zip(requests, rows, strict=True):
        note(step(core))
        aborted |= {request} if row["leave"] == "abort" else set()
        note(updates := getattr(core, row["leave"])([request]) if row["leave"] else [])
        for update in updates:
            if update.evicted:
                core.add(update.request)
    note(finish(core))
    check_nothing_is_held(core)
    assert not core._runner.table.is_in_flight.any()
    prompts, params = [r.prompt for r in requests], [r.spec.params for r in requests]
    expected = run(core_on(models(name)), prompts, params)
    for request, output in zip(requests, expected, strict=True):
        for own, whole in zip(tokens_of([outcomes[request]]), tokens_of([output]), strict=True):
            assert own == (whole[: len(own)] if request in aborted else whole)


@pytest.mark.parametrize(
    ("device", "given", "batch_size", "tokens"),
    [
        ("cuda", {}, 256, 98_304),
        ("cuda", {"max_batch_size": 32}, 32, 32 * 512),
        ("cpu", {}, 32, 32 * 512),
    ],
)
def test_a_gpus_default_batch_is_256_within_what_fits(device, given, batch_size, tokens):
    model = SimpleNamespace(
        device=torch.device(device), context_length=512, slots_that_fit=lambda: 100_000
    )
    model.family = SimpleNamespace(encoder=False)
    model.module = SimpleNamespace(config=SimpleNamespace(hidden_size=64))
    resolved = limits.resolve_limits(model, DFastLLMConfig.load(model="m", **given))
    assert (resolved.batch_size, resolved.cache_tokens) == (batch_size, tokens)


def test_the_library_leaves_the_interpreters_settings_alone():
    def interpreter():
        return gc.get_threshold(), gc.get_freeze_count(), gc.isenabled(), sys.getswitchinterval()

    before = interpreter()
    with DFastLLMEngine(DFastLLMConfig(model=LLADA, dtype="float32", threads=1)) as engine:
        engine.generate("a")
        assert interpreter() == before
