"""The record that describes a model family."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from dfastllm.api.params import Remasking
from dfastllm.engine.models.geometry import FullAttention, Geometry


@dataclass(frozen=True)
class ThoughtFormat:
    """How a model writes a thought, if its vocabulary has these tokens.

    Attributes:
        open: The token that begins it.
        close: The token that ends it.
        header: Text behind `open` that is not part of it.
        cue: A prompt that ends so gets an empty thought even when thinking is off.
        switch: The token in a prompt that turns thinking on.
        is_in_canvas: An empty thought that we supply starts the first block, but for a label.
    """

    open: str = "<think>"
    close: str = "</think>"
    header: str = ""
    cue: str | None = None
    switch: str | None = None
    is_in_canvas: bool = False


@dataclass(frozen=True, kw_only=True)
class FamilyDefaults:
    """The makers' own sampler, which `standard` mode reproduces.

    Attributes:
        schedule: How a number of steps becomes a quota of tokens for each pass.
        block_length: None for one block over the whole answer; if it attends by blocks, unknown.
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
        usual_name: Matches the names that belong to a family with no `name_pattern`.
        geometry: Its attention pattern and its shift.
        noise: What stands at the open positions, as the loader names it.
        self_conditions: Its open block is also fed the last step's predictions.
        config_section: The part of the config that describes the language model.
        config_requires: Config fields that, where present, must have one of these values.
        config_renames: The base architecture's config fields, by the checkpoint's.
        config_overrides: Fields set on the base architecture's config whatever the checkpoint says.
        weight_renames: Regular expressions and replacements, applied in order.
        unused_weights: Matches the weights of parts that are never run.
        mask_token: The mask's text, for checkpoints whose files do not give its id.
        mask_id: The mask's id, as the last resort.
        stop_tokens: Texts of tokens that end an answer, used if the vocabulary has them.
        label_ending: The token behind a label, and the one that then pads its canvas.
        stop_strings: Plain text that ends an answer.
        encoder: Text is framed by separators, and special tokens are never generated.
        needs_bos: Every prompt starts with BOS, whether or not its tokenizer adds that.
        chat_template: Used if the tokenizer has none.
        template_options: Variables for the chat template.
        thought: How it thinks.
        block_in_name: Finds the block length in the name of a checkpoint that does not record it.
        makers_blocks: The block lengths that the makers' checkpoints do not record, by their names.
        context_length: The context that it was trained on, where its config states a longer one.
        defaults: The makers' sampler.
    """

    name: str
    base_types: Mapping[str, str]
    architectures: tuple[str, ...] = ()
    name_pattern: str | None = None
    usual_name: str | None = None
    geometry: Geometry = field(default_factory=FullAttention)
    noise: str = "masks"
    self_conditions: bool = False
    config_section: str | None = None
    config_requires: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    config_renames: Mapping[str, str] = field(default_factory=dict)
    config_overrides: Mapping[str, Any] = field(default_factory=dict)
    weight_renames: tuple[tuple[str, str], ...] = ()
    unused_weights: str | None = None
    mask_token: str | None = None
    mask_id: int | None = None
    stop_tokens: tuple[str, ...] = ()
    label_ending: tuple[str, ...] = ()
    stop_strings: tuple[str, ...] = ()
    encoder: bool = False
    needs_bos: bool = False
    chat_template: str | None = None
    template_options: Mapping[str, Any] = field(default_factory=dict)
    thought: ThoughtFormat = ThoughtFormat()
    block_in_name: str | None = None
    makers_blocks: Mapping[str, int] = field(default_factory=dict)
    context_length: int | None = None
    defaults: FamilyDefaults = FamilyDefaults()

    def renamed(self, weight: str) -> str:
        """Return the base architecture's name for one of a checkpoint's weights."""
        for pattern, replacement in self.weight_renames:
            weight = re.sub(pattern, replacement, weight)
        return weight
