"""The worker loop. The engine steps on its own thread, and this one talks to Redis."""

import asyncio
import logging
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress

from dfastllm.api.validation import PRIORITIES
from dfastllm.broker.leases import Claim, Heartbeat, Leases, Receipt, Room, Synced, Write
from dfastllm.broker.notifier import Notifier
from dfastllm.broker.signature import short_digest
from dfastllm.broker.stats import QueueLoad, WorkerInfo
from dfastllm.engine.core import EngineCore
from dfastllm.engine.loop import EngineLoop
from dfastllm.engine.request import Request, Update
from dfastllm.errors import GenerationError, describe
from dfastllm.settings import DFastLLMConfig, WorkerSettings
from dfastllm_worker.attempt import Attempt, own_release
from dfastllm_worker.capacity import Capacity
from dfastllm_worker.metrics import Metrics
from dfastllm_worker.outbox import Outbox
from dfastllm_worker.pace import Pace
from dfastllm_worker.preparer import Preparer

logger = logging.getLogger(__name__)

_PING_SECONDS = 15.0
_ABORT_POLL_SECONDS = 0.02
_IDLE_WORKERS_HEAD_START_SECONDS = 0.025
_AFTER_REPLY_SECONDS = 0.02
_HAND_BACK_SECONDS = 10.0


class Worker:
    """Serves one queue with one engine. It has one call to Redis in flight, which does all."""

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
        self._outbox = Outbox()
        self._pace = Pace(settings.lease_seconds)
        self._notifier = Notifier(leases.connection, None, _PING_SECONDS)
        self._leased: set[Attempt] = set()
        self._preparing: set[Attempt] = set()
        self._in_engine: dict[Request, Attempt] = {}
        self._empty_below_priority = (
            0  # nothing more urgent waits, and Redis will wake us when it does
        )
        self._was_woken = self._has_room = self._renews_all = False
        self._polled: list[Attempt] = []
        self._calling_since: float | None = None
        self._may_call = asyncio.Event()
        self._may_poll_aborts = asyncio.Event()
        self._stopping = asyncio.Event()
        self._busy_at = time.monotonic()

        event_loop = asyncio.get_running_loop()
        self._crash: asyncio.Future[BaseException] = event_loop.create_future()
        self._preparer = Preparer(
            core,
            on_prepared=lambda attempts: event_loop.call_soon_threadsafe(self._start, attempts),
            on_crash=lambda error: event_loop.call_soon_threadsafe(self._note_crash, error),
        )
        self._engine = EngineLoop(
            core,
            config.max_wait_time_ms / 1000,
            on_updates=lambda updates: event_loop.call_soon_threadsafe(self._absorb, updates),
            on_crash=lambda error: event_loop.call_soon_threadsafe(self._note_crash, error),
        )

    def stop(self) -> None:
        """Begin to drain."""
        self._stopping.set()
        self._beat_now()

    async def run(self) -> None:
        """Serve until `stop` or until idle for long enough, and then drain.

        Raises:
            DFastLLMError: If the worker cannot go on. Its leases are left to lapse.
        """
        try:
            await self._sync({}, None, has_heartbeat=self._pace.take_heartbeat(is_idle=True))
            logger.info("Ready: worker %s", self._leases.worker_id)
            async with asyncio.TaskGroup() as group:
                loops = self._talk, self._keep_leases, self._poll_aborts, self._watch_engine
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

    async def _talk(self) -> None:
        keys, worker_id = self._leases.connection.keys, self._leases.worker_id
        handlers = {
            keys.worker_channel(worker_id, "work"): self._wake,
            keys.work_channel: self._wake_with_the_rest,
            # A heartbeat tells which requests are aborted, or have gone with their job.
            keys.worker_channel(worker_id, "abort"): self._look_for_aborts,
            keys.abort_channel: self._look_for_aborts,
        }
        with ExitStack() as stack:
            for channel, handler in handlers.items():
                stack.enter_context(self._notifier.calling(channel, handler))
            while True:
                self._may_call.clear()
                if (seconds := self._next_call_at() - time.monotonic()) <= 0:
                    await self._call()
                    continue
                timer = asyncio.get_running_loop().call_later(seconds, self._may_call.set)
                await self._may_call.wait()
                timer.cancel()

    def _note_crash(self, error: BaseException) -> None:
        if not self._crash.done():
            self._crash.set_result(error)

    def _wake(self) -> None:
        self._was_woken = True
        self._may_call.set()

    def _wake_with_the_rest(self) -> None:
        """Every worker hears this call, so one that must preempt lets others go first."""
        room = self._room()
        is_free = room and room.displacing is None
        self._pace.poll_within(0 if is_free else _IDLE_WORKERS_HEAD_START_SECONDS)
        self._may_call.set()

    def _look_for_aborts(self) -> None:
        if self._leased or self._calling_since:
            self._beat_now()

    def _beat_now(self) -> None:
        self._renews_all = True
        self._pace.beat_now()
        self._may_call.set()

    def _room(self, *, tops_up: bool = False) -> Room | None:
        held: list[Request | Claim] = [*self._in_engine, *(a.claim for a in self._preparing)]
        attempts = [*self._in_engine.values(), *self._preparing] if len(held) == 1 else []
        if self._stopping.is_set() or any(attempt.claim.alone for attempt in attempts):
            return None
        return self._capacity.room(held, self._pace.gather_seconds, tops_up=tops_up)

    def _may_find_work(self, room: Room | None) -> bool:
        if room is None:
            return False
        return self._empty_below_priority < (
            len(PRIORITIES) if room.displacing is None else room.displacing
        )

    def _next_call_at(self) -> float:
        room = self._room()
        self._has_room = room is not None
        if self._was_woken or self._may_find_work(room):
            return 0
        due_at = min(self._outbox.due_at, self._pace.heartbeat_at(is_idle=not self._leased))
        return min(due_at, self._pace.poll_at) if room else due_at

    async def _call(self) -> None:
        has_heartbeat = self._pace.take_heartbeat(is_idle=not self._leased)
        room = self._room(tops_up=True)
        is_poll_due = has_heartbeat or time.monotonic() >= self._pace.poll_at
        if self._was_woken:
            room, self._was_woken = room or Room(0, len(self._leased)), False  # to wake another
        elif not (is_poll_due or self._may_find_work(room)):
            # An ending changes the worker's load. But a claim would delay a lone request's reply.
            is_idle = room is not None and room.num_held == 0
            if is_idle:
                self._pace.poll_within(_AFTER_REPLY_SECONDS)
            if is_idle or not self._outbox.has_last_write:
                room = None
        if room:
            self._pace.note_poll(can_be_woken=self._notifier.is_subscribed)
        self._calling_since = called_at = time.monotonic()
        synced = await self._sync(self._outbox.take(), room, has_heartbeat=has_heartbeat)
        self._calling_since = None
        if room:
            self._empty_below_priority = synced.empty_below_priority
            self._was_woken |= synced.status == "more"
        if synced.status == "unregistered":
            self._beat_now()
        self._accept(synced.claims, called_at)

    async def _keep_leases(self) -> None:
        """Renew on another connection while a call is slow, as a large or a lost one is."""
        while True:
            await asyncio.sleep(seconds := self._settings.lease_seconds / 4)
            if self._calling_since and time.monotonic() - self._calling_since > seconds / 2:
                self._renews_all = True
                await self._sync({}, None, has_heartbeat=True)

    async def _sync(
        self, writes: dict[Attempt, Write], room: Room | None, *, has_heartbeat: bool
    ) -> Synced:
        is_partial = not self._renews_all
        renewed = self._due_renewals(writes) if has_heartbeat else []
        heartbeat = None
        if has_heartbeat:
            heartbeat = Heartbeat(self._describe(), [attempt.claim for attempt in renewed])
        reads_load = self._settings.exit_when_idle is not None or self._metrics.is_served
        synced = await self._leases.sync(
            heartbeat=heartbeat,
            writes=list(writes.values()),
            room=room,
            wants_load=has_heartbeat and reads_load,
        )
        self._pace.live_workers = max(1, synced.live_workers)
        for (attempt, write), receipt in zip(writes.items(), synced.writes, strict=True):
            if write.is_last or receipt is Receipt.LOST:
                self._forget(attempt, receipt)
            elif receipt is Receipt.ABORTED:
                self._abort(attempt)
        if is_partial and any(receipt is not Receipt.TAKEN for receipt in synced.renewals):
            self._beat_now()
        for attempt, receipt in zip(renewed, synced.renewals, strict=True):
            if receipt is Receipt.LOST and not attempt.is_over:
                self._forget(attempt, receipt)
            elif receipt is Receipt.ABORTED:
                self._abort(attempt)
        if heartbeat:
            self._note_heartbeat()
        if synced.load:
            self._note_load(synced.load)
        return synced

    def _due_renewals(self, writes: dict[Attempt, Write]) -> list[Attempt]:
        """Most rows end long before their first lease does, so young ones are left out.

        A renewal also tells of an abort, so each job keeps one, whose answer goes for the rest.
        """
        renews_all, self._renews_all = self._renews_all, False
        young = time.monotonic() - self._settings.lease_seconds / 4
        due: list[Attempt] = []
        jobs: set[str] = set()
        for attempt in self._leased:
            if attempt in writes and writes[attempt].is_last:
                continue
            if renews_all or attempt.claim.job_id not in jobs or attempt.claimed_at < young:
                due.append(attempt)
            if attempt.claim.job_id:
                jobs.add(attempt.claim.job_id)
        return due

    def _accept(self, claims: Iterable[Claim], claimed_at: float) -> None:
        # Leased first, because tokenizing and compiling can outlast a lease.
        attempts = [Attempt(claim, claimed_at) for claim in claims]
        self._leased.update(attempts)
        self._preparing.update(attempts)
        for attempt in attempts if self._stopping.is_set() else ():
            self._hand_back(attempt)
        self._preparer.submit(attempts)
        if not all(map(self._hears_abort, attempts)):
            self._may_poll_aborts.set()

    def _start(self, attempts: list[Attempt]) -> None:
        attempts = [attempt for attempt in attempts if attempt in self._preparing]
        self._preparing.difference_update(attempts)
        ready = {attempt.request: attempt for attempt in attempts if attempt.request}
        self._in_engine |= ready
        self._engine.submit(ready)
        for attempt in attempts:
            logger.debug("claimed", extra={"request_id": attempt.claim.request_id})
            if attempt.is_over:
                self._post(attempt)

    def _post(self, attempt: Attempt, within_seconds: float = 0) -> None:
        if attempt in self._leased:
            self._outbox.post(attempt, within_seconds)
            self._may_call.set()

    def _hand_back(self, attempt: Attempt) -> None:
        self._preparing.discard(attempt)
        attempt.release_cause = ""
        self._post(attempt)

    def _busy_seconds(self) -> float:
        """Return the age of the current step or preparation, whichever is older."""
        return max(self._engine.step_age_seconds, self._preparer.busy_seconds)

    def _absorb(self, updates: list[Update]) -> None:
        self._capacity.step_seconds = self._engine.last_step_seconds
        self._metrics.note_step(updates, self._engine.last_step_seconds)
        # No task is woken in vain: it would take the interpreter from the engine's thread.
        if self._polled or not self._notifier.is_subscribed:
            self._may_poll_aborts.set()
        if self._empty_below_priority < len(PRIORITIES) or not self._has_room:
            self._may_call.set()  # the step may have changed what there is room for
        row_save_seconds = self._pace.row_save_seconds
        for update in updates:
            attempt = self._in_engine[update.request]
            if attempt.absorb(update, row_save_seconds):
                self._post(attempt, self._pace.gather_seconds if self._can_wait(attempt) else 0)
            if update.is_last:
                del self._in_engine[update.request]
                if attempt.outcome is not None:
                    self._capacity.note_finished(is_row=bool(attempt.claim.job_id))
            elif attempt.runs_out_of_time():
                self._engine.abort(update.request)
        if not self._in_engine:
            self._outbox.due_at = 0
            self._may_call.set()

    def _can_wait(self, attempt: Attempt) -> bool:
        """Nobody watches a row's progress, nor waits for one result while others are queued."""
        if not attempt.claim.job_id or attempt.release_cause is not None:
            return False
        return attempt.outcome is None or self._empty_below_priority <= attempt.claim.priority

    def _abort(self, attempt: Attempt) -> None:
        if attempt in self._preparing:
            self._hand_back(attempt)  # Redis ends it
        elif attempt.request in self._in_engine:
            self._engine.abort(attempt.request)

    def _evict(self, attempt: Attempt) -> None:
        if attempt.request in self._in_engine:
            self._engine.evict(attempt.request)

    def _forget(self, attempt: Attempt, receipt: Receipt) -> None:
        if attempt not in self._leased:
            return
        self._leased.remove(attempt)
        self._outbox.discard(attempt)
        self._busy_at = time.monotonic()
        self._metrics.note_end(attempt, receipt)
        attempt.log_end(receipt)
        if attempt in self._preparing:
            self._hand_back(attempt)  # which writes nothing now, but spares it the compiler
        self._evict(attempt)

    async def _poll_aborts(self) -> None:
        """Watch the keys of the requests whose abort would not be announced, step by step."""
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_ABORT_POLL_SECONDS if self._polled else None):
                    await self._may_poll_aborts.wait()
            self._may_poll_aborts.clear()
            self._polled = [a for a in self._leased if not (a.is_over or self._hears_abort(a))]
            if self._polled:
                aborted = await self._leases.aborted([attempt.claim for attempt in self._polled])
                for attempt, is_aborted in zip(self._polled, aborted, strict=True):
                    if is_aborted:
                        self._abort(attempt)

    def _hears_abort(self, attempt: Attempt) -> bool:
        return attempt.claim.announces_abort and self._notifier.is_subscribed

    def _note_heartbeat(self) -> None:
        self._metrics.note_heartbeat(self._describe(), self._pace.heartbeat_seconds(is_idle=True))

    def _note_load(self, load: QueueLoad) -> None:
        self._metrics.note_queue(load)
        limit = self._settings.exit_when_idle
        # Others' running requests count, or nobody would be left to take over after a crash.
        backlogs = [load.backlogs[priority] for priority in self._leases.priorities]
        if self._leased or any(each.waiting or each.running or each.unsent for each in backlogs):
            self._busy_at = time.monotonic()
        elif limit is not None and time.monotonic() - self._busy_at >= limit:
            self._stopping.set()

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
        logger.info("Draining %d requests", len(self._leased))
        self._note_heartbeat()
        for attempt in list(self._preparing):
            self._hand_back(attempt)
        for request, attempt in self._in_engine.items():
            if request.started_at is None:
                self._evict(attempt)
        await self._wait_until_empty(self._settings.drain_seconds)
        # Without waiting for the step in progress, which may be long: it is redone elsewhere.
        for attempt in self._in_engine.values():
            self._hand_back(attempt)
        self._engine.stop(timeout=0)
        await self._wait_until_empty(_HAND_BACK_SECONDS)

    async def _wait_until_empty(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while (self._leased or self._calling_since) and time.monotonic() < deadline:  # noqa: ASYNC110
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
            config=short_digest(
                model.context_length, model.block_length, sorted(model.stop_ids), vars(model.noise)
            ),
        )
