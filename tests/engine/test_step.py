"""Pinned positions, and what happens beside a pass on a device that works by itself."""

import gc
import sys
from types import SimpleNamespace

import pytest
import torch

from dfastllm import DFastLLMConfig, DFastLLMEngine, ValidationError
from dfastllm.engine import limits
from dfastllm.engine.decoding import schedules
from dfastllm.engine.decoding.detokenizer import Detokenizer
from tests.support.cores import add, check_nothing_is_held, core_on, params_for, run, tokens_of
from tests.support.tiny import LLADA, TRAINED, chat, greedy, slow


def finish(core):
    updates = []
    while core.has_work:
        updates += core.step()
    return updates


@pytest.mark.parametrize("name", TRAINED)
@pytest.mark.parametrize("mode", ["standard", "fast", "streaming"])
def test_the_open_positions_between_pinned_ones_are_filled(models, name, mode):
    core, form = core_on(models(name)), '{"name": "___", "age": __}'
    encode = core.model.tokenizer.encode
    pinned = {offset: encode(letter)[0] for offset, letter in enumerate(form) if letter != "_"}
    params = greedy(mode=mode, max_tokens=len(form), block_length=TRAINED[name], logprobs=0)
    add(core, chat("json bob 42"), params, pinned=pinned, stream=True)
    updates = finish(core)
    [choice] = updates[-1].outcome.outputs
    assert choice.text == '{"name": "bob", "age": 42}'
    assert "".join(delta.new_text for u in updates for delta in u.deltas) == choice.text
    written = [commit.offset for u in updates for record in u.records for commit in record.commits]
    assert sorted(written) == [10, 11, 12, 23, 24]
    assert len(updates) <= 5, "pinned text costs no pass"


@pytest.mark.parametrize("name", ["causal", "shifted", "bd3lm", "LLaDA2.1"])
def test_pinned_text_is_cached_like_any_other_and_survives_a_restore(models, name):
    pinned = {offset: offset for offset in (*range(3), *range(5, 26), 29)}
    params, answers = params_for(name, max_tokens=30), []
    for cache in ("none", None):
        core = core_on(models(name))
        request = add(core, [7] * 8, params.replace(cache=cache), pinned=pinned)
        updates = finish(core)
        answers += tokens_of([updates[-1].outcome])
    for cut in range(1, len(updates)):
        request.restore([record for update in updates[:cut] for record in update.records])
        core.add(request)
        answers += tokens_of([finish(core)[-1].outcome])
    assert answers == answers[:1] * len(answers)
    assert {offset: answers[0][offset] for offset in pinned} == pinned


def test_an_answer_needs_an_open_position(models):
    with pytest.raises(ValidationError, match="leaves no blank"):
        add(core_on(models("causal")), [1], greedy(max_tokens=1), pinned={0: 5})


@pytest.mark.parametrize("mode", ["standard", "streaming"])
def test_an_error_in_one_requests_schedule_fails_only_that_request(models, monkeypatch, mode):
    monkeypatch.setattr(schedules, "even", lambda *_: 1 / 0)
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


def test_an_error_that_shows_only_when_the_device_is_awaited_is_retried(models):
    core, prompts = overlapping(models("causal"), []), [[1], [2]]
    launch, failures = core._runner.executor.launch, [lambda: 1 / 0]

    def launch_and_fail_once(batch):
        wait = launch(batch)
        return failures.pop() if failures and core.stats().forward_passes == 3 else wait

    core._runner.executor.launch = launch_and_fail_once
    expected = run(core_on(models("causal")), prompts, greedy(ignore_eos=True))
    assert tokens_of(run(core, prompts, greedy(ignore_eos=True))) == tokens_of(expected)
    assert not failures


@pytest.mark.parametrize(
    ("device", "given", "batch_size", "tokens"),
    [
        ("cuda", {}, 256, 100_000),
        ("cuda", {"max_batch_size": 32}, 32, 32 * 512),
        ("cpu", {}, 32, 32 * 512),
    ],
)
def test_a_gpus_default_batch_is_256_within_what_fits(
    llada, monkeypatch, device, given, batch_size, tokens
):
    model = SimpleNamespace(
        device=torch.device(device),
        module=llada._core.model.module,
        dtype=torch.bfloat16,
        context_length=512,
    )
    monkeypatch.setattr(limits, "tokens_that_fit", lambda *_: 100_000)
    resolved = limits.resolve_limits(model, DFastLLMConfig.load(model="m", **given))
    assert (resolved.batch_size, resolved.cache_tokens) == (batch_size, tokens)


def test_the_library_leaves_the_interpreters_settings_alone():
    def interpreter():
        return gc.get_threshold(), gc.get_freeze_count(), gc.isenabled(), sys.getswitchinterval()

    before = interpreter()
    with DFastLLMEngine(DFastLLMConfig(model=LLADA, dtype="float32", threads=1)) as engine:
        engine.generate("a")
        assert interpreter() == before
