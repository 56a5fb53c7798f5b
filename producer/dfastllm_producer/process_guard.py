"""Runs a command until standard input gives a byte or closes, as it does however the parent dies.

Usage: python process_guard.py FOLDER COMMAND...; FOLDER, unless empty, is removed afterwards.
It is run by its path and imports nothing of dfastllm, so that it starts at once.
"""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

_GRACE_SECONDS = 3
_PR_SET_PDEATHSIG = 1


def _die_with_guard() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def _guard(folder: str, command: list[str]) -> int:
    child = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, process_group=0, preexec_fn=_die_with_guard
    )
    is_over = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: is_over.set())

    def watch(wait: Callable[[], object]) -> None:
        wait()
        is_over.set()

    for wait in (child.wait, lambda: os.read(0, 1)):
        threading.Thread(target=watch, args=(wait,), daemon=True).start()
    is_over.wait()
    child.terminate()
    with suppress(subprocess.TimeoutExpired):
        child.wait(_GRACE_SECONDS)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGKILL)  # the group is the child and whatever it started
    status = child.wait()
    if folder:
        shutil.rmtree(folder, ignore_errors=True)
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(_guard(sys.argv[1], sys.argv[2:]))
