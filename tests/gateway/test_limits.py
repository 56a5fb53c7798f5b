"""What keeps one caller, with or without a key, from using up a gateway or its Redis."""

import asyncio
import json
import random
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from http.client import HTTPResponse

import openai
import pytest

from dfastllm import QueueFullError, ValidationError
from dfastllm.broker.gateway_records import RecordStore, claim_batch
from dfastllm.broker.jobs import MEMORY_SHARE
from dfastllm.broker.redis.connection import Connection
from dfastllm.settings import GatewaySettings, QueueSettings
from dfastllm_producer.gateway.records import FileWriter
from dfastllm_producer.inputs.records import MAX_ROW_CHARACTERS
from tests.gateway.support import (
    CHAT,
    KEY,
    OTHER_KEY,
    GatewayProcess,
    ask,
    batch_when,
    ended,
    line,
    lines_of,
    question,
    refused,
    start_batch,
    upload,
)
from tests.support.queues import Queue
from tests.support.scraping import scrape
from tests.support.server import Server
from tests.support.waiting import until

PROBE = b"GET /healthz HTTP/1.1\r\n"
POST = f"POST {CHAT} HTTP/1.1\r\n".encode()
AUTHORIZED = f"Authorization: Bearer {KEY}\r\n".encode()
CHUNKED = POST + AUTHORIZED + b"Transfer-Encoding: chunked\r\n\r\n"
MOST_WAITING = 20
QUOTA = 2_000_000


@pytest.fixture(scope="module")
def unserved(server):
    with Queue(server) as queue:
        yield queue
        until(lambda: not queue.leaks())


@pytest.fixture(scope="module")
def hasty(unserved):
    """A gateway that waits for nobody."""
    flags = ["--api-key", KEY, "--header-timeout", 1, "--request-timeout", 1]
    constants = {"gateway.protocol._KEEP_ALIVE_SECONDS": 1}
    with GatewayProcess(*unserved.flags, *flags, constants=constants) as gateway:
        yield gateway


@pytest.fixture(scope="module")
def limited(unserved):
    """A gateway on which no deadline passes during a test."""
    flags = ["--api-key", KEY, "--api-key", OTHER_KEY, "--header-timeout", 600]
    flags += ["--most-urgent-priority", 8, "--key-priority", f"{KEY}=0"]
    flags += ["--key-storage-bytes", f"{OTHER_KEY}={QUOTA}"]
    constants = {"gateway.protocol._MOST_WAITING": MOST_WAITING}
    with GatewayProcess(*unserved.flags, *flags, constants=constants) as gateway:
        yield gateway


def connect(gateway, data=b""):
    connection = socket.create_connection(("127.0.0.1", gateway.port), timeout=30)
    connection.sendall(data)
    return connection


def answer(connection):
    with closing(HTTPResponse(connection)) as response:
        response.begin()
        return response.status, json.loads(response.read())


def rest_of(connection):
    """Return all that comes until the gateway closes the connection."""
    data = b""
    with suppress(ConnectionError):
        while piece := connection.recv(2**20):
            data += piece
    return data


def trickle(connection, byte):
    """Keep sending until the gateway closes the connection."""

    def is_closed():
        try:
            connection.send(byte)
        except ConnectionError:
            return True

    until(is_closed)


def padded(size):
    return (PROBE + b"x: ").ljust(size - 4, b"a") + b"\r\n\r\n"


def test_headers_pass_up_to_their_limit_on_each_request_of_a_connection(limited):
    with connect(limited) as connection:
        for request in (padded(2**15), PROBE + b"a: b\r\n" * 200 + b"\r\n", padded(2**15)):
            connection.sendall(request)
            assert answer(connection)[0] == 200


@pytest.mark.parametrize(
    ("request_bytes", "status", "words"),
    [
        (padded(2**15 + 1), 431, "32,768 bytes"),
        (b"GET /" + b"a" * 2**16, 431, "32,768 bytes"),
        (b"\r\n" * 2**15, 431, "32,768 bytes"),
        (PROBE + b"a: b\r\n" * 201 + b"\r\n", 431, "limit of 200"),
        (CHUNKED + b"0\r\nx: " + b"a" * 2**17, 431, "32,768 bytes"),
        (CHUNKED + b"nonsense\r\n", 400, "not valid HTTP"),
        (b"nonsense\r\n", 400, "not valid HTTP"),
        (b"CONNECT / HTTP/1.1\r\n\r\n", 405, "not a proxy"),
    ],
    ids=["size", "url", "blank lines", "count", "trailer", "bad chunk", "bad method", "tunnel"],
)
def test_a_request_that_cannot_be_parsed_within_the_limits_is_told_why(
    limited, request_bytes, status, words
):
    before = limited.count("other", status)
    with connect(limited, request_bytes) as connection:
        found, body = answer(connection)
    assert (found, limited.count("other", status)) == (status, before + 1)
    assert words in body["error"]["message"]


@pytest.mark.parametrize(
    ("start", "piece"),
    [(PROBE + b"x: ", b"a" * 2**20), (b"", (PROBE + b"\r\n") * 2**15)],
    ids=["header", "pipeline"],
)
def test_a_flood_with_no_key_takes_no_memory(limited, start, piece):
    assert limited.fetch("GET", "/healthz")[0] == 200
    readings = [limited.memory()]
    with connect(limited, start) as connection, suppress(ConnectionError):
        for _ in range(63):
            connection.sendall(piece)
            readings.append(limited.memory())
    assert max(*readings, limited.memory()) - readings[0] < 2**23


def test_a_waiting_connection_does_not_keep_a_body_that_was_refused(hasty):
    assert hasty.fetch("POST", CHAT, Authorization="")[0] == 401
    request = POST + b"Content-Length: 9999999\r\n\r\n"
    before = hasty.memory()
    with ExitStack() as stack:
        for _ in range(100):
            connection = stack.enter_context(connect(hasty, request + bytes(2**18)))
            assert answer(connection)[0] == 401
        assert hasty.memory() - before < 2**22


def test_a_few_pipelined_requests_are_all_answered(limited):
    with connect(limited, (PROBE + b"\r\n") * 9 + PROBE + b"Connection: close\r\n\r\n") as each:
        assert rest_of(each).count(b"200 OK") == 10


def test_an_offer_of_another_protocol_is_passed_over_and_the_body_read(limited):
    offer = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AA\r\n"
    with connect(limited) as connection:
        for _ in range(2):
            connection.sendall(POST + AUTHORIZED + offer + b"Content-Length: 2\r\n\r\n[]")
            assert "must be a JSON object" in answer(connection)[1]["error"]["message"]


def test_a_connection_that_sends_no_whole_request_is_closed_however_it_trickles(hasty):
    unread = POST + b"Content-Length: 1000000\r\n\r\n"
    starts = [b"", PROBE, PROBE + b"x: ", PROBE + b"\r\n", PROBE + b"\r\n", PROBE + b"\r\n" + PROBE]
    with ExitStack() as stack:
        silent, half, slow, idle, blank, second, keyless = (
            stack.enter_context(connect(hasty, start)) for start in [*starts, unread]
        )
        assert [answer(each)[0] for each in (idle, blank, keyless)] == [200, 200, 401]
        with ThreadPoolExecutor() as pool:
            list(pool.map(trickle, (slow, blank, keyless), (b"a", b"\n", b"a")))
        assert rest_of(silent) == rest_of(idle) == b""
        status, body = answer(half)
        assert (status, body["error"]["code"]) == (408, "timeout")
        assert re.findall(rb"HTTP/1.1 (\d+)", rest_of(second)) == [b"200", b"408"]


def test_a_download_that_nobody_reads_is_dropped(hasty):
    file = upload(hasty.client, b"x" * 2**24)
    route = "GET /v1/files/{file_id}/content"
    request = f"GET /v1/files/{file.id}/content HTTP/1.1\r\n".encode() + AUTHORIZED + b"\r\n"
    with connect(hasty, request) as connection:
        until(lambda: hasty.count(route, 200))
        assert len(rest_of(connection)) < file.bytes
    hasty.client.files.delete(file.id)


def test_the_longest_waiting_connection_makes_room_but_never_a_call(limited):
    with ExitStack() as stack:
        call = stack.enter_context(connect(limited, CHUNKED))
        until(lambda: scrape(limited.port)["dfastllm_gateway_open_requests"] == 2)
        oldest, *_, newest = [
            stack.enter_context(connect(limited, PROBE)) for _ in range(MOST_WAITING + 1)
        ]
        assert rest_of(oldest) == b""
        newest.sendall(b"\r\n")
        call.sendall(b"0\r\n\r\n")
        assert answer(newest)[0] == 200
        assert "not JSON" in answer(call)[1]["error"]["message"]


def noise(size):
    return random.Random(size).randbytes(size)


def create(client, file, **fields):
    return client.batches.create(
        input_file_id=file.id, endpoint=CHAT, **{"completion_window": "24h", **fields}
    )


def in_progress(client, batch):
    return batch_when(client, batch, lambda now: now.status == "in_progress")


def cancelled(client, batch):
    return ended(client, client.batches.cancel(batch.id))


def lengths(queue):
    found = {p: queue.redis.xlen(f"{queue.prefix}requests:{p}") for p in range(10)}
    return {priority: length for priority, length in found.items() if length}


def test_a_batch_gets_no_more_urgent_a_priority_than_its_keys(limited, unserved):
    lines = [line("default"), *(line(str(p), question(priority=p)) for p in (0, "7", 9))]
    client = limited.client_with(OTHER_KEY)
    batch = in_progress(client, start_batch(client, lines))
    assert lengths(unserved) == {8: 1, 9: 1}
    errors = lines_of(client, cancelled(client, batch).error_file_id)
    refusals = {each["custom_id"]: each["response"] for each in errors if each["response"]}
    assert refusals.keys() == {"0", "7"}
    assert "at least 8" in refusals["0"]["body"]["error"]["message"]

    batch = in_progress(limited.client, start_batch(limited.client, lines))
    assert lengths(unserved) == {0: 1, 7: 1, 9: 1}  # the default is 7, so one is a duplicate
    cancelled(limited.client, batch)


def test_a_completion_gets_no_more_urgent_a_priority_than_its_keys(limited, unserved):
    client = limited.client_with(OTHER_KEY)
    error = refused(openai.BadRequestError, ask, client, extra_body={"priority": 7})
    assert error.param == "priority"
    for key, priority in ((OTHER_KEY, 8), (KEY, 5)):
        with closing(limited.send("POST", CHAT, question(), Authorization=f"Bearer {key}")):
            assert until(lambda: lengths(unserved)) == {priority: 1}
        until(lambda: not lengths(unserved))


def test_a_line_whose_answer_could_be_too_large_fails_alone(limited):
    large = question(n=128, max_tokens=256, logprobs=True, top_logprobs=20)
    batch = start_batch(limited.client, [line("large", large), line("small", question(n=2))])
    batch = cancelled(limited.client, batch)
    first, second = lines_of(limited.client, batch.error_file_id)
    assert "the answer could take" in first["response"]["body"]["error"]["message"]
    assert second["error"]["code"] == "batch_cancelled"


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"key_priority": f"{KEY}=10"}, "from 0 to 9"),
        ({"key_priority": KEY}, "KEY=N"),
        ({"key_storage_bytes": f"{KEY}=1GB"}, "in bytes"),
        ({"key_storage_bytes": f"{KEY}x=1"}, "no api_key"),
        ({"key_priority": f"{KEY}=1,{KEY}=2"}, "entry 2"),
    ],
)
def test_a_keys_own_limit_that_would_not_apply_is_refused_without_the_key(settings, words):
    message = refused(ValidationError, GatewaySettings, api_key=KEY, **settings).message
    assert words in message and KEY not in message


def test_a_quota_counts_files_and_open_batches_and_is_freed_with_them(limited, unserved):
    client = limited.client_with(OTHER_KEY)
    first = upload(client, noise(QUOTA * 6 // 10))
    error = refused(openai.BadRequestError, upload, client, noise(QUOTA * 6 // 10))
    assert (error.param, "quota of 2,000,000 bytes" in error.message) == ("file", True)
    upload(limited.client, noise(QUOTA + 1))
    client.files.delete(upload(client, noise(QUOTA * 3 // 10)).id)
    client.files.delete(first.id)

    source = upload(client, [line("a", question("a" * (QUOTA * 6 // 10)))])
    once = {"extra_headers": {"Idempotency-Key": "once"}}
    batch = in_progress(client, create(client, source, **once))
    assert refused(openai.BadRequestError, create, client, source).param == "input_file_id"
    assert create(client, source, **once).id == batch.id
    cancelled(client, batch)
    client.files.delete(upload(client, noise(QUOTA * 9 // 10)).id)


async def test_a_quota_forgets_files_that_expire_and_keeps_those_that_a_batch_holds(queue):
    connection = Connection(QueueSettings(redis_url=queue.url, queue=queue.name))
    records = RecordStore(connection, "owner")

    async def store(file_id, size):
        await records.charge("file", file_id, size, quota=200_000)
        await records.write_chunk(file_id, 0, b"data", 60, needs_room=True)
        await records.add_file(file_id, b"file", 60, 1, None)

    for number in range(190):  # several pages of the ledger
        await store(str(number), 1)
    with pytest.raises(ValidationError, match="194,750 are in use"):
        await store("large", 190_000)
    queue.redis.delete(*(f"{queue.prefix}file:owner:{number}" for number in range(190)))
    due = f"{queue.prefix}storage:owner:due"
    queue.redis.zadd(due, dict.fromkeys(queue.redis.zrange(due, 0, -1), 1))  # an hour later
    await store("large", 190_000)

    await records.add_batch("b", b"batch", 60, "large", None)
    await records.delete_file("large")
    with pytest.raises(ValidationError):
        await store("next", 190_000)
    lease = await claim_batch(connection, 60)
    await lease.save(b"batch", needs_input=False, is_closed=False)
    await asyncio.sleep(0.002)  # Redis's clock counts milliseconds
    await store("next", 190_000)
    await connection.close()


def test_costly_files_hold_up_no_other_keys_batch(unserved):
    with GatewayProcess(*unserved.flags, "--api-key", KEY, "--api-key", OTHER_KEY) as gateway:
        hog, other = gateway.client, gateway.client_with(OTHER_KEY)
        blank = ended(hog, start_batch(hog, b"\n" * 5_000_000 + b"no"))
        assert blank.errors.data[0].line == 5_000_001

        costly, small = upload(hog, b"\0\n" * 2**24), upload(other, [line("a")])
        batches = [create(hog, costly) for _ in range(6)]
        assert cancelled(other, in_progress(other, create(other, small))).status == "cancelled"
        assert {hog.batches.retrieve(each.id).status for each in batches} == {"validating"}
    unserved.redis.delete(f"{unserved.prefix}open-batches")


async def test_a_claim_finds_another_keys_batch_behind_any_number_of_a_busy_keys(queue):
    connection = Connection(QueueSettings(redis_url=queue.url, queue=queue.name))
    keys = connection.keys
    queue.redis.zadd(keys.open_batches, {keys.record("batch", "hog", n): 1 for n in range(1200)})
    queue.redis.hset(keys.record("batch", "other", "b"), "info", "batch")
    queue.redis.zadd(keys.open_batches, {keys.record("batch", "other", "b"): 2})
    assert (await claim_batch(connection, 60, ["hog"])).owner == "other"
    assert 0 < await claim_batch(connection, 60, ["hog"]) <= 60
    await connection.close()


def test_lines_keep_their_numbers_around_long_ones(limited):
    long_line = json.dumps(line("a", question("a" * 40_000)))
    text = "\n".join([long_line, "no", "x" * (MAX_ROW_CHARACTERS + 50_000), "", "no"])
    faults = ended(limited.client, start_batch(limited.client, text.encode())).errors.data
    assert [(f.line, "more than" in f.message) for f in faults] == [
        (2, False),
        (3, True),
        (5, False),
    ]


def test_a_batch_waits_for_room_in_redis_within_its_window():
    names = [str(number) for number in range(300)]
    with (
        Server("--save", "") as server,
        Queue(server) as queue,
        GatewayProcess(*queue.flags) as gateway,
    ):
        client = gateway.client
        file = upload(client, [line(name, question(name + "a" * 20_000)) for name in names])
        server.redis.setrange("ballast", 100 * 2**20, "x")  # so that buffers are a small share

        def leave_for_jobs(size):
            limit = (server.redis.info()["used_memory"] + size) / MEMORY_SHARE
            server.redis.config_set("maxmemory", int(limit))

        def error_lines(batch):
            errors = lines_of(client, batch.error_file_id)
            assert [each["custom_id"] for each in errors] == names
            assert batch.request_counts.failed == batch.request_counts.total == len(names)
            return batch.status, {each["error"]["code"] for each in errors}

        leave_for_jobs(3_000_000)
        expired = ended(client, create(client, file, completion_window="1s"))
        assert error_lines(expired) == ("expired", {"batch_expired"})
        until(lambda: not queue.leaks())

        waiting = create(client, file)
        until(lambda: lengths(queue))
        leave_for_jobs(-2_000_000)  # the next one finds no room for a single row
        assert error_lines(cancelled(client, create(client, file))) == (
            "cancelled",
            {"batch_cancelled"},
        )
        assert client.batches.retrieve(waiting.id).status == "validating"
        assert lengths(queue)[7] < len(names)

        leave_for_jobs(10**8)
        in_progress(client, waiting)
        assert lengths(queue) == {7: len(names)}
        assert error_lines(cancelled(client, waiting)) == ("cancelled", {"batch_cancelled"})
        until(lambda: not queue.leaks())


async def test_an_upload_stops_at_maxmemory_where_info_is_hidden_but_results_do_not():
    with Server("--save", "", "--maxmemory", "1", "--rename-command", "INFO", "") as server:
        connection = Connection(QueueSettings(redis_url=server.url))
        records = RecordStore(connection, "owner")
        with pytest.raises(QueueFullError):
            await FileWriter(records, "upload", needs_room=True).write(bytes(2**19))
        results = FileWriter(records, "results", needs_room=False)
        await results.write(b"{}")
        assert (await results.publish("a", "batch_output", 60)).size == 2
        await connection.close()
