"""Tiny random checkpoints in each family's format, and a plain loop to check them against."""

import json
import re
import shutil
from functools import partial

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM

from tests.support.tiny import FIXTURES

MASK = 100
SIZES = {
    "vocab_size": 112,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
    "initializer_range": 0.4,
    "pad_token_id": 97,
    "eos_token_id": 97,
    "bos_token_id": 98,
}
DECODER = {
    "num_key_value_heads": 2,
    "head_dim": 8,
    "rope_theta": 1000.0,
    "tie_word_embeddings": False,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


def copy_checkpoint(name, folder, **config_changes):
    shutil.copytree(FIXTURES / name, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | config_changes))
    return folder


def random_checkpoint(folder, base, base_fields, stored_fields):
    """Save a random stock model under another family's config, and return the stock model."""
    is_encoder = base.endswith("bert")
    fields = SIZES | ({} if is_encoder else DECODER) | base_fields
    torch.manual_seed(0)
    auto_class = AutoModelForMaskedLM if is_encoder else AutoModelForCausalLM
    model = auto_class.from_config(AutoConfig.for_model(base, **fields)).eval()
    folder.mkdir()
    weights = {}
    for name, tensor in model.state_dict().items():
        if not (match := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name)):
            weights[name] = tensor.clone()
        for number, expert in enumerate(tensor) if match else ():
            parts = match[2].split("_")
            for part, rows in zip(parts, expert.chunk(len(parts)), strict=True):
                weights[f"{match[1]}.{number}.{part}_proj.weight"] = rows.clone()
    save_file(weights, folder / "model.safetensors")
    stored = {name: value for name, value in (fields | stored_fields).items() if value != "absent"}
    (folder / "config.json").write_text(json.dumps(stored))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(FIXTURES / "tiny-llada" / name, folder)
    return model


def small_copy(name, folder):
    """Save a hub model's tokenizer and config, with two narrow layers of random weights."""
    config = AutoConfig.from_pretrained(name, dtype="float32")
    sizes = {key: value for key, value in SIZES.items() if not key.endswith("_id")}
    del sizes["vocab_size"], sizes["max_position_embeddings"]
    sizes |= {"hidden_dim": 48, "num_key_value_heads": 2, "head_dim": 8}
    for key in filter(partial(hasattr, config), sizes):
        setattr(config, key, sizes[key])
    if hasattr(config, "layer_types"):
        config.layer_types = config.layer_types[:2]
    is_encoder = "bert" in config.model_type
    torch.manual_seed(0)
    auto_class = AutoModelForMaskedLM if is_encoder else AutoModelForCausalLM
    auto_class.from_config(config).save_pretrained(folder)
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(hf_hub_download(name, file), folder)
    return folder


def dense_probs(model, ids, block_of=None):
    """One uncached pass of a stock model, with the mask written out."""
    length = len(ids)
    blocks = torch.tensor([block_of(i) if block_of else 0 for i in range(length)])
    mask = torch.zeros(length, length).masked_fill(blocks[None] > blocks[:, None], -torch.inf)
    mask = None if model.config.model_type == "modernbert" else mask[None, None]
    with torch.no_grad():
        return model(torch.tensor([ids]), attention_mask=mask).logits[0].softmax(dim=-1)


def plain_loop(model, prompt, length, *, block, grid=None, banned=(MASK,), **rule):
    """Greedy decoding as the papers describe it. `grid` is None, "start" or "end"."""
    start = len(prompt)
    offset = 0 if grid == "start" else -start % block
    total = -(-(start + length) // block) * block if grid == "start" else start + length
    ids = prompt + [MASK] * (total - start)

    def block_of(position):
        return (position + offset) // block

    def predict(positions):
        probs = dense_probs(model, ids, block_of if grid else None)
        probs[:, [*banned, *range(105, 112)]] = 0
        best = probs.max(dim=-1)
        rows = {p: p - rule.get("shift", 0) for p in positions}
        return {p: (best.values[row].item(), best.indices[row].item()) for p, row in rows.items()}

    for number in range(block_of(start), block_of(total - 1) + 1):
        own = [p for p in range(start, total) if block_of(p) == number]
        if rule.get("shift") and own[0] % block == 0:
            ids[own[0]] = predict(own[:1])[own[0]][1]
        piece = rule.get("sub_block", block)
        for sub in sorted({(p + offset) % block // piece for p in own}):
            _fill(ids, [p for p in own if (p + offset) % block // piece == sub], predict, rule)
    return ids[start : start + length]


def _fill(ids, positions, predict, rule):
    edit_passes = 0
    while edit_passes < 16:
        guesses = predict(positions)
        masked = [p for p in positions if ids[p] == MASK]
        chosen = [p for p in masked if guesses[p][0] >= rule.get("threshold", 2)]
        chosen += [max(masked, key=lambda p: guesses[p][0])] if masked else []
        chosen += [
            p
            for p in positions
            if p not in masked and guesses[p][0] > rule.get("edit", 2) and guesses[p][1] != ids[p]
        ]
        if not chosen:
            return
        edit_passes += not masked
        for position in chosen:
            ids[position] = guesses[position][1]
