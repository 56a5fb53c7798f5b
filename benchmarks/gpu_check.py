"""`make gpu-check`: the GPU's tests, and `dfastllm bench` at full size, in one report.

It downloads and installs nothing, and needs no Redis. Name some steps to run only those.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tests.support.four_bit import GEMMA_IGNORES, quantization_config
from tests.support.full_size import FULL_SIZE, GEMMA, LLADA2_MINI

ROOT = Path(__file__).parents[1]
REPORT = ROOT / "build/gpu-check.md"
_TOTAL_SECONDS = 540
_LEAST_SHARE = 0.25  # of its own limit, without which a step would only be cut short
_PARALLEL_TESTS = "tests/kernels/test_parallel.py"
_LINES_OF_A_FAILURE = 400
_PASSED, _NOT_RUN = "passed", "not run, for lack of time"
# Not `-m dfastllm`, which finds its commands only if the project is installed.
_BENCH = ["-c", "from dfastllm_worker.bench import bench; bench()"]

_SDAR, _LLADA = (FULL_SIZE[name][2] for name in ("SDAR-8B-Chat", "LLaDA-8B-Instruct"))
_MODERNBERT = {"model_type": "modernbert", "architectures": ["ModernBertForMaskedLM"]}
_SPLIT = ("TritonAttention", "Layer kernels", "Head product", "Top-p without a sort")
_DENSE = (*_SPLIT, "CUDA graphs")
_EXPERTS = (*_DENSE, "Expert kernel")
_GEMMA = (*_EXPERTS, "Sampling kernel")
_GEMMA_FLAGS = "--batch-size 1 --batch-size 64 --tokens-per-step 10 --seconds 40"


def _gemma_in(layout: str) -> dict[str, Any]:
    return GEMMA | {"quantization_config": quantization_config(layout, GEMMA_IGNORES[layout])}


class Bench(NamedTuple):
    """A config, flags, the fast paths that must be on, and what the machine needs for it."""

    config: Mapping[str, Any]
    flags: str
    paths: Sequence[str]
    gigabytes: int
    card: tuple[int, int] = (8, 0)
    gpus: int = 1


# Those that say most come first.
BENCHES = {
    "gemma": Bench(GEMMA, _GEMMA_FLAGS, _GEMMA, 60),
    "gemma-nvfp4": Bench(_gemma_in("nvfp4"), _GEMMA_FLAGS, (*_GEMMA, "nvfp4 products"), 23),
    "sdar": Bench(_SDAR, "--batch-size 1 --batch-size 256 --tokens-per-step 1.1", _DENSE, 22),
    "modernbert": Bench(
        _MODERNBERT, "--batch-size 256 --prompt-tokens 48 --max-tokens 1", _DENSE, 6
    ),
    "llada2": Bench(LLADA2_MINI, "--batch-size 1 --batch-size 128", _EXPERTS, 40),
    "gemma-int4": Bench(_gemma_in("int4"), _GEMMA_FLAGS, (*_GEMMA, "int4 products"), 23),
    "sdar-fp8": Bench(
        _SDAR, "--batch-size 256 --quantization fp8", (*_DENSE, "fp8 products"), 15, (8, 9)
    ),
    "llada": Bench(_LLADA, "--batch-size 1 --batch-size 16", _DENSE, 22),
    "llada2-torch": Bench(
        LLADA2_MINI,
        "--batch-size 128 --no-triton-kernels --no-cuda-graphs --attention-backend torch",
        ("Grouped experts", "Fused layers"),
        40,
    ),
    "sdar-split": Bench(
        _SDAR, "--batch-size 1 --batch-size 64 --tensor-parallel 2", _SPLIT, 15, gpus=2
    ),
}


class Step(NamedTuple):
    """Arguments of Python, the most time that they may take, and the paths that must be on."""

    title: str
    arguments: Sequence[str]
    seconds: float
    paths: Sequence[str] = ()


def bench_step(title: str, folder: Path, config: Mapping[str, Any], *flags: str) -> Step:
    """Return the step that measures random weights of a config's shapes."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    arguments = [*_BENCH, "--model", str(folder), "--random-weights", "--seconds", "15", *flags]
    return Step(title, arguments, 240)


def tests_step(title: str, *paths: str) -> Step:
    """Return a step that runs tests. Compiling takes most of their time, so they use many cores."""
    count = min(8, (os.cpu_count() or 1) // 2) if find_spec("xdist") else 0
    workers = ["-n", str(count)] if count > 1 else []
    # Each test is named as it ends, so that a run that is cut short still tells what failed.
    return Step(title, ["-m", "pytest", "-v", "--tb=short", "-rs", *workers, *paths], 300)


def steps_for_this_gpu(folder: Path) -> Iterator[Step]:
    """Yield the steps that this machine has the cards for."""
    card, gpus = torch.cuda.get_device_properties(0), torch.cuda.device_count()
    yield tests_step("tests", "tests/kernels", "--ignore", _PARALLEL_TESTS)
    for name, bench in BENCHES.items():
        is_new = (card.major, card.minor) >= bench.card
        if is_new and card.total_memory >= bench.gigabytes * 1e9 and gpus >= bench.gpus:
            flags = ["--device", "cuda", *bench.flags.split()]
            step = bench_step(name, folder / _folder_name(name), bench.config, *flags)
            yield step._replace(paths=bench.paths)
    if gpus >= 2:
        yield tests_step("tests-split", _PARALLEL_TESTS)


def _folder_name(name: str) -> str:
    return name.replace("llada2", "LLaDA2.0")  # only its name tells it from LLaDA2.1


def dropped_paths(output: str, expected: Sequence[str]) -> list[str]:
    """Return the fast paths that warned on any rank, or that a bench's table lacks."""
    is_on = set(re.findall(r"(?m)^\| (.+?) +\| on +\|", output))
    warned = re.findall(r"(?m)^(.+?) cannot be used \(", output)
    if re.search(r"(?m)^\| TritonAttention .*\| it took", output):  # it was right, but slower
        is_on.add("TritonAttention")
    return [*dict.fromkeys([*warned, *(path for path in expected if path not in is_on)])]


def run_steps(steps: Sequence[Step], device: str, report: Path, seconds: float) -> bool:
    """Run each step in a process of its own, whatever became of the others, and sum them up."""
    deadline, sections = time.monotonic() + seconds, list[str]()
    verdicts, lines = list[str](), list[str]()
    sources = [str(ROOT / folder) for folder in ("", "workers", "producer")]
    path = os.pathsep.join(filter(None, [*sources, os.environ.get("PYTHONPATH")]))
    variables = os.environ | {"TEST_DEVICE": device, "HF_HUB_OFFLINE": "1", "PYTHONPATH": path}
    variables |= {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
    report.parent.mkdir(exist_ok=True)
    for step in steps:
        started_at = time.monotonic()
        verdict, output = _run(step, variables, deadline - started_at)
        verdicts.append(verdict)
        lines.append(f"- {step.title}: {verdict} ({time.monotonic() - started_at:.0f} s)")
        lines[-1] += "".join(f"; {each}" for each in re.findall(r"(?m)^Batch \d+: .*", output))
        print(lines[-1], flush=True)
        kept = [line for line in output.splitlines() if line.strip() and " PASSED " not in line]
        block = "\n".join(["```", *kept[-_LINES_OF_A_FAILURE:], "```"])
        sections += [f"## {step.title}", block] if kept else []
        # After each step, since the machine may be taken away.
        report.write_text("\n\n".join(["# GPU check", *sections, "## Summary", "\n".join(lines)]))
    left = [step.title for step, each in zip(steps, verdicts, strict=True) if each != _PASSED]
    ending = f"{len(steps) - len(left)} of {len(steps)} steps passed."
    ending += f' To run the others: make gpu-check STEPS="{" ".join(left)}"' if left else ""
    with report.open("a") as file:
        file.write(f"\n\n{ending}\n")
    print(ending)
    return not left


def _run(step: Step, variables: Mapping[str, str], seconds_left: float) -> tuple[str, str]:
    if seconds_left < step.seconds * _LEAST_SHARE:
        return _NOT_RUN, ""
    # A file, since a pipe would stay open for as long as any process that the step leaves behind.
    with tempfile.TemporaryFile("w+", errors="replace") as file:
        process = subprocess.Popen(
            [sys.executable, *step.arguments],
            cwd=ROOT,
            env=variables,
            stdout=file,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
        try:
            status = process.wait(min(step.seconds, seconds_left))
        except subprocess.TimeoutExpired:
            status = None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        file.seek(0)
        output = file.read()
    if status is None:
        return "out of time", output
    if status:
        last_line = output.strip().rpartition("\n")[2].strip("= ")
        return f"failed with status {status}, after: {last_line[:200]}", output
    dropped = dropped_paths(output, step.paths)
    return f"dropped {', '.join(dropped)}" if dropped else _PASSED, output


def main(arguments: Sequence[str]) -> None:
    """Exit with 0 only if there is a GPU, and every step passed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*")
    parser.add_argument("--seconds", type=float, default=_TOTAL_SECONDS, help="for all the steps")
    options = parser.parse_args(arguments)
    if not torch.cuda.is_available():
        sys.exit(f"No GPU: torch {torch.__version__} sees no CUDA device, so nothing was checked.")
    if torch.cuda.get_device_capability() < (8, 0):
        sys.exit("The kernels need compute capability 8.0. Run `dfastllm bench` to try this GPU.")
    with tempfile.TemporaryDirectory() as folder:
        steps = {step.title: step for step in steps_for_this_gpu(Path(folder))}
        if unknown := [name for name in options.steps if name not in steps]:
            parser.error(f"{unknown[0]} is not among this machine's steps: {' '.join(steps)}")
        if unfit := [name for name in BENCHES if name not in steps]:
            print(f"Left out, as they need more or newer GPUs: {' '.join(unfit)}")
        chosen = [steps[name] for name in options.steps or steps]
        passed = run_steps(chosen, "cuda", REPORT, options.seconds)
    print(f"The report is in {REPORT}")
    sys.exit(not passed)


if __name__ == "__main__":
    main(sys.argv[1:])
