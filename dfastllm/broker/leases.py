"""The worker's side of the queue: one call that renews, registers, writes and claims."""

import secrets
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import msgpack

from dfastllm.api.outputs import RequestOutput
from dfastllm.api.states import RequestState
from dfastllm.api.validation import PRIORITIES
from dfastllm.broker import wire
from dfastllm.broker.redis.connection import Connection, milliseconds
from dfastllm.broker.row_wire import Signature
from dfastllm.broker.stats import QueueLoad, WorkerInfo
from dfastllm.errors import DFastLLMError, ModelNotFoundError, QueueFullError

_MOST_SHARED_BYTES = 64 * 2**20
_MOST_SHARED = 1024


@dataclass(frozen=True, slots=True)
class Claim:
    """A leased request.

    Attributes:
        request_id: JOB:ROW for a row.
        token: Checked by every write. Random, because a counter repeats if Redis loses writes.
        job_id: Empty unless it is a row.
        shared: What its job's rows share.
        entry_id: Its entry in the request stream, fixed at submit.
        payload: The request.
        progress: The log of earlier attempts.
        priority: Its class.
        attempts: 1, plus its lost leases and failed steps.
        seq: The number of the last write that was saved.
        starved: Its class had gone unserved too long.
        alone: It is on its last attempt, and must have no batch mates.
        announces_abort: Its producer tells the worker of an abort, and does not only set the key.
        age_seconds: Since its submit.
        queue_seconds: From its submit to its first claim.
        first_chunk_seconds: From its submit to its first chunk, if an earlier attempt sent one.
        unset: What it, or its job, leaves to the worker.
        signature: The worker's, for a row's log and result.
    """

    request_id: str
    token: str
    job_id: str
    shared: bytes
    entry_id: str
    payload: bytes
    progress: bytes
    priority: int
    attempts: int
    seq: int
    starved: bool
    alone: bool
    announces_abort: bool
    age_seconds: float
    queue_seconds: float
    first_chunk_seconds: float | None
    unset: bytes = b""
    signature: str = ""


class Write(NamedTuple):
    """A piece of a request's log, and the chunks that it explains. `seq` numbers the writes.

    It is the attempt's last if it is made by one of the three methods.
    """

    claim: Claim
    seq: int
    progress: bytes = b""
    chunks: Sequence[bytes] = ()
    action: tuple[bytes | str | int, ...] = ("save",)
    result: bytes = b""

    @property
    def is_last(self) -> bool:
        """Whether the worker gives the request up with it."""
        return self.action[0] != "save"

    @property
    def size(self) -> int:
        """Its bytes, roughly."""
        parts = (self.progress, *self.chunks, *self.action, self.result)
        return sum(len(part) for part in parts if not isinstance(part, int))

    def finishing(self, outcome: RequestOutput | DFastLLMError) -> "Write":
        """Add the terminal event."""
        if isinstance(outcome, DFastLLMError):
            action = RequestState.FAILED, type(outcome).__name__, outcome.message
            return self._replace(action=action, result=wire.encode_error(outcome))
        if self.claim.job_id:
            result = wire.encode_row_output(outcome, self.claim.signature)
        else:
            result = wire.encode_output(outcome)
        status = RequestState.ABORTED if outcome.aborted else RequestState.COMPLETED
        return self._replace(action=(status,), result=result)

    def releasing(self, cause: str = "") -> "Write":
        """Hand the request back. It has a cause if it broke a step, which costs an attempt."""
        return self._replace(action=("release", cause))

    def declining(self, error: DFastLLMError, tokens: int, release: str) -> "Write":
        """Leave the request for another worker; if none could take it, it fails with `error`.

        It needs a budget of `tokens` or, if that is 0, a release other than this one.
        """
        details = wire.encode_error(error)
        return self._replace(action=("decline", error.message, details, tokens, release))


class Receipt(IntEnum):
    """What came of a write or a renewal."""

    LOST = 0
    TAKEN = 1
    ABORTED = 2  # taken too
    PUT_BACK = 3  # it waits for another worker, or for room in Redis


class Room(NamedTuple):
    """What a worker can take: `limit` requests, more urgent than `displacing` if that is set."""

    limit: int
    num_held: int = 0
    displacing: int | None = None


class Heartbeat(NamedTuple):
    """A worker's description, and the leases to extend."""

    info: WorkerInfo
    claims: Sequence[Claim] = ()


class Synced(NamedTuple):
    """What Redis answers a worker.

    Attributes:
        status: "ok", "more" (claim again at once) or "unregistered" (send a heartbeat).
        live_workers: On the queue.
        empty_below_priority: After a claim: nothing more urgent than this is left for the worker,
            and it will be woken when there is.
        load: The queue's, if it was asked for.
        renewals: For each of the heartbeat's claims.
        writes: For each write.
        claims: Its new requests.
        draining_for_priority: After a claim: a last attempt of this priority waits until the worker
            is idle, so it must hand back what is less urgent.
    """

    status: str
    live_workers: int
    empty_below_priority: int
    load: QueueLoad | None
    renewals: list[Receipt]
    writes: list[Receipt]
    claims: list[Claim]
    draining_for_priority: int | None = None


@dataclass(kw_only=True)
class Leases:
    """One worker's side of the queue."""

    connection: Connection
    worker_id: str
    lease_seconds: float
    starvation_seconds: float
    max_attempts: int
    priorities: range = PRIORITIES
    _was_registered: bool = field(default=False, init=False)
    _signature: str = field(default="", init=False)
    _is_info_hidden: bool = field(default=False, init=False)
    _shared: dict[tuple[bytes, bytes], bytes] = field(default_factory=dict, init=False)

    async def sync(
        self,
        *,
        heartbeat: Heartbeat | None = None,
        writes: Sequence[Write] = (),
        room: Room | None = None,
        wants_load: bool = False,
    ) -> Synced:
        """Do any of these in one call. A heartbeat announces the worker for one lease.

        Raises:
            ModelNotFoundError: If the queue's live workers serve another model.
        """
        token, queue = secrets.token_hex(8), self.connection.settings
        seconds = self.lease_seconds, self.starvation_seconds
        retentions = queue.retention_seconds, queue.job_retention_seconds
        settings = [self.worker_id, *map(milliseconds, seconds), self.max_attempts]
        settings += [*map(milliseconds, retentions), wire.MAX_PAYLOAD_BYTES]
        may_add_rows = room is not None or any(write.claim.job_id for write in writes)
        bulk: list[bytes] = []
        message = [
            settings,
            self._announcement(heartbeat) if heartbeat else False,
            [(claim.request_id, claim.token) for claim in (heartbeat.claims if heartbeat else ())],
            [_fields(write, bulk) for write in writes],
            (token, *(False if value is None else value for value in room)) if room else False,
            wants_load,
            self._is_info_hidden and may_add_rows and await self._is_redis_full(),
        ]
        # Lua's msgpack has no type for bytes, but its strings hold any.
        packed = msgpack.packb(message, use_bin_type=False)
        reply = await self.connection.run("sync", [packed, *bulk])
        if heartbeat and reply[0] == b"taken":
            raise self._wrong_model(heartbeat.info, WorkerInfo.decode(reply[1]))
        status, live_workers, is_info_hidden, empty_below, load, *rest = reply
        renewed, written, claims, draining_for_priority = rest
        if heartbeat:
            self._was_registered, self._signature = True, heartbeat.info.signature
        self._is_info_hidden |= bool(is_info_hidden)
        return Synced(
            status.decode(),
            live_workers,
            empty_below,
            QueueLoad.decode(msgpack.unpackb(load)) if load else None,
            list(map(Receipt, renewed)),
            list(map(Receipt, written)),
            [
                _claim(token, await self._shared_by(*fields[1:3]), self._signature, fields)
                for fields in claims
            ],
            draining_for_priority,
        )

    async def deregister(self) -> None:
        """Withdraw the worker."""
        await self.connection.run("deregister", [self.worker_id])

    async def aborted(self, claims: Sequence[Claim]) -> list[bool]:
        """Return whether each request has been aborted."""
        names = [claim.job_id or claim.request_id for claim in claims]
        keys = {name: self.connection.keys.abort(name) for name in set(names)}
        values = dict(zip(keys, await self.connection.mget(*keys.values()), strict=True))
        return [values[name] is not None for name in names]

    def _announcement(self, heartbeat: Heartbeat) -> list[Any]:
        info, first, last = heartbeat.info, self.priorities[0], self.priorities[-1]
        kind = f"{info.max_tokens_per_batch} {info.release} {first} {last}"
        runs_last_attempt = any(claim.alone for claim in heartbeat.claims)
        flags = info.state == "ready", self._was_registered, runs_last_attempt
        return [info.fingerprint, wire.pack(asdict(info)), kind, *flags]

    async def _is_redis_full(self) -> bool:
        try:
            await self.connection.run("room", [])
        except QueueFullError:
            return True
        return False

    async def _shared_by(self, job_id: bytes, created: bytes) -> bytes:
        """Return what a job's rows share, which is fetched once. An id may be used again."""
        if not job_id:
            return b""
        if (shared := self._shared.pop((job_id, created), None)) is None:
            key = self.connection.keys.job(job_id.decode())
            stored_created, stored = await self.connection.hmget(key, "created", "shared")
            shared = stored if stored_created == created else b""
            room = _MOST_SHARED_BYTES - len(shared)
            while len(self._shared) >= _MOST_SHARED or sum(map(len, self._shared.values())) > room:
                del self._shared[next(iter(self._shared))]
        self._shared[job_id, created] = shared
        return shared

    def _wrong_model(self, own: WorkerInfo, served: WorkerInfo) -> ModelNotFoundError:
        return ModelNotFoundError(
            f"queue {self.connection.settings.queue} is served by {served.model} "
            f"({served.fingerprint}), not {own.model} ({own.fingerprint}): give this worker "
            "another --queue, or stop the others first",
            requested_model=own.model,
            available_models=[served.model],
        )


def _fields(write: Write, bulk: list[bytes]) -> list[Any]:
    """Lua copies and hashes a string twice if it is packed, so logs and results go beside that."""
    for part in (write.progress, write.result):
        if part:
            bulk.append(part)
    parts = bool(write.progress) and write.claim.signature, write.chunks, bool(write.result)
    return [write.claim.request_id, write.claim.token, write.seq, *parts, *write.action]


def _claim(token: str, shared: bytes, signature: str, fields: list[Any]) -> Claim:
    request_id, job_id, _, entry_id, payload, progress, priority, attempts, seq = fields[:9]
    starved, alone, announces_abort, age_ms, queue_ms, first_chunk_ms, unset, signed = fields[9:]
    if progress and signed.decode() != f"{signature} {seq}":
        # A worker of another precision may have written some of it, so it is never reused.
        signature = Signature.decode(signature)._replace(model="").encode()
    return Claim(
        request_id=request_id.decode(),
        token=token,
        job_id=job_id.decode(),
        shared=shared,
        entry_id=entry_id.decode(),
        payload=payload,
        progress=progress,
        priority=priority,
        attempts=attempts,
        seq=seq,
        starved=bool(starved),
        alone=bool(alone),
        announces_abort=bool(announces_abort),
        age_seconds=max(0, age_ms) / 1000,
        queue_seconds=max(0, queue_ms) / 1000,
        first_chunk_seconds=None if first_chunk_ms < 0 else first_chunk_ms / 1000,
        unset=unset,
        signature=signature,
    )
