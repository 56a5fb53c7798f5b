"""A seeded fleet under mixed work, crashes and cancelled jobs, with an audit of its fairness.

Many seeds: `python -m tests.support.simulation FIRST LAST`.
"""

import asyncio
import logging
import random
import sys
import time
from collections import Counter, defaultdict
from itertools import count
from unittest import mock

import pytest

from dfastllm import DFastLLMConfig, DFastLLMEngine, SamplingParams
from dfastllm.api.scores import ScoreParams
from dfastllm.broker import jobs, requests, wire
from dfastllm.broker.leases import Leases
from dfastllm.broker.row_wire import SharedMessage
from dfastllm.engine.core import EngineCore
from dfastllm.engine.models.model import Model
from dfastllm.settings import QueueSettings, WorkerSettings
from dfastllm_worker import worker as worker_module
from dfastllm_worker.metrics import Metrics
from tests.support.chaos_work import hashed_states
from tests.support.cores import add, core_on, finish
from tests.support.queues import Queue
from tests.support.server import Server
from tests.support.tiny import LLADA, chat, slow
from tests.support.virtual_time import (
    STEP_SECONDS,
    ClockedConnection,
    InlinePreparer,
    SteppedEngine,
    run_in_virtual_time,
)

STARVATION_SECONDS, LEASE_SECONDS, MAX_ATTEMPTS, TOKENS = 1.5, 1.0, 2, 400
SLICE_SECONDS = STARVATION_SECONDS / 15
# The bounds of docs/guarantees.md.
LONGEST_HOLD = SLICE_SECONDS + 4 * STEP_SECONDS
LONGEST_STARVATION = STARVATION_SECONDS + 2 * LONGEST_HOLD
LOAD_SECONDS = 5

_CHOICE = {"type": "choice", "choices": ["12", "13", "23"]}
KINDS = {
    "short": (chat("copy 12"), slow(2, block_length=2)),
    "text": (chat("repeat 123 x30"), slow(16)),
    "score": (chat("copy 1"), ScoreParams(continuation="1234" * 5, samples=16, seed=1)),
    "questions": (
        "copy 1",
        SamplingParams(
            questions={f"q{n}": _CHOICE | {"instructions": f"add {n}"} for n in range(12)}
        ),
    ),
}


_UNDISTURBED = {}


def undisturbed(model, kind):
    if kind not in _UNDISTURBED:
        add(core := core_on(model, max_tokens_per_batch=TOKENS), *KINDS[kind])
        _UNDISTURBED[kind] = answer_of(finish(core)[-1].outcome.outputs[0])
    return _UNDISTURBED[kind]


def answer_of(choice):
    confidences = [each.confidence for each in (choice.answers or {}).values()]
    return [choice.cumulative_logprob, *choice.token_ids, *confidences]


class Simulation:
    """One run. `edits` change the source of `sync.lua`, and `only` picks one kind of background.

    Attributes:
        problems: What the audit has found.
        longest: The longest "hold" and "starvation" that it has seen, in seconds.
        counts: What has happened, to show that the run has tested something.
    """

    def __init__(self, model, queue, seed, edits=(), only=None):
        self.problems, self.longest, self.counts = set(), defaultdict(float), Counter()
        self._model, self._queue, self._rng = model, queue, random.Random(seed)
        settings = QueueSettings(redis_url=queue.url, queue=queue.name)
        self._connection = ClockedConnection(queue.redis, settings, edits)
        self._batch_size, self._size = self._rng.randint(1, 3), self._rng.choice([1, 1, 2])
        self._numbers, self._workers = count(), {}
        self._kinds, self._jobs, self._open = {}, {}, {}  # `_open` maps an id to its priority
        self._crashes, self._may_fail = Counter(), set()
        self._holds, self._unserved = {}, {}
        self._seed, self._only, self._freed_at = seed, only, 0

    @mock.patch.object(Model, "hidden_states", hashed_states)
    def run(self):
        with (
            mock.patch.multiple(
                worker_module,
                EngineLoop=SteppedEngine,
                Preparer=InlinePreparer,
                Notifier=lambda connection, *_: connection,
            ),
            mock.patch.object(random, "uniform", random.Random(self._seed).uniform),
        ):
            try:
                run_in_virtual_time(self._run())
            finally:
                self._connection.disconnect()
        self._audit()
        return self

    async def _run(self):
        for _ in range(self._size):
            self._start_worker()
        watch = asyncio.create_task(self._watch())
        self._ends_at = time.monotonic() + LOAD_SECONDS
        await asyncio.gather(self._urgent_load(), self._background_load(), self._crash_some())
        streams = [f"{self._queue.prefix}requests:{priority}" for priority in range(10)]
        while any(map(self._queue.redis.xlen, streams)) and not watch.done():
            if time.monotonic() > self._ends_at + 100:
                self.problems.add("work is left that never ends")
                break
            await asyncio.sleep(0.5)
        if watch.done():
            watch.result()

    def _start_worker(self):
        config = DFastLLMConfig(
            model=self._model.name,
            max_batch_size=self._batch_size,
            max_tokens_per_batch=TOKENS,
            starvation_seconds=STARVATION_SECONDS,
        )
        leases = Leases(
            connection=self._connection,
            worker_id=f"worker-{next(self._numbers)}",
            lease_seconds=LEASE_SECONDS,
            starvation_seconds=STARVATION_SECONDS,
            max_attempts=MAX_ATTEMPTS,
        )
        core, settings = (
            EngineCore(self._model, config),
            WorkerSettings(lease_seconds=LEASE_SECONDS),
        )
        worker = worker_module.Worker(core, leases, Metrics(is_served=False), config, settings)
        worker._engine.watcher = self._note_updates
        self._workers[worker] = asyncio.create_task(worker.run())

    def _note_updates(self, updates):
        for update in updates:
            self.counts["evictions"] += update.evicted
            if update.outcome is not None:
                self._open.pop(update.request.request_id, None)
                self._freed_at = time.monotonic()

    async def _submit(self, kind, priority):
        name, stream = f"{kind}-{next(self._numbers)}", kind == "text" and self._rng.random() < 0.5
        request = requests.QueuedRequest.of(name, wire.RequestMessage(*KINDS[kind], stream))
        await requests.submit(self._connection, [request], priority, None, 1)
        self._kinds[name], self._open[name] = kind, priority

    async def _submit_job(self, num_rows, priority):
        name, (prompt, params) = f"job-{next(self._numbers)}", KINDS["short"]
        shared = SharedMessage(params)
        payload = shared.encode_row(prompt, {})
        rows = [jobs.QueuedRow(number + 1, priority, payload) for number in range(num_rows)]
        await jobs.add_rows(
            self._connection, jobs.JobHeader(name, shared.encode(), b""), rows, num_rows
        )
        self._jobs[name] = [f"{name}:{row.number}" for row in rows]
        self._open |= dict.fromkeys(self._jobs[name], priority)
        return name

    async def _cancel(self, job):
        for name in self._jobs[job]:
            self._open.pop(name, None)
        await jobs.sweep(self._connection, job, "abort")
        self._may_fail.add(job)

    async def _urgent_load(self):
        """Spells of more than the fleet can do, of a trickle, and of nothing."""
        places = self._size * self._batch_size
        while time.monotonic() < self._ends_at:
            num_open, seconds = self._rng.choice([(3 * places, 4), (places, 1), (1, 1), (0, 0.5)])
            for _ in range(round(seconds / STEP_SECONDS)):
                while Counter(self._open.values())[0] < num_open:
                    await self._submit("short", 0)
                await asyncio.sleep(STEP_SECONDS)

    async def _background_load(self):
        actions = "text", "score", "questions", "job", "cancelled jobs"
        for _ in range(5):
            action = self._only or self._rng.choices(actions, weights=[3, 3, 3, 2, 1])[0]
            priority = self._rng.choice([3, 7, 9])
            self.counts[action] += 1
            if action == "job":
                job = await self._submit_job(6, priority)
            elif action == "cancelled jobs":
                names = [await self._submit_job(1, priority) for _ in range(66)]
                await asyncio.sleep(3 * STEP_SECONDS)
                for name in reversed(names[:-1]):
                    await self._cancel(name)
            else:
                await self._submit(action, priority)
            await asyncio.sleep(self._rng.uniform(0, LOAD_SECONDS / 5))
            if action == "job" and self._rng.random() < 0.5:
                await self._cancel(job)

    async def _crash_some(self):
        for _ in range(self._rng.randint(0, 3)):
            await asyncio.sleep(self._rng.uniform(0, LOAD_SECONDS / 3))
            worker = self._rng.choice(list(self._workers))
            for attempt in worker._held:
                name = attempt.claim.request_id
                self._crashes[name] += 1
                self._unserved.pop(attempt.claim.priority, None)  # it has had its turn
                if attempt.claim.alone:
                    self._may_fail.add(name)
                    self._open.pop(name, None)
            self._workers.pop(worker).cancel()
            self.counts["crashes"] += 1
            self._start_worker()

    async def _watch(self):
        while True:
            await asyncio.sleep(STEP_SECONDS / 2)
            for task in self._workers.values():
                if task.done():
                    task.result()
            now = time.monotonic()
            holders = {a.claim.request_id: each for each in self._workers for a in each._held}
            running = {r: worker for worker in self._workers for r in worker._engine.batch}
            started = {request.request_id for request in running}
            # What a dead worker held is on its last attempt, which waits for an idle worker.
            waiting = {
                name: priority
                for name, priority in self._open.items()
                if name not in started and self._crashes[name] < MAX_ATTEMPTS - 1
            }
            self._watch_holds(now, running, waiting, holders)
            self._watch_starvation(now, running, waiting, holders)

    def _watch_holds(self, now, running, waiting, holders):
        """How long has each request kept its place from each more urgent one that could use it?"""
        holds = {}
        for request, worker in running.items():
            kind = self._kinds.get(request.request_id, "row")
            kind = "last attempt" if self._crashes[request.request_id] else kind
            for rival, priority in waiting.items():
                if priority < request.priority and holders.get(rival, worker) is worker:
                    since = holds[request, rival] = self._holds.get((request, rival), now)
                    self._note("hold", now - since, LONGEST_HOLD, f"{kind} kept its place")
        self._holds = holds

    def _watch_starvation(self, now, running, waiting, holders):
        """The time counts only while requests keep ending, since a turn needs a free place."""
        unserved = set(waiting.values()) - {request.priority for request in running}
        has_places = now - self._freed_at <= 4 * STEP_SECONDS
        self._unserved = {
            priority: self._unserved.get(priority, 0) + has_places * STEP_SECONDS / 2
            for priority in unserved
        }
        claimed = {priority for name, priority in waiting.items() if name in holders}
        for priority, seconds in self._unserved.items():
            # A worker counts the time anew for a request that it has claimed but not started.
            bound = LONGEST_STARVATION + STARVATION_SECONDS * (priority in claimed)
            self._note("starvation", seconds, bound, "a priority got no turn")

    def _note(self, measure, seconds, bound, problem):
        self.longest[measure] = max(self.longest[measure], seconds)
        if seconds > bound:
            self.problems.add(problem)

    def _audit(self):
        for name, kind in self._kinds.items():
            *chunks, last = self._queue.events(name) or [{}]
            if choice := self._check_ending(name, kind, last, lambda e: wire.decode_output(e, "")):
                text = "".join(wire.decode_delta(each[b"data"]).new_text for each in chunks)
                if any(each[b"type"] != b"chunk" for each in chunks) or (
                    chunks and text != choice.text
                ):
                    self.problems.add(f"{name} has events that are doubled or missing")
        for job, names in self._jobs.items():
            results = [e for _, e in self._queue.redis.xrange(self._connection.keys.results(job))]
            if sorted(f"{job}:{event[b'row'].decode()}" for event in results) != sorted(names):
                self.problems.add(f"{job} has results that are doubled or missing")
            for event in results:
                name = job if job in self._may_fail else f"{job}:{event[b'row'].decode()}"
                self._check_ending(name, "short", event, wire.decode_row_output)
        self.problems |= {f"{key} is left for ever" for key in self._queue.leaks()}

    def _check_ending(self, name, kind, event, decode):
        if event.get(b"type") != b"completed":
            if not event or name not in self._may_fail:
                self.problems.add(f"{name} did not complete: {event.get(b'message')}")
            return None
        [choice] = decode(event).outputs
        expected = undisturbed(self._model, kind)
        first = int(b"row" in event)  # whose result has no more than its text
        if answer_of(choice)[first:] != pytest.approx(expected[first:], abs=1e-3):
            self.problems.add(f"{name} has another answer than an undisturbed one")
        self.counts["completed"] += 1
        return choice


def main(first, last):
    logging.disable(logging.WARNING)
    config, counts = DFastLLMConfig(model=LLADA, dtype="float32", threads=1), Counter()
    with Server("--save", "") as server, DFastLLMEngine(config) as engine:
        for seed in range(first, last + 1):
            with Queue(server) as queue:
                done = Simulation(engine._core.model, queue, seed).run()
            server.redis.flushall()
            counts += done.counts + Counter(failed_seeds=bool(done.problems))
            longest = (f"{name} {seconds:.2f} s" for name, seconds in sorted(done.longest.items()))
            print(seed, *longest, *sorted(done.problems), sep=", ", flush=True)
    print(dict(counts))
    sys.exit(counts["failed_seeds"] > 0)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
