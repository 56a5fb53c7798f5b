"""A file as people really save it reads the same as a clean one."""

import csv
import gzip
import io
import json
import re
import tracemalloc

import openpyxl
import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dfastllm import SamplingParams, ValidationError
from dfastllm_producer.commands.options import text_flag
from dfastllm_producer.inputs import json as json_files
from dfastllm_producer.inputs.files import Inputs
from dfastllm_producer.inputs.records import MAX_ROW_CHARACTERS, InputRecord
from dfastllm_producer.jobs.job_file import JobFile
from dfastllm_producer.jobs.row_settings import PROMPT_COLUMNS
from dfastllm_producer.jobs.rows import RowRules
from dfastllm_producer.jobs.template import Template
from dfastllm_producer.outputs.columns import TableLayout
from dfastllm_producer.outputs.writers import is_start_of, open_writer

ROWS = [
    {"id": "007", "prompt": 'Café, "au lait"\nplease {x}', "temperature": 0.5, "team": "a"},
    {"id": "008", "prompt": "second; row", "team": "b"},
]
EXPECTED = [
    ("007", ROWS[0]["prompt"], 0.5, {"team": "a"}),
    ("008", "second; row", 1.0, {"team": "b"}),
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'id,prompt,temperature,team\n007,"Café, ""au lait""\nplease {x}",0.5,a\n008,second; row,,b\n'
SEMICOLONS = (
    'id;prompt;temperature;team\n007;"Café, ""au lait""\nplease {x}";0,5;a\n008;"second; row";;b\n'
)
TABS = SEMICOLONS.replace(";", "\t").replace('"second\t row"', "second; row")
TEXTS = [
    ("a.jsonl", JSONL),
    ("a.jsonl", "\n  \n" + JSONL.replace("}\n", "}\n\n")),
    ("a.json", JSONL),
    ("a.json", json.dumps(ROWS, ensure_ascii=False)),
    ("a.jsonl", json.dumps(ROWS, ensure_ascii=False, indent=2)),
    ("a.json", "\n".join(json.dumps(row, ensure_ascii=False, indent=2) for row in ROWS)),
    ("a", JSONL),
    ("a.csv", CSV),
    ("a", CSV),
    ("a.CSV", SEMICOLONS),
    ("a.csv", "sep=;\n" + SEMICOLONS),
    ("a.tsv", TABS),
    ("a.txt", TABS),
    ("a.csv", "Tickets, May 2026\n\nPrompt,,,\n" + CSV.replace(",a\n", ",a\n,,,\n\n")),
    ("a.csv", CSV.replace("id,prompt,temperature,team", " ID ,Prompt, TEMPERATURE,team ,,")),
    ("a.csv", CSV.replace(",a\n", ",a\nid,prompt,temperature,team\n")),
]
SAVED_AS = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "cp1252": lambda text: text.encode("cp1252"),
    "crlf": lambda text: re.sub("\n(?!please)", "\r\n", text).encode(),
    "no-last-newline": lambda text: text.rstrip("\n").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.fixture
def read(tmp_path):
    """Returns each row as (id, prompt, temperature, input), or as (line, why it failed)."""

    def read(name, data, template=None, encoding=None, **rules):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        template = template and Template(template)
        wanted = template.columns if template else PROMPT_COLUMNS
        settings = () if template else PROMPT_COLUMNS
        with Inputs([str(tmp_path / name)], wanted, encoding=encoding, reserved=settings) as source:
            file = JobFile(
                source, RowRules(params=SamplingParams(), template=template, **rules), None
            )
            return [describe(file, row) for row in file.rows()]

    def describe(file, row):
        row_id, line, kept, *_ = json.loads(row.meta)
        if row.rejection:
            return line, row.rejection
        request = file.rules.shared.decode_row(row.payload, can_chat=False)
        return row_id, request.prompt, request.params.temperature, kept

    return read


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize(("name", "text"), TEXTS, ids=range(len(TEXTS)))
def test_every_form_gives_the_same_rows(read, name, text, saved_as):
    assert read(name + ".gz" * (saved_as == "gzip"), SAVED_AS[saved_as](text)) == EXPECTED


@pytest.mark.parametrize(
    ("column", "rules", "is_read"),
    [
        ("note", {}, False),
        ("system", {}, True),
        ("system", {"template": "{prompt}"}, False),
        ("note", {"template": "{prompt}", "system": "In {note}"}, True),
        ("note", {"template": "{prompt} {note}"}, True),
    ],
)
def test_a_spreadsheets_error_never_reaches_the_model(read, column, rules, is_read):
    book, saved = openpyxl.Workbook(), io.BytesIO()
    for line in (["prompt", column], ["#REF!", "b"], ["a", "#N/A"]):
        book.active.append(line)
    book.save(saved)
    first, second = read("a.xlsx", saved.getvalue(), **rules)
    assert first == (2, "its 'prompt' is the spreadsheet's error #REF!")
    assert second[1] == (f"its {column!r} is the spreadsheet's error #N/A" if is_read else "a")


def test_whole_columns_in_one_object_are_not_taken_for_a_row(read):
    frame = pd.DataFrame({"text": ["a", "b"], "team": [1, 2]})
    for text in (frame.to_json(), frame.to_json(indent=2), json.dumps(frame.to_dict("list"))):
        with pytest.raises(ValidationError, match=r'whole columns.*orient="records"'):
            read("a.json", text, "{text}")
    assert read("a.json", '{"id": 1, "text": ["a", "b"]}', "{text}")[0][1] == '["a", "b"]'
    assert read("a.json", '{"text": ["a", "b"]}', "{text[1]}")[0][1] == "b"


def test_a_blank_message_fails_and_nan_in_a_sheet_leaves_the_default(read):
    for rules in ({"chat": True}, {"system": "Be brief"}):
        assert read("a.jsonl", '{"prompt": " "}', **rules) == [(1, "the prompt is empty")]
    sheet = "prompt,temperature,seed,system\nNaN,NaN,null,nan\n"
    assert read("a.csv", sheet) == [(1, "NaN", 1.0, {"system": "nan"})]


def test_a_number_among_errors_is_copied_with_all_its_digits(read):
    book, saved = openpyxl.Workbook(), io.BytesIO()
    for line in (["prompt", "rate"], ["a", 0.12345], ["b", "#N/A"]):
        book.active.append(line)
    book.active["B2"].number_format = "0%"
    book.save(saved)
    assert [row[3]["rate"] for row in read("a.xlsx", saved.getvalue())] == ["0.12345", "#N/A"]


def parquet(table, **options):
    pyarrow.parquet.write_table(pyarrow.table(table), buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def test_parquet_gives_the_same_rows(read):
    assert read("a.parquet", parquet(pyarrow.Table.from_pylist(ROWS))) == EXPECTED


@pytest.mark.parametrize("as_spark_does", [False, True])
def test_parquet_may_hold_nanoseconds_and_messages_as_json(read, as_spark_does):
    messages, times = [{"role": "user", "content": "a"}], pyarrow.list_(pyarrow.timestamp("ns"))
    table = {"messages": [json.dumps(messages)], "at": pyarrow.array([[1_000_001_999]], times)}
    data = parquet(table, use_deprecated_int96_timestamps=as_spark_does)
    time = "1970-01-01T00:00:01.000001" + "999" * (not as_spark_does)
    assert read("a.parquet", data) == [(1, messages, 1.0, {"at": [time]})]


def test_a_parquet_value_that_cannot_be_read_fails_its_row_alone(read):
    texts = pyarrow.array([b"a", b"\xff", b"c", b"x" * (MAX_ROW_CHARACTERS + 1), b"e"])
    days = pyarrow.array([0, 0, 10**7, 0, 0], pyarrow.date32())
    first, *bad, last = read("a.parquet", parquet({"prompt": texts.view("string"), "day": days}))
    assert (first[1], [row[0] for row in bad], last[1]) == ("a", [2, 3, 4], "e")
    assert [len(row) for row in bad] == [2, 2, 2]
    with pytest.raises(ValidationError, match="two columns are named 'prompt'"):
        read("a.parquet", parquet(pyarrow.table([["a"], ["b"]], ["prompt", "prompt"])))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "a, b\u2028c\n\n007\n"),
        ("a.jsonl", '"a, b\u2028c"\n{"prompt": "007"}'),
        ("a.csv", "prompt\na, b\u2028c\n007\n"),
    ],
)
def test_a_lone_column_keeps_its_commas_and_line_separators(read, name, text):
    assert read(name, text) == [(1, "a, b\u2028c", 1.0, {}), (2, "007", 1.0, {})]


@given(
    st.lists(st.dictionaries(st.just("prompt"), st.text('a"\\[]{},\n'), min_size=1)),
    st.integers(1, 9),
)
def test_an_array_splits_the_same_wherever_its_chunks_end(rows, chunk):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_files, "_CHUNK_CHARACTERS", chunk)
        records = json_files.read_json_values(io.StringIO(json.dumps(rows, indent=1)))
        assert [record.fields for record in records] == rows


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (b'{"prompt": "a"', "not JSON"),
        (b"[1, 2]", "must be an object"),
        (b'{"prompt": "\\ud800"}', "lone surrogate"),
        (b'{"prompt": "a", "note": "\\ud800"}', "lone surrogate"),
        (b'{"prompt": "a", "note": 1e999}', "JSON cannot"),
        (b'{"prompt": "a\xff"}', "not in the file's encoding"),
        (b'{"prompt": "a", "top_p": 2}', "top_p"),
        (b'{"prompt": "a", "priority": "high"}', "priority"),
        (b'{"prompt": "a", "messages": []}', "either prompt or messages"),
        (b'{"text": "a"}', "either prompt or messages"),
        (b'{"prompt": "a", "x": ' + b"[" * 101 + b"]" * 101 + b"}", "nested more than 100"),
        (b'{"x": ' + b"[" * 100_000, "nested more than 100"),
    ],
    ids=range(12),
)
def test_a_bad_line_fails_alone_with_its_number(read, row, cause):
    data = b"\n".join(['"é é"'.encode(), b"", row, b'"z"'])
    first, (line, why), last = read("a.jsonl", data, encoding="utf-8")
    assert (first[1], line, cause in why, last[:2]) == ("é é", 3, True, (3, "z")), why


@pytest.mark.parametrize(
    ("row", "cause"),
    [("a,1,2", "has 3 cells"), ("a,1.000", "whole number"), ('"a"b",1', "quotes do not match")],
)
def test_a_bad_row_of_a_sheet_fails_alone(read, row, cause):
    _, (line, why), last = read("a.csv", f'prompt,max_tokens\n"x\ny",\n{row}\nz,3.0\n')
    assert (line, cause in why, last[1]) == (4, True, "z")


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("a.jsonl", '"a"\n{"prompt": "', '"}\n"z"'),
        ("a.json", '["a",\n{"prompt": "', '"},\n"z"]'),
        ("a.csv", 'prompt,id\na,\n"', '\nmore",\nz,'),
        ("a.txt", "a\n", "\nz"),
    ],
)
def test_a_huge_row_is_refused_in_bounded_memory(read, name, before, after):
    data = (before + "x" * 15 * MAX_ROW_CHARACTERS + after).encode()
    tracemalloc.start()
    first, (_, why), last = read(name, data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (first[1], "more than 4,194,304 characters" in why, last[1]) == ("a", True, "z")
    assert peak < len(data) / 2


BATCH_LINE = '{"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "a"}}\n'


@pytest.mark.parametrize(
    ("name", "data", "options", "cause"),
    [
        ("a.csv", 'prompt,id\n"open,1\nb,2\n', {}, "quote in the row at line 2"),
        ("a.csv", "prompt,Prompt\na,b\n", {}, "two columns are named 'prompt'"),
        (
            "a.csv",
            "subject,body\na,b\n",
            {},
            "no prompt or messages column, only 'subject', 'body'",
        ),
        ("a.csv", "subject,body\na,b\n", {"template": "{title}"}, "no column 'title'"),
        ("a.csv", "prompt\na\n", {"id_column": "key"}, "no column 'key'"),
        ("a.csv", "prompt\na\n", {"keep_columns": ["x"]}, "no column 'x'"),
        ("a.csv", "prompt\nпривет мир\n".encode("cp1251"), {}, "--encoding"),
        ("a.csv", "prompt\na\n", {"encoding": "latin-99"}, "encoding must be"),
        ("a.csv", b"PK\x03\x04\x14\x00", {}, "workbook"),
        ("a.json", '[{"prompt": "a"},\n{"prompt": ', {}, "line 2 on is never closed"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-9], {}, "ended before"),
        ("a.parquet", "prompt\na\n", {}, "not readable Parquet"),
        ("a.jsonl", "\n", {}, "no rows"),
        ("a.jsonl", BATCH_LINE * 2, {}, "custom_id must be unique.*lines 1 and 2"),
    ],
    ids=range(14),
)
def test_a_fault_of_the_whole_file_is_named_before_any_work(read, name, data, options, cause):
    with pytest.raises(ValidationError, match=cause):
        read(name, data, **options)


def test_an_encoding_can_be_given(read):
    assert read("a.txt", "привет".encode("cp1251"), encoding="cp1251")[0][1] == "привет"


def test_repeated_ids_and_misspelt_settings_run_with_a_warning(read, caplog):
    assert len(read("a.jsonl", '{"id": 1, "prompt": "a", "max_token": 3}\n' * 2)) == 2
    assert "ids repeat" in caplog.text
    assert "'max_token' is not a setting" in caplog.text


def test_a_setting_that_is_kept_is_not_taken_for_a_misspelling(read, caplog):
    assert len(read("a.jsonl", '{"prompt": "a"}', keep_columns=["prompt"])) == 1
    assert caplog.text == ""


def test_with_a_template_a_row_is_only_data(read):
    sheet = "Ticket No,Subject,Body,Priority,Temperature\n007,{body},50% off,high,38\n"
    rules = {"template": "{{{subject}}}: {BODY}", "id_column": "ticket_no"}
    kept = {"Subject": "{body}", "Body": "50% off", "Priority": "high", "Temperature": "38"}
    assert read("a.csv", sheet, **rules) == [("007", "{{body}}: 50% off", 1.0, kept)]
    assert read("a.csv", sheet, **rules, keep_columns=["Priority"])[0][3] == {"Priority": "high"}
    for text in ('{"a": {b}}', "no column", "{a"):
        with pytest.raises(ValidationError, match="template"):
            Template(text)


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-A1", "@SUM(1)", "\t=1", " =1", "\n=1"])
def test_no_cell_opens_as_a_formula(tmp_path, text):
    row = {"id": text, "text": text, "finish_reason": "stop", "usage": {}, "error": None}
    with open_writer(str(tmp_path / "a.csv"), "csv", TableLayout([text, "text"])) as writer:
        writer.write([json.dumps(row | {"input": {text: text, "text": "-1.5"}})])
    with (tmp_path / "a.csv").open(newline="") as file:
        [cells] = csv.DictReader(file)
    assert (cells["id"], cells["text"], cells[f"'{text}"], cells["input_text"]) == (
        *[f"'{text}"] * 3,
        "-1.5",
    )


def prompts(rows):
    return [row[1] for row in rows]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "Write a poem\nprompt, then answer\nyes, please\n"),
        ("a.txt", "Prompt, then answer\nyes, please\n"),
        ("a.txt", "id\tprompt\nno tab here\na\tb\n"),
        ("a", "Write a poem\nprompt\nthe end\n"),
        ("a", "Write a poem\nprompt, then answer\nthe end\n"),
        ("a", "[INST] hello [/INST]\n[INST] bye [/INST]\n"),
        ("a", "{name} is here\n"),
    ],
)
def test_text_that_only_resembles_another_format_loses_no_line(read, name, text):
    assert prompts(read(name, text)) == text.splitlines()


@pytest.mark.parametrize("name", ["a", "a.csv"])
def test_a_one_column_sheet_has_its_header_at_the_top(read, name):
    rows = ["one", "now, prompt, me", "prompt"]
    assert prompts(read(name, "\n".join(["prompt", *rows]))) == rows


def test_only_a_narrower_title_is_skipped_and_never_silently(read, caplog):
    assert prompts(read("a.csv", "sep=,\n\nid,prompt\n1,a\n")) == ["a"]
    assert caplog.text == ""
    assert prompts(read("a.csv", "Tickets\nid,prompt\n1,a\n")) == ["a"]
    assert "line 2 is the header" in caplog.text
    with pytest.raises(ValidationError, match="no prompt or messages column, only 'word', 'kind'"):
        read("a.csv", "word,kind\nslow,adjective\nprompt,verb\nrun,verb\n")
    with pytest.raises(ValidationError, match="--input-format"):
        read("a", "id,prompt\n1,a\n2,b,c\n")


@pytest.mark.parametrize(
    "cells",
    [['"a', "b", 'c"', "d"], ['"a', "b"], ['"a', 'say "b" now', '"c', "d"]],
)
def test_stray_quotes_between_tabs_join_no_rows(read, cells, caplog):
    text = "id\tprompt\n" + "".join(f"{n}\t{cell}\n" for n, cell in enumerate(cells))
    assert (prompts(read("a.tsv", text)), caplog.text.count("line 2 is taken as text")) == (
        cells,
        1,
    )


def test_a_quoted_cell_between_tabs_may_hold_indented_lines(read):
    code = "def f():\n\treturn 1"
    assert prompts(read("a.tsv", f'id\tprompt\n1\t"{code}"\n')) == [code]


@pytest.mark.parametrize(("layout", "line"), [("one line", 1), ("a line each", 2), ("indented", 6)])
def test_stray_quotes_in_an_array_stop_it_with_their_line(read, layout, line):
    rows = [{"prompt": text} for text in ("a", "5^ disk", "b", "3^ disk", "c")]
    text = json.dumps(rows, indent=2 if layout == "indented" else None).replace("^", '"')
    with pytest.raises(ValidationError, match=f"line {line}: .* cannot be told apart"):
        read("a.json", text.replace("}, ", "},\n") if layout == "a line each" else text)


def test_a_row_that_ends_before_a_column_of_the_template_fails(read):
    whole, short, (line, why) = read("a.csv", "a,b,c\n1,,3\n1,2\n1\n", template="{a}-{b}")
    assert (whole[1], short[1], line, why) == ("1-", "1-2", 4, "it ends before column 'b'")


def prepare(fields, **rules):
    rules = RowRules(params=SamplingParams(), **rules)
    row = rules.prepare(1, InputRecord(1, {"prompt": "a", **fields}))
    return row.priority, rules.shared.decode_row(row.payload, can_chat=False).params.stop


def test_settings_as_other_programs_write_them(read):
    assert [prepare({"priority": value})[0] for value in (3, 3.0, "3")] == [3, 3, 3]
    cells = {"[END]": ["[END]"], "[1]": ["[1]"], "\n": ["\n"], '["a", "b"]': ["a", "b"]}
    assert {cell: prepare({"stop": cell}, is_sheet=True)[1] for cell in cells} == cells
    lines = [
        '{"prompt": "a", "temperature": NaN, "score": -Infinity}',
        '{"prompt": "a", "temperature": Infinity}',
        '{"prompt": "a", "priority": 3.5}',
    ]
    blank, (_, infinite), (_, fraction) = read("a.jsonl", "\n".join(lines))
    assert blank == (1, "a", 1.0, {"score": "-Infinity"})
    assert (infinite.split()[0], fraction.split()[0]) == ("temperature", "priority")


@pytest.mark.parametrize("name", ["self", "cls"])
def test_no_name_of_a_field_is_special(read, name):
    [(_, why)] = read("a.jsonl", BATCH_LINE.replace('{"prompt"', f'{{"{name}": 1, "prompt"'))
    assert f"unknown field '{name}'" in why
    with pytest.raises(ValidationError, match="unknown field"):
        SamplingParams.from_openai_params(**{name: 1})


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_a_flags_file_may_have_any_line_ending(tmp_path, ending):
    (tmp_path / "text").write_bytes(f"a{ending}b{ending}".encode())
    assert text_flag(f"@{tmp_path}/text") == "a\nb"


@pytest.mark.parametrize("format", ["jsonl", "csv", "parquet"])
def test_an_output_that_was_cut_short_is_told_from_one_that_was_edited(tmp_path, format):
    row = {"text": "hello", "finish_reason": "stop", "usage": {}, "error": None, "input": {}}
    lines, path = [json.dumps(row | {"id": n}) for n in range(3)], tmp_path / "out"
    with open_writer(str(path), format, TableLayout(None)) as writer:
        writer.write(lines)
    whole = path.read_bytes()

    def passes(data):
        path.write_bytes(data)
        return is_start_of(path, format, TableLayout(None), [lines[:1], lines[1:]])

    assert all(map(passes, [whole, b"", whole[:-9], whole[:-9] + bytes(4096)]))
    assert not any(map(passes, [whole.replace(b"hello", b"jello"), whole + b"note\n", whole[9:]]))
