"""/healthz, /readyz and /metrics. They need no key."""

import asyncio

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from dfastllm.errors import BrokerError
from dfastllm_producer.gateway.bodies import Json

router = APIRouter(tags=["operations"])

_READY_SECONDS = 2.0


@router.get("/healthz")
async def health() -> Response:
    """Pass while the process answers."""
    return Json({"status": "ok"})


@router.get("/readyz")
async def readiness(request: Request) -> Response:
    """Pass while Redis answers for every queue. Workers are not needed: requests can wait."""
    try:
        async with asyncio.timeout(_READY_SECONDS):
            await request.app.state.gateway.queues.routes()
    except TimeoutError:
        raise BrokerError(f"Redis has not answered for {_READY_SECONDS:g} s") from None
    return Json({"status": "ok"})


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    """Return this process's metrics and its queues' state, for Prometheus."""
    gateway = request.app.state.gateway
    await gateway.metrics.refresh(gateway.queues)
    return Response(generate_latest(gateway.metrics.registry), media_type=CONTENT_TYPE_LATEST)
