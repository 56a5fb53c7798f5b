import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dfastllm.engine.kernels import triton_layers
from dfastllm.engine.kernels.comparison import random_tensor
from dfastllm.engine.kernels.layer_ops import ACTIVATIONS, LayerOps, Norm, QuantizedRows, Rotary
from dfastllm.engine.kernels.triton_layers import TritonOps
from tests.support.kernels import DEVICE, DTYPES, HAS_FP8, Guards, assert_near, needs_fp8

ROWS = {
    "tokens": st.integers(1, 5),
    "width": st.sampled_from([16, 100, 2304]),
    "dtype": st.sampled_from(DTYPES),
    "to_fp8": st.sampled_from([False, HAS_FP8]),
}


def assert_rows(actual, expected, dtype):
    if not isinstance(actual, QuantizedRows):
        assert_near(actual, expected, dtype)
        return
    assert_near(actual.scales * 448, expected.abs().amax(1, keepdim=True), dtype)
    values, scaled = actual.values.cpu().float(), expected / actual.scales.cpu()
    torch.testing.assert_close(values, scaled, rtol=0.065, atol=0.5)  # half a step of FP8


@settings(max_examples=30)
@given(has=st.sets(st.sampled_from(["update", "bias", "centre", "update_norm", "factors"])), **ROWS)
def test_adding_and_normalising(tokens, width, dtype, to_fp8, has):
    (hidden, update), guards = random_tensor("cpu", dtype, 2, tokens, width), Guards()
    weights, own = random_tensor("cpu", dtype, 3, width), guards.writable(hidden.add_(1))

    def run(ops, hidden, place, **options):
        weight, bias, update_weight = place(weights)
        return ops.add_norm(
            hidden,
            place(update) if "update" in has else None,
            Norm(weight, 0.01, bias if has >= {"bias", "centre"} else None, "centre" in has),
            update_norm=Norm(update_weight, 0.3) if "update_norm" in has else None,
            factors=place(random_tensor("cpu", dtype, 1, tokens))[0] if "factors" in has else None,
            **options,
        )

    with guards.checking():
        actual = run(TritonOps(), own, guards.readable, to_fp8=to_fp8)
    total = hidden.float().clone()
    assert_rows(actual, run(LayerOps(), total, torch.Tensor.float), dtype)
    assert_near(own, total, dtype)


@settings(max_examples=20)
@given(activation=st.sampled_from(list(ACTIVATIONS)), count=st.sampled_from([1, 2]), **ROWS)
def test_activating(tokens, width, dtype, to_fp8, activation, count):
    inputs, guards = 3 * random_tensor("cpu", dtype, count, tokens, width), Guards()
    with guards.checking():
        actual = TritonOps().activate(activation, *map(guards.readable, inputs), to_fp8=to_fp8)
    assert_rows(actual, LayerOps().activate(activation, *inputs.float()), dtype)


@needs_fp8
def test_rounding_to_fp8_keeps_zeros_and_does_not_hide_nan():
    rows, guards = random_tensor("cpu", torch.float16, 4, 100), Guards()
    rows[2], rows[3, 7] = 0, torch.nan
    with guards.checking():
        values, scales = triton_layers.quantize_rows(guards.readable(rows))
    assert_rows(QuantizedRows(values[:2], scales[:2]), rows[:2].float(), torch.float16)
    assert not (values[2].float() * scales[2]).any() and scales[3].isnan()


@settings(max_examples=20)
@given(
    slots=st.lists(st.integers(0, 9), min_size=1, max_size=4, unique=True),
    sizes=st.sampled_from([(4, 4, 8, 8), (7, 1, 80, 80), (6, 3, 128, 64), (3, 3, 64, 0)]),
    num_norms=st.sampled_from([0, 2, 3]),
    dtype=st.sampled_from(DTYPES),
)
def test_rotating_and_storing(slots, sizes, num_norms, dtype):
    (heads, kv_heads, dim, width), guards = sizes, Guards()
    qkv = random_tensor("cpu", dtype, len(slots), heads + 2 * kv_heads, dim)
    weights = random_tensor("cpu", dtype, 3, dim)
    angles = random_tensor("cpu", dtype, 2, len(slots), 1, width or 2).clamp(-1, 1)

    def run(ops, place, cache):
        return ops.rotate_and_store(
            [place(each) for each in qkv.split([heads, kv_heads, kv_heads], 1)],
            [Norm(row, 0.01) for row in place(weights)[:num_norms]],
            Rotary(*map(place, angles)) if width else None,
            cache,
            torch.tensor(slots, device=cache.device),
        )

    plain_cache = torch.full((10, 2, kv_heads, dim), torch.nan)
    cache = guards.writable(plain_cache.to(dtype))
    with guards.checking():
        actual = run(TritonOps(), guards.readable, cache)
    assert_near(actual, run(LayerOps(), lambda t: t.float().clone(), plain_cache), dtype)
    assert_near(cache, plain_cache, dtype)


def test_slots_past_two_to_the_31_are_safe():
    cache = torch.empty((2**31 // 128 + 2, 2, 1, 64), dtype=torch.float16, device=DEVICE)
    qkv = random_tensor(DEVICE, torch.float16, 3, 1, 1, 64)
    still = Rotary(torch.ones_like(qkv[0]), torch.zeros_like(qkv[0]))
    slots = torch.tensor([len(cache) - 1], device=DEVICE)
    TritonOps().rotate_and_store(list(qkv), (), still, cache, slots)
    assert torch.equal(cache[-1], qkv[1:, 0])


@pytest.mark.parametrize("to_fp8", [False, pytest.param(True, marks=needs_fp8)])
def test_rows_past_two_to_the_31_are_safe(to_fp8):
    gate = torch.empty(3, 2**30 + 16, dtype=torch.float16, device=DEVICE)[:, :64]
    gate[:] = expected = random_tensor("cpu", torch.float16, 3, 64)
    actual = TritonOps().activate("silu", gate, gate, to_fp8=to_fp8)
    assert_rows(
        actual, LayerOps().activate("silu", expected.float(), expected.float()), torch.float16
    )
