"""Bodies in and out. What comes in is bounded in size and in silence."""

import asyncio
import json
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from typing import Any, TypeVar

import zstandard
from starlette.requests import Request
from starlette.responses import JSONResponse

from dfastllm.errors import ValidationError
from dfastllm.settings import GatewaySettings
from dfastllm_producer.gateway.encoding import encode
from dfastllm_producer.gateway.errors import ApiError
from dfastllm_producer.openai.answers import list_body

_ZSTD_WINDOW_BYTES = 2**23  # the most that HTTP allows
_LARGE_BODY_BYTES = 2**16
# One, since more would parse no faster, and each would compete with the event loop.
_parser = ThreadPoolExecutor(1, thread_name_prefix="parser")

T = TypeVar("T")


class Json(JSONResponse):
    """A JSON answer."""

    def render(self, content: Any) -> bytes:
        """Encode it."""
        return encode(content).encode()


def event_text(content: dict[str, Any], encoder: Callable[[Any], str] = encode) -> str:
    """Return a server-sent event. One that has a type is named by it."""
    name = f"event: {content['type']}\n" if "type" in content else ""
    return f"{name}data: {encoder(content)}\n\n"


async def page(items: AsyncGenerator[dict[str, Any]], limit: int) -> Json:
    """Return the first `limit` items as a list that says whether there are more."""
    shown: list[dict[str, Any]] = []
    async with aclosing(items):
        async for item in items:
            if len(shown) == limit:
                return Json(list_body(shown, has_more=True))
            shown.append(item)
    return Json(list_body(shown))


def too_large(what: str, limit: int) -> ApiError:
    """Return the error for a body or a file that is over its limit."""
    return ApiError(413, f"the {what} is larger than the limit of {limit:,} bytes")


async def pieces(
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
    body = pieces(request, limit, too_large("body", limit), settings.request_timeout)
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
