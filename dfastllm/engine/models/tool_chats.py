"""What a chat template must be given to show tools, their calls and their results rightly."""

import json
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from dfastllm.api.params import SamplingParams
from dfastllm.api.prompts import Message
from dfastllm.engine.models.tool_schemas import for_display
from dfastllm.engine.models.tool_syntax import GEMMA, HERMES, Tools, ToolSyntax


class TemplateInput(NamedTuple):
    """Messages, and the tools for a template that knows them."""

    messages: Sequence[Message]
    tools: Tools | None


def template_input(
    messages: Sequence[Any], params: SamplingParams, syntax: Callable[[], ToolSyntax | None]
) -> TemplateInput:
    """Return a chat for a template with this syntax. One that has none gets it all as text."""
    tools = params.tools if params.callable_tools else None
    has_calls = any("tool_calls" in each or "tool_call_id" in each for each in messages)
    has_results = any(each["role"] == "tool" for each in messages)
    if not (tools or has_calls or (has_results and syntax() is GEMMA)):
        return TemplateInput(messages, None)
    if (own := syntax()) is GEMMA:
        messages = _for_gemma(_with_ordered_results(_with_joined_calls(messages)))
        tools = tools and [tool | {"function": for_display(tool["function"])} for tool in tools]
    else:
        messages = _with_ordered_results(messages)
    if own:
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


def _with_joined_calls(messages: Sequence[Message]) -> list[Message]:
    """Make one message of calls and of whatever the assistant adds before their results."""
    joined: list[Message] = []
    for message in messages:
        if not (message["role"] == "assistant" and joined and "tool_calls" in joined[-1]):
            joined.append(dict(message))
            continue
        last = joined[-1]
        last["tool_calls"] = [*last["tool_calls"], *message.get("tool_calls", ())]
        for key in ("content", "reasoning_content"):
            last[key] = "\n".join(each[key] for each in (last, message) if each.get(key))
    return joined


def _with_ordered_results(messages: Sequence[Message]) -> list[Message]:
    """No template shows the ids, so only their order tells the results of parallel calls apart."""
    ordered: list[Message] = []
    for are_results, group in groupby(messages, lambda each: each["role"] == "tool"):
        run = list(group)
        if are_results and ordered:
            ids = [call.get("id") for call in ordered[-1].get("tool_calls", ())]
            place_of = {each: place for place, each in enumerate(ids) if each}
            if all(each.get("tool_call_id") in place_of for each in run):
                run.sort(key=lambda each: place_of[each["tool_call_id"]])
        ordered += run
    return ordered


def _for_gemma(messages: Sequence[Message]) -> list[Message]:
    """Its template shows a result only right behind its call, which it finds by the id.

    It puts a call's text behind the results and then ends the turn, so the text goes first.
    """
    shown: list[Message] = []
    unanswered: list[tuple[dict[str, Any], str]] = []
    for message in messages:
        if message["role"] == "tool" and unanswered:
            ranks = [_likeness(message, call) for call, _ in unanswered]
            _, number = unanswered.pop(ranks.index(max(ranks)))
            shown.append(message | {"tool_call_id": number})
            continue
        unanswered = [(call, str(n)) for n, call in enumerate(message.get("tool_calls", ()))]
        if unanswered:
            calls = [call | {"id": number} for call, number in unanswered]
            if message["content"].strip():
                shown.append({key: each for key, each in message.items() if key != "tool_calls"})
                message = {"role": "assistant"}
            shown.append(message | {"content": "", "tool_calls": calls})
        else:
            shown += _as_plain_messages([message])
    return shown


def _likeness(result: Message, call: dict[str, Any]) -> tuple[bool, bool]:
    has_id = "id" in call and call["id"] == result.get("tool_call_id")
    return has_id, call["function"]["name"] == result.get("name")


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
