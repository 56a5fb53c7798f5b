"""From the body of a completion request to a prompt and our parameters."""

from collections.abc import Mapping
from typing import Any

from dfastllm.errors import ValidationError
from dfastllm.params import SamplingParams
from dfastllm.validation import invalid, unknown_field

CHAT_URL, TEXT_URL = "/v1/chat/completions", "/v1/completions"

# These cannot change an answer.
_LABELS = frozenset(
    {"model", "user", "metadata", "store", "service_tier", "safety_identifier", "stream_options"}
    | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "parallel_tool_calls"}
)
# These could, so they are accepted only with the value that does nothing.
_LACKING: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "logit_bias": ({},),
    "echo": (False,),
    "best_of": (1,),
    "modalities": (["text"],),
    "audio": (),
    "prediction": (),
    "reasoning_effort": ("none",),
    "verbosity": (),
    "web_search_options": (),
    "moderation": (),
    "stream": (False,),  # in a batch's line; for a completion, the gateway takes it out first
}
_SETTINGS = frozenset({*SamplingParams.model_fields, "priority"})


def endpoint_of(url: Any, body: Any) -> Any:
    """Return our name for a batch line's URL. Azure writes no /v1, and some tools no URL."""
    if url is None and isinstance(body, Mapping):
        return CHAT_URL if "messages" in body else TEXT_URL
    short = f"/v1/{url.strip('/').removeprefix('v1/')}" if isinstance(url, str) else None
    return short if short in (CHAT_URL, TEXT_URL) else url


def parse_body(url: Any, body: Any) -> tuple[Any, dict[str, Any]]:
    """Return a body's prompt, unchecked, and the other fields under our names."""
    if url not in (CHAT_URL, TEXT_URL):
        raise invalid("url", url, f"must be {CHAT_URL} or {TEXT_URL}")
    if not isinstance(body, Mapping):
        raise invalid("body", body, "must be an object")
    fields = {n: value for n, value in body.items() if value is not None and n not in _LABELS}
    if "best_of" in fields and fields["best_of"] == fields.get("n"):  # nothing is left out
        del fields["best_of"]
    if fields.get("top_p") == 0:  # callers' way to ask for the likeliest token
        fields |= {"top_p": 1, "top_k": 1}
    for name in fields.keys() & _LACKING.keys():
        if fields.pop(name) not in _LACKING[name]:
            raise ValidationError(f"{name} is not supported", field=name)

    prompt_field = "messages" if url == CHAT_URL else "prompt"
    if (prompt := fields.pop(prompt_field, None)) is None:
        raise ValidationError(f"{prompt_field} is required", field=prompt_field)
    if "max_completion_tokens" in fields:
        fields["max_tokens"] = fields.pop("max_completion_tokens")
    if url == CHAT_URL:
        if not _holds_messages(prompt) or not all(isinstance(each, Mapping) for each in prompt):
            raise invalid("messages", prompt, "must be a list of one or more messages")
        wanted, num_top = fields.pop("logprobs", False), fields.pop("top_logprobs", 0)
        if wanted not in (True, False):
            raise invalid("logprobs", wanted, "must be true or false; top_logprobs is the count")
        if wanted or num_top:
            fields["logprobs"] = num_top
    elif _holds_messages(prompt) or (
        isinstance(prompt, list) and any(map(_holds_messages, prompt))
    ):
        raise invalid("prompt", prompt, f"must be text or token ids; messages go to {CHAT_URL}")
    if schema := schema_of(fields.pop("response_format", {"type": "text"})):
        if "json_schema" in fields:
            message = "give only one of response_format and json_schema"
            raise ValidationError(message, field="response_format")
        fields["json_schema"] = schema
    for name in fields.keys() - _SETTINGS:
        raise unknown_field(name, {*_SETTINGS, "max_completion_tokens", "response_format"})
    return prompt, fields


def _holds_messages(prompt: Any) -> bool:
    return isinstance(prompt, list) and any(isinstance(each, Mapping) for each in prompt)


def schema_of(response_format: Any) -> Any:
    """Return the JSON schema that a `response_format` asks for, if any."""
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema or "{}"
    rule = "must have the type text or json_object, or json_schema with a json_schema.schema"
    raise invalid("response_format", response_format, rule)
