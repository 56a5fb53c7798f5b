"""Window slots under our attention kernel and in graphs, with a pass launched ahead."""

import pytest

from dfastllm.engine.warmup.startup import meet_peak_memory
from tests.engine.test_window import NAME, TEXT, freeing_nothing, params, poisoned
from tests.kernels.test_engine import as_on_a_gpu, in_this_process, load  # noqa: F401
from tests.support.cores import core_on, run, tokens_of


@pytest.mark.usefixtures("in_this_process")
def test_graphs_answer_requests_that_are_longer_than_the_budget():
    limits = {"max_tokens_per_batch": 72, "max_tokens_per_pass": 16}
    core, on = load(NAME, dtype="float32", triton_kernels=False, **limits)
    assert on >= {"TritonAttention", "CUDA graphs"}
    meet_peak_memory(core.model, core._runner.executor, core.limits)
    core._runner.executor.is_async = True
    prompts, each = [TEXT[:78], TEXT[100:130]], params(max_tokens=4, block_length=4)
    actual = run(poisoned(core), prompts, each)
    plain = core_on(freeing_nothing(core.model), max_tokens_per_batch=256)
    assert tokens_of(actual) == tokens_of(run(plain, prompts, each))
