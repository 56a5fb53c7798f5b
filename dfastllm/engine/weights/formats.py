"""The interface of a format in which the layers' matrices are held, and what all formats share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.nn.utils import parametrize
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from dfastllm.engine.kernels.layer_ops import QuantizedRows
from dfastllm.engine.kernels.linear import return_freed_memory
from dfastllm.engine.kernels.packed import Packed
from dfastllm.engine.weights.reader import StoredWeights

if TYPE_CHECKING:
    from dfastllm.engine.models.model import Model
    from dfastllm.engine.warmup.checks import CheckedPath, WarmUp

STACKS = ("gate_up_proj", "down_proj")  # the weights of a block of experts

# Takes the path of a layer, its matrix's name, and that matrix: [outputs, inputs], or a stack.
TakeMatrix = Callable[[str, str, torch.Tensor], None]


class WeightFormat(ABC):
    """A way to hold a matrix in fewer bits. Its plain path expands the matrix for each product.

    Attributes:
        name: What a worker reports as its quantization.
        checkpoints: Describes those that `stored_in` accepts, if there are any.
    """

    name: str
    checkpoints: str | None = None

    def stored_in(self, config: Mapping[str, Any]) -> StoredWeights | None:
        """Return how to read a checkpoint, if its `quantization_config` is of this format."""
        return None

    def obstacle(self, device: torch.device) -> str | None:
        """Return why a device cannot hold this format, if it cannot."""
        return None

    def linear(self, packed: Packed, bias: torch.Tensor | None) -> "QuantizedLinear":
        """Return the layer that holds a packed matrix."""
        return QuantizedLinear(packed, bias)

    @abstractmethod
    def use_products(self, model: "Model", warm_up: "WarmUp") -> "CheckedPath":
        """See `FastPath.attempt`: make the layers multiply in this format, without expanding."""

    def best_rate(self, model: "Model", rows: int) -> float:
        """Return the operations a second of the format's own product, or 0 if it is not in use."""
        return 0


class EightBit(WeightFormat):
    """A format to which `--quantization` rounds a model as it loads."""

    @abstractmethod
    def pack(self, matrix: torch.Tensor, scales: torch.Tensor | None) -> QuantizedRows:
        """Round [outputs, inputs], with the scales that it was stored with, if there are any."""


def schemes(config: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the groups of a `quantization_config`, each with `weights` and a `format`."""
    groups = (config.get("config_groups") or {"": {}}).values()
    return [
        {**each, "weights": each.get("weights") or {}}
        | {"format": each.get("format") or config.get("format")}
        for each in (group if isinstance(group, Mapping) else {} for group in groups)
    ]


class QuantizedLinear(nn.Module):
    """A linear layer with a packed weight.

    Attributes:
        product: Multiplies [tokens, inputs] by that. While it is None, the weight is expanded.
    """

    product: Callable[[torch.Tensor, Packed], torch.Tensor] | None = None
    weight: torch.Tensor
    scales: torch.Tensor
    group_scales: torch.Tensor | None

    def __init__(self, packed: Packed, bias: torch.Tensor | None) -> None:
        super().__init__()
        for name, each in zip(("weight", "scales", "group_scales"), packed, strict=True):
            self.register_parameter(name, each if each is None else nn.Parameter(each, False))
        self.bias = bias

    @property
    def packed(self) -> Packed:
        """Its weight."""
        return Packed(self.weight, self.scales, self.group_scales)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        """Multiply."""
        if self.product is None:
            return nn.functional.linear(hidden, self.packed.expanded(hidden.dtype), self.bias)
        output = self.product(hidden.flatten(0, -2), self.packed).view(*hidden.shape[:-1], -1)
        return output if self.bias is None else output.add_(self.bias)


class _ExpandedExperts(nn.Module):
    """What transformers' own code sees of a packed stack."""

    def __init__(self, packed: Packed, dtype: torch.dtype) -> None:
        super().__init__()
        self.register_buffer("scales", packed.scales)
        self.register_buffer("group_scales", packed.group_scales)
        self._dtype = dtype

    def forward(self, values: torch.Tensor) -> "torch.Tensor | _ByExpert":
        stack = Packed(values, *self.buffers())
        is_whole = stack.group_scales is None
        return stack.expanded(self._dtype) if is_whole else _ByExpert(stack, self._dtype)


@dataclass
class _ByExpert:
    """A stack in 4 bits would grow fourfold, so only the expert that is asked for is expanded."""

    stack: Packed
    dtype: torch.dtype

    def __getitem__(self, expert: int | torch.Tensor) -> torch.Tensor:
        return self.stack.at(expert).expanded(self.dtype)


def stored_weight(owner: Any, name: str) -> Packed:
    """Return a stack of experts as it lies in memory."""
    if not parametrize.is_parametrized(owner, name):
        return Packed(getattr(owner, name))
    expansion = owner.parametrizations[name]
    return Packed(expansion.original, *expansion[0].buffers())


def hold(module: PreTrainedModel, name: str, weight_format: WeightFormat, packed: Packed) -> None:
    """Replace one of a model's weights with its packed form."""
    path, _, leaf = name.rpartition(".")
    owner: Any = module.get_submodule(path)
    if len(packed.shape) == 2:
        module.set_submodule(path, weight_format.linear(packed, owner.bias))
        return
    expansion = _ExpandedExperts(packed, getattr(owner, leaf).dtype)
    setattr(owner, leaf, nn.Parameter(packed.values, requires_grad=False))
    parametrize.register_parametrization(owner, leaf, expansion, unsafe=True)
    if packed.group_scales is not None:
        module.set_experts_implementation("eager")  # which asks for one expert at a time


def quantizable(module: PreTrainedModel) -> Iterator[tuple[nn.Module, str]]:
    """Yield the matrices of the layers. Embeddings, routers and the head stay as they are."""
    for path, owner in module.base_model.named_modules():
        for name, weight in () if ".router" in path else owner.named_parameters(recurse=False):
            is_experts = weight.dim() == 3
            if is_experts or (isinstance(owner, nn.Linear | Conv1D) and name == "weight"):
                yield owner, name


class MatrixReader:
    """Hands on each matrix as soon as it has been read, and frees it. So only one is ever whole."""

    def __init__(self, module: PreTrainedModel, take: TakeMatrix) -> None:
        self._take = take
        self._places = {id(getattr(*place)): place for place in quantizable(module)}
        self._paths = {owner: path for path, owner in module.named_modules()}

    def wants(self, weight: torch.Tensor) -> bool:
        """Return whether a weight is one of the matrices, and has yet to be read."""
        return id(weight) in self._places

    def __call__(self, weight: torch.Tensor, scales: torch.Tensor | None) -> None:
        """See `OnFilled`."""
        if not self.wants(weight):
            return
        owner, name = self._places.pop(id(weight))
        matrix = weight.detach().T if isinstance(owner, Conv1D) else weight.detach()
        weight.data = weight.new_empty(0)
        self._take(self._paths[owner], name, matrix)
        del matrix
        return_freed_memory()


class Quantizer(MatrixReader):
    """Replaces each matrix with its packed form.

    With `only_scaled`, a matrix that its checkpoint did not hold packed stays as it is.
    """

    def __init__(
        self,
        module: PreTrainedModel,
        device: torch.device,
        weight_format: EightBit,
        *,
        only_scaled: bool = False,
    ) -> None:
        super().__init__(module, self._store)
        self._module, self._device = module, device
        self._format, self._only_scaled = weight_format, only_scaled
        self._stored_scales: torch.Tensor | None = None

    def __call__(self, weight: torch.Tensor, scales: torch.Tensor | None) -> None:
        """See `OnFilled`."""
        if scales is not None or not self._only_scaled:
            self._stored_scales = scales
            super().__call__(weight, scales)

    def _store(self, path: str, name: str, weight: torch.Tensor) -> None:
        owner: Any = self._module.get_submodule(path)
        scales = None if isinstance(owner, Conv1D) else self._stored_scales  # it is transposed
        if weight.dim() == 2:
            packed = Packed(*self._packed(weight.contiguous(), scales))
        else:  # an expert at a time, since rounding takes a copy in float32
            experts = [
                self._packed(expert, None if scales is None else scales[number])
                for number, expert in enumerate(weight)
            ]
            packed = Packed(*map(torch.stack, zip(*experts, strict=True)))
        hold(self._module, f"{path}.{name}", self._format, packed)

    def _packed(self, matrix: torch.Tensor, scales: torch.Tensor | None) -> QuantizedRows:
        scales = None if scales is None else scales.to(self._device)
        return self._format.pack(matrix.to(self._device), scales)
