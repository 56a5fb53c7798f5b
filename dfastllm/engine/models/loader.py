"""From a name to a loaded model."""

import hashlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from dfastllm.api.defaults import MODEL_FIELDS
from dfastllm.api.params import SamplingParams
from dfastllm.api.questions import digest
from dfastllm.engine.decoding.denoiser import Noise
from dfastllm.engine.decoding.masked import MaskNoise
from dfastllm.engine.decoding.uniform import UniformNoise
from dfastllm.engine.kernels.packed import Packed
from dfastllm.engine.kv.pool import bytes_per_token
from dfastllm.engine.models.catalog import Family
from dfastllm.engine.models.checkpoint import ADAPTER_CONFIG, Checkpoint
from dfastllm.engine.models.detection import base_config, detect_family, token_roles
from dfastllm.engine.models.diffusion_gemma import DiffusionGemmaBody
from dfastllm.engine.models.hardware import SMALLEST_BUDGET, check_fit, pick_device, pick_dtype
from dfastllm.engine.models.model import (
    Model,
    build_module,
    kv_shapes,
    num_positions,
    sliding_window,
    stock_body,
)
from dfastllm.engine.models.tokenizer import Tokenizer, has_tokenizer
from dfastllm.engine.parallel.shard import Shard, WeightsOnMeta, possible_splits
from dfastllm.engine.weights.adapter import Adapter
from dfastllm.engine.weights.formats import (
    EightBit,
    MatrixReader,
    Quantizer,
    TakeMatrix,
    WeightFormat,
    hold,
    quantizable,
    schemes,
)
from dfastllm.engine.weights.four_bit import FourBit, Int4, Nvfp4
from dfastllm.engine.weights.fp8 import Fp8
from dfastllm.engine.weights.int8 import Int8
from dfastllm.engine.weights.reader import (
    Part,
    StoredWeights,
    falsely_tied,
    in_place,
    load_weights,
    randomise,
    untie,
)
from dfastllm.errors import DFastLLMError, ModelLoadError, ValidationError, describe
from dfastllm.settings import DFastLLMConfig

logger = logging.getLogger(__name__)

_SAVING_NOTES = ("transformers_version", "_name_or_path")  # in config.json, and of no effect

_NOISES: dict[str, type[Noise]] = {"masks": MaskNoise, "uniform": UniformNoise}

_META = torch.device("meta")

FORMATS: dict[str, WeightFormat] = {each.name: each for each in (Fp8(), Int8(), Nvfp4(), Int4())}


def load_model(config: DFastLLMConfig, shard: Shard | None = None) -> Model:
    """Load the configured model, or one rank's part of it.

    Raises:
        ModelLoadError: For any failure.
    """
    family = None
    try:
        checkpoint, lora = _base_and_adapter(config)
        fields = checkpoint.read_json("config.json")
        if not fields:
            raise ModelLoadError("it has no config.json")
        family = detect_family(
            fields,
            checkpoint.name,
            config.family,
            is_own_name=checkpoint.has_own_name,
            has_chat_template=checkpoint.has_chat_template,
        )
        return _load(config, checkpoint, lora, fields, family, shard)
    except Exception as error:  # torch, safetensors and transformers each raise their own
        raise load_failure(config, family, error) from error


def load_failure(config: DFastLLMConfig, family: Family | None, error: Exception) -> ModelLoadError:
    """Return the error to raise for a model that cannot be used."""
    reason = error.message if isinstance(error, DFastLLMError) else describe(error)
    return ModelLoadError(
        f"cannot load {config.model}: {reason}",
        model_name=config.model,
        strategy=family.name if family else None,
    )


def _base_and_adapter(config: DFastLLMConfig) -> tuple[Checkpoint, Checkpoint | None]:
    named = Checkpoint(config.model, config.revision)
    lora = {} if config.already_merged else named.read_json(ADAPTER_CONFIG)
    if not lora or named.has_whole_model:
        if lora and not config.adapter:
            raise ModelLoadError(
                "it holds an adapter beside whole weights: give --already-merged if they include "
                "it, or else give it as --adapter too"
            )
        return named, Checkpoint(config.adapter) if config.adapter else None
    if config.adapter:
        raise ModelLoadError("it is an adapter itself: with --adapter, --model must be the base")
    try:
        return Checkpoint(str(lora.get("base_model_name_or_path")), lora.get("revision")), named
    except ModelLoadError as error:
        raise ModelLoadError(
            f"it is an adapter whose base cannot be found ({error.message}): give the base as "
            "--model, and this as --adapter"
        ) from error


def _load(
    config: DFastLLMConfig,
    checkpoint: Checkpoint,
    lora: Checkpoint | None,
    fields: Mapping[str, Any],
    family: Family,
    shard: Shard | None,
) -> Model:
    if config.threads:
        torch.set_num_threads(config.threads)

    # Everything that can refuse the model comes before the download of its weights.
    base = base_config(family, fields, checkpoint.name, is_own_name=checkpoint.has_own_name)
    builder = _ModuleBuilder(config, family, base, fields, shard)
    builder.check_fit()
    if lora and config.random_weights:
        raise ModelLoadError("an adapter cannot be merged into --random-weights")
    if lora and isinstance(builder.weight_format, FourBit):
        raise ModelLoadError(
            "an adapter cannot be merged into weights of 4 bits, which would round its changes "
            "away: give the original checkpoint as --model"
        )
    adapter = Adapter(lora, family) if lora else None
    generation = checkpoint.read_json("generation_config.json")
    noise = _NOISES[family.noise].load(family, generation, config)
    sampling_defaults = {} if noise.has_own_sampler else _sampling_defaults(generation)
    tokenizer = Tokenizer(_vocabulary(config, checkpoint, lora) or base.vocab_size, family)
    roles = token_roles(
        family, fields, generation, tokenizer, base.vocab_size, has_mask=noise.has_mask
    )

    files = [] if config.random_weights else checkpoint.weight_files()
    if shard:
        shard.before_reading()
    module, weights_digest = builder.read(files, adapter) if files else builder.randomise()
    torch.nn.Module.to(module, builder.device)
    identity = hashlib.sha256(f"{family.name} {weights_digest}".encode())
    identity.update(b"\0".join(tokenizer.token_bytes))
    logger.info(
        "Loaded %s as %s on %s in %s", config.model, family.name, builder.device, builder.dtype
    )
    return Model(
        name=config.adapter or config.model,  # the base's name must never reach an adapter
        fingerprint=identity.hexdigest()[:16],
        config_digest=digest({k: v for k, v in fields.items() if k not in _SAVING_NOTES}),
        family=family,
        module=module,
        body=DiffusionGemmaBody(module) if family.self_conditions else stock_body(module),
        context_length=builder.context_length,
        noise=noise,
        sampling_defaults=sampling_defaults,
        tokenizer=tokenizer,
        mask_id=roles.mask_id,
        stop_ids=roles.stop_ids,
        banned_ids=roles.banned_ids,
        num_ranks=builder.num_ranks,
        read_matrices=partial(builder.read_matrices, files, adapter),
        weight_format=builder.weight_format,
    )


def _context_length(asked: int | None, family: Family, base: PreTrainedConfig) -> int:
    most = num_positions(base)
    if asked and asked > most:
        raise ModelLoadError(f"it has {most} positions: lower --max-model-len from {asked}")
    return asked or min(most, family.context_length or most)


def _sampling_defaults(generation: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: generation[name] for name in MODEL_FIELDS if generation.get(name) is not None}
    if generation.get("do_sample") is False:
        given["temperature"] = 0
    try:
        return SamplingParams(**given).model_dump(include=set(given))
    except ValidationError as error:
        raise ModelLoadError(f"correct its generation_config.json: {error.message}") from None


def _vocabulary(
    config: DFastLLMConfig, checkpoint: Checkpoint, lora: Checkpoint | None
) -> Checkpoint | None:
    """Return where the tokenizer is; None if random weights need one to be made up."""
    if config.tokenizer:
        return Checkpoint(config.tokenizer)
    # A trainer saves the tokenizer beside its adapter, perhaps with a chat template of its own.
    if lora and has_tokenizer(lora):
        return lora
    return None if config.random_weights and not has_tokenizer(checkpoint) else checkpoint


class _ModuleBuilder:
    """Builds the stock module, or one rank's part of it, in the configured dtype and fills it."""

    def __init__(
        self,
        config: DFastLLMConfig,
        family: Family,
        base: PreTrainedConfig,
        fields: Mapping[str, Any],
        shard: Shard | None,
    ) -> None:
        self.context_length = _context_length(config.max_model_len, family, base)
        self.device = pick_device(config.device)
        self.dtype = pick_dtype(config.dtype, self.device)
        self.num_ranks = shard.num_ranks if shard else 1
        self._family, self._base, self._shard = family, base, shard
        self._stored_format, self._storage = stored = _checkpoint_format(fields)
        self.weight_format = _held_format(config.quantization, *stored, self.device)
        self._meta_module = build_module(family, base, _META, self.dtype)  # never split
        self._cache_tokens = config.max_tokens_per_batch or SMALLEST_BUDGET
        self._packed_names = self._storage.packed_names(self._meta_module, family)

    def check_fit(self) -> None:
        """Refuse a model that would not fit its device beside the smallest cache that it needs."""
        held = self._build(_META) if self._shard else self._meta_module
        sizes = {id(weight): weight.nbytes for weight in held.parameters()}
        sizes |= {key: packed.nbytes for key, packed in self._empty_packed(held, _META).items()}
        if isinstance(self.weight_format, EightBit):
            matrices = (getattr(*place) for place in quantizable(held))
            sizes |= {id(matrix): matrix.numel() for matrix in matrices}
        weight_bytes = sum(sizes.values())
        window = sliding_window(self._base, self._family, self.context_length)
        slot_bytes = bytes_per_token(kv_shapes(self._base, self.num_ranks), self.dtype, window)
        parts = self._shard.parts_to_fit(self.device) if self._shard else 1
        check_fit(
            weight_bytes * parts,
            slot_bytes * self._cache_tokens * parts,
            self.device,
            self.dtype,
            advised_format=None if self.weight_format else _advised_format(self.device),
            num_ranks=self.num_ranks,
            splits=possible_splits(self._meta_module),
        )

    def read(self, files: Sequence[Path], adapter: Adapter | None) -> tuple[PreTrainedModel, str]:
        """Return the module with a checkpoint's weights, and their digest."""
        meta_module, storage = self._meta_module, self._storage
        storage.open(files)
        if (names := storage.packed_names(meta_module, self._family)) != self._packed_names:
            self._packed_names = names
            self.check_fit()  # the config was a guess
        module = self._build_empty()
        for name in falsely_tied(meta_module, self._family, files, storage):
            logger.warning("Its config ties %s to a weight with other values: both are kept", name)
            untie(meta_module, name)
            untie(module, name)
        is_as_stored = self.weight_format is self._stored_format and not adapter
        quantizer = self._quantizer(module, only_scaled=is_as_stored and storage.keeps_values)
        locate = self._shard.locator(meta_module, module) if self._shard else None
        whole = meta_module if self._shard else module
        with self._packing(module) as packed:
            arguments = files, quantizer, storage, adapter, locate, packed
            digest = load_weights(whole, self._family, *arguments)
        return module, digest + (adapter.digest if adapter else "")

    def randomise(self) -> tuple[PreTrainedModel, str]:
        """Return the module with random weights, and their digest."""
        logger.warning("The weights are random, so answers mean nothing")
        module = self._build_empty()
        quantizer = self._quantizer(module, only_scaled=False)
        with self._packing(module) as packed:
            return module, randomise(module, self.device, quantizer, packed)

    def read_matrices(
        self, files: Sequence[Path], adapter: Adapter | None, take: TakeMatrix
    ) -> None:
        """Hand on the layers' weights as they were before they were quantized, and keep none."""
        reader = MatrixReader(module := self._build_empty(), take)
        if not files:
            randomise(module, self.device, reader)
            return

        def locate(whole: torch.Tensor, piece: torch.Tensor) -> list[Part]:
            return in_place(whole, piece) if reader.wants(whole) else []

        self._storage.open(files)
        load_weights(module, self._family, files, reader, self._storage, adapter, locate)

    def _build(self, device: torch.device) -> PreTrainedModel:
        build = self._shard.build_module if self._shard else build_module
        return build(self._family, self._base, device, self.dtype)

    def _build_empty(self) -> PreTrainedModel:
        """The weights that stay as they are stored get no memory: `_packing` replaces them."""
        if isinstance(self.weight_format, EightBit):
            return self._build(torch.device("cpu"))  # which commits none until a weight is read
        if not self._packed_names:
            return self._build(self.device)
        with WeightsOnMeta():
            module = self._build(self.device)
        for name, weight in module.named_parameters():
            if weight.is_meta and name not in self._packed_names:
                zeros = torch.zeros_like(weight, device=self.device)  # for a rank's padding
                torch.utils.swap_tensors(weight, torch.nn.Parameter(zeros, requires_grad=False))
        return module

    def _empty_packed(self, module: PreTrainedModel, device: torch.device) -> dict[int, Packed]:
        weights = map(module.get_parameter, sorted(self._packed_names))
        return {id(weight): self._storage.empty(weight.shape, device) for weight in weights}

    @contextmanager
    def _packing(self, module: PreTrainedModel) -> Iterator[dict[int, Packed]]:
        """Yield what to fill in place of some weights, by their ids, and then replace them."""
        yield (packed := self._empty_packed(module, self.device))
        for name, each in zip(sorted(self._packed_names), packed.values(), strict=True):
            assert self.weight_format is not None
            hold(module, name, self.weight_format, each)

    def _quantizer(self, module: PreTrainedModel, *, only_scaled: bool) -> Quantizer | None:
        if not isinstance(held := self.weight_format, EightBit):
            return None
        return Quantizer(module, self.device, held, only_scaled=only_scaled)


def _checkpoint_format(config: Mapping[str, Any]) -> tuple[WeightFormat | None, StoredWeights]:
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


def _held_format(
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


def _advised_format(device: torch.device) -> str:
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
