"""A batch's part of its key's storage quota.

Results can be thousands of times larger than their rows, and workers know of no quota. So a row is
queued only with room reserved for its result, and results are measured as they come.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from dfastllm.broker.gateway.records import RecordStore
from dfastllm.broker.gateway.storage import RECORD_BYTES, measure_results
from dfastllm.broker.redis.connection import Connection
from dfastllm_producer.gateway.batches.batch import Batch


class Room(NamedTuple):
    """Whether the quota is used up, and how many more bytes a batch may reserve."""

    is_used_up: bool
    reservable_bytes: float


async def measured(connection: Connection, batch: Batch, num_pending: int) -> Batch:
    """Return a batch with its new results counted, in place of what was reserved for them."""
    last, size = await measure_results(connection, batch.id, batch.measured_to)
    return replace(
        batch,
        measured_to=last,
        result_bytes=batch.result_bytes + size,
        reserved_bytes=min(batch.reserved_bytes, num_pending * batch.largest_result),
    )


async def charge(records: RecordStore, batch: Batch) -> Room:
    """Count an open batch as it is now, and return the room that is left."""
    size = len(batch.encode()) + batch.input_bytes + batch.result_bytes
    key = records.connection.keys.record("batch", batch.owner, batch.id)
    made = await records.storage.charge(
        key, size, batch.quota, reserved=batch.reserved_bytes, may_refuse=False
    )
    if batch.quota is None:
        return Room(is_used_up=False, reservable_bytes=math.inf)
    free = batch.quota - made.others_bytes - size - RECORD_BYTES
    # Half, which leaves room for the key's calls and its other batches.
    return Room(free <= 0, (free - made.others_reserved) / 2 - batch.reserved_bytes)
