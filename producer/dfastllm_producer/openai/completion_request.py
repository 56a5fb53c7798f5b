"""A completion's body in our terms, checked against the gateway's limits on its size."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from dfastllm.api.defaults import JOB_DEFAULTS, OpenLength, token_bytes
from dfastllm.api.forms import parse_form
from dfastllm.api.params import SamplingParams
from dfastllm.api.prompts import CleanPrompt, clean_prompt
from dfastllm.api.questions import Question, SpanQuestion
from dfastllm.api.scores import ScoreParams, score_params
from dfastllm.broker.gateway_records import RECORD_BYTES
from dfastllm.broker.wire import RequestMessage, pack, params_fields
from dfastllm.errors import ValidationError
from dfastllm.settings import GatewaySettings
from dfastllm_producer.openai.chat_schemas import RequestBody, TextBody
from dfastllm_producer.openai.requests import (
    adds_space,
    parse_body,
    read_body,
    with_heads,
    without_no_ops,
)
from dfastllm_producer.openai.schemas import (
    DECISIONS_URL,
    SCORE_URL,
    TEXT_URL,
    CompletionOptions,
    ScoreRequest,
    checked,
)

_MOST_PROMPTS = 1024
_GENERATING_SHARE = 0.9  # of the time limit; the rest is for the last step, and to send the answer

_LABEL_BYTES = 32  # besides its text, in JSON
_CHARACTERS_PER_TOKEN = 3
# A token of a span is in its value and in the choice's text. With `many`, it may have offsets too.
_SPAN_TOKEN_BYTES, _OFFSETS_BYTES = 16, 24
_SPAN_TOKENS = 128  # of one span, unless max_tokens is more
_LENGTHS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
_MULTIPLIERS = frozenset({"n", "logprobs", "top_logprobs", "include", "questions"})


def default_fields(url: str, settings: GatewaySettings) -> dict[str, Any]:
    """Return the length of a chat that sets none, for a worker that cannot leave it open."""
    max_tokens = settings.chat_max_tokens or JOB_DEFAULTS["max_tokens"]
    return {} if url == TEXT_URL else {"max_tokens": max_tokens}


def open_length(url: str, settings: GatewaySettings) -> OpenLength | None:
    """Return the limits of a chat that sets none."""
    length = OpenLength(settings.chat_max_tokens, settings.max_answer_bytes)
    return None if url == TEXT_URL else length


@dataclass(frozen=True, slots=True)
class Echo:
    """The prompts that an answer repeats.

    Attributes:
        prompts: As they were given.
        first_request: The number of the request that reads the first of them, if a worker must.
        wants_logprobs: Whether each of their tokens is listed.
        adds_space: See the function of that name.
    """

    prompts: list[CleanPrompt]
    first_request: int | None
    wants_logprobs: bool
    adds_space: bool


@dataclass(frozen=True, slots=True)
class CompletionRequest:
    """What a caller asks for.

    Attributes:
        url: The route.
        requests: One for each prompt or continuation, and then any that `echo` needs.
        options: What the gateway itself acts on.
        n: The choices for each prompt.
        repeated: What the answer repeats of the body.
        echo: Its prompts, if it repeats those.
        answer_bytes: The most that what it generates is likely to take.
        request_bytes: What its requests take in Redis.
    """

    url: str
    requests: list[RequestMessage]
    options: CompletionOptions
    n: int = 1
    repeated: Mapping[str, Any] = field(default_factory=dict)
    echo: Echo | None = None
    answer_bytes: int = 0
    request_bytes: int = field(init=False)

    def __post_init__(self) -> None:
        size = sum(len(request.encode()) + RECORD_BYTES for request in self.requests)
        object.__setattr__(self, "request_bytes", size)

    @classmethod
    def parse(
        cls,
        url: str,
        body: Mapping[str, Any],
        settings: GatewaySettings,
        taught: Mapping[str, Question] | None = None,
    ) -> Self:
        """Check a body as far as is possible without the model."""
        options = checked(CompletionOptions, body)
        if options.stream_options and not options.stream:
            raise ValidationError("stream_options needs stream to be true", field="stream_options")
        handled = {"priority": None} | ({} if url == DECISIONS_URL else {"stream": None})
        asked = read_body(url, {**body, **handled})
        return cls.of_body(url, asked, options, settings, taught or {})

    @classmethod
    def of_body(
        cls,
        url: str,
        asked: RequestBody,
        options: CompletionOptions,
        settings: GatewaySettings,
        taught: Mapping[str, Question],
    ) -> Self:
        """Do the same for a body that has been read."""
        prompts = _each_prompt(asked.as_prompt())
        given = without_no_ops(asked.settings())
        fields = default_fields(url, settings) | given
        if "questions" in given:
            prompt = next((each for each in prompts if not isinstance(each, str)), prompts[0])
            fields["questions"] = with_heads(given["questions"], taught, prompt)
        has_length = "max_tokens" in given or "questions" in given
        if length := None if has_length else open_length(url, settings):
            length = length._replace(seconds=settings.request_timeout * _GENERATING_SHARE)
        is_echoed = isinstance(asked, TextBody) and asked.echo
        is_scored = is_echoed and "logprobs" in fields
        only_echoes = is_scored and fields.get("max_tokens") == 0
        if only_echoes or (is_scored and fields.get("max_tokens") == 1):
            # lm-eval drops the last entry unseen, so there must be one even if it is a stop token.
            fields = {"ignore_eos": True, **fields, "max_tokens": 1}
        params = SamplingParams(**fields)
        if len(prompts) > 1:
            _check_copies(params_fields(params), len(prompts), settings, "the parameters", "prompt")
        size = _checked_answer_size(
            params, prompts, settings.max_answer_bytes, is_echoed=is_echoed, is_open=bool(length)
        )

        generated = [] if only_echoes else prompts
        requests = [RequestMessage(each, params, options.stream, length) for each in generated]
        if not is_echoed:
            return cls(url, requests, options, params.n, asked.repeated(), answer_bytes=size)
        needs_worker = is_scored or not all(isinstance(each, str) for each in prompts)
        echo = Echo(prompts, len(requests) if needs_worker else None, is_scored, adds_space(fields))
        if needs_worker:
            reading = ScoreParams(echo=params.logprobs or 0)
            requests += [RequestMessage(each, reading) for each in prompts]
        return cls(url, requests, options, params.n, echo=echo, answer_bytes=size)

    @classmethod
    def of_scores(cls, body: Mapping[str, Any], settings: GatewaySettings) -> Self:
        """Check the body of a request for scores."""
        asked = checked(ScoreRequest, body)
        if (asked.prompt is None) == (asked.messages is None):
            raise ValidationError("give either prompt or messages", field="prompt")
        prompt = clean_prompt(asked.messages if asked.prompt is None else asked.prompt)
        each = score_params(
            asked.continuations, asked.samples, asked.seed, asked.block_length, asked.cache_salt
        )
        _check_copies({"prompt": prompt}, len(each), settings, "the prompt's bytes", "continuation")
        options = checked(CompletionOptions, body)
        return cls(SCORE_URL, [RequestMessage(prompt, params) for params in each], options)

    @property
    def num_generated(self) -> int:
        """How many of its requests are not for `echo`."""
        first = self.echo.first_request if self.echo else None
        return len(self.requests) if first is None else first

    def content(self) -> bytes:
        """Return what decides the answer, however the body was spelt."""
        options = [self.options.model, self.options.stream, self.options.priority]
        prompts = [request.prompt for request in self.requests]
        differing = self.requests if self.url == SCORE_URL else self.requests[:1]
        params = (params_fields(request.without_defaults().params) for request in differing)
        echo = self.echo and [self.n, self.echo.wants_logprobs]
        more = [each for each in (self.repeated, echo) if each]  # or 0.1's keys would not match
        return json.dumps([*options, prompts, *params, *more]).encode()


def _each_prompt(prompt: Any) -> list[CleanPrompt]:
    is_several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    prompts = prompt if is_several else [prompt]
    if len(prompts) > _MOST_PROMPTS:
        message = f"there are {len(prompts)} prompts, and the limit is {_MOST_PROMPTS}"
        raise ValidationError(f"{message}: use a batch", field="prompt")
    return list(map(clean_prompt, prompts))


def _check_copies(
    shared: Mapping[str, Any], count: int, settings: GatewaySettings, what: str, item: str
) -> None:
    """Each request stores its own copy of what they have in common."""
    if (size := count * len(pack(shared))) > settings.max_body_bytes:
        message = f"{what}, repeated for each {item}, take {size} bytes"
        limit = f"the limit is {settings.max_body_bytes}: send fewer {item}s at a time"
        raise ValidationError(f"{message}, and {limit}", field="prompt")


def _answer_size(params: SamplingParams, prompts: Sequence[CleanPrompt], *, is_echoed: bool) -> int:
    labels, length = params.one_of or [], params.max_tokens
    if params.form is not None:
        blanks = parse_form(params.form).blanks
        labels = [label for blank in blanks for label in blank.labels]
        length = _tokens(params.form) + sum(blank.max_tokens for blank in blanks)
    elif params.questions:
        length = 0  # they generate nothing, whatever max_tokens says
    elif labels:
        length = max(length, *map(_tokens, labels))
    size = length * token_bytes(params)
    questions = (params.questions or {}).values()
    listed = [*labels * params.probabilities, *(label for q in questions for label in q.labels)]
    size = len(prompts) * (size + sum(len(label) + _LABEL_BYTES for label in listed))
    spans = [each for each in questions if isinstance(each, SpanQuestion)]
    for tokens in map(_tokens, prompts) if spans or is_echoed else ():
        one = min(tokens, max(_SPAN_TOKENS, params.max_tokens)) * _SPAN_TOKEN_BYTES
        many = tokens * (_SPAN_TOKEN_BYTES + _OFFSETS_BYTES)
        size += sum(many if span.many else one for span in spans)
        size += is_echoed * tokens * token_bytes(params)
    return size * params.n


def _checked_answer_size(
    params: SamplingParams,
    prompts: Sequence[CleanPrompt],
    limit: int,
    *,
    is_echoed: bool,
    is_open: bool,
) -> int:
    """Return the bytes that the answers could take, and refuse them if that is over `limit`.

    An answer whose length `is_open` ends at the limit instead, so only its first token must fit.
    """
    least = params.model_copy(update={"max_tokens": 1}) if is_open else params
    if (size := _answer_size(least, prompts, is_echoed=is_echoed)) > limit:
        fault = f"the answer could take {size:,} bytes, and the limit is {limit:,}"
        if params.questions:
            raise ValidationError(f"{fault}: ask fewer questions at a time", field="questions")
        advice = "lower max_tokens, n or the number of logprobs, or send fewer prompts at a time"
        raise ValidationError(f"{fault}: {advice}", field="max_tokens")
    return min(limit, _answer_size(params, prompts, is_echoed=is_echoed)) if is_open else size


def line_answer_size(
    url: str,
    body: Mapping[str, Any],
    defaults: SamplingParams,
    limit: int,
    taught: Mapping[str, Question],
    *,
    is_open: bool,
) -> int:
    """Return `_checked_answer_size` for a batch's line, which has been found valid."""
    lengths = [length for name in _LENGTHS if (length := body.get(name)) is not None]
    # Without one of these, the model's context bounds the answer, and a second parse is saved.
    if _MULTIPLIERS.isdisjoint(body):
        length = next((each for each in lengths if isinstance(each, int)), defaults.max_tokens)
        return min(limit, length * token_bytes(defaults))
    prompt, fields = parse_body(url, body)
    fields.pop("priority", None)
    if "questions" in fields:
        fields["questions"] = with_heads(fields["questions"], taught, prompt)
    return _checked_answer_size(
        defaults.replace(**fields),
        [clean_prompt(prompt)],
        limit,
        is_echoed=bool(body.get("echo")),
        is_open=is_open and not lengths,
    )


def _tokens(prompt: CleanPrompt) -> int:
    if isinstance(prompt, str):
        return len(prompt) // _CHARACTERS_PER_TOKEN + 1
    return sum(_tokens(each["content"]) if isinstance(each, dict) else 1 for each in prompt)
