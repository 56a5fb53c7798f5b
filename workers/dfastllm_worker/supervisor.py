"""One worker process for each device or group of devices, restarted when it dies or hangs."""

import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily

from dfastllm.cli.root import Exit
from dfastllm.errors import DFastLLMError, ValidationError
from dfastllm.heartbeat import BEAT_SECONDS, HeartbeatWatcher
from dfastllm.settings import DFastLLMConfig, QueueSettings, WorkerSettings
from dfastllm_worker.metrics import Health, Metrics, serve_monitor
from dfastllm_worker.process import configure_logs, run_worker

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_MOST_RESTARTS_BEFORE_READY = 2
_FIRST_BACKOFF_SECONDS, _LONGEST_BACKOFF_SECONDS = 0.5, 60.0
# A process ends itself after --step-timeout; one that is frozen gets this long on top.
_KILL_GRACE_SECONDS = 3.0
_EXIT_GRACE_SECONDS = 15.0

_Settings = tuple[DFastLLMConfig, QueueSettings, WorkerSettings]


class _Replica:
    """One of the workers, and the process that runs it for now.

    Attributes:
        final_status: None until its process has ended for good.
    """

    def __init__(self, label: str, settings: _Settings) -> None:
        self.label = label
        self.health = Health()
        self.metrics: list[Metric] = []
        self.restarts = 0
        self.final_status: int | None = None
        self._settings = settings
        self._has_been_ready = False
        self._hang: str | None = None  # why the process is being killed
        self._backoff, self._restart_at = _FIRST_BACKOFF_SECONDS, 0.0
        self._start()

    def poll(self, *, may_restart: bool) -> None:
        """Kill the process if it hangs, and replace it once it is dead."""
        if self.process is None:
            if not may_restart:
                self.final_status = Exit.OK
            elif time.monotonic() >= self._restart_at:
                self.restarts += 1
                self._start()
            return
        if not self._hang and (hang := self._find_hang()):
            self._hang = hang
            self.process.kill()
        if (status := self.process.exitcode) is not None:
            self._note_exit(status, may_restart=may_restart)

    def _find_hang(self) -> str | None:
        limit = self._settings[2].step_timeout + _KILL_GRACE_SECONDS
        silent = self._watcher.overdue(limit, is_loading=self.health.state == "loading")
        if self.health.state == "loading":
            return "it froze while it was loading" if silent else None
        seconds = max(self.health.stalled_seconds(), silent or 0)
        return f"no step had ended for {seconds:.0f} s" if seconds > limit else None

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        ours, theirs = context.Pipe(duplex=False)
        self.health, self._started_at = Health(), time.monotonic()
        self._watcher, self._hang = HeartbeatWatcher(), None
        self.process: BaseProcess | None = context.Process(
            target=_work, args=(self.label, self._settings, theirs)
        )
        self.process.start()
        theirs.close()
        self._listener = threading.Thread(target=self._listen, args=(ours,), daemon=True)
        self._listener.start()

    def _listen(self, pipe: Connection) -> None:
        # On a thread, because a process can freeze half way through a report.
        with pipe, suppress(EOFError, OSError):
            while True:
                self.health, self.metrics = pipe.recv()
                self._watcher.note_beat()
                self._has_been_ready |= self.health.state == "ready"

    def _note_exit(self, status: int, *, may_restart: bool) -> None:
        self._listener.join(1)
        self.process, self.health, self.metrics = None, Health("down"), []
        fate = f"was killed, because {self._hang}" if self._hang else f"died ({status})"
        is_hopeless = status == Exit.BAD_USAGE or self.restarts >= _MOST_RESTARTS_BEFORE_READY
        if status == Exit.OK or (is_hopeless and not self._has_been_ready):
            if status not in (Exit.OK, Exit.BAD_USAGE):  # with which it has given its own reason
                logger.error("Worker %s %s, and has never been ready: giving up", self.label, fate)
            self.final_status = status if status >= 0 else Exit.FAILED
            return
        if not may_restart:
            self.final_status = Exit.OK
            return
        if time.monotonic() - self._started_at > _LONGEST_BACKOFF_SECONDS:
            self._backoff = _FIRST_BACKOFF_SECONDS
        logger.warning("Worker %s %s; restart in %g s", self.label, fate, self._backoff)
        self._restart_at = time.monotonic() + self._backoff
        self._backoff = min(2 * self._backoff, _LONGEST_BACKOFF_SECONDS)


def supervise(config: DFastLLMConfig, queue: QueueSettings, settings: WorkerSettings) -> int:
    """Run until every process has ended for good, and return the exit status."""
    if config.device != "auto":
        raise ValidationError("give --device or --devices, not both", field="devices")
    devices = _groups(settings.devices or "", config.tensor_parallel)
    replicas: list[_Replica] = []
    if settings.metrics_port:
        serve_monitor(
            settings, lambda: _merge(replicas), lambda: [replica.health for replica in replicas]
        )
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())
    for index, device in enumerate(devices):
        label = device if devices.count(device) == 1 else f"{device}#{index}"
        replicas.append(
            _Replica(label, (config.model_copy(update={"device": device}), queue, settings))
        )

    kill_at = None
    while live := [replica for replica in replicas if replica.final_status is None]:
        misconfigured = any(replica.final_status for replica in replicas)
        if kill_at is None and (stop.is_set() or misconfigured):
            kill_at = time.monotonic() + settings.drain_seconds + _EXIT_GRACE_SECONDS
            for process in filter(None, (replica.process for replica in live)):
                process.terminate()
        for replica in live:
            if replica.process and kill_at and time.monotonic() > kill_at:
                replica.process.kill()
            replica.poll(may_restart=kill_at is None)
        time.sleep(_POLL_SECONDS)
    return max(replica.final_status or 0 for replica in replicas)


def _groups(devices: str, size: int) -> list[str]:
    """Return each worker's `--device`. A worker starts and ends its other ranks itself."""
    names = _device_names(devices)
    if names == [devices]:  # a lone name means what it does to --device
        return names
    if len(names) % size:
        raise ValidationError(
            f"--tensor-parallel {size} needs a multiple of {size} devices, and --devices "
            f"{devices} gives {len(names)}",
            field="devices",
        )
    return [",".join(names[first : first + size]) for first in range(0, len(names), size)]


def _device_names(devices: str) -> list[str]:
    if devices != "all":
        return [f"cuda:{name}" if name.isdecimal() else name for name in devices.split(",")]
    import torch

    if not torch.cuda.device_count():
        raise ValidationError("--devices all found no CUDA device: leave it out", field="devices")
    return [f"cuda:{index}" for index in range(torch.cuda.device_count())]


def _merge(replicas: list[_Replica]) -> Iterable[Metric]:
    """Join the processes' metrics, told apart by a `device` label."""
    restarts = CounterMetricFamily("dfastllm_restarts", "Worker restarts.", labels=["device"])
    merged: dict[str, Metric] = {restarts.name: restarts}
    for replica in replicas:
        restarts.add_metric([replica.label], replica.restarts)
        for metric in replica.metrics:
            family = merged.setdefault(
                metric.name, Metric(metric.name, metric.documentation, metric.type)
            )
            for sample in metric.samples:
                family.add_sample(
                    sample.name, {**sample.labels, "device": replica.label}, sample.value
                )
    return merged.values()


def _work(label: str, all_settings: _Settings, pipe: Connection) -> None:
    config, queue, settings = all_settings
    configure_logs(settings, device=None if label == "auto" else label)
    metrics = Metrics(is_served=bool(settings.metrics_port))

    sending = threading.Lock()

    def report() -> bool:
        with suppress(OSError), sending:
            pipe.send((metrics.health, list(metrics.registry.collect())))
            return True
        return False

    def keep_reporting() -> None:
        while report():
            time.sleep(BEAT_SECONDS)
        os.kill(os.getpid(), signal.SIGTERM)  # the supervisor is gone

    # At once, or a worker that its first request kills would pass for one that cannot start.
    metrics.on_new_state = report
    threading.Thread(target=keep_reporting, daemon=True).start()
    try:
        run_worker(config, queue, settings, metrics)
    except DFastLLMError as error:
        logger.error("%s", error.message)
        sys.exit(Exit.BAD_USAGE)
