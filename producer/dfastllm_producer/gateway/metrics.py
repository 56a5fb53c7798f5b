"""What a gateway counts. No label holds anything that a caller chose."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.002, 0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics:
    """One process's metrics, all in `registry`."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        space = "dfastllm_gateway"
        self.requests = Counter(
            "requests", "Calls that ended.", ["route", "status"], space, registry=registry
        )
        self.open_requests = Gauge(
            "open_requests", "Calls under way.", [], space, registry=registry
        )
        self.duration = Histogram(
            "request_duration_seconds",
            "From a call's headers to the end of its answer.",
            ["route"],
            space,
            registry=registry,
            buckets=_SECONDS,
        )
        self.batches = Counter(
            "batches", "Batches that ended here.", ["status"], space, registry=registry
        )
