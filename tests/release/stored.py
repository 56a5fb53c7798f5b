"""Record what this version stores: `python -m tests.release.stored tests/fixtures/stored/NAME`."""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

import pyarrow.parquet

from dfastllm.api.scores import ScoreParams
from dfastllm.broker import wire
from tests.gateway.scripted_model import scripted_checkpoint
from tests.gateway.support import RESPONSES, ended, line, question, start_batch
from tests.release import saved_tokens, stored_questions
from tests.release.snapshots import (
    DECADES,
    SHORT_LEASE,
    dump,
    interrupt,
    kill,
    lasting_gateway,
    lasting_queue,
    save,
)
from tests.support.tiny import chat, greedy, slow
from tests.support.waiting import until
from tests.support.workers import lack_min_p

MODEL = "tests/fixtures/tiny-llada"
RUN = ("run", "in.jsonl", "-o", "out.jsonl", "--template", "sort {digits}", "--max-tokens", "16")
LABEL = ("run", "in.csv", "-o", "labels.csv", "--template", "sort {digits}", "--probabilities")
LABEL += tuple(word for n in range(1, 10) for word in ("--one-of", f"01{n}"))
FORM = "[[first: 1|2]]2[[second: 2|3]]"
CALLS = {
    RESPONSES: {"model": "stored", "input": "sort 312", "temperature": 0, "max_output_tokens": 16},
    "/v1/score": {"model": "stored", "messages": chat("sort 312"), "continuations": ["123", "321"]},
}


def record_basics(folder, queue):
    flags = ("--model", MODEL, "--worker-name", "recorded", *SHORT_LEASE)
    worker = queue.worker(*flags, "--max-batch-size", 2, step_seconds=0.05)
    client = queue.client
    client.submit(chat("reverse 123"), greedy(logprobs=2), request_id="answered").result()

    (folder / "in.jsonl").write_text("".join(f'{{"digits": "{n}0"}}\n' for n in range(11, 20)))
    interrupt(queue, folder, RUN, "out.jsonl")

    with lasting_gateway(queue) as gateway:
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
        kill(queue, worker)
        assert not job.status().finished
        other.abort()
        client.submit(chat("sort 4231"), greedy(n=2, seed=2**62), request_id="waiting")
        waiting = start_batch(gateway.client, lines, completion_window="9999d")
        until(lambda: gateway.client.batches.retrieve(waiting.id).status == "in_progress")
    save(folder / "keys.json", dump(queue))


def record_kinds(folder):
    for model, kinds in saved_tokens.KINDS.items():
        with lasting_queue() as queue:
            outputs = saved_tokens.answer(queue, model, kinds, *SHORT_LEASE)
            # Labels and questions end in a pass or two. `stored_questions` cuts longer ones off.
            begun = {n: ask for n, ask in kinds.items() if not {"one_of", "questions"} & {*ask[1]}}
            kill(queue, saved_tokens.begin(queue, model, begun, *SHORT_LEASE))
            saved_tokens.submit(queue, "waiting", kinds)
            record = {"model": model, "outputs": outputs, "keys": dump(queue)}
            save(folder / f"kinds-{Path(model).name}.json", record)


def record_additions(folder, queue):
    """What 0.2 added, beyond the parameters of a request."""
    client = queue.client
    record_thought(queue)
    worker = queue.worker(*saved_tokens.model_flags("tiny-llada"), *SHORT_LEASE, step_seconds=0.1)
    digits = "".join(f"{n}0,é\n" for n in range(11, 20))
    (folder / "in.csv").write_text(f"digits,team\n{digits}", encoding="utf-8-sig")
    interrupt(queue, folder, LABEL, "labels.csv")

    with lasting_gateway(queue) as gateway:
        for number, (route, body) in enumerate(CALLS.items()):
            assert gateway.fetch("POST", route, body, Idempotency_Key=str(number))[0] == 200
        submit_typed_files(queue, "answered-files")
        list(client.get_job("answered-files").results())
        kill(queue, worker)
        record_parked_work(queue)
        lines = [line("a", CALLS[RESPONSES], url=RESPONSES)]
        batch = start_batch(gateway.client, lines, endpoint=RESPONSES, completion_window="9999d")
        until(lambda: gateway.client.batches.retrieve(batch.id).status == "in_progress")

    submit_typed_files(queue, "waiting-files")
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
        print(json.dumps(line("a", question(model=MODEL))), file=file, flush=True)
        flags = "--job-id", "lines", "--job-retention-seconds", DECADES
        assert queue.command("submit", file.name, *flags).returncode == 0
    rows = [{"messages": chat("sort 312"), "system": "Sort.", "sampling_params": {"form": FORM}}]
    client.submit_job(rows, greedy(seed=1), "form")
    score = wire.RequestMessage(chat("sort 312"), ScoreParams(continuation="123", samples=8))
    queue.redis.xadd(f"{queue.prefix}requests:5", {"id": "score", "payload": score.encode()})
    save(folder / "additions.json", dump(queue))


def record_thought(queue):
    folder = Path("build/scripted")
    shutil.rmtree(folder, ignore_errors=True)
    folder.parent.mkdir(exist_ok=True)
    scripted_checkpoint(folder)
    worker = queue.worker("--model", folder, "--worker-name", "recorded", *SHORT_LEASE)
    params = greedy(chat_template_kwargs={"enable_thinking": True})
    queue.client.submit(chat("hi"), params, request_id="thought").result()
    kill(queue, worker)
    shutil.rmtree(folder)


def submit_typed_files(queue, job_id):
    with tempfile.TemporaryDirectory() as folder:
        for number, name in enumerate(("hnqytv", "glyjzj"), start=1):
            table = pyarrow.table({"id": [number], "who": [name], "years": [44 + number]})
            pyarrow.parquet.write_table(table, f"{folder}/{number}.parquet")
        flags = "--template", "json {who} {years}", "--max-tokens", 48, "--expand"
        flags += "--json-schema", json.dumps(saved_tokens.PERSON), "--job-id", job_id
        flags += "--job-retention-seconds", DECADES
        done = queue.command("submit", "1.parquet", "2.parquet", *flags, cwd=folder)
        assert done.returncode == 0, done.stderr


def record_parked_work(queue):
    """A small worker of an older release leaves work for a busy one, and holds a job back."""
    client, flags = queue.client, (*saved_tokens.model_flags("tiny-llada"), *SHORT_LEASE)
    client.submit(chat("copy 789"), greedy(), priority=0, request_id="in-the-way")
    busy = saved_tokens.stalling_worker(queue, 0, *flags, "--max-batch-size", 1)
    until(lambda: queue.redis.exists(f"{queue.prefix}leases:0"))
    client.submit(chat("copy 123"), greedy(n=4), request_id="large")
    client.submit(chat("copy 345"), greedy(min_p=0.1), request_id="unread")
    client.submit_job([{"n": "312"}, {"n": "534"}], greedy(), "held", template="sort {n}")
    queue.redis.config_set("maxmemory", 1)
    small = queue.worker(*flags, "--max-tokens-per-batch", 64, patch=lack_min_p)
    marks = {"request:large": "lane", "request:unread": "lane", "job:held": "held"}
    until(lambda: all(queue.redis.hexists(queue.prefix + k, f) for k, f in marks.items()))
    kill(queue, small, busy)
    queue.redis.config_set("maxmemory", 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    (folder := parser.parse_args().folder).mkdir(parents=True)
    for record in (record_basics, record_additions):
        with lasting_queue() as queue:
            record(folder, queue)
    record_kinds(folder)
    stored_questions.record(folder)


if __name__ == "__main__":
    main()
