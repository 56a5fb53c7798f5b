"""Files that change under a command, and disks that fill up."""

import gzip
import io
import os
import subprocess
import sys

import pyarrow
import pyarrow.parquet
import pytest

from dfastllm_producer.inputs.files import Inputs
from dfastllm_producer.on_disk import StorageError
from dfastllm_producer.outputs.columns import TableLayout
from dfastllm_producer.outputs.writers import open_writer
from tests.support.jobs import SHORT, copies, read_rows, start, write_rows
from tests.support.queues import dfastllm
from tests.support.waiting import until

LINE = '{"id": 1, "text": "a", "finish_reason": "stop", "usage": {}, "error": null, "input": {}}'


def saved(name, prompts):
    if name.endswith(".parquet"):
        table, buffer = pyarrow.table({"prompt": prompts}), io.BytesIO()
        pyarrow.parquet.write_table(table, buffer, row_group_size=100, compression="none")
        return buffer.getvalue()
    data = "\n".join(["prompt", *prompts] if ".csv" in name else map('"{}"'.format, prompts))
    return gzip.compress(data.encode(), 0) if name.endswith(".gz") else data.encode()


def replace(path, data):
    path.with_name("new").write_bytes(data)
    path.with_name("new").replace(path)


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.csv.gz", "a.parquet"])
def test_no_row_is_read_from_a_changed_input_even_if_its_size_and_time_stay(tmp_path, name):
    prompts, path = [f"{n:01000}" for n in range(2000)], tmp_path / name
    path.write_bytes(saved(name, prompts))
    before, seen = path.stat(), []
    with Inputs([str(path)], ["prompt"]) as source:
        source.digest()
        records = source.records()
        seen.append(next(records).fields["prompt"])
        path.write_bytes(saved(name, prompts[::-1]))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        with pytest.raises(StorageError, match="has changed"):
            seen.extend(record.fields["prompt"] for record in records)
    assert seen == prompts[: len(seen)]


def test_an_input_may_be_saved_unchanged_or_moved_but_not_replaced_or_added_to(tmp_path):
    (path := tmp_path / "a.txt").write_bytes(b"a\nb\n")
    with Inputs([str(path)], ["prompt"]) as source:
        replace(path, b"a\nb\n")
        source.check_unchanged()
        path.unlink()
        source.check_unchanged()
        for data in (b"b\na\n", b"a\nb\nc\n"):
            replace(path, data)
            with pytest.raises(StorageError, match="has changed"):
                source.check_unchanged()


@pytest.mark.parametrize("format", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("rows_after", [0, 1])
@pytest.mark.parametrize("how", ["deleted", "replaced", "saved in place"])
def test_an_output_that_is_taken_away_is_noticed_and_left_alone(tmp_path, format, rows_after, how):
    path = tmp_path / "out"
    with (
        pytest.raises(StorageError, match="while it was being written"),
        open_writer(str(path), format, TableLayout(None)) as writer,
    ):
        writer.write([LINE])
        theirs = path.read_bytes() if how == "replaced" else b"theirs"
        if how != "saved in place":
            path.unlink()
        if how != "deleted":
            path.write_bytes(theirs)
        for _ in range(rows_after):
            writer.write([LINE])
    assert not path.exists() if how == "deleted" else path.read_bytes() == theirs


def test_run_stops_for_a_changed_input_or_output_and_then_resumes(queue, tmp_path):
    numbers, out = range(100, 106), tmp_path / "out.jsonl"
    source = write_rows(tmp_path / "in.jsonl", copies(numbers))
    arguments = ["run", source, "-o", out, *SHORT, "--window", 2, *queue.flags]
    with start(*arguments, "--overwrite") as run:
        until(lambda: queue.redis.zcard(f"{queue.prefix}jobs"))
        write_rows(source, copies(numbers[::-1]))
        said = run.communicate()[1]
    assert (run.returncode, "has changed" in said, "without --overwrite" in said) == (3, True, True)

    write_rows(source, copies(numbers))
    with start(*arguments) as run:
        until(lambda: queue.redis.xlen(f"{queue.prefix}requests:7") and out.exists())
        out.unlink()
        queue.worker()
        said = run.communicate()[1]
    assert (run.returncode, "deleted" in said, "same command again" in said) == (3, True, True)
    assert dfastllm(*arguments).returncode == 0
    assert [row["text"] for row in read_rows(out)] == [str(n) for n in numbers]


def on_a_disk_with_room_for(size, *arguments, stdout=subprocess.DEVNULL):
    program = (
        f"import resource, runpy; resource.setrlimit(resource.RLIMIT_FSIZE, ({size}, {size}));"
        "runpy.run_module('dfastllm', run_name='__main__')"
    )
    command = [sys.executable, "-B", "-c", program, *map(str, arguments)]
    done = subprocess.run(
        command, stdout=stdout, stderr=subprocess.PIPE, text=True, timeout=200, check=False
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done


@pytest.mark.usefixtures("unmeasured")
def test_a_full_disk_leaves_a_run_unfinished_and_results_spares_its_output(served, tmp_path):
    source = write_rows(tmp_path / "in.jsonl", copies(range(100, 108), note="x" * 20_000))
    out = tmp_path / "out.jsonl"
    arguments = ["run", source, "-o", out, *SHORT]
    full = on_a_disk_with_room_for(100_000, *arguments, *served.flags)
    assert (full.returncode, "make room" in full.stderr, "to go on" in full.stderr) == (
        3,
        True,
        True,
    )
    assert (served.command(*arguments).returncode, len(read_rows(out))) == (0, 8)

    job, before = served.client.submit_job(copies([1])), out.read_bytes()
    refused = served.command("results", job.job_id, "--wait", "-o", out)
    assert (refused.returncode, "out.jsonl.resume" in refused.stderr) == (2, True)
    assert out.read_bytes() == before
    with (tmp_path / "piped").open("w") as piped:
        full = on_a_disk_with_room_for(
            10, "results", job.job_id, "--wait", *served.flags, stdout=piped
        )
    job.delete()
    assert (full.returncode, "make room" in full.stderr) == (3, True)


def test_control_characters_never_reach_the_terminal(served, tmp_path):
    controls = "\x1b]0;title\x07\x9b2J\x7f"
    job = served.client.submit_job([*copies([1], note=controls), *copies([2], note="\x7f")])
    printed = served.command("results", job.job_id, "--wait").stdout
    job.delete()
    error = served.command("submit", tmp_path / f"{controls}.csv").stderr
    assert "cannot read" in error and (printed + error).replace("\n", "").isprintable()
    (tmp_path / "printed").write_text(printed)
    assert read_rows(tmp_path / "printed")[0]["input"] == {"note": controls}
