"""The HTTP routes. Those under /v1 need a key, and the probes and /metrics do not."""

import asyncio
import hashlib
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from functools import partial
from typing import Annotated, Any, Literal, NoReturn
from urllib.parse import quote

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from dfastllm.api.defaults import MODEL_FIELDS
from dfastllm.broker.gateway_records import StoredRecord
from dfastllm.broker.row_wire import encode_questions
from dfastllm.broker.wire import Envelope
from dfastllm.errors import BrokerError, ValidationError
from dfastllm_producer.gateway import openapi, systemone
from dfastllm_producer.gateway.bodies import (
    MAX_OVERHEAD_BYTES,
    MultipartForm,
    read_object,
    read_pieces,
    too_large,
)
from dfastllm_producer.gateway.completion_response import CompletionResponse
from dfastllm_producer.gateway.context import Authorized, Gateway, RequestContext
from dfastllm_producer.gateway.encoding import Json
from dfastllm_producer.gateway.queues import ModelRoute
from dfastllm_producer.gateway.records import Batch, File, FileWriter, new_id, read_content
from dfastllm_producer.gateway.systemone import DEFAULT_MODEL, NO_IMAGES, SystemOneBody
from dfastllm_producer.openai.answers import list_body, model_body
from dfastllm_producer.openai.completion_request import (
    CompletionRequest,
    default_fields,
    open_length,
)
from dfastllm_producer.openai.errors import ApiError
from dfastllm_producer.openai.responses import NOTHING_STORED
from dfastllm_producer.openai.schemas import (
    CHAT_URL,
    DECISIONS_URL,
    KEEP_SECONDS,
    RESPONSES_URL,
    SCORE_URL,
    SYSTEMONE_URL,
    TEXT_URL,
    CompletionOptions,
    NewBatch,
    NewFile,
    checked,
)

router = APIRouter()

_CLEANUP_SECONDS = 2.0

_READY_SECONDS = 2.0


@router.post(CHAT_URL, tags=["completions"], openapi_extra=openapi.CHAT_BODY)
async def create_chat_completion(context: Authorized) -> Response:
    """Answer a conversation."""
    return await _complete(context, CHAT_URL)


@router.post(TEXT_URL, tags=["completions"], openapi_extra=openapi.TEXT_BODY)
async def create_completion(context: Authorized) -> Response:
    """Continue one or more prompts, or fill the gap before a suffix."""
    return await _complete(context, TEXT_URL)


@router.post(RESPONSES_URL, tags=["completions"], openapi_extra=openapi.RESPONSES_BODY)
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


@router.post(DECISIONS_URL, tags=["decisions"], openapi_extra=openapi.DECISION_BODY)
async def create_decision(context: Authorized) -> Response:
    """Answer typed questions about an input, in OpenAI's format."""
    return await _complete(context, DECISIONS_URL)


@router.post(
    SYSTEMONE_URL,
    tags=["decisions"],
    openapi_extra=openapi.SYSTEMONE_BODY,
    responses=openapi.SYSTEMONE_ERRORS,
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


@router.post(SCORE_URL, tags=["scores"], openapi_extra=openapi.SCORE_BODY)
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


@router.get("/v1/models", tags=["models"])
async def list_models(context: Authorized) -> Response:
    """List the models, with their live workers. One that has none still takes requests."""
    queues = context.gateway.queues
    names = dict.fromkeys(name for route in await queues.routes() for name in route.models)
    models = [_model(context, name, await queues.route(name)) for name in names]
    listed = [systemone.model_body(each["id"], each["created"]) for each in models]
    return Json(list_body(models) | {"models": listed})


@router.get("/v1/models/{model:path}", tags=["models"])
async def retrieve_model(context: Authorized, model: str) -> Response:
    """Describe a model."""
    return Json(_model(context, model, await context.gateway.queues.route(model)))


def _model(context: RequestContext, name: str, route: ModelRoute) -> dict[str, Any]:
    return model_body(route.shown_name(name), context.gateway.started_at, route.workers)


@router.post("/v1/files", tags=["files"], openapi_extra=openapi.FILE_BODY)
async def create_file(context: Authorized) -> Response:
    """Upload the input of a batch."""
    file_id, file = new_id("file-"), None
    quota = context.limits.storage_bytes
    writer = FileWriter(context.records, file_id, needs_room=True, quota=quota)
    try:
        file = await _receive_file(context, writer)
    finally:
        if file is None or file.id != file_id:
            with suppress(BrokerError, TimeoutError):  # its chunks expire anyway
                async with asyncio.timeout(_CLEANUP_SECONDS):
                    await context.records.delete_file(file_id)
    return Json(file.body())


@router.get("/v1/files", tags=["files"])
async def list_files(
    context: Authorized,
    after: str = "",
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
    order: Literal["asc", "desc"] = "desc",
    purpose: str | None = None,
) -> Response:
    """List the caller's files."""
    records = context.records.scan("file", after, newest_first=order == "desc")
    files = (File.decode(record.info) async for record in records)
    return await _page(
        (file.body() async for file in files if purpose in (None, file.purpose)), limit
    )


@router.get("/v1/files/{file_id}", tags=["files"])
async def retrieve_file(context: Authorized, file_id: str) -> Response:
    """Describe a file."""
    return Json((await _find_file(context, file_id)).body())


@router.get("/v1/files/{file_id}/content", tags=["files"])
async def retrieve_file_content(context: Authorized, file_id: str) -> Response:
    """Download a file."""
    file = await _find_file(context, file_id)
    headers = {
        "Content-Length": str(file.size),
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(file.filename, safe='')}",
        "X-Content-Type-Options": "nosniff",
    }
    content = read_content(context.records, file.id, file.num_chunks)
    return StreamingResponse(content, headers=headers, media_type="application/octet-stream")


@router.delete("/v1/files/{file_id}", tags=["files"])
async def delete_file(context: Authorized, file_id: str) -> Response:
    """Delete a file. Batches that were created from it go on."""
    file = await _find_file(context, file_id)
    await context.records.delete_file(file.id)
    return Json(file.deleted_body())


async def _find_file(context: RequestContext, file_id: str) -> File:
    """Return one of the caller's files. Another's is as unknown as one that never was."""
    if record := await context.records.get("file", file_id):
        return File.decode(record.info)
    raise ApiError(404, f"there is no file {file_id[:200]!r}", param="file_id")


async def _receive_file(context: RequestContext, writer: FileWriter) -> File:
    settings = context.gateway.settings
    form = MultipartForm(context.request.headers.get("content-type"))
    limit, digest = settings.max_upload_bytes, hashlib.sha256()
    refusal = too_large("file", limit)
    body = read_pieces(
        context.request, limit + MAX_OVERHEAD_BYTES, refusal, settings.request_timeout
    )
    async with aclosing(body):
        async for piece in body:
            data = form.feed(piece)
            if writer.size + len(data) > limit:
                raise refusal
            digest.update(data)
            await writer.write(data)

    fields = checked(NewFile, form.fields())
    if form.filename is None or not writer.size:
        fault = "file is required" if form.filename is None else "the file is empty"
        raise ValidationError(fault, field="file")
    seconds = fields.expires_after.seconds
    idempotency_key = context.idempotency_key(
        f"{digest.hexdigest()} {seconds} {form.filename}".encode()
    )
    return await writer.publish(form.filename, fields.purpose, seconds, idempotency_key)


async def _page(items: AsyncGenerator[dict[str, Any]], limit: int) -> Json:
    """Return the first `limit` items as a list that says whether there are more."""
    shown: list[dict[str, Any]] = []
    async with aclosing(items):
        async for item in items:
            if len(shown) == limit:
                return Json(list_body(shown, has_more=True))
            shown.append(item)
    return Json(list_body(shown))


@router.post("/v1/batches", tags=["batches"], openapi_extra=openapi.BATCH_BODY)
async def create_batch(context: Authorized) -> Response:
    """Run the requests in an uploaded file."""
    # This only records what is wanted. The `BatchReconciler` does it.
    settings, now = context.gateway.settings, int(time.time())
    wanted = await read_object(context.request, settings, partial(checked, NewBatch))
    file_id = wanted.input_file_id
    # A missing file is not refused yet: a retry must find its batch even if the file has gone.
    stored = await context.records.get("file", file_id)
    file = File.decode(stored.info) if stored else None
    if file and file.purpose != "batch":
        message = f"{file_id} has the purpose {file.purpose}, and a batch needs batch"
        raise ValidationError(message, field="input_file_id")
    batch = Batch(
        id=new_id("batch_"),
        owner=context.owner,
        endpoint=wanted.endpoint,
        input_file_id=file_id,
        input_chunks=file.num_chunks if file else 0,
        completion_window=wanted.completion_window,
        metadata=wanted.metadata,
        default_fields=default_fields(wanted.endpoint, settings),
        unset=Envelope(MODEL_FIELDS, open_length(wanted.endpoint, settings)).encode(),
        most_urgent_priority=context.limits.most_urgent_priority,
        max_answer_bytes=settings.max_answer_bytes,
        taught=encode_questions(context.gateway.taught) if context.gateway.taught else "",
        output_seconds=wanted.output_expires_after.seconds,
        request_id=context.request.state.headers["x-request-id"],
        quota=context.limits.storage_bytes,
        input_bytes=file.size if file else 0,
        created_at=now,
        expires_at=now + wanted.window_seconds,
    )
    seconds = wanted.window_seconds + KEEP_SECONDS
    idempotency_key = context.idempotency_key(wanted.model_dump_json().encode())
    record = await context.records.add_batch(
        batch.id,
        batch.encode(),
        seconds,
        file_id,
        idempotency_key,
        batch.input_bytes,
        batch.quota,
    )
    if record is None:
        raise ApiError(404, f"there is no file {file_id!r}", param="input_file_id")
    context.gateway.reconciler.wake()
    return Json(Batch.of(record).body())


@router.get("/v1/batches", tags=["batches"])
async def list_batches(
    context: Authorized, after: str = "", limit: Annotated[int, Query(ge=1, le=100)] = 20
) -> Response:
    """List the caller's batches, newest first."""
    records = context.records.scan("batch", after)
    return await _page((Batch.of(record).body() async for record in records), limit)


@router.get("/v1/batches/{batch_id}", tags=["batches"])
async def retrieve_batch(context: Authorized, batch_id: str) -> Response:
    """Describe a batch."""
    return Json(_found_batch(await context.records.get("batch", batch_id), batch_id).body())


@router.post("/v1/batches/{batch_id}/cancel", tags=["batches"])
async def cancel_batch(context: Authorized, batch_id: str) -> Response:
    """Stop a batch. It keeps the results that it has."""
    batch = _found_batch(await context.records.cancel_batch(batch_id), batch_id)
    if batch.cancelling_at is None:
        raise ValidationError(f"the batch can no longer be cancelled: it is {batch.status}")
    context.gateway.reconciler.wake()
    return Json(batch.body())


def _found_batch(record: StoredRecord | None, batch_id: str) -> Batch:
    if record is None:
        raise ApiError(404, f"there is no batch {batch_id[:200]!r}", param="batch_id")
    return Batch.of(record)


@router.get("/healthz", tags=["operations"])
async def health() -> Response:
    """Pass while the process answers."""
    return Json({"status": "ok"})


@router.get("/readyz", tags=["operations"])
async def readiness(request: Request) -> Response:
    """Pass while Redis answers for every queue. Workers are not needed: requests can wait."""
    try:
        async with asyncio.timeout(_READY_SECONDS):
            await request.app.state.gateway.queues.routes()
    except TimeoutError:
        raise BrokerError(f"Redis has not answered for {_READY_SECONDS:g} s") from None
    return Json({"status": "ok"})


@router.get("/metrics", tags=["operations"])
async def metrics(request: Request) -> Response:
    """Return this process's metrics and its queues' state, for Prometheus."""
    gateway = request.app.state.gateway
    await gateway.metrics.refresh(gateway.queues)
    return Response(generate_latest(gateway.metrics.registry), media_type=CONTENT_TYPE_LATEST)
