"""Compare two ways of running a model's layers, so that one wrong row shows and rounding does not.

Rounding does not stay small by itself. Sharp attention multiplies it in every layer, so both ways
are given the same attention. It can also send a token to another expert, so a row that differs is
tried with other tokens: a fault stays in its row, and rounding does not.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from dfastllm.engine.kernels.comparison import TOLERANCE, check_close, row_errors
from dfastllm.engine.kernels.metadata import Attend
from dfastllm.engine.models.model import Model
from dfastllm.engine.warmup.checks import SamplePass

_8_BIT_ROUNDING = 3  # a change in an input's last bit can move its FP8 value by 6%
_MOST_ERROR = 0.5
_TRIES, _TRIES_WITH_EXPERTS = 4, 48


def check_bodies(fast: Model, plain: Model, count: int, num_layers: int | None = None) -> float:
    """Return the worst row's error between two bodies on `count` tokens, or raise."""
    return check_rows(plain, count, lambda sample: _body_errors(fast, plain, sample), num_layers)


def check_rows(
    model: Model,
    count: int,
    errors_of: Callable[[SamplePass], torch.Tensor],
    num_layers: int | None = None,
) -> float:
    """Return the worst row's error in a pass of `count` tokens, or raise if it is not rounding.

    The errors of the layers that ran, by default all, add up like the steps of a random walk.
    """
    modules = dict(model.module.named_modules())
    rounds_inputs = any(getattr(each, "quantize", None) for each in modules.values())
    has_experts = any(path.endswith(".experts") for path in modules)
    depth = num_layers or model.module.config.num_hidden_layers
    tolerance = TOLERANCE * (_8_BIT_ROUNDING if rounds_inputs else 1) * math.sqrt(max(1, depth / 2))
    tolerance, errors = min(tolerance, _MOST_ERROR), torch.empty(0)
    for seed in range(_TRIES_WITH_EXPERTS if has_experts else _TRIES):
        errors = torch.cat([errors, errors_of(SamplePass.of(model, count, seed))[None]])
        worst = errors.amin(dim=0).max()
        if not worst > tolerance:  # or NaN
            break
    # A fault may follow the tokens instead, and then each row escapes it in some try.
    check_close(errors.median(), _MOST_ERROR if has_experts else tolerance)
    return check_close(worst, tolerance)


def _body_errors(fast: Model, plain: Model, sample: SamplePass) -> torch.Tensor:
    """Return each row's largest error, in the output or in what any layer asks of attention."""
    attend = plain.attention(sample.metadata, plain.device)
    layers: list[tuple[torch.Tensor, torch.Tensor, int | None, torch.Tensor]] = []
    errors = []

    def scaled(query: torch.Tensor, scale: float | None) -> torch.Tensor:
        return query.float() * (scale or query.shape[2] ** -0.5)

    def record(
        query: torch.Tensor, cache: torch.Tensor, scale: float | None, window: int | None
    ) -> torch.Tensor:
        output = attend(query, cache, scale, window)
        layers.append((scaled(query, scale).cpu(), cache, window, output.clone()))
        return output

    def replay(
        query: torch.Tensor, cache: torch.Tensor, scale: float | None, window: int | None
    ) -> torch.Tensor:
        plain_query, plain_cache, plain_window, output = layers.pop(0)
        if window != plain_window:
            raise ValueError(f"a layer's window is {window}, and not {plain_window}")
        errors.append(row_errors(scaled(query, scale), plain_query))
        written = (each[: len(query)].unbind(1) for each in (cache, plain_cache))
        errors.extend(map(row_errors, *written))
        return output

    expected = sample.run(_attending_by(record, plain))
    errors.append(row_errors(sample.run(_attending_by(replay, fast)), expected))
    return torch.stack(errors).amax(dim=0)


def _attending_by(attend: Attend, model: Model) -> Model:
    backend: Any = lambda *_: attend  # noqa: E731
    return replace(model, attention=backend)


@contextmanager
def first_layers(model: Model) -> Iterator[int]:
    """Keep only the first layers, up to one past each kind of layer, and yield their number."""
    base, depth = model.module.base_model, model.module.config.num_hidden_layers
    path, layers = next(
        (path, each)
        for path, each in base.named_modules()
        if isinstance(each, torch.nn.ModuleList) and len(each) == depth
    )
    patterns = getattr(model.module.config, "layer_types", None) or [None] * depth
    kinds = [(type(getattr(layer, "mlp", None)), patterns[n]) for n, layer in enumerate(layers)]
    base.set_submodule(path, kept := layers[: max(map(kinds.index, kinds)) + 2])
    try:
        yield len(kept)
    finally:
        base.set_submodule(path, layers)
