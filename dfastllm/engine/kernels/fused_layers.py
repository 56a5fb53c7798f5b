"""The layers of decoders and encoders, run on the stock modules' weights in fewer operations."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from dfastllm.engine.kernels.attention import current_batch
from dfastllm.engine.kernels.layer_ops import (
    ACTIVATIONS,
    LayerOps,
    Norm,
    QuantizedRows,
    Rotary,
    rotated,
)
from dfastllm.engine.kernels.linear import merged
from dfastllm.engine.models import diffusion_gemma


class ExpertsBeside(NamedTuple):
    """Experts that run beside a dense MLP, as in Gemma 4. The outputs of the two are added.

    Attributes:
        router_norm: Of the residual stream, for `route`.
        route: Gives each token's experts and their shares: two of [tokens, experts for each token].
        input_norm: Of the residual stream, for `experts`.
        experts: Takes its input and those two.
        output_norm: Of their output.
        dense_norm: Of the dense MLP's output.
        sum_norm: Of the sum of those.
    """

    router_norm: Norm
    route: Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]
    input_norm: Norm
    experts: Any
    output_norm: Norm
    dense_norm: Norm
    sum_norm: Norm


class LayerParts(NamedTuple):
    """One layer.

    Attributes:
        attention_norm: None if the embedding has normalised the first layer's input.
        qkv: Three products; two, if the keys' gives the values too; or one with all the outputs.
        head_norms: For the queries, the keys and the values, as far as they are normalised.
        scale: Of the attention's scores.
        window: How far a token sees; None if it sees all.
        rope: Its key in `BodyParts.rotary`; None if positions are only in the embedding.
        output: The product behind the attention.
        mlp_norm: Between the attention and the MLP.
        up: The MLP's first products, any gate first; or one with all their outputs.
        down: The MLP's last product; or, where there is no `up`, a whole block of experts.
        output_norm: Of the attention's output, before it is added.
        beside: Any experts that run as well as the MLP.
    """

    attention_norm: Norm | None
    qkv: Sequence[Any]
    head_norms: Sequence[Norm]
    scale: float
    window: int | None
    rope: str | None
    output: Any
    mlp_norm: Norm
    up: Sequence[Any]
    down: Any
    output_norm: Norm | None = None
    beside: ExpertsBeside | None = None


class BodyParts(NamedTuple):
    """A model without its head.

    Attributes:
        embed: Token ids and positions, both [1, tokens] -> [1, tokens, hidden].
        rotary: For each kind of RoPE, hidden states and positions -> its cosines and sines.
        rotated_width: The most numbers of a head that RoPE turns.
        layers: In order.
        final_norm: Behind them.
        activation: One of `ACTIVATIONS`.
        is_gated: Whether an MLP multiplies its activation by a second product.
        is_post_norm: Whether a norm's result replaces the residual stream, as in BERT. A layer's
            last norm then counts as the first of the next.
        factors: Gives what multiplies the residual stream behind each layer: [layers, tokens].
    """

    embed: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
    rotary: dict[str, Callable[[torch.Tensor, torch.Tensor], Sequence[torch.Tensor]]]
    rotated_width: int
    layers: list[LayerParts]
    final_norm: Norm
    activation: str
    is_gated: bool = True
    is_post_norm: bool = False
    factors: Callable[[], torch.Tensor] | None = None


class FusedBody:
    """See `Body`. It works in place, and the last layer finishes only the rows that are read.

    Each half of a layer adds the last one's `update` to `hidden` as it normalises, which saves a
    launch. With `merge`, queries, keys and values come from one product, as do gate and up.
    """

    def __init__(self, module: PreTrainedModel, ops: LayerOps, *, merge: bool) -> None:
        parts = body_parts(module)
        assert parts is not None
        self.ops, self._parts = ops, parts
        self._layers = [_Layer(each, module.dtype, merge) for each in parts.layers]

    def __call__(
        self, token_ids: torch.Tensor, positions: torch.Tensor, read_rows: torch.Tensor
    ) -> torch.Tensor:
        """Run the layers."""
        parts, positions = self._parts, positions[None]
        hidden, update = parts.embed(token_ids[None], positions)[0], None
        rotaries: dict[str | None, Rotary] = {
            kind: Rotary.of(*angles(hidden, positions)) for kind, angles in parts.rotary.items()
        }
        all_factors, factors = parts.factors() if parts.factors else None, None
        for number, layer in enumerate(self._layers):
            own = layer.parts
            hidden, normed = self._add_norm(
                hidden, update, own.attention_norm, layer.qkv, factors=factors
            )
            attended = self._attend(number, layer.qkv(normed), rotaries.get(own.rope))
            factors = None if all_factors is None else all_factors[number]
            if layer is self._layers[-1]:
                hidden, attended = hidden[read_rows], attended[read_rows]
                factors = None if factors is None else factors[read_rows]
            hidden, normed = self._add_norm(
                hidden, own.output(attended), own.mlp_norm, layer.up, update_norm=own.output_norm
            )
            update = self._feed_forward(layer, normed)
            if own.beside:
                update = self._add_experts(own.beside, hidden, update)
        output = self.ops.add_norm(hidden, update, parts.final_norm, factors=factors)
        assert isinstance(output, torch.Tensor)
        return output

    def _add_norm(
        self,
        hidden: torch.Tensor,
        update: torch.Tensor | None,
        norm: Norm | None,
        reader: "_Products",
        **options: Any,
    ) -> tuple[Any, Any]:
        """Return the residual stream, and the input of the next products."""
        if norm is None:
            return hidden, hidden
        is_post_norm = self._parts.is_post_norm
        to_fp8 = reader.takes_fp8 and not is_post_norm
        normed = self.ops.add_norm(hidden, update, norm, to_fp8=to_fp8, **options)
        return normed if is_post_norm else hidden, normed

    def _add_experts(self, own: ExpertsBeside, hidden: torch.Tensor, dense: torch.Tensor) -> Any:
        add_norm: Any = self.ops.add_norm
        routes = own.route(add_norm(hidden, None, own.router_norm))
        routed = own.experts(add_norm(hidden, None, own.input_norm), *routes)
        dense = add_norm(dense, None, own.dense_norm)
        return add_norm(dense, routed, own.sum_norm, update_norm=own.output_norm)

    def _attend(
        self, number: int, outputs: Sequence[torch.Tensor], rotary: Rotary | None
    ) -> torch.Tensor:
        own = self._parts.layers[number]
        batch = current_batch.get().for_window(own.window)
        cache = batch.pool[number]
        outputs = outputs[0].chunk(3, 1) if len(outputs) == 1 else [*outputs[:2], outputs[-1]]
        qkv = [each.view(len(each), -1, cache.shape[-1]) for each in outputs]
        if batch.uncached:
            qkv = rotated(qkv, own.head_norms, rotary)
            return batch.uncached(qkv, own.scale, own.window).flatten(1)
        query = self.ops.rotate_and_store(qkv, own.head_norms, rotary, cache, batch.slots)
        return batch.backend(query, cache, own.scale, own.window).flatten(1)

    def _feed_forward(self, layer: "_Layer", normed: Any) -> Any:
        if not layer.parts.up:
            return layer.parts.down(normed[None])[0]
        outputs, parts = layer.up(normed), self._parts
        gate, *up = outputs[0].chunk(2, 1) if parts.is_gated and len(outputs) == 1 else outputs
        activated = self.ops.activate(parts.activation, gate, *up, to_fp8=layer.down.takes_fp8)
        return layer.down(activated)[0]


class _Layer:
    def __init__(self, parts: LayerParts, dtype: torch.dtype, merge: bool) -> None:
        self.parts = parts
        self.qkv, self.up, self.down = (
            _Products(linears, dtype, merge) for linears in (parts.qkv, parts.up, [parts.down])
        )


class _Products:
    """Linear layers that take the same input.

    A layer with a `quantize` rounds its input by that, and multiplies by its `scaled_product`. If
    they all round alike, that is done once; and if they `takes_fp8`, a layer operation can do it.
    """

    def __init__(self, linears: Sequence[Any], dtype: torch.dtype, merge: bool) -> None:
        whole = merged(linears) if merge and len(linears) > 1 else None
        self._linears: Any = linears if whole is None else [whole]
        self._widths = None if whole is None else [len(each.weight) for each in linears]
        self._dtype = dtype
        ways = {getattr(each, "quantize", None) for each in linears}
        self._quantize = ways.pop() if len(ways) == 1 else None
        self.takes_fp8 = bool(self._quantize) and hasattr(linears[0], "takes_fp8")

    def __call__(self, rows: torch.Tensor | QuantizedRows) -> Sequence[torch.Tensor]:
        if self._quantize and isinstance(rows, torch.Tensor):
            rows = self._quantize(rows)
        if isinstance(rows, QuantizedRows):
            outputs = [linear.scaled_product(rows, self._dtype) for linear in self._linears]
        else:
            outputs = [linear(rows) for linear in self._linears]
        return outputs[0].split(self._widths, 1) if self._widths else outputs


def body_parts(module: PreTrainedModel) -> BodyParts | None:
    """Return a model's parts as they are now; None if the fused body cannot run them."""
    find = _FINDERS.get(module.config.model_type)
    parts = find(module) if find else None
    return parts if parts and parts.activation in ACTIVATIONS else None


def activation_of(config: Any) -> str:
    """Return the name of a decoder's activation, which its experts have too."""
    return str(getattr(config, "hidden_activation", None) or config.hidden_act)


def _llama(module: Any) -> BodyParts:
    base = module.base_model

    def parts_of(layer: Any) -> LayerParts:
        attention, mlp = layer.self_attn, layer.mlp
        head_norms = [attention.q_norm, attention.k_norm] if hasattr(attention, "q_norm") else []
        has_experts = hasattr(mlp, "experts")
        return LayerParts(
            attention_norm=_norm(layer.input_layernorm),
            qkv=[attention.q_proj, attention.k_proj, attention.v_proj],
            head_norms=list(map(_norm, head_norms)),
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


def _diffusion_gemma(module: Any) -> BodyParts:
    base, epsilon = module.base_model, module.config.rms_norm_eps

    def parts_of(layer: Any) -> LayerParts:
        attention, mlp, router = layer.self_attn, layer.mlp, layer.router
        value_norm = Norm(torch.ones_like(attention.k_norm.weight), epsilon)
        return LayerParts(
            attention_norm=_norm(layer.input_layernorm),
            qkv=list(filter(None, [attention.q_proj, attention.k_proj, attention.v_proj])),
            head_norms=[_norm(attention.q_norm), _norm(attention.k_norm), value_norm],
            scale=attention.scaling,
            window=attention.sliding_window,
            rope=layer.attention_type,
            output=attention.o_proj,
            mlp_norm=_norm(layer.pre_feedforward_layernorm),
            up=[mlp.gate_proj, mlp.up_proj],
            down=mlp.down_proj,
            output_norm=_norm(layer.post_attention_layernorm),
            beside=ExpertsBeside(
                router_norm=Norm(router.scale * router.scalar_root_size, epsilon),
                route=partial(_route_as_gemma, router),
                input_norm=_norm(layer.pre_feedforward_layernorm_2),
                experts=layer.experts,
                output_norm=_norm(layer.post_feedforward_layernorm_2),
                dense_norm=_norm(layer.post_feedforward_layernorm_1),
                sum_norm=_norm(layer.post_feedforward_layernorm),
            ),
        )

    return BodyParts(
        embed=lambda token_ids, _: diffusion_gemma.embed(module, token_ids[0])[None],
        rotary=_rotary_of_each_kind(base),
        rotated_width=max(layer.self_attn.head_dim for layer in base.layers),
        layers=[parts_of(layer) for layer in base.layers],
        final_norm=_norm(base.norm),
        activation=base.config.hidden_activation,
        factors=partial(diffusion_gemma.layer_scalars, base.layers),
    )


def _route_as_gemma(router: Any, normed: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The chosen experts' probabilities, scaled to add up to 1, are a softmax over them alone."""
    scores, chosen = router.proj(normed).topk(router.config.top_k_experts, sorted=False)
    return chosen, scores.softmax(1, torch.float32).mul_(router.per_expert_scale[chosen])


def _rotary_of_each_kind(base: Any) -> dict[str, Any]:
    return {kind: partial(base.rotary_emb, layer_type=kind) for kind in base.config.layer_types}


def _modernbert(module: Any) -> BodyParts:
    base = module.base_model
    layers = [
        LayerParts(
            attention_norm=_norm(layer.attn_norm) if number else None,
            qkv=[layer.attn.Wqkv],
            head_norms=(),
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
        rotary=_rotary_of_each_kind(base),
        rotated_width=base.layers[0].attn.head_dim,
        layers=layers,
        final_norm=_norm(base.final_norm),
        activation=base.config.hidden_activation,
    )


def _bert(module: Any) -> BodyParts:
    base = module.base_model
    layers = [
        LayerParts(
            attention_norm=_norm(layer.output.LayerNorm),
            qkv=[layer.attention.self.query, layer.attention.self.key, layer.attention.self.value],
            head_norms=(),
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


def _distilbert(module: Any) -> BodyParts:
    base = module.base_model
    layers = [
        LayerParts(
            attention_norm=_norm(layer.output_layer_norm),
            qkv=[layer.attention.q_lin, layer.attention.k_lin, layer.attention.v_lin],
            head_norms=(),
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
    return Norm(stock.weight, stock.eps if hasattr(stock, "eps") else stock.variance_epsilon)


_FINDERS = {
    **dict.fromkeys(("llama", "qwen2", "qwen3", "qwen3_moe", "glm4_moe"), _llama),
    **dict.fromkeys(("bert", "roberta", "xlm-roberta"), _bert),
    "gemma4_text": _diffusion_gemma,
    "modernbert": _modernbert,
    "distilbert": _distilbert,
}
