"""Probabilities, blanks and a schema's properties in a job's output; and `compare --answers`."""

import csv
import json
from typing import Literal

import pyarrow.parquet
import pydantic
import pytest

from dfastllm import SamplingParams, ValidationError
from dfastllm_producer.commands.options import read_values
from dfastllm_producer.jobs import accuracy
from dfastllm_producer.jobs.results import RowResult
from dfastllm_producer.outputs.columns import TableLayout, answer_columns
from dfastllm_producer.outputs.writers import open_writer
from tests.support.grammars import record
from tests.support.jobs import read_rows, write_rows
from tests.support.tiny import chat, greedy

FORM = '{"name": "[[text: 3]]", "age": [[age: 41|42]]}'


def table(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_each_label_gets_a_column_that_survives_a_resume(served, tmp_path):
    (tmp_path / "in.csv").write_text("n,p_1,form,probabilities\n1,a,[[b]],c\n2,d,e,f\n")
    command = [
        "run",
        tmp_path / "in.csv",
        "-o",
        out := tmp_path / "out.csv",
        "--template",
        "copy {n}",
    ]
    command += ["--one-of", "1", "--one-of", "2", "--probabilities"]
    assert served.command(*command, "--limit", 1).returncode == 0
    assert "Resuming: 1 of 2" in served.command(*command).stderr
    first, second = table(out)
    assert (first["text"], second["text"], first["input_p_1"], first["form"]) == (
        "1",
        "2",
        "a",
        "[[b]]",
    )
    assert min(float(first["p_1"]), float(second["p_2"]), float(first["label_mass"])) > 0.9


def test_a_row_has_a_form_only_inside_sampling_params(served, tmp_path):
    prompt = {"messages": chat("json bob 42")}
    rows = [
        prompt | {"sampling_params": {"form": FORM, "probabilities": True}},
        prompt | {"form": "[[data]]", "max_tokens": 1},
        prompt | {"sampling_params": {"from": FORM}},
    ]
    for name in ("out.jsonl", "out.csv"):
        served.command("run", write_rows(tmp_path / "in.jsonl", rows), "-o", tmp_path / name)
    filled, plain, bad = read_rows(tmp_path / "out.jsonl")
    assert filled["fields"] == {"text": "bob", "age": "42"} and filled["input"] == {}
    assert filled["probabilities"]["age"]["42"] > 0.9
    assert list(plain) == ["id", "text", "finish_reason", "usage", "error", "input"]
    assert (
        plain["input"] == {"form": "[[data]]"} and "did you mean 'form'" in bad["error"]["message"]
    )
    cells = table(tmp_path / "out.csv")[0]
    assert (cells["field_text"], cells["age"], cells["choices"]) == ("bob", "42", "")
    assert float(cells["p_age_42"]) > 0.9


def test_a_row_with_a_cut_blank_fails_and_one_with_a_full_blank_completes(served, tmp_path):
    rows = [{"messages": chat(f"json {name} 42")} for name in ("bob", "alice")]
    source, out = write_rows(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
    served.command("run", source, "-o", out, "--form", FORM)
    full, cut = read_rows(out)
    assert (full["fields"]["text"], full["finish_reason"], cut["text"]) == ("bob", "stop", None)
    assert "ran out of room in the blank 'text'" in cut["error"]["message"]


@pytest.mark.parametrize("labels", ["123\r\n\r\n 456 \r\n", '["123",\n "456"]', "\n"])
def test_a_file_has_a_label_on_each_line(served, tmp_path, labels):
    (tmp_path / "labels").write_text(labels)
    source, out = (
        write_rows(tmp_path / "in.jsonl", [{"messages": chat("copy 456")}]),
        tmp_path / "o.jsonl",
    )
    flags = "--one-of", f"@{tmp_path}/labels", "--one-of", "@@3", "--probabilities"
    done = served.command("run", source, "-o", out, *flags)
    if labels.strip():
        [row] = read_rows(out)
        assert (row["text"], list(row["probabilities"])) == ("456", ["123", "456", "@3"])
    else:
        assert done.returncode == 2 and "has no labels" in done.stderr


def test_expand_writes_typed_columns_for_a_detached_job(served, tmp_path):
    schema = json.dumps(record(name={"type": "string"}, age={"type": "integer"}))
    source = write_rows(tmp_path / "in.jsonl", [{"messages": chat("json bob 42")}, {"prompt": ""}])
    assert "--expand needs --json-schema" in served.command("submit", source, "--expand").stderr
    job = served.command("submit", source, "--expand", "--json-schema", schema, "--max-tokens", 48)
    served.command("results", job.stdout.strip(), "--wait", "-o", out := tmp_path / "out.parquet")
    found = pyarrow.parquet.read_table(out, columns=["name", "age"])
    assert found.to_pydict() == {"name": ["bob", None], "age": [42, None]}
    assert found.schema.field("age").type == pyarrow.int64()
    served.client.get_job(job.stdout.strip()).delete()


def test_an_answer_that_has_no_column_is_not_lost(served, tmp_path):
    rows = [{"messages": chat("json bob 42"), "sampling_params": greedy(form=FORM)}]
    job = served.client.submit_job(rows)
    served.command("results", job.job_id, "--wait", "-o", tmp_path / "out.csv")
    [row] = table(tmp_path / "out.csv")
    assert json.loads(row["choices"]) == [{"fields": {"text": "bob", "age": "42"}}]
    job.delete()


def test_a_pydantic_classs_types_become_the_columns(tmp_path):
    class Node(pydantic.BaseModel):
        count: int | None
        share: float
        grade: Literal[1, 2]
        is_new: bool
        either: int | str
        next: "Node | None"

    layout = TableLayout(None, list(answer_columns(SamplingParams(json_schema=Node), expand=True)))
    assert [each.type for each in layout.answers] == [
        "integer",
        "number",
        "integer",
        "boolean",
        "text",
        "text",
    ]
    fields = {
        "count": 2**70,
        "share": -1e-9,
        "grade": 2,
        "is_new": True,
        "either": "=1",
        "next": {"a": 1},
    }
    row = {
        "id": 1,
        "text": "",
        "finish_reason": "",
        "usage": {},
        "error": None,
        "input": {},
        "fields": fields,
    }
    for format in ("csv", "parquet"):
        with open_writer(str(tmp_path / format), format, layout) as writer:
            writer.write([json.dumps(row)])
    [typed] = pyarrow.parquet.read_table(tmp_path / "parquet", columns=list(fields)).to_pylist()
    assert typed == fields | {"count": None, "next": '{"a": 1}'}
    assert [table(tmp_path / "csv")[0][name] for name in ("share", "either")] == ["-1e-09", "'=1"]


def test_one_label_with_commas_is_refused(served, tmp_path):
    source = write_rows(tmp_path / "in.jsonl", [{"messages": chat("copy 1")}])
    done = served.command("run", source, "-o", tmp_path / "out.jsonl", "--one-of", "1,2")
    assert done.returncode == 2 and "holds commas" in done.stderr
    with pytest.raises(ValidationError, match="holds commas"):
        served.client.submit_job(["a"], SamplingParams(one_of=["1,2"]))
    assert served.command("generate", "a", *["--one-of", "1,2"] * 2).stdout == "1,2\n"


def test_compare_finds_that_max_tokens_is_the_cause(served, tmp_path):
    rows = [{"n": n, "Right": n} for n in range(123450, 123462)] + [{"n": 1, "Right": None}]
    command = ["compare", write_rows(tmp_path / "in.jsonl", rows), "--template", "copy {n}"]
    command += ["--answers", "right", "--vary", "max_tokens=4,8"]
    report = json.loads(served.command(*command, "--json").stdout)
    short, long = report["modes"]
    assert (report["sample"], report["recommended"]) == (12, "--max-tokens 8")
    assert (short["accuracy"], short["cut_off"], short["is_worse"], long["accuracy"]) == (
        0,
        12,
        True,
        1,
    )
    assert long["interval"] == pytest.approx([0.7575, 1], abs=1e-4)
    text = served.command(*command, "--vary", "mode=fast,turbo").stdout
    assert (
        text.count("100.0% (76% to 100%)") == 2 and "--max-tokens 8 --mode" in text.splitlines()[-1]
    )


def test_a_json_list_may_vary_a_text_between_empty_and_not():
    assert read_values("suffix", '["", ",,"]') == ["", ",,"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--vary", "suffix=a,"], "needs values"),
        (["--answers", "nope"], "no column 'nope'"),
        (["--vary", "max_token=1"], "did you mean 'max_tokens'"),
        (["--vary", "max_tokens"], "needs values"),
        (["--vary", "max_tokens=1,x"], "max_tokens"),
        (["--vary", "max_tokens=1,2", "--max-tokens", "3"], "both varied and given"),
    ],
)
def test_compare_refuses_bad_flags_before_any_work(queue, tmp_path, flags, cause):
    done = queue.command("compare", write_rows(tmp_path / "in.jsonl", [{"prompt": "a"}]), *flags)
    assert (done.returncode, cause in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize(
    ("text", "fields", "answer", "expected"),
    [
        (" Yes\n", None, "yes", True),
        ("42", None, 42.0, True),
        ("007", None, "7", False),
        ("true", None, 1, False),
        ('{"b":1, "a":2}', None, '{"a": 2, "b": 1}', True),
        ("Age: 42", {"age": "42", "name": "x"}, {"age": 42}, True),
        ("Age: 42", {"age": "42"}, {"age": 41}, False),
        ("Age: 42", {"age": "42"}, 42, True),
        ("42, 7", {"age": "42", "size": "7"}, 7, False),
    ],
)
def test_what_counts_as_right(text, fields, answer, expected):
    result = RowResult(1, {"fields": fields}, "completed", texts=(text,))
    assert accuracy.is_right(result, answer) == expected


def test_five_losses_and_no_win_are_measurable_and_four_are_not():
    best = [True] * 60
    assert [accuracy.is_worse([False] * n + best[n:], best) for n in (0, 4, 5)] == [
        False,
        False,
        True,
    ]


def test_tool_calls_get_a_column(served):
    tool = {"name": "ping", "parameters": {"type": "object", "properties": {}}}
    tools = [{"type": "function", "function": tool}]
    params = SamplingParams(tools=tools, tool_choice="required", max_tokens=64, temperature=0)
    [row] = served.client.run(["a"], params.replace(parallel_tool_calls=False), chat=True)
    assert [call["name"] for call in json.loads(row["tool_calls"])] == ["ping"]
