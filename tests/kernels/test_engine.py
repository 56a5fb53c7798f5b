"""The engine with every fast path of a GPU. On a CPU, stand-ins record graphs and multiply FP8."""

from dataclasses import replace

import pytest
import torch

from dfastllm import DFastLLMConfig
from dfastllm.engine.core import EngineCore
from dfastllm.engine.kernels import triton_layers
from dfastllm.engine.kernels.triton_attention import StaticAttention
from dfastllm.engine.models.loader import load_model
from dfastllm.engine.models.model import Model
from dfastllm.engine.runner.executor import Graphs
from dfastllm.engine.warmup import attention, paths, triton_trials
from dfastllm.engine.warmup.checks import SamplePass, WarmUp
from tests.support.checkpoints import random_checkpoint
from tests.support.cores import core_on, run, tokens_of
from tests.support.full_size import narrow_gemma
from tests.support.gpu_stand_ins import stand_in_for_a_gpu, try_kernels_in_this_process
from tests.support.kernels import DEVICE, DTYPES, IS_GPU, needs_fp8
from tests.support.tiny import FIXTURES, TRAINED, chat, greedy

ALWAYS = {"TritonAttention", "Layer kernels", "Top-p without a sort", "CUDA graphs"}
DTYPE = str(DTYPES[-1]).removeprefix("torch.")
# The interpreter takes milliseconds for each token.
TASKS = {"reverse 582": "285"} | ({"copy 1234": "1234"} if IS_GPU else {})
LIMITS = {"max_tokens_per_pass": 4096 if IS_GPU else 8, "max_tokens_per_batch": 4096}


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    stand_in_for_a_gpu(monkeypatch)


@pytest.fixture
def in_this_process(monkeypatch):
    try_kernels_in_this_process(monkeypatch)


def load(name, **settings):
    settings = {
        "device": DEVICE,
        "dtype": DTYPE,
        "attention_backend": "triton",
        **LIMITS,
    } | settings
    config = DFastLLMConfig(model=str(FIXTURES / name), threads=1, **settings)
    core = EngineCore.load(config, warm_up := WarmUp(config))
    return core, {name for name, path in warm_up.outcomes.items() if path.is_on}


def answers(core, name, **fields):
    params = greedy(
        max_tokens=8 if IS_GPU else 4, block_length=min(8 if IS_GPU else 4, TRAINED[name]), **fields
    )
    outputs = run(core, [chat(prompt) for prompt in TASKS], params)
    return dict(zip(TASKS, [output.outputs[0].text for output in outputs], strict=True))


@pytest.mark.usefixtures("unmeasured")
def test_every_path_is_on_and_the_answers_are_right(caplog):
    core, on = load("tiny-bd3lm")
    assert on == ALWAYS | ({"Head product"} if IS_GPU else set()) and not caplog.text
    recorded, replays = core._runner.executor.graphs, []
    real = recorded.hidden_states
    recorded.hidden_states = lambda *inputs: replays.append(1) or real(*inputs)
    assert answers(core, "tiny-bd3lm", temperature=0.2, top_p=0.5, top_k=3) == TASKS
    assert len(replays) == core.stats().forward_passes


@pytest.mark.long  # test_parallel.py checks these answers too, and the next two tests these paths
@needs_fp8
def test_fp8_products_keep_the_answers_right(in_this_process, caplog):
    core, on = load("tiny-bd3lm", quantization="fp8")
    assert on >= ALWAYS | {"fp8 products"} and not caplog.text
    assert answers(core, "tiny-bd3lm") == TASKS


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("recorded/sdar-moe", {"dtype": "float16"}),
        pytest.param(
            "recorded/llada2", {"quantization": "fp8"}, marks=[needs_fp8, pytest.mark.long]
        ),
    ],
)
def test_experts_run_inside_a_graph(in_this_process, name, settings):
    core, on = load(name, max_tokens_per_pass=8, **settings)
    assert on >= ALWAYS | {"Expert kernel"}
    assert core.model.module.config._experts_implementation == "dfastllm_triton"


@pytest.mark.parametrize(
    ("base", "quantization"),
    [
        ("modernbert", None),
        pytest.param("bert", "fp8", marks=needs_fp8),
        pytest.param("bert", None, marks=pytest.mark.long),
        pytest.param("modernbert", "fp8", marks=[needs_fp8, pytest.mark.long]),
    ],
)
def test_an_encoder_takes_every_path(in_this_process, tmp_path, caplog, base, quantization):
    fields = {"initializer_range": 0.1}
    random_checkpoint(tmp_path / base, base, fields, {"model_type": base, "mask_token_id": 100})
    _, on = load(
        tmp_path / base, family="masked-lm", quantization=quantization, max_tokens_per_pass=8
    )
    assert on >= ALWAYS and "cannot be used" not in caplog.text


@pytest.mark.parametrize("name", ["recorded/sdar", "recorded/modernbert-chat"])
def test_a_replay_leaves_no_trace_of_earlier_passes_or_of_its_padding(name):
    core, on = load(name, triton_kernels=False, max_tokens_per_pass=48)
    assert "CUDA graphs" in on and "Layer kernels" not in on
    model, executor = core.model, core._runner.executor
    with torch.inference_mode():
        for count in (47, 3, 17, 33, 1):
            for layer in executor.pool:
                layer.fill_(torch.nan)
            sample = SamplePass.of(model, count)
            sample = sample._replace(read_rows=sample.read_rows[::-2].copy())
            actual = executor.graphs.hidden_states(*sample)
            torch.testing.assert_close(
                actual, sample.run(model), atol=0.2 if IS_GPU else 1e-4, rtol=0
            )
            assert all(layer[count:-1].isnan().all() for layer in executor.pool)


def test_a_pass_that_no_graph_fits_is_launched_plainly(monkeypatch):
    monkeypatch.setattr(paths, "GRAPH_SIZES", (8, 16))
    core, _ = load("tiny-bd3lm", triton_kernels=False, max_tokens_per_pass=64)
    recorded = core._runner.executor.graphs
    assert recorded.sizes == [8, 16] and answers(core, "tiny-bd3lm") == TASKS
    metadata = SamplePass.of(core.model, 8).metadata
    assert recorded.fits(metadata)
    assert not recorded.fits(replace(metadata, key_slots=metadata.key_slots.repeat(5000)))


@pytest.mark.parametrize("is_right", [True, False])
def test_graphs_need_our_attention_to_be_right_and_not_to_win_the_race(monkeypatch, is_right):
    results = {attention.BATCHED: 1.0, attention.TRITON: 1.2 if is_right else "it differs"}
    monkeypatch.setattr(attention, "run_in_child", lambda *_: results)
    _, on = load("recorded/sdar", triton_kernels=False, attention_backend="auto")
    assert "BatchedAttention" in on and ("CUDA graphs" in on) == is_right


def test_a_graph_that_gives_other_numbers_is_not_used(monkeypatch, caplog):
    monkeypatch.setattr(StaticAttention, "load", lambda *_: None)
    core, on = load("recorded/sdar", triton_kernels=False)
    assert "CUDA graphs" not in on and core._runner.executor.graphs is None
    assert "CUDA graphs cannot be used (ValueError: its output differs" in caplog.text


def test_a_graph_with_one_wrong_row_is_not_used(monkeypatch):
    real = Graphs._run
    monkeypatch.setattr(Graphs, "_run", lambda own, size: (real(own, size), own._output[2].zero_()))
    assert "CUDA graphs" not in load("recorded/sdar", triton_kernels=False)[1]


def test_a_few_graphs_are_compared_and_each_with_a_plain_pass_of_its_size(monkeypatch):
    real, sizes = Model.hidden_states, []
    monkeypatch.setattr(paths, "GRAPH_SIZES", range(2, 9))
    core, _ = load("recorded/sdar", triton_kernels=False, cuda_graphs=False)
    monkeypatch.setattr(Model, "hidden_states", lambda *a: sizes.append(len(a[1])) or real(*a))
    warm_up = WarmUp(DFastLLMConfig(model=core.model.name))
    paths.graphs_path(core._runner.executor, 8).attempt(core.model, warm_up)
    assert len(core._runner.executor.graphs.sizes) == 7 and sizes == [8, 5, 2]


@pytest.mark.skipif(not IS_GPU, reason="the interpreter takes minutes")
def test_a_deep_gemma_with_random_weights_keeps_its_paths(in_this_process, tmp_path, caplog):
    _, on = load(narrow_gemma(tmp_path), random_weights=True, max_tokens_per_pass=64)
    assert "CUDA graphs" in on and "cannot be used" not in caplog.text


def test_a_body_that_waits_for_the_device_is_not_recorded(monkeypatch, caplog):
    real = Model.run_body

    def run_body(model, token_ids, *rest, **batch):
        token_ids[0].item()
        return real(model, token_ids, *rest, **batch)

    monkeypatch.setattr(Model, "run_body", run_body)
    _, on = load("recorded/sdar", triton_kernels=False)
    assert "CUDA graphs" not in on and "CUDA graphs cannot be used" in caplog.text


@pytest.mark.parametrize("is_seen_in_the_trial", [True, False])
def test_a_kernel_that_gives_other_numbers_is_left_out(
    in_this_process, monkeypatch, caplog, is_seen_in_the_trial
):
    monkeypatch.setattr(
        triton_layers.TritonOps, "activate", lambda _, __, gate, up, **___: gate + up
    )
    if not is_seen_in_the_trial:
        monkeypatch.setattr(triton_trials, "try_layer_ops", lambda *_: 0.0)
    core, on = load("recorded/sdar", cuda_graphs=False, attention_backend="plain")
    assert on - {"Head product"} == {"PlainAttention", "Fused layers", "Top-p without a sort"}
    assert "Layer kernels cannot be used" in caplog.text
    config = DFastLLMConfig(model=core.model.name, dtype=DTYPE, device=DEVICE)
    actual, expected = (
        run(c, [[5]], greedy(max_tokens=1)) for c in (core, core_on(load_model(config)))
    )
    assert tokens_of(actual) == tokens_of(expected)


@needs_fp8
def test_without_the_scaled_product_fp8_weights_are_expanded(monkeypatch, caplog):
    monkeypatch.setattr(torch, "_scaled_mm", lambda *_, **__: 1 / 0)
    core, on = load(
        "tiny-bd3lm", quantization="fp8", triton_kernels=False, attention_backend="plain"
    )
    assert "fp8 products" not in on and "weights are expanded" in caplog.text
    assert answers(core, "tiny-bd3lm") == TASKS


@pytest.mark.skipif(not IS_GPU, reason="it needs a GPU")
@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("name", TRAINED)
def test_each_trained_model_is_right_on_the_other_backends(in_this_process, name, backend):
    core, _ = load(name, attention_backend=backend)
    params = greedy(max_tokens=48, block_length=TRAINED[name])
    outputs = run(core, [chat(prompt) for prompt in TASKS], params)
    assert [output.outputs[0].text for output in outputs] == list(TASKS.values())
