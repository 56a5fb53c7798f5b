"""Choose a device and a dtype, and see whether a model fits."""

import psutil
import torch

from dfastllm.errors import ModelLoadError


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


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    if device.type == "mps":
        return torch.backends.mps.is_macos_or_newer(14, 0)
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(flag) for flag in ("avx512_bf16", "amx_bf16", "bf16"))


def check_fit(
    weight_bytes: int, cache_bytes: int, device: torch.device, dtype: torch.dtype
) -> None:
    """Refuse a model whose weights and full cache exceed the device's free memory."""
    if device.type == "cuda":
        free = torch.cuda.mem_get_info(device)[0]
    else:
        free = psutil.virtual_memory().available
    if weight_bytes + cache_bytes <= free:
        return
    cures = ["a lower --max-tokens-per-batch"] if weight_bytes < free else []
    if dtype == torch.float32:
        cures.append("--dtype bfloat16, which halves both")
    cures.append("a smaller model or a larger device")
    raise ModelLoadError(
        f"it needs {weight_bytes / 1e9:.1f} GB for weights and {cache_bytes / 1e9:.1f} GB for the "
        f"cache, and {device} has {free / 1e9:.1f} GB free. Try {', or '.join(cures)}"
    )


def is_out_of_memory(error: Exception) -> bool:
    """Tell an allocation failure. On the CPU and MPS, torch raises a plain RuntimeError."""
    phrases = ("out of memory", "can't allocate memory")
    is_typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return is_typed or any(phrase in str(error) for phrase in phrases)
