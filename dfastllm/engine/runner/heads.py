"""The heads: what a pass makes of the hidden states that it reads, on the device."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch.nn.functional import layer_norm

from dfastllm.engine.models.hardware import upload
from dfastllm.engine.models.model import Model
from dfastllm.engine.runner.forward_batch import Candidates, FeatureBatch, HeadName, Sampled
from dfastllm.engine.runner.sampler import Sampler

_NOT_PROJECTED = np.zeros((0, 0), np.float32)


class Head(Protocol):
    """One way to read hidden states. `inputs.py` packs its `batch`."""

    def launch(self, hidden: torch.Tensor, batch: Any) -> Callable[[], Sampled]:
        """Start on [rows, hidden], and return a function that waits for a result for each row."""


class CandidateHead:
    """See `Head`. It multiplies only the candidates' rows of the vocabulary, and draws no token."""

    def __init__(self, model: Model) -> None:
        self._model = model

    def launch(self, hidden: torch.Tensor, batch: Candidates) -> Callable[[], Sampled]:
        """See `Head`. A row's values are logits, which only its other values can be set against."""
        distinct, columns = np.unique(batch.token_ids, return_inverse=True)
        cells = upload(batch.lists.owner * len(distinct) + columns, hidden.device)
        logits = self._model.logits(hidden, distinct).reshape(-1)[cells]

        def wait() -> Sampled:
            own = logits.cpu().numpy()
            sampled = Sampled.certain(np.zeros(len(hidden), np.int64))
            sampled.logprobs[batch.lists.owner[~np.isfinite(own)]] = np.nan
            return sampled._replace(values=batch.by_row(np.stack([own, own], axis=1)))

        return wait


class Features(NamedTuple):
    """The `FeatureHead`'s values for a row. `candidates` are as the `CandidateHead` gives them.

    `projected` has a line for each token if the row has a `Projection`, and is otherwise empty.
    """

    candidates: np.ndarray
    features: np.ndarray
    projected: np.ndarray


class FeatureHead:
    """See `Head`. It gives what taught heads read, so a change here must raise `HEAD_VERSION`.

    That is the state at the answer, the mean of the text's states, and the mean of its tokens'
    normalised embeddings.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._candidates = CandidateHead(model)

    def launch(self, hidden: torch.Tensor, batch: FeatureBatch) -> Callable[[], Sampled]:
        """See `Head`. The rows are followed by the states of all their texts."""
        texts, (_, width), count = batch.texts, hidden.shape, len(batch.texts.lengths)
        owners, lengths = upload(texts.owner, hidden.device), upload(texts.lengths, hidden.device)
        at_answers, states = hidden[:count], hidden[count:].float()
        embeddings = layer_norm(self._model.embeddings(batch.token_ids).float(), (width,))
        means = [
            states.new_zeros(count, width).index_add_(0, owners, each) / lengths[:, None]
            for each in (states, embeddings)
        ]
        features = torch.cat([at_answers.float(), *means], dim=1)
        wait_for_projected, wait_for_logits = _project(states, batch), None
        if len(batch.candidates.token_ids):
            wait_for_logits = self._candidates.launch(at_answers, batch.candidates)

        def wait() -> Sampled:
            sampled = Sampled.certain(np.zeros(count, np.int64))
            sampled.values[:] = batch.candidates.by_row(np.zeros((0, 2)))
            sampled = wait_for_logits() if wait_for_logits else sampled
            each = map(Features, sampled.values, features.cpu().numpy(), wait_for_projected())
            return sampled._replace(values=np.fromiter(each, object, count))

        return wait


def _project(states: torch.Tensor, batch: FeatureBatch) -> Callable[[], list[np.ndarray]]:
    """Start one product for each distinct projection, on the tokens of the rows that have it."""
    launched = []
    for projection in dict.fromkeys(filter(None, batch.projections)):
        is_own = np.array([each is projection for each in batch.projections])
        own = states[upload(np.flatnonzero(is_own[batch.texts.owner]), states.device)]
        product = own @ upload(projection.weights, states.device)
        launched.append(
            (is_own, torch.cat([product, own], 1) if projection.keeps_states else product)
        )

    def wait() -> list[np.ndarray]:
        of_row: dict[int, np.ndarray] = {}
        for is_own, product in launched:
            parts = np.split(product.cpu().numpy(), batch.texts.lengths[is_own].cumsum()[:-1])
            of_row |= zip(np.flatnonzero(is_own).tolist(), parts, strict=True)
        return [of_row.get(row, _NOT_PROJECTED) for row in range(len(batch.projections))]

    return wait


def num_features(model: Model) -> int:
    """Return how many features a text has."""
    return 3 * int(model.module.config.hidden_size)


def heads_of(model: Model, signals: torch.Tensor | None) -> dict[HeadName, Head]:
    """Return a model's heads. `signals` is the memory for any self-conditioning."""
    return {
        HeadName.CANDIDATES: CandidateHead(model),
        HeadName.FEATURES: FeatureHead(model),
        HeadName.VOCABULARY: Sampler(model, signals=signals),
    }
