"""Span questions: the prompts for a text, what each of them gives, and the answers for the whole.

A long text is cut into overlapping windows, each of which repeats its template. A taught question
reads the tokens' states. For an untaught one, a chat model quotes the text, under a grammar that
allows nothing else.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import NamedTuple, Self

import numpy as np

from dfastllm.api.answers import OVERFLOW, encode_array
from dfastllm.api.outputs import Answer, FinishReason
from dfastllm.api.params import SamplingParams
from dfastllm.api.progress import Commit, StepRecord
from dfastllm.api.prompts import CleanPrompt, Span, with_question, with_text
from dfastllm.api.questions import Question, SpanQuestion
from dfastllm.api.spans import NUM_READINGS, Pieces, Run, SpanReader
from dfastllm.api.validation import is_too_long, prompt_too_long
from dfastllm.engine.decoding.questions.parts import Part, QuestionChoice, Readout
from dfastllm.engine.decoding.spec import RequestSpec
from dfastllm.engine.decoding.text.grammar import GrammarCompiler
from dfastllm.engine.decoding.text.text_choice import TextChoice
from dfastllm.engine.decoding.text.thought import ThinkingMatcher
from dfastllm.engine.models.model import Model
from dfastllm.engine.runner.forward_batch import Projection
from dfastllm.engine.runner.heads import Features
from dfastllm.engine.tokenizing import PromptEncoder, Speller
from dfastllm.errors import GenerationError, ValidationError

_QUOTE_ONE = "Quote the fewest words of the text above that answer this, between double quotes."
_QUOTE_MANY = "Quote every answer in the text above, between double quotes, one on each line."

MOST_CHARACTERS = 2_000_000
# Of text in a window. Short ones are quicker to read, and more like a head's examples.
_STATES_WINDOW_TOKENS, _QUOTES_WINDOW_TOKENS, _FEWEST_WINDOW_TOKENS = 512, 2048, 32
_SPARE_TOKENS = 16  # a text that is cut may take a few more
_REPLY_TOKENS, _REPLY_STEP = 128, 32
_IN_A_NUMBER = re.compile(r"(?<=\d)[.,:/-]\d|(?<=\d[.,:/-])\d")  # as in 12.50 or 9:30

BuildSpec = Callable[[CleanPrompt], RequestSpec]


class Window(NamedTuple):
    """A text that the model can take.

    Attributes:
        text: With all the template, and a stretch of the long cells.
        cells: Where the cells are in it.
        seen: The indexes of the pieces that it shows.
        owned: The pieces that it answers for, since it shows the most around them.
        shifts: For each cell, what takes a place in the whole text to its place here.
    """

    text: str
    cells: list[Span]
    seen: np.ndarray
    owned: slice
    shifts: np.ndarray

    @classmethod
    def whole(cls, pieces: Pieces) -> "Window":
        """Return all of a text."""
        shifts, count = np.zeros(len(pieces.cells), int), len(pieces)
        return cls(pieces.text, list(pieces.cells), np.arange(count), slice(0, count), shifts)

    @staticmethod
    def frame(pieces: Pieces) -> str:
        """Return a text with its cells empty."""
        return _cut(pieces, np.ones(len(pieces.cells), bool), 0, 0)[0]

    def tokens(self, pieces: Pieces, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the first token of each piece that it owns, and the token after its last.

        `offsets` are each token's start and end in its text. An edge has the token beside the cell,
        and a piece that the tokenizer drops has the next one.
        """
        own, sides = self.owned, pieces.sides[self.owned]
        shifts = self.shifts[pieces.owners[own]]
        firsts = offsets[:, 1].searchsorted(pieces.starts[own] + shifts, "right")
        ends = offsets[:, 0].searchsorted(pieces.ends[own] + shifts)
        firsts = np.where(sides > 0, ends, firsts + sides).clip(0, len(offsets) - 1)
        return firsts, np.where(sides, firsts + 1, np.maximum(ends, firsts + 1))


def cut_windows(pieces: Pieces, offsets: np.ndarray, room: int) -> list[Window]:
    """Return windows with about `room` tokens of cells, of which a quarter overlap the next.

    `offsets` are those of the whole text's tokens. A short cell, such as a title, is in them all.
    """
    bounds = offsets[:, 0].searchsorted(np.array(pieces.cells))
    sizes = bounds[:, 1] - bounds[:, 0]
    is_long = sizes > room // (2 * len(sizes))
    room -= sizes[~is_long].sum()
    # Where each piece starts and ends, if the long cells' tokens are counted end to end.
    before, owners = np.cumsum(sizes * is_long) - sizes * is_long, pieces.owners
    starts, ends = (
        before[owners] + (offsets[:, 0].searchsorted(places) - bounds[owners, 0]) * is_long[owners]
        for places in (pieces.starts, pieces.ends)
    )
    of_short = np.flatnonzero(~is_long[owners])
    windows: list[Window] = []
    first = first_owned = 0
    while first_owned < len(pieces):
        end = max(first_owned + 1, int(ends.searchsorted(starts[first] + room, "right")))
        following = end_owned = end
        if end < len(pieces):
            following = min(end, max(first + 1, int(starts.searchsorted(ends[end] - room // 4))))
            end_owned = max(first_owned + 1, (following + end) // 2)
        text, cells, shifts = _cut(pieces, is_long, pieces.starts[first], pieces.ends[end - 1])
        seen = np.union1d(np.arange(first, end), of_short)
        windows.append(Window(text, cells, seen, slice(first_owned, end_owned), shifts))
        first, first_owned = following, end_owned
    return windows


def _cut(
    pieces: Pieces, is_long: np.ndarray, low: int, high: int
) -> tuple[str, list[Span], np.ndarray]:
    """Return the text without what its long cells have outside a range."""
    text, cells, shifts, done = "", [], [], 0
    for (start, end), is_cut in zip(pieces.cells, is_long, strict=True):
        text += pieces.text[done:start]
        first, last = np.clip([low, high], start, end).tolist() if is_cut else (start, end)
        cells.append((len(text), len(text) + last - first))
        shifts.append(len(text) - first)
        text, done = text + pieces.text[first:last], end
    return text + pieces.text[done:], cells, np.array(shifts)


def request_to_quote(question: SpanQuestion) -> str:
    """Return what follows the text in the user's message."""
    how = _QUOTE_MANY if question.many else _QUOTE_ONE
    return f"{question.instructions.strip()}\n{how} Write None if it has no answer."


class Quoted(NamedTuple):
    """What one reply found, and its probability among the replies that the grammar allows."""

    runs: list[Run]
    confidence: float


class Quotable:
    """Some pieces as a model may write them: on one line, with one space for any gap."""

    def __init__(
        self, pieces: Pieces, seen: Iterable[int], can_write: Callable[[str], bool]
    ) -> None:
        self._stretches: list[list[str]] = [[]]  # a quote stays within one
        self._firsts: dict[int, int] = {}  # from a place in `_text` to the piece that starts there
        self._lasts: dict[int, int] = {}
        place = 0
        for index in seen:
            chunks, word = self._stretches[-1], pieces.spelling((index, index))
            if chunks and (self._lasts[place] != index - 1 or not (word and can_write(word))):
                self._stretches.append(chunks := [])
                place += 1
            if word and can_write(word):
                if chunks and pieces.ends[index - 1] < pieces.starts[index]:
                    chunks.append(" ")
                    place += 1
                self._firsts[place] = self._lasts[place + len(word)] = index
                chunks.append(word)
                place += len(word)
        self._text = "\n".join(map("".join, self._stretches))

    def grammar(self, *, many: bool) -> str:
        """Return the replies that are allowed, in llguidance's Lark."""
        distinct = dict.fromkeys(tuple(chunks) for chunks in self._stretches)
        parts = [json.dumps({"substring_chunks": each}, ensure_ascii=False) for each in distinct]
        more = r' ("\n" QUOTE)*' if many else ""
        return (
            f'start: " "? ("None" | QUOTE{more})\n'
            'QUOTE: "\\"" WORDS "\\""\n'
            f"WORDS: {' | '.join(f'%regex {part}' for part in parts)}"
        )

    def read(self, reply: str, *, is_cut: bool) -> list[Run]:
        """Return the places of a reply's quotes. Words quoted again take their next one."""
        lines, quotes, runs = reply.lstrip().split("\n"), [], []
        for number, line in enumerate(lines, start=1):
            if line.startswith('"'):
                is_open = is_cut and number == len(lines) and not line[1:].endswith('"')
                quotes.append((line[1 : None if is_open else -1].strip(), is_open))
        is_taken = bytearray(len(self._text))
        # The longest go first, or "York" could take the only place of "New York".
        for words, is_open in sorted(quotes, key=lambda quote: -len(quote[0])):
            while not (run := self._take(words, is_taken)) and is_open and words:
                words = words[:-1]  # back to its last whole piece
            runs += [run] if run else []
        return sorted(runs)

    def _take(self, words: str, is_taken: bytearray) -> Run | None:
        """Take the first free place, but one inside a longer number only if there is no other."""
        start, places = -1, []
        while words and (start := self._text.find(words, start + 1)) >= 0:
            end = start + len(words)
            if start in self._firsts and end in self._lasts and not any(is_taken[start:end]):
                places.append((start, end))
        if not places:
            return None
        start, end = min(places, key=lambda ends: any(map(self._is_in_a_number, ends)))
        is_taken[start:end] = b"\1" * len(words)
        return self._firsts[start], self._lasts[end]

    def _is_in_a_number(self, place: int) -> bool:
        return bool(_IN_A_NUMBER.match(self._text, place))


def merged(windows: list[Quoted], *, many: bool) -> Quoted:
    """Return a text's answer from those of its windows."""
    if not many and (found := [each for each in windows if each.runs]):
        return max(found, key=lambda each: each.confidence)
    runs: list[Run] = []
    # A window's end may have cut a span that its neighbour has whole.
    for run in sorted((run for each in windows for run in each.runs), key=lambda r: (r[0], -r[1])):
        if not runs or run[0] > runs[-1][1]:
            runs.append(run)
    return Quoted(runs, math.prod(each.confidence for each in windows))


class SpanPlan(NamedTuple):
    """What all texts with the same span questions share.

    Attributes:
        taught: Those that read the pieces' states, in the order of the projection's columns.
        quoted: Those that the model answers by quoting.
        states_for: The question that asks for the states themselves, which follow those columns.
    """

    taught: Mapping[str, SpanReader]
    quoted: Mapping[str, SpanReader]
    states_for: str | None

    @classmethod
    def of(
        cls, readers: Mapping[str, SpanReader], questions: Mapping[str, Question]
    ) -> Self | None:
        """Return the plan for a request's questions, unless none of them needs a text's pieces."""
        taught = {name: each for name, each in readers.items() if each.weights is not None}
        quoted = {name: each for name, each in readers.items() if name not in taught}
        names = [
            name for name, each in questions.items() if each.type == "features" and each.pieces
        ]
        return cls(taught, quoted, next(iter(names), None)) if readers or names else None

    def projection(self, width: int) -> Projection | None:
        """Return what is wanted of the tokens' states, if anything is."""
        weights = [each.weights for each in self.taught.values() if each.weights is not None]
        if not (weights or self.states_for):
            return None
        return Projection(np.hstack([np.zeros((width, 0), "f4"), *weights]), bool(self.states_for))


class SpanSearch:
    """One request's spans. Its parts fill it in, and may do so again if they start again.

    Attributes:
        plan: Its questions.
        pieces: The text's.
        readings: For each window, by its first piece, those of the pieces that it owns.
        quotes: For each question, what each window's reply found.
        is_cut: A reply ran out of room.
    """

    def __init__(self, plan: SpanPlan, pieces: Pieces) -> None:
        self.plan, self.pieces = plan, pieces
        self.readings: dict[int, np.ndarray] = {}
        self.quotes = defaultdict[str, dict[int, Quoted]](dict)
        self.is_cut = False

    def complete(self, answers: dict[str, Answer]) -> FinishReason:
        """Add the spans to a request's other answers, and return how it ended."""
        plan, pieces = self.plan, self.pieces
        for name, reader in plan.quoted.items():
            windows = [quoted for _, quoted in sorted(self.quotes[name].items())]
            found = merged(windows, many=reader.question.many)
            answers[name] = reader.answer(pieces, *found, is_whole=len(windows) == 1)
        if self.readings:
            readings = np.concatenate([self.readings[first] for first in sorted(self.readings)])
            for name, reader in plan.taught.items():
                own, readings = readings[:, :NUM_READINGS], readings[:, NUM_READINGS:]
                is_whole = len(self.readings) == 1
                answers[name] = reader.answer(pieces, *reader.read(pieces, own), is_whole=is_whole)
            if plan.states_for:
                states = encode_array(readings.clip(-65504, 65504), "<f2")
                answers[plan.states_for].value |= {"pieces": states, "width": readings.shape[1]}
        return "length" if self.is_cut else "stop"


class StatesChoice(QuestionChoice):
    """See `QuestionChoice`. Its pass also gives the readings of a window's pieces.

    `tokens` are what `Window.tokens` returns. A piece has the mean of its tokens' readings.
    """

    def __init__(
        self,
        search: SpanSearch,
        window: Window,
        tokens: tuple[np.ndarray, np.ndarray],
        readout: Readout,
        spec: RequestSpec,
        log: Sequence[StepRecord],
    ) -> None:
        self._search, self._window, self._tokens = search, window, tokens
        super().__init__(readout, spec, log)

    def apply(self, commits: Sequence[Commit], num_final: int, ending: int) -> StepRecord:
        """See `Choice`."""
        (firsts, ends), projected = self._tokens, Features(*self.values).projected
        sums = np.zeros((len(projected) + 1, projected.shape[1]))
        np.cumsum(projected, axis=0, dtype=np.float64, out=sums[1:])
        if not np.isfinite(sums[-1]).all():
            raise GenerationError(OVERFLOW)
        means = (sums[ends] - sums[firsts]) / (ends - firsts)[:, None]
        self._search.readings[self._window.owned.start] = means
        return super().apply(commits, num_final, ending)


class QuoteChoice(TextChoice):
    """See `TextChoice`. The reply to one question about one window."""

    def __init__(
        self,
        search: SpanSearch,
        name: str,
        number: int,
        quotable: Quotable,
        spec: RequestSpec,
        log: Sequence[StepRecord],
    ) -> None:
        self._search, self._name, self._number, self._quotable = search, name, number, quotable
        super().__init__(spec, 0, log)

    def finish(self, reason: FinishReason) -> None:
        """See `Choice`. A reply that was cut keeps its whole pieces, and has no confidence."""
        super().finish(reason)
        is_cut, last = reason != "stop", self._text.num_tokens  # the stop token counts too
        logprob = sum(commit.logprob for offset, commit in self._commits.items() if offset <= last)
        runs = self._quotable.read(self._text.text, is_cut=is_cut)
        confidence = 0.0 if is_cut else math.exp(logprob)
        self._search.quotes[self._name][self._number] = Quoted(runs, confidence)
        self._search.is_cut |= is_cut


class SpanPlanner:
    """Turns a text and its span questions into parts. `generate` prepares an ordinary answer."""

    def __init__(
        self,
        model: Model,
        encoder: PromptEncoder,
        speller: Speller,
        grammars: GrammarCompiler,
        generate: Callable[[CleanPrompt, SamplingParams], RequestSpec],
    ) -> None:
        self._model, self._encoder, self._speller = model, encoder, speller
        self._grammars, self._generate = grammars, generate
        self._has_tokens = cache(lambda data: speller.bytes_of(speller.exact(data)) == data)
        self._reply_params = lru_cache(32)(_reply_params)

    def check_quotes(self, question: SpanQuestion) -> None:
        """Raise a `ValueError` unless the model could quote a text."""
        self._encoder.refuse_huge_text(question.instructions)
        if not self._can_write('None"' + "\n" * question.many):
            raise ValueError("this model lacks the tokens to quote a text: teach it")

    def search(
        self, plan: SpanPlan, prompt: CleanPrompt, slots: Sequence[Span] | None
    ) -> SpanSearch:
        """Return where a request's parts gather what they find."""
        if (size := len(Pieces.text_of(prompt))) > MOST_CHARACTERS:
            reason = f"it has {size} characters, and spans are found in up to {MOST_CHARACTERS}"
            raise prompt_too_long(f"{reason}: split it", size)
        return SpanSearch(plan, Pieces(Pieces.text_of(prompt), slots))

    def states(
        self,
        search: SpanSearch,
        prompt: CleanPrompt,
        readout: Readout,
        build: BuildSpec,
        locate: Callable[[CleanPrompt, RequestSpec], np.ndarray],
    ) -> Iterator[Part]:
        """Yield the passes about the text's topic. `locate` gives a prompt's tokens' offsets."""
        pieces = search.pieces
        if readout.asked:  # which cannot be answered in windows
            windows = [(Window.whole(pieces), build(prompt))]
        else:
            windows = self._windows(pieces, prompt, build, _STATES_WINDOW_TOKENS)
        for window, spec in windows:
            tokens = window.tokens(pieces, locate(with_text(prompt, window.text), spec))
            yield Part(spec, partial(StatesChoice, search, window, tokens, readout))

    def quotes(
        self, search: SpanSearch, prompt: CleanPrompt, params: SamplingParams
    ) -> Iterator[Part]:
        """Yield the replies to the untaught questions."""
        for name in search.plan.quoted:
            yield from self._replies(search, name, prompt, params)

    def _replies(
        self, search: SpanSearch, name: str, prompt: CleanPrompt, params: SamplingParams
    ) -> Iterator[Part]:
        pieces, question = search.pieces, search.plan.quoted[name].question
        # A token has a byte at least, and each quote takes two marks and a line's end.
        enough = len(pieces.text.encode()) + 3 * (len(pieces) if question.many else 1) + 4
        most = min(max(_REPLY_TOKENS, params.max_tokens), self._model.context_length // 4)
        room = min(enough + -enough % _REPLY_STEP, most)
        own = self._reply_params(room, params.allow_special_tokens)

        def build(text: CleanPrompt) -> RequestSpec:
            spec = self._generate(with_question(text, request_to_quote(question)), own)
            if spec.canvas.max_tokens < room:
                size = len(spec.canvas.prompt_ids)
                reason = f"it has {size} tokens, which leaves no room for a reply of {room}"
                raise prompt_too_long(f"{reason}: shorten it, or lower max_tokens", size)
            return spec

        windows = self._windows(pieces, prompt, build, _QUOTES_WINDOW_TOKENS)
        for number, (window, spec) in enumerate(windows):
            quotable = Quotable(pieces, window.seen.tolist(), self._can_write)
            grammar = self._grammars.compile_quotes(quotable.grammar(many=question.many))
            if spec.thought:
                grammar = ThinkingMatcher(grammar, spec.thought, self._speller.is_text)
            make = partial(QuoteChoice, search, name, number, quotable)
            yield Part(replace(spec, grammar=grammar), make)

    def _windows(
        self, pieces: Pieces, prompt: CleanPrompt, build: BuildSpec, most_tokens: int
    ) -> list[tuple[Window, RequestSpec]]:
        """Return the whole text if the model can take it, and otherwise its windows."""
        try:
            return [(Window.whole(pieces), build(prompt))]
        except ValidationError as error:
            if not (is_too_long(error) and len(pieces)):
                raise
            # What every window repeats must leave room for some of the text.
            frame = build(with_text(prompt, Window.frame(pieces)))
            room = self._model.context_length - frame.canvas.total_length - _SPARE_TOKENS
            if self._model.family.geometry.has_fixed_grid:
                room -= frame.decoding.block_length
            if room < _FEWEST_WINDOW_TOKENS:
                raise
        offsets = self._model.tokenizer.offsets(pieces.text, frame.params, [(0, len(pieces.text))])
        windows = cut_windows(pieces, offsets, min(room, most_tokens))
        return [(window, build(with_text(prompt, window.text))) for window in windows]

    def _can_write(self, text: str) -> bool:
        return all(self._has_tokens(character.encode()) for character in text)


def _reply_params(max_tokens: int, allows_special: bool) -> SamplingParams:
    """The pattern only stands in for each text's own grammar."""
    return SamplingParams(
        regex=".*",
        max_tokens=max_tokens,
        temperature=0,
        chat_template_kwargs={"enable_thinking": False},
        allow_special_tokens=allows_special,
    )
