"""The layers of Llama and its kin, run on the stock modules' weights in fewer operations."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import rms_norm, silu
from transformers import PreTrainedModel

from dfastllm.engine.kernels.attention import current_batch

# Their layers are all: norm, attention, residual, norm, MLP or experts, residual.
_BASE_TYPES = frozenset({"llama", "qwen2", "qwen3", "qwen3_moe", "glm4_moe"})

Rotation = Callable[[torch.Tensor], torch.Tensor]


def has_fused_body(module: PreTrainedModel) -> bool:
    """Return whether `FusedBody` knows a model's layers."""
    return module.config.model_type in _BASE_TYPES and module.config.hidden_act == "silu"


class FusedBody:
    """See `Body`. It works in place, and the last layer finishes only the rows that are read."""

    def __init__(self, module: PreTrainedModel) -> None:
        self._base: Any = module.base_model

    def __call__(
        self, token_ids: torch.Tensor, positions: torch.Tensor, read_rows: torch.Tensor
    ) -> torch.Tensor:
        """Run the layers."""
        base = self._base
        hidden = base.embed_tokens(token_ids)
        rotate, last = _rotation(*base.rotary_emb(hidden, positions[None])), base.layers[-1]
        for layer in base.layers:
            attended = _attend(layer.self_attn, _normed(layer.input_layernorm, hidden), rotate)
            if layer is last:
                hidden, attended = hidden[read_rows], attended[read_rows]
            hidden += layer.self_attn.o_proj(attended)
            hidden += _feed_forward(layer.mlp, _normed(layer.post_attention_layernorm, hidden))
        return _normed(base.norm, hidden)


def _normed(norm: Any, hidden: torch.Tensor) -> torch.Tensor:
    return rms_norm(hidden, hidden.shape[-1:], norm.weight, norm.variance_epsilon)


def _rotation(cos: torch.Tensor, sin: torch.Tensor) -> Rotation:
    """Given [1, tokens, width], rotate the first `width` numbers of [tokens, heads, dim]."""
    width, cos, sin = cos.shape[-1], cos[0, :, None], sin[0, :, None]
    sin[..., : width // 2].neg_()

    def rotate(heads: torch.Tensor) -> torch.Tensor:
        turning = heads[..., :width]
        swapped = turning.roll(width // 2, -1)
        turning.mul_(cos).addcmul_(swapped, sin)
        return heads

    return rotate


def _attend(attention: Any, hidden: torch.Tensor, rotate: Rotation) -> torch.Tensor:
    shape = (len(hidden), -1, attention.head_dim)
    query, key = attention.q_proj(hidden).view(shape), attention.k_proj(hidden).view(shape)
    if hasattr(attention, "q_norm"):
        query, key = _normed(attention.q_norm, query), _normed(attention.k_norm, key)
    value = attention.v_proj(hidden).view(shape)
    output = current_batch.get().attend(
        attention.layer_idx, rotate(query), rotate(key), value, attention.scaling, None
    )
    return output.flatten(1)


def _feed_forward(mlp: Any, hidden: torch.Tensor) -> Any:
    if hasattr(mlp, "experts"):
        return mlp(hidden[None])[0]
    return mlp.down_proj(silu(mlp.gate_proj(hidden), inplace=True).mul_(mlp.up_proj(hidden)))
