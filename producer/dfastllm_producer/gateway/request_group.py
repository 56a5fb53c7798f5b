"""A completion on the queue: submitted, followed, and aborted if nobody is left to read it."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from typing import TypeAlias

from dfastllm.api.chunks import Delta
from dfastllm.broker import wire
from dfastllm.broker.gateway_calls import Ending, IdempotencyKey, Standing, join_group, leave_group
from dfastllm.broker.gateway_records import RECORD_BYTES
from dfastllm.broker.wire import LazyOutput
from dfastllm.errors import BrokerError, DFastLLMError, QueueFullError, ValidationError
from dfastllm_producer.gateway.accounting import Use
from dfastllm_producer.gateway.context import RequestContext
from dfastllm_producer.gateway.queues import ModelRoute
from dfastllm_producer.openai.completion_request import CompletionRequest
from dfastllm_producer.openai.errors import ApiError, retry_after

logger = logging.getLogger(__name__)

Update: TypeAlias = tuple[int, Delta | LazyOutput]

_CLEANUP_SECONDS = 2.0
# An unanswered call's replies stay this long, for a retry that had joined it and for an operator.
_UNANSWERED_SECONDS = 60.0
_MOST_UNREAD = 64
_ENTRY_BYTES = 48  # Redis's own, and the names of the fields, for each event of a reply


@dataclass(slots=True)
class _Tally:
    """What is known so far of one request's cost."""

    request_id: str
    prompt_tokens: int = 0
    completion_tokens: int = 0
    queue_seconds: float | None = None
    reply_bytes: int = 0
    has_ended: bool = False
    may_be_dead: bool = False

    def end(self, event: wire.Event) -> None:
        self.has_ended = True
        self.may_be_dead = event.get(b"error") == b"GenerationError"
        if event[b"type"] != b"failed" and b"data" in event:
            encoded = LazyOutput(self.request_id, event)
            output, _ = encoded.split()
            self.prompt_tokens = len(output.prompt_token_ids)
            self.completion_tokens = encoded.count_tokens()
            self.queue_seconds = output.metrics.queue_seconds


class RequestGroup:
    """A completion's requests. With an Idempotency-Key, retries share them.

    Attributes:
        id: Names the answer. Request N is `ID.N` on the queue.
        created: In Unix seconds.
        outputs: Those that have arrived, by request, until `next_updates` returns them.
    """

    def __init__(
        self, context: RequestContext, route: ModelRoute, completion: CompletionRequest
    ) -> None:
        queues, caller = context.gateway.queues, context.request.state.request_id
        self._home, self._client = queues.home, queues.client(route.queue)
        self._context, self._route = context, route
        self._completion, self._caller = completion, caller
        self._idempotency_key = (
            context.idempotency_key(completion.content()) if context.idempotency_header else None
        )
        self._tallies: list[_Tally] = []
        self._standing: Standing = "unwanted"  # without an Idempotency-Key, nobody can ask again
        self._started, self._seconds = time.monotonic(), 0.0
        self._unread: list[Update] = []
        self._num_ended = 0
        self._accepted: set[int] = set()
        self._changed, self._has_room = asyncio.Event(), asyncio.Event()
        self._followers: list[asyncio.Task[None]] = []
        self._joining: asyncio.Task[bool] | None = None
        self._leaving: asyncio.Task[None] | None = None
        self._error: Exception | None = None
        self.id, self.created = caller, int(time.time())
        self.outputs: dict[int, LazyOutput] = {}

    @property
    def is_answered(self) -> bool:
        """Whether every request's output has arrived."""
        return self._num_ended == len(self._completion.requests)

    @property
    def is_read(self) -> bool:
        """Whether `next_updates` has returned all that there will be."""
        return self.is_answered and not self._unread

    @property
    def prompt_tokens(self) -> int:
        """Those known so far. A prompt that is also read for its echo counts once."""
        generated = self._tallies[: self._completion.num_generated]
        return sum(tally.prompt_tokens for tally in generated or self._tallies)

    @asynccontextmanager
    async def submitted(self, priority: int, seconds: float) -> AsyncIterator[None]:
        """Submit the requests, to start within some seconds. Leaving early aborts them."""
        context, completion = self._context, self._completion
        size = completion.request_bytes + completion.answer_bytes
        limit = max(context.limits.storage_bytes, context.gateway.settings.max_answer_bytes)
        context.gateway.open_bytes.take(context.owner, size, limit)
        try:
            if self._idempotency_key:
                # Shielded: only a caller who knows which group it has joined can leave it.
                self._joining = asyncio.create_task(self._join(self._idempotency_key, seconds))
                if not await asyncio.shield(self._joining):
                    await self._reserve(self._idempotency_key)
            await self._submit(priority, seconds)
            yield
        finally:
            self._seconds = time.monotonic() - self._started
            for follower in self._followers:
                follower.cancel()
            has_remains = bool(self._tallies) and not self.is_answered
            context.gateway.open_bytes.release(
                context.owner, size, _UNANSWERED_SECONDS if has_remains else 0
            )
            # Shielded: a caller who leaves just as its request fails must not stop the abort.
            self._leaving = asyncio.create_task(self._leave())
            await asyncio.shield(self._leaving)

    async def use(self) -> Use:
        """Charge the call's dead letters once it is over, and return what it has taken.

        Shared requests count only once.
        """
        if self._leaving:
            await asyncio.wait([self._leaving])
        tallies = [] if self._standing == "shared" else self._tallies
        if unended := [tally for tally in tallies if not tally.has_ended]:
            # They have been aborted, and only their worker knows how far they had got.
            with suppress(TimeoutError):
                async with asyncio.timeout(_CLEANUP_SECONDS):
                    await asyncio.gather(*map(self._await_end, unended))
        if any(tally.may_be_dead for tally in tallies):
            await self._charge_dead_letters()
        generated = tallies[: self._completion.num_generated]
        waits = (self._seconds if t.queue_seconds is None else t.queue_seconds for t in tallies)
        return Use(
            self._route.queue,
            self._route.shown_name(self._completion.options.model),
            self.prompt_tokens if tallies else 0,
            sum(tally.completion_tokens for tally in generated),
            max(waits, default=0.0),
        )

    async def until_answered(self) -> None:
        """Wait for every output. Any failure raises, as in the other waits."""
        await self._until(lambda: self.is_answered)

    async def until_accepted(self) -> None:
        """Wait until a worker has accepted every request: only it can tell that one is invalid."""
        await self._until(lambda: len(self._accepted) == len(self._completion.requests))

    async def next_updates(self) -> list[Update]:
        """Wait for deltas and outputs, each with its request's number, and return all so far."""
        await self._until(lambda: bool(self._unread))
        updates, self._unread, self.outputs = self._unread, [], {}
        self._has_room.set()
        return updates

    async def _until(self, is_ready: Callable[[], bool]) -> None:
        while not is_ready():
            if self._error:
                raise self._error
            self._changed.clear()
            await self._changed.wait()

    async def _join(self, idempotency_key: IdempotencyKey, seconds: float) -> bool:
        """Return whether the group has been answered before."""
        self.id, self.created, was_answered = await join_group(
            self._home, idempotency_key, self._caller, seconds
        )
        return was_answered

    async def _reserve(self, idempotency_key: IdempotencyKey) -> None:
        """Make sure that the key's storage has room to keep an answer."""
        completion, quota = self._completion, self._context.limits.storage_bytes
        charge = await self._context.records.storage.charge(
            idempotency_key.redis_key(self._home.keys),
            completion.request_bytes,
            quota,
            reserved=completion.request_bytes + completion.answer_bytes,  # a reply has its prompt
        )
        if not charge.is_made:
            message = (
                f"the answer cannot be kept for a retry, since this API key uses "
                f"{charge.others_bytes:,} and has reserved {charge.others_reserved:,} bytes of its "
                f"storage quota of {quota:,}: leave out the Idempotency-Key, delete files, or wait "
                "until earlier answers expire"
            )
            raise ApiError(429, message, param="Idempotency-Key", headers=retry_after(1))

    async def _charge_dead_letters(self) -> None:
        queue, quota = self._client.session.connection, self._context.limits.storage_bytes
        storage = self._context.records.storage
        try:
            await storage.charge_dead_letters(queue, f"{self.id}.", self.created, quota)
        except BrokerError as error:
            logger.warning("The dead letters of %s are not counted: %s", self.id, error.message)

    async def _submit(self, priority: int, seconds: float) -> None:
        """All at once, so that they share calls to Redis."""
        submits = [
            # It expires, in case this gateway dies and so cannot abort it.
            asyncio.create_task(
                self._client.submit_message(
                    replace(request, tenant=self._context.owner),
                    f"{self.id}.{n}",
                    priority,
                    seconds,
                )
            )
            for n, request in enumerate(self._completion.requests)
        ]
        try:
            for number, submit in enumerate(submits):
                self._tallies.append(_Tally((await submit).request_id))
                self._followers.append(asyncio.create_task(self._follow(number)))
        finally:
            for submit in submits:
                submit.cancel()  # which also keeps a second error out of the log

    async def _await_end(self, tally: _Tally) -> None:
        with suppress(DFastLLMError):
            async with aclosing(self._client.events(tally.request_id, with_chunks=False)) as events:
                tally.end((await anext(events))[1])

    async def _follow(self, number: int) -> None:
        tally, is_streamed = self._tallies[number], self._completion.requests[number].stream
        try:
            events = self._client.events(tally.request_id, with_chunks=is_streamed)
            async with aclosing(events):
                async for _, event in events:
                    tally.reply_bytes += sum(map(len, event.values())) + _ENTRY_BYTES
                    if event[b"type"] == b"chunk":
                        self._add_delta(number, wire.decode_delta(event[b"data"]))
                    else:
                        tally.end(event)
                        self._add_output(number, LazyOutput(tally.request_id, event))
                    self._changed.set()
                    if event[b"type"] == b"chunk" and number in self._accepted:
                        await self._until_room()
        except Exception as error:
            self._error = self._error or error
            self._changed.set()

    async def _until_room(self) -> None:
        """What a slow reader has yet to read stays in Redis, which holds it anyway."""
        if len(self._unread) >= _MOST_UNREAD:
            self._has_room.clear()
            await self._has_room.wait()

    def _add_delta(self, number: int, delta: Delta) -> None:
        tally = self._tallies[number]
        tally.prompt_tokens = tally.prompt_tokens or delta.prompt_tokens
        tally.completion_tokens += len(delta.token_ids)
        tally.queue_seconds = tally.queue_seconds or time.monotonic() - self._started
        if not delta.finished:  # the only delta of a request that is aborted as it starts
            self._accepted.add(number)
        if delta.token_ids or delta.new_text or delta.new_reasoning or delta.new_tool_calls:
            index = number * self._completion.n + delta.index
            self._unread.append((number, replace(delta, index=index, preview="")))

    def _add_output(self, number: int, output: LazyOutput) -> None:
        if output.event[b"type"] == b"failed":
            raise wire.decode_error(output.event, output.request_id)
        if output.event[b"type"] == b"aborted":
            # Someone meant to stop it, so OpenAI's clients are told not to send it again.
            headers = {"x-should-retry": "false"}
            raise ApiError(503, "the request was aborted on the server", headers=headers)
        self._accepted.add(number)
        self._num_ended += 1
        self.outputs[number] = output
        self._unread.append((number, output))

    async def _leave(self) -> None:
        # A lost connection says nothing of the requests, which a retry may yet read.
        has_failed = self._error is not None and not isinstance(self._error, BrokerError)
        ending: Ending = "answered" if self.is_answered else "failed" if has_failed else "abandoned"
        if self._idempotency_key and self._joining:
            self._standing = "first" if self.id == self._caller else "shared"  # if Redis is away
            try:
                async with asyncio.timeout(_CLEANUP_SECONDS):
                    await self._joining
                    self._standing = await leave_group(
                        self._home, self._idempotency_key, self.id, self._caller, ending
                    )
                    if self.is_answered and self._standing != "unwanted":
                        size = sum(tally.reply_bytes + RECORD_BYTES for tally in self._tallies)
                        key = self._idempotency_key.redis_key(self._home.keys)
                        await self._context.records.storage.charge(key, size)
            except ValidationError:  # the key was refused, so there is nothing to leave
                return
            except (BrokerError, QueueFullError, TimeoutError):
                logger.warning("%s is left as it is, since a retry may be reading it", self.id)
                return
        if self._standing == "unwanted":
            request_ids = [f"{self.id}.{n}" for n in range(len(self._completion.requests))]
            cleaner = self._context.gateway.queues.cleaner(self._route.queue)
            cleaner.expire(request_ids, 0 if self.is_answered else _UNANSWERED_SECONDS)
            if not self.is_answered:
                await self._client.session.abandon(request_ids)
