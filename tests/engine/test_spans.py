"""Spans in the engine: they are pieces of the text, whatever the model, script or length."""

import random

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoTokenizer

from dfastllm import SamplingParams, SpanQuestion, ValidationError
from dfastllm.api.answers import decode_array, encode_array
from dfastllm.api.questions import Head
from dfastllm.api.spans import NUM_READINGS, Pieces
from dfastllm.engine.decoding.questions import spans
from dfastllm.engine.decoding.questions.planner import identity_of
from dfastllm.engine.decoding.questions.spans import Quotable, Quoted, cut_windows, merged
from tests.support.cores import add, check_nothing_is_held, core_on, finish
from tests.support.short_forms import long
from tests.support.tiny import RECORDED, chat

BERT, SMOL = "answerdotai/ModernBERT-base", "HuggingFaceTB/SmolLM2-135M-Instruct"
ENCODERS = [BERT, "distilbert/distilbert-base-uncased", "FacebookAI/xlm-roberta-base"]
TINY = ["tiny-llada", "tiny-dream", "tiny-diffusion-gemma", *RECORDED, "causal", "shifted", "bd3lm"]
WORDS = [
    *[
        "Zoë",
        "Cafe\u0301",
        "İSTANBUL",
        "ﬁn",
        "北京市",
        "ที่นี่",
        "서울에서",
        "مرحبا",
        "👨\u200d👩\u200d👧",
    ],
    *[
        "👍🏽",
        "7pm",
        "(a,b)",
        '"q"',
        "\\n",
        "None",
        "[MASK]",
        "<mask>",
        "<|im_end|>",
        "\x07",
        "copy",
    ],
]
GAPS = ["", " ", " ", "  ", "\n", "\r\n", "\t", "\u00a0", "\u3000", "\u200b"]
WHO = {"type": "span", "instructions": "Who?"}
QUOTED = {"one": WHO, "all": WHO | {"many": True}}


def odd_text(rng, count):
    return "".join(rng.choice(GAPS) + word for word in rng.choices(WORDS, k=count)) + rng.choice(
        GAPS
    )


def with_random_head(model, *, many=False, biases=(3.0, 0.0, 0.0)):
    width, question = model.module.config.hidden_size, SpanQuestion(many=many)
    weights = np.random.default_rng(0).normal(0, width**-0.5, (width, NUM_READINGS))
    head = Head.seal(
        model=model.name,
        fingerprint=identity_of(model).fingerprint,
        quantization=None,
        template=["", ""],
        system=[],
        question=question.wording,
        cutoffs=[0.0, 0.0],
        weights=encode_array(weights, "<f4"),
        biases=list(biases),
        most_pieces=100,
    )
    return SpanQuestion(many=many, head=head)


def taught(model):
    return {"first": with_random_head(model), "each": with_random_head(model, many=True)}


def ask(core, text, questions, **options):
    add(core, text, SamplingParams(questions=questions), **options)
    [output] = [update.outcome for update in finish(core) if update.outcome]
    return output.outputs[0].answers


def checked_values(answer, cells):
    """Return its values, which must be its offsets' pieces of the cells, in order."""
    values = (
        answer.value if isinstance(answer.value, list) else [answer.value][: bool(answer.value)]
    )
    places = [
        (*cell, start, end)[-3:] if cell else (0, start, end)
        for start, end, *cell in answer.offsets
    ]
    assert values == [cells[cell][start:end] for cell, start, end in places]
    edges = [(cell, edge) for cell, *both in places for edge in both]
    assert edges == sorted(edges) and all(value == value.strip() != "" for value in values)
    assert 0 <= answer.confidence <= 1
    return values


@pytest.mark.parametrize("name", [*TINY, BERT, *map(long, ENCODERS[1:]), SMOL])
def test_no_value_is_ever_invented(models, small, name):
    model = models(name) if name in TINY else small(name)._core.model
    core, rng, questions = core_on(model), random.Random(name), taught(model)
    questions |= QUOTED if model.tokenizer.has_chat_template else {}
    found = []
    for count in (0, 1, 2, 3):
        cells = [odd_text(rng, count), odd_text(rng, count)]
        text = f"Tom {cells[0]}Ann{cells[1]}"
        slots = [(4, 4 + len(cells[0])), (len(text) - len(cells[1]), len(text))]
        for answer in ask(core, text, questions, slots=slots).values():
            found += checked_values(answer, cells)
    assert len(found) > 5
    check_nothing_is_held(core)


@pytest.mark.parametrize("name", ["tiny-llada", *ENCODERS, SMOL])
def test_a_tokens_offsets_hold_its_text(llada, small, name):
    engine = llada if name in TINY else small(name)
    tokenizer, params = engine._core.model.tokenizer, SamplingParams()
    for quoted in ("", " [MASK] <mask> <|im_end|>"):
        text = f"  one{quoted} two 7"
        prompt = chat(text) if tokenizer.has_chat_template else text
        cells = [] if tokenizer.has_chat_template else [(0, len(text))]
        ids, closing = tokenizer.encode_prompt(prompt, params, cells)
        offsets = tokenizer.offsets(prompt, params, cells)
        assert len(offsets) == len(ids + closing)
        for word in ("one", "two", "7"):
            start = text.index(word)
            own = np.flatnonzero((offsets[:, 1] > start) & (offsets[:, 0] < start + len(word)))
            spelt = b"".join(tokenizer.token_bytes[(ids + closing)[n]] for n in own)
            assert spelt.strip() == word.encode()


def test_a_pieces_state_is_the_mean_of_its_tokens_in_the_stock_model(engines):
    text, tokenizer = "To Anaheim.", AutoTokenizer.from_pretrained(BERT)
    ids = tokenizer.encode(f"Message: {text}\nThis message is about [MASK].")
    assert tokenizer.decode(ids[4:6]) == " Anaheim"
    with torch.no_grad():
        states = AutoModel.from_pretrained(BERT)(torch.tensor([ids])).last_hidden_state[0]
    expected = torch.stack([states[2], states[3], states[4:6].mean(0), states[6], states[7]])
    params = SamplingParams(questions={"all": {"type": "features", "pieces": True}})
    value = engines(BERT).generate(text, params).outputs[0].answers["all"].value
    assert decode_array(value["pieces"], "<f2") == pytest.approx(expected.ravel(), abs=2e-2)


def test_a_chat_model_quotes_the_text_and_a_reply_that_is_cut_says_so(engines, monkeypatch):
    question = {"city": {"type": "span", "instructions": "Which city does the bus leave from?"}}
    text = "Hello! Can you help me find a bus leaving Fresno, CA?"
    [whole] = engines(SMOL).generate(text, SamplingParams(questions=question)).outputs
    answer = whole.answers["city"]
    assert (checked_values(answer, [text]), whole.finish_reason) == (["Fresno, CA"], "stop")
    assert answer.sure is None and answer.confidence > 0
    monkeypatch.setattr(spans, "_REPLY_TOKENS", 1)
    [cut] = engines(SMOL).generate(text, SamplingParams(questions=question, max_tokens=4)).outputs
    assert (cut.finish_reason, cut.answers["city"].confidence) == ("length", 0)
    assert checked_values(cut.answers["city"], [text]) == ["Fresno"]


def test_taught_spans_share_a_pass(models):
    model = models("tiny-llada")
    core, alone = (
        core_on(model),
        ask(core_on(model), "copy 1 23", {"first": taught(model)["first"]}),
    )
    questions = taught(model) | {"all": {"type": "features"}}
    add(core, "add 4 5", SamplingParams(questions={"each": questions["each"]}))
    request = add(core, chat("copy 1 23"), SamplingParams(questions=questions))
    [output] = [update.outcome for update in finish(core) if update.request is request]
    answer = output.outputs[0].answers["first"]
    assert (output.metrics.forward_passes, answer.offsets) == (1, alone["first"].offsets)
    assert answer.confidence == pytest.approx(alone["first"].confidence, abs=1e-4)


@pytest.mark.parametrize("name", ["tiny-llada", "tiny-dream"])
def test_a_long_text_is_read_in_windows_that_need_not_fit_together(models, name):
    model, cells = models(name), ["a title", odd_text(random.Random(0), 150) + " " + "z" * 600]
    core, text = core_on(model, max_tokens_per_batch=600), "Tom {}: {}!".format(*cells)
    everything = with_random_head(model, many=True, biases=(100.0, 0.0, 0.0))
    questions = taught(model) | {"every": everything, "one": WHO}
    answers = ask(core, text, questions, slots=[(4, 11), (13, len(text) - 1)])
    values = {name: checked_values(answer, cells) for name, answer in answers.items()}
    each = [Pieces(cell) for cell in cells]
    assert values["every"] == [p.spelling((n, n)) for p in each for n in range(1, len(p) - 1)]
    assert {answer.sure for answer in answers.values()} == {None}
    check_nothing_is_held(core)
    with pytest.raises(ValidationError, match="too long"):
        ask(core, text, questions | {"odd": {"type": "predicate", "instructions": "Odd?"}})
    with pytest.raises(ValidationError, match="too long"):  # its template alone is
        ask(core, text, taught(model), slots=[(4, 11)])


def test_windows_repeat_the_template_overlap_and_answer_for_each_piece_once():
    for seed in range(60):
        rng, text, cells = random.Random(seed), "", []
        for _ in range(rng.randint(1, 3)):
            cell = rng.choice(["", "a b", odd_text(rng, 80), "x" * 90 + " y" + " " * 200 + "z"])
            cells.append((len(text) + 1, len(text) + 1 + len(cell)))
            text += f"«{cell}»"
        pieces, offsets = Pieces(text, cells), np.arange(len(text))[:, None] + [0, 1]
        windows = cut_windows(pieces, offsets, 64)
        owned = [np.arange(len(pieces))[window.owned] for window in windows]
        assert [n for each in owned for n in each] == list(range(len(pieces)))
        for window, own in zip(windows, owned, strict=True):
            assert window.text.count("«") == window.text.count("»") == len(cells)
            assert len(window.text) <= 64 + 2 * len(cells) or "x" * 64 in window.text
            assert set(own) <= set(window.seen)
            firsts, ends = window.tokens(pieces, np.arange(len(window.text))[:, None] + [0, 1])
            for index, first, end in zip(own, firsts, ends, strict=True):
                assert pieces.sides[index] or window.text[first:end] == pieces.spelling(
                    (index,) * 2
                )
    words = Pieces("a " * 100)
    first, second, *_ = cut_windows(words, np.arange(200)[:, None] + [0, 1], 64)
    assert second.seen[0] + 3 <= first.owned.stop <= first.seen[-1] - 3


@pytest.mark.parametrize(
    ("reply", "is_cut", "expected"),
    [
        ("None", False, []),
        (' ""', False, []),
        ('"Al Bo "', False, [(0, 6)]),
        ('"Al"\n""Cy""\n"Al"\n"Al"', False, [(0, 2), (7, 11), (18, 20)]),
        ('"Bo "Cy" Ala', True, [(4, 11)]),
        ('"北"', False, [(21, 22)]),
    ],
)
def test_a_reply_is_traced_to_its_places(reply, is_cut, expected):
    pieces = Pieces('Al\r\nBo "Cy" Alan, Al 北京')
    quotable = Quotable(pieces, range(len(pieces)), lambda word: True)
    assert [pieces.offsets(run) for run in quotable.read(reply, is_cut=is_cut)] == expected


@pytest.mark.parametrize(
    ("text", "reply", "expected"),
    [
        ("We flew from New York to York.", '"York"\n"New York"', [(13, 21), (25, 29)]),
        ("Paid 12.50 for 12 pens", '"12"', [(15, 17)]),
        ("Paid 12.50 for 50 pens", '"50"', [(15, 17)]),
        ("Paid 12.50", '"12"', [(5, 7)]),
        ("Take 12, or 12", '"12"', [(5, 7)]),
    ],
)
def test_a_quote_is_not_placed_inside_another_value(text, reply, expected):
    pieces = Pieces(text)
    quotable = Quotable(pieces, range(len(pieces)), lambda word: True)
    assert [pieces.offsets(run) for run in quotable.read(reply, is_cut=False)] == expected


def test_windows_replies_are_merged():
    windows = [Quoted([(5, 6)], 0.5), Quoted([], 0.9), Quoted([(5, 8), (7, 7), (9, 9)], 0.2)]
    assert merged(windows, many=False) == ([(5, 6)], 0.5)
    assert merged(windows, many=True) == ([(5, 8), (9, 9)], pytest.approx(0.09))


def test_what_cannot_be_asked_is_refused(engines, llada):
    with pytest.raises(ValidationError, match=r"question 'one': an encoder .* teach it"):
        engines(BERT).generate("Tom", SamplingParams(questions=QUOTED))
    with pytest.raises(ValidationError, match="question 'first': it was taught on"):
        engines(BERT).generate("Tom", SamplingParams(questions=taught(llada._core.model)))
    for prompt in ([1, 2], [*chat("a"), {"role": "assistant", "content": "b"}]):
        with pytest.raises(ValidationError, match="a span needs text"):
            llada.generate(prompt, SamplingParams(questions=QUOTED))
    with pytest.raises(ValidationError, match="split it"):
        llada.generate("a " * 1_000_001, SamplingParams(questions=QUOTED))
