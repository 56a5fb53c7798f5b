"""Joins the calls that many tasks make to Redis into a few."""

import asyncio
import copy
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from dfastllm.broker.requests import MAX_CALL_BYTES
from dfastllm.broker.tasks import cancel_all
from dfastllm.errors import BrokerError, DFastLLMError

Item = TypeVar("Item")
Answer = TypeVar("Answer")

MOST_ITEMS = 200
# A call that is large, lost or being retried holds up the next for no longer than this.
_PATIENCE_SECONDS = 0.05


@dataclass(eq=False, slots=True)
class _Asked(Generic[Item, Answer]):
    item: Item
    size: int
    answer: asyncio.Future[Answer]
    call: asyncio.Task[None] | None = None


class Batcher(Generic[Item, Answer]):
    """Sends an item at once if no call is in flight, and otherwise with the others that wait.

    Args:
        send: Makes one call, and returns an answer for each item, or for the first few.
    """

    def __init__(self, send: Callable[[list[Item]], Awaitable[Sequence[Answer]]]) -> None:
        self._send = send
        self._waiting: deque[_Asked[Item, Answer]] = deque()
        self._calls: dict[asyncio.Task[None], list[_Asked[Item, Answer]]] = {}
        self._dispatcher: asyncio.Task[None] | None = None
        self._is_closed = False

    async def ask(self, item: Item, size: int = 0) -> Answer:
        """Return the answer for an item of `size` bytes. If cancelled, it may still be sent."""
        if self._is_closed:
            raise BrokerError("the client is closed")
        answer: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        self._waiting.append(asked := _Asked(item, size, answer))
        self._wake()
        try:
            return await answer
        except asyncio.CancelledError:
            if asked.call and all(each.answer.done() for each in self._calls.get(asked.call, ())):
                asked.call.cancel()  # nobody is left to retry it for
            raise

    def calls_with(self, is_wanted: Callable[[Item], bool]) -> list[asyncio.Task[None]]:
        """Return the calls in flight that carry a certain kind of item."""
        return [c for c, batch in self._calls.items() if any(is_wanted(a.item) for a in batch)]

    async def close(self) -> None:
        """Stop. Whoever still waits gets a `BrokerError`."""
        self._is_closed = True
        for batch in (self._waiting, *self._calls.values()):
            _fail(batch, BrokerError("the client is closed"))
        await cancel_all([*self._calls, *filter(None, [self._dispatcher])])

    def _wake(self) -> None:
        if self._waiting and (self._dispatcher is None or self._dispatcher.done()):
            self._dispatcher = asyncio.create_task(self._dispatch())

    async def _dispatch(self) -> None:
        while batch := self._take():
            call = asyncio.create_task(self._call(batch))
            self._calls[call] = batch
            call.add_done_callback(self._calls.pop)
            for asked in batch:
                asked.call = call
            await asyncio.wait([call], timeout=_PATIENCE_SECONDS)

    def _take(self) -> list[_Asked[Item, Answer]]:
        batch: list[_Asked[Item, Answer]] = []
        size = 0
        while self._waiting and len(batch) < MOST_ITEMS:
            if batch and size + self._waiting[0].size > MAX_CALL_BYTES:
                break
            if not (asked := self._waiting.popleft()).answer.done():
                batch.append(asked)
                size += asked.size
        return batch

    async def _call(self, batch: list[_Asked[Item, Answer]]) -> None:
        try:
            answers = await self._send([asked.item for asked in batch])
        except Exception as error:
            _fail(batch, error)
            return
        for asked, answer in zip(batch, answers, strict=False):
            if not asked.answer.done():
                asked.answer.set_result(answer)
        self._waiting.extendleft(reversed(batch[len(answers) :]))
        self._wake()


def _fail(batch: Iterable[_Asked[Any, Any]], error: Exception) -> None:
    """Each gets an error of its own, on which it can put its request's id."""
    for asked in batch:
        if not asked.answer.done():
            own = copy.copy(error) if isinstance(error, DFastLLMError) else error
            # Once Dask has installed tblib, a copy shares its attributes with the original.
            own.__dict__, own.__cause__ = vars(error).copy(), error.__cause__
            asked.answer.set_exception(own)
