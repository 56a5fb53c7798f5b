"""What DiffusionGemma adds to Gemma 4: self-conditioning, and two scalars for each layer."""

from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from dfastllm.engine.kernels.attention import (
    CAUSAL_ROLE,
    CONDITIONED_ROLE,
    GIVEN_ROLE,
    current_batch,
)


def extend(module: PreTrainedModel) -> None:
    """Give a Gemma 4 model the weights that it lacks."""
    from transformers.models.diffusion_gemma import modeling_diffusion_gemma as stock

    base: Any = module.base_model
    module.self_conditioning = stock.DiffusionGemmaSelfConditioning(base.config).to(module.dtype)
    for layer, kind in zip(base.layers, base.config.layer_types, strict=True):
        layer.attention_type = kind  # as other models' layers call it
        ones = torch.ones(1, dtype=module.dtype)
        layer.layer_scalar = nn.Buffer(ones, persistent=False)
        layer.causal_scalar, layer.canvas_scalar = nn.Buffer(ones.clone()), nn.Buffer(ones.clone())


class DiffusionGemmaBody:
    """See `Body`. The makers' encoder and decoder share their weights, so one pass runs both."""

    def __init__(self, module: PreTrainedModel) -> None:
        self._module: Any = module

    def __call__(
        self, token_ids: torch.Tensor, positions: torch.Tensor, read_rows: torch.Tensor
    ) -> torch.Tensor:
        """Run the layers."""
        base, hidden = self._module.model, embed(self._module, token_ids)[None]
        rotary = {k: base.rotary_emb(hidden, positions[None], k) for k in base.unique_layer_types}
        for layer, scalars in zip(base.layers, layer_scalars(base.layers), strict=True):
            angles = rotary[layer.attention_type]
            hidden = layer(hidden, shared_kv_states={}, position_embeddings=angles)
            hidden *= scalars[:, None]
        output: torch.Tensor = base.norm(hidden[0, read_rows])
        return output


def embed(module: Any, token_ids: torch.Tensor) -> torch.Tensor:
    """Return the first layer's input in the current pass: [tokens] -> [tokens, hidden]."""
    batch = current_batch.get()
    hidden: torch.Tensor = module.model.embed_tokens(token_ids)
    roles = batch.roles[:, None]
    # A given token is certain, so its expected embedding is its own.
    signal = torch.where(roles == GIVEN_ROLE, hidden, 0)
    signal = torch.where(roles == CONDITIONED_ROLE, batch.signals(), signal)
    return hidden.where(roles == CAUSAL_ROLE, module.self_conditioning(hidden, signal))


def layer_scalars(layers: Any) -> torch.Tensor:
    """Return what multiplies each layer's output in the current pass: [layers, tokens]."""
    causal = torch.stack([layer.causal_scalar for layer in layers])
    canvas = torch.stack([layer.canvas_scalar for layer in layers])
    return causal.where(current_batch.get().roles == CAUSAL_ROLE, canvas)


def expected_embedding(module: PreTrainedModel, probs: torch.Tensor) -> torch.Tensor:
    """Return what the next step is conditioned on: [rows, vocab] -> [rows, hidden]."""
    table: Any = module.get_input_embeddings()
    signal: torch.Tensor = probs.to(table.weight.dtype) @ table.weight
    return signal.mul_(table.embed_scale.to(signal.dtype))
