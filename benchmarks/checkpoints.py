"""Checkpoints for timing, mostly of SmolLM2-135M's shape. They talk nonsense."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from benchmarks.support import FIXTURES
from dfastllm.engine.models.checkpoint import Checkpoint

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MASK_ID = 3  # a special token that SmolLM2 has no use for in a chat

_TO_LLADA = {
    "model.embed_tokens": "model.transformer.wte",
    "model.norm": "model.transformer.ln_f",
    "model.layers": "model.transformer.blocks",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ff_norm",
    "self_attn.o_proj": "attn_out",
    "self_attn.": "",
    "mlp.gate_proj": "ff_proj",
    "mlp.up_proj": "up_proj",
    "mlp.down_proj": "ff_out",
}


def as_llada(folder: Path, layers: int = 30, vocabulary: int = 49152) -> str:
    """Write SmolLM2's weights, or its first layers and tokens, in LLaDA's format."""
    source, weights = Checkpoint(SMOLLM2), {}
    for name, tensor in load_file(source.weight_files()[0]).items():
        if (layer := re.search(r"layers\.(\d+)", name)) and int(layer[1]) >= layers:
            continue
        for old, new in _TO_LLADA.items():
            name = name.replace(old, new)
        weights[name] = tensor[:vocabulary].clone() if ".wte." in name else tensor
    llama = source.read_json("config.json")
    config = json.loads((FIXTURES / "tiny-llada/config.json").read_text()) | {
        "d_model": llama["hidden_size"],
        "n_heads": llama["num_attention_heads"],
        "n_kv_heads": llama["num_key_value_heads"],
        "mlp_hidden_size": llama["intermediate_size"],
        "max_sequence_length": llama["max_position_embeddings"],
        "rope_theta": llama["rope_theta"],
        "n_layers": layers,
        "embedding_size": vocabulary,
        "vocab_size": vocabulary,
        "weight_tying": True,
        "pad_token_id": llama["pad_token_id"],
        "eos_token_id": llama["eos_token_id"],
    }
    return _write(folder, source, config, weights)


def as_block_causal(folder: Path) -> str:
    """Write random weights of SmolLM2's shape as an a2d block-diffusion model."""
    source, generator = Checkpoint(SMOLLM2), torch.Generator().manual_seed(0)
    weights = {
        name: torch.randn(t.shape, generator=generator) * 0.02
        if t.dim() > 1
        else torch.ones_like(t)
        for name, t in load_file(source.weight_files()[0]).items()
    }
    names = {"model_type": "a2d-llama", "architectures": ["A2DLlamaLMHeadModel"], "block_size": 32}
    return _write(folder / "bd3lm", source, source.read_json("config.json") | names, weights)


def one_layer(name: str, folder: Path) -> str:
    """Write one of the tests' random checkpoints, cut to its first layer."""
    shutil.copytree(FIXTURES / "recorded" / name, folder := folder / name)
    weights = load_file(folder / "model.safetensors")
    kept = {key: t.clone() for key, t in weights.items() if not re.search(r"layers\.[1-9]", key)}
    save_file(kept, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"num_hidden_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def gemma_canvas(folder: Path) -> str:
    """Write the tests' DiffusionGemma with the full model's canvas and window."""
    shutil.copytree(FIXTURES / "tiny-diffusion-gemma", folder)
    config = json.loads((folder / "config.json").read_text()) | {"canvas_length": 256}
    config["text_config"] |= {"sliding_window": 1024, "max_position_embeddings": 8192}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def _write(
    folder: Path, source: Checkpoint, config: dict[str, Any], weights: dict[str, torch.Tensor]
) -> str:
    folder.mkdir(parents=True)
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"mask_token_id": _MASK_ID}))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(source.folder / name, folder)
    return str(folder)
