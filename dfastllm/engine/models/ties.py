"""Weights that a model uses under several names, such as an embedding that is also the head."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import torch
from safetensors import safe_open
from transformers import PreTrainedModel

from dfastllm.engine.models.family import Family


def tied_groups(module: PreTrainedModel) -> list[list[str]]:
    """Return the names of each weight that has several."""
    names: dict[int, list[str]] = defaultdict(list)
    for name, weight in module.named_parameters(remove_duplicate=False):
        names[id(weight)].append(name)
    return [group for group in names.values() if len(group) > 1]


def falsely_tied(module: PreTrainedModel, family: Family, files: Sequence[Path]) -> list[str]:
    """Return the names that share a weight with another, but are stored with other values.

    A fine-tune that trained the head by itself often keeps its base's `tie_word_embeddings`.
    """
    if not (groups := tied_groups(module)):
        return []
    with ExitStack() as stack:
        shards = [stack.enter_context(safe_open(path, framework="pt")) for path in files]
        stored = {family.renamed(n): (shard, n) for shard in shards for n in shard.offset_keys()}

        def differing(group: list[str]) -> Iterator[str]:
            names = [name for name in group if name in stored]
            for name in names[1:]:
                first, own = (s.get_tensor(n) for s, n in (stored[names[0]], stored[name]))
                if first.dtype != own.dtype or not torch.equal(first, own):
                    yield name

        return [name for group in groups for name in differing(group)]


def untie(module: PreTrainedModel, name: str) -> None:
    """Give one of a weight's names memory of its own."""
    path, _, leaf = name.rpartition(".")
    own = torch.nn.Parameter(torch.zeros_like(module.get_parameter(name)), requires_grad=False)
    setattr(module.get_submodule(path), leaf, own)
