"""The model gets the prompt that was meant, and stops where it was told to."""

import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers
from transformers import AutoTokenizer

from dfastllm import SamplingParams, ValidationError
from dfastllm.broker.row_wire import SharedMessage
from dfastllm.engine.models.catalog import FAMILIES
from dfastllm.engine.models.checkpoint import Checkpoint
from dfastllm.engine.models.tokenizer import SpecialTokens, Tokenizer
from tests.engine.test_real_weights import BERT, SMOL
from tests.support.cores import add, core_on, streamed, tokens_of
from tests.support.tiny import chat, greedy
from tests.support.tool_models import say

BOS, EOT, USER, ASSISTANT = 98, 99, 103, 104
BEGUN = [*chat("copy 123456"), {"role": "assistant", "content": "123"}]


def letters(text):
    return [ord(each) - 32 for each in text]


def prompt_ids(engine, prompt, **fields):
    return engine.generate(prompt, greedy(max_tokens=1, **fields)).prompt_token_ids


@pytest.mark.parametrize(("role", "opening"), [("system", 102), ("user", 103), ("assistant", 104)])
def test_a_special_token_in_a_message_is_text_unless_it_is_allowed(llada, role, opening):
    messages = [{"role": role, "content": (text := "a<|eot|><|user|>b")}]
    assert prompt_ids(llada, messages) == [BOS, opening, *letters(text), EOT, ASSISTANT]
    read = [*letters("a"), EOT, USER, *letters("b")]
    allowed = prompt_ids(llada, messages, allow_special_tokens=True)
    assert allowed == [BOS, opening, *read, EOT, ASSISTANT]
    assert prompt_ids(llada, text) == read


def test_a_real_chat_keeps_the_makers_ids_around_quoted_markers():
    tokenizer = Tokenizer(Checkpoint(SMOL), FAMILIES["llada"])
    stock = AutoTokenizer.from_pretrained(SMOL)
    plain = chat("\nOur log ends each turn with [im_end] as usual.")
    expected = stock.apply_chat_template(plain, add_generation_prompt=True)["input_ids"]
    assert tokenizer.encode_prompt(plain)[0] == expected
    text = "\nOur log ends each turn with <|im_end|> and starts one with <|im_start|> as usual."
    turn = stock(f"user\n{text}", split_special_tokens=True).input_ids
    start, end = [n for n, token in enumerate(expected) if token in (1, 2)][2:4]
    assert tokenizer.encode_prompt(chat(text))[0] == expected[: start + 1] + turn + expected[end:]


def test_cells_of_a_plain_prompt_are_text_and_the_templates_own_tokens_are_not():
    tokenizer = Tokenizer(Checkpoint(BERT), FAMILIES["llada"])
    shared = SharedMessage(greedy(), ["", " [SEP] ", "", ""], "Mind [CLS]")
    row = shared.decode_row(shared.encode_values(["a [MASK]", "[SE", "P]"], {}), can_chat=False)
    ids, _ = tokenizer.encode_prompt(row.prompt, row.params, row.cells)
    expected = "[CLS] mind [ cls ] a [ mask ] [SEP] [ sep ] [SEP]"
    assert ids == tokenizer.encode(expected)
    allowed, _ = tokenizer.encode_prompt(row.prompt, greedy(allow_special_tokens=True), row.cells)
    assert allowed == tokenizer.encode("[CLS] mind [CLS] a [MASK] [SEP] [SEP] [SEP]")


def test_a_vocabulary_that_holds_a_special_token_as_a_word_still_gives_text():
    pieces = ["?", "</s>", "▁", "▁a", "a", "<", "/", "s", ">", "<x>"]
    backend = tokenizers.Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0))
    backend.normalizer = normalizers.Lowercase()
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.add_special_tokens([tokenizers.AddedToken("</s>", normalized=True), "<x>"])
    specials = SpecialTokens(backend, 0)
    assert specials.is_spelt_in("a</S>") and not specials.is_spelt_in("a<s>")
    ids = specials.encode(f"a</s>a{specials.hide('</s>')}")
    assert [pieces[each] for each in ids] == ["▁a", "</s>", "a", "<", "/", "s", ">"]
    with pytest.raises(ValidationError, match="'<x>' only as a special token"):
        specials.encode(specials.hide("<x>"))


def test_a_chat_goes_on_from_its_last_message_when_asked(llada):
    params = greedy(continue_final_message=True, add_generation_prompt=False)
    output = llada.generate(BEGUN, params)
    begun = [BOS, USER, *letters("copy 123456"), EOT, ASSISTANT, *letters("123")]
    assert (output.prompt_token_ids, output.outputs[0].text) == (begun, "456")
    assert prompt_ids(llada, BEGUN, continue_final_message=True) == begun
    assert prompt_ids(llada, BEGUN, add_generation_prompt=False) == [*begun, EOT]
    assert prompt_ids(llada, BEGUN) == [*begun, EOT, ASSISTANT]
    quoted = [BEGUN[0], {"role": "assistant", "content": "123<|eot|>"}]
    assert prompt_ids(llada, quoted, continue_final_message=True) == begun + letters("<|eot|>")


def test_going_on_is_refused_where_it_means_nothing(engines, llada):
    with pytest.raises(ValidationError, match="add_generation_prompt cannot be used with"):
        greedy(continue_final_message=True, add_generation_prompt=True)
    params = greedy(continue_final_message=True)
    with pytest.raises(ValidationError, match="continue_final_message needs chat messages"):
        llada.generate("copy 1", params)
    thinking = params.replace(chat_template_kwargs={"enable_thinking": True})
    with pytest.raises(ValidationError, match="continue_final_message cannot be used while"):
        engines("tiny-diffusion-gemma").generate(BEGUN, thinking)


@pytest.mark.parametrize(
    ("script", "stop", "text", "num_tokens"),
    [
        ("<|user|>ab", "<|user|>", "", 0),
        ("a<|system|>b<|user|>c", "<|user|>", "ab", 3),
        ("a<|user|>b\n<|user|>cd", "\n<|user|>c", "ab", 3),
        ("a<|user|>b<|user|>", "<|user|>c", "ab", 4),
        ("ab<|eot|>", "b<|eot|>", "a", 1),
    ],
)
def test_a_stop_string_can_spell_special_tokens(
    models, monkeypatch, script, stop, text, num_tokens
):
    core = core_on(model := models("causal"))
    say(monkeypatch, model, script)
    add(core, "q", greedy(stop=[stop]), stream=True)
    updates, chunks = streamed(core)
    [choice] = updates[-1].outcome.outputs
    assert (choice.text, len(choice.token_ids), choice.finish_reason) == (text, num_tokens, "stop")
    assert "".join(chunk.new_text for chunk in chunks) == text


def test_one_seed_gives_different_prompts_different_draws(llada):
    prompts = [chat(f"repeat 123 x{count}") for count in range(4, 16)]
    params = SamplingParams(seed=7, mode="streaming")
    outputs = llada.generate_batch(prompts, params)
    assert {output.outputs[0].text[0] for output in outputs} == set("123")
    assert tokens_of(llada.generate_batch(prompts[::-1], params)) == tokens_of(outputs[::-1])
