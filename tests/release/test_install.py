"""The built packages, in an environment of their own."""

import json
import subprocess
import sys
import zipfile

import pytest

from tests.support.tiny import LLADA, chat
from tests.support.tools import ROOT


def call(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the sdist, so that both must be whole."""
    folder = tmp_path_factory.mktemp("dist")
    built = call(sys.executable, "-m", "build", "--outdir", folder, ROOT)
    assert built.returncode == 0, built.stderr
    return next(folder.glob("*.whl"))


def test_the_wheel_ships_the_scripts_and_the_types(wheel):
    names = set(zipfile.ZipFile(wheel).namelist())
    scripts = {str(path.relative_to(ROOT)) for path in ROOT.glob("dfastllm/**/*.lua")}
    typed = {f"dfastllm{suffix}/py.typed" for suffix in ("", "_producer", "_worker")}
    assert scripts and scripts | typed <= names


def test_the_base_install_runs_a_job_and_names_the_missing_extras(wheel, served, tmp_path):
    call(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    python, dfastllm = tmp_path / "env/bin/python", tmp_path / "env/bin/dfastllm"
    pip = [sys.executable, "-m", "pip", "--python", python]
    installed = call(*pip, "install", "--no-compile", "-c", ROOT / "constraints.txt", wheel)
    assert installed.returncode == 0, installed.stderr
    assert "No module named 'torch'" in call(python, "-c", "import torch").stderr

    (tmp_path / "in.jsonl").write_text(
        json.dumps({"messages": chat("sort 3142"), "max_tokens": 16})
    )
    done = call(dfastllm, "run", "in.jsonl", "-o", "out.jsonl", *served.flags, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert json.loads((tmp_path / "out.jsonl").read_text())["text"] == "1234"
    for extra, flags in {"worker": ["--model", LLADA], "gateway": []}.items():
        [line] = call(dfastllm, extra, *flags, *served.flags).stderr.splitlines()
        assert f'pip install ".[{extra}]"' in line
