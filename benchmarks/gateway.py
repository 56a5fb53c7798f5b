"""What a gateway costs: `python -m benchmarks.gateway`. The model is the tiny LLaDA."""

import asyncio
import http.client
import json
import resource
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import click
import openai
import psutil

from benchmarks.support import TINY_LLADA, paired, print_machine, print_table, served, tiny_tasks
from dfastllm import SamplingParams
from dfastllm_producer import AsyncClient
from dfastllm_producer.local import guarded, local_worker, private_server
from dfastllm_producer.openai.schemas import CHAT_URL

Rows = Iterator[tuple[str, str, str]]

HOST, KEY, OTHER_KEY = "127.0.0.1", "sk-benchmark", "sk-other"
WORKER = {"model": TINY_LLADA, "dtype": "float32", "threads": 1}
LAST_EVENT = b"data: [DONE]"


class Gateway(NamedTuple):
    """A running `dfastllm gateway`."""

    port: int
    process: psutil.Process

    def open_calls(self) -> int:
        """Return how many calls it holds, besides this one."""
        with closing(http.client.HTTPConnection(HOST, self.port)) as connection:
            connection.request("GET", "/metrics")
            page = connection.getresponse().read().decode()
        return round(float(page.partition("\ndfastllm_gateway_open_requests ")[2].split()[0])) - 1


@contextmanager
def running_gateway(url: str) -> Iterator[Gateway]:
    """Run a gateway that asks for a key, and yield it once it listens."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--redis-url", url, "--port", str(port), "--api-key", KEY, "--api-key", OTHER_KEY]
    flags += ["--log-level", "error"]
    with guarded([sys.executable, "-m", "dfastllm", "gateway", *flags]) as guard:
        while guard.poll() is None:
            with suppress(ConnectionError), socket.create_connection((HOST, port)):
                break
            time.sleep(0.05)
        [process] = psutil.Process(guard.pid).children()
        yield Gateway(port, process)


def chat_body(task: dict[str, Any], **fields: Any) -> str:
    """Return a chat request for a task."""
    return json.dumps({"model": TINY_LLADA, "messages": task["messages"], **fields})


def when_idle(rounds: int) -> Rows:
    """One request at a time, to its end: over a kept HTTP connection, and by `AsyncClient`."""
    task, fields = tiny_tasks()[0], {"temperature": 0, "max_tokens": 16}
    params = SamplingParams(**fields)
    with (
        served(**WORKER) as url,
        running_gateway(url) as gateway,
        closing(http.client.HTTPConnection(HOST, gateway.port)) as connection,
        asyncio.Runner() as runner,
    ):
        client = AsyncClient(url)

        async def direct(stream: bool) -> None:
            handle = await client.submit(task["messages"], params, stream=stream)
            if stream:
                _ = [chunk async for chunk in handle.stream()]
            else:
                await handle.result()

        def relayed(stream: bool) -> None:
            body = chat_body(task, **fields, stream=stream)
            connection.request("POST", CHAT_URL, body, {"Authorization": f"Bearer {KEY}"})
            answer = connection.getresponse().read()
            if (LAST_EVENT if stream else task["answer"].encode()) not in answer:
                raise click.ClickException(f"the gateway answered {answer!r}")

        relayed(stream=False)  # waits for the worker to load
        for stream, name in ((False, "a whole answer"), (True, "a stream")):
            without, through = paired(
                rounds, partial(lambda s: runner.run(direct(s)), stream), partial(relayed, stream)
            )
            details = f"{without * 1000:.1f} ms by AsyncClient, {through * 1000:.1f} ms by HTTP"
            yield f"Added to {name}, median", f"{(through - without) * 1000:+.1f} ms", details
        runner.run(client.close())


@dataclass
class Crowd:
    """Many callers. A stream counts as open from its status line to its end."""

    gateway: Gateway
    num_open: int = 0
    most_open: int = 0
    num_events: int = 0
    most_bytes: int = 0

    async def call(self, body: str) -> bool:
        """Read one stream, and return whether it was whole. A bare socket keeps this side cheap."""
        reader, writer = await asyncio.open_connection(HOST, self.gateway.port)
        with closing(writer):
            writer.write(
                f"POST {CHAT_URL} HTTP/1.1\r\nHost: {HOST}\r\nAuthorization: Bearer {KEY}\r\n"
                f"Connection: close\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
            )
            if b" 200 " not in await reader.readline():
                return False
            self.num_open += 1
            self.most_open = max(self.most_open, self.num_open)
            events = await reader.read()
            self.num_open -= 1
        self.num_events += events.count(b"data: ")
        return LAST_EVENT in events

    async def watch_memory(self) -> None:
        """Note the gateway's largest resident size, until cancelled."""
        while True:
            self.most_bytes = max(self.most_bytes, self.gateway.process.memory_info().rss)
            await asyncio.sleep(0.02)


async def _stream_together(crowd: Crowd, url: str, count: int) -> list[bool | BaseException]:
    tasks = tiny_tasks()
    fields = {"temperature": 0, "max_tokens": 16, "steps": 16, "ignore_eos": True, "cache": "dual"}
    bodies = [chat_body(tasks[n % len(tasks)], **fields, stream=True) for n in range(count)]
    watcher = asyncio.create_task(crowd.watch_memory())
    calls = asyncio.gather(*map(crowd.call, bodies), return_exceptions=True)
    # The worker starts last, with room for all, so that no stream ends before the last opens.
    while not calls.done() and await asyncio.to_thread(crowd.gateway.open_calls) < count:
        await asyncio.wait([calls], timeout=0.2)
    room = {"max_batch_size": count, "max_tokens_per_batch": 2**20, "max_tokens_per_pass": 2**20}
    with local_worker({**WORKER, **room, "redis_url": url, "log_level": "warning"}):
        outcomes = await calls
    watcher.cancel()
    return outcomes


def many_streams(count: int) -> Rows:
    """Streams of 16 steps, which one worker runs as one batch."""
    with private_server() as url, running_gateway(url) as gateway:
        crowd, idle_bytes = Crowd(gateway), gateway.process.memory_info().rss
        outcomes = asyncio.run(_stream_together(crowd, url, count))
    errors = sum(outcome is not True for outcome in outcomes)
    yield "Streams open at once", f"{crowd.most_open:,}", f"of {count:,}"
    yield "Streams with an error", f"{errors:,}", f"{crowd.num_events:,} events in all"
    yield "Most memory", f"{crowd.most_bytes / 1e6:.0f} MB", f"{idle_bytes / 1e6:.0f} MB when idle"


def beside_costly_batches() -> Rows:
    """How long one key's batch takes to be queued, while another key's four are being read."""
    request = {"custom_id": "a", "method": "POST", "url": CHAT_URL, "body": {"model": "m"}}
    files = {
        "one line": b"{}",
        "5 MB of blank lines": b"\n" * 5_000_000,
        "5 MB of lines of NULs": b"\0\n" * 2_500_000,
        "lines of a million lists": (b'{"a":[' + b"[]," * 10**6 + b"1]}\n") * 3,
    }

    def start(client: openai.OpenAI, data: bytes, count: int) -> list[str]:
        file = client.files.create(file=("in.jsonl", data), purpose="batch")
        fields: dict[str, Any] = {"endpoint": CHAT_URL, "completion_window": "1h"}
        return [client.batches.create(input_file_id=file.id, **fields).id for _ in range(count)]

    def seconds_until_read(client: openai.OpenAI, batch_ids: list[str], since: float) -> float:
        for batch_id in batch_ids:
            while client.batches.retrieve(batch_id).status == "validating":
                time.sleep(0.01)
        return time.perf_counter() - since

    with private_server() as url, running_gateway(url) as gateway:
        base_url = f"http://{HOST}:{gateway.port}/v1"
        hog, other = (openai.OpenAI(base_url=base_url, api_key=key) for key in (KEY, OTHER_KEY))
        for name, data in files.items():
            costly, started = start(hog, data, 4), time.perf_counter()
            time.sleep(0.1)  # so that they are being parsed
            since = time.perf_counter()
            own = seconds_until_read(other, start(other, json.dumps(request).encode(), 1), since)
            details = f"those took {seconds_until_read(hog, costly, started):.2f} s"
            yield f"A batch queued beside four of {name}", f"{own:.2f} s", details


@click.command()
@click.option("--streams", default=2000, type=click.IntRange(1, 4096))
@click.option("--rounds", default=500, type=click.IntRange(1))
def main(streams: int, rounds: int) -> None:
    """Measure one gateway: the time that it adds, its memory, and what one key costs another."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, streams + 256), hard))
    print_machine()
    cases = (when_idle(rounds), many_streams(streams), beside_costly_batches())
    rows = (row for case in cases for row in case)
    print_table(["Measure", "Result", "Details"], rows)


if __name__ == "__main__":
    main()
