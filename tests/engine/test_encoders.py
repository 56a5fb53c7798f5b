"""Real encoders from the hub, on the fused body."""

import csv
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer

from dfastllm import DFastLLMConfig, DFastLLMEngine, ValidationError
from dfastllm.engine.kernels.attention import UncachedAttention
from dfastllm.engine.kernels.fused_layers import FusedBody
from tests.engine.test_references import packed_logits
from tests.support.cores import core_on, run, tokens_of
from tests.support.short_forms import long
from tests.support.tiny import LLADA, chat, greedy

MODERNBERT = "answerdotai/ModernBERT-base"
BERT = "google-bert/bert-base-uncased"
ROBERTA = "FacebookAI/roberta-base"
DISTILBERT = "distilbert/distilbert-base-uncased"
XLM_R = "FacebookAI/xlm-roberta-base"
SENTIMENT = greedy(one_of=["positive", "negative"])
with (Path(__file__).parents[2] / "examples/reviews.csv").open() as file:
    REVIEWS = [f"Review: {row['review']}\nSentiment:" for row in csv.DictReader(file)]


def check_against_the_stock_model(model):
    stock, tokenizer = (
        each.from_pretrained(model.name) for each in (AutoModelForMaskedLM, AutoTokenizer)
    )
    assert isinstance(model.body, FusedBody) and model.skips_cache
    # The second is longer than ModernBERT's local window.
    sequences = [tokenizer(t).input_ids for t in ("Short.", " ".join(map(str, range(140))))]
    with torch.no_grad():
        expected = [stock(torch.tensor([ids])).logits[0] for ids in sequences]
    for is_transient in (False, True):
        actual = packed_logits(model, sequences, [None, None], is_transient=is_transient)
        torch.testing.assert_close(list(actual), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("name", [BERT, ROBERTA, DISTILBERT, XLM_R])
def test_a_small_packed_encoder_equals_the_stock_model(small, name):
    check_against_the_stock_model(small(name)._core.model)


@pytest.mark.parametrize("name", [MODERNBERT, *map(long, [BERT, ROBERTA, DISTILBERT, XLM_R])])
def test_a_packed_encoder_equals_the_stock_model(engines, name):
    check_against_the_stock_model(engines(name)._core.model)
    filled = engines(name).generate(
        "She opened the", greedy(max_tokens=1, suffix=" and walked in.")
    )
    assert filled.outputs[0].text == " door"


def test_labels_that_an_uncased_model_cannot_tell_apart_are_refused(engines):
    [choice] = engines(BERT).generate("Paris is in", greedy(one_of=["France", "Peru"])).outputs
    assert choice.text == "France"
    with pytest.raises(ValidationError, match="reads 'us' just as it reads 'US'"):
        engines(BERT).generate("Paris is in", greedy(one_of=["US", "us"]))


@pytest.mark.long
def test_xlm_r_labels_other_languages():
    cases = {
        "La capital de Francia es": "París",
        "Столица России —": "Москва",
        "Die Hauptstadt von Deutschland ist": "Berlin",
    }
    params = greedy(one_of=list(cases.values()), suffix=".")
    config = DFastLLMConfig(model=XLM_R, dtype="float32", threads=1)
    with DFastLLMEngine(config) as engine:  # not a shared one, since it holds over a gigabyte
        outputs = engine.generate_batch(list(cases), params)
    assert [output.outputs[0].text for output in outputs] == list(cases.values())


def test_keys_are_stored_only_if_a_later_pass_reads_them(llada):
    core, prompts = core_on(llada._core.model), [chat("copy 123"), chat("reverse 456")]
    for layer in (pool := core._runner.executor.pool):
        layer.fill_(torch.nan)
    uncached, cached = (greedy(mode="standard", cache=each) for each in ("none", "dual"))
    alone = run(core, prompts, uncached)
    assert all(layer.isnan().all() for layer in pool)
    assert tokens_of(run(core, prompts, [uncached, cached])) == tokens_of(alone)
    assert [output.outputs[0].text for output in alone] == ["123", "654"]


def test_uncached_attention_that_gives_other_numbers_is_not_used(monkeypatch, caplog):
    monkeypatch.setattr(UncachedAttention, "__call__", lambda _, qkv, *__: qkv[0])
    with DFastLLMEngine(DFastLLMConfig(model=LLADA, dtype="float32", threads=1)) as engine:
        assert engine.generate(chat("copy 123"), greedy(cache="none")).outputs[0].text == "123"
    assert "every pass stores its keys" in caplog.text
