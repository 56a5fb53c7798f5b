import math
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dfastllm import SamplingParams
from dfastllm.engine.decoding.config import resolve_decoding
from dfastllm.engine.kernels import triton_sampling
from dfastllm.engine.kernels.comparison import random_tensor
from dfastllm.engine.kernels.sampling import keep_top_by_sorting, keep_top_of_candidates
from dfastllm.engine.models.catalog import LLADA
from dfastllm.engine.runner.forward_batch import SAMPLING_SETTINGS, sampling_settings
from tests.support.kernels import Guards


def by_bisection(logits, limits, by_mass):
    guards = Guards()
    own = guards.writable(logits)
    with guards.checking(), patch.object(triton_sampling, "_BISECTION_BLOCK", 1024):
        triton_sampling.keep_top_by_bisection(own, limits, by_mass)
    logits.copy_(own)


FAST = pytest.mark.parametrize("keep_top", [keep_top_of_candidates, by_bisection])
# A row's spread, the step that its logits are rounded to, the share that is banned, and limits.
ROW = st.tuples(
    st.sampled_from([0, 0.3, 3, 30]),
    st.sampled_from([1e-6, 0.125, 2]),
    st.sampled_from([0, 0.5, 0.999]),
    st.sampled_from([1e-6, 0.3137, 0.9013, 0.9971]),
    st.sampled_from([1, 2, 50, 1500]),
)


@FAST
@settings(max_examples=20)
@given(
    rows=st.lists(ROW, min_size=1, max_size=3),
    vocab=st.sampled_from([7, 2500]),
    by_mass=st.booleans(),
)
def test_the_same_tokens_stay_as_after_a_sort(keep_top, rows, vocab, by_mass):
    spread, step, banned, top_p, top_k = torch.tensor(rows, dtype=torch.float32).T[..., None]
    logits = (random_tensor("cpu", torch.float32, len(rows), vocab) * spread / step).round() * step
    logits[torch.arange(vocab) * 7 % vocab + 1 < banned * vocab] = -math.inf
    expected, limits = logits.clone(), (top_p if by_mass else top_k)[:, 0].numpy().copy()
    keep_top_by_sorting(expected, limits, by_mass)
    keep_top(logits, limits, by_mass)
    assert torch.equal(logits, expected)


@FAST
@pytest.mark.parametrize("by_mass", [True, False])
def test_a_broken_row_stays_broken_and_harms_no_other(keep_top, by_mass):
    logits = random_tensor("cpu", torch.float32, 5, 300)
    logits[0], logits[1, 5], logits[2, 5], logits[3] = math.nan, math.nan, math.inf, -math.inf
    expected, limits = logits.clone(), np.full(5, 0.5 if by_mass else 9, np.float32)
    keep_top_by_sorting(expected, limits, by_mass)
    keep_top(logits, limits, by_mass)
    assert logits[:4].log_softmax(1).isnan().any(1).all() and torch.equal(logits[4], expected[4])


def test_on_a_cpu_a_peaked_row_ranks_only_a_few_tokens():
    logits, real, counts = 5 * random_tensor("cpu", torch.float32, 2, 50_000), torch.Tensor.topk, []

    def topk(rows, count, dim):
        counts.append((len(rows), count))
        return real(rows, count, dim)

    logits[1] /= 50
    with patch.object(torch.Tensor, "topk", topk):
        keep_top_of_candidates(logits, np.full(2, 0.9, np.float32), True)
    assert counts == [(2, 64), (1, 1024), (1, 16384), (1, 50_000)]


@FAST
def test_the_smallest_top_p_keeps_the_likeliest_token(keep_top):
    params = SamplingParams(top_p=5e-324)
    own = sampling_settings(params, resolve_decoding(params, LLADA, None))
    logits = random_tensor("cpu", torch.float32, 1, 300)
    best = int(logits.argmax())
    keep_top(logits, np.array([own], SAMPLING_SETTINGS)["top_p"].copy(), True)
    assert logits[0].isfinite().nonzero().tolist() == [[best]]
