"""Where the time of the first speed benchmark goes: `python -m benchmarks.hot_spots`."""

import tempfile
from pathlib import Path

import click
from torch.profiler import profile

from benchmarks import checkpoints
from benchmarks.speed import PROMPT_LENGTHS, SCHEDULE
from benchmarks.support import greedy, print_machine, print_table, random_ids, seconds
from dfastllm import DFastLLMConfig
from dfastllm.engine.core import EngineCore


@click.command()
@click.option("--layers", default=30)
@click.option("--vocabulary", default=49152)
def main(layers: int, vocabulary: int) -> None:
    """List the operators by their own time."""
    with tempfile.TemporaryDirectory() as folder:
        model = checkpoints.as_llada(Path(folder) / "llada", layers, vocabulary)
        core = EngineCore.load(
            DFastLLMConfig(model=model, device="cpu", dtype="float32", threads=1)
        )
    params = greedy(mode="standard", cache="dual", **SCHEDULE)

    def work() -> None:
        for length in PROMPT_LENGTHS:
            core.add(core.input_processor.prepare("profile", random_ids(length), params))
        while core.has_work:
            core.step()

    work()
    with profile() as recorded:
        total = seconds(work)
    times = {event.key: event.self_cpu_time_total / 1e6 for event in recorded.key_averages()}
    times["Python, and the profiler"] = total - sum(times.values())
    top = sorted(times.items(), key=lambda item: -item[1])[:12]
    print_machine()
    print_table(
        ["Where", "Seconds", "Share"], [(k, f"{t:.2f}", f"{t / total:.1%}") for k, t in top]
    )


if __name__ == "__main__":
    main()
