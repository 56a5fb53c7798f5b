"""Reads a checkpoint's config: its family, its base architecture and its tokens' roles."""

import logging
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from transformers import AutoConfig, PreTrainedConfig

from dfastllm.engine.models.catalog import FAMILIES, Family
from dfastllm.engine.models.tokenizer import Tokenizer
from dfastllm.errors import ModelLoadError

logger = logging.getLogger(__name__)

_SUPPORTED = f"Supported families: {', '.join(FAMILIES)}"
_ALWAYS_REQUIRED: dict[str, tuple[Any, ...]] = {
    "use_sliding_window": (False, None),
    "add_cross_attention": (False, None),
}
# The other types depend on the longest position in a pass, and so on a request's batch mates.
_STATIC_ROPE_TYPES = ("default", "linear", "yarn", "llama3", "proportional")
_NOT_FOR_THE_BASE = (
    "model_type",
    "architectures",
    "auto_map",
    "quantization_config",
    "compression_config",
    "attn_implementation",
    "torch_dtype",
    "dtype",
)


def detect_family(
    config: Mapping[str, Any],
    checkpoint_name: str,
    override: str | None,
    *,
    is_own_name: bool = True,
    has_chat_template: bool = False,
) -> Family:
    """Return the family of a checkpoint, or refuse it. Its name may be that of a folder above."""
    model_type = config.get("model_type")
    if override is not None:
        if override not in FAMILIES:
            raise ModelLoadError(f"there is no family {override!r}. {_SUPPORTED}")
        if model_type not in FAMILIES[override].base_types:
            raise ModelLoadError(f"family {override} cannot run model_type {model_type!r}")
        return FAMILIES[override]

    architecture = (config.get("architectures") or [None])[0]
    candidates = [
        family
        for family in FAMILIES.values()
        if model_type in family.base_types
        and (not family.architectures or architecture in family.architectures)
    ]
    if not candidates:
        raise ModelLoadError(
            f"model_type {model_type!r} with architecture {architecture!r} is not supported. "
            f"{_SUPPORTED}"
        )
    if len(candidates) == 1:
        return candidates[0]
    return _choose_by_name(candidates, checkpoint_name, is_own_name, has_chat_template)


def _choose_by_name(
    candidates: list[Family], name: str, is_own_name: bool, has_chat_template: bool
) -> Family:
    matches = [family for family in candidates if _search(family.name_pattern, name)] or [
        each for each in candidates if not each.name_pattern and _search(each.usual_name, name)
    ]
    is_named = bool(matches)
    if not (is_named or has_chat_template):  # training an encoder to chat saves a template
        matches = [family for family in candidates if family.encoder and not family.chat_template]
    options = " or ".join(family.name for family in candidates)
    if len(matches) != 1:
        raise ModelLoadError(
            f"neither its files nor its name tell if it is {options}: use --family"
        )
    [family] = matches
    logger.log(
        logging.INFO if is_named and is_own_name else logging.WARNING,
        "Its files could be %s, and by the name %r it is taken for %s: --family says which",
        *(options, name, family.name),
    )
    return family


def _search(pattern: str | None, name: str) -> re.Match[str] | None:
    return re.search(pattern, name, re.IGNORECASE) if pattern else None


def base_config(
    family: Family,
    config: Mapping[str, Any],
    checkpoint_name: str = "",
    *,
    is_own_name: bool = True,
) -> PreTrainedConfig:
    """Return the base architecture's config, refusing any option that it would get wrong."""
    base_type = family.base_types[config["model_type"]]
    if family.config_section:
        renamed = {name: config[name] for name in family.config_renames if name in config}
        config = {**config[family.config_section], **renamed}
    for name, allowed in {**_ALWAYS_REQUIRED, **family.config_requires}.items():
        value = config.get(name, allowed[0])
        # A list is a setting for each layer.
        if any(each not in allowed for each in (value if isinstance(value, list) else [value])):
            raise ModelLoadError(
                f"its config has {name}={value!r}, and {family.name} runs only "
                f"{name}={allowed[0]!r}. {_SUPPORTED}"
            )
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    for each in (rope, *(of_layer for of_layer in rope.values() if isinstance(of_layer, dict))):
        if (kind := each.get("rope_type", each.get("type", "default"))) not in _STATIC_ROPE_TYPES:
            raise ModelLoadError(
                f"its config has rope_type={kind!r}, and only {', '.join(_STATIC_ROPE_TYPES)} "
                f"can be batched. {_SUPPORTED}"
            )

    fields = {name: value for name, value in config.items() if name not in _NOT_FOR_THE_BASE}
    for theirs, ours in family.config_renames.items():
        if (value := fields.pop(theirs, None)) is not None:
            fields[ours] = value
    named = _search(family.block_in_name, checkpoint_name)
    makers = family.makers_blocks.get(checkpoint_name.lower()) if is_own_name else None
    if (size := int(named[1]) if named else makers) and not fields.get("block_size"):
        logger.info("By the name %r, its blocks have %s tokens", checkpoint_name, size)
        fields["block_size"] = size
    fields.update(family.config_overrides, use_cache=False)
    base: PreTrainedConfig = AutoConfig.for_model(base_type, **fields)
    return base


class TokenRoles(NamedTuple):
    """See the attributes of `Model` with these names."""

    mask_id: int | None
    stop_ids: frozenset[int]
    banned_ids: frozenset[int]


def token_roles(
    family: Family,
    config: Mapping[str, Any],
    generation_config: Mapping[str, Any],
    tokenizer: Tokenizer,
    vocab_size: int,
    *,
    has_mask: bool,
) -> TokenRoles:
    """Tell which tokens mask, stop or are never written, leaving out any that has no logit."""
    needs_mask = has_mask and not family.geometry.is_autoregressive
    mask_id = _mask_id(family, config, tokenizer, vocab_size) if needs_mask else None
    stop_ids = _stop_ids(family, [config, generation_config], tokenizer)
    banned_ids = set(range(tokenizer.size, vocab_size))
    banned_ids |= tokenizer.special_ids - stop_ids if family.encoder else set()
    banned_ids |= set() if mask_id is None else {mask_id}
    return TokenRoles(
        mask_id,
        frozenset(i for i in stop_ids if i < vocab_size),
        frozenset(i for i in banned_ids if i < vocab_size),
    )


def _mask_id(
    family: Family, config: Mapping[str, Any], tokenizer: Tokenizer, vocab_size: int
) -> int:
    for mask_id in (
        config.get("mask_token_id"),
        tokenizer.find(family.mask_token),
        tokenizer.named("mask"),
        family.mask_id,
    ):
        if isinstance(mask_id, int) and 0 <= mask_id < vocab_size:
            return mask_id
    raise ModelLoadError("its files name no mask token: set mask_token_id in its config.json")


def _stop_ids(family: Family, configs: list[Mapping[str, Any]], tokenizer: Tokenizer) -> set[int]:
    ids = [tokenizer.find(text) for text in family.stop_tokens]
    # An encoder's "EOS" is the separator, which it likes to predict anywhere.
    if not family.encoder:
        ids += [tokenizer.named("eos"), tokenizer.end_of_turn()]
        for config in configs:
            eos = config.get("eos_token_id")
            ids += eos if isinstance(eos, list) else [eos]
    return {token_id for token_id in ids if token_id is not None}
