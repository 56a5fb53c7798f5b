"""The queue's load in the metrics of a worker that is still loading its model."""

import asyncio
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from dfastllm.broker.redis.connection import Connection
from dfastllm.broker.stats import queue_load
from dfastllm.errors import DFastLLMError
from dfastllm.settings import QueueSettings
from dfastllm_worker.metrics import Metrics

_LOOK_SECONDS = 5.0


@contextmanager
def reporting_backlog(queue: QueueSettings, metrics: Metrics) -> Iterator[None]:
    """Report it from a thread, so that an alert can tell that work waits and nobody is ready."""
    is_over = threading.Event()

    def report() -> None:
        with asyncio.Runner() as runner:
            connection = Connection(queue.model_copy(update={"reconnect_seconds": 0}))
            while not is_over.is_set():
                with suppress(DFastLLMError):
                    metrics.note_queue(runner.run(queue_load(connection)))
                is_over.wait(_LOOK_SECONDS)
            runner.run(connection.close())

    if metrics.is_served:
        threading.Thread(target=report, name="dfastllm-backlog", daemon=True).start()
    try:
        yield
    finally:
        is_over.set()
