"""A mode is a preset. This resolves it, with a request's overrides, for one model."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from dfastllm.api.params import Cache, Mode, Remasking, SamplingParams, is_form
from dfastllm.engine.models.catalog import Family, FamilyDefaults
from dfastllm.errors import ValidationError

Order: TypeAlias = Remasking | Literal["left_to_right"]

_DEFAULT_BLOCK_LENGTH = 32
_DIFFUSION_FIELDS = (
    "steps",
    "steps_per_block",
    "block_length",
    "confidence_threshold",
    "remasking",
)


class _Preset(NamedTuple):
    cache: Cache
    threshold: float | None = None
    max_parallel_tokens: int | None = None
    lookahead: int | None = None
    warmup_passes: int = 0
    refresh_passes: int | None = 8


# dInfer's cache and warm-up (arXiv 2510.08666), at Fast-dLLM's threshold (arXiv 2505.22618).
_FAST = _Preset("vicinity", threshold=0.9, warmup_passes=4)
_PRESETS: dict[Mode, _Preset] = {
    "standard": _Preset("none"),
    "fast": _FAST,
    # The lookahead is Streaming-dLLM's (arXiv 2601.17917).
    "turbo": _Preset("vicinity", threshold=0.8, lookahead=96, refresh_passes=None),
    "streaming": _FAST._replace(max_parallel_tokens=8),
}


@dataclass(frozen=True, kw_only=True, slots=True)
class DecodingConfig:
    """How one request is decoded.

    Attributes:
        defaults: The family's own sampler.
        block_length: Tokens finished at a time.
        steps: Passes for `max_tokens` tokens; None for a quota of one token a pass.
        steps_per_block: The same, given for a block. With uniform noise, a block's most passes.
        length_step: An answer's room is a multiple of this.
        order: Which positions fill the quota.
        threshold: Also commit every position this confident.
        max_parallel_tokens: Most commits in a pass.
        cache: A block-causal model reads anything but "none" as its exact cache.
        warmup_passes: With the vicinity cache, so many first passes recompute everything.
        refresh_passes: And so does one in this many; None if only a block's first does.
        lookahead: Open positions past the block that are fed, besides the last; None for all.
        tempered: Confidence is measured after temperature, top-k and top-p.
        defer_stops: Stop tokens are committed last and never first, so they cannot empty an answer.
        edit_threshold: Tokens of the open block give way to others this confident.
    """

    defaults: FamilyDefaults
    block_length: int
    steps: int | None
    steps_per_block: int | None
    length_step: int
    order: Order
    threshold: float | None
    max_parallel_tokens: int | None
    cache: Cache
    warmup_passes: int
    refresh_passes: int | None
    lookahead: int | None
    tempered: bool
    defer_stops: bool
    edit_threshold: float | None


def resolve_decoding(
    params: SamplingParams, family: Family, model_block: int | None
) -> DecodingConfig:
    """Combine a request's mode and overrides with the family's defaults, by the rules for masks."""
    _check_applicable(params, family)
    steps_per_block = params.steps_per_block
    preset, defaults = _PRESETS[params.mode], family.defaults
    standard = params.mode == "standard" or family.geometry.is_autoregressive
    fixed_schedule = params.steps is not None and params.confidence_threshold is None
    as_makers = standard or fixed_schedule

    threshold = params.confidence_threshold
    if threshold is None and not fixed_schedule:
        threshold = defaults.threshold if standard else preset.threshold
        if threshold and defaults.threshold:  # or a fast mode would be the slower
            threshold = min(threshold, defaults.threshold)
    steps = params.steps
    if steps_per_block:
        steps = steps_per_block * params.max_tokens  # only says that there is a schedule
    if steps is None and threshold is None:
        steps = params.max_tokens

    order: Order = defaults.remasking if as_makers else "low_confidence"
    if params.mode == "streaming" or params.grammar_field:
        order = "left_to_right"

    block_length = params.block_length
    if family.geometry.shifts_first and is_form(params):
        block_length = 1  # its causal predictions are exact, and take a pass less
    elif block_length is None:
        block_length = model_block or (params.max_tokens if as_makers else _DEFAULT_BLOCK_LENGTH)
        if steps is not None and family.geometry.sees_whole_canvas:
            block_length = max(block_length, -(-params.max_tokens // steps))  # a pass for each

    lookahead = params.lookahead
    if lookahead is None and family.geometry.sees_whole_canvas:
        lookahead = preset.lookahead

    return DecodingConfig(
        defaults=defaults,
        block_length=block_length,
        steps=steps,
        steps_per_block=steps_per_block,
        length_step=1,
        order=params.remasking or order,
        threshold=threshold,
        max_parallel_tokens=params.max_parallel_tokens or preset.max_parallel_tokens,
        cache=_cache(params, preset, family),
        warmup_passes=preset.warmup_passes,
        refresh_passes=preset.refresh_passes,
        lookahead=lookahead,
        tempered=defaults.tempered and as_makers,
        defer_stops=not as_makers and params.confidence_threshold is None,
        edit_threshold=_edit_threshold(params, family, fixed_schedule=fixed_schedule),
    )


def _edit_threshold(
    params: SamplingParams, family: Family, *, fixed_schedule: bool
) -> float | None:
    default, refusal = family.defaults.edit_threshold, f"does not apply: {family.name} never edits"
    if default is None:
        refuse(params, ["edit_threshold"], refusal)
    # A grammar has checked the tokens where they stand, and a fixed schedule has no spare pass.
    if params.grammar_field or fixed_schedule or params.mode == "streaming":
        where = "under a grammar, a fixed schedule or streaming"
        refuse(params, ["edit_threshold"], f"{refusal} {where}")
        return None
    return default if params.edit_threshold is None else params.edit_threshold


def _cache(params: SamplingParams, preset: _Preset, family: Family) -> Cache:
    if not family.geometry.sees_whole_canvas:
        return params.cache or "prefix"
    if is_form(params):  # their canvas changes with every pass
        return "none"
    return params.cache or ("none" if family.encoder else preset.cache)


def _check_applicable(params: SamplingParams, family: Family) -> None:
    if not family.geometry.sees_whole_canvas:
        need = f"needs a full-attention model: {family.name} models"
        refuse(params, ["suffix"] if params.suffix else [], f"{need} cannot see what follows")
        refuse(params, ["lookahead"], f"{need} never see past a block")
    if family.geometry.is_autoregressive:
        refuse(params, _DIFFUSION_FIELDS, "needs a diffusion model, and this one is autoregressive")


def refuse(params: SamplingParams, names: Iterable[str], reason: str) -> None:
    """Raise for the first of some parameters that a request has set."""
    for name in names:
        if (value := getattr(params, name)) is not None:
            raise ValidationError(f"{name} {reason}", field=name, value=value)
