"""What a worker counts, and the port that serves it as /metrics, /healthz and /readyz."""

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import TYPE_CHECKING, Any

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Metric,
    generate_latest,
)

from dfastllm.api.outputs import RequestOutput
from dfastllm.broker.leases import Receipt
from dfastllm.broker.stats import QueueLoad, WorkerInfo
from dfastllm.errors import ValidationError
from dfastllm.settings import WorkerSettings

if TYPE_CHECKING:  # these load torch, and the probes must answer while that is imported
    from dfastllm.engine.request import Update
    from dfastllm_worker.attempt import Attempt

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800, 7200)
_SIZES = tuple(2**power for power in range(16))

_OVERDUE_SECONDS = 4.0


@dataclass(slots=True)
class Health:
    """A worker process's signs of life. Times are Unix times, which processes share.

    Attributes:
        state: "loading", "ready", "draining" or, to a supervisor, "down".
        progress_at: When its engine last was between steps.
        heartbeat_due: By when Redis should have answered it again.
    """

    state: str = "loading"
    progress_at: float | None = None
    heartbeat_due: float = 0.0

    def stalled_seconds(self) -> float:
        """Return how long its current step has run, or it has been frozen."""
        return 0.0 if self.progress_at is None else time.time() - self.progress_at

    def unhealthy(self, step_timeout: float) -> str | None:
        """Say why it should be restarted, if it should."""
        if self.state == "down":
            return "down"
        # Half, so that the probe fails while the process is still there to be asked.
        if (seconds := self.stalled_seconds()) > max(step_timeout / 2, 1):
            return f"no step has ended for {seconds:.0f} s"
        return None

    def unready(self) -> str | None:
        """Say why it is not taking requests, if it is not."""
        if self.state != "ready":
            return self.state
        is_silent = time.time() - self.heartbeat_due > _OVERDUE_SECONDS
        return "Redis is not answering" if is_silent else None


class Metrics:
    """Counters, with no label but `outcome`, `kind` and `priority`.

    Attributes:
        registry: Holds them all.
        health: What the probes judge by.
        is_served: Whether anyone can read them; if not, the backlog is not read.
        on_new_state: Called when the worker has become ready, or has begun to drain.
    """

    def __init__(self, *, is_served: bool) -> None:
        self.registry = CollectorRegistry()
        self.health = Health()
        self.is_served = is_served
        self.on_new_state: Callable[[], object] = lambda: None
        self._requests = self._counter("requests", "Requests that ended here.", "outcome")
        self._tokens = self._counter("tokens", "Tokens of requests that ended here.", "kind")
        self._retries = self._counter("retries", "Requests that ended after a lost attempt.")
        self._preemptions = self._counter("preemptions", "Running requests that were evicted.")
        self._lost_leases = self._counter("lost_leases", "Requests that were taken from here.")
        self._queue_wait = self._histogram("queue_wait_seconds", "From submit to the first step.")
        self._first_chunk = self._histogram(
            "first_chunk_seconds", "From submit to the first token."
        )
        self._duration = self._histogram("request_duration_seconds", "From submit to the end.")
        self._step = self._histogram("step_duration_seconds", "One step.")
        self._batch = self._histogram("batch_size", "Requests in a step.", _SIZES)
        self._per_pass = self._histogram("tokens_per_pass", "Tokens committed in a step.", _SIZES)
        self._budget = self._gauge("token_budget_used_ratio", "Share of the token budget in use.")
        self._backlog = self._gauge("backlog_requests", "Waiting, or yet to be sent.", "priority")
        self._oldest = self._gauge("oldest_wait_seconds", "The queue's longest wait.", "priority")
        self._dead = self._gauge("dead_letters", "Entries in the queue's dead stream.")
        self._held = self._gauge("held_jobs", "Jobs that are held back for lack of memory.")
        self._unreplicated = self._gauge("unreplicated_submits", "Lately taken with no replica.")
        ready = self._gauge("worker_ready", "1 while this worker takes requests.")
        ready.set_function(lambda: self.health.unready() is None)
        for outcome in ("completed", "aborted", "failed"):
            self._requests.labels(outcome)
        for kind in ("prompt", "completion"):
            self._tokens.labels(kind)

    def note_step(self, updates: Sequence["Update"], seconds: float) -> None:
        """Count one step's updates."""
        self._preemptions.inc(
            sum(update.evicted and update.request.started_at is not None for update in updates)
        )
        if ran := [update for update in updates if update.records]:
            self._step.observe(seconds)
            self._batch.observe(len(ran))
            commits = (c for update in ran for record in update.records for c in record.commits)
            self._per_pass.observe(sum(commit.offset >= 0 for commit in commits))

    def note_end(self, attempt: "Attempt", receipt: Receipt) -> None:
        """Count an attempt that has left the worker."""
        outcome = attempt.outcome if receipt is Receipt.TAKEN else None
        if receipt is Receipt.LOST:
            self._lost_leases.inc()
        if outcome is not None:
            self._requests.labels(attempt.ending).inc()
            self._retries.inc(attempt.claim.attempts > 1)
        if isinstance(outcome, RequestOutput):
            self._tokens.labels("prompt").inc(len(outcome.prompt_token_ids))
            self._tokens.labels("completion").inc(sum(len(c.token_ids) for c in outcome.outputs))
            self._queue_wait.observe(outcome.metrics.queue_seconds)
            self._duration.observe(outcome.metrics.total_seconds)
            if outcome.metrics.first_chunk_seconds is not None:
                self._first_chunk.observe(outcome.metrics.first_chunk_seconds)

    def note_heartbeat(self, info: WorkerInfo, next_within_seconds: float) -> None:
        """Note that Redis has answered."""
        self._budget.set(info.tokens_in_use / info.max_tokens_per_batch)
        is_new = info.state != self.health.state
        self.health.state, self.health.heartbeat_due = info.state, time.time() + next_within_seconds
        if is_new:
            self.on_new_state()

    def note_alive(self, step_age_seconds: float) -> None:
        """Note when the engine last was between steps."""
        self.health.progress_at = time.time() - step_age_seconds

    def note_queue(self, queue: QueueLoad) -> None:
        """Show the queue's backlog."""
        self._dead.set(queue.dead_letters)
        self._held.set(queue.held_jobs)
        self._unreplicated.set(queue.unreplicated_submits)
        for priority, backlog in enumerate(queue.backlogs):
            self._backlog.labels(priority).set(backlog.waiting + backlog.unsent)
            self._oldest.labels(priority).set(backlog.oldest_wait_seconds)

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(f"dfastllm_{name}", text, labels, registry=self.registry)

    def _gauge(self, name: str, text: str, *labels: str) -> Gauge:
        return Gauge(f"dfastllm_{name}", text, labels, registry=self.registry)

    def _histogram(self, name: str, text: str, buckets: Sequence[float] = _SECONDS) -> Histogram:
        return Histogram(f"dfastllm_{name}", text, buckets=buckets, registry=self.registry)


@dataclass(frozen=True)
class _Snapshot:
    metrics: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.metrics


def serve_monitor(
    settings: WorkerSettings,
    collect: Callable[[], Iterable[Metric]],
    read_health: Callable[[], Sequence[Health]],
) -> None:
    """Serve on a thread. A probe passes while any of the processes passes it."""

    def answer(path: str) -> tuple[HTTPStatus, str, bytes]:
        if path == "/metrics":
            return HTTPStatus.OK, CONTENT_TYPE_LATEST, generate_latest(_Snapshot(collect()))
        if path == "/healthz":
            faults = [health.unhealthy(settings.step_timeout) for health in read_health()]
        elif path == "/readyz":
            faults = [health.unready() for health in read_health()]
        else:
            return HTTPStatus.NOT_FOUND, "text/plain", b"try /metrics, /healthz or /readyz\n"
        status = HTTPStatus.SERVICE_UNAVAILABLE if all(faults) else HTTPStatus.OK
        return status, "text/plain", "".join(f"{fault or 'ok'}\n" for fault in faults).encode()

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            status, content_type, body = answer(self.path.partition("?")[0])
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: Any) -> None:
            """Probes would drown the log."""

    try:
        server = ThreadingHTTPServer((settings.metrics_host, settings.metrics_port), Handler)
    except OSError as error:
        raise ValidationError(
            f"cannot listen on {settings.metrics_host}:{settings.metrics_port} ({error.strerror}): "
            "choose another --metrics-port, or 0 for none",
            field="metrics_port",
        ) from None
    threading.Thread(target=server.serve_forever, name="dfastllm-monitor", daemon=True).start()
