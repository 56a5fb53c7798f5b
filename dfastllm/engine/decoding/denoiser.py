"""What a kind of family must supply to be run by the one loop."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from dfastllm.engine.decoding.table import Positions
from dfastllm.engine.runner.forward_batch import Sampled
from dfastllm.progress import StepRecord


class Commits(NamedTuple):
    """What one step did to some sequences. It is a copy, so it outlives their rows.

    Attributes:
        state: Their rows of the table, after the step.
        positions: What each of them wrote.
        sampled: The token at each of those positions.
    """

    state: np.ndarray
    positions: Positions
    sampled: Sampled


class Denoiser(Protocol):
    """Moves the sequences of a `SequenceTable` from noise to text."""

    def select(self, rows: np.ndarray) -> Positions:
        """Return the positions that the next pass must predict."""

    def commit(self, targets: Positions, sampled: Sampled) -> Commits:
        """Write one step's tokens. A sequence that cannot go on ends as `FAILED`."""

    def replay(self, row: int, records: Sequence[StepRecord]) -> None:
        """Bring a new row to the state that a log describes."""
