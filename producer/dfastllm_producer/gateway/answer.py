"""A completion's answer: one JSON object, or a stream of events."""

import asyncio
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from dfastllm.chunks import StreamChunk
from dfastllm.outputs import RequestOutput
from dfastllm_producer.gateway.bodies import Json, event
from dfastllm_producer.gateway.context import Call
from dfastllm_producer.gateway.deadlines import while_caller_waits
from dfastllm_producer.gateway.queues import Route
from dfastllm_producer.gateway.run import Run
from dfastllm_producer.openai.completion_request import Order
from dfastllm_producer.openai.replies import (
    chunk_body,
    chunk_choice,
    opening_choice,
    response_body,
    usage_body,
)
from dfastllm_producer.openai.requests import CHAT_URL

_KEEP_ALIVE_SECONDS = 15.0
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


class Answer(Response):
    """Runs an order while it is being sent, so that one time limit and one abort cover it all."""

    def __init__(self, call: Call, order: Order, route: Route) -> None:
        super().__init__()
        self._gateway, self._order, self._queue = call.gateway, order, route.queue
        self._model = route.shown_name(order.delivery.model)
        self._is_alias = bool(route.aliases)
        once = call.once(order.content()) if call.idempotency_key else None
        caller = call.request.state.request_id
        self._run = Run(call.gateway.queues, route.queue, order, caller, once)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Send the answer. An error is left to the middleware, which knows how far it got."""
        run, is_stream = self._run, self._order.delivery.stream
        seconds = self._gateway.settings.request_timeout
        async with while_caller_waits(receive, seconds, self._why_late), run.under_way(seconds):
            if is_stream:
                await self._stream(send)
            while not run.is_answered:
                await run.next_news()

        outputs = [output for _, output in sorted(run.outputs.items())]
        prompt_tokens = sum(len(output.prompt_token_ids) for output in outputs)
        choices = [choice for output in outputs for choice in output.outputs]
        if is_stream:
            usage = usage_body(prompt_tokens, choices)
            last = self._chunk([], usage) if self._order.wants_usage else b""
            await send({"type": "http.response.body", "body": last + b"data: [DONE]\n\n"})
        else:
            # The queue may have changed its model while the request waited.
            model = self._model if self._is_alias else outputs[0].model
            body = response_body(
                self._order.url, run.id, model, prompt_tokens, choices, run.created
            )
            await Json(body)(scope, receive, send)

    async def _why_late(self) -> str:
        is_unserved = await self._gateway.queues.lacks_workers(self._queue)
        return ", because no worker serves this model" if is_unserved else ""

    async def _stream(self, send: Send) -> None:
        events = await self._opening_events()
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        while True:
            await send({"type": "http.response.body", "body": events, "more_body": True})
            if self._run.is_answered:
                return
            events = await self._later_events()

    async def _opening_events(self) -> bytes:
        """Wait until a worker has accepted every prompt: only it can tell that one is invalid."""
        order, events = self._order, []
        if order.url == CHAT_URL:
            events = [self._chunk([opening_choice(i)]) for i in range(order.params.n)]
        unproven = set(range(len(order.prompts)))
        while unproven:
            number, item = await self._run.next_news()
            events.append(self._events(number, item))
            # A request that is aborted while it waits also has a last chunk.
            if isinstance(item, RequestOutput) or not item.finished:
                unproven.discard(number)
        return b"".join(events)

    async def _later_events(self) -> bytes:
        """Wait for text or an ending; or, once proxies are due a sign of life, return a comment."""
        limit, events = asyncio.timeout(_KEEP_ALIVE_SECONDS), b""
        try:
            async with limit:
                while not events:
                    events = self._events(*await self._run.next_news())
        except TimeoutError:
            if not limit.expired():
                raise
        return events or b": keep-alive\n\n"

    def _events(self, number: int, item: StreamChunk | RequestOutput) -> bytes:
        """Return what a prompt's news adds to the stream. A step may have no new text."""
        url, first = self._order.url, number * self._order.params.n
        if isinstance(item, RequestOutput):
            parts = [chunk_choice(url, first + each.index, "", each) for each in item.outputs]
        else:
            parts = [chunk_choice(url, first + item.index, item.new_text)] if item.new_text else []
        return b"".join(self._chunk([part]) for part in parts)

    def _chunk(self, choices: list[dict[str, Any]], usage: dict[str, int] | None = None) -> bytes:
        order, run = self._order, self._run
        extra = {"usage": usage} if order.wants_usage else {}
        return event(chunk_body(order.url, run.id, self._model, run.created, choices, **extra))
