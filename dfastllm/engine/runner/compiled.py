"""`--compile`: the model's body through torch.compile, with attention left outside the graph."""

from collections.abc import Callable

import torch
from torch.nn.functional import pad

from dfastllm.engine.models.model import Body

# A pass up to the last of these is padded to one, and on a GPU replays CUDA graphs. A larger
# one gains nothing from graphs, and would lose by padding.
BUCKETS = (16, 32, 64, 128, 192, 256, 384, 512)


class CompiledBody:
    """One graph serves every length. After `freeze`, a length that it cannot serve runs plain."""

    def __init__(self, body: Body, device: torch.device) -> None:
        def run(token_ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
            return body(token_ids, positions, torch.arange(token_ids.shape[0], device=device))

        self._stance = "default"
        self._large: Callable[..., torch.Tensor] = torch.compile(run, fullgraph=True)
        self._small = self._large
        if device.type == "cuda":
            self._small = torch.compile(run, fullgraph=True, mode="reduce-overhead")

    def freeze(self) -> None:
        """End the warm-up."""
        self._stance = "eager_on_recompile"

    def __call__(
        self, token_ids: torch.Tensor, positions: torch.Tensor, read_rows: torch.Tensor
    ) -> torch.Tensor:
        """See `Body`."""
        count = len(token_ids)
        size = next((bucket for bucket in BUCKETS if count <= bucket), count)
        inputs = [pad(each, (0, size - count)) for each in (token_ids, positions)]
        for each in inputs:
            torch._dynamo.maybe_mark_dynamic(each, 0)
        with torch.compiler.set_stance(self._stance):
            torch.compiler.cudagraph_mark_step_begin()
            hidden = (self._small if size <= BUCKETS[-1] else self._large)(*inputs)
        return hidden[read_rows]  # a copy: the next replay overwrites a graph's output
