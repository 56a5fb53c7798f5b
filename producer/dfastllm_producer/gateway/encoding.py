"""JSON for answers of any size. A large one is encoded on a thread, a block at a time."""

import asyncio
import json
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from starlette.responses import JSONResponse

LARGE_BYTES = 2**14  # in Redis; with logprobs, that much takes a few milliseconds
_BLOCK_BYTES = 2**17
_ITEMS_AT_ONCE, _FEW_ITEMS = 64, 4

# ASCII, because some readers of events split lines at U+2028, and an error may quote a surrogate.
encode = json.JSONEncoder(separators=(",", ":"), default=list).encode
# One, so that however many answers are large, only one choice at a time exists as objects.
_thread = ThreadPoolExecutor(1, thread_name_prefix="encoder")


class Json(JSONResponse):
    """A JSON answer."""

    def render(self, content: Any) -> bytes:
        """Encode it."""
        return encode(content).encode()


def event_text(content: dict[str, Any], encoder: Callable[[Any], str] = encode) -> str:
    """Return a server-sent event. One that has a type is named by it."""
    name = f"event: {content['type']}\n" if "type" in content else ""
    return f"{name}data: {encoder(content)}\n\n"


def encode_in_slices(value: Any) -> str:
    """Encode in many short calls, since each one keeps the event loop's thread waiting."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{encode(n)}:{encode_in_slices(v)}" for n, v in value.items()) + "}"
    if not isinstance(value, list):
        return encode(value)
    if len(value) <= _FEW_ITEMS:  # which may each be large
        return "[" + ",".join(map(encode_in_slices, value)) + "]"
    starts = range(0, len(value), _ITEMS_AT_ONCE)
    return "[" + ",".join(encode(value[n : n + _ITEMS_AT_ONCE])[1:-1] for n in starts) + "]"


def object_pieces(body: dict[str, Any]) -> Iterator[str]:
    """Yield a body's JSON, and empty it. A value that is an iterator is an array, item by item."""
    mark = "{"
    for name in list(body):
        yield f"{mark}{encode(name)}:"
        mark = ","
        if isinstance(body[name], Iterator):
            yield "["
            for number, item in enumerate(map(encode_in_slices, body.pop(name))):
                yield f",{item}" if number else item
            yield "]"
        else:
            yield encode_in_slices(body.pop(name))
    yield "}"


async def blocks_of(pieces: Iterable[str]) -> AsyncGenerator[bytes]:
    """Make the pieces on the thread, no sooner than they are read, and yield them in blocks."""
    loop, rest = asyncio.get_running_loop(), iter(pieces)
    while data := await loop.run_in_executor(_thread, _next_pieces, rest):
        for start in range(0, len(data), 2 * _BLOCK_BYTES):
            yield data[start : start + 2 * _BLOCK_BYTES]


def _next_pieces(pieces: Iterator[str]) -> bytes:
    taken, size = [], 0
    for piece in pieces:
        taken.append(piece)
        if (size := size + len(piece)) >= _BLOCK_BYTES:
            break
    return "".join(taken).encode()
