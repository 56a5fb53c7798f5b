"""Real checkpoints from the hub."""

import json
import math
import shutil
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from dfastllm import ModelLoadError, ValidationError
from dfastllm.api.scores import ScoreParams, read_score
from dfastllm.engine.models.catalog import FAMILIES
from dfastllm.engine.models.checkpoint import Checkpoint
from dfastllm.engine.models.tokenizer import Tokenizer
from dfastllm.engine.weights.int8 import Int8Linear
from tests.support.cores import core_on, run
from tests.support.grammars import GRAMMARS, is_valid
from tests.support.memory import measure_loading
from tests.support.short_forms import long
from tests.support.tiny import chat, greedy

MODERNBERT = "answerdotai/ModernBERT-base"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
BERT = "google-bert/bert-base-uncased"
PROSE = (
    " Harbour towns wake early. By five the boats are back, and buyers walk along the quay with "
    "their hands in their pockets, pretending not to be interested. Prices depend on the weather "
    "of the week before, on the cost of fuel, and on whether a restaurant in the capital has put "
    "some unfashionable fish on its menu. Nobody writes anything down until the deal is done."
)


def test_modernbert_continues_a_list_and_fills_a_gap(engines):
    days, code = engines(MODERNBERT).generate_batch(
        ["The days of the week are Monday,", "def add(a, b):\n    return"],
        [greedy(max_tokens=12, mode="standard"), greedy(max_tokens=3, suffix="\n")],
    )
    assert days.outputs[0].text == " Tuesday, Wednesday, Thursday, Friday, Saturday and Sunday."
    assert code.outputs[0].text == " a + b"
    with pytest.raises(ValidationError, match="no chat template"):
        engines(MODERNBERT).generate(chat("hello"))


PROMPTS = {
    SMOL: [chat("What is the capital of France?"), chat("Write hello in Korean, with an emoji.")],
    GPT2: ["The quick brown fox", "In 1969, after a long journey, two astronauts"],
}


@pytest.mark.parametrize(
    ("name", "penalty"),
    [(SMOL, 1.3), long(SMOL, 1.0), long(GPT2, 1.0), long(GPT2, 1.3)],
)
def test_greedy_autoregression_equals_generate(engines, name, penalty):
    stock = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    for output in engines(name).generate_batch(PROMPTS[name], greedy(repetition_penalty=penalty)):
        prompt = output.prompt
        if not isinstance(prompt, str):
            prompt = tokenizer.apply_chat_template(
                prompt, add_generation_prompt=True, tokenize=False
            )
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        whole = stock.generate(ids, do_sample=False, max_new_tokens=16, repetition_penalty=penalty)
        expected = [t for t in whole[0, ids.shape[1] :].tolist() if t != tokenizer.eos_token_id]
        assert output.outputs[0].token_ids == expected
        assert output.outputs[0].text == tokenizer.decode(expected).rstrip("\ufffd")


def test_diffusion_settings_are_refused_by_an_autoregressive_model(engines):
    with pytest.raises(ValidationError, match="steps needs a diffusion model"):
        engines(SMOL).generate("a", greedy(steps=4))


@pytest.mark.parametrize("stride", [3, long(1)])
def test_smollm2_always_fits_its_grammar(engines, stride):
    grammars = GRAMMARS[::stride]
    params = [greedy(max_tokens=100, temperature=0.7, seed=1, **grammar) for grammar in grammars]
    outputs = engines(SMOL).generate_batch(["Answer:"] * len(params), params)
    for grammar, output in zip(grammars, outputs, strict=True):
        assert output.outputs[0].finish_reason == "stop", grammar
        assert is_valid(grammar, output.outputs[0].text), (grammar, output.outputs[0].text)


def test_labels_can_need_several_tokens_for_one_character(engines):
    labels = ["긍정 😀", "부정 😞"]
    assert (
        engines(SMOL).generate("Mood:", greedy(one_of=labels, max_tokens=20)).outputs[0].text
        in labels
    )


def test_a_labels_probability_is_not_split_among_its_spellings(engines):
    params = greedy(one_of=["Positive", "Negative"], max_parallel_tokens=1, logprobs=20)
    [choice] = engines(SMOL).generate("I loved it. Opinion:\n", params).outputs
    best, other = (math.exp(top.logprob) for top in choice.logprobs[0].top)
    assert (math.exp(choice.cumulative_logprob), 1 - other) == pytest.approx((best, best))


def test_there_can_be_thousands_of_labels(engines):
    labels = [f"code {number}" for number in range(15_000)]
    assert engines(SMOL).generate("Pick:", greedy(one_of=labels)).outputs[0].text in labels


def test_an_encoder_can_end_an_open_pattern_with_its_separator(engines):
    [choice] = (
        engines(MODERNBERT).generate("It is", greedy(regex=r" cold\.x*", max_tokens=3)).outputs
    )
    assert (choice.text, choice.finish_reason) == (" cold.", "stop")


@pytest.mark.parametrize("name", [SMOL, MODERNBERT, BERT])
def test_token_bytes_spell_what_the_tokenizer_decodes(name):
    tokenizer, stock = (
        Tokenizer(Checkpoint(name), FAMILIES["llada"]),
        AutoTokenizer.from_pretrained(name),
    )
    ids = tokenizer.encode("Unbelievable, naïve   code:\n\treturn 안녕 😀.")
    text = b"".join(tokenizer.token_bytes[token] for token in ids).decode()
    assert text.lstrip() == stock.decode(ids, skip_special_tokens=True)


def test_dreams_tokenizer_loads_without_its_remote_code(tmp_path):
    for name in ("vocab.json", "merges.txt"):
        shutil.copy(Checkpoint(GPT2).folder / name, tmp_path)
    config = {
        "tokenizer_class": "DreamTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_dream.DreamTokenizer", None]},
        "added_tokens_decoder": {"50257": {"content": "<|mask|>", "special": True}},
        "mask_token": "<|mask|>",
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    tokenizer = Tokenizer(Checkpoint(str(tmp_path)), FAMILIES["dream"])
    assert tokenizer.named("mask") == 50257
    # Qwen2's rules: digits one by one, and NFC.
    pieces = [tokenizer.token_bytes[token].decode() for token in tokenizer.encode("in 20 e\u0301")]
    assert pieces == ["in", " ", "2", "0", " é"]


def test_modernbert_chat_has_its_template_and_no_separators():
    tokenizer = Tokenizer(Checkpoint(MODERNBERT), FAMILIES["modernbert-chat"])
    ids, closing = tokenizer.encode_prompt(
        [{"role": "system", "content": "Be brief."}, *chat(" Hi ")]
    )
    expected = "[SYS]\nBe brief.\n[/SYS]\n\n[Question]\nHi\n[/Question]\n\n[Answer]\n"
    assert (ids, closing) == (tokenizer.encode(expected), [])


def test_a_revision_that_does_not_exist_is_named():
    with pytest.raises(ModelLoadError, match="Check the name and revision"):
        Checkpoint(GPT2, revision="no-such-branch")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("dtype", "bytes_each"), [("float32", 4), ("bfloat16", 2)])
def test_loading_adds_little_more_than_the_weights(dtype, bytes_each):
    added, _ = measure_loading(SMOL, {"dtype": dtype, "threads": 1})
    assert 1 <= added / bytes_each < 1.3


def score_prose(model):
    """Return its log-probability for each token, and the kind of layer that gave it."""
    [output] = run(core_on(model), ["Notes:"], ScoreParams(continuation=PROSE))
    score = read_score(output)
    return score.logprob / score.num_tokens, type(model.module.model.layers[0].mlp.up_proj)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_in_int8_smollm2_keeps_its_perplexity_and_takes_less_memory(engines):
    settings = {"dtype": "float32", "quantization": "int8", "threads": 1}
    added, (small, layer) = measure_loading(SMOL, settings, score_prose)
    exact, _ = score_prose(engines(SMOL)._core.model)
    assert layer is Int8Linear and math.exp(exact - small) < 1.02
    assert 0.4 <= added / 4 < 0.7
