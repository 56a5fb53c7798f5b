"""The three forms of a prompt: text, chat messages and token ids."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from dfastllm.errors import ValidationError
from dfastllm.validation import check_text, invalid

Prompt: TypeAlias = str | Sequence[int] | Sequence[Mapping[str, Any]]
CleanPrompt: TypeAlias = str | list[int] | list[dict[str, str]]
Span: TypeAlias = tuple[int, int]  # the start and end of a part of a text

_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool", "function", "ipython")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "ai", "bot", "model"), "assistant"),
    "developer": "system",
    "observation": "tool",
}
_SHAREGPT_KEYS = {"from": "role", "value": "content"}


def is_chat(value: Any) -> bool:
    """Return whether a value has the shape of messages, OpenAI's or ShareGPT's."""
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, Mapping) and any(
        first.keys() >= set(keys) for keys in (_SHAREGPT_KEYS, _SHAREGPT_KEYS.values())
    )


def clean_prompt(prompt: Any) -> CleanPrompt:
    """Validate a prompt, and reduce each message to a role and one string."""
    if isinstance(prompt, str):
        return check_text("prompt", prompt)
    if isinstance(prompt, list | tuple) and prompt:
        if all(type(item) is int and 0 <= item < 2**31 for item in prompt):
            return list(prompt)
        if all(isinstance(item, Mapping) for item in prompt):
            return [_clean_message(message) for message in prompt]
    raise invalid("prompt", prompt, "must be text, a list of chat messages or a list of token ids")


def _clean_message(message: Mapping[str, Any]) -> dict[str, str]:
    if "role" not in message:
        message = {_SHAREGPT_KEYS.get(key, key): value for key, value in message.items()}
    for key, value in message.items():
        if key not in ("role", "content", "name") and value:
            raise ValidationError(
                f"messages cannot carry {key!r}, only role, content and name", field="messages"
            )
    content = message.get("content")
    if isinstance(content, list | tuple):
        content = "".join(_part_text(part) for part in content)
    fields = {"role": message.get("role"), "content": content}
    if message.get("name"):
        fields["name"] = message["name"]
    clean = {}
    for key, value in fields.items():
        if not isinstance(value, str):
            raise invalid("messages", message, f"must each have text as their {key}")
        clean[key] = check_text("messages", value)
    if (role := _ROLES.get(clean["role"].strip().lower())) is None:
        raise invalid(
            "messages", clean["role"], "must each have the role system, user, assistant or tool"
        )
    return clean | {"role": role}


def _part_text(part: Any) -> str:
    text = part.get("text") if isinstance(part, Mapping) and part.get("type") == "text" else None
    if not isinstance(text, str):
        raise invalid("messages", part, 'can only hold parts like {"type": "text", "text": "..."}')
    return text
