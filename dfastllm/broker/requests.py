"""The producer's transitions on single requests: submit, read, abort."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

from dfastllm.broker import wire
from dfastllm.broker.redis.connection import Argument, Connection, milliseconds
from dfastllm.errors import BrokerError, DFastLLMError, QueueFullError, ValidationError

T = TypeVar("T", bound=Sequence[Any])
Entries: TypeAlias = list[tuple[str, wire.Event]]

FROM_START = "-"
TERMINAL_ONLY = "end"
READ_PAGE = 64
MAX_CALL_ITEMS = 500
MAX_CALL_BYTES = 2**20
_LAST_SEQUENCE_NUMBER = 2**64 - 1


class Reply(NamedTuple):
    """A look at one reply stream. It is "due" if it is aborted or expired, and needs `settle`."""

    status: Literal["open", "due", "unknown", "lost", "unwritable"]
    entries: Entries
    live_workers: int


class QueuedRequest(NamedTuple):
    """A request as Redis takes it.

    Attributes:
        request_id: Its id.
        payload: What it asks for.
        unset: An encoded `wire.Envelope`.
        unset_names: Its names. Like the payload, they must be the same if the id is used again.
        older_payload: What releases up to 0.2 stored for the same call, if that differs.
    """

    request_id: str
    payload: bytes
    unset: bytes = b""
    unset_names: str = ""
    older_payload: bytes = b""

    @classmethod
    def of(cls, request_id: str, message: wire.RequestMessage) -> "QueuedRequest":
        """Encode a message."""
        envelope, older = message.envelope, message.without_defaults()
        names = " ".join([*envelope.names, *["max_tokens"] * bool(envelope.open_length)])
        older_payload = b"" if older == message else older.encode()
        return cls(request_id, message.encode(), envelope.encode(), f"[{names}]", older_payload)


class Submission(NamedTuple):
    """Requests that are all accepted, if `room_needed` more may wait, or else none is."""

    requests: Sequence[QueuedRequest]
    priority: int
    expires_in: float | None
    room_needed: int

    @property
    def size(self) -> int:
        """Its share of a call's bytes. No request counts as tiny, so no call has too many."""
        sizes = (len(each.payload) + len(each.older_payload) for each in self.requests)
        return sum(max(size, MAX_CALL_BYTES // MAX_CALL_ITEMS) for size in sizes)


def in_calls(items: Iterable[T]) -> Iterator[list[T]]:
    """Group script arguments so that no one call blocks Redis for long."""
    group: list[T] = []
    size = 0
    for item in items:
        group.append(item)
        for value in item:
            if type(value) is bytes:
                size += len(value)
        if len(group) >= MAX_CALL_ITEMS or size >= MAX_CALL_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def memory_full(used: int, limit: int) -> QueueFullError:
    """Return the error for a submit that would crowd Redis's memory."""
    return QueueFullError(
        f"Redis uses {used / 1e6:.0f} of its {limit / 1e6:.0f} MB, and the rest is kept for work "
        "already accepted: try again later, or raise maxmemory",
        queue_size=used,
        capacity=limit,
    )


async def submit(
    connection: Connection,
    requests: Sequence[QueuedRequest | tuple[str, bytes]],
    priority: int,
    expires_in: float | None,
    room_needed: int,
) -> None:
    """Accept all of some requests, or none, if `room_needed` more may wait."""
    queued = [QueuedRequest(*request) for request in requests]
    submission = Submission(queued, priority, expires_in, room_needed)
    if refusal := (await submit_each(connection, [submission]))[0]:
        raise refusal


async def submit_each(
    connection: Connection, submissions: Sequence[Submission]
) -> list[DFastLLMError | None]:
    """Submit in one call, and return why each was refused, if it was."""
    settings = connection.settings
    arguments: list[Argument] = [settings.max_pending, milliseconds(settings.retention_seconds)]
    for requests, priority, expires_in, room_needed in submissions:
        expiry = "" if expires_in is None else milliseconds(expires_in)
        arguments += [priority, room_needed, expiry, len(requests)]
        arguments += [value for request in requests for value in request]
    _, outcomes = await connection.run("submit", arguments, lambda reply: reply[1].count([b"ok"]))
    return [_refusal(each, *outcome) for each, outcome in zip(submissions, outcomes, strict=True)]


def _refusal(submission: Submission, status: bytes, *details: Any) -> DFastLLMError | None:
    if status in (b"conflict", b"taken"):
        request_id = details[0].decode()
        how = "by a job" if status == b"taken" else "with other content"
        return ValidationError(
            f"request id {request_id} was already used {how}: choose another",
            field="request_id",
            value=request_id,
            request_id=request_id,
        )
    if status == b"memory":
        return memory_full(*details)
    if status == b"full":
        waiting, capacity = details
        return QueueFullError(
            f"{waiting} requests wait at priority {submission.priority}, and "
            f"{submission.room_needed} more would pass max_pending ({capacity}): try again later, "
            "or add workers",
            queue_size=waiting,
            capacity=capacity,
        )
    if status == b"error":
        return BrokerError(f"Redis refused a command: {details[0].decode(errors='replace')}")
    return None


async def read(connection: Connection, cursors: Sequence[tuple[str, str]]) -> list[Reply]:
    """Read each (request id, cursor), or the first few if they are large.

    A cursor is an entry id, `FROM_START` or `TERMINAL_ONLY`.
    """
    arguments: list[Argument] = [READ_PAGE, MAX_CALL_BYTES]
    arguments += [value for pair in cursors for value in pair]
    live_workers, replies = await connection.run("read", arguments)
    return [
        Reply(
            status.decode(),
            [(entry_id.decode(), wire.as_event(fields)) for entry_id, fields in entries],
            live_workers,
        )
        for status, entries in replies
    ]


async def read_on(
    connection: Connection, cursors: Sequence[tuple[str, str]]
) -> list[Entries | None]:
    """Read after each (request id, entry id) with no script, which costs Redis far less.

    The entry itself is read again, to show that Redis has not lost it. Without it, this gives None.
    """
    streams = [connection.keys.reply(request_id) for request_id, _ in cursors]
    starts = [_id_before(entry_id) for _, entry_id in cursors]
    found = {
        (stream.decode(), first_id.decode(), first.get(b"id")): rest
        for stream, [(first_id, first), *rest] in await connection.entries_after(
            streams, starts, READ_PAGE
        )
    }
    pages = (
        found.get((stream, entry_id, request_id.encode()))
        for stream, (request_id, entry_id) in zip(streams, cursors, strict=True)
    )
    return [page and [(entry_id.decode(), event) for entry_id, event in page] for page in pages]


def _id_before(entry_id: str) -> str:
    time, number = map(int, entry_id.split("-"))
    return f"{time}-{number - 1}" if number else f"{time - 1}-{_LAST_SEQUENCE_NUMBER}"


async def settle(connection: Connection, request_ids: Sequence[str]) -> list[None]:
    """End the requests that are due. Reading cannot, as it must work where writes are refused."""
    await connection.run("settle", request_ids)
    return [None] * len(request_ids)


async def abort(connection: Connection, request_ids: Sequence[str]) -> list[bool]:
    """Abort requests, and return whether each id is known."""
    return [bool(known) for known in await connection.run("abort", request_ids)]
