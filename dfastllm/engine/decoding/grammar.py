"""Structured output: compile a schema, a pattern or a list of labels."""

import json
import reprlib
import threading
from concurrent.futures import Future
from functools import cached_property, lru_cache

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
        self._compile_cached = lru_cache(maxsize=128)(self._compile)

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
        # Failures are cached too: every row of a job may carry the same bad schema.
        compiled = self._compile_cached(field, source)
        if isinstance(compiled, str):
            raise ValidationError(f"{field} cannot be enforced: {compiled}", field=field)
        return compiled.fork()

    def _compile(self, field: str, source: str) -> Matcher | str:
        if field == "one_of":
            return self._compile_labels(json.loads(source))
        vocabulary = self._vocabulary
        result: Future[Matcher | str] = Future()

        def build() -> None:
            try:
                limits = LLParserLimits(verbose_errors=False)
                matcher = LLMatcher(vocabulary, _grammar(field, source), log_level=0, limits=limits)
                grammar = PatternMatcher(matcher, self._model.vocab_size)
                problem = matcher.get_error() or " ".join(matcher.get_grammar_warnings())
                if not problem:
                    grammar.allowed(end_ids=[0])  # the first mask is the slow one
                result.set_result(one_line(problem) or grammar)
            except (ValueError, GenerationError) as error:
                result.set_result(one_line(getattr(error, "cause", None) or str(error)))

        # A compilation cannot be interrupted, only left behind; llguidance's own limits end it.
        threading.Thread(target=build, name="dfastllm-grammar", daemon=True).start()
        try:
            return result.result(MAX_COMPILE_SECONDS)
        except TimeoutError:
            return f"compiling it took over {MAX_COMPILE_SECONDS:g} s"

    def _compile_labels(self, labels: list[str]) -> Matcher | str:
        spellings = [self._vocabulary.tokenize_str(label) for label in labels]
        for label, token_ids in zip(labels, spellings, strict=True):
            if self._vocabulary.decode_bytes(token_ids) != label.encode():
                return f"{NO_TOKEN} {reprlib.repr(label)}"
        return LabelMatcher.of(spellings, self._model.vocab_size)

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


def _grammar(field: str, source: str) -> str:
    value = json.loads(source)
    if field == "regex":
        return LLMatcher.grammar_from_regex(value)
    value.pop("x-guidance", None)  # it could switch enforcement off
    # One optional space after a separator, which models are used to, and no other whitespace.
    return LLMatcher.grammar_from_json_schema(
        value,
        overrides={"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"},
    )
