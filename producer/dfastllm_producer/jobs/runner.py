"""The loop that takes a plan's rows to their results, and sends each request only once."""

import asyncio
import hashlib
import logging
import time
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import suppress
from itertools import islice

from dfastllm.api.params import GRAMMAR_SOURCES
from dfastllm.broker import jobs, wire
from dfastllm.broker.jobs import JobHeader, QueuedRow
from dfastllm.broker.redis.connection import Connection
from dfastllm.broker.requests import MAX_CALL_BYTES, MAX_CALL_ITEMS, in_calls
from dfastllm.broker.row_wire import SharedMessage
from dfastllm.broker.stats import WorkerInfo, serving_workers
from dfastllm.errors import INVALID_GRAMMAR, DFastLLMError, QueueFullError, ValidationError
from dfastllm_producer.client.session import Session
from dfastllm_producer.jobs.job import warn_of_hold
from dfastllm_producer.jobs.plan import JobPlan
from dfastllm_producer.jobs.results import JobInfo, Origin, RowResult, build_result
from dfastllm_producer.jobs.stores import (
    KEY_BYTES,
    PAGE_CALLS,
    AnswerStore,
    FoundAnswer,
    Provenance,
    pack_answer,
    reuse_answer,
)
from dfastllm_producer.jobs.upload import RowSender

logger = logging.getLogger(__name__)

_LEAST_ROWS = 4096
_ROWS_PER_PLACE = 2  # in the workers' batches: one that runs, and one that waits
_BYTES_PER_ROW = 8192
_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 0.25
_HOLD_SECONDS = 5  # without a result; a shorter hold ends as results are taken
_DISCARD_SECONDS = 3
_FIRST_PAGE = 16
_MOST_LEFTOVER_BYTES = 64 * 2**20


async def run_job(
    session: Session, plan: JobPlan, store: AnswerStore | None = None, window: int | None = None
) -> AsyncGenerator[list[RowResult]]:
    """Yield results as they come, and now and then none. Commit the store before asking for more.

    Redis then forgets those results. However it ends, the whole job is deleted there.

    Args:
        session: The queue.
        plan: What to run.
        store: Keeps the answers, and gives those that it has. Without one, every row is sent.
        window: The most rows in Redis at a time; by default, enough for the fleet.
    """
    job_id = plan.header.job_id
    with (
        session.delaying_close() as connection,
        session.watch(connection.keys.results(job_id)) as notified,
    ):
        runner = _Runner(plan, store, _Window(session, plan.header, notified, window))
        try:
            await runner.start()
            while not runner.is_done:
                yield await runner.advance()
                await runner.rest()
        finally:
            await discard_job(connection, job_id)


class _Runner:
    def __init__(self, plan: JobPlan, store: AnswerStore | None, window: "_Window") -> None:
        self._job_id, self._info = plan.header.job_id, JobInfo.decode(plan.header.info)
        self._shared = SharedMessage.decode(plan.header.shared)
        self._shared_hash = hashlib.blake2b(digest_size=KEY_BYTES)
        self._shared_hash.update(
            plan.header.shared + plan.header.unset + bytes([self._info.is_openai])
        )
        self._shared_hash.update("\0".join(self._info.cells).encode())  # an answer names them
        self._rows, self._num_unread, self._has_more = iter(plan.rows), plan.total, True
        self._store, self._window, self._leftovers = store, window, plan.leftovers
        self._provenance = store.provenance if store else Provenance()
        self._keys: dict[int, bytes] = {}  # of the rows in the window
        self._has_waiters: dict[bytes, bool] = {}  # for each of those keys
        self._answered: deque[bytes] = deque()  # keys whose waiters are yet to be served
        self._num_ended = self._num_signatures = 0
        self._fingerprint = ""  # of the model whose stored answers are reused

    @property
    def is_done(self) -> bool:
        return not (self._has_more or self._answered or len(self._window))

    async def start(self) -> None:
        """Only the workers can tell which stored answers they would give again."""
        if self._store and self._store.has_answers:
            workers = await self._window.wait_for_workers(self._num_unread)
            for worker in workers:
                self._provenance.check_worker(worker)
            self._fingerprint = workers[0].fingerprint
            self._store.reuse({worker.signature for worker in workers})

    async def advance(self) -> list[RowResult]:
        results = self._serve_waiters(self._store) if self._store else []
        results += self._read_rows()
        ended = await self._window.exchange(self._num_unread)
        self._num_ended = len(ended)
        results += self._receive(ended)
        if len(self._provenance.signatures) > self._num_signatures:
            self._num_signatures = len(self._provenance.signatures)
            self._provenance.note_signers(await self._window.known_workers())
        return results

    async def rest(self) -> None:
        if not (self._answered or (self._has_more and self._window.room)):
            await self._window.wait(self._num_ended, has_more=self._has_more)

    def _read_rows(self) -> list[RowResult]:
        """Take a page of rows, and return the results of those that need no worker."""
        store = self._store
        if not (count := min(self._window.room, store.page_rows if store else MAX_CALL_ITEMS)):
            return []
        calls = islice(in_calls(islice(self._rows, count)), PAGE_CALLS)
        rows = [row for call in calls for row in call]
        self._has_more = bool(rows)
        finished = store.finished(rows[0].number, rows[-1].number) if store and rows else set()
        self._num_unread = max(0, self._num_unread - len(rows) + len(finished))
        results = [
            self._result(row, ValidationError(row.rejection))
            for row in rows
            if row.rejection and row.number not in finished
        ]
        valid = [row for row in rows if not row.rejection]
        if store:
            keyed = zip(self._keys_of(valid, store), valid, strict=True)
            return results + self._place([p for p in keyed if p[1].number not in finished], store)
        for row in valid:
            self._window.add(row)
        return results

    def _keys_of(self, rows: list[QueuedRow], store: AnswerStore) -> list[bytes]:
        """Rows have the same key only if one answer is right for both.

        A sample with no seed belongs to its row, which is told from its like by its id, and then by
        their order. So finished rows must be counted too.
        """
        keys, samples = [], []
        for index, row in enumerate(rows):
            key = self._shared_hash.copy()
            key.update(row.payload)
            if (draws := self._shared.draws(row.payload)) == "job seed":
                key.update(b"%d" % row.number)
            elif draws == "no seed":
                key.update(ascii(row.own_id).encode())
                samples.append(index)
            keys.append(key.digest())
        for index, count in zip(samples, store.count([keys[i] for i in samples]), strict=True):
            keys[index] = hashlib.blake2b(keys[index] + b"%d" % count).digest()[:KEY_BYTES]
        return keys

    def _place(self, rows: list[tuple[bytes, QueuedRow]], store: AnswerStore) -> list[RowResult]:
        """Answer each row from the store, or let it wait for its like, or send it."""
        found, results, waiters, ended = store.get([key for key, _ in rows]), [], [], []
        for key, row in rows:
            if key in found:
                results.append(self._reused(row, *found[key]))
            elif key in self._has_waiters:
                self._has_waiters[key] = True
                waiters.append((key, row))
            else:
                self._keys[row.number], self._has_waiters[key] = key, False
                if event := self._leftovers.get(row.number):
                    ended.append((row, event))
                else:
                    self._window.add(row)
        store.add_waiters(waiters)
        return results + self._receive(ended)

    def _serve_waiters(self, store: AnswerStore) -> list[RowResult]:
        results: list[RowResult] = []
        while self._answered and (count := store.page_rows - len(results)) > 0:
            if rows := store.take_waiters(key := self._answered[0], count):
                answer = store.get([key])[key]
                results += [self._reused(row, *answer) for row in rows]
            else:
                self._answered.popleft()
        return results

    def _receive(self, ended: list[tuple[QueuedRow, wire.Event]]) -> list[RowResult]:
        results, answers = [], {}
        for row, event in ended:
            outcome = wire.decode_row_output(event, self._info.num_choices)
            # Only a worker can compile the job's grammar, and every row would fail by it.
            if (
                isinstance(outcome, ValidationError)
                and outcome.code == INVALID_GRAMMAR
                and GRAMMAR_SOURCES.isdisjoint(wire.unpack(row.payload).get("params", ()))
            ):
                raise outcome
            if (result := self._result(row, outcome)).signature is not None:
                self._provenance.add(event[b"fingerprint"].decode(), result.signature)
            if (key := self._keys.pop(row.number, None)) and event[b"type"] != b"aborted":
                answers[row.number] = key, pack_answer(self._info, result, event)
                if self._has_waiters.pop(key):
                    self._answered.append(key)
            results.append(result)
        if self._store:
            self._store.put(answers)
        return results

    def _reused(self, row: QueuedRow, answer: FoundAnswer, origin: Origin) -> RowResult:
        result = reuse_answer(self._job_id, self._info, row, answer, origin)
        if origin == "stored":
            self._provenance.add(self._fingerprint, result.signature or "")
        return result

    def _result(self, row: QueuedRow, outcome: wire.RowOutput | DFastLLMError) -> RowResult:
        return build_result(self._job_id, self._info, row.number, row.meta, outcome)


class _Window:
    """The rows in Redis, which so never holds a whole file. A slow one stalls no other.

    Args:
        session: The queue.
        header: The job.
        notified: Is set when the job may have new results.
        size: The most rows in flight; if None, it follows the fleet.
    """

    def __init__(
        self, session: Session, header: JobHeader, notified: asyncio.Event, size: int | None
    ) -> None:
        self._session, self._header, self._notified = session, header, notified
        self._size, self._follows_fleet = size or _LEAST_ROWS, size is None
        self._sender = RowSender(session.connection, header)
        self._rows: dict[int, QueuedRow] = {}
        self._bytes = self._num_workers = 0
        self._taken: list[int] = []
        self._page = _FIRST_PAGE
        self._is_refused = self._is_behind = self._has_warned = False
        self._pause_seconds = _SHORTEST_PAUSE_SECONDS
        self._warn_at = time.monotonic() + _HOLD_SECONDS

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def room(self) -> int:
        """How many rows can be added."""
        is_full = self._bytes >= _BYTES_PER_ROW * max(self._size, _LEAST_ROWS)
        return 0 if is_full or self._sender.unsent else max(0, self._size - len(self._rows))

    def add(self, row: QueuedRow) -> None:
        """Take a row, to send at the next exchange."""
        self._rows[row.number] = row
        self._sender.unsent.append(row)
        self._bytes += len(row.payload) + len(row.meta)

    async def wait_for_workers(self, num_unread: int) -> list[WorkerInfo]:
        """Return the workers that take rows, once there are any. An autoscaler sees the wait.

        A killed worker stays listed for a lease. So each kind must first be heard from.
        """
        first_seen: dict[str, float] = {}
        while True:
            workers, _ = await serving_workers(self._session.connection)
            ready = [worker for worker in workers if worker.state == "ready"]
            kinds = {worker.signature for worker in ready} - {""}
            heard = {
                w.signature for w in ready if first_seen.setdefault(w.id, w.sent_at) != w.sent_at
            }
            if ready and kinds <= heard:
                return ready
            with suppress(QueueFullError):
                await jobs.add_rows(self._session.connection, self._header, [], unsent=num_unread)
            await self._session.note_workers(len(ready))
            await asyncio.sleep(_LONGEST_PAUSE_SECONDS)

    async def known_workers(self) -> list[WorkerInfo]:
        """Return the live workers, and the last that was heard from, which may just have left."""
        workers, last = await serving_workers(self._session.connection)
        return [*workers, last] if last else workers

    async def exchange(self, num_unread: int) -> list[tuple[QueuedRow, wire.Event]]:
        """Send the new rows, and return those that have ended. The next call deletes these."""
        connection, job_id = self._session.connection, self._header.job_id
        self._notified.clear()
        await self._send(num_unread)
        unsent = num_unread + len(self._sender.unsent)
        pending, workers, is_held, events = await jobs.drain(
            connection, job_id, self._taken, self._page, unsent=unsent
        )
        await self._note_drain(events, workers, is_held)
        self._taken = [int(event[b"row"]) for event in events]
        ended = [event for event in events if event[b"type"] != b"aborted"]
        if len(ended) < len(events) and await jobs.is_abandoned(connection, job_id):
            logger.warning(
                "this process was paused, so workers dropped its rows; sending them again"
            )
            await jobs.sweep(connection, job_id, "delete")
            events, self._taken = ended, []
        elif not events and pending < len(self._rows) - len(self._sender.unsent):
            logger.warning("Redis has lost some rows; submitting them again")
        else:
            return self._remove(events)
        removed = self._remove(events)
        self._sender.unsent = [*self._rows.values()]
        return removed

    async def wait(self, num_results: int, *, has_more: bool) -> None:
        """Let results gather, since each batch costs Redis two calls and the caller an fsync.

        The pause grows only while a batch is a small part of the window, so no worker runs dry.
        """
        if self._is_behind or not self._rows or (self._sender.unsent and not self._is_refused):
            return
        await self._session.note_workers(self._num_workers)
        await self._notified.wait()
        is_few = num_results < min(self._size // 32, MAX_CALL_ITEMS // 4)
        seconds = self._pause_seconds * (1.25 if is_few and has_more else 0.5)
        self._pause_seconds = min(max(seconds, _SHORTEST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)
        await asyncio.sleep(self._pause_seconds)

    async def _send(self, num_unread: int) -> None:
        try:
            await self._sender.flush(num_unread)
        except QueueFullError as error:
            if not self._is_refused and len(self._sender.unsent) == len(self._rows):
                logger.warning("waiting for room: %s", error.message)
            self._is_refused = True
        else:
            self._is_refused = False

    async def _note_drain(self, events: list[wire.Event], num_workers: int, is_held: bool) -> None:
        self._is_behind = len(events) == self._page or len(events) >= MAX_CALL_ITEMS // 4
        if events:
            self._page = _next_page(self._page, events)
            self._warn_at = time.monotonic() + _HOLD_SECONDS
        elif is_held and not self._has_warned and time.monotonic() > self._warn_at:
            warn_of_hold(self._header.job_id)
            self._has_warned = True
        if events or num_workers:
            self._session.note_served()
        if self._follows_fleet and num_workers != self._num_workers:
            workers, _ = await serving_workers(self._session.connection)
            places = sum(worker.max_batch_size for worker in workers)
            self._size = max(_LEAST_ROWS, _ROWS_PER_PLACE * places)
        self._num_workers = num_workers

    def _remove(self, events: list[wire.Event]) -> list[tuple[QueuedRow, wire.Event]]:
        """A failover can bring back the result of a row that has been taken already."""
        ended = [(row, e) for e in events if (row := self._rows.pop(int(e[b"row"]), None))]
        self._bytes -= sum(len(row.payload) + len(row.meta) for row, _ in ended)
        self._sender.unsent = [row for row in self._sender.unsent if row.number in self._rows]
        return ended


async def read_leftovers(connection: Connection, job_id: str) -> dict[int, wire.Event]:
    """Return, by row, what workers completed for a job after its producer was killed."""
    found: dict[int, wire.Event] = {}
    events: list[wire.Event] = []
    page, size = _FIRST_PAGE, 0
    while size < _MOST_LEFTOVER_BYTES:
        taken = [int(event[b"row"]) for event in events]
        if not (events := (await jobs.drain(connection, job_id, taken, page)).events):
            break
        found |= {int(e[b"row"]): e for e in events if e[b"type"] == b"completed"}
        page = _next_page(page, events)
        size += sum(len(value) for event in events for value in event.values())
    return found


async def discard_job(connection: Connection, job_id: str) -> None:
    """Delete a job, unless that takes long. What is left of it is aborted, and then expires."""
    with suppress(DFastLLMError, TimeoutError):
        async with asyncio.timeout(_DISCARD_SECONDS):
            await jobs.sweep(connection, job_id, "delete")


def _next_page(page: int, events: list[wire.Event]) -> int:
    """Return how many results to ask for, so that a reply stays small even if they are large."""
    largest = max(sum(map(len, event.values())) for event in events)
    wanted = 2 * page if len(events) == page else page
    return max(1, min(wanted, MAX_CALL_ITEMS, MAX_CALL_BYTES // largest))
