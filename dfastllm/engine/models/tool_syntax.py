"""How a chat template writes a tool's calls."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from dfastllm.api.tools import NAME
from dfastllm.engine.models.tool_arguments import GEMMA_QUOTE, gemma_arguments, xml_arguments

Tools: TypeAlias = Sequence[dict[str, Any]]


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
        head, tail = re.escape(self.head) % f"({NAME})", re.escape(self.tail)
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
    if not (match := re.fullmatch(rf"(?s)\s*<function=({NAME})>(.*)</function>\s*", body)):
        raise ValueError(body)
    function = {tool["function"]["name"]: tool["function"] for tool in tools}[match[1]]
    return {"name": match[1], "arguments": xml_arguments(match[2], function.get("parameters", {}))}


def _parse_gemma(body: str, _: Tools) -> Any:
    if not (match := re.fullmatch(rf"(?s)call:({NAME})(\{{.*)", body)):
        raise ValueError(body)
    return {"name": match[1], "arguments": gemma_arguments(match[2])}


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
    other_tags=(GEMMA_QUOTE,),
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
