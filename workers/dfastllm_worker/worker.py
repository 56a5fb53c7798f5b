"""The worker loop. The engine steps on its own thread, and this one talks to Redis."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial

from dfastllm.broker.leases import Heartbeat, Leases, Receipt, Write
from dfastllm.broker.notifier import Notifier
from dfastllm.broker.row_wire import short_digest
from dfastllm.broker.stats import QueueLoad, WorkerInfo
from dfastllm.engine.core import EngineCore
from dfastllm.engine.loop import EngineLoop
from dfastllm.engine.request import Update
from dfastllm.errors import GenerationError, describe
from dfastllm.settings import DFastLLMConfig, WorkerSettings
from dfastllm_worker.attempt import Attempt, own_release
from dfastllm_worker.held import Capacity, HeldRequests
from dfastllm_worker.metrics import Metrics
from dfastllm_worker.preparer import Preparer
from dfastllm_worker.sync_policy import Answered, Ended, Event, SyncCall, SyncPolicy, WaitUntil

logger = logging.getLogger(__name__)

_PING_SECONDS = 15.0
_ABORT_POLL_SECONDS = 0.02
_HAND_BACK_SECONDS = 10.0


class Worker:
    """Serves one queue with one engine, by making the calls that its `SyncPolicy` asks for."""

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
        self._policy = SyncPolicy(settings.lease_seconds)
        self._notifier = Notifier(leases.connection, None, _PING_SECONDS)
        self._polled: list[Attempt] = []
        self._may_call = asyncio.Event()
        self._may_poll_aborts = asyncio.Event()
        self._stopping = asyncio.Event()
        self._busy_at = time.monotonic()

        event_loop = asyncio.get_running_loop()
        self._crash: asyncio.Future[BaseException] = event_loop.create_future()
        on_this_thread: Callable[..., object] = event_loop.call_soon_threadsafe
        on_crash = partial(on_this_thread, self._note_crash)
        on_updates = partial(on_this_thread, self._absorb)
        self._engine = EngineLoop(core, config.max_wait_time_ms / 1000, on_updates, on_crash)
        self._capacity = Capacity(core.scheduler, most_urgent=leases.priorities[0])
        self._held = HeldRequests(self._engine, self._capacity, self._note, self._note_end)
        on_prepared = partial(on_this_thread, self._held.start)
        self._preparer = Preparer(core, on_prepared, on_crash)

    def stop(self) -> None:
        """Begin to drain."""
        if not self._stopping.is_set():
            self._stopping.set()
            self._held.is_draining = True
            self._note(Event.DRAINING)

    async def run(self) -> None:
        """Serve until `stop` or until idle for long enough, and then drain.

        Raises:
            DFastLLMError: If the worker cannot go on. Its leases are left to lapse.
        """
        try:
            await self._sync(self._policy.first_call(time.monotonic()), {})
            logger.info("Ready: worker %s", self._leases.worker_id)
            async with asyncio.TaskGroup() as group:
                loops = self._sync_forever, self._keep_leases, self._poll_aborts, self._watch_engine
                tasks = [group.create_task(loop()) for loop in loops]
                await self._stopping.wait()
                await self._drain()
                for task in tasks:
                    task.cancel()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._leases.deregister(), 2)
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        finally:
            self._engine.stop(timeout=0)
            self._preparer.close()
            await self._notifier.close()

    async def _sync_forever(self) -> None:
        keys, worker_id = self._leases.connection.keys, self._leases.worker_id
        events = {
            keys.worker_channel(worker_id, "work"): Event.WOKEN,
            keys.work_channel: Event.WORK_ANNOUNCED,
            keys.worker_channel(worker_id, "abort"): Event.ABORT_ANNOUNCED,
            keys.abort_channel: Event.ABORT_ANNOUNCED,
        }
        with ExitStack() as stack:
            for channel, event in events.items():
                stack.enter_context(self._notifier.calling(channel, partial(self._note, event)))
            while True:
                self._may_call.clear()
                now, is_subscribed = time.monotonic(), self._notifier.is_subscribed
                match self._policy.next_call(self._held, now, is_subscribed=is_subscribed):
                    case SyncCall() as call:
                        await self._sync(call, self._held.take_writes())
                    case WaitUntil(due_at):
                        loop = asyncio.get_running_loop()
                        timer = loop.call_later(due_at - now, self._may_call.set)
                        await self._may_call.wait()
                        timer.cancel()

    async def _keep_leases(self) -> None:
        while True:
            match self._policy.next_renewal(now := time.monotonic()):
                case SyncCall() as call:
                    await self._sync(call, {})
                case WaitUntil(due_at):
                    await asyncio.sleep(due_at - now)

    async def _sync(self, call: SyncCall, writes: dict[Attempt, Write]) -> None:
        called_at, heartbeat, renewed = time.monotonic(), None, []
        if call.renews_before is not None:
            renewed = self._held.renewals(call.renews_before, writes)
            heartbeat = Heartbeat(self._describe(), [attempt.claim for attempt in renewed])
        reads_load = self._settings.exit_when_idle is not None or self._metrics.is_served
        synced = await self._leases.sync(
            heartbeat=heartbeat,
            writes=list(writes.values()),
            room=call.room,
            wants_load=heartbeat is not None and reads_load,
        )
        self._note(Answered(call, synced))
        self._held.apply(synced, writes, renewed)
        attempts = self._held.add(synced.claims, called_at)
        self._preparer.submit(attempts)
        if not all(map(self._hears_abort, attempts)):
            self._may_poll_aborts.set()
        if heartbeat:
            self._note_heartbeat()
        if synced.load:
            self._note_load(synced.load)

    def _note(self, event: Event | Ended | Answered) -> None:
        self._policy.note(event, time.monotonic())
        self._may_call.set()

    def _note_end(self, attempt: Attempt, receipt: Receipt) -> None:
        self._busy_at = time.monotonic()
        self._metrics.note_end(attempt, receipt)
        attempt.log_end(receipt)

    def _note_crash(self, error: BaseException) -> None:
        if not self._crash.done():
            self._crash.set_result(error)

    def _absorb(self, updates: list[Update]) -> None:
        self._capacity.step_seconds = self._engine.last_step_seconds
        self._metrics.note_step(updates, self._engine.last_step_seconds)
        # No task is woken in vain: it would take the interpreter from the engine's thread.
        if self._polled or not self._notifier.is_subscribed:
            self._may_poll_aborts.set()
        if self._policy.waits_for_room:
            self._may_call.set()
        self._held.absorb(updates, self._policy)

    async def _poll_aborts(self) -> None:
        """Watch the keys of the requests whose abort would not be announced, step by step."""
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_ABORT_POLL_SECONDS if self._polled else None):
                    await self._may_poll_aborts.wait()
            self._may_poll_aborts.clear()
            self._polled = [a for a in self._held if not (a.is_over or self._hears_abort(a))]
            if self._polled:
                aborted = await self._leases.aborted([attempt.claim for attempt in self._polled])
                for attempt, is_aborted in zip(self._polled, aborted, strict=True):
                    if is_aborted:
                        self._held.abort(attempt)

    def _hears_abort(self, attempt: Attempt) -> bool:
        return attempt.claim.announces_abort and self._notifier.is_subscribed

    def _note_heartbeat(self) -> None:
        next_within_seconds = self._policy.heartbeat_seconds(is_idle=True)
        self._metrics.note_heartbeat(self._describe(), next_within_seconds)

    def _note_load(self, load: QueueLoad) -> None:
        self._metrics.note_queue(load)
        limit = self._settings.exit_when_idle
        # Others' running requests count, or nobody would be left to take over after a crash.
        backlogs = [load.backlogs[priority] for priority in self._leases.priorities]
        if self._held or any(each.waiting or each.running or each.unsent for each in backlogs):
            self._busy_at = time.monotonic()
        elif limit is not None and time.monotonic() - self._busy_at >= limit:
            self.stop()

    def _busy_seconds(self) -> float:
        """Return the age of the current step or preparation, whichever is older."""
        return max(self._engine.step_age_seconds, self._preparer.busy_seconds)

    async def _watch_engine(self) -> None:
        limit = self._settings.step_timeout
        while (seconds := self._busy_seconds()) < limit:
            self._metrics.note_alive(seconds)
            await asyncio.wait([self._crash], timeout=min(limit / 4, 0.5))
            if self._crash.done():
                raise GenerationError(f"the engine stopped: {describe(self._crash.result())}")
        what = "a step" if self._engine.step_age_seconds >= limit else "preparing a request"
        raise GenerationError(f"{what} has run for over {limit:g} s (--step-timeout)")

    async def _drain(self) -> None:
        logger.info("Draining %d requests", len(self._held))
        self._note_heartbeat()
        self._held.hand_back_unstarted()
        await self._wait_until_empty(self._settings.drain_seconds)
        self._held.hand_back_running()
        self._engine.stop(timeout=0)
        await self._wait_until_empty(_HAND_BACK_SECONDS)

    async def _wait_until_empty(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while (self._held or self._policy.is_calling) and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.01)

    def _describe(self) -> WorkerInfo:
        model, scheduler = self._core.model, self._core.scheduler
        stop_ids, defaults = sorted(model.stop_ids), sorted(model.sampling_defaults.items())
        decoding = model.block_length, stop_ids, vars(model.noise), *defaults
        return WorkerInfo(
            id=self._leases.worker_id,
            model=model.name,
            fingerprint=model.fingerprint,
            can_chat=model.tokenizer.has_chat_template,
            device=str(model.device),
            dtype=model.dtype_name,
            state="draining" if self._stopping.is_set() else "ready",
            priorities=list(self._leases.priorities),
            running=len(scheduler.running),
            max_batch_size=scheduler.max_batch_size,
            tokens_in_use=self._core.stats().tokens_in_use,
            max_tokens_per_batch=scheduler.max_tokens,
            last_step_seconds=self._engine.last_step_seconds,
            current_step_seconds=self._busy_seconds(),
            release=own_release(),
            sent_at=time.time(),
            quantization=model.weight_format.name if model.weight_format else "",
            chat_template=short_digest(model.tokenizer.chat_template),
            config=short_digest(model.config_digest, model.context_length, *decoding),
            checkpoint=short_digest(model.config_digest, *decoding),
        )
