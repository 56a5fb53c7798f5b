import json
from dataclasses import replace
from functools import cache
from itertools import count

import numpy as np
import pytest
import torch
from transformers import DiffusionGemmaForBlockDiffusion
from transformers.models.diffusion_gemma import generation_diffusion_gemma as makers

from dfastllm import DFastLLMConfig, DFastLLMEngine, ModelLoadError, SamplingParams, ValidationError
from dfastllm.api.chunks import OPEN_MARK
from dfastllm.engine.kernels.attention import CAUSAL_ROLE
from dfastllm.engine.kernels.fused_layers import FusedBody
from dfastllm.engine.kernels.sampling import draw, noise, random_key, seed_for_prompt
from dfastllm.engine.models.diffusion_gemma import DiffusionGemmaBody
from dfastllm.engine.models.loader import load_model
from dfastllm.engine.runner.forward_batch import HeadName
from tests.support.checkpoints import copy_checkpoint
from tests.support.cores import (
    add,
    check_nothing_is_held,
    core_on,
    finish,
    run,
    step_twice_on_the_recorded_canvas,
    tokens_of,
)
from tests.support.grammars import GRAMMARS, is_valid, record
from tests.support.short_forms import long
from tests.support.tiny import FIXTURES, TASKS, chat, greedy, reference

NAME = "tiny-diffusion-gemma"
KNOWN = [task for task in TASKS if task["task"] in ("copy", "reverse", "json")]
LONG = "copy 1234567890123456789012345"  # a prompt longer than the window
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}


@pytest.fixture
def gemma(engines):
    return engines(NAME)


@pytest.fixture
def core(models):
    return core_on(models(NAME))


@pytest.mark.parametrize("entry", reference(NAME)["forward"], ids=lambda entry: entry["name"])
@pytest.mark.parametrize("is_fused", [True, False])
def test_the_logits_of_a_first_and_a_self_conditioned_pass_match(
    models, monkeypatch, entry, is_fused
):
    model = models(NAME)
    assert isinstance(model.body, FusedBody)
    model = model if is_fused else replace(model, body=DiffusionGemmaBody(model.module))
    check_two_passes(core_on(model), monkeypatch, entry)


def check_two_passes(core, monkeypatch, entry):
    seen, real = [], type(core.model).logits
    monkeypatch.setattr(
        type(core.model), "logits", lambda *a: seen.append(real(*a)) or seen[-1].clone()
    )
    step_twice_on_the_recorded_canvas(core, entry)
    for logits, name in zip(seen, ("first", "second"), strict=True):
        expected = torch.tensor(entry["logits"][name])
        torch.testing.assert_close(logits[entry["positions"]], expected, atol=1e-4, rtol=0)


@cache
def load_stock():
    return DiffusionGemmaForBlockDiffusion.from_pretrained(FIXTURES / NAME, dtype=torch.float32)


@pytest.mark.parametrize(
    ("text", "seed", "most_steps"),
    [
        ("json alice 42", 0, False),
        (LONG, 1, False),
        ("hello", 0, True),
        long("what is " * 5, 2, True),
    ],
)
def test_with_the_same_draws_the_tokens_are_those_of_transformers(
    gemma, monkeypatch, text, seed, most_steps
):
    counts = check_against_transformers(gemma, monkeypatch, text, seed)
    assert not most_steps or 48 in counts


def check_against_transformers(gemma, monkeypatch, text, seed):
    """Return the steps of each block."""
    stock = load_stock()
    params = SamplingParams(mode="standard", max_tokens=48, seed=seed, ignore_eos=True, logprobs=0)
    output, canvases, steps = gemma.generate(chat(text), params), count(), []
    key = random_key(seed_for_prompt(seed, output.prompt_token_ids), 0)

    def begin(*arguments, real=stock._prepare_denoiser_inputs, **options):
        steps.append([next(canvases) * 16, 0])
        return real(*arguments, **options)

    def step():
        return (steps[-1][0] << 32) + steps[-1][1]

    def multinomial(probs, num_samples):
        keys = torch.from_numpy(random_key(key, step()) ^ (steps[-1][0] + np.arange(16)))
        steps[-1][1] += 1
        return draw(probs.log(), keys)[:, None]

    monkeypatch.setattr(stock, "_prepare_denoiser_inputs", begin)
    monkeypatch.setattr(torch, "multinomial", multinomial)
    monkeypatch.setattr(
        makers.EntropyBoundSampler,
        "initialize_canvas",
        lambda *_, **__: torch.from_numpy(noise(key, step(), 16, 112)).long()[None],
    )
    monkeypatch.setattr(stock.generation_config, "eos_token_id", None)
    expected = stock.generate(torch.tensor([output.prompt_token_ids]), max_new_tokens=48).sequences
    assert output.outputs[0].token_ids == expected[0, -48:].tolist()
    counts = [taken for _, taken in steps]
    assert [entry.step for entry in output.outputs[0].logprobs[::16]] == np.cumsum(counts).tolist()
    return counts


def test_the_default_mode_is_right_alone_and_in_a_mixed_batch(gemma):
    prompts, params = (
        [chat(task["prompt"]) for task in KNOWN],
        SamplingParams(max_tokens=48, seed=0),
    )
    others = [
        greedy(regex="[0-9]+"),
        greedy(one_of=["1", "2"]),
        params.replace(mode="standard", n=2),
    ]
    outputs = gemma.generate_batch(prompts + prompts[:3], [params] * len(prompts) + others)
    choices = [output.outputs[0] for output in outputs]
    assert sum(
        c.text == task["answer"] for c, task in zip(choices, KNOWN, strict=False)
    ) >= 0.95 * len(KNOWN)
    assert {choice.reasoning for choice in choices} == {None} and choices[-1].text == KNOWN[2][
        "answer"
    ]
    assert tokens_of([gemma.generate(p, params) for p in prompts[:9]]) == tokens_of(outputs[:9])


def test_a_short_answer_narrows_the_canvas_and_the_empty_thought_is_free(core):
    [output] = run(core, [chat("copy 123")], greedy(max_tokens=4))
    assert (output.outputs[0].text, output.outputs[0].finish_reason) == ("123", "stop")
    assert (
        core.stats().tokens_fed == len(output.prompt_token_ids) + 8 * output.metrics.forward_passes
    )


def test_seeds_choices_stops_and_penalties(gemma):
    params = SamplingParams(max_tokens=16, seed=1, n=4, ignore_eos=True, steps_per_block=4)
    first, again, other = gemma.generate_batch(
        [chat("hello")] * 3, [params, params, params.replace(seed=2)]
    )
    assert tokens_of([first]) == tokens_of([again]) != tokens_of([other])
    assert len({tuple(ids) for ids in tokens_of([first])}) > 1 and first.metrics.forward_passes <= 8
    assert gemma.generate(chat("copy 12345"), greedy(stop="4")).outputs[0].text == "123"
    penalised = gemma.generate(chat("hello"), params.replace(repetition_penalty=100))
    assert tokens_of([penalised]) != tokens_of([first])
    unseeded = [gemma.generate(chat("hello"), greedy(steps_per_block=4)) for _ in range(2)]
    assert tokens_of(unseeded[:1]) == tokens_of(unseeded[1:])


@pytest.mark.parametrize("mode", ["standard", "streaming"])
def test_a_stream_shows_a_preview_and_never_the_thought(core, mode):
    add(core, chat("json alice 42"), greedy(max_tokens=48, mode=mode), stream=True)
    deltas = [delta for update in finish(core) for delta in update.deltas]
    assert "".join(delta.new_text for delta in deltas) == '{"name": "alice", "age": 42}'
    assert (
        deltas[0].new_text == ""
        and '"name"' in deltas[0].preview
        and OPEN_MARK in deltas[0].preview
    )
    assert not any("thought" in delta.preview or delta.new_reasoning for delta in deltas)


@pytest.mark.parametrize(
    "fields", [{}, {"mode": "standard"}, {"regex": "[0-9a-z ]{20}"} | THINKING]
)
@pytest.mark.parametrize("stride", [4, long(1)])
def test_a_crash_or_an_eviction_redoes_at_most_one_canvas(core, fields, stride):
    params = SamplingParams(max_tokens=40, seed=3, steps_per_block=3, ignore_eos=True, **fields)
    request = add(core, chat("hello"), params)
    updates = finish(core)
    records = [record for update in updates for record in update.records]
    expected = tokens_of([updates[-1].outcome])
    for cut in range(1, len(records), stride):
        request.restore(records[:cut])
        core.add(request)
        redone = finish(core)
        assert tokens_of([redone[-1].outcome]) == expected and len(redone) <= len(records) - cut + 2
        request.restore(())
        core.add(request)
        for _ in range(cut):
            core.step()
        core.evict([request])
        core.add(request)
        assert tokens_of([finish(core)[-1].outcome]) == expected
    check_nothing_is_held(core)


def test_a_pass_that_fails_in_its_last_tile_gives_the_same_when_it_is_fed_again(core, monkeypatch):
    executor, seen, real = core._runner.executor, [], type(core.model).logits
    executor._heads[HeadName.VOCABULARY]._tile_rows, launch = 8, executor.launch
    add(core, chat("who knows?"), greedy(mode="standard"))
    core.step()  # the next pass is conditioned on this one

    def logits(model, hidden):
        seen.append(hidden)
        if len(seen) == 2:
            raise torch.OutOfMemoryError
        return real(model, hidden)

    def launch_twice(batch):
        with pytest.raises(torch.OutOfMemoryError):
            launch(batch)
        return launch(batch)

    monkeypatch.setattr(type(core.model), "logits", logits)
    executor.launch = launch_twice
    core.step()
    torch.testing.assert_close(seen[2:], seen[:2], atol=0, rtol=0)


def test_a_prefix_is_shared_by_prompts_of_any_length_and_changes_no_token(models):
    prompts = [chat("1" * 80 + "2" * extra) for extra in range(4)]
    params = SamplingParams(max_tokens=20, seed=0, n=2, steps_per_block=3, ignore_eos=True)
    core = core_on(models(NAME), max_tokens_per_pass=40)
    for layer in core._runner.executor.pool:
        layer.fill_(torch.nan)
    plain = run(core_on(models(NAME), prefix_reuse=False), prompts, params.replace(cache="none"))
    assert tokens_of(run(core, prompts, params)) == tokens_of(plain)
    assert core.stats().tokens_reused >= 3 * 80


@pytest.mark.parametrize(
    "fields",
    [
        {"one_of": ["1", "2"]},
        {"one_of": ["1", "2"], "mode": "standard"},
        {"questions": {"a": {"type": "choice", "choices": ["x", "y"]}}},
    ],
)
def test_a_labels_canvas_is_noise_the_end_of_the_turn_and_padding(gemma, monkeypatch, fields):
    core, batches = core_on(model := gemma._core.model), []
    launch = core._runner.executor.launch
    monkeypatch.setattr(core._runner.executor, "launch", lambda b: batches.append(b) or launch(b))
    run(core, [chat("copy 1")], greedy(**fields))
    [batch] = batches
    is_canvas = batch.attention.roles != CAUSAL_ROLE
    before, _, end, *padding = batch.token_ids[is_canvas.argmax() - 1 :].tolist()
    assert [before, end] == [*map(model.tokenizer.find, ["<channel|>", "<turn|>"])]
    assert padding == [model.tokenizer.find("<pad>")] * 14


def test_labels_forms_and_schemas(gemma):
    def ask(text, **fields):
        return gemma.generate(chat(text), greedy(max_tokens=48, **fields)).outputs[0]

    label = ask("reverse 123", one_of=["123", "321", "312"], probabilities=True)
    assert label.text == "321" and min(label.probabilities["321"], label.label_mass) > 0.9
    form = ask("json alice 42", form='{"name": "[[name]]", "age": [[age: 41|42]]}')
    person = record(name={"type": "string"}, age={"type": "integer"})
    for choice in (
        form,
        ask("json alice 42", json_schema=person),
        ask("json alice 42", json_schema=person, **THINKING),
    ):
        assert json.loads(choice.text).keys() == {"name", "age"}
        assert choice.finish_reason == "stop" and "thought" not in choice.text
    assert (
        ask("json alice 42", json_schema=person).text == form.text == '{"name": "alice", "age": 42}'
    )
    assert ask("copy 12", one_of=["12", "21"], **THINKING).text in ("12", "21")
    params = [greedy(max_tokens=56, temperature=1, seed=1, **each) for each in GRAMMARS]
    for grammar, output in zip(
        GRAMMARS, gemma.generate_batch([chat("copy 1")] * len(params), params), strict=True
    ):
        assert output.outputs[0].finish_reason == "length" or is_valid(
            grammar, output.outputs[0].text
        )


@pytest.mark.parametrize(
    "fields",
    [
        {"steps": 8},
        {"remasking": "random"},
        {"confidence_threshold": 0.5},
        {"max_parallel_tokens": 2},
        {"edit_threshold": 0.5},
        {"lookahead": 4},
        {"suffix": "a"},
        {"block_length": 32},
        {"form": "[[a]]"} | THINKING,
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_what_cannot_apply_is_refused_by_name(gemma, fields):
    with pytest.raises(ValidationError, match=f"^{next(iter(fields))} "):
        gemma.generate(chat("a"), greedy(**fields))


def test_scores_and_drafts_are_refused(gemma):
    with pytest.raises(ValidationError, match="cannot score"):
        gemma.score("a", ["b"])
    with pytest.raises(ModelLoadError, match="--speculative-depth does not apply"):
        load_model(DFastLLMConfig(model=gemma.config.model, speculative_depth=2))


def test_self_conditioning_keeps_one_vector_for_each_slot_and_nothing_of_the_vocabularys_size(core):
    *layers, signals = core._runner.executor.pool
    assert signals.shape == (len(layers[0]), 64)
    assert [layer.shape[2:] for layer in layers] == [(2, 32), (1, 64)] * 2


@pytest.mark.parametrize("settings", [{"quantization": "fp8"}, {"attention_backend": "triton"}])
def test_it_runs_quantized_and_on_our_kernel_from_a_config_that_transformers_saved(
    tmp_path, settings
):
    stock = load_stock()
    stock.config.save_pretrained(folder := copy_checkpoint(NAME, tmp_path / "saved"))
    assert "per_layer_config" in (folder / "config.json").read_text()
    with DFastLLMEngine(
        DFastLLMConfig(model=str(folder), dtype="float32", threads=1, **settings)
    ) as engine:
        assert engine.generate(chat("reverse 12345678"), greedy()).outputs[0].text == "87654321"


def test_the_sampler_follows_the_generation_config(models):
    model = models(NAME)
    hasty = replace(
        model,
        noise=replace(model.noise, stability_threshold=0, confidence_threshold=9),
    )
    passes = [
        run(core_on(m), [chat("copy 1234")], greedy())[0].metrics.forward_passes
        for m in (model, hasty)
    ]
    assert passes == [2, 1]
