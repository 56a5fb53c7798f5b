"""What has been stored since 0.2: tables' columns, scores, deferred work and the newer routes."""

import csv
import json
import shutil

import pyarrow.parquet
import pytest

from dfastllm.api.scores import read_score
from tests.gateway.support import KEY, RESPONSES, GatewayProcess, ended, lines_of
from tests.release.snapshots import restore
from tests.release.stored import CALLS, LABEL
from tests.support.queues import Queue
from tests.support.server import Server
from tests.support.tiny import FIXTURES, chat

RECORDS = sorted(path.parent for path in FIXTURES.glob("stored/*/additions.json"))


@pytest.fixture(scope="module", params=RECORDS, ids=lambda folder: folder.name)
def folder(request):
    return request.param


@pytest.fixture(scope="module")
def keys(folder):
    return json.loads((folder / "additions.json").read_text())


@pytest.fixture(scope="module")
def stored(keys):
    with Server() as server, Queue(server, name="stored") as queue:
        restore(queue, keys)
        queue.worker()
        yield queue


def test_a_thought_replays(stored):
    handle = stored.client.get("thought")
    [choice] = handle.result().outputs
    assert (choice.reasoning, choice.text) == ("Let me ponder", "Hello there")
    assert "".join(chunk.new_reasoning for chunk in handle.stream()) == choice.reasoning


def test_parked_requests_and_a_held_job_are_served(stored, keys):
    assert {"lane:5: 64 0 ", "lane:7:held"} <= keys.keys()
    assert "unread_by" in keys["request:unread"][1] and "held" in keys["job:held"][1]
    outputs = [stored.client.get(name).result() for name in ("in-the-way", "large", "unread")]
    assert [output.outputs[0].text for output in outputs] == ["789", "123", "345"]
    assert [row["text"] for row in stored.client.get_job("held").results(timeout=60)] == [
        "123",
        "345",
    ]


def test_a_waiting_score_is_served(stored):
    [fresh] = stored.client.score(chat("sort 312"), ["123"], samples=8)
    score = read_score(stored.client.get("score").result())
    assert (score.logprob, score.is_greedy) == (pytest.approx(fresh.logprob, abs=1e-4), True)


def test_a_row_keeps_its_own_form_and_system_message(stored):
    [row] = stored.client.get_job("form").results(timeout=60)
    messages = [{"role": "system", "content": "Sort."}, *chat("sort 312")]
    assert row["usage"]["prompt_tokens"] == len(stored.client.generate(messages).prompt_token_ids)
    assert row["fields"] == {"first": row["text"][0], "second": row["text"][2]}


def test_a_job_of_openai_lines_is_answered_in_that_format(stored):
    [answer] = stored.client.get_job("lines").results(timeout=60)
    [choice] = answer["response"]["body"]["choices"]
    assert (answer["custom_id"], choice["message"]["content"]) == ("a", "123")


@pytest.mark.parametrize("job_id", ["answered-files", "waiting-files"])
def test_a_job_keeps_its_columns_and_their_types(stored, job_id, tmp_path):
    output = tmp_path / "out.parquet"
    done = stored.command("results", job_id, "--wait", "--keep-types", "-o", output)
    assert done.returncode == 0, done.stderr
    table = pyarrow.parquet.read_table(output, columns=["id", "input", "name", "age"])
    assert table.to_pylist() == [
        {"id": 1, "input": {"who": "hnqytv", "years": 45}, "name": "hnqytv", "age": 45},
        {"id": 2, "input": {"who": "glyjzj", "years": 46}, "name": "glyjzj", "age": 46},
    ]


def test_an_interrupted_labelling_run_resumes(stored, folder, tmp_path):
    for name in ("in.csv", "labels.csv", "labels.csv.resume"):
        shutil.copy(folder / name, tmp_path)
    before = (tmp_path / "labels.csv").read_bytes()
    done = stored.command(*LABEL, cwd=tmp_path)
    assert f"Resuming: {len(before.splitlines()) - 1} of 9" in done.stderr
    after = (tmp_path / "labels.csv").read_bytes()
    assert after.startswith(before)
    rows = list(csv.DictReader(after.decode("utf-8-sig").splitlines()))
    assert [(row["text"], row["team"]) for row in rows] == [(f"01{n}", "é") for n in range(1, 10)]
    assert all(float(row[f"p_{row['text']}"]) > 0.5 for row in rows)


def test_the_gateway_repeats_its_answers_and_finishes_a_batch_of_responses(stored, keys):
    with GatewayProcess(*stored.flags, "--api-key", KEY) as gateway:
        response, scores = (
            json.loads(gateway.fetch("POST", route, body, Idempotency_Key=str(number))[1])
            for number, (route, body) in enumerate(CALLS.items())
        )
        [batch] = gateway.client.batches.list()
        [answer] = lines_of(gateway.client, ended(gateway.client, batch).output_file_id)
    created = {
        int(value["created"]) // 1000 for _, value in (keys[k] for k in keys if "once:" in k)
    }
    assert response["created_at"] in created
    assert [score["is_greedy"] for score in scores["data"]] == [True, False]
    assert batch.endpoint == RESPONSES
    for body in (response, answer["response"]["body"]):
        assert body["output"][0]["content"][0]["text"] == "123"
