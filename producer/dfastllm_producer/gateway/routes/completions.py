"""The routes that generate: /v1/chat/completions, /v1/completions and /v1/responses."""

from functools import partial
from typing import NoReturn

from fastapi import APIRouter, Response

from dfastllm.errors import ValidationError
from dfastllm_producer.gateway.bodies import read_object
from dfastllm_producer.gateway.completion_response import CompletionResponse
from dfastllm_producer.gateway.context import Authorized, RequestContext
from dfastllm_producer.gateway.openapi import CHAT_BODY, RESPONSES_BODY, TEXT_BODY
from dfastllm_producer.openai.completion_request import CompletionRequest
from dfastllm_producer.openai.responses_schemas import NOTHING_STORED
from dfastllm_producer.openai.schemas import CHAT_URL, RESPONSES_URL, TEXT_URL

router = APIRouter(tags=["completions"])


@router.post(CHAT_URL, openapi_extra=CHAT_BODY)
async def create_chat_completion(context: Authorized) -> Response:
    """Answer a conversation."""
    return await complete(context, CHAT_URL)


@router.post(TEXT_URL, openapi_extra=TEXT_BODY)
async def create_completion(context: Authorized) -> Response:
    """Continue one or more prompts, or fill the gap before a suffix."""
    return await complete(context, TEXT_URL)


@router.post(RESPONSES_URL, openapi_extra=RESPONSES_BODY)
async def create_response(context: Authorized) -> Response:
    """Answer a conversation in the Responses API's format. Nothing is stored."""
    return await complete(context, RESPONSES_URL)


@router.api_route(
    RESPONSES_URL + "/resp_{rest:path}",
    methods=["GET", "POST", "DELETE"],
    include_in_schema=False,
    response_model=None,
)
async def stored_response(context: Authorized) -> NoReturn:
    """Say why a response cannot be fetched, cancelled or deleted."""
    raise ValidationError(f"{NOTHING_STORED}: keep the answer that /v1/responses gives")


async def complete(context: RequestContext, url: str) -> CompletionResponse:
    """Answer a body that a batch's line could hold too."""
    gateway = context.gateway
    parse = partial(CompletionRequest.parse, url, settings=gateway.settings, taught=gateway.taught)
    completion = await read_object(context.request, gateway.settings, parse)
    return await CompletionResponse.routed(context, completion)
