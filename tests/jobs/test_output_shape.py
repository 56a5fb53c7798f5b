"""Byte order marks, the formula guard and Parquet's types."""

import codecs
import csv
import sqlite3
from contextlib import closing

from dfastllm import SamplingParams
from dfastllm.broker import wire
from dfastllm_producer.jobs.rows import RowRules
from dfastllm_producer.jobs.upload import Upload
from tests.support.jobs import SHORT, add_rows, read_rows, write_rows
from tests.support.tiny import chat

SHEET = "id,text,note\n1,copy 123,Zoë 東京\n2,copy 456,@you\n"
FLAGS = ("--template", "{text}", *SHORT)


def notes(path):
    with path.open(encoding="utf-8-sig") as file:
        return [row["note"] for row in csv.DictReader(file)]


def test_a_sheet_keeps_its_mark_and_may_lose_its_formula_guard(served, tmp_path):
    (source := tmp_path / "in.csv").write_text(SHEET, encoding="utf-8-sig")
    arguments = ["run", source, "-o", out := tmp_path / "out.csv", *FLAGS]
    served.command(*arguments, "--no-formula-guard")
    assert (out.read_bytes()[:4], notes(out)) == (codecs.BOM_UTF8 + b'"', ["Zoë 東京", "@you"])
    served.command(*arguments)
    assert (out.read_bytes()[:4], notes(out)) == (codecs.BOM_UTF8 + b'"', ["Zoë 東京", "'@you"])

    # As release 0.1 left it: no mark, and no record of one.
    out.write_bytes(begun := out.read_bytes()[3:-20])
    with closing(sqlite3.connect(f"{out}.resume")) as database, database:
        database.execute("DELETE FROM facts WHERE name IN ('has_bom', 'guards_formulas')")
    assert served.command(*arguments).returncode == 0
    assert (out.read_bytes().startswith(begun), notes(out)[1]) == (True, "'@you")


def test_a_detached_job_keeps_the_mark_unless_an_older_release_began_it(served, tmp_path):
    (source := tmp_path / "in.csv").write_text(SHEET, encoding="utf-16")
    job_id, out = served.command("submit", source, *FLAGS).stdout.strip(), tmp_path / "out.csv"
    served.command("results", job_id, "--wait", "-o", out, "--no-formula-guard")
    assert (out.read_bytes()[:3], notes(out)) == (codecs.BOM_UTF8, ["Zoë 東京", "@you"])
    assert ".csv or .tsv" in served.command("results", job_id, "--no-formula-guard").stderr

    info = wire.unpack(served.redis.hget(key := f"{served.prefix}job:{job_id}", "info"))
    del info["has_bom"], info["id_type"], info["reading"]
    served.redis.hset(key, "info", wire.pack(info))
    assert served.command("submit", source, *FLAGS, "--job-id", job_id).returncode == 0
    served.client.get_job(job_id).delete()


def test_columns_keep_their_meaning_in_a_run_that_an_older_release_began(served, tmp_path):
    row = {"messages": chat("copy 123"), "max_new_tokens": 1, "min_p": 0.5}
    source, out = write_rows(tmp_path / "in.jsonl", [row] * 2), tmp_path / "out.jsonl"
    served.command("run", source, "-o", out, "--max-tokens", 8, "--limit", 1)
    with closing(sqlite3.connect(f"{out}.resume")) as database, database:
        database.execute("DELETE FROM facts WHERE name = 'reading'")
    done = served.command("run", source, "-o", out, "--max-tokens", 8)
    assert "mean what they meant" in done.stderr
    assert [(row["text"], "min_p" in row["input"]) for row in read_rows(out)] == [
        ("1", False),
        ("123", True),
    ]


def test_columns_keep_their_meaning_in_an_upload_that_an_older_release_began(queue):
    rows, system = [{"prompt": "a", "lang": "fr", "system": "b"}] * 2, "Say {lang}"
    old = Upload.of_rows(
        rows[:1], RowRules(params=SamplingParams(), system=system), "j", is_from_0_1=True
    )
    assert wire.unpack(old.header.shared)["system"] == system
    assert "reading" not in wire.unpack(old.header.info)
    add_rows(queue, old.header, old.rows)
    assert queue.client.submit_job(rows, job_id="j", system=system).status().pending == 2
