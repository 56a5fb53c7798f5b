"""Every attention backend against the plain one, on ragged batches."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dfastllm.engine.decoding.canvas import BlockMask
from dfastllm.engine.kernels import batched, varlen
from dfastllm.engine.kernels.plain import PlainAttention
from dfastllm.engine.runner import warm_up
from tests.support.varlen import documented_varlen

CPU = torch.device("cpu")
NUM_SLOTS = 1600


@st.composite
def sequences(draw):
    """The fed positions, which may have gaps; the keys; the pattern; and the prefix it shares."""
    blocks = draw(st.sampled_from([None, BlockMask(1), BlockMask(4), BlockMask(8, 3)]))
    start = draw(st.sampled_from([0, 5, 70, 100, 101]))
    fed = list(range(start, start + draw(st.sampled_from([1, 4, 4, 8, 30]))))
    if draw(st.booleans()):
        del fed[1:3]
    length = fed[-1] + 1 + (0 if blocks else draw(st.sampled_from([0, 9])))
    return (fed, length, blocks), draw(st.integers(0, 1)), draw(st.sampled_from([0, 66, start]))


def metadata_of(batch):
    slots = np.random.default_rng(0).permutation(NUM_SLOTS)
    metadata = warm_up.sample_metadata([sequence for sequence, _, _ in batch], slots)
    for ((fed, _, _), prefix, length), start in zip(batch, metadata.key_starts, strict=True):
        shared = slots[::-1][110 * prefix :][: min(length, fed[0])]
        metadata.key_slots[start : start + len(shared)] = shared
    return metadata


@pytest.mark.parametrize("backend", [batched.BatchedAttention, varlen.VarlenAttention])
@settings(max_examples=150)
@given(
    batch=st.lists(sequences(), min_size=1, max_size=8),
    window=st.sampled_from([None, None, 6, 200]),
    group=st.integers(1, 3),
    group_bytes=st.sampled_from([1, 2**14, 2**21]),
)
def test_a_backend_equals_the_plain_one_and_reads_no_other_slot(
    backend, batch, window, group, group_bytes
):
    metadata, generator = metadata_of(batch), torch.Generator().manual_seed(0)
    cache = torch.full((NUM_SLOTS, 2, 2, 4), torch.nan)
    used = np.unique(metadata.key_slots)
    cache[used] = torch.randn(len(used), 2, 2, 4, generator=generator)
    query = torch.randn(len(metadata.positions), 2 * group, 4, generator=generator)
    with (
        patch.object(varlen, "varlen_attn", documented_varlen),
        patch.object(batched, "_CPU_GROUP_BYTES", group_bytes),
    ):
        actual = backend(metadata, CPU)(query, cache, 0.7, window)
    torch.testing.assert_close(actual, PlainAttention(metadata, CPU)(query, cache, 0.7, window))


def test_one_that_shares_little_does_not_shorten_the_others_prefix():
    block = ([100, 101, 102, 103], 104, BlockMask(4))
    batch = [(block, 0, 100)] * 4 + [(block, 0, 66), (block, 1, 100), (block, 0, 0)]
    [prefix] = metadata_of(batch).shared_prefixes()
    assert (prefix.sequences.tolist(), len(prefix.slots)) == ([0, 1, 2, 3], 100)


def test_a_shared_prefix_is_read_once(monkeypatch):
    metadata = metadata_of([(([100, 101, 102, 103], 104, BlockMask(4)), 0, 100)] * 8)
    real, keys_read = batched._attend, []
    monkeypatch.setattr(
        batched,
        "_attend",
        lambda q, k, *a, **o: keys_read.append(k[:, 0, :, 0].numel()) or real(q, k, *a, **o),
    )
    cache = torch.zeros(NUM_SLOTS, 2, 2, 4)
    batched.BatchedAttention(metadata, CPU)(torch.zeros(32, 2, 4), cache, None, None)
    assert keys_read == [8 * 4, 100]


def test_warm_up_takes_batched_attention_only_if_it_is_right(llada, monkeypatch, caplog):
    assert llada._core.model.attention is batched.BatchedAttention
    monkeypatch.setattr(batched, "merge_by_weight", lambda output, *_: output)
    model = replace(llada._core.model, attention=PlainAttention)
    assert warm_up.with_fast_attention(model, is_cuda=False).attention is PlainAttention
    assert "a sequence at a time" in caplog.text
