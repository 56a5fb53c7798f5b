"""The attention function that stock models call. It keeps packed sequences apart."""

from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad
from transformers import AttentionInterface

from dfastllm.engine.kernels.metadata import Attend
from dfastllm.engine.kernels.plain import UncachedAttention
from dfastllm.engine.kv.pool import KVPool

IMPLEMENTATION = "dfastllm_packed"


class PackedBatch(NamedTuple):
    """What all the layers of one pass share. `slots` takes each token's keys and values.

    If there is an `uncached` attention, a body may use it in place of the pool and the backend.
    """

    pool: KVPool
    slots: torch.Tensor
    backend: Attend
    roles: torch.Tensor
    uncached: UncachedAttention | None = None
    windowed: "PackedBatch | None" = None

    def for_window(self, window: int | None) -> "PackedBatch":
        """Return the batch whose slots and backend a layer with this window must use."""
        return self.windowed if window and self.windowed else self

    def signals(self) -> torch.Tensor:
        """Return what each token's slot holds for self-conditioning: [tokens, hidden]."""
        return self.pool[-1][(self.windowed or self).slots]

    def attend(
        self,
        layer: int,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scale: float | None,
        window: int | None,
    ) -> torch.Tensor:
        """Store, then attend: [tokens, heads, dim] -> the same."""
        cache, own = self.pool[layer], self.for_window(window)
        cache.index_copy_(0, own.slots, torch.stack([key, value], dim=1))
        return own.backend(query, cache, scale, window)


# Not an argument of the model, because a compiled graph can only be given tensors.
current_batch: ContextVar[PackedBatch] = ContextVar("current_batch")


@torch.library.custom_op("dfastllm::attend", mutates_args=())
def _attend_outside_graph(
    layer: int,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scale: float | None,
    window: int | None,
) -> torch.Tensor:
    """Attention as one opaque operation, which leaves out the rows that pad a compiled pass."""
    batch = current_batch.get()
    count = len(batch.slots)
    output = batch.attend(layer, query[:count], key[:count], value[:count], scale, window)
    return pad(output, (0, 0, 0, 0, 0, len(query) - count)).contiguous()


_attend_outside_graph.register_fake(lambda _, query, *__: query.new_empty(query.shape))


def _packed_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """[1, heads, tokens, dim] -> [1, tokens, heads, dim]."""
    attend = _attend_outside_graph if torch.compiler.is_compiling() else current_batch.get().attend
    query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
    return attend(module.layer_idx, query, key, value, scaling, sliding_window)[None], None


AttentionInterface.register(IMPLEMENTATION, _packed_attention)
