"""/v1/models."""

from typing import Any

from fastapi import APIRouter, Response

from dfastllm_producer.gateway.bodies import Json
from dfastllm_producer.gateway.context import Admitted, Call
from dfastllm_producer.gateway.queues import Route
from dfastllm_producer.openai.replies import list_body, model_body

router = APIRouter(tags=["models"])


@router.get("/v1/models")
async def list_models(call: Admitted) -> Response:
    """List the models, with their live workers. One that has none still takes requests."""
    queues = call.gateway.queues
    names = dict.fromkeys(name for route in await queues.routes() for name in route.models)
    models = [_model(call, name, await queues.route(name)) for name in names]
    return Json(list_body(models))


@router.get("/v1/models/{model:path}")
async def retrieve_model(call: Admitted, model: str) -> Response:
    """Describe a model."""
    return Json(_model(call, model, await call.gateway.queues.route(model)))


def _model(call: Call, name: str, route: Route) -> dict[str, Any]:
    return model_body(route.shown_name(name), call.gateway.started_at, route.workers)
