"""Along which axis each weight is split, and so how many ranks a model can have."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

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
