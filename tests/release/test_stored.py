"""What each release stored must open in this one."""

import json
import shutil

import pytest

from tests.gateway.support import KEY, GatewayProcess, ended, lines_of
from tests.release.snapshots import restore
from tests.release.stored import RUN
from tests.support.queues import Queue
from tests.support.server import Server
from tests.support.tiny import FIXTURES, chat, slow

STORED = FIXTURES / "stored"
RECORDS = sorted(path.parent for path in STORED.glob("*/keys.json"))


@pytest.fixture(scope="module", params=RECORDS, ids=lambda folder: folder.name)
def folder(request):
    return request.param


@pytest.fixture(scope="module")
def stored(folder):
    with Server() as server, Queue(server, name="stored") as queue:
        restore(queue, json.loads((folder / "keys.json").read_text()))
        queue.worker()
        yield queue


def test_a_reply_replays(stored):
    handle = stored.client.get("answered")
    [choice] = handle.result().outputs
    assert "".join(chunk.new_text for chunk in handle.stream()) == choice.text == "321"
    assert [each.token for each in choice.logprobs] == ["3", "2", "1"]
    assert stored.client.get("aborted").result().outputs[0].finish_reason == "abort"


def test_a_waiting_request_is_served(stored):
    assert [each.text for each in stored.client.get("waiting").result().outputs] == ["1234"] * 2


def test_a_dead_workers_request_goes_on_from_its_saved_tokens(stored):
    handle = stored.client.get("running")
    output, fresh = handle.result(), stored.client.generate(chat("copy 123456789"), slow(96))
    assert output.outputs[0].token_ids == fresh.outputs[0].token_ids
    chunks = list(handle.stream())
    assert "".join(chunk.new_text for chunk in chunks) == output.outputs[0].text
    counts = [chunk.unmasked_count for chunk in chunks]
    assert (counts, output.metrics.attempts) == (sorted(set(counts)), 2)


def test_a_job_finishes(stored):
    first, bad, last = stored.client.get_job("job").results(timeout=60)
    assert (first["text"], bad["error"]["type"]) == ("123", "ValidationError")
    assert (last["id"], last["text"], last["input"]) == ("last", "456", {"team": "é"})


def test_an_interrupted_run_resumes(stored, folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    before = (tmp_path / "out.jsonl").read_text()
    done = stored.command(*RUN, cwd=tmp_path)
    assert f"Resuming: {len(before.splitlines())} of 9" in done.stderr
    after = (tmp_path / "out.jsonl").read_text()
    assert after.startswith(before)
    texts = [json.loads(row)["text"] for row in after.splitlines()]
    assert texts == [f"01{n}" for n in range(1, 10)]


def test_a_finished_batch_opens_and_an_open_one_finishes(stored):
    with GatewayProcess(*stored.flags, "--api-key", KEY) as gateway:
        client, texts = gateway.client, []
        for batch in client.batches.list():
            [answer] = lines_of(client, ended(client, batch).output_file_id)
            texts.append(answer["response"]["body"]["choices"][0]["message"]["content"])
            assert lines_of(client, batch.input_file_id)[0]["custom_id"] == "a"
    assert texts == ["123", "123"]
