"""A cell is read as its user sees it, and no row or file is lost on the way."""

import csv
import datetime
import decimal
import io
import json
import os
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from hypothesis import given
from hypothesis import strategies as st

from dfastllm import ValidationError
from dfastllm_producer.inputs.column_types import common_type, kept_type, of_arrow
from dfastllm_producer.inputs.excel import shown
from dfastllm_producer.inputs.files import Inputs
from dfastllm_producer.inputs.records import plain_value
from tests.jobs.test_inputs import rows, workbook


@pytest.fixture
def read(tmp_path):
    def read(data, name="a.csv", **how):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return rows(tmp_path / name, wanted=["q"], **how)

    return read


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


CELLS = st.text('ab ,;"\\\r\n\té', min_size=1).filter(str.strip)


@given(st.lists(CELLS, min_size=1, max_size=4), st.sampled_from(",;"), st.sampled_from("\n\r"))
def test_what_the_standard_writes_is_read_unchanged(tmp_path_factory, cells, delimiter, end):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator=end, quoting=csv.QUOTE_ALL)
    writer.writerows([["Amount\r\n(net)", "q"], *enumerate(cells)])
    (path := tmp_path_factory.getbasetemp() / "standard.csv").write_bytes(text.getvalue().encode())
    assert rows(path, wanted=["q"]) == [
        {"Amount\r\n(net)": str(number), "q": cell} for number, cell in enumerate(cells)
    ]


@pytest.mark.parametrize("delimiter", ",\t")
def test_a_backslash_escapes_a_quote_only_in_a_file_that_needs_it(read, delimiter):
    cells = ['She said "stop", then left', 'a 12" pizza', 'ends "so"', 'two\n"lines"', 'C:\\ "x"\\']
    escaped = (cell.replace("\\", "\\\\").replace('"', '\\"') for cell in cells)
    text = f"q{delimiter}path\n" + "".join(f'"{cell}"{delimiter}\\\\host\n' for cell in escaped)
    assert read(text) == [{"q": cell, "path": "\\\\host"} for cell in cells]
    ordinary = 'q,path\n"C:\\","D:\\\\"\n"{""a"": ""\\""""}",b\nx,too,wide\n'
    first, second, third = read(ordinary)
    assert (first, second["q"]) == ({"q": "C:\\", "path": "D:\\\\"}, '{"a": "\\""}')
    assert "has 3 cells" in third


def test_a_header_may_span_lines_below_a_title_and_be_very_wide(read):
    assert read('Report\nid,"Amount\n(net)",q\n1,10,a\n2,20,b,c\n')[0] == {
        "id": "1",
        "Amount\n(net)": "10",
        "q": "a",
    }
    names = [*(f"col{n}" for n in range(1, 12_000)), "q"]
    assert read(f"{','.join(names)}\n{','.join(names).upper()}x\n")[0]["q"] == "Qx"


def test_names_that_differ_only_in_case_are_read_if_the_job_tells_them_apart(read):
    assert read("q,Q\na,b\n") == [{"q": "a", "Q": "b"}]
    with pytest.raises(ValidationError, match="two columns are named 'body_text'"):
        read("q,Body Text,body-text\na,b,c\n", reserved=["body_text"])
    with pytest.raises(ValidationError, match="two columns are named 'q'"):
        read("q,q\na,b\n")


def test_names_keep_their_spelling_and_several_files_the_first_ones(tmp_path):
    write(tmp_path, {"a.csv": "TicketID,Body Text\n7,a\n", "b.csv": "body_text,ticketid\nb,8\n"})
    assert rows(tmp_path, wanted=["body text"]) == [
        {"TicketID": "7", "Body Text": "a"},
        {"TicketID": "8", "Body Text": "b"},
    ]


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.tsv", "1,5\tred\n2,5\tblue\n"), ("a.txt", '"1,5",red\n\n"2,5",blue')],
)
def test_columns_name_the_cells_of_a_file_with_no_header(read, name, text):
    expected = [{"q": "1,5", "Colour": "red"}, {"q": "2,5", "Colour": "blue"}]
    assert read(text, name, columns=["q", "Colour"]) == expected


def test_columns_fit_a_workbook_and_are_refused_where_they_cannot_apply(read, tmp_path):
    book = workbook(tmp_path / "a.xlsx", a=[[1, "red"], [2]])
    assert rows(book, columns=["prompt", "b"]) == [
        {"prompt": "1", "b": "red"},
        {"prompt": "2", "b": ""},
    ]
    assert read("a, b\nc\n", columns=["q"]) == [{"q": "a, b"}, {"q": "c"}]
    with pytest.raises(ValidationError, match="both ',' and ';'"):
        read("1,5;red\n2,5;blue\n", columns=["q", "x"])
    with pytest.raises(ValidationError, match="3 names, and no row has as many"):
        read("a,b\n", columns=["q", "x", "y"])
    with pytest.raises(ValidationError, match="--columns is for CSV"):
        read('{"q": "a"}', "a.jsonl", columns=["q"])


@pytest.mark.parametrize("text", ["©®", "the coffee was fine μ≤σ²", "™ \x1b[0m", "½ 👍"])
def test_utf_8_is_never_taken_for_another_encoding(read, text):
    for padding in ("", " "):
        assert read(f"id,q\n0,{text}{padding}\n") == [{"id": "0", "q": text + padding}]
    mixed = f"q\n{text}\n".encode() + b"caf\xe9\n"
    assert read(mixed, encoding="utf-8")[0] == {"q": text}


def test_an_encoding_is_told_however_late_it_shows_and_wherever_the_sample_ends(read):
    assert read(("q\n" + "plain words\n" * 100_000 + "café\n").encode("cp1252"))[-1] == {
        "q": "café"
    }
    for padding in ("", "a", "aa"):
        assert read(f"q\n{padding}\n" + f"{'語' * 100}\n" * 4000)[-1] == {"q": "語" * 100}


@pytest.mark.parametrize(
    ("data", "shown"),
    [
        (b"q\nit\x92s fine\n" + "the café was very nice\n".encode(), "cafÃ©"),
        ("q\nThe order for Иван was late and the box was damaged\n".encode("cp1251"), "Èâàí"),
    ],
    ids=["UTF-8 after a stray byte", "another alphabet among English words"],
)
def test_text_that_passes_for_windows_1252_is_shown_as_it_was_read(read, caplog, data, shown):
    read(data)
    assert shown in caplog.text and "--encoding" in caplog.text


def test_rows_that_are_too_wide_do_not_make_a_backslash_escape_a_quote(read):
    first, *bad, last = read('id,q\n1,"C:\\"\n2,a,b\n3,c,d\n4,e\n')
    assert (first["q"], len(bad), last["q"]) == ("C:\\", 2, "e")


AT = datetime.datetime(2026, 1, 31, 15, 4, 5, 600_000)
ACCOUNTING = '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)'
PHONE = "[<=9999999]###\\-####;\\(###\\)\\ ###\\-####"


@pytest.mark.parametrize(
    ("value", "format", "text"),
    [
        (1200, '"$"#,##0.00', "$1,200.00"),
        (-35.5, '"$"#,##0.00', "-$35.50"),
        (1632960001, "\\(00000\\)\\ 000000", "(01632) 960001"),
        (5551234, PHONE, "555-1234"),
        (2025551234, PHONE, "(202) 555-1234"),
        (-1234.5, ACCOUNTING, "$(1,234.50)"),
        (0, ACCOUNTING, "$-"),
        (5, ACCOUNTING.replace(";", ""), "$5.00"),
        ("n/a", ACCOUNTING, "n/a"),
        (2.675, "0.00", "2.68"),
        (-0.004, "0.00", "0.00"),
        (12.5, ".00", "12.50"),
        (1234.5, "#,##0.00\\ [$€-407]", "1,234.50 €"),
        (1234567, '0.0,,"M"', "1.2M"),
        (7, '"INV-"0000', "INV-0007"),
        (3, 'General" kg"', "3 kg"),
        (1.5e-7, "General", "1.5e-07"),
        (2**60, "@", str(2**60)),
        (999.999, "0.00E+00", "1.00E+03"),
        (1.5, "# ?/?", "1 1/2"),
        (0, '"Yes";"Yes";"No"', "No"),
        (5, ";;;", ""),
        (" a ", '"No. "@', "No.  a "),
        (AT, "mm-dd-yy", "2026-01-31"),
        (AT, "mmm\\-yy", "Jan-26"),
        (AT, "dddd, d mmmm yyyy", "Saturday, 31 January 2026"),
        (AT.time(), "h:mm AM/PM", "3:04 PM"),
        (AT.time(), "mm:ss.0", "04:05.6"),
        (datetime.timedelta(hours=36, minutes=5), "[h]:mm", "36:05"),
    ],
)
def test_a_value_is_shown_as_its_format_says(value, format, text):
    assert shown(value, format) == text


@given(
    st.floats(allow_nan=False, allow_infinity=False) | st.integers() | st.times() | st.text(),
    st.text('0#?.,;%"\\/ E+[]<=1_*@hms', max_size=9),
)
def test_no_format_stops_a_workbook(value, format):
    assert isinstance(shown(value, format), str)


def test_a_merged_cell_is_in_every_row_that_it_covers_and_a_setting_is_exact(tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "a.xlsx") as book:
        sheet, grouped = book.add_worksheet(), book.add_format({"num_format": "#,##0"})
        sheet.merge_range("A1:C1", "A title")
        sheet.write_row("A2", ["team", "prompt", "seed"])
        sheet.merge_range("A3:A4", "north")
        for number in (3, 4, 5):
            sheet.write_row(f"B{number}", [1000 * number] * 2, grouped)
    assert rows(path, reserved=["seed", "prompt"]) == [
        {"team": "north", "prompt": "3,000", "seed": "3000"},
        {"team": "north", "prompt": "4,000", "seed": "4000"},
        {"team": "", "prompt": "5,000", "seed": "5000"},
    ]


@pytest.mark.parametrize("format", ["General", "yyyy-mm-dd"])
def test_a_formulas_zero_counts_only_once_a_spreadsheet_has_computed_it(tmp_path, format):
    def saved(value, *, by_spreadsheet):
        with xlsxwriter.Workbook(path := tmp_path / "a.xlsx") as book:
            book.calc_on_load = not by_spreadsheet
            (sheet := book.add_worksheet()).write_column("A1", ["prompt", 0])
            style = book.add_format({"num_format": "0" if value or by_spreadsheet else format})
            sheet.write_formula("A3", "=A2", style, value)
        return [row["prompt"] for row in rows(path)]

    with pytest.raises(ValidationError, match="formula in cell A3 has never been computed"):
        saved(0, by_spreadsheet=False)
    assert saved(0, by_spreadsheet=True) == ["0", "0"]
    assert saved(4, by_spreadsheet=False) == ["0", "4"]


def test_only_real_notes_are_skipped_and_whatever_could_hold_rows_is_named(tmp_path, caplog):
    data = ["LICENSEES_2024.csv", "README.csv", "README_corpus.csv", "data.csv"]
    named = ["LICENSE.txt", "readme.txt", "_2024.csv", ".old/a.csv", "b.dat"]
    quiet = ["README.md", "LICENSE-MIT", "_SUCCESS", ".data.csv.crc"]
    write(tmp_path, {name: f"prompt\n{name}\n" for name in data + named + quiet})
    assert [row["prompt"] for row in rows(tmp_path)] == data
    assert [name for name in named + quiet if name in caplog.text] == named
    caplog.clear()
    assert len(rows(tmp_path / "*.csv")) == 4 and "_2024.csv" in caplog.text


@pytest.mark.parametrize("pattern", ["", "**/*.csv", "**", "../i*/**/*.csv"])
def test_links_never_repeat_a_file_or_hang(tmp_path, pattern):
    write(tmp_path, {name: f"prompt\n{name}\n" for name in ("in/z/a.csv", "out/b.csv", "c.csv")})
    links = {"a": ".", "b": ".", "c": "z", "up": "..", "z/more": "../../out", "a.csv": "z/a.csv"}
    for name, target in links.items():
        (tmp_path / "in" / name).symlink_to(target)
    found = rows(tmp_path / "in" / pattern)
    assert [row["prompt"] for row in found] == ["in/z/a.csv", "out/b.csv"]
    os.mkfifo(tmp_path / "in/pipe.csv")
    with pytest.raises(ValidationError, match=r"pipe\.csv is not a plain file"):
        rows(tmp_path / "in" / pattern)


def test_only_folders_below_the_input_give_columns(tmp_path):
    write(root := tmp_path / "exp=1", {f"lang={n}/a.csv": "prompt\na\n" for n in ("de", "en")})
    both = [{"prompt": "a", "lang": "de"}, {"prompt": "a", "lang": "en"}]
    for names in ([root], [root / "lang=*"], [root / "**/*.csv"], sorted(root.glob("*/a.csv"))):
        assert rows(*names) == both
    assert rows(root / "lang=de") == rows(root / "lang=de/*.csv") == [{"prompt": "a"}]


MONEY = decimal.Decimal("12345678901234567.89")
FAR = datetime.datetime(9999, 12, 31)


@pytest.mark.parametrize(
    ("one", "other", "is_text"),
    [
        (pa.array([-1]), pa.array([2**63 + 5], pa.uint64()), False),
        (pa.array([-1], pa.int8()), pa.array([2**32 - 1], pa.uint32()), False),
        (pa.array([MONEY]), pa.array([decimal.Decimal("0.12345")]), False),
        (pa.array([{"a": 1}]), pa.array([{"a": None}]), False),
        (pa.array([MONEY]), pa.array([0.5]), True),
        (pa.array([[2**60 + 1]]), pa.array([[0.5]]), True),
        (pa.array([{"a": -1}]), pa.array([{"a": 2**63}], pa.struct({"a": pa.uint64()})), True),
        (pa.array([FAR]), pa.array([0], pa.timestamp("ns")), True),
    ],
)
def test_a_column_that_shards_type_differently_keeps_every_value(one, other, is_text):
    kept = kept_type(common_type(of_arrow(one.type), of_arrow(other.type)))
    values = one.to_pylist() + other.to_pylist()
    written = pa.array([kept.restore(plain_value(value)) for value in values], kept.type)
    texts = [v if isinstance(v, str) else json.dumps(v) for v in plain_value(values)]
    assert written.to_pylist() == (texts if is_text else values)


def test_a_file_without_rows_still_states_its_columns(tmp_path):
    write(tmp_path, {"a.csv": "id,Q\n", "a.json": "[]", "a.jsonl": "\n"})
    pq.write_table(pa.table({"q": pa.array([], pa.string())}), tmp_path / "a.parquet")
    expected = {"a.csv": ["id", "Q"], "a.parquet": ["q"], "a.json": [], "a.jsonl": None}
    for name, columns in expected.items():
        with Inputs([str(tmp_path / name)], ["q"]) as source:
            assert (source.columns, [*source.records()]) == (columns, [])


KILLED = """
import json, os, sys
from dfastllm_producer.outputs.columns import TableLayout
from dfastllm_producer.outputs.writers import open_writer
row = {"id": 1, "text": "a" * 40_000, "finish_reason": "stop", "usage": {}, "error": None}
with open_writer(sys.argv[1], "xlsx", TableLayout([])) as writer:
    writer.write([json.dumps(row | {"input": {}})])
    os.kill(os.getpid(), 9)
"""


def test_a_killed_workbook_leaves_no_temporary_file(tmp_path):
    (folder := tmp_path / "tmp").mkdir()
    command = [sys.executable, "-c", KILLED, tmp_path / "a.xlsx"]
    assert subprocess.run(command, env=os.environ | {"TMPDIR": str(folder)}).returncode == -9
    assert [*folder.iterdir()] == []
