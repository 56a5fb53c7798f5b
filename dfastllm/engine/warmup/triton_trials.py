"""Trials for a child process: each runs a Triton kernel at a model's sizes and returns its error.

The yardstick is torch on the CPU, in float32.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from dfastllm.engine.kernels.comparison import check_close, random_tensor, row_errors
from dfastllm.engine.kernels.fused_layers import activation_of, body_parts
from dfastllm.engine.kernels.layer_ops import (
    ACTIVATIONS,
    LayerOps,
    Norm,
    QuantizedRows,
    Rotary,
    quantize_rows,
)
from dfastllm.engine.kernels.packed import Packed
from dfastllm.engine.kernels.sampling import KeepTop, draw, gumbel_noise, keep_top_by_sorting
from dfastllm.engine.models.model import Model, mlp_width
from dfastllm.engine.warmup.child import Trial
from dfastllm.engine.weights.formats import STACKS, QuantizedLinear, stored_weight
from dfastllm.engine.weights.fp8 import Fp8
from dfastllm.engine.weights.reader import randomise_packed

_TOKENS = 5
_FP8_TOLERANCE = 0.07  # FP8 itself rounds a number by up to 6.25%

_EXPERTS, _WIDTH = 4, 288  # the kernel's code is the same for any width that 16 divides
_PRODUCT_TOKENS = (5, 60, 150)  # for each size of tile

# What decides the kernel's code, in values that JSON holds: the depth, the values' type, and for
# 4 bits the number of groups and their scales' type.
_Form = tuple[int, str] | tuple[int, str, int, str]


class LayerShape(NamedTuple):
    """What decides which forms of the layer kernels a model launches, in values that JSON holds."""

    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    dim: int
    rotated_width: int
    num_head_norms: int
    has_update_norms: bool
    is_centred: bool
    has_norm_bias: bool
    activation: str
    is_gated: bool
    to_fp8: bool


def try_layer_ops(device: str, dtype: str, *shapes: list[Any]) -> float:
    """Try `TritonOps` at each `LayerShape`."""
    return max(_try_layer(device, dtype, LayerShape(*fields)) for fields in shapes)


def _try_layer(device: str, dtype: str, shape: LayerShape) -> float:
    from dfastllm.engine.kernels import triton_layers

    width, mlp_width, heads, kv_heads, dim, rotated, *_, to_fp8 = shape

    def run(ops: LayerOps, new: Callable[..., torch.Tensor]) -> list[torch.Tensor]:
        hidden, cache = new(_TOKENS, width), new(2 * _TOKENS, 2, kv_heads, dim)
        bias = new(1, width)[0] if shape.has_norm_bias else None
        norm, head_norm = Norm(new(width), 1e-6, bias, shape.is_centred), Norm(new(dim), 1e-6)
        qkv = new(_TOKENS, heads + 2 * kv_heads, dim).split([heads, kv_heads, kv_heads], 1)
        query = ops.rotate_and_store(
            list(qkv),
            [head_norm] * shape.num_head_norms,
            Rotary(*new(2, _TOKENS, 1, rotated)) if rotated else None,
            cache,
            torch.arange(_TOKENS, device=cache.device) * 2,
        )
        neurons = new(_TOKENS, (1 + shape.is_gated) * mlp_width).split(mlp_width, 1)
        rows = [
            ops.add_norm(hidden, None, norm, to_fp8=to_fp8),
            ops.add_norm(hidden, new(_TOKENS + 1, width)[1:], norm, to_fp8=to_fp8),
            ops.add_norm(hidden, new(_TOKENS + 2, width)[2:], norm),
            ops.activate(shape.activation, *neurons, to_fp8=to_fp8),
            triton_layers.quantize_rows(query.flatten(1)) if to_fp8 and ops is fast else query,
        ]
        if shape.has_update_norms:
            update, factors = new(_TOKENS + 3, width)[3:], new(_TOKENS)
            rows.append(ops.add_norm(hidden, update, norm, update_norm=norm, to_fp8=to_fp8))
            rows.append(ops.add_norm(hidden, update, norm, factors=factors, to_fp8=to_fp8))
        return [hidden, cache, *map(_expanded, rows)]

    fast, numbers = triton_layers.TritonOps(), getattr(torch, dtype)
    actual = run(fast, lambda *shape: random_tensor(device, numbers, *shape))
    expected = run(LayerOps(), lambda *shape: random_tensor("cpu", numbers, *shape).float())
    errors = torch.cat([row_errors(*pair) for pair in zip(actual, expected, strict=True)])
    return check_close(errors.max(), _FP8_TOLERANCE) if to_fp8 else check_close(errors.max())


def try_top_tokens(device: str, vocab: int) -> float:
    """Try the bisection."""
    from dfastllm.engine.kernels.triton_sampling import keep_top_by_bisection

    return check_top_tokens(keep_top_by_bisection, torch.device(device), vocab)


def check_top_tokens(keep_top: KeepTop, device: torch.device, vocab: int) -> float:
    """Return the most probability that is kept or dropped wrongly, or raise if that is much."""
    spreads = torch.tensor([[0.5], [2.0], [4.0], [8.0]])
    logits = (random_tensor("cpu", torch.float32, 4, vocab) * spreads).bfloat16().float()
    errors = []
    for limits, by_mass in (([0.9, 0.5, 0.95, 0.99], True), ([50, 1, 7, 20], False)):
        actual, expected = logits.to(device, copy=True), logits.clone()
        keep_top(actual, np.array(limits, np.float32), by_mass)
        keep_top_by_sorting(expected, np.array(limits, np.float32), by_mass)
        differs = actual.cpu() != expected
        errors.append((differs * logits.softmax(1) if by_mass else differs).sum(1).max())
    return check_close(torch.stack(errors).max(), 1e-3)


def try_renoising(device: str, dtype: str, vocab: int, cap: float) -> float:
    """Try the kernel for uniform diffusion. The last row is so low that it is read twice."""
    from dfastllm.engine.kernels.triton_sampling import renoise

    logits = random_tensor("cpu", torch.float32, 4, vocab) * torch.tensor([[1], [4], [9], [2]])
    logits[-1] -= 2 * cap
    settings = torch.tensor([[0.8, 1, 1], [0.6, 1.5, 0], [0.4, 0, 1], [0.4, 0.7, 1]])
    bans, keys = (torch.arange(vocab) % 3).to(torch.int8), torch.arange(4)
    inputs = settings.to(device), bans.to(device), gumbel_noise(keys.to(device), vocab)
    step = renoise(logits.to(device), cap, *inputs, getattr(torch, dtype))

    temperatures, draw_temperatures, highest_bans = settings.split(1, dim=1)
    logprobs = (cap * (logits / cap).tanh()).double().log_softmax(1)
    tempered = (logprobs / temperatures).masked_fill(bans > highest_bans, -torch.inf)
    best, probs = tempered.argmax(1, keepdim=True), tempered.softmax(1)
    draws = draw(tempered / draw_temperatures.clamp(min=1e-9), keys)[:, None]
    entropy = torch.special.entr(probs).sum(1, keepdim=True)
    expected = [best, logprobs.gather(1, best), logprobs.gather(1, draws).exp(), entropy, draws]
    actual = torch.cat(step[:5], dim=1).cpu()
    error = check_close((actual - torch.cat(expected, dim=1)).abs().max(), 1e-3)
    return max(error, check_close(row_errors(step.weights / step.totals, probs).max()))


def _expanded(rows: Any) -> Any:
    return rows.values.float() * rows.scales if isinstance(rows, QuantizedRows) else rows


def layer_trial(model: Model) -> Trial | None:
    """Return the trial of the layer kernels, if a model has a use for them."""
    if (parts := body_parts(model.module)) is None:
        return None
    config = model.module.config
    shapes = {
        LayerShape(
            config.hidden_size,
            mlp_width(config) // model.num_ranks,
            model.num_heads,
            *kv_shape,
            rotated_width=min(parts.rotated_width, kv_shape.head_dim),
            num_head_norms=len(layer.head_norms),
            has_update_norms=layer.output_norm is not None,
            is_centred=parts.final_norm.is_centred,
            has_norm_bias=parts.final_norm.bias is not None,
            activation=parts.activation,
            is_gated=parts.is_gated,
            to_fp8=isinstance(model.weight_format, Fp8) and Fp8.has_products(model.device),
        )
        for layer, kv_shape in zip(parts.layers, model.kv_shapes, strict=True)
    }
    return try_layer_ops, [str(model.device), model.dtype_name, *shapes]


def top_tokens_trial(model: Model) -> Trial:
    """Return the trial of the bisection."""
    return try_top_tokens, [str(model.device), model.vocab_size]


def renoising_trial(model: Model) -> Trial | None:
    """Return the trial of the kernel for uniform diffusion, if a model takes such steps."""
    if not (model.family.self_conditions and model.soft_cap):
        return None
    return try_renoising, [str(model.device), model.dtype_name, model.vocab_size, model.soft_cap]


def try_products(
    device: str, dtype: str, forms: list[tuple[str, _Form]], activation: str | None
) -> float:
    """Try each form with each size of tile, as one of `STACKS` or else as a dense layer."""
    from dfastllm.engine.kernels.triton_experts import Routing, grouped_product

    errors, numbers = [], getattr(torch, dtype)
    for role, form in forms:
        stack = _random_stack(*form)
        exact = stack.expanded(torch.float32)
        weights = Packed(*(each if each is None else each.to(device) for each in stack))  # type: ignore[arg-type]
        for tokens in _PRODUCT_TOKENS:
            inputs = random_tensor("cpu", numbers, tokens, form[0])
            every, inputs = inputs.float() @ exact.mT, inputs.to(device)
            shares, chosen = random_tensor("cpu", numbers, tokens, _EXPERTS).topk(2)
            routing = Routing.of(chosen.to(device), _EXPERTS)
            expected: Any = every[chosen, torch.arange(tokens)[:, None]].flatten(0, 1)
            if role not in STACKS:
                actual, expected = grouped_product(inputs, weights.at(0)), every[0]
            elif activation and role == "gate_up_proj":
                actual = grouped_product(inputs, weights, routing, activation=activation)
                expected = LayerOps().activate(activation, *expected.chunk(2, -1))
            else:
                actual = grouped_product(inputs, weights, routing, shares=shares.to(device))
                expected *= shares.view(-1, 1)
            errors.append(row_errors(actual, expected))
    return check_close(torch.cat(errors).max())


def _random_stack(depth: int, storage: str, num_groups: int = 0, scales: str = "") -> Packed:
    dtype, rows = getattr(torch, storage), (_EXPERTS, _WIDTH)
    if not num_groups:
        weights = random_tensor("cpu", torch.float32, *rows, depth) / 16
        if dtype.itemsize == 1:
            return Packed(*quantize_rows(weights, dtype=dtype))
        return Packed(weights.to(dtype))
    stack = Packed(
        torch.empty(*rows, depth // 2, dtype=dtype),
        torch.empty(*rows, 1),
        torch.empty(*rows, num_groups, dtype=getattr(torch, scales)),
    )
    randomise_packed(stack, torch.Generator().manual_seed(0))
    return stack


def _form_of(packed: Packed) -> _Form:
    form, groups = (packed.shape[-1], _type_of(packed.values)), packed.group_scales
    return form if groups is None else (*form, groups.shape[-1], _type_of(groups))


def _type_of(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def experts_trial(model: Model) -> Trial | None:
    """Return the trial for a model's experts, if it has any that the kernel can run."""
    kinds = kinds_of_experts(model)
    if not kinds or (activation := activation_of(kinds[0].config)) not in ACTIVATIONS:
        return None
    forms = {(name, _form_of(stored_weight(each, name))) for each in kinds for name in STACKS}
    return try_products, [str(model.device), model.dtype_name, sorted(forms), activation]


def dense_trial(format_name: str, model: Model) -> Trial | None:
    """Return the trial for a model's dense layers, if it has any in that format and in 4 bits."""
    layers = (each.packed for each in model.module.modules() if isinstance(each, QuantizedLinear))
    forms = {("dense", _form_of(each)) for each in layers if each.group_scales is not None}
    if not (forms and model.weight_format and model.weight_format.name == format_name):
        return None
    return try_products, [str(model.device), model.dtype_name, sorted(forms), None]


def kinds_of_experts(model: Model) -> list[Any]:
    """Return one layer's experts for each way in which the model holds stacks of them."""
    blocks = (each for path, each in model.module.named_modules() if path.endswith(".experts"))
    kinds = {
        tuple(_form_of(stored_weight(each, name)) for name in STACKS): each
        for each in blocks
        if hasattr(each, "num_experts")
    }
    return list(kinds.values())
