"""One forward pass for many choices."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from dfastllm.engine.attention.kv_pool import Extent, KVPool
from dfastllm.engine.attention.packed import PackedBatch, Segment
from dfastllm.engine.decoding.choice import Choice
from dfastllm.engine.decoding.query import Candidates, Query
from dfastllm.engine.decoding.sampler import Sampler
from dfastllm.engine.decoding.windows import BlockCausalWindow, FullAttentionWindow, Window
from dfastllm.engine.models.model import Model, kv_shape


@dataclass(slots=True)
class _Cache:
    window: Window
    extent: Extent | None


class Runner:
    """Packs the tokens that each choice needs into one row. It owns the KV cache."""

    def __init__(self, model: Model, max_tokens: int) -> None:
        self._model = model
        self._sampler = Sampler(model)
        self._caches: dict[Choice, _Cache] = {}
        shape = kv_shape(model.module.config)
        self.pool = KVPool(shape, max_tokens, model.module.dtype, model.device)
        self.forward_passes = 0
        self.tokens_fed = 0

    @torch.inference_mode()
    def run(self, turns: Sequence[tuple[Choice, Query]]) -> list[Candidates]:
        """Answer each choice's query. If this raises, the same turns can be run again."""
        shift, device = self._model.family.shift, self._model.device
        caches = [self._caches.get(choice) or self._open(choice) for choice, _ in turns]
        segments, blocks, token_ids, read_rows = [], [], [], []
        num_fed = 0
        for (choice, query), cache in zip(turns, caches, strict=True):
            start = len(choice.task.layout.prompt_ids)
            block = range(start + choice.block.start, start + choice.block.stop)
            rows = [start + offset - shift for offset in query.offsets]
            fed, visible = cache.window.plan(block, range(rows[0], rows[-1] + 1))
            segments.append(Segment(fed, visible, choice.task.layout.grid, cache.extent))
            blocks.append(block)
            token_ids.append(choice.tokens[fed.start : fed.stop])
            read_rows += [num_fed + row - fed.start for row in rows]
            num_fed += len(fed)

        batch = PackedBatch(segments, self.pool, device)
        inputs = torch.as_tensor(np.concatenate([*token_ids, batch.positions, read_rows]))
        ids, positions, read = inputs.to(device).split([num_fed, num_fed, len(read_rows)])
        hidden = self._model.hidden_states(ids, positions, batch)
        candidates = self._sampler.sample(hidden[read], [query for _, query in turns])

        for cache, block, segment in zip(caches, blocks, segments, strict=True):
            cache.window.advance(block, segment.fed)
        self.forward_passes += 1
        self.tokens_fed += num_fed
        return candidates

    def release(self, choice: Choice) -> None:
        """Free a choice's cache, if it has one."""
        cache = self._caches.pop(choice, None)
        if cache and cache.extent:
            self.pool.free(cache.extent)

    def _open(self, choice: Choice) -> _Cache:
        layout, policy = choice.task.layout, choice.task.recipe.cache
        length, cached = layout.total_length, policy != "none"
        window: Window
        if layout.grid is None:
            window = FullAttentionWindow(policy, length, self._model.family.shift)
        else:
            window = BlockCausalWindow(layout.grid, length, cached=cached)
        self._caches[choice] = _Cache(window, self.pool.allocate(length) if cached else None)
        return self._caches[choice]
