"""Check and time attention backends on random tensors of a model's shapes.

Run as a module, this is the child process in which kernels are tried: a fault in one can leave a
process's CUDA context unusable.
"""

import json
import pkgutil
import subprocess
import sys
import time
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
import torch

from dfastllm.engine.decoding.canvas import BlockMask
from dfastllm.engine.kernels.metadata import AttentionBackend, AttentionMetadata
from dfastllm.engine.kernels.plain import PlainAttention
from dfastllm.engine.ragged import Ragged
from dfastllm.errors import describe

TOLERANCE = 0.05  # of a row's length; rounding in bfloat16 stays well below it
_CPU = torch.device("cpu")
_CHILD_SECONDS = 300
_TIMED_RUNS = 5
_RESULT_MARK = "result: "  # a library may print too

# The positions that are fed, how many keys there are, and None for full attention.
SampleSequence = tuple[Sequence[int], int, BlockMask | None]
# Each pattern that a backend lays out differently: sequences, and a window.
_SAMPLE_PASSES: list[tuple[list[SampleSequence], int | None]] = [
    ([(range(150), 150, None), (range(8, 24), 41, None)], None),
    ([(range(21), 21, BlockMask(8, 3)), (range(7, 140), 140, BlockMask(4))], None),
    ([(range(33), 33, BlockMask(1)), (range(130, 140), 140, BlockMask(1))], None),
    ([(range(17, 18), 18, BlockMask(1)), (range(149, 150), 150, BlockMask(1))], None),
    ([(range(99, 100), 100, BlockMask(1)), (range(149, 150), 150, BlockMask(1))], None),
    ([(range(96, 104), 104, BlockMask(4)), (range(140, 148), 148, BlockMask(4))], None),
    ([(range(150), 150, None), (range(5), 5, None)], 9),
    ([(range(20, 30), 150, None), (range(5), 5, None)], 9),
]
_SAMPLE_SLOTS, _SAMPLE_SHARED_SLOTS = 320, 80


class Trial(NamedTuple):
    """What a trial needs to know of a model, in values that JSON can hold.

    Attributes:
        device: As torch spells it.
        dtype: Its name in torch.
        heads: Query heads.
        kv_shapes: The heads and head size of each kind of layer.
        block_length: Tokens that a sequence usually feeds to a pass.
    """

    device: str
    dtype: str
    heads: int
    kv_shapes: Sequence[Sequence[int]]
    block_length: int

    @torch.inference_mode()
    def check(self, backend: type[AttentionBackend]) -> None:
        """Raise unless a backend gives what the plain one gives on the CPU, in float32."""
        slots = np.random.default_rng(0).permutation(_SAMPLE_SLOTS)
        for shape, (sequences, window) in product(self.kv_shapes, _SAMPLE_PASSES):
            metadata = sample_metadata(sequences, slots)
            if min(fed[0] for fed, _, _ in sequences) >= _SAMPLE_SHARED_SLOTS:
                second = metadata.key_slots[metadata.key_lengths[0] :]
                second[:_SAMPLE_SHARED_SLOTS] = slots[:_SAMPLE_SHARED_SLOTS]
            tensors = self._tensors(metadata, _SAMPLE_SLOTS, shape)
            fast = backend(metadata, torch.device(self.device))(*tensors, None, window)
            query, cache = (each.to(_CPU, torch.float32) for each in tensors)
            plain = PlainAttention(metadata, _CPU)(query, cache, None, window)
            check_close(row_errors(fast.cpu(), plain).max())

    @torch.inference_mode()
    def seconds(self, backend: type[AttentionBackend]) -> float:
        """Time a layer of a typical pass: many open blocks, and one prompt."""
        size = min(self.block_length, 32)
        step, prompt = (
            (range(256, 256 + size), 256 + size, None),
            (range(256), 256, BlockMask(size)),
        )
        num_slots = 64 * step[1] + 256
        metadata = sample_metadata([*[step] * 64, prompt], np.arange(num_slots))
        attend = backend(metadata, torch.device(self.device))
        tensors, times = self._tensors(metadata, num_slots, self.kv_shapes[0]), []
        for _ in range(1 + _TIMED_RUNS):
            started_at = time.perf_counter()
            attend(*tensors, None, None)[0, 0, 0].item()
            times.append(time.perf_counter() - started_at)
        return min(times)

    def run_in_child(self, backends: Sequence[str]) -> dict[str, float | str]:
        """Check and time backends, named as `module:Class`. Return seconds, or what went wrong."""
        results: dict[str, float | str] = {}
        while left := [name for name in backends if name not in results]:
            command = [sys.executable, "-P", "-m", __name__, json.dumps(self), *left]
            try:
                child = subprocess.run(command, capture_output=True, timeout=_CHILD_SECONDS)
                output, fate = child.stdout, f"its trial ended with status {child.returncode}"
            except subprocess.TimeoutExpired as error:
                output, fate = error.stdout or b"", f"its trial took over {_CHILD_SECONDS} s"
            lines = output.decode(errors="replace").splitlines()
            found = [
                json.loads(n[len(_RESULT_MARK) :]) for n in lines if n.startswith(_RESULT_MARK)
            ]
            # A child stops at its first failure, which may have spoilt its device for the rest.
            if not (found and isinstance(found[-1], str)):
                found.append(fate)
            results.update(zip(left, found, strict=False))
        return results

    def _tensors(
        self, metadata: AttentionMetadata, num_slots: int, shape: Sequence[int]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        generator, dtype = torch.Generator().manual_seed(0), getattr(torch, self.dtype)
        query = torch.randn(len(metadata.positions), self.heads, shape[1], generator=generator)
        cache = torch.randn(num_slots, 2, *shape, generator=generator)
        return query.to(self.device, dtype), cache.to(self.device, dtype)


def sample_metadata(sequences: Sequence[SampleSequence], slots: np.ndarray) -> AttentionMetadata:
    """Describe some sequences, which take the first of `slots` one after the other."""
    key_ends = [
        min(blocks.end(position), length) if blocks else length
        for fed, length, blocks in sequences
        for position in fed
    ]
    key_lengths = np.array([length for _, length, _ in sequences])
    return AttentionMetadata(
        queries=Ragged(np.array([len(fed) for fed, _, _ in sequences])),
        positions=np.concatenate([fed for fed, _, _ in sequences]),
        key_ends=np.array(key_ends),
        key_lengths=key_lengths,
        key_slots=slots[: key_lengths.sum()].astype(np.int32),
    )


def row_errors(fast: torch.Tensor, plain: torch.Tensor) -> torch.Tensor:
    """Return how far each row is from the plain path's, as a share of its length."""
    fast, plain = fast.flatten(1).float(), plain.flatten(1).float()
    errors: torch.Tensor = (fast - plain).norm(dim=1) / plain.norm(dim=1).clamp(min=1e-12)
    return errors


def check_close(error: torch.Tensor) -> None:
    """Raise if an error is more than rounding."""
    if not error <= TOLERANCE:  # or NaN
        raise ValueError(f"its output differs from the plain path's by {float(error):.0%}")


def _main(trial: Trial, backends: Sequence[str]) -> None:
    with torch.accelerator.device_index(torch.device(trial.device).index):
        for name in backends:
            try:
                trial.check(backend := pkgutil.resolve_name(name))
                print(_RESULT_MARK + json.dumps(trial.seconds(backend)), flush=True)
            except Exception as error:  # a kernel or a compiler can raise anything
                print(_RESULT_MARK + json.dumps(describe(error)), flush=True)
                return


if __name__ == "__main__":
    _main(Trial(*json.loads(sys.argv[1])), sys.argv[2:])
