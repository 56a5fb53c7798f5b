"""Filling one blank of a form. Each decision is a commit, from which a log can rebuild it."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

import numpy as np

from dfastllm.api.forms import UNSPACED
from dfastllm.api.outputs import Blank, FinishReason
from dfastllm.api.progress import CHECKED, Commit
from dfastllm.engine.decoding.choice import LOWEST_LOGPROB
from dfastllm.engine.decoding.questions.form_tokens import TokenizedBlank
from dfastllm.engine.decoding.questions.queries import Read, Reading
from dfastllm.engine.decoding.spec import RequestSpec
from dfastllm.engine.kernels.sampling import random_key

# Of the next token of free text: it follows without its space; and the text has no ending before
# the character in `logprob`. Release 0.2 finds no such token, so it fails rather than misread them.
_JOINS, _GOES_ON = -(2**31), 1 - 2**31

# A title wants a name behind it. The others can end a sentence too.
_TITLE = re.compile(r"\b(?i:dr|dra|mr|mrs|mme|mlle|prof|sra)\Z|\bMs\Z")
_ABBREVIATION = re.compile(
    r"(?i)\b([^\W\d]|ms|st|mt|ft|sr|jr|rev|fr|hr|hon|gen|gov|sen|col|capt|lt|sgt|no|nr|vs|vol|ave"
    r"|rd|apt|dept|univ|co|corp|inc|ltd|bros|jan|feb|mar|apr|jun|jul|aug|sept?|oct|nov|dec)\Z"
)
_LONGEST_ABBREVIATION = 4
_OPENS_SENTENCE = re.compile(r"(?i)the|an|he|she|it|we|they|you|his|her|this|that|there|in|but")
_NEXT_WORD = re.compile(r"\. +(\w*)")
_SIGNS_ALONE = re.compile(r"\W*")
_OPENS_VALUE = re.compile(r"(\.|[-+]\.?)([^\W_]|\Z)")  # as in .05 or -5, or too early to tell
_WITHIN_A_WORD = re.compile(rf"[^\s\w]?[^\W{UNSPACED}]")
# Given room, a model often adds "in Paris" to a whole value, but it also finds an ending plausible.
_PLAUSIBLE_ENDING = 0.05
_WHOLE, _CUT = -1, -2  # in place of a token


class BlankFiller(ABC):
    """One blank of one choice.

    Attributes:
        commits: Its tokens so far.
        steps: When each was committed.
        result: Set once it is filled.
        has_shrunk: It is free text that has left some of its masks unused.
        check: It is free text that has run out of tokens, and may or may not be whole.
    """

    def __init__(self, spec: RequestSpec, number: int, key: int) -> None:
        assert spec.form is not None
        self._spec, self._speller = spec, spec.form.speller
        self._blank, self._offset, self._key = spec.form.blanks[number], -1 - number, key
        self.commits: list[Commit] = []
        self.steps: list[int] = []
        self.result: Blank | None = None
        self.has_shrunk = False
        self.check: CutCheck | None = None

    @property
    def text(self) -> str:
        """What it holds so far."""
        return self.result.text if self.result else self._raw_text().lstrip()

    @property
    def num_open(self) -> int:
        """The positions that it may yet take."""
        return 0 if self.result else self._blank.most_tokens - len(self.commits)

    @abstractmethod
    def shown(self, *, may_end: bool) -> tuple[list[int], int]:
        """Return its tokens for the next pass, and how many masks follow them.

        `may_end` says that nothing follows the blank, so that stop tokens can pad it.
        """

    @abstractmethod
    def reads(self, masks: range) -> list[Read]:
        """Return what to predict, given the offsets of the masks that can be."""

    @abstractmethod
    def decide(self, readings: Sequence[Reading]) -> Iterable[Commit]:
        """Yield the decisions that follow. Each must be applied before the next is asked for."""

    @abstractmethod
    def apply(self, commit: Commit, step: int) -> None:
        """Carry out a decision."""

    def _raw_text(self) -> str:
        data = self._speller.bytes_of([commit.token_id for commit in self.commits])
        return data.decode(errors="ignore")

    def _add(self, commit: Commit, step: int) -> None:
        self.commits.append(commit)
        self.steps.append(step)

    def _draw_key(self, depth: int) -> int:
        return random_key(self._key, self._offset, depth)


class TextFiller(BlankFiller):
    """Free text, from the left: one token in a pass, and those behind it while they are sure."""

    def __init__(self, spec: RequestSpec, number: int, key: int) -> None:
        super().__init__(spec, number, key)
        self._pieces: list[bytes] = []  # the text of each token
        self._joins, self._no_end_before = False, 0  # what has been decided of the next one

    @property
    def num_open(self) -> int:
        """See `BlankFiller`. The space before a blank is free if it is a token of its own."""
        first = [commit.token_id for commit in self.commits[:1]]
        has_lone_space = self._speller.bytes_of(first) == b" "
        return max(0, super().num_open - (self._blank.has_space and not has_lone_space))

    def shown(self, *, may_end: bool) -> tuple[list[int], int]:
        """See `BlankFiller`."""
        return [commit.token_id for commit in self.commits], self.num_open

    def reads(self, masks: range) -> list[Read]:
        """See `BlankFiller`."""
        decoding = self._spec.decoding
        most = min(decoding.block_length, decoding.max_parallel_tokens or len(masks))
        most = 1 if decoding.threshold is None else most
        depths = enumerate(masks[:most], len(self.commits))
        return [Read(offset, key=self._draw_key(depth)) for depth, offset in depths]

    def decide(self, readings: Sequence[Reading]) -> Iterator[Commit]:
        """See `BlankFiller`."""
        needed = self._spec.decoding.threshold or 0
        weakest = accumulate((reading.confidence for reading in readings), min)
        for number, (reading, confidence) in enumerate(zip(readings, weakest, strict=True)):
            if self.result or (number and confidence < needed):
                return
            yield from self._decide_spelling(reading.token_id)
            logprob = max(reading.logprob, LOWEST_LOGPROB)
            yield Commit(self._offset, reading.token_id, logprob, reading.top)

    def apply(self, commit: Commit, step: int) -> None:
        """See `BlankFiller`."""
        if commit.token_id == _JOINS:
            self._joins = True
        elif commit.token_id == _GOES_ON:
            self._no_end_before = int(commit.logprob)
        else:
            self._apply_token(commit, step)
            self._joins, self._no_end_before = False, 0

    def _raw_text(self) -> str:
        return b"".join(self._pieces).decode(errors="ignore")

    def _add(self, commit: Commit, step: int, *, joins: bool = False) -> None:
        super()._add(commit, step)
        self._pieces.append(self._speller.bytes_of([commit.token_id])[joins:])

    def _decide_spelling(self, token_id: int) -> Iterator[Commit]:
        """These are decisions, so that a log reads the same under any release's rules of thumb."""
        piece = b"" if token_id in self._spec.stop_ids else self._speller.bytes_of([token_id])
        if self._spec.respacer and self._spec.respacer.joins(self._raw_text(), piece):
            yield Commit(self._offset, _JOINS, 0.0)
        text = b"".join([*self._pieces, piece[self._joins :]]).decode(errors="ignore")
        first = self._search_start()
        if (past := _past_inner_signs(self._spec, self._blank, text, first)) > first:
            yield Commit(self._offset, _GOES_ON, float(past))

    def _search_start(self) -> int:
        """A new ending is white space and some of the pattern, and reaches the new text."""
        return len(self._raw_text()[: -len(self._blank.ending.pattern)].rstrip())

    def _apply_token(self, commit: Commit, step: int) -> None:
        ending, first = self._blank.ending, max(self._search_start(), self._no_end_before)
        if not (has_stopped := commit.token_id in self._spec.stop_ids):
            self._add(commit, step, joins=self._joins)
        text, is_last = self._raw_text(), has_stopped or not self.num_open
        # A sign that has opened nothing by the last token was the ending.
        start = 0 if is_last and _SIGNS_ALONE.fullmatch(text) else first
        match = ending.search(f"{text}\n" if is_last else text, start)
        if match or is_last:
            kept = text[: match.start() if match else 0].rstrip()
            self._keep(kept)
            self.has_shrunk = self.num_open > 0
            # Only its count parts a blank from one that follows at once.
            number = -1 - self._offset
            assert self._spec.form is not None
            abuts = not self._blank.following and number + 1 < len(self._spec.form.blanks)
            if not (has_stopped or abuts or ending.search(text, first)):
                self.check = CutCheck(self._spec, number, kept)
            self.result = Blank(kept.lstrip(), "length" if self.check else "stop")

    def _keep(self, text: str) -> None:
        """Drop the tokens past a text. One that it ends inside gives way to its own start."""
        data = text.encode()
        ends = [0, *(end for end in accumulate(map(len, self._pieces)) if end <= len(data))]
        count, rest = len(ends) - 1, data[ends[-1] :].decode(errors="ignore")
        parts = self._speller.exact(rest.encode())[: self._blank.most_tokens - count]
        dropped, steps = self.commits[count:], self.steps[count:]
        del self.commits[count:], self.steps[count:], self._pieces[count:]
        for number, token_id in enumerate(parts):
            self._add(Commit(self._offset, token_id, dropped[0].logprob * (number == 0)), steps[0])


def _past_inner_signs(spec: RequestSpec, blank: TokenizedBlank, text: str, first: int) -> int:
    """Return from where to look for a value's ending: past the stop in `Dr. Lee` or `.05`."""
    while (match := blank.ending.search(text, first)) and (
        _opens_value(text, match) or _is_inner(spec, blank, text, match.start())
    ):
        first = match.end()
    return first


def _opens_value(text: str, ending: re.Match[str]) -> bool:
    sign = ending.end() - 1
    return bool(_SIGNS_ALONE.fullmatch(text, 0, sign) and _OPENS_VALUE.match(text, sign))


def _is_inner(spec: RequestSpec, blank: TokenizedBlank, text: str, stop: int) -> bool:
    if not (after := _NEXT_WORD.match(text, stop)) or not (after[1] or after.end() == len(text)):
        return False
    in_form = _NEXT_WORD.match(blank.following.lower())
    if _OPENS_SENTENCE.fullmatch(after[1]) or (in_form and after[1].lower() == in_form[1] != ""):
        return False
    before = text[max(0, stop - _LONGEST_ABBREVIATION - 1) : stop]
    if _TITLE.search(before):
        return True
    if not (word := _ABBREVIATION.search(before)):
        return False
    assert spec.form is not None
    prompt = spec.form.speller.bytes_of(spec.canvas.prompt_ids).decode(errors="ignore")
    # At the start of a line, a letter numbers an item.
    return bool(re.search(rf"(?<!\n)\b{word[0]}\. +{after[1][:1]}", prompt, re.IGNORECASE))


class CutCheck:
    """Shows the model a full blank with room behind it, and reads how it would go on.

    The room replaces the sign that follows the blank. With that sign in sight, a masked model
    would have to write something before it.

    Attributes:
        read_tokens: A sign that it has read, which cannot be judged without the next token.
    """

    def __init__(self, spec: RequestSpec, number: int, value: str) -> None:
        assert spec.form is not None
        self._spec, self._blank, self._value = spec, spec.form.blanks[number], value
        self._speller, self._offset = spec.form.speller, CHECKED + number
        self.read_tokens: list[int] = []
        self._ending_probability = 0.0

    def reads(self, masks: range) -> list[Read]:
        """Return what to predict, given the offsets of the masks that can be."""
        endings = {*self._blank.ending_ids, *self._spec.stop_ids, *self._spec.canvas.tail_ids[:1]}
        return [Read(offset, sorted(endings)) for offset in masks[: 2 - len(self.read_tokens)]]

    def decide(self, readings: Sequence[Reading]) -> Commit:
        """Return the verdict; or else the token read, with the probability of an ending."""
        tokens = [*self.read_tokens, *(reading.token_id for reading in readings)]
        probability = self._ending_probability
        if not self.read_tokens:
            probability = float(np.exp(readings[0].values[:, 0]).sum())
        data, respacer = self._value.encode(), self._spec.respacer
        for count, token_id in enumerate(tokens, start=1):
            piece = b"\n" if token_id in self._spec.stop_ids else self._speller.bytes_of([token_id])
            data += respacer.spell(data.decode(), piece) if respacer else piece
            text = data.decode(errors="replace")
            if count == 2 or re.search(r"[\w\n]", text[len(self._value) :]):
                return Commit(
                    self._offset, _CUT if self._goes_on(text, probability) else _WHOLE, 0.0
                )
        return Commit(self._offset, tokens[0], probability)

    def apply(self, commit: Commit) -> FinishReason | None:
        """Carry out a decision, and return the blank's reason if it is the verdict."""
        if commit.token_id in (_WHOLE, _CUT):
            return "length" if commit.token_id == _CUT else "stop"
        self.read_tokens, self._ending_probability = [commit.token_id], commit.logprob
        return None

    def _goes_on(self, text: str, ending_probability: float) -> bool:
        start = len(self._value)
        first = _past_inner_signs(self._spec, self._blank, text, start)
        ending = self._blank.ending.search(f"{text}\n", first)
        if not (added := text[start : ending.start() if ending else None].rstrip()):
            return False
        is_certain = first > start or _WITHIN_A_WORD.match(added) is not None
        return is_certain or ending_probability < _PLAUSIBLE_ENDING
