"""What every reader yields, and the limits that they share."""

import datetime
import math
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from dfastllm.errors import ValidationError

MAX_ROW_CHARACTERS = 4 * 2**20
MAX_NESTING = 100
TOO_LONG = f"the row has more than {MAX_ROW_CHARACTERS:,} characters"
_BYTE_ESCAPE = re.compile(rb"\\x(5c|[89a-f][0-9a-f])")
UNDECODED = "it holds bytes that are not in the file's encoding"


class InputRecord(NamedTuple):
    """A row as it was read.

    Attributes:
        line: Where it starts; in Parquet, its number.
        fields: Its columns.
        problem: Why it could not be read, if it could not.
        file: Its file's name, if the input has several.
    """

    line: int
    fields: dict[str, Any]
    problem: str | None = None
    file: str | None = None

    @property
    def place(self) -> int | str:
        """What follows "line" or "row" in a message."""
        return self.line if self.file is None else f"{self.line} of {self.file}"


@lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """Return what column names are compared by: no case, no padding, `_` for gaps."""
    return re.sub(r"[\s_-]+", "_", name.strip("\ufeff\u200b").strip().lower())


def without_json_number(value: float) -> str | None:
    """Stand in for a number that JSON lacks. pandas writes NaN for an empty cell."""
    return None if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"


def plain_value(value: Any) -> Any:
    """Return any Python value as one that JSON has."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else without_json_number(value)
    if isinstance(value, Mapping):
        return {str(name): plain_value(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain_value(item) for item in value]
    if isinstance(value, bytes):
        # So that `as_bytes` can undo it, what only looks like an escape is escaped too.
        return _BYTE_ESCAPE.sub(rb"\\x5cx\1", value).decode(errors="backslashreplace")
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)


def as_bytes(text: str) -> bytes:
    """Return the bytes that `plain_value` made this text of."""
    return _BYTE_ESCAPE.sub(lambda match: bytes.fromhex(match[1].decode()), text.encode())


def check_distinct(names: Sequence[str]) -> None:
    """Refuse columns of which one would hide another."""
    for name in {name for name in names if name and names.count(name) > 1}:
        raise unreadable(f"two columns are named {name!r}: rename one")


def unreadable(message: str) -> ValidationError:
    """Return the error for a fault of the file as a whole."""
    return ValidationError(message, field="input")
