"""An answer of free text, or under a grammar: its commits, and the text that they become."""

from collections.abc import Sequence

import numpy as np

from dfastllm.api.chunks import OPEN_MARK, Delta
from dfastllm.api.outputs import CompletionOutput, FinishReason
from dfastllm.api.progress import Commit, StepRecord
from dfastllm.engine.decoding.choice import Choice, given_commit
from dfastllm.engine.decoding.spec import RequestSpec
from dfastllm.engine.decoding.table import AT_LENGTH, AT_STOP_TOKEN, SequenceTable, new_sequences
from dfastllm.engine.decoding.text.detokenizer import Detokenizer
from dfastllm.engine.decoding.text.thought import ThoughtReader
from dfastllm.engine.decoding.text.tool_calls import CallReader
from dfastllm.engine.migrate import resumed_choice_spec
from dfastllm.errors import GenerationError


class TextChoice(Choice):
    """See `Choice`. Its text may be one step behind the arrays, but its grammar never is."""

    def __init__(self, spec: RequestSpec, index: int, log: Sequence[StepRecord] = ()) -> None:
        spec = resumed_choice_spec(spec, log)
        super().__init__(spec, index)
        self._commits: dict[int, Commit] = {}
        self._step_of: dict[int, int] = {}  # by offset
        self._joined: set[int] = set()
        self._num_final = self._num_steps = 0
        self._text = Detokenizer(spec.stops.strings, spec.stops.marks.values())
        self._thought = None
        if spec.thought:
            self._thought = ThoughtReader(spec.thought, trims_answer=spec.grammar is None)
        self._calls = CallReader(spec.calls, self.key) if spec.calls else None
        self._respacer = spec.respacer
        self._before = self._respacer.prompt if self._respacer else ""  # the next final token
        if spec.grammar:
            self.grammar = spec.grammar.fork()
            try:
                self.opening = [] if log else self.grammar.take_opening(spec.canvas.max_tokens)
            except GenerationError:  # here it would end the engine; a step meets it again, alone
                self.grammar = spec.grammar.fork()
        # It is fed to the first pass, and logged with it.
        self._unlogged = [given_commit(spec, *each) for each in enumerate(self.opening)]
        if log:
            self._replay(log)

    def apply(self, commits: Sequence[Commit], num_final: int, ending: int) -> StepRecord:
        """See `Choice`. The first `num_final` positions are final."""
        known, text = self._commits, self._text
        commits, self._unlogged = (*self._unlogged, *commits), []
        self._num_steps += 1
        for commit in commits:
            known[commit.offset], self._step_of[commit.offset] = commit, self._num_steps
        if num_final == self._num_final:
            return StepRecord(self.index, commits, "", ())
        num_released = text.num_tokens
        self._detokenize(num_final, ending)
        released = [known[offset].token_id for offset in range(num_released, text.num_tokens)]
        return StepRecord(self.index, commits, text.take_new_text(), tuple(released))

    def finish(self, reason: FinishReason) -> None:
        """End the choice, giving out the text that was held back."""
        if self._calls:
            self._text.extend(self._calls.flush())
        self._text.flush()
        super().finish(reason)

    def delta(self, record: StepRecord, block_end: int, guesses: np.ndarray | None = None) -> Delta:
        """See `Choice`."""
        total, finished = self.spec.canvas.max_tokens, self.finish_reason is not None
        preview, num_open = "", 0
        if not finished:
            end = min(block_end, total)
            table, stop_ids = self.spec.model.tokenizer.token_bytes, self.spec.stop_ids
            pending = [self._commits.get(offset) for offset in range(self._num_final, end)]
            tokens = [None if commit is None else commit.token_id for commit in pending]
            if guesses is not None:
                guessed = (None if token < 0 else token for token in guesses.tolist())
                tokens = [next(guessed, None) if token is None else token for token in tokens]
            shown = [None if t is None else b"" if t in stop_ids else table[t] for t in tokens]
            if self._respacer:
                shown = self._respacer.spell_all(self._before, shown)
            if self._thought:
                self._thought.preview(tokens, shown)
            if self._calls:
                self._calls.preview(tokens, shown)
            if marks := self.spec.stops.marks:
                pairs = zip(tokens, shown, strict=True)
                shown = [marks[t].encode() if t in marks else data for t, data in pairs]
            preview = self._text.preview(shown) + OPEN_MARK * (total - end)
            num_open = tokens.count(None) + total - end
        token_ids = list(record.token_ids)
        reasoning = self._thought.take_new_text() if self._thought else ""
        counts = total - num_open, total
        delta = Delta(self.index, record.new_text, token_ids, preview, *counts, finished, reasoning)
        delta.new_tool_calls = self._calls.take_new() if self._calls else []
        return delta

    def output(self) -> CompletionOutput:
        """See `Choice`."""
        offsets = range(self._text.num_tokens)
        steps = [] if self.spec.params.logprobs is None else [self._step_of[o] for o in offsets]
        output = self._output_of(self._text.text, [self._commits[o] for o in offsets], steps)
        if self._thought and (reasoning := self._thought.text):
            output.reasoning, output.num_reasoning_tokens = reasoning, self._thought.num_tokens
        if self._calls and self._calls.calls:
            output.tool_calls = self._calls.calls
        return output

    def _replay(self, log: Sequence[StepRecord]) -> None:
        """Run a log through a table of its own, which any thread may do."""
        model = self.spec.model
        table = SequenceTable(model.noise.columns)
        rows = table.add([self], new_sequences([self.spec], [self.key]))
        denoiser = model.noise.denoiser(model, table)
        denoiser.start(rows)
        denoiser.replay(int(rows[0]), log)
        if self.error:
            raise self.error
        self.saved, self.passes, state = table.save(rows), len(log), table.state[rows[0]]
        for record in log[:-1]:
            self.apply(record.commits, 0, 0)
        num_final = int(state["final_end"] - state["answer_start"])
        self.apply(log[-1].commits, num_final, int(state["ending"]))
        # Their chunks were saved with the log.
        if self._thought:
            self._thought.take_new_text()
        if self._calls:
            self._calls.take_new()

    def _detokenize(self, num_final: int, ending: int) -> None:
        table, text = self.spec.model.tokenizer.token_bytes, self._text
        marks, calls = self.spec.stops.marks, self._calls
        for offset in range(self._num_final, num_final):
            data = table[token_id := self._commits[offset].token_id]
            if self._respacer:
                if self._respacer.joins(self._before, data):
                    self._joined.add(offset)
                    data = data[1:]
                self._before += data.decode()
            is_thought = self._thought and self._thought.is_inside
            if self._thought:
                data = self._thought.split(token_id, data)
            if token_id in marks and not is_thought and not (calls and calls.is_inside):
                data = marks[token_id].encode()
            # A stop token is left out of the text, unless it completes a stop string.
            is_stop = ending == AT_STOP_TOKEN and offset == num_final - 1
            if calls and not (is_thought or is_stop):
                data = calls.split(token_id, data)
            is_over = is_stop and (
                (calls and text.extend(calls.flush())) or not text.would_stop(data)
            )
            if is_over or text.add(data) or (calls and calls.is_full):
                if calls:
                    calls.flush()  # what it holds lies past the end
                self.finish("stop")
                return
        self._num_final = num_final
        if ending:
            self.finish("length" if ending == AT_LENGTH else "stop")
