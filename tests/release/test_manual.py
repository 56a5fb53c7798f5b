"""The README, the docs and the examples do what they say."""

import json
import re
import runpy
import sys
import tomllib
from contextlib import chdir
from xml.etree import ElementTree

import pytest

from dfastllm import SamplingParams
from dfastllm.settings import DFastLLMConfig, Settings
from tests.gateway.support import GatewayProcess, line, question
from tests.release import settings_page
from tests.release.test_surface import commands
from tests.support.pages import LOCALHOST, blocks, run_examples
from tests.support.queues import Queue
from tests.support.server import Server
from tests.support.tools import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


@pytest.fixture(scope="module")
def default_queue():
    with Server() as server, Queue(server, name="default") as queue:
        queue.worker()
        yield queue


@pytest.mark.parametrize("page", ["README.md", "docs/client.md"])
def test_the_clients_examples_run(page, default_queue):
    assert all(each.strip() for each in run_examples(page, {LOCALHOST: default_queue.url}))


def test_the_tools_example_makes_a_call_that_fits_its_schema(default_queue):
    [printed] = run_examples("docs/sampling.md", {LOCALHOST: default_queue.url})
    name, arguments = printed.splitlines()[0].split(" ", 1)
    assert name == "get_weather" and json.loads(arguments) in ({"city": "Paris"}, {"city": "Rome"})


def test_the_gateways_examples_run(default_queue, tmp_path):
    (tmp_path / "requests.jsonl").write_text(json.dumps(line("a", question(model="tiny"))))
    flags = ["--redis-url", default_queue.url, "--queue", "tiny=default", "--api-key", "sk-secret"]
    with GatewayProcess(*flags) as gateway, chdir(tmp_path):
        printed = run_examples("docs/gateway.md", {":8000": f":{gateway.port}"})
    answer, decision, noul, result = "".join(printed).split("\n", 3)
    assert answer == "4321"
    assert float(decision.split()[0]) == pytest.approx(float(noul), abs=1e-4)
    assert json.loads(result)["response"]["body"]["choices"][0]["message"]["content"] == "123"


def test_the_labels_example_gives_right_answers():
    label, *rest = "".join(run_examples("docs/labels.md")).splitlines()
    assert label.startswith("negative {'positive': 0.0") and rest == ["Paris happy", "True"]


def test_the_drawing_example_ends_with_no_open_position(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["draw_denoising.py", str(tmp_path / "a.svg")])
    runpy.run_path(str(ROOT / "examples/draw_denoising.py"))
    first, *_, last = capsys.readouterr().out.splitlines()
    assert ("░" in first, "░" in last) == (True, False)
    assert "Wednesday" in "".join(ElementTree.parse(tmp_path / "a.svg").getroot().itertext())


def test_the_settings_page_is_what_the_settings_generate():
    assert set(settings_page.GROUPS.values()) == set(Settings.__subclasses__())
    assert settings_page.PAGE.read_text() == settings_page.current_page(), (
        "run: python -m tests.release.settings_page"
    )


def test_the_settings_pages_file_loads(tmp_path):
    [text] = blocks("docs/settings.md", "toml")
    (tmp_path / "a.toml").write_text(text)
    assert DFastLLMConfig.load(tmp_path / "a.toml").model == tomllib.loads(text)["model"]


def test_the_sampling_page_names_every_parameter():
    text = (ROOT / "docs/sampling.md").read_text()
    assert [name for name in SamplingParams.model_fields if f"`{name}`" not in text] == []


def test_every_flag_in_a_documented_command_exists():
    known = {(words[1], flag) for words in map(str.split, commands()) for flag in words[2:]}
    shell = "".join(code for page in PAGES for code in blocks(page, "sh")).replace("\\\n", "")
    calls = re.findall(r"\bdfastllm (\w+)(.*)", shell)
    used = {(name, flag) for name, rest in calls for flag in re.findall(r" (--?[a-z-]+)", rest)}
    assert used and used - known == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / path if path else page).read_text()
        titles = re.findall(r"^#+ (.*)", text, re.M)
        anchors = {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}
        assert not anchor or anchor in anchors, f"{path}#{anchor}"
