"""Spans in jobs, on a real model: teaching them, their columns, and how `compare` scores them."""

import csv
import json
import random
import re

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet
import pytest

from dfastllm import Answer, RequestMetrics, RequestOutput, SamplingParams, ValidationError
from dfastllm.api.answers import answered, encode_array
from dfastllm.api.spans import Pieces, SpanReader, decode
from dfastllm_producer.teaching.evaluation import evaluate_spans
from dfastllm_producer.teaching.spans import SpanExample, States, fit_spans
from tests.support.jobs import read_rows, write_rows
from tests.support.waiting import until
from tests.support.word_counter import WordCounter

QUESTIONS = {"number": {"type": "span"}, "codes": {"type": "span", "many": True}}
# Its own words look like values.
TEMPLATE = "77 {title}: {body} XX"
OPTIONS = {"template": TEMPLATE, "progress": False}


def notes(count, seed=0):
    """A note may have a number, in either cell, and some codes in capitals."""
    rng = random.Random(seed)
    for _ in range(count):
        number = rng.choice(["", str(rng.randint(10, 999))])
        codes = ["".join(rng.sample("ABCD", 2)) for _ in range(rng.randint(0, 2))]
        words = [
            *rng.choices(["copy", "add", "sort", "swap"], k=4),
            *filter(None, [number]),
            *codes,
        ]
        rng.shuffle(words)
        cells = {"title": words[0], "body": "  ".join(words[1:])}
        yield cells | {"number": number, "codes": [word for word in words if word in codes]}


@pytest.fixture(scope="module")
def taught(served):
    return json.loads(json.dumps(served.client.teach(list(notes(240)), QUESTIONS, **OPTIONS)))


def cut_from(row, offsets):
    return [row[each["cell"]][each["start"] : each["end"]] for each in offsets]


@pytest.mark.parametrize("kind", [list, pd.DataFrame, pl.DataFrame, pa.Table.from_pylist])
def test_taught_spans_come_from_the_cells_and_name_them(served, taught, kind):
    rows = list(notes(40, seed=1))
    out = served.client.run(kind(rows), SamplingParams(questions=taught), **OPTIONS)
    if kind is not list:
        out = (pa.Table.from_pandas(out) if kind is pd.DataFrame else pa.table(out)).to_pylist()
    for row in out:
        assert cut_from(row, row["codes_offsets"]) == row["codes"]
        assert cut_from(row, row["number_offsets"]) == [row["number"]][: bool(row["number"])]
    assert sum(row["number"] == (row["input_number"] or None) for row in out) >= 37
    assert sum(row["codes"] == row["input_codes"] for row in out) >= 37
    assert {each["cell"] for row in out for each in row["codes_offsets"]} == {"title", "body"}
    assert sum(row["number_sure"] for row in out) > 20


@pytest.mark.parametrize("cell", [str, float, lambda text: int(float(text))])
def test_a_number_is_taught_whole_however_its_cell_holds_it(served, cell):
    rows = [{"body": f"add {n}.0 sort", "number": cell(f"{n}.0")} for n in range(100, 124)]
    options = {"template": "{body}", "progress": False}
    taught = served.client.teach(rows, {"number": {"type": "span"}}, **options)
    answers = served.client.generate("add 131.0 sort", SamplingParams(questions=taught))
    assert answers.outputs[0].answers["number"].value == "131.0"


def test_a_request_streams_its_spans_as_one_chunk(served, taught):
    params, text = SamplingParams(questions=taught), "add 42 sort AB copy swap"
    [chunk] = served.client.submit(text, params, stream=True).stream()
    answers = served.client.generate(text, params).outputs[0].answers
    assert json.loads(chunk.text) == {"number": "42", "codes": ["AB"]}
    assert (answers["number"].offsets, answers["codes"].offsets) == ([(4, 6)], [(12, 14)])


def test_a_request_can_be_sure_only_of_a_text_like_the_examples(served, taught):
    def sure(text):
        output = served.client.generate(text, SamplingParams(questions=taught))
        return output.outputs[0].answers["number"].sure

    assert sure("add 42 sort AB copy swap") is None  # it lacks their template
    assert sure(TEMPLATE.format(title="add", body="42" + " add" * 20)) is False


def test_spans_outlive_a_workers_crash(queue, taught):
    first = queue.worker("--max-batch-size", 4, "--lease-seconds", 2, step_seconds=0.05)
    rows = list(notes(60, seed=2))
    job = queue.client.submit_job(rows, SamplingParams(questions=taught), template=TEMPLATE)
    until(lambda: job.status().completed)
    first.kill()
    assert job.status().pending
    queue.worker()
    assert sum(row["fields"]["codes"] == row["input"]["codes"] for row in job.results()) >= 55


def write_sheet(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(row | {"codes": json.dumps(row["codes"])} for row in rows)
    return path


def test_the_commands_teach_run_and_compare(served, tmp_path):
    rows = [row | {"body": f"{row.pop('title')} {row['body']}"} for row in notes(100)]
    rows[3:5] = [{"body": "add 123", "number": value, "codes": []} for value in ("321", "12")]
    rows[5:] = [row | {"codes": [code.lower() for code in row["codes"]]} for row in rows[5:]]
    examples, file = write_sheet(tmp_path / "examples.csv", rows), tmp_path / "taught.json"
    shared = ("--template", "77 {body}", "--system", "XX")
    done = served.command(
        "teach", examples, "-o", file, "--questions", json.dumps(QUESTIONS), *shared
    )
    assert "line 5, since '321' is not in its text" in done.stderr
    assert "line 6, since '12' is only part of a word" in done.stderr
    assert all(words in done.stdout for words in ("precision", "recall", "No value can be sure"))
    assert len(json.loads(file.read_text())["number"]["evaluation"]["unmatched"]) == 2

    asked = ("--questions", f"@{file}", *shared)
    report = json.loads(
        served.command("compare", examples, *asked, "--sample", 100, "--json").stdout
    )
    [trial] = report["modes"]
    assert "question 'codes'" not in done.stderr and trial["spans"]["codes"]["recall"] > 0.9
    assert report["sample"] == 100 and 0.9 < trial["questions"]["number"] <= 0.98
    assert (
        0.9 < trial["spans"]["number"]["recall"] < 1 == trial["spans"]["codes"]["absent_left_empty"]
    )

    new = tmp_path / "new.jsonl"
    write_rows(new, [{"body": "add  AB 42 copy CD"}, {"body": "add copy sort"}])
    outputs = {kind: tmp_path / f"out.{kind}" for kind in ("jsonl", "csv", "xlsx", "parquet")}
    for path in outputs.values():
        served.command("run", new, "-o", path, *asked)
    names = ["number", "number_offsets", "codes", "codes_offsets"]
    expected = [["42", [[8, 10]], ["AB", "CD"], [[5, 7], [16, 18]]], [None, [], [], []]]
    table = pyarrow.parquet.read_table(outputs["parquet"], columns=names)
    assert [list(row.values()) for row in table.to_pylist()] == expected
    assert table.schema.field("codes").type.value_type == pa.string()
    line = read_rows(outputs["jsonl"])[0]
    assert (line["fields"]["codes"], line["answers"]["number"]["offsets"]) == (
        ["AB", "CD"],
        [[8, 10]],
    )
    header, first, _ = openpyxl.load_workbook(outputs["xlsx"]).active.values
    sheets = [dict(zip(header, first, strict=True)), pd.read_csv(outputs["csv"], dtype=str).iloc[0]]
    for row in sheets:
        assert [row["number"], *(json.loads(row[name]) for name in names[1:])] == expected[0]


def test_an_update_names_a_cell_that_was_renamed(served, taught, tmp_path):
    params, resume = SamplingParams(questions=taught), tmp_path / "answers.resume"
    for name in ("body", "note"):
        rows, template = [{"title": "add", name: "42 copy"}], TEMPLATE.replace("body", name)
        [row] = served.client.run(rows, params, template=template, resume=resume, progress=False)
        assert row["number_offsets"] == [{"start": 0, "end": 2, "cell": name}]


@pytest.mark.parametrize(
    ("change", "reason"),
    [({"number": ""}, "0 with a value"), ({"number": ["1", "2"]}, 'row 1 has 2 values.*"many"')],
)
def test_examples_that_cannot_teach_are_refused_before_any_work(queue, change, reason):
    with pytest.raises(ValidationError, match=f"question 'number'.*{reason}"):
        queue.client.teach([row | change for row in notes(30)], QUESTIONS, **OPTIONS)


class Quoter(WordCounter):
    """Its states are noise. Untaught it finds every number, but with little confidence."""

    def answer(self, text, params, readers):
        pieces, answers = Pieces(text), {}
        runs = [run for number in re.findall("[0-9]+", text) for run in pieces.find(number)]
        for name, each in params.questions.items():
            if each.type == "span":
                reader = SpanReader(name, each, self.identity, 8)
                answers[name] = reader.answer(pieces, runs, 0.2 + len(text) / 1000)
            else:
                noise = np.random.default_rng(list(text.encode())).normal(size=(len(pieces), 8))
                states = {"features": "AAA=", "pieces": encode_array(noise, "<f2"), "width": 8}
                answers[name] = Answer(self.identity._asdict() | states, 1.0)
        choice = answered(params.questions, answers)
        return RequestOutput("", "model", text, [], [choice], RequestMetrics())


def test_quotes_that_beat_the_head_are_kept_and_calibrated(queue):
    asked = {"number": {"type": "span", "instructions": "Which number?"}}
    options = {"template": "{body}", "progress": False}
    examples = [row | {"body": f"{row['title']} {row['body']}"} for row in notes(300)]
    with Quoter().serving(queue):
        taught = queue.client.teach(examples, asked, **options)
        params = SamplingParams(questions=taught)
        rows = [{"body": f"{word} copy swap swap swap AB"} for word in ("12", "add")]
        out = queue.client.run(rows, params, **options)
    figures = taught["number"]["evaluation"]
    assert (figures["kept"], figures["f1"]) == ("untaught", 1) and figures["head_accuracy"] < 0.7
    assert [(row["number"], row["number_sure"]) for row in out] == [("12", True), (None, True)]
    assert min(row["number_confidence"] for row in out) > 0.95


def test_sure_holds_for_present_and_absent_values_apart():
    given = [set()] * 1000 + [{"a"}] * 100
    wanted = [set()] * 1000 + [{"a"}] * 80 + [{"b"}] * 20
    (absent, present), figures = evaluate_spans(given, wanted, np.full(1100, 0.99), 0.95)
    assert (absent, present, figures["precision"]) == (0.99, None, 0.8)


@pytest.mark.parametrize("many", [False, True])
def test_a_head_is_calibrated_on_noisy_states_and_learns_which_twin_is_meant(many):
    """One piece in a text may stand out, and its word is also written elsewhere."""
    rng, pieces = np.random.default_rng(0), Pieces("a b c a b c")
    states, examples = States([pieces] * 1000, 8), []
    for text in range(1000):
        own, place = rng.normal(size=(len(pieces), 8)), int(rng.integers(1, 7))
        own[place, 0] += 3 * (text % 2)
        states.put(text, own)
        places = [pieces.find(pieces.spelling((place, place)))] if text % 2 else []
        examples.append(SpanExample(text, text, places))
    states.standardise()
    held_out = fit_spans(states, examples, many=many).held_out.reshape(1000, -1, 3)
    answers = [decode(pieces, scores, many=many) for scores in held_out]
    is_right = [
        len(runs) == 1 and runs[0] in each.places[0] if each.places else not runs
        for (runs, _), each in zip(answers, examples, strict=True)
    ]
    assert 0.7 < np.mean(is_right) == pytest.approx(np.mean([c for _, c in answers]), abs=0.05)
