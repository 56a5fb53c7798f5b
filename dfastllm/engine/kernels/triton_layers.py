"""What a layer does between its products, as one Triton kernel for each gap."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from dfastllm.engine.kernels.layer_ops import (
    FP8,
    FP8_MAX,
    SMALLEST_SCALE,
    LayerOps,
    Norm,
    QuantizedRows,
    Rotary,
)

_FP8_MAX, _SMALLEST_SCALE = tl.constexpr(FP8_MAX), tl.constexpr(SMALLEST_SCALE)
_ROOT_OF_2_OVER_PI = tl.constexpr(math.sqrt(2 / math.pi))
_ACTIVATION_BLOCK = 2048


class TritonOps(LayerOps):
    """See `LayerOps`. The rows of a product's output may be strided; all else is contiguous."""

    def add_norm(
        self,
        hidden: torch.Tensor,
        update: torch.Tensor | None,
        norm: Norm,
        *,
        update_norm: Norm | None = None,
        factors: torch.Tensor | None = None,
        to_fp8: bool = False,
    ) -> torch.Tensor | QuantizedRows:
        """See `LayerOps`."""
        output, scales = _new_rows(hidden, to_fp8)
        update = update if update is None else update.contiguous()
        add_norm_kernel[(len(hidden),)](
            *(hidden, update, *_rms(update_norm), factors, output, scales, *norm),
            **_blocks(hidden.shape[1]),
        )
        return output if scales is None else QuantizedRows(output, scales)

    def rotate_and_store(
        self,
        qkv: list[torch.Tensor],
        norms: Sequence[Norm],
        rotary: Rotary | None,
        cache: torch.Tensor,
        slots: torch.Tensor,
    ) -> torch.Tensor:
        """See `LayerOps`."""
        tokens, heads, dim = qkv[0].shape
        output, kv_heads = qkv[0].new_empty(tokens, heads, dim), cache.shape[2]
        rotate_and_store_kernel[(tokens,)](
            *qkv,
            *(each.stride(0) for each in qkv),
            *(argument for norm in [*norms, None, None, None][:3] for argument in _rms(norm)),
            *((each.contiguous() for each in rotary) if rotary else (None, None)),
            *(output, cache, slots),
            heads=heads,
            kv_heads=kv_heads,
            dim=dim,
            width=rotary.cos.shape[-1] if rotary else 0,
            num_warps=8,
            enable_fp_fusion=True,
        )
        return output

    def activate(
        self,
        activation: str,
        gate: torch.Tensor,
        up: torch.Tensor | None = None,
        *,
        to_fp8: bool = False,
    ) -> torch.Tensor | QuantizedRows:
        """See `LayerOps`."""
        (tokens, width), (output, scales) = gate.shape, _new_rows(gate, to_fp8)
        # A row's scale needs all of the row in one program.
        sizes = _blocks(width, width if to_fp8 else _ACTIVATION_BLOCK)
        strides = gate.stride(0), 0 if up is None else up.stride(0)
        activate_kernel[tokens, triton.cdiv(width, sizes["block"])](
            gate, up, *strides, output, scales, activation, **sizes
        )
        return output if scales is None else QuantizedRows(output, scales)


def quantize_rows(matrix: torch.Tensor) -> QuantizedRows:
    """Round [tokens, width] to FP8, in one launch."""
    output, scales = _new_rows(matrix, to_fp8=True)
    assert scales is not None
    quantize_kernel[(len(matrix),)](matrix.contiguous(), output, scales, **_blocks(matrix.shape[1]))
    return QuantizedRows(output, scales)


def _rms(norm: Norm | None) -> tuple[torch.Tensor | None, float]:
    return (norm.weight, norm.epsilon) if norm else (None, 0.0)


def _new_rows(like: torch.Tensor, to_fp8: bool) -> tuple[torch.Tensor, torch.Tensor | None]:
    if not to_fp8:
        return like.new_empty(like.shape), None
    return like.new_empty(like.shape, dtype=FP8), like.new_empty(len(like), 1, dtype=torch.float32)


def _blocks(width: int, most: int | None = None) -> dict[str, int]:
    block = triton.next_power_of_2(min(width, most or width))
    num_warps = min(32, max(1, block // 512))
    return {"width": width, "block": block, "num_warps": num_warps, "enable_fp_fusion": True}


@triton.jit
def _store_row(
    values: tl.tensor, columns: tl.tensor, output: tl.tensor, scales: tl.tensor, width: tl.constexpr
) -> None:
    """Store this program's row. `values` is 0 past `width`, and `scales` is None unless FP8."""
    row = tl.program_id(0).to(tl.int64)
    if scales is not None:
        # `tl.max` would drop a NaN, and a broken row must stay broken.
        largest = tl.max(tl.abs(values), 0) + tl.sum(values * 0.0, 0)
        scale = tl.maximum(largest / _FP8_MAX, _SMALLEST_SCALE, tl.PropagateNan.ALL)
        tl.store(scales + row, scale)
        values = tl.clamp(values / scale, -_FP8_MAX, _FP8_MAX)
    cells = output + row * width + columns
    tl.store(cells, values.to(output.dtype.element_ty), mask=columns < width)


# `factors` is a piece of a larger table, and a second alignment would compile in mid-traffic.
@triton.jit(do_not_specialize_on_alignment=["factors"])
def add_norm_kernel(
    hidden: tl.tensor,
    update: tl.tensor,
    update_weight: tl.tensor,
    update_epsilon: tl.float32,
    factors: tl.tensor,
    output: tl.tensor,
    scales: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.float32,
    bias: tl.tensor,
    is_centred: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Add and normalise one token."""
    columns = tl.arange(0, block)
    cells, is_cell = tl.program_id(0).to(tl.int64) * width + columns, columns < width
    values = tl.load(hidden + cells, mask=is_cell, other=0.0).to(tl.float32)
    if update is not None:
        added = tl.load(update + cells, mask=is_cell, other=0.0).to(tl.float32)
        if update_weight is not None:
            added *= tl.rsqrt(tl.sum(added * added, 0) / width + update_epsilon)
            added *= tl.load(update_weight + columns, mask=is_cell, other=0.0).to(tl.float32)
        values += added
        if factors is not None:
            values *= tl.load(factors + tl.program_id(0)).to(tl.float32)
        tl.store(hidden + cells, values.to(hidden.dtype.element_ty), mask=is_cell)
    if is_centred:
        values = tl.where(is_cell, values - tl.sum(values, 0) / width, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 0) / width + epsilon)
    values *= tl.load(weight + columns, mask=is_cell, other=0.0).to(tl.float32)
    if bias is not None:
        values += tl.load(bias + columns, mask=is_cell, other=0.0).to(tl.float32)
    _store_row(values, columns, output, scales, width)


@triton.jit
def activated(values: tl.tensor, activation: tl.constexpr) -> tl.tensor:
    """Apply one of `ACTIVATIONS`."""
    if activation == "gelu":
        gates = 0.5 * (1 + tl.erf(values * 0.5**0.5))
    elif activation == "gelu_pytorch_tanh":  # (1 + tanh(x)) / 2 is sigmoid(2 x)
        gates = tl.sigmoid(2 * values * _ROOT_OF_2_OVER_PI * (1 + 0.044715 * values * values))
    else:
        tl.static_assert(activation == "silu")
        gates = tl.sigmoid(values)
    return values * gates


@triton.jit
def activate_kernel(
    gate: tl.tensor,
    up: tl.tensor,
    gate_stride: tl.int32,
    up_stride: tl.int32,
    output: tl.tensor,
    scales: tl.tensor,
    activation: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Activate one block of one token."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    is_cell = columns < width
    values = tl.load(gate + row * gate_stride + columns, mask=is_cell, other=0.0).to(tl.float32)
    values = activated(values, activation)
    if up is not None:
        values *= tl.load(up + row * up_stride + columns, mask=is_cell, other=0.0).to(tl.float32)
    _store_row(values, columns, output, scales, width)


@triton.jit
def quantize_kernel(
    matrix: tl.tensor,
    output: tl.tensor,
    scales: tl.tensor,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Round one token."""
    columns = tl.arange(0, block)
    cells = matrix + tl.program_id(0).to(tl.int64) * width + columns
    values = tl.load(cells, mask=columns < width, other=0.0).to(tl.float32)
    _store_row(values, columns, output, scales, width)


@triton.jit
def _move_heads(
    source: tl.tensor,
    target: tl.tensor,
    norm: tl.tensor,
    epsilon: tl.float32,
    cos: tl.tensor,
    sin: tl.tensor,
    heads: tl.constexpr,
    dim: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """Copy one token's heads, normalised unless `norm` is None, and rotated unless `cos` is."""
    rows = tl.arange(0, triton.next_power_of_2(heads))[:, None]
    dims = tl.arange(0, triton.next_power_of_2(dim))[None, :]
    is_cell = (rows < heads) & (dims < dim)
    values = tl.load(source + rows * dim + dims, mask=is_cell, other=0.0).to(tl.float32)
    if norm is not None:
        factor = tl.rsqrt(tl.sum(values * values, 1) / dim + epsilon)[:, None]
        values *= factor * tl.load(norm + dims, mask=dims < dim, other=0.0).to(tl.float32)
    if cos is not None:
        is_turned, partners = dims < width, (dims + width // 2) % width
        swapped = tl.load(source + rows * dim + partners, mask=is_cell, other=0.0).to(tl.float32)
        if norm is not None:
            swapped *= factor * tl.load(norm + partners).to(tl.float32)
        values *= tl.load(cos + dims, mask=is_turned, other=1.0).to(tl.float32)
        values += swapped * tl.load(sin + dims, mask=is_turned, other=0.0).to(tl.float32)
    tl.store(target + rows * dim + dims, values.to(target.dtype.element_ty), mask=is_cell)


# `slots` is a piece of a larger table, and a second alignment would compile in mid-traffic.
@triton.jit(do_not_specialize_on_alignment=["slots"])
def rotate_and_store_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    query_stride: tl.int32,
    key_stride: tl.int32,
    value_stride: tl.int32,
    query_norm: tl.tensor,
    query_epsilon: tl.float32,
    key_norm: tl.tensor,
    key_epsilon: tl.float32,
    value_norm: tl.tensor,
    value_epsilon: tl.float32,
    cos: tl.tensor,
    sin: tl.tensor,
    output: tl.tensor,
    cache: tl.tensor,  # [slots, 2, kv_heads, dim]
    slots: tl.tensor,
    heads: tl.constexpr,
    kv_heads: tl.constexpr,
    dim: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """Finish one token's queries, keys and values."""
    token = tl.program_id(0).to(tl.int64)
    query, output = query + token * query_stride, output + token * heads * dim
    key, value = key + token * key_stride, value + token * value_stride
    if cos is not None:
        cos, sin = cos + token * width, sin + token * width
    slot = cache + tl.load(slots + token).to(tl.int64) * 2 * kv_heads * dim
    _move_heads(query, output, query_norm, query_epsilon, cos, sin, heads, dim, width)
    _move_heads(key, slot, key_norm, key_epsilon, cos, sin, kv_heads, dim, width)
    slot += kv_heads * dim
    _move_heads(value, slot, value_norm, value_epsilon, None, None, kv_heads, dim, width)
