"""Reading Parquet and Arrow files, a batch at a time."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any

from dfastllm.errors import describe
from dfastllm.extras import require_extra
from dfastllm_producer.inputs.column_types import InputType, of_arrow
from dfastllm_producer.inputs.records import (
    MAX_ROW_CHARACTERS,
    TOO_LONG,
    InputRecord,
    check_distinct,
    plain_value,
    readable_rows,
    unreadable,
)

_BATCH_ROWS = 512
_LONGEST_KEPT = 1024
_SECONDS = re.compile(r"(:\d\d:\d\d)(\.\d{6})?")


def read_table(stream: IO[bytes], format: str) -> Iterator[InputRecord]:
    """Yield a record for each row, with values that JSON can hold."""
    with _opened(stream, format) as (_, batches):
        parts = (b[i : i + _BATCH_ROWS] for b in batches for i in range(0, len(b), _BATCH_ROWS))
        rows = (row for part in parts for row in _rows(part))
        for number, (fields, problem, typed) in enumerate(rows, start=1):
            yield InputRecord(number, fields, problem, None, typed)


def table_types(stream: IO[bytes], format: str) -> dict[str, InputType]:
    """Return the type of each column."""
    with _opened(stream, format) as (schema, _):
        return {field.name: of_arrow(field.type) for field in schema}


@contextmanager
def _opened(stream: IO[bytes], format: str) -> Iterator[tuple[Any, Iterable[Any]]]:
    require_extra("parquet")
    import pyarrow
    import pyarrow.ipc
    import pyarrow.parquet

    try:
        if format == "parquet":
            file = pyarrow.parquet.ParquetFile(
                stream, buffer_size=2**20, pre_buffer=False, coerce_int96_timestamp_unit="us"
            )
            schema, batches = file.schema_arrow, file.iter_batches(_BATCH_ROWS, use_threads=False)
        else:
            is_file = stream.read(6) == b"ARROW1"
            stream.seek(0)
            # Arrow's own threads would need the interpreter's lock to read a Python file.
            options = pyarrow.ipc.IpcReadOptions(use_threads=False)
            if is_file:
                file = pyarrow.ipc.open_file(stream, options=options)
                schema, batches = file.schema, map(file.get_batch, range(file.num_record_batches))
            else:
                batches = pyarrow.ipc.open_stream(stream, options=options)
                schema = batches.schema
        check_distinct(schema.names)
        yield schema, batches
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise unreadable(f"it is not readable {format.title()} ({describe(error)})") from error


def _rows(batch: Any) -> Iterator[tuple[dict[str, Any], str | None, dict[str, Any] | None]]:
    """Python's times cannot hold nanoseconds. Where there are any, they are read as counts."""
    import pyarrow as pa

    schema, has_nan = batch.schema, not batch.equals(batch)
    try:
        batch, counted = batch.cast(pa.schema(_retyped(f, _in_microseconds) for f in schema)), []
    except pa.ArrowInvalid:
        batch = batch.cast(pa.schema(_retyped(field, lambda _: pa.int64()) for field in schema))
        counted = [field for field in schema if field not in batch.schema]

    def read(rows: slice, names: Sequence[str]) -> list[dict[str, Any]]:
        return list(batch[rows].select(names).to_pylist())

    for row, problem in readable_rows(read, range(len(batch)), schema.names):
        row |= {f.name: _from_counts(row[f.name], f.type) for f in counted if f.name in row}
        sizes = {name: len(value) for name, value in row.items() if isinstance(value, str | bytes)}
        if sum(sizes.values()) > MAX_ROW_CHARACTERS:
            row = {n: value for n, value in row.items() if sizes.get(n, 0) <= _LONGEST_KEPT}
            problem = problem or TOO_LONG
        yield plain_value(row), problem, plain_value(row, nan="NaN") if has_nan else None


def _retyped(field: Any, change: Callable[[Any], Any]) -> Any:
    """Change each type in a field, at any depth, that counts nanoseconds."""
    import pyarrow as pa

    kind = field.type
    if pa.types.is_struct(kind):
        kind = pa.struct(_retyped(each, change) for each in kind)
    elif pa.types.is_map(kind):
        kind = pa.map_(_retyped(kind.key_field, change), _retyped(kind.item_field, change))
    elif pa.types.is_large_list(kind):
        kind = pa.large_list(_retyped(kind.value_field, change))
    elif pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        kind = pa.list_(_retyped(kind.value_field, change), getattr(kind, "list_size", -1))
    elif getattr(kind, "unit", None) == "ns":
        kind = change(kind)
    return field.with_type(kind)


def _in_microseconds(kind: Any) -> Any:
    import pyarrow as pa

    if pa.types.is_timestamp(kind):
        return pa.timestamp("us", kind.tz)
    return pa.duration("us") if pa.types.is_duration(kind) else pa.time64("us")


def _from_counts(value: Any, kind: Any) -> Any:
    """Return a value with each count of nanoseconds as a time's text."""
    import pyarrow as pa

    if isinstance(value, dict) and pa.types.is_struct(kind):
        return {field.name: _from_counts(value[field.name], field.type) for field in kind}
    if isinstance(value, tuple) and pa.types.is_struct(kind):  # an entry of a map
        return [_from_counts(item, field.type) for item, field in zip(value, kind, strict=True)]
    if isinstance(value, list) and kind.num_fields:
        return [_from_counts(item, kind.field(0).type) for item in value]
    if not isinstance(value, int) or getattr(kind, "unit", None) != "ns":
        return value
    text, rest = plain_value(pa.scalar(value // 1000, _in_microseconds(kind)).as_py()), value % 1000
    exact = _SECONDS.sub(lambda at: f"{at[1]}{at[2] or '.000000'}{rest:03}", text, count=1)
    return exact if rest else text
