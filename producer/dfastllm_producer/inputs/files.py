"""A job's whole input: one file or many, read as one run of rows."""

import hashlib
import json
from collections import deque
from collections.abc import Collection, Generator, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Self

from dfastllm_producer.inputs.column_types import InputType, common_type
from dfastllm_producer.inputs.formats import InputFormat
from dfastllm_producer.inputs.listing import ListedFile, ListingRules, list_files
from dfastllm_producer.inputs.records import InputRecord, column_key, unreadable
from dfastllm_producer.inputs.source import ReadOptions, Source
from dfastllm_producer.on_disk import Spool

_KINDS = {"json": "jsonl", "arrow": "parquet", "xlsx": "csv"}  # whose rows are alike
_FILES_PER_CHECK = 16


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
                self._rest(source)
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
            self._rest(source)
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
                self._rest(source)

    def _rest(self, source: Source) -> None:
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
    line, fields, problem, _, typed = record
    if partition and fields:
        own = set(map(column_key, fields))
        fields |= {name: value for name, value in partition.items() if column_key(name) not in own}
    return InputRecord(line, fields, problem, file, typed)
