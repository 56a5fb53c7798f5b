"""`dfastllm worker`."""

from typing import Any

import click

from dfastllm.cli.flags import config_flag, flags_from, given
from dfastllm.extras import require_worker
from dfastllm.settings import DFastLLMConfig, QueueSettings, WorkerSettings


@click.command()
@flags_from(DFastLLMConfig)
@flags_from(
    QueueSettings, skip=("max_pending", "reconnect_seconds", "redis_password", "wait_for_replicas")
)
@flags_from(WorkerSettings)
@config_flag
def worker(config: str | None, **flags: Any) -> None:
    """Load a model and serve a queue. Any number of workers can share one."""
    engine = DFastLLMConfig.load(config, **given(DFastLLMConfig, flags))
    queue = QueueSettings.load(config, **given(QueueSettings, flags))
    settings = WorkerSettings.load(config, **given(WorkerSettings, flags))
    require_worker()

    # Imported here, so that `--help` stays quick.
    from dfastllm_worker.metrics import Metrics, serve_monitor
    from dfastllm_worker.process import configure_logs, run_worker
    from dfastllm_worker.supervisor import supervise

    configure_logs(settings)
    if settings.devices:
        raise click.exceptions.Exit(supervise(engine, queue, settings))
    metrics = Metrics(is_served=bool(settings.metrics_port))
    if settings.metrics_port:
        serve_monitor(settings, metrics.registry.collect, lambda: [metrics.health])
    run_worker(engine, queue, settings, metrics)
