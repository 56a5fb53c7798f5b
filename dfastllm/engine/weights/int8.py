"""Int8, with a scale for each row. A CPU multiplies in int8 too.

For that it runs a few sentences of its own, to see the size of each layer's input channels. Then it
reads the weights again, since they must be balanced against those sizes before they are rounded.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import nn

from dfastllm.engine.kernels.comparison import Work, check_close, row_errors
from dfastllm.engine.kernels.layer_ops import SMALLEST_SCALE, QuantizedRows, quantize_rows
from dfastllm.engine.kernels.linear import padded_for_onednn, return_freed_memory
from dfastllm.engine.models.geometry import BlockMask
from dfastllm.engine.models.model import Model
from dfastllm.engine.warmup.checks import (
    CheckedPath,
    NotApplicableError,
    SamplePass,
    WarmUp,
    WeightsChangedError,
    sample_metadata,
)
from dfastllm.engine.weights.formats import EightBit, QuantizedLinear
from dfastllm.errors import describe

_TEXTS = (
    "The committee met on Tuesday, 14 March, and agreed to delay the bridge's repair until 2031.",
    "i ordered two shirts last week and only one came... can u help? thanks!",
    "Question: Why do leaves turn red?\nAnswer: Their chlorophyll breaks down in autumn.",
    "def mean(values):\n    return sum(values) / len(values)  # raises if empty\n",
    '{"name": "Ada", "age": 36, "tags": ["math", "engines"], "active": true}',
    '"Don\'t go," she whispered, but the train had already left the station.',
    "Der Zug nach München fährt um 7:45 Uhr. El precio subió un 12 %. 今天天气很好。Спасибо!",
    "Solve 3x + 7 = 22. Subtract 7 from both sides, then divide by 3, so x = 5.",
)
_MASK_EVERY = 7
_TOLERANCE = 0.15  # through all the layers

WIDTH_MULTIPLE = 8  # so that oneDNN never cuts a row between the two weights of a pair
_MIXED_CHANNELS = 32
_ZERO_POINT = 128
# Adding this rounds a float32 to a whole number, which is then its lowest byte.
_ROUNDING_OFFSET = 1.5 * 2**23 + _ZERO_POINT
_NO_ZERO_POINT = torch.zeros(1, dtype=torch.long)


class Int8(EightBit):
    """See `WeightFormat`."""

    name = "int8"

    def pack(self, matrix: torch.Tensor, scales: torch.Tensor | None) -> QuantizedRows:
        """See `EightBit`. Stored scales are another format's."""
        return quantize_rows(matrix, dtype=torch.int8)

    def use_products(self, model: Model, warm_up: WarmUp) -> CheckedPath:
        """See `WeightFormat`."""
        if model.device.type != "cpu" or model.num_ranks > 1 or warm_up.config.compile:
            raise NotApplicableError("they need a CPU, and no --compile or --tensor-parallel")
        run = partial(_text_pass(model).run, model)
        plain_seconds = warm_up.seconds(run)
        plain, inputs = _observe(model, run)
        try:
            model.read_matrices(partial(_replace, model.module, inputs))
            error = check_close(row_errors(run(), plain).median(), _TOLERANCE)
        except Exception as cause:
            raise WeightsChangedError(describe(cause)) from cause
        gain = warm_up.gain(run, plain_seconds)
        return CheckedPath(model, "oneDNN's, with a scale for each token", error, gain)


class InputQuantizer:
    """Rounds the input that some layers share. Each token has a scale of its own.

    A few channels of an input are hundreds of times the size of the others, so rounding it as it is
    would erase the rest. It is first centred, balanced against the weights (as in SmoothQuant), and
    mixed in blocks by a Hadamard matrix (as in QuaRot). The weights undo all three.

    Args:
        centre: [width]. Each channel's usual value.
        spread: [width]. How far it usually lies from that.
        weight_size: [width]. The size of the weights that multiply it.
    """

    def __init__(
        self, centre: torch.Tensor, spread: torch.Tensor, weight_size: torch.Tensor
    ) -> None:
        # A channel that is quiet in the sample may not be so in other texts.
        spread = spread.clamp(min=max(float(spread.median()) / 4, SMALLEST_SCALE))
        weight_size = weight_size.clamp(min=max(float(weight_size.median()) / 10, SMALLEST_SCALE))
        self.centre, self._factors = centre, (weight_size / spread).sqrt()
        self._shift = -centre * self._factors
        self._hadamard = _hadamard(math.gcd(len(centre), _MIXED_CHANNELS))

    def __call__(self, hidden: torch.Tensor) -> QuantizedRows:
        """Round [tokens, width] to bytes, in which `_ZERO_POINT` is 0."""
        rows = self._mixed(torch.addcmul(self._shift, hidden, self._factors))
        largest = torch.maximum(rows.amax(1, keepdim=True), rows.amin(1, keepdim=True).neg_())
        scales = largest.div_(127).clamp_(min=SMALLEST_SCALE)
        rows.mul_(scales.reciprocal()).add_(_ROUNDING_OFFSET)
        return QuantizedRows(padded_for_onednn(rows.view(torch.int32).to(torch.uint8)), scales)

    def weight_for(self, weight: torch.Tensor) -> QuantizedRows:
        """Round the weight that does to the rounded input what `weight` does to the centred one."""
        rows = self._mixed(weight / self._factors)
        # Without VNNI, the products of two neighbours are added in 16 bits, which hold 255 * 128.
        pairs = rows.view(len(rows), -1, 2).sum(2)
        largest = torch.maximum(*(each.abs().amax(1, keepdim=True) for each in (rows, pairs)))
        scales = largest.div_(127).clamp_(min=SMALLEST_SCALE)
        return QuantizedRows(rows.div_(scales).round_().to(torch.int8), scales)

    def _mixed(self, rows: torch.Tensor) -> torch.Tensor:
        return (rows.reshape(-1, len(self._hadamard)) @ self._hadamard).view(rows.shape)


class Int8Linear(nn.Module):
    """A linear layer that multiplies in int8, through oneDNN. Torch has only private operators.

    Raises:
        ValueError: If this processor's product would overflow on its weights.
    """

    def __init__(
        self, weight: torch.Tensor, bias: torch.Tensor | None, quantize: InputQuantizer
    ) -> None:
        super().__init__()
        weight = weight.float()
        values, scales = quantize.weight_for(weight)
        self.quantize, self._scales = quantize, scales.flatten()
        self._packed = torch.ops.onednn.qlinear_prepack(values, None)
        self._bias = weight @ quantize.centre + (0 if bias is None else bias)
        # Given the zero point itself, oneDNN would add up the weights again in every product.
        self._offsets = -_ZERO_POINT * values.sum(1) * self._scales
        highest = torch.full((8, values.shape[1]), 255, dtype=torch.uint8)
        sums = self._product(highest) / (self._scales * (255 - _ZERO_POINT))
        if not (sums - values.sum(1)).abs().max() < 0.25:
            raise ValueError("this processor's int8 product is not exact")

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        """Multiply."""
        output = self.scaled_product(self.quantize(hidden.flatten(0, -2)), hidden.dtype)
        return output.view(*hidden.shape[:-1], output.shape[-1])

    def scaled_product(self, rows: QuantizedRows, dtype: torch.dtype) -> torch.Tensor:
        """Multiply an input that has been rounded already."""
        output = self._product(rows.values)[: len(rows.scales)]
        return output.mul_(rows.scales).add_(self._bias).to(dtype)

    def _product(self, values: torch.Tensor) -> torch.Tensor:
        inputs, weight = (values, 1.0, 0), (self._packed, self._scales, _NO_ZERO_POINT)
        output: torch.Tensor = torch.ops.onednn.qlinear_pointwise(
            *inputs, *weight, self._offsets, 1.0, 0, torch.float32, "none", [], ""
        )
        return output


class Int8Experts(nn.Module):
    """A stack of experts, called as transformers' own is, which multiplies in int8."""

    def __init__(self, activation: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self._activation = activation
        self.gate_up_proj, self.down_proj = nn.ModuleList(), nn.ModuleList()

    def forward(
        self, hidden: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor
    ) -> torch.Tensor:
        """Run [tokens, hidden] through its experts: `chosen` and `shares` are [tokens, k]."""
        output = torch.zeros_like(hidden)
        for expert in chosen.unique().tolist():
            tokens, ranks = (chosen == expert).nonzero(as_tuple=True)
            gate, up = self.gate_up_proj[expert](hidden[tokens]).chunk(2, 1)
            own = self.down_proj[expert](self._activation(gate) * up)
            output.index_add_(0, tokens, own.mul_(shares[tokens, ranks, None]))
        return output


def _hadamard(size: int) -> torch.Tensor:
    """Return the orthonormal Hadamard matrix of a power of two."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix / math.sqrt(size)


@dataclass
class _Input:
    """What some layers that take the same input have shown of it, by channel."""

    centre: torch.Tensor
    spread: torch.Tensor
    weight_squares: Any = 0

    @classmethod
    def of(cls, hidden: torch.Tensor) -> "_Input":
        rows = hidden.flatten(0, -2).float()
        # Not the mean, which the huge values of a few tokens, the attention sinks, would decide.
        centre = rows.median(dim=0).values
        return cls(centre, (rows - centre).square().mean(dim=0).sqrt())

    @cached_property
    def quantizer(self) -> InputQuantizer:
        return InputQuantizer(self.centre, self.spread, self.weight_squares.sqrt())


def _text_pass(model: Model) -> SamplePass:
    """Return a pass over ordinary texts, with the masks that the model will see."""
    sequences = [np.array(ids[: model.context_length]) for ids in _token_ids(model) if ids]
    if model.mask_id is not None:
        for ids in sequences:
            ids[_MASK_EVERY - 1 : -1 : _MASK_EVERY] = model.mask_id
    blocks = None if model.family.geometry.sees_whole_canvas else BlockMask(1)
    rows = np.arange(sum(map(len, sequences)))
    metadata = sample_metadata([(range(len(ids)), len(ids), blocks) for ids in sequences], rows)
    return SamplePass(np.concatenate(sequences) % model.vocab_size, rows, metadata, rows)


def _token_ids(model: Model) -> Iterator[list[int]]:
    for number, text in enumerate(_TEXTS):
        is_chat = number % 4 == 1 and model.tokenizer.has_chat_template
        prompt: Any = [{"role": "user", "content": text}] if is_chat else text
        ids, closing = model.tokenizer.encode_prompt(prompt)
        yield ids + closing


def _observe(model: Model, run: Work) -> tuple[torch.Tensor, dict[str, _Input]]:
    inputs: dict[str, _Input] = {}
    last: tuple[Any, Any] = None, None

    def note(path: str, layer: nn.Module, arguments: tuple[torch.Tensor, ...]) -> None:
        nonlocal last
        # What is noted lies between the layers' expanded weights, whose holes then go unused.
        return_freed_memory()
        if not isinstance(layer, QuantizedLinear):  # experts, whose weights are noted later
            inputs[path] = _Input.of(arguments[0])
            return
        if arguments[0] is not last[0]:
            last = arguments[0], _Input.of(arguments[0])
        inputs[path] = last[1]
        inputs[path].weight_squares += layer.packed.expanded(torch.float32).square_().sum(dim=0)

    with ExitStack() as hooks:
        for path, layer in model.module.named_modules():
            if isinstance(layer, QuantizedLinear) or path.endswith(".experts"):
                hooks.enter_context(layer.register_forward_pre_hook(partial(note, path)))
        return run(), inputs


def _replace(
    module: nn.Module, inputs: dict[str, _Input], path: str, name: str, weight: torch.Tensor
) -> None:
    layer: Any = module.get_submodule(path)
    if weight.shape[-1] % WIDTH_MULTIPLE:
        raise ValueError(f"the width of {path} is no multiple of {WIDTH_MULTIPLE}")
    if weight.dim() == 2:
        module.set_submodule(path, Int8Linear(weight, layer.bias, inputs[path].quantizer))
        return
    if not isinstance(layer, Int8Experts):
        module.set_submodule(path, layer := Int8Experts(layer.act_fn))
    # The sample is too small to show what each expert's own neurons do.
    unknown = torch.zeros(weight.shape[-1]), torch.ones(weight.shape[-1])
    seen = (inputs[path].centre, inputs[path].spread) if name == "gate_up_proj" else unknown
    for expert in weight:
        quantizer = InputQuantizer(*seen, expert.float().norm(dim=0))
        getattr(layer, name).append(Int8Linear(expert, None, quantizer))
