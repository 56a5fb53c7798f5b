"""The types of an input's columns, and how a Parquet output gives them back.

A row travels as JSON, so a time or a decimal is text on the way.
"""

import base64
import datetime
import decimal
import re
import uuid
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import lru_cache, reduce
from typing import Any, NamedTuple, TypeAlias

from dfastllm_producer.inputs.records import as_bytes, plain_value
from dfastllm_producer.outputs.columns import LIST_TYPES, as_text

# One of `ColumnType` or `TIMES`, or "arrow:" and the base64 of an Arrow schema that has one field.
InputType: TypeAlias = str

_ARROW = "arrow:"
_INTEGER_DIGITS = 20
_SIMPLE = {"text": "string", "integer": "int64", "number": "float64", "boolean": "bool"}
_SIMPLE |= {"date": "date32", "time": "time64[us]"}
_SIMPLE |= {"timestamp": "timestamp[us]", "duration": "duration[us]"}
_KINDS: dict[type, str] = {str: "text", float: "number", bool: "boolean", type(None): "null"}
_CLOCK = re.compile(r"(?:(-?\d+) days?, )?(\d+):(\d+):(\d+)(?:\.(\d+))?")
_MICROSECOND = datetime.timedelta(microseconds=1)
_NANOSECONDS_PER = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
# A workbook's kinds of time, and how each is read from its text.
TIMES: Mapping[str, Callable[[str], Any]] = {
    "date": datetime.date.fromisoformat,
    "timestamp": datetime.datetime.fromisoformat,
    "time": datetime.time.fromisoformat,
    "duration": lambda text: _elapsed(text, "us") * _MICROSECOND,
}
# The other types that a program's ids may have. A `datetime` is a `date` too, so it comes first.
_PYTHON_TYPES: Mapping[str, tuple[type, Callable[[str], Any]]] = {
    "timestamp": (datetime.datetime, TIMES["timestamp"]),
    "date": (datetime.date, TIMES["date"]),
    "time": (datetime.time, TIMES["time"]),
    "duration": (datetime.timedelta, TIMES["duration"]),
    "uuid": (uuid.UUID, uuid.UUID),
    "decimal": (decimal.Decimal, decimal.Decimal),
    "bytes": (bytes, as_bytes),
}


class KeptType(NamedTuple):
    """A column's Arrow type, and what makes a value of it from one of JSON."""

    type: Any
    restore: Callable[[Any], Any]


def kind_of(value: Any) -> str:
    """Return what `of_kinds` needs to know of a value of JSON."""
    if type(value) is not int:
        return _KINDS.get(type(value), "text")
    return "integer" if abs(value) <= 2**53 else "long" if abs(value) < 2**63 else "text"


def of_kinds(kinds: Collection[str]) -> InputType:
    """Return the type that holds values of all these kinds exactly."""
    found = set(kinds) - {"null"}
    fitting = {
        **{name: {name} for name in ("boolean", "date", "time", "duration")},
        "timestamp": {"date", "timestamp"},
        "integer": {"integer", "long"},
        "number": {"integer", "number"},
    }
    return next((name for name, holds in fitting.items() if found and found <= holds), "text")


def python_type(value: Any) -> str:
    """Name a value's type if it travels as text and can be restored; or else return ""."""
    return next((name for name, (kind, _) in _PYTHON_TYPES.items() if isinstance(value, kind)), "")


def of_values(values: Iterable[Any], first_type: str) -> InputType:
    """Return the type that holds some values of JSON exactly, given the first's `python_type`."""
    if not first_type:
        return of_kinds({*map(kind_of, values)})
    import pyarrow as pa

    kinds = set()
    try:
        for text in values:
            if plain_value(value := _PYTHON_TYPES[first_type][1](text)) != text:
                return "text"
            if getattr(value, "tzinfo", None):  # offsets differ between summer and winter
                value = value.astimezone(datetime.UTC)
            kinds.add(pa.uuid() if first_type == "uuid" else pa.scalar(value).type)
        return reduce(common_type, sorted(map(of_arrow, kinds)))
    except (ArithmeticError, AttributeError, TypeError, ValueError):
        return "text"


def of_arrow(kind: Any) -> InputType:
    """Return an Arrow type as text."""
    import pyarrow as pa

    return _ARROW + base64.b64encode(pa.schema({"": kind}).serialize()).decode()


def is_float32(name: InputType) -> bool:
    """Return whether a column holds floats, at any depth, and all of them have 32 bits."""
    return name.startswith(_ARROW) and _float_widths(_as_arrow(name)) == {32}


def _float_widths(kind: Any) -> set[int]:
    import pyarrow as pa

    if pa.types.is_floating(kind):
        return {kind.bit_width}
    return {width for i in range(kind.num_fields) for width in _float_widths(kind.field(i).type)}


def common_type(one: InputType, other: InputType) -> InputType:
    """Return the type for a column that two files have."""
    if one == other or not (one.startswith(_ARROW) and other.startswith(_ARROW)):
        return one if one == other else of_kinds({one, other})
    import pyarrow as pa

    kinds = _as_arrow(one), _as_arrow(other)
    if pa.uint64() in kinds and any(map(pa.types.is_signed_integer, kinds)):
        return of_arrow(pa.decimal128(_INTEGER_DIGITS))
    with suppress(pa.ArrowException):
        schemas = [pa.schema({"": kind}) for kind in kinds]
        wide = pa.unify_schemas(schemas, promote_options="permissive")[0].type
        if all(_holds(wide, kind) for kind in kinds):
            return of_arrow(wide)
    return "text"


def _holds(wide: Any, kind: Any) -> bool:
    """Return whether Arrow's promotion of a type keeps every value exact."""
    from pyarrow import types

    if wide == kind or types.is_null(kind):
        return True
    if types.is_dictionary(kind):
        return _holds(wide.value_type, kind.value_type)
    if types.is_struct(kind):
        return all(_holds(wide.field(field.name).type, field.type) for field in kind)
    if kind.num_fields:
        return _holds(wide.field(0).type, kind.field(0).type)
    if types.is_decimal(wide):
        digits = kind.precision - kind.scale if types.is_decimal(kind) else _INTEGER_DIGITS
        return bool(wide.precision - wide.scale >= digits)
    if types.is_integer(kind):
        return bool(types.is_integer(wide) and wide.bit_width > kind.bit_width)
    if types.is_string(kind) or types.is_large_string(kind):
        return bool(types.is_large_string(wide))
    # Nanoseconds reach only the years 1677 to 2262.
    return not types.is_decimal(kind) and getattr(wide, "unit", None) != "ns"


@lru_cache(maxsize=4096)
def kept_type(name: InputType) -> KeptType:
    """Return how to write a column. One that Parquet or JSON could not carry is text."""
    import pyarrow as pa

    try:
        return _kept(_as_arrow(name))
    except NotImplementedError:
        return KeptType(pa.string(), as_text)


def _as_arrow(name: InputType) -> Any:
    import pyarrow as pa

    if name in _SIMPLE:
        return pa.type_for_alias(_SIMPLE[name])
    if name in LIST_TYPES:
        in_cell = pa.struct({"start": pa.int64(), "end": pa.int64(), "cell": pa.string()})
        items = {"texts": pa.string(), "offsets": pa.list_(pa.int64()), "cell offsets": in_cell}
        return pa.list_(items[name])
    data = pa.py_buffer(base64.b64decode(name.removeprefix(_ARROW)))
    return pa.ipc.read_schema(data)[0].type


def _kept(kind: Any) -> KeptType:
    import pyarrow as pa

    types = pa.types
    if types.is_dictionary(kind):
        values = _kept(kind.value_type)
        is_text = types.is_string(values.type) or types.is_large_string(values.type)
        # Each row group gets its own dictionary, which may outgrow the input's index.
        return values._replace(type=pa.dictionary(pa.int32(), pa.string())) if is_text else values
    if types.is_struct(kind) and kind.num_fields:
        parts = {field.name: _kept(field.type) for field in kind}
        return _nullable(
            pa.struct({name: part.type for name, part in parts.items()}),
            lambda value: {name: part.restore(value.get(name)) for name, part in parts.items()},
        )
    if types.is_map(kind):
        keys, items = _kept(kind.key_type), _kept(kind.item_type)
        return _nullable(
            pa.map_(keys.type, items.type),
            lambda pairs: [(keys.restore(key), items.restore(item)) for key, item in pairs],
        )
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        # Parquet cannot hold a null in a list of fixed size, and a failed row may need one.
        item, make = (
            _kept(kind.value_type),
            pa.large_list if types.is_large_list(kind) else pa.list_,
        )
        return _nullable(make(item.type), lambda values: [*map(item.restore, values)])
    if types.is_timestamp(kind):
        return _nullable(kind, lambda text: _since_epoch(text, kind.unit))
    if types.is_time(kind) or types.is_duration(kind):
        return _nullable(kind, lambda text: _elapsed(text, kind.unit))
    if types.is_string_view(kind) or types.is_binary_view(kind):
        return _kept(pa.string() if types.is_string_view(kind) else pa.binary())
    scalars: Mapping[Callable[[Any], bool], Callable[[Any], Any]] = {
        types.is_string: as_text,
        types.is_large_string: as_text,
        types.is_null: _same,
        types.is_boolean: _same,
        types.is_integer: _same,
        types.is_floating: float,
        types.is_decimal: decimal.Decimal,
        types.is_binary: as_bytes,
        types.is_large_binary: as_bytes,
        types.is_fixed_size_binary: as_bytes,
        types.is_date: datetime.date.fromisoformat,
    }
    if kind == pa.uuid():
        return _nullable(pa.binary(16), lambda text: uuid.UUID(text).bytes)
    for is_kind, restore in scalars.items():
        if is_kind(kind):
            return _nullable(kind, restore)
    raise NotImplementedError(kind)


def _nullable(kind: Any, restore: Callable[[Any], Any]) -> KeptType:
    return KeptType(kind, lambda value: None if value is None else restore(value))


def _same(value: Any) -> Any:
    return value


def _since_epoch(text: str, unit: str) -> int:
    time = datetime.datetime.fromisoformat(text)
    epoch = datetime.datetime(1970, 1, 1, tzinfo=time.tzinfo and datetime.UTC)
    beyond = re.search(r"\.\d{6}(\d{3})", text)
    nanoseconds = (time - epoch) // _MICROSECOND * 1000 + (int(beyond[1]) if beyond else 0)
    return nanoseconds // _NANOSECONDS_PER[unit]


def _elapsed(text: str, unit: str) -> int:
    """Return a duration, or a time of day, as a count."""
    if not (match := _CLOCK.fullmatch(text)):
        raise ValueError(f"{text} is not a duration")
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups()[:4])
    seconds += ((days * 24 + hours) * 60 + minutes) * 60
    return (seconds * 10**9 + int((match[5] or "").ljust(9, "0"))) // _NANOSECONDS_PER[unit]
