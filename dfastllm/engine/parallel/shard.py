"""One rank's part of a model: smaller weights, and where a checkpoint's numbers go in them."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from dfastllm.engine.models.family import Family
from dfastllm.engine.models.model import build_module
from dfastllm.engine.models.weights import Locate, Part
from dfastllm.engine.parallel.axes import Axis, axis_of, check_split


class _WeightsOnMeta(TorchFunctionMode):
    """Modules make their weights with `torch.empty`, and compute their constants without it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        return func(*args, **(kwargs | {"device": "meta"} if func is torch.empty else kwargs))


class Shard:
    """Builds the part of one rank.

    Attributes:
        rank: Counted from the leader's 0.
        num_ranks: How many there are.
        before_reading: Called once the model has passed the checks, and its files are here.
    """

    def __init__(
        self, rank: int, num_ranks: int, before_reading: Callable[[], None] = lambda: None
    ) -> None:
        self.rank, self.num_ranks, self.before_reading = rank, num_ranks, before_reading

    def build_module(
        self, family: Family, config: PreTrainedConfig, device: torch.device, dtype: torch.dtype
    ) -> PreTrainedModel:
        """Like `build_module`, but no weight ever has its whole size. The config stays whole.

        Raises:
            ModelLoadError: If the model cannot have so many ranks.
        """
        with _WeightsOnMeta():
            module = build_module(family, config, device, dtype)
        check_split(module, self.num_ranks)
        made: dict[torch.Tensor, nn.Parameter] = {}  # so that tied weights stay tied
        for name, whole in list(module.named_parameters(remove_duplicate=False)):
            axis = axis_of(module, name, whole)
            if (axis or whole.is_meta) and whole not in made:
                made[whole] = self._new_weight(whole, axis, device)
            path, _, leaf = name.rpartition(".")
            setattr(module.get_submodule(path), leaf, made.get(whole, whole))
        for each in module.modules():
            self._correct_sizes(each)
        return module

    def parts_to_fit(self, device: torch.device) -> int:
        """Return how many parts must fit a device. On a CPU, the leader checks for all ranks."""
        return self.num_ranks if device.type == "cpu" and self.rank == 0 else 1

    def locator(self, outline: PreTrainedModel, module: PreTrainedModel) -> Locate:
        """Return what finds the pieces of a whole model, the outline, in this rank's module."""
        own = module.state_dict(keep_vars=True)
        homes = {
            id(whole): (own[name], axis_of(outline, name, whole))
            for name, whole in outline.state_dict(keep_vars=True).items()
        }
        return lambda whole, piece: list(self._parts(whole, piece, *homes[id(whole)]))

    def _new_weight(
        self, whole: torch.Tensor, axis: Axis | None, device: torch.device
    ) -> nn.Parameter:
        shape = list(whole.shape)
        if axis:
            shape[axis.dim] = axis.sections * axis.width(self.num_ranks)
        weight = torch.empty(shape, dtype=whole.dtype, device=device)
        if axis:  # nothing is loaded into the padding behind the last token
            held = sum(map(len, axis.spans(self.rank, self.num_ranks)))
            weight.narrow(axis.dim, held, shape[axis.dim] - held).zero_()
        return nn.Parameter(weight, requires_grad=False)

    def _correct_sizes(self, module: Any) -> None:
        if isinstance(module, nn.Linear):
            module.out_features, module.in_features = module.weight.shape
        elif isinstance(module, Conv1D):
            module.nx, module.nf = module.weight.shape
        elif isinstance(module, nn.Embedding):
            module.num_embeddings, module.padding_idx = len(module.weight), None
        elif hasattr(module, "c_attn"):
            module.split_size //= self.num_ranks

    def _parts(
        self, whole: torch.Tensor, piece: torch.Tensor, weight: torch.Tensor, axis: Axis | None
    ) -> Iterator[Part]:
        # A piece is some rows of a weight, or of one expert in a stack.
        corner = [int(i) for i in np.unravel_index(int(piece.storage_offset()), whole.shape)]
        depth = whole.dim() - piece.dim()
        home = weight.detach()[tuple(corner[:depth])]
        box = [slice(at, at + size) for at, size in zip(corner[depth:], piece.shape, strict=True)]
        index = [slice(0, size) for size in piece.shape]
        if axis is None:
            yield Part(tuple(index), home[tuple(box)], weight)
            return
        given = box[axis.dim]
        for section, span in enumerate(axis.spans(self.rank, self.num_ranks)):
            start, stop = max(span.start, given.start), min(span.stop, given.stop)
            if start < stop:
                shift = section * axis.width(self.num_ranks) - span.start
                index[axis.dim] = slice(start - given.start, stop - given.start)
                box[axis.dim] = slice(start + shift, stop + shift)
                yield Part(tuple(index), home[tuple(box)], weight)
