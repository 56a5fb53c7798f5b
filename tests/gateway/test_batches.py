import json
import time
import uuid

import msgpack
import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from dfastllm.broker.gateway_records import (
    BatchLease,
    LeaseLostError,
    RecordStore,
    StoredRecord,
    claim_batch,
)
from dfastllm.broker.jobs import JobHeader, QueuedRow, add_rows
from dfastllm.broker.redis.connection import Connection
from dfastllm.settings import QueueSettings
from dfastllm_producer.gateway.access import Keyring
from dfastllm_producer.gateway.records import Batch, File
from tests.gateway.support import (
    CHAT,
    KEY,
    OTHER_KEY,
    TEXT,
    GatewayProcess,
    ask,
    batch_when,
    ended,
    line,
    lines_of,
    question,
    refused,
    slowly,
    start_batch,
    upload,
)
from tests.support.tiny import LLADA, chat
from tests.support.waiting import until
from tests.support.workers import POISON

ASLEEP = question(model="asleep")


def counts(batch):
    return tuple(batch.request_counts.to_dict()[name] for name in ("total", "completed", "failed"))


def test_a_batch_sorts_its_answers_and_its_rejections_into_two_files(fleet, quick):
    first, second = (gateway.client for gateway in fleet)
    schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": [123456]}}}
    lines = [
        line("a", question("reverse 123")),
        line("tools", question(tools=[{"type": "function"}])),
        line("b\u2028é", question("copy 4567", n=2)),
        line("long", question("1" * 600)),
        line("odd", question(**{"self": 1})),
        line("streamed", question(stream=True)),
        line("cut", question(response_format=schema, max_tokens=2)),
    ]
    keep = {"anchor": "created_at", "seconds": 7200}
    created = start_batch(first, lines, metadata={"team": "é"}, output_expires_after=keep)
    assert (created.status, created.expires_at - created.created_at) == ("validating", 86400)

    batch = ended(second, created)
    assert (batch.status, counts(batch), batch.model) == ("completed", (7, 2, 5), LLADA)
    assert batch.metadata == {"team": "é"}
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    answers = {
        each["custom_id"]: ChatCompletion.model_validate(each["response"]["body"])
        for each in lines_of(second, batch.output_file_id)
    }
    texts = {name: [c.message.content for c in each.choices] for name, each in answers.items()}
    assert texts == {"a": ["321"], "b\u2028é": ["4567", "4567"]}
    # The line that was cut short has run too.
    assert batch.usage.output_tokens == 2 + sum(a.usage.completion_tokens for a in answers.values())
    assert batch.usage.input_tokens == ask(first).usage.prompt_tokens + sum(
        each.usage.prompt_tokens for each in answers.values()
    )
    errors = {each["custom_id"]: each["response"] for each in lines_of(first, batch.error_file_id)}
    statuses = {name: response["status_code"] for name, response in errors.items()}
    assert statuses == {"tools": 400, "long": 400, "odd": 400, "streamed": 400, "cut": 500}
    assert "raise max_tokens" in errors["cut"]["body"]["error"]["message"]

    output = first.files.retrieve(batch.output_file_id)
    assert (output.purpose, output.expires_at - output.created_at) == ("batch_output", 7200)
    assert output.bytes == len(first.files.content(output.id).content)
    again = {"input_file_id": output.id, "endpoint": CHAT, "completion_window": "24h"}
    refused(openai.BadRequestError, first.batches.create, **again)
    assert "completed" in refused(openai.BadRequestError, first.batches.cancel, batch.id).message
    until(lambda: not quick.leaks() and f"job:{batch.id}" not in quick.keys())


def test_a_batch_goes_to_its_models_queue_and_keeps_a_workers_fault_to_itself(client):
    prompts = {"fine": "a", "poison": POISON}
    lines = [line(name, {"model": "slow", "prompt": p}, url=TEXT) for name, p in prompts.items()]
    batch = ended(client, start_batch(client, lines, endpoint=TEXT))
    [answer], [error] = (lines_of(client, i) for i in (batch.output_file_id, batch.error_file_id))
    assert Completion.model_validate(answer["response"]["body"]).model == batch.model == "slow"
    assert error["response"]["status_code"] == 500
    assert "poisoned" not in json.dumps(error)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_read(client, encoding):
    text = "\r\n\r\n".join(json.dumps(line(name), ensure_ascii=False) for name in "éß") + "\r\n"
    batch = ended(client, start_batch(client, text.encode(encoding)))
    assert [each["custom_id"] for each in lines_of(client, batch.output_file_id)] == ["é", "ß"]
    assert batch.error_file_id is None


def test_an_unsound_file_fails_as_a_whole_with_its_lines(client, quick):
    lines = [
        line("a"),
        line("a"),
        line("b", question(model="slow")),
        line("c", method="GET"),
        line("d", url=TEXT),
        line(7),
        line("e", "text"),
        line("f", {"messages": []}),
    ]
    data = "\n".join(map(json.dumps, lines)).encode() + b'\n{"cut\n{"custom_id": "\xe9"}'
    batch = ended(client, start_batch(client, data))
    assert (batch.status, batch.output_file_id, counts(batch)) == ("failed", None, (0, 0, 0))
    assert [(fault.line, fault.code, fault.param) for fault in batch.errors.data] == [
        (2, "duplicate_custom_id", "custom_id"),
        (3, "mismatched_model", "body.model"),
        (4, "invalid_request", "method"),
        (5, "invalid_request", "url"),
        (6, "invalid_request", "custom_id"),
        (7, "invalid_request", "body"),
        (8, "invalid_request", "body.model"),
        (9, "invalid_json_line", None),
        (10, "invalid_json_line", None),
    ]
    assert f"job:{batch.id}" not in quick.keys()


@pytest.mark.parametrize(
    ("lines", "code", "count"),
    [
        (b"\n \n", "empty_file", 1),
        (b"no\n" * 100, "invalid_json_line", 20),
        ([line("a", question(model="gpt-4o"))], "model_not_found", 1),
        ([line(str(n), {"model": "slow"}) for n in range(50_001)], "too_many_requests", 1),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_reasons_for_a_batch_to_fail(client, lines, code, count):
    batch = ended(client, start_batch(client, lines))
    assert [fault.code for fault in batch.errors.data] == [code] * count
    assert batch.failed_at


@pytest.mark.parametrize(
    "fields",
    [
        {"endpoint": "/v1/embeddings"},
        {"completion_window": "soon"},
        {"completion_window": ""},
        {"completion_window": "31d"},
        {"metadata": {str(n): "" for n in range(17)}},
        {"metadata": {"a": "x" * 513}},
        {"output_expires_after": {"anchor": "created_at", "seconds": 1}},
        {"extra_body": {"priority": 1}},
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(client, fields):
    error = refused(openai.BadRequestError, start_batch, client, [line("a")], **fields)
    assert error.param.startswith(next(iter(fields.get("extra_body", fields))))


def test_a_cancelled_batch_keeps_what_it_had_finished(fleet):
    first, second = (gateway.client for gateway in fleet)
    lines = [line("quick", question(model="slow"))]
    lines += [line(str(n), question(model="slow", **slowly(400))) for n in range(5)]
    batch = batch_when(first, start_batch(first, lines), lambda now: counts(now)[1])
    assert batch.status == "in_progress"
    assert second.batches.cancel(batch.id).status == "cancelling"
    batch = ended(first, batch)
    assert (batch.status, counts(batch)) == ("cancelled", (6, 1, 5))
    assert second.batches.cancel(batch.id) == batch
    assert [each["custom_id"] for each in lines_of(first, batch.output_file_id)] == ["quick"]
    errors = [(e["response"], e["error"]["code"]) for e in lines_of(first, batch.error_file_id)]
    assert errors == [(None, "batch_cancelled")] * 5


def test_duplicates_run_once_and_each_has_a_line_of_its_own(client):
    bodies = [question(), question("1" * 600), question(temperature=1)] * 3
    batch = ended(client, start_batch(client, [line(str(n), b) for n, b in enumerate(bodies)]))
    assert (batch.status, counts(batch)) == ("completed", (9, 6, 3))
    assert batch.request_counts.duplicates == 4
    answers = {
        e["custom_id"]: e["response"]["body"] for e in lines_of(client, batch.output_file_id)
    }
    assert len({each["id"] for each in answers.values()}) == 6
    assert answers["0"]["choices"] == answers["3"]["choices"] == answers["6"]["choices"]
    assert batch.usage.total_tokens == sum(answers[n]["usage"]["total_tokens"] for n in "0258")


def test_the_window_ends_a_batch_that_nobody_asks_about(client, quick, empty):
    batch = start_batch(client, [line("a", ASLEEP)], completion_window="1s")
    until(lambda: batch.id not in str(quick.redis.zrange(f"{quick.prefix}open-batches", 0, -1)))
    assert f"job:{batch.id}" not in empty.keys()
    batch = client.batches.retrieve(batch.id)
    assert (batch.status, batch.output_file_id) == ("expired", None)
    assert batch.expired_at >= batch.expires_at
    assert lines_of(client, batch.error_file_id)[0]["error"]["code"] == "batch_expired"


@pytest.mark.parametrize(("action", "status"), [("abort", "cancelled"), ("delete", "failed")])
def test_a_batch_ends_when_an_operator_ends_its_job(client, empty, action, status):
    batch = start_batch(client, [line("a", ASLEEP)])
    batch_when(client, batch, lambda now: now.status == "in_progress")
    getattr(empty.client.get_job(batch.id), action)()
    assert ended(client, batch).status == status


def test_a_batch_fails_if_redis_loses_the_end_of_its_upload(client, empty):
    batch = start_batch(client, [line("a", ASLEEP)])
    batch_when(client, batch, lambda now: now.status == "in_progress")
    empty.redis.hdel(f"{empty.prefix}job:{batch.id}", "total")
    assert "lost" in ended(client, batch).errors.data[0].message


def test_batches_are_listed_newest_first_and_only_for_their_key(gateway, client):
    ids = [start_batch(client, b"no").id for _ in range(3)]
    assert [batch.id for batch in client.batches.list(limit=2)][:3] == ids[::-1]
    other = gateway.client_with(OTHER_KEY).batches
    assert not other.list().data
    refused(openai.NotFoundError, other.retrieve, ids[0])
    refused(openai.NotFoundError, other.cancel, ids[0])
    theirs = {"input_file_id": upload(client, [line("a")]).id, "endpoint": CHAT}
    refused(openai.NotFoundError, other.create, **theirs, completion_window="24h")


def test_a_repeated_create_with_a_key_makes_one_batch_even_if_its_input_has_gone(fleet):
    first, second = (gateway.client for gateway in fleet)
    fields = {"input_file_id": upload(first, [line("a")]).id, "endpoint": CHAT}
    fields["extra_headers"] = {"Idempotency-Key": uuid.uuid4().hex}
    batch = first.batches.create(**fields, completion_window="24h")
    first.files.delete(batch.input_file_id)
    assert second.batches.create(**fields, completion_window="24h").id == batch.id
    refused(openai.BadRequestError, second.batches.create, **fields, completion_window="1h")
    assert ended(first, batch).status == "completed"


def test_a_batch_waits_while_the_gateway_cannot_copy_its_input_to_disk(queue, tmp_path):
    (folder := tmp_path / "temporary").mkdir()
    with GatewayProcess(*queue.flags, environment={"TMPDIR": str(folder)}) as gateway:
        client = gateway.client
        ended(client, start_batch(client, b"no"))  # now it has settled on that folder
        folder.rmdir()
        batch = start_batch(client, [line("a")])
        until(lambda: f"{batch.id} waits, as its input cannot be copied" in gateway.log)
        assert client.batches.retrieve(batch.id).status == "validating"
        folder.mkdir()
        batch_when(client, batch, lambda now: now.status == "in_progress")


def test_another_gateway_completes_a_batch_whose_own_died_in_mid_upload(queue):
    total = 600
    # A turn of no time reads one line, so the upload is slow enough to be caught halfway.
    constants = {
        "gateway.reconciler._LEASE_SECONDS": 1,
        "gateway.batch_input._TURN_SECONDS": 0,
    }
    with GatewayProcess(*queue.flags, constants=constants) as doomed:
        batch = start_batch(doomed.client, [line(str(n)) for n in range(total)])
        doomed.client.files.delete(batch.input_file_id)
        job_rows = f"{queue.prefix}job:{batch.id}:rows"
        until(lambda: queue.redis.hlen(job_rows))
        doomed.process.kill()
        doomed.process.wait()
    assert queue.redis.hlen(job_rows) < total

    with GatewayProcess(*queue.flags) as heir:
        batch_when(heir.client, batch, lambda now: now.status == "in_progress")
        assert queue.redis.xlen(f"{queue.prefix}requests:7") == 1  # they are all the same request
        heir.client.batches.cancel(batch.id)
        errors = lines_of(heir.client, ended(heir.client, batch).error_file_id)
        assert [each["custom_id"] for each in errors] == [str(n) for n in range(total)]
        until(lambda: not queue.leaks())
    assert not any(batch.input_file_id in key for key in queue.keys())


async def test_an_upload_that_0_1_began_goes_on_though_its_lines_now_make_other_rows(client, quick):
    bodies = [question(logit_bias={"5": 1}), question(reasoning_effort="none")] * 2
    file = upload(client, [line(str(n), body) for n, body in enumerate(bodies)])
    connection = Connection(QueueSettings(redis_url=quick.url, queue=quick.name))
    owner, now = Keyring([KEY]).owner(KEY), int(time.time())
    fields = {"id": "batch_old", "owner": owner, "endpoint": CHAT, "input_file_id": file.id}
    fields |= {"input_chunks": 1, "completion_window": "1h", "metadata": None, "default_fields": {}}
    fields |= {"output_seconds": 3600, "created_at": now, "expires_at": now + 3600}
    fields |= {"v": 1, "queue": quick.name, "model": LLADA, "total": 4}
    # The header and the first two rows, as that release wrote them.
    shared = {"v": 1, "params": {}, "template": None, "system": None}
    info = {"v": 1, "is_openai": True, "columns": None, "place": "line", "input_digest": None}
    header = JobHeader("batch_old", msgpack.packb(shared), msgpack.packb(info | {"num_choices": 1}))
    payload = msgpack.packb({"v": 1, "prompt": chat("sort 312"), "params": {"temperature": 0.0}})
    metas = [json.dumps([str(n), n + 1, {}, CHAT]).encode() for n in range(2)]
    rows = [QueuedRow(1, 7, b"", metas[0], "logit_bias is not supported")]
    await add_rows(connection, header, [*rows, QueuedRow(2, 7, payload, metas[1])])
    records = RecordStore(connection, owner)
    await records.add_batch("batch_old", msgpack.packb(fields), 3600, file.id, None)
    await connection.close()

    batch = ended(client, client.batches.retrieve("batch_old"))
    assert (batch.status, counts(batch)) == ("completed", (4, 3, 1))
    assert [each["custom_id"] for each in lines_of(client, batch.output_file_id)] == ["1", "2", "3"]


async def test_a_gateway_that_wakes_after_its_lease_writes_nothing(queue):
    connection = Connection(QueueSettings(redis_url=queue.url, queue=queue.name))
    records = RecordStore(connection, "owner")
    await records.write_chunk("f", 0, b"data", 60, needs_room=True)
    await records.add_file("f", b"file", 60, 1, None)
    await records.add_batch("b", b"created", 60, "f", None)
    sleeper, heir = await claim_batch(connection, 0), await claim_batch(connection, 60)
    assert not isinstance(await claim_batch(connection, 60), BatchLease)

    with pytest.raises(LeaseLostError):
        await sleeper.save(b"stale", needs_input=False, is_closed=True)
    assert not await sleeper.hold("end")
    assert (await records.get("batch", "b")).info == b"created"
    assert await heir.hold("end")
    assert not queue.leaks()
    await connection.close()


def test_what_the_first_release_stored_still_opens():
    times = {"v": 1, "created_at": 1, "expires_at": 2, "from_a_later_release": True}
    file = {"id": "f", "filename": "a", "purpose": "batch", "size": 3, "num_chunks": 1}
    assert File.decode(msgpack.packb(file | times)).body()["bytes"] == 3
    batch = {"id": "b", "owner": "o", "endpoint": CHAT, "input_file_id": "f", "input_chunks": 1}
    batch |= {"completion_window": "1s", "metadata": None, "default_fields": {}}
    batch |= {"output_seconds": 3600, "ending": "expired", "ended_at": 2}
    assert Batch.of(StoredRecord(msgpack.packb(batch | times), None)).body()["expired_at"] == 2
