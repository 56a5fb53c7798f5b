"""The thread that steps the engine, and the commands through which other threads reach it."""

import atexit
import logging
import threading
import time
from collections.abc import Callable, Iterable

from dfastllm.engine.core import EngineCore
from dfastllm.engine.request import Request, Update

logger = logging.getLogger(__name__)

_EXIT_WAIT_SECONDS = 10


class EngineLoop:
    """Steps while there is work. Requests join and leave between any two steps.

    Args:
        core: The engine, which from now on belongs to this thread.
        max_wait_seconds: How long to wait, when idle, for a batch to fill.
        on_updates: Called on the loop's thread with each step's updates. It must not block.
        on_crash: Called once if the loop cannot go on.
    """

    def __init__(
        self,
        core: EngineCore,
        max_wait_seconds: float,
        on_updates: Callable[[list[Update]], object],
        on_crash: Callable[[Exception], object],
    ) -> None:
        self._core = core
        self._max_wait_seconds = max_wait_seconds
        self._on_updates = on_updates
        self._on_crash = on_crash
        self._condition = threading.Condition()
        self._arrivals: list[Request] = []
        self._aborts: list[Request] = []
        self._evictions: list[Request] = []
        self._stopping = False
        self._step_started_at: float | None = None
        self.last_step_seconds = 0.0
        self._thread = threading.Thread(target=self._run, name="dfastllm-engine", daemon=True)
        self._thread.start()
        # A daemon thread that is inside torch when the interpreter ends can abort the process.
        atexit.register(self._stop_at_exit)

    @property
    def step_age_seconds(self) -> float:
        """How long the current step has run; 0 between steps."""
        started_at = self._step_started_at
        return 0.0 if started_at is None else time.monotonic() - started_at

    def submit(self, requests: Iterable[Request]) -> None:
        """Add requests before the next step."""
        with self._condition:
            self._arrivals.extend(requests)
            self._condition.notify()

    def abort(self, request: Request) -> None:
        """End a request before the next step, unless it has ended."""
        with self._condition:
            self._aborts.append(request)
            self._condition.notify()

    def evict(self, request: Request) -> None:
        """Give a request back before the next step, unless it has ended."""
        with self._condition:
            self._evictions.append(request)
            self._condition.notify()

    def stop(self, timeout: float | None = None) -> None:
        """Stop after the current step. Aborts are still answered; other requests are dropped."""
        with self._condition:
            self._stopping = True
            self._condition.notify()
        self._thread.join(timeout)
        if not self._thread.is_alive():
            atexit.unregister(self._stop_at_exit)

    def _stop_at_exit(self) -> None:
        self.stop(_EXIT_WAIT_SECONDS)

    def _run(self) -> None:
        try:
            while self._wait_for_work():
                self._step_started_at = time.monotonic()
                updates = self._core.step(self._on_updates)
                self.last_step_seconds, self._step_started_at = self.step_age_seconds, None
                if updates:
                    self._on_updates(updates)
        except Exception as error:
            logger.debug("The engine stopped", exc_info=True)
            self._on_crash(error)

    def _wait_for_work(self) -> bool:
        core = self._core
        was_idle, fill_deadline = not core.has_work, None
        while True:
            stopping = self._apply_commands()
            timeout = None
            if stopping:
                return False
            if core.has_work:
                fill_deadline = fill_deadline or time.monotonic() + self._max_wait_seconds
                timeout = fill_deadline - time.monotonic()
                if not was_idle or timeout <= 0 or core.scheduler.has_full_batch:
                    return True
            else:
                was_idle, fill_deadline = True, None
            with self._condition:
                self._condition.wait_for(
                    lambda: self._arrivals or self._aborts or self._evictions or self._stopping,
                    timeout,
                )

    def _apply_commands(self) -> bool:
        with self._condition:
            arrivals, aborts, evictions = self._arrivals, self._aborts, self._evictions
            self._arrivals, self._aborts, self._evictions, stopping = [], [], [], self._stopping
        for request in arrivals:
            self._core.add(request)
        updates = self._core.abort(aborts) if aborts else []
        updates += self._core.evict(evictions) if evictions else []
        if updates:
            self._on_updates(updates)
        return stopping
