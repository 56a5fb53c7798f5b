"""Rows for the tiny models, and files of them."""

import asyncio
import json

from dfastllm.broker import jobs
from dfastllm.broker.redis.connection import Connection
from dfastllm.settings import QueueSettings
from tests.support.commands import RunningCommand
from tests.support.tiny import chat

SHORT = ("--max-tokens", 8)


def write_rows(path, rows):
    path.write_text(
        "".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows)
    )
    return path


def copies(numbers, **fields):
    return [{"messages": chat(f"copy {n}"), **fields} for n in numbers]


def distinct(count, prompt="a"):
    """Rows that are alike, but each a request of its own."""
    return [{"prompt": prompt, "seed": n} for n in range(count)]


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def count_lines(path):
    return path.read_text().count("\n") if path.exists() else 0


def start(*arguments):
    return RunningCommand([*map(str, arguments)])


def add_rows(queue, header, rows):
    """Begin an upload, and leave it unfinished."""

    async def add():
        connection = Connection(QueueSettings(redis_url=queue.url, queue=queue.name))
        await jobs.add_rows(connection, header, rows)
        await connection.close()

    asyncio.run(add())
