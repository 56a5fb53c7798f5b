"""The child process in which kernels are tried: a fault in one can spoil a CUDA context."""

import json
import pkgutil
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from dfastllm.engine.parallel.group import child_environment
from dfastllm.errors import describe

_CHILD_SECONDS = 300
_RESULT_MARK = "result: "  # a library may print too
_NO_DEVICE_STATUS = 75

# A module's function that returns a number or raises, and its arguments, which JSON can hold.
Trial = tuple[Callable[..., float], Sequence[Any]]


def run_in_child(device: str, trials: Mapping[str, Trial]) -> dict[str, float | str]:
    """Run each trial, and return its number, or what went wrong."""
    results: dict[str, float | str] = {}
    while left := [name for name in trials if name not in results]:
        calls = [(f"{trials[n][0].__module__}:{trials[n][0].__name__}", trials[n][1]) for n in left]
        command = [sys.executable, "-P", "-m", __name__, device, json.dumps(calls)]
        try:
            child = subprocess.run(
                command, capture_output=True, timeout=_CHILD_SECONDS, env=child_environment()
            )
            if child.returncode == _NO_DEVICE_STATUS:
                return results | run_here(device, {name: trials[name] for name in left})
            output, failure = child.stdout, f"its trial ended with status {child.returncode}"
            if last_line := child.stderr.decode(errors="replace").strip().rpartition("\n")[2]:
                failure += f", after: {last_line}"
        except subprocess.TimeoutExpired as error:
            output, failure = error.stdout or b"", f"its trial took over {_CHILD_SECONDS} s"
        lines = output.decode(errors="replace").splitlines()
        found = [json.loads(n[len(_RESULT_MARK) :]) for n in lines if n.startswith(_RESULT_MARK)]
        # A child stops at its first failure, which may have spoilt its device for the rest.
        if not (found and isinstance(found[-1], str)):
            found.append(failure)
        results.update(zip(left, found, strict=False))
    return results


def run_here(device: str, trials: Mapping[str, Trial]) -> dict[str, float | str]:
    """Do the same with no child, for a GPU in exclusive mode, which only one process can open."""
    return {name: _attempt(device, trial) for name, trial in trials.items()}


def _attempt(device: str, trial: Trial) -> float | str:
    try:
        with torch.accelerator.device_index(torch.device(device).index), torch.inference_mode():
            return trial[0](*trial[1])
    except Exception as error:  # a kernel or a compiler can raise anything
        return describe(error)


def _main(device: str, calls: Sequence[tuple[str, Sequence[Any]]]) -> None:
    if isinstance(_attempt(device, (lambda: torch.ones(1, device=device).item(), ())), str):
        sys.exit(_NO_DEVICE_STATUS)
    for name, arguments in calls:
        result = _attempt(device, (pkgutil.resolve_name(name), arguments))
        print(_RESULT_MARK + json.dumps(result), flush=True)
        if isinstance(result, str):
            return


if __name__ == "__main__":
    _main(sys.argv[1], json.loads(sys.argv[2]))
