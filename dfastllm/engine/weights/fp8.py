"""FP8: each row of the weights, and each token, has a scale of its own."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from dfastllm.engine.kernels.comparison import check_close, random_tensor, row_errors, seconds
from dfastllm.engine.kernels.layer_ops import QuantizedRows, quantize_rows
from dfastllm.engine.kernels.packed import Packed
from dfastllm.engine.models.hardware import OLDEST_WITH_FP8
from dfastllm.engine.models.model import Model
from dfastllm.engine.warmup.checks import LAYER_KERNELS, CheckedPath, WarmUp
from dfastllm.engine.weights.formats import EightBit, QuantizedLinear, schemes
from dfastllm.engine.weights.reader import Part, Piece, StoredWeights
from dfastllm.errors import ModelLoadError

# The scales are read with their weights. Inputs get a scale for each token, the cache stays in 16
# bits, and a symmetric scheme's zero points are 0.
_AUXILIARY = re.compile(r"\.((weight|input|output|[qkv])_(scale|zero_point))$")
_PACKINGS = ("float-quantized", "naive-quantized", None)
_STRATEGIES = ("tensor", "channel", "block")
_ALIGNMENT = 16  # of both sides of a matrix, for the scaled product


class Fp8(EightBit):
    """See `WeightFormat`."""

    name, checkpoints = "fp8", "FP8 from compressed-tensors"

    @staticmethod
    def has_products(device: torch.device) -> bool:
        """Return whether a device multiplies FP8 in hardware."""
        return device.type == "cuda" and torch.cuda.get_device_capability(device) >= OLDEST_WITH_FP8

    def stored_in(self, config: Mapping[str, Any]) -> StoredWeights | None:
        """See `WeightFormat`."""
        if config.get("quant_method") != "compressed-tensors":
            return None
        blocks, has_fp8_inputs = set(), True
        for scheme in schemes(config):
            weights, packing = scheme["weights"], scheme["format"]
            is_scaled = weights.get("symmetric", True) and weights.get("strategy") in _STRATEGIES
            if not (_is_fp8(weights) and is_scaled and packing in _PACKINGS):
                return None
            if weights["strategy"] == "block":
                blocks.add(tuple(weights["block_structure"]))
            has_fp8_inputs &= _is_fp8(scheme.get("input_activations") or {})
        return _StoredFp8(next(iter(blocks), None), has_fp8_inputs) if len(blocks) < 2 else None

    def obstacle(self, device: torch.device) -> str | None:
        """See `WeightFormat`."""
        return "MPS has no FP8: use --quantization int8" if device.type == "mps" else None

    def pack(self, matrix: torch.Tensor, scales: torch.Tensor | None) -> QuantizedRows:
        """See `EightBit`."""
        return quantize_rows(matrix, scales)

    def linear(self, packed: Packed, bias: torch.Tensor | None) -> "Fp8Linear":
        """See `WeightFormat`."""
        return Fp8Linear(packed, bias)

    def use_products(self, model: Model, warm_up: WarmUp) -> CheckedPath:
        """See `WeightFormat`."""
        if not self.has_products(model.device):
            raise ValueError("they need a GPU of compute capability 8.9 or later")
        quantize: Any = quantize_rows
        if LAYER_KERNELS in warm_up.kernels:
            from dfastllm.engine.kernels.triton_layers import quantize_rows as quantize
        linears = [each for each in fp8_linears(model) if each.is_aligned]
        errors, kinds = [], {(*each.weight.shape, each.bias is None): each for each in linears}
        for linear in sorted(kinds.values(), key=lambda each: each.weight.numel()):
            shape = warm_up.many_tokens, linear.weight.shape[1]
            hidden, weight = (
                random_tensor(model.device, model.dtype, *shape),
                linear.packed.expanded(model.dtype),
            )
            plain = partial(torch.nn.functional.linear, hidden, weight, linear.bias)

            def fast(linear: Fp8Linear = linear, hidden: Any = hidden) -> torch.Tensor:
                return linear.scaled_product(quantize(hidden), model.dtype)

            errors.append(check_close(row_errors(fast(), plain()).max(), 0.1))
        if not errors:
            raise ValueError(f"no matrix has sides that are multiples of {_ALIGNMENT}")
        for linear in linears:
            linear.quantize = quantize
        return CheckedPath(model, "torch's scaled product", max(errors), warm_up.gain(fast, plain))

    def best_rate(self, model: Model, rows: int) -> float:
        """See `WeightFormat`."""
        if not (scaled := [each for each in fp8_linears(model) if each.quantize]):
            return 0
        largest = max(scaled, key=lambda each: each.weight.numel())
        hidden = random_tensor(model.device, model.dtype, rows, largest.weight.shape[1])
        elapsed = seconds(partial(largest.scaled_product, quantize_rows(hidden), model.dtype))
        return 2 * rows * largest.weight.numel() / elapsed


class Fp8Linear(QuantizedLinear):
    """A linear layer with FP8 weights.

    Attributes:
        quantize: Rounds the input for torch's scaled product. While it is None, the weights are
            expanded for each product instead.
    """

    takes_fp8 = True
    quantize: Callable[[torch.Tensor], QuantizedRows] | None = None

    @property
    def is_aligned(self) -> bool:
        """Whether the scaled product takes its shape."""
        return not any(side % _ALIGNMENT for side in self.weight.shape)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        """Multiply."""
        if self.quantize is None:
            return super().forward(hidden)
        output = self.scaled_product(self.quantize(hidden.flatten(0, -2)), hidden.dtype)
        return output.view(*hidden.shape[:-1], output.shape[-1])

    def scaled_product(self, rows: QuantizedRows, dtype: torch.dtype) -> torch.Tensor:
        """Multiply an input that has been rounded already."""
        weight, scales = self.weight.t(), self.scales.view(1, -1)
        return torch._scaled_mm(
            rows.values,
            weight,
            rows.scales,
            scales,
            self.bias,
            out_dtype=dtype,
            use_fast_accum=True,
        )


def fp8_linears(model: Model) -> list[Fp8Linear]:
    """Return the linear layers whose weights are FP8."""
    return [each for each in model.module.modules() if isinstance(each, Fp8Linear)]


class _StoredFp8(StoredWeights):
    """See `StoredWeights`.

    Args:
        block: The rows and columns that share a scale; None if whole rows do.
        has_fp8_inputs: Whether its makers meant the products' inputs to be FP8 too.
    """

    def __init__(self, block: tuple[int, int] | None, has_fp8_inputs: bool) -> None:
        self._block, self._has_fp8_inputs = block, has_fp8_inputs
        self._stored: dict[str, torch.Tensor] = {}
        self._of_rows: dict[int, torch.Tensor] = {}

    def is_auxiliary(self, name: str) -> bool:
        return bool(_AUXILIARY.search(name))

    def open(self, files: Sequence[Path]) -> None:
        self._of_rows.clear()
        for path in files:
            with safe_open(path, framework="pt") as shard:
                names = [name for name in shard.offset_keys() if name.endswith(".weight_scale")]
                self._stored |= {name: shard.get_tensor(name).clone() for name in names}

    def is_fastest_packed(self, device: torch.device) -> bool:
        return self._has_fp8_inputs and self.keeps_values and Fp8.has_products(device)

    @property
    def keeps_values(self) -> bool:
        return self._block is None

    def values(
        self, piece: Piece, stored: torch.Tensor, source: tuple[slice, ...], part: Part | None
    ) -> torch.Tensor:
        """Multiply the values by their scales. A `part`'s are noted for `take_scales`."""
        scales, values = self._stored.get(f"{piece.name}_scale"), stored[source]
        if (scales is None) == (values.itemsize == 1):
            has = "has 8 bits and no scales" if scales is None else f"has scales, in {values.dtype}"
            raise ModelLoadError(f"its weight {piece.name} {has}")
        if scales is None:
            return values
        rows, columns = piece.rows_and_columns(source)
        scales = self._scales_of(piece.name, piece.shape, scales, rows)
        scales = scales if scales.shape[1] == 1 else scales[:, columns]
        if part and self._block is None:
            weight = part.weight
            known = self._of_rows.setdefault(id(weight), torch.zeros(*weight.shape[:-1], 1))
            offset = part.destination.storage_offset() - weight.storage_offset()
            first = offset // weight.shape[-1]
            known.view(-1, 1)[first : first + len(values)] = scales
        device = part.destination.device if part and part.destination.is_cuda else None
        return values.to(device).float() * scales.to(device)

    def take_scales(self, weight: torch.Tensor) -> torch.Tensor | None:
        """Return the scales of a weight's rows, if every one of them had one."""
        scales = self._of_rows.pop(id(weight), None)
        return scales if scales is not None and scales.all() else None

    def _scales_of(
        self, name: str, shape: list[int], stored: torch.Tensor, rows: slice
    ) -> torch.Tensor:
        """Return float32 scales for some of a weight's rows: [rows, 1], or one for each number."""
        numbers = torch.arange(shape[0])[rows]
        if stored.numel() == 1 or list(stored.shape) == [shape[0], 1]:
            return stored.float().reshape(-1, 1).expand(shape[0], 1)[numbers]
        height, width = self._block or (1, shape[-1])
        if len(shape) != 2 or stored.shape != (-(-shape[0] // height), -(-shape[1] // width)):
            raise ModelLoadError(
                f"the scales of its weight {name} have shape {list(stored.shape)}, which does not "
                f"fit {shape}"
            )
        return stored.float()[numbers // height][:, torch.arange(shape[1]) // width]


def _is_fp8(arguments: Mapping[str, Any]) -> bool:
    return (arguments.get("type"), arguments.get("num_bits")) == ("float", 8)
