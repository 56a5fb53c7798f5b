"""The layers of decoders and encoders, run on the stock modules' weights in fewer operations."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import PreTrainedModel

from dfastllm.engine.kernels.attention import current_batch
from dfastllm.engine.kernels.layer_ops import LayerOps, Norm, QuantizedRows, Rotary, rotated
from dfastllm.engine.kernels.layer_parts import ExpertsBeside, LayerParts, body_parts
from dfastllm.engine.kernels.linear import merged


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
