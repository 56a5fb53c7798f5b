"""The device's side of a step. It sees arrays, and never a request."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch

from dfastllm.engine.models.model import Model
from dfastllm.engine.runner.forward_batch import ForwardBatch, Sampled
from dfastllm.engine.runner.graphs import Graphs
from dfastllm.engine.runner.heads import heads_of
from dfastllm.engine.transfer import upload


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
