"""Files in Redis: a description, and chunks that are each compressed on their own."""

import asyncio
import time
import zlib
from collections.abc import AsyncGenerator
from dataclasses import dataclass

from dfastllm.broker.gateway.callers import IdempotencyKey
from dfastllm.broker.gateway.records import RecordStore
from dfastllm.errors import QueueFullError
from dfastllm_producer.gateway.stored import Stored
from dfastllm_producer.openai.batches import FileObject

_CHUNK_BYTES = 2**19
# A file that is being written is dropped this long after its last chunk.
_DRAFT_SECONDS = 3600


@dataclass(frozen=True, kw_only=True)
class File(FileObject, Stored):
    """A file's description. Its size is that before compression."""

    num_chunks: int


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
