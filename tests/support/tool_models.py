"""Tiny causal models that know tools in each syntax, and a way to tell one what to write."""

import json

import torch

from dfastllm.engine.models.model import Model
from tests.support.checkpoints import random_checkpoint
from tests.support.grammars import DIGIT, WORD, record

_TURNS = """
{%- macro quoted(v) %}{{ '<|"|>' ~ v ~ '<|"|>' if v is string else v | tojson }}{% endmacro %}
{%- for tool in tools or [] %}<|system|>{{ tool.function | tojson }}{% endfor %}
{%- for m in messages %}
{{- '<|assistant|>' if m.role == 'assistant' else '<|user|>' }}
{{- '=' if m.role == 'tool' }}{{ m.content }}
{%- for call in m.tool_calls or [] %}{% set f = call.function %}CALL{% endfor %}<|eot|>
{%- endfor %}{{ '<|assistant|>' if add_generation_prompt }}{{ '<think>' if enable_thinking }}"""
_HERMES = """<tool_call>
{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}
</tool_call>"""
_XML = """<tool_call>
<function={{ f.name }}>
{% for k, v in f.arguments | items %}<parameter={{ k }}>
{{ v }}
</parameter>
{% endfor %}</function>
</tool_call>"""
_GEMMA = """<|tool_call>call:{{ f.name }}{{ '{' }}
{%- for k, v in f.arguments | items %}{{ k }}:{{ quoted(v) }}{{ ',' if not loop.last }}{% endfor %}
{{- '}' }}<tool_call|>"""
# How a call is written, its tags that are tokens, and whether those are special.
SYNTAXES = {
    "hermes": (_HERMES, ["<tool_call>", "</tool_call>"], False),
    "spelt": (_HERMES, [], False),
    "special": (_HERMES, ["<tool_call>", "</tool_call>"], True),
    "xml": (_XML, ["<tool_call>", "</tool_call>"], False),
    "gemma": (_GEMMA, ["<|tool_call>", "<tool_call|>", '<|"|>'], True),
}


def function(name, **fields):
    return {"type": "function", "function": {"name": name, **fields}}


TOOLS = [function("add", parameters=record(a=DIGIT, note=WORD)), function("get-time")]


def template_for(syntax):
    return _TURNS.replace("CALL", SYNTAXES[syntax][0])


def tool_checkpoint(folder, syntax):
    stored = {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]}
    random_checkpoint(folder, "qwen2", {"max_position_embeddings": 1024}, stored)
    _, own, is_special = SYNTAXES[syntax]
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    like = tokenizer["added_tokens"][-1]
    kinds = dict.fromkeys(own, is_special) | {"<think>": False, "</think>": False}
    tokenizer["added_tokens"] += [
        like | {"id": 105 + number, "content": tag, "special": special}
        for number, (tag, special) in enumerate(kinds.items())
    ]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "chat_template.jinja").write_text(template_for(syntax))
    return folder


def say(monkeypatch, model, script):
    """Make a causal model write a script, or some tokens, wherever a grammar lets it."""
    tokens = model.tokenizer.encode(script) if isinstance(script, str) else list(script)

    def logits(_, hidden):
        one = torch.zeros(1, model.vocab_size)
        one[0, tokens.pop(0) if tokens else min(model.stop_ids)] = 30
        return one

    monkeypatch.setattr(Model, "logits", logits)
