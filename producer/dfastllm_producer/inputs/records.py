"""What every reader yields, and the limits that they share."""

import datetime
import math
import re
import struct
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from dfastllm.errors import ValidationError, describe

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
        typed: The cells that are copied to the output otherwise than the model reads them.
        error_cells: The columns in which a workbook has an error, such as #N/A.
    """

    line: int
    fields: dict[str, Any]
    problem: str | None = None
    file: str | None = None
    typed: Mapping[str, Any] | None = None
    error_cells: Sequence[str] = ()

    @property
    def place(self) -> int | str:
        """What follows "line" or "row" in a message."""
        return self.line if self.file is None else f"{self.line} of {self.file}"


@lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """Return what column names are compared by: no case, no padding, `_` for gaps."""
    return re.sub(r"[\s_-]+", "_", name.strip("\ufeff\u200b").strip().lower())


def without_json_number(value: float, nan: str | None = None) -> str | None:
    """Stand in for a number that JSON lacks. pandas writes NaN for an empty cell."""
    return nan if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"


def python_value(value: Any) -> Any:
    """Return a value of NumPy, pandas or Arrow as Python's own. As text, a null would be <NA>."""
    if value is None or type(value) in (str, int, float):
        return value
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if not isinstance(value, type):
        if hasattr(value, "__arrow_c_stream__") and hasattr(value, "columns"):
            message = f"a row holds a whole {type(value).__name__}: give one table, not its parts"
            raise ValidationError(message, field="rows")
        dtype = str(getattr(value, "dtype", ""))
        if dtype.startswith(("datetime64", "timedelta64")):
            value = value.astype(str)  # or nanoseconds would be a number
            if str(value) == "NaT":
                return None
        elif dtype == "float32":
            value = value.astype(str).astype(float)  # 0.1, not 0.10000000149
        if convert := getattr(value, "tolist", None) or getattr(value, "as_py", None):
            value = convert()
    if isinstance(value, Mapping):
        return {name: python_value(item) for name, item in value.items()}
    return [*map(python_value, value)] if isinstance(value, list | tuple) else value


def plain_value(value: Any, nan: str | None = None) -> Any:
    """Return any Python value as one that JSON has."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else without_json_number(value, nan)
    if isinstance(value, Mapping):
        return {str(name): plain_value(item, nan) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain_value(item, nan) for item in value]
    if isinstance(value, bytes):
        # So that `as_bytes` can undo it, what only looks like an escape is escaped too.
        return _BYTE_ESCAPE.sub(rb"\\x5cx\1", value).decode(errors="backslashreplace")
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)


def short_float32(value: Any) -> Any:
    """Give each float32 in a plain value no more digits than it needs: 0.1, not 0.10000000149."""
    if isinstance(value, dict):
        return {name: short_float32(item) for name, item in value.items()}
    if isinstance(value, list):
        return [short_float32(item) for item in value]
    if isinstance(value, float) and not (value.is_integer() and abs(value) < 1e16):
        for digits in range(6, 10):
            if struct.pack("f", short := float(f"{value:.{digits}g}")) == struct.pack("f", value):
                return short
    return value


def readable_rows(
    read: Callable[[slice, Sequence[str]], list[dict[str, Any]]], rows: range, names: Sequence[str]
) -> Iterator[tuple[dict[str, Any], str | None]]:
    """Yield a table's rows, each with its problem. A bad row keeps what it can, such as its id.

    Args:
        read: Converts some rows and columns, and raises for a value that Python cannot hold.
        rows: Which to read.
        names: Of the columns.
    """

    def attempt(columns: Sequence[str]) -> list[dict[str, Any]] | str:
        try:
            return read(slice(rows.start, rows.stop), columns)
        except BaseException as error:  # Polars panics, which is no `Exception`
            if isinstance(error, ValueError | OverflowError) or "Panic" in type(error).__name__:
                return f"it holds a value that cannot be read ({describe(error)})"
            raise

    if not isinstance(found := attempt(names), str):
        yield from ((row, None) for row in found)
    elif half := len(rows) // 2:
        yield from readable_rows(read, rows[:half], names)
        yield from readable_rows(read, rows[half:], names)
    else:
        cells = (attempt([name]) for name in names)
        yield (
            {n: v for cell in cells if not isinstance(cell, str) for n, v in cell[0].items()},
            found,
        )


def as_bytes(text: str) -> bytes:
    """Return the bytes that `plain_value` made this text of."""
    return _BYTE_ESCAPE.sub(lambda match: bytes.fromhex(match[1].decode()), text.encode())


def check_distinct(names: Sequence[str]) -> None:
    """Refuse columns of which one would hide another."""
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise unreadable(f"two columns are named {name!r}: rename one")


def unreadable(message: str) -> ValidationError:
    """Return the error for a fault of the file as a whole."""
    return ValidationError(message, field="input")
