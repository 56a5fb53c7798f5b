"""Errors as HTTP callers see them: a status, headers, and nothing of the inside."""

import math
from collections.abc import Mapping
from typing import Any

from dfastllm_producer.openai.errors import PublicError, public_error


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
        self.body: dict[str, Any] = PublicError(status, message, param, code).body()


def retry_after(seconds: float) -> dict[str, str]:
    """Return the header that says when to come back."""
    return {"Retry-After": str(math.ceil(seconds))}


def to_api_error(error: Exception) -> ApiError:
    """Return any error as an answer. One that will pass says when to come back."""
    if isinstance(error, ApiError):
        return error
    status, message, param, code = public_error(error)
    headers = retry_after(1) if status in (429, 503) else None
    return ApiError(status, message, code=code, param=param, headers=headers)
