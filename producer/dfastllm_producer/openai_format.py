"""OpenAI's request and response bodies, to and from ours."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from dfastllm.errors import DFastLLMError, ValidationError
from dfastllm.outputs import CompletionOutput, TokenLogprob
from dfastllm.validation import invalid

CHAT_URL, TEXT_URL = "/v1/chat/completions", "/v1/completions"

# These cannot change an answer.
_LABELS = frozenset(
    {"model", "user", "metadata", "store", "service_tier", "safety_identifier", "stream_options"}
    | {"prompt_cache_key", "parallel_tool_calls", "stream"}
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
}


def parse_body(url: Any, body: Any) -> tuple[Any, dict[str, Any]]:
    """Return a body's prompt, unchecked, and the other fields under our names."""
    if url not in (CHAT_URL, TEXT_URL):
        raise invalid("url", url, f"must be {CHAT_URL} or {TEXT_URL}")
    if not isinstance(body, Mapping):
        raise invalid("body", body, "must be an object")
    fields = {n: value for n, value in body.items() if value is not None and n not in _LABELS}
    for name in fields.keys() & _LACKING.keys():
        if fields.pop(name) not in _LACKING[name]:
            raise ValidationError(f"{name} is not supported", field=name)

    prompt_field = "messages" if url == CHAT_URL else "prompt"
    if (prompt := fields.pop(prompt_field, None)) is None:
        raise ValidationError(f"{prompt_field} is required", field=prompt_field)
    if "max_completion_tokens" in fields:
        fields["max_tokens"] = fields.pop("max_completion_tokens")
    if url == CHAT_URL:
        if not isinstance(prompt, list) or not all(isinstance(each, Mapping) for each in prompt):
            raise invalid("messages", prompt, "must be a list of messages")
        prompt = [m | {"role": "system"} if m.get("role") == "developer" else m for m in prompt]
        wanted, num_top = fields.pop("logprobs", False), fields.pop("top_logprobs", 0)
        if wanted or num_top:
            fields["logprobs"] = num_top
    if schema := _schema(fields.pop("response_format", {"type": "text"})):
        fields["json_schema"] = schema
    return prompt, fields


def response_body(
    url: str, response_id: str, model: str, prompt_tokens: int, choices: Sequence[CompletionOutput]
) -> dict[str, Any]:
    """Return a chat completion or a text completion."""
    is_chat = url == CHAT_URL
    return {
        "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{response_id}",
        "object": "chat.completion" if is_chat else "text_completion",
        "created": int(time.time()),
        "model": model,
        "choices": [
            {
                "index": index,
                **(
                    {"message": {"role": "assistant", "content": choice.text, "refusal": None}}
                    if is_chat
                    else {"text": choice.text}
                ),
                "logprobs": logprobs_body(url, choice.logprobs),
                "finish_reason": finish_reason(choice),
            }
            for index, choice in enumerate(choices)
        ],
        "usage": usage_body(prompt_tokens, choices),
    }


def finish_reason(choice: CompletionOutput) -> str:
    """OpenAI has no word for an abort; "length" is the one that says the text is cut."""
    return "stop" if choice.finish_reason == "stop" else "length"


def usage_body(prompt_tokens: int, choices: Sequence[CompletionOutput]) -> dict[str, int]:
    """Return the token counts."""
    completion_tokens = sum(len(choice.token_ids) for choice in choices)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }


def logprobs_body(url: str, entries: Sequence[TokenLogprob] | None) -> dict[str, Any] | None:
    """Return log-probabilities in the shape that the route uses."""
    if entries is None:
        return None
    if url == CHAT_URL:
        content = [_token(e) | {"top_logprobs": [_token(top) for top in e.top]} for e in entries]
        return {"content": content, "refusal": None}
    return {
        "tokens": [entry.token for entry in entries],
        "token_logprobs": [entry.logprob for entry in entries],
        "top_logprobs": [{top.token: top.logprob for top in entry.top} for entry in entries],
    }


def error_body(message: str, kind: str, param: str | None = None) -> dict[str, Any]:
    """Return an error in the shape from which OpenAI's client builds its exceptions."""
    return {"error": {"message": message, "type": kind, "param": param, "code": kind}}


def batch_line(
    custom_id: Any, line_id: str, outcome: dict[str, Any] | DFastLLMError | None
) -> dict[str, Any]:
    """Return a line of a batch's output, for a response body, an error, or None if cancelled."""
    line = {"id": f"batch_req_{line_id}", "custom_id": custom_id, "response": None, "error": None}
    if outcome is None:
        return line | {"error": {"code": "batch_cancelled", "message": "the batch was cancelled"}}
    if isinstance(outcome, ValidationError):
        status, body = 400, error_body(outcome.message, "invalid_request_error", outcome.field)
    elif isinstance(outcome, DFastLLMError):
        status, body = 500, error_body(outcome.message, "internal_error")
    else:
        status, body = 200, outcome
    return line | {
        "response": {"status_code": status, "request_id": f"req_{line_id}", "body": body}
    }


def _token(entry: TokenLogprob) -> dict[str, Any]:
    return {"token": entry.token, "logprob": entry.logprob, "bytes": list(entry.token.encode())}


def _schema(response_format: Any) -> Any:
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema or "{}"
    raise invalid("response_format", response_format, "must be text, json_object or json_schema")
