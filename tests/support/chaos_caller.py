"""What a user of the queue does in a chaos run."""

import asyncio
import json
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from dfastllm import BrokerError, DFastLLMError, NotFoundError, QueueFullError, SamplingParams
from dfastllm.cli.root import Exit

PATIENCE_SECONDS = 300
SETTINGS = {"reconnect_seconds": PATIENCE_SECONDS, "retention_seconds": 86400}


async def perform(client, task):
    """Return a request's or a job's texts, and the losses that it was told of on the way."""
    seen = {"name": task["name"], "texts": None, "losses": []}
    while seen["texts"] is None and len(seen["losses"]) < 10:
        try:
            seen["texts"] = await (_job if "rows" in task else _request)(client, task)
        except QueueFullError:
            await asyncio.sleep(0.1)
        except (NotFoundError, BrokerError) as error:  # each says to submit or read it again
            seen["losses"].append(error.message)
        except DFastLLMError as error:
            seen["texts"] = [repr(error)]
    return seen


def run_and_update(queue, task):
    """Run a file, change it, and update the output. Return that as `perform` does."""
    seen = {"name": task["name"], "texts": None, "losses": []}
    with tempfile.TemporaryDirectory(prefix="dfastllm-test-") as folder:
        source, output = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        command = "run", source, "-o", output, "--priority", task["priority"]
        _write(source, task["first_rows"])
        _until_done(queue, command)
        _write(source, task["rows"])
        if task["kill_after"]:
            with suppress(subprocess.TimeoutExpired):
                queue.command(*command, "--update", timeout=task["kill_after"])
        reports = _until_done(queue, (*command, "--update"))
        is_undisturbed = len(reports) == 1 and not task["kill_after"]
        if is_undisturbed and f"{task['num_kept']} reused a stored answer" not in reports[0]:
            seen["losses"].append(f"it did not reuse {task['num_kept']} answers: {reports[0]}")
        rows = map(json.loads, output.read_text().splitlines())
        return seen | {"texts": [row.get("error") or row["text"] for row in rows]}


def _write(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def _until_done(queue, command):
    """Repeat a command that stops because Redis is away, and return what each try said."""
    reports, deadline = [], time.monotonic() + PATIENCE_SECONDS
    while True:
        done = queue.command(*command, timeout=PATIENCE_SECONDS)
        reports.append(done.stderr)
        if "Output:" in done.stderr and done.returncode != Exit.UNFINISHED:
            return reports
        assert time.monotonic() < deadline, reports[-1]
        time.sleep(0.5)


async def _request(client, task):
    params = SamplingParams(**task["params"])
    handle = await client.submit(
        task["messages"],
        params,
        request_id=task["name"],
        priority=task["priority"],
        stream=task["stream"],
    )
    if task["abort"]:
        await handle.abort()
    texts = [""] * params.n
    async for chunk in handle.stream(timeout=PATIENCE_SECONDS):
        texts[chunk.index] += chunk.new_text
    return texts


async def _job(client, task):
    job = await client.submit_job(task["rows"], job_id=task["name"], priority=task["priority"])
    for _ in range(PATIENCE_SECONDS // 5):
        with suppress(TimeoutError):
            return [row.get("error") or row["text"] async for row in job.results(timeout=5)]
        if (await job.status()).total is None:
            raise BrokerError("the end of the upload was lost")
    return ["no answer"]
