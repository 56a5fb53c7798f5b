"""An output joins back to its input: Parquet's types, and Excel's cells."""

import datetime
import decimal
import json
import uuid

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from dfastllm import SamplingParams, ValidationError
from dfastllm_producer.commands.options import read_layout
from dfastllm_producer.inputs.files import Inputs
from dfastllm_producer.inputs.records import as_bytes, plain_value
from dfastllm_producer.jobs.job_file import JobFile
from dfastllm_producer.jobs.plan import JobPlan
from dfastllm_producer.jobs.results import JobInfo, build_result
from dfastllm_producer.jobs.row_settings import ColumnRules
from dfastllm_producer.jobs.rows import RowRules
from dfastllm_producer.outputs.columns import TableLayout
from dfastllm_producer.outputs.writers import is_start_of, open_writer, output_format
from tests.support.jobs import SHORT

KEEP = {"keep_types": None, "no_formula_guard": False}
NOON = datetime.datetime(2026, 1, 2, 12, 0, 0, 5000)
COLUMNS = {
    "small": pa.array([-3, None], pa.int8()),
    "huge": pa.array([2**64 - 1, 0], pa.uint64()),
    "single": pa.array([0.1, float("-inf")], pa.float32()),
    "flag": pa.array([True, None]),
    "code": pa.array(["007", "null"], pa.large_string()),
    "price": pa.array([decimal.Decimal("1.10"), decimal.Decimal("0E-9")], pa.decimal128(20, 9)),
    "day": pa.array([NOON.date(), None]),
    "clock": pa.array([NOON.time(), None]),
    "naive": pa.array([NOON, None], pa.timestamp("ms")),
    "exact": pa.array([1_767_355_200_000_000_001, -1], pa.timestamp("ns", "Europe/Berlin")),
    "span": pa.array([datetime.timedelta(-2, 3, 4), datetime.timedelta(hours=5)]),
    "exact_span": pa.array([-1, 86_400 * 10**9 + 7], pa.duration("ns")),
    "exact_clock": pa.array([1, 3600 * 10**9 + 2000], pa.time64("ns")),
    "coarse_clock": pa.array([1, None], pa.time32("s")),
    "exact_inside": pa.array(
        [[{"at": -1, "by": [("a", 5)]}], [None]],
        pa.list_(
            pa.struct({"at": pa.timestamp("ns"), "by": pa.map_(pa.string(), pa.duration("ns"))})
        ),
    ),
    "blob": pa.array([b"\xff\\xff", b""]),
    "key": pa.array([uuid.UUID(int=2**127 + 1).bytes, None], pa.binary(16)),
    "team": pa.array(["a", "b"]).dictionary_encode(),
    "tags": pa.array([[{"at": NOON, "n": 1}], []]),
    "pairs": pa.array([[(1, b"\x80")], None], pa.map_(pa.int32(), pa.binary())),
    "nothing": pa.array([None, None]),
}


def through(tmp_path, *names, format="parquet", **rules):
    """Return the Parquet output of a job whose rows all fail."""
    with Inputs([str(tmp_path / name) for name in names], ["prompt"]) as source:
        file = JobFile(source, RowRules(params=SamplingParams(), **rules), None)
        return written(tmp_path, file.info.encode(), file.rows(), format)


def written(tmp_path, info, rows, format="parquet"):
    info = JobInfo.decode(info)
    results = [build_result("j", info, r.number, r.meta, ValidationError("no")) for r in rows]
    out = tmp_path / f"out.{format}"
    with open_writer(str(out), format, read_layout(KEEP, format, info)) as writer:
        writer.write([result.line() for result in results])
    return pq.read_table(out) if format == "parquet" else openpyxl.load_workbook(out).active


def test_copied_columns_keep_their_types_and_values(tmp_path):
    pq.write_table(pa.table({"prompt": ["a", "b"], **COLUMNS}), tmp_path / "a")
    before, after = pq.read_table(tmp_path / "a"), through(tmp_path, "a").flatten()
    assert [name for name in COLUMNS if after[f"input.{name}"] != before[name]] == []
    assert after["id"] == pa.chunked_array([[1, 2]])


def test_a_nan_is_copied_as_a_nan_and_sets_nothing(tmp_path):
    nan = float("nan")
    table = {"prompt": ["a", "b"], "x": [nan, None], "deep": [[{"x": nan}], [{"x": None}]]}
    pq.write_table(pa.table(table | {"temperature": [nan, 1]}), tmp_path / "a")
    assert str(through(tmp_path, "a")["input"].to_pylist()) == str(
        [{"x": nan, "deep": [{"x": nan}]}, {"x": None, "deep": [{"x": None}]}]
    )
    with Inputs([str(tmp_path / "a")], ["prompt"]) as source:
        assert [record.fields["temperature"] for record in source.records()] == [None, 1]


def test_a_workbooks_columns_come_back_as_their_types(tmp_path):
    noon = NOON.replace(microsecond=0)
    columns = {
        "id": ("#,##0", [1200, 7]),
        "price": ("$#,##0.00", [1200.125, 3]),
        "share": ("0%", [0.05, None]),
        "paid": ("General", [True, False]),
        "day": ("mmm-yy", [noon.date(), None]),
        "at": ("yyyy-mm-dd h:mm", [noon, noon.replace(hour=0)]),
        "clock": ("h:mm", [noon.time(), None]),
        "took": ("[h]:mm", [datetime.timedelta(hours=30), None]),
        "zip": ("00000", [501, 90210]),
        "mixed": ("0.0", [1, "n/a"]),
        "prompt": ("0%", [0.5, 1]),
    }
    book = openpyxl.Workbook()
    for place, (name, (format, values)) in enumerate(columns.items(), start=1):
        for row, value in enumerate([name, *values], start=1):
            book.active.cell(row, place, value).number_format = format
    book.save(tmp_path / "a.xlsx")
    expected = {name: values for name, (_, values) in columns.items() if name != "prompt"}
    expected |= {"zip": ["00501", "90210"], "mixed": ["1.0", "n/a"]}
    table = through(tmp_path, "a.xlsx").flatten().to_pydict()
    assert {name: table.get(name) or table[f"input.{name}"] for name in expected} == expected
    sheet = through(tmp_path, "a.xlsx", format="xlsx")
    cells = {name: values for name, *values in zip(*sheet.values, strict=True)}
    expected["day"] = [noon.replace(hour=0), None]
    assert {name: cells[name] for name in expected} == expected
    with Inputs([str(tmp_path / "a.xlsx")], ["prompt"]) as source:
        assert [record.fields["prompt"] for record in source.records()] == ["50%", "100%"]
    stored = through(tmp_path, "a.xlsx", column_rules=ColumnRules(copies_text=True))
    assert stored["id"].to_pylist() == ["1,200", "7"]


@pytest.mark.parametrize("ids", [[2**60, None], [0.5, 2], ["a", 2]])
def test_the_ids_that_a_program_submitted_keep_their_type(served, tmp_path, ids):
    rows = ({"id": each, "prompt": "a"} for each in ids)
    job = served.client.submit_job(rows, SamplingParams(max_tokens=1))
    served.command("results", job.job_id, "--wait", "-o", out := tmp_path / "a.parquet")
    assert pq.read_table(out)["id"].to_pylist() == [ids[0], "2" if "a" in ids else 2]


KEY = uuid.UUID(int=2**127 + 1)
ZONES = [datetime.timezone(datetime.timedelta(hours=hours)) for hours in (1, 2)]


@pytest.mark.parametrize(
    ("ids", "other"),
    [
        ([NOON.date(), datetime.date(1, 1, 1)], None),
        ([NOON, NOON.replace(microsecond=0)], None),
        ([NOON.replace(tzinfo=zone) for zone in ZONES], None),
        ([NOON.time()], None),
        ([datetime.timedelta(-2, 3, 4)], None),
        ([decimal.Decimal("1.25"), decimal.Decimal(10**25)], None),
        ([b"\xff\\xff", b"a"], None),
        ([KEY], [KEY.bytes]),
        # Text, wherever the first one's type would lose or change another.
        (["2026-01-02"], None),
        ([KEY, KEY.hex], [str(KEY), KEY.hex]),
        ([NOON.date(), None], ["2026-01-02", "2"]),
        ([NOON.date(), NOON], ["2026-01-02", NOON.isoformat()]),
        ([NOON, NOON.replace(tzinfo=ZONES[0])], [NOON.isoformat(), f"{NOON.isoformat()}+01:00"]),
        ([decimal.Decimal("NaN")], ["NaN"]),
    ],
)
def test_so_do_those_that_json_lacks(tmp_path, ids, other):
    rows = ({"id": each, "prompt": "a"} for each in ids)
    plan = JobPlan.of_stream(rows, RowRules(params=SamplingParams()), None)
    assert written(tmp_path, plan.header.info, plan.rows)["id"].to_pylist() == (other or ids)


def test_so_do_a_frames(tmp_path):
    table = pa.table({"Day": [NOON.date()], "prompt": ["a"]})
    plan = JobPlan.of_stream(table, RowRules(params=SamplingParams(), id_column="day"), None)
    assert written(tmp_path, plan.header.info, plan.rows)["id"] == table["Day"]


@pytest.mark.parametrize("format", ["parquet", "xlsx"])
def test_a_column_that_a_workbook_shares_with_a_csv_is_text(tmp_path, format):
    book = openpyxl.Workbook()
    book.active.append(["prompt", "day", "count"])
    book.active.append(["a", NOON.date(), 3])
    book.save(tmp_path / "a.xlsx")
    (tmp_path / "b.csv").write_text("prompt,day,count\nb,soon,007\n")
    out = through(tmp_path, "a.xlsx", "b.csv", format=format)
    if format == "parquet":
        assert out["input"][1].as_py() == {"day": "soon", "count": "007"}
    else:
        assert [*out.values][2][-2:] == ("soon", "007")


@pytest.mark.parametrize("name", ["huge", "code", "exact", "price"])
def test_ids_keep_theirs(tmp_path, name):
    pq.write_table(pa.table({"prompt": ["a", "b"], name: COLUMNS[name]}), tmp_path / "a")
    assert through(tmp_path, "a", id_column=name)["id"] == pa.chunked_array([COLUMNS[name]])


@pytest.mark.parametrize("name", ["key", "day", "flag"])
def test_a_missing_id_that_no_number_can_stand_for_stays_missing(tmp_path, name):
    pq.write_table(pa.table({"prompt": ["a", "b"], "id": COLUMNS[name]}), tmp_path / "a")
    assert through(tmp_path, "a")["id"] == pa.chunked_array([COLUMNS[name]])


def test_shards_that_differ_get_a_type_that_holds_both(tmp_path):
    one = {"prompt": ["a"], "k": pa.array([1], pa.int8()), "late": [None], "odd": [2**60 + 1]}
    pq.write_table(pa.table(one), tmp_path / "a")
    pq.write_table(
        pa.table({"prompt": ["b"], "k": [300], "late": [1.5], "odd": [0.5]}), tmp_path / "b"
    )
    assert through(tmp_path, "a", "b")["input"].to_pylist() == [
        {"k": 1, "late": None, "odd": str(2**60 + 1)},
        {"k": 300, "late": 1.5, "odd": "0.5"},
    ]


def test_json_gives_the_type_that_all_of_a_columns_values_have(tmp_path):
    rows = [
        {"id": 2**60, "prompt": "a", "score": 1, "flag": True, "mixed": 1, "list": [1]},
        {"prompt": "b", "score": 0.5, "flag": None, "mixed": "x"},
    ]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    table = through(tmp_path, "a.json")
    assert table["id"].to_pylist() == [2**60, 2]
    assert table["input"].to_pylist() == [
        {"score": 1.0, "flag": True, "mixed": "1", "list": "[1]"},
        {"score": 0.5, "flag": None, "mixed": "x", "list": None},
    ]


@given(st.lists(st.sampled_from([b"\\", b"x", b"5c", b"ff", b"\xff", "é".encode(), b"a"])))
@example([b"\\", b"\xff"])
def test_bytes_come_back_from_their_text(pieces):
    assert as_bytes(plain_value(b"".join(pieces))) == b"".join(pieces)


def test_the_commands_keep_types_also_when_a_run_was_begun_without(served, tmp_path):
    table = pa.table({"id": pa.array([7, 8], pa.int16()), "n": [123, 456]})
    pq.write_table(table, source := tmp_path / "in.parquet")
    job = source, "--template", "copy {n}", *SHORT
    served.command("run", *job, "-o", tmp_path / "a.parquet", "--limit", 1, "--no-keep-types")
    assert pq.read_table(tmp_path / "a.parquet")["id"].to_pylist() == ["7"]
    served.command("run", *job, "-o", tmp_path / "a.parquet")
    job_id = served.command("submit", *job).stdout.strip()
    served.command("results", job_id, "--wait", "-o", tmp_path / "b.parquet")
    for name in ("a.parquet", "b.parquet"):
        answers = pq.read_table(tmp_path / name, columns=["id", "text"])
        assert table.join(answers, "id").sort_by("id")["text"].to_pylist() == ["123", "456"]


def test_types_are_refused_where_they_cannot_be_kept():
    with pytest.raises(ValidationError, match=r"is for a \.parquet"):
        read_layout(KEEP | {"keep_types": True}, "csv", JobInfo())


def line(row_id, text):
    row = {"id": row_id, "text": text, "finish_reason": "stop", "error": None, "input": {}}
    return json.dumps(row | {"usage": {"prompt_tokens": 3}})


def test_a_workbook_holds_text_as_text_and_reads_back_the_same(tmp_path):
    texts = ["=1+1", "@you", "007", "#N/A", "a\r\nb\x00\x1b", "_x000D_", " padded ", "😀" * 20_000]
    with open_writer(str(path := tmp_path / "a.xlsx"), "xlsx", TableLayout([])) as writer:
        writer.write([line(2**60 + number, text) for number, text in enumerate(texts)])
    sheet = openpyxl.load_workbook(path).active
    assert {cell.data_type for cell in sheet["A"] + sheet["B"]} == {"s"} and sheet["D2"].value == 3
    with Inputs([str(path)], ["text"]) as source:
        *whole, cut = [record.fields["text"] for record in source.records()]
    assert whole == texts[:-1]
    assert cut.endswith("the sheet 'long cells' has it whole]")
    [(address, *parts)] = openpyxl.load_workbook(path)["long cells"].values
    assert (sheet[address].value, "".join(parts)) == (cut, texts[-1])


def test_a_workbook_is_known_again_until_it_is_edited(tmp_path, monkeypatch):
    path, layout, lines = tmp_path / "a.xlsx", TableLayout([]), [line(1, "a")]
    with open_writer(str(path), "xlsx", layout) as writer:
        writer.write(lines)
    monkeypatch.setattr("time.localtime", lambda *_: (2030, 1, 2, 3, 4, 6, 0, 0, 0))
    assert is_start_of(path, "xlsx", layout, [lines])
    assert not is_start_of(path, "xlsx", layout, [[line(1, "b")]])
    with pytest.raises(ValidationError, match="holds 1,048,575 rows"):
        output_format("a.xlsx", is_openai=False, num_rows=2**20)


def test_a_run_from_a_workbook_to_a_workbook_resumes(served, tmp_path):
    book = openpyxl.Workbook()
    for cells in (["N"], [123], [456]):
        book.active.append(cells)
    book.create_sheet("notes").append(["not rows"])
    book.save(tmp_path / "in.xlsx")
    command = "run", tmp_path / "in.xlsx", "--sheet", "Sheet", "--template", "copy {n}", *SHORT
    served.command(*command, "-o", tmp_path / "out.xlsx", "--limit", 1)
    assert "Resuming: 1 of 2" in served.command(*command, "-o", tmp_path / "out.xlsx").stderr
    sheet = openpyxl.load_workbook(tmp_path / "out.xlsx").active
    assert [cell.value for cell in sheet["B"]] == ["text", "123", "456"]


def test_one_column_under_two_spellings_or_from_a_folder_has_one_type(tmp_path):
    (tmp_path / "year=2021").mkdir()
    pq.write_table(pa.table({"prompt": ["a"], "id": [1], "year": [2020]}), tmp_path / "a.parquet")
    pq.write_table(pa.table({"prompt": ["b"], "ID": ["x"]}), tmp_path / "year=2021/b.parquet")
    table = through(tmp_path, "").flatten()
    assert (table["id"].to_pylist(), table["input.year"].to_pylist()) == (
        ["1", "x"],
        ["2020", "2021"],
    )


@pytest.mark.parametrize("own", [2.0, "2"])
def test_a_number_that_stands_for_a_missing_id_may_not_repeat_one_silently(tmp_path, caplog, own):
    pq.write_table(pa.table({"prompt": ["a", "b"], "id": [own, None]}), tmp_path / "a")
    through(tmp_path, "a")
    assert "2 is at rows 1 and 2" in caplog.text


def test_an_id_that_shards_type_differently_is_exact(tmp_path):
    for name, ids in {"a": pa.array([-1]), "b": pa.array([2**63 + 5], pa.uint64())}.items():
        pq.write_table(pa.table({"prompt": ["a"], "id": ids}), tmp_path / name)
    assert through(tmp_path, "a", "b")["id"].to_pylist() == [-1, 2**63 + 5]


def test_a_file_with_no_header_or_no_rows_comes_back_under_its_own_names(served, tmp_path):
    (tmp_path / "a.tsv").write_text("123\tred\n456\tgreen\n")
    (tmp_path / "b.csv").write_text("Body Text,Colour\n")
    job = "--template", "copy {body_text}", *SHORT
    served.command(
        "run", tmp_path / "a.tsv", "--columns", "Body Text,Colour", "-o", tmp_path / "a.csv", *job
    )
    header, *lines = (tmp_path / "a.csv").read_text().splitlines()
    assert header.endswith('"Body Text","Colour"')
    assert [line[:9] for line in lines] == ['"1","123"', '"2","456"']
    assert served.command("run", tmp_path / "b.csv", "-o", tmp_path / "c.csv", *job).returncode == 0
    assert (tmp_path / "c.csv").read_text().splitlines() == [header]
    job_id = served.command("submit", tmp_path / "b.csv", *job).stdout.strip()
    assert served.command("results", job_id, "--wait", "-o", tmp_path / "d.csv").returncode == 0
    assert (tmp_path / "d.csv").read_text().splitlines() == [header]
    refused = served.command("run", tmp_path / "a.tsv", "-o", tmp_path / "e.csv", *job)
    assert "only '123', 'red'. If it has no header, give --columns" in refused.stderr
