"""Reading a sheet of an Excel workbook. The model reads each cell as the text that it shows."""

import datetime
import json
import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from itertools import islice
from typing import IO, Any, NamedTuple
from xml.parsers import expat

from dfastllm.errors import DFastLLMError, describe
from dfastllm.extras import require_extra
from dfastllm_producer.inputs.cell_formats import shown
from dfastllm_producer.inputs.column_types import kind_of, of_kinds
from dfastllm_producer.inputs.csv import (
    HEADER_WITHIN_LINES,
    Candidate,
    Header,
    as_records,
    choose_header,
    warn_of_title,
)
from dfastllm_producer.inputs.records import InputRecord, column_key, plain_value, unreadable
from dfastllm_producer.on_disk import Spool

_ZEROS = (0, datetime.time(), datetime.timedelta())  # as its format makes openpyxl read it
_ESCAPE = re.compile("_x(00[01][0-9A-Fa-f]|005[Ff])_")
_CODE = re.compile(r"^[^\d.]*0\d|\d[-) ]+\d(?!.*/)")  # a number shown as 00123 or 555-0100
_TIME_KINDS = {datetime.date: "date", datetime.time: "time", datetime.timedelta: "duration"}


class _Cell(NamedTuple):
    text: str = ""
    kind: str = "null"  # as `of_kinds` takes it, or "error"
    value: Any = None


class Worksheet:
    """Parses the XML once, which is slow, and keeps the cells in the spool. See `Source`.

    Attributes:
        title: The sheet's name.
        header: Its header, unless it is empty.
        types: Of its columns. One is text unless all its cells are of one other type.
    """

    def __init__(
        self,
        stream: IO[bytes],
        title: str | None,
        wanted: Collection[str],
        spool: Spool,
        columns: Sequence[str] | None,
        settings: Collection[str],
    ) -> None:
        require_extra("excel")
        self._wanted = set(map(column_key, wanted))
        self._settings = set(settings) - self._wanted
        self._width = 0
        self._merged: list[tuple[Any, ...]] = []  # left, top, right and bottom, from 1
        self._last_row: list[_Cell] = []
        self._cells = spool.add(lambda copy: self._copy(stream, title, copy))
        first = islice(self._rows(), HEADER_WITHIN_LINES)
        candidates = (Candidate(number, "", [cell.text for cell in row]) for number, row in first)
        self.header = choose_header(
            [Candidate(0, "", [*columns])] if columns else candidates, wanted
        )
        warn_of_title(self.header, "row")
        kinds = defaultdict[str, set[str]](set)
        for _, cells in self._records():
            for name, cell in cells.items():
                kinds[name].add(cell.kind)
        self.types = {name: of_kinds(each) for name, each in kinds.items()}

    def records(self) -> Iterator[InputRecord]:
        """Yield a record for each row below the header that is not empty."""
        types = [*self.types.values()]  # by place, since the header may have been respelt
        for record, cells in self._records():
            problem, typed = record.problem, {}
            for (name, cell), kind in zip(cells.items(), types, strict=True):
                if cell.kind == "error" and column_key(name) in self._wanted:
                    problem = f"its {name!r} is the spreadsheet's error {cell.text}"
                elif kind != "text" and name in record.fields:
                    typed[name] = cell.value
            yield record._replace(problem=problem, typed=typed)

    def _records(self) -> Iterator[tuple[InputRecord, dict[str, _Cell]]]:
        if header := self.header:
            for record in as_records(self._rows_below(header), header):
                cells = zip(header.names, self._last_row, strict=False)
                yield record, {name: cell for name, cell in cells if name}

    def _rows_below(self, header: Header) -> Iterator[tuple[int, list[str]]]:
        """Give a merged cell to all that it covers, and a setting its exact number."""
        exact = [i for i, name in enumerate(header.names) if column_key(name) in self._settings]
        areas = defaultdict(list)
        for left, top, right, bottom in self._merged:
            areas[top].append((range(left - 1, min(right, self._width)), bottom))
        covering: list[tuple[range, int, _Cell]] = []
        for number, row in self._rows():
            if number <= header.line:
                continue
            covering = [area for area in covering if number <= area[1]]
            covering += [(span, end, row[span[0]]) for span, end in areas.get(number, ()) if span]
            for span, _, cell in covering:
                row[span.start : span.stop] = [cell] * len(span)
            self._last_row = row = row + [_Cell()] * (len(header.names) - len(row))
            texts = [cell.text for cell in row]
            for column in exact:
                if type(value := row[column].value) in (int, float):
                    texts[column] = shown(value, "General")
            yield number, texts

    def _rows(self) -> Iterator[tuple[int, list[_Cell]]]:
        self._cells.seek(0)
        while line := self._cells.readline():
            number, cells = json.loads(line)
            yield number, [*map(_Cell._make, cells)] + [_Cell()] * (self._width - len(cells))

    def _copy(self, stream: IO[bytes], title: str | None, copy: IO[bytes]) -> None:
        for number, row in enumerate(self._parse(stream, title), start=1):
            while row and not row[-1].text:
                row.pop()
            if row:
                self._width = max(self._width, len(row))
                copy.write(json.dumps([number, row]).encode() + b"\n")

    def _parse(self, stream: IO[bytes], title: str | None) -> Iterator[list[_Cell]]:
        from openpyxl import load_workbook
        from openpyxl.reader.excel import ExcelReader
        from openpyxl.utils import range_boundaries

        try:
            with (
                warnings.catch_warnings(action="ignore"),  # of styles that it would not save
                closing(load_workbook(stream, read_only=True)) as formulas,
            ):
                reader: Any = ExcelReader(stream, read_only=True, data_only=True)
                reader.read()
                for sheet in (*reader.wb.worksheets, *formulas.worksheets):
                    sheet.reset_dimensions()  # some programs understate them
                self.title = _choose_sheet(reader.wb.worksheets, title, self._wanted)
                values = reader.wb[self.title]
                # openpyxl reads no merged cells in this mode, and takes this flag to be always set.
                merged = _attributes(values._get_source(), "mergeCell", "ref")
                self._merged = [*map(range_boundaries, merged)]
                book = reader.archive.open(reader.parser.workbook_part_name)
                is_stale = bool({"1", "true"} & {*_attributes(book, "calcPr", "fullCalcOnLoad")})
                for cells, sources in zip(values.rows, formulas[self.title].rows, strict=True):
                    _check_computed(cells, sources, is_stale=is_stale)
                    yield [*map(_read_cell, cells)]
        except DFastLLMError:
            raise
        except Exception as error:  # a damaged archive or its XML can raise nearly anything
            cause = describe(error.__cause__ or error)
            advice = "save it again as .xlsx, without a password"
            raise unreadable(f"it is not a readable workbook ({cause}): {advice}") from None


def _choose_sheet(sheets: list[Any], title: str | None, wanted: set[str]) -> str:
    if title is not None:
        found = [s for s in sheets if s.title.strip().lower() == title.strip().lower()]
    else:
        visible = (sheet for sheet in sheets if sheet.sheet_state == "visible")
        sheets = [
            s for s in visible if any(v is not None for row in s.values for v in row)
        ] or sheets[:1]
        found = [sheet for sheet in sheets if _has_column(sheet, wanted)] or sheets
    if len(found) == 1:
        return str(found[0].title)
    listed = ", ".join(repr(sheet.title) for sheet in sheets)
    if title is None:
        raise unreadable(f"it has the sheets {listed}: choose one with --sheet")
    raise unreadable(f"it has no sheet {title!r}, only {listed}")


def _has_column(sheet: Any, wanted: set[str]) -> bool:
    first = islice(sheet.values, HEADER_WITHIN_LINES)
    return any(isinstance(v, str) and column_key(v) in wanted for row in first for v in row)


def _attributes(part: IO[bytes], element: str, attribute: str) -> list[str]:
    """Return an attribute of each such element in some XML."""
    found = []

    def note(name: str, attributes: dict[str, str]) -> None:
        if name.endswith(element) and attribute in attributes:
            found.append(attributes[attribute])

    parser = expat.ParserCreate()
    parser.StartElementHandler = note
    with part:
        parser.ParseFile(part)
    return found


def _check_computed(cells: Sequence[Any], sources: Sequence[Any], *, is_stale: bool) -> None:
    """A library stores no value with a formula, or a 0 and the request to compute it on loading."""
    for cell, source in zip(cells, sources, strict=True):
        if source.data_type != "f" or cell.data_type not in "nd":
            continue
        if cell.value is None or (is_stale and cell.value in _ZEROS):
            raise unreadable(
                f"the formula in cell {source.coordinate} has never been computed: open the "
                "workbook in a spreadsheet, and save it"
            )


def _read_cell(cell: Any) -> _Cell:
    if (value := cell.value) in (None, ""):
        return _Cell()
    if cell.data_type == "e":
        return _Cell(value, "error")
    if isinstance(value, str):
        value = _ESCAPE.sub(lambda match: chr(int(match[1], 16)), value)
    text = shown(value, cell.number_format or "General")
    if isinstance(value, str):
        return _Cell(text, "text")
    if isinstance(value, int | float):
        return _Cell(text, "text" if _CODE.search(text) else kind_of(value), value)
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    return _Cell(text, _TIME_KINDS.get(type(value), "timestamp"), plain_value(value))
