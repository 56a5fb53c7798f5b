"""Try each fast path on a small batch. One that fails, or gives other numbers, is not used."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import torch
from torch.nn.utils import parametrize

from dfastllm.engine.decoding.canvas import BlockMask
from dfastllm.engine.kernels.batched import BatchedAttention
from dfastllm.engine.kernels.fused_layers import FusedBody, has_fused_body
from dfastllm.engine.kernels.linear import use_fastest_layout
from dfastllm.engine.kernels.metadata import AttentionBackend, AttentionMetadata
from dfastllm.engine.kernels.plain import PlainAttention
from dfastllm.engine.kernels.varlen import VarlenAttention
from dfastllm.engine.models.model import Model, kv_shapes
from dfastllm.engine.ragged import Ragged
from dfastllm.engine.runner.compiled import BUCKETS, CompiledBody
from dfastllm.errors import describe
from dfastllm.settings import DFastLLMConfig

logger = logging.getLogger(__name__)

_TOLERANCE = 0.05  # of a row's length; rounding in bfloat16 stays well below it
_GRAPH_WARM_UP_RUNS = 3  # a CUDA graph is run, then recorded, then replayed

# The positions that are fed, how many keys there are, and None for full attention.
SampleSequence = tuple[range, int, BlockMask | None]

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
_SAMPLE_LENGTH = 16


def tuned(model: Model, config: DFastLLMConfig) -> Model:
    """Return the model with every fast path that works on this machine."""
    model = with_fast_attention(model, is_cuda=model.device.type == "cuda")
    _use_grouped_experts(model)
    if config.compile:
        with _falling_back("torch.compile", "the model runs uncompiled"):
            return _compiled(model)
    if model.device.type == "cpu" and not config.quantization:
        logger.debug("Weights have the %s layout", use_fastest_layout(model.module))
    if has_fused_body(model.module):
        with _falling_back("The fused layer code", "the stock layers run"):
            fused = replace(model, body=FusedBody(model.module))
            _check_body(fused, model, 2 * _SAMPLE_LENGTH)
            return fused
    return model


def with_fast_attention(model: Model, *, is_cuda: bool) -> Model:
    """Return the model with the fastest attention backend that works."""
    if is_cuda:
        with _falling_back("The fused attention kernel", "attention runs in small groups"):
            _check_attention(model, VarlenAttention)
            return replace(model, attention=VarlenAttention)
    with _falling_back("Batched attention", "attention runs a sequence at a time"):
        _check_attention(model, BatchedAttention)
        return replace(model, attention=BatchedAttention)
    return model


def sample_metadata(sequences: Sequence[SampleSequence], slots: np.ndarray) -> AttentionMetadata:
    """Describe some sequences, which take the first of `slots` one after the other."""
    key_ends = [
        min(blocks.end(position), length) if blocks else length
        for fed, length, blocks in sequences
        for position in fed
    ]
    key_lengths = np.array([length for _, length, _ in sequences])
    return AttentionMetadata(
        queries=Ragged(np.array([len(fed) for fed, _, _ in sequences])),
        positions=np.concatenate([fed for fed, _, _ in sequences]),
        key_ends=np.array(key_ends),
        key_lengths=key_lengths,
        key_slots=slots[: key_lengths.sum()].copy(),
    )


@torch.inference_mode()
def _check_attention(model: Model, backend: type[AttentionBackend]) -> None:
    """Raise unless a backend equals the plain one on random tensors of the model's shapes."""
    slots = np.random.default_rng(0).permutation(_SAMPLE_SLOTS)
    for shape, (sequences, window) in product(set(kv_shapes(model.module.config)), _SAMPLE_PASSES):
        metadata = sample_metadata(sequences, slots)
        if min(fed.start for fed, _, _ in sequences) >= _SAMPLE_SHARED_SLOTS:
            second = metadata.key_slots[metadata.key_lengths[0] :]
            second[:_SAMPLE_SHARED_SLOTS] = slots[:_SAMPLE_SHARED_SLOTS]
        cache, heads = (
            _random(model, _SAMPLE_SLOTS, 2, *shape),
            model.module.config.num_attention_heads,
        )
        query = _random(model, len(metadata.positions), heads, shape.head_dim)
        fast, plain = (
            each(metadata, model.device)(query, cache, None, window)
            for each in (backend, PlainAttention)
        )
        _check_close(_row_errors(fast, plain).max())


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
        _check_close(_row_errors(run("grouped_mm"), plain).max())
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
    _check_close(_row_errors(_sample_pass(fast, count), _sample_pass(plain, count)).median())


def _sample_pass(model: Model, count: int) -> torch.Tensor:
    lengths = [min(_SAMPLE_LENGTH, count - start) for start in range(0, count, _SAMPLE_LENGTH)]
    metadata = sample_metadata([(range(n), n, None) for n in lengths], rows := np.arange(count))
    token_ids = np.random.default_rng(0).integers(model.tokenizer.size, size=count)
    pool = model.new_pool(count)
    return model.hidden_states(token_ids % model.vocab_size, rows, metadata, rows, pool)


def _random(model: Model, *shape: int) -> torch.Tensor:
    numbers = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return numbers.to(model.device, model.dtype)


def _row_errors(fast: torch.Tensor, plain: torch.Tensor) -> torch.Tensor:
    fast, plain = fast.flatten(1).float(), plain.flatten(1).float()
    errors: torch.Tensor = (fast - plain).norm(dim=1) / plain.norm(dim=1).clamp(min=1e-12)
    return errors


def _check_close(error: torch.Tensor) -> None:
    if not error <= _TOLERANCE:  # or NaN
        raise ValueError(f"its output differs from the plain path's by {float(error):.0%}")


@contextmanager
def _falling_back(fast_path: str, consequence: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a kernel or a compiler can raise anything
        logger.warning("%s cannot be used (%s), so %s", fast_path, describe(error), consequence)
