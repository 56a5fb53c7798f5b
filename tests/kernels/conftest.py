"""These tests run on a GPU under `make gpu-check`, and otherwise in Triton's interpreter."""

import gc
import sys

import pytest

collect_ignore_glob = [] if sys.platform == "linux" else ["test_*"]  # Triton is only for Linux


@pytest.fixture(autouse=True)
def _free_huge_tensors(request):
    """The interpreter leaves them in cycles, and a process that holds a few cannot fork."""
    yield
    if "two_to_the_31" in request.node.name:
        gc.collect()
