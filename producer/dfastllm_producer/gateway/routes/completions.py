"""The routes that a model answers: completions, responses, decisions and scores."""

from functools import partial
from typing import Any, NoReturn

from fastapi import APIRouter, Response

from dfastllm.errors import ValidationError
from dfastllm_producer.gateway.bodies import read_object
from dfastllm_producer.gateway.completion_response import CompletionResponse
from dfastllm_producer.gateway.context import Authorized, Gateway, RequestContext
from dfastllm_producer.gateway.openapi import (
    CHAT_BODY,
    DECISION_BODY,
    RESPONSES_BODY,
    SCORE_BODY,
    SYSTEMONE_BODY,
    SYSTEMONE_ERRORS,
    TEXT_BODY,
)
from dfastllm_producer.gateway.systemone import DEFAULT_MODEL, NO_IMAGES, SystemOneBody
from dfastllm_producer.openai.completion_request import CompletionRequest
from dfastllm_producer.openai.responses_schemas import NOTHING_STORED
from dfastllm_producer.openai.schemas import (
    CHAT_URL,
    DECISIONS_URL,
    RESPONSES_URL,
    SCORE_URL,
    SYSTEMONE_URL,
    TEXT_URL,
    CompletionOptions,
    checked,
)

router = APIRouter()


@router.post(CHAT_URL, tags=["completions"], openapi_extra=CHAT_BODY)
async def create_chat_completion(context: Authorized) -> Response:
    """Answer a conversation."""
    return await _complete(context, CHAT_URL)


@router.post(TEXT_URL, tags=["completions"], openapi_extra=TEXT_BODY)
async def create_completion(context: Authorized) -> Response:
    """Continue one or more prompts, or fill the gap before a suffix."""
    return await _complete(context, TEXT_URL)


@router.post(RESPONSES_URL, tags=["completions"], openapi_extra=RESPONSES_BODY)
async def create_response(context: Authorized) -> Response:
    """Answer a conversation in the Responses API's format. Nothing is stored."""
    return await _complete(context, RESPONSES_URL)


@router.api_route(
    RESPONSES_URL + "/resp_{rest:path}",
    methods=["GET", "POST", "DELETE"],
    include_in_schema=False,
    response_model=None,
)
async def stored_response(context: Authorized) -> NoReturn:
    """Say why a response cannot be fetched, cancelled or deleted."""
    raise ValidationError(f"{NOTHING_STORED}: keep the answer that /v1/responses gives")


@router.post(DECISIONS_URL, tags=["decisions"], openapi_extra=DECISION_BODY)
async def create_decision(context: Authorized) -> Response:
    """Answer typed questions about an input, in OpenAI's format."""
    return await _complete(context, DECISIONS_URL)


@router.post(
    SYSTEMONE_URL, tags=["decisions"], openapi_extra=SYSTEMONE_BODY, responses=SYSTEMONE_ERRORS
)
async def system_one(context: Authorized) -> Response:
    """Answer typed questions about a state, in TypeSafe's format."""
    gateway = context.gateway
    if context.request.headers.get("content-type", "").startswith("multipart/"):
        raise ValidationError(f"assets is not supported: {NO_IMAGES}", field="assets")
    completion = await read_object(
        context.request, gateway.settings, partial(_parse_system_one, gateway)
    )
    model = completion.options.model
    route = await gateway.queues.route(model, or_first=model == DEFAULT_MODEL)
    return CompletionResponse(context, completion, route)


@router.post(SCORE_URL, tags=["scores"], openapi_extra=SCORE_BODY)
async def create_score(context: Authorized) -> Response:
    """Return how likely each of some continuations of a prompt is."""
    settings = context.gateway.settings
    parse = partial(CompletionRequest.of_scores, settings=settings)
    completion = await read_object(context.request, settings, parse)
    return await CompletionResponse.routed(context, completion)


async def _complete(context: RequestContext, url: str) -> CompletionResponse:
    """Answer a body that a batch's line could hold too."""
    gateway = context.gateway
    parse = partial(CompletionRequest.parse, url, settings=gateway.settings, taught=gateway.taught)
    completion = await read_object(context.request, gateway.settings, parse)
    return await CompletionResponse.routed(context, completion)


def _parse_system_one(gateway: Gateway, body: dict[str, Any]) -> CompletionRequest:
    options = checked(CompletionOptions, {name: body.get(name) for name in ("model", "priority")})
    asked = checked(SystemOneBody, body)
    asked.fill_instructions(gateway.taught)
    return CompletionRequest.of_body(
        SYSTEMONE_URL, asked, options, gateway.settings, gateway.taught
    )
