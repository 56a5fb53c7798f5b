"""Record what this version stores: `python -m tests.release.stored tests/fixtures/stored/NAME`."""

import json
import signal
import subprocess
import sys
from pathlib import Path

from tests.gateway.support import KEY, GatewayProcess, ended, line, question, start_batch
from tests.support.queues import COMMAND, Queue
from tests.support.server import Server
from tests.support.tiny import chat, greedy, slow
from tests.support.waiting import until

MODEL = "tests/fixtures/tiny-llada"
DECADES = 10**9  # so that nothing in a record expires
RUN = ("run", "in.jsonl", "-o", "out.jsonl", "--template", "sort {digits}", "--max-tokens", "16")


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


def record(folder, queue):
    flags = ("--model", MODEL, "--worker-name", "recorded", "--lease-seconds", 1)
    worker = queue.worker(*flags, "--max-batch-size", 2, step_seconds=0.05)
    client = queue.client
    client.submit(chat("reverse 123"), greedy(logprobs=2), request_id="answered").result()

    (folder / "in.jsonl").write_text("".join(f'{{"digits": "{n}0"}}\n' for n in range(11, 20)))
    run = subprocess.Popen([*COMMAND, *RUN, "--window", "1", *queue.flags], cwd=folder)
    until(lambda: (out := folder / "out.jsonl").exists() and out.read_text().count("\n") > 1)
    run.send_signal(signal.SIGINT)
    run.wait()

    constants = {"openai.schemas.KEEP_SECONDS": DECADES}
    with GatewayProcess(*queue.flags, "--api-key", KEY, constants=constants) as gateway:
        lines = [line("a", question("sort 312", model=MODEL))]
        ended(gateway.client, start_batch(gateway.client, lines))

        # These rows cannot start before the worker dies: it is full of more urgent requests.
        rows = [{"messages": chat("copy 123"), "priority": 0}, {"bad": "row"}]
        rows += [{"messages": chat("copy 456"), "id": "last", "team": "é"}]
        client.submit(chat("copy 123456789"), slow(96), priority=0, request_id="running")
        other = client.submit(chat("copy 1"), slow(96), priority=0, request_id="aborted")
        job = client.submit_job(rows, greedy(), "job")
        next(other.stream())
        until(lambda: queue.saved_steps("running") > 5)
        worker.kill()
        assert not job.status().finished
        until(lambda: not queue.redis.exists(*queue.redis.keys(f"{queue.prefix}worker:*"), "-"))
        other.abort()
        client.submit(chat("sort 4231"), greedy(n=2, seed=2**62), request_id="waiting")
        waiting = start_batch(gateway.client, lines, completion_window="9999d")
        until(lambda: gateway.client.batches.retrieve(waiting.id).status == "in_progress")
    (folder / "keys.json").write_text(json.dumps(dump(queue), indent=1) + "\n")


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True)
    retention = {"retention_seconds": DECADES, "job_retention_seconds": DECADES}
    with Server() as server, Queue(server, name="stored", **retention) as own:
        record(Path(sys.argv[1]), own)
