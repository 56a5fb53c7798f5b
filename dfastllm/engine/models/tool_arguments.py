"""Reading the calls of models that do not write JSON. What cannot be read raises a `ValueError`."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from dfastllm.api.schemas import Schema
from dfastllm.engine.models.tool_schemas import ANY, resolved, type_of

GEMMA_QUOTE = '<|"|>'
_XML_PARAMETER = re.compile(r"(?s)<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>")
_FROM_PYTHON = {"True": "true", "False": "false", "None": "null"}  # as a template prints them

_QUOTE = re.escape(GEMMA_QUOTE)
_STRING = re.compile(rf"(?s){_QUOTE}(.*?){_QUOTE}")
_BEFORE_VALUE = rf'(?=\s*(?:{_QUOTE}|["{{\[]|(?:-?[0-9][0-9.eE+-]*|true|false|null)\s*[,}}]))'
# No comma may follow a colon in it, or `{city:Paris,days:2}` would have one key.
_BARE_KEY = re.compile(rf"([^:]*(?::[^:,]*)*?):{_BEFORE_VALUE}")
_SPACE = re.compile(r"\s*")


def xml_arguments(text: str, parameters: Schema) -> dict[str, Any]:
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


def gemma_arguments(text: str) -> Any:
    """Read JSON whose keys need no quotes, and whose texts may stand between `GEMMA_QUOTE`s."""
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
        if self._text.startswith((GEMMA_QUOTE, '"'), self.place):
            key: str = self.value()
            self._expect(":")
            return key
        if not (match := self._match(_BARE_KEY)) or GEMMA_QUOTE in match[1]:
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
