"""One answer: its commits, and the text that they become."""

import logging

from dfastllm.chunks import OPEN_MARK, Delta
from dfastllm.engine.decoding.detokenizer import Detokenizer
from dfastllm.engine.decoding.spec import RequestSpec
from dfastllm.engine.decoding.state import (
    AT_LENGTH,
    AT_STOP_TOKEN,
    SequenceState,
    initial_state,
)
from dfastllm.engine.runner.draws import random_key
from dfastllm.errors import DFastLLMError, GenerationError, describe
from dfastllm.outputs import CompletionOutput, FinishReason, TokenLogprob, token_logprob
from dfastllm.progress import Commit, StepRecord

logger = logging.getLogger(__name__)


def as_generation_error(error: Exception) -> GenerationError:
    """Return the error that a request fails with, when decoding it has raised `error`."""
    if isinstance(error, GenerationError):
        return error.with_traceback(None)
    logger.error("decoding failed", exc_info=error)
    cause = error.message if isinstance(error, DFastLLMError) else describe(error)
    return GenerationError(f"decoding failed: {cause}", cause=cause)


class Choice:
    """What the arrays of a step cannot hold. It may be one step behind them.

    Attributes:
        row: Its row in the `SequenceTable`, while it is in the batch.
        saved: Its sequence, while it is not.
        grammar: Its place in the request's grammar, which is never behind.
        error: Why it cannot go on.
        passes: The forward passes that it took part in.
    """

    def __init__(self, spec: RequestSpec, index: int) -> None:
        self.spec = spec
        self.index = index
        self.row: int | None = None
        self.saved: SequenceState | None = initial_state(spec, random_key(spec.seed, index))
        self.grammar = spec.grammar.fork() if spec.grammar else None
        self.finish_reason: FinishReason | None = None
        self.error: GenerationError | None = None
        self.passes = 0
        self._commits = {o: Commit(o, token, 0.0) for o, token in spec.canvas.pinned.items()}
        self._num_final = 0
        self._text = Detokenizer(spec.stop_strings)

    def apply(self, commits: tuple[Commit, ...], num_final: int, ending: int) -> StepRecord:
        """Take one step's tokens, and release the text of the first `num_final` positions."""
        known, text = self._commits, self._text
        for commit in commits:
            known[commit.offset] = commit
        if num_final == self._num_final:
            return StepRecord(self.index, commits, "", ())
        num_released = text.num_tokens
        self._detokenize(num_final, ending)
        released = [known[offset].token_id for offset in range(num_released, text.num_tokens)]
        return StepRecord(self.index, commits, text.take_new_text(), tuple(released))

    def finish(self, reason: FinishReason) -> None:
        """End the choice, giving out the text that was held back."""
        self._text.flush()
        self.finish_reason = reason

    def delta(self, record: StepRecord, block_end: int) -> Delta:
        """Describe, for a stream, the step that has just been applied."""
        total, finished = self.spec.canvas.max_tokens, self.finish_reason is not None
        preview, num_open = "", 0
        if not finished:
            end = min(block_end, total)
            table, stop_ids = self.spec.model.tokenizer.token_bytes, self.spec.stop_ids
            pending = [self._commits.get(offset) for offset in range(self._num_final, end)]
            tokens = [None if commit is None else commit.token_id for commit in pending]
            shown = [None if t is None else b"" if t in stop_ids else table[t] for t in tokens]
            preview = self._text.preview(shown) + OPEN_MARK * (total - end)
            num_open = pending.count(None) + total - end
        token_ids = list(record.token_ids)
        return Delta(
            self.index, record.new_text, token_ids, preview, total - num_open, total, finished
        )

    def output(self) -> CompletionOutput:
        """Return the finished choice."""
        assert self.finish_reason is not None
        commits = [self._commits[offset] for offset in range(self._text.num_tokens)]
        wants_logprobs = self.spec.params.logprobs is not None
        return CompletionOutput(
            index=self.index,
            text=self._text.text,
            token_ids=[commit.token_id for commit in commits],
            cumulative_logprob=sum([commit.logprob for commit in commits], 0.0),
            logprobs=[self._logprob(commit) for commit in commits] if wants_logprobs else None,
            finish_reason=self.finish_reason,
        )

    def _detokenize(self, num_final: int, ending: int) -> None:
        table, text = self.spec.model.tokenizer.token_bytes, self._text
        for offset in range(self._num_final, num_final):
            data = table[self._commits[offset].token_id]
            # A stop token is left out of the text, unless it completes a stop string.
            is_stop = ending == AT_STOP_TOKEN and offset == num_final - 1
            if (is_stop and not text.would_stop(data)) or text.add(data):
                self.finish("stop")
                return
        self._num_final = num_final
        if ending:
            self.finish("length" if ending == AT_LENGTH else "stop")

    def _logprob(self, commit: Commit) -> TokenLogprob:
        spell = self.spec.model.tokenizer.spell
        top = [token_logprob(token, spell(token), logprob, []) for token, logprob in commit.top]
        return token_logprob(commit.token_id, spell(commit.token_id), commit.logprob, top)
