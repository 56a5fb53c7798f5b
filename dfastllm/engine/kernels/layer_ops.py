"""What a layer does between its products, in torch's own operations."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest
from typing import NamedTuple

import torch
from torch.nn.functional import gelu, layer_norm, rms_norm, silu

FP8, FP8_MAX, SMALLEST_SCALE = torch.float8_e4m3fn, 448.0, 1e-12
_LARGEST = {FP8: FP8_MAX, torch.int8: 127.0}
ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": partial(silu, inplace=True),
    "gelu": lambda gate: gelu(gate.contiguous()),  # only then does a CPU take its fast kernel
    "gelu_pytorch_tanh": lambda gate: gelu(gate.contiguous(), approximate="tanh"),
}


class QuantizedRows(NamedTuple):
    """A matrix that is `values * scales`: 8-bit [..., rows, width] and float32 [..., rows, 1]."""

    values: torch.Tensor
    scales: torch.Tensor


def quantize_rows(
    matrix: torch.Tensor, scales: torch.Tensor | None = None, dtype: torch.dtype = FP8
) -> QuantizedRows:
    """Round a matrix to FP8 or int8. Without `scales`, a row's largest number fills the range."""
    largest = _LARGEST[dtype]
    if scales is None:
        scales = (matrix.abs().amax(-1, keepdim=True).float() / largest).clamp(min=SMALLEST_SCALE)
    values = (matrix / scales).clamp_(-largest, largest)
    return QuantizedRows((values if dtype.is_floating_point else values.round_()).to(dtype), scales)


class Norm(NamedTuple):
    """An RMS norm; or, if it is centred, a layer norm."""

    weight: torch.Tensor
    epsilon: float
    bias: torch.Tensor | None = None
    is_centred: bool = False

    def __call__(self, hidden: torch.Tensor) -> torch.Tensor:
        """Normalise the last dimension."""
        width = hidden.shape[-1]
        if self.is_centred:
            return layer_norm(hidden, [width], self.weight, self.bias, self.epsilon)
        if not hidden.is_cpu or hidden.dtype != torch.float32:
            return rms_norm(hidden, [width], self.weight, self.epsilon)
        # On a CPU, `rms_norm` is a chain of operations that takes twice as long as this one.
        lengths = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True)
        factors: torch.Tensor = lengths.square_().div_(width).add_(self.epsilon).rsqrt_()
        return (hidden * factors).mul_(self.weight)


class Rotary(NamedTuple):
    """RoPE for the first `width` numbers of each head: two of [tokens, 1, width].

    The first half of `sin` is negated, so that a rotation is `x * cos + swapped halves * sin`.
    """

    cos: torch.Tensor
    sin: torch.Tensor

    @classmethod
    def of(cls, cos: torch.Tensor, sin: torch.Tensor) -> "Rotary":
        """Take over a stock model's two of [1, tokens, width]."""
        sin[..., : sin.shape[-1] // 2].neg_()
        return cls(cos[0, :, None], sin[0, :, None])

    def rotate(self, heads: torch.Tensor) -> torch.Tensor:
        """Return [tokens, heads, dim] rotated."""
        width = self.cos.shape[-1]
        if width < heads.shape[-1]:
            heads[..., :width] = self.rotate(heads[..., :width])
            return heads
        turned = heads * self.cos
        halves = turned.chunk(2, -1), heads.chunk(2, -1)[::-1], self.sin.chunk(2, -1)
        for half, other_half, sin in zip(*halves, strict=True):
            half.addcmul_(other_half, sin)
        return turned


def rotated(
    qkv: list[torch.Tensor], norms: Sequence[Norm], rotary: Rotary | None
) -> list[torch.Tensor]:
    """Return three of [tokens, heads, dim], with the queries and keys rotated.

    Before that, as many of the three are normalised as there are `norms`.
    """
    query, key, value = (norm(each) if norm else each for each, norm in zip_longest(qkv, norms))
    if rotary:
        query, key = rotary.rotate(query), rotary.rotate(key)
    return [query, key, value]


class LayerOps:
    """These work in place where they can. With `to_fp8`, a subclass may round its result."""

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
        """Add `update` to `hidden`, and return the sum normalised: all [tokens, width].

        An update first goes through any `update_norm`, which must be an RMS norm. `hidden` is then
        multiplied by any `factors`, of which each token has one.
        """
        if update is not None:
            hidden.add_(update_norm(update) if update_norm else update)
            if factors is not None:
                hidden.mul_(factors[:, None])
        return norm(hidden)

    def rotate_and_store(
        self,
        qkv: list[torch.Tensor],
        norms: Sequence[Norm],
        rotary: Rotary | None,
        cache: torch.Tensor,
        slots: torch.Tensor,
    ) -> torch.Tensor:
        """Given three of [tokens, heads, dim], store keys and values, and return the queries."""
        query, key, value = rotated(qkv, norms, rotary)
        cache[:, 0].index_copy_(0, slots, key)
        cache[:, 1].index_copy_(0, slots, value)
        return query

    def activate(
        self,
        activation: str,
        gate: torch.Tensor,
        up: torch.Tensor | None = None,
        *,
        to_fp8: bool = False,
    ) -> torch.Tensor | QuantizedRows:
        """Return `activation(gate) * up`: all [tokens, width]."""
        activated = ACTIVATIONS[activation](gate)
        return activated if up is None else activated.mul_(up)
