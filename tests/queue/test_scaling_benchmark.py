import subprocess
import sys

from tests.support.tools import ROOT


def test_its_stand_in_for_the_engine_still_fits_the_worker(unmeasured):
    flags = "--only costs --load streamed --workers 1 --batch-size 4 --step-ms 5 --seconds 0.2"
    command = [sys.executable, "-m", "benchmarks.scaling", *flags.split()]
    done = subprocess.run(
        command, cwd=ROOT, capture_output=True, text=True, timeout=200, check=False
    )
    assert (done.returncode, "| streamed | 1 |" in done.stdout) == (0, True), done.stderr
