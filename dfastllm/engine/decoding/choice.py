"""All the state of one choice. It changes only through `apply`, so its log can rebuild it."""

from collections import Counter
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass

import numpy as np

from dfastllm.chunks import OPEN_MARK, Delta
from dfastllm.engine.decoding.canvas import Canvas
from dfastllm.engine.decoding.config import DecodingConfig
from dfastllm.engine.decoding.detokenizer import Detokenizer
from dfastllm.engine.decoding.draws import random_key
from dfastllm.engine.decoding.matchers import Matcher
from dfastllm.engine.decoding.query import Penalties
from dfastllm.engine.models.model import Model
from dfastllm.outputs import CompletionOutput, FinishReason, TokenLogprob, token_logprob
from dfastllm.params import SamplingParams
from dfastllm.progress import Commit, StepRecord


@dataclass(frozen=True, kw_only=True, slots=True)
class Task:
    """What a request's choices share.

    Attributes:
        model: The model that runs it.
        params: As submitted.
        decoding: The mode, resolved.
        canvas: The sequence and its blocks.
        seed: The request's own, or one drawn for it.
        stop_ids: Tokens that end a choice; under a grammar, only where the text is valid.
        stop_strings: Text that ends a choice.
        grammar: At its start; each choice forks it.
    """

    model: Model
    params: SamplingParams
    decoding: DecodingConfig
    canvas: Canvas
    seed: int
    stop_ids: frozenset[int]
    stop_strings: Sequence[str]
    grammar: Matcher | None


class Choice:
    """One answer being denoised.

    Attributes:
        tokens: The whole sequence as the model sees it, with masks at open positions.
        block: The offsets being worked on.
        quotas: The block's schedule.
        block_step: Steps over this block so far.
        step: Steps so far.
        passes: The forward passes that gave them; fewer, where drafts were right.
    """

    def __init__(self, task: Task, index: int) -> None:
        canvas = task.canvas
        self.task = task
        self.index = index
        self.key = random_key(task.seed, index)
        masks = [task.model.mask_id or 0] * canvas.length
        self.tokens = np.array([*canvas.prompt_ids, *masks, *canvas.tail_ids], dtype=np.int64)
        self.grammar = task.grammar.fork() if task.grammar else None
        self.finish_reason: FinishReason | None = None
        self.step = self.passes = 0
        # None marks an open position. Ids cannot: a prompt may hold the mask token itself.
        self._commits: list[Commit | None] = [None] * canvas.length
        self._num_committed = 0
        self._num_final = 0
        self._counts: Counter[int] = Counter()
        self._text = Detokenizer(task.stop_strings)
        self._open_block(0)

    def fork(self) -> "Choice":
        """Return an independent copy."""
        other = copy(self)
        other.tokens, other._commits = self.tokens.copy(), self._commits.copy()
        other._counts, other._text = self._counts.copy(), self._text.fork()
        other.grammar = self.grammar and self.grammar.fork()
        return other

    def open_offsets(self) -> list[int]:
        """Return the open positions of the current block."""
        return [offset for offset in self.block if self._commits[offset] is None]

    def token_at(self, offset: int) -> int | None:
        """Return the token at an offset, or None if it is open."""
        commit = self._commits[offset]
        return None if commit is None else commit.token_id

    def penalties(self) -> Penalties | None:
        """Return what the penalties need, if the request has any."""
        params = self.task.params
        repeats = params.repetition_penalty != 1
        if not (repeats or params.presence_penalty or params.frequency_penalty):
            return None
        counts = dict.fromkeys(self.task.canvas.prompt_ids if repeats else (), 0)
        # A diffusion model pads with stop tokens; counting those would forbid it to stop.
        counts.update((t, n) for t, n in self._counts.items() if n and t not in self.task.stop_ids)
        return Penalties(np.fromiter(counts, np.int64), np.fromiter(counts.values(), np.int64))

    def apply(self, commits: Sequence[Commit]) -> StepRecord:
        """Write one pass's tokens, and release whatever has become final."""
        decoding, start = self.task.decoding, len(self.task.canvas.prompt_ids)
        was_full = self._num_committed == self.block.stop
        for commit in commits:
            if (edited := self._commits[commit.offset]) is None:
                self._num_committed += 1
            else:
                self._counts[edited.token_id] -= 1
            self._commits[commit.offset] = commit
            self._counts[commit.token_id] += 1
            self.tokens[start + commit.offset] = commit.token_id
        self.step += 1
        self.block_step += 1

        if decoding.edit_threshold is None:
            closed, settled = self._num_committed == self.block.stop, self.block.stop
        else:
            self._edit_passes += was_full
            exhausted = self._edit_passes >= decoding.defaults.max_edit_passes
            closed = was_full and (not commits or exhausted)
            settled = self.block.stop if closed else self.block.start

        num_released = self._text.num_tokens
        self._finalise(settled)
        if closed and self.finish_reason is None:
            self._open_block(self.block.stop)
        released = self.tokens[start + num_released : start + self._text.num_tokens].tolist()
        return StepRecord(self.index, tuple(commits), self._text.take_new_text(), tuple(released))

    def finish(self, reason: FinishReason) -> None:
        """End the choice, giving out the text that was held back."""
        self._text.flush()
        self.finish_reason = reason

    def delta(self, record: StepRecord) -> Delta:
        """Describe, for a stream, the pass that has just been applied."""
        total, finished = self.task.canvas.max_tokens, self.finish_reason is not None
        preview, num_open = "", 0
        if not finished:
            end = min(self.block.stop, total)
            table, stop_ids = self.task.model.tokenizer.token_bytes, self.task.stop_ids
            pending = [self.token_at(offset) for offset in range(self._num_final, end)]
            shown = [None if t is None else b"" if t in stop_ids else table[t] for t in pending]
            preview = self._text.preview(shown) + OPEN_MARK * (total - end)
            num_open = pending.count(None) + total - end
        token_ids = list(record.token_ids)
        return Delta(
            self.index, record.new_text, token_ids, preview, total - num_open, total, finished
        )

    def output(self) -> CompletionOutput:
        """Return the finished choice."""
        assert self.finish_reason is not None
        commits = [commit for commit in self._commits[: self._text.num_tokens] if commit]
        wants_logprobs = self.task.params.logprobs is not None
        return CompletionOutput(
            index=self.index,
            text=self._text.text,
            token_ids=[commit.token_id for commit in commits],
            cumulative_logprob=sum((commit.logprob for commit in commits), 0.0),
            logprobs=[self._logprob(commit) for commit in commits] if wants_logprobs else None,
            finish_reason=self.finish_reason,
        )

    def _open_block(self, offset: int) -> None:
        self.block = self.task.canvas.block_at(offset)
        self.quotas = self.task.canvas.quotas(self.block, self.key)
        self.block_step = 0
        self._edit_passes = 0

    def _finalise(self, settled: int) -> None:
        while self.finish_reason is None and self._num_final < settled:
            token = self.token_at(self._num_final)
            if token is None:
                return
            self._num_final += 1
            if self._ends_answer(token):
                self.finish("stop")
            elif self._num_final == self.task.canvas.max_tokens:
                self.finish("length")

    def _ends_answer(self, token: int) -> bool:
        """Take the next final token. A stop string, a stop token, the grammar: in that order."""
        data, grammar = self.task.model.tokenizer.token_bytes[token], self.grammar
        is_stop = token in self.task.stop_ids and (grammar is None or grammar.is_valid)
        if is_stop and not self._text.would_stop(data):
            return True
        if self._text.add(data):
            return True
        if grammar is not None:
            grammar.consume(token)
        return grammar is not None and grammar.has_ended

    def _logprob(self, commit: Commit) -> TokenLogprob:
        spell = self.task.model.tokenizer.spell
        top = [token_logprob(token, spell(token), logprob, []) for token, logprob in commit.top]
        return token_logprob(commit.token_id, spell(commit.token_id), commit.logprob, top)
