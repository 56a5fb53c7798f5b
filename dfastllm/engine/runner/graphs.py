"""CUDA graphs: a pass of up to 2,048 tokens replays the whole body with one launch."""

import warnings
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from dfastllm.engine.kernels.attention import PackedBatch
from dfastllm.engine.kernels.metadata import AttentionMetadata, Windowed
from dfastllm.engine.kv.pool import KVPool
from dfastllm.engine.models.model import Model
from dfastllm.engine.transfer import upload

# A pass is padded to the next of these. A larger one is too long for its launches to count.
SIZES = (8, *range(16, 128, 16), *range(128, 512, 32), *range(512, 2049, 64))
_KEYS_FOR_EACH_SLOT = 8  # a shared prefix is listed once for each sequence

Replay = Callable[[], object]


class CudaRecorder:
    """Records graphs that share their memory, as only one of them runs at a time."""

    def __init__(self, device: torch.device) -> None:
        self._memory = torch.cuda.graph_pool_handle()
        # Torch's own stream for captures stays on the GPU where the process first recorded.
        self._stream = torch.cuda.Stream(device)
        self._has_recorded = False

    def __call__(self, work: Callable[[], None]) -> Replay:
        """Record some work that has run before."""
        if not self._has_recorded:
            # A wait for the device would break a capture halfway, so look for one beforehand.
            before = torch.cuda.get_sync_debug_mode()
            with warnings.catch_warnings(action="ignore"):  # that this mode is a prototype
                torch.cuda.set_sync_debug_mode("error")
            try:
                work()
            finally:
                torch.cuda.set_sync_debug_mode(before)
        graph, self._has_recorded = torch.cuda.CUDAGraph(), True
        with torch.cuda.graph(graph, self._memory, self._stream, capture_error_mode="thread_local"):
            work()
        return graph.replay


class Graphs:
    """A graph for each size, and the buffers that they all read and write.

    The tokens that pad a pass write to each layer's last slot, which no sequence may own, and no
    token attends to them.
    """

    def __init__(self, model: Model, pool: KVPool, sizes: Sequence[int]) -> None:
        from dfastllm.engine.kernels.triton_attention import StaticAttention

        self.sizes = sizes
        self._model, self._pool = model, pool
        most, device = sizes[-1], model.device
        num_slots, num_window_slots = max(map(len, pool)), min(map(len, pool))
        # Token id, position, role, slot and window slot.
        self._pad = np.array([[0], [0], [0], [num_slots - 1], [num_window_slots - 1]], np.int64)
        self._most_keys = _KEYS_FOR_EACH_SLOT * num_slots
        self._attention = StaticAttention(most, self._most_keys, device)
        self._windowed = model.window and StaticAttention(most, self._most_keys, device)
        self._inputs = upload(self._pad.repeat(most, axis=1), device)
        self._all_rows = torch.arange(most, device=device)
        self._output = pool[0].new_zeros(most, model.module.config.hidden_size)
        self._replays: dict[int, Replay] = {}
        record = CudaRecorder(device)
        for size in reversed(sizes):  # so that the smaller ones fit in the largest's memory
            self._run(size)  # kernels are compiled, and libraries take their work space
            self._replays[size] = record(partial(self._run, size))

    def fits(self, metadata: AttentionMetadata) -> bool:
        """Return whether a pass has a graph."""
        is_short = len(metadata.positions) <= self.sizes[-1]
        return is_short and len(metadata.key_slots) <= self._most_keys

    def hidden_states(
        self,
        token_ids: np.ndarray,
        slots: np.ndarray,
        metadata: AttentionMetadata,
        read_rows: np.ndarray,
    ) -> torch.Tensor:
        """See `Model.hidden_states`."""
        size = self.sizes[bisect_left(self.sizes, len(token_ids))]
        inputs, device = self._pad.repeat(size, axis=1), self._model.device
        windowed = metadata.windowed or Windowed(slots, metadata)
        inputs[:, : len(token_ids)] = (
            token_ids,
            self._model.position_ids(metadata),
            metadata.own_roles,
            slots,
            windowed.slots,
        )
        self._inputs[:, :size] = upload(inputs, device)
        self._attention.load(metadata)
        if self._windowed:
            self._windowed.load(windowed.metadata)
        self._replays[size]()
        return self._output[upload(read_rows, device)]  # a copy, which the next replay spares

    def _run(self, size: int) -> None:
        token_ids, positions, roles, slots, window_slots = self._inputs[:, :size]
        batch = PackedBatch(self._pool, slots, self._attention, roles)
        if self._windowed:
            windowed = batch._replace(slots=window_slots, backend=self._windowed)
            batch = batch._replace(windowed=windowed)
        inputs = token_ids, positions, self._all_rows[:size]
        self._output[:size] = self._model.run_body(*inputs, batch=batch)
