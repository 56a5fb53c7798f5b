"""A job's input: one file or many, of any supported kind, read as one run of rows."""

import gzip
import hashlib
import io
import json
import logging
import re
import shutil
import sys
import zlib
from collections import deque
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple, Self, cast

from dfastllm.api.validation import invalid
from dfastllm.errors import ValidationError
from dfastllm_producer.inputs.arrow import read_table, table_types
from dfastllm_producer.inputs.column_types import InputType, common_type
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
from dfastllm_producer.inputs.json import (
    json_format,
    read_json_lines,
    read_json_values,
)
from dfastllm_producer.inputs.listing import (
    InputFormat,
    ListedFile,
    ListingRules,
    list_files,
    named_format,
)
from dfastllm_producer.inputs.records import (
    InputRecord,
    column_key,
    unreadable,
)
from dfastllm_producer.inputs.text import ERRORS, detect_encoding, has_bom, read_prompts
from dfastllm_producer.on_disk import InputFile, Spool

_KINDS = {"json": "jsonl", "arrow": "parquet", "xlsx": "csv"}  # whose rows are alike
_FILES_PER_CHECK = 16


logger = logging.getLogger(__name__)

_PEEK_CHARACTERS = 2**16
# More than a bracket, because prompts begin with those too: [INST], {name}.
_JSON_START = re.compile(r"""\[\s*[{"\]]|\{\s*["'}]|\{.*\n\s*\{\s*["]""")
_BY_START: dict[bytes, InputFormat] = {
    b"PAR1": "parquet",
    b"ARROW1\0": "arrow",
    b"\xff\xff\xff\xff": "arrow",
    b"PK\x03\x04": "xlsx",
    b"\xd0\xcf\x11\xe0": "xlsx",  # an old one, or one with a password: its reader says so
}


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
                    readers = {
                        "jsonl": read_json_lines,
                        "json": read_json_values,
                        "text": read_prompts,
                    }
                    yield from readers[self.format](text)
                elif self.header:
                    yield from read_sheet(text, self.header, self._warn_of_quote)

    def _inspect(self, spool: Spool, options: ReadOptions, named: InputFormat | None) -> None:
        self._is_gzip = self._file.read(2) == b"\x1f\x8b"
        self.has_bom = has_bom(self._bytes())
        format = options.format or _binary_format(self._bytes().read(8)) or named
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
            self.encoding = self.encoding or detect_encoding(self._bytes())
            self.format = self._settle_format(options, named)

    def _settle_format(self, options: ReadOptions, named: InputFormat | None) -> InputFormat:
        chosen = "csv" if options.columns else options.format
        with self._text() as text:
            start = text.read(_PEEK_CHARACTERS).lstrip("\ufeff \t\n")
        if not chosen and (named in ("json", "jsonl") or (not named and _JSON_START.match(start))):
            return json_format(start, named)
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
        text = io.TextIOWrapper(self._bytes(), self.encoding, ERRORS, newline)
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


class Inputs:
    """Files, folders, globs and URLs. See `ReadOptions` for most arguments.

    A folder such as `n=3` gives data, so if its name is `reserved`, its column is `input_n`.

    Attributes:
        name: What messages call it.
        sources: Its files, in order.
        file_digests: Theirs, once `digest` has been called.
    """

    def __init__(
        self,
        names: Sequence[str],
        wanted: Collection[str],
        format: InputFormat | None = None,
        encoding: str | None = None,
        sheet: str | None = None,
        reserved: Collection[str] = (),
        columns: Sequence[str] | None = None,
        listing: ListingRules = ListingRules(),  # noqa: B008
    ) -> None:
        self._options = ReadOptions(wanted, format, encoding, sheet, reserved, columns)
        listed = list_files(names, listing, any_extension=format is not None)
        self._files = [_apart_from_settings(file, reserved) for file in listed]
        self.file_digests: list[str] = []
        self._has_several = len(self._files) > 1
        self.sources: list[Source] = []
        with ExitStack() as stack:
            spool = stack.enter_context(closing(Spool()))
            for file in self._files:
                source = Source(file, spool, self._options)
                self.sources.append(stack.enter_context(closing(source)))
                self._release(source)
            self._check_alike()
            self._spell_alike()
            self._stack = stack.pop_all()
        self.name = "the input" if self._has_several else self.sources[0].name
        self._unchecked = deque(self.sources)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def is_sheet(self) -> bool:
        """Whether every cell is text."""
        return any(source.format in ("csv", "xlsx") for source in self.sources)

    @property
    def has_bom(self) -> bool:
        """Whether it seems to come from Excel, which needs a byte order mark to read UTF-8."""
        return any(source.has_bom or source.format == "xlsx" for source in self.sources)

    @property
    def place(self) -> str:
        """What its records are counted in."""
        return "row" if self.sources[0].format in ("parquet", "arrow", "xlsx") else "line"

    @property
    def columns(self) -> list[str] | None:
        """The names that its files state, with or without rows. None for a file that is blank."""
        stated = [s.header.columns if s.header else [*s.types] for s in self.sources]
        names = [*dict.fromkeys(name for each in stated for name in each)]
        return names if names or self.sources[0].format == "json" else None

    @property
    def read_options(self) -> list[str | None]:
        """Its formats and encodings or sheets, so that a job is not resumed with other rows."""
        ways = (
            (each.format, each.sheet if each.format == "xlsx" else each.encoding)
            for each in self.sources
        )
        facts = [fact for way in dict.fromkeys(ways) for fact in way]
        return [*facts, *(self._options.columns or ())]

    def declared_types(self) -> dict[str, InputType]:
        """Return the columns' types by `column_key`, as far as the files state them."""
        types: dict[str, InputType] = {}
        for source, file in zip(self.sources, self._files, strict=True):
            texts = [
                *file.partition,
                *(source.header.columns if source.format == "csv" and source.header else ()),
            ]
            for name, kind in (dict.fromkeys(texts, "text") | source.types).items():
                key = column_key(name)
                types[key] = common_type(types.get(key, kind), kind)
        return types

    def digest(self) -> str:
        """Hash its bytes. Several files are hashed in their order, whatever their names."""
        self.file_digests, partitions = [], [file.partition for file in self._files]
        for source in self.sources:
            self.file_digests.append(source.digest())
            self._release(source)
        if partitions == [{}]:
            return self.file_digests[0]
        return hashlib.sha256(json.dumps([self.file_digests, partitions]).encode()).hexdigest()

    def check_unchanged(self, *, is_quick: bool = False) -> None:
        """See `Source.check_unchanged`. A quick check takes the next few files in turn."""
        for _ in range(min(_FILES_PER_CHECK, len(self.sources)) if is_quick else len(self.sources)):
            self._unchecked[0].check_unchanged()
            self._unchecked.rotate(-1)

    def records(self) -> Generator[InputRecord]:
        """Read from the start. Only one reading can go on at a time."""
        for source, file in zip(self.sources, self._files, strict=True):
            try:
                with closing(source.records()) as records:
                    if self._has_several or file.partition:
                        name = source.name.encode(errors="backslashreplace").decode()
                        yield from (_placed(each, name, file.partition) for each in records)
                    else:
                        yield from records
            finally:
                self._release(source)

    def _release(self, source: Source) -> None:
        """There may be more files than a process can have open."""
        if self._has_several:
            source.release()

    def _check_alike(self) -> None:
        by_kind: dict[str, Source] = {}
        for source in self.sources:
            by_kind.setdefault(_KINDS.get(source.format, source.format), source)
        if len(by_kind) > 1:
            first, other, *_ = by_kind.values()
            raise unreadable(
                f"{first.name} is {first.format} and {other.name} is {other.format}, but a job "
                "reads one kind: choose the files with a glob, such as 'data/*.parquet'"
            )
        lacking = [each for each in self.sources if each.header and not each.header.cells_needed]
        if 0 < len(lacking) < len(self.sources):
            raise unreadable(
                f"{lacking[0].name} has no header with the job's columns, as the other files do: "
                "give each file its own"
            )

    def _spell_alike(self) -> None:
        """Give a column that sheets spell differently the first one's name."""
        spellings: dict[str, str] = {}
        for header in filter(None, (source.header for source in self.sources)):
            names = [spellings.setdefault(column_key(name), name) for name in header.names]
            if len({*names}) == len({*header.names}):  # or two of its own would become one
                header.names[:] = names


def _apart_from_settings(file: ListedFile, reserved: Collection[str]) -> ListedFile:
    columns = {"input_" * (column_key(n) in reserved) + n: v for n, v in file.partition.items()}
    return file._replace(partition=columns)


def _placed(record: InputRecord, file: str, partition: Mapping[str, str | None]) -> InputRecord:
    line, fields, problem, _, typed, error_cells = record
    if partition and fields:
        own = set(map(column_key, fields))
        fields |= {name: value for name, value in partition.items() if column_key(name) not in own}
    return InputRecord(line, fields, problem, file, typed, error_cells)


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


def _binary_format(start: bytes) -> InputFormat | None:
    """Return the format that a file's first bytes tell, if it is not text."""
    return next((format for mark, format in _BY_START.items() if start.startswith(mark)), None)
