"""Teaching, and jobs that ask questions, through a real Redis and a worker that counts words."""

import csv
import json
import re

import openpyxl
import pandas as pd
import pyarrow.parquet
import pytest

from dfastllm import ModelNotFoundError, SamplingParams, ValidationError
from dfastllm_producer import AsyncClient
from dfastllm_producer.jobs import accuracy
from dfastllm_producer.jobs.results import RowResult, SureCounts
from tests.support.jobs import read_rows, write_rows
from tests.support.queues import Queue, dfastllm
from tests.support.word_counter import TOPICS, WordCounter, tickets

QUESTIONS = {"topic": {"type": "choice"}, "urgent": {"type": "predicate", "instructions": "Now?"}}
TOPIC = {"topic": QUESTIONS["topic"]}
ASKED = {"topic": {"type": "choice", "choices": list(TOPICS)}}
BODY = ("--template", "{body}")


@pytest.fixture(scope="module")
def counted(server):
    with Queue(server) as queue, WordCounter().serving(queue):
        yield queue


def teach(queue, examples, questions=QUESTIONS, **options):
    options = {"template": "{body}", "progress": False} | options
    return queue.client.teach(examples, questions, **options)


def run(queue, rows, questions, **options):
    options = {"template": "{body}", "progress": False} | options
    return queue.client.run(rows, SamplingParams(questions=questions), **options)


@pytest.fixture(scope="module")
def taught(counted):
    return json.loads(json.dumps(teach(counted, tickets(300)), allow_nan=False))


def test_taught_questions_answer_new_rows_and_say_which_are_sure(counted, taught):
    frame = pd.DataFrame(tickets(90, seed=1))
    out = run(counted, frame, taught)
    assert out.topic.tolist() == out.input_topic.tolist() == frame.topic.tolist()
    assert out.urgent.dtype == "boolean" and out.urgent.tolist() == frame.urgent.tolist()
    assert out.topic_sure.mean() > 0.6 and out.topic_confidence.min() > 0.8
    assert out.urgent_sure[~out.urgent].mean() > 0.9 and not out.urgent_sure[out.urgent].any()
    assert "choices" not in out
    topic, urgent = (taught[name]["evaluation"] for name in QUESTIONS)
    assert (topic["accuracy"], topic["kept"], urgent["untaught_accuracy"]) == (1, "head", None)
    assert topic["untaught_accuracy"] == pytest.approx(1 / 3)
    assert 300 < urgent["sure"]["true"]["more_examples"] < 1000


def test_a_text_unlike_the_examples_is_not_sure(counted, taught):
    [row] = run(counted, [{"body": "lost stolen gone in a foreign tongue"}], taught)
    assert (row["topic"], row["topic_sure"]) == ("lost_card", False)


def test_duplicates_do_not_flatter(counted):
    rows = [row | {"topic": "ab"[n % 2]} for n, row in enumerate(tickets(60))]
    copies = [row | {"body": f" {row['body'].upper()} {'!' * n}"} for row in rows for n in range(5)]
    figures = teach(counted, rows + copies + rows, TOPIC)["topic"]["evaluation"]
    assert (figures["examples"], figures["duplicates"], figures["sure_share"]) == (60, 360, 0)
    assert figures["accuracy"] < 0.7


def test_a_better_untaught_reading_is_kept_and_calibrated(queue):
    class Blind(WordCounter):
        def features(self, text):
            return super().features(text.split()[-1])

    rows = [{"body": f"{'ab'[n % 2]} x{n}", "topic": "ab"[n % 2]} for n in range(120)]
    with Blind().serving(queue):
        taught = teach(queue, rows, TOPIC)
        clear, unclear = run(queue, [{"body": "b y"}, {"body": "y"}], taught)
    figures = taught["topic"]["evaluation"]
    assert (figures["kept"], figures["accuracy"]) == ("untaught", 1)
    assert (clear["topic"], clear["topic_sure"], unclear["topic_sure"]) == ("b", True, False)
    assert clear["topic_confidence"] > 0.98  # it is 0.88 untaught


async def test_a_score_keeps_its_numbers_and_an_empty_cell_is_unknown(counted):
    frame = pd.DataFrame(tickets(60))
    frame["stars"] = frame.topic.map(dict(zip(TOPICS, [1, 2, 3], strict=True))).mask(
        frame.index < 9
    )
    async with AsyncClient(counted.url, counted.name) as client:
        stars = {"stars": {"type": "score", "levels": [1, 2, 3]}}
        taught = await client.teach(frame, stars, template="{body}", progress=False)
    out = run(counted, frame[:3], taught)
    assert taught["stars"]["evaluation"]["examples"] == 51 and out.stars.tolist() == [1, 2, 3]
    assert out.stars_score.tolist() == pytest.approx([0, 1, 2], abs=0.2)


@pytest.mark.parametrize(
    ("cells", "choices"),
    [
        (["2.0", "2.5", "3.0"], ["2.0", "2.5", "3.0"]),
        ([2.0, 2.5, 3.0], ["2.0", "2.5", "3.0"]),
        ([1.0, 2.0, 3.0], [1, 2, 3]),
    ],
)
def test_choices_that_are_numbers_keep_their_spelling(counted, cells, choices):
    spelt = dict(zip(TOPICS, cells, strict=True))
    rows = [row | {"topic": spelt[row["topic"]]} for row in tickets(30)]
    assert json.dumps(teach(counted, rows, TOPIC)["topic"]["choices"]) == json.dumps(choices)


@pytest.mark.parametrize(
    ("text", "value", "written"),
    [
        ("version 3.0.", "3.0", "3.0"),
        ("3 tickets", "3.0", "3"),
        ("version 7.0 of 17", "7", "7.0"),
        ("3 of 3.0", "3.0", "3.0"),
        ("it is -2.50", "-2.5", "-2.50"),
        ("agent 007", "7", "007"),
        ("one at 10:01 on 2026-03-01 for 1,001", "1", "1"),
        ("7.4 and 1.7.0", "7.0", "7.0"),
    ],
)
def test_a_number_is_the_one_that_its_text_spells(text, value, written):
    assert accuracy.number_as_written(text, value) == written


def test_a_spreadsheets_error_is_no_right_answer_and_a_likely_gap_is_named(counted, tmp_path):
    def teach_with(topic):
        book = openpyxl.Workbook()
        book.active.append(["prompt", "topic", "priority"])
        for number, row in enumerate(tickets(30)):
            book.active.append([row["body"], row["topic"] if number > 1 else topic, "#N/A"])
        book.save(tmp_path / "a.xlsx")
        flags = "-o", "t.json", "--questions", json.dumps(TOPIC)
        return counted.command("teach", "a.xlsx", *flags, cwd=tmp_path)

    assert "row 2 has the spreadsheet's error #REF! as its 'topic'" in teach_with("#REF!").stderr
    done = teach_with("N/A")
    assert done.returncode == 0 and "'N/A' is taught as a choice" in done.stderr


def test_a_list_of_spans_is_read_as_pandas_writes_it():
    assert accuracy.span_values("a", str(["10", "it's"]), "", many=True) == ["10", "it's"]


def test_labels_are_found_in_any_spelling_and_a_bad_row_is_left_out(counted, taught, caplog):
    rows = tickets(30)
    rows[0] |= {"topic": " Lost Card", "urgent": "YES"}
    rows[1] |= {"urgent": 1}
    rows += [rows[2] | {"body": "long " * 300}, rows[2] | {"body": ""}]
    reworded = taught | {"topic": taught["topic"] | {"instructions": "Its old head is dropped."}}
    for questions in (QUESTIONS, reworded):
        again = teach(counted, rows, questions)["topic"]
        assert (again["choices"], again["evaluation"]["examples"]) == (sorted(TOPICS), 30)
    assert "left out 2 of the examples; row 32" in caplog.text


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        ([], {}, "no examples"),
        (tickets(9) * 5, {}, "9 distinct examples, and needs 10"),
        ([*tickets(30), {"body": "x", "topic": "rare"}], {}, r"'rare' has 1 \(row 31\): correct"),
        ([{"body": "x", "topic": "fee"}], {"questions": ASKED}, "row 1 has 'fee'.*mean 'fees'"),
        (
            [{"body": "x", "urgent": "maybe"}],
            {"questions": {"urgent": QUESTIONS["urgent"]}},
            "maybe.*Correct that cell",
        ),
        ([{"body": "x", "topic": "a"}], {}, "1 different answers"),
        ([{"body": "x", "topic": ["a", "b"]}], {}, "row 1 has a list.*a predicate for each"),
        ([{"body": "x"}], {}, "need a column 'topic'"),
        ([{"body": "x", "topic": "a", "input_topic": "b"}], {}, "both 'topic' and 'input_topic'"),
        (tickets(30), {"template": "{body} {Topic}"}, "part of the text"),
        (tickets(30), {"accuracy": 95}, "accuracy must be"),
        ([{"prompt": "x", "topic": "a", "system": "s"}], {"template": None}, "one system message"),
        (tickets(30), {"questions": {"Error": QUESTIONS["topic"]}}, "another column 'error'"),
    ],
)
def test_bad_examples_are_refused_before_any_work(queue, rows, options, cause):
    with pytest.raises(ValidationError, match=cause):
        teach(queue, rows, **{"questions": TOPIC} | options)


def test_a_fleet_of_mixed_precision_cannot_teach(queue):
    class Mixed(WordCounter):
        def answer(self, text, params, readers):
            self.identity = self.identity._replace(quantization="int8" if len(text) % 2 else None)
            return super().answer(text, params, {})

    with Mixed().serving(queue), pytest.raises(ModelNotFoundError, match="int8"):
        teach(queue, tickets(30), TOPIC)


def test_a_head_answers_only_under_its_template_and_system_message(counted, taught):
    [row] = run(counted, [{"other": "send wire abroad"}], taught, template="{other}")
    [bare] = run(counted, ["send wire abroad"], taught, template=None)
    assert row["topic"] == bare["topic"] == "transfer"
    with pytest.raises(ValidationError, match=r"template '{…}', and this job has .*'Hi {…}'"):
        run(counted, tickets(1), taught, template="Hi {body}")
    with pytest.raises(ValidationError, match="taught with no system message"):
        run(counted, tickets(1), taught, system="Be brief")
    [row] = run(counted, [{"prompt": "a", "system": "Be brief"}], taught, template=None)
    assert "taught with no system message" in row["error"]


def test_a_question_that_the_model_refuses_is_one_error_and_a_rows_own_fails_alone(counted):
    urgent = {"urgent": QUESTIONS["urgent"]}
    with pytest.raises(ValidationError, match="question 'urgent': teach it"):
        run(counted, tickets(50), urgent)
    rows = [
        {"prompt": "fees", "questions": "data", "sampling_params": {"questions": each}}
        for each in (ASKED, urgent, {"text": ASKED["topic"]})
    ]
    good, refused, clashing = counted.client.run(rows, progress=False)
    assert (good["topic"], good["questions"], good["error"]) == ("fees", "data", None)
    assert "teach it" in refused["error"] and "another column 'text'" in clashing["error"]


def test_an_outputs_answers_are_not_taken_for_its_texts(counted, taught):
    first = run(counted, [{"text": "send wire abroad"}], taught, template="{text}")
    with pytest.raises(ValidationError, match=r"earlier output.*write {input_text}"):
        run(counted, first, taught, template="{text}")
    second = run(counted, first, taught, template="{input_text}")
    for template in ("{text}", "{input_text}"):
        with pytest.raises(ValidationError, match=r"earlier output.*write {input_input_text}"):
            run(counted, second, taught, template=template)
    third = run(counted, second, taught, template="{input_input_text}")
    assert second[0]["topic"] == third[0]["topic"] == "transfer"


@pytest.mark.parametrize(
    ("column", "output", "slot"),
    [
        ("text", "o.jsonl", "{input.text}"),
        ("text", "o.parquet", "{input.text}"),
        ("Text", "o.csv", "{Text}"),
    ],
)
def test_an_outputs_answers_are_told_from_its_texts_in_each_layout(
    counted, taught, tmp_path, column, output, slot
):
    (tmp_path / "t.json").write_text(json.dumps(taught))
    write_rows(tmp_path / "in.jsonl", [{column: "send wire abroad"}])

    def ask(source, target, template):
        flags = "--questions", "@t.json", "--template", template
        return counted.command("run", source, "-o", target, *flags, cwd=tmp_path)

    assert ask("in.jsonl", output, "{text}").returncode == 0
    refused = ask(output, "again.jsonl", "{text}")
    assert refused.returncode == 2 and f"write {slot}" in refused.stderr
    assert "topic: 1 sure" in ask(output, "again.jsonl", slot).stderr


@pytest.mark.parametrize(
    ("second", "slot"),
    [
        ("2.jsonl", "{input.input.text}"),
        ("2.parquet", "{input.input.text}"),
        ("2.csv", "{input.text}"),
    ],
)
def test_the_answers_of_an_output_within_an_output_are_not_taken_for_texts(
    counted, taught, tmp_path, second, slot
):
    (tmp_path / "t.json").write_text(json.dumps(taught))
    write_rows(tmp_path / "0.jsonl", [{"title": "a", "text": "send wire abroad"}])

    def ask(source, target, template):
        flags = "--questions", "@t.json", "--template", template
        return counted.command("run", source, "-o", target, *flags, cwd=tmp_path)

    ask("0.jsonl", "1.jsonl", "{text}")
    ask("1.jsonl", second, "{input.text}")
    refused = ask(second, "3.jsonl", "{input_text}" if "csv" in second else "{input.text}")
    assert refused.returncode == 2 and f"write {slot}" in refused.stderr
    assert "topic: 1 sure" in ask(second, "3.jsonl", slot).stderr


def test_only_a_slot_for_the_text_itself_lets_the_answers_be_read(counted):
    row = {"text": "{}", "finish_reason": "stop", "fields": {}, "answers": {}}
    first = row | {"input": {"title": "a", "text": "fees"}}
    with pytest.raises(ValidationError, match=r"write {input\.text}"):
        run(counted, [first], ASKED, template="{input.title}: {text}")
    with pytest.raises(ValidationError, match=r"write {input\.text}"):
        counted.client.submit_job([first], SamplingParams(questions=ASKED), template="{text}")
    with pytest.raises(ValidationError, match="name the column of the text"):
        run(counted, [row | {"input": {}}], ASKED, template="{text}")
    second, template = row | {"input": first}, "Is {input.text} right for {input.input.text}?"
    assert run(counted, [second], ASKED, template=template)[0]["error"] is None


def test_an_outputs_answers_may_be_shown_beside_its_texts(counted, taught, served):
    first = run(counted, [{"text": "send wire abroad"}], taught, template="{text}")
    params, template = SamplingParams(max_tokens=4), "Is {text} right for {input_text}?"
    [row] = served.client.run(first, params, template=template, progress=False)
    assert row["error"] is None


def test_one_question_cannot_take_anothers_column(queue):
    with pytest.raises(ValidationError, match="another column 'topic_confidence'"):
        run(queue, tickets(1), ASKED | {"topic_confidence": ASKED["topic"]})


def test_the_commands_teach_and_write_typed_columns_in_every_format(counted, tmp_path):
    pd.DataFrame(tickets(150)).to_csv(tmp_path / "examples.csv", index=False)
    write_rows(tmp_path / "in.jsonl", [{"body": "charge cost price w1 w2 w3 w4"}])

    def command(*arguments):
        done = counted.command(*arguments, *BODY, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        return done.stdout

    report = command("teach", "examples.csv", "-o", "t.json", "--questions", json.dumps(QUESTIONS))
    assert "Held-out accuracy: 100.0% (98% to 100%)" in report and "Untaught: 33.3%" in report
    assert "of answers of false and 0.0% of answers of true, and 100.0% of those" in report
    assert re.search(r"No answer of true can be sure at 95% yet: .* or --accuracy 0\.\d", report)
    for name in ("o.jsonl", "o.csv", "o.parquet", "o.xlsx"):
        command("run", "in.jsonl", "-o", name, "--questions", "@t.json", "--probabilities")
    [line] = read_rows(tmp_path / "o.jsonl")
    assert line["fields"] == json.loads(line["text"]) == {"topic": "fees", "urgent": False}
    urgent = line["answers"]["urgent"]
    expected = {"topic": "fees", "urgent": False, "urgent_sure": True, "choices": None}
    expected |= dict.fromkeys(["urgent_confidence", "p_urgent_false"], urgent["confidence"])
    [parquet] = pyarrow.parquet.read_table(tmp_path / "o.parquet").to_pylist()
    book = dict(zip(*openpyxl.load_workbook(tmp_path / "o.xlsx").active.values, strict=True))
    [sheet] = csv.DictReader((tmp_path / "o.csv").read_text().splitlines())
    for row in (parquet, book):
        assert {name: row[name] for name in expected} == pytest.approx(expected)
    assert (sheet["urgent"], sheet["urgent_sure"], sheet["choices"]) == ("false", "true", "")

    command("teach", "examples.csv", "-o", "t.json", "--questions", "@t.json", "--limit", 99)
    flags = ["-o", "o.csv", "--questions", "@t.json", "--probabilities", *BODY]
    done = counted.command("run", "in.jsonl", *flags, cwd=tmp_path)
    assert done.returncode == 2 and "a different questions" in done.stderr


def test_the_commands_count_the_sure_answers_of_a_whole_job(counted, taught, tmp_path):
    (tmp_path / "t.json").write_text(json.dumps(taught))
    rows = [*tickets(20, seed=1), {"body": "lost stolen in a foreign tongue", "topic": "fees"}]
    sure = [row["topic_sure"] for row in run(counted, rows, taught)]
    rows[sure.index(True)]["topic"] = next(
        t for t in TOPICS if t != rows[sure.index(True)]["topic"]
    )
    write_rows(tmp_path / "in.jsonl", rows)
    asked, count = ("in.jsonl", "--questions", "@t.json", *BODY), sum(sure)

    def command(*arguments):
        return counted.command(*arguments, cwd=tmp_path)

    command("run", *asked, "-o", "o.csv", "--limit", 5)
    resumed = command("run", *asked, "-o", "o.csv")
    fetched = command("results", command("submit", *asked).stdout.strip(), "--wait")
    for done in (resumed, fetched):
        assert f"21 completed, 0 failed\n  topic: {count} sure, {21 - count} unsure" in done.stderr
    compared = command("compare", *asked).stdout
    assert f"topic: {count} of 21 sure, and {count - 1} of those right" in compared


def test_a_run_that_lacks_its_model_or_its_taught_file_is_told_which(counted, taught, tmp_path):
    (tmp_path / "t.json").write_text(json.dumps(taught))
    command = ("run", write_rows(tmp_path / "in.jsonl", tickets(1)), "-o", "o.csv", *BODY)
    done = dfastllm(*command, "--questions", "@t.json", cwd=tmp_path)
    assert done.returncode == 2 and "were taught on model, so give that" in done.stderr
    done = counted.command(*command, "--questions", json.dumps(TOPIC), cwd=tmp_path)
    assert done.returncode == 2 and "If you have taught it, give" in done.stderr


def test_empty_spans_are_told_apart_among_the_sure_answers():
    answers = [(None, True), ([], True), ("Leeds", True), (None, False), ("York", None)]
    rows = [{"fields": {"city": v}, "answers": {"city": {"sure": s}}} for v, s in answers]
    counts = SureCounts()
    counts.add(map(json.dumps, [*rows, {"input": {"sure": True}}]))
    assert list(counts.describe()) == ["city: 3 sure, of which 2 empty, 1 unsure"]


def test_compare_scores_questions_by_their_columns_and_varies_the_template(counted, tmp_path):
    rows = [{"a": topic, "b": "fees", "Topic": topic.replace("_", " ")} for topic in [*TOPICS] * 4]
    command = ["compare", write_rows(tmp_path / "in.jsonl", rows), "--questions", json.dumps(ASKED)]
    report = json.loads(counted.command(*command, "--vary", r"template={b},\n{a}", "--json").stdout)
    assert [trial["questions"] for trial in report["modes"]] == [{"topic": 1 / 3}, {"topic": 1}]
    assert report["recommended"] == r"--template '\n{a}'"
    assert "100.0% (76% to 100%)" in counted.command(*command, "--template", "{a}").stdout
    write_rows(tmp_path / "in.jsonl", [row | {"input_topic": "fees"} for row in rows])
    done = counted.command(*command, "--template", "{a}")
    assert done.returncode == 2 and "both 'topic' and 'input_topic'" in done.stderr
    done = counted.command(*command, "--template", "{a}", "--answers", "input_topic")
    assert "33.3%" in done.stdout


@pytest.mark.parametrize(
    ("given", "known", "labels", "expected"),
    [
        ("card arrival", "Card_Arrival", ["card arrival", "fees"], True),
        ("fees", "card_arrival", ["card arrival", "fees"], False),
        ("yes", True, ["yes", "no"], True),
        ("a b", "a-b", ["a b", "a-b"], False),
        ("a b", "a-b", [], False),
    ],
)
def test_a_label_is_not_wrong_for_its_spelling(given, known, labels, expected):
    result = RowResult(1, {}, "completed", texts=(given,))
    assert accuracy.is_right(result, known, labels=labels) == expected
