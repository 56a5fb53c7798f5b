"""Output files: JSONL, CSV and Parquet. Each takes output rows as lines of JSON."""

import codecs
import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO, Any, Literal, Protocol, TypeAlias, cast

from dfastllm.errors import ValidationError
from dfastllm.extras import require_extra
from dfastllm_producer.files.columns import TableLayout, as_text, free_name, typed_cell
from dfastllm_producer.files.on_disk import OutputFile

OutputFormat: TypeAlias = Literal["jsonl", "csv", "tsv", "parquet"]

_BY_EXTENSION: dict[str, OutputFormat] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
}
_USAGE = ("prompt_tokens", "completion_tokens", "forward_passes")
_SHEET_COLUMNS = ("id", "text", "finish_reason", *_USAGE, "error", "choices")
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"-[0-9]+([.,][0-9]+)?(e[+-]?[0-9]+)?")
_ROW_GROUP_BYTES = 4 * 2**20


class Writer(Protocol):
    """Appends rows to an output."""

    def write(self, lines: Sequence[str]) -> None:
        """Add rows, each a line of JSON."""

    def close(self) -> None:
        """Complete the file."""


def output_format(name: str, *, is_openai: bool) -> OutputFormat:
    """Return the format that an output's extension asks for; JSONL for "-"."""
    format = "jsonl" if name == "-" else _BY_EXTENSION.get(Path(name).suffix.lower())
    if format is None:
        message = f"cannot tell a format from {name}: end it with .jsonl, .csv, .tsv or .parquet"
        raise ValidationError(message, field="output")
    if is_openai and format != "jsonl":
        raise ValidationError("OpenAI Batch lines are answered in a .jsonl file", field="output")
    if format == "parquet":
        require_extra("parquet")
    return format


@contextmanager
def open_writer(name: str, format: OutputFormat, layout: TableLayout) -> Iterator[Writer]:
    """Start an output anew. It raises `StorageError` if rows no longer reach that file."""
    with (
        OutputFile(name) as file,
        closing(_writer(cast(IO[bytes], file), format, layout)) as writer,
    ):
        yield _CheckedWriter(writer, file)
    file.check()


class _CheckedWriter:
    def __init__(self, writer: Writer, file: OutputFile) -> None:
        self._writer = writer
        self._file = file
        self.close = writer.close

    def write(self, lines: Sequence[str]) -> None:
        self._writer.write(lines)
        self._file.check()


def is_start_of(
    path: Path, format: OutputFormat, layout: TableLayout, pages: Iterable[Sequence[str]]
) -> bool:
    """Return whether a file holds nothing but what writing these rows gives, perhaps cut short."""
    with path.open("rb") as existing:
        comparison = _Comparison(existing)
        with closing(_writer(cast(IO[bytes], comparison), format, layout)) as writer:
            for lines in pages:
                writer.write(lines)
        return comparison.agrees and not _has_more(existing)


class _Comparison(io.RawIOBase):
    """Checks what is written to it against a file."""

    def __init__(self, existing: IO[bytes]) -> None:
        self._existing = existing
        self.agrees = True

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        expected = bytes(data)
        found = self._existing.read(len(expected))
        if found != expected:
            self.agrees &= expected.startswith(found.rstrip(b"\0")) and not _has_more(
                self._existing
            )
        return len(expected)


def _has_more(file: IO[bytes]) -> bool:
    """Whether anything follows but the zeros that a power cut can leave."""
    return any(block.strip(b"\0") for block in iter(lambda: file.read(2**20), b""))


def _writer(file: IO[bytes], format: OutputFormat, layout: TableLayout) -> Writer:
    if format == "jsonl":
        return _JsonLinesWriter(file)
    if format == "parquet":
        return _ParquetWriter(file, layout)
    return _SheetWriter(file, layout, "," if format == "csv" else "\t")


class _JsonLinesWriter:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def write(self, lines: Sequence[str]) -> None:
        self._file.write("".join(f"{line}\n" for line in lines).encode())

    def close(self) -> None:
        """Every write is complete in itself."""


class _SheetWriter:
    def __init__(self, file: IO[bytes], layout: TableLayout, delimiter: str) -> None:
        self._file = file
        self._layout = layout
        self._delimiter = delimiter
        header = [*_SHEET_COLUMNS, *layout.answer_names(_SHEET_COLUMNS)]
        for name in ["input"] if layout.inputs is None else layout.inputs:
            header.append(free_name(name, header, "input_"))
        if layout.has_bom:
            file.write(codecs.BOM_UTF8)
        self._write_cells([header])

    def write(self, lines: Sequence[str]) -> None:
        self._write_cells([self._cells(json.loads(line)) for line in lines])

    def close(self) -> None:
        """Every write is complete in itself."""

    def _cells(self, row: dict[str, Any]) -> list[Any]:
        error = row["error"] and f"{row['error']['type']}: {row['error']['message']}"
        cells = [row["id"], row["text"], row["finish_reason"], *map(row["usage"].get, _USAGE)]
        inputs, answers = self._layout.inputs, self._layout.answers
        kept = [row["input"]] if inputs is None else map(row["input"].get, inputs)
        parts = (column.value(row) for column in answers)
        return [*cells, error, self._layout.choices_of(row), *parts, *kept]

    def _write_cells(self, rows: list[list[Any]]) -> None:
        text = io.StringIO()
        # All quoted, so that a spreadsheet that splits at ";" cannot start a formula inside a cell.
        writer = csv.writer(text, delimiter=self._delimiter, quoting=csv.QUOTE_ALL)
        guard = _inert if self._layout.guards_formulas else str
        writer.writerows([guard(as_text(cell) or "") for cell in row] for row in rows)
        self._file.write(text.getvalue().encode())


class _ParquetWriter:
    def __init__(self, file: IO[bytes], layout: TableLayout) -> None:
        import pyarrow as pa
        import pyarrow.parquet

        text, columns, self._layout = pa.string(), layout.inputs, layout
        self._schema = pa.schema(
            {
                "id": text,
                "text": text,
                "finish_reason": text,
                "usage": pa.struct({name: pa.int64() for name in _USAGE}),
                "error": pa.struct({"type": text, "message": text}),
                "input": pa.struct(dict.fromkeys(columns, text)) if columns else text,
                "choices": text,
            }
        )
        types = {"text": text, "integer": pa.int64(), "number": pa.float64(), "boolean": pa.bool_()}
        self._answers = dict(
            zip(layout.answer_names(self._schema.names), layout.answers, strict=True)
        )
        for name, column in self._answers.items():
            self._schema = self._schema.append(pa.field(name, types[column.type]))
        self._to_table = pa.Table.from_pylist
        self._writer = pyarrow.parquet.ParquetWriter(file, self._schema)
        self._lines: list[str] = []
        self._size = 0

    def write(self, lines: Sequence[str]) -> None:
        for line in lines:  # one by one, so that the same rows always give the same bytes
            self._lines.append(line)
            self._size += len(line)
            if self._size >= _ROW_GROUP_BYTES:
                self._write_row_group()

    def close(self) -> None:
        self._write_row_group()
        self._writer.close()

    def _write_row_group(self) -> None:
        rows = [json.loads(line) for line in self._lines]
        for row in rows:
            row["id"], row["choices"] = as_text(row["id"]), as_text(self._layout.choices_of(row))
            row |= {
                name: typed_cell(each.value(row), each.type) for name, each in self._answers.items()
            }
            cells = {name: as_text(value) for name, value in row["input"].items()}
            row["input"] = cells if self._layout.inputs else as_text(row["input"])
        if rows:
            self._writer.write_table(self._to_table(rows, self._schema))
        self._lines, self._size = [], 0


def _inert(cell: str) -> str:
    """Keep a spreadsheet from running a cell as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell
