"""The loop that takes a plan's rows to their results, and sends each request only once."""

import hashlib
from collections import deque
from collections.abc import AsyncGenerator
from itertools import islice

from dfastllm.api.params import GRAMMAR_SOURCES
from dfastllm.broker import wire
from dfastllm.broker.jobs import QueuedRow
from dfastllm.broker.requests import MAX_CALL_ITEMS, in_calls
from dfastllm.broker.row_wire import SharedMessage
from dfastllm.errors import INVALID_GRAMMAR, DFastLLMError, ValidationError
from dfastllm_producer.client.session import Session
from dfastllm_producer.jobs.plan import JobPlan
from dfastllm_producer.jobs.results import JobInfo, Origin, RowResult, build_result
from dfastllm_producer.jobs.stores import (
    KEY_BYTES,
    AnswerStore,
    Provenance,
    StoredAnswer,
    pack_answer,
    reuse_answer,
)
from dfastllm_producer.jobs.window import Window, discard_job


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
        runner = _Runner(plan, store, Window(session, plan.header, notified, window))
        try:
            await runner.start()
            while not runner.is_done:
                yield await runner.advance()
                await runner.rest()
        finally:
            await discard_job(connection, job_id)


class _Runner:
    def __init__(self, plan: JobPlan, store: AnswerStore | None, window: Window) -> None:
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
        self._num_ended = 0
        self._fingerprint = ""  # of the model whose stored answers are reused

    @property
    def is_done(self) -> bool:
        return not (self._has_more or self._answered or len(self._window))

    async def start(self) -> None:
        """Only the workers can tell which stored answers they would give again."""
        if self._store and self._store.has_answers:
            workers = await self._window.wait_for_workers(self._num_unread)
            for worker in workers:
                self._provenance.check(worker.fingerprint, worker.signature)
            self._fingerprint = workers[0].fingerprint
            self._store.reuse({worker.signature for worker in workers})

    async def advance(self) -> list[RowResult]:
        results = self._serve_waiters(self._store) if self._store else []
        results += self._read_rows()
        ended = await self._window.exchange(self._num_unread)
        self._num_ended = len(ended)
        return results + self._receive(ended)

    async def rest(self) -> None:
        if not (self._answered or (self._has_more and self._window.room)):
            await self._window.wait(self._num_ended, has_more=self._has_more)

    def _read_rows(self) -> list[RowResult]:
        """Take a call's worth of rows, and return the results of those that need no worker."""
        store = self._store
        if not (count := min(self._window.room, store.page_rows if store else MAX_CALL_ITEMS)):
            return []
        rows = next(in_calls(islice(self._rows, count)), [])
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

    def _reused(self, row: QueuedRow, answer: StoredAnswer, origin: Origin) -> RowResult:
        result = reuse_answer(self._job_id, self._info, row, answer, origin)
        if origin == "stored":
            self._provenance.add(self._fingerprint, result.signature or "")
        return result

    def _result(self, row: QueuedRow, outcome: wire.RowOutput | DFastLLMError) -> RowResult:
        return build_result(self._job_id, self._info, row.number, row.meta, outcome)
