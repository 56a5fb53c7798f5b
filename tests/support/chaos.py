"""Mix faults under load, then audit Redis itself.

python -m tests.support.chaos --requests 10000 --faults 200 --seed 1
"""

import argparse
import asyncio
import logging
import random
import signal
import sys
import time
from collections import Counter
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple

from redis import RedisError

from dfastllm.broker.redis import connection
from dfastllm.engine.models.model import Model
from dfastllm_producer import AsyncClient
from tests.support.chaos_caller import PATIENCE_SECONDS, SETTINGS, perform, run_and_update
from tests.support.chaos_work import (
    SMALL_BUDGET,
    audit_job,
    audit_poison,
    audit_request,
    audit_update,
    hashed_states,
    workload,
)
from tests.support.proxy import Proxy
from tests.support.queues import Queue
from tests.support.server import SentinelGroup
from tests.support.tiny import chat, greedy
from tests.support.waiting import until
from tests.support.workers import POISON, lack_min_p

QUICK_FAULTS = ("kill", "drain", "lose_reply", "cut", "garbage", "memory")
SLOW_FAULTS = ("freeze", "restart", "silence", "poison", "failover", "crash")
FAULTS = QUICK_FAULTS + SLOW_FAULTS
CONCURRENCY = 40
MAX_ATTEMPTS = 50  # so that no bystander is given up
LEASE_SECONDS = 1
# The first is never killed and has a long lease: with no large worker live, large requests would
# rightly fail. The last is small and old. A poisoned request breaks the first one's steps, and
# kills the others.
WORKERS = (
    (("--max-batch-size", 8), "raise"),
    (("--max-batch-size", 16, "--max-tokens-per-batch", 8 * SMALL_BUDGET), "kill"),
    (("--max-batch-size", 2, "--max-tokens-per-batch", SMALL_BUDGET), "kill"),
)
_KINDS = {
    "r": ("requests", audit_request),
    "j": ("rows of jobs", audit_job),
    "u": ("rows of updates", audit_update),
}
_TOKEN_CHECKS = {
    "holder ~= token or seq > saved + 1": "false",
    "holder ~= token or seq > tonumber(saved or 0) + 1": "not priority",
    "if seq <= saved then return WRITTEN end": "",
    "holder == token and 1 or 0": "1",
}


class Report(NamedTuple):
    """`notes` counts the work, and the losses that the guarantees allow."""

    problems: list[str]
    injected: Counter
    notes: Counter


class _SeenEnoughError(Exception):
    pass


def drop_the_token_check():
    """Run in a worker: any attempt may write, and in any order."""
    real = connection.script_source

    def sabotaged(name):
        source = real(name)
        for check, instead in _TOKEN_CHECKS.items() if name == "sync" else ():
            assert check in source
            source = source.replace(check, instead)
        return source

    connection.script_source = sabotaged


def tell(news):
    print(time.strftime("%X"), news, file=sys.stderr)


def set_up_worker(*patches):
    Model.hidden_states = hashed_states
    for patch in filter(None, patches):
        patch()


class Saboteur:
    """Keeps the workers running, and injects one fault at a time."""

    def __init__(self, queue, proxies, rng, patch):
        self.queue, self.group, self.proxies = queue, queue.server, proxies
        self.rng, self.patch = rng, patch
        self.workers = [self.spawn(index) for index in range(len(WORKERS))]
        self.injected, self.poisoned, self.is_stopped = Counter(), [], False
        self.wait_for(lambda: all(worker.is_ready for worker in self.workers))

    def spawn(self, index):
        flags, poison = WORKERS[index]
        lease = LEASE_SECONDS if index else 20
        flags += ("--lease-seconds", lease, "--max-attempts", MAX_ATTEMPTS)
        patch = partial(set_up_worker, self.patch, lack_min_p if index == 2 else None)
        return self.queue.worker(
            *flags, "--drain-seconds", 0, step_seconds=0.005, poison=poison, patch=patch, wait=False
        )

    def wait_for(self, condition):
        def revive_and_look():
            assert not self.is_stopped
            for index, worker in enumerate(self.workers):
                if not worker.process.is_alive():  # poisoned, or started while Redis was away
                    self.workers[index] = self.spawn(index)
            with suppress(RedisError):  # a slow restart may have led to a failover
                return condition()
            return False

        until(revive_and_look, timeout=4 * PATIENCE_SECONDS)

    def inject(self, fault):
        proxy = self.proxies[self.group.primary.port]
        if fault in ("kill", "drain", "freeze"):
            self.harm_worker(fault)
        elif fault in ("restart", "failover", "crash"):
            self.harm_primary(fault)
        elif fault == "poison":
            self.poison()
        elif fault == "lose_reply":
            proxy.lose_reply_to(b"EVALSHA")
        elif fault == "garbage":
            stream = f"{self.queue.prefix}requests:{self.rng.randrange(2)}"
            entry = {"payload": self.rng.randbytes(20)}
            self.wait_for(lambda: self.queue.redis.xadd(stream, entry))
        elif fault == "memory":
            (primary := self.queue.redis).config_set("maxmemory", "1")
            time.sleep(0.2)
            primary.config_set("maxmemory", "0")
        else:
            proxy.cut() if fault == "cut" else proxy.go_silent()
        self.injected[fault] += 1

    def harm_worker(self, fault):
        index = self.rng.randrange(1, len(WORKERS))
        with suppress(ProcessLookupError):
            if fault == "freeze":
                self.workers[index].send(signal.SIGSTOP)
                time.sleep(1.3 * LEASE_SECONDS)
                self.workers[index].send(signal.SIGCONT)
            else:
                self.workers[index].send(signal.SIGKILL if fault == "kill" else signal.SIGTERM)
                self.workers[index] = self.spawn(index)

    def harm_primary(self, fault):
        self.group.wait_until_whole()
        if fault == "restart":
            self.group.primary.restart()
        elif fault == "failover":
            self.group.fail_over()
        else:
            self.group.crash().start()

    def poison(self):
        self.poisoned.append(name := f"poison{len(self.poisoned)}")
        self.queue.client.submit(chat(POISON), greedy(max_tokens=8), request_id=name, stream=False)
        # Its last few attempts are enough.
        state = f"{self.queue.prefix}request:{name}"
        self.wait_for(lambda: self.queue.redis.hset(state, "attempts", MAX_ATTEMPTS - 2) >= 0)
        self.wait_for(lambda: self.queue.events(name))


async def drive(queue, saboteur, tasks, faults, is_enough):
    """Perform the tasks with the faults spread among them, and return what the callers saw."""
    pending, seen = iter(enumerate(tasks)), {}
    tasks_per_fault = len(tasks) / (len(faults) + 1)

    async def call(client):
        for number, task in pending:
            # Do not run ahead while a fault takes its time, or the last ones would meet no load.
            while number > (saboteur.injected.total() + 2) * tasks_per_fault + CONCURRENCY:
                await asyncio.sleep(0.05)
            if "first_rows" in task:
                saw = await asyncio.to_thread(run_and_update, queue, task)
            else:
                saw = await perform(client, task)
            seen[task["name"]] = saw
            if saw["losses"] or (saw["texts"] != task["expected"] and not task.get("abort")):
                tell(f"noted for the audit: {saw}")
                if is_enough and any(
                    map(is_enough, audit_request(queue, task, saw["texts"], False))
                ):
                    raise _SeenEnoughError

    def sabotage():
        for number, fault in enumerate(faults, start=1):
            due = number * tasks_per_fault - CONCURRENCY / 2
            saboteur.wait_for(lambda due=due: len(seen) >= due)
            tell(f"{len(seen)} done; fault {number}: {fault}")
            saboteur.inject(fault)
        saboteur.wait_for(lambda: len(seen) == len(tasks))

    async with AsyncClient(queue.url, queue.name, **SETTINGS) as client:
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(asyncio.to_thread(sabotage))
                for _ in range(CONCURRENCY):
                    group.create_task(call(client))
        except* _SeenEnoughError:
            pass
        finally:
            saboteur.is_stopped = True
    return seen


def audit(queue, saboteur, tasks, seen):
    group, problems, notes = queue.server, [], Counter()
    group.wait_until_whole()
    queue.server, has_failed_over = group.primary, group.num_failovers > 0
    for task in tasks:
        name = task["name"]
        kind, check = _KINDS[name[0]]
        found = list(check(queue, task, seen[name]["texts"], has_failed_over))
        notes[kind] += len(task.get("rows", [task]))
        notes["of the requests with questions"] += "questions" in task.get("params", ())
        for loss in seen[name]["losses"]:
            if has_failed_over and "lost part of the reply" in loss:
                notes["read again"] += 1
            else:
                found.append(loss)
        problems += [f"{name}: {problem}" for problem in found]
    for name in saboteur.poisoned:
        problems += [f"{name}: {problem}" for problem in audit_poison(queue, name)]
    # Garbage and killed commands' rows may still be on their way out.
    deadline = time.monotonic() + (0 if problems else 90)
    while (leaks := queue.leaks()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return Report(problems + [f"leaked {key}" for key in leaks], saboteur.injected, notes)


def run_chaos(requests, faults, seed, patch=None, is_enough=None):
    """With `is_enough` there are no jobs, and the run ends at a problem for which it is true."""
    rng = random.Random(seed)
    tasks = [task for task in workload(requests, rng) if not (is_enough and "rows" in task)]
    durable = "--appendonly", "yes", "--appendfsync", "always", "--save", ""
    quick_to_load = "--auto-aof-rewrite-min-size", "8mb", "--rdbcompression", "no"
    with ExitStack() as stack:
        group = stack.enter_context(SentinelGroup(*durable, *quick_to_load, replicas=2))
        # Only clients and workers go through the proxies.
        proxies = {port: stack.enter_context(Proxy(port)) for port in group.servers}
        [sentinel], ports = group.sentinels, {port: each.port for port, each in proxies.items()}
        front = stack.enter_context(Proxy(sentinel.port, ports))
        url = group.url.replace(str(sentinel.port), str(front.port))
        queue = stack.enter_context(Queue(group, url, **SETTINGS))
        queue.client.submit("a").abort()  # only a first call gives up at once
        saboteur = Saboteur(queue, proxies, rng, patch)
        plan = rng.sample(faults, len(faults))
        seen = asyncio.run(drive(queue, saboteur, tasks, plan, is_enough))
        performed = [task for task in tasks if not is_enough or task["name"] in seen]
        return audit(queue, saboteur, performed, seen)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in (("--requests", 10_000), ("--faults", 200), ("--seed", 1)):
        parser.add_argument(flag, type=int, default=default)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    cycle = [*FAULTS, *QUICK_FAULTS * 2]  # a slow one stalls everything for seconds
    plan = [cycle[number % len(cycle)] for number in range(arguments.faults)]
    problems, injected, notes = run_chaos(arguments.requests, plan, arguments.seed)
    print(f"{injected.total()} faults: {dict(injected)}")
    print(*(f"{count} {what}" for what, count in sorted(notes.items())), sep="\n")
    print(f"{len(problems)} problems", *problems[:20], sep="\n")
    return bool(problems)


if __name__ == "__main__":
    from tests.support import chaos  # a worker's patch must be importable by its name

    raise SystemExit(chaos.main())
