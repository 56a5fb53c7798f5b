"""Reading a call's body, as JSON or as a form with a file. It is bounded in size and in silence."""

import asyncio
import json
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import zstandard
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import Request

from dfastllm.errors import ValidationError
from dfastllm.settings import GatewaySettings
from dfastllm_producer.openai.errors import ApiError

_ZSTD_WINDOW_BYTES = 2**23  # the most that HTTP allows
_LARGE_BODY_BYTES = 2**16
# One, since more would parse no faster, and each would compete with the event loop.
_parser = ThreadPoolExecutor(1, thread_name_prefix="parser")

T = TypeVar("T")

# For all of a form that is not its file.
MAX_OVERHEAD_BYTES = 2**16


def too_large(what: str, limit: int) -> ApiError:
    """Return the error for a body or a file that is over its limit."""
    return ApiError(413, f"the {what} is larger than the limit of {limit:,} bytes")


async def read_pieces(
    request: Request, limit: int, refusal: ApiError, silence_seconds: float
) -> AsyncGenerator[bytes]:
    """Yield a body as it arrives. One that is declared over `limit` is refused unread."""
    if int(request.headers.get("content-length", 0)) > limit:
        raise refusal
    stream, size = request.stream(), 0
    while True:
        try:
            async with asyncio.timeout(silence_seconds):
                piece = await anext(stream, None)
        except TimeoutError:
            message = f"no more of the body arrived within {silence_seconds:g} s"
            raise ApiError(504, message, headers={"Connection": "close"}) from None
        if piece is None:
            return
        if (size := size + len(piece)) > limit:
            raise refusal
        yield piece


async def read_object(
    request: Request, settings: GatewaySettings, parse: Callable[[dict[str, Any]], T]
) -> T:
    """Return what `parse` makes of a body that is a JSON object. A large one goes to a thread."""
    limit = settings.max_body_bytes
    body = read_pieces(request, limit, too_large("body", limit), settings.request_timeout)
    data = b"".join([piece async for piece in body])
    if request.headers.get("content-encoding", "").lower() == "zstd":
        data = _decompressed(data, limit)
    if len(data) <= _LARGE_BODY_BYTES:
        return parse(_as_object(data))
    loop = asyncio.get_running_loop()
    return await loop.run_in_executor(_parser, lambda: parse(_as_object(data)))


def _as_object(data: bytes) -> dict[str, Any]:
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError) as error:
        cause = f" ({error})" if isinstance(error, json.JSONDecodeError) else ""
        raise ValidationError(f"the body is not JSON{cause}") from None
    if not isinstance(fields, dict):
        raise ValidationError("the body must be a JSON object")
    return fields


def _decompressed(data: bytes, limit: int) -> bytes:
    """TypeSafe's client compresses any body from 1 KiB on."""
    decompressor = zstandard.ZstdDecompressor(max_window_size=_ZSTD_WINDOW_BYTES)
    try:
        data = decompressor.stream_reader(data, read_across_frames=True).read(limit + 1)
    except zstandard.ZstdError as error:
        raise ValidationError(f"the body cannot be decompressed ({error})") from None
    if len(data) > limit:
        raise too_large("decompressed body", limit)
    return data


class MultipartForm:
    """Splits a body into its small fields, which it keeps, and its file, which it hands on.

    Attributes:
        filename: None until the part named `file` has begun.
    """

    def __init__(self, content_type: str | None) -> None:
        media_type, options = parse_options_header(content_type)
        if media_type != b"multipart/form-data" or not options.get(b"boundary"):
            raise ValidationError("the body must be multipart/form-data, with a file and a purpose")
        self.filename: str | None = None
        self._values: dict[str, bytearray] = {}
        self._file_data = bytearray()
        self._target = self._file_data
        self._header = bytearray()
        self._disposition = b""
        self._overhead = 0
        self._has_ended = False
        try:
            self._parser = MultipartParser(
                options[b"boundary"],
                {
                    "on_header_field": self._on_header_name,
                    "on_header_value": self._on_header_value,
                    "on_header_end": self._header.clear,
                    "on_headers_finished": self._begin_part,
                    "on_part_data": lambda data, start, end: self._target.extend(data[start:end]),
                    "on_end": self._on_end,
                },
            )
        except FormParserError:
            raise _malformed() from None

    def feed(self, piece: bytes) -> bytes:
        """Take the next piece of the body, and return what it holds of the file."""
        try:
            self._parser.write(piece)
        except FormParserError:
            raise _malformed() from None
        data = bytes(self._file_data)
        self._file_data.clear()
        self._overhead += len(piece) - len(data)
        if self._overhead > MAX_OVERHEAD_BYTES:
            raise ValidationError("the form is too large: send the file as the part named file")
        return data

    def fields(self) -> dict[str, Any]:
        """Return the other fields of a whole form, with `a[b]` nested under `a`."""
        if not self._has_ended:
            raise _malformed()
        fields: dict[str, Any] = {}
        for name, value in self._values.items():
            outer, _, inner = name.removesuffix("]").partition("[")
            text = value.decode(errors="replace")
            if inner and isinstance(fields.setdefault(outer, {}), dict):
                fields[outer][inner] = text
            else:
                fields[name] = text
        return fields

    def _on_header_name(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]

    def _on_header_value(self, data: bytes, start: int, end: int) -> None:
        if self._header.lower() == b"content-disposition":
            self._disposition += data[start:end]

    def _begin_part(self) -> None:
        _, options = parse_options_header(self._disposition)
        self._disposition = b""
        name = options.get(b"name", b"").decode(errors="replace")
        if name != "file":
            self._target = self._values[name] = bytearray()
        elif self.filename is None:
            self.filename = options.get(b"filename", b"").decode(errors="replace")[:255] or "upload"
            self._target = self._file_data
        else:
            raise ValidationError("the form has two files: upload one at a time", field="file")

    def _on_end(self) -> None:
        self._has_ended = True


def _malformed() -> ValidationError:
    return ValidationError("the multipart body is malformed or cut short")
