"""`--quantization fp8`, and checkpoints that are quantized already."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from dfastllm import DFastLLMConfig, DFastLLMEngine, ModelLoadError
from dfastllm.engine.kernels.layer_ops import FP8
from dfastllm.engine.models import loader
from dfastllm.engine.weights import reader
from dfastllm.engine.weights.formats import stored_weight
from dfastllm.engine.weights.fp8 import Fp8, Fp8Linear
from tests.support.checkpoints import copy_checkpoint
from tests.support.tiny import FIXTURES, LLADA, TASKS, chat, greedy, is_right, reference

READY = FIXTURES / "fp8-dynamic"
LAYOUT = json.loads((READY / "config.json").read_text())["quantization_config"]
[GROUP] = LAYOUT["config_groups"].values()


def load(folder, **settings):
    config = DFastLLMConfig(**{"model": str(folder), "dtype": "float32"} | settings)
    return loader.load_model(config).module


def layout(group=None, **weight_fields):
    group = GROUP | {"weights": GROUP["weights"] | weight_fields} | (group or {})
    return LAYOUT | {"config_groups": {"group_0": group}}


def quantized_copy(name, folder, block=None, **weight_fields):
    """Store the layers in FP8, with the scales in another shard. Return an expanded copy."""
    copy_checkpoint(name, folder, quantization_config=layout(**weight_fields))
    expanded = copy_checkpoint(name, folder.with_name(f"expanded-{folder.name}"))
    stored, scales = load_file(expanded / "model.safetensors"), {}
    exact = {key: weight.clone() for key, weight in stored.items()}
    for key, weight in exact.items():
        if key.endswith(("_proj.weight", "query_key_value.weight")):
            height, width = block or (1, weight.shape[1])
            shape = -(-len(weight) // height), -(-weight.shape[1] // width)
            own = scales[f"{key}_scale"] = (1 + torch.rand(shape)) * weight.abs().max() / 448
            each = own.repeat_interleave(height, 0).repeat_interleave(width, 1)
            each = each[: len(weight), : weight.shape[1]]
            stored[key] = (weight / each).to(FP8)
            exact[key] = stored[key].float() * each
    save_file(exact, expanded / "model.safetensors")
    shards = {"a.safetensors": stored, "b.safetensors": scales}
    for shard, tensors in shards.items():
        save_file(tensors, folder / shard)
    index = {key: shard for shard, tensors in shards.items() for key in tensors}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    return expanded


def test_an_fp8_model_is_still_accurate_and_says_that_a_cpu_is_slower(caplog):
    config = DFastLLMConfig(model=LLADA, dtype="float32", threads=1, quantization="fp8")
    with DFastLLMEngine(config) as engine:
        assert engine._core.model.module.model.layers[0].mlp.up_proj.weight.dtype == FP8
        prompts = [chat(task["prompt"]) for task in TASKS]
        outputs = engine.generate_batch(prompts, greedy(max_tokens=48, block_length=16))
    assert sum(is_right(t, o.outputs[0].text) for t, o in zip(TASKS, outputs, strict=True)) >= 196
    assert "weights are expanded for each product, which is slower" in caplog.text


def test_a_checkpoint_is_expanded_as_the_formats_own_library_does():
    expanded = load(READY, dtype="bfloat16").state_dict()
    for name, total in reference(READY.name)["absolute_sums"].items():
        assert float(expanded[name].double().abs().sum()) == pytest.approx(total, rel=1e-12)


def test_a_gpu_with_fp8_keeps_the_very_values_and_what_the_makers_left_alone(monkeypatch):
    monkeypatch.setattr(Fp8, "has_products", staticmethod(lambda _: True))
    module, stored = load(READY, dtype="bfloat16"), load_file(READY / "model.safetensors")
    layers = {name: each for name, each in module.named_modules() if isinstance(each, Fp8Linear)}
    assert len(layers) == 13 and "model.layers.1.self_attn.k_proj" not in layers
    for name, layer in layers.items():
        assert torch.equal(layer.weight.float(), stored[f"{name}.weight"].float())
        assert torch.equal(layer.scales, stored[f"{name}.weight_scale"].float())


@pytest.mark.parametrize(
    ("fields", "quantization"),
    [
        ({}, None),
        ({}, "fp8"),
        ({"strategy": "tensor", "block": (999, 999)}, "fp8"),
        ({"strategy": "block", "block_structure": [24, 20], "block": (24, 20)}, None),
    ],
)
def test_split_experts_and_fused_heads_get_their_own_scales(
    tmp_path, monkeypatch, fields, quantization
):
    monkeypatch.setattr(reader, "_COPY_ELEMENTS", 700)
    expanded = quantized_copy("tiny-llada2-moe", tmp_path / "llada2", **fields)
    actual, expected = load(tmp_path / "llada2", quantization=quantization), load(expanded)
    for ours, theirs in zip(actual.model.layers[1:], expected.model.layers[1:], strict=True):
        assert (stored_weight(ours.mlp.experts, "down_proj")[0].dtype == FP8) == bool(quantization)
        for name in ("gate_up_proj", "down_proj"):
            assert torch.equal(getattr(ours.mlp.experts, name), getattr(theirs.mlp.experts, name))
        hidden = torch.randn(3, actual.config.hidden_size)
        assert torch.equal(ours.self_attn.v_proj(hidden), theirs.self_attn.v_proj(hidden))


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "fp8"),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, "modelopt FP8"),
        (layout({"format": "mxfp8-quantized"}, strategy="group"), "mxfp8-quantized"),
        (LAYOUT | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (LAYOUT | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
    ],
)
def test_other_formats_are_refused_by_name(tmp_path, config, name):
    with pytest.raises(ModelLoadError, match=f"quantization_config is .*{name}.* only FP8"):
        load(copy_checkpoint("tiny-llada", tmp_path / "model", quantization_config=config))


@pytest.mark.parametrize(
    ("scales", "cause"), [(None, "has 8 bits and no scales"), (torch.ones(3, 1), "does not fit")]
)
def test_a_weight_is_never_used_without_its_scales(tmp_path, scales, cause):
    stored = load_file(READY / "model.safetensors")
    stored["model.layers.0.mlp.up_proj.weight_scale"] = scales
    folder = copy_checkpoint(READY.name, tmp_path / "model")
    save_file({k: v for k, v in stored.items() if v is not None}, folder / "model.safetensors")
    with pytest.raises(ModelLoadError, match=f"up_proj.weight .*{cause}"):
        load(folder)
