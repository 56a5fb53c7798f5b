"""Files and batches, as Redis stores them and as callers see them."""

import asyncio
import secrets
import time
import zlib
from collections.abc import AsyncGenerator
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Literal, Self, TypeAlias, get_args

from dfastllm.broker import wire
from dfastllm.broker.gateway_calls import IdempotencyKey
from dfastllm.broker.gateway_records import RecordStore, StoredRecord
from dfastllm.errors import QueueFullError

BatchEnding: TypeAlias = Literal["completed", "failed", "expired", "cancelled"]

_CHUNK_BYTES = 2**19
# A file that is being written is dropped this long after its last chunk.
_DRAFT_SECONDS = 3600


def new_id(prefix: str) -> str:
    """Return an id. Ids sort by age, so a list can go on behind one that has been deleted."""
    return f"{prefix}{time.time_ns() // 1000:014x}{secrets.token_hex(6)}"


@dataclass(frozen=True)
class Stored:
    """A description in Redis. Later releases must open it: a new field needs a default."""

    def encode(self) -> bytes:
        """Return it as it is stored."""
        return wire.pack(asdict(self))

    @classmethod
    def decode(cls, data: bytes) -> Self:
        """Read it as it is stored. A newer release's extra fields are skipped."""
        stored = wire.unpack(data)
        return cls(**{f.name: stored[f.name] for f in fields(cls) if f.name in stored})


@dataclass(frozen=True, kw_only=True)
class File(Stored):
    """A file's description. `size` is its bytes, before each chunk is compressed on its own."""

    id: str
    filename: str
    purpose: str
    size: int
    created_at: int
    expires_at: int
    num_chunks: int

    def body(self) -> dict[str, Any]:
        """Return the file object."""
        names = ("id", "filename", "purpose", "created_at", "expires_at")
        plain = {name: getattr(self, name) for name in names}
        return {"object": "file", **plain, "bytes": self.size, "status": "processed"}

    def deleted_body(self) -> dict[str, Any]:
        """Return the answer to its deletion."""
        return {"object": "file", "id": self.id, "deleted": True}


class FileWriter:
    """Stores a file piece by piece. Nobody sees it until it is published.

    Args:
        records: Its owner's.
        file_id: Writing the same content under the same id again is harmless.
        needs_room: Refuse chunks once Redis has used the share of its memory that jobs may.
        quota: Refuse chunks beyond this storage quota. With none, the file still counts towards it.

    Attributes:
        size: Bytes so far.
        stored_bytes: What Redis holds of them.
    """

    def __init__(
        self, records: RecordStore, file_id: str, *, needs_room: bool, quota: int | None = None
    ) -> None:
        self._quota = quota
        self._records, self._id, self._needs_room = records, file_id, needs_room
        self._buffer = bytearray()
        self._num_chunks = self.stored_bytes = 0
        self.size = 0

    async def write(self, data: bytes) -> None:
        """Add to the file."""
        self._buffer += data
        self.size += len(data)
        while len(self._buffer) >= _CHUNK_BYTES:
            await self._store_chunk()

    async def publish(
        self,
        filename: str,
        purpose: str,
        seconds: int,
        idempotency_key: IdempotencyKey | None = None,
    ) -> File:
        """End a file that is not empty, and return it; for a retry, the first upload's."""
        if self._buffer:
            await self._store_chunk()
        now = int(time.time())
        file = File(
            id=self._id,
            filename=filename,
            purpose=purpose,
            size=self.size,
            num_chunks=self._num_chunks,
            created_at=now,
            expires_at=now + seconds,
        )
        await self._charge(self.stored_bytes + len(file.encode()))
        record = await self._records.add_file(
            self._id, file.encode(), seconds, self._num_chunks, idempotency_key
        )
        return File.decode(record.info)

    async def _store_chunk(self) -> None:
        data = await asyncio.to_thread(zlib.compress, self._buffer[:_CHUNK_BYTES], 1)
        del self._buffer[:_CHUNK_BYTES]
        self.stored_bytes += len(data)
        await self._charge(self.stored_bytes)
        await self._records.write_chunk(
            self._id, self._num_chunks, data, _DRAFT_SECONDS, needs_room=self._needs_room
        )
        self._num_chunks += 1

    async def _charge(self, size: int) -> None:
        try:
            await self._records.charge("file", self._id, size, self._quota)
        except QueueFullError:
            if self._needs_room:
                raise


async def read_content(
    records: RecordStore, file_id: str, num_chunks: int
) -> AsyncGenerator[bytes]:
    """Yield a file's bytes, a chunk at a time."""
    for number in range(num_chunks):
        yield await asyncio.to_thread(zlib.decompress, await records.read_chunk(file_id, number))


@dataclass(frozen=True, kw_only=True)
class Batch(Stored):
    """All that any gateway needs to move a batch on. Its job has the same id.

    The fields before `owner` are what callers see. Its status follows from its times, which are
    Unix seconds.

    Attributes:
        owner: Whose files it reads and writes.
        input_chunks: Kept here, since the input may be deleted before it is read.
        default_fields: Fixed at creation, so that every gateway makes the same rows.
        unset: What its lines leave to the worker, as an encoded `Envelope`; fixed likewise.
        most_urgent_priority: That of its key, fixed for the same reason.
        max_answer_bytes: For each line, and fixed likewise. Release 0.1's batches have none.
        taught: The gateway's taught questions as JSON, fixed likewise. They are dropped once the
            rows are queued, or are known to ask no questions.
        output_seconds: How long its output files are kept.
        queue: Where its job is; None until the input has been checked.
        is_alias: `model` is the operator's name, which stands for whichever model answers.
        result_file_ids: Chosen before the two files are written, so that a second try rewrites
            them.
        request_id: The `x-request-id` of the call that created it.
        first_answer_at: When a row was first seen to have completed.
        quota: Its key's storage quota, fixed at creation. Batches of 0.1 and 0.2 have none.
        input_bytes: What its rows count as, with the heads that they share.
        result_bytes: What its job's results take, up to the entry `measured_to`.
        reserved_bytes: The most that the results of its pending rows are likely to take.
        largest_result: The most that any one of them is.
    """

    id: str
    endpoint: str
    input_file_id: str
    completion_window: str
    metadata: dict[str, str] | None
    created_at: int
    expires_at: int
    model: str | None = None
    in_progress_at: int | None = None
    cancelling_at: int | None = None
    finalizing_at: int | None = None
    output_file_id: str | None = None
    error_file_id: str | None = None
    ending: BatchEnding | None = None
    ended_at: int | None = None
    total: int = 0
    completed: int = 0
    failed: int = 0
    duplicates: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0
    faults: list[dict[str, Any]] | None = None
    owner: str
    input_chunks: int
    default_fields: dict[str, Any]
    output_seconds: int
    unset: bytes = b""
    most_urgent_priority: int = 0
    max_answer_bytes: int | None = None
    taught: str = ""
    queue: str | None = None
    is_alias: bool = False
    result_file_ids: list[str] | None = None
    request_id: str | None = None
    first_answer_at: int | None = None
    quota: int | None = None
    input_bytes: int = 0
    result_bytes: int = 0
    measured_to: str = "0"
    reserved_bytes: int = 0
    largest_result: int = 0

    @classmethod
    def of(cls, record: StoredRecord) -> Self:
        """Read a record. The request to cancel is stored apart, since any gateway may write it."""
        return replace(cls.decode(record.info), cancelling_at=record.cancelling_at)

    @property
    def status(self) -> str:
        """OpenAI's word for where it is."""
        if self.ending:
            return self.ending
        if self.cancelling_at:
            return "cancelling"
        if self.finalizing_at:
            return "finalizing"
        return "in_progress" if self.in_progress_at else "validating"

    def body(self) -> dict[str, Any]:
        """Return the batch object."""
        names = (
            *("id", "endpoint", "model", "status", "completion_window", "metadata"),
            *("input_file_id", "output_file_id", "error_file_id"),
            *("created_at", "expires_at", "in_progress_at", "cancelling_at", "finalizing_at"),
        )
        usage = {
            "input_tokens": self.input_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens},
            "output_tokens": self.output_tokens,
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
            "total_tokens": self.input_tokens + self.output_tokens,
        }
        endings = get_args(BatchEnding)
        counts = ["total", "completed", "failed", *["duplicates"] * bool(self.duplicates)]
        return {
            "object": "batch",
            **{name: getattr(self, name) for name in names},
            **{f"{each}_at": self.ended_at if each == self.ending else None for each in endings},
            "request_counts": {n: getattr(self, n) for n in counts},
            "errors": {"object": "list", "data": self.faults} if self.faults else None,
            "usage": usage if self.ending and self.finalizing_at else None,
        }
