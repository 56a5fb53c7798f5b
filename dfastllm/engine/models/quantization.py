"""`--quantization int8`: weights are stored in 8 bits, with a scale for each row, by torchao."""

import ctypes
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D


class _Dequantize(nn.Module):
    def forward(self, stored: Any) -> torch.Tensor:
        # Torchao's own `dequantize` takes three times the memory, which a stack of experts lacks.
        weight: torch.Tensor = stored.qdata.to(stored.dtype).mul_(stored.scale)
        return weight


def quantizable(module: PreTrainedModel) -> Iterator[tuple[nn.Module, str]]:
    """Yield the matrices of the layers. Embeddings, routers and the head stay as they are."""
    for owner in module.base_model.modules():
        for name, weight in owner.named_parameters(recurse=False):
            is_experts = weight.dim() == 3
            if is_experts or (isinstance(owner, nn.Linear | Conv1D) and name == "weight"):
                yield owner, name


class Quantizer:
    """Replaces each matrix as soon as it has been read, so the whole model is never in 16 bits."""

    def __init__(self, module: PreTrainedModel, device: torch.device) -> None:
        self._device = device
        self._places = {id(getattr(*place)): place for place in quantizable(module)}

    def __call__(self, weight: torch.Tensor) -> None:
        """Quantize a weight that is complete, if it is one of the matrices, and free it."""
        if (place := self._places.pop(id(weight), None)) is None:
            return
        from torchao.quantization import Int8Tensor, PerRow

        owner, name = place
        stored = Int8Tensor.from_hp(weight.detach(), PerRow()).to(self._device)
        weight.data = weight.new_empty(0)
        setattr(owner, name, nn.Parameter(stored, requires_grad=False))
        # Torchao has products only for linear layers, and they scale last, so float16 overflows.
        if not isinstance(owner, nn.Linear) or weight.dtype == torch.float16:
            parametrize.register_parametrization(owner, name, _Dequantize(), unsafe=True)
        _return_freed_memory()


def _return_freed_memory() -> None:
    """Left to itself, glibc keeps the holes between the small weights, and nothing is saved."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
