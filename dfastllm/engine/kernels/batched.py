"""Attention for a few similar sequences at a time, on their keys gathered into one tensor."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from dfastllm.engine.kernels.metadata import AttentionMetadata, merge_by_weight
from dfastllm.engine.transfer import upload

# On a CPU the gathered keys are still in the processor's cache when attention reads them, so
# gathering costs next to nothing.
_CPU_GROUP_BYTES, _ACCELERATOR_GROUP_BYTES = 2**21, 2**26
# What a call costs, in products of a query's number by a key's. Padding may waste as much.
_CPU_CALL_COST, _ACCELERATOR_CALL_COST = 2**19, 2**27


class _Group(NamedTuple):
    """Sequences with equally many queries, whose keys are padded to one length."""

    tokens: slice  # in sorted order
    size: int
    slots: torch.Tensor  # [size * keys]
    mask: torch.Tensor | None  # [size, 1, rows or 1, keys]


class _Plan(NamedTuple):
    order: torch.Tensor | None  # sorts the tokens by group; None if they are sorted
    groups: list[_Group]
    prefixes: list[tuple[torch.Tensor, torch.Tensor]]  # tokens in sorted order, and slots
    gathered: torch.Tensor  # room for any group's keys and values


class BatchedAttention:
    """See `AttentionBackend`. It runs on any device and in any dtype.

    The heads that share keys become extra rows of the query, so that the keys are read once. On
    a CPU, so do all the sequences that share a prefix.
    """

    def __init__(self, metadata: AttentionMetadata, device: torch.device) -> None:
        self._metadata = metadata
        self._device = device
        self._plans: dict[tuple[object, ...], _Plan] = {}

    def __call__(
        self, query: torch.Tensor, cache: torch.Tensor, scale: float | None, window: int | None
    ) -> torch.Tensor:
        """See `AttentionBackend`."""
        if (kind := (window, cache.shape)) not in self._plans:
            self._plans[kind] = self._plan(query, cache, window)
        order, groups, prefixes, gathered = self._plans[kind]
        heads, dim = cache.shape[2:]
        # [kv heads, tokens, the heads that share it, dim]
        rows = query.view(len(query), heads, -1, dim).transpose(0, 1)
        rows = rows.contiguous() if order is None else rows.index_select(1, order)
        output = query.new_empty(query.shape).view(len(query), heads, -1, dim)
        lse = output.new_empty(output.shape[:3], dtype=torch.float32)
        for tokens, size, slots, mask in groups:
            own = rows[:, tokens].view(heads, size, -1, dim).transpose(0, 1)
            torch.index_select(cache, 0, slots, out=(keys := gathered[: len(slots)]))
            results = _attend(own, keys, mask, scale, with_lse=bool(prefixes))
            for whole, result in zip((output, lse), results, strict=False):
                part = whole[tokens].unflatten(0, (size, -1)).transpose(1, 2)
                part.copy_(result.view(part.shape))
        for members, slots in prefixes:
            own = rows.index_select(1, members).flatten(1, 2)[None]
            results = _attend(own, cache.index_select(0, slots), None, scale, with_lse=True)
            shared = (each[0].unflatten(1, (len(members), -1)).transpose(0, 1) for each in results)
            output[members] = merge_by_weight(output[members], lse[members], *shared)
        if order is not None:
            output = torch.empty_like(output).index_copy_(0, order, output)
        return output.view(query.shape)

    def _plan(self, query: torch.Tensor, cache: torch.Tensor, window: int | None) -> _Plan:
        metadata, is_cpu = self._metadata, self._device.type == "cpu"
        prefixes = metadata.shared_prefixes() if is_cpu and window is None else []
        skipped = metadata.prefix_lengths(prefixes)
        num_queries, num_keys = metadata.queries.lengths, metadata.key_lengths - skipped
        sequences = np.lexsort((num_keys, num_queries))
        order = metadata.tokens_of(sequences)
        most_keys = (_CPU_GROUP_BYTES if is_cpu else _ACCELERATOR_GROUP_BYTES) // cache[0].nbytes
        most_waste = (_CPU_CALL_COST if is_cpu else _ACCELERATOR_CALL_COST) // query[0].numel()

        groups, start, key_starts = [], 0, metadata.key_starts + skipped
        last_keys = key_starts + num_keys - 1
        for span in _spans(num_queries[sequences], num_keys[sequences], most_keys, most_waste):
            members = sequences[span]
            size, columns = len(members), np.arange(num_keys[members[-1]])
            tokens = slice(start, start := start + size * int(num_queries[members[0]]))
            # Padding repeats a sequence's last key.
            places = key_starts[members, None] + columns
            np.minimum(places, last_keys[members, None], out=places)
            slots = upload(metadata.key_slots.take(places.ravel()), self._device)
            own = order[tokens].reshape(size, -1).repeat(query.shape[1] // cache.shape[2], axis=1)
            ends = metadata.key_ends[own] - skipped[members, None]
            mask = self._mask(metadata.positions[own], ends, len(columns), window, query.dtype)
            groups.append(_Group(tokens, size, slots, mask))

        place_of = order.argsort()
        shared = [(place_of[metadata.tokens_of(p.sequences)], p.slots) for p in prefixes]
        return _Plan(
            upload(order, self._device) if (np.diff(sequences) < 0).any() else None,
            groups,
            [(upload(a, self._device), upload(b, self._device)) for a, b in shared],
            cache.new_empty(max(len(group.slots) for group in groups), *cache.shape[1:]),
        )

    def _mask(
        self,
        positions: np.ndarray,
        ends: np.ndarray,
        num_keys: int,
        window: int | None,
        dtype: torch.dtype,
    ) -> torch.Tensor | None:
        """Return what is added to the scores of [sequences, rows] queries."""
        if window is not None and num_keys <= window:
            window = None
        if window is None and (ends == ends[:, :1]).all():
            ends = ends[:, :1]
            if ends.min() == num_keys:
                return None
        # Every row of a mask is a piece of one strip: zeros, and then minus infinity.
        strip = torch.zeros(2 * num_keys, dtype=dtype, device=self._device)
        strip[num_keys:] = -math.inf
        starts = upload(num_keys - ends.ravel(), self._device)
        mask = strip.unfold(0, num_keys, 1).index_select(0, starts)
        if window is not None:
            columns = torch.arange(num_keys, device=self._device)
            distances = columns - upload(positions.reshape(-1, 1), self._device)
            mask.masked_fill_(distances.abs() >= window, -math.inf)
        return mask.view(len(ends), 1, -1, num_keys)


def _spans(
    num_queries: np.ndarray, num_keys: np.ndarray, most_keys: int, most_waste: int
) -> Iterator[slice]:
    """Cut sorted sequences into groups, which gather and pad no more than the limits."""
    start = total = 0
    queries = num_queries.tolist()
    for end, length in enumerate(num_keys.tolist()):
        waste = (length * (end - start) - total) * queries[start]
        is_full = length * (end - start + 1) > most_keys or waste > most_waste
        if end > start and (is_full or queries[end] != queries[start]):
            yield slice(start, end)
            start, total = end, 0
        total += length
    yield slice(start, len(queries))


def _attend(
    query: torch.Tensor,
    gathered: torch.Tensor,
    mask: torch.Tensor | None,
    scale: float | None,
    *,
    with_lse: bool,
) -> tuple[torch.Tensor, ...]:
    """[sequences, kv heads, rows, dim] and [sequences * keys, 2, kv heads, dim] -> like `query`."""
    keys, values = gathered.unflatten(0, (len(query), -1)).permute(2, 0, 3, 1, 4)
    if not with_lse:
        return (scaled_dot_product_attention(query, keys, values, mask, scale=scale),)
    # The same kernel, through the only operator that also returns the log-sum-exp.
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return tuple(flash(query, keys, values, attn_mask=mask, scale=scale))
