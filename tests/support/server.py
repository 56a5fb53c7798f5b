"""A real Redis or Valkey on loopback. DFASTLLM_TEST_SERVER names a binary to use."""

import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from dfastllm_producer.local import find_server
from tests.support.waiting import free_port, until

BINARY = os.environ.get("DFASTLLM_TEST_SERVER") or find_server()


class Server:
    def __init__(self, *options, config="", port=None, **login):
        self.port = port or free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.folder = tempfile.mkdtemp(prefix="dfastllm-test-")
        self.config = Path(self.folder, "server.conf")
        self.config.write_text(config)
        self._options, self._log = [*options], Path(self.folder, "server.log")
        self.redis = redis.Redis("127.0.0.1", self.port, retry=Retry(NoBackoff(), 1), **login)
        self.start()

    def start(self):
        basics = ["--port", str(self.port), "--bind", "127.0.0.1", "--dir", self.folder]
        with self._log.open("w") as log:
            command = [BINARY, self.config, *self._options, *basics]
            self.process = subprocess.Popen(command, stdout=log)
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
        assert self.process.poll() is None, (self.process.returncode, self._log.read_text())
        with suppress(redis.ConnectionError):
            return self.redis.ping()
        return False


class SentinelGroup(ExitStack):
    """A primary with replicas and sentinels, all of which go by a faster clock than usual.

    Attributes:
        url: Names only the first sentinel. The last one leads a planned failover.
    """

    def __init__(self, *options, replicas=1, sentinels=1):
        super().__init__()
        with ExitStack() as stack:
            self.servers = {}
            for _ in range(1 + replicas):
                config = "repl-diskless-sync-delay 0\n"
                config += "".join(f"replicaof 127.0.0.1 {p}\n" for p in list(self.servers)[:1])
                server = stack.enter_context(Server(*options, config=config))
                self.servers[server.port] = server
            first, *others = self.servers
            for port in others:
                until(lambda port=port: _follows(self.servers[port], first))
            config = (
                f"sentinel monitor main 127.0.0.1 {first} {sentinels // 2 + 1}\n"
                "sentinel down-after-milliseconds main 1500\n"
                "sentinel failover-timeout main 3000\nrequirepass s3\n"
            )
            self.sentinels = [
                stack.enter_context(Server("--sentinel", config=config, password="s3"))
                for _ in range(sentinels)
            ]
            self._hurry()
            self.url = (
                f"redis+sentinel://127.0.0.1:{self.sentinels[0].port}/main?sentinel_password=s3"
            )
            self.wait_until_whole()
            self.push(stack.pop_all())

    def _hurry(self):
        periods = "INFO-PERIOD", 200, "PING-PERIOD", 300, "PUBLISH-PERIOD", 400
        for sentinel in self.sentinels:
            sentinel.redis.execute_command("SENTINEL", "DEBUG", *periods, "TILT-TRIGGER", 60_000)

    @property
    def primary(self):
        return self.servers[self._view(self.sentinels[-1])["port"]]

    @property
    def num_failovers(self):
        return self._view(self.sentinels[-1])["config-epoch"]

    @property
    def redis(self):
        return self.primary.redis

    def fail_over(self):
        """Run `SENTINEL FAILOVER`, and return when the new primary is known."""
        old = self.primary

        def has_moved():
            if self.primary is not old:
                return True
            with suppress(redis.ResponseError):  # one is in progress, or no replica is fit yet
                self.sentinels[-1].redis.execute_command("SENTINEL", "FAILOVER", "main")
            until(lambda: "failover-state" not in self._view(self.sentinels[-1]))
            return False

        until(has_moved)

    def crash(self):
        """Kill the primary, and return it when another has taken over."""
        old = self.primary
        old.kill()
        until(lambda: self.primary is not old)
        return old

    def wait_until_whole(self):
        until(lambda: all(map(self._sees_all, self.sentinels)))

    def _view(self, sentinel):
        return sentinel.redis.sentinel_master("main")

    def _sees_all(self, sentinel):
        view, replicas = self._view(sentinel), sentinel.redis.sentinel_slaves("main")
        fit = [r for r in replicas if r["flags"] == "slave" and r["master-link-status"] == "ok"]
        return (
            view["flags"] == "master"
            and len(fit) == len(self.servers) - 1
            and view["num-other-sentinels"] == len(self.sentinels) - 1
            and all(_follows(self.servers[r["port"]], view["port"]) for r in fit)
        )


def _follows(replica, port):
    info = replica.redis.info()
    is_saving = info["aof_rewrite_in_progress"] or info["aof_rewrite_scheduled"]
    is_linked = (info.get("master_port"), info.get("master_link_status")) == (port, "up")
    return is_linked and not is_saving
