"""Reading Parquet, a batch at a time."""

from collections.abc import Iterator
from typing import IO, Any

from dfastllm.errors import describe
from dfastllm.extras import require_extra
from dfastllm_producer.files.records import (
    MAX_ROW_CHARACTERS,
    TOO_LONG,
    InputRecord,
    check_distinct,
    plain_value,
    unreadable,
)

_BATCH_ROWS = 512


def read_parquet(stream: IO[bytes]) -> Iterator[InputRecord]:
    """Yield a record for each row, with values that JSON can hold."""
    require_extra("parquet")
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(
            stream, buffer_size=2**20, pre_buffer=False, coerce_int96_timestamp_unit="us"
        )
        check_distinct(file.schema_arrow.names)
        schema = pyarrow.schema(map(_in_microseconds, file.schema_arrow))
        batches = file.iter_batches(_BATCH_ROWS, use_threads=False)
        rows = (row for batch in batches for row in _rows(batch.cast(schema, safe=False)))
        for number, row in enumerate(rows, start=1):
            yield InputRecord(number, {}, row) if isinstance(row, str) else InputRecord(number, row)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise unreadable(f"it is not readable Parquet ({describe(error)})") from error


def _in_microseconds(field: Any) -> Any:
    """Python's times cannot hold the nanoseconds that pandas stores."""
    import pyarrow as pa

    kind = field.type
    if pa.types.is_struct(kind):
        kind = pa.struct(map(_in_microseconds, kind))
    elif pa.types.is_list(kind):
        kind = pa.list_(_in_microseconds(kind.value_field))
    elif getattr(kind, "unit", None) == "ns" and pa.types.is_timestamp(kind):
        kind = pa.timestamp("us", kind.tz)
    elif getattr(kind, "unit", None) == "ns":
        kind = pa.duration("us") if pa.types.is_duration(kind) else pa.time64("us")
    return field.with_type(kind)


def _rows(batch: Any) -> list[dict[str, Any] | str]:
    """Return each row's columns, or its problem."""
    try:
        return [TOO_LONG if _is_too_long(row) else plain_value(row) for row in batch.to_pylist()]
    except (ValueError, OverflowError) as error:
        if half := len(batch) // 2:
            return _rows(batch[:half]) + _rows(batch[half:])
        return [f"it holds a value that cannot be read ({describe(error)})"]


def _is_too_long(row: dict[str, Any]) -> bool:
    return sum(len(v) for v in row.values() if isinstance(v, str | bytes)) > MAX_ROW_CHARACTERS
