"""The device's side of a step. It sees arrays, and never a request."""

import warnings
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch

from dfastllm.engine.kernels.attention import AttentionMetadata, PackedBatch, Windowed
from dfastllm.engine.kv.pool import KVPool
from dfastllm.engine.models.hardware import upload
from dfastllm.engine.models.model import Model
from dfastllm.engine.runner.forward_batch import ForwardBatch, Sampled
from dfastllm.engine.runner.heads import heads_of

# A pass is padded to the next of these. A larger one is too long for its launches to count.
GRAPH_SIZES = (8, *range(16, 128, 16), *range(128, 512, 32), *range(512, 2049, 64))
_KEYS_FOR_EACH_SLOT = 8  # a shared prefix is listed once for each sequence

Replay = Callable[[], object]


class Executor:
    """Owns the model's device, and the memory for keys and values there.

    Attributes:
        is_async: Whether `launch` returns while the device works, so that the host is free.
        pool: The slots, and a spare one after them.
        graphs: They run the passes that they fit.
    """

    def __init__(self, model: Model, num_slots: int) -> None:
        self.is_async = model.device.type != "cpu"
        self._model = model
        self.pool = model.new_pool(num_slots + 1)
        self.graphs: Graphs | None = None
        self._heads = heads_of(model, self.pool[-1] if model.signal_size else None)
        # On the passes' own stream, a copy to the host would wait for a later pass as well.
        is_cuda = model.device.type == "cuda"
        self._fetches = torch.cuda.Stream(model.device, priority=-1) if is_cuda else None

    @torch.inference_mode()
    def launch(self, batch: ForwardBatch) -> Callable[[], Sampled]:
        """Start a pass, and return a function that waits for its result.

        A pass writes only `batch.slots`, and writes each before it reads it. So if either call
        raises, the same positions can be fed again, though after the second any signals are lost.
        Passes run in the order of their launches, and may share memory on the device, but none that
        the host writes or that holds a result.
        """
        # The current GPU belongs to the thread, and compiled graphs and pinned memory use it.
        with torch.accelerator.device_index(self._model.device.index):
            inputs = batch.token_ids, batch.slots, batch.attention, batch.read_rows
            if self.graphs and self.graphs.fits(batch.attention):
                hidden = self.graphs.hidden_states(*inputs)
            else:
                hidden = self._model.hidden_states(*inputs, self.pool)
            waits = []
            for name, rows, own, context in batch.heads:
                wanted = np.concatenate([rows, np.arange(context.start, context.stop)])
                is_all = len(wanted) == len(hidden)
                states = hidden if is_all else hidden[upload(wanted, hidden.device)]
                waits.append(self._heads[name].launch(states, own))
            end = torch.cuda.current_stream().record_event() if self._fetches else None
            return partial(self._wait, waits, batch, end)

    def _wait(
        self, waits: list[Callable[[], Sampled]], batch: ForwardBatch, end: torch.cuda.Event | None
    ) -> Sampled:
        if end:
            end.synchronize()
        with torch.cuda.stream(self._fetches) if end else nullcontext():
            parts = [wait() for wait in waits]
        sampled = Sampled.merge(parts, [each.rows for each in batch.heads])
        self._model.check_ranks()  # a GPU that was waiting for a lost rank returns garbage
        return sampled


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
    """CUDA graphs: a pass of up to 2,048 tokens replays the whole body with one launch.

    There is a graph for each size, and they all read and write the same buffers.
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
