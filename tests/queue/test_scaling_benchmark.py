import io
import runpy
import sys
from contextlib import redirect_stdout

from tests.support.commands import fork_to_call


def run_benchmark(flags):
    # The stand-in must come before the worker, so only other people's modules stay imported.
    for name in [name for name in sys.modules if name.startswith("dfastllm")]:
        del sys.modules[name]
    sys.argv[1:] = flags.split()
    with redirect_stdout(io.StringIO()) as printed:
        try:
            runpy.run_module("benchmarks.scaling", run_name="__main__", alter_sys=True)
        except SystemExit as ending:
            return ending.code, printed.getvalue()


def test_its_stand_in_for_the_engine_still_fits_the_worker():
    flags = "--only costs --load streamed --workers 1 --batch-size 4 --step-ms 5 --seconds 0.2"
    with fork_to_call() as call:
        status, printed = call(run_benchmark, flags)
    assert (status, "| streamed | 1 |" in printed) == (0, True)
