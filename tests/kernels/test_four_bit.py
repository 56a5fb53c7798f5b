"""The product that unpacks weights of 4 bits, alone and in the engine."""

from dataclasses import replace

import pytest
import torch
from hypothesis import strategies as st

from dfastllm.engine.kernels import triton_experts
from dfastllm.engine.kernels.comparison import random_tensor, row_errors
from dfastllm.engine.kernels.fused_layers import FusedBody
from dfastllm.engine.kernels.layer_ops import LayerOps
from dfastllm.engine.kernels.packed import Packed
from dfastllm.engine.kernels.triton_experts import Routing, grouped_product
from dfastllm.engine.models.loader import load_model
from dfastllm.engine.warmup.checks import SamplePass
from dfastllm.engine.weights.reader import randomise_packed
from tests.kernels.test_engine import load
from tests.kernels.test_experts import to_the_last_expert
from tests.support.four_bit import GEMMA, four_bit_copy
from tests.support.gpu_stand_ins import stand_in_for_a_gpu, try_kernels_in_this_process
from tests.support.kernels import DEVICE, DTYPES, IS_GPU, Guards, assert_near
from tests.support.ranks import config_of
from tests.support.short_forms import for_examples

EVERY_BYTE = torch.arange(256, dtype=torch.uint8)


@for_examples(
    20,
    40,
    tokens=st.sampled_from([1, 9, 70]),
    width=st.sampled_from([16, 150, 300]),
    groups=st.sampled_from(
        [(16, torch.uint8), (32, torch.float16), (64, torch.float32), (128, torch.bfloat16)]
    ),
    num_groups=st.sampled_from([1, 3, 5]),
    kind=st.sampled_from(["dense", "experts", "gated"]),
    dtype=st.sampled_from(DTYPES),
)
def test_it_equals_the_expanded_product_and_touches_nothing_else(
    tokens, width, groups, num_groups, kind, dtype
):
    depth, guards = groups[0] * num_groups, Guards()
    stack = Packed(
        torch.empty(3, width, depth // 2, dtype=torch.uint8),
        torch.empty(3, width, 1),
        torch.empty(3, width, num_groups, dtype=groups[1]),
    )
    randomise_packed(stack, torch.Generator().manual_seed(width))
    inputs = random_tensor("cpu", dtype, tokens, depth)
    every = inputs.float() @ stack.expanded(torch.float32).mT
    chosen = random_tensor("cpu", torch.float32, tokens, 3).topk(2).indices
    expected = every[chosen, torch.arange(tokens)[:, None]].flatten(0, 1)
    routing, activation = Routing.of(chosen.to(DEVICE), 3), "silu" if kind == "gated" else None
    if kind == "dense":
        stack, routing, expected = stack.at(1), None, every[1]
    elif activation:
        expected = LayerOps().activate(activation, *expected.chunk(2, 1))
    with guards.checking():
        weights = Packed(*map(guards.writable, stack))
        actual = grouped_product(guards.readable(inputs), weights, routing, activation=activation)
    assert_near(actual, expected, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_nvfp4_value_times_every_scale_is_exact(dtype):
    codes = EVERY_BYTE[EVERY_BYTE % 128 != 127, None]  # which are not NaN
    values = (EVERY_BYTE[0:16:2] | EVERY_BYTE[1:16:2] << 4).expand(len(codes), 8)
    weights = Packed(*(each.to(DEVICE) for each in (values, torch.ones(len(codes), 1), codes)))
    numbers = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    expected = codes.view(torch.float8_e4m3fn).float() * torch.cat([numbers, -numbers])
    actual = grouped_product(torch.eye(16, dtype=dtype, device=DEVICE), weights)
    assert torch.equal(actual.T.cpu().float(), expected)
    assert torch.equal(weights.expanded(dtype).cpu().float(), expected)


def test_float16_holds_sums_that_are_large_until_the_global_scale():
    """Each weight is 6 * 448 * 2**-30, which float16 rounds badly, and 2**-30 is 0 there."""
    values, groups = (torch.full((16, n), c, dtype=torch.uint8) for n, c in [(32, 0x77), (4, 0x7E)])
    weights = Packed(*(each.to(DEVICE) for each in (values, torch.full((16, 1), 2**-30), groups)))
    inputs = torch.full((1, 64), 2**15, dtype=torch.float16, device=DEVICE)
    assert grouped_product(inputs, weights).tolist() == [[6 * 448 * 2**-9] * 16]


def test_offsets_past_two_to_the_31_are_safe():
    values = torch.empty(2**15 + 1, 16, 2**12, dtype=torch.uint8, device=DEVICE)
    groups = torch.empty(len(values), 16, 2**6, dtype=torch.float16, device=DEVICE)
    values[-1], groups[-1] = 0x99, 0.5
    weights = Packed(values, torch.ones(len(values), 16, 1, device=DEVICE), groups)
    inputs = torch.full((1, 2**13), 2**-6, dtype=torch.float16, device=DEVICE)
    routing = to_the_last_expert(len(values))
    assert grouped_product(inputs, weights, routing).tolist() == [[64] * 16]


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    stand_in_for_a_gpu(monkeypatch)
    try_kernels_in_this_process(monkeypatch)


def error_from(decoded, model):
    sample, exact = SamplePass.of(model, 12), load_model(config_of(decoded, device=DEVICE))
    return row_errors(sample.run(model), sample.run(exact)).median()


@pytest.mark.parametrize("layout", ["nvfp4", "int4"] if IS_GPU else ["nvfp4"])
def test_diffusion_gemma_is_recorded_fused_and_never_expanded(
    tmp_path, as_on_a_gpu, monkeypatch, caplog, layout
):
    decoded = four_bit_copy(GEMMA, tmp_path / "model", layout, ignore=["*vision*"])
    core, on = load(tmp_path / "model")
    assert on >= {f"{layout} products", "Expert kernel", "Layer kernels", "CUDA graphs"}
    assert isinstance(core.model.body, FusedBody) and not caplog.text
    monkeypatch.delattr(Packed, "expanded")
    assert error_from(decoded, core.model) < (0.05 if IS_GPU else 1e-4)


def test_joined_layers_keep_their_own_global_scales_and_biases(tmp_path, as_on_a_gpu):
    decoded = four_bit_copy("tiny-dream", tmp_path / "model", "modelopt")
    core, on = load(tmp_path / "model", cuda_graphs=False)
    joined = FusedBody(core.model.module, LayerOps(), merge=True)
    [whole] = joined._layers[0].qkv._linears
    assert "nvfp4 products" in on and whole.product and len(whole.scales.unique()) == 3
    assert error_from(decoded, replace(core.model, body=joined)) < (0.05 if IS_GPU else 1e-4)


def test_a_kernel_that_swaps_the_nibbles_is_dropped(tmp_path, as_on_a_gpu, monkeypatch, caplog):
    def swapped(inputs, weights, *arguments, **options):
        if weights.group_scales is not None:
            weights = weights._replace(values=weights.values << 4 | weights.values >> 4)
        return grouped_product(inputs, weights, *arguments, **options)

    monkeypatch.setattr(triton_experts, "grouped_product", swapped)
    # Only its later layers show that the experts are packed.
    decoded = four_bit_copy(GEMMA, tmp_path / "model", "int4", ["*vision*", "*layers.0.*"])
    core, on = load(tmp_path / "model", cuda_graphs=IS_GPU)
    assert not on & {"int4 products", "Expert kernel", "Grouped experts"}
    assert caplog.text.count("differs from the plain path's") == 2
    assert error_from(decoded, core.model) < (0.05 if IS_GPU else 1e-4)
