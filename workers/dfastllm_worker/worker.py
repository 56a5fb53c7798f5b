"""The worker loop. The engine steps on its own thread, and this one talks to Redis."""

import asyncio
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from dfastllm.broker.leases import Claim, Leases
from dfastllm.broker.notifier import Notifier
from dfastllm.broker.stats import WorkerInfo, queue_stats
from dfastllm.engine.core import EngineCore
from dfastllm.engine.loop import EngineLoop
from dfastllm.engine.request import Request, Update
from dfastllm.errors import GenerationError, describe
from dfastllm.settings import DFastLLMConfig, WorkerSettings
from dfastllm_worker.attempt import Attempt
from dfastllm_worker.capacity import Capacity
from dfastllm_worker.metrics import Metrics
from dfastllm_worker.outbox import Outbox

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1  # finds lapsed leases, and entries added without a notification
_ABORT_POLL_SECONDS = 0.02
_DISPLACING_PAUSE_SECONDS = 0.025
_HAND_BACK_SECONDS = 10.0


class Worker:
    """Serves one queue with one engine."""

    def __init__(
        self,
        core: EngineCore,
        leases: Leases,
        metrics: Metrics,
        config: DFastLLMConfig,
        settings: WorkerSettings,
    ) -> None:
        self._core = core
        self._leases = leases
        self._metrics = metrics
        self._settings = settings
        self._capacity = Capacity(core.scheduler, most_urgent=leases.priorities[0])
        self._outbox = Outbox(leases, self._forget)
        self._notifier = Notifier(leases.connection, _POLL_SECONDS)
        self._leased: set[Attempt] = set()
        self._in_engine: dict[Request, Attempt] = {}
        self._may_claim = asyncio.Event()
        self._has_stepped = asyncio.Event()
        self._is_stopping = self._is_full = False
        self._busy_at = time.monotonic()
        # Not the event loop's own threads, for which it would wait on its way out.
        self._preparer = ThreadPoolExecutor(1, "dfastllm-prepare")
        self._preparing_since: float | None = None

        event_loop = asyncio.get_running_loop()
        self._crash: asyncio.Future[Exception] = event_loop.create_future()
        self._engine = EngineLoop(
            core,
            config.max_wait_time_ms / 1000,
            on_updates=lambda updates: event_loop.call_soon_threadsafe(self._absorb, updates),
            on_crash=lambda error: event_loop.call_soon_threadsafe(self._crash.set_result, error),
        )

    def stop(self) -> None:
        """Begin to drain."""
        self._is_stopping = True
        self._may_claim.set()

    async def run(self) -> None:
        """Serve until `stop` or until idle for long enough, and then drain.

        Raises:
            DFastLLMError: If the worker cannot go on. Its leases are left to lapse.
        """
        try:
            await self._heartbeat()
            logger.info("Ready: worker %s", self._leases.worker_id)
            async with asyncio.TaskGroup() as group:
                loops = (
                    self._outbox.run,
                    self._watch_aborts,
                    self._keep_leases,
                    self._watch_engine,
                )
                tasks = [group.create_task(loop()) for loop in loops]
                tasks.append(claiming := group.create_task(self._claim_until_stopped()))
                await self._drain_after(claiming)
                for task in tasks:
                    task.cancel()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._leases.deregister(), 2)
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        finally:
            self._engine.stop(timeout=0)
            self._preparer.shutdown(wait=False)
            await self._notifier.close()

    async def _claim_until_stopped(self) -> None:
        with self._notifier.listen(self._leases.connection.keys.work_channel, self._may_claim):
            while not self._is_stopping:
                self._may_claim.clear()
                runs_suspect = any(attempt.claim.alone for attempt in self._in_engine.values())
                room = None if runs_suspect else self._capacity.room(self._in_engine)
                self._is_full = room is None
                if room:
                    claims, status = await self._leases.claim(room)
                    await self._start(claims)
                    if status == "unregistered":
                        await self._heartbeat()
                    if status != "ok" or len(claims) == room.limit:
                        continue
                    if room.displacing is not None:  # or every submit would cost a call by each
                        await asyncio.sleep(_DISPLACING_PAUSE_SECONDS)
                await self._may_claim.wait()

    async def _start(self, claims: list[Claim]) -> None:
        if not claims:
            return
        # Leased first, because tokenizing and compiling can outlast a lease.
        attempts = [Attempt(claim) for claim in claims]
        self._leased.update(attempts)
        await asyncio.wrap_future(self._preparer.submit(self._prepare, attempts))
        ready = {a.request: a for a in attempts if a.request and a in self._leased}
        if not self._is_stopping:
            self._in_engine |= ready
            self._engine.submit(ready)
        self._has_stepped.set()  # their first step may be long
        for attempt in attempts:
            logger.debug("claimed", extra={"request_id": attempt.claim.request_id})
            if attempt.request not in self._in_engine:
                attempt.release_cause = None if attempt.outcome else ""
                self._outbox.post(attempt)

    def _prepare(self, attempts: list[Attempt]) -> None:
        for attempt in attempts:
            self._preparing_since = time.monotonic()
            attempt.prepare(self._core)
        self._preparing_since = None

    def _busy_seconds(self) -> float:
        """Return the age of the current step or preparation, whichever is older."""
        since = self._preparing_since
        return max(self._engine.step_age_seconds, time.monotonic() - since if since else 0)

    def _absorb(self, updates: list[Update]) -> None:
        self._capacity.step_seconds = self._engine.last_step_seconds
        self._metrics.note_step(updates, self._engine.last_step_seconds)
        self._has_stepped.set()
        if self._is_full:  # the step may have found that its requests need less than was thought
            self._may_claim.set()
        for update in updates:
            attempt = self._in_engine[update.request]
            if attempt.absorb(update) and attempt in self._leased:
                self._outbox.post(attempt)
            if update.is_last:
                del self._in_engine[update.request]
                if attempt.outcome is not None:
                    self._capacity.note_finished()
                self._may_claim.set()

    def _evict(self, attempt: Attempt) -> None:
        if attempt.request in self._in_engine:
            self._engine.evict(attempt.request)

    def _forget(self, attempt: Attempt, was_written: bool) -> None:
        if attempt in self._leased:
            self._leased.remove(attempt)
            self._busy_at = time.monotonic()
            self._metrics.note_end(attempt, was_written=was_written)
            attempt.log_end(was_written=was_written)
            self._evict(attempt)

    async def _watch_aborts(self) -> None:
        """Look after every step, and during long ones, so that an abort takes effect in one."""
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_ABORT_POLL_SECONDS if self._in_engine else None):
                    await self._has_stepped.wait()
            self._has_stepped.clear()
            if running := dict(self._in_engine):
                aborted = await self._leases.aborted([a.claim for a in running.values()])
                for request, is_aborted in zip(running, aborted, strict=True):
                    if is_aborted:
                        self._engine.abort(request)

    async def _keep_leases(self) -> None:
        while True:
            await asyncio.sleep(min(self._settings.lease_seconds / 4, 1.0))
            await self._heartbeat()
            if self._settings.exit_when_idle is not None or self._metrics.is_served:
                await self._look_at_queue()

    async def _heartbeat(self) -> None:
        # Renew before registering: after an outage, that keeps us from reclaiming our own work.
        attempts = list(self._leased)
        held = await self._leases.renew([attempt.claim for attempt in attempts])
        for attempt, is_held in zip(attempts, held, strict=True):
            if not is_held and not attempt.is_over:
                self._forget(attempt, was_written=False)
        await self._leases.register(self._describe())
        self._metrics.note_heartbeat(self._describe())

    async def _look_at_queue(self) -> None:
        queue = await queue_stats(self._leases.connection)
        self._metrics.note_queue(queue)
        limit = self._settings.exit_when_idle
        # Others' running requests count, or nobody would be left to take over after a crash.
        backlogs = [queue.backlogs[priority] for priority in self._leases.priorities]
        if self._leased or any(backlog.waiting or backlog.running for backlog in backlogs):
            self._busy_at = time.monotonic()
        elif limit is not None and time.monotonic() - self._busy_at >= limit:
            self.stop()

    async def _watch_engine(self) -> None:
        limit = self._settings.step_timeout
        while (seconds := self._busy_seconds()) < limit:
            self._metrics.note_alive(seconds)
            await asyncio.wait([self._crash], timeout=min(limit / 4, 0.5))
            if self._crash.done():
                raise GenerationError(f"the engine stopped: {describe(self._crash.result())}")
        what = "a step" if self._engine.step_age_seconds >= limit else "preparing a request"
        raise GenerationError(f"{what} has run for over {limit:g} s (--step-timeout)")

    async def _drain_after(self, claiming: asyncio.Task[None]) -> None:
        while not self._is_stopping:
            await asyncio.wait([claiming], timeout=_POLL_SECONDS)
        logger.info("Draining %d requests", len(self._leased))
        self._metrics.note_heartbeat(self._describe())
        for request, attempt in self._in_engine.items():
            if request.started_at is None:
                self._evict(attempt)
        await self._wait_until_empty(claiming, self._settings.drain_seconds)
        # Without waiting for the step in progress, which may be long: it is redone elsewhere.
        for attempt in self._in_engine.values():
            if attempt in self._leased:
                attempt.release_cause = ""
                self._outbox.post(attempt)
        self._engine.stop(timeout=0)
        await self._wait_until_empty(claiming, _HAND_BACK_SECONDS)

    async def _wait_until_empty(self, claiming: asyncio.Task[None], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while (self._leased or not claiming.done()) and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.01)

    def _describe(self) -> WorkerInfo:
        model, scheduler = self._core.model, self._core.scheduler
        return WorkerInfo(
            id=self._leases.worker_id,
            model=model.name,
            fingerprint=model.fingerprint,
            can_chat=model.tokenizer.has_chat_template,
            device=str(model.device),
            dtype=model.dtype_name,
            state="draining" if self._is_stopping else "ready",
            priorities=list(self._leases.priorities),
            running=len(scheduler.running),
            max_batch_size=scheduler.max_batch_size,
            tokens_in_use=self._core.stats().tokens_in_use,
            max_tokens_per_batch=scheduler.max_tokens,
            last_step_seconds=self._engine.last_step_seconds,
            current_step_seconds=self._busy_seconds(),
        )
