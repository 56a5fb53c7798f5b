"""The README, the docs and the examples do what they say."""

import json
import re
import runpy
import subprocess
import sys
import tomllib
from xml.etree import ElementTree

import pytest

from dfastllm import SamplingParams
from dfastllm.settings import DFastLLMConfig, GatewaySettings, QueueSettings, WorkerSettings
from tests.gateway.support import GatewayProcess, line, question
from tests.release.test_surface import surface
from tests.support.queues import Queue
from tests.support.server import Server
from tests.support.tools import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
GROUPS = {
    "The engine": DFastLLMConfig,
    "The queue": QueueSettings,
    "The worker": WorkerSettings,
    "The gateway": GatewaySettings,
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def python(*arguments, cwd=ROOT):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=cwd, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def run_here(capsys, monkeypatch):
    """Returns a script's lines. It runs in this process, which has torch loaded already."""

    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [str(each) for each in (script, *arguments)])
        runpy.run_path(str(ROOT / script), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    return run


@pytest.fixture(scope="module")
def default_queue():
    with Server() as server, Queue(server, name="default") as queue:
        queue.worker()
        yield queue


@pytest.mark.parametrize("page", ["README.md", "docs/client.md"])
@pytest.mark.usefixtures("unmeasured")
def test_the_clients_examples_run(page, default_queue):
    examples = blocks(page, "python")
    assert examples
    for code in examples:
        assert python("-c", code.replace("redis://localhost:6379", default_queue.url)).strip()


def test_the_gateways_examples_run(default_queue, tmp_path):
    (tmp_path / "requests.jsonl").write_text(json.dumps(line("a", question(model="tiny"))))
    flags = ["--redis-url", default_queue.url, "--queue", "tiny=default", "--api-key", "sk-secret"]
    with GatewayProcess(*flags) as gateway:
        code = "".join(blocks("docs/gateway.md", "python")).replace(":8000", f":{gateway.port}")
        answer, result = python("-c", code, cwd=tmp_path).split("\n", 1)
    assert answer == "4321"
    assert json.loads(result)["response"]["body"]["choices"][0]["message"]["content"] == "123"


def test_the_labels_example_gives_right_answers(run_here, tmp_path):
    [code] = blocks("docs/labels.md", "python")
    (tmp_path / "labels.py").write_text(code)
    label, *rest = run_here(tmp_path / "labels.py")
    assert label.startswith("negative {'positive': 0.0") and rest == ["Paris happy", "True"]


@pytest.mark.usefixtures("unmeasured")
def test_the_tables_example_labels_a_frame(run_here, tmp_path):
    [code] = blocks("docs/tables.md", "python")
    (tmp_path / "frame.py").write_text(code)
    _, bad, good = run_here(tmp_path / "frame.py")
    assert " negative " in bad and " positive " in good


def test_the_demos_answers_are_printed_in_brackets(run_here, tmp_path):
    row = {"id": "gap", "text": " door", "input": {"prompt": "The", "suffix": " opens."}}
    (tmp_path / "out.jsonl").write_text(json.dumps(row))
    [printed] = run_here("examples/show_answers.py", tmp_path / "out.jsonl")
    assert printed.strip() == "gap  The[ door] opens."


def test_the_extraction_example_finds_both_people(run_here):
    people = [json.loads(row) for row in run_here("examples/extract.py")]
    found = [(each["name"], each["age"], each["country"]) for each in people]
    assert found == [("Maria", 34, "Portugal"), ("Tom", 61, "England")]


def test_the_drawing_example_ends_with_no_open_position(run_here, tmp_path):
    first, *_, last = run_here("examples/draw_denoising.py", tmp_path / "a.svg")
    assert ("░" in first, "░" in last) == (True, False)
    assert "Wednesday" in "".join(ElementTree.parse(tmp_path / "a.svg").getroot().itertext())


@pytest.mark.parametrize("title", GROUPS)
def test_the_settings_page_has_every_setting_with_its_default(title):
    section = (ROOT / "docs/settings.md").read_text().split(f"## {title}\n")[1].split("\n## ")[0]
    listed = dict(re.findall(r"^\| `(\w+)` \| `?(.*?)`? ?\|", section, re.M))
    fields = GROUPS[title].model_fields
    defaults = {name: None if f.is_required() else f.default for name, f in fields.items()}
    assert listed == {n: "" if d in (None, []) else str(d).lower() for n, d in defaults.items()}


def test_the_settings_pages_file_loads(tmp_path):
    [text] = blocks("docs/settings.md", "toml")
    (tmp_path / "a.toml").write_text(text)
    assert DFastLLMConfig.load(tmp_path / "a.toml").model == tomllib.loads(text)["model"]


def test_the_sampling_page_names_every_parameter():
    text = (ROOT / "docs/sampling.md").read_text()
    assert [name for name in SamplingParams.model_fields if f"`{name}`" not in text] == []


def test_every_flag_in_a_documented_command_exists():
    known = {(words[1], flag) for words in map(str.split, surface()) for flag in words[2:]}
    shell = "".join(code for page in PAGES for code in blocks(page, "sh")).replace("\\\n", "")
    commands = re.findall(r"\bdfastllm (\w+)(.*)", shell)
    used = {(name, flag) for name, rest in commands for flag in re.findall(r" (--?[a-z-]+)", rest)}
    assert used and used - known == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / path if path else page).read_text()
        titles = re.findall(r"^#+ (.*)", text, re.M)
        anchors = {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}
        assert not anchor or anchor in anchors, f"{path}#{anchor}"
