"""Patches under which a CPU takes a GPU's fast paths."""

import torch

from dfastllm.engine.models.model import Model
from dfastllm.engine.runner import executor
from dfastllm.engine.warmup import attention, child, startup, triton_trials
from dfastllm.engine.warmup.checks import WarmUp
from dfastllm.engine.weights.fp8 import Fp8
from tests.support.kernels import IS_GPU, Recording, scaled_product


def stand_in_for_a_gpu(monkeypatch):
    if IS_GPU:
        return
    monkeypatch.setattr(Model, "is_cuda", True)
    monkeypatch.setattr(executor, "CudaRecorder", lambda _: Recording.of)
    monkeypatch.setattr(Fp8, "has_products", staticmethod(lambda _: True))
    monkeypatch.setattr(torch, "_scaled_mm", scaled_product)
    monkeypatch.setattr(WarmUp, "many_tokens", 18)
    monkeypatch.setattr(WarmUp, "few_tokens", 6)
    # The interpreter is slow, and each kernel's own tests compare it at every size.
    monkeypatch.setattr(attention, "_SAMPLE_PASSES", [([(range(3, 8), 8, None)], None)])
    monkeypatch.setattr(triton_trials, "_PRODUCT_TOKENS", (5,))
    monkeypatch.setattr(triton_trials, "_WIDTH", 32)
    monkeypatch.setattr(startup, "meet_peak_memory", lambda *_: None)


def try_kernels_in_this_process(monkeypatch):
    """A child takes seconds to start, and would not see what a test has patched."""
    monkeypatch.setattr(startup, "run_in_child", child.run_here)
