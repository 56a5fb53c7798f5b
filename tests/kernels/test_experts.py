import pytest
import torch
from hypothesis import strategies as st

from dfastllm.engine.kernels.comparison import random_tensor
from dfastllm.engine.kernels.layer_ops import ACTIVATIONS, FP8, LayerOps
from dfastllm.engine.kernels.packed import Packed
from dfastllm.engine.kernels.triton_experts import Routing, grouped_product
from tests.support.kernels import DEVICE, DTYPES, HAS_FP8, Guards, assert_near
from tests.support.short_forms import for_examples


@for_examples(
    25,
    40,
    tokens=st.sampled_from([1, 9, 70, 170]),
    used=st.sampled_from([[0, 4], [1, 2, 3], [0, 1, 2, 3, 4]]),
    sizes=st.sampled_from([(16, 24), (150, 80), (300, 16)]),
    has_input_for_each_pair=st.booleans(),
    activation=st.sampled_from([None, *ACTIVATIONS]),
    has_shares=st.booleans(),
    storage=st.sampled_from([None, torch.int8, FP8 if HAS_FP8 else None]),
    dtype=st.sampled_from(DTYPES),
)
def test_it_equals_a_product_for_each_pair_and_touches_nothing_else(
    tokens, used, sizes, has_input_for_each_pair, activation, has_shares, storage, dtype
):
    (width, depth), guards = sizes, Guards()
    chosen = torch.tensor(used)[random_tensor("cpu", torch.float32, tokens, len(used)).topk(2)[1]]
    inputs = random_tensor("cpu", dtype, tokens * (1 + has_input_for_each_pair), depth)
    weights, scales = random_tensor("cpu", dtype, 5, width, depth) / 8, None
    if storage:
        weights, scales = (weights * 128).to(storage), torch.rand(5, width, 1) / 128
    exact = weights.float() * (1 if scales is None else scales)
    unused = [expert for expert in range(5) if expert not in used]
    (weights if scales is None else scales)[unused] = torch.nan

    shares = random_tensor("cpu", torch.float32, tokens, 2).sigmoid()
    with guards.checking():
        tensors = (each if each is None else guards.writable(each) for each in (weights, scales))
        actual = grouped_product(
            guards.readable(inputs),
            Packed(*tensors),
            Routing.of(chosen.to(DEVICE), 5),
            activation=activation,
            shares=guards.readable(shares) if has_shares else None,
        )
    rows = inputs.float().repeat_interleave(2 * tokens // len(inputs), 0)
    expected = torch.einsum("pd,pwd->pw", rows, exact[chosen.flatten()])
    if activation:
        expected = LayerOps().activate(activation, *expected.chunk(2, 1))
    assert_near(actual, expected * shares.view(-1, 1) if has_shares else expected, dtype)


@pytest.mark.parametrize("tokens", [1, 1024, 2500])
def test_routing_equals_a_stable_sort_and_touches_nothing_else(tokens):
    scores = random_tensor("cpu", torch.float32, tokens, 7)
    scores[:, [0, 3]] = -torch.inf
    chosen, guards = scores.topk(3).indices[:, 1:], Guards()
    with guards.checking():
        pairs, starts = Routing.of(chosen.to(DEVICE), 7)
    experts, expected = chosen.flatten().sort(stable=True)
    assert pairs.tolist() == expected.tolist()
    assert starts.tolist() == torch.searchsorted(experts, torch.arange(8)).tolist()


def to_the_last_expert(count):
    """Route one pair by hand, since the interpreter is slow for thousands of experts."""
    numbers = torch.tensor([0] * count + [1], dtype=torch.int32, device=DEVICE)
    return Routing(numbers[:1], numbers)


def test_offsets_past_two_to_the_31_are_safe():
    weights = torch.empty(2**11 + 1, 16, 2**16, dtype=torch.int8, device=DEVICE)
    weights[-1], inputs = 1, torch.full((1, 2**16), 2**-10, dtype=torch.float16, device=DEVICE)
    scales = torch.ones(len(weights), 16, 1, device=DEVICE)
    routing = to_the_last_expert(len(weights))
    assert grouped_product(inputs, Packed(weights, scales), routing).tolist() == [[64] * 16]
