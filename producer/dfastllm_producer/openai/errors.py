"""The bodies and codes of errors."""

from typing import Any

INTERNAL_MESSAGE = "the server failed to answer; its log has the cause"
CODE_BY_STATUS = {
    400: "validation_error",
    401: "unauthorized",
    404: "not_found",
    405: "method_not_allowed",
    413: "request_too_large",
    429: "rate_limit_exceeded",
    500: "internal_error",
    503: "service_unavailable",
    504: "timeout",
}
BATCH_CANCELLED = {"code": "batch_cancelled", "message": "the batch was cancelled"}
BATCH_EXPIRED = {"code": "batch_expired", "message": "the completion window ended first"}


def error_body(message: str, kind: str, param: str | None = None) -> dict[str, Any]:
    """Return an error in the shape from which OpenAI's client builds its exceptions."""
    return {"error": {"message": message, "type": kind, "param": param, "code": kind}}


def batch_fault(
    code: str, message: str, line: int | None = None, param: str | None = None
) -> dict[str, Any]:
    """Return an entry of a batch's `errors`."""
    return {"code": code, "message": message, "param": param, "line": line}
