import asyncio
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import strategies as st

import dfastllm
from dfastllm import DFastLLMConfig, DFastLLMEngine, EngineState, GenerationError, ValidationError
from dfastllm.engine.runner.executor import Executor
from tests.support.cores import add, core_on
from tests.support.short_forms import for_examples
from tests.support.tiny import LLADA, TRAINED, chat, greedy, is_trial, num_sequences, slow
from tests.support.waiting import until

MASK = 100


def fresh(**settings):
    return DFastLLMEngine(DFastLLMConfig(model=LLADA, dtype="float32", threads=1, **settings))


@pytest.fixture
def gate(monkeypatch):
    """Each pass waits for a release; `sizes` has the number of choices in every pass begun."""
    semaphore, real_run = threading.Semaphore(0), Executor.launch
    semaphore.sizes = []

    def run(self, batch):
        if not is_trial(batch):
            semaphore.sizes.append(num_sequences(batch))
            assert semaphore.acquire(timeout=60)
        return real_run(self, batch)

    monkeypatch.setattr(Executor, "launch", run)
    return semaphore


def test_text_messages_and_token_ids_are_the_same_prompt(llada):
    first = llada.generate(chat("reverse 1234"), greedy())
    assert (first.outputs[0].text, first.outputs[0].finish_reason) == ("4321", "stop")
    assert (first.model, first.aborted, first.metrics.attempts) == (LLADA, False, 1)
    text = "<|startoftext|><|user|>reverse 1234<|eot|><|assistant|>"
    for prompt in (text, first.prompt_token_ids):
        assert llada.generate(prompt, greedy()).outputs == first.outputs


def test_a_request_ends_as_soon_as_its_stop_token_is_final(llada):
    assert llada.generate(chat("copy 123"), slow(64, ignore_eos=False)).metrics.forward_passes <= 8


@pytest.mark.parametrize("name", TRAINED)
@for_examples(
    15,
    40,
    max_tokens=st.integers(1, 30),
    block_length=st.none() | st.integers(1, 40),
    steps=st.none() | st.integers(1, 50) | st.just(2**20),
    mode=st.sampled_from(["standard", "fast", "turbo", "streaming"]),
    cache=st.sampled_from([None, "none", "prefix", "dual", "vicinity"]),
    remasking=st.sampled_from([None, "random", "origin", "entropy", "topk_margin"]),
)
def test_any_lengths_work_together_and_no_mask_remains(engines, name, **fields):
    if name == "tiny-bd3lm":
        fields["block_length"] = fields["block_length"] or TRAINED[name]
    params = greedy(ignore_eos=True, temperature=1.5, seed=0, allow_special_tokens=True, **fields)
    output = engines(name).generate(chat("copy <|mask|>12"), params)
    assert len(output.outputs[0].token_ids) == params.max_tokens
    assert MASK not in output.outputs[0].token_ids
    assert MASK in output.prompt_token_ids
    assert output.metrics.forward_passes <= params.max_tokens
    if params.steps and name != "tiny-bd3lm":
        blocks = -(-params.max_tokens // (params.block_length or 2**20))
        assert output.metrics.forward_passes <= max(params.steps, blocks)


@pytest.mark.parametrize(
    ("cache", "fed"),
    [
        ("none", [80] * 32),
        ("prefix", [80, *[32] * 15, 80, *[16] * 15]),
        ("dual", [80, *[16] * 15] * 2),
        ("vicinity", [80, *[48] * 7] * 2 + [80, *[32] * 7] * 2),
    ],
)
def test_each_cache_feeds_its_window(llada, cache, fed):
    before = llada.get_stats().tokens_fed
    llada.generate([16] * 48, slow(32, block_length=16, cache=cache))
    assert llada.get_stats().tokens_fed - before == sum(fed)


def test_the_head_runs_only_on_the_open_positions_of_the_block(llada, monkeypatch):
    rows, model = [], llada._core.model
    real = model.head_product
    monkeypatch.setitem(vars(model), "head_product", lambda h, w: rows.append(len(h)) or real(h, w))
    llada.generate(chat("copy 1"), slow(8, block_length=4))
    assert rows == [4, 3, 2, 1] * 2


def test_requests_join_and_leave_a_running_batch(gate):
    with fresh() as engine, ThreadPoolExecutor() as pool:
        long = pool.submit(engine.generate, chat("copy 1"), slow(6))
        until(lambda: gate.sizes)
        short = pool.submit(engine.generate, chat("copy 2"), slow(2))
        until(lambda: len(engine._submissions) == 2)
        gate.release(6)
        assert [each.result().metrics.forward_passes for each in (long, short)] == [6, 2]
    assert gate.sizes == [1, 2, 2, 1, 1, 1]


def test_an_idle_engine_waits_for_its_batch_to_fill(gate):
    gate.release(10)
    with fresh(max_wait_time_ms=60_000, max_batch_size=2) as engine, ThreadPoolExecutor() as pool:
        first = pool.submit(engine.generate, chat("copy 1"), slow(1))
        until(lambda: engine.get_stats().requests_waiting)
        engine.generate(chat("copy 2"), slow(1))
        first.result()
    assert gate.sizes == [2]


def test_abort_stops_within_a_step_and_a_waiting_request_never_runs(gate):
    with fresh(max_batch_size=1) as engine, ThreadPoolExecutor() as pool:
        params = slow(block_length=1)
        running = pool.submit(engine.generate, chat("copy 98765"), params, request_id="running")
        gate.release(2)
        until(lambda: len(gate.sizes) == 3)
        waiting = pool.submit(engine.generate, chat("copy 1"), slow(n=2), request_id="waiting")
        until(lambda: engine.abort("waiting"))
        with pytest.raises(ValidationError, match="still running"):
            engine.generate("a", request_id="running")
        assert engine.abort("running")
        gate.release()
        assert [(c.text, c.finish_reason) for c in running.result().outputs] == [("987", "abort")]
        assert [(c.text, c.finish_reason) for c in waiting.result().outputs] == [("", "abort")] * 2
        assert not engine.abort("running")
        assert engine.get_stats().requests_aborted == 2
        assert engine._core._cache.allocator.num_in_use == 0


def test_a_preempted_request_goes_on_to_the_same_answer(llada, request):
    params = slow(12, temperature=1.0, seed=3)
    expected = llada.generate(chat("shuffle 123456"), params).outputs[0].token_ids
    gate = request.getfixturevalue("gate")
    with fresh(max_batch_size=1) as engine, ThreadPoolExecutor() as pool:
        low = pool.submit(engine.generate, chat("shuffle 123456"), params, priority=9)
        gate.release(4)
        until(lambda: len(gate.sizes) == 5)
        urgent = pool.submit(engine.generate, chat("copy 1"), slow(2), priority=0)
        until(lambda: len(engine._submissions) == 2)
        gate.release(3)
        urgent.result()
        assert not low.done()
        gate.release(7)
        assert low.result().outputs[0].token_ids == expected


@pytest.mark.parametrize("mode", ["standard", "fast", "turbo", "streaming"])
async def test_every_step_yields_a_chunk_and_the_pieces_join(llada, mode):
    params = greedy(mode=mode, max_tokens=40, block_length=16)
    output = await llada.generate_async(chat("json bob 42"), params)
    chunks = [chunk async for chunk in llada.generate_stream(chat("json bob 42"), params)]
    assert len(chunks) == output.metrics.forward_passes == len({chunk.id for chunk in chunks})
    assert "".join(c.new_text for c in chunks) == chunks[-1].text == '{"name": "bob", "age": 42}'
    assert [token for c in chunks for token in c.token_ids] == output.outputs[0].token_ids
    assert [c.finished for c in chunks] == [False] * (len(chunks) - 1) + [True]
    assert [c.progress for c in chunks] == sorted(c.progress for c in chunks)
    assert all(c.preview.count("░") == c.total_tokens - c.unmasked_count for c in chunks)


async def test_closing_a_stream_or_cancelling_a_call_aborts(gate):
    with fresh() as engine:
        gate.release()
        stream = engine.generate_stream(chat("copy 1"), slow())
        await anext(stream)
        await stream.aclose()
        task = asyncio.create_task(engine.generate_async(chat("copy 1"), slow(), request_id="task"))
        await asyncio.to_thread(until, lambda: "task" in engine._submissions)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        with pytest.raises(dfastllm.TimeoutError):
            engine.generate(chat("copy 1"), slow(), timeout=0)
        gate.release()  # the pass that any of them is in
        until(lambda: engine.get_stats().requests_aborted == 3)


@pytest.mark.parametrize(
    ("prompt", "fields", "cause"),
    [
        ("", {}, "empty"),
        ("a" * 512, {}, "512 tokens.*context of 512"),
        pytest.param("a" * 10**6, {}, "1000000 characters.*context of 512", id="huge"),
        ([112], {}, "below 112"),
        ("a", {"stop_token_ids": [112]}, "below 112"),
        ("a" * 200, {"n": 100}, "needs 21600 tokens.*holds 16384"),
    ],
)
def test_a_request_that_cannot_run_fails_at_once_and_alone(llada, prompt, fields, cause):
    with pytest.raises(ValidationError, match=cause):
        llada.generate(prompt, greedy(**fields))
    params = [greedy(**fields), greedy()]
    bad, good = llada.generate_batch([prompt, chat("copy 123")], params, return_exceptions=True)
    assert isinstance(bad, ValidationError)
    assert good.outputs[0].text == "123"


def test_nan_logits_fail_only_their_own_request():
    with fresh() as engine:
        engine._core.model.module.model.embed_tokens.weight[94] = torch.nan  # "~"
        params = greedy(temperature=0.1, top_p=0.9, logprobs=2)
        bad, good = engine.generate_batch(["~", chat("copy 123")], params, return_exceptions=True)
    assert isinstance(bad, GenerationError)
    assert "NaN with dtype float32" in bad.message
    assert (bad.prompt, good.outputs[0].text) == ("~", "123")


def test_running_out_of_memory_splits_the_batch_and_makes_passes_smaller(monkeypatch):
    real_run, failures = Executor.launch, []

    def run(self, batch):
        if num_sequences(batch) > 3:
            failures.append(num_sequences(batch))
            raise torch.OutOfMemoryError("CUDA out of memory")
        return real_run(self, batch)

    monkeypatch.setattr(Executor, "launch", run)
    with fresh() as engine:
        params = slow(16, ignore_eos=False)
        outputs = engine.generate_batch([chat(f"copy {n}") for n in range(1000, 1060)], params)
        assert engine._core._runner.pass_tokens < 6 * (13 + 16)
    assert [output.outputs[0].text for output in outputs] == [str(n) for n in range(1000, 1060)]
    assert len(failures) < 10


@pytest.mark.parametrize("lasts", [True, False])
def test_passes_grow_again_after_one_huge_request_or_passing_pressure(llada, monkeypatch, lasts):
    core, real_run = core_on(llada._core.model, max_tokens_per_pass=200), Executor.launch

    def run(self, batch):
        is_huge = batch.attention.key_lengths.max() > 50
        if is_huge and (lasts or num_sequences(batch) > 1):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return real_run(self, batch)

    monkeypatch.setattr(Executor, "launch", run)
    for length in (60, 5, 5, 5):
        add(core, [5] * length, slow(1))
    assert sum(isinstance(update.outcome, GenerationError) for update in core.step()) == lasts
    assert (core._runner.pass_tokens == 200) == lasts
    for _ in range(1000):
        core.step()
    assert core._runner.pass_tokens == 200


def test_a_broken_model_puts_the_engine_in_its_error_state(monkeypatch):
    with fresh() as engine:
        monkeypatch.setattr(Executor, "launch", lambda *_: 1 / 0)
        with pytest.raises(GenerationError, match="engine stopped"):
            engine.generate("a")
        assert engine.get_health().state is EngineState.ERROR


def test_the_life_cycle(request):
    engine = DFastLLMEngine(DFastLLMConfig(model=LLADA, dtype="bfloat16"), load=False)
    assert engine.get_health().state is EngineState.UNINITIALIZED
    engine.load()
    health = engine.get_health()
    assert (health.healthy, health.family, health.dtype) == (True, "llada", "bfloat16")
    assert engine.generate(chat("copy 123"), greedy()).outputs[0].text == "123"
    gate = request.getfixturevalue("gate")
    with ThreadPoolExecutor() as pool:
        running = pool.submit(engine.generate, chat("copy 1"), slow())
        until(lambda: gate.sizes)
        stopping = pool.submit(engine.shutdown, timeout=0)
        until(lambda: engine._loop._aborts)
        gate.release()
        stopping.result()
        assert running.result().aborted
    assert (engine.get_health().state, engine.get_stats().requests_completed) == ("shutdown", 1)
    with pytest.raises(dfastllm.DFastLLMError, match="shutdown"):
        engine.generate("a")


@pytest.mark.usefixtures("unmeasured")
def test_an_unclosed_busy_engine_does_not_block_exit():
    program = f"""
import threading, time
from dfastllm import *
engine = DFastLLMEngine(DFastLLMConfig(model={LLADA!r}, threads=1, max_batch_size=2))
params = SamplingParams(max_tokens=500, mode="standard", ignore_eos=True)
threading.Thread(target=engine.generate_batch, args=(["a"] * 999, params), daemon=True).start()
while not engine.get_stats().forward_passes: time.sleep(0.01)
"""
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, timeout=100, check=False
    )
    assert (done.returncode, done.stderr) == (0, b"")
