"""Reading a sheet of an Excel workbook. The model reads each cell as the text that it shows."""

import datetime
import json
import operator
import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from decimal import ROUND_HALF_UP, Decimal
from fractions import Fraction
from functools import lru_cache
from itertools import islice
from typing import IO, Any, NamedTuple
from xml.parsers import expat

from dfastllm.errors import DFastLLMError, describe
from dfastllm.extras import require_extra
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

_TOKEN = re.compile(
    r'"[^"]*"|[\\_*].|\[[^\]]*\]|general|e[+-]|am/pm|a/p|y+|m+|d+|h+|s+|.', re.IGNORECASE
)
_CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=) *(-?[0-9]+\.?[0-9]*)\]")
_ELAPSED = re.compile(r"\[(h+|m+|s+)\]")
_COMPARISONS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "=": "eq", "<>": "ne"}
_PADDING = {"0": "0", "?": " ", "#": ""}  # what each placeholder shows where it has no digit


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
            errors, typed = [], {}
            for (name, cell), kind in zip(cells.items(), types, strict=True):
                if cell.kind == "error" and name in record.fields:
                    errors.append(name)
                if kind != "text" and name in record.fields:
                    typed[name] = cell.value
                elif cell.kind == "number" and name in record.fields:  # whose format may round it
                    typed[name] = shown(cell.value, "General")
            yield record._replace(typed=typed, error_cells=errors)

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


def shown(value: Any, format: str) -> str:
    """Return what Excel shows under a number format, as ECMA-376 part 1, 18.8.31 defines it.

    A format that shows a whole date gives it in ISO's order.
    """
    sections = _sections(format)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, str):
        tokens = sections[-1] if "@" in sections[-1] else ["@"]
        return "".join(value if t == "@" else "" if t[0] == "_" else _literal(t) for t in tokens)
    if not isinstance(value, int | float):
        return _time(value, sections[0])
    # All the digits that Excel keeps: 0.3, not 0.30000000000000004.
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}")
    tokens, has_sign = _section_for(number, [s for s in sections if "@" not in s] or [["General"]])
    text = _number(abs(number), tokens).strip()
    return f"-{text}" if has_sign and re.search("[1-9]", text) else text


@lru_cache(maxsize=256)
def _sections(format: str) -> list[list[str]]:
    sections: list[list[str]] = [[]]
    # openpyxl's copy of the built-in accounting format lacks its semicolons.
    for token in _TOKEN.findall(format.replace("_)_(", "_);_(") or "General"):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return sections


def _section_for(number: Decimal, sections: list[list[str]]) -> tuple[list[str], bool]:
    """Return the section that applies, and whether a minus must be put before it."""
    defaults = [("<", "0") if i else (">" if len(sections) > 2 else ">=", "0") for i in (0, 1)]
    for tokens, default in zip(sections[:-1], defaults, strict=False):
        own = next(filter(None, map(_CONDITION.fullmatch, tokens)), None)
        sign, limit = own.groups() if own else default
        if getattr(operator, _COMPARISONS[sign])(number, Decimal(limit)):
            return tokens, number < 0 and not (sign[0] == "<" and Decimal(limit) <= 0)
    is_for_negatives = len(sections) == 2 and not any(map(_CONDITION.fullmatch, sections[0]))
    return sections[-1], number < 0 and not is_for_negatives


def _literal(token: str) -> str:
    if token.startswith("[$"):  # a currency, and its locale
        return token[2:-1].partition("-")[0]
    by_start = {'"': token[1:-1], "\\": token[1:], "_": " ", "*": "", "[": ""}
    return by_start.get(token[0], token)


def _number(number: Decimal, tokens: list[str]) -> str:
    number *= 100 ** tokens.count("%")
    if not (places := [i for i, token in enumerate(tokens) if token in _PADDING]):
        general = str(number) if number == int(number) < 10**20 else f"{float(number):.15g}"
        return "".join(general if t.lower() == "general" else _literal(t) for t in tokens)
    if "/" in tokens[places[0] :] and re.search("[?#]/", "".join(tokens)):
        return _fraction(number, "".join(tokens))
    if at := next((i for i, token in enumerate(tokens) if token.lower() in ("e+", "e-")), 0):
        step = sum(token in _PADDING for token in _halves(tokens[:at])[0]) or 1
        power = number.adjusted() // step * step if number else 0
        decimals = sum(token in _PADDING for token in _halves(tokens[:at])[1])
        power += step * (round(number.scaleb(-power), decimals) >= 10**step)
        sign = "-" if power < 0 else tokens[at][1].strip("-")
        exponent = _number(Decimal(abs(power)), tokens[at + 1 :])
        return f"{_number(number.scaleb(-power), tokens[:at])}{tokens[at][0]}{sign}{exponent}"
    tokens, end = [*tokens], places[-1] + 1
    while tokens[end : end + 1] == [","]:  # each such comma counts in thousands
        number /= 1000
        del tokens[end]
    is_grouped = "," in tokens[places[0] : end]
    before, after = _halves([t for i, t in enumerate(tokens) if t != "," or i >= end])
    decimals = sum(token in _PADDING for token in after)
    units = int(number.scaleb(decimals).to_integral_value(ROUND_HALF_UP))
    whole, part = divmod(units, 10**decimals)
    digits = [*str(whole).lstrip("0").zfill(before.count("0"))]
    if is_grouped:
        digits = [d + "," * (i and not i % 3) for i, d in enumerate(digits[::-1])][::-1]
    fraction = [*f"{part:0{decimals}}".rstrip("0")]
    head = _filled(before[::-1], digits[::-1])[::-1]
    return "".join([*head, "." * ("." in tokens), *_filled(after, fraction)])


def _halves(tokens: list[str]) -> tuple[list[str], list[str]]:
    if "." not in tokens:
        return tokens, []
    point = tokens.index(".")
    # Under .00, the whole part is still shown.
    return tokens[:point] + ["#"] * _PADDING.keys().isdisjoint(tokens[:point]), tokens[point + 1 :]


def _filled(tokens: list[str], digits: list[str]) -> list[str]:
    """Give each placeholder a digit, outwards from the point. The last takes all that are left."""
    pieces, left = [], sum(token in _PADDING for token in tokens)
    for token in tokens:
        if token in _PADDING:
            left -= 1
            taken, digits = (digits[:1], digits[1:]) if left else (digits, [])
            pieces += taken or [_PADDING[token]]
        else:
            pieces.append(_literal(token))
    return pieces


def _fraction(number: Decimal, format: str) -> str:
    above, _, below = format.partition("/")
    whole = int(number) if re.search(r"[0#?]\\? +[0#?]", above) else 0
    part = Fraction(number) - whole
    if fixed := re.match("[1-9][0-9]*", below):
        top, bottom = int(part * int(fixed[0]) + Fraction(1, 2)), int(fixed[0])
    else:
        most = 10 ** max(1, sum(map(below.count, _PADDING))) - 1
        top, bottom = part.limit_denominator(most).as_integer_ratio()
    if top % bottom == 0:
        return str(whole + top // bottom)
    return f"{whole or ''} {top}/{bottom}"


def _time(value: Any, tokens: list[str]) -> str:
    start = datetime.datetime(1899, 12, 30)
    if isinstance(value, datetime.timedelta):
        if value.days < 0:
            return f"-{_time(-value, tokens)}"
        value = start + value
    elif isinstance(value, datetime.time):
        value = datetime.datetime.combine(start, value)
    elif not isinstance(value, datetime.datetime):
        value = datetime.datetime.combine(value, datetime.time())
    codes = _time_codes(tokens)
    kinds = {code[0] for code in codes}
    # In figures, the order of day and month is the viewer's, or could be mistaken.
    if not kinds & {*"ymdhns["} or ({"y", "d"} <= kinds and {"m", "mm"} & {*codes}):
        has_time = value.time() != datetime.time() and ("h" in kinds or "d" not in kinds)
        return str(value if has_time else value.date())
    decimals = len(found[1]) if (found := re.search(r"s\]?\.(0+)", "".join(codes))) else 0
    value += datetime.timedelta(seconds=0.5 / 10**decimals)
    has_halves = bool({"am/pm", "a/p"} & {*codes})
    seconds = (value - start) // datetime.timedelta(seconds=1)
    numbers = {"m": value.month, "d": value.day, "n": value.minute, "s": value.second}
    numbers["h"] = (value.hour - 1) % 12 + 1 if has_halves else value.hour
    numbers |= {"[h": seconds // 3600, "[m": seconds // 60, "[s": seconds}
    half = "PM" if value.hour > 11 else "AM"
    names = {"y": "%y", "yy": "%y", "yyy": "%Y", "yyyy": "%Y", "am/pm": half, "a/p": half[0]}
    names |= {"mmm": "%b", "mmmm": "%B", "mmmmm": f"{value:%b}"[0], "ddd": "%a", "dddd": "%A"}
    pieces, fraction = [], iter(f"{value.microsecond:06}"[:decimals])
    for code, token in zip(codes, tokens, strict=True):
        if code in names:
            pieces.append(value.strftime(names[code]))
        elif (kind := code[:2] if _ELAPSED.fullmatch(code) else code[0]) in numbers:
            pieces.append(str(numbers[kind]).zfill(len(code.strip("[]"))))
        else:
            pieces.append(next(fraction, "0") if code == "0" else _literal(token))
    return "".join(pieces).strip()


def _time_codes(tokens: list[str]) -> list[str]:
    """Return tokens in lower case, with `n` for an `m` that follows hours or precedes seconds."""
    codes = [token.lower() for token in tokens]
    places = [i for i, code in enumerate(codes) if re.fullmatch(r"\[?[ymdhs]+]?", code)]
    kinds = ["", *(codes[i].strip("[")[0] for i in places), ""]
    for i, before, after in zip(places, kinds, kinds[2:], strict=False):
        if codes[i] in ("m", "mm") and (before == "h" or after == "s"):
            codes[i] = "n" * len(codes[i])
    return codes
