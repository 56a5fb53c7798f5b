"""Log lines, readable or JSON. They carry request ids, and never prompts or passwords."""

import json
import logging
from datetime import UTC, datetime

from dfastllm.settings import WorkerSettings


class _Formatter(logging.Formatter):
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
