"""Matrix products on a CPU. Which layout of the weights is fastest depends on the processor."""

import logging
import time
from collections.abc import Callable, Sequence
from statistics import median

import torch
from torch import nn

logger = logging.getLogger(__name__)

_SMALLEST_WEIGHT = 2**18
_SAMPLE_WEIGHTS, _SAMPLE_ELEMENTS = 6, 2**20
_SAMPLE_ROWS = (50, 300)  # not round, so that padding counts
_ROUNDS = 5
_WORTH_CHANGING = 0.97


class OneDnnLinear(nn.Module):
    """A linear layer whose weight is packed for oneDNN. Torch has only private operators for it."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach())
        self.bias = linear.bias

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        """Multiply."""
        # oneDNN builds and keeps a kernel for each number of rows, so allow only 8 to an octave.
        rows = hidden.flatten(0, -2)
        if padding := -len(rows) % (1 << max(0, len(rows).bit_length() - 4)):
            rows = nn.functional.pad(rows, (0, 0, 0, padding))
        output: torch.Tensor = torch.ops.mkldnn._linear_pointwise(
            rows, self.packed, self.bias, "none", [], ""
        )
        return output[: len(rows) - padding].view(*hidden.shape[:-1], output.shape[-1])


def transposed(linear: nn.Linear) -> nn.Module:
    """Return the same layer with its weight stored by columns."""
    return _linear(linear.weight.t().contiguous().t(), linear.bias)


WeightLayout = Callable[[nn.Linear], nn.Module]
LAYOUTS: dict[str, WeightLayout] = {
    "stock": lambda linear: linear,
    "transposed": transposed,
    "oneDNN": OneDnnLinear,
}


def use_fastest_layout(module: nn.Module) -> str:
    """Time each layout on a few of a model's weights, convert them all, and name the winner."""
    tied = {id(each.weight) for each in module.modules() if isinstance(each, nn.Embedding)}
    places = [
        (parent, name)
        for parent in module.modules()
        for name, child in parent.named_children()
        if type(child) is nn.Linear
        and child.weight.numel() >= _SMALLEST_WEIGHT
        and id(child.weight) not in tied  # a second copy would cost too much memory
    ]
    if not places:
        return "stock"
    winner = _race([getattr(*place).weight for place in places[:_SAMPLE_WEIGHTS]])
    for parent, name in places:
        setattr(parent, name, LAYOUTS[winner](getattr(parent, name)))
    return winner


def _race(weights: Sequence[torch.Tensor]) -> str:
    stock = [_linear(w[: max(1, _SAMPLE_ELEMENTS // w.shape[1])], None) for w in weights]
    generator = torch.Generator().manual_seed(0)
    inputs = [
        torch.randn(max(_SAMPLE_ROWS), w.shape[1], generator=generator).to(w.dtype) for w in weights
    ]
    entrants: dict[str, list[nn.Module]] = {}
    for name, layout in LAYOUTS.items():
        try:
            layers = [layout(linear) for linear in stock]
            expected = stock[0](inputs[0])
            margin = 0.02 * float(expected.abs().max())
            torch.testing.assert_close(layers[0](inputs[0]), expected, rtol=0, atol=margin)
            entrants[name] = layers
        except (RuntimeError, AttributeError, AssertionError):
            logger.debug("The %s layout does not work here", name, exc_info=True)
    if "stock" not in entrants:
        return "stock"
    # Each round is judged by itself, so that a busy or a quiet spell does not decide it.
    rounds = [
        {name: _seconds_per_row(layers, inputs) for name, layers in entrants.items()}
        for _ in range(_ROUNDS)
    ]
    costs = {name: median(each[name] / each["stock"] for each in rounds) for name in entrants}
    costs["stock"] = _WORTH_CHANGING
    return min(costs, key=costs.__getitem__)


def _seconds_per_row(layers: Sequence[nn.Module], inputs: Sequence[torch.Tensor]) -> float:
    total = 0.0
    for rows in _SAMPLE_ROWS:
        started_at = time.perf_counter()
        for layer, hidden in zip(layers, inputs, strict=True):
            layer(hidden[:rows])
        total += (time.perf_counter() - started_at) / rows
    return total


def _linear(weight: torch.Tensor, bias: nn.Parameter | None) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    linear.weight = nn.Parameter(weight, requires_grad=False)
    linear.register_parameter("bias", bias)
    return linear
