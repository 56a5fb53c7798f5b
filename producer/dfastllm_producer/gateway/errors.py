"""Errors as HTTP callers see them: a status, headers, and nothing of the inside."""

import math
from collections.abc import Mapping
from typing import Any

from dfastllm import errors
from dfastllm_producer.openai.errors import CODE_BY_STATUS, INTERNAL_MESSAGE, error_body


class ApiError(Exception):
    """An error whose message is meant for the caller."""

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
        self.status = status
        self.headers = headers
        self.body: dict[str, Any] = error_body(message, code or CODE_BY_STATUS[status], param)


def retry_after(seconds: float) -> dict[str, str]:
    """Return the header that says when to come back."""
    return {"Retry-After": str(math.ceil(seconds))}


def to_api_error(error: Exception) -> ApiError:
    """Translate any error. Only messages that speak of the request itself get through."""
    match error:
        case ApiError():
            return error
        case errors.ValidationError():
            return ApiError(400, error.message, param=error.field)
        case errors.ModelNotFoundError():
            return ApiError(404, error.message, code="model_not_found", param="model")
        case errors.QueueFullError():
            return ApiError(429, "the queue is full: try again later", headers=retry_after(1))
        case errors.TimeoutError():
            return ApiError(504, "the request timed out before a worker started it")
        case errors.BrokerError() | errors.NotFoundError():
            message = "the queue is unavailable: try again later"
            return ApiError(503, message, headers=retry_after(1))
    return ApiError(500, INTERNAL_MESSAGE)
