"""Copying a queue's keys to JSON and back, and cutting work off where it has left some."""

import json
import signal
import subprocess
from contextlib import contextmanager

from tests.gateway.support import KEY, GatewayProcess
from tests.support.queues import COMMAND, Queue
from tests.support.server import Server
from tests.support.waiting import until

DECADES = 10**9  # so that nothing in a record expires
SHORT_LEASE = ("--lease-seconds", 1)


def dump(queue):
    """JSON, with a character for each byte. Redis's own format differs between servers."""
    redis = queue.redis
    readers = {
        b"string": redis.get,
        b"list": lambda key: redis.lrange(key, 0, -1),
        b"hash": redis.hgetall,
        b"zset": lambda key: {name: str(n) for name, n in redis.zscan_iter(key)},
        b"stream": lambda key: dict(redis.xrange(key)),
    }
    kinds = {key: redis.type(queue.prefix + key) for key in sorted(queue.keys())}
    return _recode({key: [t, readers[t](queue.prefix + key)] for key, t in kinds.items()}, bytes)


def restore(queue, keys):
    for name, stored in keys.items():
        key, (kind, value) = queue.prefix + name, _recode(stored, str)
        if kind == b"string":
            queue.redis.set(key, value)
        elif kind == b"list":
            queue.redis.rpush(key, *value)
        elif kind == b"hash":
            queue.redis.hset(key, mapping=value)
        elif kind == b"zset":
            queue.redis.zadd(key, {member: float(score) for member, score in value.items()})
        else:
            for entry_id, fields in value.items():
                queue.redis.xadd(key, fields, id=entry_id)


def _recode(value, kind):
    if isinstance(value, kind):
        return value.decode("latin-1") if kind is bytes else value.encode("latin-1")
    if isinstance(value, dict):
        return {_recode(name, kind): _recode(each, kind) for name, each in value.items()}
    return [_recode(each, kind) for each in value] if isinstance(value, list) else value


def save(path, value):
    path.write_text(json.dumps(value, indent=1) + "\n")


@contextmanager
def lasting_queue():
    retention = {"retention_seconds": DECADES, "job_retention_seconds": DECADES}
    with Server() as server, Queue(server, name="stored", **retention) as queue:
        yield queue


def lasting_gateway(queue, *flags, constants=None):
    flags += "--api-key", KEY, "--retention-seconds", DECADES, "--job-retention-seconds", DECADES
    constants = {"openai.schemas.KEEP_SECONDS": DECADES, **(constants or {})}
    return GatewayProcess(*queue.flags, *flags, constants=constants)


def interrupt(queue, folder, arguments, output):
    run = subprocess.Popen([*COMMAND, *arguments, "--window", "1", *queue.flags], cwd=folder)
    until(lambda: (out := folder / output).exists() and out.read_text().count("\n") > 2)
    run.send_signal(signal.SIGINT)
    assert run.wait() == 3


def kill(queue, *workers):
    for worker in workers:
        worker.kill()
    until(lambda: not any(key.startswith(("worker", "kinds")) for key in queue.keys()))
