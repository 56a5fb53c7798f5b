"""An answer that is a form."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from dfastllm.api.chunks import OPEN_MARK, Delta
from dfastllm.api.outputs import CompletionOutput
from dfastllm.api.progress import CHECKED, Commit, StepRecord
from dfastllm.engine.decoding.choice import given_commit
from dfastllm.engine.decoding.questions.blanks import BlankFiller, CutCheck, TextFiller
from dfastllm.engine.decoding.questions.form_tokens import CHECK_ROOM
from dfastllm.engine.decoding.questions.labels import LabelFiller
from dfastllm.engine.decoding.questions.queries import MASKED, Query, QueryChoice, Reading
from dfastllm.engine.decoding.spec import RequestSpec

# After the first, free blanks are filled one by one, so a second is the last that can be needed.
_MOST_RESTARTS = 2


class FormChoice(QueryChoice):
    """See `QueryChoice`. With full attention every open blank advances in every pass.

    Otherwise only the first one does, and the pinned text before it is fed in the same pass.
    When all are filled, those that ran out of tokens are checked, and then the last text is final.
    """

    def __init__(self, spec: RequestSpec, index: int, log: Sequence[StepRecord] = ()) -> None:
        super().__init__(spec, index)
        assert spec.form is not None
        self._form = spec.form
        self._is_full = spec.model.family.geometry.sees_whole_canvas
        self._blanks = self._new_blanks(0)
        self._restarts_left = _MOST_RESTARTS if self._is_full else 0
        self._asking: list[tuple[BlankFiller, slice]] = []  # and which of the reads are theirs
        self._checking: list[tuple[CutCheck, slice]] = []
        # What is final: so many pieces of pinned text, and the blanks between them.
        self._num_final, self._text = 0, ""
        self._commits: list[Commit] = []
        self._steps: list[int] = []
        for self.passes, record in enumerate(log, start=1):
            for commit in record.commits:
                if not 0 <= commit.offset < CHECKED:
                    self._apply(commit, self.passes)
            if record.token_ids or not self._needs_checks:  # release 0.2 waited for no check
                self._release()
        self.query = self._next_query()

    def apply(self, commits: Sequence[Commit], num_final: int, ending: int) -> StepRecord:
        """See `Choice`."""
        num_tokens, length = len(self._commits), len(self._text)
        if not self._needs_checks:
            self._release()
        released, text = self._commits[num_tokens:], self._text[length:]
        token_ids = tuple(commit.token_id for commit in released)
        return StepRecord(self.index, (*commits, *released), text, token_ids)

    def delta(self, record: StepRecord, block_end: int, guesses: np.ndarray | None) -> Delta | None:
        """See `Choice`."""
        if self._needs_checks:
            return None
        total, first = self._form.most_tokens, self._num_final
        rest = zip(self._blanks[first - 1 :], self._form.texts[first:], strict=True)
        preview = "".join(blank.text + OPEN_MARK * blank.num_open + text for blank, text in rest)
        num_filled = total - sum(blank.num_open for blank in self._blanks)
        token_ids, finished = list(record.token_ids), self.finish_reason is not None
        return Delta(self.index, record.new_text, token_ids, preview, num_filled, total, finished)

    def output(self) -> CompletionOutput:
        """See `Choice`."""
        output = self._output_of(self._text, self._commits, self._steps)
        results = zip(self._form.blanks, (blank.result for blank in self._blanks), strict=True)
        output.blanks = {blank.spec.name: result for blank, result in results if result}
        return output

    def _decide(self, readings: Sequence[Reading]) -> list[Commit]:
        decisions, step = [], self.passes + 1
        for blank, own in self._asking:
            for decision in blank.decide(readings[own]) if blank in self._blanks else ():
                self._apply(decision, step)
                decisions.append(decision)
        for check, own in self._checking:
            decisions.append(check.decide(readings[own]))
            self._apply(decisions[-1], step)
        self.query = self._next_query()
        return decisions

    @property
    def _needs_checks(self) -> bool:
        blanks = self._blanks
        return all(blank.result for blank in blanks) and any(blank.check for blank in blanks)

    def _new_blanks(self, first: int) -> list[BlankFiller]:
        return [
            (LabelFiller if blank.branches else TextFiller)(self.spec, number, self.key)
            for number, blank in enumerate(self._form.blanks[first:], first)
        ]

    def _apply(self, decision: Commit, step: int) -> None:
        if decision.offset >= CHECKED:
            blank = self._blanks[decision.offset - CHECKED]
            if blank.check and blank.result and (reason := blank.check.apply(decision)):
                blank.check, blank.result.finish_reason = None, reason
            return
        number = -1 - decision.offset
        self._blanks[number].apply(decision, step)
        # The later blanks were read behind masks that stood for nothing.
        if self._restarts_left and self._blanks[number].has_shrunk and self._blanks[number + 1 :]:
            self._blanks[number + 1 :] = self._new_blanks(number + 1)
            self._restarts_left -= 1

    def _next_query(self) -> Query | None:
        form, query = self._form, Query([], [])
        self._asking, self._checking = [], []
        if all(blank.result for blank in self._blanks):
            return self._check_query() if self._needs_checks else None
        is_trying = any(
            isinstance(blank, LabelFiller) and blank.is_trying for blank in self._blanks
        )
        waits = False  # behind a blank that may yet shrink, or that hides all the text between them
        hidden = []
        for (pinned, following), blank in zip(pairwise(form.pinned), self._blanks, strict=True):
            is_last = blank is self._blanks[-1] and not form.pinned[-1]
            tokens, num_masks = blank.shown(may_end=is_last and self.may_end)
            query.tokens.extend((*pinned, *tokens))
            if not num_masks:
                continue
            first, num_reads = len(query.tokens), len(query.reads)
            query.tokens.extend([MASKED] * num_masks)
            is_free = isinstance(blank, TextFiller)
            if waits or (is_trying and is_free):  # it would build on that label
                continue
            waits = is_free and self._restarts_left < _MOST_RESTARTS
            if isinstance(blank, LabelFiller) and blank.hides_next_token:
                if following:
                    hidden.append(len(query.tokens))
                    waits = len(following) == 1
                elif is_last:
                    query = self._with_suffix_masked(query)
            query.reads.extend(
                blank.reads(range(first, min(first + num_masks, self._block_end(first))))
            )
            self._asking.append((blank, slice(num_reads, len(query.reads))))
            if not self._is_full:
                return query
        query.tokens.extend(form.pinned[-1])
        for offset in hidden:
            query.tokens[offset] = MASKED
        return query

    def _check_query(self) -> Query:
        """With full attention, check all that fit. Otherwise the last, which keeps the cache."""
        form, query = self._form, Query([*self._form.pinned[0]], [], is_greedy=True)
        most = (self.spec.canvas.length - form.most_tokens) // CHECK_ROOM if self._is_full else 1
        numbers = [number for number, blank in enumerate(self._blanks) if blank.check][-most:]
        for number, (blank, pinned) in enumerate(zip(self._blanks, form.pinned[1:], strict=True)):
            query.tokens.extend(commit.token_id for commit in blank.commits)
            if blank.check and number in numbers:
                query.tokens.extend(blank.check.read_tokens)
                first, num_reads = len(query.tokens), len(query.reads)
                query.reads.extend(blank.check.reads(range(first, self._block_end(first))))
                self._checking.append((blank.check, slice(num_reads, len(query.reads))))
                query.tokens.extend([MASKED] * (CHECK_ROOM - len(blank.check.read_tokens)))
                if not self._is_full:
                    break
            query.tokens.extend(pinned[number in numbers :])
        return query

    def _release(self) -> None:
        """Make all final that comes before the first open blank."""
        while (number := self._num_final) <= len(self._blanks):
            if number:
                if not (blank := self._blanks[number - 1]).result:
                    return
                self._append(blank.text, blank.commits, blank.steps)
            pinned = [given_commit(self.spec, 0, token) for token in self._form.pinned[number]]
            self._append(self._form.texts[number], pinned, [self.passes] * len(pinned))
            self._num_final += 1
        if not self._needs_checks:
            reasons = {blank.result.finish_reason for blank in self._blanks if blank.result}
            self.finish("length" if "length" in reasons else "stop")

    def _append(self, text: str, commits: list[Commit], steps: list[int]) -> None:
        numbered = enumerate(commits, len(self._commits))
        self._commits += [commit._replace(offset=offset) for offset, commit in numbered]
        self._text += text
        self._steps += steps
