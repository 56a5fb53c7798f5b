"""The built packages in an environment of their own, and the commands on a system like Windows."""

import csv
import json
import os
import re
import subprocess
import sys
import sysconfig
import urllib.request
import zipfile
from pathlib import Path

import pytest

from tests.support.tiny import LLADA
from tests.support.tools import ROOT

pytestmark = pytest.mark.usefixtures("unmeasured")

LIKE_WINDOWS = [sys.executable, "-P", ROOT / "tests/support/like_windows.py"]


def call(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def check_labelling(command, folder, *flags, **options):
    folder.mkdir(exist_ok=True)
    (folder / "in.csv").write_text("n\n2\n1\n")
    task = ["--template", "copy {n}", "--one-of", "1", "--one-of", "2", "--temperature", "0"]
    done = call(*command, "run", "in.csv", "-o", "out.csv", *task, *flags, cwd=folder, **options)
    assert done.returncode == 0, done.stderr
    with (folder / "out.csv").open(encoding="utf-8-sig") as file:
        assert [row["text"] for row in csv.DictReader(file)] == ["2", "1"]


def check_teaching(command, folder, *flags):
    folder.mkdir()
    rows = (f"{verb} {n},{verb}\n" for n in range(100, 110) for verb in ("copy", "reverse"))
    (folder / "known.csv").write_text("".join(["body,verb\n", *rows]))
    (folder / "in.csv").write_text("body\nreverse 123\ncopy 123\n")
    for step, questions in {
        "teach known.csv -o taught.json": '{"verb": {"type": "choice"}}',
        "run in.csv -o out.csv": "@taught.json",
    }.items():
        task = [*step.split(), "--template", "{body}", "--questions", questions]
        done = call(*command, *task, *flags, cwd=folder)
        assert done.returncode == 0, done.stderr
    with (folder / "out.csv").open() as file:
        assert [row["verb"] for row in csv.DictReader(file)] == ["reverse", "copy"]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the sdist, so that both must be whole."""
    folder = tmp_path_factory.mktemp("dist")
    built = call(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT)
    assert built.returncode == 0, built.stderr
    return next(folder.glob("*.whl"))


def test_the_wheel_ships_the_scripts_and_the_types(wheel):
    names = set(zipfile.ZipFile(wheel).namelist())
    scripts = {str(path.relative_to(ROOT)) for path in ROOT.glob("dfastllm/**/*.lua")}
    typed = {f"dfastllm{suffix}/py.typed" for suffix in ("", "_producer", "_worker")}
    assert scripts and scripts | typed <= names


@pytest.fixture
def environment(wheel, tmp_path, monkeypatch):
    """A virtual environment with the wheel, and with none of its extras."""
    monkeypatch.delenv("PYTHONPATH", raising=False)
    call(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    python = tmp_path / "env/bin/python"
    pip = [sys.executable, "-m", "pip", "--python", python]
    installed = call(*pip, "install", "--no-compile", "-c", ROOT / "constraints.txt", wheel)
    assert installed.returncode == 0, installed.stderr
    assert "No module named 'torch'" in call(python, "-c", "import torch").stderr
    return tmp_path / "env"


def test_the_bare_wheel_teaches_and_labels_on_a_queue(environment, served, tmp_path):
    dfastllm = environment / "bin/dfastllm"
    check_teaching([dfastllm], tmp_path / "on-a-queue", *served.flags)
    for extra, flags in {"worker": ["--model", LLADA], "gateway": []}.items():
        [line] = call(dfastllm, extra, *flags, *served.flags).stderr.splitlines()
        assert f'pip install ".[{extra}]"' in line


@pytest.mark.long
def test_with_its_extras_the_wheel_labels_a_file_by_itself(environment, tmp_path):
    # The extras are borrowed from this environment, whose link to the checkout is not followed.
    [packages] = environment.glob("lib/*/site-packages")
    (packages / "extras.pth").write_text(sysconfig.get_path("purelib"))
    no_server = os.environ | {"PATH": str(environment / "bin")}
    command = [environment / "bin/dfastllm"]
    check_labelling(command, tmp_path / "by-itself", "--model", LLADA, env=no_server)


def test_like_windows_a_file_is_labelled_on_a_queue(served, tmp_path):
    check_labelling(LIKE_WINDOWS, tmp_path, *served.flags)


def test_like_windows_the_gateway_serves(served):
    command = [*LIKE_WINDOWS, "gateway", "--port", "0", *served.flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as gateway:
        try:
            url = re.search(r"Listening on (\S+)", line := gateway.stderr.readline())
            assert url, line + gateway.stderr.read()
            with urllib.request.urlopen(f"{url[1]}/v1/models") as answer:
                assert json.load(answer)["data"][0]["id"].endswith(Path(LLADA).name)
        finally:
            gateway.kill()


@pytest.mark.parametrize(
    "arguments",
    [
        ["worker", "--model", LLADA],
        ["generate", "a", "--model", LLADA],
        ["status", "--redis-url", "unix:///no/such/socket"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_like_windows_what_needs_unix_says_so(arguments):
    done = call(*LIKE_WINDOWS, *arguments)
    [line] = done.stderr.splitlines()
    assert (done.returncode, "needs Linux or macOS" in line) == (2, True)
