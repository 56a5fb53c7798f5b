"""The producer's transitions on single requests: submit, read, abort."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

from dfastllm.broker import wire
from dfastllm.broker.redis.connection import Argument, Connection, milliseconds
from dfastllm.errors import BrokerError, QueueFullError, ValidationError

T = TypeVar("T", bound=Sequence[Any])

FROM_START = "-"
TERMINAL_ONLY = "end"
READ_PAGE = 64
MAX_CALL_ITEMS = 500
MAX_CALL_BYTES = 2**20


class Reply(NamedTuple):
    """A look at one reply stream."""

    status: Literal["open", "unknown", "lost", "unwritable"]
    entries: list[tuple[str, wire.Event]]
    live_workers: int


class QueuedRequest(NamedTuple):
    """A request as Redis takes it.

    Attributes:
        request_id: Its id.
        payload: What it asks for.
        unset: An encoded `wire.Unset`.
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
        unset, older = message.unset, message.without_defaults()
        names = " ".join([*unset.names, *["max_tokens"] * bool(unset.open_length)])
        older_payload = b"" if older == message else older.encode()
        return cls(request_id, message.encode(), unset.encode(), f"[{names}]", older_payload)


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
    settings = connection.settings
    arguments: list[Argument] = [priority, settings.max_pending, room_needed]
    arguments.append(milliseconds(settings.retention_seconds))
    arguments.append("" if expires_in is None else milliseconds(expires_in))
    arguments += [value for request in requests for value in QueuedRequest(*request)]
    try:
        status, *details = await connection.run("submit", arguments)
    except BrokerError as error:  # it may have been accepted, so a retry needs its id
        error.request_id = requests[0][0] if len(requests) == 1 else None
        raise
    if status in (b"conflict", b"taken"):
        request_id = details[0].decode()
        how = "by a job" if status == b"taken" else "with other content"
        raise ValidationError(
            f"request id {request_id} was already used {how}: choose another",
            field="request_id",
            value=request_id,
            request_id=request_id,
        )
    if status == b"memory":
        raise memory_full(*details)
    if status == b"full":
        waiting, capacity = details
        raise QueueFullError(
            f"{waiting} requests wait at priority {priority}, and {room_needed} more would pass "
            f"max_pending ({capacity}): try again later, or add workers",
            queue_size=waiting,
            capacity=capacity,
        )


async def read(connection: Connection, cursors: Sequence[tuple[str, str]]) -> list[Reply]:
    """Read each (request id, cursor). A cursor is an entry id, `FROM_START` or `TERMINAL_ONLY`."""
    arguments: list[Argument] = [READ_PAGE, *(value for pair in cursors for value in pair)]
    live_workers, replies = await connection.run("read", arguments)
    if due := [c[0] for c, (status, _) in zip(cursors, replies, strict=True) if status == b"due"]:
        # Aborted or expired, and no worker holds it. Reading writes nothing, so it is ended here.
        await connection.run("settle", due)
        live_workers, replies = await connection.run("read", arguments)
    return [
        Reply(
            "open" if status == b"due" else status.decode(),
            [(entry_id.decode(), wire.as_event(fields)) for entry_id, fields in entries],
            live_workers,
        )
        for status, entries in replies
    ]


async def abort(connection: Connection, request_ids: Sequence[str]) -> list[bool]:
    """Abort requests, and return whether each id is known."""
    return [bool(known) for known in await connection.run("abort", request_ids)]
