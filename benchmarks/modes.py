"""Accuracy and work of each mode on the trained tiny models: `python -m benchmarks.modes`."""

from collections.abc import Iterator, Sequence
from statistics import mean
from typing import get_args

from benchmarks.support import FIXTURES, print_table, tiny_tasks
from dfastllm import DFastLLMConfig, DFastLLMEngine, SamplingParams
from dfastllm.params import Mode
from tests.support.tiny import TRAINED, is_right


def measure(name: str, mode: Mode, speculative_depth: int = 0) -> Sequence[str]:
    """Run the 200 tasks, and return the share that is right, and a request's passes and tokens."""
    tasks = tiny_tasks()
    config = DFastLLMConfig(
        model=str(FIXTURES / name),
        dtype="float32",
        threads=1,
        prefix_reuse=False,
        speculative_depth=speculative_depth,
        max_batch_size=2 if speculative_depth else 32,  # drafts need spare room in a pass
    )
    params = SamplingParams(temperature=0, max_tokens=48, block_length=TRAINED[name], mode=mode)
    with DFastLLMEngine(config) as engine:
        outputs = engine.generate_batch([task["messages"] for task in tasks], params)
        tokens_fed = engine.get_stats().tokens_fed
    right = mean(is_right(t, o.outputs[0].text) for t, o in zip(tasks, outputs, strict=True))
    passes = mean(output.metrics.forward_passes for output in outputs)
    return f"{right:.1%}", f"{passes:.1f}", f"{tokens_fed / len(tasks):.0f}"


def rows() -> Iterator[Sequence[str]]:
    """Every mode, and `standard` with speculation."""
    for name in TRAINED:
        for mode in get_args(Mode):
            yield name, f"`{mode}`", *measure(name, mode)
        yield name, "`standard`, speculative depth 8", *measure(name, "standard", 8)


if __name__ == "__main__":
    print_table(["Model", "Mode", "Exact match", "Passes", "Tokens fed"], rows())
