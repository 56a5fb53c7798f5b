"""The files and batches that gateways keep in Redis, and the quota that they count toward."""

import logging
import secrets
from collections.abc import AsyncGenerator, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from dfastllm.broker.gateway_calls import IdempotencyKey, reused_key
from dfastllm.broker.jobs import MEMORY_SHARE
from dfastllm.broker.redis.connection import Argument, Connection, milliseconds
from dfastllm.broker.requests import memory_full
from dfastllm.broker.stats import DeadLetter, dead_letters, delete_dead_letter
from dfastllm.errors import BrokerError, NotFoundError, QueueFullError, ValidationError

logger = logging.getLogger(__name__)

Kind: TypeAlias = Literal["file", "batch"]

# Redis's own memory for a key and its indexes, roughly. Without it, tiny records would be free.
RECORD_BYTES = 1024
_CLOCK_SKEW_SECONDS = 600  # between a gateway and Redis
_LIST_PAGE = 100
# Between the shares of jobs and of single requests, so that a batch can be opened, and wait.
_OPEN_BATCH_SHARE = 0.75


class Charge(NamedTuple):
    """Whether a record was counted, and what the owner's other records take and have reserved."""

    is_made: bool
    others_bytes: int
    others_reserved: int


@dataclass(frozen=True, slots=True)
class Storage:
    """What one owner makes Redis keep. A record counts against the quota until its key is gone."""

    connection: Connection
    owner: str

    async def charge(
        self,
        key: str,
        size: int,
        quota: int | None = None,
        *,
        reserved: int = 0,
        may_refuse: bool = True,
    ) -> Charge:
        """Count a record as `size` bytes, in place of what it had, if that fits the quota.

        A reservation is only an upper bound. So it need not fit itself, but while it lasts it
        keeps out other records that want one.
        """
        arguments: list[Argument] = [self.owner, key, size + RECORD_BYTES, reserved]
        arguments += [RECORD_BYTES, "" if quota is None else quota, int(may_refuse)]
        status = b"again"
        while status == b"again":
            status, *details = await self.connection.run("gateway/storage_charge", arguments)
        return Charge(status == b"ok", *details)

    async def charge_dead_letters(
        self, queue: Connection, id_prefix: str, created_at: int, quota: int | None
    ) -> None:
        """Count the dead letters of a call or a batch, and delete those that do not fit."""
        async for letter in dead_letters(queue, milliseconds(created_at - _CLOCK_SKEW_SECONDS)):
            is_own = letter.request_id.startswith(id_prefix)
            if is_own and not await self._charge_letter(queue, letter, quota):
                await delete_dead_letter(queue, letter)
                logger.warning("%s has no dead letter, for lack of storage", letter.request_id)

    async def _charge_letter(
        self, queue: Connection, letter: DeadLetter, quota: int | None
    ) -> bool:
        key = self.connection.keys.letter(queue.settings.queue, letter.entry_id)
        written_at = int(letter.entry_id.partition("-")[0])
        expires_at = written_at + milliseconds(queue.settings.job_retention_seconds)
        try:
            if is_made := (await self.charge(key, len(letter.payload), quota)).is_made:
                await self.connection.run("gateway/letter_mark", [key, self.owner, expires_at])
        except QueueFullError:
            return False
        return is_made


async def measure_results(connection: Connection, job_id: str, after: str) -> tuple[str, int]:
    """Return the entry id of a job's last result, and the bytes of those behind `after`."""
    total, is_all = 0, False
    while not is_all:
        last, size, is_all = await connection.run("gateway/results_measure", [job_id, after])
        after, total = last.decode(), total + size
    return after, total


class StoredRecord(NamedTuple):
    """A description, and for a batch the Unix time at which it was asked to cancel."""

    info: bytes
    cancelling_at: int | None


class LeaseLostError(BrokerError):
    """Another gateway has taken the batch over."""


@dataclass(frozen=True, slots=True)
class RecordStore:
    """One owner's files and batches. Nothing here can reach another's.

    Their descriptions are opaque here, and a file is its chunks.
    """

    connection: Connection
    owner: str

    @property
    def storage(self) -> Storage:
        """Where its records are counted."""
        return Storage(self.connection, self.owner)

    async def get(self, kind: Kind, record_id: str) -> StoredRecord | None:
        """Return a record, unless it is unknown, deleted or expired."""
        reply = await self.connection.run("gateway/record_read", [self._key(kind, record_id)])
        return _record(reply) if reply else None

    async def scan(
        self, kind: Kind, after: str = "", *, newest_first: bool = True
    ) -> AsyncGenerator[StoredRecord]:
        """Yield the records behind an id, which need not exist any more."""
        index = self.connection.keys.index(kind, self.owner)
        cursor: Argument | None = after
        while cursor is not None:
            arguments = [index, cursor, int(newest_first), _LIST_PAGE]
            cursor, page = await self.connection.run("gateway/record_list", arguments)
            for reply in page:
                yield _record(reply)

    async def charge(self, kind: Kind, record_id: str, size: int, quota: int | None) -> None:
        """Count a record that is about to have `size` bytes, in place of what it had before.

        Raises:
            ValidationError: If the owner's storage would then pass `quota`.
        """
        charge = await self.storage.charge(self._key(kind, record_id), size, quota)
        if not charge.is_made:
            raise ValidationError(
                f"this {kind} does not fit the API key's storage quota of {quota:,} bytes, of "
                f"which {charge.others_bytes:,} are in use: delete files, let open batches end, "
                "or wait until the answers kept for an Idempotency-Key expire",
                field="file" if kind == "file" else "input_file_id",
            )

    async def write_chunk(
        self, file_id: str, number: int, data: bytes, keep_seconds: float, *, needs_room: bool
    ) -> None:
        """Store a chunk of an unpublished file, within the jobs' memory share if `needs_room`."""
        share = str(MEMORY_SHARE) if needs_room else ""
        key, ttl = self._key("file", file_id), milliseconds(keep_seconds)
        status, *details = await self.connection.run(
            "gateway/file_write", [key, number, data, ttl, share]
        )
        if status == b"memory":
            raise memory_full(*details)
        if status == b"lost":
            raise BrokerError(f"Redis has lost part of {file_id}")

    async def read_chunk(self, file_id: str, number: int) -> bytes:
        """Return a chunk of a file."""
        [data] = await self.connection.hmget(self._key("file", file_id), str(number))
        if data is None:
            raise NotFoundError(f"{file_id} is gone")
        return bytes(data)

    async def add_file(
        self,
        file_id: str,
        info: bytes,
        seconds: float,
        num_chunks: int,
        idempotency_key: IdempotencyKey | None,
    ) -> StoredRecord:
        """Publish a file whose chunks are stored. For a retry, return the first one instead."""
        if record := await self._add(
            "file", file_id, info, seconds, idempotency_key, last_chunk=num_chunks - 1
        ):
            return record
        raise BrokerError(f"Redis has lost part of {file_id}")

    async def delete_file(self, file_id: str) -> None:
        """Delete a file, published or not. A batch that has yet to read it still can."""
        index = self.connection.keys.index("file", self.owner)
        await self.connection.run(
            "gateway/file_delete", [self._key("file", file_id), index, file_id, self.owner]
        )

    async def add_batch(
        self,
        batch_id: str,
        info: bytes,
        seconds: float,
        file_id: str,
        idempotency_key: IdempotencyKey | None,
        input_bytes: int = 0,
        quota: int | None = None,
    ) -> StoredRecord | None:
        """Open a batch on a file; None if that is gone. For a retry, return the first batch.

        Its rows count as `input_bytes`, the input's size before compression.
        """
        input_key = self._key("file", file_id)
        try:
            await self.charge("batch", batch_id, len(info) + input_bytes, quota)
        except (ValidationError, QueueFullError):
            # A retry needs no room, and the first try may have taken the last of it.
            first = await self._add("batch", batch_id, info, 0, idempotency_key, only_retry=True)
            if first is None:
                raise
            return first
        return await self._add(
            "batch", batch_id, info, seconds, idempotency_key, input_key=input_key
        )

    async def cancel_batch(self, batch_id: str) -> StoredRecord | None:
        """Ask for a batch to be cancelled. If it is too late, `cancelling_at` stays None."""
        arguments = [self._key("batch", batch_id), self.connection.keys.open_batches]
        reply = await self.connection.run("gateway/batch_cancel", arguments)
        return _record(reply) if reply else None

    def _key(self, kind: Kind, record_id: str) -> str:
        return self.connection.keys.record(kind, self.owner, record_id)

    async def _add(
        self,
        kind: Kind,
        record_id: str,
        info: bytes,
        seconds: float,
        idempotency_key: IdempotencyKey | None,
        *,
        last_chunk: Argument = "",
        input_key: str = "",
        only_retry: bool = False,
    ) -> StoredRecord | None:
        keys = self.connection.keys
        arguments: list[Argument] = [self._key(kind, record_id), keys.index(kind, self.owner)]
        arguments += [record_id, info, milliseconds(seconds)]
        if idempotency_key:
            arguments += [idempotency_key.redis_key(keys), idempotency_key.digest]
        else:
            arguments += ["", ""]
        arguments.append(milliseconds(self.connection.settings.retention_seconds))
        arguments += [last_chunk, input_key, keys.open_batches, str(_OPEN_BATCH_SHARE)]
        arguments += [self.owner, int(only_retry)]
        status, *details = await self.connection.run("gateway/record_add", arguments)
        if status == b"conflict":
            raise reused_key()
        if status == b"memory":
            raise memory_full(*details)
        if status != b"ok":
            return None
        if idempotency_key:  # which may outlive its record
            with suppress(QueueFullError):
                await self.storage.charge(idempotency_key.redis_key(keys), 0)
        return _record(details)


@dataclass(frozen=True, slots=True)
class BatchLease:
    """The sole right, for a while, to move an open batch on. `record` is as it was claimed."""

    connection: Connection
    key: bytes
    token: str
    record: StoredRecord

    @property
    def owner(self) -> str:
        """Whose batch it is."""
        return self.key.decode().split(":")[-2]

    async def save(self, info: bytes, *, needs_input: bool, is_closed: bool) -> StoredRecord:
        """Store the batch's description. A closed batch can no longer be cancelled."""
        arguments: list[Argument] = [self.key, self.token, info, int(needs_input), int(is_closed)]
        arguments.append(self.owner)
        if reply := await self.connection.run("gateway/batch_save", arguments):
            return _record(reply)
        raise LeaseLostError("another gateway has taken the batch over")

    async def hold(self, action: Literal["renew", "release", "end"], seconds: float = 0) -> bool:
        """Keep the batch for some seconds, leave it for that long, or leave it for good.

        Returns:
            Whether the lease still held.
        """
        arguments: list[Argument] = [self.key, self.connection.keys.open_batches, self.token]
        arguments += [action, milliseconds(seconds)]
        return bool(await self.connection.run("gateway/batch_hold", arguments))


async def claim_batch(
    connection: Connection, lease_seconds: float, busy_owners: Iterable[str] = ()
) -> BatchLease | float:
    """Lease a batch that is due, or else return the seconds, perhaps infinite, until one is."""
    keys, token = connection.keys, secrets.token_hex(8)
    arguments: list[Argument] = [keys.open_batches, token, milliseconds(lease_seconds)]
    passed_over = [keys.record("batch", owner, "") for owner in busy_owners]
    status, details = b"again", list[Any]([0])
    while status == b"again":
        status, *details = await connection.run(
            "gateway/batch_claim", [*arguments, *details, *passed_over]
        )
    if status == b"claimed":
        return BatchLease(connection, details[0], token, _record(details[1:]))
    return float(details[0] / 1000 if details else "inf")


def _record(reply: list[Any]) -> StoredRecord:
    info, cancelled_ms = reply
    return StoredRecord(info, None if cancelled_ms is None else int(cancelled_ms) // 1000)
