"""Mix faults under load, then audit Redis itself.

python -m tests.support.chaos --requests 10000 --faults 200 --seed 1
"""

import argparse
import asyncio
import logging
import random
import signal
import time
from collections import Counter
from contextlib import suppress

from dfastllm import DFastLLMConfig, DFastLLMEngine, DFastLLMError, QueueFullError
from dfastllm.broker import connection, wire
from dfastllm_producer import AsyncClient
from tests.support.proxy import Proxy
from tests.support.queues import Queue
from tests.support.server import Server
from tests.support.tiny import LLADA, chat, greedy

FAULTS = ("kill", "freeze", "drain", "restart", "lose_reply", "cut", "silence", "garbage", "memory")
WORKER_FLAGS = (
    "--lease-seconds",
    1,
    "--max-batch-size",
    8,
    "--max-attempts",
    50,
    "--drain-seconds",
    0,
)
CONCURRENCY = 40


def drop_the_token_check():
    """Run in a worker: any attempt may write, and in any order."""
    real = connection.script_source

    def sabotaged(name):
        source = real(name).replace("state.token == token", "true")
        source = source.replace("holder == token and 1 or 0", "1")
        return source.replace("if seq ~= saved + 1 then return seq <= saved end", "")

    connection.script_source = sabotaged


def workload(count, rng):
    """A few hundred distinct requests, so that the undisturbed run is quick."""
    kinds = [
        (
            chat(f"shuffle {rng.randrange(10**5, 10**6)}"),
            greedy(
                mode="standard",
                max_tokens=8,
                block_length=4,
                temperature=1.0,
                seed=seed,
                n=1 + seed % 5 // 4,
            ),
        )
        for seed in range(min(count, 300))
    ]
    with DFastLLMEngine(DFastLLMConfig(model=LLADA, dtype="float32", threads=1)) as engine:
        outputs = engine.generate_batch(*map(list, zip(*kinds, strict=True)))
    picks = [rng.randrange(len(kinds)) for _ in range(count)]
    return {f"r{n}": (*kinds[i], [c.text for c in outputs[i].outputs]) for n, i in enumerate(picks)}


class Chaos:
    def __init__(self, queue, proxy, rng, patch):
        self.queue, self.proxy, self.rng, self.patch = queue, proxy, rng, patch
        self.workers = [self.spawn() for _ in range(2)]
        self.seen, self.aborted, self.injected = {}, set(), Counter()

    def spawn(self):
        return self.queue.worker(*WORKER_FLAGS, step_seconds=0.002, patch=self.patch, wait=False)

    def inject(self, fault):
        index, redis = self.rng.randrange(2), self.queue.redis
        worker = self.workers[index]
        if not worker.process.is_alive():  # it started while Redis was away
            self.workers[index] = worker = self.spawn()
        if fault in ("kill", "drain"):
            worker.send(signal.SIGKILL if fault == "kill" else signal.SIGTERM)
            self.workers[index] = self.spawn()
        elif fault == "freeze":
            worker.send(signal.SIGSTOP)
            time.sleep(1.3)
            with suppress(ProcessLookupError):
                worker.send(signal.SIGCONT)
        elif fault == "restart":
            self.queue.server.restart()
        elif fault == "lose_reply":
            self.proxy.lose_reply_to(b"EVALSHA")
        elif fault == "garbage":
            redis.xadd(f"{self.queue.prefix}requests:{index}", {"payload": self.rng.randbytes(20)})
        elif fault == "memory":
            redis.config_set("maxmemory", "1")
            time.sleep(0.2)
            redis.config_set("maxmemory", "0")
        else:
            self.proxy.cut() if fault == "cut" else self.proxy.go_silent()
        self.injected[fault] += 1

    async def run(self, work, faults):
        pending, finished = iter(work.items()), Counter()

        async def caller(client):
            for name, (prompt, params, _) in pending:
                await self.call(client, name, prompt, params)
                finished["all"] += 1

        async def saboteur():
            for number, fault in enumerate(faults, start=1):
                while finished["all"] < number * len(work) / (len(faults) + 1) - CONCURRENCY / 2:
                    await asyncio.sleep(0.01)
                    self.workers = [
                        w if w.process.is_alive() else self.spawn() for w in self.workers
                    ]
                await asyncio.to_thread(self.inject, fault)
            while finished["all"] < len(work):
                await asyncio.sleep(0.05)
                self.workers = [w if w.process.is_alive() else self.spawn() for w in self.workers]

        async with AsyncClient(self.queue.url, self.queue.name, reconnect_seconds=120) as client:
            await asyncio.gather(saboteur(), *(caller(client) for _ in range(CONCURRENCY)))

    async def call(self, client, name, prompt, params):
        options = {"priority": self.rng.choice([0, 5, 5, 9]), "stream": self.rng.random() < 0.7}
        while True:
            with suppress(QueueFullError):
                handle = await client.submit(prompt, params, request_id=name, **options)
                break
            await asyncio.sleep(0.1)
        if self.rng.random() < 0.03:
            self.aborted.add(name)
            await handle.abort()
        texts = [""] * params.n
        with suppress(DFastLLMError):  # the audit will see that it is missing
            async for chunk in handle.stream(timeout=120):
                texts[chunk.index] += chunk.new_text
            self.seen[name] = texts

    def audit(self, work):
        problems = []
        for name, (_, params, expected) in work.items():
            events = self.queue.events(name)
            if [e[b"type"] != b"chunk" for e in events] != [False] * (len(events) - 1) + [True]:
                problems.append(f"{name}: not exactly one terminal event, at the end")
                continue
            if events[-1][b"type"] == b"failed":
                problems.append(f"{name}: {events[-1][b'message']}")
                continue
            output, streamed = wire.decode_output(events[-1], name), [""] * params.n
            texts = [choice.text for choice in output.outputs]
            for delta in (wire.decode_delta(event[b"data"]) for event in events[:-1]):
                streamed[delta.index] += delta.new_text
            if output.aborted:
                is_right = name in self.aborted and all(map(str.startswith, expected, texts))
                is_joined = all(map(str.startswith, texts, streamed))
            else:
                is_right, is_joined = texts == expected, len(events) == 1 or streamed == texts
            if not is_right:
                problems.append(f"{name}: {texts}, and undisturbed {expected}")
            if not is_joined or self.seen.get(name) != texts:
                problems.append(
                    f"{name}: {texts}, streamed as {streamed}, read as {self.seen.get(name)}"
                )
        deadline = time.monotonic() + 10  # garbage may still be on its way out
        while (leaks := self.queue.leaks()) and time.monotonic() < deadline:
            time.sleep(0.1)
        return problems + [f"leaked {key}" for key in leaks]


def run_chaos(requests, faults, seed, patch=None):
    """Return the problems that the audit finds, and the faults that were injected."""
    rng = random.Random(seed)
    work = workload(requests, rng)
    durable = Server("--appendonly", "yes", "--appendfsync", "always", "--save", "")
    with durable as server, Proxy(server.port) as proxy, Queue(server, proxy.url) as queue:
        chaos = Chaos(queue, proxy, rng, patch)
        asyncio.run(chaos.run(work, rng.sample(faults, len(faults))))
        return chaos.audit(work), chaos.injected


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in (("--requests", 10_000), ("--faults", 200), ("--seed", 1)):
        parser.add_argument(flag, type=int, default=default)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    # Silence costs five seconds each time, so it is rarer than the rest.
    cycle = [*FAULTS, *[fault for fault in FAULTS if fault != "silence"] * 2]
    plan = [cycle[number % len(cycle)] for number in range(arguments.faults)]
    found, injected = run_chaos(arguments.requests, plan, arguments.seed)
    print(f"{arguments.requests} requests, {injected.total()} faults {dict(injected)}")
    print(f"{len(found)} problems", *found[:20], sep="\n")
    raise SystemExit(bool(found))
