"""Preparing span questions: a prompt for each window of a text, and what is read behind it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial

import numpy as np

from dfastllm.api.params import SamplingParams
from dfastllm.api.pieces import Pieces
from dfastllm.api.prompts import CleanPrompt, Span, with_question, with_text
from dfastllm.api.questions import SpanQuestion
from dfastllm.api.validation import is_too_long, prompt_too_long
from dfastllm.engine.decoding.questions.parts import Part
from dfastllm.engine.decoding.questions.question_choice import Asking
from dfastllm.engine.decoding.questions.quotes import Quotable, request_to_quote
from dfastllm.engine.decoding.questions.span_parts import (
    QuoteChoice,
    SpanPlan,
    SpanSearch,
    StatesChoice,
)
from dfastllm.engine.decoding.questions.windows import Window, cut_windows
from dfastllm.engine.decoding.spec import RequestSpec
from dfastllm.engine.decoding.spelling import Speller
from dfastllm.engine.decoding.text.grammar import GrammarCompiler
from dfastllm.engine.decoding.text.thought import ThinkingMatcher
from dfastllm.engine.models.model import Model
from dfastllm.engine.prompt_encoder import PromptEncoder
from dfastllm.errors import ValidationError

MOST_CHARACTERS = 2_000_000
# Of text in a window. Short ones are quicker to read, and more like a head's examples.
_STATES_WINDOW_TOKENS, _QUOTES_WINDOW_TOKENS, _FEWEST_WINDOW_TOKENS = 512, 2048, 32
_SPARE_TOKENS = 16  # a text that is cut may take a few more
_REPLY_TOKENS, _REPLY_STEP = 128, 32

BuildSpec = Callable[[CleanPrompt], RequestSpec]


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
        asking: Asking,
        build: BuildSpec,
        locate: Callable[[CleanPrompt, RequestSpec], np.ndarray],
    ) -> Iterator[Part]:
        """Yield the passes about the text's topic. `locate` gives a prompt's tokens' offsets."""
        pieces = search.pieces
        if asking.asked:  # which cannot be answered in windows
            windows = [(Window.whole(pieces), build(prompt))]
        else:
            windows = self._windows(pieces, prompt, build, _STATES_WINDOW_TOKENS)
        for window, spec in windows:
            tokens = window.tokens(pieces, locate(with_text(prompt, window.text), spec))
            yield Part(spec, partial(StatesChoice, search, window, tokens, asking))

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
