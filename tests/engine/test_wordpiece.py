"""A tokenizer that loses spaces, and lacks signs."""

import pytest

from dfastllm import ValidationError
from dfastllm.api.progress import StepRecord
from dfastllm.api.scores import ScoreParams
from dfastllm.engine.decoding.text.detokenizer import Respacer
from tests.engine.test_forms import write
from tests.support.cores import add, core_on, finish, streamed
from tests.support.tiny import greedy

BERT = "google-bert/bert-base-uncased"
PRICE = "The price is 3.50. Yes, the price is"
TOKYO = "Tokyo is written 東京. I repeat, Tokyo is written"
USUAL = [
    "it costs $3.50, or 1,250 yen (about 5%) at 14:35",
    "on may 5, 2020. 50 came: 1, 2, 3",
    "in 2020年5月 at 東京。日本 and here",
    "don't mail o'brien@example.com; see www.bbc.org/news",
    'a well-known "old saying" on the dogs\' bowls',
]
UNUSUAL = ["item 3. 50 came", "a - b and c++ and at&t", "node.js or 'this' one", "東京 日本"]


@pytest.fixture
def bert(engines):
    return engines(BERT)


@pytest.mark.parametrize(
    ("prompt", "text"), [*(("", text) for text in USUAL), *((t.upper(), t) for t in UNUSUAL)]
)
def test_signs_are_set_as_in_the_prompt_or_else_as_usual(bert, prompt, text):
    tokenizer = bert._core.model.tokenizer
    tokens = [tokenizer.token_bytes[token] for token in tokenizer.encode(text)]
    assert b"".join(Respacer(prompt).spell_all("", tokens)).decode() == f" {text}"


@pytest.mark.parametrize(("prompt", "count", "text"), [(PRICE, 3, "3.50"), (TOKYO, 2, "東京")])
def test_an_answer_its_stream_and_a_blank_have_that_spacing(bert, prompt, count, text):
    core = core_on(bert._core.model)
    add(core, prompt, greedy(max_tokens=count, suffix=".", logprobs=0), stream=True)
    updates, chunks = streamed(core)
    [choice] = updates[-1].outcome.outputs
    assert choice.text == chunks[-1].text == "".join(e.token for e in choice.logprobs) == f" {text}"
    [filled] = bert.generate(prompt, greedy(form=f"[[a: {count}]].")).outputs
    assert (filled.blanks["a"].text, filled.finish_reason) == (text, "stop")


def test_a_blank_goes_on_from_its_log_with_that_spacing(bert):
    core = core_on(bert._core.model)
    request = core.input_processor.prepare("a", "Hi.", greedy(form="At [[a]]."))
    choice, log = write(request.spec, core.model.tokenizer.encode("3.50 at 14:35. next"))
    request.restore(log)
    assert request.output().outputs[0].text == choice.output().text == "At 3.50 at 14:35."


@pytest.mark.parametrize("shown", [" 3.50", " 3. 50"])
def test_a_resumed_answer_keeps_the_spacing_that_it_has_shown(bert, shown):
    core = core_on(bert._core.model)
    request = add(core, PRICE, greedy(max_tokens=3, suffix="."))
    commits = tuple(c for update in finish(core) for each in update.records for c in each.commits)
    tokens = tuple(commit.token_id for commit in sorted(commits))
    request.restore([StepRecord(0, commits, shown, tokens)])
    assert request.output().outputs[0].text == shown


def test_a_sign_that_the_vocabulary_lacks_is_not_scored(bert):
    with pytest.raises(ValidationError, match="no token that fits '😡'") as caught:
        bert.score("I loved it", [" yes", " so 😡"])
    assert caught.value.field == "continuations"
    assert len(bert.score("I loved it 😀", [" Café", " [UNK]"])) == 2


@pytest.mark.parametrize(
    ("text", "scored"),
    [("ing", "##ing"), (" ing", "ing"), ("ING Outside", "##ing outside"), ("ing.", "##ing .")],
)
def test_a_continuation_may_go_on_inside_a_word(bert, text, scored):
    asked = ScoreParams(continuation=text)
    spec = bert._core.input_processor.prepare("a", "The children are play", asked).spec
    assert spec.score[0] == [spec.model.tokenizer.find(token) for token in scored.split()]
