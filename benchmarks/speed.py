"""The engine against its yardsticks: `make bench`, or `python -m benchmarks.speed --help`."""

import asyncio
import statistics
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from transformers import AutoModelForCausalLM

from benchmarks import checkpoints, labels, step
from benchmarks.support import (
    TINY_LLADA,
    Bench,
    Rows,
    engine_process,
    greedy,
    paired,
    print_machine,
    print_table,
    random_ids,
    served,
    tiny_tasks,
)
from benchmarks.textbook import TextbookLoop
from dfastllm import DFastLLMEngine, SamplingParams
from dfastllm.engine.benchmark import best_matrix_rate, count_flops
from dfastllm_producer import AsyncClient

PROMPT_LENGTHS = (41, 103, 170, 246)
SCHEDULE = {"max_tokens": 64, "steps": 16, "block_length": 32}
FAST_DLLM = greedy(mode="standard", remasking="low_confidence", cache="dual", **SCHEDULE)
_random = np.random.default_rng(0)


def full_size(bench: Bench) -> Rows:
    """Fast-dLLM's schedule on a whole model."""
    yield from _against_textbook(bench, *_whole_model(bench))


def variants(bench: Bench) -> Rows:
    """The same work in int8, and on two threads."""
    (name, model), prompts = _whole_model(bench), [random_ids(n) for n in PROMPT_LENGTHS]
    with (
        engine_process(config := bench.config(model), threads=1) as usual,
        engine_process(bench.config(model, quantization="int8"), threads=1) as int8,
        engine_process(config, threads=2) as two,
    ):
        works = [partial(generate, prompts, FAST_DLLM) for generate in (usual, int8, two)]
        slow, *times = paired(bench.rounds, *works)
    for what, fast in zip(["in int8: float32", "on two threads: one"], times, strict=True):
        yield f"{name} {what}", f"{slow / fast:.2f}x", f"{slow:.2f} s, {fast:.2f} s"


def _whole_model(bench: Bench) -> tuple[str, str]:
    if bench.model:
        return bench.model, bench.model
    folder = bench.folder / "llada"
    return "SmolLM2 as LLaDA", str(folder) if folder.exists() else checkpoints.as_llada(folder)


def six_layers(bench: Bench) -> Rows:
    """The same where the head is small, and so is what skipping it saves."""
    model = checkpoints.as_llada(bench.folder / "small", layers=6, vocabulary=3072)
    yield from _against_textbook(bench, "6 layers, 3,072 tokens", model)


def _against_textbook(bench: Bench, name: str, model: str) -> Rows:
    prompts = [random_ids(length) for length in PROMPT_LENGTHS]
    textbook = TextbookLoop(bench.config(model))
    textbook.generate(prompts[0], 32, 2, 32)
    with DFastLLMEngine(bench.config(model, max_tokens_per_batch=4096)) as engine:
        assert engine._core is not None
        ours = partial(engine.generate_batch, prompts, FAST_DLLM)
        ours()
        core, best_rates = engine._core, []
        flops = count_flops(core.model, core.stats().tokens_fed, core.tokens_read)
        slow, fast, _ = paired(
            bench.rounds,
            lambda: [textbook.generate(prompt, *SCHEDULE.values()) for prompt in prompts],
            ours,
            lambda: best_rates.append(best_matrix_rate(core.model)),
        )
    rate, best = flops / fast, statistics.median(best_rates)
    yield f"{name}: the textbook loop", f"{slow / fast:.2f}x", f"{slow:.2f} s, {fast:.2f} s"
    details = f"{rate / 1e9:.0f} of {best / 1e9:.0f} GFLOP/s"
    yield f"{name}: the best matrix product", f"{rate / best:.0%}", details


def shared_preamble(bench: Bench) -> Rows:
    """A block-causal job of 32 rows. Each round has a new preamble, so it starts cold."""
    model = checkpoints.as_block_causal(bench.folder)
    params = greedy(max_tokens=16, block_length=8, steps=8)

    def job(engine: DFastLLMEngine) -> None:
        preamble = random_ids(512)
        engine.generate_batch([preamble + random_ids(32) for _ in range(32)], params)

    with (
        DFastLLMEngine(bench.config(model, prefix_reuse=False)) as without,
        DFastLLMEngine(bench.config(model)) as reusing,
    ):
        slow, fast = paired(bench.rounds, partial(job, without), partial(job, reusing))
    yield "A shared preamble: no reuse", f"{slow / fast:.2f}x", f"{slow:.2f} s, {fast:.2f} s"


def autoregressive(bench: Bench) -> Rows:
    """64 prompts of 16 to 128 tokens, with answers of 8 to 64. The padded batch is whole."""
    prompts = [random_ids(length) for length in _random.integers(16, 129, 64)]
    lengths = _random.integers(8, 65, 64).tolist()
    config = bench.config(checkpoints.SMOLLM2, max_batch_size=64, prefix_reuse=False)
    with DFastLLMEngine(config) as engine:
        health = engine.get_health()
        stock: Any = AutoModelForCausalLM.from_pretrained(checkpoints.SMOLLM2, dtype=health.dtype)
        width = max(map(len, prompts))
        padded = torch.tensor([[0] * (width - len(p)) + p for p in prompts], device=health.device)
        options = {"max_new_tokens": max(lengths), "min_new_tokens": max(lengths)}
        stock.to(health.device)
        slow, fast = paired(
            bench.rounds,
            lambda: stock.generate(padded, attention_mask=padded != 0, **options).tolist(),
            partial(engine.generate_batch, prompts, [greedy(max_tokens=n) for n in lengths]),
        )
    yield "SmolLM2: padded `generate`", f"{slow / fast:.2f}x", f"{slow:.2f} s, {fast:.2f} s"


def through_redis(bench: Bench) -> Rows:
    """2,000 requests to the tiny LLaDA, with and without the queue."""
    prompts = [task["messages"] for task in tiny_tasks()] * 10
    params = SamplingParams(temperature=0, max_tokens=48, block_length=16)
    config = bench.config(TINY_LLADA)
    with (
        DFastLLMEngine(config) as engine,
        served(**config.model_dump()) as url,
        asyncio.Runner() as runner,
    ):
        client = AsyncClient(url)

        async def batch() -> None:
            for handle in await client.submit_batch(prompts, params):
                await handle.result()

        runner.run(client.generate(prompts[0], params, timeout=600))
        bare_batch = partial(engine.generate_batch, prompts, params)
        bare, queued = paired(bench.rounds, bare_batch, lambda: runner.run(batch()))
        runner.run(client.close())
    yield "Through Redis: the bare engine", f"{bare / queued:.0%}", f"{bare:.2f} s, {queued:.2f} s"


def lone_request(bench: Bench) -> Rows:
    """One request at a time to the tiny LLaDA, with and without the queue."""
    prompt, config = tiny_tasks()[0]["messages"], bench.config(TINY_LLADA)
    params = SamplingParams(temperature=0, max_tokens=48, block_length=16)
    with (
        DFastLLMEngine(config) as engine,
        served(**config.model_dump()) as url,
        asyncio.Runner() as runner,
    ):
        client = AsyncClient(url)

        def lone() -> None:
            runner.run(client.generate(prompt, params, timeout=600))

        lone()
        direct, relayed = paired(300, partial(engine.generate, prompt, params), lone)
        runner.run(client.close())
    details = f"{direct * 1000:.1f} ms, {relayed * 1000:.1f} ms"
    yield "Through Redis: a lone request", f"{(relayed - direct) * 1000:+.1f} ms", details


def large_batch(bench: Bench) -> Rows:
    """The tiny LLaDA, where the time outside the model counts most. Nothing caps a pass."""
    prompts = [task["messages"] for task in tiny_tasks()[:16]]
    params = greedy(max_tokens=16, steps=8, cache="dual")
    config = bench.config(TINY_LLADA, max_batch_size=256, max_tokens_per_pass=2**20)
    with DFastLLMEngine(config) as engine:
        small, large = paired(
            3 * bench.rounds,
            lambda: [engine.generate_batch(prompts, params) for _ in range(16)],
            partial(engine.generate_batch, prompts * 16, params),
        )
    details = f"{small / 2048 * 1e6:.0f} µs, {large / 2048 * 1e6:.0f} µs a sequence"
    yield "A step of 256 sequences: one of 16", f"{large / small - 1:+.0%}", details


# They compare ways to use a CPU.
CPU_CASES = (labels.against_openvino, labels.on_two_threads, labels.by_the_command, variants)
CASES = {
    case.__name__: case
    for case in (
        full_size,
        *CPU_CASES,
        six_layers,
        shared_preamble,
        autoregressive,
        through_redis,
        lone_request,
        large_batch,
        step.host_time,
        step.label_time,
        step.busy_device,
        step.idle_device,
        step.shared_batch,
    )
}


@click.command()
@click.option("--model", help="A LLaDA or Dream checkpoint, for the first rows.")
@click.option(
    "--labels",
    "file",
    type=click.Path(exists=True, path_type=Path),
    default=Path(__file__).parents[1] / "examples/reviews.csv",
    help="A CSV to label. Its last column has the right answers, each a word.",
)
@click.option("--template", default=r"Review: {review}\nSentiment:", show_default=True)
@click.option("--device", default="cpu")
@click.option("--compile", "use_compile", is_flag=True)
@click.option("--rounds", default=3)
@click.option("--only", multiple=True, type=click.Choice(list(CASES)))
def main(
    model: str | None,
    file: Path,
    template: str,
    device: str,
    use_compile: bool,
    rounds: int,
    only: list[str],
) -> None:
    """On a CPU, a case runs in float32 on one thread unless it says otherwise."""
    settings: dict[str, Any] = {"device": device, "compile": use_compile}
    settings |= {"dtype": "float32", "threads": 1} if device == "cpu" else {}
    names = only or [name for name in CASES if device == "cpu" or CASES[name] not in CPU_CASES]
    print_machine()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), model, file, template, rounds, settings)
        rows = (row for name in names for row in CASES[name](bench))
        print_table(["Work: against", "Result", "Theirs, ours"], rows)


if __name__ == "__main__":
    main()
