"""Sending a pass's small tables to the device."""

import numpy as np
import torch


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Copy an array to a device, without waiting for the work that is queued there."""
    tensor = torch.from_numpy(array.astype(np.float32) if array.dtype == np.float64 else array)
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    # MPS has no pinned memory, and would read the array after it has been freed.
    return tensor.to(device, non_blocking=device.type != "mps")
