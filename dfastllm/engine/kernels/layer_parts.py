"""Where each stock architecture keeps the parts that the fused body runs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from dfastllm.engine.kernels.layer_ops import ACTIVATIONS, Norm


class LayerParts(NamedTuple):
    """One layer.

    Attributes:
        attention_norm: None if the embedding has normalised the first layer's input.
        qkv: Three products, or one with all their outputs.
        head_norms: For the queries and the keys, if they are normalised.
        scale: Of the attention's scores.
        window: How far a token sees; None if it sees all.
        rope: Its key in `BodyParts.rotary`; None if positions are only in the embedding.
        output: The product behind the attention.
        mlp_norm: Between the attention and the MLP.
        up: The MLP's first products, any gate first; or one with all their outputs.
        down: The MLP's last product; or, where there is no `up`, a whole block of experts.
    """

    attention_norm: Norm | None
    qkv: Sequence[Any]
    head_norms: tuple[Norm, Norm] | None
    scale: float
    window: int | None
    rope: str | None
    output: Any
    mlp_norm: Norm
    up: Sequence[Any]
    down: Any


class BodyParts(NamedTuple):
    """A model without its head.

    Attributes:
        embed: Token ids and positions, both [1, tokens] -> [1, tokens, hidden].
        rotary: For each kind of RoPE, hidden states and positions -> its cosines and sines.
        rotated_width: The numbers of a head that RoPE turns.
        layers: In order.
        final_norm: Behind them.
        activation: One of `ACTIVATIONS`.
        is_gated: Whether an MLP multiplies its activation by a second product.
        is_post_norm: Whether a norm's result replaces the residual stream, as in BERT. A layer's
            last norm then counts as the first of the next.
    """

    embed: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
    rotary: dict[str, Callable[[torch.Tensor, torch.Tensor], Sequence[torch.Tensor]]]
    rotated_width: int
    layers: list[LayerParts]
    final_norm: Norm
    activation: str
    is_gated: bool = True
    is_post_norm: bool = False


def body_parts(module: PreTrainedModel) -> BodyParts | None:
    """Return a model's parts as they are now; None if the fused body cannot run them."""
    find = _FINDERS.get(module.config.model_type)
    parts = find(module.base_model) if find else None
    return parts if parts and parts.activation in ACTIVATIONS else None


def activation_of(config: Any) -> str:
    """Return the name of a decoder's activation, which its experts have too."""
    return str(getattr(config, "hidden_activation", None) or config.hidden_act)


def _llama(base: Any) -> BodyParts:
    def parts_of(layer: Any) -> LayerParts:
        attention, mlp, head_norms = layer.self_attn, layer.mlp, None
        if hasattr(attention, "q_norm"):
            head_norms = _norm(attention.q_norm), _norm(attention.k_norm)
        has_experts = hasattr(mlp, "experts")
        return LayerParts(
            attention_norm=_norm(layer.input_layernorm),
            qkv=[attention.q_proj, attention.k_proj, attention.v_proj],
            head_norms=head_norms,
            scale=attention.scaling,
            window=None,
            rope="default",
            output=attention.o_proj,
            mlp_norm=_norm(layer.post_attention_layernorm),
            up=[] if has_experts else [mlp.gate_proj, mlp.up_proj],
            down=mlp if has_experts else mlp.down_proj,
        )

    return BodyParts(
        embed=lambda token_ids, _: base.embed_tokens(token_ids),
        rotary={"default": base.rotary_emb},
        rotated_width=2 * len(base.rotary_emb.inv_freq),
        layers=[parts_of(layer) for layer in base.layers],
        final_norm=_norm(base.norm),
        activation=base.config.hidden_act,
    )


def _modernbert(base: Any) -> BodyParts:
    def rotary(kind: str) -> Any:
        return lambda hidden, positions: base.rotary_emb(hidden, positions, kind)

    layers = [
        LayerParts(
            attention_norm=_norm(layer.attn_norm) if number else None,
            qkv=[layer.attn.Wqkv],
            head_norms=None,
            scale=layer.attn.head_dim**-0.5,
            window=layer.attn.sliding_window,
            rope=layer.attention_type,
            output=layer.attn.Wo,
            mlp_norm=_norm(layer.mlp_norm),
            up=[layer.mlp.Wi],
            down=layer.mlp.Wo,
        )
        for number, layer in enumerate(base.layers)
    ]
    return BodyParts(
        embed=lambda token_ids, _: base.embeddings(token_ids),
        rotary={kind: rotary(kind) for kind in base.config.layer_types},
        rotated_width=base.layers[0].attn.head_dim,
        layers=layers,
        final_norm=_norm(base.final_norm),
        activation=base.config.hidden_activation,
    )


def _bert(base: Any) -> BodyParts:
    layers = [
        LayerParts(
            attention_norm=_norm(layer.output.LayerNorm),
            qkv=[layer.attention.self.query, layer.attention.self.key, layer.attention.self.value],
            head_norms=None,
            scale=layer.attention.self.scaling,
            window=None,
            rope=None,
            output=layer.attention.output.dense,
            mlp_norm=_norm(layer.attention.output.LayerNorm),
            up=[layer.intermediate.dense],
            down=layer.output.dense,
        )
        for layer in base.encoder.layer
    ]
    return _post_norm(base, layers, base.config.hidden_act)


def _distilbert(base: Any) -> BodyParts:
    layers = [
        LayerParts(
            attention_norm=_norm(layer.output_layer_norm),
            qkv=[layer.attention.q_lin, layer.attention.k_lin, layer.attention.v_lin],
            head_norms=None,
            scale=layer.attention.scaling,
            window=None,
            rope=None,
            output=layer.attention.out_lin,
            mlp_norm=_norm(layer.sa_layer_norm),
            up=[layer.ffn.lin1],
            down=layer.ffn.lin2,
        )
        for layer in base.transformer.layer
    ]
    return _post_norm(base, layers, base.config.activation)


def _post_norm(base: Any, layers: list[LayerParts], activation: str) -> BodyParts:
    """Each of `layers` has its last norm as `attention_norm`, which moves to the next layer."""
    *norms, final_norm = [None, *(layer.attention_norm for layer in layers)]
    assert final_norm is not None
    return BodyParts(
        embed=lambda token_ids, positions: base.embeddings(token_ids, position_ids=positions),
        rotary={},
        rotated_width=0,
        layers=[each._replace(attention_norm=n) for each, n in zip(layers, norms, strict=True)],
        final_norm=final_norm,
        activation=activation,
        is_gated=False,
        is_post_norm=True,
    )


def _norm(stock: Any) -> Norm:
    if isinstance(stock, torch.nn.LayerNorm):
        return Norm(stock.weight, stock.eps, stock.bias, is_centred=True)
    return Norm(stock.weight, stock.variance_epsilon)


_FINDERS = {
    **dict.fromkeys(("llama", "qwen2", "qwen3", "qwen3_moe", "glm4_moe"), _llama),
    **dict.fromkeys(("bert", "roberta", "xlm-roberta"), _bert),
    "modernbert": _modernbert,
    "distilbert": _distilbert,
}
