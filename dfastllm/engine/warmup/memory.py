"""Run the largest possible pass at the start, so that a lack of memory shows before traffic."""

from dataclasses import replace

import numpy as np

from dfastllm.api.params import SamplingParams
from dfastllm.engine.kernels.metadata import AttentionMetadata, Windowed
from dfastllm.engine.limits import Limits
from dfastllm.engine.models.hardware import is_out_of_memory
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
from dfastllm.engine.warmup.checks import sample_metadata
from dfastllm.errors import ModelLoadError

_MOST_READ_ROWS = 2048  # more than a tile of logits, for any real vocabulary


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
