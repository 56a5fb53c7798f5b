"""The three forms of a prompt: text, chat messages and token ids."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, is_dataclass
from typing import Any, TypeAlias

from dfastllm.api.validation import check_depth, check_text, invalid
from dfastllm.errors import ValidationError

Prompt: TypeAlias = str | Sequence[int] | Sequence[Mapping[str, Any]]
Message: TypeAlias = dict[str, Any]
CleanPrompt: TypeAlias = str | list[int] | list[Message]
Span: TypeAlias = tuple[int, int]  # the start and end of a part of a text

_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool", "function", "ipython")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "ai", "bot", "model"), "assistant"),
    "developer": "system",
    "observation": "tool",
}
_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_KEYS_OF_ROLE = {
    "assistant": ("tool_calls", "reasoning", "reasoning_content", "refusal"),
    "tool": ("tool_call_id",),
}
# Clients add these to a reply, and then send it back.
_WITHOUT_EFFECT = ("parsed", "annotations", "provider_specific_fields", "cache_control")


def is_chat(value: Any) -> bool:
    """Return whether a value has the shape of messages, OpenAI's or ShareGPT's."""
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, Mapping) and any(
        first.keys() >= set(keys) for keys in (_SHAREGPT_KEYS, _SHAREGPT_KEYS.values())
    )


def clean_prompt(prompt: Any) -> CleanPrompt:
    """Validate a prompt, and reduce each message's content to one string."""
    if isinstance(prompt, str):
        return check_text("prompt", prompt)
    if isinstance(prompt, list | tuple) and prompt:
        if all(type(item) is int and 0 <= item < 2**31 for item in prompt):
            return list(prompt)
        if all(isinstance(item, Mapping) for item in prompt):
            earlier = [_clean_message(message, is_last=False) for message in prompt[:-1]]
            return [*earlier, _clean_message(prompt[-1], is_last=True)]
    raise invalid("prompt", prompt, "must be text, a list of chat messages or a list of token ids")


def with_question(prompt: CleanPrompt, words: str) -> list[Message]:
    """Return a chat whose last turn is the user's, and ends with some words."""
    *earlier, last = as_messages(prompt)
    if last["role"] != "user":
        return [*earlier, last, {"role": "user", "content": words}]
    return [*earlier, last | {"content": f"{last['content']}\n\n{words}"}]


def with_text(prompt: CleanPrompt, text: str) -> list[Message]:
    """Return a chat whose last turn has another text."""
    *earlier, last = as_messages(prompt)
    return [*earlier, last | {"content": text}]


def as_messages(prompt: CleanPrompt) -> list[Message]:
    """Return a chat as it is, and a text as the user's message."""
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    if not is_chat(prompt):
        message = "questions are about text or chat messages, and this prompt is token ids"
        raise ValidationError(message, field="prompt")
    return [each for each in prompt if isinstance(each, dict)]


def _clean_message(message: Mapping[str, Any], *, is_last: bool) -> Message:
    if "role" not in message:
        message = {_SHAREGPT_KEYS.get(key, key): value for key, value in message.items()}
    if (role := _ROLES.get(_text(message, "role").strip().lower())) is None:
        raise invalid(
            "messages", message["role"], "must each have the role system, user, assistant or tool"
        )
    known = ("role", "content", "name", *_KEYS_OF_ROLE.get(role, ()))
    for key, value in message.items():
        if value and key not in known and key not in _WITHOUT_EFFECT:
            raise ValidationError(
                f"messages with the role {role} cannot carry {key!r}, only {', '.join(known)}",
                field="messages",
            )
    given = {key: value for key, value in message.items() if value and key in known}
    thought = given.get("reasoning") or given.get("reasoning_content")
    content, calls = message.get("content"), given.get("tool_calls")
    if isinstance(content, list | tuple):
        content = "".join(_part_text(part) for part in content)
    if "refusal" in given and isinstance(content, str | None):  # it is what the assistant said
        content = "\n".join(filter(None, [content, _text(given, "refusal")]))
    # A last turn that holds nothing may stand for the answer, which would then follow it.
    may_be_null = role == "assistant" and (calls or thought or not is_last)
    given["content"] = "" if content is None and may_be_null else content
    given |= {"reasoning_content": thought} if thought else {}
    texts = ("content", "name", "tool_call_id", "reasoning_content")
    clean: Message = {"role": role} | {key: _text(given, key) for key in texts if key in given}
    if calls:
        if not isinstance(calls, list | tuple):
            raise invalid("messages", calls, "must have a list as their tool_calls")
        clean["tool_calls"] = [_clean_call(call) for call in calls]
    return clean


def _text(fields: Mapping[str, Any], key: str) -> str:
    if not isinstance(value := fields.get(key), str):
        raise invalid("messages", fields, f"must each have text as their {key}")
    return check_text("messages", value)


def _clean_call(call: Any) -> dict[str, Any]:
    """Take a call in OpenAI's shape, or flat as in our results. Its arguments become text."""
    call = asdict(call) if is_dataclass(call) and not isinstance(call, type) else call
    function = (call.get("function") or call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise invalid("messages", call, "must name a function in each of their tool_calls")
    given = function.get("arguments") or {}
    try:
        arguments = json.loads(given) if isinstance(given, str) else given
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    except (ValueError, TypeError, RecursionError):
        text = ""
    if not text.startswith("{"):
        if not isinstance(given, str):
            raise invalid("messages", given, "must have a JSON object as a tool call's arguments")
        # A model may have written anything, and templates need an object.
        text = json.dumps(arguments := {"arguments": given}, ensure_ascii=False)
    check_depth("messages", arguments)
    clean = {"name": _text(function, "name"), "arguments": check_text("messages", text)}
    known_as = {"id": _text(call, "id")} if call.get("id") else {}
    return {**known_as, "type": "function", "function": clean}


def _part_text(part: Any) -> str:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
    raise invalid("messages", part, 'can only hold parts like {"type": "text", "text": "..."}')
