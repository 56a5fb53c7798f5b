"""The metrics port: /metrics, /healthz and /readyz, for one process or a supervisor's."""

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest

from dfastllm.errors import ValidationError
from dfastllm.settings import WorkerSettings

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
