"""Which of a checkpoint's tokens is the mask, which end an answer, and which are never written."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from dfastllm.engine.models.family import Attention, Family
from dfastllm.engine.models.tokenizer import Tokenizer
from dfastllm.errors import ModelLoadError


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
) -> TokenRoles:
    """Read them from a checkpoint's files, leaving out any token that has no logit."""
    mask_id = _mask_id(family, config, tokenizer, vocab_size)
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
) -> int | None:
    if family.attention is Attention.CAUSAL or family.is_uniform:
        return None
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
