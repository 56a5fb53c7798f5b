"""Every attention backend against the plain one, on ragged batches."""

from unittest.mock import patch

import pytest
import torch
from hypothesis import strategies as st

from dfastllm.engine.kernels import batched, varlen
from dfastllm.engine.kernels.attention import PlainAttention
from dfastllm.engine.models.geometry import BlockMask
from tests.support.attention import CPU, NUM_SLOTS, metadata_of, random_tensors, sequences
from tests.support.short_forms import for_examples
from tests.support.varlen import documented_varlen


@pytest.mark.parametrize("backend", [batched.BatchedAttention, varlen.VarlenAttention])
@for_examples(
    60,
    150,
    batch=st.lists(sequences(), min_size=1, max_size=8),
    window=st.sampled_from([None, None, 6, 200]),
    group=st.integers(1, 3),
    group_bytes=st.sampled_from([1, 2**14, 2**21]),
)
def test_a_backend_equals_the_plain_one_and_reads_no_other_slot(
    backend, batch, window, group, group_bytes
):
    metadata = metadata_of(batch)
    query, cache = random_tensors(metadata, group, dim=4)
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
