"""Every fast path, with the check that it must pass against the plain path to be used."""

import itertools
import logging
import pkgutil
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.utils import parametrize

from dfastllm.engine.kernels.batched import BatchedAttention
from dfastllm.engine.kernels.comparison import Work, check_close, fastest, random_tensor, row_errors
from dfastllm.engine.kernels.fused_layers import FusedBody, body_parts
from dfastllm.engine.kernels.layer_ops import LayerOps
from dfastllm.engine.kernels.linear import (
    CPU_PRODUCTS,
    HeadProduct,
    cuda_product,
    plain_product,
    use_fastest_layout,
)
from dfastllm.engine.kernels.sampling import KeepTop, keep_top_by_sorting, keep_top_of_candidates
from dfastllm.engine.models.loader import FORMATS
from dfastllm.engine.models.model import CompiledBody, Model, experts_per_token
from dfastllm.engine.runner.executor import GRAPH_SIZES, Executor, Graphs
from dfastllm.engine.warmup import triton_trials
from dfastllm.engine.warmup.attention import TRITON
from dfastllm.engine.warmup.checks import (
    EXPERT_KERNEL,
    LAYER_KERNELS,
    SAMPLING_KERNEL,
    TOP_TOKENS,
    CheckedPath,
    NotApplicableError,
    SamplePass,
    WarmUp,
    check_bodies,
    check_rows,
    first_layers,
)
from dfastllm.engine.warmup.child import Trial
from dfastllm.engine.weights.formats import STACKS, WeightFormat, stored_weight
from dfastllm.engine.weights.four_bit import FourBit

logger = logging.getLogger(__name__)

_QUICKLY_SORTED = 1024
_HEAD_SAMPLE_ELEMENTS = 2**23
_HEAD_TOLERANCE = 2e-4  # logits that were rounded to bfloat16 are off by ten times as much


class FastPath(NamedTuple):
    """One way of being faster than the stock model.

    Attributes:
        name: As `dfastllm bench` lists it.
        fallback: What runs if it fails.
        attempt: Compares it with the plain path, and returns the model with it. It raises
            `NotApplicableError` to decline, and anything else to fail.
        kernel_trial: Gives the trial of its Triton kernels on a GPU, if the model needs them.
    """

    name: str
    fallback: str
    attempt: Callable[[Model, WarmUp], CheckedPath]
    kernel_trial: Callable[[Model], Trial | None] | None = None


def _need(condition: object, reason: str) -> None:
    if not condition:
        raise NotApplicableError(reason)


def _need_kernel(name: str, model: Model, warm_up: WarmUp) -> None:
    _need(model.is_cuda, "it needs a CUDA GPU")
    _need(warm_up.config.triton_kernels, "--no-triton-kernels was given")
    _need(name in warm_up.kernels, "this model has no use for it on this card")


def _products(weight_format: WeightFormat, model: Model, warm_up: WarmUp) -> CheckedPath:
    name, is_stored = weight_format.name, isinstance(weight_format, FourBit)
    source = f"a checkpoint in {name}" if is_stored else f"--quantization {name}"
    _need(model.weight_format is weight_format, f"they need {source}")
    if is_stored:
        _need_kernel(f"{name} products", model, warm_up)
    return weight_format.use_products(model, warm_up)


@torch.inference_mode()
def _top_tokens(model: Model, warm_up: WarmUp) -> CheckedPath:
    fast, what = keep_top_of_candidates, "only the likeliest tokens are ranked"
    if TOP_TOKENS in warm_up.kernels or model.device.type != "cpu":
        _need_kernel(TOP_TOKENS, model, warm_up)
        from dfastllm.engine.kernels.triton_sampling import keep_top_by_bisection

        fast, what = keep_top_by_bisection, "bisection, in Triton"
    else:
        _need(model.vocab_size > _QUICKLY_SORTED, "so small a vocabulary is sorted sooner")
    error = triton_trials.check_top_tokens(fast, model.device, model.vocab_size)
    logits = 4 * random_tensor(model.device, torch.float32, 16, model.vocab_size)

    def run(keep_top: KeepTop) -> torch.Tensor:
        keep_top(kept := logits.clone(), np.full(len(logits), 0.9, np.float32), True)
        return kept

    gain = warm_up.gain(partial(run, fast), partial(run, keep_top_by_sorting))
    return CheckedPath(replace(model, keep_top=fast), what, error, gain)


@torch.inference_mode()
def _sampling_kernel(model: Model, warm_up: WarmUp) -> CheckedPath:
    _need_kernel(SAMPLING_KERNEL, model, warm_up)
    assert model.soft_cap
    sizes = model.dtype_name, model.vocab_size, model.soft_cap
    error = triton_trials.try_renoising(str(model.device), *sizes)
    what = "soft cap, softmax, entropy and draw, in Triton"
    return CheckedPath(replace(model, fuses_renoising=True), what, error, None)


@torch.inference_mode()
def _head_product(model: Model, warm_up: WarmUp) -> CheckedPath:
    weight = model.module.get_output_embeddings().weight
    weight = weight[: max(1, _HEAD_SAMPLE_ELEMENTS // weight.shape[1])]
    hidden = random_tensor(model.device, model.dtype, warm_up.few_tokens, weight.shape[1])

    def work(product: HeadProduct) -> Work:
        return partial(product, hidden, weight)

    what = ""
    product: HeadProduct = plain_product
    if model.device.type == "cuda" and model.dtype != torch.float32:
        what, product = "in 16 bits, with sums that are not rounded", cuda_product
    elif model.device.type == "cpu" and weight.numel() >= _HEAD_SAMPLE_ELEMENTS // 2:
        candidates = {key: partial(work, each) for key, each in CPU_PRODUCTS.items()}
        product = CPU_PRODUCTS[what := fastest(candidates, _HEAD_TOLERANCE)]
    _need(product is not plain_product, "no other product gives float32 logits sooner here")
    fast, plain = work(product), work(plain_product)
    error = check_close(row_errors(fast(), plain()).max(), _HEAD_TOLERANCE)
    return CheckedPath(replace(model, head_product=product), what, error, warm_up.gain(fast, plain))


def _expert_kernel(model: Model, warm_up: WarmUp) -> CheckedPath:
    _need_kernel(EXPERT_KERNEL, model, warm_up)
    from dfastllm.engine.kernels.triton_experts import IMPLEMENTATION

    return _experts_by(IMPLEMENTATION, "our grouped product, in Triton", model, warm_up)


def _grouped_experts(model: Model, warm_up: WarmUp) -> CheckedPath:
    _need(kinds := triton_trials.kinds_of_experts(model), "it is for stacks of experts")
    _need(not warm_up.outcomes[EXPERT_KERNEL].is_on, "the expert kernel runs")
    stacks = (stored_weight(each, name) for each in kinds for name in STACKS)
    _need(all(each.group_scales is None for each in stacks), "experts in 4 bits run one at a time")
    return _experts_by("grouped_mm", "torch's grouped product", model, warm_up)


@torch.inference_mode()
def _experts_by(implementation: str, what: str, model: Model, warm_up: WarmUp) -> CheckedPath:
    config, errors = model.module.config, []

    def run(experts: Any, by: str, *inputs: torch.Tensor) -> torch.Tensor:
        experts.config._experts_implementation = by
        try:
            with parametrize.cached():  # or 8-bit weights are expanded for each expert
                output: torch.Tensor = experts(*inputs)
        finally:
            model.module.set_experts_implementation("eager")
        return output

    most = warm_up.few_tokens if model.device.type == "cpu" else warm_up.many_tokens
    counts = 4, most // 4, most  # so that no size of tile is first compiled in mid-traffic
    for experts, count in itertools.product(triton_trials.kinds_of_experts(model), counts):
        hidden = random_tensor(model.device, model.dtype, count, config.hidden_size)
        scores = random_tensor(model.device, model.dtype, count, experts.num_experts).softmax(dim=1)
        shares, chosen = scores.topk(experts_per_token(config))
        ways = (implementation, "eager")
        fast, plain = (partial(run, experts, by, hidden, chosen, shares) for by in ways)
        errors.append(check_close(row_errors(fast(), plain()).max()))
    found = CheckedPath(model, what, max(errors), warm_up.gain(fast, plain))
    model.module.set_experts_implementation(implementation)
    return found


@torch.inference_mode()
def _compiled(model: Model, warm_up: WarmUp) -> CheckedPath:
    _need(warm_up.config.compile, "it needs --compile")
    logger.info("Compiling, which can take minutes")
    body = CompiledBody(model.body)
    fast, counts = replace(model, body=body), (warm_up.many_tokens // 2, 1, warm_up.few_tokens)
    errors = [check_bodies(fast, model, count) for count in counts]
    body.freeze()
    run = SamplePass.of(model, warm_up.few_tokens).run
    gain = warm_up.gain(partial(run, fast), partial(run, model))
    return CheckedPath(fast, "the stock layers, compiled", max(errors), gain)


def _weight_layout(model: Model, warm_up: WarmUp) -> CheckedPath:
    """The weights are converted in place, so the plain path can only be run beforehand."""
    is_plain = not model.weight_format and not isinstance(model.body, CompiledBody)
    _need(model.device.type == "cpu" and is_plain, "it is for a CPU, unquantized and uncompiled")
    run = partial(SamplePass.of(model, warm_up.few_tokens).run, model)
    plain, plain_seconds = run() if warm_up.is_timed else None, warm_up.seconds(run)
    layout = use_fastest_layout(model.module.base_model)
    _need(layout != "stock", "no other layout is faster here")
    error = None if plain is None else float(row_errors(run(), plain).median())
    return CheckedPath(model, layout, error, warm_up.gain(run, plain_seconds))


def _layer_kernels(model: Model, warm_up: WarmUp) -> CheckedPath:
    _need_kernel(LAYER_KERNELS, model, warm_up)
    from dfastllm.engine.kernels.triton_layers import TritonOps

    return _fused_with(TritonOps(), "norms, RoPE and activations", model, warm_up)


def _fused_layers(model: Model, warm_up: WarmUp) -> CheckedPath:
    _need(body_parts(model.module), "they are written for layers like Llama's, Gemma's and BERT's")
    _need(not isinstance(model.body, FusedBody), "they run with the layer kernels")
    return _fused_with(LayerOps(), "torch's operations, in place", model, warm_up)


def _fused_with(ops: LayerOps, what: str, model: Model, warm_up: WarmUp) -> CheckedPath:
    _need(not isinstance(model.body, CompiledBody), "--compile replaces them")
    merge = model.device.type != "cpu"  # a CPU gains nothing, and has layouts of its own
    run = SamplePass.of(model, warm_up.few_tokens).run
    with first_layers(model) as num_layers:
        fast = replace(model, body=FusedBody(model.module, ops, merge=merge))
        error = check_bodies(fast, model, warm_up.few_tokens, num_layers)
    fused = replace(model, body=FusedBody(model.module, ops, merge=merge))
    return CheckedPath(fused, what, error, warm_up.gain(partial(run, fused), partial(run, model)))


def _uncached_attention(model: Model, warm_up: WarmUp) -> CheckedPath:
    is_usual = isinstance(model.body, FusedBody) and model.attention is BatchedAttention
    _need(model.device.type == "cpu" and is_usual, "it is for a CPU's fused layers and backend")
    _need(model.family.geometry.sees_whole_canvas, "it is for full attention")
    skipping = replace(model, skips_cache=True)

    def run(own: Model, sample: SamplePass) -> torch.Tensor:
        return sample._replace(metadata=replace(sample.metadata, is_transient=True)).run(own)

    count = warm_up.few_tokens
    error = check_rows(model, count, lambda each: row_errors(run(skipping, each), run(model, each)))
    sample = SamplePass.of(model, count)
    gain = warm_up.gain(partial(run, skipping, sample), partial(run, model, sample))
    return CheckedPath(skipping, "keys that no later pass reads are not stored", error, gain)


@torch.inference_mode()
def _graphs(executor: Executor, most_tokens: int, model: Model, warm_up: WarmUp) -> CheckedPath:
    _need(warm_up.config.cuda_graphs, "--no-cuda-graphs was given")
    _need(model.num_ranks == 1, "they are not recorded under --tensor-parallel")
    _need(model.is_cuda, "they need a CUDA GPU")
    # Losing the race must not cost the graphs: it counts launches, which they do away with.
    is_right = TRITON in warm_up.kernels or model.attention.__name__ == "TritonAttention"
    _need(is_right, "they need the Triton attention backend")
    alike = replace(model, attention=pkgutil.resolve_name(TRITON))
    sizes = [size for size in GRAPH_SIZES if size < most_tokens]
    sizes += [most_tokens] * (most_tokens <= GRAPH_SIZES[-1])
    graphs, errors = Graphs(model, executor.pool, sizes), []
    for size in sorted({sizes[-1], sizes[len(sizes) // 2], sizes[0]}, reverse=True):
        # Both passes have one size, so they launch the same kernels, and round alike.
        count = max(1, size - 1)
        padded = SamplePass.of(model, count, padding=size - count)
        padded.store_signals(model, executor.pool)
        fast = partial(graphs.hidden_states, *SamplePass.of(model, count))
        plain = partial(alike.hidden_states, *padded, executor.pool)
        errors.append(check_close(row_errors(fast(), plain()[:count]).max()))
    what, gain = f"{len(sizes)} sizes, up to {sizes[-1]} tokens", warm_up.gain(fast, plain)
    executor.graphs = graphs
    return CheckedPath(model, what, max(errors), gain)


def graphs_path(executor: Executor, most_tokens: int) -> FastPath:
    """Return the one path that comes after the others, since it needs the executor's pool."""
    attempt = partial(_graphs, executor, most_tokens)
    return FastPath("CUDA graphs", "each kernel is launched by itself", attempt)


_EXPANDED = "weights are expanded for each product, which is slower"
_TORCH = "torch's operations run"
# In the order in which they are tried. Each starts from the model that the earlier ones left.
FAST_PATHS = [
    *(
        FastPath(
            f"{n} products",
            _EXPANDED,
            partial(_products, f),
            partial(triton_trials.dense_trial, n),
        )
        for n, f in FORMATS.items()
    ),
    FastPath(TOP_TOKENS, "the vocabulary is sorted", _top_tokens, triton_trials.top_tokens_trial),
    FastPath(SAMPLING_KERNEL, _TORCH, _sampling_kernel, triton_trials.renoising_trial),
    FastPath("Head product", "the head is multiplied in float32", _head_product),
    FastPath(EXPERT_KERNEL, _TORCH, _expert_kernel, triton_trials.experts_trial),
    FastPath("Grouped experts", "experts run one at a time", _grouped_experts),
    FastPath("torch.compile", "the model runs uncompiled", _compiled),
    FastPath("Weight layout", "the stock layout stays", _weight_layout),
    FastPath(LAYER_KERNELS, _TORCH, _layer_kernels, triton_trials.layer_trial),
    FastPath("Fused layers", "the stock layers run", _fused_layers),
    FastPath("Uncached attention", "every pass stores its keys", _uncached_attention),
]
