import asyncio
import datetime
import json
import re
import sqlite3
from decimal import Decimal

import pytest

from dfastllm import BrokerError, NotFoundError, ValidationError
from dfastllm.broker import jobs, wire
from dfastllm.broker.jobs import JobHeader, QueuedRow
from dfastllm_producer import AsyncClient
from tests.engine.test_references import params_of
from tests.support.jobs import SHORT, add_rows, copies, distinct, read_rows, start, write_rows
from tests.support.queues import Queue
from tests.support.server import Server
from tests.support.tiny import FIXTURES, TRAINED, greedy, reference, slow
from tests.support.waiting import until


def test_a_job_from_submit_to_delete_on_the_command_line(queue, tmp_path):
    rows, out = (
        write_rows(
            tmp_path / "in.jsonl",
            [*copies([123], id="a", team="x"), "{", *copies([456], priority=9)],
        ),
        tmp_path / "out.jsonl",
    )
    submitted = queue.command("submit", rows, *SHORT)
    job_id = submitted.stdout.strip()
    assert "no worker serves" in submitted.stderr
    assert "no worker serves" in queue.command("status", job_id).stdout
    assert (queue.command("results", job_id, "-o", out).returncode, out.exists()) == (3, False)

    queue.worker("--priorities", "7")
    until(lambda: queue.client.get_job(job_id).status().completed)
    assert queue.command("results", job_id, "-o", out, "--partial").returncode == 3
    assert [(row["id"], row["text"], row["input"]) for row in read_rows(out)] == [
        ("a", "123", {"team": "x"}),
        (2, None, {}),
    ]
    assert "is the job's input" in queue.command("results", job_id, "-o", rows, "--partial").stderr

    queue.command("abort", job_id)
    status = json.loads(queue.command("status", job_id, "--json", "--watch").stdout)
    assert [status[n] for n in ("total", "completed", "failed", "aborted", "finished")] == [
        3,
        1,
        1,
        1,
        True,
    ]
    assert status["expires_in"] == pytest.approx(7 * 86400, abs=600)
    assert "Queued 1 rows" in queue.command("retry", job_id).stderr
    assert queue.client.get_job(job_id).status().expires_in is None

    queue.worker()
    done = queue.command("results", job_id, "--wait")
    assert (done.returncode, [json.loads(line)["text"] for line in done.stdout.splitlines()]) == (
        1,
        ["123", None, "456"],
    )
    queue.command("delete", job_id)
    assert not [key for key in queue.keys() if job_id in key]
    for command in ("status", "results", "retry", "abort", "delete"):
        assert queue.command(command, job_id).returncode == 2


def test_a_broken_upload_goes_on_under_its_id_and_other_content_is_refused(queue):
    def rows(count, then=None):
        yield from (f"row {n}" for n in range(count))
        if then:
            raise then

    with pytest.raises(OSError, match="unplugged"):
        queue.client.submit_job(rows(1200, OSError("unplugged")), job_id="j")
    status = queue.client.get_job("j").status()
    assert (status.total, status.pending, status.finished) == (None, 1000, False)
    with pytest.raises(ValidationError, match="already exists"):
        queue.client.submit_job(rows(9), job_id="j")
    assert queue.client.submit_job(rows(1500), job_id="j").status().total == 1500
    assert queue.redis.xlen(f"{queue.prefix}requests:7") == 1500
    for other in (
        {"rows": ["changed"]},
        {"rows": rows(1501)},
        {"rows": rows(9)},
        {"rows": rows(1500), "params": greedy()},
    ):
        with pytest.raises(ValidationError, match="already exists"):
            queue.client.submit_job(**other, job_id="j")


def test_submit_skips_the_rows_that_are_there_only_if_an_older_release_sent_them(queue, tmp_path):
    lines = [{"custom_id": n, "url": "/v1/completions", "body": {"prompt": n}} for n in "abc"]
    submit = "submit", write_rows(tmp_path / "in.jsonl", lines), "--job-id"
    assert queue.command(*submit, "new").returncode == queue.command(*submit, "new").returncode == 0
    refused = queue.command(*submit, "new", "--priority", 3)
    assert (refused.returncode, "already exists" in refused.stderr) == (2, True)

    shared, info = queue.redis.hmget(f"{queue.prefix}job:new", "shared", "info")
    info = wire.pack({n: value for n, value in wire.unpack(info).items() if n != "version"})
    add_rows(queue, JobHeader("old", shared, info), [QueuedRow(1, 7, b"as 0.1 encoded it")])
    assert queue.command(*submit, "old").returncode == 0
    status = queue.client.get_job("old").status()
    assert (status.total, status.pending) == (3, 3)


async def test_rows_that_redis_loses_during_an_upload_are_reported_and_can_be_sent_again(queue):
    def rows(*, forgetful):
        for number in range(600):
            if forgetful and number == 500:
                until(lambda: any("job" in key for key in queue.keys()))
                queue.redis.delete(*(queue.prefix + key for key in queue.keys()))
            yield "a" if number < 599 else None

    async with AsyncClient(queue.url, queue.name) as client:
        with pytest.raises(BrokerError, match="lost 500 rows"):
            queue.client.submit_job(rows(forgetful=True), job_id="j")
        job = await client.get_job("j")
        with pytest.raises(BrokerError, match="lost 500 rows"):
            await anext(job.results(timeout=5))
        assert [row["id"] async for row in job.results(partial=True)] == [600]
        await client.submit_job(rows(forgetful=False), job_id="j")
        assert ((await job.status()).total, (await job.status()).pending) == (600, 599)


async def test_a_drained_job_is_deleted_without_counting_up_to_its_row_numbers(queue):
    async with AsyncClient(queue.url, queue.name) as client:
        rows = [QueuedRow(10**12 + number, 7, b"x") for number in range(2000)]
        await jobs.add_rows(client._session.connection, JobHeader("j", b"", b""), rows)
        assert (
            await asyncio.wait_for(jobs.sweep(client._session.connection, "j", "delete"), 20)
            == 2000
        )
    assert (queue.keys(), queue.leaks()) == ({"queue", "requests:7"}, set())


def test_a_job_and_a_request_never_share_an_abort_key(queue):
    job = queue.client.submit_job(["a", {"prompt": "a", "n": 2}], greedy(n=3), job_id="j")
    queue.client.submit("a", request_id="r")
    with pytest.raises(ValidationError, match="used by a job"):
        queue.client.submit("a", request_id="j")
    with pytest.raises(ValidationError, match="used by a request"):
        queue.client.submit_job(["a"], job_id="r")
    job.abort()
    assert [len(row["choices"]) for row in job.results()] == [3, 2]
    assert "abort:j" not in queue.keys()


def test_losing_redis_while_waiting_for_results_means_unfinished():
    with Server() as server, Queue(server) as queue:
        queue.client.submit_job(["a"], job_id="j")
        server.redis.hdel(f"{queue.prefix}job:j", "total")  # as if the upload had broken
        with start("results", "j", "--wait", "--reconnect-seconds", 0, *queue.flags) as waiter:
            assert "--job-id j" in waiter.stderr.readline()
            until(server.redis.pubsub_channels)
            server.kill()
            assert ("cannot reach Redis" in waiter.communicate()[1], waiter.returncode) == (True, 3)


def test_what_rows_share_is_stored_once_and_their_source_stays_on_its_thread(queue):
    numbers = ({"n": n} for (n,) in sqlite3.connect("").execute("VALUES (1), (2)"))
    queue.client.submit_job(
        numbers, greedy(regex="x" * 999), template="t" * 999 + "{n}", system="s" * 999
    )
    entries = queue.redis.xrange(f"{queue.prefix}requests:7")
    assert [sum(map(len, fields.values())) < 100 for _, fields in entries] == [True, True]


@pytest.mark.parametrize("how", ["client", "key", "delete"])
def test_a_running_job_can_be_stopped(queue, how):
    worker = queue.worker("--max-batch-size", 2, step_seconds=0.02)
    job = queue.client.submit_job(distinct(700), slow(400))
    until(lambda: queue.saved_steps(f"{job.job_id}:1"))
    if how == "delete":
        job.delete()
        with pytest.raises(NotFoundError):
            job.status()
    else:
        job.abort() if how == "client" else queue.redis.set(f"{queue.prefix}abort:{job.job_id}", 1)
        rows = list(job.results())
        assert {row["finish_reason"] for row in rows} == {"abort"}
        assert [bool(row["usage"]["completion_tokens"]) for row in rows] == [True] * 2 + [
            False
        ] * 698
    queue.client.generate("a", slow(1), priority=9)
    assert (queue.leaks(), worker.process.is_alive()) == (set(), True)


@pytest.mark.parametrize(("size", "count"), [(1, 3000), (100_000, 200)])
def test_a_large_job_is_swept_in_many_calls(size, count):
    with Server("--save", "") as server, Queue(server) as queue:
        job = queue.client.submit_job(distinct(count, "a" * size))
        for action in (job.abort, job.retry, job.delete):
            server.redis.config_resetstat()
            action()
            assert server.redis.info("commandstats")["cmdstat_evalsha"]["calls"] > 10
        assert queue.leaks() == set()


def test_submit_checks_first_that_redis_has_room(tmp_path):
    with Server("--maxmemory", "5mb") as server, Queue(server) as queue:
        rows = write_rows(tmp_path / "in.jsonl", [f'"{n}"' for n in range(4000)])
        for flags in ([], ["--limit", 200, "--logprobs", 20]):
            done = queue.command("submit", rows, *flags)
            assert (done.returncode, "MB of Redis's memory" in done.stderr) == (2, True)
        assert queue.keys() == set()
        assert queue.command("submit", rows, "--limit", 200).returncode == 0
        write_rows(rows, ['"a"'] * 4000)
        assert queue.command("submit", rows).returncode == 0  # duplicates take less


@pytest.mark.parametrize("call", ["run", "results"])
async def test_whoever_waits_for_a_held_job_is_told_why(queue, caplog, monkeypatch, call):
    monkeypatch.setattr("dfastllm_producer.jobs.runner._HOLD_SECONDS", 0)
    async with AsyncClient(queue.url, queue.name) as client:
        if call == "run":
            waiting = asyncio.ensure_future(client.run(["a"], progress=False))
        else:
            waiting = asyncio.ensure_future(anext((await client.submit_job(["a"])).results()))
        [job_id] = await asyncio.to_thread(
            until, lambda: queue.redis.zrange(f"{queue.prefix}jobs", 0, -1)
        )
        queue.redis.hset(f"{queue.prefix}job:{job_id.decode()}", "held", 1)
        await asyncio.to_thread(until, lambda: "would fill Redis's memory" in caplog.text)
        waiting.cancel()
        await asyncio.wait([waiting])


def test_run_fits_a_file_through_a_redis_that_cannot_hold_its_window(tmp_path):
    rows, out = (
        write_rows(tmp_path / "in.jsonl", [{"prompt": f"{n:09000}"} for n in range(600)]),
        tmp_path / "out.jsonl",
    )
    with Server("--maxmemory", "6mb") as server, Queue(server) as queue:
        queue.worker()
        queue.command("run", rows, "-o", out)
    assert [row["error"]["type"] for row in read_rows(out)] == ["ValidationError"] * 600


async def test_the_async_client_has_the_same_job_calls(served):
    async with AsyncClient(served.url, served.name) as client:
        job = await client.submit_job(
            [{"n": n} for n in range(100, 140)], greedy(), template="copy {n}"
        )
        again = await client.get_job(job.job_id)
        assert [row["text"] async for row in again.results()] == [str(n) for n in range(100, 140)]
        assert ((await job.status()).completed, await job.retry()) == (40, 0)
        await job.abort()
        await job.delete()
        empty = await client.submit_job([])
        assert [row async for row in empty.results()] == []


def test_a_programs_rows_may_hold_what_a_dataframe_does(served):
    nan, day, loop = float("nan"), datetime.date(2026, 1, 2), []
    loop.append(loop)
    [row] = served.client.submit_job(copies([123], note=nan, max_tokens=nan), greedy()).results()
    assert (row["text"], row["input"]) == ("123", {"note": None})
    rows = [{"n": Decimal(123), "day": day}, {"n": loop}]
    good, bad = served.client.submit_job(rows, greedy(), template="copy {n}").results()
    assert (good["text"], good["input"]["day"]) == ("123", "2026-01-02")
    assert "holds itself" in bad["error"]["message"]


def test_a_broken_upload_names_the_job_that_it_left(queue):
    with pytest.raises(ZeroDivisionError) as caught:
        queue.client.submit_job(str(1 / (1200 - n)) for n in range(1500))
    job_id = re.search("job-[0-9a-f]+", caught.value.__notes__[0])[0]
    assert queue.client.get_job(job_id).status().pending == 1000


@pytest.mark.parametrize("name", TRAINED)
def test_a_job_through_redis_gives_the_makers_text(queue, name):
    cases = reference(name)["cases"]
    rows = [
        {"messages": case["messages"], **params_of(case).model_dump(exclude_unset=True)}
        for case in cases
    ]
    queue.worker("--model", FIXTURES / name)
    results = queue.client.submit_job(rows).results(timeout=120)
    assert [row.get("error") or row["text"] for row in results] == [case["text"] for case in cases]
