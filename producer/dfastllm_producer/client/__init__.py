"""The Python clients.

`async_client` does the work, and `sync_client` runs it on a `loop_thread`. A `handle` follows one
request. All of a client's waiters share its `session`, whose calls to Redis the `batcher` joins.
"""
