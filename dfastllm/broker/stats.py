"""A look at a server's queues, at a whole queue, at one request, and at the dead letters."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dfastllm.api.validation import PRIORITIES
from dfastllm.broker import wire
from dfastllm.broker.redis.connection import Connection
from dfastllm.broker.row_wire import ANSWERS_REVISION, Signature, short_digest

_DEAD_PAGE = 20


@dataclass(frozen=True, slots=True)
class WorkerInfo:
    """What a worker says of itself at each heartbeat. Workers of one `release` read the same.

    `chat_template` is a digest, and so is `config`, of the model's other settings that can change
    an answer.
    """

    id: str
    model: str
    fingerprint: str
    can_chat: bool = False
    device: str = ""
    dtype: str = ""
    state: str = "ready"
    priorities: Sequence[int] = tuple(PRIORITIES)
    running: int = 0
    max_batch_size: int = 0
    tokens_in_use: int = 0
    max_tokens_per_batch: int = 0
    last_step_seconds: float = 0.0
    current_step_seconds: float = 0.0
    release: str = "0.1"
    quantization: str = ""
    chat_template: str = ""
    config: str = ""
    answers_revision: int = ANSWERS_REVISION
    sent_at: float = 0.0
    checkpoint: str = ""  # like `config`, but without the context length, which a fleet may mix

    @property
    def signature(self) -> str:
        """The encoded `Signature` of its answers; empty if it signs none."""
        model = short_digest(self.fingerprint, self.dtype, self.quantization, self.config)
        signature = Signature(self.answers_revision, self.chat_template, model)
        return signature.encode() if self.answers_revision else ""

    @classmethod
    def decode(cls, data: bytes) -> "WorkerInfo":
        """Read it as it is stored. A newer worker's extra fields are skipped."""
        fields: dict[str, Any] = {"answers_revision": 0} | wire.unpack(data)
        return cls(**{name: fields[name] for name in cls.__match_args__ if name in fields})


class Backlog(NamedTuple):
    """One priority's requests. `unsent` are the rows that windowed jobs have yet to queue."""

    waiting: int
    running: int
    oldest_wait_seconds: float
    unsent: int


class QueueLoad(NamedTuple):
    """What waits and runs. `backlogs` is indexed by priority."""

    backlogs: list[Backlog]
    dead_letters: int
    held_jobs: int
    unreplicated_submits: int

    @classmethod
    def decode(cls, reply: list[Any]) -> "QueueLoad":
        """Read it as a script returns it."""
        backlogs = [
            Backlog(waiting, running, max(0, wait_ms) / 1000, unsent)
            for waiting, running, wait_ms, unsent in reply[0]
        ]
        return cls(backlogs, *reply[1:])


class QueueStats(NamedTuple):
    """A queue's load, and its live workers."""

    backlogs: list[Backlog]
    dead_letters: int
    held_jobs: int
    unreplicated_submits: int
    workers: list[WorkerInfo]


class DeadLetter(NamedTuple):
    """An entry that was given up."""

    entry_id: str
    request_id: str
    priority: int
    reason: str
    payload: bytes
    unset: bytes


class RequestStatus(NamedTuple):
    """Where a single request is.

    Attributes:
        request_id: Its id.
        state: "waiting", "running", "completed", "aborted", "failed" or, for a dead letter, "dead".
            Once the reply of a dead one has expired, only its priority and detail are known.
        priority: Its class.
        detail: Why it failed, or why a worker has left it for another.
        attempt: The one that is next, that runs, or that was its last.
        worker: The one that runs it, or that ran it last if it has ended.
        age_seconds: Since its submit.
        expires_in: How long its reply is kept, once it has ended.
    """

    request_id: str
    state: str
    priority: int
    detail: str | None = None
    attempt: int | None = None
    worker: str | None = None
    age_seconds: float | None = None
    expires_in: float | None = None


async def queue_names(connection: Connection, *, with_workers: bool = False) -> list[str]:
    """Return the queues that have any key, or those with a live worker. It scans every key.

    In a Cluster, it sees only the primary of its own queue.
    """
    # The set of workers expires with the last of them.
    pattern, cursor, names = "workers" if with_workers else "*", b"0", set()
    while True:
        cursor, found = await connection.run("queues", [cursor, pattern])
        names |= {name.decode() for name in found}
        if cursor == b"0":
            return sorted(names)


async def queue_load(connection: Connection) -> QueueLoad:
    """Measure the queue's load, which costs the same in a fleet of any size."""
    load, _, _ = await _stats(connection, wants_load=True, wants_workers=False)
    return QueueLoad.decode(load)


async def queue_stats(connection: Connection) -> QueueStats:
    """Describe the queue."""
    load, workers, _ = await _stats(connection, wants_load=True, wants_workers=True)
    return QueueStats(*QueueLoad.decode(load), [WorkerInfo.decode(info) for info in workers])


async def serving_workers(connection: Connection) -> tuple[list[WorkerInfo], WorkerInfo | None]:
    """Return the live workers, and the last one that was heard from, however long ago."""
    _, live, last = await _stats(connection, wants_load=False, wants_workers=True)
    return [WorkerInfo.decode(info) for info in live], WorkerInfo.decode(last) if last else None


async def _stats(connection: Connection, *, wants_load: bool, wants_workers: bool) -> Any:
    return await connection.run("stats", [int(wants_load), int(wants_workers)])


async def dead_letters(connection: Connection, since_ms: int = 0) -> AsyncIterator[DeadLetter]:
    """Yield the dead letters, oldest first."""
    cursor = f"{since_ms - 1}-{2**64 - 1}" if since_ms else "0"
    while page := await connection.xrange(connection.keys.dead, _DEAD_PAGE, after=cursor):
        for entry_id, fields in page:
            cursor = entry_id.decode()
            request_id, reason = (fields[n].decode(errors="replace") for n in (b"id", b"reason"))
            request = fields.get(b"payload", b""), fields.get(b"unset", b"")
            yield DeadLetter(cursor, request_id, int(fields[b"priority"]), reason, *request)


async def request_status(connection: Connection, request_id: str) -> RequestStatus | None:
    """Describe a single request, if Redis knows of it."""
    status, submitted_ms = None, 0
    if flat := await connection.run("request_status", [request_id]):
        values = [each.decode(errors="replace") if type(each) is bytes else each for each in flat]
        fields: dict[str, Any] = dict(zip(values[::2], values[1::2], strict=True))
        submitted_ms = int(fields["entry"].partition("-")[0])
        status = RequestStatus(
            request_id,
            fields["state"],
            int(fields["priority"]),
            fields.get("detail"),
            fields["attempt"],
            fields.get("worker"),
            max(0, fields["age"]) / 1000,
            fields["ttl"] / 1000 if "ttl" in fields else None,
        )
        if status.state != "failed":
            return status
    async for letter in dead_letters(connection, since_ms=submitted_ms):  # an id may be used again
        if letter.request_id == request_id:
            status = status or RequestStatus(request_id, "dead", letter.priority)
            return status._replace(state="dead", detail=letter.reason)
    return status


async def delete_dead_letter(connection: Connection, letter: DeadLetter) -> None:
    """Delete one dead letter."""
    record = connection.keys.letter(connection.settings.queue, letter.entry_id)
    await connection.run("dead_delete", [letter.entry_id, record])
