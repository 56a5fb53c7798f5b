"""CSV and TSV, as spreadsheets save them. Every cell stays text."""

import csv
from collections.abc import Collection, Iterator
from itertools import islice
from typing import IO, NamedTuple

from dfastllm_producer.files.encoding import bounded_lines, has_undecoded_bytes
from dfastllm_producer.files.records import (
    MAX_ROW_CHARACTERS,
    TOO_LONG,
    UNDECODED,
    Record,
    column_key,
    unreadable,
)

_NO_DELIMITER = "\x1f"
_DELIMITERS = (_NO_DELIMITER, ",", ";", "\t", "|")
_HEADER_WITHIN_LINES = 50
_LONGEST_HEADER = 2**16


class Header(NamedTuple):
    """Where a sheet's header is, and what it says."""

    line: int
    delimiter: str
    names: list[str]
    is_spaced: bool


def find_header(stream: IO[str], wanted: Collection[str]) -> Header | None:
    """Find the line, and the delimiter, that give the most of the wanted columns.

    Failing that, the widest line; so a title above the header is passed over.
    """
    keys = {column_key(name) for name in wanted}
    best, best_rank = None, (0, 0, 0)
    for number, line in enumerate(islice(bounded_lines(stream), _HEADER_WITHIN_LINES), start=1):
        for delimiter in _DELIMITERS if len(line) < _LONGEST_HEADER else ():
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = [cell.strip("\ufeff\u200b").strip().lower() for cell in cells]
            matches = len(keys.intersection(map(column_key, names)))
            rank = (matches, sum(map(bool, names)), len(names))
            # A later line wins only over a one-cell title, or by having more of what is wanted.
            may_win = best is None or best.line == number or best_rank[1] == 1
            if rank[1] and (matches > best_rank[0] or (may_win and rank > best_rank)):
                is_spaced = len(cells) > 1 and line.count(f"{delimiter} ") == len(cells) - 1
                best, best_rank = Header(number, delimiter, names, is_spaced), rank
    return best


def read_sheet(stream: IO[str], header: Header) -> Iterator[Record]:
    """Yield a record for each row below the header that is not empty."""
    keys = [column_key(name) for name in header.names]
    for name in {key for key in keys if key and keys.count(key) > 1}:
        raise unreadable(f"two columns are named {name!r}: rename one")
    names = [name or f"column_{i}" for i, name in enumerate(header.names, start=1)]
    for line, cells in _rows(stream, header):
        if isinstance(cells, str):
            yield Record(line, {}, cells)
        elif not any(cell.strip().strip("\x1a") for cell in cells) or _repeats(cells, header):
            continue
        elif any(map(has_undecoded_bytes, cells)):
            yield Record(line, {}, UNDECODED)
        elif any(cell.strip() for cell in cells[len(names) :]):
            problem = f"it has {len(cells)} cells and the header {len(names)}"
            yield Record(line, {}, f"{problem}: quote cells that hold {header.delimiter!r}")
        else:
            cells += [""] * (len(names) - len(cells))
            columns = zip(names, keys, cells, strict=False)
            yield Record(line, {name: cell for name, key, cell in columns if key or cell})


def _repeats(cells: list[str], header: Header) -> bool:
    """Whether a row is the header again, as at the seam of two joined files."""
    if len(cells) < 2 or cells[-1].strip().lower() != header.names[-1]:
        return False
    return [cell.strip("\ufeff").strip().lower() for cell in cells] == header.names


class _RowTooLongError(Exception):
    pass


class _Lines:
    """Feeds the csv module, and remembers the lines of the row that it is reading."""

    def __init__(self, stream: IO[str]) -> None:
        self._pieces = bounded_lines(stream)
        self.number = 0
        self.row: list[str] = []
        self._length = 0

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        piece = next(self._pieces)
        self.number += piece.endswith("\n")
        self._length = len(piece) + (self._length if self.row else 0)
        self.row.append(piece)
        if self._length > MAX_ROW_CHARACTERS:
            raise _RowTooLongError
        return piece

    def skip_rest_of_row(self) -> bool:
        """Read on to a line break outside quotes, and return whether the quotes were closed."""
        quotes, piece = sum(piece.count('"') for piece in self.row), self.row[-1]
        while (quotes % 2 or not piece.endswith("\n")) and (piece := next(self._pieces, "")):
            self.number += piece.endswith("\n")
            quotes += piece.count('"')
        return quotes % 2 == 0


def _rows(stream: IO[str], header: Header) -> Iterator[tuple[int, list[str] | str]]:
    """Yield each row's first line, and its cells or its problem."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines = _Lines(stream)
    while lines.number < header.line and next(lines, None):
        lines.row.clear()
    reader = csv.reader(
        lines, delimiter=header.delimiter, skipinitialspace=header.is_spaced, strict=True
    )
    while True:
        start = lines.number + 1
        lines.row.clear()
        try:
            yield start, next(reader)
        except StopIteration:
            return
        except _RowTooLongError:
            if not lines.skip_rest_of_row():
                raise _open_quote(start) from None
            yield start, TOO_LONG
        except csv.Error:
            if len(lines.row) > 1:
                raise _open_quote(start) from None
            # A cell such as: "Hello," she said. That is text only in a file that quotes nothing.
            cells = lines.row[0].removesuffix("\n").split(header.delimiter)
            is_plain = len(cells) == len(header.names) and lines.row[0].count('"') % 2 == 0
            yield start, cells if is_plain else "its quotes do not match"


def _open_quote(line: int) -> Exception:
    return unreadable(
        f"a quote in the row at line {line} is not closed properly, so the rows after it cannot be "
        'told apart: close it, and write "" for a quote inside a cell'
    )
