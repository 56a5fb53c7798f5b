"""Release 0.1's real code beside this one's. The records in `fixtures/stored` need no history."""

import csv
import json
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.gateway.support import ask, batch_when, ended, line, lines_of, question, start_batch
from tests.release import programs
from tests.release.releases import NO_HISTORY, Release01, ThisRelease
from tests.release.saved_tokens import KINDS_OF_0_1, begin, check_same_answer, named
from tests.support.chaos import find_old_tree
from tests.support.queues import Queue
from tests.support.tiny import FIXTURES, LLADA, chat, greedy
from tests.support.waiting import until

NEW = ThisRelease()
KINDS = KINDS_OF_0_1["tiny-llada"]
OUTPUTS_OF_0_1 = FIXTURES / "stored/0.1-kinds/kinds-tiny-llada.json"
RELATIVE = "tests/fixtures/tiny-llada"  # the same model, under a name that tells its worker apart
NO_DRAIN = ("--drain-seconds", 0)
DIGITS, SORTED = [f"{n}0" for n in range(11, 20)], [f"01{n}" for n in range(1, 10)]
SORT = ("in.csv", "--template", "sort {digits}", "--max-tokens", 16)


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    if not (tree := find_old_tree(tmp_path_factory.mktemp("release"))):
        pytest.skip(NO_HISTORY)
    with Release01(tree) as release:
        yield release


@pytest.fixture(params=["0.1", "this release"])
def release(request):
    return request.getfixturevalue("old") if request.param == "0.1" else NEW


@pytest.fixture(scope="module")
def paced(server):
    """A new worker that leaves time to interfere."""
    with Queue(server) as queue:
        queue.worker(step_seconds=0.02)
        yield queue


@pytest.fixture
def folder(tmp_path):
    rows = "".join(f"{digits},é\n" for digits in DIGITS)
    (tmp_path / "in.csv").write_text(f"digits,team\n{rows}", encoding="utf-8-sig")
    return tmp_path


def texts(path):
    return [row["text"] for row in csv.DictReader(path.read_text().splitlines())]


def batch_texts(client, batch):
    lines = lines_of(client, ended(client, batch).output_file_id)
    return [each["response"]["body"]["choices"][0]["message"]["content"] for each in lines]


def check_answers(outputs):
    expected = json.loads(OUTPUTS_OF_0_1.read_text())["outputs"]
    for name, output in outputs.items():
        check_same_answer(output, expected[name.partition(".")[2]])


def test_the_old_code_is_what_runs(old, paced):
    version, path = old.call(programs.identify, paced)
    assert (version, path.endswith("/release/dfastllm/__init__.py")) == ("0.1.0", True)


@pytest.mark.parametrize(
    "program",
    [
        *(programs.generate, programs.stream, programs.use_asyncio),
        *(programs.abort, programs.meet_errors, programs.run_a_job),
    ],
)
def test_a_program_for_0_1_works_with_a_new_worker(release, paced, program):
    release.call(program, paced)
    until(lambda: not paced.leaks())


def test_the_commands_of_0_1_work_with_a_new_worker(release, paced, folder):
    def run(*arguments, status=0):
        done = release.command(paced, *arguments, cwd=folder)
        assert done.returncode == status, done.stderr
        return done.stdout

    assert run("generate", "reverse 123", "--max-tokens", 16) == "321\n"
    run("run", *SORT, "-o", "run.csv")
    assert texts(folder / "run.csv") == SORTED
    modes = json.loads(run("compare", *SORT, "--sample", 2, "--json"))["modes"]
    assert [(mode["agreement"], mode["failed"]) for mode in modes] == [(1, 0)] * 4

    job = run("submit", *SORT).strip()
    run("results", job, "--wait", "-o", "results.csv")
    assert texts(folder / "results.csv") == SORTED
    assert json.loads(run("status", job, "--json"))["completed"] == 9
    status = json.loads(run("status", "--json"))
    assert ([worker["model"] for worker in status["workers"]], status["problems"]) == ([LLADA], [])
    run("delete", job)
    run("status", job, status=2)

    # Its new worker polls for no abort of a job that a new client sent, and must find it anyway.
    job = paced.client.submit_job([{"messages": chat("copy 1")}], programs.SLOW)
    until(lambda: paced.redis.exists(f"{paced.prefix}leases:7"))
    run("abort", job.job_id)
    assert json.loads(run("results", job.job_id, "--wait", status=1))["finish_reason"] == "abort"
    run("retry", job.job_id)
    assert job.status().pending == 1
    run("delete", job.job_id)

    payload = b"\x82\xa1v\x01\xa6prompt\xa11"
    paced.redis.xadd(f"{paced.prefix}requests:5", {"id": "bad id", "payload": payload})
    until(lambda: paced.redis.exists(f"{paced.prefix}dead"))
    assert "its id is not" in json.loads(run("dead", "--json"))["reason"]
    assert paced.client.get(run("dead", "retry").strip()).result().prompt == "1"
    assert run("dead") == ""
    until(lambda: not paced.leaks())


def test_a_client_of_0_1_reads_answers_that_hold_new_things(old, paced):
    label = greedy(one_of=["123", "132"], probabilities=True, logprobs=1)
    paced.client.submit(chat("sort 312"), label, request_id="label")
    paced.client.submit(chat("sort 312"), greedy(form="[[a: 1|2]]2[[b: 1]]"), request_id="form")
    outputs = old.call(programs.read, paced, ["label", "form"])
    assert [output["outputs"][0]["text"] for output in outputs.values()] == ["123", "123"]
    job = paced.client.submit_job([{"digits": "312"}], label, template="sort {digits}")
    assert [row["text"] for row in old.call(programs.read_job, paced, job.job_id)] == ["123"]


def test_the_gateway_of_0_1_works_with_a_new_worker(old, paced):
    with old.gateway(paced) as client:
        assert [model.id for model in client.models.list()] == [LLADA]
        [choice] = ask(client, logprobs=True, top_logprobs=1).choices
        assert [each.token for each in choice.logprobs.content] == [*choice.message.content]
        chunks = list(ask(client, stream=True))
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "123"
        with pytest.raises(openai.BadRequestError, match="too long"):
            ask(client, "1" * 600)
        assert batch_texts(client, start_batch(client, [line("a")])) == ["123"]


def test_an_upgrade_in_the_documented_order_loses_nothing(old, queue, folder):
    old.worker(queue, *NO_DRAIN, "--priorities", 7, stalls_after=3)
    run = old.start(queue, "run", *SORT, "-o", "out.csv", "--window", 1, cwd=folder)
    until(lambda: (folder / "out.csv").exists() and texts(folder / "out.csv"))
    run.send(signal.SIGINT)
    assert run.wait() == 3
    before = (folder / "out.csv").read_bytes()

    rows, fields = [{"digits": digits} for digits in DIGITS], {"temperature": 0}
    old.call(programs.submit_job, queue, "job", rows, fields, "sort {digits}")
    begin(old, queue, "tiny-llada", KINDS, *NO_DRAIN)
    once = {"extra_headers": {"Idempotency-Key": "once"}, "model": queue.name}
    with old.gateway(queue) as client, ThreadPoolExecutor() as pool:
        lines = [line(digits, question(f"sort {digits}", model=queue.name)) for digits in DIGITS]
        batch = start_batch(client, lines)
        batch_when(client, batch, lambda now: now.status == "in_progress")
        asking = pool.submit(ask, client, **once)

        # 1. The workers. Every stream that 0.1 began goes on under its client's eyes.
        *old_workers, _ = *queue.workers, queue.worker()
        for worker in old_workers:
            worker.send(signal.SIGTERM)
        outputs = old.call(programs.read, queue, [*named("begun", KINDS)])
        check_answers(outputs)
        assert {(o["model"], o["metrics"]["attempts"]) for o in outputs.values()} == {(LLADA, 1)}
        assert [worker.wait() for worker in old_workers] == [0, 0]
        answer = asking.result()

    # 2. The gateways.
    with NEW.gateway(queue) as client:
        assert batch_texts(client, batch) == SORTED
        assert ask(client, **once).id == answer.id

    # 3. The clients and commands.
    assert [row["text"] for row in queue.client.get_job("job").results(timeout=60)] == SORTED
    done = queue.command("run", *SORT, "-o", "out.csv", cwd=folder)
    assert (done.returncode, "Resuming" in done.stderr) == (0, True), done.stderr
    assert (folder / "out.csv").read_bytes().startswith(before)
    assert texts(folder / "out.csv") == SORTED
    until(lambda: not queue.leaks())


def test_a_mixed_fleet_answers_everything_once(old, queue):
    small = "--max-batch-size", 2
    old.worker(queue, *small, "--model", RELATIVE, step_seconds=0.01)
    queue.worker(*small, step_seconds=0.01)
    rows, models = [{"digits": digits} for digits in DIGITS], set()

    def have_both_answered():
        jobs = [f"{name}-{len(queue.keys())}" for name in ("old", "new")]
        for release, job in zip((old, NEW), jobs, strict=True):
            release.call(programs.submit_job, queue, job, rows, {"temperature": 0}, "sort {digits}")
        handles = queue.client.submit_batch([chat(f"sort {each}") for each in DIGITS], greedy())
        assert [handle.result().outputs[0].text for handle in handles] == SORTED
        assert all(len(queue.events(handle.request_id)) == 1 for handle in handles)
        for release, job in zip((NEW, old), jobs, strict=True):
            assert [row["text"] for row in release.call(programs.read_job, queue, job)] == SORTED
            assert queue.redis.xlen(f"{queue.prefix}job:{job}:results") == len(rows)
        models.update(handle.result().model for handle in handles)
        return models == {LLADA, RELATIVE}

    until(have_both_answered)
    until(lambda: not queue.leaks())


def test_a_worker_of_0_1_finishes_what_a_new_one_began(old, queue):
    # The upgrade page warns of these: 0.1 answers them otherwise, or cannot go on from their logs.
    left_out = ("label", "long", "regex", "schema", "special")
    kinds = {name: each for name, each in KINDS.items() if name not in left_out}
    new = begin(NEW, queue, "tiny-llada", kinds, *NO_DRAIN)
    old.worker(queue)
    new.send(signal.SIGTERM)
    outputs = NEW.call(programs.read, queue, [*named("begun", kinds)])
    check_answers(outputs)
    assert {output["model"] for output in outputs.values()} == {LLADA}
