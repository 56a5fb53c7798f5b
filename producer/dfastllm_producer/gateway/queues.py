"""The queues behind the gateway, and which model each one serves."""

import asyncio
import logging
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from dfastllm.api.validation import check_name, invalid
from dfastllm.broker.gateway_calls import expire_replies
from dfastllm.broker.redis.connection import Connection
from dfastllm.broker.requests import in_calls
from dfastllm.broker.stats import serving_workers
from dfastllm.errors import BrokerError, DFastLLMError, ModelNotFoundError
from dfastllm.settings import QueueSettings
from dfastllm_producer.client.async_client import InternalClient

logger = logging.getLogger(__name__)

_FRESH_SECONDS = 1.0
_GATHER_SECONDS, _LAST_CALL_SECONDS = 0.1, 1.0


@dataclass(frozen=True, slots=True)
class ModelRoute:
    """A queue, as it was last seen.

    Attributes:
        queue: Its name.
        aliases: The names that the operator gave its model.
        served: The names that its workers give it; with none alive, the last one's.
        workers: How many are alive.
    """

    queue: str
    aliases: Sequence[str]
    served: Sequence[str]
    workers: int

    @property
    def models(self) -> Sequence[str]:
        """The names to show. Aliases hide the workers' own, which may be a folder."""
        return self.aliases or self.served

    def shown_name(self, requested: str) -> str:
        """Return the model's name for an answer."""
        return requested if requested in self.models or not self.models else self.models[0]


class ReplyCleaner:
    """Frees the replies that no caller can ask for again, many in one call to Redis.

    What it misses expires with its queue's retention.
    """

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


class Queues:
    """A client for each queue.

    Args:
        settings: What they share.
        entries: Each is QUEUE or MODEL=QUEUE. With none, the queue that `settings` names.

    Attributes:
        home: The connection to the first queue, which also holds the gateway's own keys.
    """

    def __init__(self, settings: QueueSettings, entries: Sequence[str]) -> None:
        self._settings = settings
        self._aliases: dict[str, list[str]] = {}
        for entry in entries or [settings.queue]:
            model, has_model, queue = entry.rpartition("=")
            taken = [alias for aliases in self._aliases.values() for alias in aliases]
            if has_model and (not model or model in taken):
                raise invalid("queue", entry, "must have a model name of its own before the '='")
            aliases = self._aliases.setdefault(check_name("queue", queue), [])
            aliases += [model] if has_model else []
        self._clients: dict[str, InternalClient] = {}
        self._cleaners: dict[str, ReplyCleaner] = {}
        self._routes: list[ModelRoute] = []
        self._stale_at = 0.0
        self.home = self.connection(next(iter(self._aliases)))

    def client(self, queue: str) -> InternalClient:
        """Return a queue's client."""
        if queue not in self._clients:
            self._clients[queue] = InternalClient(
                self._settings.model_copy(update={"queue": queue})
            )
        return self._clients[queue]

    def connection(self, queue: str) -> Connection:
        """Return the connection under a queue's client."""
        return self.client(queue).session.connection

    def cleaner(self, queue: str) -> ReplyCleaner:
        """Return what frees a queue's replies."""
        if queue not in self._cleaners:
            self._cleaners[queue] = ReplyCleaner(self.connection(queue))
        return self._cleaners[queue]

    async def routes(self) -> list[ModelRoute]:
        """Read every queue's state from Redis."""
        # Set first, so that a burst of requests uses the old routes and does not read them each.
        self._stale_at = time.monotonic() + _FRESH_SECONDS
        self._routes = list(await asyncio.gather(*map(self._read_route, self._aliases)))
        return self._routes

    async def route(self, model: str, *, or_first: bool = False) -> ModelRoute:
        """Return the queue that serves a model, or else the first queue if that is allowed.

        Raises:
            ModelNotFoundError: If none does.
        """
        is_fresh = time.monotonic() < self._stale_at
        if is_fresh and (route := _match(self._routes, model, or_first)):
            return route
        routes = await self.routes()
        if route := _match(routes, model, or_first):
            return route
        names = [name for route in routes for name in route.models or [route.queue]]
        raise ModelNotFoundError(
            f"there is no model {model[:200]!r}: the models are {', '.join(names)}",
            requested_model=model,
            available_models=names,
        )

    async def refreshed(self, route: ModelRoute) -> ModelRoute:
        """Return a route as it is now that a worker has answered on it."""
        known = {each.queue: each for each in self._routes}
        if time.monotonic() >= self._stale_at or not known[route.queue].workers:
            known = {each.queue: each for each in await self.routes()}
        return known[route.queue]

    async def lacks_workers(self, queue: str) -> bool:
        """Return whether a queue is known to have no worker. It waits only briefly for Redis."""
        with suppress(BrokerError, TimeoutError):
            async with asyncio.timeout(_FRESH_SECONDS):
                return not (await self._read_route(queue)).workers
        return False

    async def close(self) -> None:
        """Close every client."""
        await asyncio.gather(*(cleaner.close() for cleaner in self._cleaners.values()))
        await asyncio.gather(*(client.close() for client in self._clients.values()))

    async def _read_route(self, queue: str) -> ModelRoute:
        live, last = await serving_workers(self.connection(queue))
        served = sorted({worker.model for worker in live or ([last] if last else [])})
        return ModelRoute(queue, self._aliases[queue], served, len(live))


def _match(routes: Sequence[ModelRoute], model: str, or_first: bool) -> ModelRoute | None:
    # Of two queues with one model, the one with workers: the other is being retired.
    named = [route for route in routes if model in route.aliases] or sorted(
        (route for route in routes if model in route.served), key=lambda route: not route.workers
    )
    named += [route for route in routes if model == route.queue]
    named += routes[:1] if or_first else []
    # Nobody knows the model of a queue that has never had a worker, and a scaler that starts
    # from zero waits for a request.
    if len(routes) == 1 and not routes[0].models:
        return routes[0]
    return named[0] if named else None
