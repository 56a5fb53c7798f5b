"""One test's queue, with its workers and a view of its keys."""

import subprocess
import sys
import uuid

from dfastllm.broker import wire
from dfastllm_producer import Client
from tests.support.commands import FORKABLE_OPTIONS, run_forked
from tests.support.waiting import until
from tests.support.workers import WorkerProcess

COMMAND = [sys.executable, "-m", "dfastllm"]
# No floor counts the producer's commands, and tracing doubles the time that they take to start.
UNMEASURED = ["env", "-u", "COVERAGE_PROCESS_START", *COMMAND]


def dfastllm(*arguments, **options):
    """Run the command to its end. No input may ever give a traceback."""
    if options.keys() <= FORKABLE_OPTIONS:
        done = run_forked([*map(str, arguments)], **options)
    else:
        options = {"capture_output": True, "text": True, "timeout": 200, **options}
        done = subprocess.run([*UNMEASURED, *map(str, arguments)], check=False, **options)
    assert "Traceback" not in str(done.stderr), done.stderr
    return done


class Queue:
    def __init__(self, server, url=None, name=None, **settings):
        self.server = server
        self.url = url or server.url
        self.name = name or f"test-{uuid.uuid4().hex[:8]}"
        self.prefix = f"dfastllm:{{{self.name}}}:"
        self.flags = ["--redis-url", self.url, "--queue", self.name]
        self.workers = []
        self._clients = []
        self.client = self.new_client(**settings)

    @property
    def redis(self):
        return self.server.redis  # under Sentinel, the primary of the moment

    def new_client(self, **settings):
        self._clients.append(Client(self.url, self.name, **settings))
        return self._clients[-1]

    def worker(self, *flags, wait=True, url=None, **faults):
        worker = WorkerProcess(url or self.url, self.name, *flags, **faults)
        self.workers.append(worker)
        if wait:
            until(lambda: worker.is_ready or not worker.process.is_alive())
            assert worker.is_ready, worker.log
        return worker

    def command(self, *arguments, **options):
        return dfastllm(*arguments, *self.flags, **options)

    def keys(self):
        found = self.redis.scan_iter(f"{self.prefix}*", count=5000)
        return {key.decode().removeprefix(self.prefix) for key in found}

    def events(self, request_id):
        return [fields for _, fields in self.redis.xrange(f"{self.prefix}reply:{request_id}")]

    def saved_steps(self, request_id):
        return len(
            wire.decode_progress(self.redis.get(f"{self.prefix}progress:{request_id}") or b"")
        )

    def leaks(self):
        """Keys that will never expire, other than the queue's own few, and entries left behind."""
        lasting = {key for key in self.keys() if self.redis.pttl(self.prefix + key) == -1}
        empty = {
            k for k in lasting if k.startswith("requests:") and not self.redis.xlen(self.prefix + k)
        }
        return lasting - empty - {"queue"}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for closable in (*self._clients, *self.workers):
            closable.close()
