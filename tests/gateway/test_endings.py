"""Requests that do not simply end: disconnects, retries, aborts and failures."""

import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import pytest

from tests.gateway.support import (
    CHAT,
    KEY,
    OTHER_KEY,
    GatewayProcess,
    ask,
    ending_of,
    question,
    refused,
    request_ids,
    slowly,
    text_of,
)
from tests.support.waiting import until
from tests.support.workers import POISON

ROUTE = f"POST {CHAT}"


@pytest.fixture
def keyed():
    return {"Idempotency-Key": f"order {uuid.uuid4()}"}


def begin(gateway, queue, body, **headers):
    """Return an open connection, and the id of the request that it caused."""
    before = request_ids(queue)
    connection = gateway.send("POST", CHAT, body, **headers)
    [request_id] = until(lambda: request_ids(queue) - before)
    return connection, request_id


def callers(queue):
    keys = [queue.prefix + key for key in queue.keys() if key.startswith("once:")]
    return sum(field.startswith(b"caller:") for key in keys for field in queue.redis.hkeys(key))


@pytest.mark.parametrize("stream", [False, True])
def test_a_caller_who_leaves_aborts_a_running_or_a_waiting_request(gateway, slow, empty, stream):
    left_before = gateway.count(ROUTE, 499)
    for model, queue in (("slow", slow), ("asleep", empty)):
        body = question(model=model, stream=stream, **slowly(400))
        connection, request_id = begin(gateway, queue, body)
        if queue is slow:
            until(lambda: slow.saved_steps(request_id))  # noqa: B023
        connection.close()
        assert ending_of(queue, request_id) == "aborted"
    until(lambda: gateway.count(ROUTE, 499) == left_before + 2)


@pytest.mark.parametrize("stream", [False, True])
def test_an_abort_from_outside_is_an_error_that_clients_do_not_retry(client, empty, stream):
    before = request_ids(empty)
    with ThreadPoolExecutor() as pool:
        retrying = client.with_options(max_retries=2)
        waiting = pool.submit(ask, retrying, model="asleep", stream=stream)
        [request_id] = until(lambda: request_ids(empty) - before)
        empty.client.get(request_id).abort()
        error = refused(openai.InternalServerError, waiting.result)
    assert (error.status_code, error.code) == (503, "service_unavailable")
    assert request_ids(empty) - before == {request_id}


def test_an_abort_in_mid_stream_is_an_error_event(client, slow):
    stream = ask(client, "copy 123", model="slow", stream=True, extra_body=slowly(400))
    seen = [next(stream)]
    slow.client.get(f"{stream.response.headers['x-request-id']}.0").abort()
    assert "aborted" in refused(openai.APIError, seen.extend, stream).message
    assert not any(chunk.choices[0].finish_reason for chunk in seen)


def test_a_workers_failure_is_a_500_whose_cause_is_only_in_the_log(gateway, client, keyed):
    for _ in range(2):  # and its key does not keep the failure
        error = refused(
            openai.InternalServerError, ask, client, POISON, model="slow", extra_headers=keyed
        )
        assert (error.status_code, error.code) == (500, "internal_error")
        assert "poisoned" not in error.response.text
        assert f"{error.request_id} failed: given up" in gateway.log


@pytest.mark.parametrize("stream", [False, True])
def test_a_retry_at_any_gateway_gets_the_same_answer_from_one_request(fleet, quick, keyed, stream):
    def sample(client):
        answer = ask(client, "shuffle 1234567", temperature=1, stream=stream, extra_headers=keyed)
        return list(answer) if stream else answer

    before = request_ids(quick)
    first, second = (sample(gateway.client) for gateway in fleet)
    assert first == second
    assert len(request_ids(quick) - before) == 1
    assert sample(fleet[0].client_with(OTHER_KEY)) != first


def test_a_key_cannot_be_used_for_other_content(client, keyed):
    ask(client, extra_headers=keyed)
    error = refused(openai.BadRequestError, ask, client, "copy 1", extra_headers=keyed)
    assert error.param == "Idempotency-Key"


def test_a_retry_after_a_disconnect_gets_a_whole_answer(fleet, slow, keyed):
    body = question("copy 123", model="slow", stream=True, **slowly(64))
    connection, request_id = begin(fleet[0], slow, body, **keyed)
    until(lambda: slow.saved_steps(request_id))
    connection.close()
    assert ending_of(slow, request_id) == "aborted"
    *chunks, last = ask(
        fleet[1].client,
        "copy 123",
        model="slow",
        stream=True,
        stream_options={"include_usage": True},
        extra_body=slowly(64),
        extra_headers=keyed,
    )
    assert last.usage.completion_tokens == 64
    assert text_of(chunks).startswith("123")


def test_a_retry_that_has_joined_keeps_the_request_alive_when_the_first_caller_leaves(
    fleet, quick, empty, keyed
):
    body, before = question(model="asleep"), callers(quick)
    first, request_id = begin(fleet[0], empty, body, **keyed)
    second = fleet[1].send("POST", CHAT, body, **keyed)
    until(lambda: callers(quick) == before + 2)
    left_before = fleet[0].count(ROUTE, 499)
    first.close()
    until(lambda: fleet[0].count(ROUTE, 499) > left_before)
    assert not empty.events(request_id)
    second.close()
    assert ending_of(empty, request_id) == "aborted"


def test_a_dead_gateways_caller_keeps_a_request_alive_only_until_its_timeout(queue, keyed):
    flags = [*queue.flags, "--api-key", KEY, "--request-timeout", 1000]
    with GatewayProcess(*flags) as doomed, GatewayProcess(*flags) as other:
        first, request_id = begin(doomed, queue, question(), **keyed)
        doomed.process.kill()
        doomed.process.wait()
        first.close()

        def join_and_leave(times_before):
            with closing(other.send("POST", CHAT, question(), **keyed)):
                until(lambda: callers(queue) == 2)
            until(lambda: other.count(ROUTE, 499) > times_before)

        join_and_leave(0)
        assert (callers(queue), queue.events(request_id)) == (1, [])

        [key] = (queue.prefix + key for key in queue.keys() if key.startswith("once:"))
        field, now = f"caller:{request_id.removesuffix('.0')}", queue.redis.time()[0]
        assert 700 < int(queue.redis.hget(key, field)) / 1000 - now <= 1001
        queue.redis.hincrby(key, field, -1_000_000)  # as if its timeout had passed
        join_and_leave(1)
        assert ending_of(queue, request_id) == "aborted"


def test_callers_who_leave_at_once_leave_nothing_behind(gateway, quick):
    before, left_before = callers(quick), gateway.count(ROUTE, 499)
    for _ in range(30):
        key = {"Idempotency-Key": uuid.uuid4().hex}
        gateway.send("POST", CHAT, question(model="asleep"), **key).close()
    until(lambda: gateway.count(ROUTE, 499) == left_before + 30)
    until(lambda: callers(quick) == before)
