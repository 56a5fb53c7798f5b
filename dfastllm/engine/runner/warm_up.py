"""Try each fast path on a small batch. One that fails, or gives other numbers, is not used."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.nn.utils import parametrize

from dfastllm.engine.kernels.fused_layers import FusedBody, has_fused_body
from dfastllm.engine.kernels.linear import use_fastest_layout
from dfastllm.engine.kernels.trial import check_close, row_errors, sample_metadata
from dfastllm.engine.models.model import Model
from dfastllm.engine.runner.attention_choice import choose_attention
from dfastllm.engine.runner.compiled import BUCKETS, CompiledBody
from dfastllm.errors import describe
from dfastllm.settings import DFastLLMConfig

logger = logging.getLogger(__name__)

_GRAPH_WARM_UP_RUNS = 3  # a CUDA graph is run, then recorded, then replayed
_SAMPLE_LENGTH = 16


def tuned(model: Model, config: DFastLLMConfig) -> Model:
    """Return the model with every fast path that works on this machine."""
    is_cuda = model.device.type == "cuda"
    attention = choose_attention(model, config.attention_backend, is_cuda=is_cuda)
    model = replace(model, attention=attention)
    _use_grouped_experts(model)
    if config.compile:
        with _falling_back("torch.compile", "the model runs uncompiled"):
            return _compiled(model)
    if model.device.type == "cpu" and not config.quantization:
        logger.debug("Weights have the %s layout", use_fastest_layout(model.module))
    if has_fused_body(model.module):
        with _falling_back("The fused layer code", "the stock layers run"):
            fused = replace(model, body=FusedBody(model.module))
            with _first_layers(model):
                _check_body(fused, model, 2 * _SAMPLE_LENGTH)
            return fused
    return model


def _use_grouped_experts(model: Model) -> None:
    module, config = model.module, model.module.config
    experts: Any = next((m for n, m in module.named_modules() if n.endswith(".experts")), None)
    if experts is None:
        return
    hidden = _random(model, 32, config.hidden_size)
    scores = _random(model, 32, experts.num_experts).softmax(dim=1)
    weights, chosen = scores.topk(config.num_experts_per_tok)

    def run(implementation: str) -> torch.Tensor:
        module.set_experts_implementation(implementation)
        with torch.inference_mode(), parametrize.cached():  # or int8 is expanded for each expert
            output: torch.Tensor = experts(hidden, chosen, weights)
        return output

    plain = run("eager")
    with _falling_back("The grouped product", "experts run one at a time"):
        check_close(row_errors(run("grouped_mm"), plain).max())
        if model.device.type == "cuda" and not _has_fused_grouped_product(model):
            logger.info("In this dtype on this GPU, torch loops over the experts")
        return
    module.set_experts_implementation("eager")


def _has_fused_grouped_product(model: Model) -> bool:
    generation, _ = torch.cuda.get_device_capability(model.device)
    return model.dtype == torch.bfloat16 and generation in (9, 10)


def _compiled(model: Model) -> Model:
    logger.info("Compiling, which can take minutes")
    body = CompiledBody(model.body, model.device)
    fast = replace(model, body=body)
    for count in (*BUCKETS, BUCKETS[-1] + 8):
        for _ in range(_GRAPH_WARM_UP_RUNS if model.device.type == "cuda" else 1):
            _check_body(fast, model, count - 1)
    body.freeze()
    return fast


@torch.inference_mode()
def _check_body(fast: Model, plain: Model, count: int) -> None:
    # The median, because rounding can send a few tokens to other experts.
    check_close(row_errors(_sample_pass(fast, count), _sample_pass(plain, count)).median())


@contextmanager
def _first_layers(model: Model) -> Iterator[None]:
    """Run only as far as a layer past each kind of MLP: in a deep stack, rounding adds up."""
    base: Any = model.module.base_model
    layers = base.layers
    kinds = [type(layer.mlp) for layer in layers]
    base.layers = layers[: max(map(kinds.index, kinds)) + 2]
    try:
        yield
    finally:
        base.layers = layers


def _sample_pass(model: Model, count: int) -> torch.Tensor:
    lengths = [min(_SAMPLE_LENGTH, count - start) for start in range(0, count, _SAMPLE_LENGTH)]
    metadata = sample_metadata([(range(n), n, None) for n in lengths], rows := np.arange(count))
    token_ids = np.random.default_rng(0).integers(model.tokenizer.size, size=count)
    pool = model.new_pool(count)
    return model.hidden_states(token_ids % model.vocab_size, rows, metadata, rows, pool)


def _random(model: Model, *shape: int) -> torch.Tensor:
    numbers = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return numbers.to(model.device, model.dtype)


@contextmanager
def _falling_back(fast_path: str, consequence: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a kernel or a compiler can raise anything
        logger.warning("%s cannot be used (%s), so %s", fast_path, describe(error), consequence)
