"""Flags made from the fields of settings and parameters, so that each is described once."""

import typing
from collections.abc import Callable, Collection, Mapping
from types import NoneType
from typing import Any, Literal, TypeVar

import click
from pydantic import BaseModel

F = TypeVar("F", bound=Callable[..., Any])

_METAVARS = {int: "N", float: "X"}

config_flag = click.option(
    "--config",
    envvar="DFASTLLM_CONFIG",
    metavar="FILE",
    help="A TOML file of settings. Flags and DFASTLLM_* variables override it.",
)


def flags_from(
    model: type[BaseModel],
    *,
    only: Collection[str] | None = None,
    skip: Collection[str] = (),
    defaults: Mapping[str, Any] | None = None,
) -> Callable[[F], F]:
    """Add a flag for each field. One not given arrives as None; the model checks the rest."""

    def decorate(function: F) -> F:
        for name, field in reversed(model.model_fields.items()):
            if name in skip or (only is not None and name not in only):
                continue
            default = (defaults or {}).get(name, None if field.is_required() else field.default)
            is_shown = default is not None and default is not False and default != []
            text = f"{field.description}  [default: {default}]" if is_shown else field.description
            option = _option_kind(field.annotation)
            flag = name.replace("_", "-")
            spelling = (
                f"--{flag}/--no-{flag}"
                if option.get("is_flag") and default is not False
                else f"--{flag}"
            )
            function = click.option(spelling, help=text, **option)(function)
        return function

    return decorate


def given(model: type[BaseModel], flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the flags that belong to a model and were given."""
    return {n: flags[n] for n in model.model_fields if flags.get(n) not in (None, ())}


def _option_kind(annotation: Any) -> dict[str, Any]:
    members = typing.get_args(annotation)
    kind = members[0] if NoneType in members else annotation  # None is always last
    if kind is bool:
        return {"is_flag": True, "default": None}
    if typing.get_origin(kind) is Literal:
        return {"type": click.Choice(typing.get_args(kind))}
    if typing.get_origin(kind) is list:
        return {"multiple": True, "metavar": "EACH"}
    return {"metavar": _METAVARS.get(kind, "TEXT")}
