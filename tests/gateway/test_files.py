import json
import random
import uuid
from urllib.parse import unquote

import openai
import pytest

from tests.gateway.support import OTHER_KEY, refused, upload
from tests.support.waiting import until

FORM = {"Content_Type": "multipart/form-data; boundary=X"}
PURPOSE = b'--X\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nbatch\r\n'
FILE = b'--X\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n{}\r\n'
END = b"--X--\r\n"


def stored_files(queue):
    return {key for key in queue.keys() if key.startswith("file:") and key.count(":") == 2}


def test_a_file_comes_back_whole_from_any_gateway_until_it_is_deleted(fleet, quick):
    first, second = (gateway.client for gateway in fleet)
    data, before = random.Random(0).randbytes(1_300_000), stored_files(quick)
    file = upload(first, data, expires_after={"anchor": "created_at", "seconds": 3600})
    assert (file.bytes, file.purpose, file.expires_at - file.created_at) == (
        len(data),
        "batch",
        3600,
    )
    [key] = stored_files(quick) - before
    assert 0 < quick.redis.ttl(quick.prefix + key) <= 3600
    assert second.files.wait_for_processing(file.id) == file
    assert second.files.content(file.id).content == data

    assert second.files.delete(file.id).deleted
    assert stored_files(quick) == before
    for call in (first.files.retrieve, first.files.content, first.files.delete):
        assert refused(openai.NotFoundError, call, file.id).code == "not_found"


def test_a_large_upload_passes_through_in_bounded_memory_and_small_calls(gateway, quick, tmp_path):
    path, size = tmp_path / "large.jsonl", 96 * 2**20
    with path.open("wb") as file:
        file.write(random.Random(0).randbytes(2**21))
        file.truncate(size)
    readings = [gateway.memory()]

    def body():
        yield PURPOSE + FILE.removesuffix(b"{}\r\n")
        with path.open("rb") as file:
            while piece := file.read(2**20):
                yield piece
                readings.append(gateway.memory())
        yield b"\r\n" + END

    file = json.loads(gateway.fetch("POST", "/v1/files", body(), **FORM)[1])
    assert file["bytes"] == size
    assert max(readings) - readings[0] < size / 4
    [key] = (key for key in stored_files(quick) if file["id"] in key)
    assert max(map(len, quick.redis.hvals(quick.prefix + key))) < 2**20
    gateway.client.files.delete(file["id"])


def test_a_filename_stays_text_in_the_header(gateway, client):
    part = FILE.replace(b'"a"', '"ré\\"sumé; x=<b>%0d%0a.jsonl"'.encode())
    file = json.loads(gateway.fetch("POST", "/v1/files", part + PURPOSE + END, **FORM)[1])
    assert file["filename"] == 'ré"sumé; x=<b>%0d%0a.jsonl'
    header = client.files.content(file["id"]).response.headers["content-disposition"]
    name = header.removeprefix("attachment; filename*=UTF-8''")
    assert unquote(name) == file["filename"]
    assert set(name).isdisjoint('"; <')


def test_a_list_pages_in_both_orders_even_behind_a_deleted_or_expired_file(client, quick):
    start = upload(client, b"{}").id
    ids = [upload(client, b"{}").id for _ in range(5)]
    assert [file.id for file in client.files.list(after=start, order="asc", limit=2)] == ids
    newest = client.files.list(limit=2, purpose="batch")
    assert ([file.id for file in newest.data], newest.has_more) == ([ids[4], ids[3]], True)
    client.files.delete(ids[3])
    [expiring] = (key for key in stored_files(quick) if ids[2] in key)
    quick.redis.pexpire(quick.prefix + expiring, 0)
    assert [file.id for file in newest.get_next_page().data] == [ids[1], ids[0]]
    assert not client.files.list(purpose="vision").data
    assert refused(openai.BadRequestError, client.files.list, limit=0).param == "limit"


def test_a_list_is_longer_than_one_call_to_redis(gateway, client):
    start = upload(client, b"{}").id
    for _ in range(105):
        gateway.fetch("POST", "/v1/files", PURPOSE + FILE + END, **FORM)
    assert len(client.files.list(after=start, order="asc").data) == 105


def test_one_key_cannot_see_anothers_file(gateway, client):
    file, other = upload(client, b"{}"), gateway.client_with(OTHER_KEY).files
    for call in (other.retrieve, other.content, other.delete):
        refused(openai.NotFoundError, call, file.id)
    assert file.id not in [each.id for each in other.list()]
    assert client.files.retrieve(file.id) == file


def test_a_repeated_upload_with_a_key_stores_one_file(fleet, quick):
    once, before = {"Idempotency-Key": uuid.uuid4().hex}, stored_files(quick)
    first, second = (upload(gateway.client, b"{}", extra_headers=once) for gateway in fleet)
    assert first == second
    refused(openai.BadRequestError, upload, fleet[0].client, b"[]", extra_headers=once)
    assert len(stored_files(quick) - before) == 1


@pytest.mark.parametrize(
    ("body", "headers", "words"),
    [
        (b"{}", {}, "multipart/form-data"),
        (b"nonsense", FORM, "malformed"),
        (PURPOSE + FILE, FORM, "cut short"),
        (PURPOSE + END, FORM, "file is required"),
        (FILE + END, FORM, "purpose is required"),
        (PURPOSE + FILE + FILE + END, FORM, "two files"),
        (PURPOSE + FILE.replace(b"{}", b"") + END, FORM, "empty"),
        (PURPOSE.replace(b"batch", b"vision") + FILE + END, FORM, "purpose should be 'batch'"),
        (PURPOSE.replace(b"batch", b"b" * 70_000) + FILE + END, FORM, "too large"),
        (PURPOSE + PURPOSE.replace(b"purpose", b"expires_after[x]") + FILE + END, FORM, "anchor"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_form_is_a_400_and_leaves_nothing(gateway, quick, body, headers, words):
    before = stored_files(quick)
    status, message = gateway.refusal("POST", "/v1/files", body, **headers)
    assert (status, stored_files(quick)) == (400, before)
    assert words in message


def test_an_upload_that_is_broken_off_leaves_nothing(gateway, quick):
    before, start = stored_files(quick), PURPOSE + FILE + b"x" * 2**20
    connection = gateway.send("POST", "/v1/files", start, **FORM, Content_Length=str(2**21))
    [draft] = until(lambda: stored_files(quick) - before)
    assert quick.redis.ttl(quick.prefix + draft) > 0
    connection.close()
    until(lambda: stored_files(quick) == before)


def test_a_download_that_loses_its_file_does_not_look_whole(client, quick):
    file = upload(client, b"x" * 2**20)
    [key] = (key for key in stored_files(quick) if file.id in key)
    quick.redis.hdel(quick.prefix + key, "1")
    refused(openai.APIConnectionError, client.files.content, file.id)
