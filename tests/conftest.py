import gc
import os
import signal
import sys
from functools import cache

import pytest
from hypothesis import settings

from tests.support.queues import Queue
from tests.support.server import Server
from tests.support.tiny import FIXTURES
from tests.support.tools import DEVICE

os.environ["TRITON_INTERPRET"] = str(int(DEVICE == "cpu"))  # before anything imports Triton
# A shell's background job starts with Ctrl-C ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
for name in set(os.environ) - {"DFASTLLM_TEST_SERVER"}:  # which xdist's workers must inherit
    if name.startswith("DFASTLLM_"):
        del os.environ[name]
gc.set_threshold(100_000)  # a full collection walks the million objects of torch and transformers
FORKS = []
os.register_at_fork(before=lambda: FORKS.append(True))

# These start first, so that none of them runs alone at the end.
SLOWEST_FILES = [
    "queue/test_worker_faults.py",
    "release/test_guides.py",
    "jobs/test_reuse.py",
    "engine/test_real_weights.py",
    "jobs/test_run.py",
    "queue/test_redis_faults.py",
    "kernels/test_engine.py",
    "release/test_install.py",
    "queue/test_questions.py",
    "queue/test_chaos.py",
    "engine/test_encoders.py",
    "fleet/test_rank_groups.py",
    "jobs/test_detached.py",
    "kernels/test_four_bit.py",
    "fleet/test_operations.py",
    "engine/test_int8.py",
    "queue/test_client.py",
    "fleet/test_deployment.py",
    "jobs/test_lm_eval.py",
    "release/test_manual.py",
    "fleet/test_sentinel.py",
    "kernels/test_diffusion_gemma.py",
    "release/test_stored_questions.py",
    "queue/test_shared_fleet.py",
    "release/test_stored_kinds.py",
    "release/test_stored.py",
    "queue/test_time_slices.py",
    "release/test_stored_additions.py",
    "queue/test_fairness.py",
    "queue/test_subqueues.py",
]
# Their time goes to other people's Python, which coverage slows. No floor needs their lines.
UNTRACED = (
    "tests/kernels/",
    "tests/engine/test_triton.py",
    "tests/engine/test_tuning.py",
    "tests/engine/test_real_weights.py",
    "tests/engine/test_encoders.py",
    "tests/jobs/test_lm_eval.py",
    "tests/queue/test_fairness.py",
)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    places = {f"tests/{name}": place for place, name in enumerate(SLOWEST_FILES)}
    items.sort(key=lambda item: places.get(item.nodeid.partition("::")[0], len(places)))
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    tracer = sys.gettrace()
    if "COVERAGE_FILE" not in os.environ or not item.nodeid.startswith(UNTRACED):
        return (yield)
    sys.settrace(None)
    try:
        return (yield)
    finally:
        sys.settrace(tracer)


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report pages of leaks at exit


@pytest.fixture(autouse=True)
def never_forked():
    """Models make this process so large that a fork can fail. Fork in a child of `CONTEXT`."""
    yield
    forks, FORKS[:] = len(FORKS), []
    assert not forks, "the test forked pytest's own process"


@pytest.fixture(scope="session")
def server():
    with Server("--save", "") as running:
        yield running


@pytest.fixture
def queue(server):
    with Queue(server) as own:
        yield own


@pytest.fixture(scope="session")
def served(server):
    """A queue with a worker on the tiny LLaDA, shared by tests that leave it as they found it."""
    with Queue(server) as shared:
        shared.worker()
        yield shared


@pytest.fixture(scope="session")
def engines():
    """Returns a shared float32 engine for a tiny checkpoint's name, a hub id or a folder."""
    from dfastllm import DFastLLMConfig, DFastLLMEngine

    @cache
    def load(name):
        model = str(FIXTURES / name) if name.startswith(("tiny-", "recorded/")) else name
        return DFastLLMEngine(DFastLLMConfig(model=model, dtype="float32", threads=1))

    return load


@pytest.fixture
def unmeasured(monkeypatch):
    """Keeps coverage out of the programs that a test runs, since it doubles torch's import."""
    monkeypatch.delenv("COVERAGE_PROCESS_START", raising=False)


@pytest.fixture
def llada(engines):
    return engines("tiny-llada")
