"""An untaught choice on a model that follows no instructions: it is judged by its labels' words."""

from collections.abc import Sequence
from itertools import count

import numpy as np

from dfastllm.engine.decoding.spec import RequestSpec

_SIMILARITY_WEIGHT = 0.25


class WordScorer:
    """Turns the logits of all the labels' tokens into a logit for each label.

    Some words are likely behind any text. That prior is measured on *probes*: prompts in which each
    label's own words stand in for the text. So it depends on no row. A label scores by its own
    tokens, and a little by those that its probe makes likely.

    The first requests that need the probes run them, on the engine's thread.

    Attributes:
        token_ids: The tokens of all the labels, which are to be read.
        probes: A prompt for each label.
        most_tokens: The room that the largest of them takes.
    """

    def __init__(self, spellings: Sequence[Sequence[int]], probes: Sequence[RequestSpec]) -> None:
        self.token_ids = sorted({token for tokens in spellings for token in tokens})
        self.probes = probes
        self.most_tokens = max(probe.most_tokens for probe in probes)
        self._spellings = spellings
        self._probed: dict[int, np.ndarray] = {}
        self._turns = count()
        self._fitted: tuple[np.ndarray, np.ndarray] | None = None

    @property
    def is_ready(self) -> bool:
        """Whether every probe has run."""
        return self._fitted is not None

    def take_probes(self) -> list[int]:
        """Return the probes for a request to run: all for the first, and then one at a time.

        So many requests that arrive together repeat little work, and none relies on another.
        """
        if self.is_ready:
            return []
        missing = [number for number in range(len(self.probes)) if number not in self._probed]
        return [missing[turn % len(missing)]] if (turn := next(self._turns)) else missing

    def add_probe(self, number: int, logits: np.ndarray) -> None:
        """Take the logits that a probe gave for `token_ids`."""
        if self.is_ready:
            return
        self._probed.setdefault(number, logits)
        if len(self._probed) == len(self.probes):
            probed = _centred(np.array([self._probed.pop(n) for n in range(len(self.probes))]))
            prior = probed.mean(axis=0)
            own = np.array([np.isin(self.token_ids, each) for each in self._spellings], np.float32)
            self._fitted = prior, _unit(_unit(own) + _SIMILARITY_WEIGHT * _unit(probed - prior)).T

    def scores(self, logits: np.ndarray) -> np.ndarray:
        """Return [rows, labels], given [rows, `token_ids`]."""
        assert self._fitted is not None
        prior, weights = self._fitted
        return np.asarray((_centred(logits) - prior) @ weights)


def _centred(rows: np.ndarray) -> np.ndarray:
    return np.asarray(rows - rows.mean(axis=1, keepdims=True))


def _unit(rows: np.ndarray) -> np.ndarray:
    return np.asarray(rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-12))
