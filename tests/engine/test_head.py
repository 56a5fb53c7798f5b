"""The output head: float32 logits in every dtype, and only the rows of it that are needed."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from dfastllm import DFastLLMConfig, DFastLLMEngine
from dfastllm.engine.kernels import linear
from dfastllm.engine.kernels.comparison import fastest, random_tensor, row_errors
from tests.engine.test_encoders import MODERNBERT, REVIEWS, SENTIMENT
from tests.support.cores import core_on, run
from tests.support.tiny import LLADA, chat, greedy


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", linear.CPU_PRODUCTS)
def test_no_product_rounds_the_logits(name, dtype):
    hidden, weight = random_tensor("cpu", dtype, 11, 64), random_tensor("cpu", dtype, 1300, 64)
    logits = linear.CPU_PRODUCTS[name](hidden, weight)
    assert logits.dtype == torch.float32 and logits.is_contiguous()
    assert row_errors(logits, hidden.double() @ weight.double().T).max() < 1e-5


def test_a_quick_product_that_rounds_cannot_win():
    hidden = random_tensor("cpu", torch.bfloat16, 200, 200)
    ready = (hidden @ hidden.T).float()
    entrants = {"plain": lambda: lambda: linear.plain_product(hidden, hidden)}
    entrants["rounded"] = lambda: lambda: ready
    assert fastest(entrants, 2e-4) == "plain" and fastest(entrants, 0.05) == "rounded"


def test_in_bfloat16_different_labels_get_different_probabilities():
    labels = list("abcdefghijklmnopqrstuvwxyz0123456789")
    with DFastLLMEngine(DFastLLMConfig(model=LLADA, dtype="bfloat16", threads=1)) as engine:
        output = engine.generate(chat("copy 1"), greedy(one_of=labels, probabilities=True))
    assert len(set(output.outputs[0].probabilities.values())) == len(labels)


@pytest.fixture
def watched(engines):
    """A core on ModernBERT, and the rows and tokens of each product with its head."""
    shapes = []

    def product(hidden, weight):
        shapes.append((len(hidden), len(weight)))
        return linear.plain_product(hidden, weight)

    return core_on(replace(engines(MODERNBERT)._core.model, head_product=product)), shapes


def test_plain_labels_multiply_only_their_rows_and_get_the_same_shares(watched):
    (core, shapes), prompts = watched, REVIEWS[:4]
    plain = run(core, prompts, SENTIMENT)
    whole = run(core, prompts, SENTIMENT.replace(probabilities=True))
    assert shapes == [(4, 4), (4, core.model.vocab_size)]  # each label in two cases
    for few, every in zip(plain, whole, strict=True):
        [few], [every] = few.outputs, every.outputs
        assert few.text == every.text and 0 < every.label_mass < 1
        share = every.probabilities[few.text]
        assert np.exp(few.cumulative_logprob) == pytest.approx(share, abs=1e-4)


def test_labels_beside_text_and_other_labels_keep_their_answers(watched):
    core, shapes = watched
    prompts = [REVIEWS[0], "The capital of France is", "The sky is", REVIEWS[0]]
    biased = SENTIMENT.replace(logit_bias={core.model.tokenizer.encode(" positive")[0]: 20})
    params = [SENTIMENT, greedy(max_tokens=1, suffix="."), greedy(one_of=["blue", "loud"]), biased]
    texts = [output.outputs[0].text for output in run(core, prompts, params)]
    assert texts == ["negative", " Paris", "blue", "positive"]
    assert shapes == [(2, 7), (2, core.model.vocab_size)]
