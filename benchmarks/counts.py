"""What a GPU would do for a pass of full-size DiffusionGemma, counted on the meta device.

Run it with `python -m benchmarks.counts`. It needs no GPU and no weights.
"""

import inspect
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.support import FIXTURES, print_table, random_ids
from dfastllm import DFastLLMConfig, SamplingParams
from dfastllm.engine.core import EngineCore
from dfastllm.engine.kernels import triton_experts
from dfastllm.engine.kernels.fused_layers import FusedBody
from dfastllm.engine.kernels.linear import cuda_product
from dfastllm.engine.kernels.triton_attention import TritonAttention
from dfastllm.engine.kernels.triton_layers import TritonOps
from dfastllm.engine.models import hardware
from dfastllm.engine.models.detection import base_config
from dfastllm.engine.models.diffusion_gemma import DiffusionGemmaBody
from dfastllm.engine.models.loader import load_model
from dfastllm.engine.models.model import Model, build_module
from tests.support.full_size import GEMMA
from tests.support.kernels import intercepting_launches

CANVASES, TOKENS = 32, 8192
_PRODUCTS = {"mm", "bmm", "addmm", "_grouped_mm", "attention_kernel", "grouped_product_kernel"}
_GATHERS = {"index", "index_select", "gather", "embedding"}
_SCATTERS = {"index_put_", "index_copy_", "index_fill_", "scatter_"}

# A tensor, and how many of its numbers are read or written.
Access = tuple[torch.Tensor, float]


@dataclass
class Counts:
    """One part of a pass. Element-wise work is everything but matrix products and attention."""

    launches: int = 0
    element_wise_bytes: float = 0
    logits: float = 0


def kernel_accesses(kernel: Any, arguments: Any, options: Any) -> list[Access]:
    """Return what a Triton kernel reads and writes: each argument once, unless it is named here.

    A vector that every program reads counts for each, although a GPU has it in its cache.
    """
    names = inspect.signature(kernel.fn).parameters
    given = SimpleNamespace(**dict(zip(names, arguments, strict=False)), **options)
    times: dict[str, float] = {}
    match kernel.fn.__name__:
        case "add_norm_kernel":
            times = dict.fromkeys(["update_weight", "weight", "bias"], len(given.hidden))
            times["hidden"] = 1 if given.update is None else 2
        case "rotate_and_store_kernel":  # RoPE reads each number again, as another's partner
            tokens = len(given.slots)
            times = dict.fromkeys(["query", "key", "cos", "sin"], 2)
            times |= dict.fromkeys(["query_norm", "key_norm"], 2 * tokens)
            times |= {"value_norm": tokens, "cache": tokens / len(given.cache)}
        case "route_kernel":  # each expert's program reads all the choices, to count and to list
            times = {"chosen": 2 * len(given.starts)}
        case "renoise_kernel":
            reads = 1 if given.has_range else 2
            times = {"logits": reads, "bans": reads * len(given.logits)}
        case name if name not in {"activate_kernel", *_PRODUCTS}:
            raise ValueError(f"the reads of {name} are not known")
    tensors = {name: each for name, each in vars(given).items() if isinstance(each, torch.Tensor)}
    return [(each, each.numel() * times.get(name, 1)) for name, each in tensors.items()]


def _torch_accesses(name: str, inputs: Any, result: Any) -> list[Access]:
    reads, writes = (
        [(each, _distinct(each)) for each in tree_leaves(group) if isinstance(each, torch.Tensor)]
        for group in (inputs, result)
    )
    if name in _GATHERS:
        reads[0] = reads[0][0], min(reads[0][1], writes[0][1])
    elif name in _SCATTERS:
        (target, _), *reads = reads
        writes = [(target, reads[-1][1] * (len(target) if name == "index_fill_" else 1))]
    elif name in ("copy_", "fill_", "zero_") or name.endswith("_like") or name.startswith("new_"):
        del reads[0]
    return reads + writes


def _distinct(tensor: torch.Tensor) -> float:
    return math.prod(size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step)


class Counter(TorchDispatchMode):
    """Counts torch's operations and Triton's launches. What the host fetches is all ones."""

    def __init__(self, model: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.body, self.head = Counts(), Counts()
        self._part, self._vocab = self.head, model.vocab_size
        self._head_weight = model.module.get_output_embeddings().weight.untyped_storage()

    def step(self, core: Any) -> None:
        """Count one step of an engine."""

        def run_body(*inputs: Any, real: Any = core.model.run_body, **batch: Any) -> Any:
            with patch.object(self, "_part", self.body):
                return real(*inputs, **batch)

        def on_launch(kernel: Any, _: Any, arguments: Any, options: Any) -> None:
            self._count(kernel.fn.__name__, kernel_accesses(kernel, arguments, options))

        with (
            patch.object(hardware, "capability", lambda _: (9, 0)),
            patch.dict(vars(core.model), run_body=run_body),
            intercepting_launches(on_launch),
            self,
        ):
            core.step()

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, operation.overloadpacket.__name__
        if torch.device("cpu") in [*args[1:], kwargs.get("device")] and args[0].is_meta:
            return torch.ones(args[0].shape, dtype=args[0].dtype)
        # In inference mode, an operation that is made of others arrives whole.
        with self:
            if (result := operation.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        result = operation(*args, **kwargs)
        is_free = operation.is_view or "empty" in name or name == "_unsafe_view"
        if not is_free and any(getattr(each, "is_meta", False) for each in tree_leaves(result)):
            self._count(name, _torch_accesses(name, (args, kwargs), result))
        return result

    def _count(self, name: str, accesses: list[Access]) -> None:
        self._part.launches += 1
        for tensor, count in accesses:
            if name not in _PRODUCTS:
                self._part.element_wise_bytes += count * tensor.itemsize
            is_wide = tensor.dim() > 1 and math.prod(tensor.shape[1:]) == self._vocab
            if is_wide and tensor.untyped_storage() is not self._head_weight:
                self._part.logits += count


def full_size_gemma(*, is_fused: bool) -> Model:
    """Return the model as the warm-up leaves it on an H100; or with transformers' own layers."""
    tiny = load_model(DFastLLMConfig(model=str(FIXTURES / "tiny-diffusion-gemma"), device="cpu"))
    config = base_config(tiny.family, GEMMA)
    module = build_module(tiny.family, config, torch.device("meta"), torch.bfloat16)
    module.set_experts_implementation(triton_experts.IMPLEMENTATION if is_fused else "grouped_mm")
    return replace(
        tiny,
        module=module,
        body=FusedBody(module, TritonOps(), merge=True) if is_fused else DiffusionGemmaBody(module),
        attention=TritonAttention,
        head_product=cuda_product,
        fuses_renoising=is_fused,
        context_length=TOKENS,
    )


def count_pass(model: Any) -> Counter:
    """Count a step of 32 self-conditioned canvases, behind prompts of 128 tokens."""
    sizes = {"max_batch_size": CANVASES, "max_tokens_per_pass": TOKENS}
    settings: dict[str, Any] = sizes | {"max_tokens_per_batch": 4 * TOKENS}
    core = EngineCore(model, DFastLLMConfig(model=model.name, **settings))
    core._runner.executor.is_async = False
    params = SamplingParams(mode="standard", max_tokens=TOKENS // CANVASES, seed=0)
    for number in range(CANVASES):
        core.add(core.input_processor.prepare(str(number), random_ids(128, 10, 90), params))
    for _ in range(3):  # the first passes have the prompts too
        before, counter = core.stats(), Counter(model)
        counter.step(core)
    assert core.stats().tokens_fed - before.tokens_fed == TOKENS
    return counter


def _rows() -> Iterator[tuple[object, ...]]:
    for name, is_fused in {"Transformers' layers, plain sampler": False, "Fused": True}.items():
        counter = count_pass(model := full_size_gemma(is_fused=is_fused))
        parts = counter.body, counter.head
        yield (
            name,
            *(f"{part.launches:,}" for part in parts),
            *(f"{part.element_wise_bytes / 1e9:.1f}" for part in parts),
            f"{counter.head.logits / TOKENS / model.vocab_size:.2f}",
        )


if __name__ == "__main__":
    parts = [
        f"{what}, {part}" for what in ("Launches", "Element-wise GB") for part in ("body", "head")
    ]
    print_table(["Path", *parts, "Times over the logits"], _rows())
