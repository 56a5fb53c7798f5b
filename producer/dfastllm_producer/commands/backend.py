"""Where a command's requests run: on workers that are already there, or on one that it starts."""

import asyncio
import signal
import subprocess
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TypeVar

import click

from dfastllm.broker.survey import WorkerInfo, survey
from dfastllm.cli.flags import given
from dfastllm.cli.root import CommandError, Exit
from dfastllm.errors import ValidationError
from dfastllm.extras import require_extra
from dfastllm.settings import DFastLLMConfig, QueueSettings
from dfastllm_producer.async_client import AsyncClient
from dfastllm_producer.commands.options import Flags, read_queue
from dfastllm_producer.link import Link
from dfastllm_producer.local.processes import local_worker, private_server

T = TypeVar("T")

_POLL_SECONDS = 0.05
_LOCAL_WORKER_SETTINGS = {"lease_seconds": 5, "drain_seconds": 0, "log_level": "warning"}


@dataclass(frozen=True)
class Backend:
    """A command's choice.

    Attributes:
        queue: The queue's settings.
        engine: The local worker's, if the command starts one.
        devices: The local worker's devices.
        is_private: The command starts a server too.
    """

    queue: QueueSettings
    engine: DFastLLMConfig | None = None
    devices: str | None = None
    is_private: bool = False

    @classmethod
    def choose(cls, flags: Flags) -> "Backend":
        """With a Redis URL and no `--model`, use its workers. Otherwise start what is missing."""
        queue, engine_flags = read_queue(flags), given(DFastLLMConfig, flags)
        has_redis = "redis_url" in queue.model_fields_set
        if has_redis and "model" not in engine_flags:
            for name in [*engine_flags, *["devices"] * bool(flags["devices"])]:
                flag = f"--{name.replace('_', '-')}"
                raise ValidationError(f"{flag} needs --model: it cannot change a running worker")
            return cls(queue)
        engine = DFastLLMConfig.load(flags["config"], **engine_flags)
        if flags["devices"] and "device" in engine_flags:
            raise ValidationError("give --device or --devices, not both", field="devices")
        require_extra("worker")
        return cls(queue, engine, flags["devices"] or engine.device, is_private=not has_redis)

    def run(self, work: Callable[[AsyncClient], Awaitable[T]]) -> T:
        """Start what is needed, do the work, and stop it all. SIGTERM acts like Ctrl-C."""
        signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
        if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:  # as in a script's background job
            signal.signal(signal.SIGINT, signal.default_int_handler)
        with self._started() as (queue, worker):
            return asyncio.run(_watching(worker, queue, work))

    @contextmanager
    def _started(self) -> Iterator[tuple[QueueSettings, subprocess.Popen[bytes] | None]]:
        queue, worker = self.queue, None
        with ExitStack() as stack:
            if self.is_private:
                url = stack.enter_context(private_server())
                queue = QueueSettings.model_construct(redis_url=url, reconnect_seconds=2)
            if self.engine:
                settings = {**queue.model_dump(), **self.engine.model_dump(), "device": None}
                settings |= {**_LOCAL_WORKER_SETTINGS, "devices": self.devices}
                worker = stack.enter_context(local_worker(settings))
            yield queue, worker


async def wait_for_worker(link: Link, *, is_starting: bool) -> WorkerInfo:
    """Return a live worker, as soon as there is one."""
    while not (workers := (await survey(link.connection)).workers):
        if not is_starting:
            link.note_workers(0)
        await asyncio.sleep(_POLL_SECONDS if is_starting else 10 * _POLL_SECONDS)
    return workers[0]


async def _watching(
    worker: subprocess.Popen[bytes] | None,
    queue: QueueSettings,
    work: Callable[[AsyncClient], Awaitable[T]],
) -> T:
    async with AsyncClient(**queue.model_dump()) as client:
        task = asyncio.ensure_future(work(client))
        try:
            while not (await asyncio.wait([task], timeout=_POLL_SECONDS))[0]:
                if worker and worker.poll() == Exit.BAD_USAGE:
                    raise click.exceptions.Exit(Exit.BAD_USAGE)  # it has said why
                if worker and worker.returncode is not None:
                    message = f"the worker ended with status {worker.returncode}"
                    raise CommandError(f"{message}; it may be out of memory", Exit.UNFINISHED)
            return task.result()
        finally:
            task.cancel()
            await asyncio.wait([task])
