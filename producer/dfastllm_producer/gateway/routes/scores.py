"""/v1/score, which is our own."""

from functools import partial

from fastapi import APIRouter, Response

from dfastllm_producer.gateway.bodies import read_object
from dfastllm_producer.gateway.completion_response import CompletionResponse
from dfastllm_producer.gateway.context import Authorized
from dfastllm_producer.gateway.openapi import SCORE_BODY
from dfastllm_producer.openai.completion_request import CompletionRequest
from dfastllm_producer.openai.schemas import SCORE_URL

router = APIRouter(tags=["scores"])


@router.post(SCORE_URL, openapi_extra=SCORE_BODY)
async def create_score(context: Authorized) -> Response:
    """Return how likely each of some continuations of a prompt is."""
    settings = context.gateway.settings
    parse = partial(CompletionRequest.of_scores, settings=settings)
    completion = await read_object(context.request, settings, parse)
    return await CompletionResponse.routed(context, completion)
