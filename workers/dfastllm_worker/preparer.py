"""Turns claims into requests, beside the engine and the event loop."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from itertools import groupby

from dfastllm.engine.core import EngineCore
from dfastllm_worker.attempt import Attempt


class Preparer:
    """A grammar can take seconds to compile, and nothing else may wait for that.

    So each priority has one thread for the requests that have a grammar, and one for the rest. A
    thread starts when it is first needed.

    Args:
        core: The engine.
        on_prepared: Called on those threads, with attempts that have a request or are over.
        on_crash: Called with what no single request can be failed for, such as a panic.
    """

    def __init__(
        self,
        core: EngineCore,
        on_prepared: Callable[[list[Attempt]], object],
        on_crash: Callable[[BaseException], object],
    ) -> None:
        self._core = core
        self._on_prepared = on_prepared
        self._on_crash = on_crash
        self._is_closed = False
        self._threads: dict[tuple[int, bool], ThreadPoolExecutor] = {}
        self._last_read: dict[int, Future[None]] = {}
        self._busy_since: dict[int, float] = {}

    @property
    def busy_seconds(self) -> float:
        """How long the slowest of the requests in hand has taken so far."""
        now = time.monotonic()
        return now - min(list(self._busy_since.values()), default=now)

    def submit(self, attempts: list[Attempt]) -> None:
        """Have attempts prepared."""
        by_priority = sorted(attempts, key=lambda attempt: attempt.claim.priority)
        for priority, alike in groupby(by_priority, key=lambda attempt: attempt.claim.priority):
            # Or a less urgent request could take the place for which a more urgent one was claimed.
            ahead = [done for other, done in self._last_read.items() if other < priority]
            if done := self._start(partial(self._read, ahead), list(alike), (priority, False)):
                self._last_read[priority] = done

    def close(self) -> None:
        """Start nothing more, and wait for nothing."""
        self._is_closed = True
        for thread in list(self._threads.values()):
            thread.shutdown(wait=False, cancel_futures=True)

    def _start(
        self, work: Callable[[list[Attempt]], None], attempts: list[Attempt], key: tuple[int, bool]
    ) -> Future[None] | None:
        if key not in self._threads:
            self._threads[key] = ThreadPoolExecutor(1, "dfastllm-prepare")
        if self._is_closed:
            return None
        done = self._threads[key].submit(work, attempts)
        done.add_done_callback(self._check)
        return done

    def _check(self, done: Future[None]) -> None:
        if not self._is_closed and (error := done.exception()):
            self._on_crash(error)

    def _read(self, ahead: list[Future[None]], attempts: list[Attempt]) -> None:
        for done in ahead:
            with suppress(CancelledError):
                done.exception()
        for attempt in attempts:
            with self._timed():
                attempt.read(can_chat=self._core.model.tokenizer.has_chat_template)
        plain: list[Attempt] = []
        # Those with the same grammar go together, so that they can start in the same step.
        for grammar, alike in groupby(attempts, key=lambda attempt: attempt.grammar):
            if grammar is None:
                plain += alike
            else:
                self._start(self._prepare, list(alike), (attempts[0].claim.priority, True))
        self._prepare(plain)

    def _prepare(self, attempts: list[Attempt]) -> None:
        for attempt in attempts:
            if not attempt.is_over:
                with self._timed():
                    attempt.prepare(self._core)
        if attempts:
            self._on_prepared(attempts)

    @contextmanager
    def _timed(self) -> Iterator[None]:
        self._busy_since[threading.get_ident()] = time.monotonic()
        try:
            yield
        finally:
            del self._busy_since[threading.get_ident()]
