"""`one_of`, and its probabilities."""

import math
from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from dfastllm import SamplingParams, ValidationError
from dfastllm.broker.wire import decode_progress, encode_progress
from tests.support.cores import (
    PLAIN,
    PREAMBLE,
    add,
    check_nothing_is_held,
    core_on,
    finish,
    params_for,
    run,
)
from tests.support.short_forms import all_pairs
from tests.support.tiny import TRAINED, chat, greedy

BERT, SMOL = "answerdotai/ModernBERT-base", "HuggingFaceTB/SmolLM2-135M-Instruct"
REVIEW = "Review: A tedious mess.\nSentiment:"
NESTED = ["12", "1234", "1243", "9", "12345"]


def test_with_defaults_and_plain_labels_it_equals_the_fill_mask_pipeline(engines):
    targets = ["Ġpositive", "Ġnegative", "ĠPositive", "ĠNegative"]
    expected = Counter()
    for each in pipeline("fill-mask", model=BERT)(f"{REVIEW} [MASK]", targets=targets):
        expected[each["token_str"].strip().lower()] += each["score"]
    mass = sum(expected.values())
    params = greedy(one_of=["positive", "negative"], probabilities=True, max_tokens=128)
    output = engines(BERT).generate(REVIEW, params)
    [choice] = output.outputs
    assert (choice.text, choice.finish_reason, output.metrics.forward_passes) == (
        "negative",
        "stop",
        1,
    )
    assert choice.label_mass == pytest.approx(mass, rel=1e-3)
    assert choice.probabilities == pytest.approx(
        {k: v / mass for k, v in expected.items()}, rel=1e-3
    )


@pytest.mark.parametrize("case", [str.upper, str.title])
def test_a_labels_case_changes_only_the_answers_spelling(engines, case):
    labels = ["positive", "negative"]

    def ask(one_of):
        output = engines(BERT).generate(REVIEW, greedy(one_of=one_of, probabilities=True))
        return output.outputs[0], output.metrics.forward_passes

    (plain, _), (cased, passes) = ask(labels), ask([*map(case, labels)])
    assert (cased.text, passes) == (case("negative"), 1)
    assert cased.label_mass == pytest.approx(plain.label_mass, rel=0.01)
    assert cased.probabilities == pytest.approx(
        {case(label): share for label, share in plain.probabilities.items()}, abs=0.01
    )


def test_names_may_be_in_lower_case(engines):
    params = greedy(one_of=["paris", "berlin", "rome"], suffix=".")
    prompts = [f"The capital of {each} is" for each in ("France", "Germany", "Italy")]
    outputs = engines(BERT).generate_batch(prompts, params)
    assert [output.outputs[0].text for output in outputs] == params.one_of


def test_the_start_of_a_word_counts_only_as_far_as_the_model_would_finish_it(engines):
    prompt, labels = "I would like", [" coffee", " topping"]  # " to", and then "pping"
    params = greedy(one_of=labels, probabilities=True)
    walked, scored = engines(SMOL).generate_batch([prompt] * 2, [greedy(one_of=labels), params])
    [to, topping] = engines(SMOL).score(prompt, [" to", " topping"])
    [choice] = scored.outputs
    assert walked.outputs[0].text == choice.text == " coffee" and to.logprob > -1
    share = choice.probabilities[" topping"] * choice.label_mass
    assert share == pytest.approx(math.exp(topping.logprob), rel=0.2)


def test_a_label_is_also_read_as_typed_where_the_model_writes_it_so(engines):
    prompt = "good: POSITIVE\nbad: NEGATIVE\nnice: POSITIVE\nawful: NEGATIVE\ngreat:"
    params = greedy(one_of=["POSITIVE", "NEGATIVE"], probabilities=True)
    [choice] = engines(SMOL).generate(prompt, params).outputs
    assert choice.text == "POSITIVE" and choice.label_mass > 0.5


@pytest.mark.parametrize("labels", [["A", "B"], ["IT", "Sales"], ["Apple", "apple"]])
def test_case_is_kept_where_it_carries_meaning(engines, labels):
    core = engines(BERT)._core
    [blank] = core.input_processor.prepare("a", REVIEW, greedy(one_of=labels)).spec.form.blanks
    [root] = blank.branches
    ways = [way.token for way in root.ways[: root.first_ways[1]]]
    assert ways == core.model.tokenizer.encode(f" {labels[0]}")


def test_spaces_in_the_labels_or_after_the_prompt_change_only_the_answers_spelling(engines):
    def ask(prompt, *labels):
        [choice] = engines(BERT).generate(prompt, greedy(one_of=labels, probabilities=True)).outputs
        return choice.text, choice.token_ids, list(choice.probabilities.values())

    text, *rest = ask(REVIEW, "positive", "negative")
    assert ask(f"{REVIEW} ", "positive", "negative") == (text, *rest)
    assert ask(REVIEW, " positive", " negative") == (f" {text}", *rest)


@pytest.mark.parametrize(
    ("prompt", "label", "spelling"),
    [
        ("Answer:", "yes", " yes"),
        ('He said "no."', "yes", " yes"),
        ("Answer:\n", " yes", "yes"),
        ('{"answer": "', "yes", "yes"),
        ("Answer: (", "A", "A"),
        ("答案：", "是", "是"),
        ("Hello", ",", ","),
        (chat("Well?"), " yes", "yes"),
        ("Say", "<|im_end|>", " <|im_end|>"),
    ],
)
def test_a_label_is_spelt_as_is_natural_behind_its_prompt(engines, prompt, label, spelling):
    core = engines(SMOL)._core
    [blank] = core.input_processor.prepare("a", prompt, greedy(one_of=[label])).spec.form.blanks
    [end] = blank.branches[0].children.values()
    assert b"".join(core.model.tokenizer.token_bytes[t] for t in end.tokens) == spelling.encode()


def test_probabilities_follow_the_documented_rule_on_a_stock_model(engines):
    prompt, labels = "She lives in", ["New York", "New York City", "New Delhi", "Paris"]
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).requires_grad_(False)

    def after(text, *words):
        probs = model(torch.tensor([tokenizer.encode(prompt + text)])).logits[0, -1].softmax(0)
        cases = [map(tokenizer.encode, (word, word.lower(), word.upper())) for word in words]
        return [sum(float(probs[ids]) for ids in each if len(ids) == 1) for each in cases]

    (new, paris), (york, delhi) = after("", " New", " Paris"), after(" New", " York", " Delhi")
    [city], share = after(" New York", " City"), new / (new + paris) / (york + delhi)
    expected = [
        share * york * (1 - city),
        share * york * city,
        share * delhi,
        paris / (new + paris),
    ]
    [choice] = engines(SMOL).generate(prompt, greedy(one_of=labels, probabilities=True)).outputs
    assert list(choice.probabilities.values()) == pytest.approx(expected, rel=1e-3)
    assert choice.label_mass == pytest.approx(new * (york + delhi) + paris, rel=1e-3)
    assert choice.text == max(choice.probabilities, key=choice.probabilities.get)


@pytest.mark.parametrize("name", TRAINED)
def test_labels_that_share_tokens_are_told_apart_whatever_max_tokens_is(engines, name):
    params = greedy(one_of=NESTED, max_tokens=1, block_length=TRAINED[name], logprobs=2)
    for answer in NESTED[1:3] + NESTED[4:]:
        walked, scored = engines(name).generate_batch(
            [chat(f"copy {answer}")] * 2, [params, params.replace(probabilities=True)]
        )
        [one], [every] = walked.outputs, scored.outputs
        assert one.text == every.text == answer and one.probabilities is None
        assert list(every.probabilities) == NESTED and every.probabilities[answer] > 0.9
        assert sum(every.probabilities.values()) == pytest.approx(1)
        assert one.cumulative_logprob == pytest.approx(every.cumulative_logprob, abs=1e-4)
        assert walked.metrics.forward_passes <= scored.metrics.forward_passes == 3


@pytest.mark.parametrize(
    ("name", "labels"),
    all_pairs(["causal", "bd3lm", "tiny-dream"], [NESTED, ["abc", "Abd", "ab", "xyz", "Q"]]),
)
def test_rows_that_decide_together_get_what_each_gets_alone(models, name, labels):
    plain = params_for(name, one_of=labels, ignore_eos=False, logprobs=2, seed=1)
    kinds = [plain, plain.replace(probabilities=True)]
    kinds += [each.replace(temperature=2, n=2) for each in kinds] + [params_for(name, max_tokens=3)]
    prompts, params = [[*PREAMBLE[: 60 + row], row] for row in range(15)], kinds * 3
    together = run(core := core_on(models(name)), prompts, params)
    check_nothing_is_held(core)
    for output, prompt, own in zip(together, prompts, params, strict=True):
        [alone] = run(core_on(models(name), **PLAIN), [prompt], own)
        for actual, expected in zip(output.outputs, alone.outputs, strict=True):
            assert actual.token_ids == expected.token_ids
            assert actual.cumulative_logprob == pytest.approx(expected.cumulative_logprob, abs=1e-3)
            assert (actual.probabilities or {}) == pytest.approx(
                expected.probabilities or {}, abs=1e-3
            )


def test_labels_that_were_changed_between_two_calls_are_read_anew(llada):
    params = greedy(one_of=["1", "2"])
    assert llada.generate_batch([chat("copy 3")], params)[0].outputs[0].text != "3"
    params.one_of.append("3")
    assert llada.generate_batch([chat("copy 3")], params)[0].outputs[0].text == "3"


def test_the_mass_counts_a_start_that_all_labels_share(engines):
    prompt, labels = "The capital of France is", list("12345")  # a space, and then a digit
    [choice] = engines(SMOL).generate(prompt, greedy(one_of=labels, probabilities=True)).outputs
    scores = engines(SMOL).score(prompt, [f" {label}" for label in labels])
    assert choice.label_mass == pytest.approx(sum(math.exp(s.logprob) for s in scores), rel=1e-3)


def test_only_the_chosen_branch_is_scored(llada):
    output = llada.generate(chat("copy 9"), greedy(one_of=NESTED))
    assert (output.outputs[0].text, output.metrics.forward_passes) == ("9", 1)


@pytest.mark.parametrize("probabilities", [False, True])
def test_sampled_labels_follow_their_probabilities_and_their_seed(llada, probabilities):
    params = SamplingParams(one_of=["1x", "2y", "3z"], n=128, seed=3, probabilities=probabilities)
    params = params.replace(temperature=1)
    first, again = (llada.generate(chat("shuffle 123"), params).outputs for _ in range(2))
    assert [choice.text for choice in first] == [choice.text for choice in again]
    for choice in {choice.text: choice for choice in first}.values():
        share = sum(other.text == choice.text for other in first) / 128
        assert share == pytest.approx(math.exp(choice.cumulative_logprob), abs=0.13)
    only_best = llada.generate(chat("shuffle 123"), params.replace(top_k=1)).outputs
    assert len({choice.text for choice in only_best}) == 1 < len({choice.text for choice in first})


def test_penalties_still_steer_a_label(llada):
    params = SamplingParams(one_of=["1", "x"], n=32, seed=0, temperature=1)
    plain, penalised = (
        {
            c.text
            for c in llada.generate(chat("copy 1"), params.replace(repetition_penalty=f)).outputs
        }
        for f in (1, 100)
    )
    assert plain == {"1"} and "x" in penalised


def test_a_label_that_is_typed_twice_counts_once(llada):
    params = greedy(one_of=["1", " 1", "2"], probabilities=True)
    shares = llada.generate(chat("copy 1"), params).outputs[0].probabilities
    assert shares["1"] > 0.99 and shares[" 1"] == 0


def test_labels_that_do_not_fit_the_context_are_refused(models):
    with pytest.raises(ValidationError, match="does not fit the model's context"):
        add(core_on(models("causal")), [5], greedy(one_of=["a" * 300, "b"]))


def test_a_label_feeds_no_more_than_its_canvas(models):
    core = core_on(models("recorded/modernbert-chat"))
    run(core, [[5] * 9], params_for("bert", one_of=["a", "b"], max_tokens=100, ignore_eos=False))
    assert core.stats().tokens_fed <= 9 + 3


def test_one_label_with_commas_is_a_requests_only_answer(llada):
    assert llada.generate("a", greedy(one_of=["x,y,z"])).outputs[0].text == "x,y,z"


@pytest.mark.parametrize("fields", [{"one_of": ["1234", "12345"]}, {"form": "[[x: 1234|12345]]"}])
def test_the_logprob_of_a_label_that_starts_another_counts_its_ending(llada, fields):
    params = SamplingParams(**fields, n=24, seed=0, temperature=50, logprobs=1)
    walked, scored = llada.generate_batch(
        [chat("copy 12345")] * 2, [params, params.replace(probabilities=True)]
    )
    first = scored.outputs[0]
    shares = first.probabilities or first.blanks["x"].probabilities
    assert shares["1234"] < 0.5
    for output in (walked, scored):
        [choice, *_] = (each for each in output.outputs if each.text == "1234")
        assert math.exp(choice.cumulative_logprob) == pytest.approx(shares["1234"], abs=1e-3)
        assert sum(each.logprob for each in choice.logprobs) == choice.cumulative_logprob


@pytest.mark.parametrize("place", ["Virginia", "Virginia Beach", "Colorado", "Colorado Springs"])
def test_text_behind_a_label_does_not_force_the_longer_one(engines, place):
    labels = ["Virginia", "Virginia Beach", "Colorado", "Colorado Springs"]
    fact, blank = f"Ann lives in {place}.", f"[[x: {'|'.join(labels)}]]"
    for prompt, fields in (
        (fact, {"form": f"Ann lives in {blank}."}),
        (fact, {"form": f"Ann lives in {blank}", "suffix": "."}),
        (f"{fact} Ann lives in", {"one_of": labels, "suffix": "."}),
    ):
        [choice] = engines(BERT).generate(prompt, greedy(**fields)).outputs
        assert choice.text.removeprefix("Ann lives in ").removesuffix(".") == place, fields


@pytest.mark.parametrize("name", ["causal", "bd3lm", "tiny-dream"])
@pytest.mark.parametrize("is_form", [False, True])
def test_the_answer_is_the_likeliest_whole_label_from_any_point_of_its_log(models, name, is_form):
    labels = ["10", "11", "12", "13", "140", "141", "20", "21", "22", "3", "34", "5"]
    fields = {"form": f"[[x: {'|'.join(labels)}]]"} if is_form else {"one_of": labels}
    params = params_for(name, **fields, ignore_eos=False, temperature=0)
    core, prompts = core_on(models(name)), [[*PREAMBLE[:9], row, row + 7] for row in range(12)]
    walked = run(core, prompts, params)
    scored = run(core, prompts, params.replace(probabilities=True))
    for output, [every] in zip(walked, (each.outputs for each in scored), strict=True):
        [one], shares = output.outputs, every.probabilities or every.blanks["x"].probabilities
        assert shares[one.text] == pytest.approx(max(shares.values()), abs=1e-3)
        assert math.exp(one.cumulative_logprob) == pytest.approx(shares[one.text], abs=1e-3)
    expected, prompt = max(
        zip(walked, prompts, strict=True), key=lambda pair: pair[0].metrics.forward_passes
    )
    request = add(core, prompt, params)
    log = [record for update in finish(core) for record in update.records]
    for cut in range(1, len(log)):
        request.restore(decode_progress(encode_progress(log[:cut])))
        core.add(request)
        output = finish(core)[-1].outcome
        assert output.outputs[0].text == expected.outputs[0].text
        assert output.metrics.forward_passes == len(log)


@pytest.mark.parametrize("bias", [-100, 100])
def test_a_bias_counts_in_the_search_for_the_likeliest_label(models, bias):
    model = models("causal")
    params = greedy(one_of=["10", "11", "20", "21"], logit_bias={model.tokenizer.find("1"): bias})
    [output] = run(core_on(model), [[5, 6]], params)
    assert (output.outputs[0].text, output.metrics.forward_passes) == (
        "11" if bias > 0 else "20",
        2,
    )
