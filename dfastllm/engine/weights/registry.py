"""Every format of weights, and which of them a checkpoint is read and held in."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from dfastllm.engine.weights.formats import WeightFormat, schemes
from dfastllm.engine.weights.four_bit import FourBit, Int4, Nvfp4
from dfastllm.engine.weights.fp8 import Fp8
from dfastllm.engine.weights.int8 import Int8
from dfastllm.engine.weights.reader import StoredWeights
from dfastllm.errors import ModelLoadError

logger = logging.getLogger(__name__)

FORMATS: dict[str, WeightFormat] = {each.name: each for each in (Fp8(), Int8(), Nvfp4(), Int4())}


def stored_format(config: Mapping[str, Any]) -> tuple[WeightFormat | None, StoredWeights]:
    """Return the format of a checkpoint's files, None for plain floats, and how to read them.

    Raises:
        ModelLoadError: For an unknown format, which it names.
    """
    fields = config.get("quantization_config") or config.get("compression_config")
    if not fields:
        return None, StoredWeights()
    extras = [
        name
        for name in ("transform_config", "sparsity_config", "moe_sparsity_config")
        if fields.get(name) and fields[name].get("format") != "dense"
    ]
    for each in () if extras else FORMATS.values():
        if storage := each.stored_in(fields):
            return each, storage
    found = " ".join([*_describe(fields), *(f"with a {name}" for name in extras)])
    known = ", or ".join(each.checkpoints for each in FORMATS.values() if each.checkpoints)
    raise ModelLoadError(
        f"its quantization_config is {found}, and only {known} can be read. Use the original "
        "checkpoint, with --quantization fp8 or int8 if need be"
    )


def held_format(
    asked: str | None, stored: WeightFormat | None, storage: StoredWeights, device: torch.device
) -> WeightFormat | None:
    """Return how the weights are held. Packed files are expanded unless that is slower."""
    if isinstance(stored, FourBit):
        if asked:
            raise ModelLoadError(
                f"its weights are in 4 bits already, and --quantization {asked} would make them "
                "larger and no more exact: leave that out, or use the original checkpoint"
            )
        return stored
    if asked and (obstacle := FORMATS[asked].obstacle(device)):
        raise ModelLoadError(obstacle)
    if asked:
        return FORMATS[asked]
    if stored and not storage.is_fastest_packed(device):
        logger.info(
            "The weights are expanded; --quantization %s would keep them small", stored.name
        )
        return None
    return stored


def advised_format(device: torch.device) -> str:
    """Name the format for a model that does not fit a device."""
    return Fp8.name if Fp8.has_products(device) else Int8.name


def _describe(fields: Mapping[str, Any]) -> Iterator[str]:
    yield fields.get("quant_method", "an unnamed format")
    yield from filter(None, [fields.get("quant_algo")])
    if size := fields.get("group_size"):
        yield f"in groups of {size}"
    yield from dict.fromkeys(_describe_scheme(each) for each in schemes(fields) if each["weights"])


def _describe_scheme(scheme: Mapping[str, Any]) -> str:
    fields = {"format": scheme["format"]} | scheme["weights"]
    names = ("format", "type", "num_bits", "symmetric", "strategy", "group_size", "actorder")
    return f"({', '.join(f'{n}={fields[n]}' for n in names if fields.get(n) is not None)})"
