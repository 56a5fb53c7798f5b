"""The counts of `benchmarks/counts.py`: its targets, and that it counts what kernels really do."""

import numpy as np
import pytest
import torch
from triton.runtime.interpreter import InterpreterBuilder

from benchmarks.counts import TOKENS, count_pass, full_size_gemma, kernel_accesses
from dfastllm.engine.kernels.comparison import random_tensor
from dfastllm.engine.kernels.layer_ops import Norm, Rotary
from dfastllm.engine.kernels.triton_experts import Routing
from dfastllm.engine.kernels.triton_layers import TritonOps
from dfastllm.engine.kernels.triton_sampling import renoise
from tests.support.kernels import IS_GPU, intercepting_launches


def test_a_pass_of_full_size_diffusion_gemma_meets_its_targets():
    counter = count_pass(model := full_size_gemma(is_fused=True))
    assert 0 < counter.body.launches < 900
    assert 0 < counter.body.element_wise_bytes + counter.head.element_wise_bytes < 100e9
    assert counter.head.logits == 4 * TOKENS * model.vocab_size


def new(*shape):
    return random_tensor("cpu", torch.float32, *shape)


def step(dtype):
    bans = torch.zeros(256, dtype=torch.int8)
    return renoise(new(3, 256), 30, torch.ones(3, 3), bans, new(3, 32), dtype)


OPS, NORM = TritonOps(), Norm(new(16), 1e-6)
LAUNCHES = {
    "norm": lambda: OPS.add_norm(new(3, 16), None, NORM),
    "add": lambda: OPS.add_norm(new(3, 16), new(3, 16), NORM, update_norm=NORM, factors=new(3)),
    "activate": lambda: OPS.activate("gelu_pytorch_tanh", *new(3, 32).chunk(2, 1)),
    "rotate": lambda: OPS.rotate_and_store(
        *(new(3, 8, 16).split([4, 2, 2], 1), [NORM] * 3, Rotary(*new(2, 3, 1, 16))),
        *(new(10, 2, 2, 16), torch.arange(3)),
    ),
    "route": lambda: Routing.of(new(3, 5).topk(2).indices, 5),
    "renoise": lambda: step(torch.bfloat16),
    "renoise in float16": lambda: step(torch.float16),
}


@pytest.mark.skipif(IS_GPU, reason="it watches the interpreter")
@pytest.mark.parametrize("name", LAUNCHES)
def test_a_kernel_moves_the_bytes_that_are_counted_for_it(monkeypatch, name):
    counted, moved = [], []

    def count(kernel, _, *inputs):
        counted.extend(size * each.itemsize for each, size in kernel_accesses(kernel, *inputs))

    def watch(method, place_of_mask):
        real = getattr(InterpreterBuilder, method)

        def watched(builder, *arguments, **options):
            size = arguments[0].get_element_ty().primitive_bitwidth // 8
            moved.append(size * np.count_nonzero(arguments[place_of_mask].data))
            return real(builder, *arguments, **options)

        monkeypatch.setattr(InterpreterBuilder, method, watched)

    with intercepting_launches(count):
        LAUNCHES[name]()
    watch("create_masked_load", 1)
    watch("create_masked_store", 2)
    LAUNCHES[name]()
    assert sum(moved) == pytest.approx(sum(counted)) and moved
