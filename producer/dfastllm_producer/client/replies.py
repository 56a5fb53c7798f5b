"""Reading the events of a request's reply as they come."""

import math
import time
from collections.abc import AsyncGenerator

from dfastllm.broker import requests, wire
from dfastllm.errors import BrokerError, DFastLLMError, NotFoundError
from dfastllm_producer.client.deadline import Deadline
from dfastllm_producer.client.session import POLL_SECONDS, Session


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
                    raise reply_fault(session, request_id, reply.status)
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


def reply_fault(session: Session, request_id: str, status: str) -> DFastLLMError:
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
