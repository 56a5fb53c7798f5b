"""Where Triton's kernels can run."""

import torch
import triton

_OLDEST_CARD, _OLDEST_WITH_FP8, _INTERPRETED_CARD = (7, 5), (8, 9), (9, 0)
_OLDEST_FOR_PRODUCTS = (8, 0)  # on older ones, Triton leaves the tensor cores unused


def capability(device: torch.device) -> tuple[int, int]:
    """Return the card's generation, or raise if no kernel can run here."""
    if device.type == "cpu" and triton.knobs.runtime.interpret:
        return _INTERPRETED_CARD
    if device.type != "cuda":
        raise ValueError("it needs a CUDA GPU, or TRITON_INTERPRET=1 on a CPU")
    if (card := torch.cuda.get_device_capability(device)) < _OLDEST_CARD:
        raise ValueError("it needs a GPU of compute capability 7.5 or later")
    return card


def capability_for_products(inputs: torch.Tensor, weights: torch.Tensor) -> tuple[int, int]:
    """Return the card's generation, or raise if a kernel cannot multiply such tensors there."""
    if (card := capability(inputs.device)) < _OLDEST_FOR_PRODUCTS:
        raise ValueError("it needs a GPU of compute capability 8.0 or later")
    if inputs.is_cpu and inputs.dtype == torch.bfloat16:
        raise ValueError("Triton's interpreter multiplies bfloat16 wrongly: use float32")
    if not inputs.is_cpu and inputs.itemsize != 2:
        raise ValueError("it needs --dtype bfloat16 or float16")
    if weights.dtype == torch.float8_e4m3fn and card < _OLDEST_WITH_FP8:
        raise ValueError("FP8 needs a GPU of compute capability 8.9 or later")
    return card
