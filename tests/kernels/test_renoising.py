"""The kernel for uniform diffusion, against the sampler's plain path on the same logits."""

import math
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dfastllm.engine.kernels import triton_sampling
from dfastllm.engine.kernels.comparison import random_tensor, row_errors
from dfastllm.engine.kernels.sampling import gumbel_noise, keep_top_by_sorting
from dfastllm.engine.models.model import Model
from dfastllm.engine.ragged import Ragged
from dfastllm.engine.runner.forward_batch import (
    SAMPLING_SETTINGS,
    Candidates,
    Penalties,
    Renoising,
    SamplingBatch,
)
from dfastllm.engine.runner.sampler import Sampler
from dfastllm.engine.warmup.triton_trials import try_renoising
from tests.support.kernels import DEVICE, Guards

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, at log(0)
STOPS = [1, 4]


class GivenLogits(SimpleNamespace):
    """A model whose head changes nothing, and whose signal is the distribution itself."""

    device, keep_top = torch.device(DEVICE), staticmethod(keep_top_by_sorting)
    soft_cap, num_ranks, stop_ids = 30.0, 1, STOPS
    logits, capped = Model.logits, Model.capped

    def uncapped_logits(self, hidden, _=None):
        return hidden.clone()

    def expected_embedding(self, probs):
        return probs.to(self.dtype)


def sample(logits, batch, is_fused, dtype=torch.float32, banned=(0, 5)):
    """Return the result, the signals, and how many rows the kernel took."""
    vocab, guards = logits.shape[1], Guards()
    model = GivenLogits(vocab_size=vocab, dtype=dtype, fuses_renoising=is_fused, banned_ids=banned)
    model.is_stop = np.isin(np.arange(vocab), STOPS)
    signals = torch.zeros(logits.shape, dtype=dtype, device=DEVICE)
    with (
        guards.checking(),
        patch.object(triton_sampling, "_RENOISING_BLOCK", 256),
        patch.object(triton_sampling, "renoise", wraps=triton_sampling.renoise) as kernel,
    ):
        sampled = Sampler(model, 2 * vocab, signals).launch(logits.to(DEVICE), batch)()
    return sampled, signals, sum(len(call.args[0]) for call in kernel.call_args_list)


def batch_of(count, temperatures=1.0, steps=0.6, bans_stops=False, num_top=0, seed=0):
    own = np.zeros(count, SAMPLING_SETTINGS)
    own["temperature"], own["top_p"], own["num_top"] = temperatures, math.inf, num_top
    return SamplingBatch(
        settings=own,
        keys=np.random.default_rng(seed).integers(2**63, size=count),
        bans_stops=np.full(count, bans_stops),
        constrained=np.zeros(0, int),
        allowed=np.zeros((0, 1), bool),
        penalties=None,
        renoising=Renoising(np.full(count, steps), np.arange(count)[::-1]),
    )


def check_alike(logits, batch, dtype=torch.float32, **options):
    actual, signals, num_fused = sample(logits, batch, True, dtype, **options)
    expected, plain_signals, _ = sample(logits, batch, False, dtype, **options)
    assert actual.token_ids.tolist() == expected.token_ids.tolist()
    assert actual.draws.tolist() == expected.draws.tolist()
    for name in ("logprobs", "confidence", "scores", "top"):
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), atol=2e-4)
    for own, plain in zip(actual.values, expected.values, strict=True):
        assert own is plain is None or np.allclose(own, plain)
    assert (actual.logprobs <= 0).all() and (actual.scores >= 0).all()
    assert row_errors(signals, plain_signals).max() < (2e-4 if dtype == torch.float32 else 0.02)
    return num_fused


# The logits' spread and middle, the request's and the step's temperature, and any ban on stops.
ROW = st.tuples(
    st.sampled_from([0.3, 3, 15]),
    st.sampled_from([0, 20, -50]),
    st.sampled_from([0, 1e-4, 0.7, 1, 100]),
    st.sampled_from([0.05, 0.4, 0.8, 2]),
    st.booleans(),
)


@settings(max_examples=30)
@given(
    rows=st.lists(ROW, min_size=1, max_size=4),
    vocab=st.sampled_from([7, 112, 1024, 1100]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    num_top=st.sampled_from([0, 3]),
    seed=st.integers(0, 99),
)
def test_it_gives_the_plain_paths_tokens_draws_and_numbers(rows, vocab, dtype, num_top, seed):
    spreads, middles, *columns = zip(*rows, strict=True)
    logits = torch.randn(len(rows), vocab, generator=torch.Generator().manual_seed(seed))
    logits = logits * torch.tensor(spreads)[:, None] + torch.tensor(middles)[:, None]
    batch = batch_of(len(rows), *columns, num_top, seed)
    assert check_alike(logits, batch, dtype) == len(rows)


def test_bans_hold_where_the_likeliest_tokens_and_whole_tiles_are_banned():
    logits = random_tensor("cpu", torch.float32, 4, 1100)
    logits[:, 600], logits[:, STOPS] = 40, torch.tensor([20.0, 19])
    batch = batch_of(4, bans_stops=[False, True] * 2)
    check_alike(logits, batch, banned=[0, 2, 3, *range(5, 700)])


def test_ties_go_to_the_first_token_and_a_saturated_row_does_not_overflow():
    logits = torch.zeros(3, 1100)
    logits[0, [300, 301, 900]], logits[1], logits[2] = 9, torch.inf, -torch.inf
    check_alike(logits, batch_of(3, steps=0.4), torch.bfloat16)


def test_rows_that_ask_for_more_take_the_plain_path_in_the_same_pass():
    logits, batch = 3 * random_tensor("cpu", torch.float32, 20, 112), batch_of(20, num_top=2)
    own, rows = batch.settings, np.arange(20)
    own["top_k"][[1, 2]], own["top_p"][4], own["min_p"][6], own["tempered"][7] = 2, 0.3, 0.5, True
    own["temperature"][2], batch.renoising.temperatures[9] = 0, 0  # a greedy row needs no filter

    def on_row(row, cost):
        entry = np.array([50]), np.ones(1), np.array([cost])
        return Penalties(0 * rows, (rows == row).astype(int), *entry)

    batch = replace(
        batch,
        constrained=np.array([11, 13]),
        allowed=np.arange(112) % 9 == np.array([[2], [3]]),
        biases=on_row(14, -50.0),
        penalties=on_row(16, -40.0),
        candidates=Candidates(Ragged(2 * (rows == 18)), np.array([8, 9])),
    )
    assert check_alike(logits, batch) == 10
    tokens = sample(logits, batch, True)[0].token_ids
    assert (tokens[[11, 13]] % 9).tolist() == [2, 3] and tokens[[14, 16]].tolist() == [50, 50]


@pytest.mark.parametrize("broken", [0, 77, slice(None)], ids=["banned", "one", "all"])
def test_a_nan_shows_in_its_own_row_alone(broken):
    logits = random_tensor("cpu", torch.float32, 3, 112)
    logits[1, broken] = torch.nan
    sampled, signals, _ = sample(logits, batch_of(3), True)
    assert np.isnan(sampled.logprobs).tolist() == [False, True, False]
    assert set(sampled.token_ids) | set(sampled.draws) <= set(range(112))
    assert signals[[0, 2]].isfinite().all()


def test_a_vocabulary_of_full_size_passes_the_trial():
    assert try_renoising(DEVICE, "bfloat16", 262144, 30.0) < 0.01


def test_rows_past_two_to_the_31_are_safe():
    """Only the last program runs, so only its row of the memory is touched."""
    rows, vocab, kernel = 2**31 // 2**14 + 1, 2**14, triton_sampling.renoise_kernel
    if DEVICE == "cpu":
        from triton.runtime.interpreter import interpreter_builder

        def launch(*arguments, real=kernel[(1,)], **options):
            last = patch.object(
                interpreter_builder,
                "set_grid_idx",
                lambda *_: setattr(interpreter_builder, "grid_idx", (rows - 1, 0, 0)),
            )
            with last:
                real(*arguments, **options)

        kernel = {(rows,): launch}
    logits, noise = (torch.empty(rows, width, device=DEVICE) for width in (vocab, 256))
    logits[-1], logits[-1, 9000], noise[-1:] = 0, 20, gumbel_noise(torch.tensor([0]), vocab)
    own, bans = torch.ones(rows, 3, device=DEVICE), logits.new_zeros(vocab, dtype=torch.int8)
    with patch.object(triton_sampling, "renoise_kernel", kernel):
        step = triton_sampling.renoise(logits, 30, own, bans, noise, torch.bfloat16)
    assert step.best[-1] == step.draws[-1] == step.weights[-1].argmax() == 9000
