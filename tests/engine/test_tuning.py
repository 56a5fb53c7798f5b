"""Weight layouts, the fused layers and `--compile`."""

from functools import partial

import pytest
import torch
from torch._dynamo.utils import counters

from dfastllm import DFastLLMConfig, DFastLLMEngine
from dfastllm.engine.kernels import fused_layers, layer_ops, linear
from dfastllm.engine.kernels.attention import PackedBatch
from dfastllm.engine.models.loader import load_model
from dfastllm.engine.models.model import CompiledBody
from dfastllm.engine.warmup.checks import WarmUp
from dfastllm.engine.warmup.startup import with_fast_paths
from tests.engine.test_references import params_of
from tests.support.checkpoints import random_checkpoint
from tests.support.cores import tokens_of
from tests.support.tiny import LLADA, chat, greedy, reference


def config(model=LLADA, **settings):
    return DFastLLMConfig(model=str(model), dtype="float32", threads=1, **settings)


def check_reference_cases(engine):
    cases = reference("tiny-llada")["cases"][::3]
    params = [params_of(case, ignore_eos=True) for case in cases]
    outputs = engine.generate_batch([case["prompt_ids"] for case in cases], params)
    assert tokens_of(outputs) == [case["output_ids"] for case in cases]


@pytest.mark.parametrize("name", linear.LAYOUTS)
def test_every_layout_of_the_weights_gives_the_reference_tokens(monkeypatch, name):
    monkeypatch.setattr(linear, "_SMALLEST_WEIGHT", 1)
    monkeypatch.setattr(linear, "_fastest_layout", lambda *_: name)
    with DFastLLMEngine(config()) as engine:
        layer = engine._core.model.module.model.layers[0].mlp.up_proj
        assert isinstance(layer, linear.OneDnnLinear) == (name == "oneDNN")
        check_reference_cases(engine)


def test_onednn_sees_few_numbers_of_rows(monkeypatch):
    stock, seen, real = torch.nn.Linear(8, 4), set(), torch.ops.mkldnn._linear_pointwise
    monkeypatch.setattr(
        torch.ops.mkldnn, "_linear_pointwise", lambda x, *rest: seen.add(len(x)) or real(x, *rest)
    )
    packed = linear.OneDnnLinear(stock.requires_grad_(False))
    for hidden in (torch.randn(1, rows, 8) for rows in range(1, 1025)):
        torch.testing.assert_close(packed(hidden), stock(hidden))
    assert len(seen) <= 72


@pytest.mark.parametrize("layout", [lambda _: torch.ops.mkldnn.gone, lambda _: torch.nn.Identity()])
def test_a_layout_that_is_missing_or_wrong_cannot_win(monkeypatch, layout):
    monkeypatch.setattr(linear, "LAYOUTS", {"stock": linear.LAYOUTS["stock"], "bad": layout})
    assert linear.use_fastest_layout(torch.nn.Sequential(torch.nn.Linear(512, 512))) == "stock"


def test_fused_layers_that_give_other_numbers_are_not_used(monkeypatch, caplog):
    monkeypatch.setitem(layer_ops.ACTIVATIONS, "silu", lambda hidden: hidden)
    with DFastLLMEngine(config()) as engine:
        check_reference_cases(engine)
    assert "the stock layers run" in caplog.text


def test_fused_layers_are_compared_over_the_first_few_only(tmp_path, monkeypatch):
    stored = {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]}
    random_checkpoint(tmp_path / "deep", "qwen2", {"num_hidden_layers": 6}, stored)
    real, layers = PackedBatch.attend, set()
    monkeypatch.setattr(PackedBatch, "attend", lambda *a: layers.add(a[1]) or real(*a))
    model = with_fast_paths(load_model(config(tmp_path / "deep")), WarmUp(config()))
    assert isinstance(model.body, fused_layers.FusedBody)
    assert (layers, len(model.module.model.layers)) == ({0, 1}, 6)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.long)])
def test_a_compiled_model_gives_the_reference_tokens_and_never_compiles_again(
    llada, monkeypatch, backend
):
    """Both backends get the same graph and guards, and only Inductor takes a minute over them."""
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    with DFastLLMEngine(config(compile=True)) as engine:
        body = engine._core.model.body
        assert isinstance(body, CompiledBody)
        body._stance = "fail_on_recompile"
        graphs = counters["stats"]["unique_graphs"]
        check_reference_cases(engine)
        shortest = [5], greedy(max_tokens=1, ignore_eos=True)
        assert tokens_of([engine.generate(*shortest)]) == tokens_of([llada.generate(*shortest)])
        assert counters["stats"]["unique_graphs"] == graphs > 0


def test_without_a_compiler_the_model_runs_plain_and_says_so(monkeypatch, caplog):
    monkeypatch.setattr(torch, "compile", lambda *_, **__: lambda *_: 1 / 0)
    with DFastLLMEngine(config(compile=True)) as engine:
        assert engine.generate(chat("copy 123"), greedy()).outputs[0].text == "123"
    assert "the model runs uncompiled" in caplog.text
