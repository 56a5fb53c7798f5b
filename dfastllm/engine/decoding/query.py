"""What a choice asks of the sampler, and what it gets back."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dfastllm.engine.decoding.config import DecodingConfig
from dfastllm.params import SamplingParams

LOWEST_LOGPROB = -9999.0  # stands for minus infinity, which JSON cannot hold


class Penalties(NamedTuple):
    """The tokens seen so far, and how often the answer (not the prompt) holds each."""

    token_ids: np.ndarray
    counts: np.ndarray


@dataclass(slots=True)
class Query:
    """A candidate is wanted for each of `offsets`.

    Attributes:
        offsets: Places in the answer, in order.
        params: Temperature, filters, penalties and logprobs.
        decoding: How confidence is measured.
        step_key: Seeds this pass's draws.
        penalties: None if the request has none.
        allowed: The tokens that a grammar allows at the first offset, as bool [vocab].
        guards_start: The first offset is the answer's start, where no stop token may stand.
    """

    offsets: list[int]
    params: SamplingParams
    decoding: DecodingConfig
    step_key: int
    penalties: Penalties | None
    allowed: np.ndarray | None
    guards_start: bool


@dataclass(slots=True)
class Candidates:
    """A query's answer, with one entry for each offset.

    Attributes:
        token_ids: The sampled tokens.
        logprobs: Their log-probabilities; NaN where the logits were broken.
        confidence: Their probabilities, as the commit rules measure them.
        scores: What ranks them for committing.
        top: [offsets, 2, k]: the likeliest tokens and their log-probabilities.
    """

    token_ids: list[int]
    logprobs: list[float]
    confidence: list[float]
    scores: list[float]
    top: np.ndarray


class Answer(NamedTuple):
    """A query with its candidates."""

    query: Query
    candidates: Candidates

    def repeated_for(self, query: Query) -> "Answer | None":
        """Answer a later query with these candidates, if they cover its offsets."""
        row_of = {offset: row for row, offset in enumerate(self.query.offsets)}
        if not row_of.keys() >= set(query.offsets):
            return None
        rows, old = [row_of[offset] for offset in query.offsets], self.candidates
        token_ids = [old.token_ids[row] for row in rows]
        logprobs, confidence, scores = (
            [column[row] for row in rows] for column in (old.logprobs, old.confidence, old.scores)
        )
        return Answer(query, Candidates(token_ids, logprobs, confidence, scores, old.top[rows]))
