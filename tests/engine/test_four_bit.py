"""Checkpoints in 4 bits, against what their makers' packers wrote and decoded."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

from dfastllm import DFastLLMEngine, ModelLoadError
from dfastllm.engine.decoding.questions.planner import identity_of
from dfastllm.engine.models import hardware, loader
from dfastllm.engine.models.checkpoint import Checkpoint
from dfastllm.engine.models.loader import load_model
from dfastllm.engine.parallel.shard import Shard
from dfastllm.engine.warmup.checks import WarmUp
from dfastllm.engine.warmup.startup import start_model
from dfastllm.engine.weights import reader
from dfastllm.engine.weights.formats import QuantizedLinear
from tests.engine.test_fine_tunes import lora_for, pair
from tests.support.checkpoints import copy_checkpoint, random_checkpoint
from tests.support.cores import tokens_of
from tests.support.four_bit import (
    GEMMA,
    GEMMA_IGNORES,
    LAYOUTS,
    digest,
    four_bit_copy,
    quantization_config,
)
from tests.support.full_size import GEMMA as FULL_GEMMA
from tests.support.ranks import config_of, logits_of, split_engine
from tests.support.short_forms import long
from tests.support.tiny import FIXTURES, TASKS, chat, greedy, is_right, reference

MAKERS = reference("four-bit")
META = torch.device("meta")
UP = "model.transformer.blocks.0.up_proj"


def load(folder, shard=None, **settings):
    return load_model(config_of(folder, **settings), shard)


def change(folder, tensors=None, **config_changes):
    """Replace some of a checkpoint's tensors, drop those that are None, and change its config."""
    stored = load_file(folder / "model.safetensors") | (tensors or {})
    kept = {name: each.clone() for name, each in stored.items() if each is not None}
    (folder / "model.safetensors").unlink()
    save_file(kept, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | config_changes))


def held_matrix(model, stored_name):
    """Return, in float32, what the model multiplies by in place of a stored weight."""
    path = model.family.renamed(stored_name).removesuffix(".weight")
    if match := re.fullmatch(r"(.+\.experts)\.(\d+)\.(gate|up|down)_proj", path):
        experts, number = model.module.get_submodule(match[1]), int(match[2])
        if match[3] == "down":
            return experts.down_proj[number]
        return experts.gate_up_proj[number].chunk(2)[match[3] == "up"]
    paths = [path.replace(".qkv_", f".{x}_") for x in "qkv"] if ".qkv_" in path else [path]
    return torch.cat([model.module.get_submodule(p).packed.expanded(torch.float32) for p in paths])


def packed_weights(stored):
    return [name.removesuffix("_scale") for name in stored if name.endswith(".weight_scale")]


def assert_same_logits(model, decoded):
    torch.testing.assert_close(logits_of(model), logits_of(load(decoded)), atol=2e-4, rtol=0)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", [GEMMA, "tiny-llada", "tiny-llada2-moe"])
def test_the_makers_bytes_give_the_makers_weights(tmp_path, monkeypatch, name, layout):
    monkeypatch.setattr(reader, "_COPY_ELEMENTS", 1500)
    makers, decoded = MAKERS[name][layout], four_bit_copy(name, folder := tmp_path / name, layout)
    change(folder, quantization_config=makers["config"])
    stored, model = load_file(folder / "model.safetensors"), load(folder)
    names = packed_weights(stored)
    assert (
        digest({k: v for k, v in stored.items() if k.startswith(tuple(names))}) == makers["stored"]
    )

    dtype = torch.float16 if layout == "int4" else torch.bfloat16  # in which the makers decode
    exact = load_file(decoded / "model.safetensors")
    assert digest({each: exact[each].to(dtype) for each in names}) == makers["decoded"]
    for each in names:  # we multiply where compressed-tensors divides, which moves the last bit
        torch.testing.assert_close(held_matrix(model, each), exact[each], rtol=3e-7, atol=0)
    assert_same_logits(model, decoded)


def test_what_modelopt_exports_by_its_published_recipe_loads(tmp_path):
    makers, export = MAKERS["export"], load_file(FIXTURES / "four-bit/export.safetensors")
    folder = copy_checkpoint(GEMMA, tmp_path / "model", quantization_config=makers["config"])
    stacks = [name for name in load_file(folder / "model.safetensors") if ".experts." in name]
    change(folder, dict.fromkeys(stacks) | export)
    assert digest(load_file(folder / "model.safetensors")) == makers["stored"]
    model = load(folder)
    weights = {name: held_matrix(model, name).bfloat16() for name in packed_weights(export)}
    assert digest(weights) == makers["decoded"]


@pytest.mark.parametrize(
    ("name", "layout", "fields"),
    [
        *((GEMMA, layout, {}) for layout in LAYOUTS),
        ("tiny-llada", "int4", {"group_size": 128, "actorder": "weight"}),
    ],
)
def test_the_engine_answers_as_with_the_decoded_weights(tmp_path, name, layout, fields):
    decoded = four_bit_copy(name, tmp_path / "model", layout, **fields)
    tasks = [task for task in TASKS if task["task"] in ("copy", "reverse", "json")][:20]
    params, answers = greedy(max_tokens=32, block_length=16, mode="standard"), []
    for folder in (tmp_path / "model", decoded):
        with DFastLLMEngine(config_of(folder)) as engine:
            answers.append(engine.generate_batch([chat(task["prompt"]) for task in tasks], params))
    assert tokens_of(answers[0]) == tokens_of(answers[1])
    texts = [output.outputs[0].text for output in answers[0]]
    assert sum(map(is_right, tasks, texts)) >= 18


def test_each_modules_tensors_decide_and_not_the_config(tmp_path):
    # One expert's gate is left out, so its stack cannot stay packed. Nor can a router.
    ignore = ["*layers.0.experts.2.gate_proj*", "*layers.1.self_attn.k_proj*", "*vision*"]
    decoded = four_bit_copy(GEMMA, tmp_path / "model", "nvfp4", ignore, r".+proj\.weight")
    change(tmp_path / "model", quantization_config=quantization_config("nvfp4", ["re:.*mlp.*"]))
    model = load(tmp_path / "model")
    first, second, *_ = model.module.model.layers
    assert list(first.experts.parametrizations) == ["down_proj"]
    assert type(first.router.proj) is type(second.self_attn.k_proj) is torch.nn.Linear
    assert isinstance(second.mlp.up_proj, QuantizedLinear)
    assert_same_logits(model, decoded)


def test_biases_and_a_packed_head_that_the_config_ties_are_kept(tmp_path):
    fields = {"intermediate_size": 64, "tie_word_embeddings": True}
    stored = {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]}
    random_checkpoint(source := tmp_path / "source", "qwen2", fields, stored)
    tensors = load_file(source / "model.safetensors")
    change(source, {n: torch.randn_like(t) for n, t in tensors.items() if n.endswith("bias")})
    decoded = four_bit_copy(source, tmp_path / "a", "int4", linear=r"(.+_proj|lm_head)\.weight")
    assert_same_logits(load(tmp_path / "a"), decoded)


@pytest.mark.parametrize(("ignore", "is_grouped"), [([], False), (["*experts*"], True)])
def test_a_cpu_warns_of_nothing_and_groups_only_plain_experts(tmp_path, caplog, ignore, is_grouped):
    four_bit_copy("tiny-llada2-moe", tmp_path / "llada2", "int4", ignore)
    start_model(warm_up := WarmUp(config_of(tmp_path / "llada2")))
    assert warm_up.outcomes["Grouped experts"].is_on == is_grouped
    assert warm_up.outcomes["Fused layers"].is_on and not caplog.text


def test_each_precision_has_an_identity_of_its_own(tmp_path):
    for layout in LAYOUTS:
        four_bit_copy(GEMMA, tmp_path / layout, layout)
    models = [load(folder) for folder in (GEMMA, *(tmp_path / layout for layout in LAYOUTS))]
    identities = list(map(identity_of, models))
    assert [each.quantization for each in identities] == [None, "nvfp4", "nvfp4", "int4"]
    assert len({each.fingerprint for each in identities}) == 4
    assert load(tmp_path / "int4", dtype="bfloat16").fingerprint == models[-1].fingerprint


class Floats(TorchDispatchMode):
    """Notes the shape of every tensor of floats that is given memory."""

    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, operation, _, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.is_floating_point() and not result.is_meta:
            self.shapes.add(tuple(result.shape))
        return result


def test_a_stack_is_never_expanded_whole_while_loading_or_running(tmp_path):
    decoded, stacks = four_bit_copy(GEMMA, tmp_path / "a", "modelopt"), {(4, 64, 64), (4, 64, 32)}
    for folder, expected in ((tmp_path / "a", set()), (decoded, stacks)):
        with Floats() as floats, DFastLLMEngine(config_of(folder)) as engine:
            logits_of(engine._core.model)
        assert floats.shapes & stacks == expected


@pytest.mark.parametrize(
    ("layout", "gigabytes"), [("modelopt", 17.7), long("nvfp4", 17.0), ("int4", 16.1)]
)
def test_at_full_size_it_is_under_20_gb_and_check_fit_knows(
    tmp_path, monkeypatch, layout, gigabytes
):
    config = FULL_GEMMA | {
        "quantization_config": quantization_config(layout, GEMMA_IGNORES[layout])
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr(loader, "pick_device", lambda _: META)
    monkeypatch.setattr(loader, "randomise", lambda *_: "")  # there is nothing to fill
    monkeypatch.setattr(hardware, "free_memory", lambda _: 20e9)
    module = load(tmp_path, dtype="bfloat16", random_weights=True).module
    held = sum(each.nbytes for each in (*module.parameters(), *module.buffers()))
    assert round(held / 1e9, 1) == gigabytes

    monkeypatch.setattr(hardware, "free_memory", lambda _: 16e9)
    with pytest.raises(ModelLoadError, match=f"needs {gigabytes} GB for weights") as refusal:
        load(tmp_path, dtype="bfloat16")  # which has no weights to read
    assert "--quantization" not in str(refusal.value)


@pytest.mark.parametrize(
    ("config", "num_checks"),
    [
        (MAKERS["export"]["config"], 1),
        (quantization_config("modelopt") | {"config_groups": {"a": {"targets": ["*experts*"]}}}, 1),
        (quantization_config("modelopt"), 2),
    ],
)
def test_the_fit_is_checked_again_if_the_config_misled(tmp_path, monkeypatch, config, num_checks):
    four_bit_copy(GEMMA, tmp_path / "model", "modelopt")
    change(tmp_path / "model", quantization_config=config)
    sizes = []
    monkeypatch.setattr(loader, "check_fit", lambda size, *_, **__: sizes.append(size))
    module = load(tmp_path / "model").module
    scales = [each for name, each in module.named_buffers() if name.endswith("scales")]
    assert sizes[-1] == sum(each.nbytes for each in (*module.parameters(), *scales))
    assert len(sizes) == num_checks


@pytest.mark.parametrize("layout", ["nvfp4", "int4"])
def test_random_weights_are_packed_and_of_the_usual_size(tmp_path, layout):
    copy_checkpoint(GEMMA, tmp_path / "a", quantization_config=quantization_config(layout))
    model = load(tmp_path / "a", random_weights=True)
    weight = model.module.model.layers[0].self_attn.q_proj.packed.expanded(torch.float32)
    assert abs(weight.mean()) < 0.001 and 0.015 < weight.std() < 0.025
    assert logits_of(model).isfinite().all()


@pytest.mark.parametrize(("name", "layout"), [(GEMMA, "modelopt"), ("tiny-llada2-moe", "nvfp4")])
def test_ranks_hold_their_parts_packed(tmp_path, name, layout):
    four_bit_copy(name, folder := tmp_path / name, layout, ignore=["*vision*"])
    whole = load(folder)
    with split_engine(folder) as engine:
        model = engine._core.model
        assert model.fingerprint == whole.fingerprint
        assert any(isinstance(each, QuantizedLinear) for each in model.module.modules())
        torch.testing.assert_close(logits_of(model), logits_of(whole), atol=2e-4, rtol=0)


def test_what_would_spoil_the_packing_is_refused_before_the_download(tmp_path, monkeypatch):
    four_bit_copy("tiny-llada", folder := tmp_path / "model", "int4", group_size=128)
    monkeypatch.delattr(Checkpoint, "weight_files")
    with pytest.raises(
        ModelLoadError, match=r"64 columns .* groups of 128: use a smaller --tensor"
    ):
        load(folder, Shard(0, 2))
    with pytest.raises(ModelLoadError, match="in 4 bits already, and --quantization int8"):
        load(folder, quantization="int8")
    with pytest.raises(ModelLoadError, match="adapter cannot be merged into weights of 4 bits"):
        load(folder, adapter=str(lora_for(tmp_path / "lora", pair(UP, 256, 128))))


def mixed(*configs):
    groups = [each["config_groups"]["group_0"] | {"format": each["format"]} for each in configs]
    return configs[0] | {"format": "mixed-precision", "config_groups": dict(enumerate(groups))}


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"quant_method": "gptq", "bits": 4, "group_size": 32}, "gptq"),
        ({"quant_method": "awq", "bits": 4, "version": "gemm"}, "awq"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "mxfp4"}, "mxfp4"),
        (quantization_config("modelopt") | {"quant_algo": "NVFP4_AWQ"}, "modelopt NVFP4_AWQ"),
        (quantization_config("modelopt") | {"quant_algo": "MIXED_PRECISION"}, "MIXED_PRECISION"),
        (quantization_config("modelopt", group_size=32), "group_size=32"),
        (quantization_config("nvfp4") | {"format": "mxfp4-pack-quantized"}, "mxfp4-pack"),
        (quantization_config("nvfp4", group_size=32), "group_size=32"),
        (quantization_config("int4", symmetric=False), "symmetric=False"),
        (quantization_config("int4", actorder="group"), "actorder=group"),
        (quantization_config("int4", actorder=True), "actorder=True"),
        (quantization_config("int4", group_size=24), "group_size=24"),
        (quantization_config("int4", strategy="channel"), "strategy=channel"),
        (quantization_config("int4", num_bits=8), "num_bits=8"),
        (mixed(quantization_config("int4"), quantization_config("nvfp4")), "=int.*=float"),
        (quantization_config("nvfp4") | {"transform_config": {"a": {}}}, "transform_config"),
        (quantization_config("int4") | {"sparsity_config": {"format": "2:4"}}, "sparsity_config"),
    ],
)
def test_other_layouts_are_refused_by_name_before_the_download(tmp_path, config, name):
    fields = json.loads((FIXTURES / "tiny-llada/config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(fields | {"quantization_config": config}))
    with pytest.raises(ModelLoadError, match=f"quantization_config is .*{name}.*, and only"):
        load(tmp_path)


E4M3_NANS = torch.full((256, 8), torch.nan).to(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("layout", "tensors", "cause"),
    [
        ("int4", {"weight_g_idx": torch.ones(128)}, "weight_g_idx has no place"),
        ("int4", {"weight_zero_point": torch.ones(32, 4)}, "weight_zero_point has no place"),
        ("int4", {"weight_global_scale": torch.ones(1)}, "weight_global_scale has no place"),
        ("int4", {"weight_scale": None}, "has no weight_scale"),
        ("int4", {"weight_scale": torch.ones(256, 2)}, "does not fit .* groups of 32"),
        ("int4", {"weight_packed": torch.ones(256, 16)}, "has scales, in torch.float32"),
        ("int4", {"weight": torch.ones(256, 128)}, "has scales, but is not packed"),
        ("int4", {"weight_packed": None}, "lacks 1 weights"),
        ("nvfp4", {"weight_global_scale": None}, "has no weight_global_scale"),
        ("nvfp4", {"weight_global_scale": torch.zeros(1)}, "are damaged"),
        ("nvfp4", {"weight_scale": E4M3_NANS}, "are damaged"),
        ("nvfp4", {"weight_scale": E4M3_NANS.view(torch.uint8)}, "are torch.uint8"),
        ("modelopt", {"pre_quant_scale": torch.ones(128)}, "pre_quant_scale has no place"),
        ("modelopt", {"weight_scale_2": None}, "has no weight_scale_2"),
        ("modelopt", {"weight_scale_2": None, "weight_scale": None}, r"has shape \[256, 64\]"),
    ],
)
def test_a_tensor_that_is_unknown_missing_or_damaged_is_named(tmp_path, layout, tensors, cause):
    four_bit_copy("tiny-llada", tmp_path / "model", layout, linear=rf"{UP}\.weight")
    change(tmp_path / "model", {f"{UP}.{suffix}": each for suffix, each in tensors.items()})
    with pytest.raises(ModelLoadError, match=cause):
        load(tmp_path / "model")
