"""An input file of any supported kind, which can be read more than once."""

import gzip
import hashlib
import io
import json
import logging
import re
import shutil
import sys
import zlib
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple, cast

from dfastllm.api.validation import invalid
from dfastllm.errors import ValidationError
from dfastllm_producer.inputs import text as text_files
from dfastllm_producer.inputs.arrow import read_table, table_types
from dfastllm_producer.inputs.column_types import InputType
from dfastllm_producer.inputs.csv import (
    Header,
    check_names,
    find_header,
    given_header,
    has_even_rows,
    read_sheet,
    warn_of_title,
    with_quoting,
)
from dfastllm_producer.inputs.excel import Worksheet
from dfastllm_producer.inputs.formats import InputFormat, binary_format, named_format
from dfastllm_producer.inputs.json import (
    check_is_not_indented,
    read_json_lines,
    read_json_values,
)
from dfastllm_producer.inputs.listing import ListedFile
from dfastllm_producer.inputs.records import TOO_LONG, UNDECODED, InputRecord, unreadable
from dfastllm_producer.on_disk import InputFile, Spool

logger = logging.getLogger(__name__)

_PEEK_CHARACTERS = 2**16
# More than a bracket, because prompts begin with those too: [INST], {name}.
_JSON_START = re.compile(r"""\[\s*[{"\]]|\{\s*["'}]|\{.*\n\s*\{\s*["]""")


class ReadOptions(NamedTuple):
    """How to read every file of an input.

    Attributes:
        wanted: The columns that tell a sheet's header.
        format: Overrides the extension and the content.
        encoding: Overrides detection.
        sheet: Which of a workbook's sheets to read.
        settings: The `column_key`s of the columns that are not just data.
        columns: The names of the columns, if the files have no header.
    """

    wanted: Collection[str]
    format: InputFormat | None
    encoding: str | None
    sheet: str | None
    settings: Collection[str]
    columns: Sequence[str] | None


class Source:
    """One file. Standard input, pipes and remote files are first copied to the spool.

    Attributes:
        types: Those of its columns, if the format states them.
        header: A sheet's, unless it is empty.
    """

    def __init__(self, file: ListedFile, spool: Spool, options: ReadOptions) -> None:
        self.name = "standard input" if file.name == "-" else file.name
        self.encoding, self.sheet = _check_encoding(options.encoding), options.sheet
        self.types: dict[str, InputType] = {}
        self.header: Header | None = None
        self._has_warned_of_quote = False
        self._file, self._on_disk = _open_seekable(file, spool)
        try:
            with self._naming_the_file():
                self._inspect(spool, options, named_format(file.name))
                if self.header:
                    check_names(self.header, options.wanted, options.settings)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Close the file."""
        self._file.close()

    def release(self) -> None:
        """Give up the file's descriptor until it is next read."""
        if self._on_disk:
            self._on_disk.release()

    def digest(self) -> str:
        """Hash the file's bytes."""
        self._file.seek(0)
        return _digest(self._file)

    def check_unchanged(self) -> None:
        """Raise `StorageError` if the file has been saved with other content since it was opened.

        Reading never gives changed bytes, with or without this call.
        """
        if self._on_disk:
            self._on_disk.check()

    def records(self) -> Generator[InputRecord]:
        """Read from the start. Only one reading can go on at a time."""
        with self._naming_the_file():
            if self.format in ("parquet", "arrow"):
                yield from read_table(self._bytes(), self.format)
                return
            if self.format == "xlsx":
                yield from self._worksheet.records()
                return
            with self._text(keeps_line_ends=self.format == "csv") as text:
                if self.format != "csv":
                    readers = {"jsonl": read_json_lines, "json": read_json_values, "text": _prompts}
                    yield from readers[self.format](text)
                elif self.header:
                    yield from read_sheet(text, self.header, self._warn_of_quote)

    def _inspect(self, spool: Spool, options: ReadOptions, named: InputFormat | None) -> None:
        self._is_gzip = self._file.read(2) == b"\x1f\x8b"
        self.has_bom = text_files.has_bom(self._bytes())
        format = options.format or binary_format(self._bytes().read(8)) or named
        if self.sheet is not None and format != "xlsx":
            raise unreadable("--sheet is for a workbook, and this is none")
        if options.columns and format not in (None, "csv", "xlsx", "text"):
            raise unreadable(f"--columns is for CSV or a workbook, and this is {format}")
        if format in ("parquet", "arrow"):
            self.format: InputFormat = format
            self.types = table_types(self._bytes(), format)
        elif format == "xlsx":
            self.format = format
            self._worksheet = Worksheet(
                self._bytes(), self.sheet, options.wanted, spool, options.columns, options.settings
            )
            self.sheet, self.header = self._worksheet.title, self._worksheet.header
            self.types = self._worksheet.types
        else:
            self.encoding = self.encoding or text_files.detect_encoding(self._bytes())
            self.format = self._settle_format(options, named)

    def _settle_format(self, options: ReadOptions, named: InputFormat | None) -> InputFormat:
        chosen = "csv" if options.columns else options.format
        with self._text() as text:
            start = text.read(_PEEK_CHARACTERS).lstrip("\ufeff \t\n")
        if not chosen and (named in ("json", "jsonl") or (not named and _JSON_START.match(start))):
            return _json_format(start, named)
        if chosen not in (None, "csv"):
            return chosen
        with self._text(keeps_line_ends=True) as text:
            if options.columns:
                header = given_header(text, options.columns, options.wanted)
            else:
                header = find_header(text, options.wanted)
            header = header and with_quoting(text, header)
        if (chosen or named) != "csv" and not self._is_sheet(header, is_named_text=named == "text"):
            return "text"
        self.header = header
        warn_of_title(header, "line")
        return "csv"

    def _is_sheet(self, header: Header | None, *, is_named_text: bool) -> bool:
        """Tell a sheet from a prompt on each line. Excel saves tab-separated sheets as .txt."""
        if not header or not header.cells_needed:
            return False
        with self._text() as text:
            if (header.delimiter == "\t" or not is_named_text) and has_even_rows(text, header):
                return True
        if not header.has_title:
            doubt = f"line {header.line} looks like a header"
            if not is_named_text:
                raise unreadable(f"{doubt}, but the rows do not fit it: give --input-format")
            logger.warning("%s, but is run as a prompt (--input-format csv reads a sheet)", doubt)
        return False

    def _warn_of_quote(self, line: int) -> None:
        if not self._has_warned_of_quote:
            self._has_warned_of_quote = True
            logger.warning("a quote at line %d is taken as text, or it would join rows", line)

    def _bytes(self) -> IO[bytes]:
        self._file.seek(0)
        return cast(IO[bytes], gzip.GzipFile(fileobj=self._file)) if self._is_gzip else self._file

    @contextmanager
    def _text(self, *, keeps_line_ends: bool = False) -> Iterator[IO[str]]:
        newline = "" if keeps_line_ends else None
        text = io.TextIOWrapper(self._bytes(), self.encoding, text_files.ERRORS, newline)
        try:
            yield text
        finally:
            if not self._file.closed:
                text.detach()

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except ValidationError as error:
            raise unreadable(f"cannot read {self.name}: {error.message}") from None
        except (OSError, EOFError, zlib.error, UnicodeError) as error:
            raise unreadable(f"cannot read {self.name}: {error}") from None


def has_digest(path: Path, digests: Sequence[str | None]) -> bool:
    """Return whether a file exists, and its `Source.digest` starts with one of these."""
    if not any(digests) or not path.is_file():
        return False
    with path.open("rb") as file:
        return _digest(file).startswith(tuple(filter(None, digests)))


def _digest(file: IO[bytes]) -> str:
    return hashlib.file_digest(cast(io.BufferedReader, file), "sha256").hexdigest()


def _check_encoding(name: str | None) -> str | None:
    try:
        return None if name is None else io.TextIOWrapper(io.BytesIO(), name).encoding
    except LookupError:
        raise invalid("encoding", name, "must be a name such as utf-8, cp1251 or gbk") from None


def _open_seekable(file: ListedFile, spool: Spool) -> tuple[IO[bytes], InputFile | None]:
    if file.download:
        return spool.add(file.download), None
    if file.name == "-":
        return spool.add(partial(shutil.copyfileobj, sys.stdin.buffer)), None
    try:
        stream = io.FileIO(file.name)
    except OSError as error:
        raise unreadable(f"cannot read {file.name}: {error.strerror}") from None
    if not stream.seekable():
        with stream:
            return spool.add(partial(shutil.copyfileobj, stream)), None
    on_disk = InputFile(file.name, stream)
    return io.BufferedReader(on_disk), on_disk


def _json_format(start: str, named: InputFormat | None) -> InputFormat:
    """Tell a row on each line from an array or indented objects, whatever the extension."""
    first, _, rest = start.partition("\n")
    if first.startswith("{"):
        return "json" if first.strip() == "{" else "jsonl"
    if not first.startswith("["):
        check_is_not_indented(start)
        return "jsonl"
    try:
        json.loads(first)
    except (ValueError, RecursionError):
        is_line = named == "jsonl" and first.rstrip().endswith("]")
        return "jsonl" if is_line and rest.strip() else "json"
    return "jsonl" if rest.strip() else "json"


def _prompts(stream: IO[str]) -> Iterator[InputRecord]:
    for number, line in text_files.whole_lines(stream):
        if line is None or text_files.has_undecoded_bytes(line):
            yield InputRecord(number, {}, TOO_LONG if line is None else UNDECODED)
        else:
            yield InputRecord(number, {"prompt": line})
