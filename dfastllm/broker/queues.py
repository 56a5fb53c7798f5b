"""Finding the other queues on a server. In a Cluster, that is the primary of one's own queue."""

from dfastllm.broker.redis.connection import Connection


async def queue_names(connection: Connection, *, with_workers: bool = False) -> list[str]:
    """Return the queues that have any key, or those with a live worker. It scans every key."""
    # The set of workers expires with the last of them.
    pattern, cursor, names = "workers" if with_workers else "*", b"0", set()
    while True:
        cursor, found = await connection.run("queues", [cursor, pattern])
        names |= {name.decode() for name in found}
        if cursor == b"0":
            return sorted(names)
