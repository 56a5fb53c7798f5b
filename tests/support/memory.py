"""The memory that loading takes, for a process of its own to measure. Linux only."""

import re
import sys
from pathlib import Path

from dfastllm import DFastLLMConfig
from dfastllm.engine.models.loader import load_model
from tests.support.tiny import LLADA


def peak_bytes_for_each_weight(name, settings):
    def kilobytes(field):
        return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    sys.settrace(None)  # no floor needs this process's coverage
    load_model(DFastLLMConfig(model=LLADA, **settings))  # so that libraries do not count
    before = kilobytes("VmRSS")
    model = load_model(DFastLLMConfig(model=name, **settings))
    return (kilobytes("VmHWM") - before) * 1024 / model.module.num_parameters()
