"""The routes that answer typed questions: OpenAI's /v1/decisions, and TypeSafe's /v1/systemone."""

from functools import partial
from typing import Any

from fastapi import APIRouter, Response

from dfastllm.errors import ValidationError
from dfastllm_producer.gateway.bodies import read_object
from dfastllm_producer.gateway.completion_response import CompletionResponse
from dfastllm_producer.gateway.context import Authorized, Gateway
from dfastllm_producer.gateway.openapi import DECISION_BODY, SYSTEMONE_BODY, SYSTEMONE_ERRORS
from dfastllm_producer.gateway.routes.completions import complete
from dfastllm_producer.gateway.systemone import DEFAULT_MODEL, NO_IMAGES, SystemOneBody
from dfastllm_producer.openai.completion_request import CompletionRequest
from dfastllm_producer.openai.schemas import (
    DECISIONS_URL,
    SYSTEMONE_URL,
    CompletionOptions,
    checked,
)

router = APIRouter(tags=["decisions"])


@router.post(DECISIONS_URL, openapi_extra=DECISION_BODY)
async def create_decision(context: Authorized) -> Response:
    """Answer typed questions about an input, in OpenAI's format."""
    return await complete(context, DECISIONS_URL)


@router.post(SYSTEMONE_URL, openapi_extra=SYSTEMONE_BODY, responses=SYSTEMONE_ERRORS)
async def system_one(context: Authorized) -> Response:
    """Answer typed questions about a state, in TypeSafe's format."""
    gateway = context.gateway
    if context.request.headers.get("content-type", "").startswith("multipart/"):
        raise ValidationError(f"assets is not supported: {NO_IMAGES}", field="assets")
    completion = await read_object(context.request, gateway.settings, partial(_parse, gateway))
    model = completion.options.model
    route = await gateway.queues.route(model, or_first=model == DEFAULT_MODEL)
    return CompletionResponse(context, completion, route)


def _parse(gateway: Gateway, body: dict[str, Any]) -> CompletionRequest:
    options = checked(CompletionOptions, {name: body.get(name) for name in ("model", "priority")})
    asked = checked(SystemOneBody, body)
    asked.fill_instructions(gateway.taught)
    return CompletionRequest.of_body(
        SYSTEMONE_URL, asked, options, gateway.settings, gateway.taught
    )
