"""The process: its application, its socket, its log, and an orderly end."""

import asyncio
import gc
import ipaddress
import logging
import signal
import socket
import sys
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from typing import Any, NoReturn

import uvicorn
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from dfastllm.errors import BrokerError, ValidationError
from dfastllm.settings import GatewaySettings, QueueSettings
from dfastllm_producer.gateway.context import Gateway
from dfastllm_producer.gateway.middleware import RequestMiddleware
from dfastllm_producer.gateway.protocol import BoundedProtocol
from dfastllm_producer.gateway.routes import router
from dfastllm_producer.openai.errors import ApiError
from dfastllm_producer.openai.schemas import fault_at

logger = logging.getLogger(__name__)

_BACKLOG = 4096
_ABORT_SECONDS = 3
_OBJECTS_BETWEEN_COLLECTIONS = 10_000

# Also keeps FastAPI from documenting a 422, which is never sent.
_ERRORS: dict[int | str, dict[str, Any]] = {
    "default": {"description": 'An error: `{"error": {"message", "type", "param", "code"}}`'}
}


def _create_app(gateway: Gateway) -> FastAPI:
    """Return the application that serves a gateway."""
    app = FastAPI(
        title="dfastllm",
        summary="OpenAI's API for diffusion language models",
        version=version("dfastllm"),
        responses=_ERRORS,
        redoc_url=None,
        redirect_slashes=False,
        exception_handlers={HTTPException: _no_route, RequestValidationError: _bad_query},
    )
    app.state.gateway = gateway
    app.add_middleware(RequestMiddleware, gateway=gateway)
    app.include_router(router)
    return app


async def _no_route(request: Request, error: HTTPException) -> NoReturn:
    path = request.scope["path"][:200]
    lacks_v1 = error.status_code == 404 and path.split("/")[1:].count("v1") != 1
    cure = "end an OpenAI client's base_url with one /v1, or see" if lacks_v1 else "see"
    message = f"there is no route {request.method} {path}: {cure} /docs"
    raise ApiError(error.status_code, message, headers=error.headers)


async def _bad_query(_: Request, error: RequestValidationError) -> NoReturn:
    first = error.errors()[0]
    raise fault_at(first["loc"][1:], first["msg"])


class _Server(uvicorn.Server):
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        protocol: Any = partial(BoundedProtocol, gateway.settings, gateway.metrics, {})
        config = uvicorn.Config(
            _create_app(gateway),
            http=protocol,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            backlog=_BACKLOG,
            timeout_graceful_shutdown=round(gateway.settings.drain_seconds) + _ABORT_SECONDS,
        )
        super().__init__(config)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Take nothing new. Requests that outlast the drain are aborted, and their callers told."""
        seconds = self._gateway.settings.drain_seconds
        logger.info("Stopping; open requests get %g s", seconds)
        asyncio.get_running_loop().call_later(seconds, self._gateway.open_requests.cancel_all)
        await super().shutdown(sockets)


def serve(queue: QueueSettings, settings: GatewaySettings) -> None:
    """Run a gateway until SIGTERM or SIGINT."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", force=True)
    for name in ("dfastllm", "dfastllm_producer"):
        logging.getLogger(name).setLevel(settings.log_level.upper())
    # Each caller takes a descriptor, and the usual allowance is 1,024.
    with suppress(ImportError, ValueError, OSError):  # Windows has no such limit
        import resource

        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # While a thread parses a batch, the loop waits this long after each of its system calls.
    sys.setswitchinterval(0.0005)
    # JSON of many small values holds up the loop, and most of that time would go to collections.
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    asyncio.run(_serve(Gateway(queue, settings)))


async def _serve(gateway: Gateway) -> None:
    server = _Server(gateway)
    # uvicorn repeats the signal as it returns, which by default would end us before the clean-up.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, server.handle_exit)
    with _listen(gateway.settings) as listener:
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(c) for c in (_probe(gateway), gateway.reconciler.run())]
                await server.serve([listener])
                for task in tasks:
                    task.cancel()
        finally:
            await gateway.queues.close()


async def _probe(gateway: Gateway) -> None:
    try:
        await gateway.queues.routes()
        await gateway.accounts.refresh()
    except BrokerError as error:
        logger.warning("Not ready: %s", error.message)


def _listen(settings: GatewaySettings) -> socket.socket:
    host, port = settings.gateway_host, settings.gateway_port
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, TypeError) as error:
        reason = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        message = f"cannot listen on {host}:{port} ({reason}): correct --host or --port"
        raise ValidationError(message) from None
    # Connections inherit it. Without it, a body can trail its headers by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    address, port, *_ = listener.getsockname()
    if not settings.api_key and not ipaddress.ip_address(address).is_loopback:
        if not settings.allow_anonymous:
            listener.close()
            raise ValidationError(
                f"anyone who can reach {address} could use the models and read each other's files: "
                "give a key in DFASTLLM_API_KEY or --api-key, or else pass --allow-anonymous"
            )
        logger.warning("Anyone who can reach %s may use the models: give --api-key", address)
    logger.info("Listening on http://%s:%d", f"[{address}]" if ":" in address else address, port)
    return listener
