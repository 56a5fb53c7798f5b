"""An order on the queue: submitted, followed, and aborted if nobody is left to read it."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import TypeAlias

from dfastllm.broker.gateway.callers import Ending, Once, join_run, leave_run
from dfastllm.chunks import StreamChunk
from dfastllm.errors import BrokerError, QueueFullError, ValidationError
from dfastllm.outputs import RequestOutput
from dfastllm_producer.client.handle import AsyncRequestHandle
from dfastllm_producer.gateway.errors import ApiError
from dfastllm_producer.gateway.queues import Queues
from dfastllm_producer.openai.completion_request import Order

logger = logging.getLogger(__name__)

News: TypeAlias = tuple[int, StreamChunk | RequestOutput]

_CLEANUP_SECONDS = 2.0


class Run:
    """The requests of one order. With an Idempotency-Key, every retry shares them.

    Attributes:
        id: Names the answer. The request for prompt N is `ID.N`.
        created: In Unix seconds.
        outputs: Those that have been read, by prompt.
    """

    def __init__(
        self, queues: Queues, queue: str, order: Order, caller: str, once: Once | None
    ) -> None:
        self._home, self._client = queues.home, queues.client(queue)
        self._order, self._caller, self._once = order, caller, once
        self._news: asyncio.Queue[News | Exception] = asyncio.Queue()
        self._followers: list[asyncio.Task[None]] = []
        self._joining: asyncio.Task[None] | None = None
        self._has_failed = False
        self.id, self.created = caller, int(time.time())
        self.outputs: dict[int, RequestOutput] = {}

    @property
    def is_answered(self) -> bool:
        """Whether every prompt's output has been read."""
        return len(self.outputs) == len(self._order.prompts)

    @asynccontextmanager
    async def under_way(self, seconds: float) -> AsyncIterator[None]:
        """Submit the requests, to start within some seconds. Leaving early aborts them."""
        try:
            if self._once:
                # Shielded: only a caller who knows which run it has joined can leave it.
                self._joining = asyncio.create_task(self._join(self._once, seconds))
                await asyncio.shield(self._joining)
            await self._submit(seconds)
            yield
        finally:
            for follower in self._followers:
                follower.cancel()
            # Shielded: a caller who leaves just as its request fails must not stop the abort.
            await asyncio.shield(self._leave())

    async def next_news(self) -> News:
        """Wait for a prompt's number with its next chunk or its output. Any failure raises."""
        news = await self._news.get()
        if isinstance(news, Exception):
            # A lost connection says nothing of the requests, which a retry may yet read.
            self._has_failed = not isinstance(news, BrokerError)
            raise news
        if isinstance(news[1], RequestOutput):
            self.outputs[news[0]] = news[1]
        return news

    async def _join(self, once: Once, seconds: float) -> None:
        self.id, self.created = await join_run(self._home, once, self._caller, seconds)

    async def _submit(self, seconds: float) -> None:
        order = self._order
        for number, prompt in enumerate(order.prompts):
            handle = await self._client.submit(
                prompt,
                order.params,
                priority=order.delivery.priority,
                request_id=f"{self.id}.{number}",
                stream=order.delivery.stream,
                expires_in=seconds,  # for when this gateway dies, and cannot abort it
            )
            self._followers.append(asyncio.create_task(self._follow(number, handle)))

    async def _follow(self, number: int, handle: AsyncRequestHandle) -> None:
        try:
            if self._order.delivery.stream:
                async with aclosing(handle.stream(timeout=None)) as chunks:
                    async for chunk in chunks:
                        self._news.put_nowait((number, chunk))
            output = await handle.result(None)
            if output.aborted:
                # Someone meant to stop it, so OpenAI's clients are told not to send it again.
                headers = {"x-should-retry": "false"}
                raise ApiError(503, "the request was aborted on the server", headers=headers)
            self._news.put_nowait((number, output))
        except Exception as error:
            self._news.put_nowait(error)

    async def _leave(self) -> None:
        ending: Ending = "failed" if self._has_failed else "abandoned"
        ending = "answered" if self.is_answered else ending
        is_useless = not self.is_answered
        if self._once and self._joining:
            try:
                async with asyncio.timeout(_CLEANUP_SECONDS):
                    await self._joining
                    is_useless = await leave_run(
                        self._home, self._once, self.id, self._caller, ending
                    )
            except ValidationError:  # the key was refused, so there is nothing to leave
                return
            except (BrokerError, QueueFullError, TimeoutError):
                logger.warning("%s is left as it is, since a retry may be reading it", self.id)
                return
        if is_useless:
            numbers = range(len(self._order.prompts))
            await self._client._abandon([f"{self.id}.{number}" for number in numbers])
