"""Compile for some cards what the engine launches at full size, and print their shared memory.

The launches are the real code's, on the meta device, and Triton's own binder specialises them.
With `--short`, only the first launch of each kernel is compiled.
"""

import json
import sys
from itertools import product
from unittest.mock import patch

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from dfastllm.engine.kernels import triton_layers
from dfastllm.engine.kernels.layer_ops import Norm, Rotary
from dfastllm.engine.kernels.packed import Packed
from dfastllm.engine.kernels.triton_attention import TritonAttention
from dfastllm.engine.kernels.triton_experts import Routing, grouped_product
from dfastllm.engine.kernels.triton_sampling import keep_top_by_bisection, renoise
from dfastllm.engine.models import hardware
from dfastllm.engine.warmup.checks import sample_metadata
from tests.support.kernels import intercepting_launches

META = torch.device("meta")


def launch_everything(card):
    """The products' largest forms come first, so that `--short` compiles those."""
    has_fp8, ops = card >= 89, triton_layers.TritonOps()

    def new(*shape, dtype=torch.bfloat16 if card >= 80 else torch.float16):
        return torch.empty(shape, dtype=dtype, device=META)

    for to_fp8 in {False, has_fp8}:
        for update in (None, new(9, 4096)):
            ops.add_norm(new(9, 4096), update, Norm(new(4096), 1e-6), to_fp8=to_fp8)
        ops.activate("silu", *new(9, 2 * 18944).chunk(2, 1), to_fp8=to_fp8)  # Dream's, the widest
    ops.add_norm(new(9, 768), new(9, 768), Norm(new(768), 1e-6, new(768), is_centred=True))
    ops.activate("gelu", new(9, 3072))
    ops.rotate_and_store(new(3, 9, 12, 64), (), None, new(9, 2, 12, 64), new(9, dtype=torch.long))
    if has_fp8:
        triton_layers.quantize_rows(new(9, 4096))
    for norms, width in [((), 128), ((Norm(new(128), 1e-6),) * 2, 64)]:
        qkv, rotary = new(9, 36, 128).split([28, 4, 4], 1), Rotary(*new(2, 9, 1, width))
        ops.rotate_and_store(qkv, norms, rotary, new(9, 2, 4, 128), new(9, dtype=torch.long))
    norm, hidden = Norm(new(2816), 1e-6), new(9, 2816)  # DiffusionGemma's
    ops.add_norm(hidden, hidden, norm, update_norm=norm, factors=new(9), to_fp8=has_fp8)
    ops.activate("gelu_pytorch_tanh", *new(9, 2 * 2112).chunk(2, 1))
    for kv_heads, dim in [(8, 256), (2, 512)]:
        query, key = new(9, 16 + kv_heads, dim).split([16, kv_heads], 1)
        ops.rotate_and_store(
            *([query, key, key], [Norm(new(dim), 1e-6)] * 3, Rotary(*new(2, 9, 1, dim))),
            *(new(9, 2, kv_heads, dim), new(9, dtype=torch.long)),
        )
    logits, settings, noise = (new(9, n, dtype=torch.float32) for n in (262144, 3, 1024))
    for dtype in {new(0).dtype, torch.float16}:
        renoise(logits, 30.0, settings, new(262144, dtype=torch.int8), noise, dtype)
    for by_mass in (False, True):
        keep_top_by_bisection(new(1, 151936, dtype=torch.float32), np.ones(1, np.float32), by_mass)
    if card < 80:  # the rest are products
        return
    metadata = sample_metadata([(range(1), 1, None), (range(99), 99, None)], np.arange(100))
    # sm80 has the instructions and tiles of sm89, which has less shared memory and gets every size.
    for dim in (128,) if card == 80 else (512, 256, 128, 64):
        TritonAttention(metadata, META)(new(100, 32, dim), new(100, 2, 8, dim), None, None)
    storages = [(new(0).dtype,), (torch.int8,), *[(torch.float8_e4m3fn,)] * has_fp8]
    storages += [(torch.uint8, 16, torch.uint8), (torch.uint8, 32, torch.float16)]

    def stack(width, depth, dtype, group_size=None, scale_dtype=None):
        return Packed(
            new(128, width, depth // 2 if group_size else depth, dtype=dtype),
            new(128, width, 1, dtype=torch.float32) if dtype.itemsize == 1 else None,
            new(128, width, depth // group_size, dtype=scale_dtype) if group_size else None,
        )

    for tokens, storage in product((8192, 1024, 1), storages):  # DiffusionGemma's experts
        routing = Routing.of(new(tokens, 8, dtype=torch.long), 128)
        for rows, width, depth, finish in [
            (tokens, 1408, 2816, {"activation": "gelu_pytorch_tanh"}),
            (8 * tokens, 2816, 704, {"shares": new(tokens, 8, dtype=torch.float32)}),
        ]:
            grouped_product(new(rows, depth), stack(width, depth, *storage), routing, **finish)
    for tokens, storage in product((8192, 1), [storages[-2], (torch.uint8, 128, torch.bfloat16)]):
        grouped_product(new(tokens, 4096), stack(2816, 4096, *storage).at(0))


def shared_bytes(card, seen):
    target, sizes = GPUTarget("cuda", card, 32), {}
    backend = make_backend(target)

    def compile_launch(kernel, _, arguments, keywords):
        if seen is not None:
            if kernel.__name__ in seen:
                return
            seen.add(kernel.__name__)
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        options, *source = kernel._pack_args(backend, keywords, *bind(*arguments, **keywords))
        compiled = triton.compile(ASTSource(kernel, *source), target, options.__dict__)
        assert compiled.asm["cubin"]
        sizes[f"{kernel.__name__} {len(sizes)}"] = compiled.metadata.shared

    with (
        patch.object(hardware, "capability", lambda _: divmod(card, 10)),
        intercepting_launches(compile_launch),
    ):
        launch_everything(card)
    return sizes


if __name__ == "__main__":
    seen = set() if "--short" in sys.argv else None
    print(json.dumps({n: shared_bytes(int(n), seen) for n in filter(str.isdigit, sys.argv)}))
