"""uvicorn's HTTP protocol, with bounds on what a connection costs before any key is checked."""

import asyncio
from http import HTTPStatus
from typing import Any, NoReturn, TypeAlias

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from dfastllm.settings import GatewaySettings
from dfastllm_producer.gateway.accounting import Metrics
from dfastllm_producer.gateway.encoding import Json
from dfastllm_producer.openai.errors import ApiError

# Longer than clients and load balancers keep theirs, so that they never reuse one we have closed.
_KEEP_ALIVE_SECONDS = 75
# Twice the listener's backlog, since a whole backlog is accepted before any of it is read.
_MOST_WAITING = 8192
_MOST_HEADERS = 200
_MOST_PIPELINED = 16
# A socket that is closed with bytes unread is reset, which can destroy the refusal on its way.
_LINGER_SECONDS = 2

Waiting: TypeAlias = dict["BoundedProtocol", None]


class BoundedProtocol(HttpToolsProtocol):
    """One connection. It has a deadline whenever the next move is the caller's.

    Only a request's body is left to the route, which reads it once the key has been checked.

    Args:
        settings: The limits.
        metrics: Counts the refusals.
        waiting: The server's connections that have no call under way, oldest first.
    """

    def __init__(
        self, settings: GatewaySettings, metrics: Metrics, waiting: Waiting, **uvicorn: Any
    ) -> None:
        super().__init__(**uvicorn)
        self._settings, self._metrics, self._waiting = settings, metrics, waiting
        self._timer: asyncio.TimerHandle | None = None
        self._fault: ApiError | None = None
        self._header_bytes = 0  # since the parser last passed something on
        self._in_headers = self._in_body = self._is_idle = self._is_refused = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        """Wait for the first request."""
        super().connection_made(transport)
        self._wait(is_idle=False)

    def connection_lost(self, exc: Exception | None) -> None:
        """Forget the connection."""
        self._stop_waiting()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        """Feed the parser no more than a request's headers may take, since it keeps them all."""
        if self._is_idle:
            self._wait(is_idle=False)
        limit = self._settings.max_header_bytes
        while data and not (self._is_refused or self.transport.is_closing()):
            room = limit - self._header_bytes
            piece, data = data[:room], data[room:]
            self._header_bytes += len(piece)
            try:
                self.parser.feed_data(piece)
            except httptools.HttpParserUpgrade as upgrade:
                data = self._without_upgrade() + piece[upgrade.args[0] :] + data
                self.parser = httptools.HttpRequestParser(self)
            except httptools.HttpParserError:
                self._refuse(self._fault or ApiError(400, "the request is not valid HTTP"))
            if self._header_bytes >= limit and not self._is_refused:
                self._refuse(_too_large(f"are larger than the limit of {limit:,} bytes"))

    def on_message_begin(self) -> None:
        """Begin a request."""
        super().on_message_begin()
        self._in_headers = True
        if self._is_idle:
            self._wait(is_idle=False)
        if len(self.pipeline) >= _MOST_PIPELINED:
            self._stop_parser(ApiError(400, f"over {_MOST_PIPELINED} requests are pipelined"))

    def on_header(self, name: bytes, value: bytes) -> None:
        """Take a header or a trailer. They are counted, as a tiny one takes 30 times its size."""
        if len(self.headers) >= _MOST_HEADERS:
            self._stop_parser(_too_large(f"are more than the limit of {_MOST_HEADERS}"))
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        """Hand the call to the application."""
        if self.parser.get_method() == b"CONNECT":
            self._stop_parser(ApiError(405, "the gateway is not a proxy"))
        if self.parser.should_upgrade():
            return
        super().on_headers_complete()
        self._in_headers, self._in_body, self._header_bytes = False, True, 0
        self._stop_waiting()
        if self.flow.write_paused:
            self._set_deadline(self._settings.request_timeout)

    def on_body(self, body: bytes) -> None:
        """Pass a piece of the body on."""
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        """End a request, which may have been answered before its body was read."""
        self._in_body, self._header_bytes = False, 0
        if self.parser.should_upgrade():
            return
        super().on_message_complete()
        if not self._has_call:
            self._wait(is_idle=True)

    def on_response_complete(self) -> None:
        """Wait for the next request, or for the rest of one that was refused unread."""
        super().on_response_complete()
        if not self._has_call:
            self.cycle.body = bytearray()
            self._wait(is_idle=not (self._in_headers or self._in_body))

    def pause_writing(self) -> None:
        """Wait for the caller to read."""
        super().pause_writing()
        if self._has_call:
            self._set_deadline(self._settings.request_timeout)

    def resume_writing(self) -> None:
        """Go on with the answer."""
        super().resume_writing()
        if self._has_call:
            self._stop_waiting()

    def timeout_keep_alive_handler(self) -> None:
        """Leave it to our deadline. uvicorn's ends at any byte, and nothing takes its place."""

    @property
    def _has_call(self) -> bool:
        return bool(self.cycle and not (self.cycle.response_complete or self.cycle.disconnected))

    def _without_upgrade(self) -> bytes:
        """Return the headers to parse again. Java offers HTTP/2, and its body would be skipped."""
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        lines = [b":".join(header) for header in self.headers if header[0] != b"upgrade"]
        return b"\r\n".join([b"%s %s HTTP/%s" % (method, self.url, version), *lines, b"", b""])

    def _stop_parser(self, fault: ApiError) -> NoReturn:
        self._fault = fault
        raise ValueError  # the parser passes on only that its callback failed

    def _wait(self, *, is_idle: bool) -> None:
        self._stop_waiting()
        if self not in self.connections:  # it is lost
            return
        self._is_idle = is_idle
        self._set_deadline(_KEEP_ALIVE_SECONDS if is_idle else self._settings.header_timeout)
        self._waiting[self] = None
        if len(self._waiting) > _MOST_WAITING:
            oldest = next(iter(self._waiting))
            del self._waiting[oldest]
            oldest.transport.close()

    def _stop_waiting(self) -> None:
        self._is_idle = False
        self._waiting.pop(self, None)
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _set_deadline(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        unsent = self.transport.get_write_buffer_size()
        self._timer = self.loop.call_later(seconds, self._expire, seconds, unsent)

    def _expire(self, seconds: float, unsent_before: int) -> None:
        unsent = self.transport.get_write_buffer_size()
        if 0 < unsent < unsent_before:  # a slow reader, but it reads
            self._set_deadline(seconds)
        elif unsent or self._is_refused or self.transport.is_closing() or not self._in_headers:
            self.transport.abort()
        else:
            message = f"the headers did not arrive within {seconds:g} s"
            self._refuse(ApiError(408, message))

    def _refuse(self, error: ApiError) -> None:
        self._is_refused = True
        self._metrics.requests.labels("other", error.status).inc()
        is_answered = self._in_body and self.cycle.response_started
        if is_answered or self.pipeline or (self._has_call and not self._in_body):
            self.transport.abort()  # a refusal would pass for another request's answer
            return
        if self._has_call:  # its body is at fault
            self.cycle.disconnected = True
            self.cycle.message_event.set()
        answer = Json(error.body, headers={"Connection": "close"})
        lines = [f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}".encode()]
        lines += [*map(b": ".join, answer.raw_headers), b"", bytes(answer.body)]
        self.transport.write(b"\r\n".join(lines))
        self._is_idle = False
        self._set_deadline(_LINGER_SECONDS)


def _too_large(fault: str) -> ApiError:
    return ApiError(431, f"the headers {fault}")
