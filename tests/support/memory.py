"""The memory that loading takes, for a process of its own to measure. Linux only."""

import re
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from dfastllm import DFastLLMConfig
from dfastllm.engine.models.loader import load_model
from dfastllm.engine.models.model import build_module
from dfastllm.engine.warmup.checks import WarmUp
from dfastllm.engine.warmup.startup import start_model
from tests.support.commands import CONTEXT
from tests.support.tiny import LLADA


def measure_loading(name, settings, use=None):
    """Return the peak of bytes for each weight, and what `use` makes of the model."""
    with ProcessPoolExecutor(1, CONTEXT) as pool:
        return pool.submit(_measure, name, settings, use).result()


def _measure(name, settings, use):
    def kilobytes(field):
        return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    def start(model):
        config = DFastLLMConfig(model=model, **settings)
        # Int8 reads its weights a second time, at warm-up.
        return start_model(WarmUp(config)) if config.quantization else load_model(config)

    sys.settrace(None)  # no floor needs this process's coverage
    start(LLADA)  # so that libraries do not count
    before = kilobytes("VmRSS")
    model = start(name)
    added = (kilobytes("VmHWM") - before) * 1024
    outline = build_module(model.family, model.module.config, torch.device("meta"), model.dtype)
    return added / outline.num_parameters(), use and use(model)
