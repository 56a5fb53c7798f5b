"""What is tried before the first request: attention backends, and peak memory."""

import os
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from dfastllm import DFastLLMConfig, DFastLLMEngine, ModelLoadError
from dfastllm.engine.kernels import attention as plain
from dfastllm.engine.kernels import batched
from dfastllm.engine.kernels.attention import PlainAttention
from dfastllm.engine.limits import resolve_limits
from dfastllm.engine.models import hardware
from dfastllm.engine.models.model import Model
from dfastllm.engine.runner.executor import CudaRecorder
from dfastllm.engine.warmup import attention, child
from dfastllm.engine.warmup.attention import BATCHED, trial_of, with_attention
from dfastllm.engine.warmup.checks import SamplePass, WarmUp
from dfastllm.engine.warmup.startup import meet_peak_memory
from tests.support.cores import core_on, params_for, run, tokens_of
from tests.support.short_forms import long
from tests.support.tiny import LLADA, chat, greedy

FAULTY = "tests.support.backends:"


def backend_for(engine, wanted, is_cuda=False):
    model, config = (
        replace(engine._core.model),
        DFastLLMConfig(model=LLADA, attention_backend=wanted),
    )
    vars(model)["is_cuda"] = is_cuda
    return with_attention(model, WarmUp(config)).attention


def test_batched_attention_is_used_only_if_it_is_right(llada, monkeypatch, caplog):
    model = llada._core.model
    assert model.attention is batched.BatchedAttention
    monkeypatch.setattr(batched, "merge_by_weight", lambda output, *_: output)
    assert backend_for(llada, "auto") is PlainAttention
    assert "BatchedAttention cannot be used" in caplog.text
    with pytest.raises(ModelLoadError, match=r"torch cannot run here.*differs from the plain"):
        backend_for(llada, "torch")


def test_a_device_on_which_even_the_plain_backend_differs_from_the_cpu_is_refused(
    llada, monkeypatch
):
    for name in ("BATCHED", "PLAIN"):
        monkeypatch.setattr(attention, name, f"{FAULTY}Wrong")
    with pytest.raises(ModelLoadError, match="try another --device"):
        backend_for(llada, "auto")


def test_the_plain_backend_can_be_asked_for():
    config = DFastLLMConfig(model=LLADA, dtype="float32", threads=1, attention_backend="plain")
    with DFastLLMEngine(config) as engine:
        assert engine._core.model.attention is PlainAttention
        assert engine.generate(chat("copy 123"), greedy()).outputs[0].text == "123"


@pytest.mark.usefixtures("unmeasured")
@pytest.mark.parametrize("crash_at", [3, long(1)], ids=["last", "before others"])
def test_kernels_are_tried_in_a_child_that_may_die(llada, monkeypatch, caplog, crash_at):
    monkeypatch.delenv("PYTHONPATH", raising=False)  # `tests` is only on our `sys.path`
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    names = [f"{FAULTY}Slow", BATCHED, f"{FAULTY}Wrong"]
    names.insert(crash_at, f"{FAULTY}Crashing")
    assert attention.fastest_first(trial_of(llada._core.model), names, WarmUp(llada.config)) == [
        BATCHED,
        names[0],
    ]
    assert (
        "Crashing cannot be used (its trial ended with status -9, after: an illegal address)"
        in caplog.text
    )
    assert "Wrong cannot be used (ValueError: its output differs" in caplog.text


def test_a_gpu_comes_up_without_the_kernels_that_failed(llada, monkeypatch):
    monkeypatch.setattr(attention, "fastest_first", lambda *_: [])
    assert backend_for(llada, "auto", is_cuda=True) is batched.BatchedAttention


@pytest.mark.parametrize("name", ["tiny-llada", "causal"])
def test_the_largest_pass_is_met_at_the_start_and_leaves_no_trace(models, monkeypatch, name):
    core = core_on(
        models(name), max_batch_size=8, max_tokens_per_batch=800, max_tokens_per_pass=256
    )
    executor, batches = core._runner.executor, []
    launch = executor.launch
    monkeypatch.setattr(executor, "launch", lambda batch: batches.append(batch) or launch(batch))
    for layer in executor.pool:
        layer.fill_(torch.nan)
    meet_peak_memory(core.model, executor, core.limits)
    assert (len(batches[0].token_ids), len(set(batches[0].attention.key_slots))) == (256, 800)
    actual, expected = (run(c, [[5] * 9], params_for(name)) for c in (core, core_on(core.model)))
    assert tokens_of(actual) == tokens_of(expected)

    def run_out(_):
        raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate`")

    monkeypatch.setattr(executor, "launch", run_out)
    with pytest.raises(ModelLoadError, match=r"256 tokens does not fit.*--max-tokens-per-batch"):
        meet_peak_memory(core.model, executor, core.limits)


@pytest.mark.parametrize(("card", "advice"), [((7, 5), "float16"), ((8, 0), "bfloat16")])
def test_a_card_is_advised_only_a_dtype_that_it_has(monkeypatch, card, advice):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: card)
    monkeypatch.setattr(hardware, "free_memory", lambda _: 10)
    with pytest.raises(ModelLoadError, match=f"--dtype {advice},"):
        hardware.check_fit(20, 1, torch.device("cuda"), torch.float32, advised_format="int8")


def test_a_gpu_must_have_room_for_a_pass_too(monkeypatch):
    def check(weight_bytes, free, device="cuda"):
        monkeypatch.setattr(hardware, "free_memory", lambda _: free)
        hardware.check_fit(
            weight_bytes, 1e8, torch.device(device), torch.float16, advised_format=None
        )

    with pytest.raises(ModelLoadError, match=r"16\.0 GB for weights, 2\.5 GB for a pass and 0\.1"):
        check(16e9, 17e9)
    check(16e9, 19e9)
    check(16e9, 17e9, "cpu")
    check(3e8, 2e9)


def test_a_t4_takes_torchs_attention_with_no_trial_and_no_warning(llada, monkeypatch, caplog):
    monkeypatch.setattr(attention, "is_before_ampere", lambda _: True)
    monkeypatch.setattr(attention, "fastest_first", None)
    assert backend_for(llada, "auto", is_cuda=True) is batched.BatchedAttention
    assert not caplog.text


@pytest.mark.parametrize("backend", [batched.BatchedAttention, PlainAttention])
def test_torchs_attention_never_goes_to_cudnn(llada, monkeypatch, backend):
    real, allowed = plain.scaled_dot_product_attention, []

    def attend(*arguments, **options):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return real(*arguments, **options)

    for module in (batched, plain):
        monkeypatch.setattr(module, "scaled_dot_product_attention", attend)
    model = replace(llada._core.model, attention=backend)
    SamplePass.of(model, 4).run(model)
    assert set(allowed) == {False} and torch.backends.cuda.cudnn_sdp_enabled()


def test_each_recorder_captures_on_its_own_gpu_and_looks_for_waits_once(monkeypatch):
    streams, modes, runs = [], [0], []

    @contextmanager
    def capture(graph, pool=None, stream=None, capture_error_mode="global"):
        yield streams.append(stream)

    stand_ins = {"graph": capture, "Stream": str, "CUDAGraph": Mock, "graph_pool_handle": Mock}
    stand_ins |= {"get_sync_debug_mode": lambda: modes[-1], "set_sync_debug_mode": modes.append}
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    first, second = (CudaRecorder(torch.device("cuda", index)) for index in (0, 1))
    for record in (first, first, first, second):
        record(lambda: runs.append(modes[-1]))
    assert streams == ["cuda:0"] * 3 + ["cuda:1"]
    assert runs == ["error", 0, 0, 0, "error", 0]


@pytest.mark.usefixtures("unmeasured")
def test_trials_run_here_if_a_child_cannot_open_the_device():
    trials = {"sound": (os.getpid, []), "faulty": (int, ["x"])}
    results = child.run_in_child("meta", trials)  # on which a child can compute nothing
    assert results["sound"] == os.getpid() and results["faulty"].startswith("ValueError")


def test_an_encoder_leaves_most_of_a_gpu_free(models, monkeypatch):
    monkeypatch.setattr(Model, "slots_that_fit", lambda _: 2**20)

    def budget(name, **settings):
        model = replace(models(name), context_length=8192)
        vars(model)["device"] = torch.device("cuda")
        return resolve_limits(model, DFastLLMConfig(model=name, **settings)).cache_tokens

    assert budget("recorded/modernbert-chat") == 4 * 8192
    assert budget("recorded/modernbert-chat", max_tokens_per_pass=64) == 8192
    assert budget("recorded/modernbert-chat", max_tokens_per_batch=10**5) == 10**5
    assert budget("recorded/sdar") == 2**20
