import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dfastllm.engine.kernels.attention import PlainAttention
from dfastllm.engine.kernels.triton_attention import TritonAttention
from dfastllm.engine.warmup.checks import sample_metadata
from tests.support.attention import CPU, metadata_of, random_tensors, sequences
from tests.support.kernels import DEVICE, DTYPES, Guards, assert_near


@settings(max_examples=25)
@given(
    batch=st.lists(sequences(), min_size=1, max_size=4),
    window=st.sampled_from([None, None, 6, 70]),
    group=st.sampled_from([1, 4, 7]),
    dim=st.sampled_from([8, 80, 512]),
    dtype=st.sampled_from(DTYPES),
)
def test_it_equals_the_plain_backend_and_touches_nothing_else(batch, window, group, dim, dtype):
    metadata, guards = metadata_of(batch), Guards()
    query, cache = (each.to(dtype) for each in random_tensors(metadata, group, dim))
    inputs = torch.full((len(query) + 2, *query.shape[1:]), torch.nan, dtype=dtype, device=DEVICE)
    inputs[1:-1], own_cache = query, guards.writable(cache)
    with guards.checking():
        actual = TritonAttention(metadata, inputs.device)(inputs[1:-1], own_cache, None, window)
    expected = PlainAttention(metadata, CPU)(query.float(), cache.float(), None, window)
    assert_near(actual, expected, dtype)
    torch.testing.assert_close(own_cache.cpu(), cache, atol=0, rtol=0, equal_nan=True)


def test_offsets_past_two_to_the_31_are_safe():
    # On a CPU, only the pages that are written take memory.
    cache = torch.empty((2**31 // 128 + 40, 2, 1, 64), dtype=torch.float16, device=DEVICE)
    metadata = sample_metadata([(range(16, 20), 20, None)], np.arange(len(cache) - 20, len(cache)))
    cache[-20:], query = torch.randn(20, 2, 1, 64), torch.randn(4, 2, 64).to(cache)
    actual, expected = (
        backend(metadata, cache.device)(query, cache, None, None)
        for backend in (TritonAttention, PlainAttention)
    )
    assert_near(actual, expected.cpu().float(), torch.float16)
