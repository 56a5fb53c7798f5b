"""The record that describes a model family."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Literal

from dfastllm.params import Remasking


class Attention(Enum):
    """Which positions see which."""

    FULL = "full"
    GRID = "block-causal, counted from the first token"
    END_ALIGNED = "block-causal, counted from the prompt's end"
    CAUSAL = "causal"


@dataclass(frozen=True, kw_only=True)
class FamilyDefaults:
    """The makers' own sampler, which `standard` mode reproduces.

    Attributes:
        schedule: How a number of steps becomes a quota of tokens for each pass.
        block_length: None for one block over the whole answer.
        sub_block_length: Fill a block in pieces of this size, left to right.
        remasking: The order of commits.
        threshold: Besides the quota, commit every position this confident.
        tempered: Confidence is measured after temperature, top-k and top-p.
        nucleus_first: Top-p applies before top-k.
        quota_is_cap: Given both steps and a threshold, the quota is an upper limit, not a lower.
        edit_threshold: A token of the open block gives way to a different one this confident.
        max_edit_passes: Most passes over a block that has no open position left.
    """

    schedule: Literal["even", "linear", "dream"] = "even"
    block_length: int | None = 32
    sub_block_length: int | None = None
    remasking: Remasking = "low_confidence"
    threshold: float | None = None
    tempered: bool = False
    nucleus_first: bool = False
    quota_is_cap: bool = False
    edit_threshold: float | None = None
    max_edit_passes: int = 16


@dataclass(frozen=True, kw_only=True)
class Family:
    """How to run a kind of checkpoint on its stock transformers architecture.

    Attributes:
        name: What `--family` takes.
        base_types: The base architecture's `model_type`, by the checkpoint's.
        architectures: The `architectures` entries that belong here; empty accepts any.
        name_pattern: Tells this family, by the checkpoint's name, from one with the same files.
        attention: The attention pattern.
        shift: 1 if position i is predicted by output row i - 1.
        config_requires: Config fields that, where present, must have one of these values.
        config_renames: The base architecture's config fields, by the checkpoint's.
        config_overrides: Fields set on the base architecture's config whatever the checkpoint says.
        weight_renames: Regular expressions and replacements, applied in order.
        mask_token: The mask's text, for checkpoints whose files do not give its id.
        mask_id: The mask's id, as the last resort.
        stop_tokens: Texts of tokens that end an answer, used if the vocabulary has them.
        stop_strings: Plain text that ends an answer.
        encoder: Text is framed by separators, and special tokens are never generated.
        chat_template: Used if the tokenizer has none.
        template_options: Variables for the chat template.
        defaults: The makers' sampler.
    """

    name: str
    base_types: Mapping[str, str]
    architectures: tuple[str, ...] = ()
    name_pattern: str | None = None
    attention: Attention = Attention.FULL
    shift: int = 0
    config_requires: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    config_renames: Mapping[str, str] = field(default_factory=dict)
    config_overrides: Mapping[str, Any] = field(default_factory=dict)
    weight_renames: tuple[tuple[str, str], ...] = ()
    mask_token: str | None = None
    mask_id: int | None = None
    stop_tokens: tuple[str, ...] = ()
    stop_strings: tuple[str, ...] = ()
    encoder: bool = False
    chat_template: str | None = None
    template_options: Mapping[str, Any] = field(default_factory=dict)
    defaults: FamilyDefaults = FamilyDefaults()
