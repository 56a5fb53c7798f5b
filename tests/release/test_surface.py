"""The public names, signatures, flags, routes and metrics. Users' programs depend on every one."""

import dataclasses
import enum
import inspect
import re
import subprocess
import sys
from functools import cached_property
from pathlib import Path

import click
import pydantic
from prometheus_client.metrics import MetricWrapperBase

import dfastllm
import dfastllm_producer
from dfastllm.cli.root import SUMMARIES, cli
from dfastllm.settings import Settings
from dfastllm_producer.gateway.accounting import Metrics as GatewayMetrics
from dfastllm_producer.gateway.routes import router
from dfastllm_worker.metrics import Metrics as WorkerMetrics

RECORD = Path(__file__).with_name("surface.txt")


def parameters(function):
    signature = inspect.signature(function)
    bare = [
        p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"
    ]
    return str(inspect.Signature(bare))


def members(kind):
    if issubclass(kind, enum.Enum):
        yield from (f".{each.name} = {each.value!r}" for each in kind)
        return
    if issubclass(kind, pydantic.BaseModel):
        for name, field in kind.model_fields.items():
            yield f".{name}" if field.is_required() else f".{name} = {field.default!r}"
    elif dataclasses.is_dataclass(kind):
        yield from (f".{field.name}" for field in dataclasses.fields(kind))
        yield parameters(kind.__init__)
    elif issubclass(kind, Exception):
        yield f" is a {' and a '.join(base.__name__ for base in kind.__bases__)}"
        yield parameters(kind.__init__)
    elif kind.__name__.endswith(("Client", "Engine")):
        yield parameters(kind.__init__)
    own = {name for base in kind.__mro__ if "dfastllm" in base.__module__ for name in vars(base)}
    for name in sorted(name for name in own if not name.startswith(("_", "model_", "settings_"))):
        if isinstance(member := getattr(kind, name), cached_property):  # for the engine's use
            continue
        if inspect.isroutine(member):
            yield f".{name}{parameters(member)}"
        elif isinstance(member, property):
            yield f".{name}"


def flags(words, command):
    for option in command.params:
        yield f"{words} {' '.join(option.opts + option.secondary_opts)}"
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield f"{words} {name}"
            yield from flags(f"{words} {name}", command.get_command(context, name))


def surface():
    for package in (dfastllm, dfastllm_producer):
        for name in package.__all__:
            for member in members(getattr(package, name)):
                yield f"{package.__name__}.{name}{member}"
    yield from flags("dfastllm", cli)
    for group in Settings.__subclasses__():
        yield from (f"DFASTLLM_{name.upper()}" for name in group.model_fields)
    yield from (f"{' '.join(sorted(route.methods))} {route.path}" for route in router.routes)
    for metrics in (WorkerMetrics(is_served=True), GatewayMetrics()):
        for each in metrics.registry._collector_to_names:
            if isinstance(each, MetricWrapperBase):
                yield f"{each._name}{{{','.join(each._labelnames)}}}: {each._type}"


def has_grown(signature, actual):
    """Whether a function has only gained parameters at its end, each with a default."""
    longer = re.escape(signature.removesuffix(")")) + r"(, \w+=[^,]+)+\)"
    return any(re.fullmatch(longer, line) for line in actual)


def test_the_public_surface_is_the_recorded_one():
    recorded, actual = set(RECORD.read_text().splitlines()), set(surface())
    assert {line for line in recorded - actual if not has_grown(line, actual)} == set(), (
        "programs written against a release would break"
    )
    assert actual - recorded == set(), f"these are promises: add them to {RECORD.name}"


def test_help_lists_every_command_and_imports_none():
    listed = sorted(name for section in SUMMARIES.values() for name in section)
    assert listed == cli.list_commands(click.Context(cli))
    command = [sys.executable, "-X", "importtime", "-m", "dfastllm", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(f"\n  {name} " in done.stdout for name in listed)
    assert not any(heavy in done.stderr for heavy in ("pydantic", "redis", "torch"))


def test_runs_help_starts_with_a_dozen_common_flags_and_lists_every_flag_once():
    command = cli.get_command(click.Context(cli), "run")
    text = command.get_help(click.Context(command))
    common = text.split("\nCommon options:\n")[1].split("\n\n")[0]
    first, listed = (re.findall(r"^  (?:-\w, )?(--[\w-]+)", part, re.M) for part in (common, text))
    assert listed[:12] == first and len(first) == 12
    assert {"--output", "--model", "--template", "--questions", "--redis-url"} <= set(first)
    options = [each.opts[-1] for each in command.params if isinstance(each, click.Option)]
    assert sorted(listed) == sorted([*options, "--help"])
