"""The error tree. An error has the same class on both sides of the queue."""

import builtins
from collections.abc import Mapping, Sequence
from typing import Any

INVALID_GRAMMAR = "invalid_grammar"


class DFastLLMError(Exception):
    """Base of every error that dfastllm raises.

    Attributes:
        message: One line that names the cause and, where there is one, the cure.
        request_id: The request concerned, if any.
    """

    def __init__(self, message: str, *, request_id: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.request_id = request_id


class ValidationError(DFastLLMError):
    """A parameter, prompt or setting cannot be used.

    Attributes:
        field: Its name.
        value: What was given.
        code: "invalid_grammar" if the model cannot follow a schema, a pattern, tools, labels or a
            form, or cannot answer a question, whatever the prompt. Otherwise None.
    """

    def __init__(
        self,
        message: str,
        *,
        field: str | None = None,
        value: Any = None,
        request_id: str | None = None,
        code: str | None = None,
    ) -> None:
        super().__init__(message, request_id=request_id)
        self.field = field
        self.value = value
        self.code = code


class ModelLoadError(DFastLLMError):
    """A checkpoint cannot be loaded; `strategy` is the family it was tried as, if any."""

    def __init__(
        self,
        message: str,
        *,
        model_name: str | None = None,
        strategy: str | None = None,
        request_id: str | None = None,
    ) -> None:
        super().__init__(message, request_id=request_id)
        self.model_name = model_name
        self.strategy = strategy


class ModelNotFoundError(DFastLLMError):
    """The model asked for is not the one being served."""

    def __init__(
        self,
        message: str,
        *,
        requested_model: str | None = None,
        available_models: Sequence[str] = (),
        request_id: str | None = None,
    ) -> None:
        super().__init__(message, request_id=request_id)
        self.requested_model = requested_model
        self.available_models = list(available_models)


class GenerationError(DFastLLMError):
    """A valid request failed while it ran; `cause` describes the underlying fault.

    `tokens` counts the prompt's and the answer's, if it failed only once those had been spent.
    """

    def __init__(
        self,
        message: str,
        *,
        prompt: Any = None,
        cause: str | None = None,
        tokens: Sequence[int] = (0, 0),
        request_id: str | None = None,
    ) -> None:
        super().__init__(message, request_id=request_id)
        self.prompt = prompt
        self.cause = cause
        self.tokens = list(tokens)


class QueueFullError(DFastLLMError):
    """The queue has no room for now; the request was not accepted."""

    def __init__(
        self,
        message: str,
        *,
        queue_size: int | None = None,
        capacity: int | None = None,
        request_id: str | None = None,
    ) -> None:
        super().__init__(message, request_id=request_id)
        self.queue_size = queue_size
        self.capacity = capacity


class TimeoutError(DFastLLMError, builtins.TimeoutError):
    """A wait ran out, or a request expired before it started."""

    def __init__(
        self, message: str, *, timeout_seconds: float | None = None, request_id: str | None = None
    ) -> None:
        super().__init__(message, request_id=request_id)
        self.timeout_seconds = timeout_seconds

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.message,), vars(self)


class NotFoundError(DFastLLMError):
    """An id is unknown, or what it named has expired."""


class BrokerError(DFastLLMError):
    """Redis cannot be reached, or refused a command."""


def describe(error: BaseException) -> str:
    """Return a foreign exception as one line."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__


def error_details(error: DFastLLMError) -> dict[str, Any]:
    """Return the attributes that an error's class adds to `message` and `request_id`."""
    return {k: v for k, v in vars(error).items() if k not in ("message", "request_id")}


def rebuild_error(
    class_name: str, message: str, request_id: str | None, details: Mapping[str, Any]
) -> DFastLLMError:
    """Recreate an error from its parts. An unknown class becomes the base class."""
    classes = {cls.__name__: cls for cls in DFastLLMError.__subclasses__()}
    error = classes.get(class_name, DFastLLMError)(message, request_id=request_id)
    for name in error_details(error).keys() & details.keys():
        setattr(error, name, details[name])
    return error
