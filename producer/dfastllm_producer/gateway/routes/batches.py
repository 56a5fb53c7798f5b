"""/v1/batches. These routes only record what is wanted; the `BatchReconciler` does it."""

import time
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query, Response

from dfastllm.api.defaults import MODEL_FIELDS
from dfastllm.broker.gateway.records import StoredRecord
from dfastllm.broker.row_wire import encode_questions
from dfastllm.broker.wire import Envelope
from dfastllm.errors import ValidationError
from dfastllm_producer.gateway.batches.batch import Batch
from dfastllm_producer.gateway.bodies import Json, page, read_object
from dfastllm_producer.gateway.context import Authorized
from dfastllm_producer.gateway.errors import ApiError
from dfastllm_producer.gateway.files import File
from dfastllm_producer.gateway.openapi import BATCH_BODY
from dfastllm_producer.gateway.stored import new_id
from dfastllm_producer.openai.completion_request import default_fields, open_length
from dfastllm_producer.openai.schemas import KEEP_SECONDS, NewBatch, checked

router = APIRouter(tags=["batches"])


@router.post("/v1/batches", openapi_extra=BATCH_BODY)
async def create_batch(context: Authorized) -> Response:
    """Run the requests in an uploaded file."""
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


@router.get("/v1/batches")
async def list_batches(
    context: Authorized, after: str = "", limit: Annotated[int, Query(ge=1, le=100)] = 20
) -> Response:
    """List the caller's batches, newest first."""
    records = context.records.scan("batch", after)
    return await page((Batch.of(record).body() async for record in records), limit)


@router.get("/v1/batches/{batch_id}")
async def retrieve_batch(context: Authorized, batch_id: str) -> Response:
    """Describe a batch."""
    return Json(_found(await context.records.get("batch", batch_id), batch_id).body())


@router.post("/v1/batches/{batch_id}/cancel")
async def cancel_batch(context: Authorized, batch_id: str) -> Response:
    """Stop a batch. It keeps the results that it has."""
    batch = _found(await context.records.cancel_batch(batch_id), batch_id)
    if batch.cancelling_at is None:
        raise ValidationError(f"the batch can no longer be cancelled: it is {batch.status}")
    context.gateway.reconciler.wake()
    return Json(batch.body())


def _found(record: StoredRecord | None, batch_id: str) -> Batch:
    if record is None:
        raise ApiError(404, f"there is no batch {batch_id[:200]!r}", param="batch_id")
    return Batch.of(record)
