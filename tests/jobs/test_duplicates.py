"""Duplicates in a detached job, which are never queued, and share their original's result."""

import json

import pytest

from dfastllm import SamplingParams
from dfastllm_producer.jobs.plan import JobPlan
from dfastllm_producer.jobs.rows import RowRules
from tests.support.jobs import SHORT, add_rows, copies, read_rows, write_rows
from tests.support.tiny import chat, greedy
from tests.support.waiting import until
from tests.support.workers import POISON


def queued(queue, priority=7):
    return queue.redis.xlen(f"{queue.prefix}requests:{priority}")


def counts(job):
    status = job.status()
    return status.pending, status.completed, status.failed, status.aborted, status.duplicates


def test_duplicates_follow_their_original_through_every_state(queue, tmp_path):
    kinds = [*copies([123, 456]), {"prompt": "a" * 600}, {"prompt": "a", "n": 0}]
    rows = [kinds[n % 4] | {"id": f"r{n}", "n_th": n} for n in range(1200)]
    rows += copies([123, 123], priority=9)
    queue.command("submit", write_rows(tmp_path / "in.jsonl", rows), *SHORT, "--job-id", "j")
    job = queue.client.get_job("j")
    assert (queued(queue), queued(queue, 9), counts(job)) == (3, 1, (902, 0, 300, 0, 898))
    job.abort()
    assert (counts(job), job.status().finished) == ((0, 0, 300, 902, 898), True)
    assert [row["finish_reason"] for row in job.results()].count("abort") == 902
    assert (job.retry(), counts(job)) == (902, (902, 0, 300, 0, 898))

    queue.worker("--priorities", "7")
    until(lambda: counts(job) == (2, 600, 600, 0, 898))
    assert len([*job.results(partial=True)]) == 1200
    queue.worker()
    until(lambda: not queued(queue, 9))
    assert "finished, 602 completed, 600 failed" in queue.command("status").stdout
    done = queue.command("results", "j", "-o", out := tmp_path / "out.jsonl")
    assert (done.returncode, "898 shared a duplicate's answer" in done.stderr) == (1, True)
    found = read_rows(out)[:1200]
    assert [(row["id"], row["input"]["n_th"], row["text"]) for row in found] == [
        (f"r{n}", n, ["123", "456", None, None][n % 4]) for n in range(1200)
    ]
    assert found[-2]["error"]["message"].startswith("line 1199:")
    job.delete()
    assert not [key for key in queue.keys() if key.startswith("job:")]


@pytest.mark.parametrize(
    ("params", "own", "requests"),
    [
        ({"temperature": 1}, {}, 3),
        ({"temperature": 1, "seed": 1}, {}, 3),
        ({}, {"remasking": "random"}, 3),
        ({"temperature": 1}, {"seed": 1}, 1),
    ],
)
def test_rows_that_sample_never_share_a_draw(queue, params, own, requests):
    queue.client.submit_job([{"prompt": "a", **own}] * 3, SamplingParams(**params))
    assert queued(queue) == requests


def test_a_broken_upload_goes_on_and_shares_what_has_been_answered_since(served):
    def rows(count, then=None):
        yield from copies([123, 456] * (count // 2))
        if then:
            raise then

    with pytest.raises(OSError, match="unplugged"):
        served.client.submit_job(rows(600, OSError("unplugged")), greedy(), "broken")
    job = served.client.get_job("broken")
    until(lambda: counts(job) == (0, 500, 0, 0, 498))
    for _ in range(2):
        served.client.submit_job(rows(1100), greedy(), "broken")
        assert (counts(job), job.status().finished) == ((0, 1100, 0, 0, 1098), True)
    assert [row["text"] for row in job.results()] == ["123", "456"] * 550


def test_duplicates_whose_original_a_failover_lost_run_by_themselves(served):
    rows = copies([123] * 3)
    plan = JobPlan.of_stream(rows, RowRules.of_call(greedy(), 7, None, None, False, False), "lost")
    add_rows(served, plan.header, [row._replace(original=1) for row in plan.rows][1:])
    job = served.client.submit_job(rows, greedy(), "lost")
    assert [row["text"] for row in job.results(timeout=60)] == ["123"] * 3
    assert counts(job) == (0, 3, 0, 0, 0)


def test_duplicates_leave_one_dead_letter_and_are_retried_with_it(queue):
    worker = queue.worker(poison="raise")
    job = queue.client.submit_job([{"messages": chat(POISON)}] * 3, greedy())
    assert all("given up" in row["error"]["message"] for row in job.results(timeout=60))
    assert counts(job) == (0, 0, 3, 0, 2)
    worker.kill()
    assert "1 dead letters" in queue.command("dead", "retry").stderr
    assert (queued(queue), counts(job)) == (1, (3, 0, 0, 0, 2))


def test_a_reader_that_knows_of_no_duplicates_finds_each_as_a_failure(queue):
    """Release 0.2 reads the entry of every row that is not pending, and these counts."""
    key = f"{queue.prefix}job:{queue.client.submit_job(['a', 'a']).job_id}"
    entry = queue.redis.hget(f"{key}:rows", 2).split()[-1]
    [(_, event)] = queue.redis.xrange(f"{key}:results", entry, entry)
    assert (event[b"type"], json.loads(event[b"meta"])[0]) == (b"failed", 2)
    assert b"upgrade" in event[b"message"]
    assert queue.redis.hmget(key, "total", "pending", "failed") == [b"2", b"1", b"1"]
