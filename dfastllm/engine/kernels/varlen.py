"""Attention for all sequences in one call of FlashAttention. It needs CUDA and a 16-bit dtype."""

from inspect import signature
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.attention.varlen import AuxRequest, varlen_attn

from dfastllm.engine.kernels.attention import AttentionMetadata, SharedPrefix, merge_by_weight
from dfastllm.engine.models.hardware import upload
from dfastllm.engine.ragged import ranges

IS_AVAILABLE = {"seqused_k", "num_splits"} <= signature(varlen_attn).parameters.keys()
_FULL, _CAUSAL = (-1, -1), (-1, 0)


class _Spans(NamedTuple):
    """Runs of queries, each with the run of gathered keys that it sees."""

    slots: torch.Tensor  # what to gather
    query_starts: torch.Tensor
    first_keys: torch.Tensor
    num_keys: torch.Tensor
    most_queries: int
    most_keys: int
    band: tuple[int, int]


# Each sequence's own keys; and the tokens that see a shared prefix, with the prefixes.
_Plan = tuple[_Spans, tuple[torch.Tensor, _Spans] | None]


class VarlenAttention:
    """See `AttentionBackend`.

    The kernel reads runs of keys, so a layer's are first gathered; a shared prefix only once, for
    a second call. The kernel knows full, causal and banded attention, aligned at the last key.
    Any other pattern is cut into spans of full attention: a block-causal sequence into its blocks.
    Given `seqused_k`, it reads `cu_seq_k` only as each span's first key, so spans can overlap.
    """

    def __init__(self, metadata: AttentionMetadata, device: torch.device) -> None:
        self._metadata = metadata
        self._device = device
        self._plans: dict[int | None, _Plan] = {}

    def __call__(
        self, query: torch.Tensor, cache: torch.Tensor, scale: float | None, window: int | None
    ) -> torch.Tensor:
        """See `AttentionBackend`."""
        own, shared = self.plan(window)
        if shared is None:
            return _attend(query, cache, own, scale, with_lse=False)[0]
        tokens, spans = shared
        output, lse = _attend(query, cache, own, scale, with_lse=True)
        over_prefix = _attend(query[tokens], cache, spans, scale, with_lse=True)
        return output.index_copy_(
            0, tokens, merge_by_weight(output[tokens], lse[tokens], *over_prefix)
        )

    def plan(self, window: int | None) -> _Plan:
        """Do the host's part of the work, once for all the layers with this window."""
        if window not in self._plans:
            prefixes = self._metadata.shared_prefixes() if window is None else []
            self._plans[window] = self._own_spans(prefixes, window), self._shared_spans(prefixes)
        return self._plans[window]

    def _own_spans(self, prefixes: list[SharedPrefix], window: int | None) -> _Spans:
        metadata = self._metadata
        queries, positions, ends = metadata.queries, metadata.positions, metadata.key_ends
        skipped, owner = metadata.prefix_lengths(prefixes), queries.owner
        lengths = metadata.key_lengths - skipped
        slots = metadata.key_slots
        if prefixes:
            slots = slots[ranges(metadata.key_starts + skipped, lengths)]
        key_starts = lengths.cumsum() - lengths

        totals = metadata.key_lengths[owner]
        if (positions == totals - queries.lengths[owner] + queries.index).all():
            band = None
            if window is not None and (ends == totals).all():
                band = (window - 1, window - 1)
            elif window is None and (ends == positions + 1).all() and queries.lengths.max() > 1:
                band = _CAUSAL  # without a band, lone queries take the kernel's decoding path
            if band:
                return self._spans(slots, queries.lengths, key_starts, lengths, band)

        starts = skipped[owner]
        if window is not None:
            starts, ends = (
                np.maximum(0, positions - window + 1),
                np.minimum(positions + window, ends),
            )
        starts, ends = (each + (key_starts - skipped)[owner] for each in (starts, ends))
        is_edge = np.ones(len(owner) + 1, bool)
        is_edge[1:-1] = (starts[1:] != starts[:-1]) | (ends[1:] != ends[:-1])
        edges = is_edge.nonzero()[0]
        firsts = edges[:-1]
        return self._spans(
            slots, edges[1:] - firsts, starts[firsts], (ends - starts)[firsts], _FULL
        )

    def _shared_spans(self, prefixes: list[SharedPrefix]) -> tuple[torch.Tensor, _Spans] | None:
        if not prefixes:
            return None
        tokens = [self._metadata.tokens_of(prefix.sequences) for prefix in prefixes]
        slots = [prefix.slots for prefix in prefixes]
        sizes, lengths = (np.array([len(part) for part in each]) for each in (tokens, slots))
        spans = self._spans(
            np.concatenate(slots), sizes, lengths.cumsum() - lengths, lengths, _FULL
        )
        return upload(np.concatenate(tokens), self._device), spans

    def _spans(
        self,
        slots: np.ndarray,
        num_queries: np.ndarray,
        first_keys: np.ndarray,
        num_keys: np.ndarray,
        band: tuple[int, int],
    ) -> _Spans:
        table = np.zeros((3, len(num_keys) + 1), np.int32)
        table[0, 1:], table[1:, :-1] = num_queries.cumsum(), (first_keys, num_keys)
        table[1, -1] = len(slots)
        rows, most = upload(table, self._device), (int(num_queries.max()), int(num_keys.max()))
        return _Spans(upload(slots, self._device), rows[0], rows[1], rows[2, :-1], *most, band)


def _attend(
    query: torch.Tensor, cache: torch.Tensor, spans: _Spans, scale: float | None, *, with_lse: bool
) -> tuple[torch.Tensor, ...]:
    """Return the output, and then the log-sum-exp as [tokens, heads] if it is wanted."""
    keys, values = cache.index_select(0, spans.slots).unbind(1)
    result = varlen_attn(
        query,
        keys,
        values,
        cu_seq_q=spans.query_starts,
        cu_seq_k=spans.first_keys,
        # The decoding path moves heads into rows, and is not relied on for the log-sum-exp.
        max_q=max(spans.most_queries, 1 + with_lse),
        max_k=spans.most_keys,
        return_aux=AuxRequest(lse=with_lse),
        scale=scale,
        window_size=spans.band,
        enable_gqa=True,
        seqused_k=spans.num_keys,
        # This rules out cuDNN, which would build and keep a graph for every new shape.
        num_splits=1,
    )
    return (result,) if isinstance(result, torch.Tensor) else (result[0], result[1].T)
