"""Reading a sheet of an Excel workbook. Every cell becomes text, as in CSV."""

import datetime
import json
import re
import warnings
from collections.abc import Collection, Iterator
from contextlib import closing
from itertools import islice
from typing import IO, Any

from dfastllm.errors import DFastLLMError, describe
from dfastllm.extras import require_extra
from dfastllm_producer.files.on_disk import Spool
from dfastllm_producer.files.records import InputRecord, unreadable
from dfastllm_producer.files.sheets import (
    HEADER_WITHIN_LINES,
    Candidate,
    as_records,
    choose_header,
    warn_of_title,
)

_ESCAPE = re.compile("_x(00[01][0-9A-Fa-f]|005[Ff])_")


class Worksheet:
    """Parses the XML once, which is slow, and keeps the cells in the spool.

    Attributes:
        title: The sheet's name.
    """

    def __init__(
        self, stream: IO[bytes], title: str | None, wanted: Collection[str], spool: Spool
    ) -> None:
        require_extra("excel")
        self._width = 0
        self._cells = spool.add(lambda copy: self._copy(stream, title, copy))
        first = islice(self._rows(), HEADER_WITHIN_LINES)
        self._header = choose_header((Candidate(n, "", cells) for n, cells in first), wanted)
        warn_of_title(self._header, "row")

    def records(self) -> Iterator[InputRecord]:
        """Yield a record for each row below the header that is not empty."""
        if header := self._header:
            yield from as_records((row for row in self._rows() if row[0] > header.line), header)

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        self._cells.seek(0)
        while line := self._cells.readline():
            number, cells = json.loads(line)
            yield number, cells + [""] * (self._width - len(cells))

    def _copy(self, stream: IO[bytes], title: str | None, copy: IO[bytes]) -> None:
        for number, cells in self._parse(stream, title):
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                self._width = max(self._width, len(cells))
                copy.write(json.dumps([number, cells]).encode() + b"\n")

    def _parse(self, stream: IO[bytes], title: str | None) -> Iterator[tuple[int, list[str]]]:
        from openpyxl import load_workbook

        try:
            with (
                warnings.catch_warnings(action="ignore"),  # of styles that it would not save
                closing(load_workbook(stream, read_only=True, data_only=True)) as values,
                closing(load_workbook(stream, read_only=True)) as formulas,
            ):
                for sheet in (*values.worksheets, *formulas.worksheets):
                    sheet.reset_dimensions()  # some programs understate them
                self.title = _choose_sheet(values.worksheets, title)
                rows = zip(values[self.title].rows, formulas[self.title].rows, strict=True)
                for number, row in enumerate(rows, start=1):
                    yield number, [_text(*cell) for cell in zip(*row, strict=True)]
        except DFastLLMError:
            raise
        except Exception as error:  # a damaged archive or its XML can raise nearly anything
            cause = describe(error.__cause__ or error)
            advice = "save it again as .xlsx, without a password"
            raise unreadable(f"it is not a readable workbook ({cause}): {advice}") from None


def _choose_sheet(sheets: list[Any], title: str | None) -> str:
    if title is not None:
        found = [s for s in sheets if s.title.strip().lower() == title.strip().lower()]
    else:
        visible = (sheet for sheet in sheets if sheet.sheet_state == "visible")
        sheets = [
            s for s in visible if any(v is not None for row in s.values for v in row)
        ] or sheets[:1]
        found = sheets
    if len(found) == 1:
        return str(found[0].title)
    listed = ", ".join(repr(sheet.title) for sheet in sheets)
    if title is None:
        raise unreadable(f"it has the sheets {listed}: choose one with --sheet")
    raise unreadable(f"it has no sheet {title!r}, only {listed}")


def _text(cell: Any, source: Any) -> str:
    """Return a cell's value, much as Excel shows it."""
    value = cell.value
    if isinstance(value, str):
        return _ESCAPE.sub(lambda match: chr(int(match[1], 16)), value)
    if value is None:
        if source.data_type == "f" and cell.data_type == "n":
            raise unreadable(
                f"the formula in cell {source.coordinate} has never been computed: open the "
                "workbook in a spreadsheet, and save it"
            )
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, cell.number_format or "")
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return str(value)


def _number(value: float, format: str) -> str:
    if format.endswith("%") and not format.endswith("\\%"):
        return f"{value * 100:.15g}%"
    is_whole = isinstance(value, int) or (value.is_integer() and abs(value) < 1e15)
    if not is_whole:
        return f"{value:.15g}"  # all the digits that Excel keeps: 0.3, not 0.30000000000000004
    return f"{int(value):0{len(format) if set(format) == {'0'} else 1}}"  # such as a postcode
