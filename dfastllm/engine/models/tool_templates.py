"""Tools in chat templates: how calls are written and read, and what a template must be given.

A parser raises `ValueError`.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple, TypeAlias

from dfastllm.api.params import TOOL_NAME, SamplingParams
from dfastllm.api.prompts import Message
from dfastllm.api.schemas import Schema
from dfastllm.engine.models.tool_schemas import ANY, for_display, resolved, type_of

Tools: TypeAlias = Sequence[dict[str, Any]]

_GEMMA_QUOTE = '<|"|>'
_XML_PARAMETER = re.compile(r"(?s)<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>")
_FROM_PYTHON = {"True": "true", "False": "false", "None": "null"}  # as a template prints them

_QUOTE = re.escape(_GEMMA_QUOTE)
_STRING = re.compile(rf"(?s){_QUOTE}(.*?){_QUOTE}")
_BEFORE_VALUE = rf'(?=\s*(?:{_QUOTE}|["{{\[]|(?:-?[0-9][0-9.eE+-]*|true|false|null)\s*[,}}]))'
# No comma may follow a colon in it, or `{city:Paris,days:2}` would have one key.
_BARE_KEY = re.compile(rf"([^:]*(?::[^:,]*)*?):{_BEFORE_VALUE}")
_SPACE = re.compile(r"\s*")


@dataclass(frozen=True, kw_only=True)
class ToolSyntax:
    """A call is `open`, a body and `close`.

    Schemas describe JSON, so under a grammar the body is always `head`, JSON arguments and `tail`.

    Attributes:
        open: The tag that begins a call.
        close: The tag that ends it.
        gap: What stands between two calls.
        head: With `%s` for the tool's name.
        tail: See above.
        parse: Reads a body as the model writes it by itself, into a name and arguments.
        other_tags: Any more that may be special tokens.
    """

    open: str = "<tool_call>"
    close: str = "</tool_call>"
    gap: str = "\n"
    head: str = '\n{"name": "%s", "arguments": '
    tail: str = "}\n"
    parse: Callable[[str, Tools], Any]
    other_tags: tuple[str, ...] = ()

    def write(self, name: str, arguments: str) -> str:
        """Return a call as a grammar would have it."""
        return f"{self.open}{self.head % name}{arguments}{self.tail}{self.close}"

    def read(self, body: str, tools: Tools) -> tuple[str, str] | None:
        """Return the name and the JSON arguments in a body, if it is a call of one of `tools`."""
        try:
            name, arguments = self._as_written(body) or self._parsed(body, tools)
        except (ValueError, LookupError, TypeError, RecursionError):
            return None
        is_known = any(name == tool["function"]["name"] for tool in tools)
        return (name, arguments) if is_known and arguments.startswith("{") else None

    def _as_written(self, body: str) -> tuple[str, str] | None:
        """Keep the very text that a grammar has checked: as a float, a number could change."""
        head, tail = re.escape(self.head) % f"({TOOL_NAME})", re.escape(self.tail)
        if (match := re.fullmatch(rf"{head}(\{{.*\}}){tail}", body, re.DOTALL)) is None:
            return None
        try:
            json.loads(match[2], parse_constant=int)  # which refuses NaN
        except ValueError:
            return None
        return match[1], match[2]

    def _parsed(self, body: str, tools: Tools) -> tuple[str, str]:
        call = self.parse(body, tools)
        name, arguments = call["name"], call.get("arguments", {})
        if call.keys() - {"name", "arguments"}:  # its arguments may be under another key
            raise ValueError(body)
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        return name, text.encode(errors="backslashreplace").decode()  # half a character, escaped


def _parse_xml(body: str, tools: Tools) -> Any:
    if not (match := re.fullmatch(rf"(?s)\s*<function=({TOOL_NAME})>(.*)</function>\s*", body)):
        raise ValueError(body)
    function = {tool["function"]["name"]: tool["function"] for tool in tools}[match[1]]
    return {"name": match[1], "arguments": _xml_arguments(match[2], function.get("parameters", {}))}


def _parse_gemma(body: str, _: Tools) -> Any:
    if not (match := re.fullmatch(rf"(?s)call:({TOOL_NAME})(\{{.*)", body)):
        raise ValueError(body)
    return {"name": match[1], "arguments": _gemma_arguments(match[2])}


# Qwen's, and so that of SDAR, Dream and LLaDA2. Models that know no tools are asked for it too.
HERMES = ToolSyntax(parse=lambda body, _: json.loads(body, strict=False))
_XML = ToolSyntax(parse=_parse_xml)
GEMMA = ToolSyntax(
    open="<|tool_call>",
    close="<tool_call|>",
    gap="",
    head="call:%s",
    tail="",
    parse=_parse_gemma,
    other_tags=(_GEMMA_QUOTE,),
)

_PROBE_CALL = {"name": "probe", "arguments": {"city": "Oslo"}}
_PROBE_SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
PROBE_TOOLS = [
    {
        "type": "function",
        "function": {"name": "probe", "description": "PURPOSE", "parameters": _PROBE_SCHEMA},
    }
]
PROBE_CHAT = [
    {"role": "user", "content": "?"},
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "probe0001", "type": "function", "function": _PROBE_CALL}],
    },
    {"role": "tool", "content": "RESULT", "tool_call_id": "probe0001"},
]


def syntax_in(rendered: str) -> ToolSyntax | None:
    """Return the syntax that reads the call back, from what a template made of the probe."""
    if "PURPOSE" not in rendered or "RESULT" not in rendered:
        return None
    for syntax in (HERMES, _XML, GEMMA):
        body = rendered.rpartition(syntax.open)[2].partition(syntax.close)[0]
        call = syntax.read(body, PROBE_TOOLS)
        if call and json.loads(call[1]) == _PROBE_CALL["arguments"]:
            return syntax
    return None


def _xml_arguments(text: str, parameters: Schema) -> dict[str, Any]:
    """Read `<parameter=key>value</parameter>`s. Only the schema tells a number from a text."""
    written = dict(_XML_PARAMETER.findall(text))
    if len(written) != text.count("<parameter=") or _XML_PARAMETER.sub("", text).strip():
        raise ValueError(text)
    objects = _options(resolved(parameters))

    def options_of(key: str) -> list[Schema]:
        declared = [own[key] for each in objects if key in (own := each.get("properties", {}))]
        found = declared or [each.get("additionalProperties") for each in objects]
        return [option for each in found if isinstance(each, dict) for option in _options(each)]

    return {key: _with_type(value, options_of(key)) for key, value in written.items()}


def _options(schema: Schema) -> list[Schema]:
    """Return a part and its alternatives. Where it has those, its own type says nothing more."""
    inner = [option for each in schema.get("anyOf", ()) for option in _options(each)]
    own = [schema | {"type": None}] if inner else [schema]
    return own + inner + [{"type": "null"}] * bool(schema.get("nullable"))


def _with_type(text: str, options: list[Schema]) -> Any:
    if any(text in each.get("enum", ()) for each in options):
        return text
    kinds, word = {each["type"] for each in options}, text.strip()
    kinds |= {"integer"} if "number" in kinds else set()
    with suppress(ValueError):
        value = json.loads(_FROM_PYTHON.get(word, word), strict=False, parse_constant=int)
        if not isinstance(value, str) and kinds & {type_of(value), ANY}:
            return value
    if "string" not in kinds:
        if "boolean" in kinds and word.lower() in ("true", "false", "1", "0"):
            return word.lower() in ("true", "1")
        if "integer" in kinds and (whole := re.fullmatch(r"([+-]?[0-9]+)(\.0*)?", word)):
            return int(whole[1])
    return text


def _gemma_arguments(text: str) -> Any:
    """Read JSON whose keys need no quotes, and whose texts may stand between `_GEMMA_QUOTE`s."""
    reader = _GemmaReader(text)
    value = reader.value()
    if text[reader.place :].strip():
        raise ValueError(text)
    return value


class _GemmaReader:
    def __init__(self, text: str) -> None:
        self._text, self.place = text, 0

    def value(self) -> Any:
        if self._take("{"):
            return {self._key(): self.value() for _ in self._items("}")}
        if self._take("["):
            return [self.value() for _ in self._items("]")]
        if match := self._match(_STRING):
            return match[1]
        value, self.place = json.JSONDecoder(strict=False).raw_decode(self._text, self.place)
        return value

    def _items(self, end: str) -> Iterator[None]:
        """Yield at the start of each item, until `end`."""
        if self._take(end):
            return
        yield
        while self._take(","):
            yield
        self._expect(end)

    def _key(self) -> str:
        self._match(_SPACE)
        if self._text.startswith((_GEMMA_QUOTE, '"'), self.place):
            key: str = self.value()
            self._expect(":")
            return key
        if not (match := self._match(_BARE_KEY)) or _GEMMA_QUOTE in match[1]:
            raise ValueError(self._text)
        return match[1].rstrip()

    def _expect(self, sign: str) -> None:
        if not self._take(sign):
            raise ValueError(self._text)

    def _take(self, sign: str) -> bool:
        self._match(_SPACE)
        self.place += (is_next := self._text.startswith(sign, self.place))
        return is_next

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self._text, self.place):
            self.place = match.end()
        return match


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
