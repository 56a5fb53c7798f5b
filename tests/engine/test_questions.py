"""Typed questions in the engine: what is read, and how a request's parts run."""

import asyncio
from copy import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

from dfastllm import ChoiceQuestion, SamplingParams, ValidationError
from dfastllm.api.answers import decode_array
from dfastllm.engine.models.loader import FORMATS
from tests.support.cores import PLAIN, add, check_nothing_is_held, core_on, finish, run, step
from tests.support.tiny import RECORDED, chat, greedy

BERT, SMOL = "answerdotai/ModernBERT-base", "HuggingFaceTB/SmolLM2-135M-Instruct"
FEATURES = {"all": {"type": "features"}}
TOPIC = {"type": "choice", "choices": ["Weather", "FOOTBALL", "home_cooking"]}
TEXTS = ["It will rain all week.", "He scored twice in the final.", "Fry the onions [MASK]."]


def asking(**questions):
    return SamplingParams(questions=questions)


def choices(count):
    return {f"q{n}": {"type": "choice", "choices": ["a", "b", f"c{n}"]} for n in range(count)}


def numbers(output):
    """All that a request's answers say, by their names."""
    return {
        name: decode_array(answer.value["features"], "<f2").tolist()
        if name in FEATURES
        else list(answer.probabilities.values())
        for name, answer in output.outputs[0].answers.items()
    }


def assert_alike(actual, expected):
    for name, own in expected.items():
        assert actual[name] == pytest.approx(own, abs=5e-3, rel=2e-3)


@pytest.mark.parametrize(
    "name", ["tiny-llada", "tiny-dream", *RECORDED, "causal", "shifted", "bd3lm"]
)
def test_an_answer_depends_on_no_other_question_and_no_other_row(models, name):
    questions, texts = choices(2) | FEATURES, ["copy 12", "copy 1234 5", "add 7"]
    core = core_on(models(name))
    add(core, "copy 1", greedy(max_tokens=4))
    together = run(core, texts, asking(**questions))[:3]
    check_nothing_is_held(core)
    for question in questions.items():
        [alone] = run(core_on(models(name), **PLAIN), [chat(texts[1])], asking(**dict([question])))
        assert_alike(numbers(together[1]), numbers(alone))
    assert numbers(together[0])["all"] != numbers(together[1])["all"]


def test_an_encoders_features_are_the_stock_models(engines):
    stock = AutoModelForMaskedLM.from_pretrained(BERT).requires_grad_(False)
    text = f"Message: {TEXTS[0]}\nThis message is about [MASK]."
    ids = torch.tensor(AutoTokenizer.from_pretrained(BERT).encode(text))
    states = stock.model(ids[None]).last_hidden_state[0]
    words = torch.nn.functional.layer_norm(stock.get_input_embeddings()(ids), states.shape[1:])
    output = engines(BERT).generate(TEXTS[0], asking(**FEATURES))
    expected = torch.cat([states[-3], states.mean(0), words.mean(0)])
    assert_alike(numbers(output), {"all": expected.tolist()})


def test_a_chat_model_is_read_at_the_letters_of_its_options(engines):
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    stock = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).requires_grad_(False)
    words = "Is it wet?\nA: yes - rain\nB: no\nAnswer with the letter alone."
    ids = tokenizer.apply_chat_template(chat(f"{TEXTS[0]}\n\n{words}"), add_generation_prompt=True)
    logits = stock(torch.tensor([ids["input_ids"]])).logits[0, -1]
    yes, _ = logits[tokenizer.convert_tokens_to_ids(["A", "B"])].softmax(0).tolist()
    wet = {"type": "predicate", "instructions": "Is it wet?", "descriptions": {"true": "rain"}}
    answer = engines(SMOL).generate(TEXTS[0], asking(wet=wet)).outputs[0].answers["wet"]
    assert answer.probabilities["true"] == pytest.approx(yes, abs=1e-3)


def test_255_choices_take_one_prompt(small):
    many = {"type": "choice", "choices": list(range(255))}
    core = core_on(small(SMOL)._core.model, max_tokens_per_batch=4096, **PLAIN)
    [output] = run(core, ["Seven."], asking(number=many))
    assert len(set(numbers(output)["number"])) > 250 and core.stats().forward_passes == 1


def test_an_encoder_probes_its_labels_once_and_then_takes_one_pass(engines):
    core = core_on(engines(BERT)._core.model, max_tokens_per_batch=4096)
    params = asking(topic=TOPIC, **FEATURES)
    first = run(core, TEXTS, params)
    assert [each.outputs[0].answers["topic"].value for each in first] == TOPIC["choices"]
    before = core.stats().forward_passes
    [again] = run(core, TEXTS[:1], params)
    assert core.stats().forward_passes - before == again.metrics.forward_passes == 1
    assert_alike(numbers(again), numbers(first[0]))


def test_probes_that_an_aborted_request_took_are_run_by_the_next(engines):
    core = core_on(engines(BERT)._core.model, max_tokens_per_batch=4096)
    request = add(core, TEXTS[1], asking(topic=TOPIC))
    step(core)
    [update] = core.abort([request])
    assert update.outcome.aborted and update.outcome.outputs[0].answers is None
    assert run(core, TEXTS[:1], asking(topic=TOPIC))[0].outputs[0].text == '{"topic": "Weather"}'


@pytest.mark.parametrize("name", ["tiny-llada", "causal", "bd3lm"])
def test_parts_need_not_fit_together_and_survive_eviction(models, name):
    params = asking(**choices(12), **FEATURES)
    [expected] = run(core_on(models(name), **PLAIN), ["copy 1"], params)
    core = core_on(models(name), max_tokens_per_batch=256)
    request = add(core, "copy 1", params)
    for _ in range(3):
        step(core)
        [update] = core.evict([request])
        assert update.evicted
        core.add(request)
    assert_alike(numbers(finish(core)[-1].outcome), numbers(expected))
    check_nothing_is_held(core)


def test_rounds_go_on_where_the_device_works_by_itself(models):
    params, texts = asking(**choices(6), **FEATURES), ["copy 1", "copy 1234"]
    cores = [core_on(models("causal"), max_tokens_per_batch=256) for _ in range(2)]
    cores[1]._runner.executor.is_async = True
    for plain, overlapped in zip(*(run(core, texts, params) for core in cores), strict=True):
        assert_alike(numbers(overlapped), numbers(plain))
    check_nothing_is_held(cores[1])


def test_questions_share_the_texts_prefix(small):
    model, text = small(SMOL)._core.model, "It rained again today. " * 40
    cores = [core_on(model, max_tokens_per_batch=8192, **each) for each in ({}, PLAIN)]
    shared, plain = (run(core, [text], asking(**choices(4)))[0] for core in cores)
    assert_alike(numbers(shared), numbers(plain))
    assert cores[0].stats().tokens_fed < 0.4 * cores[1].stats().tokens_fed
    assert len(shared.prompt_token_ids) == pytest.approx(cores[0].stats().tokens_fed, abs=8)


def test_answers_stream_as_one_chunk(llada):
    async def chunks():
        return [chunk async for chunk in llada.generate_stream("copy 1", asking(**choices(2)))]

    [chunk] = asyncio.run(chunks())
    assert chunk.text == llada.generate("copy 1", asking(**choices(2))).outputs[0].text


@pytest.mark.parametrize(
    ("name", "question", "reason"),
    [
        (BERT, {"type": "score", "levels": ["low", "high"]}, "follows no instructions: teach"),
        (BERT, {"type": "choice", "choices": ["a_b", "A-B"]}, "just as it reads"),
        ("google-bert/bert-base-uncased", {"type": "choice", "choices": ["a", "😀"]}, "😀"),
        ("tiny-llada", {"type": "choice", "choices": list(range(255))}, "tokens to name"),
        ("tiny-llada", {"type": "predicate", "instructions": "a" * 9000}, "too long"),
    ],
)
def test_a_question_that_the_model_cannot_answer_is_named(engines, small, name, question, reason):
    engine = engines(name) if name.startswith("tiny") else small(name)
    with pytest.raises(ValidationError, match=f"question 'bad'.*{reason}"):
        engine.generate("a", asking(bad=question))


def test_no_question_is_blamed_for_a_checkpoint_that_lacks_its_block_length(engines):
    with pytest.raises(ValidationError, match=r"^questions need the block length.*add block_size"):
        engines("tiny-bd3lm").generate("a", asking(**FEATURES))


def test_a_spelt_mask_is_text(engines):
    model = engines(BERT)._core.model
    output = engines(BERT).generate(TEXTS[2], asking(**FEATURES))
    assert model.mask_id not in output.prompt_token_ids
    assert np.isfinite(numbers(output)["all"]).all()


def features_of(core, **fields):
    [output] = run(core, ["copy 12"], asking(all={"type": "features", **fields}))
    return output.outputs[0].answers["all"].value


def test_spans_can_be_taught_after_labels_on_one_engine(models):
    core = core_on(models("tiny-llada"))
    has_pieces = ["pieces" in features_of(core, pieces=each) for each in (False, True, False)]
    assert has_pieces == [False, True, False]


def test_a_changed_copy_of_a_question_is_asked_as_it_now_stands(models):
    core, first = core_on(models("tiny-llada")), ChoiceQuestion(choices=["a", "b"])
    for question in (first, first.model_copy(update={"choices": ["c", "d"]})):
        [output] = run(core, ["copy 12"], asking(q=question))
        assert list(output.outputs[0].answers["q"].probabilities) == question.choices


def test_a_head_goes_by_how_the_weights_are_held_and_not_by_the_option(models):
    kept_packed = replace(models("tiny-llada"), weight_format=FORMATS["fp8"])  # as a GPU may
    assert features_of(core_on(kept_packed))["quantization"] == "fp8"


def test_under_another_chat_template_it_is_another_model_to_a_head(models):
    model = models("tiny-llada")
    other = replace(model, tokenizer=copy(model.tokenizer))
    other.tokenizer.chat_template = "Be brief. " + model.tokenizer.chat_template
    own, changed = (features_of(core_on(each))["fingerprint"] for each in (model, other))
    assert own != changed
