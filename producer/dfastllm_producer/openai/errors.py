"""What callers are told of each error: its status, its code and its body."""

import math
from collections.abc import Mapping
from typing import Any

from dfastllm import errors

INTERNAL_MESSAGE = "the server failed to answer; its log has the cause"
BATCH_CANCELLED = {"code": "batch_cancelled", "message": "the batch was cancelled"}
BATCH_EXPIRED = {"code": "batch_expired", "message": "the completion window ended first"}
BATCH_OVER_QUOTA: dict[str, Any] = {
    "code": "storage_quota_exceeded",
    "message": "the batch was stopped, since its results filled the API key's storage quota: "
    "download and delete its files, and send the requests in its error file again",
}
_CODE_BY_STATUS = {
    400: "validation_error",
    401: "unauthorized",
    404: "not_found",
    405: "method_not_allowed",
    408: "timeout",
    413: "request_too_large",
    429: "rate_limit_exceeded",
    431: "request_too_large",
    500: "internal_error",
    503: "service_unavailable",
    504: "timeout",
}


class ApiError(Exception):
    """An error as a caller sees it. It is given a `code` only where its status has several."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        code: str | None = None,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.message, self.param, self.headers = status, message, param, headers
        self.code = code or _CODE_BY_STATUS[status]

    @property
    def body(self) -> dict[str, Any]:
        """The shape from which OpenAI's client builds its exceptions."""
        fields = {"message": self.message, "type": self.code, "param": self.param}
        return {"error": fields | {"code": self.code}}


def retry_after(seconds: float) -> dict[str, str]:
    """Return the header that says when to come back."""
    return {"Retry-After": str(math.ceil(seconds))}


def public_error(error: Exception) -> ApiError:
    """Translate a call's error. Only messages that speak of the request itself get through."""
    match error:
        case ApiError():
            return error
        case errors.ValidationError():
            return ApiError(400, error.message, param=error.field)
        case errors.ModelNotFoundError():
            return ApiError(404, error.message, param="model", code="model_not_found")
        case errors.QueueFullError():
            return ApiError(429, "the queue is full: try again later", headers=retry_after(1))
        case errors.TimeoutError():
            return ApiError(504, "the request timed out before a worker started it")
        case errors.BrokerError() | errors.NotFoundError():
            message = "the queue is unavailable: try again later"
            return ApiError(503, message, headers=retry_after(1))
    return ApiError(500, INTERNAL_MESSAGE)


def line_error(error: errors.DFastLLMError) -> ApiError:
    """Translate the error of a batch's line. A job's owner may read every message."""
    if isinstance(error, errors.ValidationError):
        return ApiError(400, error.message, param=error.field, code="invalid_request_error")
    return ApiError(500, error.message)


def fault_of(error: Exception) -> dict[str, Any]:
    """Translate an error that ends a whole batch into an entry of its `errors`."""
    match error:
        case errors.ModelNotFoundError():
            return batch_fault("model_not_found", error.message, param="body.model")
        case errors.NotFoundError():
            return batch_fault("not_found", "the batch's data was deleted or lost: create it again")
    return batch_fault("internal_error", INTERNAL_MESSAGE)


def batch_fault(
    code: str, message: str, line: int | None = None, param: str | None = None
) -> dict[str, Any]:
    """Return an entry of a batch's `errors`."""
    return {"code": code, "message": message, "param": param, "line": line}
