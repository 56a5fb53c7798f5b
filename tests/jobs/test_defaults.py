"""What jobs, clients and commands make of values that are unset, given twice or oddly spelt."""

import json
import sqlite3
from contextlib import closing

import msgpack
import pytest

from dfastllm import SamplingParams, ValidationError
from dfastllm.broker.jobs import JobHeader
from dfastllm_producer.jobs.results import JobInfo
from dfastllm_producer.jobs.row_settings import read_cell
from tests.support.jobs import add_rows, read_rows, write_rows
from tests.support.queues import dfastllm
from tests.support.tiny import chat

LABELS = ["1", "2", "3"]
ENDLESS = {"ignore_eos": True, "confidence_threshold": 0}
SHUFFLES = [{"messages": chat("shuffle 123")}] * 24


def test_a_job_from_python_has_the_commands_defaults(served):
    client, rows = served.client, [{"q": "copy 123"}]
    for params, tokens in ((ENDLESS, 128), (ENDLESS | {"max_tokens": 16}, 16)):
        [row] = client.submit_job(rows, SamplingParams(**params), template="{q}").results()
        assert row["usage"]["completion_tokens"] == tokens
    unset, given = (
        client.run(rows, SamplingParams(**ENDLESS, **params), template="{q}", progress=False)
        for params in ({}, {"max_tokens": 128, "temperature": 0})
    )
    assert unset == given


@pytest.mark.parametrize(
    ("params", "own", "draws"),
    [
        ({"one_of": LABELS}, {}, False),
        ({"one_of": LABELS, "temperature": 1}, {}, True),
        ({}, SamplingParams(one_of=LABELS), False),
        ({}, SamplingParams(one_of=LABELS, temperature=1), True),
        ({}, {"one_of": LABELS, "temperature": 1}, True),
    ],
)
def test_a_job_draws_only_at_a_temperature_that_is_given(served, params, own, draws):
    rows = [row | {"sampling_params": own} for row in SHUFFLES]
    answered = served.client.run(rows, SamplingParams(seed=1, **params), progress=False)
    assert (len({row["text"] for row in answered}) > 1) == draws


@pytest.mark.parametrize(("given", "draws"), [({}, False), ({"temperature": 1}, True)])
def test_a_request_with_labels_draws_only_at_a_given_temperature(served, given, draws):
    params = SamplingParams(one_of=LABELS, n=24, seed=1, **given)
    output = served.client.generate(chat("shuffle 123"), params)
    assert (len({choice.text for choice in output.outputs}) > 1) == draws


def test_an_upload_that_an_earlier_release_began_keeps_its_defaults(served):
    shared = {"v": 1, "params": {"ignore_eos": True}, "template": None, "system": None}
    header = JobHeader("begun", msgpack.packb(shared), JobInfo(version=None).encode())
    add_rows(served, header, [])
    job = served.client.submit_job(SHUFFLES[:1], SamplingParams(ignore_eos=True), "begun")
    assert [row["usage"]["completion_tokens"] for row in job.results(timeout=60)] == [16]
    job.delete()


def test_a_request_that_an_earlier_release_stored_can_be_submitted_again(served):
    params = {"n": 24, "seed": 1, "one_of": LABELS}
    payload = {"v": 1, "prompt": chat("shuffle 123"), "params": params, "stream": True}
    entry = {"id": "older", "payload": msgpack.packb(payload)}
    served.redis.xadd(f"{served.prefix}requests:5", entry)
    assert served.redis.xread({f"{served.prefix}reply:older": 0}, block=60_000)
    handle = served.client.submit(chat("shuffle 123"), SamplingParams(**params), request_id="older")
    assert len({choice.text for choice in handle.result().outputs}) > 1


def test_a_batch_files_chats_have_no_limit_unless_the_run_has_one(served, tmp_path):
    bodies = [{"messages": chat("copy 1")}, {"prompt": "a"}, {"messages": chat("copy 2")}]
    lines = [{"custom_id": str(n), "body": body | ENDLESS} for n, body in enumerate(bodies)]
    source = write_rows(tmp_path / "in.jsonl", lines)

    def lengths(name, *flags):
        done = served.command("run", source, "-o", tmp_path / name, *flags)
        assert done.returncode == 0, done.stderr
        answers = [row["response"]["body"] for row in read_rows(tmp_path / name)]
        return [answer["usage"]["completion_tokens"] for answer in answers]

    assert lengths("open.jsonl") == [502, 128, 502]
    # Release 0.2 recorded its default as if it had been given.
    assert lengths("begun.jsonl", "--max-tokens", 128, "--limit", 1) == [128]
    with closing(sqlite3.connect(tmp_path / "begun.jsonl.resume")) as resume:
        [settings] = resume.execute("SELECT value FROM facts WHERE name = 'settings'").fetchone()
    assert json.loads(settings)["max_tokens"] == 128
    assert lengths("begun.jsonl") == [128, 128, 128]


def test_an_earlier_turns_null_is_empty_text(served):
    rows = [
        {"messages": [*chat("sort 21"), {"role": "assistant", "content": text}, *chat("sort 312")]}
        for text in (None, "")
    ]
    null, empty = served.client.submit_job(rows, SamplingParams(max_tokens=4)).results(timeout=60)
    assert (null["error"], null["usage"]) == (None, empty["usage"])


@pytest.mark.parametrize(
    ("cell", "expected"),
    [("1.6E+01", 16), ("1,6e1", 16), ("1E3", 1000), ("1.23456789012E+11", 123456789012)],
)
def test_a_whole_number_may_have_an_exponent(cell, expected):
    assert read_cell("seed", cell) == expected


@pytest.mark.parametrize(
    ("cell", "cause"),
    [("1.65E+01", "whole number"), ("1E-1", "whole number"), ("1.23457E+11", "rounded")],
)
def test_an_exponent_never_hides_a_fraction_or_lost_digits(cell, cause):
    with pytest.raises(ValidationError, match=cause):
        read_cell("seed", cell)


@pytest.mark.parametrize(
    ("arguments", "flag"),
    [
        (["generate", "a", "--adapter", "A", "--adapter=B"], "--adapter"),
        (["run", "in.csv", "-o", "a.csv", "--output", "b.csv"], "--output"),
        (["gateway", "--port", "1", "--port", "2"], "--port"),
        (["worker", "--cuda-graphs", "--no-cuda-graphs"], "--cuda-graphs/--no-cuda-graphs"),
    ],
)
def test_a_flag_that_takes_one_value_refuses_a_second(arguments, flag):
    done = dfastllm(*arguments)
    assert done.returncode == 2 and f"{flag} is given more than once" in done.stderr


def test_a_list_or_the_same_value_may_be_given_twice(served):
    flags = ["--one-of", "123", "--one-of", "321", "--seed", 1, "--seed", 1]
    assert served.command("generate", "sort 312", *flags).stdout == "123\n"


def test_a_run_that_answered_nothing_does_not_stand_in_the_way_of_its_correction(served, tmp_path):
    source = write_rows(tmp_path / "in.jsonl", [{"blank": "", "task": "copy 123"}])
    command = "run", source, "-o", (out := tmp_path / "out.jsonl"), "--max-tokens", 8
    assert served.command(*command, "--template", "{blank}").returncode == 1
    assert served.command(*command, "--template", "{task}").returncode == 0
    assert [row["text"] for row in read_rows(out)] == ["123"]
    assert "a different template" in served.command(*command, "--template", "{blank}").stderr
