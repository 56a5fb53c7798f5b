"""/v1/completions and /v1/chat/completions."""

from fastapi import APIRouter, Response

from dfastllm_producer.gateway.bodies import read_object
from dfastllm_producer.gateway.completion_response import CompletionResponse
from dfastllm_producer.gateway.context import Authorized, RequestContext
from dfastllm_producer.gateway.openapi import CHAT_BODY, TEXT_BODY
from dfastllm_producer.openai.completion_request import CompletionRequest
from dfastllm_producer.openai.requests import CHAT_URL, TEXT_URL

router = APIRouter(tags=["completions"])


@router.post(CHAT_URL, openapi_extra=CHAT_BODY)
async def create_chat_completion(context: Authorized) -> Response:
    """Answer a conversation."""
    return await _complete(context, CHAT_URL)


@router.post(TEXT_URL, openapi_extra=TEXT_BODY)
async def create_completion(context: Authorized) -> Response:
    """Continue one or more prompts, or fill the gap before a suffix."""
    return await _complete(context, TEXT_URL)


async def _complete(context: RequestContext, url: str) -> CompletionResponse:
    settings = context.gateway.settings
    completion = CompletionRequest.parse(
        url, await read_object(context.request, settings), settings
    )
    return CompletionResponse(
        context, completion, await context.gateway.queues.route(completion.options.model)
    )
