"""What callers are told of each error: its status, its code and its body."""

from typing import Any, NamedTuple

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


class PublicError(NamedTuple):
    """An error as a caller sees it. It has a `code` only where its status has several."""

    status: int
    message: str
    param: str | None = None
    code: str | None = None

    def body(self) -> dict[str, Any]:
        """Return it in the shape from which OpenAI's client builds its exceptions."""
        code = self.code or _CODE_BY_STATUS[self.status]
        return {"error": {"message": self.message, "type": code, "param": self.param, "code": code}}


def public_error(error: Exception) -> PublicError:
    """Translate a call's error. Only messages that speak of the request itself get through."""
    match error:
        case errors.ValidationError():
            return PublicError(400, error.message, error.field)
        case errors.ModelNotFoundError():
            return PublicError(404, error.message, "model", "model_not_found")
        case errors.QueueFullError():
            return PublicError(429, "the queue is full: try again later")
        case errors.TimeoutError():
            return PublicError(504, "the request timed out before a worker started it")
        case errors.BrokerError() | errors.NotFoundError():
            return PublicError(503, "the queue is unavailable: try again later")
    return PublicError(500, INTERNAL_MESSAGE)


def line_error(error: errors.DFastLLMError) -> PublicError:
    """Translate the error of a batch's line. A job's owner may read every message."""
    if (public := public_error(error)).status == 400:
        return public._replace(code="invalid_request_error")
    return PublicError(500, error.message)


def fault_of(error: Exception) -> dict[str, Any]:
    """Translate an error that ends a whole batch into an entry of its `errors`."""
    match error:
        case errors.ModelNotFoundError():
            public = public_error(error)._replace(param="body.model")
        case errors.NotFoundError():
            public = PublicError(404, "the batch's data was deleted or lost: create it again")
        case _:
            public = PublicError(500, INTERNAL_MESSAGE)
    return batch_fault(public.body()["error"]["code"], public.message, param=public.param)


def batch_fault(
    code: str, message: str, line: int | None = None, param: str | None = None
) -> dict[str, Any]:
    """Return an entry of a batch's `errors`."""
    return {"code": code, "message": message, "param": param, "line": line}
