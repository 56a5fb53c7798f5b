"""Structured output: compile a schema, a pattern or a list of labels."""

import json
import reprlib
import threading
import time
from concurrent.futures import Future
from functools import cached_property, lru_cache
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from dfastllm.engine.decoding.matchers import (
    NO_TOKEN,
    LabelMatcher,
    Matcher,
    PatternMatcher,
    one_line,
)
from dfastllm.engine.models.model import Model
from dfastllm.errors import GenerationError, ValidationError
from dfastllm.params import SamplingParams

MAX_GRAMMAR_BYTES = 256 * 1024
MAX_COMPILE_SECONDS = 5.0


class GrammarCompiler:
    """Compiles and caches grammars for one model. Call it off the engine's thread."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._start_cached = lru_cache(maxsize=128)(self._start)

    def compile(self, params: SamplingParams) -> Matcher | None:
        """Return a request's grammar at its start, if it has one."""
        field = params.grammar_field
        if field is None:
            return None
        source = json.dumps(getattr(params, field), ensure_ascii=False)
        if (size := len(source.encode())) > MAX_GRAMMAR_BYTES:
            raise ValidationError(
                f"{field} has {size} bytes, and the limit is {MAX_GRAMMAR_BYTES}", field=field
            )
        # Failures are cached too, since every row of a job may carry the same bad schema. But a
        # compilation that was only late still counts once it ends.
        result, deadline = self._start_cached(field, source)
        try:
            compiled = result.result(max(0, deadline - time.monotonic()))
        except TimeoutError:
            compiled = f"compiling it took over {MAX_COMPILE_SECONDS:g} s"
        if isinstance(compiled, str):
            raise ValidationError(f"{field} cannot be enforced: {compiled}", field=field)
        return compiled.fork()

    def _start(self, field: str, source: str) -> tuple[Future[Matcher | str], float]:
        vocabulary, vocab_size = self._vocabulary, self._model.vocab_size
        result: Future[Matcher | str] = Future()

        def build() -> None:
            try:
                result.set_result(_build(field, json.loads(source), vocabulary, vocab_size))
            except (ValueError, GenerationError) as error:
                result.set_result(one_line(getattr(error, "cause", None) or str(error)))

        # A compilation cannot be interrupted, only left behind; llguidance's own limits end it.
        threading.Thread(target=build, name="dfastllm-grammar", daemon=True).start()
        return result, time.monotonic() + MAX_COMPILE_SECONDS

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        return LLTokenizer(TokenizerWrapper(_Vocabulary(self._model)))


class _Vocabulary:
    """A model's tokens in the form that llguidance's `TokenizerWrapper` reads."""

    bos_token_id = None

    def __init__(self, model: Model) -> None:
        self._tokenizer = model.tokenizer
        table = model.tokenizer.token_bytes[: model.vocab_size]
        # Ours is an EOS that no model has: the request decides which tokens may end it.
        self.eos_token_id = model.vocab_size
        table += [b""] * (model.vocab_size + 1 - len(table))
        unusable = model.banned_ids | model.stop_ids | {i for i, t in enumerate(table) if not t}
        self.special_token_ids = sorted(unusable)
        self.tokens = [b"\xff<%d>" % i if i in unusable else data for i, data in enumerate(table)]
        self._ids = {data: i for i, data in enumerate(self.tokens)}
        self._longest = max(map(len, self.tokens))

    def __call__(self, data: bytes) -> list[int]:
        """Tokenize text that the grammar forces, as the model is used to seeing it."""
        ids = self._tokenizer.encode(data.decode())
        if b"".join(self.tokens[i] if i < len(self.tokens) else b"" for i in ids) == data:
            return ids
        # The tokenizer changed the text (case, spaces, special tokens): match bytes instead.
        ids = []
        while data:
            prefixes = (data[:n] for n in range(min(self._longest, len(data)), 0, -1))
            match = next((prefix for prefix in prefixes if prefix in self._ids), None)
            if match is None:
                break
            ids.append(self._ids[match])
            data = data[len(match) :]
        return ids


def _build(field: str, value: Any, vocabulary: LLTokenizer, vocab_size: int) -> Matcher:
    if field == "one_of":
        spellings = [vocabulary.tokenize_str(label) for label in value]
        for label, token_ids in zip(value, spellings, strict=True):
            if vocabulary.decode_bytes(token_ids) != label.encode():
                raise ValueError(f"{NO_TOKEN} {reprlib.repr(label)}")
        return LabelMatcher.of(spellings, vocab_size)
    limits = LLParserLimits(verbose_errors=False)
    parser = LLMatcher(vocabulary, _grammar(field, value), log_level=0, limits=limits)
    if problem := parser.get_error() or " ".join(parser.get_grammar_warnings()):
        raise ValueError(problem)
    matcher = PatternMatcher(parser, vocab_size)
    matcher.allowed(end_ids=[0])  # the first mask is the slow one
    return matcher


def _grammar(field: str, value: Any) -> str:
    if field == "regex":
        return LLMatcher.grammar_from_regex(value)
    value.pop("x-guidance", None)  # it could switch enforcement off
    # One optional space after a separator, which models are used to, and no other whitespace.
    return LLMatcher.grammar_from_json_schema(
        value,
        overrides={"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"},
    )
