"""A synchronous client that is forgotten, or forked while it is in use."""

import gc
import os
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from dfastllm import ValidationError
from dfastllm_producer import Client
from tests.support.commands import fork_to_call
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


def calls(url, name):
    client = Client(url, name)

    def copies(number):
        return client.generate(chat(f"copy {number}"), greedy()).outputs[0].text == str(number)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(copies, range(100, 108)))
    return lambda: copies(777)


def a_stream_whose_client_is_forgotten(url, name):
    request = chat("copy 12345678"), greedy(mode="streaming", max_parallel_tokens=1)
    stream = Client(url, name).submit(*request).stream()
    gc.collect()
    start = next(stream).new_text
    return lambda: start + "".join(chunk.new_text for chunk in stream) == "12345678"


def a_jobs_results(url, name):
    results = Client(url, f"{name}-job").submit_job([None] * 1200).results()
    assert next(results)["id"] == 1
    return lambda: [row["id"] for row in results] == list(range(2, 1201))


def in_a_child_and_its_parent(begin, *arguments):
    goes_on = begin(*arguments)
    return in_a_child(goes_on), goes_on()


@pytest.mark.parametrize("begin", [calls, a_stream_whose_client_is_forgotten, a_jobs_results])
def test_what_was_begun_goes_on_in_a_forked_child_and_in_its_parent(served, begin):
    with fork_to_call() as call:
        assert call(in_a_child_and_its_parent, begin, served.url, served.name) == (True, True)


def test_rows_are_read_on_the_callers_thread(queue):
    cursor = sqlite3.connect(":memory:").execute("VALUES " + ", ".join(["('a')"] * 1200))
    assert queue.client.submit_job(text for (text,) in cursor).status().pending == 1200


def test_a_conflict_does_not_advise_submitting_again(queue):
    queue.client.submit_job(["a"], job_id="j")
    with pytest.raises(ValidationError, match="already exists") as caught:
        queue.client.submit_job(["b"], job_id="j")
    assert (caught.value.request_id, getattr(caught.value, "__notes__", [])) == ("j", [])
