"""Checkpoints that are quantized already. Only FP8 in the compressed-tensors format is read."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from dfastllm.errors import ModelLoadError

# The scales are read with their weights. Inputs get a scale for each token, the cache stays in 16
# bits, and a symmetric scheme's zero points are 0.
AUXILIARY = re.compile(r"\.((weight|input|output|[qkv])_(scale|zero_point))$")
_FORMATS = ("float-quantized", "naive-quantized", None)
_STRATEGIES = ("tensor", "channel", "block")


class Fp8Format(NamedTuple):
    """How a checkpoint's FP8 weights are scaled.

    Attributes:
        block: The rows and columns that share a scale; None if whole rows do.
        has_fp8_inputs: Whether its makers meant the products' inputs to be FP8 too.
    """

    block: tuple[int, int] | None
    has_fp8_inputs: bool

    def scales_of(
        self, name: str, shape: list[int], stored: torch.Tensor, rows: slice
    ) -> torch.Tensor:
        """Return float32 scales for some of a weight's rows: [rows, 1], or one for each number."""
        numbers = torch.arange(shape[0])[rows]
        if stored.numel() == 1 or list(stored.shape) == [shape[0], 1]:
            return stored.float().reshape(-1, 1).expand(shape[0], 1)[numbers]
        height, width = self.block or (1, shape[-1])
        if len(shape) != 2 or stored.shape != (-(-shape[0] // height), -(-shape[1] // width)):
            raise ModelLoadError(
                f"the scales of its weight {name} have shape {list(stored.shape)}, which does not "
                f"fit {shape}"
            )
        return stored.float()[numbers // height][:, torch.arange(shape[1]) // width]


def fp8_format(config: Mapping[str, Any]) -> Fp8Format | None:
    """Read a config's quantization: None if it has none.

    Raises:
        ModelLoadError: For any other format, which it names.
    """
    fields = config.get("quantization_config") or config.get("compression_config")
    if not fields:
        return None
    if (method := fields.get("quant_method", "an unnamed format")) != "compressed-tensors":
        raise _refusal(" ".join(filter(None, [method, fields.get("quant_algo")])))
    for name in ("transform_config", "sparsity_config", "moe_sparsity_config"):
        if fields.get(name) and fields[name].get("format") != "dense":
            raise _refusal(f"compressed-tensors with a {name}")
    blocks, has_fp8_inputs = set(), True
    for group in (fields.get("config_groups") or {"": {}}).values():
        scheme = group if isinstance(group, Mapping) else {}
        weights, packing = scheme.get("weights") or {}, scheme.get("format") or fields.get("format")
        is_scaled = weights.get("symmetric", True) and weights.get("strategy") in _STRATEGIES
        if not (_is_fp8(weights) and is_scaled and packing in _FORMATS):
            kind = "{type}{num_bits} weights by {strategy}".format_map(_Unknown(weights))
            raise _refusal(f"compressed-tensors {packing}, with {kind}")
        if weights["strategy"] == "block":
            blocks.add(tuple(weights["block_structure"]))
        has_fp8_inputs &= _is_fp8(scheme.get("input_activations") or {})
    if len(blocks) > 1:
        raise _refusal("compressed-tensors with several sizes of block")
    return Fp8Format(next(iter(blocks), None), has_fp8_inputs)


class _Unknown(dict[str, Any]):
    def __missing__(self, _: str) -> str:
        return "?"


def _is_fp8(arguments: Mapping[str, Any]) -> bool:
    return (arguments.get("type"), arguments.get("num_bits")) == ("float", 8)


def _refusal(found: str) -> ModelLoadError:
    return ModelLoadError(
        f"its quantization_config is {found}, and only FP8 in the compressed-tensors format can "
        "be read. Use the original checkpoint, with --quantization fp8 or int8 if need be"
    )
