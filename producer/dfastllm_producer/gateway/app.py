"""The FastAPI application."""

from importlib.metadata import version
from typing import Any, NoReturn

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from dfastllm_producer.gateway.context import Gateway
from dfastllm_producer.gateway.errors import ApiError
from dfastllm_producer.gateway.middleware import RequestMiddleware
from dfastllm_producer.gateway.routes import batches, completions, files, models, probes
from dfastllm_producer.openai.schemas import fault_at

# Also keeps FastAPI from documenting a 422, which is never sent.
_ERRORS: dict[int | str, dict[str, Any]] = {
    "default": {"description": 'An error: `{"error": {"message", "type", "param", "code"}}`'}
}


def create_app(gateway: Gateway) -> FastAPI:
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
    for resource in (completions, models, files, batches, probes):
        app.include_router(resource.router)
    return app


async def _no_route(request: Request, error: HTTPException) -> NoReturn:
    message = f"there is no route {request.method} {request.scope['path'][:200]}: see /docs"
    raise ApiError(error.status_code, message, headers=error.headers)


async def _bad_query(_: Request, error: RequestValidationError) -> NoReturn:
    first = error.errors()[0]
    raise fault_at(first["loc"][1:], first["msg"])
