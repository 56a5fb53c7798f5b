"""What `dfastllm bench` measures: the fast paths, and the rate at several batch sizes."""

import platform
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from transformers.pytorch_utils import Conv1D

from dfastllm.api.params import SamplingParams
from dfastllm.engine.core import EngineCore
from dfastllm.engine.kernels.comparison import random_tensor, seconds
from dfastllm.engine.kernels.fused_layers import FusedBody, body_parts
from dfastllm.engine.kernels.linear import LAYOUTS
from dfastllm.engine.models.model import Model, build_module, experts_per_token, mlp_width
from dfastllm.errors import ValidationError

_CPU_PRODUCT_ROWS, _ACCELERATOR_PRODUCT_ROWS = 1024, 8192


@dataclass(frozen=True, slots=True)
class Workload:
    """The requests: random prompts, and greedy answers on a fixed schedule that never end early.

    So the work does not depend on the weights, whose confidence decides it in real use.
    """

    prompt_tokens: int
    max_tokens: int
    tokens_per_step: float

    @classmethod
    def for_model(
        cls, model: Model, prompt_tokens: int | None, max_tokens: int | None, per_step: float | None
    ) -> "Workload":
        """Fill in what was not given: shorter texts on a CPU, and within the model's context."""
        prompt, answer = (64, 32) if model.device.type == "cpu" else (128, 256)
        is_causal = model.family.geometry.is_autoregressive
        return cls(
            prompt_tokens or min(prompt, model.context_length // 4),
            max_tokens or min(answer, model.context_length // 2),
            per_step or (1 if is_causal else 2),
        )

    def params(self, model: Model) -> SamplingParams:
        """Return each request's parameters."""
        params = SamplingParams(temperature=0, ignore_eos=True, max_tokens=self.max_tokens)
        if model.needs_block_length:  # only the speed counts here
            params = params.replace(block_length=32)
        block = model.family.defaults.sub_block_length or params.block_length or model.block_length
        if block and self.tokens_per_step > block and not model.family.geometry.sees_whole_canvas:
            message = f"--tokens-per-step cannot exceed this model's block of {block} tokens"
            raise ValidationError(message, field="tokens_per_step")
        return model.noise.at_fixed_pace(params, model, self.tokens_per_step)


@dataclass(frozen=True, slots=True)
class BatchResult:
    """One batch of requests, from their submission on.

    Attributes:
        batch_size: The number of requests.
        tokens_per_second: Tokens of the answers.
        step_milliseconds: The mean time of a step.
        tokens_fed_per_token: Positions that were computed for each token of the answers.
        matrix_rate_share: The arithmetic of the linear layers, against the device's best rate.
        is_complete: False if the time ran out first.
    """

    batch_size: int
    tokens_per_second: float
    step_milliseconds: float
    tokens_fed_per_token: float
    matrix_rate_share: float
    is_complete: bool


def measure_batches(
    core: EngineCore, workload: Workload, sizes: Sequence[int], best_rate: float, limit: float
) -> Iterator[BatchResult]:
    """Run a batch of each size for up to `limit` seconds, until one does not finish."""
    model, params, random = core.model, workload.params(core.model), np.random.default_rng(0)
    words = np.setdiff1d(np.arange(model.vocab_size), list(model.banned_ids))
    for size in sizes:
        prompts = random.choice(words, (size, workload.prompt_tokens)).tolist()
        requests = [core.input_processor.prepare("bench", prompt, params) for prompt in prompts]
        for request in requests:
            request.spec.canvas.spreads_steps = True
        before, read_before, started_at = core.stats(), core.tokens_read, time.perf_counter()
        for request in requests:
            core.add(request)
        while core.has_work and time.perf_counter() - started_at < limit:
            for update in core.step():
                if isinstance(update.outcome, Exception):
                    raise update.outcome
                if update.evicted:
                    core.add(update.request)
        elapsed, is_complete = time.perf_counter() - started_at, not core.has_work
        core.abort(requests)
        after = core.stats()
        tokens = after.tokens_generated - before.tokens_generated
        fed = after.tokens_fed - before.tokens_fed
        flops = count_flops(model, fed, core.tokens_read - read_before)
        yield BatchResult(
            batch_size=size,
            tokens_per_second=tokens / elapsed,
            step_milliseconds=1000 * elapsed / max(1, after.forward_passes - before.forward_passes),
            tokens_fed_per_token=fed / max(1, tokens),
            matrix_rate_share=flops / elapsed / best_rate,
            is_complete=is_complete,
        )
        if not is_complete:
            return


def count_flops(model: Model, tokens_fed: int, tokens_read: int) -> float:
    """Count the arithmetic of the linear layers and experts, and of nothing else."""
    config = model.module.config
    meta_module = build_module(model.family, config, torch.device("meta"), model.dtype)
    in_body, last_layer = set(meta_module.base_model.modules()), f".{config.num_hidden_layers - 1}."
    parts = body_parts(meta_module)
    qkv, total = parts.layers[-1].qkv if parts else [], 0.0
    for path, owner in meta_module.named_modules():
        size: float = sum(w.numel() for w in owner.parameters(recurse=False) if w.dim() > 1)
        if path.endswith(".experts"):
            size *= experts_per_token(config) / len(next(owner.parameters()))
        elif not isinstance(owner, torch.nn.Linear | Conv1D):
            continue
        is_past_attention = last_layer in path and owner not in qkv
        sees_only_read_rows = (owner not in in_body and "self_conditioning" not in path) or (
            is_past_attention and isinstance(model.body, FusedBody)
        )
        total += 2 * size * (tokens_read if sees_only_read_rows else tokens_fed)
    return total


@torch.inference_mode()
def best_matrix_rate(model: Model) -> float:
    """Return the FLOP/s of torch's fastest product on the MLP's shape, times the ranks."""
    config, is_cpu = model.module.config, model.device.type == "cpu"
    depth, width = config.hidden_size, mlp_width(config)
    rows = _CPU_PRODUCT_ROWS if is_cpu else _ACCELERATOR_PRODUCT_ROWS
    new, times = partial(random_tensor, model.device, model.dtype), []
    linear, hidden = torch.nn.Linear(depth, width, bias=False, device="meta"), new(rows, depth)
    linear.weight = torch.nn.Parameter(new(width, depth), requires_grad=False)
    for layout in LAYOUTS.values() if is_cpu else [LAYOUTS["stock"]]:
        with suppress(RuntimeError, AttributeError):  # not every processor has every layout
            times.append(seconds(partial(layout(linear), hidden)))
    rate = 2 * rows * depth * width / min(times)
    if model.weight_format:
        rate = max(rate, model.weight_format.best_rate(model, rows))
    return float(rate) * model.num_ranks


def device_name(device: torch.device) -> str:
    """Return what a device is, as its maker calls it."""
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        return f"{card.name}, sm{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB"
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        return next(line for line in lines if line.startswith("model name")).partition(": ")[2]
    return platform.processor() or platform.machine()
