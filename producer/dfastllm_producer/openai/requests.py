"""From a URL and a body to a prompt and our parameters."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from dfastllm.api.params import SamplingParams
from dfastllm.api.prompts import clean_prompt
from dfastllm.api.questions import Question, bad_question
from dfastllm.api.validation import invalid
from dfastllm.errors import ValidationError
from dfastllm_producer.openai.chat_schemas import ChatBody, RequestBody, TextBody
from dfastllm_producer.openai.decisions import DecisionBody
from dfastllm_producer.openai.responses import ResponsesBody
from dfastllm_producer.openai.schemas import (
    CHAT_URL,
    DECISIONS_URL,
    RESPONSES_URL,
    TEXT_URL,
    checked,
)

BODIES: dict[str, type[RequestBody]] = {
    CHAT_URL: ChatBody,
    TEXT_URL: TextBody,
    RESPONSES_URL: ResponsesBody,
    DECISIONS_URL: DecisionBody,
}
_NO_OPS_WITHOUT_TOOLS: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (True, False),
}


def endpoint_of(url: Any, body: Any) -> Any:
    """Return our name for a batch line's URL. Azure writes no /v1, and some tools no URL."""
    if url is None and isinstance(body, Mapping):
        if isinstance(body.get("questions"), list):  # our own parameter is a mapping
            return DECISIONS_URL
        return CHAT_URL if "messages" in body else RESPONSES_URL if "input" in body else TEXT_URL
    short = f"/v1/{url.strip('/').removeprefix('v1/')}" if isinstance(url, str) else None
    return short if short in BODIES else url


def read_body(url: Any, body: Any) -> RequestBody:
    """Return a body as the model that its URL takes."""
    if not isinstance(url, str) or url not in BODIES:
        raise invalid(
            "url", url, f"must be {CHAT_URL}, {TEXT_URL}, {RESPONSES_URL} or {DECISIONS_URL}"
        )
    if not isinstance(body, Mapping):
        raise invalid("body", body, "must be an object")
    return checked(BODIES[url], body)


def parse_body(url: Any, body: Any, *, job_has_tools: bool = False) -> tuple[Any, dict[str, Any]]:
    """Return a batch line's prompt, unchecked, and the other fields under our names."""
    asked = read_body(url, body)
    prompt, fields = asked.as_prompt(), asked.settings()
    is_echoed = isinstance(asked, TextBody) and asked.echo
    if is_echoed and ("logprobs" in fields or not isinstance(prompt, str)):
        message = "in a batch, echo needs a prompt that is text, and no logprobs"
        raise ValidationError(f"{message}: send this one to {TEXT_URL}", field="echo")
    return prompt, without_no_ops(fields, job_has_tools=job_has_tools)


def without_no_ops(fields: dict[str, Any], *, job_has_tools: bool = False) -> dict[str, Any]:
    """Drop what does nothing, as 0.1 did: its workers, uploads and Idempotency-Keys expect that."""
    no_ops = {} if job_has_tools or fields.get("tools") else _NO_OPS_WITHOUT_TOOLS
    no_ops = no_ops | {"logit_bias": ({},)}
    return {n: value for n, value in fields.items() if value not in no_ops.get(n, ())}


def answer_shape(url: Any, body: Any, defaults: SamplingParams) -> list[Any]:
    """Return what a batch line's answer needs of it: the URL, and then anything that it repeats."""
    url = endpoint_of(url, body)
    is_echoed = url == TEXT_URL and isinstance(body, Mapping) and body.get("echo")
    if is_echoed or url in (RESPONSES_URL, DECISIONS_URL):
        with suppress(ValidationError):  # then the line is rejected, and has no answer
            asked = read_body(url, body)
            if not isinstance(asked, TextBody):
                return [url, asked.repeated()]
            space = {"adds_space": True} if adds_space(dict(defaults) | asked.settings()) else {}
            return [url, {"prompt": asked.prompt, **space} if asked.echo else {}]
    return [url]


def with_heads(
    asked: Mapping[str, Question], taught: Mapping[str, Question], prompt: Any
) -> dict[str, Question]:
    """Return the questions, with one that was taught beforehand in place of each of its name."""
    names = [name for name in asked if name in taught]
    if names and not _is_bare(clean_prompt(prompt)):  # `sure` would promise what was not measured
        reason = "it was taught on texts by themselves: give one text or one user message"
        raise bad_question(names[0], reason)
    for name in names:
        question, known = asked[name], taught[name]
        wanted = _parts(known)
        parts = _parts(question)
        if question.type == "choice" and not question.labels:  # as they were left to the examples
            del parts["labels"], parts["descriptions"]
        for what, given in parts.items():
            if given != wanted[what]:
                reason = f"the taught question of that name has the {what} {wanted[what]!r:.2000}"
                reason += ", in that order" * (what == "labels")
                raise bad_question(name, f"{reason}: ask it so, or use another name")
        if question.head and question.key != known.key:
            raise bad_question(name, "the taught question of that name has another head")
    return {name: taught.get(name, question) for name, question in asked.items()}


def _parts(question: Question) -> dict[str, Any]:
    """Labels count as text, since neither decision route can spell one as a number."""
    apart = {"head", "evaluation", "choices", "levels", "descriptions"}
    return question.model_dump(exclude=apart) | {
        "labels": question.labels,
        "descriptions": [each or None for each in question.label_descriptions],
    }


def _is_bare(prompt: Any) -> bool:
    match prompt:
        case str() | [{"role": "user"}]:
            return True
    return False


def adds_space(fields: Mapping[str, Any]) -> bool:
    """Return whether the engine may add a space behind the prompt, which a choice's text lacks."""
    return fields.get("one_of") is not None or fields.get("form") is not None
