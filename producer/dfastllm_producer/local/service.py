"""A private server with one worker, for a program to use."""

import os
import subprocess
import time
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from dfastllm.errors import BrokerError, ModelLoadError
from dfastllm.extras import require_worker
from dfastllm.settings import DFastLLMConfig, QueueSettings
from dfastllm_producer.client.session import Session
from dfastllm_producer.local.processes import own_worker, private_server

_POLL_SECONDS = 0.05
_INHERITED: list[ExitStack] = []  # a forked child must not stop them, even by collecting them


class LocalService:
    """Starts both. They end with `close`, when it is collected, or with this process.

    Attributes:
        queue: How to reach the server.
    """

    def __init__(self, model: str, settings: Mapping[str, Any]) -> None:
        engine = DFastLLMConfig.load(None, model=model, **settings)
        require_worker()
        self._owner = os.getpid()
        with ExitStack() as stack:
            url = stack.enter_context(private_server())
            self.queue = QueueSettings.model_construct(redis_url=url, reconnect_seconds=2)
            self._worker = stack.enter_context(own_worker(self.queue, engine, {}))
            self.close = weakref.finalize(self, _stop, stack.pop_all(), self._owner)
            self.close.atexit = False

    def wait_until(self, is_ready: Callable[[], object]) -> None:
        """Wait for the model to load."""
        while not is_ready():
            if self._worker.poll() is not None:
                raise ModelLoadError("the worker did not start: it says why on standard error")
            time.sleep(_POLL_SECONDS)

    def session(self) -> Session:
        """Return a new session, whose waits end if the worker has ended for good."""
        return _WatchingSession(self.queue, self._worker, self._owner)


class _WatchingSession(Session):
    def __init__(self, queue: QueueSettings, worker: subprocess.Popen[bytes], owner: int) -> None:
        super().__init__(queue)
        self._worker, self._owner = worker, owner

    async def note_workers(self, live_workers: int, *, is_one_loading: bool = False) -> None:
        # Only its parent can ask for a process's status.
        if os.getpid() == self._owner and (status := self._worker.poll()) is not None:
            raise BrokerError(f"the worker ended with status {status}; it may be out of memory")
        await super().note_workers(live_workers, is_one_loading=True)  # it is being restarted


def _stop(processes: ExitStack, owner: int) -> None:
    if os.getpid() == owner:
        processes.close()
    else:
        _INHERITED.append(processes)
