"""No request is paid for twice, and no answer is reused where it might differ."""

import asyncio
import csv
import json
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import pandas as pd
import pytest

from dfastllm import DFastLLMError, SamplingParams
from dfastllm.broker.stats import WorkerInfo
from dfastllm_producer import AsyncClient, progress
from dfastllm_producer.inputs.files import Inputs
from dfastllm_producer.jobs.stores import AnswerStore, StoredAnswer, connect
from tests.support.claimers import bench_on
from tests.support.grammars import record
from tests.support.jobs import SHORT, copies, count_lines, read_rows, start, write_rows
from tests.support.queues import Queue
from tests.support.short_forms import all_pairs
from tests.support.tiny import FIXTURES, LLADA, chat, greedy
from tests.support.waiting import until
from tests.support.workers import beat_often

SHUFFLE = {"messages": chat("shuffle 1234567"), "temperature": 1, "steps": 3}


@pytest.fixture(scope="module")
def counted(server):
    """A served queue, whose `sent()` counts the requests that ran since it was last called."""
    with Queue(server) as queue:
        worker, seen = queue.worker("--log-level", "debug", patch=beat_often), [0]

        def sent():
            seen.append(worker.log.count(" claimed"))
            return seen[-1] - seen[-2]

        queue.sent = sent
        yield queue


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def run(counted, tmp_path, out):
    def run(rows, *flags, queue=counted, status=0):
        counted.sent()
        done = queue.command("run", write_rows(tmp_path / "in.jsonl", rows), "-o", out, *flags)
        assert done.returncode == status, done.stderr
        return done.stderr

    return run


def texts(path):
    return [row["text"] for row in read_rows(path)]


def stop(worker):
    worker.send(signal.SIGTERM)
    worker.wait()


def waiting(queue):
    return queue.redis.xlen(f"{queue.prefix}requests:7")


@pytest.mark.parametrize("flags", [("--window", 2), ("--seed", 1)])
def test_duplicates_run_once_and_keep_their_own_ids_and_errors(counted, run, out, flags):
    kinds = [*copies([123, 456, 789]), {"prompt": "a" * 600}]
    rows = [kinds[n % 4] | {"id": f"r{n}", "n_th": n} for n in range(1200)]
    said = run(rows, *SHORT, *flags, status=1)
    assert (counted.sent(), "1,196 shared a duplicate's answer" in said) == (4, True)
    assert [(row["id"], row["input"]["n_th"], row["text"]) for row in read_rows(out)] == [
        (f"r{n}", n, ["123", "456", "789", None][n % 4]) for n in range(1200)
    ]
    assert read_rows(out)[-1]["error"]["message"].startswith("line 1200:")


def test_duplicates_that_wait_take_no_room_in_the_window(queue, tmp_path, out):
    rows = write_rows(tmp_path / "in.jsonl", copies([123] * 50 + [456] * 50 + [789]))
    with start("run", rows, "-o", out, *SHORT, "--window", 3, *queue.flags) as command:
        until(lambda: waiting(queue) == 3)
        queue.worker()
        command.communicate()
    assert texts(out) == ["123"] * 50 + ["456"] * 50 + ["789"]


@pytest.mark.parametrize(
    ("own", "flags"),
    [({}, ()), ({}, ("--seed", 1)), ({"temperature": 0, "remasking": "random"}, ())],
)
def test_rows_that_sample_never_share_a_draw(counted, run, own, flags):
    run([SHUFFLE | own] * 6, *SHORT, *flags, "--limit", 3)
    run([SHUFFLE | own] * 6, *SHORT, *flags)
    assert counted.sent() == 3
    run([SHUFFLE | own] * 8, *SHORT, *flags, "--update")
    assert counted.sent() == 2


def test_a_sample_stays_with_its_row(counted, run, out):
    rows = [SHUFFLE | {"id": n} for n in range(1, 9)]
    run(rows, *SHORT)
    before = {row["id"]: row["text"] for row in read_rows(out)}
    run([SHUFFLE | {"id": 0}, *rows[:0:-1]], *SHORT, "--update")
    assert (counted.sent(), len(set(before.values())) > 1) == (1, True)
    assert texts(out)[1:] == [before[n] for n in range(8, 1, -1)]


def test_an_update_runs_only_what_was_added_or_edited(counted, run, out):
    run(copies([111, 222, 333, 444], team="a"), *SHORT)
    out.chmod(0o600)
    before, rows = out.read_text(), copies([444, 555, 111, 332], team="b")
    said = run(rows, *SHORT, status=2)
    assert ("a different input" in said, "--update" in said, out.read_text()) == (
        True,
        True,
        before,
    )
    assert "2 reused a stored answer" in run(rows, *SHORT, "--update")
    assert (counted.sent(), texts(out)) == (2, ["444", "555", "111", "332"])
    assert [(row["id"], row["input"]) for row in read_rows(out)] == [
        (n, {"team": "b"}) for n in range(1, 5)
    ]
    assert (out.stat().st_mode & 0o777, len([*out.parent.iterdir()])) == (0o600, 3)
    assert "4 of 4 rows are done" in run(rows, *SHORT)

    for flags in (["--max-tokens", 2], [*SHORT, "--system", "x"]):
        run(rows, *flags, "--update")
        assert counted.sent() == 4
    run(copies([222]), *SHORT, "--update")
    assert (counted.sent(), texts(out)) == (0, ["222"])
    run(copies([222]), *SHORT, "--overwrite")
    assert counted.sent() == 1
    out.write_text("mine")
    assert "has been edited" in run(rows, *SHORT, "--update", status=2)


def test_an_update_writes_a_sheet_with_the_new_columns(counted, tmp_path):
    source, out = tmp_path / "in.csv", tmp_path / "out.csv"
    arguments = ["run", source, "-o", out, *SHORT, "--template", "copy {a}", "--update"]
    for text in ("a,old\n123,x\n", "new,a\ny,456\nz,123\n"):
        source.write_text(text)
        counted.sent()
        assert (counted.command(*arguments).returncode, counted.sent()) == (0, 1)
    rows = list(csv.DictReader(out.read_text().splitlines()))
    assert ([(row["new"], row["text"]) for row in rows], "old" in rows[0]) == (
        [("y", "456"), ("z", "123")],
        False,
    )


@pytest.mark.parametrize(("first", "then"), [([], ["--expand"]), (["--expand"], []), ([], [])])
def test_a_reused_answer_gives_the_line_that_its_own_request_would(counted, run, out, first, then):
    flags = ["--json-schema", json.dumps(record(name={"type": "string"})), "--max-tokens", 32]
    odd = {"error": None, "input": "\u2028\x7f é"}
    asked = {"messages": chat("json bob 42"), "logprobs": 1}
    run([asked | {"id": odd, "note": odd}], *flags, *first)
    rows = [asked | {"id": "é\u2028", "other": [odd]}, asked]
    run(rows, *flags, *then, "--update")
    reused = out.read_text().splitlines()
    assert (counted.sent(), "fields" in read_rows(out)[0]) == (0, bool(then))
    run(rows, *flags, *then, "--overwrite")
    assert out.read_text().splitlines() == reused


def test_batch_lines_that_share_an_answer_have_ids_of_their_own(counted, run, out):
    body = {"messages": chat("copy 123"), "max_tokens": 8}
    run([{"custom_id": name, "body": body} for name in "ab"])
    answers = [row["response"]["body"] for row in read_rows(out)]
    assert (counted.sent(), [row["custom_id"] for row in read_rows(out)]) == (1, ["a", "b"])
    assert answers[0]["id"] != answers[1]["id"] and answers[0]["choices"] == answers[1]["choices"]


def test_no_answer_is_reused_by_another_model_precision_or_chat_template(queue, run, tmp_path):
    edited = shutil.copytree(LLADA, tmp_path / "edited") / "tokenizer_config.json"
    config = json.loads(edited.read_text())
    edited.write_text(json.dumps(config | {"chat_template": config["chat_template"] + "{# #}"}))
    rows, worker = copies([123, 456]), queue.worker()
    run(rows, *SHORT, "--limit", 1, queue=queue)
    stop(worker)
    for flags, is_reused in [
        (["--dtype", "bfloat16"], False),
        (["--model", edited.parent], False),
        (["--quantization", "int8"], False),
        (["--model", FIXTURES / "tiny-dream"], False),
        (["--max-batch-size", 3], True),
    ]:
        worker = queue.worker(*flags, patch=beat_often)
        if edited.parent in flags:
            assert "chat template has changed" in run(rows, *SHORT, queue=queue, status=2)
        elif "bfloat16" in flags:
            assert "Resuming: 1 of 2" in run(rows, *SHORT, queue=queue)
        report = run(rows, *SHORT, "--update", "--limit", 1, queue=queue)
        assert ("1 reused" in report) == is_reused, flags
        stop(worker)


@pytest.mark.parametrize(
    ("name", "edit"),
    [("generation_config.json", {"top_k": 2}), ("config.json", {"rope_theta": 77})],
)
def test_nothing_is_reused_once_the_checkpoints_config_has_changed(
    queue, run, tmp_path, name, edit
):
    config = shutil.copytree(LLADA, tmp_path / "edited") / name
    worker = queue.worker()
    run([SHUFFLE] * 2, *SHORT, "--seed", 1, "--limit", 1, queue=queue)
    stop(worker)
    config.write_text(json.dumps(json.loads(config.read_text()) | edit))
    queue.worker("--model", config.parent, patch=beat_often)
    assert "another config" in run([SHUFFLE] * 2, *SHORT, "--seed", 1, queue=queue, status=2)
    assert "1 reused" not in run([SHUFFLE], *SHORT, "--seed", 1, "--update", queue=queue)


def test_a_config_that_changes_while_a_run_waits_stops_it(queue, tmp_path, out):
    config = shutil.copytree(LLADA, tmp_path / "edited") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rope_theta": 77}))
    worker = queue.worker(step_seconds=0.05)
    source = write_rows(tmp_path / "in.jsonl", copies(range(100, 900)))
    with start("run", source, "-o", out, *SHORT, "--window", 2, *queue.flags) as command:
        until(lambda: count_lines(out))
        stop(worker)
        queue.worker("--model", config.parent)
        assert "another config.json" in command.communicate()[1]
    assert texts(out) == [str(100 + n) for n in range(count_lines(out))]


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_mixed_fleet_reuses_the_answers_of_its_live_workers(queue, run, is_killed):
    first = queue.worker("--lease-seconds", 2 if is_killed else 15, patch=beat_often)
    run(copies([123]), *SHORT, queue=queue)
    queue.worker("--dtype", "bfloat16", patch=beat_often)
    if is_killed:
        first.kill()
    assert ("1 reused" in run(copies([123]), *SHORT, "--update", queue=queue)) != is_killed


def test_an_update_does_not_trust_a_worker_that_was_just_killed(queue, run, tmp_path, out):
    worker = queue.worker("--lease-seconds", 3)
    run(copies([123]), *SHORT, queue=queue)
    worker.kill()
    said = run(copies([123]), *SHORT, "--update", "--worker-timeout", 1, queue=queue, status=3)
    assert "reused" not in said


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_answer_that_two_workers_wrote_is_reused_if_they_are_alike(
    queue, run, tmp_path, out, dtype
):
    rows = [{"prompt": "a", "mode": "standard", "block_length": 8, "ignore_eos": True}]
    rows[0]["max_tokens"] = 64
    first = queue.worker("--lease-seconds", 1, step_seconds=0.1)
    with start("run", write_rows(tmp_path / "in.jsonl", rows), "-o", out, *queue.flags) as command:
        until(lambda: any(key.startswith("progress:") for key in queue.keys()))
        first.kill()
        queue.worker("--dtype", dtype, patch=beat_often)
        command.communicate()
    assert ("1 reused" in run(rows, "--update", queue=queue)) == (dtype == "float32")
    assert "1 reused" in run(rows, "--update", queue=queue)


def test_a_column_that_the_limit_hid_does_not_change_the_system_message_unseen(run):
    rows, flags = (
        [{"t": "a"}, {"t": "b", "lang": "en"}],
        ("--template", "{t}", "--system", "{lang}"),
    )
    run(rows, *SHORT, *flags, "--limit", 1)
    assert "a different system slots" in run(rows, *SHORT, *flags, status=2)


def test_a_resume_file_holds_each_answer_once(run, out):
    rows = [row | {"id": number} for number, row in enumerate(copies([789, 123, 456]))]
    run(rows[1:], *SHORT)
    assert out.with_name("out.jsonl.resume").read_bytes().count(b'"text": "456"') == 1
    run(rows, *SHORT, "--update")
    assert texts(out) == ["789", "123", "456"]
    assert out.with_name("out.jsonl.resume").read_bytes().count(b'"text": "456"') == 1


def test_a_whole_page_is_found_within_an_old_sqlites_limit():
    with closing(connect(None)) as database:
        database.setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, 999)
        store = AnswerStore(database)
        keys = [b"%d" % number for number in range(store.page_rows)]
        store.put({n: (key, StoredAnswer("a", "", 0, 0)) for n, key in enumerate(keys)})
        assert len(store.get(keys)) == sum(store.count(keys)) == len(keys) > 999


def test_a_release_that_corrects_results_signs_them_anew():
    info = WorkerInfo("w", "m", "f")
    assert replace(info, answers_revision=info.answers_revision + 1).signature != info.signature


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_update_leaves_the_old_output_and_loses_no_answer(
    queue, run, tmp_path, out, number
):
    worker = queue.worker("--priorities", "7", "--log-level", "debug", patch=beat_often)
    run(copies([111, 222]), *SHORT, queue=queue)
    before, rows = out.read_text(), [*copies([333, 222]), *copies([444], priority=9)]
    source = write_rows(tmp_path / "in.jsonl", rows)
    with start("run", source, "-o", out, *SHORT, "--update", *queue.flags) as command:
        until(lambda: count_lines(tmp_path / "out.jsonl.resume-draft") == 2)
        command.send_signal(number)
        command.communicate()
    assert (command.returncode, out.read_text()) == (3 if number == signal.SIGINT else -9, before)
    stop(worker)
    queue.worker(patch=beat_often)
    run(rows, *SHORT, *["--update"] * (number == signal.SIGINT), queue=queue)
    assert (texts(out), len([*tmp_path.iterdir()])) == (["333", "222", "444"], 3)
    assert "1 reused" in run(copies([111]), *SHORT, "--update", queue=queue)
    assert queue.leaks() == set()


def test_what_workers_finish_after_a_run_is_killed_is_not_run_again(queue, run, tmp_path, out):
    source = write_rows(tmp_path / "in.jsonl", rows := copies([*range(100, 140)] * 2))
    with start("run", source, "-o", out, *SHORT, *queue.flags) as command:
        until(lambda: waiting(queue) == 40)
        command.kill()
    [job_id] = queue.redis.zrange(f"{queue.prefix}jobs", 0, -1)
    queue.redis.hdel(f"{queue.prefix}job:{job_id.decode()}", "abandon_at")  # however slow this is
    worker = queue.worker()
    until(lambda: not waiting(queue))
    worker.kill()
    run(rows, *SHORT, "--worker-timeout", 1, queue=queue)
    assert texts(out) == [str(n) for n in range(100, 140)] * 2


def test_an_update_that_waits_for_a_worker_shows_an_autoscaler_its_rows(queue, run, tmp_path, out):
    run(copies([111]), *SHORT)
    arguments = ["run", tmp_path / "in.jsonl", "-o", out, *SHORT, "--update", *queue.flags]
    with start(*arguments) as command:
        until(lambda: queue.redis.llen(f"{queue.prefix}unsent"))
        queue.worker()
        assert "1 reused" in command.communicate()[1]


def test_failed_rows_can_be_retried_with_other_parameters(counted, run, out):
    fields = {"name": {"type": "string"}, "age": {"type": "integer"}}
    schema = ["--json-schema", json.dumps(record(**fields))]
    rows = [{"messages": chat("json bob 42"), "max_tokens": 40}, {"messages": chat("json al 7")}]
    run(rows, *schema, *SHORT, status=1)
    assert "--retry-failed" in run(rows, *schema, "--max-tokens", 48, status=2)
    refused = run(rows, *schema, "--max-tokens", 48, "--system", "x", "--retry-failed", status=2)
    assert "a different system" in refused
    run(rows, *schema, "--max-tokens", 48, "--retry-failed")
    assert (counted.sent(), json.loads(texts(out)[0])["age"]) == (1, 42)

    reordered = json.dumps(record(**dict(reversed(fields.items()))) | {"required": [*fields]})
    said = run(rows, "--json-schema", reordered, "--max-tokens", 48, status=2)
    assert "a different json_schema" in said


@pytest.mark.parametrize(
    ("name", "torn"), all_pairs(["out.xlsx", "out.parquet"], ["write", "close"])
)
def test_a_run_resumes_wherever_a_second_ctrl_c_lands(counted, tmp_path, name, torn):
    program = f"""
import signal, zipfile
from dfastllm.cli.root import main
from dfastllm_producer.outputs.parquet import ParquetWriter
from dfastllm_producer.outputs.sheets import WorkbookWriter

def twice(*_):
    signal.raise_signal(signal.SIGINT)
    signal.raise_signal(signal.SIGINT)

if {torn!r} == "write":
    WorkbookWriter.write = ParquetWriter.write = twice
else:
    zipfile.ZipFile.writestr = ParquetWriter._write_row_group = twice
main()
"""
    arguments = ["run", write_rows(tmp_path / "in.jsonl", copies([123, 456])), *SHORT]
    arguments += ["-o", tmp_path / name]
    command = [sys.executable, "-c", program, *map(str, arguments), *counted.flags]
    assert "Interrupted" in subprocess.run(command, capture_output=True, text=True).stderr
    assert counted.command(*arguments).returncode == 0
    with Inputs([str(tmp_path / name)], ["text"]) as written:
        assert [record.fields["text"] for record in written.records()] == ["123", "456"]


def test_an_interrupted_call_goes_on_and_a_finished_one_draws_anew(queue, monkeypatch):
    worker = queue.worker("--priorities", "7", "--log-level", "debug")
    rows, done = [*[SHUFFLE] * 5, SHUFFLE | {"priority": 9}], []

    def interrupt(*_, advance, **__):
        done.append(advance)
        if sum(done) == 5:
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(progress.Progress, "update", interrupt)
        queue.client.run(rows, greedy())
    stop(worker)
    worker = queue.worker("--log-level", "debug")
    queue.client.run(rows[:2], greedy())
    assert all(row["text"] for row in queue.client.run(rows, greedy()))
    assert worker.log.count(" claimed") == 2 + 1
    queue.client.run(rows, greedy())
    assert worker.log.count(" claimed") == 2 + 1 + 6


async def test_answers_in_a_resume_file_outlive_the_client(counted, tmp_path, capsys):
    how = {"template": "copy {n}", "resume": tmp_path / "a.resume"}
    counted.sent()
    counted.new_client().run(pd.DataFrame({"n": [123, 456, 123]}), greedy(), **how)
    assert (counted.sent(), "1 shared" in capsys.readouterr().err) == (2, True)
    async with AsyncClient(counted.url, counted.name) as client:
        rows = await client.run([{"n": 789}, {"n": 456}], greedy(), **how)
        assert (counted.sent(), [row["text"] for row in rows]) == (1, ["789", "456"])
        await client.run([{"n": 456}], greedy(), **how | {"template": "reverse {n}"})
        assert counted.sent() == 1


def test_resume_spares_a_file_of_another_kind(counted, tmp_path):
    (text := tmp_path / "a.csv").write_text("precious\n" * 99)
    with closing(sqlite3.connect(database := tmp_path / "a.db")) as mine:
        mine.execute("CREATE TABLE mine (a)")
    for path in (text, database):
        before = path.read_bytes()
        with pytest.raises(DFastLLMError, match="another path"):
            counted.client.run(["a"], resume=path)
        assert path.read_bytes() == before


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_workers_stop_the_rows_of_a_caller_that_is_gone(queue, number):
    program = f"""
from dfastllm_producer import Client
rows = [{{"n": n}} for n in range(100, 140)]
rows = Client({queue.url!r}, {queue.name!r}).run(rows, {{"max_tokens": 8}}, template="copy {{n}}")
print(all(row["text"] == str(row["n"]) for row in rows))
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as caller:
        try:
            until(lambda: waiting(queue) == 40)
            caller.send_signal(number)
            [job_id] = queue.redis.zrange(f"{queue.prefix}jobs", 0, -1)
            key, now = f"{queue.prefix}job:{job_id.decode()}", queue.redis.time()[0]
            assert int(queue.redis.hget(key, "abandon_at")) / 1000 < now + 30
            worker = queue.worker("--max-batch-size", 2, step_seconds=0.2)
            queue.redis.hset(key, "abandon_at", 0)  # that time has come
            until(lambda: not waiting(queue))
            assert (int(queue.redis.hget(key, "aborted")) > 30, queue.leaks()) == (True, set())
            if number == signal.SIGSTOP:  # it was only paused, and loses no row
                stop(worker)
                queue.worker()
                caller.send_signal(signal.SIGCONT)
                assert caller.communicate()[0] == b"True\n"
        finally:
            caller.kill()


async def test_the_window_follows_the_fleet(queue):
    async with bench_on(queue) as bench, AsyncClient(queue.url, queue.name) as client:
        running = asyncio.create_task(client.run([*map(str, range(20_000))], progress=False))
        await asyncio.to_thread(until, lambda: waiting(queue) == 4096)
        for number in range(250):
            worker = await bench.worker(f"w{number}")
            worker.info = replace(worker.info, max_batch_size=32)
            await worker.beat()
        await bench.worker("last")
        await asyncio.to_thread(until, lambda: waiting(queue) == 2 * 250 * 32)
        running.cancel()
        await asyncio.wait([running])


def test_rows_with_labels_of_their_own_make_no_table_of_their_square(counted):
    labels = [[f"{n}{k:02}" for k in range(30)] for n in range(40)]
    frame = pd.DataFrame({"prompt": "a", "one_of": labels})
    frame["sampling_params"] = [{"probabilities": True}] * 40
    assert "p_129" in counted.client.run(frame[:2], SamplingParams())
    answered = counted.client.run(frame, SamplingParams())
    assert [*answered.columns[3:]] == ["text", "finish_reason", "error", "choices"]
    assert [[*json.loads(cell)[0]["probabilities"]] for cell in answered["choices"]] == labels
