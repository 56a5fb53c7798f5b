"""`dfastllm status ID` for a single request."""

import json

from dfastllm import ValidationError
from dfastllm.broker import requests
from dfastllm.broker.leases import Write
from dfastllm.broker.stats import request_status
from tests.support.claimers import bench_on


async def test_status_follows_a_request_from_its_submit_to_its_end(queue):
    def shown(*flags):
        return queue.command("status", "one", *flags).stdout

    async with bench_on(queue) as bench:
        await bench.submit("one", priority=3)
        assert "one: waiting, priority 3, attempt 1, submitted " in (text := shown())
        assert "Stuck: no worker serves" in text
        first, second = await bench.worker("first"), await bench.worker("second")
        await first.claim(1)
        queue.redis.zadd(f"{queue.prefix}leases:3", {"one": 1})
        assert (await request_status(bench.connection, "one"))[1:6] == ("waiting", 3, None, 2, None)
        await second.claim(1)
        assert "one: running on second, priority 3, attempt 2" in shown()
        await second.finish("one")
    facts = json.loads(shown("--json", "--watch"))
    assert (facts.pop("age_seconds") < 600, 3000 < facts.pop("expires_in") <= 3600) == (True, True)
    assert facts == {
        "request_id": "one",
        "state": "completed",
        "priority": 3,
        "detail": None,
        "attempt": 2,
        "worker": "second",
        "finished": True,
    }


async def test_status_tells_the_endings_apart_and_finds_a_dead_letter_after_its_reply(queue):
    async def state(name):
        status = await request_status(bench.connection, name)
        return status.state, status.detail

    async with bench_on(queue) as bench:
        worker = await bench.worker("a", max_attempts=1)
        await bench.worker("larger", 300)
        await bench.submit("failed", "dead", "large", "aborted")
        await worker.claim(3)
        failed, dead, large = (Write(claim, 1) for claim in worker.claims.values())
        error = ValidationError("too long")
        await worker.write(failed.finishing(error), dead.releasing("it broke"))
        await worker.write(large.declining(error, 300, "r"))
        await requests.abort(bench.connection, ["aborted"])
        given_up = "dead", "given up after 1 attempts: it broke"
        assert [await state(name) for name in ("failed", "dead", "large", "aborted")] == [
            ("failed", "ValidationError: too long"),
            given_up,
            ("waiting", "too long"),
            ("aborted", None),
        ]
        queue.redis.delete(f"{queue.prefix}request:dead", f"{queue.prefix}reply:dead")  # it expires
        assert await state("dead") == given_up
        assert "dead: dead, priority 5; given up" in queue.command("status", "dead").stdout

        await bench.submit("dead")
        await worker.claim(1)
        await worker.write(Write(worker.claims["dead"], 1).finishing(error))
        assert await state("dead") == ("failed", "ValidationError: too long")
    missing = queue.command("status", "other")
    assert (missing.returncode > 0, "no job or request other" in missing.stderr) == (True, True)
