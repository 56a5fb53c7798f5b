"""The real command, in a process that is forked with its imports done, which saves a second."""

import gc
import multiprocessing
import os
import posix
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        "dfastllm_worker.worker",
        "dfastllm_worker.process",
        "transformers.models.llama.modeling_llama",
        "pytest",  # which a fork imports with the test module that holds its `patch`
        "dfastllm_worker.supervisor",
        "dfastllm_producer.gateway.server",
        "tests.support.preloaded",
    ]
)
FORKABLE_OPTIONS = {"cwd", "env", "timeout"}


class Forked(CONTEXT.Process):
    """Calls a function at once, and has the methods of `subprocess.Popen` that the tests use."""

    def __init__(self, function, *arguments, daemon=True):
        super().__init__(target=function, args=arguments, daemon=daemon)
        self.start()

    def run(self):
        gc.freeze()  # or the first full collection walks, and so copies, all of torch's objects
        super().run()

    @property
    def returncode(self):
        return self.exitcode

    def poll(self):
        return self.exitcode

    def wait(self, timeout=60):
        self.join(timeout)
        return self.exitcode

    def send_signal(self, number):
        os.kill(self.pid, number)


class RunningCommand(Forked):
    """Like `Popen` with `stderr=PIPE` and `text=True`."""

    def __init__(self, arguments, env=None):
        environment = dict(os.environ if env is None else env)
        ours, its = socket.socketpair()
        with ours, its:
            super().__init__(_main, arguments, [os.devnull, its], Path.cwd(), environment)
            self.stderr = ours.makefile()

    def communicate(self):
        said = self.stderr.read()
        self.join()
        return None, said

    def __enter__(self):
        return self

    def __exit__(self, error, *_):
        if error:
            self.kill()
        self.communicate()
        self.stderr.close()


def run_forked(arguments, *, cwd=None, env=None, timeout=200):
    """Like `subprocess.run`, with both outputs captured as text."""
    with tempfile.TemporaryDirectory(prefix="dfastllm-test-") as folder:
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        setting = cwd or Path.cwd(), dict(os.environ if env is None else env)
        process = Forked(_main, arguments, outputs, *setting, daemon=False)
        try:
            process.join(timeout)
            if process.exitcode is None:
                raise subprocess.TimeoutExpired(arguments, timeout)
        finally:
            process.kill()
            process.join()
        texts = (path.read_text() for path in outputs)
        return subprocess.CompletedProcess(arguments, process.exitcode, *texts)


@contextmanager
def fork_to_call():
    """Yield a function that calls others in one fork, which has torch imported already."""
    with ProcessPoolExecutor(1, CONTEXT, _set_up, (Path.cwd(), dict(os.environ))) as pool:
        yield lambda *call: pool.submit(*call).result()


def _set_up(cwd, environment):
    from dfastllm_producer import local

    gc.freeze()
    # No floor counts the commands, and tracing would slow them and what they start.
    sys.settrace(None)
    threading.settrace(None)
    os.environ.clear()
    os.environ.update({n: v for n, v in environment.items() if not n.startswith("COVERAGE_")})
    os.chdir(cwd)
    local.guarded = partial(_guarded_unless_a_worker, local.guarded)


def _guarded_unless_a_worker(guarded, command, folder="", environment=None):
    """A command's own worker is forked too. The tests of how it ends start the real command."""
    if command[-1] == "worker":
        return _own_worker(environment)
    return guarded(command, folder, environment)


@contextmanager
def _own_worker(environment):
    if not (pid := os.fork()):
        fork_instead_of_spawning()
        _main(["worker"], [os.devnull], Path.cwd(), environment)
    worker = _Child(pid)
    try:
        yield worker
    finally:
        if worker.poll() is None:
            os.kill(pid, signal.SIGTERM)
            os.waitpid(pid, 0)


@dataclass
class _Child:
    pid: int
    returncode: int | None = None

    def poll(self):
        if self.returncode is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self.returncode = os.waitstatus_to_exitcode(ended[1])
        return self.returncode


def fork_instead_of_spawning():
    multiprocessing.current_process().daemon = False
    fork = multiprocessing.get_context("fork")
    multiprocessing.get_context = lambda _: fork


def _main(arguments, outputs, cwd, environment):
    from dfastllm.cli.root import main

    _set_up(cwd, environment)
    for descriptor, output in enumerate(outputs, start=1):
        if isinstance(output, socket.socket):
            os.dup2(output.fileno(), descriptor)
        else:
            os.dup2(os.open(output, os.O_WRONLY | os.O_CREAT), descriptor)
    sys.argv, status = ["dfastllm", *arguments], 1
    try:
        main()
    except SystemExit as ending:
        status = int(ending.code or 0)
    except BaseException:
        traceback.print_exc()
    sys.stdout.flush()
    sys.stderr.flush()
    posix._exit(status)
