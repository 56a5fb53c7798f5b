"""Frees the replies that no caller can ask for again, many in one call to Redis."""

import asyncio
import logging
from collections.abc import Iterable

from dfastllm.broker.gateway.callers import expire_replies
from dfastllm.broker.redis.connection import Connection
from dfastllm.broker.requests import in_calls
from dfastllm.errors import DFastLLMError

logger = logging.getLogger(__name__)

_GATHER_SECONDS, _LAST_CALL_SECONDS = 0.1, 1.0


class ReplyCleaner:
    """One queue's. What it misses expires with the queue's retention."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._due: list[tuple[str, float]] = []
        self._task: asyncio.Task[None] | None = None

    def expire(self, request_ids: Iterable[str], seconds: float) -> None:
        """Have replies deleted so many seconds after their requests end."""
        self._due += [(request_id, seconds) for request_id in request_ids]
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._run())

    async def close(self) -> None:
        """Finish, unless Redis is away."""
        if self._task:
            await asyncio.wait([self._task], timeout=_LAST_CALL_SECONDS)
            self._task.cancel()

    async def _run(self) -> None:
        while self._due:
            await asyncio.sleep(_GATHER_SECONDS)
            due, self._due = self._due, []
            try:
                for call in in_calls(due):
                    await expire_replies(self._connection, call)
            except DFastLLMError as error:
                logger.warning("%d replies are left to expire: %s", len(due), error.message)
