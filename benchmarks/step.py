"""What a step costs the host, against release 0.1. `make bench` runs these."""

import logging
from pathlib import Path
from threading import Thread

import numpy as np

from benchmarks import checkpoints
from benchmarks.releases import CHECKOUT, against_release, contender, release_tree
from benchmarks.support import Bench, Rows, greedy, random_ids
from dfastllm import SamplingParams
from dfastllm_producer import Client
from dfastllm_producer.local.processes import private_server

BATCH_SIZE, PROMPT_TOKENS, ANSWER_TOKENS = 256, 128, 256
_PASS_SECONDS = 0.04
# A GPU's limits, on one thread of the CPU.
_SETTINGS = {
    "device": "cpu",
    "dtype": "float32",
    "threads": 1,
    "max_batch_size": BATCH_SIZE,
    "max_tokens_per_pass": 8192,
}


def _batch() -> tuple[list[list[int]], list[SamplingParams]]:
    params = greedy(mode="standard", max_tokens=ANSWER_TOKENS)
    return [random_ids(PROMPT_TOKENS, 0, 90) for _ in range(BATCH_SIZE)], [params] * BATCH_SIZE


def host_time(bench: Bench) -> Rows:
    """256 sequences on SDAR's schedule: with the body stubbed, and on a model of one layer."""
    settings = _SETTINGS | {"model": checkpoints.one_layer_sdar(bench.folder / "host")}
    for name, stubbed in {"Host time": True, "One layer, end to end": False}.items():
        costs = against_release(bench.folder, bench.rounds, settings, _batch, stubbed=stubbed)
        old, new = (cost.seconds / cost.sequence_passes * 1e6 for cost in costs)
        yield f"{name}: 0.1", f"{new / old:.0%}", f"{old:.0f} µs, {new:.0f} µs a sequence in a step"


def busy_device(bench: Bench) -> Rows:
    """A worker whose device takes 40 ms a pass: on one batch, and on rows that come and go."""
    model, lengths = checkpoints.one_layer_sdar(bench.folder / "busy"), np.random.default_rng(0)
    logging.getLogger("dfastllm_producer").setLevel(logging.ERROR)  # the job precedes its worker
    jobs = {
        "256 rows": [ANSWER_TOKENS] * BATCH_SIZE,
        "1,024 rows of mixed lengths": lengths.integers(32, 225, 4 * BATCH_SIZE).tolist(),
    }
    for name, max_tokens in jobs.items():
        trees = release_tree(bench.folder), CHECKOUT
        old, new = (_share_busy(tree, model, max_tokens) for tree in trees)
        yield f"A device's busy time, {name}", f"{new:.0%}", f"{old:.0%}, {new:.0%}"


def _share_busy(tree: Path, model: str, max_tokens: list[int]) -> float:
    """Measure from the job's first pass until the batch is last over half full."""
    rows = [{"prompt": random_ids(PROMPT_TOKENS, 0, 90), "max_tokens": n} for n in max_tokens]
    with private_server() as url, Client(url) as client:
        settings = _SETTINGS | {"model": model, "redis_url": url, "log_level": "warning"}
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
        job, lines = client.submit_job(rows, greedy(mode="standard")), list[str]()
        with contender(tree, "worker", _PASS_SECONDS, flags) as worker:
            reader = Thread(target=lines.extend, args=[worker.stdout])
            reader.start()
            assert not [row["error"] for row in job.results(timeout=300) if row.get("error")]
            worker.kill()
            reader.join()
    starts, sizes = np.array([line.split() for line in lines], float).T
    last = int(np.flatnonzero(sizes > BATCH_SIZE / 2)[-1])
    return float(last * _PASS_SECONDS / (starts[last] - starts[0]))


def shared_batch(bench: Bench) -> Rows:
    """64 rows that share 384 tokens, add 32 and generate 16, under a budget of 6,144."""
    model = checkpoints.one_layer_sdar(bench.folder / "shared")
    settings = _SETTINGS | {"model": model, "max_tokens_per_batch": 6144}

    def batch() -> tuple[list[list[int]], list[SamplingParams]]:
        preamble, params = random_ids(384, 0, 90), greedy(steps=16)
        return [preamble + random_ids(32, 0, 90) for _ in range(64)], [params] * 64

    costs = against_release(bench.folder, 1, settings, batch)
    # Every row takes part in equally many passes, so this counts how often that many ran.
    old, new = (64 * cost.passes / cost.sequence_passes for cost in costs)
    yield "Batches for 64 rows with one preamble", f"{new:.2f}", f"{old:.2f}, {new:.2f}"


def long_contexts(bench: Bench) -> Rows:
    """SmolLM2 decoding behind long prompts that share nothing, where gathering keys costs most.

    The first round, which does not count, leaves the prompts in the prefix cache.
    """
    settings = bench.settings | {"model": checkpoints.SMOLLM2}
    prompts, params = [random_ids(1500) for _ in range(4)], [greedy(max_tokens=48)] * 4
    old, new = against_release(bench.folder, bench.rounds, settings, lambda: (prompts, params))
    details = f"{old.seconds:.2f} s, {new.seconds:.2f} s"
    yield "Decoding behind 1,500 tokens: 0.1", f"{old.seconds / new.seconds:.2f}x", details
