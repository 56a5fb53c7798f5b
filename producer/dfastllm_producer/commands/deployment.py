"""Where a command's requests run: on workers that are already there, or on one that it starts."""

import asyncio
import logging
import secrets
import signal
import subprocess
import threading
from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, TypeVar

import click

from dfastllm.broker.stats import WorkerInfo, serving_workers
from dfastllm.cli.flags import given
from dfastllm.cli.root import CommandError, Exit
from dfastllm.errors import BrokerError, ValidationError
from dfastllm.extras import require_worker
from dfastllm.settings import DFastLLMConfig, QueueSettings, WorkerSettings
from dfastllm_producer.client.async_client import InternalClient
from dfastllm_producer.client.session import Session
from dfastllm_producer.commands.console import say
from dfastllm_producer.commands.options import Flags, read_params, read_queue
from dfastllm_producer.local import own_worker, private_server

logger = logging.getLogger(__name__)

T = TypeVar("T")

_POLL_SECONDS = 0.05
_FLEET_ONLY = ("exit_when_idle", "priorities")  # either would leave the command waiting in vain


@dataclass(frozen=True)
class Deployment:
    """The server and the workers that a command uses.

    Attributes:
        queue: The queue's settings.
        engine: The local worker's, if the command starts one.
        worker: Its other settings, where they are not the defaults.
        is_private: The command starts a server too.
        worker_timeout: How long it waits while there is no worker.
    """

    queue: QueueSettings
    engine: DFastLLMConfig | None = None
    worker: Mapping[str, Any] = field(default_factory=dict)
    is_private: bool = False
    worker_timeout: float | None = None

    @classmethod
    def choose(cls, flags: Flags) -> "Deployment":
        """With a Redis URL and no `--model`, use its workers. Otherwise start what is missing."""
        queue, engine_flags = read_queue(flags), given(DFastLLMConfig, flags)
        has_redis = "redis_url" in queue.model_fields_set
        if has_redis and "model" not in engine_flags:
            for name in [*engine_flags, *["devices"] * bool(flags["devices"])]:
                flag = f"--{name.replace('_', '-')}"
                raise ValidationError(f"{flag} needs --model: it cannot change a running worker")
            return cls(queue, worker_timeout=flags.get("worker_timeout"))
        try:
            engine = DFastLLMConfig.load(flags["config"], **engine_flags)
        except ValidationError as error:
            if error.field == "model" and (model := _taught_on(flags)):
                message = f"--model is required: these questions were taught on {model:.200}"
                raise ValidationError(
                    f"{message}, so give that or a --redis-url that serves it", field="model"
                ) from None
            raise
        worker = _worker_settings(flags, engine)
        require_worker()
        return cls(queue, engine, worker, not has_redis, flags.get("worker_timeout"))

    def run(self, work: Callable[[InternalClient], Awaitable[T]]) -> T:
        """Start what is needed, do the work, and stop it all. SIGTERM acts like Ctrl-C."""
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                _interrupt_on_signals(stack)
            queue = self.queue
            if self.is_private:
                url = stack.enter_context(private_server())
                queue = QueueSettings.model_construct(redis_url=url, reconnect_seconds=2)
            return asyncio.run(self._run(queue, work, stack))

    async def wait_for_worker(self, session: Session) -> WorkerInfo:
        """Return the command's own worker, or if it has none any worker, once it is live."""
        own_name = self.worker.get("worker_name", "")
        while True:
            workers, _ = await serving_workers(session.connection)
            for worker in workers:
                if worker.id.startswith(own_name):
                    session.note_served()
                    return worker
            await session.note_workers(0, is_one_loading=bool(self.engine))
            await asyncio.sleep(_POLL_SECONDS if self.engine else 10 * _POLL_SECONDS)

    async def _run(
        self, queue: QueueSettings, work: Callable[[InternalClient], Awaitable[T]], stack: ExitStack
    ) -> T:
        async with InternalClient(queue) as client:
            await client.session.connection.check()
            client.session.worker_timeout = self.worker_timeout
            worker = None
            if self.engine:
                say(f"Loading {self.engine.model}…")
                worker = stack.enter_context(own_worker(queue, self.engine, self.worker))
            try:
                return await _watching(worker, work(client))
            except BrokerError as error:  # Redis was there at the start, so the usage was right
                raise CommandError(error.message, Exit.UNFINISHED) from None


def _taught_on(flags: Flags) -> str | None:
    questions = read_params(flags).questions if flags.get("questions") else None
    return next((each.head.model for each in (questions or {}).values() if each.head), None)


def _interrupt_on_signals(stack: ExitStack) -> None:
    """Only until the stack closes, since lm-eval's model runs inside other people's programs."""
    before = signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    stack.callback(signal.signal, signal.SIGTERM, before or signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:  # as in a script's background job
        signal.signal(signal.SIGINT, signal.default_int_handler)
        stack.callback(signal.signal, signal.SIGINT, signal.SIG_IGN)


def _worker_settings(flags: Flags, engine: DFastLLMConfig) -> dict[str, Any]:
    if flags["devices"] and flags["device"]:
        raise ValidationError("give --device or --devices, not both", field="devices")
    loaded = WorkerSettings.load(flags["config"], devices=flags["devices"])
    for name in sorted(loaded.model_fields_set.intersection(_FLEET_ONLY)):
        logger.warning("%s is for `dfastllm worker`, not for this command's own worker", name)
    return {
        **loaded.model_dump(exclude_unset=True, exclude=set(_FLEET_ONLY)),
        "devices": flags["device"] or loaded.devices or engine.device,
        "worker_name": f"{(loaded.worker_name or 'local')[:50]}-{secrets.token_hex(4)}",
    }


async def _watching(worker: subprocess.Popen[bytes] | None, work: Awaitable[T]) -> T:
    task = asyncio.ensure_future(work)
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
