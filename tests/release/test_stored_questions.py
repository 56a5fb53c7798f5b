"""What has been stored since 0.3: heads, readings, `unset`, duplicates and ledgers."""

import csv
import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import msgpack
import openai
import pytest

from dfastllm import SamplingParams
from dfastllm.broker.wire import RequestMessage
from tests.gateway.support import (
    DECISIONS,
    KEY,
    OTHER_KEY,
    GatewayProcess,
    ended,
    lines_of,
    refused,
    upload,
)
from tests.release.saved_tokens import roughly
from tests.release.snapshots import DECADES, restore
from tests.release.stored_questions import (
    ASK,
    BEGUN,
    RANDOM,
    ROWS,
    SAMPLES,
    SAMPLING,
    UPDATE,
    as_json,
    choice_of,
    key_names,
    log_versions,
    rows_of,
)
from tests.support.jobs import read_rows
from tests.support.queues import Queue
from tests.support.server import Server
from tests.support.tiny import FIXTURES, LLADA, chat, greedy
from tests.support.waiting import until
from tests.support.workers import POISON

RECORDS = sorted(path.parent for path in FIXTURES.glob("stored/*/questions.json"))
SINGLES = sorted(FIXTURES.glob("stored/*/single-*.json"))
HEADS = [
    (folder, model)
    for folder in RECORDS
    for model in json.loads((folder / "answers.json").read_text())
]
CONTEXT = 512
LASTING = "--job-retention-seconds", DECADES  # or the dead letter is trimmed


@pytest.fixture(scope="module", params=RECORDS, ids=lambda folder: folder.name)
def folder(request):
    return request.param


@pytest.fixture(scope="module")
def record(folder):
    return json.loads((folder / "questions.json").read_text())


@pytest.fixture(scope="module")
def expected(record):
    return record["expected"]


@pytest.fixture(scope="module")
def answers(folder):
    return json.loads((folder / "answers.json").read_text())["tiny-llada"]


@pytest.fixture(scope="module")
def stored(record, tmp_path_factory):
    """Its checkpoint asks for greedy sampling, which only what is unset may take."""
    model = shutil.copytree(LLADA, tmp_path_factory.mktemp("greedy") / "tiny-llada")
    config = json.loads((model / "generation_config.json").read_text())
    (model / "generation_config.json").write_text(json.dumps(config | {"do_sample": False}))
    with Server() as server, Queue(server, name="stored") as queue:
        restore(queue, record["keys"])
        assert all(version in log_versions(queue, name) for name, (version, _) in BEGUN.items())
        queue.worker("--model", model, *LASTING)
        yield queue


@pytest.fixture
def files(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "files")


@pytest.mark.parametrize(("release", "model"), HEADS, ids=lambda each: Path(each).name)
def test_a_head_gives_the_answers_that_it_gave(engines, release, model):
    taught = (release / f"taught-{Path(model).name}.json").read_text()
    recorded = json.loads((release / "answers.json").read_text())[model]
    params = SamplingParams(questions=taught, probabilities=True)
    outputs = engines(model).generate_batch(list(recorded), params)
    assert [as_json(each.outputs[0].answers) for each in outputs] == roughly([*recorded.values()])


def test_the_record_has_every_kind_of_head_and_of_answer(folder, answers):
    taught = (q for path in folder.glob("taught-*") for q in json.loads(path.read_text()).values())
    assert {(each["type"], each.get("many"), each["evaluation"]["kept"]) for each in taught} == {
        *((kind, None, "head") for kind in ("choice", "predicate", "score", "span")),
        ("span", True, "head"),
        ("choice", None, "untaught"),
    }
    for name in ("loud", "number", "verb"):
        assert {each[name]["sure"] for each in answers.values()} == {True, False}, name


def test_a_waiting_request_brings_its_heads(stored, answers):
    assert choice_of(stored, "taught")["answers"] == roughly(answers[ROWS[0]["text"]])


@pytest.mark.parametrize("name", ["given", "window", *BEGUN])
def test_a_request_gets_the_answer_that_its_release_gave(stored, expected, name):
    until(lambda: stored.events(name))  # a client finds a plain entry only once it is claimed
    assert choice_of(stored, name) == roughly(expected[name])
    assert stored.client.get(name).result().metrics.attempts == 1 + (name in BEGUN)


@pytest.mark.parametrize("path", SINGLES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_another_models_request_gets_the_answer_that_it_got(queue, path):
    record = json.loads(path.read_text())
    restore(queue, record["keys"])
    queue.worker("--model", FIXTURES / record["model"])
    until(lambda: queue.events("single"))
    assert choice_of(queue, "single") == roughly(record["expected"])


def test_what_was_left_unset_is_the_checkpoints_to_choose(stored, expected):
    until(lambda: stored.events("unset"))
    [choice] = stored.client.generate(RANDOM, greedy()).outputs
    assert choice_of(stored, "unset")["text"] == choice.text != expected["unset"]["text"]


def test_a_request_keeps_its_tenant(record):
    entries = record["keys"]["requests:5"][1].values()
    [entry] = (each for each in entries if each["id"] == "unset")
    stored = (entry[name].encode("latin-1") for name in ("payload", "unset"))
    assert RequestMessage.decode(*stored).tenant == "tenant"


def test_a_long_forms_previews_replay(stored, record, expected):
    events = record["keys"]["reply:form"][1].values()
    assert any("kept_tail" in msgpack.unpackb(each["data"].encode("latin-1")) for each in events)
    chunks = stored.client.get("form").stream()
    assert [chunk.text + chunk.preview for chunk in chunks] == expected["previews"]


@pytest.mark.parametrize("state", ["answered", "waiting"])
@pytest.mark.parametrize("name", ["job", "rows"])
def test_a_job_with_heads_answers_its_duplicate_as_its_original(stored, expected, state, name):
    first, *_, last = rows = rows_of(stored, f"{state}.{name}")
    assert rows == roughly(expected[name])
    assert (last["error"], last["answers"]) == (None, first["answers"])
    assert stored.client.get_job(f"{state}.{name}").status().duplicates == 1


def test_the_queue_names_its_layout(record):
    assert record["keys"]["queue"][1]["layout"] == "1"


def test_an_update_reuses_the_answers_of_a_resume_file(served, files):
    def rows():
        with (files / "answers.csv").open(newline="") as file:
            return [row | {"id": ""} for row in csv.DictReader(file)]

    with closing(sqlite3.connect(files / "answers.csv.resume")) as resume:
        assert resume.execute("PRAGMA user_version").fetchone() == (2,)
    before = rows()
    (files / "answers.csv").unlink()
    assert served.command(*ASK, cwd=files).returncode == 0
    assert rows() == before

    header, *lines = (files / "texts.csv").read_text().splitlines()
    (files / "texts.csv").write_text("\n".join([header, "sort 55", *lines, ""]))
    done = served.command(*ASK, "--update", cwd=files)
    new, *kept = rows()
    assert ("5 reused" in done.stderr, new["verb"], kept) == (True, "sort", before)


def test_an_interrupted_update_goes_on(served, files):
    assert read_rows(files / "updated.jsonl")[0]["text"] == "011"
    done = served.command(*UPDATE, "copy {digits}", cwd=files)
    assert "Resuming: " in done.stderr
    texts = [row["text"] for row in read_rows(files / "updated.jsonl")]
    assert texts == [f"{n}0" for n in range(11, 20)]


def test_a_tables_samples_stay_with_their_ids(served, files, expected):
    resume = files / "samples.resume"
    rows = served.client.run(SAMPLES[::-1], SAMPLING, progress=False, resume=resume)
    assert [row["text"] for row in rows] == expected["samples"][::-1]
    assert len(set(expected["samples"])) > 1


def test_batches_keep_the_heads_and_the_length_that_they_began_with(stored, answers, expected):
    with GatewayProcess(*stored.flags, "--api-key", KEY, "--api-key", OTHER_KEY) as gateway:
        assert key_names(gateway) == expected["key_names"]
        client = gateway.client
        unread, endless, queued = (ended(client, each) for each in client.batches.list())
        [answer] = lines_of(client, endless.output_file_id)
        assert answer["response"]["body"]["usage"]["total_tokens"] == CONTEXT
        loud = answers[ROWS[0]["text"]]["loud"]
        for batch in (unread, queued):
            lines = lines_of(client, batch.output_file_id)
            assert (batch.endpoint, len(lines), batch.request_counts.duplicates) == (
                DECISIONS,
                2,
                1,
            )
            for [answer] in (each["response"]["body"]["answers"] for each in lines):
                assert [answer["probability"], answer["sure"]] == roughly(
                    [loud["confidence"], True]
                )


def test_a_dead_letter_counts_as_storage_and_is_retried_as_it_was_asked(stored, record):
    [(letter, (_, fields))] = (each for each in record["keys"].items() if "letter:" in each[0])
    taken = int(record["keys"][f"storage:{fields['owner']}"][1]["total"])
    stored.redis.expire(stored.prefix + letter, 3600)  # a snapshot has no expiries
    flags = "--api-key", OTHER_KEY, "--max-storage-bytes", taken + 1000
    with GatewayProcess(*stored.flags, "--api-key", KEY, *flags) as gateway:
        error = refused(openai.BadRequestError, upload, gateway.client_with(OTHER_KEY), b"{}")
        assert f"of which {taken:,} are in use" in error.message
        new_id = stored.command("dead", "retry").stdout.strip()
        upload(gateway.client_with(OTHER_KEY), b"{}")
    output = stored.client.get(new_id).result()
    assert output.prompt == chat(POISON)
    assert len(output.prompt_token_ids) + len(output.outputs[0].token_ids) == CONTEXT
