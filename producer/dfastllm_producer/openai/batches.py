"""The Batch API's objects: a file, a batch, and a line of its output."""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, get_args

from dfastllm.errors import DFastLLMError
from dfastllm_producer.openai.errors import BATCH_CANCELLED, line_error

BatchEnding: TypeAlias = Literal["completed", "failed", "expired", "cancelled"]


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
    duplicates: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0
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
            "input_tokens_details": {"cached_tokens": self.cached_tokens},
            "output_tokens": self.output_tokens,
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
            "total_tokens": self.input_tokens + self.output_tokens,
        }
        endings = get_args(BatchEnding)
        counts = ["total", "completed", "failed", *["duplicates"] * bool(self.duplicates)]
        return {
            "object": "batch",
            **{name: getattr(self, name) for name in names},
            **{f"{each}_at": self.ended_at if each == self.ending else None for each in endings},
            "request_counts": {n: getattr(self, n) for n in counts},
            "errors": {"object": "list", "data": self.faults} if self.faults else None,
            "usage": usage if self.ending and self.finalizing_at else None,
        }


def batch_line(
    custom_id: Any, line_id: str, outcome: dict[str, Any] | DFastLLMError | None
) -> dict[str, Any]:
    """Return a line of a batch's output, for a response body, an error, or None if cancelled."""
    line = {"id": f"batch_req_{line_id}", "custom_id": custom_id, "response": None, "error": None}
    if outcome is None:
        return line | {"error": BATCH_CANCELLED}
    if isinstance(outcome, DFastLLMError):
        error = line_error(outcome)
        status, body = error.status, error.body()
    else:
        status, body = 200, outcome
    return line | {
        "response": {"status_code": status, "request_id": f"req_{line_id}", "body": body}
    }
