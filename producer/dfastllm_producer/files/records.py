"""What every reader yields, and the limits that they share."""

import math
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from dfastllm.errors import ValidationError

MAX_ROW_CHARACTERS = 4 * 2**20
MAX_NESTING = 100
TOO_LONG = f"the row has more than {MAX_ROW_CHARACTERS:,} characters"
UNDECODED = "it holds bytes that are not in the file's encoding"


class Record(NamedTuple):
    """A row as it was read.

    Attributes:
        line: Where it starts; in Parquet, its number.
        fields: Its columns.
        problem: Why it could not be read, if it could not.
    """

    line: int
    fields: dict[str, Any]
    problem: str | None = None


@lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """Return what column names are compared by: no case, no padding, `_` for gaps."""
    return re.sub(r"[\s_-]+", "_", name.strip("\ufeff\u200b").strip().lower())


def without_json_number(value: float) -> str | None:
    """Stand in for a number that JSON lacks. pandas writes NaN for an empty cell."""
    return None if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"


def check_distinct(names: Sequence[str]) -> None:
    """Refuse columns of which one would hide another."""
    for name in {name for name in names if name and names.count(name) > 1}:
        raise unreadable(f"two columns are named {name!r}: rename one")


def unreadable(message: str) -> ValidationError:
    """Return the error for a fault of the file as a whole."""
    return ValidationError(message, field="input")
