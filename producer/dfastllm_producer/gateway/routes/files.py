"""/v1/files."""

import asyncio
import hashlib
from contextlib import aclosing, suppress
from typing import Annotated, Literal
from urllib.parse import quote

from fastapi import APIRouter, Query, Response
from fastapi.responses import StreamingResponse

from dfastllm.errors import BrokerError, ValidationError
from dfastllm_producer.gateway.bodies import Json, page, pieces, too_large
from dfastllm_producer.gateway.context import Authorized, RequestContext
from dfastllm_producer.gateway.errors import ApiError
from dfastllm_producer.gateway.files import File, FileWriter, read_content
from dfastllm_producer.gateway.multipart import MAX_OVERHEAD_BYTES, MultipartForm
from dfastllm_producer.gateway.openapi import FILE_BODY
from dfastllm_producer.gateway.stored import new_id
from dfastllm_producer.openai.schemas import NewFile, checked

router = APIRouter(tags=["files"])

_CLEANUP_SECONDS = 2.0


@router.post("/v1/files", openapi_extra=FILE_BODY)
async def create_file(context: Authorized) -> Response:
    """Upload the input of a batch."""
    file_id, file = new_id("file-"), None
    quota = context.limits.storage_bytes
    writer = FileWriter(context.records, file_id, needs_room=True, quota=quota)
    try:
        file = await _receive(context, writer)
    finally:
        if file is None or file.id != file_id:
            with suppress(BrokerError, TimeoutError):  # its chunks expire anyway
                async with asyncio.timeout(_CLEANUP_SECONDS):
                    await context.records.delete_file(file_id)
    return Json(file.body())


@router.get("/v1/files")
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
    return await page(
        (file.body() async for file in files if purpose in (None, file.purpose)), limit
    )


@router.get("/v1/files/{file_id}")
async def retrieve_file(context: Authorized, file_id: str) -> Response:
    """Describe a file."""
    return Json((await _find(context, file_id)).body())


@router.get("/v1/files/{file_id}/content")
async def retrieve_file_content(context: Authorized, file_id: str) -> Response:
    """Download a file."""
    file = await _find(context, file_id)
    headers = {
        "Content-Length": str(file.size),
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(file.filename, safe='')}",
        "X-Content-Type-Options": "nosniff",
    }
    content = read_content(context.records, file.id, file.num_chunks)
    return StreamingResponse(content, headers=headers, media_type="application/octet-stream")


@router.delete("/v1/files/{file_id}")
async def delete_file(context: Authorized, file_id: str) -> Response:
    """Delete a file. Batches that were created from it go on."""
    file = await _find(context, file_id)
    await context.records.delete_file(file.id)
    return Json(file.deleted_body())


async def _find(context: RequestContext, file_id: str) -> File:
    """Return one of the caller's files. Another's is as unknown as one that never was."""
    if record := await context.records.get("file", file_id):
        return File.decode(record.info)
    raise ApiError(404, f"there is no file {file_id[:200]!r}", param="file_id")


async def _receive(context: RequestContext, writer: FileWriter) -> File:
    settings = context.gateway.settings
    form = MultipartForm(context.request.headers.get("content-type"))
    limit, digest = settings.max_upload_bytes, hashlib.sha256()
    refusal = too_large("file", limit)
    body = pieces(context.request, limit + MAX_OVERHEAD_BYTES, refusal, settings.request_timeout)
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
