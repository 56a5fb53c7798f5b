"""JSON lines, and JSON arrays of any size."""

import json
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import IO, Any, Literal

from dfastllm_producer.inputs.records import (
    MAX_NESTING,
    MAX_ROW_CHARACTERS,
    TOO_LONG,
    UNDECODED,
    InputRecord,
    unreadable,
    without_json_number,
)
from dfastllm_producer.inputs.text import has_undecoded_bytes, whole_lines

_TOO_DEEP = f"the row is nested more than {MAX_NESTING} deep"
_CHUNK_CHARACTERS = 2**16
_STRUCTURE = re.compile(r'\\.|["\[\]{},\n]', re.DOTALL)
_NOT_JSON = "it is not JSON"
_DECODER = json.JSONDecoder(parse_constant=lambda name: without_json_number(float(name)))


def read_json_lines(stream: IO[str]) -> Iterator[InputRecord]:
    """Yield a record for each line that is not blank."""
    for number, line in whole_lines(stream):
        yield _parse(number, line)


def json_format(start: str, named: str | None) -> Literal["json", "jsonl"]:
    """Tell a row on each line from an array or indented objects, whatever the extension."""
    first, _, rest = start.partition("\n")
    if first.startswith("{"):
        return "json" if first.strip() == "{" else "jsonl"
    if not first.startswith("["):
        _check_is_not_indented(start)
        return "jsonl"
    try:
        json.loads(first)
    except (ValueError, RecursionError):
        is_line = named == "jsonl" and first.rstrip().endswith("]")
        return "jsonl" if is_line and rest.strip() else "json"
    return "jsonl" if rest.strip() else "json"


def _check_is_not_indented(start: str) -> None:
    """Refuse indented JSON behind other text. Line by line, its strings would run as prompts."""
    lines = [line.strip() for line in start.splitlines()]
    for line, following in pairwise(lines):
        if line.startswith(("{", "[")):
            if line in ("{", "[", "[{") or (
                line[0] == "[" and following.startswith("{") and line[-1] == ","
            ):
                raise unreadable(
                    f"line 1 is not JSON, and stands before JSON that is: remove {lines[0][:40]!r}"
                )
            return


def read_json_values(stream: IO[str]) -> Iterator[InputRecord]:
    """Yield the elements of an array, or objects that follow one another over several lines."""
    splitter = _Splitter()
    while chunk := stream.read(_CHUNK_CHARACTERS):
        if (len(chunk) - len(chunk.rstrip("\\"))) % 2:  # keep an escape in one piece
            chunk += stream.read(1)
        yield from splitter.feed(chunk)
    yield from splitter.end()


class _Splitter:
    """Finds each row's text by its brackets, so that a huge one fails alone."""

    def __init__(self) -> None:
        self._line = self._row_line = 1
        self._depth = 0
        self._in_array = self._in_string = False
        self._pieces: list[str] = []
        self._length = 0

    def feed(self, chunk: str) -> Iterator[InputRecord]:
        start = 0
        for match in _STRUCTURE.finditer(chunk):
            mark = match[0]
            self._line += mark[-1] == "\n"
            if mark == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                if mark == "\n":
                    raise _broken(self._line - 1, "a string does not end on its line")
            elif self._depth:
                self._depth += (mark in "[{") - (mark in "]}")
                if not self._depth:
                    yield from self._flush(chunk[start : match.end()])
                    start = match.end()
            elif mark == "{" or (mark == "[" and self._in_array):
                self._depth = 1
            elif mark in "[],\n":
                self._in_array = mark == "[" or (self._in_array and mark != "]")
                yield from self._flush(chunk[start : match.start()])
                start = match.end()
        self._keep(chunk[start:])

    def end(self) -> Iterator[InputRecord]:
        yield from self.feed("\n")
        if self._depth or self._in_array:
            raise unreadable(
                f"the JSON from line {self._row_line} on is never closed: the file is cut short, "
                "or a quote or bracket is missing"
            )

    def _keep(self, text: str) -> None:
        self._length += len(text)
        if self._length <= MAX_ROW_CHARACTERS:
            self._pieces.append(text)

    def _flush(self, last_piece: str) -> Iterator[InputRecord]:
        self._keep(last_piece)
        text = "".join(self._pieces) if self._length <= MAX_ROW_CHARACTERS else None
        if text is None or text.strip().strip("\ufeff\x1a"):
            record = _parse(self._row_line, text)
            if record.problem and record.problem.startswith(_NOT_JSON):
                raise _broken(record.line, record.problem)
            yield record
        self._pieces, self._length, self._row_line = [], 0, self._line


def _broken(line: int, cause: str) -> Exception:
    return unreadable(f"line {line}: {cause}, so the rows after it cannot be told apart: mend it")


def _parse(line: int, text: str | None) -> InputRecord:
    if text is None:
        return InputRecord(line, {}, TOO_LONG)
    if has_undecoded_bytes(text):
        return InputRecord(line, {}, UNDECODED)
    try:
        value = _decode(text)
    except RecursionError:
        return InputRecord(line, {}, _TOO_DEEP)
    except json.JSONDecodeError as error:
        return InputRecord(line, {}, f"{_NOT_JSON} ({error.msg}: column {error.colno})")
    except ValueError:
        return InputRecord(line, {}, "it holds a number with thousands of digits")
    if isinstance(value, str):
        return InputRecord(line, {"prompt": value})
    if not isinstance(value, dict):
        return InputRecord(line, {}, 'a row must be an object, such as {"prompt": "..."}')
    may_be_deep = len(text) > 2 * MAX_NESTING and text.count("{") + text.count("[") > MAX_NESTING
    if may_be_deep and _is_too_deep(value):
        return InputRecord(line, {}, _TOO_DEEP)
    return InputRecord(line, value)


def _decode(text: str) -> Any:
    """Most rows have no space around them, and to look for it takes a third of the time."""
    if text.startswith("{") and text.endswith("}"):
        value, end = _DECODER.raw_decode(text)
        if end == len(text):
            return value
    return _DECODER.decode(text)


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
    return bool(level)
