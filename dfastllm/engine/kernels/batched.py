"""Attention for a few similar sequences at a time, on their keys gathered into one tensor."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from dfastllm.engine.kernels.attention import AttentionMetadata, merge_by_weight, without_cudnn
from dfastllm.engine.models.hardware import upload

# On a CPU the gathered keys are still in the processor's cache when attention reads them, so
# gathering costs next to nothing.
_CPU_GROUP_BYTES, _ACCELERATOR_GROUP_BYTES = 2**22, 2**26
# What a call costs, in products of a query's number by a key's. Padding may waste as much.
_CPU_CALL_COST, _ACCELERATOR_CALL_COST = 2**19, 2**27


class _Group(NamedTuple):
    """Sequences with equally many queries, whose keys are padded to one length.

    All but `slots` and `mask` are views of buffers that every layer fills anew.
    """

    slots: torch.Tensor  # [sequences * keys]
    gathered: torch.Tensor  # what those slots hold
    query: torch.Tensor  # [sequences, kv heads, rows, dim]
    keys: torch.Tensor  # [sequences, kv heads, keys, dim]
    values: torch.Tensor
    mask: torch.Tensor | None  # [sequences, 1, rows or 1, keys]


class _Plan(NamedTuple):
    order: torch.Tensor  # sorts the query's vectors by group, token, shared head and kv head
    inverse: torch.Tensor
    rows: torch.Tensor  # takes them: [tokens * heads that share keys, kv heads, dim]
    groups: list[_Group]
    prefixes: list[tuple[torch.Tensor, torch.Tensor]]  # indices into `rows`, and slots


class BatchedAttention:
    """See `AttentionBackend`. It runs on any device and in any dtype.

    The heads that share keys become extra rows of the query, so that the keys are read once. On
    a CPU, so do all the sequences that share a prefix.
    """

    def __init__(self, metadata: AttentionMetadata, device: torch.device) -> None:
        self._metadata = metadata
        self._device = device
        self._plans: dict[tuple[object, ...], _Plan] = {}

    @without_cudnn
    def __call__(
        self, query: torch.Tensor, cache: torch.Tensor, scale: float | None, window: int | None
    ) -> torch.Tensor:
        """See `AttentionBackend`."""
        if (kind := (window, cache.shape)) not in self._plans:
            self._plans[kind] = self._plan(query, cache, window)
        order, inverse, rows, groups, prefixes = self._plans[kind]
        dim, results = query.shape[2], []
        torch.index_select(query.reshape(-1, dim), 0, order, out=rows.view(-1, dim))
        for group in groups:
            torch.index_select(cache, 0, group.slots, out=group.gathered)
            results.append(_attend(*group[2:], scale, with_lse=bool(prefixes)))
        output, *lse = map(torch.cat, zip(*results, strict=True))
        for members, slots in prefixes:
            keys, values = _keys_and_values(cache.index_select(0, slots), 1)
            own = rows.index_select(0, members).transpose(0, 1)[None]
            shared = _attend(own, keys, values, None, scale, with_lse=True)
            unshared = (each.index_select(0, members) for each in (output, *lse))
            output.index_copy_(0, members, merge_by_weight(*unshared, *shared))
        return output.view(-1, dim).index_select(0, inverse).view(query.shape)

    def _plan(self, query: torch.Tensor, cache: torch.Tensor, window: int | None) -> _Plan:
        metadata, device, is_cpu = self._metadata, self._device, self._device.type == "cpu"
        prefixes = metadata.shared_prefixes() if is_cpu and window is None else []
        skipped = metadata.prefix_lengths(prefixes)
        num_queries, num_keys = metadata.queries.lengths, metadata.key_lengths - skipped
        sequences = np.lexsort((num_keys, num_queries))
        most_keys = (_CPU_GROUP_BYTES if is_cpu else _ACCELERATOR_GROUP_BYTES) // cache[0].nbytes
        most_waste = (_CPU_CALL_COST if is_cpu else _ACCELERATOR_CALL_COST) // query[0].numel()
        spans = _spans(num_queries[sequences], num_keys[sequences], most_keys, most_waste)

        heads, sharing = cache.shape[2], query.shape[1] // cache.shape[2]
        tokens = metadata.tokens_of(sequences)
        vectors = np.arange(len(query) * heads * sharing).reshape(-1, heads, sharing)
        order, token_of_row = vectors[tokens].mT.ravel(), tokens.repeat(sharing)
        inverse = np.empty_like(order)
        inverse[order] = vectors.ravel()
        rows = query.new_empty(len(token_of_row), heads, query.shape[2])
        room = max(min(most_keys, len(num_keys) * num_keys.max()), num_keys.max())
        gathered = cache.new_empty(room, *cache.shape[1:])

        groups, start, key_starts = [], 0, metadata.key_starts + skipped
        last_keys = key_starts + num_keys - 1
        for members in (sequences[span] for span in spans):
            size, length = len(members), int(num_keys[members[-1]])
            own = slice(start, start := start + size * sharing * int(num_queries[members[0]]))
            # Padding repeats a sequence's last key.
            places = key_starts[members, None] + np.arange(length)
            np.minimum(places, last_keys[members, None], out=places)
            slots = upload(metadata.key_slots.take(places.ravel()), device)
            own_tokens, own_keys = token_of_row[own].reshape(size, -1), gathered[: size * length]
            ends = metadata.key_ends[own_tokens] - skipped[members, None]
            mask = self._mask(metadata.positions[own_tokens], ends, length, window, query.dtype)
            own_rows = rows[own].view(size, -1, *rows.shape[1:]).transpose(1, 2)
            groups.append(
                _Group(slots, own_keys, own_rows, *_keys_and_values(own_keys, size), mask)
            )

        shared, owner_of_row = [], metadata.queries.owner[token_of_row]
        for prefix in prefixes:
            members = np.flatnonzero(np.isin(owner_of_row, prefix.sequences))
            shared.append((upload(members, device), upload(prefix.slots, device)))
        return _Plan(upload(order, device), upload(inverse, device), rows, groups, shared)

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


def _keys_and_values(gathered: torch.Tensor, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """[sequences * keys, 2, kv heads, dim] -> two of [sequences, kv heads, keys, dim]."""
    keys, values = gathered.view(size, -1, *gathered.shape[1:]).permute(2, 0, 3, 1, 4).unbind()
    return keys, values


def _attend(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    mask: torch.Tensor | None,
    scale: float | None,
    *,
    with_lse: bool,
) -> list[torch.Tensor]:
    """Return [sequences * rows, kv heads, dim], and then the log-sum-exp if it is wanted."""
    if with_lse:  # the same kernel, through the only operator that returns it
        flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        results = flash(query, keys, values, attn_mask=mask, scale=scale)
    else:
        results = [scaled_dot_product_attention(query, keys, values, mask, scale=scale)]
    return [each.transpose(1, 2).flatten(0, 1) for each in results]
