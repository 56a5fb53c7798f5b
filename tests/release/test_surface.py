"""The names that the user docs and `--help` show. Whatever they do not show may change freely."""

import dataclasses
import enum
import inspect
import re
import subprocess
import sys
from functools import cache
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
from dfastllm_worker import supervisor
from dfastllm_worker.metrics import Metrics as WorkerMetrics
from tests.support.tools import ROOT

RECORD = Path(__file__).with_name("surface.txt")
# Where each class is described. A word such as `text` on another page says nothing of this class.
SECTIONS = {
    "client.md tables.md": "Client AsyncClient",
    "client.md#calls client.md#streams": "RequestHandle AsyncRequestHandle",
    "client.md#streams": "StreamChunk",
    "client.md#jobs": "Job AsyncJob JobStatus",
    "client.md#errors": "BrokerError DFastLLMError GenerationError ModelLoadError "
    "ModelNotFoundError NotFoundError QueueFullError TimeoutError ValidationError",
    "engine.md client.md#calls": "DFastLLMEngine",
    "engine.md#calls": "EngineHealth EngineState EngineStats",
    "engine.md#what-a-request-returns": "Blank CompletionOutput RequestMetrics RequestOutput "
    "TokenLogprob ToolCall",
    "labels.md#scores": "Score",
    "questions.md#answers": "Answer",
    "questions.md": "ChoiceQuestion PredicateQuestion ScoreQuestion SpanQuestion",
    "sampling.md": "SamplingParams",
    "settings.md": "DFastLLMConfig",
}
SECTIONS_OF = {name: places for places, names in SECTIONS.items() for name in names.split()}
EXPORTS = [(package, name) for package in (dfastllm, dfastllm_producer) for name in package.__all__]


@cache
def code_in(places):
    """Return the code that some pages or sections show, in blocks or in their sentences."""
    texts = []
    for page, _, anchor in (place.partition("#") for place in places.split()):
        text, title = (ROOT / "docs" / page).read_text(), anchor.replace("-", " ")
        section = rf"^(#+) {title}\n(?s:.*?)(?=^\1 |^## |\Z)"
        texts.append(re.search(section, text, re.M | re.I)[0] if anchor else text)
    return "\n".join(re.findall(r"```.*?```|`[^`]+`", "\n".join(texts), re.S))


def is_shown(name, places):
    return bool(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", code_in(places)))


def parameters(function):
    signature = inspect.signature(function)
    bare = [
        p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"
    ]
    return str(inspect.Signature(bare))


def members(kind):
    """Yield each public name of a class, and what follows it in the record."""
    if issubclass(kind, enum.Enum):
        yield from ((each.value, f" = {each.name}") for each in kind)
        return
    if issubclass(kind, pydantic.BaseModel):
        for name, field in kind.model_fields.items():
            yield name, "" if field.is_required() else f" = {field.default!r}"
    elif dataclasses.is_dataclass(kind):
        yield from ((field.name, "") for field in dataclasses.fields(kind))
    own = [base for base in kind.__mro__ if "dfastllm" in base.__module__]
    for name in {name for base in own for name in vars(base) if not name.startswith("_")}:
        if inspect.isfunction(member := getattr(kind, name)) or inspect.ismethod(member):
            yield name, parameters(member)
        elif isinstance(member, property):
            yield name, ""
    for base in own:  # the attributes that a plain class sets
        yield from ((n, "") for n in re.findall(r"self\.([a-z]\w*) = ", inspect.getsource(base)))


def classes():
    for package, name in EXPORTS:
        kind, path = getattr(package, name), f"{package.__name__}.{name}"
        if issubclass(kind, Exception):
            yield f"{path} is a {' and a '.join(base.__name__ for base in kind.__bases__)}"
        else:
            yield path + (parameters(kind.__init__) if name.endswith(("Client", "Engine")) else "")
        for member, rest in members(kind):
            if is_shown(member, SECTIONS_OF[name]):
                yield f"{path}.{member}{rest}"


def commands(words="dfastllm", command=cli):
    for each in command.params:
        if isinstance(each, click.Option) and not each.hidden:
            yield from (f"{words} {flag}" for flag in each.opts + each.secondary_opts)
        elif isinstance(each.type, click.Choice):
            yield from (f"{words} {action}" for action in each.type.choices)
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield f"{words} {name}"
            yield from commands(f"{words} {name}", command.get_command(context, name))


def settings():
    for group in Settings.__subclasses__():
        for name, field in group.model_fields.items():
            if is_shown(name, "settings.md"):
                default = "" if field.is_required() else f" = {field.default!r}"
                yield f"DFASTLLM_{name.upper()}{default}"


def routes():
    for route in router.routes:
        if is_shown(path := re.sub(r"{.*}", "ID", route.path), "gateway.md#routes"):
            yield from (f"{method} {path}" for method in route.methods)


def metrics():
    found = [(each.name, each._labelnames, each.type) for each in supervisor._merge([])]
    for owner in (WorkerMetrics(is_served=True), GatewayMetrics()):
        own = (c for c in owner.registry._collector_to_names if isinstance(c, MetricWrapperBase))
        found += [(each._name, each._labelnames, each._type) for each in own]
    for name, labels, kind in found:
        name += "_total" * (kind == "counter")
        if is_shown(re.sub("^dfastllm_(gateway_)?", "", name), "operations.md#metrics"):
            yield f"{name}({', '.join(labels)}): {kind}"


def surface():
    return {*classes(), *commands(), *settings(), *routes(), *metrics()}


def read_record():
    """Braces stand for each word in them, as in a shell."""
    for line in RECORD.read_text().splitlines():
        if words := re.search(r"{([\w,-]+)}", line):
            yield from (line.replace(words[0], each) for each in words[1].split(","))
        else:
            yield line


def test_the_documented_surface_is_the_recorded_one():
    recorded, actual = set(read_record()), surface()
    assert sorted(recorded - actual) == [], (
        "these have changed, or have left the docs: unless a call has only gained an optional "
        "parameter, restore them, or give the upgrade step in the changelog"
    )
    assert sorted(actual - recorded) == [], f"the docs promise these: add them to {RECORD.name}"


def test_the_packages_export_only_what_the_docs_name():
    assert sorted(name for _, name in EXPORTS) == sorted(SECTIONS_OF)
    pages = " ".join(path.name for path in ROOT.glob("docs/*.md") if path.stem != "architecture")
    assert [name for _, name in EXPORTS if not is_shown(name, pages)] == []


def test_the_docs_name_every_keyword_of_a_documented_call():
    calls = re.findall(r"^\w+\.(\w+)(\.\w+)?\((.*)\)$", "\n".join(read_record()), re.M)
    missing = [
        (kind, method, name)
        for kind, method, listed in calls
        for name in re.findall(r"(\w+)=", listed.rpartition("/")[2])
        if not is_shown(name, SECTIONS_OF[kind])
    ]
    assert calls and missing == []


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
