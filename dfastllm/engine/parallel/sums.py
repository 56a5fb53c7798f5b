"""The places in a model where the ranks add up their results."""

from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from dfastllm.engine.parallel.collectives import Collectives

_LAST_PRODUCTS = ("o_proj", "down_proj", "c_proj")


class _Summed(nn.Module):
    """Not a hook on the product, since fast paths replace linear layers or reach into them."""

    def __init__(self, product: nn.Module, collectives: Collectives) -> None:
        super().__init__()
        self.product, self._collectives = product, collectives

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._collectives.sum(self.product(hidden))


def add_sums(module: PreTrainedModel, collectives: Collectives) -> int:
    """Make a rank's loaded part compute what the whole does. Return the sums that a pass takes."""
    modules = dict(module.named_modules())
    # Routed and shared experts need one sum together. Gemma normalises them apart.
    blocks = {
        parent if parent.endswith(".mlp") else path
        for path in modules
        for parent, _, name in [path.rpartition(".")]
        if name == "experts"
    }
    for path in blocks:
        modules[path].register_forward_hook(lambda _, __, output: collectives.sum(output))
    count = len(blocks)
    for path, product in modules.items():
        if path.rpartition(".")[2] not in _LAST_PRODUCTS:
            continue
        if collectives.rank and (bias := getattr(product, "bias", None)) is not None:
            bias.zero_()  # the leader adds it
        if not any(path.startswith(f"{block}.") for block in blocks):
            module.set_submodule(path, _Summed(product, collectives))
            count += 1
    if conditioning := modules.get("self_conditioning"):
        conditioning.register_forward_pre_hook(partial(_share_signal, collectives))
        count += 1
    _sum_embeddings(module.get_input_embeddings(), collectives)
    return count + 1


def _share_signal(
    collectives: Collectives, _: nn.Module, inputs: tuple[torch.Tensor, torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor]:
    """DiffusionGemma's signals are stored by the sampler, so only the leader's pool has them."""
    embeddings, signal = inputs
    return embeddings, collectives.sum(torch.zeros_like(signal) if collectives.rank else signal)


def _sum_embeddings(table: Any, collectives: Collectives) -> None:
    """Each rank looks up the tokens that it has, and gives zeros for the others."""
    size, is_foreign = table.num_embeddings, torch.empty(0)

    def before(_: nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
        nonlocal is_foreign
        is_foreign = inputs[0] // size != collectives.rank
        return inputs[0].remainder(size)

    def after(_: nn.Module, __: object, rows: torch.Tensor) -> torch.Tensor:
        # A rank that is still alone keeps them: on zeros, any fast path would pass its trial.
        if collectives.is_connected:
            rows.masked_fill_(is_foreign[..., None], 0)
        return collectives.sum(rows)

    table.register_forward_pre_hook(before)
    table.register_forward_hook(after)
