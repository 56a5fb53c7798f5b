"""`dfastllm bench`."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import distributions
from typing import Any

import click

from dfastllm.cli.flags import config_flag, flags_from, given
from dfastllm.errors import ValidationError
from dfastllm.extras import require_extra
from dfastllm.settings import DFastLLMConfig

_COUNT = click.IntRange(1, 2**20)
_CPU_SIZES, _ACCELERATOR_SIZES = (1, 4, 16), (1, 16, 64, 256)


@click.command()
@flags_from(DFastLLMConfig, skip=("max_wait_time_ms", "starvation_seconds"))
@click.option(
    "--batch-size",
    "sizes",
    multiple=True,
    type=click.IntRange(1, 4096),
    help="Requests at once; repeatable. By default 1, 16, 64 and 256, or 1, 4 and 16 on a CPU.",
)
@click.option("--prompt-tokens", type=_COUNT, help="By default 128, or 64 on a CPU.")
@click.option("--max-tokens", type=_COUNT, help="By default 256, or 32 on a CPU.")
@click.option(
    "--tokens-per-step",
    type=click.FloatRange(1, 2**20),
    help="Tokens that a request commits in a step, on average, such as 1.1. By default 2, or 1 if "
    "it is autoregressive.",
)
@click.option(
    "--seconds",
    type=click.FloatRange(0, 86400, min_open=True),
    default=45,
    show_default=True,
    help="The most time for each batch size. Once one runs out of it, larger ones are left out.",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@config_flag
def bench(config: str | None, sizes: Sequence[int], as_json: bool, **flags: Any) -> None:
    """Measure a model's speed here, and show which fast paths work. It needs no Redis."""
    settings = DFastLLMConfig.load(config, **given(DFastLLMConfig, flags))
    if sizes and max(sizes) > settings.max_batch_size:
        if "max_batch_size" in settings.model_fields_set:
            raise ValidationError("--batch-size is above --max-batch-size", field="batch_size")
        settings = settings.model_copy(update={"max_batch_size": max(sizes)})
    require_extra("worker")
    report = _measure(settings, sorted(set(sizes)), flags)
    click.echo(json.dumps(report, indent=2) if as_json else as_markdown(report))


def _measure(settings: DFastLLMConfig, sizes: list[int], flags: dict[str, Any]) -> dict[str, Any]:
    # Imported here, so that `--help` stays quick.
    import torch

    from dfastllm.engine import benchmark
    from dfastllm.engine.core import EngineCore
    from dfastllm.engine.warmup.checks import WarmUp

    click.echo(f"Loading {settings.model}, and trying each fast path", err=True)
    core = EngineCore.load(settings, warm_up := WarmUp(settings, is_timed=True))
    model, most = core.model, core.limits.batch_size
    lengths = (flags[name] for name in ("prompt_tokens", "max_tokens", "tokens_per_step"))
    workload = benchmark.Workload.for_model(model, *lengths)
    usual = _CPU_SIZES if model.device.type == "cpu" else _ACCELERATOR_SIZES
    sizes = sizes or sorted({min(size, most) for size in usual})
    best_rate, batches = benchmark.best_matrix_rate(model), []
    for batch in benchmark.measure_batches(core, workload, sizes, best_rate, flags["seconds"]):
        click.echo(f"Batch {batch.batch_size}: {batch.tokens_per_second:,.1f} tokens/s", err=True)
        batches.append(batch)
    best = max(batches, key=lambda batch: batch.tokens_per_second)
    return {
        "model": settings.model,
        "family": model.family.name,
        "random_weights": settings.random_weights,
        "device": str(model.device),
        "device_name": benchmark.device_name(model.device),
        "threads": torch.get_num_threads(),
        "dtype": model.dtype_name,
        "quantization": model.weight_format.name if model.weight_format else None,
        "tensor_parallel": settings.tensor_parallel,
        "versions": {name: _version(name) for name in ("dfastllm", "torch", "transformers")},
        "workload": asdict(workload),
        "tokens_per_second": best.tokens_per_second,
        "matrix_rate_share": best.matrix_rate_share,
        "best_matrix_flops": best_rate,
        "fast_paths": [asdict(path) for path in warm_up.outcomes.values()],
        "batches": [asdict(batch) for batch in batches],
    }


def _version(package: str) -> str:
    """`make gpu-check` may run from a clone that is not installed."""
    return next((each.version for each in distributions(name=package)), "not installed")


def as_markdown(report: dict[str, Any]) -> str:
    """Write a report so that it reads well in a terminal, and when it is pasted elsewhere."""
    versions = ", ".join(f"{name} {number}" for name, number in report["versions"].items())
    traits = [report["family"], report["dtype"], report["quantization"]]
    traits += ["random weights"] * report["random_weights"]
    traits += [f"split over {report['tensor_parallel']} ranks"] * (report["tensor_parallel"] > 1)
    paths = [
        [
            path["name"],
            "on" if path["is_on"] else "off",
            "" if path["error"] is None else f"{path['error']:.1e}",
            "" if path["gain"] is None else f"{path['gain']:.2f}x",
            " ".join(path["reason"].replace("|", "/").split()),
        ]
        for path in report["fast_paths"]
    ]
    batches = [
        [
            f"{batch['batch_size']}{'' if batch['is_complete'] else ' (cut short)'}",
            f"{batch['tokens_per_second']:,.1f}",
            f"{batch['step_milliseconds']:,.1f}",
            f"{batch['tokens_fed_per_token']:.1f}",
            f"{batch['matrix_rate_share']:.1%}",
        ]
        for batch in report["batches"]
    ]
    parts = [
        f"Model: {report['model']} ({', '.join(filter(None, traits))})\n"
        f"Device: {report['device']} ({report['device_name']}), {report['threads']} CPU threads\n"
        f"Versions: {versions}",
        _table(["Fast path", "State", "Error", "Gain", "What, or why not"], paths),
        "Prompts of {prompt_tokens} tokens, and answers of {max_tokens} at {tokens_per_step:g} a "
        "step.".format_map(report["workload"])
        + f" The best matrix rate is {report['best_matrix_flops'] / 1e9:,.0f} GFLOP/s.",
        _table(["Batch", "Tokens/s", "Step, ms", "Fed per token", "Of the best rate"], batches),
    ]
    return "\n\n".join(parts)


def _table(header: list[str], rows: list[list[str]]) -> str:
    widths = [min(48, max(map(len, column))) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
