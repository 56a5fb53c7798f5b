"""Real `dfastllm gateway` processes, and what the tests say to them."""

import http.client
import json
import os
import re
import tempfile
from contextlib import closing
from pathlib import Path

import openai
import psutil
import pytest
import typesafe_sdk

from tests.gateway.forked import run_gateway
from tests.support.commands import Forked
from tests.support.scraping import scrape
from tests.support.tiny import LLADA, chat
from tests.support.waiting import until

KEY, OTHER_KEY = "sk-first-secret", "sk-second-secret"
CHAT, TEXT, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
DECISIONS, SYSTEMONE = "/v1/decisions", "/v1/systemone"
ADD = {
    "name": "add",
    "description": "Add two numbers.",
    "parameters": {
        "type": "object",
        "properties": {"a": {"enum": [1, 3]}, "b": {"enum": [2, 4]}},
        "required": ["a", "b"],
        "additionalProperties": False,
    },
}
CHAT_TOOLS, FLAT_TOOLS = [{"type": "function", "function": ADD}], [{"type": "function", **ADD}]


class GatewayProcess:
    """`constants` sets what has no flag, by its dotted path below `dfastllm_producer`."""

    def __init__(self, *flags, environment=None, constants=None):
        assert "PYTHONPATH" not in (environment or {}), "a fork runs this checkout's code"
        self._log = tempfile.NamedTemporaryFile(prefix="dfastllm-test-")  # noqa: SIM115
        arguments = ["gateway", "--port", "0", *map(str, flags)]
        environment = os.environ | (environment or {})
        self.process = Forked(run_gateway, arguments, self._log.name, environment, constants or {})
        self._clients = {}

    @property
    def log(self):
        return Path(self._log.name).read_text()

    @property
    def port(self):
        def listening():
            assert self.process.poll() is None, self.log
            return re.search(r"Listening on \S+:(\d+)\n", self.log)

        return int(until(listening)[1])

    @property
    def client(self):
        return self.client_with(KEY)

    def client_with(self, key):
        """Strict, so that every reply is checked against openai's types."""
        if key not in self._clients:
            self._clients[key] = openai.OpenAI(
                base_url=f"http://127.0.0.1:{self.port}/v1",
                api_key=key,
                max_retries=0,
                timeout=60,
                _strict_response_validation=True,
            )
        return self._clients[key]

    def send(self, method, path, body=None, **headers):
        """Send a request that the official client would not, and return the open connection."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        body = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method, path, body, {"Authorization": f"Bearer {KEY}", **headers})
        return connection

    def fetch(self, *request, **headers):
        with closing(self.send(*request, **headers)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def refusal(self, *request, **headers):
        status, body = self.fetch(*request, **headers)
        return status, json.loads(body)["error"]["message"]

    def memory(self):
        """Return its own bytes. A fork maps the libraries' pages only as it first runs them."""
        info = psutil.Process(self.process.pid).memory_info()
        return info.rss - getattr(info, "shared", 0)

    def count(self, route, status):
        return scrape(self.port).get(("dfastllm_gateway_requests_total", route, str(status)), 0)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for client in self._clients.values():
            client.close()
        if self.process.poll() is None:
            assert self.port  # until it listens, SIGTERM simply kills it
            self.process.terminate()
            assert self.process.wait(30) == 0, self.log
        log = self.log
        self._log.close()
        assert "Traceback" not in log, log
        assert KEY not in log


def typesafe(gateway, key=KEY):
    url = f"http://127.0.0.1:{gateway.port}"
    return typesafe_sdk.TypeSafeClient(base_url=url, api_key=key, timeout=60, compression="zstd")


def question(text="sort 312", **fields):
    return {"model": LLADA, "messages": chat(text), "temperature": 0, "max_tokens": 16, **fields}


def ask(client, text="sort 312", **fields):
    return client.chat.completions.create(**question(text, **fields))


def talk(scripted, messages=None, **fields):
    create = scripted.client.chat.completions.create
    return create(model="scripted", messages=messages or chat("hi"), **fields)


def slowly(tokens=48):
    """Our fields for one pass a token, so that there is time to interfere."""
    return {"mode": "standard", "block_length": 8, "ignore_eos": True, "max_tokens": tokens}


def text_of(chunks):
    return "".join(choice.delta.content for chunk in chunks for choice in chunk.choices)


def refused(kind, call, *arguments, **fields):
    with pytest.raises(kind) as caught:
        call(*arguments, **fields)
    return caught.value


def line(name, body=None, **fields):
    return {"custom_id": name, "method": "POST", "url": CHAT, "body": body or question(), **fields}


def upload(client, lines, name="in.jsonl", **fields):
    data = lines if isinstance(lines, bytes) else "\n".join(map(json.dumps, lines)).encode()
    return client.files.create(file=(name, data), **{"purpose": "batch", **fields})


def start_batch(client, lines, **fields):
    fields = {"endpoint": CHAT, "completion_window": "24h", **fields}
    return client.batches.create(input_file_id=upload(client, lines).id, **fields)


def batch_when(client, batch, condition):
    return until(lambda: condition(now := client.batches.retrieve(batch.id)) and now)


def ended(client, batch):
    endings = ("completed", "failed", "expired", "cancelled")
    return batch_when(client, batch, lambda now: now.status in endings)


def lines_of(client, file_id):
    return [json.loads(each) for each in client.files.content(file_id).text.splitlines()]


def request_ids(queue):
    return {key.removeprefix("request:") for key in queue.keys() if key.startswith("request:")}


def ending_of(queue, request_id):
    """Wait for a request's terminal event, and return its type."""
    until(lambda: queue.redis.hexists(f"{queue.prefix}request:{request_id}", "terminal"))
    return queue.events(request_id)[-1][b"type"].decode()
