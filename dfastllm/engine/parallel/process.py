"""A follower's process. It ties its life to the leader's before it imports torch."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import NoReturn

from dfastllm.engine.environment import child_environment
from dfastllm.errors import describe

# What a follower writes to its lifeline. Anything else there is why it is about to exit.
HEARTBEAT = b"\0"
_HEARTBEAT_SECONDS = 0.5
_PR_SET_PDEATHSIG = 1


def start_process(calls: socket.socket, lifeline: socket.socket) -> subprocess.Popen[bytes]:
    """Start a follower. On Linux, it dies with the thread that starts it."""
    # Not multiprocessing's, which would run the user's main module again.
    descriptors = calls.fileno(), lifeline.fileno()
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, *map(str, descriptors)],
        stdin=subprocess.DEVNULL,
        pass_fds=descriptors,
        env=child_environment() | {"HF_HUB_OFFLINE": "1"},  # it reads the files that we fetched
    )


def main(calls: int, lifeline: int) -> NoReturn:
    """Follow the leader at the other end of two sockets, for as long as it is there."""
    # A terminal or a job scheduler signals every process, and the leader still has to drain.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    if sys.platform == "linux":  # which reaches even a process that is frozen
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    threading.Thread(target=_beat, args=(lifeline,), daemon=True).start()
    from dfastllm.engine.parallel.follower import follow

    try:
        follow(Connection(calls))
    except Exception as error:
        with suppress(OSError):
            os.write(lifeline, describe(error).encode())
    os._exit(1)  # torch's teardown can wait for ranks that are gone


def _beat(lifeline: int) -> NoReturn:
    with suppress(OSError):
        while not wait([lifeline], _HEARTBEAT_SECONDS):  # the leader only ever closes it
            os.write(lifeline, HEARTBEAT)
    os._exit(0)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
