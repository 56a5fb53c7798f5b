"""One rank's part of a model: along which axis each weight is split, and where its numbers go."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from dfastllm.engine.models.catalog import Family
from dfastllm.engine.models.model import build_module
from dfastllm.engine.weights.reader import Locate, Part
from dfastllm.errors import ModelLoadError

_MOST_RANKS = 64
_HEADS, _KV_HEADS, _TOKENS = "attention heads", "KV heads", "tokens"
_NEURONS, _EXPERT_NEURONS = "neurons in an MLP", "neurons in an expert"
_ROWS, _COLUMNS = -2, -1

# The end of a weight's name: what it has many of, along which dimension, and in how many sections.
# The first product of a block is split by its outputs and the second by its inputs, so that one sum
# over the ranks joins them. GPT-2 stores its matrices transposed.
_RULES = {
    r"(embed_tokens|wte|lm_head)\.weight": (_TOKENS, _ROWS, 1),
    r"q_proj\.(weight|bias)": (_HEADS, _ROWS, 1),
    r"[kv]_proj\.(weight|bias)": (_KV_HEADS, _ROWS, 1),
    r"o_proj\.weight": (_HEADS, _COLUMNS, 1),
    r"(gate|up)_proj\.(weight|bias)": (_NEURONS, _ROWS, 1),
    r"down_proj\.weight": (_NEURONS, _COLUMNS, 1),
    r"experts\.gate_up_proj": (_EXPERT_NEURONS, _ROWS, 2),
    r"experts\.down_proj": (_EXPERT_NEURONS, _COLUMNS, 1),
    r"attn\.c_attn\.(weight|bias)": (_HEADS, _COLUMNS, 3),
    r"attn\.c_proj\.weight": (_HEADS, _ROWS, 1),
    r"mlp\.c_fc\.(weight|bias)": (_NEURONS, _COLUMNS, 1),
    r"mlp\.c_proj\.weight": (_NEURONS, _ROWS, 1),
}


class WeightsOnMeta(TorchFunctionMode):
    """Modules make their weights with `torch.empty`, and compute their constants without it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        return func(*args, **(kwargs | {"device": "meta"} if func is torch.empty else kwargs))


class Axis(NamedTuple):
    """How a weight is split.

    Attributes:
        items: What the ranks share out.
        dim: The dimension, counted from the last.
        sections: How many matrices lie side by side along it. Each is split by itself.
        num_items: In each section.
        item_size: The places that an item takes.
    """

    items: str
    dim: int
    sections: int
    num_items: int
    item_size: int

    def allows(self, num_ranks: int) -> bool:
        """Return whether so many ranks can share it. KV heads repeat, and tokens are padded."""
        is_repeated = self.items == _KV_HEADS and num_ranks % self.num_items == 0
        return self.num_items % num_ranks == 0 or is_repeated or self.items == _TOKENS

    def width(self, num_ranks: int) -> int:
        """Return the places that each rank has for each section."""
        return -(-self.num_items // num_ranks) * self.item_size

    def spans(self, rank: int, num_ranks: int) -> Iterator[range]:
        """Yield the places of the whole weight that a rank holds, for each section."""
        if self.items == _KV_HEADS and self.num_items < num_ranks:
            rank //= num_ranks // self.num_items
        width, length = self.width(num_ranks), self.num_items * self.item_size
        for start in range(0, self.sections * length, length):
            yield range(start, start + length)[rank * width : (rank + 1) * width]


def axis_of(module: PreTrainedModel, name: str, weight: torch.Tensor) -> Axis | None:
    """Return how a weight of a whole model is split, or None if every rank has all of it."""
    for pattern, (items, dim, sections) in _RULES.items():
        if re.search(rf"(^|\.){pattern}$", name):
            dim, item_size = max(dim, -weight.dim()), 1
            if items in (_HEADS, _KV_HEADS):
                attention: Any = module.get_submodule(name.rsplit(".", 2)[0])
                item_size = attention.head_dim
            return Axis(items, dim, sections, weight.shape[dim] // sections // item_size, item_size)
    return None


def possible_splits(module: PreTrainedModel) -> list[int]:
    """Return the numbers of ranks that a whole model can have."""
    axes = _axes(module)
    return [1] + [n for n in range(2, _MOST_RANKS + 1) if axes and all(a.allows(n) for a in axes)]


def check_split(module: PreTrainedModel, num_ranks: int) -> None:
    """Refuse a number of ranks that a whole model cannot have."""
    if not (axes := _axes(module)):
        raise ModelLoadError("--tensor-parallel splits only decoders, and this is an encoder")
    if axis := next((axis for axis in axes if not axis.allows(num_ranks)), None):
        *others, last = map(str, possible_splits(module))
        raise ModelLoadError(
            f"--tensor-parallel {num_ranks} cannot split its {axis.num_items} {axis.items}: use "
            + (f"{', '.join(others)} or {last}" if others else last)
        )


def _axes(module: PreTrainedModel) -> list[Axis]:
    """The distinct ones; none for a model whose attention the rules do not know."""
    found = (axis_of(module, name, weight) for name, weight in module.named_parameters())
    axes = list(dict.fromkeys(filter(None, found)))
    return axes if any(axis.items == _HEADS for axis in axes) else []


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
        with WeightsOnMeta():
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

    def locator(self, meta_module: PreTrainedModel, module: PreTrainedModel) -> Locate:
        """Return what finds the pieces of a whole model in this rank's module."""
        own = module.state_dict(keep_vars=True)
        homes = {
            id(whole): (own[name], axis_of(meta_module, name, whole))
            for name, whole in meta_module.state_dict(keep_vars=True).items()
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
