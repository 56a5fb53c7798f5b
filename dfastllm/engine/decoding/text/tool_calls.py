"""Tool calls in an answer: finding and checking them, and keeping them apart from its text."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple

from pydantic_core import SchemaValidator, core_schema

from dfastllm.api.outputs import ToolCall
from dfastllm.api.params import SamplingParams
from dfastllm.api.schemas import plain_schema
from dfastllm.engine.kernels.sampling import random_key
from dfastllm.engine.models.tokenizer import Tokenizer
from dfastllm.engine.models.tool_templates import HERMES, Tools, ToolSyntax
from dfastllm.errors import ValidationError

_MOST_REFERENCES = 10_000  # followed in one check: unions of references can multiply without end


class CallFormat(NamedTuple):
    """How a request's calls are written.

    Attributes:
        syntax: The model's own, if it has one.
        tools: Those that may be called.
        special: The text of those of its tags that are special tokens, by id.
        is_parallel: There may be more than one call.
        may_follow_text: Otherwise an answer is either calls or text, under a grammar.
    """

    syntax: ToolSyntax
    tools: Tools
    special: dict[int, bytes]
    is_parallel: bool
    may_follow_text: bool

    @classmethod
    def of(cls, tokenizer: Tokenizer, params: SamplingParams) -> "CallFormat | None":
        """Return it for a request that may call a tool."""
        if not (tools := params.callable_tools):
            return None
        if syntax := tokenizer.tool_syntax:
            ids, tags = tokenizer.specials.id_of, (syntax.open, syntax.close, *syntax.other_tags)
            special = {ids[tag]: tag.encode() for tag in tags if tag in ids}
            is_parallel = params.parallel_tool_calls and not isinstance(params.tool_choice, dict)
            return cls(syntax, tools, special, is_parallel, not params.grammar_field)
        if params.grammar_field != "tools":
            raise ValidationError(
                "tool_choice auto needs a model that knows tools, and this one's chat template has "
                "no syntax for them that dfastllm reads: give tool_choice required, a named tool "
                "or none",
                field="tool_choice",
                value="auto",
            )
        # A model that was never taught calls would not know when to stop making them.
        return cls(HERMES, tools, {}, is_parallel=False, may_follow_text=False)


class CallReader:
    """Takes an answer's tokens in order, and keeps those of its calls.

    It holds back what may be part of a call, with the white space around it. What turns out not to
    be a whole and valid call of a known tool is given back as text, so nothing is lost.

    Attributes:
        calls: Those that are complete.
    """

    def __init__(self, format: CallFormat, key: int) -> None:
        self._format, self._key = format, key
        self._open, self._close = format.syntax.open.encode(), format.syntax.close.encode()
        self._held = bytearray()
        self._body: int | None = None  # where an open call's body starts in what is held
        self._has_text = self._follows_call = False
        self._num_taken = 0
        self.calls: list[ToolCall] = []

    @property
    def is_inside(self) -> bool:
        """Whether the next token is a call's."""
        return self._body is not None

    @property
    def is_full(self) -> bool:
        """Whether no more calls may follow."""
        return bool(self.calls) and not self._format.is_parallel

    def take_new(self) -> list[ToolCall]:
        """Return what has been added to `calls` since the last time."""
        new, self._num_taken = self.calls[self._num_taken :], len(self.calls)
        return new

    def split(self, token_id: int, data: bytes) -> bytes:
        """Take the next token, and return the bytes that are now known to be text."""
        if self._has_text and not self._format.may_follow_text:
            return data
        start, text = len(self._held), b""
        self._held += self._format.special.get(token_id, data)
        while not self.is_full:
            if self._body is None:
                text += self._take_text()
            if self._body is None or not self._take_call(start):
                break
            start = 0
        return text

    def flush(self) -> bytes:
        """Return what is held, at the answer's end."""
        rest, self._held, self._body = bytes(self._held), bytearray(), None
        return b"" if self._follows_call and not rest.strip() else rest

    def preview(self, token_ids: Sequence[int | None], shown: list[bytes | None]) -> None:
        """Hide all from the start of a call on, in what is shown of the tokens that come next."""
        is_hidden, seen = self.is_inside, bytes(self._held[-len(self._open) :])
        for number, (token_id, data) in enumerate(zip(token_ids, shown, strict=True)):
            if token_id is not None and data is not None:
                seen = seen[-len(self._open) :] + self._format.special.get(token_id, data)
                is_hidden = is_hidden or self._open in seen
                shown[number] = b"" if is_hidden else data
        if shown and shown[0] is not None and not is_hidden:
            shown[0] = bytes(self._held) + shown[0]

    def _take_text(self) -> bytes:
        held, tag = self._held, self._open
        if (start := held.find(tag)) < 0:
            sizes = range(min(len(tag) - 1, len(held)), 0, -1)
            start = len(held) - next((n for n in sizes if held.endswith(tag[:n])), 0)
        if text := bytes(held[:start].rstrip()):
            self._has_text, self._follows_call = True, False
            if not self._format.may_follow_text:
                return self.flush()
            del held[: len(text)]
        if held.startswith(tag, start - len(text)):
            self._body = start - len(text) + len(tag)
        return text

    def _take_call(self, new_from: int) -> bool:
        """Look for the open call's end. An argument may spell that tag too, so each is tried."""
        held, tag = self._held, self._close
        assert self._body is not None
        end = max(self._body, new_from - len(tag) + 1) - 1
        while (end := held.find(tag, end + 1)) >= 0:
            body = held[self._body : end].decode(errors="replace")
            if (call := self._format.syntax.read(body, self._format.tools)) and self._fits(*call):
                self.calls.append(
                    ToolCall(f"call_{random_key(self._key, len(self.calls)):016x}", *call)
                )
                del held[: end + len(tag)]
                self._body, self._follows_call = None, True
                return True
        return False

    def _fits(self, name: str, arguments: str) -> bool:
        functions = (tool["function"] for tool in self._format.tools)
        function = next(each for each in functions if each["name"] == name)
        # Otherwise a grammar has checked them; or as in OpenAI's API, an agent tells what is wrong.
        if not (self._format.may_follow_text and function.get("strict")):
            return True
        return fits(function, arguments)


def fits(function: dict[str, Any], arguments: str) -> bool:
    """Return whether a strict tool takes arguments. It runs in a step, so its work is bounded."""
    from jsonschema import Draft202012Validator, validators  # few workers need it
    from referencing import Registry

    source, followed = json.dumps(function.get("parameters", {})), count()
    schema = json.loads(source, object_hook=_without_draft)
    with suppress(ValueError):  # what no grammar can enforce is checked by the letter
        schema = plain_schema(schema)

    def follow(*given: Any) -> Iterator[Exception]:
        if next(followed) > _MOST_REFERENCES:
            raise RecursionError
        yield from Draft202012Validator.VALIDATORS["$ref"](*given)

    keywords = {"$ref": follow, "$dynamicRef": follow, "pattern": _pattern}
    if '"patternProperties"' in source:  # these would run Python's own `re`
        unchecked = ("patternProperties", "additionalProperties", "unevaluatedProperties")
        keywords |= dict.fromkeys(unchecked, lambda *_: iter(()))
    # Its registry is empty, so no reference is ever fetched.
    validator = validators.extend(Draft202012Validator, keywords)(schema, registry=Registry())
    try:
        return bool(validator.is_valid(json.loads(arguments)))
    except Exception:  # a schema that cannot be read vouches for nothing
        return False


def _without_draft(part: dict[str, Any]) -> dict[str, Any]:
    """A named draft would bring in its own validator, whose work is not bounded."""
    return {key: each for key, each in part.items() if key != "$schema" or isinstance(each, dict)}


def _pattern(_: Any, pattern: str, value: Any, __: Any) -> Iterator[Exception]:
    """Pydantic's patterns take linear time."""
    from jsonschema import ValidationError as SchemaViolation

    matcher = SchemaValidator(core_schema.str_schema(pattern=pattern))
    if isinstance(value, str) and not matcher.isinstance_python(value):
        yield SchemaViolation(pattern)
