"""Nothing reads the last layer's other rows, so its MLP runs only on those that the head does."""

from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from dfastllm.engine.models.model import Body

# These twins' layers are all: norm, attention, residual, norm, MLP, residual.
_TWINS = frozenset({"llama", "qwen2", "qwen3", "qwen3_moe", "glm4_moe"})


class _LastLayer(nn.Module):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer = layer

    def forward(
        self, hidden: torch.Tensor, *, read_rows: torch.Tensor | None = None, **options: Any
    ) -> torch.Tensor:
        layer = self.layer
        hidden = hidden + layer.self_attn(layer.input_layernorm(hidden), **options)[0]
        if read_rows is not None:
            hidden = hidden[:, read_rows]
        output: torch.Tensor = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        return output


def trimmed_body(module: PreTrainedModel) -> Body | None:
    """Return a body that skips the unread rows, if the model's layers are of the known kind."""
    if module.config.model_type not in _TWINS:
        return None
    base: Any = module.base_model
    base.layers[-1] = _LastLayer(base.layers[-1])

    def body(
        token_ids: torch.Tensor, positions: torch.Tensor, read_rows: torch.Tensor | None
    ) -> torch.Tensor:
        output = base(input_ids=token_ids[None], position_ids=positions[None], read_rows=read_rows)
        hidden: torch.Tensor = output.last_hidden_state[0]
        return hidden

    return body
