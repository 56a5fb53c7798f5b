"""Attention for packed sequences: what describes a pass, the plain backends, and the stock hook.

Stock models call it by the name `IMPLEMENTATION`.
"""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface

from dfastllm.engine.kv.pool import KVPool
from dfastllm.engine.models.hardware import upload
from dfastllm.engine.ragged import Ragged, ranges

# A shorter prefix costs less to read for each sequence than to merge.
_WORTH_SHARING_KEYS = 64
# What a token is to a model with self-conditioning: text that is stored; or in the open block, with
# no signal yet, with the signal in its slot, or given by the request.
CAUSAL_ROLE, UNCONDITIONED_ROLE, CONDITIONED_ROLE, GIVEN_ROLE = range(4)

# Torch prefers cuDNN on some GPUs, and cuDNN makes and keeps a plan for every shape that it sees.
without_cudnn = sdpa_kernel(
    [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
)

IMPLEMENTATION = "dfastllm_packed"


class SharedPrefix(NamedTuple):
    """Slots that lead the keys of several sequences, and that all their queries see."""

    sequences: np.ndarray
    slots: np.ndarray


class Windowed(NamedTuple):
    """A pass as the layers with a sliding window see it, if they have slots of their own.

    Attributes:
        slots: [tokens]. Where they write.
        metadata: Its lists of keys, and so its positions, start where each sequence's window does.
    """

    slots: np.ndarray
    metadata: "AttentionMetadata"


@dataclass(frozen=True, slots=True)
class AttentionMetadata:
    """The queries and keys of packed sequences. A key's place in its list is its position.

    Attributes:
        queries: Which tokens are whose.
        positions: [tokens], never falling within a sequence. A window is measured from here.
        key_ends: [tokens], never falling within a sequence. A token sees the keys before this
            position, which describes full, causal and block-causal attention alike.
        key_lengths: [sequences].
        key_slots: Each sequence's slots, by position, one sequence after the other.
        true_positions: What the model is told, where that is not `positions`.
        roles: [tokens], for a model with self-conditioning.
        is_transient: Each sequence sees just what it feeds, and no later pass reads its keys.
        windowed: None if all layers use the same slots.
    """

    queries: Ragged
    positions: np.ndarray
    key_ends: np.ndarray
    key_lengths: np.ndarray
    key_slots: np.ndarray
    true_positions: np.ndarray | None = None
    roles: np.ndarray | None = None
    is_transient: bool = False
    windowed: Windowed | None = None

    @property
    def own_roles(self) -> np.ndarray:
        """`roles`, or else that all tokens are stored text."""
        return np.full_like(self.positions, CAUSAL_ROLE) if self.roles is None else self.roles

    @property
    def key_starts(self) -> np.ndarray:
        """Where each sequence's slots start in `key_slots`."""
        starts: np.ndarray = self.key_lengths.cumsum() - self.key_lengths
        return starts

    def shared_prefixes(self) -> list[SharedPrefix]:
        """Find the prefixes that are worth attending to once. No sequence is in two."""
        starts, stored = self.key_starts, self.positions[self.queries.starts]
        candidates = (stored >= _WORTH_SHARING_KEYS).nonzero()[0]
        marks = self.key_slots[starts[candidates] + _WORTH_SHARING_KEYS - 1]
        ordered = np.sort(marks)
        prefixes: list[SharedPrefix] = []
        for mark in set(ordered[1:][ordered[1:] == ordered[:-1]].tolist()):
            members = candidates[marks == mark]
            first, lengths = starts[members[0]], np.minimum(stored[members], stored[members[0]])
            is_same = (
                self.key_slots[ranges(starts[members], lengths)]
                == self.key_slots[ranges(np.full_like(lengths, first), lengths)]
            )
            common = Ragged(lengths).count_leading(is_same)
            # The length that saves the most reads, which may leave out those who share less.
            longest_first = np.sort(common)[::-1]
            length = longest_first[1 + (longest_first * np.arange(len(common)))[1:].argmax()]
            if length >= _WORTH_SHARING_KEYS:
                slots = self.key_slots[first : first + length]
                prefixes.append(SharedPrefix(members[common >= length], slots))
        return prefixes

    def tokens_of(self, sequences: np.ndarray) -> np.ndarray:
        """Return the indices of some sequences' tokens."""
        return ranges(self.queries.starts[sequences], self.queries.lengths[sequences])

    def prefix_lengths(self, prefixes: list[SharedPrefix]) -> np.ndarray:
        """Return how many of each sequence's keys are in one of some prefixes."""
        lengths = np.zeros_like(self.key_lengths)
        for prefix in prefixes:
            lengths[prefix.sequences] = len(prefix.slots)
        return lengths


class Attend(Protocol):
    """Attention for one pass, which every layer calls."""

    def __call__(
        self, query: torch.Tensor, cache: torch.Tensor, scale: float | None, window: int | None
    ) -> torch.Tensor:
        """Attend: [tokens, heads, dim] and a layer's [slots, 2, kv heads, dim] -> like `query`.

        `window` limits a token to the keys that are less than so far away. No slot is read but
        the sequence's own: any other may hold NaN.
        """


class AttentionBackend(Attend, Protocol):
    """An `Attend` that is built anew for each pass."""

    def __init__(self, metadata: AttentionMetadata, device: torch.device) -> None: ...


def merge_by_weight(
    output: torch.Tensor, lse: torch.Tensor, other: torch.Tensor, other_lse: torch.Tensor
) -> torch.Tensor:
    """Join attention over two sets of keys, given the log of each one's softmax denominator."""
    return output.lerp(other, (other_lse - lse).sigmoid().to(output.dtype)[..., None])


class PlainAttention:
    """See `AttentionBackend`. It takes a call for each sequence, on any device and in any dtype."""

    def __init__(self, metadata: AttentionMetadata, device: torch.device) -> None:
        self._lengths = metadata.queries.lengths.tolist()
        self._slots = upload(metadata.key_slots, device).split(metadata.key_lengths.tolist())
        self._positions = upload(metadata.positions, device)[:, None].split(self._lengths)
        self._key_ends = upload(metadata.key_ends, device)[:, None].split(self._lengths)

    @without_cudnn
    def __call__(
        self, query: torch.Tensor, cache: torch.Tensor, scale: float | None, window: int | None
    ) -> torch.Tensor:
        """See `AttentionBackend`."""
        outputs = []
        columns = query.split(self._lengths), self._slots, self._positions, self._key_ends
        for own, slots, positions, key_ends in zip(*columns, strict=True):
            key_positions = torch.arange(len(slots), device=query.device)
            is_seen = key_positions < key_ends
            if window is not None:
                is_seen &= (key_positions - positions).abs() < window
            keys, values = cache.index_select(0, slots).permute(1, 2, 0, 3)[:, None]
            output = scaled_dot_product_attention(
                own.transpose(0, 1)[None], keys, values, is_seen, scale=scale, enable_gqa=True
            )
            outputs.append(output[0].transpose(0, 1))
        return torch.cat(outputs)


class UncachedAttention:
    """Each sequence sees just what it feeds. It takes a call for each, so it is for a CPU."""

    def __init__(self, metadata: AttentionMetadata) -> None:
        self._lengths: list[int] = metadata.queries.lengths.tolist()
        self._bands: dict[int, torch.Tensor] = {}

    def __call__(self, qkv: list[torch.Tensor], scale: float, window: int | None) -> torch.Tensor:
        """Attend: three of [tokens, heads, dim] -> like the first."""
        sequences = (each.transpose(0, 1)[None].split(self._lengths, 2) for each in qkv)
        outputs = [
            scaled_dot_product_attention(
                query, key, value, self._mask(key.shape[2], window), scale=scale, enable_gqa=True
            ).transpose(1, 2)
            for query, key, value in zip(*sequences, strict=True)
        ]
        return torch.cat(outputs, 1)[0]

    def _mask(self, length: int, window: int | None) -> torch.Tensor | None:
        if window is None or length <= window:
            return None
        if window not in self._bands:
            square = torch.ones(max(self._lengths), max(self._lengths), dtype=torch.bool)
            self._bands[window] = square.triu_(1 - window).tril_(window - 1)
        return self._bands[window][:length, :length]


class PackedBatch(NamedTuple):
    """What all the layers of one pass share. `slots` takes each token's keys and values.

    If there is an `uncached` attention, a body may use it in place of the pool and the backend.
    """

    pool: KVPool
    slots: torch.Tensor
    backend: Attend
    roles: torch.Tensor
    uncached: UncachedAttention | None = None
    windowed: "PackedBatch | None" = None

    def for_window(self, window: int | None) -> "PackedBatch":
        """Return the batch whose slots and backend a layer with this window must use."""
        return self.windowed if window and self.windowed else self

    def signals(self) -> torch.Tensor:
        """Return what each token's slot holds for self-conditioning: [tokens, hidden]."""
        return self.pool[-1][(self.windowed or self).slots]

    def attend(
        self,
        layer: int,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scale: float | None,
        window: int | None,
    ) -> torch.Tensor:
        """Store, then attend: [tokens, heads, dim] -> the same."""
        cache, own = self.pool[layer], self.for_window(window)
        cache.index_copy_(0, own.slots, torch.stack([key, value], dim=1))
        return own.backend(query, cache, scale, window)


# Not an argument of the model, because a compiled graph can only be given tensors.
current_batch: ContextVar[PackedBatch] = ContextVar("current_batch")


@torch.library.custom_op("dfastllm::attend", mutates_args=())
def _attend_outside_graph(
    layer: int,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scale: float | None,
    window: int | None,
) -> torch.Tensor:
    """Attention as one opaque operation, which leaves out the rows that pad a compiled pass."""
    batch = current_batch.get()
    count = len(batch.slots)
    output = batch.attend(layer, query[:count], key[:count], value[:count], scale, window)
    return pad(output, (0, 0, 0, 0, 0, len(query) - count)).contiguous()


_attend_outside_graph.register_fake(lambda _, query, *__: query.new_empty(query.shape))


def _packed_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """[1, heads, tokens, dim] -> [1, tokens, heads, dim]."""
    attend = _attend_outside_graph if torch.compiler.is_compiling() else current_batch.get().attend
    query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
    return attend(module.layer_idx, query, key, value, scaling, sliding_window)[None], None


AttentionInterface.register(IMPLEMENTATION, _packed_attention)
