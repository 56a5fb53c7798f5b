"""Every shape of OpenAI's API, to and from ours: requests, answers, errors, files and batches."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, get_args

from dfastllm.errors import DFastLLMError, ValidationError
from dfastllm.outputs import CompletionOutput, TokenLogprob
from dfastllm.params import SamplingParams
from dfastllm.validation import invalid, unknown_field

CHAT_URL, TEXT_URL = "/v1/chat/completions", "/v1/completions"
BATCH_CANCELLED = {"code": "batch_cancelled", "message": "the batch was cancelled"}
BATCH_EXPIRED = {"code": "batch_expired", "message": "the completion window ended first"}

BatchEnding: TypeAlias = Literal["completed", "failed", "expired", "cancelled"]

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
        if not _holds_messages(prompt) or not all(isinstance(each, Mapping) for each in prompt):
            raise invalid("messages", prompt, "must be a list of one or more messages")
        prompt = [m | {"role": "system"} if m.get("role") == "developer" else m for m in prompt]
        wanted, num_top = fields.pop("logprobs", False), fields.pop("top_logprobs", 0)
        if wanted not in (True, False):
            raise invalid("logprobs", wanted, "must be true or false; top_logprobs is the count")
        if wanted or num_top:
            fields["logprobs"] = num_top
    elif _holds_messages(prompt) or (
        isinstance(prompt, list) and any(map(_holds_messages, prompt))
    ):
        raise invalid("prompt", prompt, f"must be text or token ids; messages go to {CHAT_URL}")
    if schema := _schema(fields.pop("response_format", {"type": "text"})):
        if "json_schema" in fields:
            message = "give only one of response_format and json_schema"
            raise ValidationError(message, field="response_format")
        fields["json_schema"] = schema
    for name in fields.keys() - _SETTINGS:
        raise unknown_field(name, {*_SETTINGS, "max_completion_tokens", "response_format"})
    return prompt, fields


def response_body(
    url: str,
    response_id: str,
    model: str,
    prompt_tokens: int,
    choices: Sequence[CompletionOutput],
    created: int | None = None,
) -> dict[str, Any]:
    """Return a chat completion or a text completion."""
    is_chat = url == CHAT_URL
    return {
        **_head(url, response_id, model, created),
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


def chunk_body(
    url: str,
    response_id: str,
    model: str,
    created: int,
    choices: Sequence[dict[str, Any]],
    **usage: dict[str, int] | None,
) -> dict[str, Any]:
    """Return one chunk of a stream. It has a `usage` field only if that is given."""
    head = _head(url, response_id, model, created, is_chunk=True)
    return {**head, "choices": choices, **usage}


def opening_choice(index: int) -> dict[str, Any]:
    """Return the part of a chunk that opens a chat's choice."""
    return chunk_choice(CHAT_URL, index, "") | {"delta": {"role": "assistant", "content": ""}}


def chunk_choice(
    url: str, index: int, text: str, ended: CompletionOutput | None = None
) -> dict[str, Any]:
    """Return a choice's part of a chunk. Its last part is given the choice as it `ended`."""
    return {
        "index": index,
        **({"delta": {"content": text}} if url == CHAT_URL else {"text": text}),
        "logprobs": logprobs_body(url, ended.logprobs) if ended else None,
        "finish_reason": finish_reason(ended) if ended else None,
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
        return line | {"error": BATCH_CANCELLED}
    if isinstance(outcome, ValidationError):
        status, body = 400, error_body(outcome.message, "invalid_request_error", outcome.field)
    elif isinstance(outcome, DFastLLMError):
        status, body = 500, error_body(outcome.message, "internal_error")
    else:
        status, body = 200, outcome
    return line | {
        "response": {"status_code": status, "request_id": f"req_{line_id}", "body": body}
    }


def batch_fault(
    code: str, message: str, line: int | None = None, param: str | None = None
) -> dict[str, Any]:
    """Return an entry of a batch's `errors`."""
    return {"code": code, "message": message, "param": param, "line": line}


def model_body(name: str, created: int, workers: int) -> dict[str, Any]:
    """Return a model. `workers` is our addition."""
    body = {"id": name, "object": "model", "created": created, "owned_by": "dfastllm"}
    return body | {"workers": workers}


def list_body(items: Sequence[dict[str, Any]], *, has_more: bool = False) -> dict[str, Any]:
    """Return a page of models, files or batches."""
    first_id, last_id = (items[0]["id"], items[-1]["id"]) if items else (None, None)
    ends = {"first_id": first_id, "last_id": last_id, "has_more": has_more}
    return {"object": "list", "data": items, **ends}


@dataclass(frozen=True, kw_only=True)
class FileObject:
    """What callers see of a file. `size` is in bytes."""

    id: str
    filename: str
    purpose: str
    size: int
    created_at: int
    expires_at: int

    def body(self) -> dict[str, Any]:
        """Return the file object."""
        names = ("id", "filename", "purpose", "created_at", "expires_at")
        plain = {name: getattr(self, name) for name in names}
        return {"object": "file", **plain, "bytes": self.size, "status": "processed"}

    def deleted_body(self) -> dict[str, Any]:
        """Return the answer to its deletion."""
        return {"object": "file", "id": self.id, "deleted": True}


@dataclass(frozen=True, kw_only=True)
class BatchObject:
    """What callers see of a batch. Its status follows from its times, which are Unix seconds."""

    id: str
    endpoint: str
    input_file_id: str
    completion_window: str
    metadata: dict[str, str] | None
    created_at: int
    expires_at: int
    model: str | None = None
    in_progress_at: int | None = None
    cancelling_at: int | None = None
    finalizing_at: int | None = None
    output_file_id: str | None = None
    error_file_id: str | None = None
    ending: BatchEnding | None = None
    ended_at: int | None = None
    total: int = 0
    completed: int = 0
    failed: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    faults: list[dict[str, Any]] | None = None

    @property
    def status(self) -> str:
        """OpenAI's word for where it is."""
        if self.ending:
            return self.ending
        if self.cancelling_at:
            return "cancelling"
        if self.finalizing_at:
            return "finalizing"
        return "in_progress" if self.in_progress_at else "validating"

    def body(self) -> dict[str, Any]:
        """Return the batch object."""
        names = (
            *("id", "endpoint", "model", "status", "completion_window", "metadata"),
            *("input_file_id", "output_file_id", "error_file_id"),
            *("created_at", "expires_at", "in_progress_at", "cancelling_at", "finalizing_at"),
        )
        usage = {
            "input_tokens": self.input_tokens,
            "input_tokens_details": {"cached_tokens": 0},
            "output_tokens": self.output_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": self.input_tokens + self.output_tokens,
        }
        endings = get_args(BatchEnding)
        return {
            "object": "batch",
            **{name: getattr(self, name) for name in names},
            **{f"{each}_at": self.ended_at if each == self.ending else None for each in endings},
            "request_counts": {n: getattr(self, n) for n in ("total", "completed", "failed")},
            "errors": {"object": "list", "data": self.faults} if self.faults else None,
            "usage": None if self.ending in (None, "failed") else usage,
        }


def _head(
    url: str, response_id: str, model: str, created: int | None, *, is_chunk: bool = False
) -> dict[str, Any]:
    is_chat = url == CHAT_URL
    chat_object = "chat.completion.chunk" if is_chunk else "chat.completion"
    return {
        "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{response_id}",
        "object": chat_object if is_chat else "text_completion",
        "created": int(time.time()) if created is None else created,
        "model": model,
    }


def _holds_messages(prompt: Any) -> bool:
    return isinstance(prompt, list) and any(isinstance(each, Mapping) for each in prompt)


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
    rule = "must have the type text or json_object, or json_schema with a json_schema.schema"
    raise invalid("response_format", response_format, rule)
