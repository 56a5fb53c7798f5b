"""Following one request: its chunks, its result, its abort."""

import math
import re
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from dfastllm.api.chunks import ChunkAssembler, StreamChunk
from dfastllm.api.outputs import RequestOutput
from dfastllm.api.validation import invalid
from dfastllm.broker import requests, wire
from dfastllm.errors import BrokerError, DFastLLMError, NotFoundError
from dfastllm_producer.client.session import POLL_SECONDS, Deadline, Session

DEFAULT_TIMEOUT = 60.0


class AsyncRequestHandle:
    """A submitted request. Any number of handles, in any process, can follow the same one."""

    def __init__(self, session: Session, request_id: str) -> None:
        self._session = session
        self.request_id = request_id

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.request_id}>"

    async def result(self, timeout: float | None = DEFAULT_TIMEOUT) -> RequestOutput:
        """Wait for the output. An aborted request returns what it had; a failed one raises.

        Raises:
            TimeoutError: After `timeout` seconds. The request goes on.
            NotFoundError: If its reply has expired, or Redis has lost it.
        """
        return await self._result(Deadline(self._session, timeout, self.request_id))

    async def stream(
        self, after: str | None = None, timeout: float | None = DEFAULT_TIMEOUT
    ) -> AsyncGenerator[StreamChunk]:
        """Yield the chunks. Leaving the loop aborts nothing.

        Args:
            after: The id of the last chunk seen, to resume behind it.
            timeout: The longest wait for any one chunk.
        """
        resume_at = () if after is None else _sort_key(after)
        assembler, deadline = ChunkAssembler(), Deadline(self._session, timeout, self.request_id)
        # Always from the start: a chunk's `text` is the sum of those before it.
        events = follow_reply(self._session, self.request_id, deadline, with_chunks=True)
        async with aclosing(events):
            async for entry_id, event in events:
                if event[b"type"] == b"chunk":
                    chunks = [assembler.add(entry_id, wire.decode_delta(event[b"data"]))]
                else:
                    output = wire.decode_output(event, self.request_id)
                    chunks = list(assembler.close(entry_id, output))
                for chunk in chunks:
                    if not resume_at or _sort_key(chunk.id) > resume_at:
                        yield chunk

    async def abort(self) -> None:
        """Stop the request within a step, or at once if it is not running. It may have ended."""
        if not all(await self._session.abort([self.request_id])):
            raise _reply_fault(self._session, self.request_id, "unknown")

    async def _check_exists(self) -> None:
        if (await self._session.read(self.request_id, requests.TERMINAL_ONLY)).status == "unknown":
            raise _reply_fault(self._session, self.request_id, "unknown")

    async def _result(self, deadline: Deadline) -> RequestOutput:
        events = follow_reply(self._session, self.request_id, deadline, with_chunks=False)
        async with aclosing(events):
            _, terminal = await anext(events)
        return wire.decode_output(terminal, self.request_id)


async def follow_reply(
    session: Session, request_id: str, deadline: Deadline, *, with_chunks: bool
) -> AsyncGenerator[tuple[str, wire.Event]]:
    """Yield the events up to the terminal one, or only that, each with its entry's id."""
    cursor = requests.FROM_START if with_chunks else requests.TERMINAL_ONLY
    own_id, live_workers, caught_up_at = request_id.encode(), 0, -math.inf
    largest = total = 0  # of the events so far, in bytes
    with session.watch(session.connection.keys.reply(request_id)) as notified:
        while True:
            notified.clear()
            entries = None
            # While chunks keep coming, the request is alive, and only they need be read.
            if time.monotonic() - caught_up_at < POLL_SECONDS:
                # XREAD has no limit in bytes. It brings a page of chunks, or the end repeats them.
                size = max(largest * requests.READ_PAGE, total)
                if size <= requests.MAX_CALL_BYTES:
                    entries = await deadline.bound(session.read_on(request_id, cursor, size))
            if entries is None:
                reply = await deadline.bound(session.read(request_id, cursor))
                if reply.status not in ("open", "due"):
                    raise _reply_fault(session, request_id, reply.status)
                entries, live_workers = reply.entries, reply.live_workers
            is_caught_up = len(entries) < requests.READ_PAGE - 1
            if entries:
                caught_up_at = time.monotonic() if is_caught_up else -math.inf
            for cursor, event in entries:
                size = sum(map(len, event.values()))
                largest, total = max(largest, size), total + size
                if event.get(b"id") == own_id:  # a bare XADD may name a shared reply stream
                    yield cursor, event
                    if event[b"type"] != b"chunk":
                        return
                    deadline.restart()
            if is_caught_up:
                await deadline.wait(notified, live_workers)


def _reply_fault(session: Session, request_id: str, status: str) -> DFastLLMError:
    """Return the error for a reply that cannot be read."""
    if status == "unknown":
        return NotFoundError(
            f"there is no request {request_id} on queue {session.connection.settings.queue}: the "
            "id is wrong, its reply has expired, or Redis lost it; submit it again",
            request_id=request_id,
        )
    if status == "lost":
        message = f"Redis has lost part of the reply to {request_id}: read it from the start"
    else:
        message = f"the reply key of {request_id} holds something other than a stream"
    return BrokerError(message, request_id=request_id)


def _sort_key(chunk_id: str) -> tuple[int, ...]:
    if not isinstance(chunk_id, str) or not re.fullmatch(
        r"[0-9]{1,20}(-[0-9]{1,20}){1,2}", chunk_id
    ):
        raise invalid("after", chunk_id, "must be the id of one of this request's chunks")
    return tuple(map(int, chunk_id.split("-")))
