"""/v1/completions and /v1/chat/completions."""

from fastapi import APIRouter, Response

from dfastllm_producer.gateway.answer import Answer
from dfastllm_producer.gateway.bodies import read_object
from dfastllm_producer.gateway.context import Admitted, Call
from dfastllm_producer.gateway.openapi import CHAT_BODY, TEXT_BODY
from dfastllm_producer.openai.completion_request import Order
from dfastllm_producer.openai.requests import CHAT_URL, TEXT_URL

router = APIRouter(tags=["completions"])


@router.post(CHAT_URL, openapi_extra=CHAT_BODY)
async def create_chat_completion(call: Admitted) -> Response:
    """Answer a conversation."""
    return await _complete(call, CHAT_URL)


@router.post(TEXT_URL, openapi_extra=TEXT_BODY)
async def create_completion(call: Admitted) -> Response:
    """Continue one or more prompts, or fill the gap before a suffix."""
    return await _complete(call, TEXT_URL)


async def _complete(call: Call, url: str) -> Answer:
    settings = call.gateway.settings
    order = Order.parse(url, await read_object(call.request, settings), settings)
    return Answer(call, order, await call.gateway.queues.route(order.delivery.model))
