"""The demo and the guides print what their pages show.

Where a page starts a worker of its own, a shared one with the same model usually takes its place.
"""

import functools
import io
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
from contextlib import chdir, redirect_stdout
from unittest import mock

import httpx
import pytest

from dfastllm_producer import Client
from tests.support.commands import fork_to_call
from tests.support.pages import LOCALHOST, blocks, commands, run_examples
from tests.support.queues import Queue
from tests.support.tiny import LLADA
from tests.support.tools import ROOT
from tests.support.waiting import until

MODEL = "answerdotai/ModernBERT-base"
# 16 bits would change the last digit of a probability.
AS_PRINTED = {"DFASTLLM_DTYPE": "float32", "DFASTLLM_THREADS": "1"}
LABELLING, EXTRACTION, FASTAPI, LM_EVAL = (
    f"docs/guides/{name}.md" for name in ("labelling", "extraction", "fastapi", "lm-eval")
)


@pytest.fixture(scope="module")
def bert(server):
    with Queue(server) as queue:
        queue.worker("--model", MODEL)
        yield queue


@pytest.fixture
def clone(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    return tmp_path


def forked(function, *arguments):
    with mock.patch.dict(os.environ, AS_PRINTED), fork_to_call() as call:
        return call(function, *arguments)


def test_the_demo_prints_what_the_readme_shows(bert, capsys, monkeypatch):
    monkeypatch.setattr(Client, "local", {MODEL: bert.new_client()}.get)
    assert "/python examples/demo.py\n" in (ROOT / "Makefile").read_text()
    runpy.run_path(str(ROOT / "examples/demo.py"))
    _, shown = capsys.readouterr().out.split("\n\n", 1)
    assert shown == blocks("README.md", "text")[0]


def test_the_engines_page_prints_what_it_shows():
    assert forked(run_examples, "docs/engine.md") == blocks("docs/engine.md", "text")


def test_the_labelling_guide_asks_checks_teaches_and_finds_the_unsure_rows(bert, clone):
    def run(words):
        at = words.index("--model")
        assert (words[0], words[at + 1]) == ("dfastllm", MODEL)
        done = bert.command(*words[1:at], *words[at + 2 :], cwd=clone)
        assert done.returncode == 0, done.stderr
        return done.stdout

    ask, compare, teach, label = commands(LABELLING)
    report, unsure = blocks(LABELLING, "text")
    assert teach in commands("README.md") and label in commands("README.md")
    assert blocks(LABELLING, "json") == [(ROOT / "examples/questions.json").read_text()]
    run(ask)
    assert "team_confidence" in (clone / "asked.csv").read_text()
    assert "76.7%" in run(compare)
    assert run(teach) == report
    run(label)
    with chdir(clone):
        assert run_examples(LABELLING) == [unsure]


def test_the_extraction_guide_fills_its_columns(bert):
    shared = {f'Client.local("{MODEL}")': f'Client("{bert.url}", "{bert.name}")'}
    with chdir(ROOT):
        assert run_examples(EXTRACTION, shared) == blocks(EXTRACTION, "text")


@pytest.fixture(scope="module")
def backend(bert, tmp_path_factory):
    """The guide's app under uvicorn, on a socket that listens before it has started."""
    folder = tmp_path_factory.mktemp("backend")
    (folder / "app.py").write_text(*blocks(FASTAPI, "python"))
    environment = os.environ | {"DFASTLLM_REDIS_URL": bert.url, "DFASTLLM_QUEUE": bert.name}
    environment.pop("COVERAGE_PROCESS_START", None)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, descriptor = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
        command = [sys.executable, "-m", "uvicorn", "app:app", "--fd", str(descriptor)]
        app = subprocess.Popen(command, cwd=folder, env=environment, pass_fds=[descriptor])
    with app, httpx.Client(base_url=url, timeout=60, trust_env=False) as caller:
        yield caller
        app.kill()


def test_the_backend_streams_a_whole_answer(backend, bert):
    *_, body = commands(FASTAPI)[-1]
    reply = backend.post("/complete", json=json.loads(body))
    chunks = [json.loads(line) for line in reply.iter_lines()]
    [choice] = bert.client.get(reply.headers["X-Request-Id"]).result().outputs
    assert "".join(chunk["new_text"] for chunk in chunks) == choice.text
    assert choice.text.startswith(" Tuesday") and choice.finish_reason == "length"
    assert chunks[-1]["preview"] == ""


def test_the_backend_aborts_a_running_request_when_its_caller_leaves(backend, bert):
    question = {"prompt": "Once upon a time,", "max_tokens": 500}  # minutes of work
    with backend.stream("POST", "/complete", json=question) as reply:
        assert "░" in json.loads(next(reply.iter_lines()))["preview"]
    output = bert.client.get(reply.headers["X-Request-Id"]).result()
    assert output.aborted and output.metrics.forward_passes > 0


def test_the_backend_aborts_a_waiting_request_when_its_caller_leaves(backend, bert):
    [worker] = bert.workers
    worker.send(signal.SIGSTOP)
    try:
        with backend.stream("POST", "/complete", json={"prompt": "a"}) as reply:
            handle = bert.client.get(reply.headers["X-Request-Id"])
        until(lambda: f"abort:{handle.request_id}" in bert.keys() or bert.events(handle.request_id))
    finally:
        worker.send(signal.SIGCONT)
    assert handle.result().aborted


def test_the_backend_reports_a_workers_refusal_in_the_stream(backend):
    reply = backend.post("/complete", json={"prompt": "a " * 9000})
    assert reply.json() == {"error": "ValidationError"}


def harness(arguments, folder):
    """Run the harness's command, and return what it printed."""
    os.environ |= {"HF_DATASETS_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "cache")}
    from lm_eval import tasks

    # To index the harness's own 14,000 task files would take longer than all the rest.
    index = tasks.TaskManager.__init__
    tasks.TaskManager.__init__ = functools.partialmethod(index, include_defaults=False)
    _, _, module, *sys.argv[1:] = arguments
    with chdir(folder), redirect_stdout(io.StringIO()) as printed:
        runpy.run_module(module, run_name="__main__")
    return printed.getvalue().strip()


def test_the_lm_eval_guide_runs_its_own_task(bert, clone):
    (clone / "reviews.yaml").write_text(*blocks(LM_EVAL, "yaml"))
    *command, own_worker = commands(LM_EVAL)[0]
    assert own_worker == f"model={MODEL}"
    printed = forked(harness, [*command, f"redis_url={bert.url},queue={bert.name}"], clone)
    assert printed.endswith(blocks(LM_EVAL, "text")[0].strip())


def test_the_lm_eval_guide_runs_a_chat_model_on_a_generative_task(tmp_path):
    rows = [{"question": f"reverse {n}", "answer": str(n)[::-1]} for n in (1234, 5678)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    task = {
        "task": "reverse",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "rows.json"}},
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_text": "question",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": [], "max_gen_toks": 16},
        "metric_list": [{"metric": "exact_match"}],
    }
    (tmp_path / "reverse.yaml").write_text(json.dumps(task))
    # Here the command starts its own worker, as the page's first one does.
    own_worker = f"model={LLADA}"
    command = [
        word.replace("gsm8k", "reverse.yaml").replace(f"redis_url={LOCALHOST}", own_worker)
        for word in commands(LM_EVAL)[1]
    ]
    *_, last_row = forked(harness, command, tmp_path).splitlines()
    cells = [cell.strip() for cell in last_row.split("|")]
    assert (cells[1], cells[5], float(cells[7])) == ("reverse", "exact_match", 1)
