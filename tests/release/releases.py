"""This release and 0.1's real code, from the repository's history, behind one interface."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path

import openai

from tests.gateway.support import KEY, GatewayProcess
from tests.support.tiny import LLADA, is_trial
from tests.support.waiting import until

NO_HISTORY = "release 0.1 needs a checkout with its history, and redis-py 8.2"
_COMMANDS_OF_0_1 = {
    **{n: f"dfastllm_producer.commands.{n}" for n in ("compare", "dead", "generate", "run")},
    **dict.fromkeys(
        ("abort", "delete", "results", "retry", "submit"), "dfastllm_producer.commands.jobs"
    ),
    "status": "dfastllm_producer.commands.status",
    "gateway": "dfastllm_producer.gateway.command",
    "worker": "dfastllm_worker.command",
}


class ThisRelease:
    def call(self, program, queue, *arguments):
        """Run one of `programs.py`, and return its result as JSON would carry it."""
        return json.loads(json.dumps(program(queue.url, queue.name, *arguments)))

    def command(self, queue, *arguments, cwd=None):
        return queue.command(*arguments, cwd=cwd)

    def worker(self, queue, *flags, step_seconds=0, stalls_after=None):
        """After `stalls_after` passes, it keeps its leases and does nothing more."""
        return queue.worker(*flags, step_seconds=step_seconds, patch=partial(_stall, stalls_after))

    @contextmanager
    def gateway(self, queue):
        """Yield OpenAI's client, set up to call it."""
        with GatewayProcess(*queue.flags, "--api-key", KEY) as gateway:
            yield gateway.client


def _stall(stalls_after):
    from dfastllm.engine.runner.executor import Executor

    real_launch, passes = Executor.launch, count()

    def launch(self, batch):
        if not is_trial(batch) and next(passes) == stalls_after:
            threading.Event().wait()
        return real_launch(self, batch)

    Executor.launch = launch


class Release01:
    """See `ThisRelease`. `tree` holds its code."""

    def __init__(self, tree):
        # Its command finds the subcommands through entry points, and must not find today's.
        (metadata := tree / "dfastllm-0.1.0.dist-info").mkdir()
        (metadata / "METADATA").write_text(
            "Metadata-Version: 2.4\nName: dfastllm\nVersion: 0.1.0\n"
        )
        entries = (f"{name} = {module}:{name}\n" for name, module in _COMMANDS_OF_0_1.items())
        (metadata / "entry_points.txt").write_text("".join(["[dfastllm.commands]\n", *entries]))
        self._tree, self._numbers = tree, count()
        environment = {
            "PYTHONPATH": os.pathsep.join(map(str, (tree, tree / "producer", tree / "workers"))),
            "PYTHONSAFEPATH": "1",
            "COVERAGE_PROCESS_START": "",
        }
        self._launcher = subprocess.Popen(
            [sys.executable, Path(__file__).with_name("launcher.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | environment,
        )

    def call(self, program, queue, *arguments):
        task = {"program": program.__name__, "arguments": [queue.url, queue.name, *arguments]}
        process = self._start(task)
        assert process.wait() == 0, process.log
        return json.loads(process.output)

    def start(self, queue, *arguments, cwd=None, **faults):
        return self._start({"arguments": [*map(str, arguments), *queue.flags], **faults}, cwd)

    def command(self, queue, *arguments, cwd=None):
        process = self.start(queue, *arguments, cwd=cwd)
        status = process.wait()
        assert "Traceback" not in process.log, process.log
        return subprocess.CompletedProcess(arguments, status, process.output, process.log)

    def worker(self, queue, *flags, **faults):
        defaults = ["--model", LLADA, "--dtype", "float32", "--threads", 1]
        worker = self.start(queue, "worker", *defaults, *flags, **faults)
        queue.workers.append(worker)
        worker.wait_for("Ready")
        return worker

    @contextmanager
    def gateway(self, queue):
        gateway = self.start(queue, "gateway", "--port", 0, "--api-key", KEY)
        try:
            port = gateway.wait_for(r"Listening on \S+:(\d+)\n")[1]
            url = f"http://127.0.0.1:{port}/v1"
            with openai.OpenAI(base_url=url, api_key=KEY, max_retries=0, timeout=60) as client:
                yield client
        finally:
            gateway.send(signal.SIGTERM)
        assert (gateway.wait(), "Traceback" in gateway.log) == (0, False), gateway.log

    def ask(self, *call):
        print(json.dumps(call), file=self._launcher.stdin, flush=True)
        return json.loads(self._launcher.stdout.readline())

    def _start(self, task, cwd=None):
        outputs = [self._tree / f"{next(self._numbers)}.log" for _ in range(2)]
        for path in outputs:
            path.touch()
        process_id = self.ask("start", [*map(str, outputs)], str(cwd or Path.cwd()), task)
        return _Process(self, process_id, *outputs)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._launcher.communicate()


class _Process:
    def __init__(self, release, process_id, output, log):
        self._release, self._id, self._output, self._log = release, process_id, output, log

    @property
    def output(self):
        return self._output.read_text()

    @property
    def log(self):
        return self._log.read_text()

    def poll(self):
        return self._release.ask("poll", self._id)

    def wait(self):
        until(lambda: self.poll() is not None, timeout=120)
        return self.poll()

    def wait_for(self, pattern):
        until(lambda: re.search(pattern, self.log) or self.poll() is not None)
        found = re.search(pattern, self.log)
        assert found, self.log
        return found

    def send(self, number):
        if self.poll() is None:
            os.kill(self._id, number)

    def kill(self):
        self.send(signal.SIGKILL)
        self.wait()

    close = kill
