"""One answer of a request, whatever kind it is."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Container, Sequence
from typing import TYPE_CHECKING

import numpy as np

from dfastllm.api.chunks import Delta
from dfastllm.api.outputs import CompletionOutput, FinishReason, TokenLogprob, token_logprob
from dfastllm.api.progress import Commit, StepRecord
from dfastllm.engine.decoding.spec import RequestSpec
from dfastllm.engine.decoding.text.grammar import Matcher
from dfastllm.engine.kernels.sampling import random_key
from dfastllm.engine.runner.forward_batch import Projection
from dfastllm.errors import DFastLLMError, GenerationError, describe

if TYPE_CHECKING:
    from dfastllm.engine.decoding.table import Sequences

logger = logging.getLogger(__name__)

LOWEST_LOGPROB = -9999.0  # stands for minus infinity, which JSON cannot hold


def as_generation_error(error: Exception) -> GenerationError:
    """Return the error that a request fails with, when decoding it has raised `error`."""
    if isinstance(error, GenerationError):
        return error.with_traceback(None)
    logger.error("decoding failed", exc_info=error)
    cause = error.message if isinstance(error, DFastLLMError) else describe(error)
    return GenerationError(f"decoding failed: {cause}", cause=cause)


class Choice(ABC):
    """What the arrays of a step cannot hold.

    Attributes:
        key: Seeds its draws.
        row: Its row in the `SequenceTable`, while it is in the batch.
        saved: Its sequence, while it is not, once it has begun.
        opening: The tokens that its answer must begin with, which no pass predicts.
        grammar: Its place in the request's grammar.
        error: Why it cannot go on.
        passes: The forward passes that it took part in.
        projection: What it wants of each token's state, if it reads features.
    """

    _joined: Container[int] = ()  # the offsets of tokens that are written without their space

    projection: Projection | None = None

    def __init__(self, spec: RequestSpec, index: int) -> None:
        self.spec = spec
        self.index = index
        self.key = 0 if spec.seed is None else random_key(spec.seed, index)
        self.row: int | None = None
        self.saved: Sequences | None = None
        self.opening: Sequence[int] = ()
        self.grammar: Matcher | None = None
        self.finish_reason: FinishReason | None = None
        self.error: GenerationError | None = None
        self.passes = 0

    @property
    def next_end(self) -> int:
        """A position in, or just past, the last block that its next pass reads."""
        if self.saved:
            return int(self.saved.state["block_end"][0])
        return len(self.spec.canvas.prompt_ids) + len(self.opening) + 1

    @abstractmethod
    def apply(self, commits: Sequence[Commit], num_final: int, ending: int) -> StepRecord:
        """Take one step's commits, release the text that is now final, and perhaps finish."""

    def delta(self, record: StepRecord, block_end: int, guesses: np.ndarray | None) -> Delta | None:
        """Describe the step just applied, if a stream shows it. See `Commits.previews`."""
        return None

    def finish(self, reason: FinishReason) -> None:
        """End the choice."""
        self.finish_reason = reason

    @abstractmethod
    def output(self) -> CompletionOutput:
        """Return the finished choice."""

    def _output_of(self, text: str, commits: list[Commit], steps: list[int]) -> CompletionOutput:
        """`steps` says when each token was committed. It is read only for logprobs."""
        assert self.finish_reason is not None
        wants_logprobs = self.spec.params.logprobs is not None
        return CompletionOutput(
            index=self.index,
            text=text,
            token_ids=[commit.token_id for commit in commits],
            cumulative_logprob=sum([commit.logprob for commit in commits], 0.0),
            logprobs=list(map(self._logprob, commits, steps)) if wants_logprobs else None,
            finish_reason=self.finish_reason,
        )

    def _logprob(self, commit: Commit, step: int) -> TokenLogprob:
        spell = self.spec.model.tokenizer.spell
        data = spell(commit.token_id)[commit.offset in self._joined :]
        top = [token_logprob(t, spell(t), logprob, [], step) for t, logprob in commit.top]
        return token_logprob(commit.token_id, data, commit.logprob, top, step)


def given_commit(spec: RequestSpec, offset: int, token_id: int) -> Commit:
    """Return the commit of a token that was not predicted, since no other could stand there."""
    return Commit(offset, token_id, 0.0, ((token_id, 0.0),) if spec.params.logprobs else ())
