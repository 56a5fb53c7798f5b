"""What keeps one caller, with or without a key, from using up a gateway or its Redis."""

import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from http.client import HTTPResponse

import psutil
import pytest

from tests.gateway.support import CHAT, KEY, OTHER_KEY, GatewayProcess, upload
from tests.support.queues import Queue
from tests.support.scraping import scrape
from tests.support.waiting import until

PROBE = b"GET /healthz HTTP/1.1\r\n"
POST = f"POST {CHAT} HTTP/1.1\r\n".encode()
AUTHORIZED = f"Authorization: Bearer {KEY}\r\n".encode()
CHUNKED = POST + AUTHORIZED + b"Transfer-Encoding: chunked\r\n\r\n"
MOST_WAITING = 20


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
    process = psutil.Process(limited.process.pid)
    readings = [process.memory_info().rss]
    with connect(limited, start) as connection, suppress(ConnectionError):
        for _ in range(63):
            connection.sendall(piece)
            readings.append(process.memory_info().rss)
    assert max(*readings, process.memory_info().rss) - readings[0] < 2**23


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
