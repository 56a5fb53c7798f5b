"""Outputs that a spreadsheet opens: CSV, TSV and Excel's workbooks."""

import codecs
import csv
import datetime
import io
import json
import re
import shutil
import stat
import tempfile
import zipfile
from collections.abc import Sequence
from itertools import count
from typing import IO, Any

from dfastllm_producer.inputs.column_types import TIMES
from dfastllm_producer.on_disk import write_error
from dfastllm_producer.outputs.columns import TableLayout, as_text

MOST_WORKBOOK_ROWS = 2**20 - 1

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"-[0-9]+([.,][0-9]+)?(e[+-]?[0-9]+)?")
_LONGEST_CELL = 32_767
_PART_CHARACTERS = _LONGEST_CELL // 7  # an escaped character takes seven
_LONG_SHEET = "long cells"
_CUT_MARK = f"… [too long for Excel: the sheet '{_LONG_SHEET}' has it whole]"
# What XML cannot hold, or would change; and text that Excel would take for such an escape.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_NO_TIME = datetime.datetime(1980, 1, 1)


class CsvWriter:
    """See `Writer`."""

    def __init__(self, file: IO[bytes], layout: TableLayout, delimiter: str) -> None:
        self._file = file
        self._layout, self._columns = layout, layout.sheet_columns()
        self._delimiter = delimiter
        if layout.has_bom:
            file.write(codecs.BOM_UTF8)
        self._write_cells([[column.name for column in self._columns]])

    def write(self, lines: Sequence[str]) -> None:
        """See `Writer`."""
        rows = map(json.loads, lines)
        self._write_cells([[column.value(row) for column in self._columns] for row in rows])

    def close(self) -> None:
        """Every write is complete in itself."""

    def _write_cells(self, rows: list[list[Any]]) -> None:
        text = io.StringIO()
        # All quoted, so that a spreadsheet that splits at ";" cannot start a formula inside a cell.
        writer = csv.writer(text, delimiter=self._delimiter, quoting=csv.QUOTE_ALL)
        guard = _inert if self._layout.guards_formulas else str
        writer.writerows([guard(as_text(cell) or "") for cell in row] for row in rows)
        self._file.write(text.getvalue().encode())


class WorkbookWriter:
    """See `Writer`. The same rows always give the same bytes, by which a resume sees an edit."""

    def __init__(self, file: IO[bytes], layout: TableLayout) -> None:
        import openpyxl
        from openpyxl.cell import WriteOnlyCell

        self._file = file
        self._columns = layout.sheet_columns()
        kinds = map((layout.input_types or {}).get, reversed(layout.inputs or ()))
        places = [(0, layout.id_type), *zip(count(-1, -1), kinds)]  # the input's columns are last
        self._times = [(place, TIMES[kind]) for place, kind in places if kind and kind in TIMES]
        self._book = openpyxl.Workbook(write_only=True)
        self._book.properties.created = self._book.properties.modified = _NO_TIME
        self._sheet = self._book.create_sheet("answers")
        self._sheet.freeze_panes = "A2"
        _keep_in_unnamed_file(self._sheet)
        self._new_cell = WriteOnlyCell
        self._fault: Exception | None = None
        self._num_rows = 0
        self._append([column.name for column in self._columns])

    def write(self, lines: Sequence[str]) -> None:
        """See `Writer`."""
        for row in map(json.loads, lines):
            cells = [column.value(row) for column in self._columns]
            for place, read in self._times:
                cells[place] = read(cells[place]) if type(cells[place]) is str else cells[place]
            self._append(cells)

    def close(self) -> None:
        """Pack the rows, which have waited in a temporary file."""
        from openpyxl.writer.excel import ExcelWriter

        if not self._fault:
            try:
                with _TimelessZip(self._file, "w", zipfile.ZIP_DEFLATED) as archive:
                    ExcelWriter(self._book, archive).save()
            except OSError as error:
                raise write_error("the workbook's temporary file", error) from None

    def _append(self, values: Sequence[Any]) -> None:
        try:
            self._num_rows += 1
            self._sheet.append([self._cell(value, n) for n, value in enumerate(values, start=1)])
        except OSError as error:
            self._fault = write_error("the workbook's temporary file", error)
            raise self._fault from None

    def _cell(self, value: Any, column: int) -> Any:
        # Excel keeps 15 digits, which would change a longer id.
        if (
            value is None
            or isinstance(value, float | datetime.date | datetime.time | datetime.timedelta)
            or (isinstance(value, int) and abs(value) < 1e15)
        ):
            return value
        text = _escaped(whole := as_text(value) or "")
        if len(units := text.encode("utf-16-le")) > 2 * _LONGEST_CELL:
            kept = units[: 2 * (_LONGEST_CELL - len(_CUT_MARK))]
            text = kept.decode("utf-16-le", errors="ignore") + _CUT_MARK
            self._keep_whole(whole, column)
        return self._text_cell(text)

    def _keep_whole(self, text: str, column: int) -> None:
        """Add a row to a second sheet, with a cell's address and its text in parts."""
        from openpyxl.utils import get_column_letter

        if _LONG_SHEET not in self._book:
            _keep_in_unnamed_file(self._book.create_sheet(_LONG_SHEET))
        parts = (text[at : at + _PART_CHARACTERS] for at in range(0, len(text), _PART_CHARACTERS))
        address = f"{get_column_letter(column)}{self._num_rows}"
        self._book[_LONG_SHEET].append([address, *map(self._text_cell, map(_escaped, parts))])

    def _text_cell(self, text: str) -> Any:
        cell = self._new_cell(self._sheet, text)
        cell.data_type = "s"  # never a formula
        return cell


def _keep_in_unnamed_file(sheet: Any) -> None:
    """Give a sheet's rows a file that SIGKILL cannot leave behind, as it would openpyxl's own."""
    from openpyxl.worksheet._writer import WorksheetWriter

    file = tempfile.TemporaryFile()  # noqa: SIM115
    sheet._writer = WorksheetWriter(sheet, file)
    sheet._writer.cleanup = file.close
    sheet._writer.write_top()


class _TimelessZip(zipfile.ZipFile):
    def write(self, file: Any, name: Any) -> None:  # type: ignore[override]
        """Add a sheet's unnamed file, just as a named one would be added."""
        entry = zipfile.ZipInfo(name)
        entry.compress_type, entry.file_size = self.compression, file.seek(0, io.SEEK_END)
        entry.external_attr = (stat.S_IFREG | 0o600) << 16
        file.seek(0)
        with self.open(entry, "w") as packed:
            shutil.copyfileobj(file, packed)

    def open(self, name: Any, *arguments: Any, **options: Any) -> IO[bytes]:
        if isinstance(name, zipfile.ZipInfo):
            name.date_time = _NO_TIME.timetuple()[:6]
        return super().open(name, *arguments, **options)


def _escaped(text: str) -> str:
    return _UNSAFE.sub(lambda match: f"_x{ord(match[0]):04X}_", text)


def _inert(cell: str) -> str:
    """Keep a spreadsheet from running a cell as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell
