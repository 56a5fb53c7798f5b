"""Real `dfastllm worker` processes. They fork from one that has imported torch, to start fast."""

import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from dfastllm import SamplingParams
from dfastllm.api.defaults import STORED_DEFAULTS
from tests.support.commands import Forked
from tests.support.tiny import LLADA, is_trial

POISON = "copy 666"


class WorkerProcess:
    """`step_seconds` slows every pass. `poison` is what a pass with the POISON prompt does."""

    def __init__(self, url, queue, *flags, step_seconds=0, poison=None, patch=None):
        usual = {"--model": LLADA, "--dtype": "float32", "--threads": "1"}
        defaults = [word for pair in usual.items() if pair[0] not in flags for word in pair]
        arguments = ["worker", "--redis-url", url, "--queue", queue, *defaults, *map(str, flags)]
        descriptor, self._log = tempfile.mkstemp(prefix="dfastllm-test-")
        os.close(descriptor)
        self.process = Forked(_main, arguments, self._log, step_seconds, poison, patch)

    @property
    def log(self):
        return Path(self._log).read_text()

    @property
    def is_ready(self):
        return "Ready" in self.log

    def send(self, number):
        self.process.send_signal(number)

    def wait(self, timeout=60):
        return self.process.wait(timeout)

    def kill(self):
        self.process.kill()
        self.process.join()

    def close(self):
        if "COVERAGE_PROCESS_START" in os.environ and self.process.is_alive():
            self.send(signal.SIGUSR1)  # SIGKILL would lose what it has covered
            self.process.join(1)
        self.kill()
        Path(self._log).unlink(missing_ok=True)


def _main(arguments, log, step_seconds, poison, patch):
    from dfastllm.cli.root import main
    from dfastllm.engine.runner.executor import Executor

    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), 2)
    signal.signal(signal.SIGUSR1, lambda *_: os._exit(0))
    # The tiny models' tokens are ASCII's characters, from the space on.
    real_launch, poisoned = Executor.launch, bytes(ord(letter) - 32 for letter in POISON)

    def launch(self, batch):
        if not is_trial(batch):
            time.sleep(step_seconds)
        if poison and poisoned in batch.token_ids.astype("uint8").tobytes():
            _suffer(poison)
        return real_launch(self, batch)

    Executor.launch = launch
    if patch:
        patch()
    sys.argv = ["dfastllm", *arguments]
    main()


def _suffer(poison):
    if poison == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if poison == "hang":
        time.sleep(3600)
    raise RuntimeError("a poisoned pass")


def beat_often():
    """A `patch` for a worker on which runs resume, since each first waits for a heartbeat."""
    from dfastllm_worker import sync_policy

    sync_policy._SHORTEST_BEAT_SECONDS = 0.1


def lack_min_p():
    """A `patch` that makes a worker like one of a release from before that field."""
    del SamplingParams.model_fields["min_p"], STORED_DEFAULTS["min_p"]
    SamplingParams.model_rebuild(force=True)
    SamplingParams.min_p = 0.0
