"""A worker as a process: set up its logs, load, serve, and exit with a status."""

import asyncio
import gc
import json
import logging
import os
import secrets
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import NoReturn

from dfastllm.broker.leases import Leases
from dfastllm.broker.redis.connection import Connection
from dfastllm.broker.stats import queue_load
from dfastllm.cli.root import Exit
from dfastllm.errors import DFastLLMError, GenerationError
from dfastllm.settings import DFastLLMConfig, QueueSettings, WorkerSettings
from dfastllm_worker.metrics import Metrics

logger = logging.getLogger(__name__)

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_OBJECTS_BETWEEN_COLLECTIONS = 100_000
_SWITCH_SECONDS = 0.001

_BACKLOG_SECONDS = 5.0


def run_worker(
    config: DFastLLMConfig, queue: QueueSettings, settings: WorkerSettings, metrics: Metrics
) -> NoReturn:
    """Serve until told to stop.

    Raises:
        DFastLLMError: If the settings, the model or Redis cannot be used.
    """
    for number in _STOP_SIGNALS:  # nothing is held yet
        signal.signal(number, lambda *_: _exit(Exit.OK))
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)  # already now, for a quicker import of torch
    try:
        asyncio.run(_serve(config, queue, settings, metrics))
    except GenerationError as error:
        _give_up(error.message)
    _exit(Exit.OK)


async def _serve(
    config: DFastLLMConfig, queue: QueueSettings, settings: WorkerSettings, metrics: Metrics
) -> None:
    # Once Redis has been reached, a worker waits out any outage.
    connection = Connection(queue.model_copy(update={"reconnect_seconds": float("inf")}))
    try:
        await connection.check()  # before torch is imported, so that a wrong URL fails at once
        from tqdm import tqdm

        from dfastllm.engine.core import EngineCore
        from dfastllm_worker.worker import Worker

        tqdm.set_lock(threading.RLock())  # its own is a semaphore, which `_exit` would leak
        name = settings.worker_name or socket.gethostname()
        leases = Leases(
            connection=connection,
            worker_id=f"{name}-{os.getpid()}-{secrets.token_hex(2)}",
            lease_seconds=settings.lease_seconds,
            starvation_seconds=config.starvation_seconds,
            max_attempts=settings.max_attempts,
            priorities=settings.priority_range,
        )
        with _reporting_backlog(queue, metrics):
            core = EngineCore.load(config)
        core.model.on_rank_lost(_give_up)
        worker = Worker(core, leases, metrics, config, settings)
        _tune_interpreter()
        for number in _STOP_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, worker.stop)
        await worker.run()
    finally:
        gc.unfreeze()  # or an exit with an error makes Triton report its objects as leaked
        await connection.close()


@contextmanager
def _reporting_backlog(queue: QueueSettings, metrics: Metrics) -> Iterator[None]:
    """Report the load from a thread, so an alert can tell that work waits and nobody is ready."""
    is_over = threading.Event()

    def report() -> None:
        with asyncio.Runner() as runner:
            connection = Connection(queue.model_copy(update={"reconnect_seconds": 0}))
            while not is_over.is_set():
                with suppress(DFastLLMError):
                    metrics.note_queue(runner.run(queue_load(connection)))
                is_over.wait(_BACKLOG_SECONDS)
            runner.run(connection.close())

    if metrics.is_served:
        threading.Thread(target=report, name="dfastllm-backlog", daemon=True).start()
    try:
        yield
    finally:
        is_over.set()


def _tune_interpreter() -> None:
    """Keep the interpreter from holding up the device. A worker owns its process, so it may."""
    # A full collection would walk torch's and transformers' million objects between two passes.
    gc.collect()
    gc.freeze()
    # When a pass ends, the engine's thread waits this long for the one that talks to Redis.
    sys.setswitchinterval(_SWITCH_SECONDS)


def _give_up(reason: str) -> NoReturn:
    logger.error("Exiting, because %s. Its requests will go to other workers", reason)
    _exit(Exit.FAILED)


def _exit(status: Exit) -> NoReturn:
    # The engine's thread may be in a long or hung step, which a normal exit would wait for.
    sys.stderr.flush()
    os._exit(status)


class _Formatter(logging.Formatter):
    """Log lines, readable or JSON. They carry request ids, and never prompts or passwords."""

    def __init__(self, *, as_json: bool, device: str | None) -> None:
        super().__init__()
        self._as_json = as_json
        self._device = device

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields = {
            "time": time.replace("+00:00", "Z"),
            "level": record.levelname.lower(),
            "device": self._device,
            "request_id": getattr(record, "request_id", None),
            "message": super().format(record),
        }
        present = {name: value for name, value in fields.items() if value}
        return json.dumps(present) if self._as_json else " ".join(present.values())


def configure_logs(settings: WorkerSettings, device: str | None = None) -> None:
    """Log to standard error. `device` tells a supervisor's processes apart."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(as_json=settings.log_format == "json", device=device))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    for name in ("dfastllm", "dfastllm_worker"):
        logging.getLogger(name).setLevel(settings.log_level.upper())
