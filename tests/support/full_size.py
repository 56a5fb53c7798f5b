"""Facts about the full-size checkpoints: the config fields that matter, and their weights' names.

Each entry holds the family, billions of parameters, the config and the names (none if unknown).
"""

import json


def names(top, layer_prefix, layers, in_layer):
    within = [f"{layer_prefix}.{n}.{name}" for n in layers for name in in_layer]
    return [name if name.endswith("bias") else f"{name}.weight" for name in (*top, *within)]


def qwen(model_type, architecture, layers, width, heads, kv_heads, mlp, vocab, **more):
    return {
        "model_type": model_type,
        "architectures": [architecture],
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": mlp,
        "vocab_size": vocab,
        "max_position_embeddings": 32768,
        "rope_theta": 1_000_000,
        "rope_scaling": None,
        "sliding_window": None,
        "use_sliding_window": False,
        "tie_word_embeddings": False,
        **more,
    }


def sdar(layers, width, heads, mlp, **more):
    return qwen(
        "sdar", "SDARForCausalLM", layers, width, heads, 8, mlp, 151936, head_dim=128, **more
    )


def llada2(model_type, layers, width, heads, mlp, expert_width):
    return qwen(model_type, "LLaDA2MoeModelLM", layers, width, heads, 4, mlp, 157184) | {
        "head_dim": 128,
        "rope_theta": 600_000,
        "partial_rotary_factor": 0.5,
        "sliding_window": 4096,
        "moe_intermediate_size": expert_width,
        "first_k_dense_replace": 1,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "num_shared_experts": 1,
        "n_group": 8,
        "topk_group": 4,
        "use_qkv_bias": False,
        "pad_token_id": 156892,
    }


NORMS = ["input_layernorm", "post_attention_layernorm"]
MLP = [f"{part}_proj" for part in ("gate", "up", "down")]
QWEN_TOP = ["lm_head", "model.embed_tokens", "model.norm"]
QWEN_LAYER = [*NORMS, *(f"mlp.{name}" for name in MLP), *(f"self_attn.{x}_proj" for x in "qkvo")]
DREAM_NAMES = names(
    QWEN_TOP, "model.layers", range(28), QWEN_LAYER + [f"self_attn.{x}_proj.bias" for x in "qkv"]
)
SDAR_NAMES = names(
    QWEN_TOP, "model.layers", range(36), [*QWEN_LAYER, "self_attn.q_norm", "self_attn.k_norm"]
)
LLADA_NAMES = names(
    [f"model.transformer.{name}" for name in ("wte", "ln_f", "ff_out")],
    "model.transformer.blocks",
    range(32),
    [
        "attn_norm",
        "attn_out",
        "ff_norm",
        "ff_out",
        *(f"{x}_proj" for x in ("q", "k", "v", "ff", "up")),
    ],
)
LLADA = {
    "model_type": "llada",
    "architectures": ["LLaDAModelLM"],
    "d_model": 4096,
    "n_layers": 32,
    "n_heads": 32,
    "n_kv_heads": 32,
    "mlp_hidden_size": 12288,
    "vocab_size": 126464,
    "embedding_size": 126464,
    "max_sequence_length": 4096,
    "rope_theta": 500_000,
    "weight_tying": False,
    "flash_attention": True,
    "multi_query_attention": None,
}
DREAM_SIZES = (28, 3584, 28, 4, 18944, 152064)
LLADA2_MINI = llada2("llada2_moe", 20, 2048, 16, 5120, 512)


def nemotron(layers, width, mlp, factor):
    rope = {"rope_type": "yarn", "rope_theta": 1_000_000, "factor": factor}
    rope |= {"original_max_position_embeddings": 16384, "llama_4_scaling_beta": 0.1}
    sizes = (layers, width, 32, 8, mlp, 131072)
    fields = qwen("nemotron_labs_diffusion", "NemotronLabsDiffusionModel", *sizes, head_dim=128)
    del fields["rope_scaling"]
    top = ["diffusion_head", "encoder.embed_tokens", "encoder.norm"]
    return fields | {"rope_parameters": rope}, names(
        top, "encoder.layers", range(layers), QWEN_LAYER
    )


GEMMA_LAYERS = (["sliding_attention"] * 5 + ["full_attention"]) * 5
GEMMA = {
    "model_type": "diffusion_gemma",
    "architectures": ["DiffusionGemmaForBlockDiffusion"],
    "canvas_length": 256,
    "text_config": {
        "num_hidden_layers": 30,
        "layer_types": GEMMA_LAYERS,
        "hidden_size": 2816,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 256,
        "num_global_key_value_heads": 2,
        "global_head_dim": 512,
        "intermediate_size": 2112,
        "moe_intermediate_size": 704,
        "num_experts": 128,
        "top_k_experts": 8,
        "vocab_size": 262144,
        "sliding_window": 1024,
        "use_bidirectional_attention": "vision",
    },
}


def narrow_gemma(folder):
    """Write the config of a Gemma with all 30 layers, in which rounding grows the most."""
    sizes = {"hidden_size": 64, "intermediate_size": 32, "moe_intermediate_size": 32}
    sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1, "num_global_key_value_heads": 1}
    sizes |= {"head_dim": 128, "global_head_dim": 128, "num_experts": 32, "vocab_size": 512}
    config = GEMMA | {"text_config": GEMMA["text_config"] | sizes}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


GEMMA_LAYER = [
    *(f"{name}.weight" for name in NORMS),
    *(f"pre_feedforward_layernorm{n}.weight" for n in ("", "_2")),
    *(f"post_feedforward_layernorm{n}.weight" for n in ("", "_1", "_2")),
    *(f"mlp.{name}.weight" for name in MLP),
    *(f"self_attn.{name}.weight" for name in ("q_proj", "k_proj", "o_proj", "q_norm", "k_norm")),
    *(f"router.{name}" for name in ("proj.weight", "scale", "per_expert_scale")),
    *("experts.gate_up_proj", "experts.down_proj", "layer_scalar"),
]
GEMMA_NAMES = [
    *(f"model.decoder.{name}.weight" for name in ("embed_tokens", "norm")),
    *(f"model.decoder.self_conditioning.{name}.weight" for name in (*MLP, "pre_norm")),
    *(f"model.encoder.language_model.layers.{n}.layer_scalar" for n in range(30)),
    *(f"model.decoder.layers.{n}.{name}" for n in range(30) for name in GEMMA_LAYER),
    *(f"model.decoder.layers.{n}.self_attn.v_proj.weight" for n in range(30) if n % 6 < 5),
]

FULL_SIZE = {
    "diffusiongemma-26B-A4B-it": ("diffusion-gemma", 25.25, GEMMA, GEMMA_NAMES),
    "Nemotron-Labs-Diffusion-3B-Base": ("nemotron", 3.832, *nemotron(26, 3072, 9216, 0.25)),
    "Nemotron-Labs-Diffusion-8B": ("nemotron", 8.490, *nemotron(34, 4096, 14336, 16.0)),
    "LLaDA-8B-Instruct": ("llada", 8.016, LLADA, LLADA_NAMES),
    "Dream-v0-Instruct-7B": (
        "dream",
        7.616,
        qwen("Dream", "DreamModel", *DREAM_SIZES),
        DREAM_NAMES,
    ),
    "Fast_dLLM_v2_7B": (
        "fast-dllm-v2",
        7.616,
        qwen("Fast_dLLM_Qwen", "Fast_dLLM_QwenForCausalLM", *DREAM_SIZES, bd_size=32),
        [],
    ),
    "SDAR-1.7B-Chat": ("sdar", 2.03, sdar(28, 2048, 16, 6144), []),
    "SDAR-4B-Chat": (
        "sdar",
        4.41,
        sdar(36, 2560, 32, 9728, attn_implementation="flex_attention"),
        SDAR_NAMES,
    ),
    "SDAR-4B-Chat-training": (
        "sdar",
        4.41,
        sdar(36, 2560, 32, 9728, block_size=4, mask_token_id=151669),
        [],
    ),
    "SDAR-8B-Chat": ("sdar", 8.19, sdar(36, 4096, 32, 12288), SDAR_NAMES),
    "SDAR-30B-A3B-Chat": (
        "sdar",
        30.5,
        qwen("sdar_moe", "SDARMoeForCausalLM", 48, 2048, 32, 4, 6144, 151936, head_dim=128)
        | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
        [],
    ),
    "LLaDA2.0-mini": ("llada2", 16.26, LLADA2_MINI, []),
    "LLaDA2.1-mini": ("llada2.1", 16.26, LLADA2_MINI, []),
    "LLaDA2.0-flash-training": (
        "llada2",
        102.9,
        llada2("llada2_moe_veomni", 32, 4096, 32, 9216, 1024),
        [],
    ),
}
