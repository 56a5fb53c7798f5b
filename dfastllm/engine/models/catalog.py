"""The record that describes a model family, and every supported family."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from dfastllm.api.params import Remasking
from dfastllm.engine.models.geometry import (
    Causal,
    CausalPrefix,
    EndAlignedBlocks,
    FullAttention,
    Geometry,
    GridBlocks,
)


@dataclass(frozen=True)
class ThoughtFormat:
    """How a model writes a thought, if its vocabulary has these tokens.

    Attributes:
        open: The token that begins it.
        close: The token that ends it.
        header: Text behind `open` that is not part of it.
        cue: A prompt that ends so gets an empty thought even when thinking is off.
        switch: The token in a prompt that turns thinking on.
        is_in_canvas: An empty thought that we supply starts the first block, but for a label.
    """

    open: str = "<think>"
    close: str = "</think>"
    header: str = ""
    cue: str | None = None
    switch: str | None = None
    is_in_canvas: bool = False


@dataclass(frozen=True, kw_only=True)
class FamilyDefaults:
    """The makers' own sampler, which `standard` mode reproduces.

    Attributes:
        schedule: How a number of steps becomes a quota of tokens for each pass.
        block_length: None for one block over the whole answer; if it attends by blocks, unknown.
        sub_block_length: Fill a block in pieces of this size, left to right.
        remasking: The order of commits.
        threshold: Besides the quota, commit every position this confident.
        tempered: Confidence is measured after temperature, top-k and top-p.
        nucleus_first: Top-p applies before top-k.
        quota_is_cap: Given both steps and a threshold, the quota is an upper limit, not a lower.
        edit_threshold: A token of the open block gives way to a different one this confident.
        max_edit_passes: Most passes over a block that has no open position left.
    """

    schedule: Literal["even", "linear", "dream"] = "even"
    block_length: int | None = 32
    sub_block_length: int | None = None
    remasking: Remasking = "low_confidence"
    threshold: float | None = None
    tempered: bool = False
    nucleus_first: bool = False
    quota_is_cap: bool = False
    edit_threshold: float | None = None
    max_edit_passes: int = 16


@dataclass(frozen=True, kw_only=True)
class Family:
    """How to run a kind of checkpoint on its stock transformers architecture.

    Attributes:
        name: What `--family` takes.
        base_types: The base architecture's `model_type`, by the checkpoint's.
        architectures: The `architectures` entries that belong here; empty accepts any.
        name_pattern: Tells this family, by the checkpoint's name, from one with the same files.
        usual_name: Matches the names that belong to a family with no `name_pattern`.
        geometry: Its attention pattern and its shift.
        noise: What stands at the open positions, as the loader names it.
        self_conditions: Its open block is also fed the last step's predictions.
        config_section: The part of the config that describes the language model.
        config_requires: Config fields that, where present, must have one of these values.
        config_renames: The base architecture's config fields, by the checkpoint's.
        config_overrides: Fields set on the base architecture's config whatever the checkpoint says.
        weight_renames: Regular expressions and replacements, applied in order.
        unused_weights: Matches the weights of parts that are never run.
        mask_token: The mask's text, for checkpoints whose files do not give its id.
        mask_id: The mask's id, as the last resort.
        stop_tokens: Texts of tokens that end an answer, used if the vocabulary has them.
        label_ending: The token behind a label, and the one that then pads its canvas.
        stop_strings: Plain text that ends an answer.
        encoder: Text is framed by separators, and special tokens are never generated.
        needs_bos: Every prompt starts with BOS, whether or not its tokenizer adds that.
        chat_template: Used if the tokenizer has none.
        template_options: Variables for the chat template.
        thought: How it thinks.
        block_in_name: Finds the block length in the name of a checkpoint that does not record it.
        makers_blocks: The block lengths that the makers' checkpoints do not record, by their names.
        context_length: The context that it was trained on, where its config states a longer one.
        defaults: The makers' sampler.
    """

    name: str
    base_types: Mapping[str, str]
    architectures: tuple[str, ...] = ()
    name_pattern: str | None = None
    usual_name: str | None = None
    geometry: Geometry = field(default_factory=FullAttention)
    noise: str = "masks"
    self_conditions: bool = False
    config_section: str | None = None
    config_requires: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    config_renames: Mapping[str, str] = field(default_factory=dict)
    config_overrides: Mapping[str, Any] = field(default_factory=dict)
    weight_renames: tuple[tuple[str, str], ...] = ()
    unused_weights: str | None = None
    mask_token: str | None = None
    mask_id: int | None = None
    stop_tokens: tuple[str, ...] = ()
    label_ending: tuple[str, ...] = ()
    stop_strings: tuple[str, ...] = ()
    encoder: bool = False
    needs_bos: bool = False
    chat_template: str | None = None
    template_options: Mapping[str, Any] = field(default_factory=dict)
    thought: ThoughtFormat = ThoughtFormat()
    block_in_name: str | None = None
    makers_blocks: Mapping[str, int] = field(default_factory=dict)
    context_length: int | None = None
    defaults: FamilyDefaults = FamilyDefaults()

    def renamed(self, weight: str) -> str:
        """Return the base architecture's name for one of a checkpoint's weights."""
        for pattern, replacement in self.weight_renames:
            weight = re.sub(pattern, replacement, weight)
        return weight


_OFF = (False, None)

LLADA = Family(
    name="llada",
    base_types={"llada": "llama"},
    architectures=("LLaDAModelLM",),
    config_requires={
        "block_type": ("llama",),
        "layer_norm_type": ("rms",),
        "activation_type": ("silu",),
        "rope": (True,),
        "layer_norm_with_affine": (True,),
        "block_group_size": (1,),
        "clip_qkv": (None,),
        "alibi": _OFF,
        "include_bias": _OFF,
        "include_qkv_bias": _OFF,
        "bias_for_layer_norm": _OFF,
        "attention_layer_norm": _OFF,
        "multi_query_attention": _OFF,
        "input_emb_norm": _OFF,
        "scale_logits": _OFF,
    },
    config_renames={
        "d_model": "hidden_size",
        "n_layers": "num_hidden_layers",
        "n_heads": "num_attention_heads",
        "n_kv_heads": "num_key_value_heads",
        "mlp_hidden_size": "intermediate_size",
        "embedding_size": "vocab_size",
        "max_sequence_length": "max_position_embeddings",
        "weight_tying": "tie_word_embeddings",
        "activation_type": "hidden_act",
    },
    weight_renames=(
        (r"^model\.transformer\.wte\.", "model.embed_tokens."),
        (r"^model\.transformer\.ln_f\.", "model.norm."),
        (r"^model\.transformer\.ff_out\.", "lm_head."),
        (r"^model\.transformer\.blocks\.", "model.layers."),
        (r"\.attn_norm\.", ".input_layernorm."),
        (r"\.ff_norm\.", ".post_attention_layernorm."),
        (r"\.([qkv]_proj)\.", r".self_attn.\1."),
        (r"\.attn_out\.", ".self_attn.o_proj."),
        (r"\.up_proj\.", ".mlp.up_proj."),
        (r"\.ff_proj\.", ".mlp.gate_proj."),
        (r"\.ff_out\.", ".mlp.down_proj."),
    ),
    mask_token="<|mdm_mask|>",
    stop_tokens=("<|eot_id|>",),
)

ILLADA = Family(
    name="illada",
    base_types={"illada": "llama"},
    architectures=("ILLaDAForCausalLM",),
    config_requires={"layer_norm_eps": (None,)},  # any value would mean LayerNorm
    mask_token="<[MASK]>",
    mask_id=5,
)

LLADA_MOE = Family(
    name="llada-moe",
    base_types={"llada": "qwen3_moe", "lladamoe": "qwen3_moe"},
    architectures=("LLaDAMoEModel", "LLaDAMoEModelLM"),
    config_requires={
        "qk_layernorm": (True,),
        "moe_router_enable_expert_bias": _OFF,
        "moe_router_score_function": ("softmax", None),
        "shared_expert_intermediate_size": (None,),
        "routed_scaling_factor": (1, None),
        "partial_rotary_factor": (1, None),
        "clip_qkv": (None,),
        "moe_layer_freq": (1,),
    },
    config_renames={"expert_intermediate_size": "moe_intermediate_size"},
    config_overrides={"norm_topk_prob": False},
    mask_token="<|mask|>",
    stop_tokens=("<|role_end|>",),
)

LLADA2 = Family(
    name="llada2",
    base_types={"llada2_moe": "glm4_moe", "llada2_moe_veomni": "glm4_moe"},
    architectures=("LLaDA2MoeModelLM",),
    usual_name=r"llada-?2([._]0|(?![._]?\d))",
    geometry=GridBlocks(),
    config_requires={
        "expert_capacity": (None,),  # LLaDA2.2 routes by block
        "score_function": ("sigmoid",),
        "use_qk_norm": (True,),
        "use_rmsnorm": (True,),
        "norm_topk_prob": (True,),
        "moe_router_enable_expert_bias": (True,),
        "use_bias": _OFF,
        "norm_head": _OFF,
        "norm_softmax": _OFF,
    },
    config_renames={
        "num_experts": "n_routed_experts",
        "num_shared_experts": "n_shared_experts",
        "use_qkv_bias": "attention_bias",
    },
    config_overrides={"use_qk_norm": True},
    weight_renames=(
        (r"\.word_embeddings\.", ".embed_tokens."),
        (r"\.attention\.dense\.", ".self_attn.o_proj."),
        (r"\.attention\.query_layernorm\.", ".self_attn.q_norm."),
        (r"\.attention\.key_layernorm\.", ".self_attn.k_norm."),
        (r"\.attention\.query_key_value\.", ".self_attn.qkv_proj."),
        (r"\.gate\.expert_bias$", ".gate.e_score_correction_bias"),
    ),
    mask_token="<|mask|>",
    stop_tokens=("<|role_end|>",),
    defaults=FamilyDefaults(threshold=0.95, tempered=True),
)

LLADA2_1 = replace(
    LLADA2,
    name="llada2.1",
    name_pattern=r"llada-?2[._]1",
    defaults=FamilyDefaults(threshold=0.7, tempered=True, edit_threshold=0.5),
)

DREAM = Family(
    name="dream",
    base_types={"Dream": "qwen2"},
    architectures=("DreamModel",),  # DreamForCausalLM is Dream-Reasoner: block-causal, unshifted
    geometry=FullAttention(shift=1),
    config_requires={"use_mrope": _OFF},
    mask_token="<|mask|>",
    stop_tokens=("<|im_end|>", "<|dlm_pad|>"),
    context_length=2048,
    defaults=FamilyDefaults(
        schedule="dream",
        block_length=None,
        remasking="entropy",
        tempered=True,
        nucleus_first=True,
        quota_is_cap=True,
    ),
)

SDAR = Family(
    name="sdar",
    base_types={"sdar": "qwen3", "sdar_moe": "qwen3_moe"},
    architectures=("SDARForCausalLM", "SDARMoeForCausalLM"),
    geometry=GridBlocks(),
    mask_token="<|MASK|>",
    block_in_name=r"(?:^|[-_])b(8|16|32|64)(?:[-_]|$)",
    stop_tokens=("<|im_end|>",),
    defaults=FamilyDefaults(block_length=4, threshold=0.85, tempered=True),
)

FAST_DLLM_V2 = Family(
    name="fast-dllm-v2",
    base_types={"Fast_dLLM_Qwen": "qwen2"},
    architectures=("Fast_dLLM_QwenForCausalLM",),
    geometry=GridBlocks(shift=1),
    config_renames={"bd_size": "block_size"},
    mask_id=151665,
    stop_tokens=("<|im_end|>",),
    defaults=FamilyDefaults(sub_block_length=8, threshold=0.95, tempered=True),
)

A2D_MDLM = Family(
    name="a2d-mdlm",
    base_types={"a2d-qwen3": "qwen3", "a2d-qwen2": "qwen2", "a2d-llama": "llama"},
    name_pattern="mdlm",
    mask_token="<|mask|>",
    stop_tokens=("<|im_end|>", "<|eot_id|>", "<|endoftext|>"),
    template_options={"enable_thinking": False},
    defaults=FamilyDefaults(schedule="linear"),
)

A2D_BD3LM = replace(
    A2D_MDLM,
    name="a2d-bd3lm",
    name_pattern="bd3lm",
    geometry=EndAlignedBlocks(),
    makers_blocks={
        "qwen3-0.6b-diffusion-bd3lm-v0.1": 32,
        "qwen2.5-coder-0.5b-instruct-diffusion-bd3lm-v0.1": 32,
    },
    defaults=FamilyDefaults(schedule="linear", block_length=None),  # a flag of their trainer
)

MASKED_LM = Family(
    name="masked-lm",
    base_types={
        name: name for name in ("modernbert", "bert", "distilbert", "roberta", "xlm-roberta")
    },
    usual_name=r"modernbert-?(base|large)$",
    config_requires={"position_embedding_type": ("absolute",), "is_decoder": _OFF},
    weight_renames=((r"\.gamma$", ".weight"), (r"\.beta$", ".bias")),
    encoder=True,
)

MODERNBERT_CHAT = replace(
    MASKED_LM,
    name="modernbert-chat",
    base_types={"modernbert": "modernbert"},
    name_pattern=r"(\b|_)chat(\b|_)",
    stop_tokens=("[PAD]",),
    stop_strings=("\n[/Answer]", "[/Answer]"),
    chat_template=(
        "{% set tags = {'system': 'SYS', 'user': 'Question', 'assistant': 'Answer'} %}"
        "{% for turn in messages %}"
        "{% set tag = tags.get(turn.role) or raise_exception('unknown role ' ~ turn.role) %}"
        "{{ '[%s]\\n%s\\n[/%s]\\n\\n' | format(tag, turn.content | trim, tag) }}"
        "{% endfor %}"
        "{{ '[Answer]\\n' if add_generation_prompt else '' }}"
    ),
    defaults=FamilyDefaults(schedule="linear"),
)

DIFFUSION_GEMMA = Family(
    name="diffusion-gemma",
    base_types={"diffusion_gemma": "gemma4_text"},
    architectures=("DiffusionGemmaForBlockDiffusion",),
    geometry=CausalPrefix(),
    noise="uniform",
    self_conditions=True,
    config_section="text_config",
    config_requires={"use_bidirectional_attention": ("vision", None)},
    config_renames={"canvas_length": "block_size"},
    config_overrides={
        "enable_moe_block": True,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0,
        "num_kv_shared_layers": 0,
        "final_logit_softcapping": 30.0,
    },
    weight_renames=(
        (r"^model\.encoder\.language_model\.(.*)\.layer_scalar$", r"model.\1.causal_scalar"),
        (r"\.layer_scalar$", ".canvas_scalar"),
        (r"^model\.decoder\.self_conditioning\.", "self_conditioning."),
        (r"^model\.decoder\.", "model."),
    ),
    unused_weights=r"\.(vision_tower|embed_vision)\.",
    stop_tokens=("<turn|>", "<|tool_response>"),
    label_ending=("<turn|>", "<pad>"),
    needs_bos=True,
    thought=ThoughtFormat(
        "<|channel>", "<channel|>", "thought\n", "<|turn>model\n", "<|think|>", is_in_canvas=True
    ),
    defaults=FamilyDefaults(block_length=256, threshold=0.9),  # the threshold is for grammars
)

NEMOTRON = Family(
    name="nemotron",
    base_types={"nemotron_labs_diffusion": "ministral3"},
    architectures=("NemotronLabsDiffusionModel",),
    geometry=CausalPrefix(shifts_first=True),
    config_requires={"dlm_paradigm": ("bidirectional",), "sliding_window": (None,)},
    config_overrides={"pad_token_id": None},
    weight_renames=((r"^encoder\.", "model."), (r"^diffusion_head\.", "lm_head.")),
    stop_tokens=("<|im_end|>",),
)

AUTOREGRESSIVE = Family(
    name="autoregressive",
    base_types={name: name for name in ("llama", "qwen2", "qwen3", "qwen3_moe", "gpt2")}
    | {**NEMOTRON.base_types},
    architectures=(
        "LlamaForCausalLM",
        "Qwen2ForCausalLM",
        "Qwen3ForCausalLM",
        "Qwen3MoeForCausalLM",
        "GPT2LMHeadModel",
    ),
    geometry=Causal(shift=1),
    config_overrides={"pad_token_id": None},  # or GPT-2 waits for the device, to look for padding
    weight_renames=((r"^(h|wte|wpe|ln_f)\.", r"transformer.\1."), *NEMOTRON.weight_renames),
    defaults=FamilyDefaults(block_length=1),
)

FAMILIES = {
    family.name: family
    for family in (
        LLADA,
        ILLADA,
        LLADA_MOE,
        LLADA2,
        LLADA2_1,
        DREAM,
        SDAR,
        FAST_DLLM_V2,
        A2D_MDLM,
        A2D_BD3LM,
        DIFFUSION_GEMMA,
        NEMOTRON,
        MASKED_LM,
        MODERNBERT_CHAT,
        AUTOREGRESSIVE,
    )
}
