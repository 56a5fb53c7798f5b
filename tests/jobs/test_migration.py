"""Resume files and uploads that earlier releases began."""

import csv
import json
import shutil
import sqlite3
from contextlib import closing

import pytest

from dfastllm import SamplingParams
from dfastllm.broker import wire
from dfastllm.broker.jobs import JobHeader, QueuedRow
from dfastllm_producer.jobs import migrate
from dfastllm_producer.jobs.plan import JobPlan
from dfastllm_producer.jobs.results import JobInfo
from dfastllm_producer.jobs.rows import RowRules
from dfastllm_producer.jobs.stores import connect
from tests.release.stored import RUN
from tests.support.jobs import SHORT, add_rows, copies, read_rows, write_rows
from tests.support.tiny import FIXTURES, chat

STORED = FIXTURES / "stored"


def dump(path):
    with closing(sqlite3.connect(path)) as database:
        return database.execute("PRAGMA user_version").fetchone(), [*database.iterdump()]


def as_begun_by(reading, output, *statements):
    with closing(sqlite3.connect(f"{output}.resume")) as database, database:
        database.executescript(
            "UPDATE rows SET line = (SELECT content FROM answers WHERE id = answer) WHERE answer;"
            "ALTER TABLE rows DROP answer; DROP TABLE answers; PRAGMA user_version = 1"
        )
        database.execute("DELETE FROM facts WHERE name IN ('signatures', 'column_rules')")
        database.execute("INSERT INTO facts VALUES ('reading', ?)", (reading,))
        for statement in statements:
            database.execute(statement)


@pytest.mark.parametrize("name", ["0.1/out.jsonl", "0.2/out.jsonl", "0.2/labels.csv"])
def test_the_migration_can_be_interrupted_and_repeated(tmp_path, monkeypatch, name):
    path = tmp_path / "a.resume"
    shutil.copy(STORED / f"{name}.resume", path)
    stored = dump(path)

    def interrupt(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(migrate, "_column_rules", interrupt)
        connect(path)
    assert dump(path) == stored
    connect(path).close()
    migrated = dump(path)
    connect(path).close()
    assert dump(path) == migrated and "'reading'" not in str(migrated)
    old, new = ([line for line in each[1] if 'INTO "rows"' in line] for each in (stored, migrated))
    assert old == [line.removesuffix(",NULL);") + ");" for line in new] != []


@pytest.mark.parametrize("release", ["0.1", "0.2"])
def test_finished_rows_are_kept_with_a_warning_until_an_update(served, tmp_path, release):
    shutil.copytree(STORED / release, tmp_path, dirs_exist_ok=True)
    before = (out := tmp_path / "out.jsonl").read_text()
    for _ in range(2):
        done = served.command(*RUN, cwd=tmp_path)
        assert (done.returncode, "results have since been corrected" in done.stderr) == (0, True)
    assert out.read_text().startswith(before)
    assert "would lose" in served.command(*RUN, "--update", "--limit", 1, cwd=tmp_path).stderr
    updated = served.command(*RUN, "--update", cwd=tmp_path).stderr
    assert f"{9 - len(before.splitlines())} reused" in updated
    assert [row["text"] for row in read_rows(out)] == [f"01{n}" for n in range(1, 10)]
    assert "corrected" not in updated + served.command(*RUN, cwd=tmp_path).stderr


def test_columns_keep_their_meaning_in_a_run_until_an_update(served, tmp_path):
    row = {"messages": chat("copy 123"), "max_new_tokens": 1, "min_p": 0.5}
    source, out = write_rows(tmp_path / "in.jsonl", [row] * 2), tmp_path / "out.jsonl"
    served.command("run", source, "-o", out, *SHORT, "--limit", 1)
    as_begun_by(1, out)
    assert "mean what they meant" in served.command("run", source, "-o", out, *SHORT).stderr
    assert [(row["text"], "min_p" in row["input"]) for row in read_rows(out)] == [
        ("1", False),
        ("123", True),
    ]
    served.command("run", source, "-o", out, *SHORT, "--update")
    assert [row["text"] for row in read_rows(out)] == ["1", "1"]


def test_a_sheets_columns_keep_the_spelling_that_a_run_began_with(served, tmp_path):
    (source := tmp_path / "in.csv").write_text("Digits\n123\n456\n")
    arguments = ["run", source, "-o", out := tmp_path / "out.csv", *SHORT]
    arguments += ["--template", "copy {Digits}"]
    served.command(*arguments, "--limit", 1)
    out.write_bytes(out.read_bytes().replace(b"Digits", b"digits"))
    as_begun_by(
        2,
        out,
        "UPDATE facts SET value = lower(value) WHERE name = 'columns'",
        "UPDATE rows SET line = lower(line)",
    )
    assert served.command(*arguments).returncode == 0
    rows = [*csv.DictReader(out.read_text().splitlines())]
    assert ([row["digits"] for row in rows], "Digits" in rows[0]) == (["123", "456"], False)


def test_a_folder_above_the_input_goes_on_giving_its_column(served, tmp_path):
    (folder := tmp_path / "day=1/in").mkdir(parents=True)
    write_rows(folder / "a.jsonl", [{"prompt": "a"}, {"prompt": "b"}])
    flags = ["-o", out := tmp_path / "out.jsonl", *SHORT]
    # From here the column is below the input, so this stores what 0.2 did for the inner folder.
    served.command("run", tmp_path / "day*", *flags, "--limit", 1)
    as_begun_by(2, out)
    assert served.command("run", folder, *flags).returncode == 0
    assert [row["input"]["day"] for row in read_rows(out)] == ["1", "1"]


def test_a_run_goes_on_without_the_files_that_it_began_without(served, tmp_path):
    (folder := tmp_path / "in").mkdir()
    write_rows(folder / "a.jsonl", copies([123, 456]))
    arguments = ["run", folder, "-o", out := tmp_path / "out.jsonl", *SHORT]
    served.command(*arguments, "--limit", 1)
    as_begun_by(2, out)
    (folder / "README_x.csv").write_text("prompt\na\n")
    done = served.command(*arguments)
    assert (done.returncode, "README_x.csv" in done.stderr) == (0, True)
    assert [row["text"] for row in read_rows(out)] == ["123", "456"]


@pytest.mark.parametrize(
    "change",
    [
        "UPDATE facts SET value = '4' WHERE name = 'total'",
        """UPDATE rows SET line = replace(line, '"k": "a"', '"k": "c"')""",
    ],
    ids=["fewer rows", "a row has moved"],
)
def test_a_run_is_not_resumed_if_its_input_now_reads_as_other_rows(served, tmp_path, change):
    source = write_rows(tmp_path / "in.jsonl", [{"prompt": "a", "k": k} for k in "abc"])
    arguments = ["run", source, "-o", out := tmp_path / "out.jsonl", *SHORT]
    served.command(*arguments, "--limit", 1)
    as_begun_by(2, out, change)
    assert "a different input" in served.command(*arguments, "--limit", 2).stderr


def test_columns_keep_their_meaning_in_an_upload(queue):
    rows, system = [{"prompt": "a", "lang": "fr", "system": "b"}] * 2, "Say {lang}"
    rules = RowRules(params=SamplingParams(), system=system)
    header = JobPlan.of(rules, (), info=JobInfo(version=None), job_id="j").header
    meta = json.dumps([1, 1, {"lang": "fr", "system": "b"}], separators=(",", ":")).encode()
    add_rows(queue, header, [QueuedRow(1, 7, wire.pack({"prompt": "a"}), meta)])
    assert queue.client.submit_job(rows, job_id="j", system=system).status().pending == 2


def test_an_upload_goes_on_only_with_the_input_that_it_began_with(queue, tmp_path):
    (source := tmp_path / "in.csv").write_text("Digits\n123\n456\n")
    submit = "submit", source, "--template", "copy {Digits}", "--job-id"
    queue.command(*submit, "new")
    shared, info = queue.redis.hmget(f"{queue.prefix}job:new", "shared", "info")
    info = wire.unpack(info) | {"columns": ["digits"], "reading": 2}
    del info["version"]
    add_rows(queue, JobHeader("old", shared, wire.pack(info)), [QueuedRow(1, 7, b"other bytes")])
    source.write_text("Digits\n123\n789\n")
    assert "already exists" in queue.command(*submit, "old").stderr
    source.write_text("Digits\n123\n456\n")
    assert queue.command(*submit, "old").returncode == 0
    assert queue.client.get_job("old").status().pending == 2
