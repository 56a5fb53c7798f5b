"""What a device is given for one pass, and what it gives back: plain arrays, and no request."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from dfastllm.api.params import SamplingParams
from dfastllm.engine.decoding.config import DecodingConfig
from dfastllm.engine.kernels.attention import AttentionMetadata
from dfastllm.engine.ragged import Ragged, ranges

_GREEDY_BELOW = 1e-5
_SMALLEST_TOP_P = 1e-30  # a smaller one could round to 0 in float32, which keeps no token
BY_CONFIDENCE, BY_ENTROPY, BY_MARGIN = range(3)
_SCORES = {"entropy": BY_ENTROPY, "topk_margin": BY_MARGIN}

SAMPLING_SETTINGS = np.dtype(
    [
        ("temperature", np.float32),  # 0 is greedy
        ("top_p", np.float32),  # infinite if it is off
        ("min_p", np.float32),
        ("top_k", np.int64),  # 0 if it is off
        ("num_top", np.int8),  # how many alternatives are returned
        ("score", np.int8),  # what ranks the positions
        ("tempered", bool),
        ("nucleus_first", bool),
    ],
    align=True,
)


def sampling_settings(params: SamplingParams, decoding: DecodingConfig) -> tuple[float, ...]:
    """Return a request's item of `SAMPLING_SETTINGS`."""
    return (
        params.temperature if params.temperature >= _GREEDY_BELOW else 0,
        max(params.top_p, _SMALLEST_TOP_P) if params.top_p < 1 else math.inf,
        params.min_p,
        max(0, params.top_k),
        params.logprobs or 0,
        _SCORES.get(decoding.order, BY_CONFIDENCE),
        decoding.tempered,
        decoding.defaults.nucleus_first,
    )


class Penalties(NamedTuple):
    """Tokens whose logits are lowered. The rows of one sequence share its entries.

    Attributes:
        starts: For each row, its first entry.
        counts: For each row, its number of entries.
        token_ids: For each entry, the token.
        factors: For each entry, the repetition penalty.
        costs: For each entry, what the presence and frequency penalties subtract.
    """

    starts: np.ndarray
    counts: np.ndarray
    token_ids: np.ndarray
    factors: np.ndarray
    costs: np.ndarray


class HeadName(IntEnum):
    """What reads a hidden state: a few rows of the vocabulary, all of it, or a text's features."""

    CANDIDATES = 0
    VOCABULARY = 1
    FEATURES = 2


class Candidates(NamedTuple):
    """For each row, a list of the tokens whose values are wanted."""

    lists: Ragged
    token_ids: np.ndarray

    def take(self, rows: np.ndarray) -> "Candidates":
        """Return those of some rows."""
        lengths = self.lists.lengths[rows]
        return Candidates(Ragged(lengths), self.token_ids[ranges(self.lists.starts[rows], lengths)])

    def by_row(self, values: np.ndarray) -> np.ndarray:
        """Return `Sampled.values`, given those of every candidate."""
        return np.fromiter(self.lists.split(values), object, len(self.lists.lengths))


@dataclass(frozen=True, eq=False)
class Projection:
    """What is wanted of each token's state: its product with [hidden, columns], and then itself."""

    weights: np.ndarray
    keeps_states: bool = False


class FeatureBatch(NamedTuple):
    """For each row, its whole text, and any tokens whose values are wanted as well.

    Attributes:
        texts: Which of the `HeadBatch.context` positions are whose.
        token_ids: The tokens at those positions.
        candidates: The tokens whose values are wanted.
        projections: For each row, if it has one.
    """

    texts: Ragged
    token_ids: np.ndarray
    candidates: Candidates
    projections: list[Projection | None]


class Renoising(NamedTuple):
    """For each row, the temperature of its step of uniform diffusion, or 0; and its slot."""

    temperatures: np.ndarray
    slots: np.ndarray


@dataclass(frozen=True, slots=True)
class SamplingBatch:
    """How to sample each of the rows that are read.

    Attributes:
        settings: [rows] of `SAMPLING_SETTINGS`.
        keys: [rows]. Each seeds its row's draw.
        bans_stops: [rows]. Whether no stop token may be drawn.
        constrained: The rows that are under a grammar, in order.
        allowed: [constrained, vocab]. The tokens that it allows there.
        penalties: None if no row has any.
        candidates: None if no row asks for any.
        renoising: None unless the model's noise is random tokens.
        biases: None if no row has a `logit_bias`. Each is a cost with the other sign.
    """

    settings: np.ndarray
    keys: np.ndarray
    bans_stops: np.ndarray
    constrained: np.ndarray
    allowed: np.ndarray
    penalties: Penalties | None
    candidates: Candidates | None = None
    renoising: Renoising | None = None
    biases: Penalties | None = None


class HeadBatch(NamedTuple):
    """A head's part of a pass.

    Attributes:
        name: The head.
        rows: Which of `read_rows` it gives a result for.
        batch: What it needs for them.
        context: More of `read_rows`, whose states it gets behind those.
    """

    name: HeadName
    rows: np.ndarray
    batch: SamplingBatch | Candidates | FeatureBatch
    context: range = range(0)


@dataclass(frozen=True, slots=True)
class ForwardBatch:
    """All the sequences of a pass, packed into one row of tokens.

    Attributes:
        token_ids: [tokens].
        slots: [tokens]. Where each one's keys and values are written.
        attention: Each token's position, and the keys that it sees.
        read_rows: [rows]. The tokens whose output goes to a head.
        heads: Those that read any of them.
    """

    token_ids: np.ndarray
    slots: np.ndarray
    attention: AttentionMetadata
    read_rows: np.ndarray
    heads: Sequence[HeadBatch]


class Sampled(NamedTuple):
    """What its head gave for each row that was read.

    Attributes:
        token_ids: The sampled tokens.
        logprobs: Their log-probabilities; NaN where the logits were broken.
        confidence: Their probabilities, as the commit rules measure them.
        scores: What ranks them for committing.
        top: [rows, 2, k]: the likeliest tokens and their log-probabilities.
        values: For each row, an array of its head's, or None. The vocabulary's is [candidates, 2]:
            their log-probabilities, without and with penalties.
        draws: The same as `token_ids`, but in a row that is renoised. There `token_ids` has the
            likeliest token, and `scores` the entropy.
    """

    token_ids: np.ndarray
    logprobs: np.ndarray
    confidence: np.ndarray
    scores: np.ndarray
    top: np.ndarray
    values: np.ndarray
    draws: np.ndarray

    @classmethod
    def certain(cls, token_ids: np.ndarray, num_top: int = 0) -> "Sampled":
        """Return a row for each of some tokens that have no rival."""
        count = len(token_ids)
        top, numbers = np.full((count, 2, num_top), -np.inf), np.ones((3, count))
        top[:, 0], top[:, 1, :1], numbers[0] = token_ids[:, None], 0, 0
        logprobs, confidence, scores = numbers
        values = np.empty(count, object)
        return cls(token_ids, logprobs, confidence, scores, top, values, token_ids.copy())

    @classmethod
    def merge(cls, parts: Sequence["Sampled"], places: Sequence[np.ndarray]) -> "Sampled":
        """Return the rows of several, each at its place. The places of a lone one are in order."""
        if len(parts) == 1:
            return parts[0]
        num_top = max((part.top.shape[2] for part in parts), default=0)
        whole = cls.certain(np.zeros(sum(map(len, places)), np.int64), num_top)
        for part, rows in zip(parts, places, strict=True):
            narrowed = whole._replace(top=whole.top[..., : part.top.shape[2]])
            for column, own in zip(narrowed, part, strict=True):
                column[rows] = own
        return whole

    def take(self, rows: np.ndarray | slice) -> "Sampled":
        """Return some of the rows."""
        return Sampled(*(column[rows] for column in self))
