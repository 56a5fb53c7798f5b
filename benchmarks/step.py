"""What a step costs the host. `make bench` runs these."""

import gc
import logging
import statistics
import subprocess
import sys
import time
from threading import Thread
from typing import Any

import numpy as np

from benchmarks import checkpoints
from benchmarks.stub_device import StandInDevice, share_busy, stub_body
from benchmarks.support import Bench, Rows, greedy, random_ids
from dfastllm import DFastLLMConfig, DFastLLMEngine, SamplingParams
from dfastllm.engine.core import EngineCore
from dfastllm_producer import Client
from dfastllm_producer.local import private_server

BATCH_SIZE, PROMPT_TOKENS, ANSWER_TOKENS = 256, 128, 256
_PASS_SECONDS = 0.04
# A GPU's limits, on one thread of the CPU.
_SETTINGS: dict[str, Any] = {
    "device": "cpu",
    "dtype": "float32",
    "threads": 1,
    "max_batch_size": BATCH_SIZE,
    "max_tokens_per_pass": 8192,
}


def _seconds_for_each_sequence(engine: DFastLLMEngine) -> float:
    prompts = [random_ids(PROMPT_TOKENS, 0, 90) for _ in range(BATCH_SIZE)]
    started_at = time.perf_counter()
    outputs = engine.generate_batch(prompts, greedy(mode="standard", max_tokens=ANSWER_TOKENS))
    return (time.perf_counter() - started_at) / sum(o.metrics.forward_passes for o in outputs)


def host_time(bench: Bench) -> Rows:
    """256 sequences on SDAR's schedule: with the body stubbed, and on a model of one layer."""
    config = DFastLLMConfig(model=checkpoints.one_layer("sdar", bench.folder / "host"), **_SETTINGS)
    for name, is_stubbed in {"Host time": True, "One layer, end to end": False}.items():
        with DFastLLMEngine(config) as engine:
            assert engine._core is not None
            if is_stubbed:
                stub_body(engine._core.model)
            _, *costs = (_seconds_for_each_sequence(engine) for _ in range(1 + bench.rounds))
        yield name, f"{statistics.median(costs) * 1e6:.0f} µs", "for each sequence in a step"


def label_time(bench: Bench) -> Rows:
    """Four labels with probabilities, in batches of 256 prompts of 26 tokens, on one layer."""
    params = greedy(one_of=list("abcd"), probabilities=True)
    letters, num_batches = np.random.default_rng(0), 8
    for name in ("sdar", "modernbert-chat"):
        model, costs = checkpoints.one_layer(name, bench.folder / "labels"), []
        with DFastLLMEngine(DFastLLMConfig(model=model, **_SETTINGS)) as engine:
            for _ in range(1 + bench.rounds):
                batches = letters.choice(list("abcdefgh"), (num_batches, BATCH_SIZE, 24))
                prompts = [[f"{''.join(row)}:\n" for row in batch] for batch in batches]
                started_at = time.process_time()
                for batch in prompts:
                    engine.generate_batch(batch, params)
                costs.append((time.process_time() - started_at) / (num_batches * BATCH_SIZE))
        cost = f"{statistics.median(costs[1:]) * 1e6:.0f} µs"
        yield f"A label, on one layer of {name}", cost, "of CPU time for each row"


def busy_device(bench: Bench) -> Rows:
    """A worker whose device takes 40 ms a pass: on one batch, and on rows that come and go."""
    model, lengths = checkpoints.one_layer("sdar", bench.folder / "busy"), np.random.default_rng(0)
    logging.getLogger("dfastllm_producer").setLevel(logging.ERROR)  # the job precedes its worker
    jobs = {
        "256 rows": [ANSWER_TOKENS] * BATCH_SIZE,
        "1,024 rows of mixed lengths": lengths.integers(32, 225, 4 * BATCH_SIZE).tolist(),
    }
    for name, max_tokens in jobs.items():
        yield f"A device's busy time, {name}", f"{_share_busy(model, max_tokens):.0%}", ""


def _share_busy(model: str, max_tokens: list[int]) -> float:
    """Measure from the job's first pass until the batch is last over half full."""
    rows = [{"prompt": random_ids(PROMPT_TOKENS, 0, 90), "max_tokens": n} for n in max_tokens]
    with private_server() as url, Client(url) as client:
        settings = _SETTINGS | {"model": model, "redis_url": url, "log_level": "warning"}
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
        job, lines = client.submit_job(rows, greedy(mode="standard")), list[str]()
        command = [sys.executable, "-m", "benchmarks.stub_device", str(_PASS_SECONDS), *flags]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as worker:
            reader = Thread(target=lines.extend, args=[worker.stdout])
            reader.start()
            try:
                assert not [row["error"] for row in job.results(timeout=300) if row.get("error")]
            finally:
                worker.kill()
                reader.join()
    return share_busy(np.array([line.split() for line in lines], float), BATCH_SIZE)


def idle_device(bench: Bench) -> Rows:
    """How long a device waits for the host, if it takes an H100's estimated time for a token."""
    folder = bench.folder / "idle"
    sdar, encoder = (checkpoints.one_layer(name, folder) for name in ("sdar", "modernbert-chat"))
    gemma = checkpoints.gemma_canvas(folder / "gemma")
    canvases = greedy(mode="standard", max_tokens=512, steps_per_block=12)
    text, labels = greedy(mode="standard", max_tokens=64), greedy(one_of=list("abcd"))
    # The model, its batch, its microseconds for a token, the rows, their prompts, their answers.
    cases = {
        "DiffusionGemma, batch 64": (gemma, 64, 23, 128, 128, canvases),
        "DiffusionGemma, batch 32": (gemma, 32, 23, 64, 128, canvases),
        "SDAR-8B, batch 256": (sdar, 256, 30, 512, 128, text),
        "labels on SDAR-8B, 100 tokens": (sdar, 256, 30, 4096, 100, labels),
        "labels on ModernBERT, 100 tokens": (encoder, 256, 2.5, 4096, 100, labels),
        "labels on ModernBERT, 26 tokens": (encoder, 256, 2.5, 4096, 26, labels),
        "the same at batch 512": (encoder, 512, 2.5, 4096, 26, labels),
    }
    for name, case in cases.items():
        rounds = [[_share_idle(*case, ahead) for ahead in (0, 1)] for _ in range(bench.rounds)]
        before, after = np.median(rounds, axis=0)
        yield f"A device's idle time, {name}", f"{after:.1%}", f"{before:.1%} with no pass ahead"


def _share_idle(
    model: str,
    batch_size: int,
    microseconds: float,
    num_rows: int,
    prompt_tokens: int,
    params: SamplingParams,
    runs_ahead: int,
) -> float:
    """The clock is this thread's CPU time and its skipped waits, so other work cannot skew it."""
    settings = _SETTINGS.copy()
    settings.update(max_batch_size=batch_size, max_tokens_per_batch=2**17)
    core, waits = EngineCore.load(DFastLLMConfig(model=model, **settings)), [0.0]
    device = StandInDevice(
        core,
        lambda num_tokens: num_tokens * microseconds / 1e6,
        lambda: time.thread_time() + sum(waits),
        waits.append,
    )
    if not runs_ahead:
        vars(core._runner)["plan_ahead"] = lambda _: None
    for row in range(num_rows):
        core.add(core.input_processor.prepare(str(row), random_ids(prompt_tokens, 8, 90), params))
    gc.collect()
    gc.freeze()  # as a worker does
    while core.has_work:
        core.step()
    gc.unfreeze()
    assert core.stats().requests_completed == num_rows
    return 1 - share_busy(np.array(device.passes), batch_size)


def shared_batch(bench: Bench) -> Rows:
    """64 rows that share 384 tokens, add 32 and generate 16, under a budget of 6,144."""
    model = checkpoints.one_layer("sdar", bench.folder / "shared")
    preamble = random_ids(384, 0, 90)
    prompts = [preamble + random_ids(32, 0, 90) for _ in range(64)]
    with DFastLLMEngine(
        DFastLLMConfig(model=model, max_tokens_per_batch=6144, **_SETTINGS)
    ) as engine:
        outputs = engine.generate_batch(prompts, greedy(steps=16))
        # Every row takes part in equally many passes, so this counts how often that many ran.
        batches = engine.get_stats().forward_passes / outputs[0].metrics.forward_passes
    yield "Batches for 64 rows with one preamble", f"{batches:.2f}", ""
