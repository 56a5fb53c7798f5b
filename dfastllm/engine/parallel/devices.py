"""Each rank's device and settings."""

import os

import psutil
import torch

from dfastllm.engine.models.hardware import pick_device, pick_dtype
from dfastllm.errors import ModelLoadError
from dfastllm.settings import DFastLLMConfig


def configs_of_ranks(config: DFastLLMConfig) -> list[DFastLLMConfig]:
    """Return the settings of each rank, the leader's first.

    Raises:
        ModelLoadError: If the settings or this machine do not allow a split.
    """
    if config.compile:
        raise ModelLoadError("--compile does not work with --tensor-parallel: leave one out")
    devices = _devices(config.device, config.tensor_parallel)
    backend = "nccl" if devices[0].type == "cuda" else "gloo"
    if not (torch.distributed.is_available() and torch.distributed.is_backend_available(backend)):
        raise ModelLoadError(f"--tensor-parallel needs {backend}, which this build of torch lacks")
    shared = {
        "dtype": str(pick_dtype(config.dtype, devices[0])).removeprefix("torch."),
        "threads": config.threads or _share_of_cores(len(devices)),
    }
    return [config.model_copy(update={**shared, "device": str(each)}) for each in devices]


def _devices(names: str, num_ranks: int) -> list[torch.device]:
    """`names` has one device for each rank, or only the first rank's."""
    devices, flag = [pick_device(name) for name in names.split(",")], "--tensor-parallel"
    first = devices[0]
    if {each.type for each in devices} not in ({"cpu"}, {"cuda"}):
        raise ModelLoadError(f"{flag} needs CUDA GPUs only, or --device cpu")
    if len(devices) == 1 and first.type == "cpu":
        return devices * num_ranks
    if len(devices) == 1:
        if (left := torch.cuda.device_count() - first.index) < num_ranks:
            raise ModelLoadError(
                f"{flag} {num_ranks} needs {num_ranks} GPUs, and from {first} on this machine "
                f"has {left}"
            )
        return [torch.device("cuda", first.index + rank) for rank in range(num_ranks)]
    if len(devices) != num_ranks or (first.type == "cuda" and len(set(devices)) < num_ranks):
        raise ModelLoadError(f"{flag} {num_ranks} needs a device for each rank, and got {names}")
    return devices


def _share_of_cores(num_ranks: int) -> int:
    """Ranks wait for each other many times in a pass, so they must not compete for cores."""
    cores = psutil.cpu_count(logical=False) or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    return max(1, min(torch.get_num_threads(), cores // num_ranks))
