"""A request that needs several prompts. They run in rounds, so they need not all fit at once."""

import zlib
from abc import ABC, abstractmethod
from array import array
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from operator import ne
from typing import NamedTuple

from dfastllm.api.outputs import CompletionOutput
from dfastllm.api.progress import StepRecord
from dfastllm.engine.decoding.choice import Choice
from dfastllm.engine.decoding.spec import RequestSpec

_ROUNDS_IN_A_BATCH = 4  # so that other requests run beside one with many parts


class Part(NamedTuple):
    """One prompt, and what makes its choice, from its log, when its turn comes."""

    spec: RequestSpec
    make: Callable[[RequestSpec, Sequence[StepRecord]], Choice]


class Parts(ABC):
    """A request's parts. They give one output together, and have no chunks.

    Attributes:
        prompt_ids: Each prompt's tokens, less those that it begins with like the one before.
        round: The parts that run now.
        passes: The forward passes that the rounds before it took.
    """

    def __init__(self, parts: Sequence[Part], budget: int) -> None:
        self.prompt_ids: list[int] = []
        before: Sequence[int] = ()
        for part in parts:
            own = part.spec.canvas.prompt_ids
            differs = (n for n, pair in enumerate(zip(before, own, strict=False)) if ne(*pair))
            self.prompt_ids += own[next(differs, len(before)) :]
            before = own
        self.passes = 0
        self._round_tokens = budget // _ROUNDS_IN_A_BATCH
        self._largest = max(part.spec.most_tokens for part in parts)
        self._waiting = deque(parts)
        self._numbers = {part.make: number for number, part in enumerate(parts)}
        self._restored: dict[object, Choice] = {}  # by `make`, as the numbers are
        self._log_keys: dict[Choice, int | None] = {}
        self.round = self._take_round()

    @property
    def most_tokens(self) -> int:
        """The room that this round takes, or the largest part if that is more."""
        return max(self._largest, sum(part.spec.most_tokens for part in self.round))

    def choices(self) -> list[Choice]:
        """Make the choices of the round."""
        self._log_keys = {}
        for part in self.round:
            choice = self._restored.pop(part.make, None)
            self._log_keys[choice or part.make(part.spec, ())] = self._log_key(part)
        return list(self._log_keys)

    def restore(self, logs: Mapping[int, Sequence[StepRecord]]) -> None:
        """Replay the logs of all the rounds, before the first has begun."""
        for part in (*self.round, *self._waiting) if logs else ():
            if (key := self._log_key(part)) and key in logs:
                self._restored[part.make] = part.make(part.spec, logs[key])

    def records(self, choice: Choice, record: StepRecord) -> list[StepRecord]:
        """Return a step of one of the round's choices as the request's log has it."""
        return [] if (key := self._log_keys[choice]) is None else [StepRecord(key, *record[1:])]

    def go_on(self, ended: Sequence[Choice]) -> bool:
        """Take the choices of a round that has ended, and return whether there is another."""
        self._keep(ended)
        self._waiting = self._waiting or deque(self._further_parts())
        if has_more := bool(self._waiting):
            self.passes += max(choice.passes for choice in ended)
            self.round = self._take_round()
        return has_more

    @abstractmethod
    def output(self) -> CompletionOutput:
        """Return the request's one choice, after the last round."""

    @abstractmethod
    def _keep(self, ended: Sequence[Choice]) -> None:
        """Keep what the output needs of a round's choices."""

    @abstractmethod
    def _further_parts(self) -> Sequence[Part]:
        """Return what else must run, now that all the known parts have."""

    def _log_key(self, part: Part) -> int | None:
        """A worker with another context length cuts other windows, so the prompt is in the key.

        Further parts differ from worker to worker, and are not logged.
        """
        if (number := self._numbers.get(part.make)) is None:
            return None
        return -1 - (number << 32 | zlib.crc32(array("i", part.spec.canvas.prompt_ids)))

    def _take_round(self) -> list[Part]:
        taken, waiting = [self._waiting.popleft()], self._waiting
        room = self._round_tokens - taken[0].spec.most_tokens
        while waiting and (room := room - waiting[0].spec.most_tokens) >= 0:
            taken.append(waiting.popleft())
        return taken
