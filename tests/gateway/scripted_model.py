"""A real causal checkpoint whose weights are a table: each token decides the next one.

Its template ends in a token that starts one of the scripts, so it can think and call tools.
"""

import json
from itertools import pairwise

import torch
from safetensors.torch import save_file

from tests.support.checkpoints import random_checkpoint

END, LONG = "<|endoftext|>", "=" * 1000
CALLS = [{"a": 1, "b": 2}, {"a": 3, "b": 4}]
_WRITTEN = [
    f"<tool_call>\n{json.dumps({'name': 'add', 'arguments': each})}\n</tool_call>" for each in CALLS
]
_SCRIPTS = [
    ["<|assistant|>", "Hello", " there", END],
    ["<think>", "Let me", " ponder", "</think>", "Hello"],
    ["<|act|>", "Adding", " those", *_WRITTEN, END],
    ["7", "It makes", " seven", END],
    [LONG, LONG],
]
_TEMPLATE = """\
{%- for tool in tools or [] %}{{ tool.function | tojson }}{% endfor %}
{%- for message in messages %}<|user|>{{ message.role }}:{{ message.reasoning_content }}
{{- message.content }}
{%- for call in message.tool_calls or [] %}<tool_call>
{{ call.function | tojson }}
</tool_call>{% endfor %}
{%- endfor %}
{%- if not add_generation_prompt or messages[-1].role == 'tool' %}
{%- elif enable_thinking %}<think>
{%- elif tools %}<|act|>
{%- else %}<|assistant|>{% endif %}"""


def scripted_checkpoint(folder, *, thinks_late=False):
    """Save it, and return it as a stock model. A token that is in no script ends the answer."""
    sizes = {"vocab_size": 128, "hidden_size": 128, "max_position_embeddings": 2048}
    names = {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]}
    model = random_checkpoint(folder, "qwen2", sizes | {"num_hidden_layers": 1}, names)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    added = tokenizer["added_tokens"]
    ids = tokenizer["model"]["vocab"] | {token["content"]: token["id"] for token in added}
    scripts = _SCRIPTS + [["<|assistant|>", "Well, ", "<think>"]] * thinks_late
    special = ("<think>", "</think>") * thinks_late  # only such tags count in mid-answer
    for text in dict.fromkeys(text for script in scripts for text in script if text not in ids):
        ids[text] = len(ids)
        added.append(added[-1] | {"id": ids[text], "content": text, "special": text in special})
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "chat_template.jinja").write_text(_TEMPLATE)

    following = {text: after for script in scripts for text, after in pairwise(script)}
    weights = model.state_dict()
    head = weights["lm_head.weight"].copy_(torch.rand(128, 128) / 4)
    head[ids[LONG]] = 0  # never among the alternatives
    for text, token in ids.items():
        head[ids[following.get(text, END)], token] = 3
    weights["model.embed_tokens.weight"].copy_(torch.eye(128))
    for name in ("self_attn.o_proj", "mlp.down_proj"):
        weights[f"model.layers.0.{name}.weight"].zero_()
    save_file({name: each.clone() for name, each in weights.items()}, folder / "model.safetensors")
    return model
