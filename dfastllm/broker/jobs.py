"""The producer's transitions on jobs. Every call is short, however many rows a job has."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import msgpack

from dfastllm.broker import wire
from dfastllm.broker.redis.connection import Argument, Connection, milliseconds
from dfastllm.broker.requests import MAX_CALL_BYTES, MAX_CALL_ITEMS, memory_full
from dfastllm.errors import BrokerError, NotFoundError, ValidationError

# Of maxmemory. It is below the share for single requests, so that a job never locks them out.
MEMORY_SHARE = 0.7
_STATES = ("pending", "completed", "failed", "aborted")


class JobHeader(NamedTuple):
    """A job's constant part: `info` is for whoever reads results, and the rest for workers.

    `unset` is kept from the call that creates the job, and may differ in later ones.
    """

    job_id: str
    shared: bytes
    info: bytes
    unset: bytes = b""


class QueuedRow(NamedTuple):
    """A row as Redis takes it. `meta` returns with its result; a `rejection` fails it at once.

    With an `original`, it is not queued, and shares the result of that earlier row.
    `own_id` is the id that the input gave it, and is not sent.
    """

    number: int
    priority: int
    payload: bytes
    meta: bytes = b""
    rejection: str = ""
    original: int = 0
    own_id: Any = None


@dataclass(frozen=True, slots=True)
class JobStatus:
    """A job's rows by state.

    Attributes:
        job_id: Its id.
        total: Rows in all; None until the upload has ended.
        pending: Waiting or running.
        completed: Answered.
        failed: Ended with an error.
        aborted: Ended by an abort.
        workers: Live workers on its queue.
        created_at: In Unix seconds.
        expires_in: Seconds until it is deleted; None while it has pending rows.
        last_row: The highest row number that has reached Redis.
        is_windowed: It is run through a window, so Redis holds only some of its rows at a time.
        unsent: The rows that a windowed job had yet to send, when its producer last said.
        has_producer: That producer has been heard from in the last 30 seconds.
        is_held: Workers leave its rows alone, since more results would fill Redis's memory.
        duplicates: Rows that share an earlier row's request. Each counts in that row's state too.
    """

    job_id: str
    total: int | None
    pending: int
    completed: int
    failed: int
    aborted: int
    workers: int
    created_at: float
    expires_in: float | None
    last_row: int
    is_windowed: bool = False
    unsent: int = 0
    has_producer: bool = False
    is_held: bool = False
    duplicates: int = 0

    @property
    def submitted(self) -> int:
        """Rows that have reached Redis."""
        return self.pending + self.completed + self.failed + self.aborted

    @property
    def finished(self) -> bool:
        """Whether every row has been uploaded and has ended."""
        return self.pending == 0 and self.submitted == self.total


class JobPage(NamedTuple):
    """A job's status, and consecutive rows' terminal events; empty for unfinished rows."""

    status: JobStatus
    info: bytes
    events: list[wire.Event]


class Drained(NamedTuple):
    """The oldest results that have not been acknowledged."""

    pending: int
    live_workers: int
    is_held: bool
    events: list[wire.Event]


async def add_rows(
    connection: Connection,
    job: JobHeader,
    rows: Iterable[QueuedRow],
    total: int | None = None,
    *,
    unsent: int | None = None,
) -> None:
    """Create the job if need be, and add rows.

    Giving `total` ends the upload. Giving `unsent`, the rows that are still to come after these,
    marks the job as windowed: its producer keeps each row's `meta`, and workers abort the job 20
    seconds after that producer's last call.
    """
    retention = milliseconds(connection.settings.job_retention_seconds)
    arguments: list[Argument] = [*job, retention, str(MEMORY_SHARE), _optional(total)]
    arguments.append(_optional(unsent))
    # One argument, because redis-py takes longer to frame five a row than Redis to store them.
    # Lua's msgpack has no type for bytes, but its strings hold any.
    sent = [row[:-1] if unsent is None else (*row[:3], "", "") for row in rows]
    arguments.append(msgpack.packb(sent, use_bin_type=False))
    status, *details = await connection.run("job_add", arguments)
    if status == b"memory":
        raise memory_full(*details)
    if status == b"lost":
        raise rows_lost(job.job_id, *details)
    if status == b"taken":
        message = f"job id {job.job_id} was already used by a request: choose another"
        raise ValidationError(message, field="job_id", value=job.job_id)
    if status == b"conflict":
        what = f"another row {details[0]}" if details[0] else "other settings or rows"
        raise ValidationError(
            f"job {job.job_id} already exists with {what}: choose another id, or delete it",
            field="job_id",
            value=job.job_id,
        )


async def read_rows(connection: Connection, job_id: str, first: int = 1, count: int = 0) -> JobPage:
    """Return the events of up to `count` rows from row `first` on.

    In the status, duplicates may still count as pending although their originals have ended.
    """
    arguments: list[Argument] = [job_id, first, min(count, MAX_CALL_ITEMS), MAX_CALL_BYTES]
    flat, info, events = await connection.run("job_read", arguments)
    if not flat:
        raise _no_such_job(connection, job_id)
    return JobPage(_status(job_id, flat), info, [wire.as_event(event) for event in events])


async def read_status(connection: Connection, job_id: str) -> JobStatus:
    """Return a job's status."""
    return await _counted(connection, (await read_rows(connection, job_id)).status)


async def _counted(connection: Connection, status: JobStatus) -> JobStatus:
    if not status.duplicates or status.completed == status.submitted:
        return status
    while await connection.run("job_count", [status.job_id, MAX_CALL_BYTES]):
        pass
    return (await read_rows(connection, status.job_id)).status


async def read_shared(connection: Connection, job_id: str) -> bytes | None:
    """Return what a job's rows share; None if there is no such job."""
    [shared] = await connection.hmget(connection.keys.job(job_id), "shared")
    return shared or None


async def list_jobs(connection: Connection) -> list[JobStatus]:
    """Return the status of every job: the unfinished ones first, and then the newest."""
    found: dict[bytes, JobStatus] = {}
    cursor = b"0"
    while True:
        cursor, page = await connection.run("job_list", [cursor])
        for job_id, flat in page:
            with suppress(NotFoundError):
                found[job_id] = await _counted(connection, _status(job_id.decode(), flat))
        if cursor == b"0":
            return sorted(found.values(), key=lambda job: (job.finished, -job.created_at))


async def drain(
    connection: Connection,
    job_id: str,
    stored_rows: Sequence[int],
    count: int = MAX_CALL_ITEMS,
    *,
    unsent: int | None = None,
) -> Drained:
    """Delete the results that the caller has stored, and return up to `count` more.

    `unsent` is as for `add_rows`. It counts in the backlog for 30 seconds after each call.
    """
    arguments = [job_id, _optional(unsent), msgpack.packb(list(map(str, stored_rows)))]
    pending, workers, is_held = await connection.run("job_drain", arguments)
    # Outside the script, which would copy and hash every byte. And after it, so that a row which
    # is not counted as pending is among the results, unless Redis has lost it.
    entries = await connection.xrange(connection.keys.results(job_id), count)
    return Drained(pending, workers, bool(is_held), [event for _, event in entries])


async def is_abandoned(connection: Connection, job_id: str) -> bool:
    """Return whether workers aborted a windowed job because its producer fell silent."""
    return b"abandoned" in await connection.mget(connection.keys.abort(job_id))


async def sweep(
    connection: Connection,
    job_id: str,
    action: Literal["abort", "retry", "delete"],
    only_row: int | None = None,
) -> int:
    """Apply an action to a job's rows, in many short calls, and return how many it changed."""
    cursor, total_changed = b"", 0
    while True:
        arguments: list[Argument] = [action, job_id, cursor, _optional(only_row)]
        if (reply := await connection.run("job_sweep", arguments)) is None:
            raise _no_such_job(connection, job_id)
        cursor, changed = reply
        total_changed += int(changed)
        if not cursor:
            return total_changed


def rows_lost(job_id: str, count: int) -> BrokerError:
    """Return the error for a job with a gap in its rows."""
    return BrokerError(
        f"Redis has lost {count:,} rows of job {job_id}: submit it again under the same id"
    )


def _status(job_id: str, flat: list[bytes]) -> JobStatus:
    fields = {name.decode(): int(value) for name, value in wire.as_event(flat).items()}
    duplicates = {state: fields.get(f"duplicates_{state}", 0) for state in _STATES}
    counts = {state: fields.get(state, 0) + duplicates[state] for state in _STATES}
    return JobStatus(
        job_id=job_id,
        total=fields.get("total"),
        pending=counts["pending"],
        completed=counts["completed"],
        failed=counts["failed"] - sum(duplicates.values()),  # they are stored as failures
        aborted=counts["aborted"],
        duplicates=sum(duplicates.values()),
        workers=fields["workers"],
        created_at=fields["created"] / 1000,
        expires_in=fields["ttl"] / 1000 if fields["ttl"] >= 0 else None,
        last_row=fields["last"],
        is_windowed="unsent" in fields and "total" not in fields,
        unsent=fields.get("unsent", 0),
        has_producer="has_producer" in fields,
        is_held="held" in fields and fields["pending"] > 0,
    )


def _optional(number: int | None) -> Argument:
    return "" if number is None else number


def _no_such_job(connection: Connection, job_id: str) -> NotFoundError:
    return NotFoundError(
        f"there is no job {job_id} on queue {connection.settings.queue}: check the id and --queue; "
        "it may have expired or been deleted"
    )
