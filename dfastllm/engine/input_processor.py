"""Check, tokenize and compile, before a request can touch the batch."""

import secrets
from collections.abc import Mapping, Sequence

from dfastllm.engine.decoding.canvas import Canvas
from dfastllm.engine.decoding.config import resolve_decoding
from dfastllm.engine.decoding.grammar import GrammarCompiler
from dfastllm.engine.decoding.spec import RequestSpec
from dfastllm.engine.models.model import Model
from dfastllm.engine.request import Request
from dfastllm.errors import DFastLLMError, ValidationError
from dfastllm.params import SamplingParams
from dfastllm.prompts import CleanPrompt, Prompt, clean_prompt
from dfastllm.validation import DEFAULT_PRIORITY, check_priority, invalid

_SAMPLE_CHARACTERS = 2**16


class InputProcessor:
    """Prepares requests. It may be slow, so it runs on the caller's thread."""

    def __init__(self, model: Model, max_tokens_per_batch: int) -> None:
        self._model = model
        self._budget = max_tokens_per_batch
        self._grammars = GrammarCompiler(model)

    def prepare(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams,
        *,
        priority: int = DEFAULT_PRIORITY,
        stream: bool = False,
        default_seed: int | None = None,
        pinned: Mapping[int, int] | None = None,
    ) -> Request:
        """Return a request that is ready to run. `pinned` gives tokens of its answer, by offset.

        Raises:
            ValidationError: If this model cannot run it.
        """
        try:
            cleaned = clean_prompt(prompt)
            seed = next((s for s in (params.seed, default_seed) if s is not None), None)
            seed = secrets.randbits(63) if seed is None else seed
            request = Request(
                request_id=request_id,
                prompt=cleaned,
                spec=self._spec(cleaned, params, seed, pinned or {}),
                priority=check_priority(priority),
                stream=stream,
            )
            self._check_budget(request)
        except DFastLLMError as error:
            error.request_id = request_id
            raise
        return request

    def _spec(
        self, prompt: CleanPrompt, params: SamplingParams, seed: int, pinned: Mapping[int, int]
    ) -> RequestSpec:
        model, family = self._model, self._model.family
        decoding = resolve_decoding(params, family, model.block_length)
        self._refuse_huge_text(prompt, params.suffix)
        prompt_ids, closing_ids = model.tokenizer.encode_prompt(prompt)
        if not prompt_ids:
            raise ValidationError("the prompt is empty", field="prompt", value=prompt)
        suffix_ids = model.tokenizer.encode(params.suffix) if params.suffix else []
        self._check_ids("prompt", prompt_ids + suffix_ids)
        self._check_ids("stop_token_ids", params.stop_token_ids)
        canvas = Canvas(
            prompt_ids,
            suffix_ids + closing_ids,
            params.max_tokens,
            model.context_length,
            family.attention,
            decoding,
            pinned,
        )
        grammar = self._grammars.compile(params)
        stop_ids = model.stop_ids.union(params.stop_token_ids)
        if grammar and (separator := model.tokenizer.named("sep")) is not None:
            stop_ids |= {separator}  # or an encoder could never end a pattern such as [0-9]+
        plain_ending = grammar is None and not params.ignore_eos
        return RequestSpec(
            model=model,
            params=params,
            decoding=decoding,
            canvas=canvas,
            seed=seed,
            stop_ids=frozenset() if params.ignore_eos else stop_ids,
            stop_strings=[*params.stop, *(family.stop_strings if plain_ending else ())],
            grammar=grammar,
        )

    def _refuse_huge_text(self, prompt: CleanPrompt, suffix: str | None) -> None:
        """Judge megabytes of text by their start: tokenizing them all takes seconds."""
        parts = [prompt] if isinstance(prompt, str) else prompt
        texts = [part["content"] if isinstance(part, dict) else part for part in [*parts, suffix]]
        text = "".join(each for each in texts if isinstance(each, str))
        context = self._model.context_length
        start = text[: max(_SAMPLE_CHARACTERS, 16 * context)]
        if len(start) < len(text) and len(self._model.tokenizer.encode(start)) > 2 * context:
            raise ValidationError(
                f"the prompt has {len(text)} characters, which leaves no room for an answer in "
                f"the model's context of {context} tokens: shorten it",
                field="prompt",
                value=len(text),
            )

    def _check_ids(self, field: str, token_ids: Sequence[int]) -> None:
        if (largest := max(token_ids, default=0)) >= self._model.vocab_size:
            raise invalid(field, largest, f"can only hold token ids below {self._model.vocab_size}")

    def _check_budget(self, request: Request) -> None:
        if request.token_count() > self._budget:
            raise ValidationError(
                f"the request needs {request.token_count()} tokens (its prompt, and max_tokens for "
                f"each choice) and a batch holds {self._budget}: shorten it, or raise "
                "--max-tokens-per-batch",
                field="max_tokens",
                value=request.spec.params.max_tokens,
            )
