"""What a chat template is given for tools, calls and their results."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from dfastllm.engine.models.tool_syntax import HERMES, Tools, ToolSyntax
from dfastllm.params import SamplingParams
from dfastllm.prompts import Message


class TemplateInput(NamedTuple):
    """Messages, and the tools for a template that knows them."""

    messages: Sequence[Message]
    tools: Tools | None


def template_input(
    messages: Sequence[Any], params: SamplingParams, syntax: Callable[[], ToolSyntax | None]
) -> TemplateInput:
    """Return a chat for a template with this syntax. One that has none gets it all as text."""
    tools = params.tools if params.callable_tools else None
    if not (tools or any("tool_calls" in each or "tool_call_id" in each for each in messages)):
        return TemplateInput(messages, None)
    if syntax():
        return TemplateInput([_with_parsed_arguments(each) for each in messages], tools)
    plain = _as_plain_messages(messages)
    if tools:
        plain[0] = plain[0] | {"content": f"{_describe(params)}\n\n{plain[0]['content']}"}
    return TemplateInput(plain, None)


def texts_in(value: Any) -> Iterator[str]:
    """Yield every string in some JSON, keys too."""
    left = [value]
    while left:
        if isinstance(each := left.pop(), str):
            yield each
        elif isinstance(each, dict):
            left += [*each, *each.values()]
        elif isinstance(each, list | tuple):
            left += each


def map_texts(change: Callable[[str], str], value: Any) -> Any:
    """Return some JSON with each of those strings changed."""
    if isinstance(value, dict):
        return {change(key): map_texts(change, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_texts(change, item) for item in value]
    return change(value) if isinstance(value, str) else value


def _with_parsed_arguments(message: Message) -> Message:
    calls = [
        call | {"function": call["function"] | {"arguments": json.loads(_arguments(call))}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


def _arguments(call: dict[str, Any]) -> str:
    return str(call["function"]["arguments"])


def _as_plain_messages(messages: Sequence[Message]) -> list[Message]:
    """Write calls into the assistant's text, and make each run of results a user's message."""
    plain: list[Message] = []
    for number, message in enumerate(messages):
        if message["role"] != "tool":
            calls = message.get("tool_calls", ())
            written = (HERMES.write(call["function"]["name"], _arguments(call)) for call in calls)
            content = "\n".join(filter(None, [message["content"], *written]))
            kept = {key: value for key, value in message.items() if key != "tool_calls"}
            plain.append(kept | {"content": content})
            continue
        result = f"<tool_response>\n{message['content']}\n</tool_response>"
        if number and messages[number - 1]["role"] == "tool":
            plain[-1]["content"] += f"\n{result}"
        else:
            plain.append({"role": "user", "content": result})
    return plain


def _describe(params: SamplingParams) -> str:
    lines = (json.dumps(tool["function"], ensure_ascii=False) for tool in params.callable_tools)
    return "\n".join(["Answer by calling one of these functions:", *lines])
