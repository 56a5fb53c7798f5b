"""Ways to multiply by linear layers and by the head. On a CPU, the processor decides the fastest.

The head's products all give float32, in which near logits stay apart.
"""

import ctypes
import sys
from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import nn

from dfastllm.engine.kernels.comparison import TOLERANCE, fastest, random_tensor

_SMALLEST_WEIGHT = 2**18
_SAMPLE_WEIGHTS, _SAMPLE_ELEMENTS = 6, 2**20
_SAMPLE_ROWS = (50, 300)  # not round, so that padding counts
_FEWEST_PADDED = 8

# [rows, hidden] and [tokens, hidden], both in the model's dtype -> float32 [rows, tokens].
HeadProduct: TypeAlias = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

# On a CPU, a slice stays in the cache between being converted or packed and being used.
_CPU_SLICE_TOKENS, _ACCELERATOR_SLICE_TOKENS = 512, 8192


class OneDnnLinear(nn.Module):
    """A linear layer whose weight is packed for oneDNN. Torch has only private operators for it."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach())
        self.bias = linear.bias

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        """Multiply."""
        rows = hidden.flatten(0, -2)
        output: torch.Tensor = torch.ops.mkldnn._linear_pointwise(
            padded_for_onednn(rows), self.packed, self.bias, "none", [], ""
        )
        return output[: len(rows)].view(*hidden.shape[:-1], output.shape[-1])


def padded_for_onednn(rows: torch.Tensor) -> torch.Tensor:
    """Allow few numbers of rows, at most 16 to an octave: oneDNN keeps a kernel for each."""
    step = max(_FEWEST_PADDED, 2 ** len(rows).bit_length() // 32)
    padding = -len(rows) % step if len(rows) > _FEWEST_PADDED else 0
    return nn.functional.pad(rows, (0, 0, 0, padding)) if padding else rows


def merged(linears: Sequence[Any]) -> nn.Module | None:
    """Return one layer with the outputs of all, if they are alike. They keep views of it."""
    kinds = {
        (type(each), getattr(each, "quantize", None), *dict(each.named_parameters()))
        for each in linears
    }
    if len(kinds) > 1 or "weight" not in kinds.pop():
        return None
    whole: nn.Module = copy(linears[0])
    whole._parameters = dict(whole._parameters)
    for name, _ in linears[0].named_parameters():
        parts = [getattr(each, name) for each in linears]
        setattr(whole, name, joined := nn.Parameter(torch.cat(parts), requires_grad=False))
        for part, view in zip(parts, joined.split([len(part) for part in parts]), strict=True):
            part.data = view
    return whole


def transposed(linear: nn.Linear) -> nn.Module:
    """Return the same layer with its weight stored by columns."""
    return _linear(linear.weight.t().contiguous().t(), linear.bias)


WeightLayout = Callable[[nn.Linear], nn.Module]
LAYOUTS: dict[str, WeightLayout] = {
    "stock": lambda linear: linear,
    "transposed": transposed,
    "oneDNN": OneDnnLinear,
}


def use_fastest_layout(body: nn.Module) -> str:
    """Time each layout on a few of a body's weights, convert them all, and name the winner."""
    places = [
        (parent, name)
        for parent in body.modules()
        for name, child in parent.named_children()
        if type(child) is nn.Linear and child.weight.numel() >= _SMALLEST_WEIGHT
    ]
    if not places:
        return "stock"
    winner = _fastest_layout([getattr(*place).weight for place in places[:_SAMPLE_WEIGHTS]])
    for parent, name in places:
        setattr(parent, name, LAYOUTS[winner](getattr(parent, name)))
        return_freed_memory()
    return winner


def return_freed_memory() -> None:
    """Left to itself, glibc keeps the holes that replaced weights leave, and nothing is saved."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _fastest_layout(weights: Sequence[torch.Tensor]) -> str:
    stock = [_linear(w[: max(1, _SAMPLE_ELEMENTS // w.shape[1])], None) for w in weights]
    inputs = [random_tensor("cpu", w.dtype, max(_SAMPLE_ROWS), w.shape[1]) for w in weights]

    def prepare(layout: WeightLayout) -> Callable[[], torch.Tensor]:
        pairs = list(zip(map(layout, stock), inputs, strict=True))
        return lambda: [layer(rows[:n]) for n in _SAMPLE_ROWS for layer, rows in pairs][-1]

    return fastest({name: partial(prepare, each) for name, each in LAYOUTS.items()}, TOLERANCE)


def _linear(weight: torch.Tensor, bias: nn.Parameter | None) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    linear.weight = nn.Parameter(weight, requires_grad=False)
    linear.register_parameter("bias", bias)
    return linear


def plain_product(hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """See `HeadProduct`. It runs anywhere, and never holds a float32 copy of the whole head."""
    if weight.dtype == torch.float32:
        return hidden @ weight.T
    return _in_slices(hidden, weight)


def cuda_product(hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """See `HeadProduct`. It multiplies in 16 bits, and does not round the sums."""
    return torch.mm(hidden, weight.T, out_dtype=torch.float32)


def _in_slices(
    hidden: torch.Tensor, weight: torch.Tensor, *, by_onednn: bool = False
) -> torch.Tensor:
    rows = padded_for_onednn(hidden.float()) if by_onednn else hidden.float()
    output = rows.new_empty(len(rows), len(weight))
    size = _CPU_SLICE_TOKENS if hidden.is_cpu else _ACCELERATOR_SLICE_TOKENS
    for own, part in zip(weight.split(size), output.split(size, 1), strict=True):
        if by_onednn:
            part.copy_(torch.ops.mkldnn._linear_pointwise(rows, own.float(), None, "none", [], ""))
        else:
            torch.mm(rows, own.float().T, out=part)
    return output[: len(hidden)]


def _with_remainder(hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """The second product recovers what the first rounded off, since it adds before it rounds."""
    rounded = hidden @ weight.T
    return torch.addmm(rounded, hidden, weight.T, beta=-1).float().add_(rounded)


# Which is the fastest depends on the processor and the dtype.
CPU_PRODUCTS: dict[str, HeadProduct] = {
    "torch's own": plain_product,
    "a slice of the vocabulary at a time": _in_slices,
    "oneDNN's, a slice at a time": partial(_in_slices, by_onednn=True),
    "two products in 16 bits": _with_remainder,
}
