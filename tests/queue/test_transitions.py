"""The Lua transitions, in seeded random orders, against a model of a few lines."""

import random
from dataclasses import dataclass, field

import pytest

from dfastllm import GenerationError, QueueFullError
from dfastllm.broker import requests
from dfastllm.broker.leases import Heartbeat, Leases, Room, Write
from dfastllm.broker.redis.connection import Connection
from dfastllm.broker.stats import WorkerInfo
from dfastllm.settings import QueueSettings

CAPACITY = 3
INFO = WorkerInfo("w", "model", "fingerprint")


@dataclass
class Model:
    priority: int
    state: str = "new"  # then held, lapsed, released; or the terminal event's type
    token: str | None = None
    attempts: int = 1
    seq: int = 0
    is_aborted: bool = False
    chunks: list = field(default_factory=list)


@pytest.mark.parametrize("seed", range(25))
async def test_the_scripts_agree_with_the_model(queue, seed):
    rng, models, claims = random.Random(seed), {}, []
    connection = Connection(
        QueueSettings(redis_url=queue.url, queue=queue.name, max_pending=CAPACITY)
    )
    leases = Leases(
        connection=connection,
        worker_id="w",
        lease_seconds=999,
        starvation_seconds=999,
        max_attempts=999,
    )
    await leases.sync(heartbeat=Heartbeat(INFO))

    async def submit():
        name = str(rng.randrange(25))
        priority = models[name].priority if name in models else rng.randrange(3)
        waiting = sum(m.state == "new" and m.priority == priority for m in models.values())
        if name not in models and waiting == CAPACITY:
            with pytest.raises(QueueFullError):
                await requests.submit(connection, [(name, b"payload")], priority, None, 1)
            return
        await requests.submit(connection, [(name, b"payload")], priority, None, 1)
        models.setdefault(name, Model(priority))

    async def claim():
        limit, expected = rng.randint(1, 3), []
        free = [(name, m) for name, m in models.items() if m.state in ("new", "lapsed", "released")]
        rank = {"released": 0, "lapsed": 1, "new": 2}
        free.sort(key=lambda p: (p[1].priority, rank[p[1].state], p[0] * (p[1].state != "new")))
        for name, model in free:
            if len(expected) < limit and model.is_aborted:
                model.state, model.token = "aborted", None
            elif len(expected) < limit:
                model.attempts += model.state == "lapsed"
                expected.append((name, model.attempts, model.seq, b"".join(model.chunks)))
        got = (await leases.sync(room=Room(limit))).claims
        assert [(c.request_id, c.attempts, c.seq, c.progress) for c in got] == expected
        for each in got:
            models[each.request_id].state, models[each.request_id].token = "held", each.token
        claims.extend(got)

    async def write():
        own = rng.choice(claims[-8:])
        model = models[own.request_id]
        holds, action = (
            model.token == own.token,
            rng.choice(["renew", "publish", "publish", "finish", "release", "lapse"]),
        )
        data = rng.randbytes(2)
        entry = Write(own, model.seq + 1, data, [data])
        if action == "lapse":
            if holds:
                queue.redis.zadd(f"{queue.prefix}leases:{model.priority}", {own.request_id: 1})
                model.state = "lapsed"
            return
        call = {
            "renew": {"heartbeat": Heartbeat(INFO, [own])},
            "publish": {"writes": [entry]},
            "finish": {"writes": [entry.finishing(GenerationError("done"))]},
            "release": {"writes": [entry.releasing()]},
        }[action]
        synced = await leases.sync(**call)
        hears_abort = model.is_aborted and action in ("renew", "publish")
        assert synced.renewals + synced.writes == [holds * (1 + hears_abort)]
        await leases.sync(**call)  # every script is safe to repeat
        if holds and action == "renew":
            model.state = "held"
        elif holds:
            model.seq, model.chunks = model.seq + 1, [*model.chunks, data]
            if action != "publish":
                model.state, model.token = "failed" if action == "finish" else "released", None
            if action == "release" and model.is_aborted:
                model.state = "aborted"

    async def abort():
        name = str(rng.randrange(25))
        assert await requests.abort(connection, [name]) == [name in models]
        if model := models.get(name):
            model.is_aborted = True
            if model.state in ("new", "lapsed", "released"):
                model.state, model.token = "aborted", None

    for _ in range(150):
        await rng.choice([submit, submit, claim, abort, *[write] * 4 * bool(claims)])()
    await connection.close()

    for name, model in models.items():
        ending = [model.state.encode()] * (model.state in ("failed", "aborted"))
        events = queue.events(name)
        assert [event[b"type"] for event in events] == [b"chunk"] * len(model.chunks) + ending
        assert [event[b"data"] for event in events[: len(model.chunks)]] == model.chunks
        assert (queue.redis.ttl(f"{queue.prefix}request:{name}") > 0) == bool(ending)
    unfinished = sum(model.state not in ("failed", "aborted") for model in models.values())
    assert sum(queue.redis.xlen(f"{queue.prefix}requests:{p}") for p in range(3)) == unfinished


async def test_an_old_backlog_gets_one_place_and_then_urgent_work_goes_first_again(queue):
    connection = Connection(QueueSettings(redis_url=queue.url, queue=queue.name))
    leases = Leases(
        connection=connection,
        worker_id="w",
        lease_seconds=99,
        starvation_seconds=30,
        max_attempts=3,
    )
    await leases.sync(heartbeat=Heartbeat(INFO))
    for number in range(1, 9):  # submitted in 1970
        queue.redis.xadd(
            f"{queue.prefix}requests:7", {"id": f"old-{number}", "payload": "x"}, id=number
        )
    assert [claim.priority for claim in (await leases.sync(room=Room(1))).claims] == [7]
    await requests.submit(connection, [(f"urgent-{n}", b"x") for n in range(4)], 0, None, 4)
    assert [claim.priority for claim in (await leases.sync(room=Room(2))).claims] == [0, 0]
    queue.redis.hset(f"{queue.prefix}queue", "served:7", 0)
    claims = (await leases.sync(room=Room(3))).claims
    assert [(claim.priority, claim.starved) for claim in claims] == [
        (7, True),
        (0, False),
        (0, False),
    ]
    await connection.close()
