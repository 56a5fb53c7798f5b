"""The shapes of OpenAI's API that only the gateway sends: chunks, lists, files and batches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, get_args

from dfastllm.outputs import CompletionOutput
from dfastllm_producer.openai_format import CHAT_URL, finish_reason, logprobs_body, response_head

BATCH_EXPIRED = {"code": "batch_expired", "message": "the completion window ended first"}

BatchEnding: TypeAlias = Literal["completed", "failed", "expired", "cancelled"]


def chunk_body(
    url: str,
    response_id: str,
    model: str,
    created: int,
    choices: Sequence[dict[str, Any]],
    **usage: dict[str, int] | None,
) -> dict[str, Any]:
    """Return one chunk of a stream. It has a `usage` field only if that is given."""
    head = response_head(url, response_id, model, created, is_chunk=True)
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
