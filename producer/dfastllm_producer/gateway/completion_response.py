"""A completion's HTTP response: one JSON object, or a stream of events."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from itertools import chain, count, starmap
from typing import Any, Self

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from dfastllm.api.chunks import ChunkAssembler, Delta
from dfastllm.api.outputs import CompletionOutput, RequestOutput
from dfastllm.broker.wire import LazyOutput
from dfastllm_producer.gateway import systemone
from dfastllm_producer.gateway.cancellation import while_caller_waits
from dfastllm_producer.gateway.context import RequestContext
from dfastllm_producer.gateway.encoding import (
    LARGE_BYTES,
    Json,
    blocks_of,
    encode,
    encode_in_slices,
    event_text,
    object_pieces,
)
from dfastllm_producer.gateway.queues import ModelRoute
from dfastllm_producer.gateway.request_group import RequestGroup
from dfastllm_producer.openai.answers import (
    AnswerHead,
    PromptChoices,
    echo_of,
    lazy_body,
    scores_body,
    with_prompt,
)
from dfastllm_producer.openai.completion_request import CompletionRequest, Echo
from dfastllm_producer.openai.schemas import RESPONSES_URL, SCORE_URL, SYSTEMONE_URL, StreamOptions
from dfastllm_producer.openai.streams import CompletionStream, Event, ResponseStream
from dfastllm_producer.openai.tokens import PromptTokens

_KEEP_ALIVE_SECONDS = 15.0
_DELTA_BYTES = 100  # a delta takes about as long to encode as so many bytes of a result
_JSON_HEADERS = [(b"content-type", b"application/json")]
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


class CompletionResponse(Response):
    """Generates while it is being sent, so that one time limit and one abort cover it all."""

    def __init__(
        self, context: RequestContext, completion: CompletionRequest, route: ModelRoute
    ) -> None:
        super().__init__()
        self._gateway, self._completion, self._route = context.gateway, completion, route
        self._priority = context.limits.priority(completion.options.given_priority)
        self._group = context.request.state.group = RequestGroup(context, route, completion)

    @classmethod
    async def routed(cls, context: RequestContext, completion: CompletionRequest) -> Self:
        """Return the response for the queue that serves the completion's model."""
        route = await context.gateway.queues.route(completion.options.model)
        return cls(context, completion, route)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Send the answer. An error is left to the middleware, which knows how far it got."""
        group, is_stream = self._group, self._completion.options.stream
        seconds, last = self._gateway.settings.request_timeout, b""
        submitted = group.submitted(self._priority, seconds)
        async with while_caller_waits(receive, seconds, self._why_late), submitted:
            if is_stream:
                last = await self._stream(scope, send)
            else:
                await group.until_answered()

        if not is_stream:
            if self._size(output.size for output in group.outputs.values()) <= LARGE_BYTES:
                await Json(self._whole_body())(scope, receive, send)
                return
            async with while_caller_waits(receive, seconds, self._why_late):
                await send({"type": "http.response.start", "status": 200, "headers": _JSON_HEADERS})
                await _send_large(send, self._whole_pieces())
        await send({"type": "http.response.body", "body": last})

    def _head(self, model: str) -> AnswerHead:
        completion, group = self._completion, self._group
        return AnswerHead(completion.url, group.id, model, group.created, completion.repeated)

    def _whole_body(self) -> dict[str, object]:
        outputs = self._group.outputs
        # The queue may have changed its model while the request waited.
        alias = self._route.shown_name(self._completion.options.model)
        model = alias if self._route.aliases else outputs[0].split()[0].model
        return _render_whole(self._completion, self._head(model), outputs)

    def _whole_pieces(self) -> Iterator[str]:
        """A generator, so that even the body is built on the encoder's thread."""
        yield from object_pieces(self._whole_body())

    def _size(self, sizes: Iterable[int]) -> int:
        """Return the bytes of results that are to be decoded. Each choice repeats an echo."""
        return sum(sizes) * (self._completion.n if self._completion.echo else 1)

    async def _why_late(self) -> str:
        is_unserved = await self._gateway.queues.lacks_workers(self._route.queue)
        return ", because no worker serves this model" if is_unserved else ""

    async def _stream(self, scope: Scope, send: Send) -> bytes:
        """Send all but the stream's end, and return that."""
        group = self._group
        await group.until_accepted()
        # The queue may have got its model, or changed it, while the request waited.
        route = await self._gateway.queues.refreshed(self._route)
        head = self._head(route.shown_name(self._completion.options.model))
        answer = _StreamedAnswer(self._completion, head, group.prompt_tokens)
        scope["state"]["error_event"] = answer.failure
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        if self._completion.echo:
            await _send_large(send, answer.opening(group.outputs))
        else:
            await _send_text(send, "".join(answer.opening(group.outputs)))
        while not group.is_read:
            await self._send_updates(send, answer)
        return answer.closing()

    async def _send_updates(self, send: Send, answer: "_StreamedAnswer") -> None:
        """Send new text and endings. If none come for long, send a comment to keep proxies open."""
        limit = asyncio.timeout(_KEEP_ALIVE_SECONDS)
        try:
            async with limit:
                updates = await self._group.next_updates()
        except TimeoutError:
            if not limit.expired():
                raise
            await _send_text(send, ": keep-alive\n\n")
            return
        pieces = chain.from_iterable(starmap(answer.pieces, updates))
        sizes = (_DELTA_BYTES if isinstance(each, Delta) else each.size for _, each in updates)
        if self._size(sizes) > LARGE_BYTES:
            await _send_large(send, pieces)
        else:
            await _send_text(send, "".join(pieces))


async def _send_text(send: Send, text: str) -> None:
    if text:
        await send({"type": "http.response.body", "body": text.encode(), "more_body": True})


async def _send_large(send: Send, pieces: Iterable[str]) -> None:
    """Each `send` waits for the reader, so what it has not asked for is not yet encoded."""
    async with aclosing(blocks_of(pieces)) as blocks:
        async for block in blocks:
            await send({"type": "http.response.body", "body": block, "more_body": True})


def _render_whole(
    completion: CompletionRequest, head: AnswerHead, outputs: Mapping[int, LazyOutput]
) -> dict[str, Any]:
    """Return the answer to a call that is not streamed. Choices are decoded as they are read."""
    if completion.url == SCORE_URL:
        return scores_body(head, (outputs[number].whole() for number in range(len(outputs))))
    if completion.url == SYSTEMONE_URL:
        prompt_tokens, [choice] = _choices(outputs[0])
        return systemone.answer_body(head, prompt_tokens, choice)
    if echo := completion.echo:
        echoed = partial(_echoed_choices, completion, echo, outputs)
        return lazy_body(head, map(echoed, range(len(echo.prompts))))
    return lazy_body(head, (_choices(outputs[number]) for number in range(len(outputs))))


def _choices(encoded: LazyOutput) -> PromptChoices:
    output, choices = encoded.split()
    return PromptChoices(PromptTokens.of(output), choices)


def _echoed_choices(
    completion: CompletionRequest, echo: Echo, outputs: Mapping[int, LazyOutput], number: int
) -> PromptChoices:
    # Decoded anew for each choice, so that a reader who stops between two holds none of it.
    prompts = (_prompt(echo, outputs, number) for _ in range(completion.n))
    prompt_tokens, choices = _choices(outputs[number])
    if not completion.num_generated:
        return PromptChoices(prompt_tokens, prompts)
    join = partial(with_prompt, adds_space=echo.adds_space)
    return PromptChoices(prompt_tokens, map(join, prompts, choices))


def _prompt(echo: Echo, outputs: Mapping[int, LazyOutput], number: int) -> CompletionOutput:
    given = echo.prompts[number]
    if echo.first_request is None:
        return echo_of(str(given))
    [read] = outputs[echo.first_request + number].whole().outputs
    text = given if isinstance(given, str) else read.text
    return echo_of(text, read.logprobs if echo.wants_logprobs else None)


class _StreamedAnswer:
    """Turns a call's updates into the text of its events. No piece holds more than one choice."""

    def __init__(self, completion: CompletionRequest, head: AnswerHead, prompt_tokens: int) -> None:
        self._completion, self._assembler = completion, ChunkAssembler()
        options = completion.options.stream_options or StreamOptions()
        self._stream = (
            ResponseStream(head)
            if completion.url == RESPONSES_URL
            else CompletionStream(head, options, prompt_tokens)
        )

    def opening(self, outputs: Mapping[int, LazyOutput]) -> Iterator[str]:
        """Yield what comes before any generated text. `outputs` has those that `echo` needs."""
        completion, stream = self._completion, self._stream
        yield _text(stream.opening(completion.n), encode)
        if (echo := completion.echo) and isinstance(stream, CompletionStream):
            for index in range(len(echo.prompts) * completion.n):
                prompt = _prompt(echo, outputs, index // completion.n)
                yield _text(
                    [stream.echo(index, prompt, adds_space=echo.adds_space)], encode_in_slices
                )

    def pieces(self, number: int, update: Delta | LazyOutput) -> Iterator[str]:
        """Yield what a request's delta or output adds. A delta's index counts over all prompts."""
        completion = self._completion
        if isinstance(update, Delta):
            yield _text(self._stream.update(self._assembler.add("", update)), encode)
            return
        output, choices = update.split()
        if not completion.num_generated:
            choices = (replace(echo_of(""), index=index) for index in range(completion.n))
        elif number >= completion.num_generated:
            return
        encoder = encode_in_slices if update.size > LARGE_BYTES else encode
        ending = partial(self._ending, output, encoder)
        yield from map(ending, choices, count(number * completion.n))

    def closing(self) -> bytes:
        """Return the end of a stream that is whole."""
        return _text(self._stream.closing(), encode).encode() + self._stream.ending_mark

    def failure(self, body: dict[str, Any]) -> bytes:
        """Return the end of one that fails with this error."""
        return event_text(self._stream.failure(body)).encode()

    def _ending(
        self,
        output: RequestOutput,
        encoder: Callable[[Any], str],
        choice: CompletionOutput,
        index: int,
    ) -> str:
        alone = replace(output, outputs=[replace(choice, index=index)])
        unsent = chain.from_iterable(map(self._stream.update, self._assembler.close("", alone)))
        last = self._stream.ending(index, PromptTokens.of(output), choice)
        return _text(chain(unsent, last), encoder)


def _text(events: Iterable[Event], encoder: Callable[[Any], str]) -> str:
    return "".join(event_text(each, encoder) for each in events)
