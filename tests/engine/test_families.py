"""Families that have no recorded reference, against a plain, uncached, dense-mask loop."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from dfastllm import DFastLLMConfig, DFastLLMEngine, ValidationError
from dfastllm.engine.kernels.fused_layers import FusedBody
from tests.support.checkpoints import EXPERTS, copy_checkpoint, plain_loop, random_checkpoint
from tests.support.cores import tokens_of
from tests.support.short_forms import long
from tests.support.tiny import chat, greedy

PROMPTS = [[5, 9, 33], list(range(10, 26)), list(range(40, 61))]


def stored(model_type, architecture, **more):
    return {"model_type": model_type, "architectures": [architecture], **more}


# By folder: family, base architecture, its fields, the stored fields, and the loop's settings.
FAMILIES = {
    "LLaDA-MoE": (
        "llada-moe",
        "qwen3_moe",
        EXPERTS | {"norm_topk_prob": False},
        stored(
            "llada", "LLaDAMoEModel", expert_intermediate_size=16, moe_intermediate_size="absent"
        )
        | {"norm_topk_prob": None, "qk_layernorm": True, "moe_layer_freq": [1, 1]},
        {"block": 32},
    ),
    "iLLaDA": (
        "illada",
        "llama",
        {"tie_word_embeddings": True},
        stored("illada", "ILLaDAForCausalLM", layer_norm_eps=None, resid_pdrop=0.0),
        {"block": 32},
    ),
    "SDAR": (
        "sdar",
        "qwen3",
        {},
        stored("sdar", "SDARForCausalLM"),
        {"block": 4, "grid": "start", "threshold": 0.85},
    ),
    "SDAR-MoE": (
        "sdar",
        "qwen3_moe",
        EXPERTS | {"norm_topk_prob": True},
        stored("sdar_moe", "SDARMoeForCausalLM", block_size=8),
        {"block": 8, "grid": "start", "threshold": 0.85},
    ),
    "Fast_dLLM_v2": (
        "fast-dllm-v2",
        "qwen2",
        {},
        stored("Fast_dLLM_Qwen", "Fast_dLLM_QwenForCausalLM", bd_size=16),
        {"block": 16, "grid": "start", "threshold": 0.95, "shift": 1, "sub_block": 8},
    ),
    "qwen2-mdlm": (
        "a2d-mdlm",
        "qwen2",
        {},
        stored("a2d-qwen2", "A2DQwen2LMHeadModel"),
        {"block": 32},
    ),
    "llama-bd3lm": (
        "a2d-bd3lm",
        "llama",
        {},
        stored("a2d-llama", "A2DLlamaLMHeadModel") | {"block_size": 32},
        {"block": 32, "grid": "end"},
    ),
    "ModernBERT-chat": (
        "modernbert-chat",
        "modernbert",
        {"local_attention": 16, "cls_token_id": 98, "sep_token_id": 99},
        stored("modernbert", "ModernBertForMaskedLM"),
        {"block": 32, "banned": range(97, 105)},
    ),
}


def load(folder):
    return DFastLLMEngine(DFastLLMConfig(model=str(folder), dtype="float32", threads=1))


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("checked", [(2,), long((0, 1))])
def test_standard_mode_equals_the_plain_loop(tmp_path, name, checked):
    family, base, base_fields, stored_fields, loop = FAMILIES[name]
    model = random_checkpoint(tmp_path / name, base, base_fields, stored_fields)
    length = 64 if loop["block"] == 32 else 21
    with load(tmp_path / name) as engine:
        assert engine.get_health().family == family
        assert isinstance(engine._core.model.body, FusedBody)
        params = greedy(mode="standard", max_tokens=length, ignore_eos=True)
        tokens = tokens_of(engine.generate_batch(PROMPTS, params))
        for row in checked:
            assert tokens[row] == plain_loop(model, PROMPTS[row], length, **loop)
        if "grid" in loop:
            for mode in ("fast", "turbo", "streaming"):
                both = [params.replace(mode=mode, cache=cache) for cache in (None, "none")]
                cached, uncached = engine.generate_batch(PROMPTS[-1:] * 2, both)
                assert cached.outputs[0].token_ids == uncached.outputs[0].token_ids


@pytest.mark.parametrize(
    ("name", "rule"),
    [("LLaDA2.0-mini", {"threshold": 0.95}), ("LLaDA2.1-mini", {"threshold": 0.7, "edit": 0.5})],
)
async def test_llada2_equals_the_plain_loop_with_and_without_editing(tmp_path, name, rule):
    folder = copy_checkpoint("tiny-llada2-moe", tmp_path / name)
    weights = load_file(folder / "model.safetensors")
    weights["lm_head.weight"] = weights["lm_head.weight"] * 4  # confident enough to edit
    save_file(weights, folder / "model.safetensors")
    with load(folder) as engine:
        params = greedy(mode="standard", max_tokens=21, block_length=8, ignore_eos=True)
        outputs = engine.generate_batch(PROMPTS, params)
        chunks = [chunk async for chunk in engine.generate_stream(PROMPTS[1], params)]
        model = engine._core.model.module  # its logits are checked in test_references.py
    model.set_attn_implementation("sdpa")
    actual = [output.outputs[0].token_ids for output in outputs]
    assert actual == [plain_loop(model, p, 21, block=8, grid="start", **rule) for p in PROMPTS]
    if "edit" in rule:
        unedited = (plain_loop(model, p, 21, block=8, grid="start", threshold=0.7) for p in PROMPTS)
        assert any(own != other for own, other in zip(actual, unedited, strict=True))
        assert [len(chunk.token_ids) for chunk in chunks if chunk.token_ids] == [8, 8, 5]


@pytest.mark.parametrize("base", ["qwen2", "qwen3"])
def test_greedy_qwen_equals_generate(tmp_path, base):
    fields = stored(base, f"{base.title()}ForCausalLM", block_size=64)  # nanoGPT's context length
    model = random_checkpoint(tmp_path / base, base, {}, fields)
    with load(tmp_path / base) as engine:
        outputs = engine.generate_batch(PROMPTS, greedy(ignore_eos=True))
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        options = {"max_new_tokens": 16, "eos_token_id": None, "suppress_tokens": range(105, 112)}
        expected = model.generate(torch.tensor([prompt]), do_sample=False, **options)
        assert output.outputs[0].token_ids == expected[0, len(prompt) :].tolist()


def test_a_blocks_storing_pass_rides_with_the_next_blocks_first(engines):
    engine = engines("tiny-bd3lm")
    before = engine.get_stats()
    output = engine.generate(
        [16] * 10, greedy(max_tokens=24, block_length=8, steps=6, ignore_eos=True)
    )
    assert output.metrics.forward_passes == 6
    assert engine.get_stats().tokens_fed - before.tokens_fed == (10 + 8 + 8) + 2 * (8 + 8 + 8)


def test_the_context_limit_counts_whole_blocks(engines):
    engine, params = (
        engines("tiny-llada2-moe"),
        greedy(max_tokens=40, block_length=100, steps=1, ignore_eos=True),
    )
    [choice] = engine.generate([16] * 490, params).outputs
    assert (len(choice.token_ids), choice.finish_reason) == (10, "length")
    with pytest.raises(ValidationError, match="no room"):
        engine.generate([16] * 500, params)


def test_a_suffix_needs_full_attention(engines):
    with pytest.raises(ValidationError, match="suffix needs a full-attention model"):
        engines("tiny-bd3lm").generate(chat("copy 1"), greedy(suffix="a"))
