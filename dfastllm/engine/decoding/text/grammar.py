"""Structured output: compiling a schema, a pattern or tool calls, and following it by token."""

import json
import math
import re
import reprlib
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future
from decimal import Decimal
from functools import cached_property, lru_cache, wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from dfastllm.api.params import SamplingParams, is_form
from dfastllm.api.schemas import arguments_schema, plain_schema
from dfastllm.engine.decoding.text.tool_calls import CallFormat
from dfastllm.engine.tokenizing import NO_TOKEN, Speller
from dfastllm.errors import INVALID_GRAMMAR, GenerationError, ValidationError

P = ParamSpec("P")
T = TypeVar("T")

MAX_GRAMMAR_BYTES = 256 * 1024
MAX_COMPILE_SECONDS = 5.0
_PARSER_LIMITS: dict[str, Any] = {"max_items_in_row": 100_000, "step_max_items": 5_000_000}
# Their cost is in proportion to a text, which the context bounds.
_LIMITS_FOR_QUOTES = dict.fromkeys(("initial_lexer_fuel", "step_lexer_fuel"), 10**9)
# One optional space after a separator, which models are used to, and no other whitespace.
_JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# The parser keeps about four items for each optional property, and a step's time grows with them.
_MOST_OPTIONAL_PROPERTIES = 1000
# llguidance reads every number as a float, and then makes a 64-bit integer of it if it needs one.
_MOST_EXACT, _INT64_MAX = 2**53, 2**63 - 1
_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_DATA = ("const", "enum", "default", "examples")
_NEAR_ZERO = 1e-30  # the floats next to 0 have more digits than llguidance can compile
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_NO_FALSE_LEAP_DAY = f"^(....-(1|0[^2]|02-([^2]|2[^9]))|..{_FOURTH}|{_FOURTH}00)"


def _catching_panics(function: Callable[P, T]) -> Callable[P, T]:
    """Mark what calls llguidance. Its panics are no `Exception`, so no handler would see them."""

    @wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            if type(error).__name__ != "PanicException":  # PyO3's class cannot be imported
                raise
            cause = f"llguidance failed: {_one_line(str(error))}"
            raise GenerationError(cause, cause=cause) from None

    return guarded


class Matcher:
    """One choice's place in a schema or a regular expression, which llguidance follows."""

    def __init__(self, matcher: LLMatcher, vocab_size: int) -> None:
        self._matcher = matcher
        self._vocab_size = vocab_size

    @property
    @_catching_panics
    def is_valid(self) -> bool:
        """Whether the text so far would do as the whole answer."""
        return self._matcher.is_accepting()

    @property
    @_catching_panics
    def has_ended(self) -> bool:
        """Whether the text is valid and nothing can follow it."""
        return self._matcher.is_stopped() and self.is_valid

    @_catching_panics
    def fork(self) -> "Matcher":
        """Return an independent copy."""
        return Matcher(self._matcher.deep_copy(), self._vocab_size)

    @_catching_panics
    def allowed(self, end_ids: Collection[int]) -> np.ndarray:
        """Return which tokens may come next, as bool [vocab]."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), dtype=np.uint8)
        allowed = np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(bool)
        if self.is_valid:
            allowed[list(end_ids)] = True
        self._check(ok=bool(allowed.any()))
        return allowed

    @_catching_panics
    def count_valid(self, draft: Sequence[int], end_ids: Collection[int]) -> int:
        """Return how many leading tokens of a draft may follow. Nothing is changed."""
        count, ends = 0, False
        for token in draft:
            ends = token in end_ids and self.is_valid
            if ends or token >= self._vocab_size or not self._matcher.try_consume_tokens([token]):
                break
            count += 1
        self._check(ok=self._matcher.rollback(count))
        return count + ends

    @_catching_panics
    def consume(self, token: int) -> None:
        """Move past a token."""
        self._check(ok=self._matcher.consume_token(token))

    @_catching_panics
    def forced(self) -> list[int]:
        """Return the tokens that must come next. Nothing is changed."""
        return self._matcher.compute_ff_tokens()

    @_catching_panics
    def look_past(self, tokens: list[int]) -> None:
        """Work out a slow mask now, which llguidance then remembers. Nothing is changed."""
        count = self._matcher.try_consume_tokens(tokens)
        self._matcher.compute_bitmask()
        self._check(ok=self._matcher.rollback(count))

    def take_opening(self, max_tokens: int) -> list[int]:
        """Move past the tokens that every answer starts with, but leave one for a first pass."""
        tokens, ahead = self.forced()[:max_tokens], self.fork()
        for token in tokens:
            ahead.consume(token)
        if ahead.has_ended or len(tokens) == max_tokens:
            del tokens[-1:]
        for token in tokens:
            self.consume(token)
        return tokens

    def _check(self, *, ok: bool) -> None:
        if not ok or self._matcher.is_error():
            cause = _one_line(self._matcher.get_error()) or NO_TOKEN
            raise GenerationError(f"the answer cannot follow its grammar: {cause}", cause=cause)


def _one_line(message: str) -> str:
    """Shorten one of llguidance's errors."""
    message = message.partition("<backtrace>")[0].replace("<non-verbose/>", "")
    return re.sub(r"\s+", " ", message.replace("NoExtensionBias", NO_TOKEN)).strip()[:400]


class GrammarCompiler:
    """Compiles and caches grammars for one model. Call it off the engine's thread."""

    def __init__(self, speller: Speller) -> None:
        self._speller = speller
        self._start_cached = lru_cache(maxsize=128)(self._start)

    def compile(self, params: SamplingParams, calls: CallFormat | None = None) -> Matcher | None:
        """Return a request's schema, pattern or calls at their start, if it must have any."""
        field = params.grammar_field
        if field is None or is_form(params):
            return None
        value = getattr(params, field)
        if calls:
            field, value = "tools", _calls_or_answer(calls, params)
        source = grammar_source(field, value)
        # Failures are cached too, since every row of a job may carry the same bad schema. But a
        # compilation that was only late still counts once it ends.
        result, deadline = self._start_cached(field, source)
        try:
            compiled = result.result(max(0, deadline - time.monotonic()))
        except TimeoutError:
            compiled = f"compiling it took over {MAX_COMPILE_SECONDS:g} s"
        if isinstance(compiled, str):
            raise cannot_enforce(field, compiled)
        return compiled.fork()

    def compile_quotes(self, rules: str) -> Matcher:
        """Return a `Quotable`'s grammar. It is not cached, since each text has its own."""
        if isinstance(vocabulary := self._vocabulary, str):
            raise cannot_enforce("questions", vocabulary)
        value, size = {"rules": rules, "schemas": {}}, len(self._speller.tokens)
        matcher = _build("questions", value, vocabulary, size, _LIMITS_FOR_QUOTES)
        matcher.look_past(self._speller.exact(b'"'))  # a quote may start at any word
        return matcher

    def _start(self, field: str, source: str) -> tuple[Future[Matcher | str], float]:
        vocabulary, vocab_size = self._vocabulary, len(self._speller.tokens)
        result: Future[Matcher | str] = Future()
        if isinstance(vocabulary, str):
            result.set_result(vocabulary)
            return result, time.monotonic()

        def build() -> None:
            try:
                result.set_result(_build(field, json.loads(source), vocabulary, vocab_size))
            except Exception as error:
                result.set_result(_one_line(getattr(error, "cause", None) or str(error)))

        # A compilation cannot be interrupted, only left behind; llguidance's own limits end it.
        threading.Thread(target=build, name="dfastllm-grammar", daemon=True).start()
        return result, time.monotonic() + MAX_COMPILE_SECONDS

    @cached_property
    def _vocabulary(self) -> LLTokenizer | str:
        try:
            return _catching_panics(LLTokenizer)(TokenizerWrapper(_Vocabulary(self._speller)))
        except GenerationError as error:  # as for a token of over 1,024 bytes
            return f"this model's vocabulary cannot be read ({error.cause})"


def _calls_or_answer(calls: CallFormat, params: SamplingParams) -> dict[str, Any]:
    """Return a grammar in llguidance's Lark, with the schemas that it names."""
    syntax, schemas, options = calls.syntax, {}, []
    for number, tool in enumerate(params.callable_tools):
        name, parameters = tool["function"]["name"], tool["function"].get("parameters")
        schemas[f"arguments_{number}"] = arguments_schema(parameters)
        head, tail = json.dumps(syntax.head % name), json.dumps(syntax.tail) * bool(syntax.tail)
        options.append(f"{head} @arguments_{number} {tail}")
    token_of = {text.decode(): f"<[{token_id}]>" for token_id, text in calls.special.items()}
    first, last = (token_of.get(tag) or json.dumps(tag) for tag in (syntax.open, syntax.close))
    start = "call" + f" ({json.dumps(syntax.gap) * bool(syntax.gap)} call)*" * calls.is_parallel
    if params.grammar_field == "json_schema":
        start, schemas["answer"] = f"{start} | @answer", params.json_schema or {}
    rules = f"start: {start}\ncall: {first} ({' | '.join(options)}) {last}"
    return {"rules": rules, "schemas": schemas}


def grammar_source(field: str, value: Any) -> str:
    """Return a grammar as text, by which it is cached."""
    source = json.dumps(value, ensure_ascii=False)
    if (size := len(source.encode())) > MAX_GRAMMAR_BYTES:
        message = f"{field} has {size} bytes, and the limit is {MAX_GRAMMAR_BYTES}"
        raise ValidationError(message, field=field, code=INVALID_GRAMMAR)
    return source


def cannot_enforce(field: str, reason: str) -> ValidationError:
    """Build the error for a grammar that this model cannot follow."""
    message = f"{field} cannot be enforced: {reason}"
    return ValidationError(message, field=field, code=INVALID_GRAMMAR)


class _Vocabulary:
    """A model's tokens in the form that llguidance's `TokenizerWrapper` reads."""

    bos_token_id = None

    def __init__(self, speller: Speller) -> None:
        # Ours is an EOS that no model has: the request decides which tokens may end it.
        self.eos_token_id, table = len(speller.tokens), [*speller.tokens, b""]
        self.special_token_ids = [i for i, data in enumerate(table) if not data]
        self.tokens = [data or b"\xff<%d>" % i for i, data in enumerate(table)]
        self._speller = speller

    def __call__(self, data: bytes) -> list[int]:
        """Tokenize text that the grammar forces, as the model is used to seeing it."""
        return self._speller.exact(data)


@_catching_panics
def _build(
    field: str,
    value: Any,
    vocabulary: LLTokenizer,
    vocab_size: int,
    own_limits: dict[str, Any] = _PARSER_LIMITS,
) -> Matcher:
    limits = LLParserLimits(verbose_errors=False, **own_limits)
    parser = LLMatcher(vocabulary, _grammar(field, value), log_level=0, limits=limits)
    if problem := parser.get_error() or " ".join(parser.get_grammar_warnings()):
        if "coerce_one_of" in problem:  # its advice names an option that a schema cannot set
            problem = "the members of a oneOf may overlap: write anyOf instead"
        raise ValueError(problem)
    matcher = Matcher(parser, vocab_size)
    matcher.allowed(end_ids=[0])  # the first mask is the slow one
    return matcher.fork()  # so that a fault in copying is a refusal too


def _grammar(field: str, value: Any) -> str:
    if field == "regex":
        return LLMatcher.grammar_from_regex(value)
    if field == "json_schema":
        return json.dumps({"grammars": [{"json_schema": _enforceable(value)}]})
    parts = [
        {"name": name, "json_schema": _enforceable(each)} for name, each in value["schemas"].items()
    ]
    return json.dumps({"grammars": [{"lark_grammar": value["rules"]}, *parts]})


def _enforceable(schema: dict[str, Any]) -> dict[str, Any]:
    _check_schema(schema := plain_schema(schema))
    for part in _subschemas(schema):
        _tighten(part)
    # A schema's own options are replaced: they could switch enforcement off.
    return schema | {"x-guidance": _JSON_STYLE}


def _tighten(schema: dict[str, Any]) -> None:
    """Rule out the invalid values that llguidance would allow."""
    # It allows a whole exclusive bound if the other, which may be in another part, is near.
    for keyword, inwards in (("exclusiveMinimum", 1), ("exclusiveMaximum", -1)):
        bound = schema.get(keyword)
        is_whole = isinstance(bound, int | float) and bound % 1 == 0
        if is_whole and schema.get("type") != "integer":
            step = max(_NEAR_ZERO, 4 * math.ulp(schema[keyword]))  # it may misread the last bit
            schema[keyword] += inwards * step if step < 1 else 0
    is_date = schema.get("format") in ("date", "date-time")
    if is_date and isinstance(members := schema.get("allOf", []), list):
        schema["allOf"] = [*members, {"pattern": _NO_FALSE_LEAP_DAY}]


def _check_schema(schema: Any) -> None:
    """Raise a `ValueError` with the reason, if any part of a schema cannot be enforced."""
    for part in _subschemas(schema):
        _check_width(part)
        _check_values([part.get("const"), part.get("enum")])
        for keyword in ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"):
            bound = part.get(keyword)
            if isinstance(bound, int | float) and not _is_exact(keyword, bound, part.get("type")):
                raise ValueError(
                    f"the {keyword} {reprlib.repr(bound)} would be rounded: keep it below 2^53 in "
                    "size, or leave it out"
                )


def _subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    parts = [schema]
    while parts:
        if isinstance(part := parts.pop(), list):
            parts += part
        elif isinstance(part, dict):
            yield part
            for keyword, value in part.items():
                if keyword in _MAPS_OF_SCHEMAS and isinstance(value, dict):
                    parts += value.values()
                elif keyword not in _DATA:
                    parts.append(value)


def _check_width(schema: dict[str, Any]) -> None:
    names, required = schema.get("properties"), schema.get("required")
    num_required = len(required) if isinstance(required, list) else 0
    if isinstance(names, dict) and len(names) - num_required > _MOST_OPTIONAL_PROPERTIES:
        raise ValueError(f"an object has over {_MOST_OPTIONAL_PROPERTIES} optional properties")


def _check_values(values: list[Any]) -> None:
    while values:
        if isinstance(value := values.pop(), list | dict):
            values += value.values() if isinstance(value, dict) else value
        elif isinstance(value, int) and abs(value) > _MOST_EXACT:
            raise ValueError(f"{reprlib.repr(value)} is beyond 2^53: give it as a string")


def _is_exact(keyword: str, bound: float, kind: Any) -> bool:
    """Large bounds that survive as they are, such as 10^18 or the largest int64, are common."""
    if abs(bound) < _MOST_EXACT:
        return True
    if keyword.startswith("exclusive") or abs(bound) > _INT64_MAX:
        return False  # the first allowed integer is found by adding 1 to a float
    is_integer = kind in ("integer", ["integer", "null"])
    if float(bound) != bound:
        return is_integer and (keyword, bound) == ("maximum", _INT64_MAX)
    return is_integer or Decimal(repr(float(bound))) == bound  # others go by its shortest digits
