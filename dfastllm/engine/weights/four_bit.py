"""NVFP4 and INT4. Only checkpoints come in them, and their weights are held as they are stored."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from fnmatch import translate
from functools import partial, reduce
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import nn
from transformers import PreTrainedModel

from dfastllm.engine.kernels.comparison import check_close, random_tensor, row_errors
from dfastllm.engine.kernels.packed import Packed
from dfastllm.engine.models.catalog import Family
from dfastllm.engine.models.model import Model
from dfastllm.engine.warmup.checks import CheckedPath, WarmUp
from dfastllm.engine.weights.formats import QuantizedLinear, WeightFormat, quantizable, schemes
from dfastllm.engine.weights.reader import Part, Piece, Placement, StoredWeights
from dfastllm.errors import ModelLoadError

# Inputs and the cache stay in 16 bits, and the model's config gives each weight's shape.
_UNUSED = ("input_scale", "input_global_scale", "k_scale", "v_scale", "weight_shape")
_STACK = re.compile(r"\.(gate|down)(_up)?_proj$")  # its first expert speaks for it
_INT4_GROUPS = (32, 64, 128)
_SCALE_TYPES = (torch.float16, torch.bfloat16, torch.float32)


class _Layout(NamedTuple):
    """The tensors that a library stores for a matrix, beside its `weight_scale`."""

    values: str
    values_dtype: torch.dtype
    global_scale: str | None = None
    is_divisor: bool = False


_MODELOPT = _Layout("weight", torch.uint8, "weight_scale_2")
_COMPRESSED_NVFP4 = _Layout("weight_packed", torch.uint8, "weight_global_scale", is_divisor=True)
_COMPRESSED_INT4 = _Layout("weight_packed", torch.int32)


class FourBit(WeightFormat):
    """See `WeightFormat`."""

    @torch.inference_mode()
    def use_products(self, model: Model, warm_up: WarmUp) -> CheckedPath:
        """See `WeightFormat`."""
        from dfastllm.engine.kernels.triton_experts import grouped_product

        linears = [each for each in model.module.modules() if isinstance(each, QuantizedLinear)]
        errors, kinds = [], {each.packed.shape: each.packed for each in linears}
        for packed in sorted(kinds.values(), key=lambda each: each.nbytes):
            weight = packed.expanded(model.dtype)
            for count in (4, warm_up.few_tokens, warm_up.many_tokens):
                hidden = random_tensor(model.device, model.dtype, count, weight.shape[1])
                fast = partial(grouped_product, hidden, packed)
                errors.append(check_close(row_errors(fast(), hidden @ weight.T).max()))
        gain = warm_up.gain(fast, lambda: hidden @ packed.expanded(model.dtype).T)
        for linear in linears:
            linear.product = grouped_product
        return CheckedPath(model, "ours, in Triton, which unpacks as it reads", max(errors), gain)


class Nvfp4(FourBit):
    """See `WeightFormat`."""

    name, checkpoints = "nvfp4", "NVFP4 from ModelOpt or compressed-tensors"

    def stored_in(self, config: Mapping[str, Any]) -> StoredWeights | None:
        """See `WeightFormat`."""
        if config.get("quant_method") != "modelopt":
            sizes = _group_sizes(config, "nvfp4-pack-quantized", "float", "tensor_group")
            return _Stored(_COMPRESSED_NVFP4, 16, config) if sizes == {16} else None
        sizes = {each["weights"].get("group_size", 16) for each in schemes(config)}
        is_plain = config.get("quant_algo") in ("NVFP4", "W4A16_NVFP4")
        has_groups = sizes | {config.get("group_size", 16)} == {16}
        return _Stored(_MODELOPT, 16, config) if is_plain and has_groups else None


class Int4(FourBit):
    """See `WeightFormat`."""

    name = "int4"
    checkpoints = "symmetric INT4 in groups of 32, 64 or 128 from compressed-tensors"

    def stored_in(self, config: Mapping[str, Any]) -> StoredWeights | None:
        """See `WeightFormat`."""
        sizes = _group_sizes(config, "pack-quantized", "int", "group")
        size = next((size for size in _INT4_GROUPS if sizes == {size}), None)
        return _Stored(_COMPRESSED_INT4, size, config) if size else None


def _group_sizes(config: Mapping[str, Any], packing: str, kind: str, strategy: str) -> set[Any]:
    """Return those of a compressed-tensors config, with None for a scheme of another kind."""

    def size_in(scheme: Mapping[str, Any]) -> Any:
        weights = scheme["weights"]
        found = scheme["format"], *map(weights.get, ("type", "num_bits", "strategy"))
        # These orders only guide the rounding. The others leave a group's columns apart.
        is_in_order = (weights.get("actorder") or "weight") in ("weight", "static")
        is_plain = is_in_order and weights.get("symmetric", True)
        is_known = is_plain and found == (packing, kind, 4, strategy)
        return weights.get("group_size") if is_known else None

    is_known = config.get("quant_method") == "compressed-tensors"
    return set(map(size_in, schemes(config))) if is_known else set()


class _Stored(StoredWeights):
    """See `StoredWeights`. A matrix is packed if it has scales, whatever the config says."""

    def __init__(self, layout: _Layout, group_size: int, config: Mapping[str, Any]) -> None:
        self._layout, self._group_size, self._config = layout, group_size, config
        self._scale_names = {"weight_scale", layout.global_scale} - {None}
        self._scale_dtype = torch.uint8 if layout.global_scale else torch.float16
        self._is_open = False
        self._scales: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)  # by weight and suffix

    def is_auxiliary(self, name: str) -> bool:
        return name.rpartition(".")[2] in (*self._scale_names, *_UNUSED)

    def weight_name(self, name: str) -> str:
        module, _, suffix = name.rpartition(".")
        return f"{module}.weight" if suffix == self._layout.values else name

    def open(self, files: Sequence[Path]) -> None:
        self._is_open = True
        for path in files:
            with safe_open(path, framework="pt") as shard:
                for name in shard.offset_keys():
                    module, _, suffix = name.rpartition(".")
                    if suffix in self._scale_names:
                        self._scales[f"{module}.weight"][suffix] = shard.get_tensor(name).clone()
        if not self._layout.global_scale:
            dtypes = {each["weight_scale"].dtype for each in self._scales.values()}
            known = dtypes.intersection(_SCALE_TYPES) or {torch.float16}
            self._scale_dtype = reduce(torch.promote_types, known)

    def weight_shape(self, name: str, shape: list[int]) -> list[int]:
        """Also refuse a packed weight whose scales are not all there, or not of its layout."""
        layout, scales = self._layout, self._scales.get(self.weight_name(name), {})
        if not scales and not name.endswith(".weight_packed"):
            return shape
        if missing := self._scale_names.difference(scales):
            raise ModelLoadError(f"its weight {name} has no {min(map(str, missing))}")
        if not name.endswith(f".{layout.values}") or len(shape) != 2:
            raise ModelLoadError(f"its weight {name} has scales, but is not packed in 4 bits")
        rows, columns = shape[0], shape[1] * 2 * layout.values_dtype.itemsize
        groups = scales["weight_scale"]
        dtypes = (torch.float8_e4m3fn,) if layout.global_scale else _SCALE_TYPES
        if groups.shape != (rows, columns / self._group_size) or groups.dtype not in dtypes:
            raise ModelLoadError(
                f"the scales of its weight {name} are {groups.dtype} {list(groups.shape)}, which "
                f"does not fit {[rows, columns]} in groups of {self._group_size}"
            )
        overall = self._global_scale(scales)
        # The kernel would read E4M3's NaN as a number.
        has_nan = groups.itemsize == 1 and (groups.view(torch.uint8) | 128).max() == 255
        if overall.numel() != 1 or not overall.isfinite() or has_nan:
            raise ModelLoadError(f"the scales of its weight {name} are damaged")
        return [rows, columns]

    def packed_names(self, meta_module: PreTrainedModel, family: Family) -> set[str]:
        names = {id(weight): name for name, weight in meta_module.named_parameters()}
        matrices = {
            names[id(weight)]: weight
            for owner, name in quantizable(meta_module)
            for weight in [getattr(owner, name)]
            if isinstance(owner, nn.Linear) or weight.dim() == 3
            if weight.shape[-1] % self._group_size == 0
        }
        if not self._is_open:
            return set(_targeted(self._config, list(matrices), family))
        placement = Placement(meta_module, family)
        for name in self._scales:
            placement.claim(name)
        return {name for name, weight in matrices.items() if placement.is_complete(weight)}

    def empty(self, shape: Sequence[int], device: torch.device) -> Packed:
        *others, width = shape
        if width % self._group_size:
            raise ModelLoadError(
                f"each rank would hold {width} columns of a matrix whose scales are for groups of "
                f"{self._group_size}: use a smaller --tensor-parallel"
            )
        return Packed(
            torch.empty(*others, width // 2, dtype=torch.uint8, device=device),
            torch.empty(*others, 1, dtype=torch.float32, device=device),
            torch.empty(*others, width // self._group_size, dtype=self._scale_dtype, device=device),
        )

    def packed(self, piece: Piece, stored: torch.Tensor, source: tuple[slice, ...]) -> Packed:
        if stored.dtype != self._layout.values_dtype:
            raise ModelLoadError(f"its weight {piece.name} has scales, in {stored.dtype}")
        scales, (rows, columns) = (
            self._scales[self.weight_name(piece.name)],
            piece.rows_and_columns(source),
        )
        groups, values = scales["weight_scale"][rows], stored[source[0]].view(torch.uint8)
        groups = groups.view(torch.uint8) if self._layout.global_scale else groups
        # Each row gets a copy, so that matrices with different ones can be joined.
        overall = self._global_scale(scales).expand(len(values), 1)
        return Packed(values, overall, groups).columns(columns)

    def values(
        self, piece: Piece, stored: torch.Tensor, source: tuple[slice, ...], part: Part | None
    ) -> torch.Tensor:
        if self.weight_name(piece.name) in self._scales:
            return self.packed(piece, stored, source).expanded(torch.float32)
        if stored.itemsize == 1:
            raise ModelLoadError(f"its weight {piece.name} has 8 bits and no scales")
        return stored[source]

    def forget(self, name: str) -> None:
        self._scales.pop(self.weight_name(name), None)

    def _global_scale(self, scales: Mapping[str, torch.Tensor]) -> torch.Tensor:
        name = self._layout.global_scale
        scale = scales[name].float().flatten() if name else torch.ones(1)
        return 1 / scale if self._layout.is_divisor else scale


def _targeted(config: Mapping[str, Any], weights: Sequence[str], family: Family) -> Iterator[str]:
    """Yield the weights that a config says are packed.

    It goes by the checkpoint's names, which a regular expression may tell from ours. In doubt a
    weight counts as packed, so that no model is refused for a size that it does not have.
    """

    def matcher(patterns: Sequence[str]) -> Callable[[str], object]:
        globs = (family.renamed(f"{each}.").removesuffix(".") for each in patterns)
        expressions = [p[3:] if p.startswith("re:") else translate(p) for p in globs]
        compiled = list(map(re.compile, expressions))
        return lambda module: any(each.match(module) for each in compiled)

    modules = {name: _STACK.sub(r".0.\1_proj", name).removesuffix(".weight") for name in weights}
    targets = [target for each in schemes(config) for target in each.get("targets") or ["*"]]
    # A target that names no module is a class, such as Linear.
    is_named = all(any(map(matcher([target]), modules.values())) for target in targets)
    is_target = matcher(targets if is_named else ["*"])
    is_ignored = matcher(config.get("ignore") or [])
    return (name for name, each in modules.items() if is_target(each) and not is_ignored(each))
