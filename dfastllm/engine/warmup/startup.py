"""From settings to a model that is ready to run."""

from dataclasses import replace

import numpy as np
import torch

from dfastllm.api.params import SamplingParams
from dfastllm.engine.kernels.attention import AttentionMetadata, Windowed
from dfastllm.engine.kernels.linear import return_freed_memory
from dfastllm.engine.limits import Limits
from dfastllm.engine.models.hardware import is_out_of_memory
from dfastllm.engine.models.loader import load_failure, load_model
from dfastllm.engine.models.model import Model
from dfastllm.engine.runner.executor import Executor
from dfastllm.engine.runner.forward_batch import (
    SAMPLING_SETTINGS,
    ForwardBatch,
    HeadBatch,
    HeadName,
    SamplingBatch,
    sampling_settings,
)
from dfastllm.engine.warmup.attention import with_attention
from dfastllm.engine.warmup.checks import (
    NotApplicableError,
    WarmUp,
    WeightsChangedError,
    sample_metadata,
)
from dfastllm.engine.warmup.child import run_in_child
from dfastllm.engine.warmup.paths import FAST_PATHS, FastPath, graphs_path
from dfastllm.errors import ModelLoadError

_MOST_READ_ROWS = 2048  # more than a tile of logits, for any real vocabulary


def start_model(warm_up: WarmUp) -> Model:
    """Load the configured model, with every fast path that works. The caller must close it.

    Raises:
        ModelLoadError: For any failure.
    """
    if warm_up.config.tensor_parallel > 1:
        from dfastllm.engine.parallel.leader import start_split_model

        return start_split_model(warm_up)
    model = load_model(warm_up.config)
    try:
        with torch.accelerator.device_index(model.device.index):
            return with_fast_paths(model, warm_up)
    except Exception as error:
        raise load_failure(warm_up.config, model.family, error) from error


def with_fast_paths(model: Model, warm_up: WarmUp) -> Model:
    """Return the model with every fast path that works on this machine."""
    model = with_attention(model, warm_up)
    if model.is_cuda and warm_up.config.triton_kernels:
        _try_kernels(model, warm_up)
    for path in FAST_PATHS:
        if path.name not in warm_up.outcomes:  # or its kernels have failed
            model = _attempt(path, model, warm_up)
            if warm_up.outcomes[path.name].is_on:
                return_freed_memory()
    return model


def prepare_executor(model: Model, executor: Executor, limits: Limits, warm_up: WarmUp) -> None:
    """Give an executor its CUDA graphs, and see that its largest pass fits.

    Raises:
        ModelLoadError: If that pass runs out of memory.
    """
    _attempt(graphs_path(executor, min(limits.pass_tokens, limits.cache_tokens)), model, warm_up)
    if model.is_cuda:  # a CPU would commit memory that it may never need
        meet_peak_memory(model, executor, limits)


def _try_kernels(model: Model, warm_up: WarmUp) -> None:
    paths = {path.name: path for path in FAST_PATHS}
    trials = {
        name: trial
        for name, path in paths.items()
        if path.kernel_trial and (trial := path.kernel_trial(model))
    }
    for name, result in run_in_child(str(model.device), trials).items():
        if isinstance(result, str):
            warm_up.failed(name, result, paths[name].fallback)
        else:
            warm_up.kernels.add(name)


def _attempt(path: FastPath, model: Model, warm_up: WarmUp) -> Model:
    try:
        warm_up.on(path.name, found := path.attempt(model, warm_up))
        return found.model
    except NotApplicableError as reason:
        warm_up.off(path.name, str(reason))
    except WeightsChangedError as reason:
        warm_up.failed(path.name, str(reason), path.fallback)
        return with_attention(load_model(warm_up.config), warm_up)
    except Exception as error:  # a kernel or a compiler can raise anything
        warm_up.failed(path.name, error, path.fallback)
    return model


def meet_peak_memory(model: Model, executor: Executor, limits: Limits) -> None:
    """Feed a full pass that sees the whole cache, and sample it in the costliest way.

    Raises:
        ModelLoadError: If the device runs out of memory.
    """
    try:
        executor.launch(_largest_batch(model, limits))()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise ModelLoadError(
            f"a pass of {limits.pass_tokens} tokens does not fit beside a cache of "
            f"{limits.cache_tokens}: lower --max-tokens-per-batch or --max-tokens-per-pass"
        ) from None


def _largest_batch(model: Model, limits: Limits) -> ForwardBatch:
    slots, attention = _largest_attention(model, limits, 1)
    if model.window:
        windowed = Windowed(slots, attention)
        slots, attention = _largest_attention(model, limits, model.window.ratio)
        attention = replace(attention, windowed=windowed)
    num_tokens = len(attention.positions)
    rows = np.arange(min(num_tokens, _MOST_READ_ROWS))
    params = SamplingParams(mode="standard", top_p=0.9, logprobs=20)
    settings = sampling_settings(params, model.noise.resolve(params, model))
    sampling = SamplingBatch(
        settings=np.array([settings] * len(rows), SAMPLING_SETTINGS),
        keys=rows,
        bans_stops=np.zeros(len(rows), bool),
        constrained=rows[:0],
        allowed=np.zeros((0, model.vocab_size), bool),
        penalties=None,
    )
    heads = [HeadBatch(HeadName.VOCABULARY, rows, sampling)]
    return ForwardBatch(np.arange(num_tokens) % model.vocab_size, slots, attention, rows, heads)


def _largest_attention(
    model: Model, limits: Limits, ratio: int
) -> tuple[np.ndarray, AttentionMetadata]:
    """Return the slots that are fed, in layers with `ratio` slots for each token of the budget."""
    count = min(limits.batch_size, limits.cache_tokens, limits.pass_tokens)
    room, context = limits.cache_tokens // count, model.context_length
    length = min(room * ratio, context)
    fed = range(length - min(room, context, limits.pass_tokens // count), length)
    attention = sample_metadata([(fed, length, None)] * count, np.arange(count * length))
    return attention.key_slots.reshape(count, length)[:, fed.start :].ravel(), attention
