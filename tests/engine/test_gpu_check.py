"""`make gpu-check`, as far as a CPU can run it."""

import subprocess
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from benchmarks import gpu_check
from benchmarks.gpu_check import BENCHES, Step, dropped_paths, run_steps
from dfastllm import DFastLLMConfig, ModelLoadError
from dfastllm.cli.flags import given
from dfastllm.engine.models import hardware, loader
from dfastllm.engine.warmup.paths import FAST_PATHS
from dfastllm_worker.bench import bench
from tests.engine.test_bench import SMALL_SDAR
from tests.support.short_forms import long


def steps_on(monkeypatch, folder, card, gigabytes, gpus):
    properties = SimpleNamespace(major=card[0], minor=card[1], total_memory=gigabytes * 1e9)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: card)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    return {step.title: step for step in gpu_check.steps_for_this_gpu(folder)}


def test_it_installs_nothing():
    command = ["make", "--dry-run", "--always-make", "gpu-check", "STEPS=sdar"]
    plan = subprocess.run(command, cwd=gpu_check.ROOT, capture_output=True, text=True).stdout
    assert "-m benchmarks.gpu_check sdar" in plan and "pip" not in plan


def test_without_a_gpu_it_says_so(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="No GPU"):
        gpu_check.main([])


@pytest.mark.usefixtures("unmeasured")
def test_it_goes_on_after_each_kind_of_failure_and_ends_with_one_summary(tmp_path):
    table = "print('| Fused layers | on | | | |')"
    steps = [
        Step("broken", ["-c", "1 / 0"], 60),
        Step("hung", ["-c", "import time; time.sleep(60)"], 0.2),
        Step("small", ["-c", table], 60)._replace(paths=["Fused layers", "CUDA graphs"]),
        Step("long", [], 10**6),
        Step("empty", ["-c", ""], 60),
    ]
    report = tmp_path / "report.md"
    assert not run_steps(steps, "cpu", report, 400)
    _, summary = report.read_text().split("## Summary")
    for words in [
        "broken: failed with status 1, after: ZeroDivisionError",
        "hung: out of time",
        "small: dropped CUDA graphs",
        "long: not run",
        "empty: passed",
        '1 of 5 steps passed. To run the others: make gpu-check STEPS="broken hung small long"',
    ]:
        assert words in summary
    assert run_steps(steps[-1:], "cpu", report, 200)


@pytest.mark.long
def test_it_reads_what_the_real_bench_and_the_tests_print(tmp_path, monkeypatch):
    # The offline machines that it is meant for may lack jsonschema.
    (tmp_path / "jsonschema.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    (tests := tmp_path / "test_device.py").write_text(
        "import os\ndef test_device(): assert os.environ['TEST_DEVICE'] == 'cpu'"
    )
    small = gpu_check.bench_step("small", tmp_path / "sdar", SMALL_SDAR, "--batch-size", "2")
    steps = [
        small._replace(paths=["Fused layers", "CUDA graphs"]),
        gpu_check.tests_step("tests", str(tests)),
    ]
    report = tmp_path / "report.md"
    assert not run_steps(steps, "cpu", report, 400)
    details, summary = report.read_text().split("## Summary")
    assert "Tokens/s" in details and "1 passed" in details
    for words in ["small: dropped CUDA graphs (", "; Batch 2: ", "tests: passed"]:
        assert words in summary


def test_a_path_that_warned_is_dropped_and_one_that_lost_a_race_is_not():
    lost = "| TritonAttention | off | | | it took 1.20 times as long |\n"
    assert dropped_paths(lost, ["TritonAttention", "CUDA graphs"]) == ["CUDA graphs"]
    warning = "Rank 1: Layer kernels cannot be used (ValueError), so torch's operations run\n"
    assert dropped_paths(warning, []) == ["Rank 1: Layer kernels"]


def test_a_small_card_gets_the_steps_that_fit_it(tmp_path, monkeypatch):
    steps = steps_on(monkeypatch, tmp_path, (8, 6), 25, 1)
    assert set(steps) == {"tests", "gemma-nvfp4", "gemma-int4", "sdar", "llada", "modernbert"}


@pytest.mark.parametrize("name", BENCHES)
@pytest.mark.parametrize("stop", ["Tokenizer", long("_ModuleBuilder.randomise")])
def test_each_bench_fits_its_smallest_card(tmp_path, monkeypatch, name, stop):
    own = BENCHES[name]
    step = steps_on(monkeypatch, tmp_path, own.card, own.gigabytes, own.gpus)[name]
    known = {"TritonAttention", "CUDA graphs", *(path.name for path in FAST_PATHS)}
    assert step.paths and set(step.paths) <= known
    flags = bench.make_context("", list(step.arguments[2:])).params
    config = DFastLLMConfig(**given(DFastLLMConfig, flags))
    monkeypatch.setattr(hardware, "free_memory", lambda _: own.gigabytes * own.gpus * 1e9 - 1e9)
    monkeypatch.setattr(f"{loader.__name__}.{stop}", Mock(side_effect=ValueError("it fits")))
    with pytest.raises(ModelLoadError, match="it fits"):
        loader.load_model(config)
