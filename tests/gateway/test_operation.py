"""Keys, limits, models, probes, and the process itself."""

import json
import random
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import jsonschema
import openai
import pytest

from dfastllm import ValidationError
from dfastllm.settings import GatewaySettings, QueueSettings
from tests.gateway.support import (
    CHAT,
    KEY,
    OTHER_KEY,
    GatewayProcess,
    ask,
    batch_when,
    ended,
    ending_of,
    line,
    lines_of,
    question,
    refused,
    request_ids,
    slowly,
    start_batch,
    upload,
)
from tests.support.queues import Queue
from tests.support.scraping import fetch, scrape
from tests.support.server import Server
from tests.support.tiny import LLADA
from tests.support.waiting import until


def test_every_route_under_v1_needs_a_key_and_the_probes_do_not(gateway):
    error = refused(openai.AuthenticationError, ask, gateway.client_with("sk-wrong"))
    assert (error.code, error.response.headers["www-authenticate"]) == ("unauthorized", "Bearer")
    paths = json.loads(fetch(gateway.port, "/openapi.json")[1])["paths"]
    assert len(paths) == 17
    for path, methods in paths.items():
        for method in methods:
            status, _ = gateway.fetch(method.upper(), path, Authorization="")
            assert status == (401 if path.startswith("/v1/") else 200), path


def test_no_key_reaches_redis(client, quick):
    upload(client, b"{}", extra_headers={"Idempotency-Key": KEY})
    names = [quick.prefix + key for key in quick.keys()]
    hashes = [quick.redis.hgetall(name) for name in names if quick.redis.type(name) == b"hash"]
    assert KEY not in str([names, hashes])


def test_the_openapi_page_describes_the_bodies(gateway):
    assert "swagger" in fetch(gateway.port, "/docs")[1]
    text = fetch(gateway.port, "/openapi.json")[1]
    body = json.loads(text)["paths"][CHAT]["post"]["requestBody"]
    schema = body["content"]["application/json"]["schema"]
    jsonschema.validate(question(stream_options={"include_usage": True}, mode="turbo"), schema)
    refused(jsonschema.ValidationError, jsonschema.validate, question(mode="warp"), schema)
    assert "$defs" not in text


def test_a_base_url_without_one_v1_is_told_so(gateway):
    for path, is_told in (("/models", True), ("/v1/v1/models", True), ("/v1/embeddings", False)):
        status, text = gateway.fetch("GET", path)
        assert (status, "base_url" in text) == (404, is_told)


def test_unknown_routes_have_openais_errors_and_add_no_metric_labels(gateway, client):
    before = gateway.count("other", 404)
    error = refused(openai.NotFoundError, client.embeddings.create, model=LLADA, input="a")
    assert error.code == "not_found"
    assert gateway.refusal("GET", CHAT)[0] == 405
    assert gateway.count("other", 404) == before + 1
    assert "embeddings" not in str(scrape(gateway.port))


def test_models_are_listed_and_routed_by_name_alias_or_queue(client, slow):
    models = {model.id: model.workers for model in client.models.list()}
    assert models == {LLADA: 1, "slow": 1, "asleep": 0}
    assert client.models.retrieve(LLADA).id == LLADA
    for name in ("slow", slow.name):
        answer = ask(client, model=name, extra_headers={"Idempotency-Key": f"keep {name} in Redis"})
        assert answer.model == "slow"
        assert f"{answer._request_id}.0" in request_ids(slow)
    for error in (
        refused(openai.NotFoundError, ask, client, model="gpt-4o", stream=True),
        refused(openai.NotFoundError, client.models.retrieve, "gpt-4o"),
    ):
        assert (error.code, "asleep" in error.message) == ("model_not_found", True)


def test_a_model_with_no_worker_takes_requests_at_a_gateway_that_never_saw_one(queue, empty):
    worker = queue.worker()
    worker.send(signal.SIGTERM)
    assert worker.wait() == 0
    with GatewayProcess(*empty.flags, "--queue", queue.name) as late, ThreadPoolExecutor() as pool:
        assert [(model.id, model.workers) for model in late.client.models.list()] == [(LLADA, 0)]
        waiting = pool.submit(ask, late.client)
        until(lambda: request_ids(queue))
        queue.worker()
        assert waiting.result().choices[0].message.content == "123"


def test_the_rate_limit_is_for_each_key_and_shared_between_gateways(queue):
    flags = [*queue.flags, "--rate-limit", 3, "--api-key", KEY, "--api-key", OTHER_KEY]
    with GatewayProcess(*flags) as first, GatewayProcess(*flags) as second:
        clients = [first.client, second.client, first.client]
        replies = [client.models.with_raw_response.list() for client in clients]
        assert [each.headers["x-ratelimit-remaining-requests"] for each in replies] == list("210")
        error = refused(openai.RateLimitError, ask, second.client)
        assert error.code == "rate_limit_exceeded"
        assert 0 < int(error.response.headers["retry-after"]) <= 20
        assert second.client_with(OTHER_KEY).models.list().data == []
    assert not request_ids(queue)
    assert not queue.leaks()


@pytest.fixture(scope="module")
def strict(server, queues):
    """A gateway with tight limits, whose first queue has no worker."""
    limits = ["--request-timeout", 0.5, "--max-body-bytes", 1000, "--max-upload-bytes", 1000]
    with Queue(server) as queue:
        flags = [*queue.flags, "--queue", f"slow={queues[1].name}"]
        with GatewayProcess(*flags, *limits) as gateway:
            yield gateway, queue
        assert not queue.leaks()


def test_a_timeout_is_a_504_or_an_error_event_and_ends_the_request(strict, slow):
    gateway, queue = strict
    error = refused(openai.InternalServerError, ask, gateway.client, model=queue.name, stream=True)
    assert (error.status_code, error.code) == (504, "timeout")
    assert "worker" in error.message
    assert ending_of(queue, f"{error.request_id}.0") in ("aborted", "failed")

    def opened():
        with suppress(openai.InternalServerError):  # on a busy machine, even its first step is late
            return ask(gateway.client, model="slow", stream=True, extra_body=slowly(400))

    stream = until(opened)
    assert refused(openai.APIError, list, stream).code == "timeout"
    assert ending_of(slow, f"{stream.response.headers['x-request-id']}.0") == "aborted"


def test_a_full_queue_is_a_429_and_keeps_none_of_the_prompts(queue):
    with GatewayProcess(*queue.flags, "--max-pending", 2) as gateway:
        create = gateway.client.completions.create
        error = refused(openai.RateLimitError, create, model=queue.name, prompt=["a", "b", "c"])
    assert error.response.headers["retry-after"] == "1"
    assert queue.redis.xlen(f"{queue.prefix}requests:5") == 0
    assert not queue.leaks()


def test_oversized_bodies_are_refused_before_they_are_sent_and_silent_ones_dropped(strict):
    gateway, _ = strict
    form = {"Content_Type": "multipart/form-data; boundary=X"}
    for path in (CHAT, "/v1/batches", "/v1/files"):
        assert gateway.refusal("POST", path, Content_Length=str(10**9), **form)[0] == 413
    assert gateway.refusal("POST", CHAT, iter([b" " * 600] * 2))[0] == 413
    assert gateway.refusal("POST", CHAT, Content_Length="10")[0] == 504
    assert upload(gateway.client, b"x" * 1000).bytes == 1000
    for size in (1001, 2**23):
        error = refused(openai.APIStatusError, upload, gateway.client, b"x" * size)
        assert (error.status_code, error.code) == (413, "request_too_large")


def test_sigterm_lets_open_requests_finish(slow):
    with GatewayProcess(*slow.flags, "--drain-seconds", 600) as gateway:
        stream = ask(gateway.client, stream=True, extra_body=slowly(48))
        gateway.process.terminate()
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert gateway.process.wait() == 0


def test_requests_that_outlast_the_drain_are_aborted_and_told_to_retry(slow):
    with GatewayProcess(*slow.flags, "--drain-seconds", 0) as gateway:
        stalled = gateway.send("POST", CHAT, Content_Length="10")
        stream = ask(gateway.client, stream=True, extra_body=slowly(400))
        gateway.process.terminate()
        assert refused(openai.APIError, list, stream).code == "service_unavailable"
        assert stalled.getresponse().status == 503
        assert gateway.process.wait() == 0
    assert ending_of(slow, f"{stream.response.headers['x-request-id']}.0") == "aborted"


def test_a_redis_that_is_full_or_away_is_reported_without_its_details():
    with Server("--save", "", "--maxmemory", "8mb") as server, Queue(server) as queue:
        server.kill()
        with GatewayProcess(*queue.flags, "--reconnect-seconds", 0.1) as gateway:
            client = gateway.client
            assert [fetch(gateway.port, path)[0] for path in ("/healthz", "/readyz")] == [200, 503]
            error = refused(openai.InternalServerError, ask, client)
            assert (error.status_code, error.code) == (503, "service_unavailable")
            assert str(server.port) not in error.response.text
            assert server.url in gateway.log

            server.start()
            until(lambda: fetch(gateway.port, "/readyz")[0] == 200)
            error = refused(
                openai.RateLimitError, upload, client, random.Random(0).randbytes(2**23)
            )
            assert "Redis" not in error.message
            assert not queue.leaks() and not any("file" in key for key in queue.keys())

            with closing(gateway.send("POST", CHAT, question(model="any name"))) as connection:
                until(lambda: request_ids(queue))
                server.restart()
                assert connection.getresponse().status == 503


def test_it_listens_on_loopback_and_opens_to_others_only_with_a_key_or_when_told_to(gateway, queue):
    assert f"http://127.0.0.1:{gateway.port}" in gateway.log
    assert "--api-key" not in gateway.log
    everywhere = "--host", "0.0.0.0"
    done = queue.command("gateway", "--port", 0, *everywhere)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "--api-key" in done.stderr and "--allow-anonymous" in done.stderr
    with GatewayProcess(*queue.flags, "--host", "localhost") as local:
        assert fetch(local.port, "/v1/models")[0] == 200
    for flags in ([], ["--allow-anonymous"]):
        with GatewayProcess(*queue.flags, *everywhere, "--api-key", KEY, *flags) as locked:
            assert fetch(locked.port, "/v1/models")[0] == 401
    with GatewayProcess(*queue.flags, *everywhere, "--allow-anonymous") as exposed:
        assert fetch(exposed.port, "/v1/models")[0] == 200
        assert "give --api-key" in exposed.log


def test_bad_settings_are_one_line(queue):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = queue.command("gateway", "--port", taken.getsockname()[1])
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "cannot listen" in done.stderr
    assert "model name" in queue.command("gateway", "--port", 0, "--queue", "=a").stderr
    for keys in ([""], [KEY, 5], f"{KEY},"):
        assert KEY not in refused(ValidationError, GatewaySettings, api_key=keys).message


def test_one_file_configures_the_gateway_beside_the_other_commands(tmp_path, monkeypatch):
    monkeypatch.setenv("DFASTLLM_PORT", "tcp://10.0.0.1:80")
    path = tmp_path / "all.toml"
    path.write_text(f'model = "m"\nqueue = "q"\ngateway-port = 81\napi-key = ["{KEY}"]')
    settings = GatewaySettings.load(path)
    assert (settings.gateway_port, settings.api_key) == (81, [KEY])
    assert KEY not in repr(settings)
    assert QueueSettings.load(path).queue == "q"


@pytest.mark.usefixtures("unmeasured")
def test_help_loads_no_fastapi_and_the_server_no_torch_and_nothing_that_only_unix_has():
    script = """
import contextlib, sys
from dfastllm.cli.root import main
with contextlib.suppress(SystemExit):
    main()
import dfastllm_producer.gateway.command
assert "fastapi" not in sys.modules
sys.modules.update(dict.fromkeys(["resource", "fcntl", "termios", "pwd"]))  # as on Windows
import dfastllm_producer.gateway.server
assert "torch" not in sys.modules
"""
    assert "gateway" in subprocess.check_output([sys.executable, "-c", script, "--help"], text=True)


def test_an_answer_names_the_model_that_gave_it(queue):
    with GatewayProcess(*queue.flags) as gateway, ThreadPoolExecutor() as pool:
        client = gateway.client
        waiting = pool.submit(ask, client, model="gpt-4o")
        streaming = pool.submit(ask, client, model="gpt-4o", stream=True)
        batch = start_batch(client, [line("a", question(model="gpt-4o"))])
        batch_when(client, batch, lambda now: now.in_progress_at and len(request_ids(queue)) == 2)
        queue.worker()
        [result] = lines_of(client, ended(client, batch).output_file_id)
        assert waiting.result().model == result["response"]["body"]["model"] == LLADA
        assert {chunk.model for chunk in streaming.result()} == {LLADA}
