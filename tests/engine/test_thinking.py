"""Thoughts, on a model that is told what to write."""

import json
from dataclasses import replace

import pytest

from dfastllm import SamplingParams, ValidationError
from dfastllm.api.progress import Commit, StepRecord
from dfastllm.engine.migrate import resumed_params
from dfastllm_producer.openai.answers import response_body
from dfastllm_producer.openai.schemas import CHAT_URL
from dfastllm_producer.openai.tokens import PromptTokens
from tests.support.checkpoints import random_checkpoint
from tests.support.cores import add, core_on, finish, streamed
from tests.support.tiny import chat, greedy
from tests.support.tool_models import say

ON = {"chat_template_kwargs": {"enable_thinking": True}}


@pytest.fixture(scope="module")
def thinker(engines, tmp_path_factory):
    """A causal model with Qwen's tags, and a template that opens a thought as Nemotron's does."""
    folder = tmp_path_factory.mktemp("thinking") / "thinker"
    random_checkpoint(
        folder, "qwen2", {}, {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]}
    )
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    plain = tokenizer["added_tokens"][-1] | {"special": False}
    tokenizer["added_tokens"] += [
        plain | {"id": 105 + n, "content": t} for n, t in enumerate(["<think>", "</think>"])
    ]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "chat_template.jinja").write_text(
        "{{ messages[0].content }}:{{ '<think>\\n' if enable_thinking }}"
    )
    return engines(str(folder))._core.model


@pytest.mark.parametrize(
    ("fields", "script", "reasoning", "text"),
    [
        (ON, "so 4\n</think>\n\nfour", "so 4\n", "four"),
        ({}, "<think>\nso</think>\n\nfour", "so", "four"),
        ({}, "<think>\n\n</think>\n\nfour", None, "four"),
        ({}, "a <think> tag", None, "a <think> tag"),
        (ON | {"stop": "o"}, "so</think>four", "so", "f"),
        (ON, "never done", "never done", ""),
        (ON | {"regex": "[0-9]+"}, "so 4</think>44", "so 4", "44"),
        (ON | {"one_of": ["4", "5"]}, "not 5</think>4", "not 5", "4"),
    ],
)
def test_a_thought_goes_to_reasoning(thinker, monkeypatch, fields, script, reasoning, text):
    say(monkeypatch, thinker, script)
    request = add(
        core := core_on(thinker), chat("2+2"), greedy(max_tokens=32, **fields), stream=True
    )
    updates, chunks = streamed(core)
    [choice] = updates[-1].outcome.outputs
    assert (choice.reasoning, choice.text, choice.finish_reason) == (reasoning, text, "stop")
    assert (chunks[-1].reasoning or None, chunks[-1].text) == (reasoning, text)
    assert (
        response_body(CHAT_URL, "a", "m", PromptTokens(1), [choice])["choices"][0]["message"].get(
            "reasoning"
        )
        == reasoning
    )

    request.restore([record for update in updates[:3] for record in update.records])
    say(
        monkeypatch,
        thinker,
        "".join(thinker.tokenizer.spell(t).decode() for t in thinker.tokenizer.encode(script)[3:]),
    )
    core.add(request)
    _, later = streamed(core)
    assert chunks[2].reasoning + "".join(chunk.new_reasoning for chunk in later) == (
        reasoning or ""
    )


def test_a_plain_prompt_and_a_stream_that_0_1_began_keep_their_tags_as_text(thinker, monkeypatch):
    say(monkeypatch, thinker, "<think>a</think>b")
    add(core := core_on(thinker), "2+2", greedy())
    assert finish(core)[-1].outcome.outputs[0].text == "<think>a</think>b"
    say(monkeypatch, thinker, "a</think>b")
    request = core.input_processor.prepare("old", chat("2+2"), greedy())
    request.restore([StepRecord(0, (Commit(0, 105, 0),), "<think>", (105,))])
    core.add(request)
    assert finish(core)[-1].outcome.outputs[0].text == "<think>a</think>b"


def test_diffusion_gemmas_thought_loses_its_header(models):
    core = core_on(models("tiny-diffusion-gemma"))
    request = core.input_processor.prepare("a", chat("a"), greedy(**ON))
    tokens = core.model.tokenizer.encode("<|channel>thought\nso 4<channel|>abcdefg<turn|>")
    assert core.model.tokenizer.find("<|think|>") in request.spec.canvas.prompt_ids
    request.restore([StepRecord(0, tuple(Commit(*each, 0) for each in enumerate(tokens)), "", ())])
    [choice] = request.output().outputs
    assert (choice.reasoning, choice.text, choice.finish_reason) == ("so 4", "abcdefg", "stop")


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ("text", {"enable_thinking": True}, "needs chat messages"),
        (chat("a"), {"enable_thinkin": True}, "no variable 'enable_thinkin'"),
        (chat("a"), {"chat_template": "other"}, "no variable 'chat_template'"),
        (chat("a"), {"messages": []}, "no variable 'messages'"),
    ],
)
def test_a_variable_that_would_do_nothing_is_refused(thinker, prompt, options, cause):
    with pytest.raises(ValidationError, match=cause):
        add(core_on(thinker), prompt, greedy(chat_template_kwargs=options))


@pytest.mark.parametrize("fields", [{}, {"temperature": 1.0}])
def test_labels_behind_a_thought_resume_without_the_checkpoints_own_sampling(thinker, fields):
    model = replace(thinker, sampling_defaults={"temperature": 0.6, "top_k": 2})
    params = SamplingParams(one_of=["4", "5"], max_tokens=12, seed=1, **ON, **fields)
    add(core := core_on(model), chat("2+2"), params)
    *earlier, last = finish(core)
    log = [record for update in earlier[:2] for record in update.records]
    request = core.input_processor.prepare("test", chat("2+2"), resumed_params(params, log))
    request.restore(log)
    core.add(request)
    assert finish(core)[-1].outcome.outputs[0].token_ids == last.outcome.outputs[0].token_ids
