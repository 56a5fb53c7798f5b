"""What a server spends: CPU time, memory, and the length of its calls."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import redis

from dfastllm.broker.keys import Keys
from dfastllm_producer.local import private_server

LOGGED_MS = 8


class RedisMeter:
    """Reads a server's own accounts."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._redis: Any = redis.Redis.from_url(url)
        self._redis.config_set("slowlog-log-slower-than", LOGGED_MS * 1000)
        self._redis.config_set("slowlog-max-len", 200_000)

    def version(self) -> str:
        """Return its name and version."""
        info = self._redis.info("server")
        name = "valkey" if "valkey_version" in info else "redis"
        return f"{name}-server {info[f'{name}_version']}"

    def cpu_seconds(self) -> float:
        """Return its main thread's CPU time so far, user and system; or else the process's."""
        info = self._redis.info("cpu")
        whose = "_main_thread" if "used_cpu_user_main_thread" in info else ""
        return float(info[f"used_cpu_user{whose}"] + info[f"used_cpu_sys{whose}"])

    def script_calls(self) -> int:
        """Return how many scripts it has run."""
        return int(self._redis.info("commandstats").get("cmdstat_evalsha", {}).get("calls", 0))

    def live_workers(self) -> int:
        """Return how many workers the default queue has."""
        return int(self._redis.zcard(f"{Keys('default').prefix}workers"))

    def data_bytes(self) -> int:
        """Return the memory in use, less the buffers that come and go."""
        info = self._redis.info("memory")
        return int(info["used_memory"] - info["mem_aof_buffer"] - info["mem_clients_normal"])

    def slow_calls_ms(self) -> list[float]:
        """Return the wall time of each call over `LOGGED_MS` since the last look, in order."""
        entries = self._redis.slowlog_get(-1)
        self._redis.slowlog_reset()
        calls = (entry for entry in entries if entry["command"].startswith(b"EVALSHA"))
        return sorted(entry["duration"] / 1000 for entry in calls)


@contextmanager
def metered_server() -> Iterator[RedisMeter]:
    """Run the private server: a Unix socket, and an append-only file."""
    with private_server() as url:
        yield RedisMeter(url)
