"""How large a batch and a pass are, on the device at hand."""

import logging
from dataclasses import dataclass

import torch

from dfastllm.engine.models.model import Model
from dfastllm.settings import DFastLLMConfig

logger = logging.getLogger(__name__)

_GPU_BATCH_SIZE = 256
_FEWEST_CPU_PASS_TOKENS, _MOST_CPU_PASS_TOKENS, _ACCELERATOR_PASS_TOKENS = 512, 2048, 8192
_CPU_THREAD_PASS_NUMBERS = 512 * 768  # of the hidden states
_FULL_BATCH_AT_LEAST = 8192  # so that one request can have many choices
_ENCODER_PASSES = 4  # it keeps next to nothing between passes, so a larger batch would only wait


@dataclass(frozen=True, kw_only=True)
class Limits:
    """How much an engine holds and does.

    Attributes:
        batch_size: Requests that run at once.
        cache_tokens: Slots in the KV cache.
        pass_tokens: Tokens fed to one pass.
        idle_prompts: Finished prompts that are kept for prefix reuse.
        drafts: Speculative steps for each sequence in a pass.
    """

    batch_size: int
    cache_tokens: int
    pass_tokens: int
    idle_prompts: int = 0
    drafts: int = 0


def resolve_limits(model: Model, config: DFastLLMConfig) -> Limits:
    """Fill in the limits that the settings leave to the device."""
    batch_size, device = config.max_batch_size, model.device
    if device.type == "cuda" and "max_batch_size" not in config.model_fields_set:
        batch_size = _GPU_BATCH_SIZE
    budget = config.max_tokens_per_batch
    pass_tokens = config.max_tokens_per_pass or _pass_tokens(model)
    if budget is None:
        full_batch = batch_size * model.context_length
        if model.family.encoder and device.type != "cpu":  # a CPU commits only what is used
            full_batch = min(full_batch, _ENCODER_PASSES * pass_tokens)
        full_batch = max(full_batch, model.context_length, _FULL_BATCH_AT_LEAST)
        slots = model.slots_that_fit()
        # Rounded, so that like devices agree: each distinct budget in a fleet costs Redis time.
        budget = min(full_batch, slots & -1 << max(0, slots.bit_length() - 5))
        logger.info("A batch holds %d requests and %d tokens", batch_size, budget)
    return Limits(
        batch_size=batch_size,
        cache_tokens=budget,
        pass_tokens=pass_tokens,
        idle_prompts=batch_size if config.prefix_reuse else 0,
        drafts=config.speculative_depth,
    )


def _pass_tokens(model: Model) -> int:
    """On a CPU, enough for its products to run at full speed, and few enough for its caches."""
    if model.device.type != "cpu":
        return _ACCELERATOR_PASS_TOKENS
    width: int = model.module.config.hidden_size
    tokens = _CPU_THREAD_PASS_NUMBERS * torch.get_num_threads() // width
    return min(max(tokens, _FEWEST_CPU_PASS_TOKENS), _MOST_CPU_PASS_TOKENS)
