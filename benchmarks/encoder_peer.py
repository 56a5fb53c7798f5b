"""The usual way to label texts on a CPU: a sentence encoder, and logistic regression."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegressionCV
from transformers import AutoModel, AutoTokenizer

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def by_similarity(labels: Sequence[str], texts: Sequence[str]) -> list[str]:
    """Return the label whose words are nearest to each text."""
    names = _embed([label.replace("_", " ") for label in labels])
    return [labels[index] for index in (_embed(texts) @ names.T).argmax(1)]


def by_regression(examples: Sequence[str], known: Sequence[str], texts: Sequence[str]) -> list[str]:
    """Return each text's label. Cross-validation chooses the penalty, as it does for our heads."""
    regression = LogisticRegressionCV(
        Cs=[1, 10, 100, 1000],
        l1_ratios=[0],
        scoring="neg_log_loss",
        class_weight="balanced",
        max_iter=1000,
        use_legacy_attributes=False,
    )
    labels: list[str] = regression.fit(_embed(examples), known).predict(_embed(texts)).tolist()
    return labels


def _embed(texts: Sequence[str]) -> NDArray[np.float32]:
    return np.stack([_embedding(text) for text in texts])


@cache
def _embedding(text: str) -> Any:
    tokenizer, model = _encoder()
    with torch.inference_mode():
        [states] = model(**tokenizer(text, truncation=True, return_tensors="pt")).last_hidden_state
    return torch.nn.functional.normalize(states.mean(0), dim=0).numpy()


@cache
def _encoder() -> tuple[Any, Any]:
    return AutoTokenizer.from_pretrained(MINILM), AutoModel.from_pretrained(MINILM)
