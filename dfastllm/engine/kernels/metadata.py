"""What attention needs to know of a pass."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch

from dfastllm.engine.ragged import Ragged, ranges

# A shorter prefix costs less to read for each sequence than to merge.
_WORTH_SHARING_KEYS = 64
# What a token is to a model with self-conditioning: text that is stored; or in the open block, with
# no signal yet, with the signal in its slot, or given by the request.
CAUSAL_ROLE, UNCONDITIONED_ROLE, CONDITIONED_ROLE, GIVEN_ROLE = range(4)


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
