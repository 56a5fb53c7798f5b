"""`dfastllm bench` and `--random-weights`."""

import json
from dataclasses import replace

import pytest
import torch
from click.testing import CliRunner

from dfastllm import DFastLLMConfig, DFastLLMEngine, ValidationError
from dfastllm.engine.benchmark import count_flops
from dfastllm.engine.models.loader import load_model
from dfastllm_worker.bench import bench
from tests.support.cores import core_on, params_for, run
from tests.support.full_size import FULL_SIZE, GEMMA
from tests.support.short_forms import long
from tests.support.tiny import FIXTURES, LLADA, greedy

SMALL = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 2000}
SMALL_SDAR = FULL_SIZE["SDAR-8B-Chat"][2] | SMALL | {"head_dim": 16}


def report_of(*flags, model=LLADA):
    arguments = ["--model", str(model), "--dtype", "float32", "--threads", "1", "--json", *flags]
    runner = CliRunner()
    runner.mix_stderr = False  # as from click 8.2 on
    return json.loads(runner.invoke(bench, arguments, catch_exceptions=False).stdout)


def test_it_reports_each_batch_size_and_each_fast_path():
    report = report_of("--batch-size", "40", "--batch-size", "2", "--max-tokens", "8")
    batches, paths = report["batches"], {path["name"]: path for path in report["fast_paths"]}
    assert [(b["batch_size"], b["is_complete"]) for b in batches] == [(2, True), (40, True)]
    assert report["tokens_per_second"] == max(batch["tokens_per_second"] for batch in batches)
    for batch in batches:  # each step commits two tokens for each request
        per_step = batch["tokens_per_second"] * batch["step_milliseconds"] / 1000
        assert per_step == pytest.approx(2 * batch["batch_size"], rel=0.4)
    fused, graphs = paths["Fused layers"], paths["CUDA graphs"]
    assert fused["is_on"] and fused["error"] < 1e-4 and fused["gain"] > 0
    assert (graphs["is_on"], graphs["reason"]) == (False, "they need a CUDA GPU")


def steps_for(tmp_path, config, pace, tokens=256):
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = ["--random-weights", "--batch-size", "1", "--max-tokens", str(tokens)]
    [batch] = report_of(*flags, "--tokens-per-step", pace, model=tmp_path)["batches"]
    return round(tokens / batch["tokens_per_second"] / batch["step_milliseconds"] * 1000)


@pytest.mark.parametrize(("pace", "steps"), [long("1", 64), ("1.1", 58), long("3", 21)])
@pytest.mark.parametrize("name", ["SDAR-8B-Chat", "Dream-v0-Instruct-7B"])
def test_masks_are_filled_at_the_pace_that_is_asked_for(tmp_path, name, pace, steps):
    config = FULL_SIZE[name][2] | SMALL | {"head_dim": 4, "num_attention_heads": 8}
    assert steps_for(tmp_path, config, pace, 64) == steps


def test_a_pace_beyond_the_block_is_refused(tmp_path):
    with pytest.raises(ValidationError, match="block of 4 tokens"):
        steps_for(tmp_path, SMALL_SDAR, "10")


@pytest.mark.parametrize(("pace", "steps"), [long("10", 26), ("10.24", 25), ("64", 4)])
def test_uniform_noise_keeps_the_pace_too(tmp_path, pace, steps):
    sizes = SMALL | {"layer_types": GEMMA["text_config"]["layer_types"][4:6], "num_experts": 8}
    sizes |= {"head_dim": 8, "global_head_dim": 8, "moe_intermediate_size": 8}
    config = GEMMA | {"text_config": GEMMA["text_config"] | sizes}
    assert steps_for(tmp_path, config, pace) == steps


def test_it_shows_the_paths_of_an_encoder_in_int8():
    model = FIXTURES / "recorded/modernbert-chat"
    report = report_of("--quantization", "int8", "--batch-size", "1", model=model)
    gains = {path["name"]: path["gain"] for path in report["fast_paths"] if path["is_on"]}
    assert all(gains[name] > 0 for name in ("int8 products", "Fused layers", "Uncached attention"))


def test_a_batch_that_runs_out_of_time_is_marked_and_is_the_last(models):
    report = report_of("--seconds", "0.0001", model=models("causal").name)
    assert [(b["batch_size"], b["is_complete"]) for b in report["batches"]] == [(1, False)]


def test_a_batch_larger_than_the_engine_runs_is_refused():
    with pytest.raises(ValidationError, match="--max-batch-size"):
        report_of("--batch-size", "9", "--max-batch-size", "8")


@pytest.mark.parametrize("name", ["tiny-llada", "recorded/modernbert-chat"])
def test_the_arithmetic_that_is_counted_is_what_the_linear_layers_did(models, name):
    def head_product(hidden, weight):
        done.append(2 * hidden.numel() * len(weight))
        return hidden @ weight.T

    core, done = core_on(replace(models(name), head_product=head_product)), []

    def count(layer, inputs, output):
        if isinstance(layer, torch.nn.Linear):
            done.append(2 * inputs[0].numel() * output.shape[-1])

    with torch.nn.modules.module.register_module_forward_hook(count):
        run(core, [[5] * 9, [6] * 20], params_for(name))
    assert count_flops(core.model, core.stats().tokens_fed, core.tokens_read) == sum(done)


@pytest.mark.parametrize("quantization", [None, "fp8"])
def test_random_weights_need_only_a_config(tmp_path, caplog, quantization):
    (tmp_path / "config.json").write_text(json.dumps(SMALL_SDAR))
    config = DFastLLMConfig(model=str(tmp_path), random_weights=True, quantization=quantization)
    answers = []
    for _ in range(2):
        with DFastLLMEngine(config) as engine:
            answers.append(engine.generate("12 and 7", greedy(max_tokens=6)).outputs[0].token_ids)
    assert answers[0] == answers[1] and len(answers[0]) == 6
    assert "The weights are random" in caplog.text


def test_random_weights_cannot_share_a_queue_with_the_real_ones(llada):
    made_up = load_model(DFastLLMConfig(model=LLADA, random_weights=True))
    assert made_up.fingerprint != llada._core.model.fingerprint
