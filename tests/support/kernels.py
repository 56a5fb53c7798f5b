"""What the tests of Triton kernels share."""

import sys
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from unittest.mock import patch

import pytest
import torch
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter
from triton.runtime.jit import KernelInterface

from tests.support.tools import DEVICE

IS_GPU = DEVICE != "cpu"
CARD = torch.cuda.get_device_capability() if IS_GPU else (9, 0)
# The interpreter multiplies bfloat16 wrongly, and a GPU's products need 16 bits.
DTYPES = [torch.float16, torch.bfloat16 if IS_GPU else torch.float32][: 1 + (CARD >= (8, 0))]
TOLERANCES = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 3e-2}
HAS_FP8 = CARD >= (8, 9)
needs_fp8 = pytest.mark.skipif(not HAS_FP8, reason="this GPU has no FP8")
_MARGIN, _GUARD = 256, 0x5A
_look_up_type = cache(interpreter._get_np_dtype)
_block_types, _tensors = {}, {}


def _convert_float(values, source, target, rounding, real=interpreter._convert_float):
    """The interpreter drops the carry when it rounds to FP8, so that 127 becomes 64."""
    if target != tl.float8e4nv:
        return real(values, source, target, rounding)
    return torch.tensor(values).to(torch.float8_e4m3fn).view(torch.uint8).numpy()


def _numpy_type(dtype):
    """The interpreter builds its table of types anew for each operation."""
    return _look_up_type(tl.uint64 if dtype.scalar.is_ptr() else dtype.scalar)


def _make_block_type(own, element, shape, real=tl.block_type.__init__):
    """Each operation builds the same few types and shapes anew, in much Python."""
    if (key := (element.name, *map(int, shape))) not in _block_types:
        real(own, element, shape)
        _block_types[key] = vars(own).copy()
    vars(own).update(_block_types[key])


def _make_tensor(own, handle, kind, real=tl.tensor.__init__):
    if kind.name not in _tensors:
        real(own, None, kind)
        _tensors[kind.name] = vars(own).copy()
    vars(own).update(_tensors[kind.name], handle=handle, type=kind)


def _launch_quickly(executor, *arguments, real=interpreter.GridExecutor.__call__, **options):
    """The interpreter spends most of its time on work that changes no result.

    It patches the whole language again at each call of a helper, such as `tl.sum`, where once for
    each module is enough. And coverage's tracing slows each of its many calls.
    """
    patch_language, scopes, tracer = interpreter._patch_lang, {}, sys.gettrace()

    def patch_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch_language(function)
        return scopes[function.__module__]

    interpreter._patch_lang = patch_once
    sys.settrace(None)
    try:
        with (
            patch.object(tl.block_type, "__init__", _make_block_type),
            patch.object(tl.tensor, "__init__", _make_tensor),
        ):
            return real(executor, *arguments, **options)
    finally:
        sys.settrace(tracer)
        interpreter._patch_lang = patch_language


interpreter._convert_float = _convert_float
interpreter.GridExecutor.__call__ = _launch_quickly
interpreter._get_np_dtype = _numpy_type
# It would test each sum for overflow, and then ignore the result, as it is not debugging.
_builder = interpreter.interpreter_builder
_builder.options = replace(_builder.options, sanitize_overflow=_builder.options.debug)


class Guards:
    """Surrounds tensors with NaN, which a stray read would spread, or with bytes to check."""

    def __init__(self):
        self._margins = []

    def readable(self, tensor):
        """Return a copy on the device. Its rows are strided, with NaN between and around them."""
        wide = torch.full((len(tensor) + 2, tensor[0].numel() + 16), torch.nan, device=DEVICE)
        return wide.to(tensor.dtype)[1:-1, :-16].view(tensor.shape).copy_(tensor)

    def writable(self, tensor):
        """Return a contiguous copy on the device."""
        return self._empty(tensor.shape, tensor.dtype).copy_(tensor)

    def _empty(self, shape, dtype):
        size = torch.Size(shape).numel() * dtype.itemsize
        memory = torch.full((size + 2 * _MARGIN,), _GUARD, dtype=torch.uint8, device=DEVICE)
        self._margins += [memory[:_MARGIN], memory[-_MARGIN:]]
        return memory[_MARGIN:-_MARGIN].view(dtype).view(shape)

    @contextmanager
    def checking(self):
        """Guard what the code under test allocates too, and then check every guard."""
        real = torch.Tensor.new_empty

        def new_empty(like, *shape, **options):
            if not (plain := real(like, *shape, **options)).numel():
                return plain
            return self._empty(plain.shape, plain.dtype)

        with (
            patch.object(torch.Tensor, "new_empty", new_empty),
            patch.object(torch, "empty_like", lambda like: self._empty(like.shape, like.dtype)),
        ):
            yield
        assert all((margin == _GUARD).all() for margin in self._margins)


def assert_near(actual, expected, dtype):
    tolerance = TOLERANCES[dtype]
    torch.testing.assert_close(
        actual.cpu().float(), expected, atol=tolerance, rtol=tolerance, equal_nan=True
    )


@contextmanager
def intercepting_launches(on_launch):
    """Call `on_launch(kernel, grid, arguments, options)` in place of every Triton launch."""

    def launcher(kernel, grid):
        return lambda *arguments, **options: on_launch(kernel, grid, arguments, options)

    with patch.object(KernelInterface, "__getitem__", launcher):
        yield


class Recording(TorchDispatchMode):
    """Stands in for a CUDA graph: it repeats the same launches on the same memory, with no Python
    between them. So what the host knew at the time of recording is frozen, as on a GPU."""

    def __init__(self):
        super().__init__()
        self._launches = []

    @classmethod
    def of(cls, work):
        with cls() as recording, intercepting_launches(recording._launch_kernel):
            work()
        return recording.replay

    def replay(self):
        for launch in self._launches:
            launch()

    def _launch_kernel(self, kernel, grid, arguments, options):
        self._launches.append(lambda: kernel.run(*arguments, grid=grid, warmup=False, **options))
        with _disable_current_modes():
            self._launches[-1]()

    def __torch_dispatch__(self, operation, _, args=(), kwargs=None):
        tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        is_gather = operation is torch.ops.aten.index.Tensor
        if tags & set(operation.tags) and not is_gather:
            raise RuntimeError(f"{operation} waits for the device")
        result = operation(*args, **(kwargs or {}))

        def launch():
            again = operation(*args, **(kwargs or {}))
            for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)

        self._launches.append(launch)
        return result


def scaled_product(left, right, left_scales, right_scales, bias, *, out_dtype, use_fast_accum):
    """What `torch._scaled_mm` documents for a scale on each row, which not every CPU build has."""
    assert left.dtype == right.dtype == torch.float8_e4m3fn
    assert left.is_contiguous() and right.t().is_contiguous()
    assert not any(side % 16 for side in right.shape)
    assert (left_scales.shape, right_scales.shape) == ((len(left), 1), (1, right.shape[1]))
    product = left.float() @ right.float() * left_scales * right_scales
    return (product if bias is None else product + bias).to(out_dtype)
