"""Folders, globs, shards, workbooks and URLs."""

import datetime
import glob
import http.server
import io
import json
import os
import resource
import threading
import zipfile
from types import SimpleNamespace
from urllib.parse import parse_qs, unquote, urlsplit

import openpyxl
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from dfastllm import SamplingParams, ValidationError
from dfastllm_producer.commands.options import check_output
from dfastllm_producer.inputs import listing
from dfastllm_producer.inputs.files import Inputs
from dfastllm_producer.jobs.job_file import JobFile
from dfastllm_producer.jobs.rows import RowRules
from dfastllm_producer.on_disk import StorageError
from tests.support.jobs import SHORT, read_rows


def rows(*names, wanted=("prompt",), **how):
    with Inputs([str(name) for name in names], wanted, **how) as source:
        return [record.problem or record.fields for record in source.records()]


def prompts(*names, **how):
    return [row["prompt"] for row in rows(*names, **how)]


def shard(path, *texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"prompt": list(texts)}), path)
    return path


def test_names_keep_their_order_and_folders_and_globs_are_in_natural_order(tmp_path):
    for number in (10, 2, 1):
        shard(tmp_path / f"part-{number}.parquet", str(number))
    shard(tmp_path / "_temporary/part-0.parquet", "unfinished")
    shard(tmp_path / ".part-0.parquet", "hidden")
    (tmp_path / "README.md").write_text("# Not rows")
    assert prompts(tmp_path) == prompts(tmp_path / "part-*") == ["1", "2", "10"]
    assert prompts(tmp_path / "part-2.parquet", tmp_path / "part-1*") == ["2", "1", "10"]
    shard(tmp_path / "sub/part-0.parquet", "below")
    for pattern in ("**/*.parquet", "[ps]*"):
        assert prompts(tmp_path / pattern) == ["1", "2", "10", "below"]
    assert prompts(shard(tmp_path / "a[1].parquet", "no glob")) == ["no glob"]


def test_the_folders_of_a_partitioned_table_give_their_columns(tmp_path):
    table = pa.table({"prompt": ["a", "b"], "lang": ["de/at", None]})
    pq.write_to_dataset(table, tmp_path, partition_cols=["lang"])
    for name in (tmp_path, tmp_path / "*/*.parquet"):
        assert sorted(rows(name), key=str) == table.to_pylist()


@pytest.mark.parametrize(
    ("files", "names", "message"),
    [
        (["a.jsonl", "b.csv"], [""], "a job reads one kind"),
        (["a.jsonl"], ["", "a.jsonl"], "given twice"),
        (["a.jsonl"], ["*.csv"], "no file matches"),
        (["a.dat"], [""], "give --input-format"),
        (["a.jsonl", "_delta_log/0.json"], [""], "deleted rows"),
        (["t/day=1/a.jsonl", "t/_delta_log/0.json"], ["t/day=1"], "table of Delta"),
        (["data/a.jsonl", "metadata/v1.metadata.json"], ["data/*.jsonl"], "table of Iceberg"),
        (["data-0.arrow", "cache-0123456789abcdef.arrow"], ["*.arrow"], "Dataset's cache"),
        (["dataset_dict.json", "train/state.json", "test/state.json"], [""], "splits test, train"),
        (["a.arrow"], ["a.arrow"], "not readable Arrow"),
        (["a.xlsx"], ["a.xlsx"], "not a readable workbook"),
    ],
)
def test_what_would_be_a_guess_is_refused(tmp_path, files, names, message):
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text('{"prompt": "a"}\n' if "json" in name else "prompt\na\n")
    with pytest.raises(ValidationError, match=message):
        rows(*(tmp_path / name for name in names))


def test_an_output_may_not_become_part_of_the_input(tmp_path):
    (tmp_path / "in").mkdir()
    for name in ("in", "in/*.jsonl", "**/*.jsonl", "*/o*"):
        with pytest.raises(ValidationError, match="part of the input"):
            check_output(str(tmp_path / "in/out.jsonl"), str(tmp_path / name))
    for name in ("in/*.csv", "*.jsonl"):
        check_output(str(tmp_path / "in/out.jsonl"), str(tmp_path / name))


def test_a_path_with_backslashes_gives_the_same_columns_and_files_on_windows(tmp_path, monkeypatch):
    shard(tmp_path / "lang=en/a.parquet", "a")
    shard(tmp_path / "_temporary/a.parquet", "unfinished")
    windows = SimpleNamespace(sep="\\", path=os.path, walk=os.walk)
    find = glob.glob
    monkeypatch.setattr(listing, "os", windows)
    monkeypatch.setattr(glob, "glob", lambda *a, **k: [p.replace("/", "\\") for p in find(*a, **k)])
    for name in ("", "*/*.parquet", "**/*.parquet"):
        assert rows(str(tmp_path / name).replace("/", "\\")) == [{"prompt": "a", "lang": "en"}]


def test_a_saved_dataset_is_read_without_its_caches(tmp_path):
    import datasets

    texts = [str(number) for number in range(12)]
    saved = datasets.DatasetDict(train=datasets.Dataset.from_dict({"prompt": texts}))
    saved.save_to_disk(tmp_path, num_shards={"train": 3})
    datasets.load_from_disk(tmp_path)["train"].map(lambda _: {"prompt": "cached"})
    assert [*tmp_path.glob("train/cache-*.arrow")]
    assert prompts(tmp_path) == prompts(tmp_path / "train") == texts
    pyarrow.feather.write_feather(pa.table({"prompt": texts * 100}), tmp_path / "no-extension")
    assert prompts(tmp_path / "no-extension") == texts * 100


def test_there_may_be_more_files_than_descriptors_and_none_may_change(tmp_path):
    for number in range(300):
        (tmp_path / f"{number}.jsonl").write_text(f'"{number:03}"\n')
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with io.FileIO(__file__) as probe:
        resource.setrlimit(resource.RLIMIT_NOFILE, (probe.fileno() + 200, limits[1]))
    try:
        with Inputs([str(tmp_path)], ["prompt"]) as source:
            digest = source.digest()
            assert len([*source.records()]) == 300
            (tmp_path / "299.jsonl").write_text('"new"\n')
            for read in (source.check_unchanged, lambda: [*source.records()]):
                with pytest.raises(StorageError, match=r"299\.jsonl has changed"):
                    read()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    with Inputs([str(tmp_path)], ["prompt"]) as source:
        assert source.digest() != digest


def test_messages_name_the_file(tmp_path, caplog):
    (tmp_path / "a.jsonl").write_text('{"id": 7, "prompt": "a"}\n')
    (tmp_path / "b.jsonl").write_text('\n{"id": 7, "prompt": "b"}\n')
    with Inputs([str(tmp_path)], ["prompt"]) as source:
        file = JobFile(source, RowRules(params=SamplingParams()), None)
        assert json.loads([*file.rows()][1].meta)[1] == f"2 of {tmp_path}/b.jsonl"
    assert f"lines 1 of {tmp_path}/a.jsonl and 2 of {tmp_path}/b.jsonl" in caplog.text


def test_a_run_over_shards_resumes_and_refuses_once_one_is_added(served, tmp_path):
    for n in (1, 2, 10):
        shard(tmp_path / f"in/{n}.parquet", f"copy {n}11", f"copy {n}22")
    command = "run", tmp_path / "in", "-o", tmp_path / "out.jsonl", "--chat", *SHORT
    assert "Reading 3 files" in served.command(*command, "--limit", 3).stderr
    assert "Resuming: 3 of 6" in served.command(*command).stderr
    texts = [row["text"] for row in read_rows(tmp_path / "out.jsonl")]
    assert texts == ["111", "122", "211", "222", "1011", "1022"]
    shard(tmp_path / "in/0.parquet", "copy 123")
    assert "a different input" in served.command(*command).stderr


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, lines in sheets.items():
        sheet = book.create_sheet(title)
        for line in lines:
            sheet.append([cell[0] if isinstance(cell, tuple) else cell for cell in line])
            for column, cell in enumerate(line, start=1):
                if isinstance(cell, tuple):
                    sheet.cell(sheet.max_row, column).number_format = cell[1]
    book.save(path)
    return path


def test_a_workbooks_cells_are_read_as_it_shows_them(tmp_path):
    shown = {
        "007": "007",
        7.0: "7",
        0.1 + 0.2: "0.3",
        (2134, "00000"): "02134",
        (0.155, "0.0%"): "15.5%",
        (21340012, r"00000\-0000;@"): "02134-0012",
        (0.25, r"0%_);\(0%\)"): "25%",
        True: "TRUE",
        datetime.datetime(2026, 1, 2): "2026-01-02",
        datetime.datetime(2026, 1, 2, 3, 4): "2026-01-02 03:04:00",
        "a_x000D_\nb": "a\r\nb",
    }
    lines = [["Tickets, May"], [], [" Prompt", "Team"], *([cell, None, None] for cell in shown), []]
    found = rows(workbook(tmp_path / "a.xlsx", first=lines, empty=[]))
    assert found == [{"Prompt": text, "Team": ""} for text in shown.values()]


def test_a_workbook_that_understates_its_size_is_read_whole(tmp_path):
    with (
        zipfile.ZipFile(workbook(tmp_path / "a.xlsx", a=[["id", "prompt"], [1, "a"]])) as sound,
        zipfile.ZipFile(tmp_path / "b.xlsx", "w") as wrong,
    ):
        for name in sound.namelist():
            wrong.writestr(name, sound.read(name).replace(b'ref="A1:B2"', b'ref="A1:A1"'))
    assert rows(tmp_path / "b.xlsx") == [{"id": "1", "prompt": "a"}]


def test_a_sheet_is_chosen_by_name_and_never_guessed(tmp_path):
    path = workbook(tmp_path / "a.xlsx", May=[["prompt"], ["a"]], June=[["prompt"], ["=A1"]])
    assert prompts(path, sheet="may") == ["a"]
    refusals = {
        None: "'May', 'June': choose",
        "July": "no sheet 'July'",
        "June": "formula in cell A2",
    }
    for sheet, message in refusals.items():
        with pytest.raises(ValidationError, match=message):
            rows(path, sheet=sheet)
    with pytest.raises(ValidationError, match="--sheet is for a workbook"):
        rows(shard(tmp_path / "a.parquet", "a"), sheet="May")


class Store(http.server.BaseHTTPRequestHandler):
    """Enough of S3 and of the Hugging Face hub to list and read the files in `files`."""

    def do_GET(self):
        url, files = urlsplit(self.path), self.server.files
        path, query = unquote(url.path), parse_qs(url.query)
        self.server.asked.append(self.path)
        key = path.removeprefix("/bucket/").removeprefix("/datasets/team/data/resolve/main/")
        if path == "/moved.txt":
            self.send_response(302)
            self.send_header("Location", "/bucket/in/2.parquet?key=c%2Fd")
            self.end_headers()
        elif path.endswith("/drip.txt"):
            self.send_response(200)
            self.end_headers()
            for pause in query["pause"]:
                self.wfile.write(b"a\n")
                self.server.closing.wait(float(pause))
        elif "list-type" in query:
            prefix = query.get("prefix", [""])[0]
            entries = "".join(
                f"<Contents><Key>{name}</Key><Size>{len(data)}</Size></Contents>"
                for name, data in files.items()
                if name.startswith(prefix)
            )
            count = entries.count("<Key>")
            self.reply(
                200,
                f"<ListBucketResult><KeyCount>{count}</KeyCount>{entries}</ListBucketResult>".encode(),
            )
        elif path.startswith("/api/datasets/team/data/tree/"):
            if path.endswith("/main"):
                tree = [{"type": "directory", "path": "in", "oid": "0"}]
            else:
                tree = [
                    {"type": "file", "path": n, "size": len(d), "oid": "0"}
                    for n, d in files.items()
                ]
            self.reply(200, json.dumps(tree).encode())
        elif path.startswith("/api/datasets/team/data"):
            self.reply(200, b'{"id": "team/data"}')
        elif key in files:
            first, _, last = self.headers.get("Range", "bytes=0-")[6:].partition("-")
            self.reply(200, files[key][int(first) : int(last) + 1 if last else None])
        else:
            self.reply(404, b"")

    do_HEAD = do_GET

    def reply(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", '"1"')
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


@pytest.fixture
def asked():
    return []


@pytest.fixture
def store(tmp_path, monkeypatch, asked):
    import fsspec.config
    from huggingface_hub import constants as hub

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Store) as server:
        server.files = {
            f"in/{n}.parquet": shard(tmp_path / "shard", str(n)).read_bytes() for n in (10, 2)
        }
        server.asked, server.closing = asked, threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}"
        # With keys given, the AWS library looks for none elsewhere.
        s3 = {"endpoint_url": url, "key": "key", "secret": "secret"}
        monkeypatch.setitem(fsspec.config.conf, "s3", s3)
        monkeypatch.setitem(fsspec.config.conf, "hf", {"token": False})
        # The hub's library reads HF_ENDPOINT only at import, into these two.
        for name in ("HUGGINGFACE_CO_URL_TEMPLATE", "ENDPOINT"):
            monkeypatch.setattr(hub, name, getattr(hub, name).replace(hub.ENDPOINT, url))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        yield url
        server.closing.set()
        server.shutdown()


@pytest.mark.parametrize("root", ["s3://bucket", "hf://datasets/team/data"])
def test_a_remote_file_folder_or_glob_is_read(store, root):
    assert prompts(f"{root}/in") == prompts(f"{root}/in/*.parquet") == ["2", "10"]
    assert prompts(f"{root}/in/10.parquet") == ["10"]
    with pytest.raises(ValidationError, match=f"cannot read {root}/in/3.parquet"):
        rows(f"{root}/in/3.parquet")


def test_a_signed_url_is_read_and_its_secrets_are_never_shown(store):
    assert prompts(f"{store}/bucket/in/2.parquet?signature=secret") == ["2"]
    with pytest.raises(ValidationError, match=r"bucket/in/3\.parquet") as caught:
        rows(store.replace("//", "//me:secret@") + "/bucket/in/3.parquet?signature=secret")
    assert "secret" not in str(caught.value)


def test_a_url_that_is_quoted_is_sent_as_it_is(store, asked):
    assert prompts(f"{store}/moved.txt?key=a%2Fb") == ["2"]
    assert prompts(f"{store}/bucket/in/2.parquet?é") == ["2"]
    assert {each.partition("?")[2] for each in asked} == {"key=a%2Fb", "key=c%2Fd", "%C3%A9"}


def test_a_download_ends_only_when_the_server_falls_silent(store, monkeypatch):
    monkeypatch.setattr(listing, "_SILENCE_SECONDS", 1)
    assert len(prompts(f"{store}/drip.txt?{'pause=0.1&' * 12}")) == 12
    with pytest.raises(ValidationError, match="Timeout"):
        rows(f"{store}/drip.txt?pause=60")


def test_a_download_goes_through_the_proxy_that_the_environment_names(store, asked, monkeypatch):
    for name in ("no_proxy", "NO_PROXY", "HTTP_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", store)
    assert prompts(url := f"{store}/bucket/in/2.parquet") == ["2"]
    assert set(asked) == {url}  # only a proxy is asked for a whole URL


def test_two_urls_may_differ_only_in_their_query(store):
    assert prompts(*(f"{store}/bucket/in/2.parquet?gid={n}" for n in (1, 2))) == ["2", "2"]


def test_no_file_or_row_is_left_out_without_a_word(tmp_path, caplog):
    for name, text in {"a.csv": "prompt,x\na,1\n", "b.csv.zst": "", "README.md": ""}.items():
        (tmp_path / name).write_text(text)
    assert prompts(tmp_path) == ["a"] and "b.csv.zst" in caplog.text
    (tmp_path / "c.csv").write_text("no header,2\n")
    with pytest.raises(ValidationError, match=r"c\.csv has no header"):
        rows(tmp_path)


def test_a_folders_name_is_never_a_setting(tmp_path):
    shard(tmp_path / "lang=en/n=3/a.parquet", "a")
    reserved = RowRules(params=SamplingParams()).setting_names
    expected = {"prompt": "a", "lang": "en", "input_n": "3"}
    assert rows(tmp_path, reserved=reserved) == [expected]


def test_a_row_that_cannot_be_read_keeps_its_id(tmp_path):
    days = pa.array([0, 2**31 - 1, 0], pa.date32())
    pq.write_table(
        pa.table({"id": [3, 1, 2], "day": days, "prompt": ["a", "b", "c" * 2**23]}), tmp_path / "a"
    )
    with Inputs([str(tmp_path / "a")], ["prompt"]) as source:
        found = [(record.fields["id"], bool(record.problem)) for record in source.records()]
    assert found == [(3, False), (1, True), (2, True)]


def test_the_one_sheet_with_the_jobs_columns_is_read(tmp_path):
    lines = [["prompt", "note"], ["a", "b"]]
    assert rows(workbook(tmp_path / "a.xlsx", notes=[["Read me"]], data=lines)) == [
        {"prompt": "a", "note": "b"}
    ]


def test_results_does_not_write_over_a_shard(queue, tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.jsonl").write_text(f'"{name}"\n')
    job_id = queue.command("submit", tmp_path).stdout.strip()
    refused = queue.command("results", job_id, "--partial", "-o", tmp_path / "b.jsonl")
    assert "is the job's input" in refused.stderr
