"""What all request bodies share, and those that ask for no generation."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

import pydantic
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    field_validator,
    model_validator,
)

from dfastllm.api.scores import DEFAULT_SAMPLES
from dfastllm.api.validation import DEFAULT_PRIORITY, from_pydantic
from dfastllm.errors import ValidationError

M = TypeVar("M", bound="Body")

CHAT_URL, TEXT_URL, RESPONSES_URL = "/v1/chat/completions", "/v1/completions", "/v1/responses"
SCORE_URL, DECISIONS_URL, SYSTEMONE_URL = "/v1/score", "/v1/decisions", "/v1/systemone"
DAY_SECONDS = 86400
KEEP_SECONDS = 30 * DAY_SECONDS
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": DAY_SECONDS}
_MetadataKey = Annotated[str, Field(max_length=64)]
_MetadataValue = Annotated[str, Field(max_length=512)]
_MOST_FIELDS = 256


def _few_fields(given: Any) -> Any:
    """Pydantic reports every fault, at a kilobyte each. For the same reason lists `fail_fast`."""
    if isinstance(given, Mapping) and len(given) > _MOST_FIELDS:
        raise ValidationError(f"an object has {len(given)} fields, and the limit is {_MOST_FIELDS}")
    return given


Metadata: TypeAlias = Annotated[
    dict[_MetadataKey, _MetadataValue], Field(max_length=16), BeforeValidator(_few_fields)
]


class Body(BaseModel):
    """A request's body, or an object inside one. In either, null means not given."""

    # Built on first use: most commands read no such body.
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        return {name: value for name, value in _few_fields(given).items() if value is not None}


ModelName: TypeAlias = Annotated[
    str, Field(min_length=1, max_length=4096, description="A name from /v1/models, or a queue's.")
]
Priority: TypeAlias = Annotated[int, Field(ge=0, le=9, description="0 is the most urgent.")]


class StreamOptions(Body):
    """What a stream holds besides its text."""

    include_usage: bool | None = None
    """End with a chunk that has the token counts, and no choices."""
    continuous_usage_stats: bool | None = None
    """Also give the counts so far in every chunk."""
    include_obfuscation: Literal[False] | None = None
    """Chunks are never padded."""


class CompletionOptions(Body):
    """The fields of a completion that the gateway itself acts on."""

    model_config = ConfigDict(extra="ignore", strict=True)

    model: ModelName
    stream: bool = False
    """Answer with server-sent events."""
    stream_options: StreamOptions | None = None
    priority: Priority = DEFAULT_PRIORITY

    @property
    def given_priority(self) -> int | None:
        """The priority, unless it is left to the default for the caller's key."""
        return self.priority if "priority" in self.model_fields_set else None


class ScoreRequest(Body):
    """A prompt, and texts that could follow it."""

    model_config = ConfigDict(strict=True)

    model: ModelName
    prompt: Any = None
    """Text or token ids."""
    messages: Annotated[list[dict[str, Any]], Field(fail_fast=True)] | None = None
    """A conversation, in place of prompt."""
    continuations: list[Any] = Field(min_length=1, max_length=1024)
    """Each is text or token ids."""
    samples: int = DEFAULT_SAMPLES
    """Random maskings that a masked model averages."""
    seed: int = 0
    """Decides those maskings."""
    block_length: int | None = None
    """For a block-causal checkpoint that does not record its own."""
    cache_salt: str | None = None
    """Only calls with the same salt and API key reuse each other's prefixes."""
    priority: Priority = DEFAULT_PRIORITY


class Expiry(Body):
    """How long a file is kept."""

    anchor: Literal["created_at"]
    seconds: int = Field(ge=3600, le=KEEP_SECONDS)


class NewFile(Body):
    """The fields that come with an uploaded file."""

    purpose: Literal["batch"]
    expires_after: Expiry = Expiry(anchor="created_at", seconds=KEEP_SECONDS)


class NewBatch(Body):
    """A batch to create."""

    input_file_id: str = Field(max_length=200)
    """A file that was uploaded with the purpose batch."""
    endpoint: Literal["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/decisions"]
    completion_window: str = Field(max_length=10)
    """After this long, such as 24h or 90m, unfinished requests expire. At most 30d."""
    metadata: Metadata | None = None
    output_expires_after: Expiry = Expiry(anchor="created_at", seconds=KEEP_SECONDS)

    @property
    def window_seconds(self) -> int:
        """`completion_window`, as a number."""
        return _seconds(self.completion_window)

    @field_validator("completion_window")
    @classmethod
    def _check_window(cls, window: str) -> str:
        if not 0 < _seconds(window) <= KEEP_SECONDS:
            raise ValueError("must be a time from 1s to 30d, such as 24h")
        return window


class Only:
    """Marks a field that we lack. It is accepted only with a value that does nothing."""

    def __init__(self, *harmless: Any, advice: str = "") -> None:
        self._harmless, self._advice = harmless, advice and f": {advice}"

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> Any:
        return AfterValidator(self._check).__get_pydantic_core_schema__(source, handler)

    def __get_pydantic_json_schema__(self, *_: Any) -> dict[str, Any]:
        return {"enum": [*self._harmless, None], "description": f"Not supported{self._advice}."}

    def _check(self, value: Any, info: pydantic.ValidationInfo) -> None:
        if value not in self._harmless:
            message = f"{info.field_name} is not supported{self._advice}"
            raise ValidationError(message, field=info.field_name)


def checked(model: type[M], fields: Mapping[str, Any]) -> M:
    """Return fields as a model, or raise their first fault."""
    try:
        return model.model_validate(fields)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        if len(fault["loc"]) > 1:
            raise fault_at(fault["loc"], fault["msg"]) from None
        raise from_pydantic(error, model.model_fields) from None


def fault_at(path: Sequence[str | int], complaint: str) -> ValidationError:
    """Return the error for pydantic's complaint about a nested field."""
    field = ".".join(map(str, path))[:200]
    return ValidationError(f"{field}: {complaint[:1].lower()}{complaint[1:]}", field=field)


def _seconds(window: str) -> int:
    count = window[:-1]
    return int(count) * _UNIT_SECONDS.get(window[-1], 0) if count.isdecimal() else 0
