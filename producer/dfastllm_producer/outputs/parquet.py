"""A Parquet output."""

import json
import tempfile
from collections.abc import Sequence
from typing import IO, Any

from dfastllm_producer.inputs.column_types import KeptType, kept_type, of_values
from dfastllm_producer.on_disk import write_error
from dfastllm_producer.outputs.columns import UNKNOWN_TYPE, USAGE, TableLayout, as_text, typed_cell

_ROW_GROUP_BYTES = 4 * 2**20
_PART_ROWS = 512


class ParquetWriter:
    """See `Writer`."""

    def __init__(self, file: IO[bytes], layout: TableLayout) -> None:
        import pyarrow as pa
        import pyarrow.parquet

        text, columns, self._layout = pa.string(), layout.inputs, layout
        self._id = kept_type(layout.id_type or "text")
        self._inputs = {
            n: kept_type((layout.input_types or {}).get(n, "text")) for n in columns or ()
        }
        inputs = pa.struct({name: kept.type for name, kept in self._inputs.items()})
        self._schema = pa.schema(
            {
                "id": self._id.type,
                "text": text,
                "finish_reason": text,
                "usage": pa.struct({name: pa.int64() for name in USAGE}),
                "error": pa.struct({"type": text, "message": text}),
                "input": inputs if columns else text,
            }
        )
        self._flat = layout.columns(["choices"], reserved=self._schema.names)
        for name, kind, _ in self._flat:
            self._schema = self._schema.append(pa.field(name, kept_type(kind).type))
        self._to_table = pa.Table.from_pylist
        self._writer = pyarrow.parquet.ParquetWriter(file, self._schema)
        self._lines: list[str] = []
        self._size = 0

    def write(self, lines: Sequence[str]) -> None:
        """See `Writer`."""
        for line in lines:  # one by one, so that the same rows always give the same bytes
            self._lines.append(line)
            self._size += len(line)
            if self._size >= _ROW_GROUP_BYTES:
                self._write_row_group()

    def close(self) -> None:
        """See `Writer`."""
        self._write_row_group()
        self._writer.close()

    def _write_row_group(self) -> None:
        import pyarrow as pa

        # In parts, since rows take ten times the memory as Python's objects.
        starts = range(0, len(self._lines), _PART_ROWS)
        if parts := [self._as_table(self._lines[i : i + _PART_ROWS]) for i in starts]:
            self._writer.write_table(pa.concat_tables(parts).combine_chunks())
        self._lines, self._size = [], 0

    def _as_table(self, lines: Sequence[str]) -> Any:
        rows = [json.loads(line) for line in lines]
        for row in rows:
            row["id"] = _restored_id(self._id, row["id"])
            row |= {name: typed_cell(value(row), kind) for name, kind, value in self._flat}
            cells = {n: kept.restore(row["input"].get(n)) for n, kept in self._inputs.items()}
            row["input"] = cells if self._layout.inputs else as_text(row["input"])
        return self._to_table(rows, self._schema)


class IdTypingWriter:
    """A `ParquetWriter` for ids of unknown type. The rows wait on disk until all have been seen."""

    def __init__(self, file: IO[bytes], layout: TableLayout) -> None:
        self._file, self._layout = file, layout
        self._lines = tempfile.TemporaryFile()  # noqa: SIM115

    def write(self, lines: Sequence[str]) -> None:
        """See `Writer`."""
        try:
            self._lines.writelines(f"{line}\n".encode() for line in lines)
            self._lines.flush()
        except OSError as error:
            self._lines.raw.close()  # or closing would try the write again
            raise write_error("the output's temporary file", error) from None

    def close(self) -> None:
        """See `Writer`."""
        if self._lines.closed:
            return
        with self._lines:
            self._lines.seek(0)
            first_type = (self._layout.id_type or "").removeprefix(UNKNOWN_TYPE)
            id_type = of_values((json.loads(line)["id"] for line in self._lines), first_type)
            writer = ParquetWriter(self._file, self._layout._replace(id_type=id_type))
            self._lines.seek(0)
            for line in self._lines:
                writer.write([line.decode()])
        writer.close()


def _restored_id(kept: KeptType, row_id: Any) -> Any:
    """A row without an id has its number, which a column of times or UUIDs cannot hold."""
    import pyarrow as pa

    try:
        value = kept.restore(row_id)
        if type(row_id) is int:
            pa.scalar(value, kept.type)
    except (AttributeError, TypeError, ValueError, OverflowError):
        return None
    return value
