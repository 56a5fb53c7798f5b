"""An engine or a worker in a process of its own, from this checkout or from release 0.1.

This file is run as a script on either tree, so it uses only what both have.
"""

import json
import sys
import time
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch

from dfastllm import DFastLLMConfig, DFastLLMEngine, SamplingParams
from dfastllm.cli.root import main as command_line
from dfastllm.engine.core import EngineCore

# With blocks of four, a pass then commits about 1.5 tokens of each sequence.
_SHARE_THAT_IS_SURE = 0.48


def stub_body(model: Any, on_start: Callable[[], object] = lambda: None) -> None:
    """Replace the layers and the head with a lookup of made-up logits, leaving the host's work."""
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(2**14, model.vocab_size, generator=generator)
    is_sure = torch.rand(len(logits), generator=generator) < _SHARE_THAT_IS_SURE
    logits[is_sure, logits[is_sure, :90].argmax(dim=1)] = 20
    plan_attention = _attention_planner(model)

    def body(_: torch.Tensor, __: torch.Tensor, read_rows: torch.Tensor) -> torch.Tensor:
        plan_attention()
        on_start()
        return logits[torch.randint(len(logits), read_rows.shape, generator=generator)]

    vars(model).update(body=body, logits=lambda hidden: hidden)


def _attention_planner(model: Any) -> Callable[[], object]:
    """Count the host's part of a GPU's attention too. Release 0.1 is let off it."""
    if not hasattr(model, "attention"):
        return lambda: None
    from dfastllm.engine.kernels.attention import current_batch
    from dfastllm.engine.kernels.varlen import VarlenAttention

    vars(model).update(attention=VarlenAttention)
    batch: Any = current_batch
    return lambda: batch.get().backend.plan(None)


def serve_batches(settings: dict[str, Any], is_stubbed: bool) -> None:
    """Answer each line of prompts and parameters with what that batch cost."""
    with DFastLLMEngine(DFastLLMConfig(**settings)) as engine:
        assert engine._core is not None
        if is_stubbed:
            stub_body(engine._core.model)
        print("ready", flush=True)
        for line in sys.stdin:
            prompts, fields = json.loads(line)
            params = [SamplingParams(**each) for each in fields]
            passes, started_at = engine.get_stats().forward_passes, time.perf_counter()
            outputs = engine.generate_batch(prompts, params)
            seconds = time.perf_counter() - started_at
            passes = engine.get_stats().forward_passes - passes
            own_passes = sum(output.metrics.forward_passes for output in outputs)
            print(json.dumps([seconds, passes, own_passes]), flush=True)


def serve_queue(pass_seconds: float, arguments: list[str]) -> None:
    """Be a real worker on a device that takes a fixed time, and print when each pass starts."""
    real_load, real_fetch, ends_at = EngineCore.load, torch.Tensor.cpu, 0.0

    def load(config: DFastLLMConfig) -> EngineCore:
        def start_pass() -> None:
            nonlocal ends_at
            ends_at = max(ends_at, time.perf_counter()) + pass_seconds
            print(ends_at - pass_seconds, len(core.scheduler.running))

        core = real_load(config)
        stub_body(core.model, start_pass)
        if hasattr(core._runner, "executor"):
            core._runner.executor.is_async = True
        return core

    def fetch(tensor: torch.Tensor) -> torch.Tensor:
        sys.stdout.flush()
        time.sleep(max(0, ends_at - time.perf_counter()))
        return real_fetch(tensor)

    # As on a GPU, a pass starts with its first layer, and the host waits only to fetch its result.
    patch.object(EngineCore, "load", load).start()
    patch.object(torch.Tensor, "cpu", fetch).start()
    sys.argv = ["dfastllm", "worker", *arguments]
    command_line()


if __name__ == "__main__":
    role, *inputs = json.loads(sys.argv[1])
    roles: dict[str, Callable[..., None]] = {"engine": serve_batches, "worker": serve_queue}
    roles[role](*inputs)
