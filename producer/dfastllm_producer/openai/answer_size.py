"""How large an answer can be, judged before anything is generated."""

from collections.abc import Mapping, Sequence
from typing import Any

from dfastllm.api.defaults import token_bytes
from dfastllm.api.forms import parse_form
from dfastllm.api.params import SamplingParams
from dfastllm.api.prompts import CleanPrompt, clean_prompt
from dfastllm.api.questions import Question, SpanQuestion
from dfastllm.errors import ValidationError
from dfastllm_producer.openai.requests import parse_body
from dfastllm_producer.openai.taught import with_heads

_LABEL_BYTES = 32  # besides its text, in JSON
_CHARACTERS_PER_TOKEN = 3
# A token of a span is in its value and in the choice's text. With `many`, it may have offsets too.
_SPAN_TOKEN_BYTES, _OFFSETS_BYTES = 16, 24
_SPAN_TOKENS = 128  # of one span, unless max_tokens is more
_LENGTHS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
_MULTIPLIERS = frozenset({"n", "logprobs", "top_logprobs", "include", "questions"})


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


def checked_answer_size(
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
    """Return `checked_answer_size` for a batch's line, which has been found valid."""
    lengths = [length for name in _LENGTHS if (length := body.get(name)) is not None]
    # Without one of these, the model's context bounds the answer, and a second parse is saved.
    if _MULTIPLIERS.isdisjoint(body):
        length = next((each for each in lengths if isinstance(each, int)), defaults.max_tokens)
        return min(limit, length * token_bytes(defaults))
    prompt, fields = parse_body(url, body)
    fields.pop("priority", None)
    if "questions" in fields:
        fields["questions"] = with_heads(fields["questions"], taught, prompt)
    return checked_answer_size(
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
