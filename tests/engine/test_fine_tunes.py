"""Adapters, trainers' folders, and the settings of model cards."""

import json
import re

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from dfastllm import DFastLLMConfig, ModelLoadError, SamplingParams, ValidationError
from dfastllm.engine.decoding.config import resolve_decoding
from dfastllm.engine.models.catalog import FAMILIES
from dfastllm.engine.models.loader import load_model
from dfastllm.engine.parallel.shard import Shard
from dfastllm.engine.weights import reader
from tests.engine.test_references import params_of
from tests.support.checkpoints import EXPERTS, copy_checkpoint, random_checkpoint
from tests.support.cores import add, core_on, run, tokens_of
from tests.support.tiny import FIXTURES, LLADA, greedy, reference


def load(model, **settings):
    return load_model(DFastLLMConfig(model=str(model), dtype="float32", **settings))


def of_experts(*stacks):
    targets = [f"mlp.experts.{stack}" for stack in stacks]
    return {"fields": EXPERTS, "target_modules": ["q_proj"], "target_parameters": targets}


def train(folder, base="qwen2", fields=None, **options):
    """Save a base and a random adapter for it, and return PEFT's own merge."""
    architecture = {"gpt2": "GPT2LMHeadModel", "qwen3_moe": "Qwen3MoeForCausalLM"}.get(
        base, "Qwen2ForCausalLM"
    )
    random_checkpoint(
        folder / "base", base, fields or {}, {"model_type": base, "architectures": [architecture]}
    )
    stock = AutoModelForCausalLM.from_pretrained(folder / "base", dtype=torch.float32)
    options = {
        "r": 4,
        "lora_alpha": 6,
        "target_modules": "all-linear",
        "init_lora_weights": False,
    } | options
    tuned = get_peft_model(stock, LoraConfig(**options))
    for name, weight in tuned.named_parameters():
        if name.endswith(("embed_tokens.base_layer.weight", "lm_head.base_layer.weight")):
            weight.data += 0.5  # as a trainer may, which is why PEFT saves them
    tuned.save_pretrained(folder / "lora")
    return tuned.merge_and_unload().state_dict()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("base", "options"),
    [
        ("qwen2", {}),
        (
            "qwen2",
            {
                "use_rslora": True,
                "rank_pattern": {"up_proj": 2},
                "alpha_pattern": {r"1\.mlp\.up_proj": 30},
            },
        ),
        ("qwen2", {"target_modules": ["embed_tokens", "lm_head"]}),
        ("gpt2", {"fields": {"num_key_value_heads": 4}}),
        ("qwen3_moe", of_experts("gate_up_proj")),
        ("qwen3_moe", of_experts("down_proj") | {"use_rslora": True}),
        ("qwen3_moe", {"fields": EXPERTS, "target_modules": ["gate_proj", "up_proj", "gate"]}),
        (
            "qwen3_moe",
            of_experts("down_proj", "gate_up_proj")
            | {"rank_pattern": {"down_proj": 2}, "alpha_pattern": {"experts.gate_up_proj": 30}},
        ),
    ],
)
def test_a_merge_equals_pefts_own_and_an_adapter_finds_its_base(
    tmp_path, monkeypatch, base, options
):
    monkeypatch.setattr(reader, "_COPY_ELEMENTS", 200)
    expected = train(tmp_path, base, **options)
    plain, given, found = (
        load(tmp_path / "base"),
        load(tmp_path / "base", adapter=str(tmp_path / "lora")),
        load(tmp_path / "lora"),
    )
    for model in (given, found):
        torch.testing.assert_close(model.module.state_dict(), expected)
    assert plain.fingerprint != given.fingerprint == found.fingerprint


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_stacked_experts_are_merged_whole_and_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "_COPY_ELEMENTS", 2100)
    expected = train(tmp_path, "qwen3_moe", **of_experts("gate_up_proj", "down_proj"))
    stock = AutoModelForCausalLM.from_pretrained(tmp_path / "base").state_dict()
    save_file({k: v.clone() for k, v in stock.items()}, tmp_path / "base/model.safetensors")
    torch.testing.assert_close(load(tmp_path / "lora").module.state_dict(), expected)
    config = DFastLLMConfig(model=str(tmp_path / "lora"), dtype="float32")
    part, name = load_model(config, Shard(1, 2)).module, "model.layers.1.mlp.experts.down_proj"
    torch.testing.assert_close(part.get_parameter(name), expected[name].chunk(2, -1)[1])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"peft_version": "0.19.0"}, "older than 0.19.1"),
        ({"r": 8}, "its base is another"),
        ({"r": 2}, "its base is another"),
        ({"r": 3}, "do not have the rank 3"),
    ],
)
def test_experts_factors_that_could_be_misread_are_refused(tmp_path, changes, cause):
    train(tmp_path, "qwen3_moe", **of_experts("gate_up_proj"))
    path = tmp_path / "lora/adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(ModelLoadError, match=cause):
        load(tmp_path / "lora")


def lora_for(folder, factors, **options):
    folder.mkdir()
    config = {
        "peft_type": "LORA",
        "r": 2,
        "lora_alpha": 4,
        "base_model_name_or_path": LLADA,
    } | options
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(
        {f"base_model.model.{k}": v for k, v in factors.items()},
        folder / "adapter_model.safetensors",
    )
    return folder


def pair(module, outputs, inputs):
    return {
        f"{module}.lora_A.weight": torch.randn(2, inputs),
        f"{module}.lora_B.weight": torch.randn(outputs, 2),
    }


@pytest.mark.parametrize(
    ("name", "module", "ours"),
    [
        ("tiny-llada", "model.transformer.blocks.1.ff_out", "mlp.down_proj"),
        ("tiny-llada2-moe", "model.layers.1.attention.query_key_value", "self_attn.v_proj"),
    ],
)
def test_an_adapter_goes_through_the_familys_renames(tmp_path, name, module, ours):
    stored = load_file(FIXTURES / name / "model.safetensors")[f"{module}.weight"].float()
    factors = pair(module, *stored.shape)
    model = load(FIXTURES / name, adapter=str(lora_for(tmp_path / "lora", factors)))
    merged = model.module.model.layers[1].get_submodule(ours).weight
    right, left = factors.values()
    torch.testing.assert_close(merged, (stored + 2 * left @ right)[-len(merged) :])


@pytest.mark.parametrize(
    ("folder", "options", "more", "cause"),
    [
        ("lora", {"use_dora": True}, {}, "use_dora=True"),
        ("lora", {"bias": "all"}, {}, "bias='all'"),
        ("lora", {"modules_to_save": ["ff_out"]}, {}, "modules_to_save"),
        ("lora", {"init_lora_weights": "pissa"}, {}, "pissa"),
        ("lora", {"some_later_option": 1}, {}, "some_later_option"),
        ("lora", {"peft_type": "IA3"}, {}, "IA3, and not a LoRA"),
        ("lora", {}, {"lm_head.weight": torch.ones(1)}, "no LoRA factor"),
        ("lora", {}, {"lm_head.base_layer.weight": torch.ones(1)}, "no factors that fit it"),
        ("lora", {}, pair("model.transformer.blocks.9.ff_out", 3, 3), "its base is another"),
        ("lora", {}, pair("model.transformer.blocks.0.ff_out", 3, 3), "its base is another"),
        ("D2F_LLaDA_Lora", {}, {}, "own decoder"),
        ("linear_spec_lora", {}, {}, "draft passes"),
        (
            "lora",
            {"base_model_name_or_path": str(FIXTURES / "tiny-diffusion-gemma")},
            {},
            "encoder and decoder",
        ),
        ("lora", {"base_model_name_or_path": "/gone"}, {}, "give the base as --model"),
    ],
)
def test_an_adapter_that_a_merge_would_get_wrong_is_refused(tmp_path, folder, options, more, cause):
    with pytest.raises(ModelLoadError, match=re.escape(cause)):
        load(lora_for(tmp_path / folder, more, **options))


def test_an_adapter_of_a_tied_head_is_refused(tmp_path):
    stored = {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]}
    random_checkpoint(tmp_path / "base", "qwen2", {"tie_word_embeddings": True}, stored)
    with pytest.raises(ModelLoadError, match="the embedding and the head share"):
        load(tmp_path / "base", adapter=str(lora_for(tmp_path / "lora", pair("lm_head", 112, 32))))


@pytest.mark.parametrize(
    ("source", "path", "family", "is_guess"),
    [
        ("llada2.1", "LLaDA2.1-mini-sft/checkpoint-final", "llada2.1", True),
        ("llada2.1", "LLaDA2.1-mini", "llada2.1", False),
        ("llada2", "LLaDA2.1/LLaDA2.0-mini", "llada2", False),
        ("modernbert-chat", "ModernBERT-chat/final/checkpoint-500", "modernbert-chat", True),
    ],
)
def test_a_trainers_folder_takes_the_name_above_and_a_guess_is_a_warning(
    tmp_path, caplog, source, path, family, is_guess
):
    assert load(copy_checkpoint(f"recorded/{source}", tmp_path / path)).family.name == family
    assert ("--family says which" in caplog.text) == is_guess


def test_dllms_name_for_llada_moe_is_read(tmp_path):
    assert (
        load(
            copy_checkpoint("recorded/llada-moe", tmp_path / "a", model_type="lladamoe")
        ).family.name
        == "llada-moe"
    )


@pytest.mark.parametrize(
    ("path", "recorded", "expected"),
    [
        ("SDAR-8B-Chat", None, 4),
        ("SDAR-8B-Chat-b32", None, 32),
        ("SDAR-b64/final", None, 64),
        ("SDAR-b16", 8, 8),
        ("mine/snapshots/SDAR-b32", None, 32),
        ("models--JetLM--SDAR-b16/snapshots/0123abcd", None, 16),
    ],
)
def test_sdars_block_comes_from_its_config_or_else_its_name(tmp_path, path, recorded, expected):
    folder = copy_checkpoint("recorded/sdar", tmp_path / path, block_size=recorded)
    assert load(folder).block_length == expected


@pytest.mark.parametrize("name", ["recorded/sdar", "tiny-llada"])
def test_steps_per_block_gives_the_makers_tokens(models, name):
    cases = [
        c
        for c in reference(name)["cases"]
        if c["settings"]["steps"] and c["settings"]["block_length"]
    ]
    assert cases
    params = [
        whole.replace(
            steps=None,
            steps_per_block=whole.steps * whole.block_length // whole.max_tokens,
            confidence_threshold=whole.confidence_threshold or 1,
        )
        for whole in (params_of(case, ignore_eos=True) for case in cases)
    ]
    outputs = run(core_on(models(name)), [case["prompt_ids"] for case in cases], params)
    for case, tokens in zip(cases, tokens_of(outputs), strict=True):
        assert tokens[: len(case["output_ids"])] == case["output_ids"]


@pytest.mark.parametrize(
    ("fields", "warns"),
    [({"steps": 4}, True), ({"steps": 32}, False), ({"steps_per_block": 4}, False)],
)
def test_steps_that_look_like_a_cards_draw_a_warning(models, caplog, fields, warns):
    add(core_on(models("recorded/sdar")), [5], greedy(max_tokens=64, **fields))
    assert ("use steps_per_block" in caplog.text) == warns


@pytest.mark.parametrize(
    ("family", "threshold"), [("sdar", 0.85), ("llada2.1", 0.7), ("llada2", 0.9)]
)
def test_fast_is_never_stricter_than_the_makers(family, threshold):
    assert resolve_decoding(SamplingParams(), FAMILIES[family], 32).threshold == threshold


def test_edit_threshold_changes_what_is_edited_and_is_refused_where_nothing_is(models):
    params = greedy(mode="standard", confidence_threshold=0.5, block_length=8, ignore_eos=True)
    answers = [
        run(core_on(models("recorded/llada2.1")), [[5] * 9], params.replace(edit_threshold=value))
        for value in (None, 0.5, 0.0)
    ]
    assert tokens_of(answers[0]) == tokens_of(answers[1]) != tokens_of(answers[2])
    for name, more in (("recorded/sdar", {}), ("recorded/llada2.1", {"regex": "a"})):
        with pytest.raises(ValidationError, match="never edits"):
            add(core_on(models(name)), [5], greedy(edit_threshold=0, **more))
