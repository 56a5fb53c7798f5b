"""What each sequence feeds to a pass, and what those positions may see."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from dfastllm.engine.kv.pool import Extent


@dataclass(frozen=True, slots=True)
class BlockMask:
    """Block-causal attention: i sees j unless j is in a later block. Size 1 is causal."""

    size: int
    offset: int = 0

    def block_start(self, position: int) -> int:
        """Return the first position of the block that holds `position`."""
        return max(0, position - (position + self.offset) % self.size)

    def block_end(self, position: int) -> int:
        """Return the position just past the block that holds `position`."""
        return position - (position + self.offset) % self.size + self.size


@dataclass(frozen=True, slots=True)
class Segment:
    """One sequence's part in a pass.

    Attributes:
        fed: The positions that are computed.
        visible: They attend to the positions before this one.
        grid: None for full attention.
        extent: Takes the fed keys and values, and holds the rest.
    """

    fed: range
    visible: int
    grid: BlockMask | None
    extent: Extent


class Kernel(Protocol):
    """Attention for one pass's segments. It is built once, and called by every layer."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None: ...

    def __call__(
        self,
        query: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        scale: float | None,
        window: int | None,
    ) -> torch.Tensor:
        """Attend: query [tokens, heads, dim] and the pool's [slots, kv heads, dim] -> like query.

        `window` limits a position to those less than so far away. Only encoders have one, and
        they have no grid.
        """
