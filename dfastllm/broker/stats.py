"""A look at a whole queue, and at its dead letters."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dfastllm.broker import wire
from dfastllm.broker.connection import Connection
from dfastllm.validation import PRIORITIES

_DEAD_PAGE = 20


@dataclass(frozen=True, slots=True)
class WorkerInfo:
    """What a worker says of itself at each heartbeat."""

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

    @classmethod
    def decode(cls, data: bytes) -> "WorkerInfo":
        """Read it as it is stored. A newer worker's extra fields are skipped."""
        fields = wire.unpack(data)
        return cls(**{name: fields[name] for name in cls.__match_args__ if name in fields})


class Backlog(NamedTuple):
    """One priority's requests. `unsent` are the rows that windowed jobs have yet to queue."""

    waiting: int
    running: int
    oldest_wait_seconds: float
    unsent: int


class QueueStats(NamedTuple):
    """A queue at one moment. `backlogs` is indexed by priority."""

    backlogs: list[Backlog]
    workers: list[WorkerInfo]
    job_ids: list[str]
    dead_letters: int


class DeadLetter(NamedTuple):
    """An entry that was given up."""

    entry_id: str
    request_id: str
    priority: int
    reason: str
    payload: bytes


async def queue_stats(connection: Connection) -> QueueStats:
    """Describe the queue."""
    backlogs, workers, jobs, dead_letters = await connection.run("stats", [])
    return QueueStats(
        [
            Backlog(waiting, running, max(0, wait_ms) / 1000, unsent)
            for waiting, running, wait_ms, unsent in backlogs
        ],
        [WorkerInfo.decode(info) for info in workers],
        [job.decode() for job in jobs],
        dead_letters,
    )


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
            payload = fields.get(b"payload", b"")
            yield DeadLetter(cursor, request_id, int(fields[b"priority"]), reason, payload)


async def delete_dead_letter(connection: Connection, letter: DeadLetter) -> None:
    """Delete one dead letter."""
    await connection.run("dead", ["0", 0, letter.entry_id])
