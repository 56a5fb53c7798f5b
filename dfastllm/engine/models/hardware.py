"""The device: choosing it and a dtype, what fits it, copying to it, and what it can run."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import torch

from dfastllm.errors import ModelLoadError

SMALLEST_BUDGET = 1024
# A GPU is the worker's own, less room for activations and logits. A host's memory is shared.
_GPU_RESERVE_BYTES, _GPU_SHARE, _HOST_SHARE = 2.5e9, 0.85, 0.25

OLDEST_WITH_FP8, _INTERPRETED_CARD = (8, 9), (9, 0)
_OLDEST_FOR_PRODUCTS = (8, 0)  # on older ones, Triton leaves the tensor cores unused


def pick_device(name: str) -> torch.device:
    """Resolve `--device`, refusing one that this machine lacks."""
    counts = {
        "cuda": torch.cuda.device_count(),
        "mps": int(torch.backends.mps.is_available()),
        "cpu": 1,
    }
    if name == "auto":
        name = next(kind for kind, count in counts.items() if count)
    kind, _, index = name.partition(":")
    if not (index or "0").isdecimal() or int(index or 0) >= counts.get(kind, 0):
        present = [f"cuda:{i}" for i in range(counts["cuda"])] + ["mps"] * counts["mps"] + ["cpu"]
        raise ModelLoadError(f"there is no device {name!r} here: use {' or '.join(present)}")
    return torch.device(kind, int(index or 0)) if kind == "cuda" else torch.device(kind)


def pick_dtype(name: str, device: torch.device) -> torch.dtype:
    """Resolve `--dtype`. Emulated bfloat16 is many times slower than float32."""
    if name == "auto":
        return torch.bfloat16 if _has_bfloat16(device) else torch.float32
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def is_before_ampere(device: torch.device) -> bool:
    """Return whether it is a GPU with no bfloat16, on which Triton uses no tensor cores."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) < _OLDEST_FOR_PRODUCTS


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return not is_before_ampere(device)
    if device.type == "mps":
        return torch.backends.mps.is_macos_or_newer(14, 0)
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(flag) for flag in ("avx512_bf16", "amx_bf16", "bf16"))


def free_memory(device: torch.device) -> int:
    """Return the bytes that this process could still take."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    free: int = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # no container, or one with no limit
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        free = min(free, limit - psutil.Process().memory_info().rss)
    return free


def tokens_that_fit(bytes_per_token: int, device: torch.device) -> int:
    """Return how large a cache to give a model that has been loaded."""
    free = free_memory(device)
    room = (free - _GPU_RESERVE_BYTES) * _GPU_SHARE if device.type == "cuda" else free * _HOST_SHARE
    return max(SMALLEST_BUDGET, int(room // bytes_per_token))


def check_fit(
    weight_bytes: int,
    cache_bytes: int,
    device: torch.device,
    dtype: torch.dtype,
    *,
    advised_format: str | None,
    num_ranks: int = 1,
    splits: Sequence[int] = (),
) -> None:
    """Refuse a model whose weights, full cache and passes exceed the device's free memory.

    It is split over `num_ranks`, and could be over any of `splits`.
    """
    free = free_memory(device)
    # A small model's passes are small too, and it may be meant for what is left of a GPU.
    reserve = min(_GPU_RESERVE_BYTES, weight_bytes) if device.type == "cuda" else 0
    room = free - reserve
    if weight_bytes + cache_bytes <= room:
        return
    cures = ["a lower --max-tokens-per-batch"] if weight_bytes < room else []
    if dtype == torch.float32:
        lacks_bfloat16 = device.type != "cpu" and not _has_bfloat16(device)
        cures.append(f"--dtype {'float16' if lacks_bfloat16 else 'bfloat16'}, which halves both")
    if advised_format:
        cures.append(f"--quantization {advised_format}")
    if larger := [size for size in splits if size > num_ranks]:
        if device.type == "cuda":
            total = (weight_bytes + cache_bytes) * num_ranks
            size = next((size for size in larger if total / size <= room), larger[-1])
            cures.append(f"--tensor-parallel {size}, which splits it over {size} GPUs")
        else:
            cures.append("--tensor-parallel on a machine with several GPUs")
    cures.append("a smaller model or a larger device")
    who = "each rank" if num_ranks > 1 and device.type == "cuda" else "it"
    for_passes = f", {reserve / 1e9:.1f} GB for a pass" if reserve else ""
    raise ModelLoadError(
        f"{who} needs {weight_bytes / 1e9:.1f} GB for weights{for_passes} and "
        f"{cache_bytes / 1e9:.1f} GB for the cache, and {device} has {free / 1e9:.1f} GB free. "
        f"Try {', or '.join(cures)}"
    )


def is_out_of_memory(error: Exception) -> bool:
    """Tell an allocation failure. On the CPU and MPS, and in cuBLAS, it is a plain RuntimeError."""
    phrases = ("out of memory", "can't allocate memory", "_STATUS_ALLOC_FAILED")
    is_typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return is_typed or any(phrase in str(error) for phrase in phrases)


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Copy an array to a device, without waiting for the work that is queued there."""
    tensor = torch.from_numpy(array.astype(np.float32) if array.dtype == np.float64 else array)
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    # MPS has no pinned memory, and would read the array after it has been freed.
    return tensor.to(device, non_blocking=device.type != "mps")


def capability(device: torch.device) -> tuple[int, int]:
    """Return the card's generation, or raise if no Triton kernel can run here."""
    import triton

    if device.type == "cpu" and triton.knobs.runtime.interpret:
        return _INTERPRETED_CARD
    if device.type != "cuda":
        raise ValueError("it needs a CUDA GPU, or TRITON_INTERPRET=1 on a CPU")
    return torch.cuda.get_device_capability(device)


def capability_for_products(inputs: torch.Tensor, weights: torch.Tensor) -> tuple[int, int]:
    """Return the card's generation, or raise if a kernel cannot multiply such tensors there."""
    if (card := capability(inputs.device)) < _OLDEST_FOR_PRODUCTS:
        raise ValueError("it needs a GPU of compute capability 8.0 or later")
    if inputs.is_cpu and inputs.dtype == torch.bfloat16:
        raise ValueError("Triton's interpreter multiplies bfloat16 wrongly: use float32")
    if not inputs.is_cpu and inputs.itemsize != 2:
        raise ValueError("it needs --dtype bfloat16 or float16")
    if weights.dtype == torch.float8_e4m3fn and card < OLDEST_WITH_FP8:
        raise ValueError("FP8 needs a GPU of compute capability 8.9 or later")
    return card
