"""A real supervisor whose workers are forked, which saves each an import of torch.

The tests of `Client.local` and of a private worker's end start one that spawns them.
"""

import os
import signal
from contextlib import contextmanager, suppress
from functools import partial

import psutil

from tests.support.commands import fork_instead_of_spawning


@contextmanager
def supervisor_of(queue, devices, *flags, patch=None, **options):
    """Yield its `WorkerProcess`, and kill all that it has started afterwards."""
    fork = partial(_fork_workers, patch)
    supervisor = queue.worker("--devices", devices, *flags, wait=False, patch=fork, **options)
    try:
        yield supervisor
    finally:
        if supervisor.process.is_alive():
            # A fork holds both ends of its pipe, so it would not notice that it is an orphan.
            supervisor.send(signal.SIGSTOP)
            for each in psutil.Process(supervisor.process.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    each.kill()
            supervisor.send(signal.SIGCONT)
            supervisor.send(signal.SIGTERM)
            supervisor.wait()


def _fork_workers(patch):
    fork_instead_of_spawning()
    os.environ.pop("COVERAGE_PROCESS_START", None)  # it doubles a follower's import of torch
    if patch:
        patch()


def workers_of(supervisor):
    return psutil.Process(supervisor.process.pid).children()


def load_for_ever():
    from dfastllm.engine.core import EngineCore

    EngineCore.load = lambda _: signal.pause()
