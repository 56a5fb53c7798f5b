"""A look at a whole queue, and at its dead letters."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dfastllm.api.validation import PRIORITIES
from dfastllm.broker import wire
from dfastllm.broker.redis.connection import Connection
from dfastllm.broker.signature import ANSWERS_REVISION, Signature, short_digest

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


async def queue_load(connection: Connection) -> QueueLoad:
    """Measure the queue's load, which costs the same in a fleet of any size."""
    return QueueLoad.decode(await connection.run("load", []))


async def queue_stats(connection: Connection) -> QueueStats:
    """Describe the queue."""
    load, workers = await connection.run("stats", [])
    return QueueStats(*QueueLoad.decode(load), [WorkerInfo.decode(info) for info in workers])


async def serving_workers(connection: Connection) -> tuple[list[WorkerInfo], WorkerInfo | None]:
    """Return the live workers, and the last one that was heard from, however long ago."""
    live, last = await connection.run("serving", [])
    return [WorkerInfo.decode(info) for info in live], WorkerInfo.decode(last) if last else None


async def dead_letters(connection: Connection) -> AsyncIterator[DeadLetter]:
    """Yield the dead letters, oldest first."""
    cursor = "0"
    while page := await connection.run("dead", [cursor, _DEAD_PAGE]):
        for entry_id, flat in page:
            cursor, fields = entry_id.decode(), wire.as_event(flat)
            request_id, reason = (fields[n].decode(errors="replace") for n in (b"id", b"reason"))
            request = fields.get(b"payload", b""), fields.get(b"unset", b"")
            yield DeadLetter(cursor, request_id, int(fields[b"priority"]), reason, *request)


async def delete_dead_letter(connection: Connection, letter: DeadLetter) -> None:
    """Delete one dead letter."""
    await connection.run("dead_delete", [letter.entry_id])
