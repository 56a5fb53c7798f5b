"""Output files: JSONL, sheets and Parquet. Each takes output rows as lines of JSON."""

import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO, Any, Literal, Protocol, TypeAlias, cast

from dfastllm.errors import ValidationError
from dfastllm.extras import require_extra
from dfastllm_producer.on_disk import OutputFile
from dfastllm_producer.outputs.columns import UNKNOWN_TYPE, TableLayout
from dfastllm_producer.outputs.parquet import IdTypingWriter, ParquetWriter
from dfastllm_producer.outputs.sheets import MOST_WORKBOOK_ROWS, CsvWriter, WorkbookWriter

OutputFormat: TypeAlias = Literal["jsonl", "csv", "tsv", "xlsx", "parquet"]

_BY_EXTENSION: dict[str, OutputFormat] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".csv": "csv",
    ".tsv": "tsv",
    ".xlsx": "xlsx",
    ".parquet": "parquet",
}


class Writer(Protocol):
    """Appends rows to an output."""

    def write(self, lines: Sequence[str]) -> None:
        """Add rows, each a line of JSON."""

    def close(self) -> None:
        """Complete the file."""


def output_format(name: str, *, is_openai: bool, num_rows: int) -> OutputFormat:
    """Return the format that an output's extension asks for; JSONL for "-"."""
    format = "jsonl" if name == "-" else _BY_EXTENSION.get(Path(name).suffix.lower())
    if format is None:
        message = (
            f"cannot tell a format from {name}: end it with .jsonl, .csv, .tsv, .xlsx or .parquet"
        )
        raise ValidationError(message, field="output")
    if is_openai and format != "jsonl":
        raise ValidationError("OpenAI Batch lines are answered in a .jsonl file", field="output")
    if format in ("parquet", "xlsx"):
        require_extra("parquet" if format == "parquet" else "excel")
    if format == "xlsx" and num_rows > MOST_WORKBOOK_ROWS:
        message = f"a workbook holds {MOST_WORKBOOK_ROWS:,} rows, and the job has {num_rows:,}"
        raise ValidationError(f"{message}: write .csv or .parquet", field="output")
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
        is_unknown = (layout.id_type or "").startswith(UNKNOWN_TYPE)
        return (IdTypingWriter if is_unknown else ParquetWriter)(file, layout)
    if format == "xlsx":
        return WorkbookWriter(file, layout)
    return CsvWriter(file, layout, "," if format == "csv" else "\t")


class _JsonLinesWriter:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def write(self, lines: Sequence[str]) -> None:
        self._file.write("".join(f"{line}\n" for line in lines).encode())

    def close(self) -> None:
        """Every write is complete in itself."""
