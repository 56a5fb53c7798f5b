import json
import signal

from tests.support.queues import Queue
from tests.support.scraping import fetch, scrape
from tests.support.server import Server
from tests.support.supervisors import load_for_ever
from tests.support.tiny import FIXTURES, LLADA, chat, greedy, slow
from tests.support.waiting import free_port, until
from tests.support.workers import POISON


def test_sigterm_finishes_short_work_and_hands_back_the_rest_at_no_cost(queue):
    port = free_port()
    worker = queue.worker("--drain-seconds", 2, "--metrics-port", port, step_seconds=0.03)
    long, short = (queue.client.submit("a", slow(tokens)) for tokens in (150, 10))
    next(short.stream())
    worker.send(signal.SIGTERM)
    until(lambda: fetch(port, "/readyz") == (503, "draining\n"))
    late = queue.client.submit("a", slow(1))
    assert worker.wait() == 0
    assert short.result(timeout=0).metrics.forward_passes == 10
    assert (queue.events(late.request_id), 10 < queue.saved_steps(long.request_id) < 150) == (
        [],
        True,
    )
    assert "workers" not in queue.keys()

    queue.worker()
    output = long.result()
    assert (output.metrics.attempts, output.metrics.forward_passes) == (1, 150)
    assert [token for chunk in long.stream() for token in chunk.token_ids] == output.outputs[
        0
    ].token_ids


def test_a_reserved_worker_leaves_other_priorities_and_exits_when_idle(queue):
    mine, other = (queue.client.submit(chat("copy 123"), greedy(), priority=p) for p in (5, 6))
    worker = queue.worker("--priorities", "0-5", "--exit-when-idle", 3)
    assert mine.result().outputs[0].text == "123"
    worker.send(signal.SIGSTOP)  # or it might have left before the command has started
    assert "no worker serves priority 6" in queue.command("status").stdout
    worker.send(signal.SIGCONT)
    assert (worker.wait(), queue.events(other.request_id)) == (0, [])


def test_a_worker_with_another_model_exits_with_advice(queue):
    queue.worker()
    queue.worker("--dtype", "bfloat16")
    other = queue.worker("--model", FIXTURES / "tiny-dream", wait=False)
    assert other.wait() == 2
    assert f"is served by {LLADA}" in other.log
    assert "another --queue" in other.log


def test_json_logs_carry_request_ids_and_no_prompts_or_passwords():
    with Server("--requirepass", "hunter2", password="hunter2") as server:
        url = server.url.replace("//", "//:hunter2@")
        with Queue(server, url) as queue:
            worker = queue.worker("--log-format", "json", "--log-level", "debug")
            good, bad = (
                queue.client.submit("my secret"),
                queue.client.submit("a", greedy(regex="my secret(")),
            )
            until(lambda: "failed with" in worker.log and "completed" in worker.log)
            server.kill()
            until(lambda: "Lost Redis" in worker.log)
            ids = {json.loads(line).get("request_id") for line in worker.log.splitlines()}
            assert ids == {None, good.request_id, bad.request_id}
            assert "secret" not in worker.log
            assert "hunter2" not in worker.log


def test_metrics_count_what_happened(queue):
    queue.worker(
        "--metrics-port",
        port := free_port(),
        "--priorities",
        "0-8",
        "--max-batch-size",
        1,
        "--max-tokens-per-batch",
        8192,
        step_seconds=0.02,
    )
    queue.client.submit("a", priority=9)
    queue.redis.xadd(f"{queue.prefix}requests:0", {"id": "not valid"})
    low = queue.client.submit("abc", slow(400), priority=8)
    next(low.stream())
    until(lambda: scrape(port)["dfastllm_token_budget_used_ratio"] == 403 / 8192)
    state = f"{queue.prefix}request:{low.request_id}"
    first_token = queue.redis.hget(state, "token")
    queue.client.generate(chat("copy 123"), greedy(), priority=0)
    # Until it runs again, an abort is ended by Redis, and no worker counts it.
    until(lambda: queue.redis.hget(state, "token") not in (None, first_token))
    writes = queue.redis.hget(state, "seq")
    until(lambda: queue.redis.hget(state, "seq") != writes)
    low.abort()
    queue.client.submit("a" * 600)
    samples = until(
        lambda: (
            (s := scrape(port))["dfastllm_requests_total", "failed"]
            and s["dfastllm_requests_total", "aborted"]
            and s
        )
    )
    assert [samples["dfastllm_requests_total", o] for o in ("completed", "aborted", "failed")] == [
        1,
        1,
        1,
    ]
    assert samples["dfastllm_tokens_total", "prompt"] == 12 + 3
    assert samples["dfastllm_tokens_total", "completion"] == 3 + len(
        low.result().outputs[0].token_ids
    )
    assert (samples["dfastllm_preemptions_total"], samples["dfastllm_dead_letters"]) == (1, 1)
    assert samples["dfastllm_request_duration_seconds_count"] == 2
    assert samples["dfastllm_worker_ready"] == 1
    assert (
        samples["dfastllm_backlog_requests", "9"],
        samples["dfastllm_oldest_wait_seconds", "9"] > 0,
    ) == (1, True)


def test_a_loading_worker_reports_that_work_waits_and_that_it_is_not_ready(queue):
    queue.client.submit("a")
    queue.worker("--metrics-port", port := free_port(), wait=False, patch=load_for_ever)
    until(lambda: fetch(port, "/readyz") == (503, "loading\n"))
    until(lambda: scrape(port).get(("dfastllm_backlog_requests", "5")) == 1)
    assert scrape(port)["dfastllm_worker_ready"] == 0


def test_the_probes_follow_redis_and_the_steps():
    with Server() as server, Queue(server) as queue:
        queue.worker("--metrics-port", port := free_port(), "--step-timeout", 6, poison="hang")
        assert [fetch(port, path)[0] for path in ("/healthz", "/readyz", "/other")] == [
            200,
            200,
            404,
        ]
        clash = queue.worker("--metrics-port", port, wait=False)
        assert (clash.wait(), "another --metrics-port" in clash.log) == (2, True)
        server.kill()
        until(lambda: fetch(port, "/readyz") == (503, "Redis is not answering\n"))
        assert fetch(port, "/healthz")[0] == 200
        server.start()
        until(lambda: fetch(port, "/readyz")[0] == 200)
        queue.client.submit(chat(POISON))
        until(lambda: "no step has ended" in fetch(port, "/healthz")[1], timeout=10)


def test_status_shows_the_queue_and_why_it_is_stuck(queue):
    job = queue.client.submit_job(["a", "b", "c"], slow(400))
    assert "Stuck: no worker serves" in queue.command("status").stdout
    queue.worker("--max-batch-size", 1, step_seconds=0.05)
    until(lambda: queue.saved_steps(f"{job.job_id}:1") > 20)
    status = json.loads(queue.command("status", "--json").stdout)
    [worker] = status["workers"]
    assert (status["waiting"], status["running"], status["problems"]) == (2, 1, [])
    assert (worker["model"], worker["running"], worker["last_step_seconds"] >= 0.05) == (
        LLADA,
        1,
        True,
    )
    assert (status["jobs"][0]["pending"], status["redis"]["used_bytes"] > 0) == (3, True)
