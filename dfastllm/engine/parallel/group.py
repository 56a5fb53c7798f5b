"""The followers' processes and their heartbeats. If one dies or freezes, all are ended.

A follower starts here, and ties its life to the leader's before it imports torch.
"""

import ctypes
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.connection import wait as readable
from typing import Any, NoReturn

from dfastllm.errors import describe
from dfastllm.heartbeat import BEAT_SECONDS, HeartbeatWatcher

_SILENCE_SECONDS = 20.0
_TICK_SECONDS, _EXIT_SECONDS = 0.1, 1.0
# What a follower writes to its heartbeat socket. Anything else there is why it is about to exit.
_HEARTBEAT = b"\0"
_PR_SET_PDEATHSIG = 1


class GroupError(RuntimeError):
    """The ranks have ended."""


class _FollowerProcess:
    """One follower's process, and the leader's ends of its sockets."""

    def __init__(self, rank: int) -> None:
        self.rank, self.watcher, self._error_text = rank, HeartbeatWatcher(), b""
        (calls, their_calls), (self.heartbeats, theirs) = socket.socketpair(), socket.socketpair()
        for each in (calls, their_calls, self.heartbeats, theirs):
            each.setblocking(True)  # whatever default timeout the program has set
        self.calls = Connection(calls.detach())
        with their_calls, theirs:
            self.process = start_process(their_calls, theirs)

    def listen(self) -> str | None:
        """Read its heartbeats, and say how the process has ended if it has."""
        with suppress(OSError):
            if data := self.heartbeats.recv(4096):
                self.watcher.note_beat()
                self._error_text += data.replace(_HEARTBEAT, b"")
                return None
        if self._error_text:
            return f"rank {self.rank} failed ({self._error_text.decode(errors='replace')})"
        return f"rank {self.rank} died (status {self.reap()})"

    def reap(self) -> int:
        """Give the process a moment to exit, kill it, and return its status."""
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_EXIT_SECONDS)
        self.process.kill()
        return self.process.wait()


class Group:
    """Starts and watches ranks 1 and up.

    Attributes:
        ending: Gets the reason why the group has ended, before any rank is stopped.
        is_closed: Whether that was `close`.
        is_loading: While it is, a follower may be silent for longer.
        on_end: Called once the followers have been stopped.
    """

    def __init__(self, num_ranks: int) -> None:
        self.ending: Future[str] = Future()
        self.is_closed, self.is_loading = False, True
        self.on_end: Callable[[], None] = lambda: None
        self._num_ranks = num_ranks
        self._members: list[_FollowerProcess] = []
        self._lock, self._has_started = threading.RLock(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="dfastllm-ranks", daemon=True)

    @property
    def pids(self) -> list[int]:
        """The followers' processes, by rank."""
        return [member.process.pid for member in self._members]

    def start(self) -> None:
        """Start the processes."""
        self._thread.start()
        self._has_started.wait()
        self.check()

    def send(self, name: str, *arguments: Any, rank: int | None = None) -> None:
        """Call a method of every `Follower`, or of one. `receive` must follow."""
        message = pickle.dumps((name, arguments))
        for member in self._members if rank is None else [self._members[rank - 1]]:
            member.calls.send_bytes(message)

    def receive(self) -> list[Any]:
        """Wait for each follower's answer."""
        return [member.calls.recv() for member in self._members]

    def check(self) -> None:
        """Raise a `GroupError` if the group has ended."""
        if self.ending.done():
            raise GroupError(self.ending.result())

    def fail(self, error: BaseException) -> GroupError:
        """End the group because the leader is out of step with it, and return the cause."""
        wait([self.ending], _EXIT_SECONDS)  # a follower's death would explain it better
        self._end(f"rank 0 failed ({describe(error)})")
        return GroupError(self.ending.result())

    def close(self) -> None:
        """End the group, and wait until its processes are gone."""
        with self._lock:
            self.is_closed |= not self.ending.done()
            self._end("the model has been closed")
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()

    def _end(self, reason: str) -> None:
        with self._lock:
            if not self.ending.done():
                self.ending.set_result(reason)

    def _run(self) -> None:
        try:
            for rank in range(1, self._num_ranks):
                self._members.append(_FollowerProcess(rank))
            self._has_started.set()
            self._watch()
        except Exception as error:
            self._end(f"the ranks could not be run ({describe(error)})")
        self._has_started.set()
        for member in self._members:
            member.heartbeats.close()
            if not self.is_closed:
                member.process.kill()
        self.on_end()
        for member in self._members:
            member.reap()

    def _watch(self) -> None:
        while not self.ending.done():
            heard = readable([member.heartbeats for member in self._members], _TICK_SECONDS)
            for member in self._members:
                if member.heartbeats in heard and (reason := member.listen()):
                    self._end(reason)
                elif silent := member.watcher.overdue(_SILENCE_SECONDS, is_loading=self.is_loading):
                    self._end(f"rank {member.rank} has been silent for {silent:.1f} s")


def start_process(calls: socket.socket, heartbeats: socket.socket) -> subprocess.Popen[bytes]:
    """Start a follower. On Linux, it dies with the thread that starts it."""
    # Not multiprocessing's, which would run the user's main module again.
    descriptors = calls.fileno(), heartbeats.fileno()
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, *map(str, descriptors)],
        stdin=subprocess.DEVNULL,
        pass_fds=descriptors,
        env=child_environment() | {"HF_HUB_OFFLINE": "1"},  # it reads the files that we fetched
    )


def child_environment() -> dict[str, str]:
    """Return our environment with our `sys.path`, which a notebook or a script may add to."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}


def main(calls: int, heartbeats: int) -> NoReturn:
    """Follow the leader at the other end of two sockets, for as long as it is there."""
    # A terminal or a job scheduler signals every process, and the leader still has to drain.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    if sys.platform == "linux":  # which reaches even a process that is frozen
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    threading.Thread(target=_beat, args=(heartbeats,), daemon=True).start()
    from dfastllm.engine.parallel.rank import follow

    try:
        follow(Connection(calls))
    except Exception as error:
        with suppress(OSError):
            os.write(heartbeats, describe(error).encode())
    os._exit(1)  # torch's teardown can wait for ranks that are gone


def _beat(heartbeats: int) -> NoReturn:
    with suppress(OSError):
        while not readable([heartbeats], BEAT_SECONDS):  # the leader only ever closes it
            os.write(heartbeats, _HEARTBEAT)
    os._exit(0)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
