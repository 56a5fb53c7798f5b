"""`--attention-backend`: checks and times the backends at a model's shapes, and picks one."""

import logging
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch

from dfastllm.engine.kernels import varlen
from dfastllm.engine.kernels.attention import AttentionBackend, AttentionMetadata, PlainAttention
from dfastllm.engine.kernels.comparison import check_close, random_tensor, row_errors, seconds
from dfastllm.engine.models.geometry import BlockMask
from dfastllm.engine.models.hardware import is_before_ampere
from dfastllm.engine.models.model import Model
from dfastllm.engine.warmup.checks import CheckedPath, SampleSequence, WarmUp, sample_metadata
from dfastllm.engine.warmup.child import run_in_child
from dfastllm.errors import ModelLoadError, describe

logger = logging.getLogger(__name__)

# By name, since Triton may not be installed, and a child process is told which to try.
TRITON = "dfastllm.engine.kernels.triton_attention:TritonAttention"
VARLEN = "dfastllm.engine.kernels.varlen:VarlenAttention"
BATCHED = "dfastllm.engine.kernels.batched:BatchedAttention"
PLAIN = "dfastllm.engine.kernels.attention:PlainAttention"
_FALLBACK = "another backend runs"
_CPU = torch.device("cpu")
_MOST_FLASH_HEAD_DIM = 256

# Each pattern that a backend lays out differently: sequences, and a window.
_SAMPLE_PASSES: list[tuple[list[SampleSequence], int | None]] = [
    ([(range(150), 150, None), (range(8, 24), 41, None)], None),
    ([(range(21), 21, BlockMask(8, 3)), (range(7, 140), 140, BlockMask(4))], None),
    ([(range(33), 33, BlockMask(1)), (range(130, 140), 140, BlockMask(1))], None),
    ([(range(17, 18), 18, BlockMask(1)), (range(149, 150), 150, BlockMask(1))], None),
    ([(range(99, 100), 100, BlockMask(1)), (range(149, 150), 150, BlockMask(1))], None),
    ([(range(96, 104), 104, BlockMask(4)), (range(140, 148), 148, BlockMask(4))], None),
    ([(range(150), 150, None), (range(5), 5, None)], 9),
    ([(range(20, 30), 150, None), (range(5), 5, None)], 9),
]
_SAMPLE_SLOTS, _SAMPLE_SHARED_SLOTS = 320, 80


def with_attention(model: Model, warm_up: WarmUp) -> Model:
    """Return the model with a backend that gives the right numbers on its device.

    Raises:
        ModelLoadError: If one that was asked for by name cannot run, or not even the plain one.
    """
    wanted = warm_up.config.attention_backend
    has_kernels = model.is_cuda and not is_before_ampere(model.device)
    trial, flash = trial_of(model), [VARLEN] if has_kernels else []
    if has_kernels and not varlen.IS_AVAILABLE:
        warm_up.off(_label(flash.pop()), f"torch {torch.__version__} lacks options that it needs")
    elif has_kernels and max(shape.head_dim for shape in model.kv_shapes) > _MOST_FLASH_HEAD_DIM:
        warm_up.off(_label(flash.pop()), f"it takes heads of up to {_MOST_FLASH_HEAD_DIM} numbers")
    picks_fastest = has_kernels and wanted == "auto"
    tried_first = fastest_first(trial, [*flash, TRITON], warm_up) if picks_fastest else []
    warm_up.kernels.update(tried_first)
    *preferred, last = {
        "auto": [*tried_first, BATCHED, PLAIN],
        "torch": [*flash, BATCHED],
        "triton": [TRITON],
        "plain": [PLAIN],
    }[wanted]
    for name in preferred:
        try:
            return _checked(model, name, warm_up)
        except Exception as error:  # a kernel or a compiler can raise anything
            warm_up.failed(_label(name), error, _FALLBACK)
            warm_up.kernels.discard(name)
    try:
        return _checked(model, last, warm_up)
    except Exception as error:
        cure = "try another --device or --dtype" if last == PLAIN else "use auto"
        raise ModelLoadError(
            f"--attention-backend {wanted} cannot run here ({describe(error)}): {cure}"
        ) from error


def _checked(model: Model, name: str, warm_up: WarmUp) -> Model:
    """Even after a child's trial, this compiles the kernel before the first request."""
    backend: type[AttentionBackend] = pkgutil.resolve_name(name)
    trial, gain = trial_of(model), None
    error = trial.check(backend)
    if warm_up.is_timed:
        gain = warm_up.gain(trial.typical_layer(backend), trial.typical_layer(PlainAttention))
    found = CheckedPath(replace(model, attention=backend), "the attention backend", error, gain)
    warm_up.on(_label(name), found)
    logger.log(logging.DEBUG if trial.device == "cpu" else logging.INFO, "Using %s", _label(name))
    return found.model


def trial_of(model: Model) -> "AttentionTrial":
    """Return a trial at a model's shapes."""
    shapes, block_length = sorted(set(model.kv_shapes)), model.block_length or 32
    return AttentionTrial(
        str(model.device), model.dtype_name, model.num_heads, shapes, block_length
    )


def fastest_first(trial: "AttentionTrial", names: Sequence[str], warm_up: WarmUp) -> list[str]:
    """Try kernels in a child process, and return those that are right."""
    seconds, trials = {}, {name: (try_backend, [name, *trial]) for name in names}
    for name, result in run_in_child(trial.device, trials).items():
        if isinstance(result, str):
            warm_up.failed(_label(name), result, _FALLBACK)
        else:
            seconds[name] = result
    ranked = sorted(seconds, key=seconds.__getitem__)
    for name in ranked[1:]:
        warm_up.off(_label(name), f"it took {seconds[name] / seconds[ranked[0]]:.2f} times as long")
    return ranked


def _label(name: str) -> str:
    return name.partition(":")[2]


class AttentionTrial(NamedTuple):
    """What a trial needs to know of a model, in values that JSON can hold.

    Attributes:
        device: As torch spells it.
        dtype: Its name in torch.
        heads: Query heads.
        kv_shapes: The heads and head size of each kind of layer.
        block_length: Tokens that a sequence usually feeds to a pass.
    """

    device: str
    dtype: str
    heads: int
    kv_shapes: Sequence[Sequence[int]]
    block_length: int

    @torch.inference_mode()
    def check(self, backend: type[AttentionBackend]) -> float:
        """Return a backend's error against the plain one on the CPU in float32, or raise."""
        slots, errors = np.random.default_rng(0).permutation(_SAMPLE_SLOTS), []
        for shape, (sequences, window) in product(self.kv_shapes, _SAMPLE_PASSES):
            metadata = sample_metadata(sequences, slots)
            if min(fed[0] for fed, _, _ in sequences) >= _SAMPLE_SHARED_SLOTS:
                second = metadata.key_slots[metadata.key_lengths[0] :]
                second[:_SAMPLE_SHARED_SLOTS] = slots[:_SAMPLE_SHARED_SLOTS]
            tensors = self._tensors(metadata, _SAMPLE_SLOTS, shape)
            fast = backend(metadata, torch.device(self.device))(*tensors, None, window)
            query, cache = (each.to(_CPU, torch.float32) for each in tensors)
            plain = PlainAttention(metadata, _CPU)(query, cache, None, window)
            errors.append(check_close(row_errors(fast, plain).max()))
        return max(errors)

    def typical_layer(self, backend: type[AttentionBackend]) -> Callable[[], torch.Tensor]:
        """Return one layer's work in a typical pass: many open blocks, and one prompt."""
        size = min(self.block_length, 32)
        step, prompt = (
            (range(256, 256 + size), 256 + size, None),
            (range(256), 256, BlockMask(size)),
        )
        num_slots = 64 * step[1] + 256
        metadata = sample_metadata([*[step] * 64, prompt], np.arange(num_slots))
        tensors = self._tensors(metadata, num_slots, self.kv_shapes[0])
        return partial(backend(metadata, torch.device(self.device)), *tensors, None, None)

    def _tensors(
        self, metadata: AttentionMetadata, num_slots: int, shape: Sequence[int]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        new = partial(random_tensor, self.device, getattr(torch, self.dtype))
        return new(len(metadata.positions), self.heads, shape[1]), new(num_slots, 2, *shape)


def try_backend(name: str, *fields: Any) -> float:
    """In a child process, check the backend `module:Class`, and return its time."""
    trial, backend = AttentionTrial(*fields), pkgutil.resolve_name(name)
    trial.check(backend)
    return seconds(trial.typical_layer(backend))
