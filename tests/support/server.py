"""A real Redis or Valkey on loopback. DFASTLLM_TEST_SERVER names a binary to use."""

import os
import shutil
import subprocess
import tempfile
from contextlib import suppress

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from dfastllm_producer.local.processes import find_server
from tests.support.waiting import free_port, until

BINARY = os.environ.get("DFASTLLM_TEST_SERVER") or find_server()


class Server:
    def __init__(self, *options, config="", port=None, **login):
        self.port = port or free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.folder = tempfile.mkdtemp(prefix="dfastllm-test-")
        with open(f"{self.folder}/server.conf", "w") as file:  # noqa: PTH123
            file.write(config)
        self._options = [*options]
        self.redis = redis.Redis("127.0.0.1", self.port, retry=Retry(NoBackoff(), 1), **login)
        self.start()

    def start(self):
        basics = ["--port", str(self.port), "--bind", "127.0.0.1", "--dir", self.folder]
        self.process = subprocess.Popen(
            [BINARY, f"{self.folder}/server.conf", *self._options, *basics],
            stdout=subprocess.DEVNULL,
        )
        until(self._answers)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def restart(self):
        self.kill()
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self.redis.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _answers(self):
        assert self.process.poll() is None, "the server did not start"
        with suppress(redis.ConnectionError):
            return self.redis.ping()
        return False
