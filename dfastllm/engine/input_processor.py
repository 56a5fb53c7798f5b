"""Check, tokenize and compile, before a request can touch the batch."""

import math
import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

from dfastllm.api.defaults import OpenLength, with_model_defaults
from dfastllm.api.params import SamplingParams, is_form
from dfastllm.api.prompts import CleanPrompt, Prompt, Span, clean_prompt, is_chat
from dfastllm.api.scores import ScoreParams
from dfastllm.api.validation import DEFAULT_PRIORITY, check_priority, prompt_too_long
from dfastllm.engine.decoding.canvas import Canvas
from dfastllm.engine.decoding.config import DecodingConfig
from dfastllm.engine.decoding.questions.form_tokens import FormTokenizer, TokenizedForm, room_for
from dfastllm.engine.decoding.questions.planner import Keyed, QuestionPlanner
from dfastllm.engine.decoding.questions.scores import score_spec
from dfastllm.engine.decoding.questions.spans import SpanPlanner
from dfastllm.engine.decoding.spec import RequestSpec
from dfastllm.engine.decoding.text.detokenizer import Respacer, Stops
from dfastllm.engine.decoding.text.grammar import GrammarCompiler, Matcher
from dfastllm.engine.decoding.text.thought import ThinkingMatcher, Thought, plan_thought
from dfastllm.engine.decoding.text.tool_calls import CallFormat
from dfastllm.engine.kernels.sampling import random_key, seed_for_prompt
from dfastllm.engine.models.model import Model
from dfastllm.engine.request import Request
from dfastllm.engine.tokenizing import PromptEncoder, Speller
from dfastllm.errors import DFastLLMError, ValidationError

_ONLY_FOR_CHATS = ("chat_template_kwargs", "continue_final_message", "add_generation_prompt")
_REMEMBERED_PARAMS = 32


class _Shared(NamedTuple):
    """What requests with the same parameters have in common. `room` is the least and the most."""

    decoding: DecodingConfig
    tail_ids: list[int]
    room: tuple[int, int]
    form: TokenizedForm | None
    grammar: Matcher | None
    stop_ids: frozenset[int]
    stops: Stops


class InputProcessor:
    """Prepares requests. It may be slow, so it runs on the caller's thread.

    What follows from a request's parameters is worked out once for each object, which therefore
    must not change. A job's rows all have the one object.
    """

    def __init__(self, model: Model, max_tokens_per_batch: int) -> None:
        self._model = model
        self._budget = max_tokens_per_batch
        self._encoder = PromptEncoder(model)
        self._speller = Speller(model)
        self._forms = FormTokenizer(self._speller)
        self._grammars = GrammarCompiler(self._speller)
        generate = partial(self._generation_spec, seed=0, row=None, cells=())
        spans = SpanPlanner(model, self._encoder, self._speller, self._grammars, generate)
        self._questions = QuestionPlanner(
            model, self._encoder, self._speller, spans, max_tokens_per_batch
        )
        self._with_defaults = lru_cache(_REMEMBERED_PARAMS)(self._add_defaults)
        self._shared = lru_cache(_REMEMBERED_PARAMS)(self._resolve)

    def prepare(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams | ScoreParams,
        *,
        priority: int = DEFAULT_PRIORITY,
        stream: bool = False,
        default_seed: int | None = None,
        row: int | None = None,
        cells: Sequence[Span] = (),
        slots: Sequence[Span] | None = None,
        checks_budget: bool = True,
        open_length: OpenLength | None = None,
        saved_tokens: int = 0,
    ) -> Request:
        """Return a request that is ready to run.

        `row` is the number of a row whose seed is its whole job's. `cells` are the parts of a
        plain prompt that are data. For `slots`, see `RowMessage`.
        `open_length` replaces `max_tokens`, but leaves room for `saved_tokens` of an earlier try.

        Raises:
            ValidationError: If this model cannot run it.
        """
        try:
            cleaned, parts = clean_prompt(prompt), None
            if isinstance(params, ScoreParams):
                spec = score_spec(self._model, self._encoder, self._speller, cleaned, params)
            else:
                seed = default_seed if params.seed is None else params.seed
                params = self._with_defaults(Keyed(id(params), params))
                build = partial(self._generation_spec, cleaned, seed=seed, row=row, cells=cells)
                if params.questions:
                    parts = self._questions.parts(cleaned, params, slots)
                    spec = replace(parts.round[0].spec, params=params)
                elif open_length:
                    spec = self._longest_spec(build, params, open_length, max(1, saved_tokens))
                else:
                    spec = build(params)
            request = Request(
                request_id=request_id,
                prompt=cleaned,
                spec=spec,
                priority=check_priority(priority),
                stream=stream,
                parts=parts,
            )
            if checks_budget:
                self.check_budget(request)
        except DFastLLMError as error:
            error.request_id = request_id
            raise
        return request

    def check_budget(self, request: Request) -> None:
        """Refuse a request that would not fit this engine even if it ran alone."""
        if request.token_count() <= self._budget:
            return
        reason = (
            f"the request needs {request.token_count()} tokens (its prompt, and max_tokens for "
            f"each choice) and a batch holds {self._budget}: shorten it, or raise "
            "--max-tokens-per-batch"
        )
        if (size := len(request.spec.canvas.prompt_ids)) >= self._budget or request.parts:
            raise prompt_too_long(reason, size)
        raise ValidationError(reason, field="max_tokens", value=request.spec.params.max_tokens)

    def _longest_spec(
        self,
        build: Callable[[SamplingParams], RequestSpec],
        params: SamplingParams,
        length: OpenLength,
        least: int,
    ) -> RequestSpec:
        """Give a request all the room that its limits, the context and the token budget leave."""
        model, geometry = self._model, self._model.family.geometry
        reserves_room = geometry.sees_whole_canvas
        most = length.most_tokens(params, model.context_length, reserves_room=reserves_room)
        while True:
            spec = build(params.model_copy(update={"max_tokens": max(least, most)}))
            if (excess := spec.excess(self._budget)) <= 0 or most <= least or spec.form:
                return spec
            decoding = spec.decoding
            unit = decoding.block_length if geometry.has_fixed_grid else decoding.length_step
            most = min(most - 1, spec.canvas.length - unit * math.ceil(excess / params.n / unit))

    def _generation_spec(
        self,
        prompt: CleanPrompt,
        params: SamplingParams,
        seed: int | None,
        row: int | None,
        cells: Sequence[Span],
    ) -> RequestSpec:
        model, encoder, tokenizer = self._model, self._encoder, self._model.tokenizer
        self._check_prompt(prompt, params)
        calls = CallFormat.of(tokenizer, params)
        prompt_ids, closing_ids = encoder.encode(prompt, params, cells)
        thought, params, empty_thought = plan_thought(
            model, prompt_ids, params, is_chat=is_chat(prompt)
        )
        wants_space = False
        if is_form(params):
            if isinstance(prompt, str) or params.continue_final_message:
                prompt_ids = self._speller.without_last_space(prompt_ids)
            wants_space = self._speller.wants_space(prompt_ids + empty_thought)
        prompt_ids = prompt_ids + empty_thought
        shared = self._shared(Keyed(id(params), params), thought, wants_space, *closing_ids)
        decoding, tail_ids, (least, most), form, grammar, stop_ids, stops = shared
        is_in_canvas = model.family.thought.is_in_canvas and not params.one_of
        canvas = Canvas(
            model,
            decoding,
            prompt_ids,
            tail_ids,
            most,
            min_tokens=least,
            thought_prefix_length=len(empty_thought) if is_in_canvas else 0,
        )
        if form and not (params.temperature or model.noise.is_random):
            seed = None
        else:
            seed = seed_for_prompt(self._seed(params, seed, row), prompt_ids + tail_ids)
        respacer = None
        if tokenizer.loses_spaces and grammar is None:
            respacer = Respacer(prompt if isinstance(prompt, str) else "")
        return RequestSpec(
            model=model,
            params=params,
            decoding=decoding,
            canvas=canvas,
            seed=seed,
            stop_ids=stop_ids,
            stops=stops,
            grammar=grammar,
            thought=thought,
            form=form,
            calls=calls,
            respacer=respacer,
        )

    def _seed(self, params: SamplingParams, seed: int | None, row: int | None) -> int:
        if self._model.noise.is_random and params.seed is None and not params.temperature:
            return 0  # greedy decoding should repeat itself, though its canvas starts as noise
        seed = secrets.randbits(63) if seed is None else seed
        return seed if row is None else random_key(seed, row)

    def _add_defaults(self, keyed: Keyed[SamplingParams]) -> SamplingParams:
        return with_model_defaults(keyed.value, self._model.sampling_defaults)

    def _resolve(
        self,
        keyed: Keyed[SamplingParams],
        thought: Thought | None,
        wants_space: bool,
        *closing_ids: int,
    ) -> _Shared:
        model, encoder, params = self._model, self._encoder, keyed.value
        decoding = model.noise.resolve(params, model)
        model.check_block_length(params.block_length)
        self._hint_at_steps_per_block(params, decoding)
        suffix_ids = model.tokenizer.encode(params.suffix) if params.suffix else []
        encoder.check_ids("prompt", suffix_ids)
        encoder.check_ids("stop_token_ids", params.stop_token_ids)
        encoder.check_ids("logit_bias", list(params.logit_bias or ()))

        tail_ids = [*suffix_ids, *closing_ids]
        form = self._forms.tokenize(params, wants_space) if is_form(params) else None
        room = 1, params.max_tokens
        if form:
            num_free = sum(not blank.branches for blank in form.blanks)
            room = room_for(model, decoding, tail_ids, form.most_tokens, num_free)
        grammar = self._grammars.compile(params, CallFormat.of(model.tokenizer, params))
        if grammar and thought:
            grammar = ThinkingMatcher(grammar, thought, self._speller.is_text)
        stop_ids = self._stop_ids(params, has_grammar=grammar is not None)
        stops = self._stop_strings(params, stop_ids)
        return _Shared(decoding, tail_ids, room, form, grammar, stop_ids, stops)

    def _check_prompt(self, prompt: CleanPrompt, params: SamplingParams) -> None:
        tools = params.tools if params.callable_tools else None
        self._encoder.refuse_huge_text(prompt, params.suffix, tools, params.chat_template_kwargs)
        if is_chat(prompt):
            return
        for name in _ONLY_FOR_CHATS:
            if getattr(params, name):
                message = f"{name} needs chat messages, and this prompt has none"
                raise ValidationError(message, field=name)
        if tools:
            message = "tools need chat messages, and this prompt has none"
            raise ValidationError(message, field="tools")

    def _stop_ids(self, params: SamplingParams, *, has_grammar: bool) -> frozenset[int]:
        if params.ignore_eos:
            return frozenset()
        stop_ids = self._model.stop_ids.union(params.stop_token_ids)
        if has_grammar and (separator := self._model.tokenizer.named("sep")) is not None:
            stop_ids |= {separator}  # or an encoder could never end a pattern such as [0-9]+
        return stop_ids

    def _stop_strings(self, params: SamplingParams, stop_ids: frozenset[int]) -> Stops:
        strings = list(params.stop)
        if params.grammar_field is None and not params.ignore_eos:
            strings += self._model.family.stop_strings
        if params.stop:
            return Stops.of(strings, self._model.tokenizer.specials, stop_ids)
        return Stops(strings, {})

    def _hint_at_steps_per_block(self, params: SamplingParams, decoding: DecodingConfig) -> None:
        if not (params.steps and self._model.family.geometry.has_fixed_grid):
            return
        if params.steps <= decoding.block_length < params.max_tokens:
            self._encoder.hint(
                "steps counts the passes of a whole answer, and a request has no more of them than "
                "a block has tokens. A model card's steps are for each block: use steps_per_block"
            )
