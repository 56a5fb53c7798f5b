"""A model whose layers are left out, so that only the host's work remains.

As a script, it is a real worker on such a model. It takes a pass's seconds, and a worker's flags.
"""

import sys
import time
from collections.abc import Callable
from typing import Any, cast
from unittest.mock import patch

import numpy as np
import torch

from dfastllm import DFastLLMConfig
from dfastllm.cli.root import main as command_line
from dfastllm.engine.core import EngineCore
from dfastllm.engine.kernels.attention import current_batch
from dfastllm.engine.kernels.varlen import VarlenAttention
from dfastllm.engine.runner.forward_batch import ForwardBatch, Sampled

# With blocks of four, a pass then commits about 1.5 tokens of each sequence.
_SHARE_THAT_IS_SURE = 0.48


def stub_body(model: Any, on_start: Callable[[int], object] = lambda _: None) -> None:
    """Replace the layers and the head with a lookup of made-up logits, leaving the host's work."""
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(2**14, model.vocab_size, generator=generator)
    is_sure = torch.rand(len(logits), generator=generator) < _SHARE_THAT_IS_SURE
    logits[is_sure, logits[is_sure, :90].argmax(dim=1)] = 20

    def body(token_ids: torch.Tensor, _: torch.Tensor, read_rows: torch.Tensor) -> torch.Tensor:
        backend: Any = current_batch.get().backend
        backend.plan(None)  # the host's part of a GPU's attention counts too
        on_start(len(token_ids))
        return logits[torch.randint(len(logits), read_rows.shape, generator=generator)]

    def head(hidden: torch.Tensor, token_ids: np.ndarray | None = None) -> torch.Tensor:
        return hidden if token_ids is None else hidden[:, token_ids]

    vars(model).update(body=body, logits=head, attention=VarlenAttention)


class StandInDevice:
    """Takes the place of a core's device. As on a GPU, passes queue, and only a result is awaited.

    Attributes:
        passes: When each started and ended, and how many requests were running.
    """

    def __init__(
        self,
        core: EngineCore,
        seconds_for: Callable[[int], float],
        clock: Callable[[], float],
        sleep: Callable[[float], object],
    ) -> None:
        self.passes: list[tuple[float, float, int]] = []
        executor: Any = core._runner.executor
        real_launch = executor.launch

        def start(num_tokens: int) -> None:
            now = max(clock(), self.passes[-1][1] if self.passes else 0)
            self.passes.append((now, now + seconds_for(num_tokens), len(core.scheduler.running)))

        def launch(batch: ForwardBatch) -> Callable[[], Sampled]:
            fetch, (_, end, _) = real_launch(batch), self.passes[-1]

            def wait() -> Sampled:
                sleep(max(0, end - clock()))
                return cast(Sampled, fetch())

            return wait

        stub_body(core.model, start)
        executor.is_async, executor.launch = True, launch


def share_busy(passes: np.ndarray, batch_size: int) -> float:
    """Measure `StandInDevice.passes` from the first, until the batch is last over half full."""
    starts, ends, sizes = passes.T
    last = int(np.flatnonzero(sizes > batch_size / 2)[-1])
    return float((ends - starts)[:last].sum() / (starts[last] - starts[0]))


def serve_queue(pass_seconds: float, arguments: list[str]) -> None:
    """Be a real worker on a device that takes a fixed time, and print each pass."""
    real_load = EngineCore.load

    def load(config: DFastLLMConfig) -> EngineCore:
        def sleep(seconds: float) -> None:
            while len(device.passes) > len(printed):
                printed.append(device.passes[len(printed)])
                print(*printed[-1], flush=True)
            time.sleep(seconds)

        core, printed = real_load(config), list[tuple[float, float, int]]()
        device = StandInDevice(core, lambda _: pass_seconds, time.perf_counter, sleep)
        return core

    patch.object(EngineCore, "load", load).start()
    sys.argv = ["dfastllm", "worker", *arguments]
    command_line()


if __name__ == "__main__":
    serve_queue(float(sys.argv[1]), sys.argv[2:])
