"""What happens around every call: its id, its errors, its metrics and its log line."""

import asyncio
import logging
import string
import time
import uuid
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dfastllm.errors import BrokerError, DFastLLMError
from dfastllm_producer.gateway import systemone
from dfastllm_producer.gateway.accounting import log_fields
from dfastllm_producer.gateway.context import Gateway
from dfastllm_producer.gateway.encoding import Json
from dfastllm_producer.openai.errors import public_error
from dfastllm_producer.openai.schemas import SYSTEMONE_URL

logger = logging.getLogger(__name__)

_CALLER_LEFT = 499  # nginx's status; it is only counted, never sent
_MOST_ID_BYTES = 512
_SLOW_SECONDS = 30.0


@dataclass(slots=True)
class _ResponseSender:
    """Adds `headers` to an answer, and notes how it began."""

    send: Send
    headers: dict[str, str]
    status: int = 0

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            MutableHeaders(scope=message).update(self.headers)
            self.status = message["status"]
        await self.send(message)


class RequestMiddleware:
    """ASGI middleware. It leaves `request_id`, and `headers` to add to, in the request's state.

    A route that opens a stream puts `error_event` there, which encodes an error as its last event.
    One that runs requests puts their `group` there, and any that checks a key its `owner`.
    """

    def __init__(self, app: ASGIApp, gateway: Gateway) -> None:
        self._app, self._gateway = app, gateway

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Serve one call."""
        # Callers may repeat an id, so theirs never names anything on the queue.
        started, request_id, callers_id = time.perf_counter(), uuid.uuid4().hex, _callers_id(scope)
        sender = _ResponseSender(send, {"x-request-id": callers_id or request_id})
        if scope["path"] in (SYSTEMONE_URL, "/v1/models"):  # where TypeSafe's client calls
            sender.headers["x-typesafe-request-id"] = callers_id or request_id
        state: dict[str, Any] = {"request_id": request_id, "headers": sender.headers}
        scope["state"], metrics, outcome = state, self._gateway.metrics, "completed"
        slow = asyncio.get_running_loop().call_later(
            _SLOW_SECONDS, _log_if_unanswered, state, sender, callers_id
        )
        with metrics.open_requests.track_inprogress():
            try:
                async with self._gateway.open_requests.track():
                    await self._app(scope, receive, sender)
            except ClientDisconnect:
                sender.status, outcome = _CALLER_LEFT, "disconnected"
            except Exception as error:
                outcome = await _report(error, scope, receive, sender)
            finally:
                slow.cancel()

        # The route's pattern, never the path, which is the caller's text.
        route = f"{scope['method']} {scope['route'].path}" if "route" in scope else "other"
        seconds = time.perf_counter() - started
        metrics.requests.labels(route, sender.status).inc()
        metrics.duration.labels(route).observe(seconds)
        fields: dict[str, Any] = {}
        if owner := state.get("owner"):
            use = await state["group"].use() if "group" in state else None
            fields = await self._gateway.accounts.report(owner, use)
        details = log_fields(fields | {"outcome": outcome, "x_request_id": callers_id})
        level = logging.INFO if scope["path"].startswith("/v1/") else logging.DEBUG
        line = "%s %s: %d in %.3f s %s"
        logger.log(level, line, request_id, route, sender.status, seconds, details)


def _log_if_unanswered(
    state: dict[str, Any], sender: _ResponseSender, callers_id: str | None
) -> None:
    """Nobody knows the id of a call's requests until it is answered, and `status` needs it."""
    if "group" in state and not sender.status:
        fields = log_fields({"x_request_id": callers_id})
        logger.info("%s has no answer after %g s %s", state["group"].id, _SLOW_SECONDS, fields)


def _callers_id(scope: Scope) -> str | None:
    """Return the id that the caller gave, with whatever is not printable ASCII escaped."""
    given = next((value for name, value in scope["headers"] if name == b"x-request-id"), b"")
    return quote(given.strip()[:_MOST_ID_BYTES], safe=string.punctuation + " ") or None


async def _report(error: Exception, scope: Scope, receive: Receive, sender: _ResponseSender) -> str:
    """Tell the caller of an error, and return its code."""
    public, request_id = public_error(error), scope["state"]["request_id"]
    if isinstance(error, BrokerError):
        logger.warning("%s %s", request_id, error.message)
    elif public.status == 500:
        trace = None if isinstance(error, DFastLLMError) else error
        logger.error("%s failed: %s", request_id, error, exc_info=trace)

    body, status = public.body, public.status
    if scope["path"] == SYSTEMONE_URL:
        body, status = systemone.error_answer(error, public)
    if not sender.status:
        await Json(body, status, public.headers)(scope, receive, sender)
    elif error_event := scope["state"].get("error_event"):
        await sender({"type": "http.response.body", "body": error_event(body)})
    # Any other answer is left unfinished, so the server cuts the connection and the caller knows.
    sender.status = status
    return public.code
