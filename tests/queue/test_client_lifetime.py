"""A synchronous client that is forgotten, or forked while it is in use."""

import gc
import os
import sqlite3
import threading

import pytest

from dfastllm import ValidationError
from dfastllm_producer import Client
from tests.support.queues import Queue
from tests.support.server import Server
from tests.support.tiny import chat, greedy
from tests.support.waiting import until


def in_a_child(check):
    if (child := os.fork()) == 0:
        try:
            os._exit(not check())
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1] == 0


def test_a_client_that_is_not_closed_leaves_no_thread_or_connection():
    with Server("--save", "") as server, Queue(server) as queue:
        threads, connections = set(threading.enumerate()), len(server.redis.client_list())
        for _ in range(20):
            with pytest.raises(TimeoutError):
                Client(queue.url, queue.name).submit("a").result(timeout=0.01)
        gc.collect()
        until(lambda: set(threading.enumerate()) <= threads)
        until(lambda: len(server.redis.client_list()) <= connections)


def test_a_stream_keeps_its_client_and_goes_on_in_a_forked_child(served):
    request = chat("copy 12345678"), greedy(mode="streaming", max_parallel_tokens=1)
    stream = Client(served.url, served.name).submit(*request).stream()
    gc.collect()
    start = next(stream).new_text

    def gives_the_rest():
        return start + "".join(chunk.new_text for chunk in stream) == "12345678"

    assert in_a_child(gives_the_rest)
    assert gives_the_rest()


def test_a_jobs_results_go_on_in_a_forked_child(queue):
    job = queue.client.submit_job([None] * 1200)
    results = job.results()
    assert next(results)["id"] == 1

    def gives_the_rest():
        return [row["id"] for row in results] == list(range(2, 1201))

    assert in_a_child(gives_the_rest)
    assert gives_the_rest()


def test_rows_are_read_on_the_callers_thread(queue):
    cursor = sqlite3.connect(":memory:").execute("VALUES " + ", ".join(["('a')"] * 1200))
    assert queue.client.submit_job(text for (text,) in cursor).status().pending == 1200


def test_a_conflict_does_not_advise_submitting_again(queue):
    queue.client.submit_job(["a"], job_id="j")
    with pytest.raises(ValidationError, match="already exists") as caught:
        queue.client.submit_job(["b"], job_id="j")
    assert (caught.value.request_id, getattr(caught.value, "__notes__", [])) == ("j", [])
