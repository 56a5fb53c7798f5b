"""A GPU's fast paths in a model that is split: over two GPUs with NCCL, or two CPU processes."""

import threading
from contextlib import nullcontext

import psutil
import pytest
import torch

from dfastllm.engine.kernels.comparison import row_errors
from dfastllm.engine.models.loader import load_model
from dfastllm.engine.parallel.group import GroupError
from tests.kernels.test_engine import TASKS, answers, load
from tests.support.gpu_stand_ins import (
    stand_in_for_a_gpu,
    try_kernels_in_this_process,
)
from tests.support.kernels import IS_GPU, needs_fp8
from tests.support.ranks import (
    check_only_loopback,
    config_of,
    followers_of,
    forked_followers,
    logits_of,
)
from tests.support.short_forms import long

QUICK = {"dtype": "float32", "attention_backend": "plain"}  # Triton's interpreter is slow
pytestmark = pytest.mark.skipif(IS_GPU and torch.cuda.device_count() < 2, reason="it needs 2 GPUs")


@pytest.fixture
def split(monkeypatch):
    models = []

    def load_split(name, **settings):
        # On a CPU only the leader takes them, which shows that ranks need not choose alike.
        with nullcontext() if IS_GPU else forked_followers():
            core, on = load(name, tensor_parallel=2, **settings)
        models.append(core.model)
        return core, on

    stand_in_for_a_gpu(monkeypatch)
    try_kernels_in_this_process(monkeypatch)
    yield load_split
    for model in models:
        model.close()


on_gpus = pytest.mark.skipif(not IS_GPU, reason="tests/engine does this on a CPU")


@pytest.mark.parametrize("name", [long("recorded/llada2"), "tiny-diffusion-gemma"])
def test_every_path_but_graphs_gives_the_whole_models_logits(split, caplog, name):
    core, on = split(name, **{"dtype": "float16"} if IS_GPU else QUICK)
    assert on >= {"Expert kernel", "Layer kernels"} and "CUDA graphs" not in on
    assert "cannot be used" not in caplog.text
    errors = row_errors(*(logits_of(m, 6) for m in (core.model, load_model(config_of(name)))))
    assert errors.median() < (0.05 if IS_GPU else 1e-4)


@needs_fp8
def test_fp8_products_keep_the_answers_right(split):
    settings = {} if IS_GPU else QUICK | {"triton_kernels": False}
    core, on = split("tiny-bd3lm", quantization="fp8", **settings)
    assert "fp8 products" in on
    assert answers(core, "tiny-bd3lm") == TASKS


@on_gpus
def test_the_answers_are_right_and_nccl_listens_on_loopback(split):
    core, _ = split("tiny-bd3lm")
    assert answers(core, "tiny-bd3lm") == TASKS
    check_only_loopback([psutil.Process(), *followers_of(core.model)])


@on_gpus
def test_a_gpu_does_not_wait_for_a_rank_that_has_died(split):
    core, _ = split("tiny-bd3lm")
    [follower] = followers_of(core.model)
    follower.suspend()
    threading.Timer(1, follower.kill).start()
    with pytest.raises(GroupError, match="rank 1 died"):
        answers(core, "tiny-bd3lm")
    torch.cuda.synchronize()
