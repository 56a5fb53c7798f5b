"""Each kind of request that a release left answered, waiting or begun."""

import json

import msgpack
import pytest

from dfastllm import SamplingParams
from dfastllm.api.scores import ScoreParams
from tests.release import saved_tokens
from tests.release.saved_tokens import check_same_answer
from tests.release.snapshots import restore
from tests.support.queues import Queue
from tests.support.tiny import FIXTURES

RECORDS = sorted(FIXTURES.glob("stored/*/kinds-*.json"))
# Answered otherwise since 0.1: a spelt special token is text, and a long canvas is not fed whole.
CORRECTED = {"special", "long"}


@pytest.fixture(scope="module", params=RECORDS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def record(request):
    return json.loads(request.param.read_text())


@pytest.fixture(scope="module")
def stored(server, record):
    with Queue(server) as queue:
        restore(queue, record["keys"])
        queue.worker("--model", FIXTURES / record["model"])
        yield queue


def read(queue, record, state):
    names = [key.removeprefix("request:") for key in record["keys"] if f"request:{state}." in key]
    assert names
    return saved_tokens.read(queue, names)


def without_additions(value, old):
    """Drop the keys of maps that `old` lacks, at any depth."""
    if isinstance(value, dict) and isinstance(old, dict):
        return {name: without_additions(value[name], old[name]) for name in old}
    if isinstance(value, list) and isinstance(old, list):
        return [without_additions(*pair) for pair in zip(value, old, strict=True)]
    return value


def shape(value):
    if isinstance(value, dict):
        return {name: shape(each) for name, each in value.items()}
    return [*map(shape, value)] if isinstance(value, list) else type(value)


def test_an_answer_reads_as_it_did(stored, record):
    outputs = read(stored, record, "answered")
    assert without_additions(outputs, record["outputs"]) == record["outputs"]


@pytest.mark.parametrize(("state", "attempts"), [("waiting", 1), ("begun", 2)])
def test_a_request_gets_the_answer_that_its_release_gave(stored, record, state, attempts):
    for kind, output in read(stored, record, state).items():
        assert output["metrics"]["attempts"] == attempts, kind
        if state == "begun" or kind not in CORRECTED:
            check_same_answer(output, record["outputs"][kind])


def test_a_new_reply_holds_all_that_the_old_one_did_in_the_same_shape(stored, record):
    """So the old release's clients can read it, even where its code is not at hand to show that."""
    for kind in record["outputs"].keys() - CORRECTED:
        stored.client.get(f"waiting.{kind}").result()
        old, new = (stored.events(f"{state}.{kind}")[-1] for state in ("answered", "waiting"))
        assert (new.keys() >= old.keys(), new[b"fingerprint"]) == (True, old[b"fingerprint"])
        old, new = (msgpack.unpackb(event[b"data"]) for event in (old, new))
        assert (new["v"], shape(without_additions(new, old))) == (old["v"], shape(old)), kind
    for kind in (key.partition(".")[2] for key in record["keys"] if "reply:begun." in key):
        stored.client.get(f"begun.{kind}").result()
        events, (_, saved) = stored.events(f"begun.{kind}"), record["keys"][f"reply:begun.{kind}"]
        old, new = (msgpack.unpackb(events[first][b"data"]) for first in (0, len(saved)))
        types = [{name: type(chunk[name]) for name in old} for chunk in (old, new)]
        assert (new["v"], types[1]) == (old["v"], types[0]), kind


@pytest.mark.parametrize(("key", "kind"), [("params", SamplingParams), ("score", ScoreParams)])
def test_every_parameter_is_in_a_record(key, kind):
    recorded = set()
    for path in FIXTURES.glob("stored/*/*.json"):
        for name, (_, entries) in json.loads(path.read_text()).get("keys", {}).items():
            for entry in entries.values() if name.startswith("requests:") else ():
                payload = msgpack.unpackb(entry.get("payload", "\x80").encode("latin-1"))
                recorded |= payload.get(key, {}).keys()
    assert kind.model_fields.keys() - recorded == set()
