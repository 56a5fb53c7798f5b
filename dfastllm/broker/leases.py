"""The worker's transitions: register, claim, renew, publish, finish, release."""

import secrets
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from dfastllm.broker import wire
from dfastllm.broker.connection import Argument, Connection, milliseconds
from dfastllm.broker.stats import WorkerInfo
from dfastllm.errors import DFastLLMError, ModelNotFoundError
from dfastllm.outputs import RequestOutput
from dfastllm.states import RequestState
from dfastllm.validation import PRIORITIES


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
        alone: It is suspected of killing workers, and must have no batch mates.
        age_seconds: Since its submit.
        queue_seconds: From its submit to its first claim.
        first_chunk_seconds: From its submit to its first chunk, if an earlier attempt sent one.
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
    age_seconds: float
    queue_seconds: float
    first_chunk_seconds: float | None


class Write(NamedTuple):
    """A piece of a request's log, and the chunks that it explains. `seq` numbers the writes."""

    claim: Claim
    seq: int
    progress: bytes = b""
    chunks: Sequence[bytes] = ()

    def arguments(self) -> list[Argument]:
        """Return it as the scripts take it."""
        identity = [self.claim.request_id, self.claim.token]
        return [*identity, self.seq, self.progress, len(self.chunks), *self.chunks]


class Room(NamedTuple):
    """What a worker can take: `limit` requests, more urgent than `displacing` if that is set."""

    limit: int
    is_idle: bool = False
    displacing: int | None = None


@dataclass(frozen=True, kw_only=True)
class Leases:
    """One worker's side of the queue. Each write returns which of its requests were still held."""

    connection: Connection
    worker_id: str
    lease_seconds: float
    starvation_seconds: float
    max_attempts: int
    priorities: range = PRIORITIES

    async def register(self, info: WorkerInfo) -> None:
        """Announce the worker for one lease.

        Raises:
            ModelNotFoundError: If the queue's live workers serve another model.
        """
        data, ttl = wire.pack(asdict(info)), milliseconds(self.lease_seconds)
        arguments: list[Argument] = [self.worker_id, info.fingerprint, data, ttl]
        if other := await self.connection.run("register", [*arguments, self._dead_retention]):
            served = WorkerInfo.decode(other)
            raise ModelNotFoundError(
                f"queue {self.connection.settings.queue} is served by {served.model} "
                f"({served.fingerprint}), not {info.model} ({info.fingerprint}): give this worker "
                "another --queue, or stop the others first",
                requested_model=info.model,
                available_models=[served.model],
            )

    async def deregister(self) -> None:
        """Withdraw the worker."""
        await self.connection.run("register", [self.worker_id, "", "", 0, 0])

    async def claim(self, room: Room) -> tuple[list[Claim], str]:
        """Lease requests. The status is "ok", "more" (claim again at once) or "unregistered"."""
        token = secrets.token_hex(8)
        status, claims, jobs = await self.connection.run(
            "claim",
            [
                *(self.worker_id, token, milliseconds(self.lease_seconds)),
                *(room.limit, int(room.is_idle), self.priorities[0], self.priorities[-1]),
                "" if room.displacing is None else room.displacing,
                *(milliseconds(self.starvation_seconds), self.max_attempts),
                milliseconds(self.connection.settings.retention_seconds),
                *(self._dead_retention, wire.MAX_PAYLOAD_BYTES),
            ],
        )
        shared = wire.as_event(jobs)
        return [_claim(token, shared, fields) for fields in claims], status.decode()

    async def renew(self, claims: Sequence[Claim]) -> list[bool]:
        """Extend leases."""
        pairs = [value for claim in claims for value in (claim.request_id, claim.token)]
        return await self._write("renew", [milliseconds(self.lease_seconds)], pairs)

    async def aborted(self, claims: Sequence[Claim]) -> list[bool]:
        """Return whether each request has been aborted. It is cheap enough for every step."""
        names = [claim.job_id or claim.request_id for claim in claims]
        keys = {name: self.connection.keys.abort(name) for name in set(names)}
        exists = dict(zip(keys, await self.connection.exist(list(keys.values())), strict=True))
        return [exists[name] for name in names]

    async def publish(self, writes: Sequence[Write]) -> list[bool]:
        """Add chunks and save progress."""
        return await self._write("publish", [], [v for write in writes for v in write.arguments()])

    async def finish(
        self, endings: Sequence[tuple[Write, RequestOutput | DFastLLMError]]
    ) -> list[bool]:
        """Write each request's last chunks and its terminal event."""
        items: list[Argument] = []
        for write, outcome in endings:
            items += write.arguments()
            if isinstance(outcome, DFastLLMError):
                items += [RequestState.FAILED, type(outcome).__name__, outcome.message]
                items.append(wire.encode_error(outcome))
            else:
                encode = wire.encode_row_output if write.claim.job_id else wire.encode_output
                status = RequestState.ABORTED if outcome.aborted else RequestState.COMPLETED
                items += [status, "", "", encode(outcome)]
        return await self._write("finish", [], items)

    async def release(self, releases: Sequence[tuple[Write, str]]) -> list[bool]:
        """Hand requests back. Each has a cause if it broke a step, and otherwise ""."""
        items = [value for write, cause in releases for value in (*write.arguments(), cause)]
        return await self._write("release", [self.max_attempts, self._dead_retention], items)

    @property
    def _dead_retention(self) -> int:
        return milliseconds(self.connection.settings.job_retention_seconds)

    async def _write(
        self, script: str, header: Sequence[Argument], items: Sequence[Argument]
    ) -> list[bool]:
        if not items:
            return []
        return [bool(held) for held in await self.connection.run(script, [*header, *items])]


def _claim(token: str, shared: wire.Event, fields: list[Any]) -> Claim:
    request_id, job_id, entry_id, payload, progress, priority, attempts, seq = fields[:8]
    starved, alone, age_ms, queue_ms, first_chunk_ms = fields[8:]
    return Claim(
        request_id=request_id.decode(),
        token=token,
        job_id=job_id.decode(),
        shared=shared.get(job_id, b""),
        entry_id=entry_id.decode(),
        payload=payload,
        progress=progress,
        priority=priority,
        attempts=attempts,
        seq=seq,
        starved=bool(starved),
        alone=bool(alone),
        age_seconds=max(0, age_ms) / 1000,
        queue_seconds=max(0, queue_ms) / 1000,
        first_chunk_seconds=None if first_chunk_ms < 0 else first_chunk_ms / 1000,
    )
