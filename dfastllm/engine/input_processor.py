"""Check, tokenize and compile, before a request can touch the batch."""

import json
import logging
import secrets
from collections.abc import Sequence
from dataclasses import replace

from dfastllm.engine.decoding.canvas import Canvas
from dfastllm.engine.decoding.config import DecodingConfig, resolve_decoding
from dfastllm.engine.decoding.detokenizer import Stops
from dfastllm.engine.decoding.grammar import GrammarCompiler
from dfastllm.engine.decoding.spec import RequestSpec
from dfastllm.engine.decoding.thought import ThinkingMatcher, Thought
from dfastllm.engine.decoding.tool_calls import CallFormat
from dfastllm.engine.models.family import Attention
from dfastllm.engine.models.model import Model
from dfastllm.engine.request import Request
from dfastllm.engine.runner.draws import random_key, seed_for_prompt
from dfastllm.errors import DFastLLMError, ValidationError
from dfastllm.params import SamplingParams, labels_as_regex
from dfastllm.prompts import CleanPrompt, Prompt, Span, clean_prompt
from dfastllm.scores import ScoreParams
from dfastllm.validation import DEFAULT_PRIORITY, check_priority, invalid, prompt_too_long

logger = logging.getLogger(__name__)

_SAMPLE_CHARACTERS = 2**16
_ONLY_FOR_CHATS = ("chat_template_kwargs", "continue_final_message", "add_generation_prompt")


class InputProcessor:
    """Prepares requests. It may be slow, so it runs on the caller's thread."""

    def __init__(self, model: Model, max_tokens_per_batch: int) -> None:
        self._model = model
        self._budget = max_tokens_per_batch
        self._grammars = GrammarCompiler(model)
        self._hints_given: set[str] = set()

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
        reads_as_0_1: bool = False,
        checks_budget: bool = True,
    ) -> Request:
        """Return a request that is ready to run.

        `row` is the number of a row whose seed is its whole job's. `cells` are the parts of a
        plain prompt that are data. `reads_as_0_1` treats spelt special tokens as that release did.

        Raises:
            ValidationError: If this model cannot run it.
        """
        try:
            cleaned = clean_prompt(prompt)
            seed = next((s for s in (params.seed, default_seed) if s is not None), None)
            seed = secrets.randbits(63) if seed is None else seed
            seed = seed if row is None else random_key(seed, row)
            if isinstance(params, ScoreParams) and params.echo is not None:
                spec = self._echo_spec(cleaned, params.echo)
            elif isinstance(params, ScoreParams):
                spec = self._score_spec(cleaned, params)
            else:
                spec = self._spec(cleaned, params, seed, cells, reads_as_0_1=reads_as_0_1)
            request = Request(
                request_id=request_id,
                prompt=cleaned,
                spec=spec,
                priority=check_priority(priority),
                stream=stream,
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
        if (size := len(request.spec.canvas.prompt_ids)) >= self._budget:
            raise prompt_too_long(reason, size)
        raise ValidationError(reason, field="max_tokens", value=request.spec.params.max_tokens)

    def _spec(
        self,
        prompt: CleanPrompt,
        params: SamplingParams,
        seed: int,
        cells: Sequence[Span],
        *,
        reads_as_0_1: bool,
    ) -> RequestSpec:
        model, family = self._model, self._model.family
        if reads_as_0_1:
            params = params.replace(allow_special_tokens=True)
        shown_tools = params.tools if params.callable_tools else None
        self._refuse_huge_text(prompt, params.suffix, shown_tools, params.chat_template_kwargs)
        is_chat = not isinstance(prompt, str) and isinstance(prompt[0], dict)
        for name in () if is_chat else _ONLY_FOR_CHATS:
            if getattr(params, name):
                message = f"{name} needs chat messages, and this prompt has none"
                raise ValidationError(message, field=name)
        if params.callable_tools and not is_chat:
            message = "tools need chat messages, and this prompt has none"
            raise ValidationError(message, field="tools")
        calls = CallFormat.of(model.tokenizer, params)
        options = params.chat_template_kwargs or {}
        prompt_ids, closing_ids = self._encode(prompt, params, cells)
        thought = Thought.behind(model, prompt_ids, is_chat=is_chat)
        has_switch = model.tokenizer.find(family.thought.switch) in prompt_ids
        thinks = thought is not None and (has_switch or bool(options.get("enable_thinking")))
        if thinks:
            params = _behind_a_thought(params)
        lead = [] if thinks or not thought else self._empty_thought(thought, prompt_ids, params)
        if params.grammar_field and not thinks:
            thought = None
        decoding = resolve_decoding(params, family, model.block_length)
        self._hint_at_steps_per_block(params, decoding)
        suffix_ids = model.tokenizer.encode(params.suffix) if params.suffix else []
        self._check_ids("prompt", suffix_ids)
        self._check_ids("stop_token_ids", params.stop_token_ids)
        self._check_ids("logit_bias", list(params.logit_bias or ()))
        ends_in_text = isinstance(prompt, str) or params.continue_final_message
        if ends_in_text and params.grammar_field in ("one_of", "form"):
            prompt_ids = self._grammars.speller.without_last_space(prompt_ids)
        prompt_ids, num_lead = prompt_ids + lead, len(lead) * family.is_uniform
        tail_ids, form = suffix_ids + closing_ids, self._grammars.lay_out(params, prompt_ids)
        if form:
            # A mask more for a stop token; and a block that the answer reaches into is fed whole.
            is_full, length = family.attention is Attention.FULL, form.most_tokens
            length += (is_full or family.is_uniform) and bool(model.stop_ids) and not tail_ids
            spare = -length % decoding.block_length * (family.attention is Attention.END_ALIGNED)
            canvas = self._canvas_for(prompt_ids, tail_ids, length, decoding, spare, num_lead)
        else:
            canvas = self._canvas(prompt_ids, tail_ids, params.max_tokens, decoding, num_lead)
        grammar = self._grammars.compile(params, calls)
        if grammar and thought:
            grammar = ThinkingMatcher(grammar, thought, self._grammars.speller.is_text)
        stop_ids = model.stop_ids.union(params.stop_token_ids)
        if grammar and (separator := model.tokenizer.named("sep")) is not None:
            stop_ids |= {separator}  # or an encoder could never end a pattern such as [0-9]+
        plain_ending = params.grammar_field is None and not params.ignore_eos
        stop_ids = frozenset() if params.ignore_eos else stop_ids
        stops = Stops([*params.stop, *(family.stop_strings if plain_ending else ())], {})
        if params.stop and not reads_as_0_1:
            stops = Stops.of(stops.strings, model.tokenizer.specials, stop_ids)
        if family.is_uniform and params.seed is None and not params.temperature:
            seed = 0  # greedy decoding should repeat itself, though its canvas starts as noise
        return RequestSpec(
            model=model,
            params=params,
            decoding=decoding,
            canvas=canvas,
            seed=seed_for_prompt(seed, prompt_ids + tail_ids),
            stop_ids=stop_ids,
            stops=stops,
            spells_special=bool(stops.marks)
            or model.tokenizer.quotes_special(prompt, params, cells),
            grammar=grammar,
            thought=thought,
            form=form,
            calls=calls,
        )

    def _echo_spec(self, prompt: CleanPrompt, num_top: int) -> RequestSpec:
        model, family = self._model, self._model.family
        if not (family.attention is Attention.CAUSAL or family.shifts_first):
            raise ValidationError(
                f"echo with logprobs needs a causal model, and {family.name} has no exact "
                "probability for each token of a prompt: leave out echo or logprobs",
                field="echo",
            )
        self._refuse_huge_text(prompt)
        (first, *rest), _ = self._encode(prompt, SamplingParams())
        self._check_ids("prompt", [first, *rest], model.tokenizer.size)
        spec = self._scoring([first], [], max(1, len(rest)), num_top)
        return replace(spec, score=(rest, 1), echoes=True)

    def _score_spec(self, prompt: CleanPrompt, asked: ScoreParams) -> RequestSpec:
        model, text = self._model, asked.continuation or ""
        if model.family.is_uniform:
            message = (
                f"{model.family.name} cannot score a text: it has no masks, and no causal mode"
            )
            raise ValidationError(message, field="continuations")
        if (
            model.family.attention in (Attention.FULL, Attention.CAUSAL_PREFIX)
            and asked.block_length
        ):
            message = "block_length needs a block-causal model: this one scores a text whole"
            raise ValidationError(message, field="block_length", value=asked.block_length)
        self._refuse_huge_text(prompt, text if isinstance(text, str) else None)
        if isinstance(prompt, str) and isinstance(text, str):
            prompt, text = prompt.rstrip(" "), prompt[len(prompt.rstrip(" ")) :] + text
        prompt_ids, tail_ids = self._encode(prompt, SamplingParams(), may_be_empty=True)
        token_ids = model.tokenizer.encode(text) if isinstance(text, str) else text
        if isinstance(prompt, str) and isinstance(text, str):
            # Tokenized together where that leaves the prompt's tokens alone, as lm-eval does.
            whole, _ = model.tokenizer.encode_prompt(prompt + text)
            if prompt and whole[: len(prompt_ids)] == prompt_ids:
                token_ids = whole[len(prompt_ids) :]
        if not token_ids:
            raise invalid("continuations", text, "must each have a token")
        self._check_ids("continuations", token_ids, model.tokenizer.size)
        spec = self._scoring(prompt_ids, tail_ids, len(token_ids), 0, asked.block_length)
        seed = seed_for_prompt(asked.seed, prompt_ids)
        return replace(spec, seed=seed, score=(token_ids, asked.samples))

    def _scoring(
        self,
        prompt_ids: list[int],
        tail_ids: list[int],
        length: int,
        num_top: int,
        block_length: int | None = None,
    ) -> RequestSpec:
        """Return what scores and echoes have in common."""
        model = self._model
        params = SamplingParams(
            max_tokens=min(length, model.context_length),
            temperature=0,
            logprobs=num_top,
            mode="standard",
            block_length=1 if model.family.shifts_first else block_length,
        )
        decoding = resolve_decoding(params, model.family, model.block_length)
        decoding = replace(decoding, edit_threshold=None)
        return RequestSpec(
            model=model,
            params=params,
            decoding=decoding,
            canvas=self._canvas_for(prompt_ids, tail_ids, length, decoding),
            seed=0,
            stop_ids=frozenset(),
            stops=Stops((), {}),
        )

    def _encode(
        self,
        prompt: CleanPrompt,
        params: SamplingParams,
        cells: Sequence[Span] = (),
        *,
        may_be_empty: bool = False,
    ) -> tuple[list[int], list[int]]:
        model, tokenizer = self._model, self._model.tokenizer
        prompt_ids, closing_ids = tokenizer.encode_prompt(prompt, params, cells)
        if not prompt_ids and may_be_empty:  # a text by itself follows the start, or another's end
            starts = [tokenizer.named("bos"), tokenizer.named("eos")]
            prompt_ids = [token for token in starts if token is not None][:1]
        if not prompt_ids:
            raise ValidationError("the prompt is empty", field="prompt", value=prompt)
        self._check_ids("prompt", prompt_ids)
        if model.mask_id in prompt_ids:
            self._hint(
                "A prompt holds the mask token, which is not filled in there. To fill gaps, give "
                'a form, as in form="The capital of France is [[city: 1]]."'
            )
        return prompt_ids, closing_ids

    def _empty_thought(
        self, thought: Thought, prompt_ids: list[int], params: SamplingParams
    ) -> list[int]:
        """Return the tokens that get a thought out of the way, where nobody has asked for one."""
        tokenizer, cue = self._model.tokenizer, self._model.family.thought.cue
        if thought.is_open and params.grammar_field:
            return [thought.close_id, *tokenizer.encode("" if cue else "\n\n")]
        ending = tokenizer.encode(cue or "")
        is_due = ending and prompt_ids[-len(ending) :] == ending
        if not is_due or (params.mode == "standard" and not params.grammar_field):
            return []
        return [thought.open_id, *tokenizer.encode(thought.header), thought.close_id]

    def _hint_at_steps_per_block(self, params: SamplingParams, decoding: DecodingConfig) -> None:
        is_on_grid = self._model.family.attention is Attention.GRID
        if (
            is_on_grid
            and params.steps
            and params.steps <= decoding.block_length < params.max_tokens
        ):
            self._hint(
                "steps counts the passes of a whole answer, and a request has no more of them than "
                "a block has tokens. A model card's steps are for each block: use steps_per_block"
            )

    def _hint(self, text: str) -> None:
        if text not in self._hints_given:
            self._hints_given.add(text)
            logger.warning(text)

    def _canvas(
        self,
        prompt_ids: list[int],
        tail_ids: list[int],
        length: int,
        decoding: DecodingConfig,
        lead: int,
    ) -> Canvas:
        context, attention = self._model.context_length, self._model.family.attention
        return Canvas(prompt_ids, tail_ids, length, context, attention, decoding, lead)

    def _canvas_for(
        self,
        prompt_ids: list[int],
        tail_ids: list[int],
        length: int,
        decoding: DecodingConfig,
        spare: int = 0,
        lead: int = 0,
    ) -> Canvas:
        """Return a canvas for an answer that cannot be cut short."""
        canvas = self._canvas(prompt_ids, tail_ids, length + spare, decoding, lead)
        if canvas.length < length:
            raise prompt_too_long(
                f"it has {len(prompt_ids) + len(tail_ids)} tokens and what follows it "
                f"takes {length}, which does not fit the model's context of "
                f"{self._model.context_length}: shorten one of them",
                len(prompt_ids),
            )
        return canvas

    def _refuse_huge_text(self, prompt: CleanPrompt, *more: object) -> None:
        """Judge megabytes by their start: rendering and tokenizing them all takes seconds."""
        context, parts = self._model.context_length, list(more)
        if isinstance(prompt, str):
            parts.insert(0, prompt)
        elif messages := [each for each in prompt if isinstance(each, dict)]:
            parts[:0] = (value for each in messages for value in each.values())
            if len(messages) > context:
                reason = (
                    f"it has {len(messages)} messages, and the model's context {context} tokens"
                )
                raise prompt_too_long(reason, len(messages))
        text = "".join(
            part if isinstance(part, str) else json.dumps(part, ensure_ascii=False)
            for part in parts
            if part
        )
        start = text[: max(_SAMPLE_CHARACTERS, 16 * context)]
        if len(start) < len(text) and len(self._model.tokenizer.encode(start)) > 2 * context:
            raise prompt_too_long(
                f"it has {len(text)} characters, which leaves no room for an answer in "
                f"the model's context of {context} tokens: shorten it",
                len(text),
            )

    def _check_ids(self, field: str, token_ids: Sequence[int], end: int = 2**31) -> None:
        if (largest := max(token_ids, default=0)) >= (end := min(end, self._model.vocab_size)):
            raise invalid(field, largest, f"can only hold token ids below {end}")


def _behind_a_thought(params: SamplingParams) -> SamplingParams:
    """A thought has no fixed length, so only a grammar can follow it."""
    for name in ("form", "probabilities", "continue_final_message"):
        if getattr(params, name):
            message = f"{name} cannot be used while the model thinks: set enable_thinking to false"
            raise ValidationError(message, field=name)
    return labels_as_regex(params)
