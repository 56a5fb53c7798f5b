"""Reading Parquet, a batch at a time."""

import datetime
import math
from collections.abc import Iterator, Mapping
from typing import IO, Any

from dfastllm.errors import describe
from dfastllm.extras import require_extra
from dfastllm_producer.files.records import Record, unreadable, without_json_number

_BATCH_ROWS = 512


def read_parquet(stream: IO[bytes]) -> Iterator[Record]:
    """Yield a record for each row, with values that JSON can hold."""
    require_extra("parquet")
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        batches = file.iter_batches(_BATCH_ROWS, use_threads=False)
        rows = (row for batch in batches for row in batch.to_pylist())
        for number, row in enumerate(rows, start=1):
            yield Record(number, _plain(row))
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise unreadable(f"it is not readable Parquet ({describe(error)})") from error


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else without_json_number(value)
    if isinstance(value, Mapping):
        return {str(name): _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)
