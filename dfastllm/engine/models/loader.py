"""From a name to a loaded model."""

import hashlib
import logging
from collections.abc import Mapping
from typing import Any

import torch

from dfastllm.engine.kernels.fp8 import has_scaled_product
from dfastllm.engine.kv.pool import bytes_per_token
from dfastllm.engine.models import adapter as adapters
from dfastllm.engine.models.checkpoint import Checkpoint, has_own_weights
from dfastllm.engine.models.detection import base_config, detect_family
from dfastllm.engine.models.diffusion_gemma import DiffusionGemmaBody, noise_schedule
from dfastllm.engine.models.family import Attention, Family
from dfastllm.engine.models.fp8_checkpoint import Fp8Format, fp8_format
from dfastllm.engine.models.hardware import SMALLEST_BUDGET, check_fit, pick_device, pick_dtype
from dfastllm.engine.models.model import Model, build_module, kv_shapes, stock_body
from dfastllm.engine.models.quantization import Quantizer, quantizable
from dfastllm.engine.models.tokenizer import Tokenizer, has_tokenizer
from dfastllm.engine.models.weights import load_weights, randomise
from dfastllm.engine.parallel.axes import possible_splits
from dfastllm.engine.parallel.shard import Shard
from dfastllm.errors import DFastLLMError, ModelLoadError, describe
from dfastllm.extras import require_extra
from dfastllm.settings import DFastLLMConfig

logger = logging.getLogger(__name__)

_META = torch.device("meta")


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
            fields, checkpoint.name, config.family, is_own_name=checkpoint.has_own_name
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
    lora = named.read_json(adapters.CONFIG_FILE)
    if not lora or has_own_weights(named.folder):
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
    device = pick_device(config.device)
    dtype = pick_dtype(config.dtype, device)
    base, stored_fp8 = base_config(family, fields, checkpoint.name), fp8_format(fields)
    quantization = _quantization(config, stored_fp8, device)

    # Everything that can refuse the model comes before the download of its weights.
    build, num_ranks = (shard.build_module, shard.num_ranks) if shard else (build_module, 1)
    outline = build_module(family, base, _META, dtype)
    held = build(family, base, _META, dtype) if shard else outline
    weight_bytes = sum(weight.nbytes for weight in held.parameters())
    if quantization:
        weight_bytes -= (dtype.itemsize - 1) * sum(getattr(*p).numel() for p in quantizable(held))
    cache_tokens = config.max_tokens_per_batch or SMALLEST_BUDGET
    cache_bytes = bytes_per_token(kv_shapes(base, num_ranks), dtype) * cache_tokens
    parts = shard.parts_to_fit(device) if shard else 1
    check_fit(
        weight_bytes * parts,
        cache_bytes * parts,
        device,
        dtype,
        is_quantized=bool(quantization),
        num_ranks=num_ranks,
        splits=possible_splits(outline),
    )
    if lora and config.random_weights:
        raise ModelLoadError("an adapter cannot be merged into --random-weights")
    if family.is_uniform and config.speculative_depth:
        raise ModelLoadError(f"--speculative-depth does not apply to {family.name}")
    adapter = adapters.Adapter(lora, family) if lora else None
    # A trainer saves the tokenizer beside its adapter, perhaps with a chat template of its own.
    vocabulary = lora if lora and has_tokenizer(lora) else checkpoint
    vocabulary = Checkpoint(config.tokenizer) if config.tokenizer else vocabulary
    generation = checkpoint.read_json("generation_config.json")
    schedule = noise_schedule(generation) if family.is_uniform else None
    is_made_up = config.random_weights and not config.tokenizer and not has_tokenizer(checkpoint)
    tokenizer = Tokenizer(base.vocab_size if is_made_up else vocabulary, family)
    mask_id = _mask_id(family, fields, tokenizer, base.vocab_size)
    stop_ids = _stop_ids(family, [fields, generation], tokenizer)
    banned_ids = set(range(tokenizer.size, base.vocab_size))
    banned_ids |= tokenizer.special_ids - stop_ids if family.encoder else set()
    banned_ids |= set() if mask_id is None else {mask_id}

    files = [] if config.random_weights else checkpoint.weight_files()
    if shard:
        shard.before_reading()
    # To be quantized, it is built on the host, which commits no memory until a weight is read.
    module = build(family, base, torch.device("cpu") if quantization else device, dtype)
    quantizer = None
    if quantization:
        is_ready = bool(
            files and stored_fp8 and not (stored_fp8.block or adapter) and quantization == "fp8"
        )
        quantizer = Quantizer(module, device, quantization, only_scaled=is_ready)
    if config.random_weights:
        logger.warning("The weights are random, so answers mean nothing")
        digest = randomise(module, device, quantizer)
    else:
        whole, locate = (outline, shard.locator(outline, module)) if shard else (module, None)
        digest = load_weights(whole, family, files, quantizer, stored_fp8, adapter, locate)
        digest += adapter.digest if adapter else ""
    torch.nn.Module.to(module, device)
    identity = hashlib.sha256(f"{family.name} {digest}".encode())
    identity.update(b"\0".join(tokenizer.token_bytes))
    logger.info("Loaded %s as %s on %s in %s", config.model, family.name, device, dtype)
    return Model(
        name=config.model,
        fingerprint=identity.hexdigest()[:16],
        family=family,
        module=module,
        body=DiffusionGemmaBody(module) if family.is_uniform else stock_body(module),
        noise_schedule=schedule,
        tokenizer=tokenizer,
        mask_id=mask_id,
        stop_ids=frozenset(i for i in stop_ids if i < base.vocab_size),
        banned_ids=frozenset(i for i in banned_ids if i < base.vocab_size),
        num_ranks=num_ranks,
    )


def _quantization(
    config: DFastLLMConfig, stored: Fp8Format | None, device: torch.device
) -> str | None:
    """Return how the weights are held. An FP8 checkpoint is expanded unless that is slower."""
    if config.quantization == "int8":
        require_extra("int8")
    if config.quantization == "fp8" and device.type == "mps":
        raise ModelLoadError("MPS has no FP8: use --quantization int8")
    if config.quantization or not stored:
        return config.quantization
    if stored.has_fp8_inputs and not stored.block and has_scaled_product(device):
        return "fp8"
    logger.info("The FP8 weights are expanded; --quantization fp8 would keep them in 8 bits")
    return None


def _mask_id(
    family: Family, fields: Mapping[str, Any], tokenizer: Tokenizer, vocab_size: int
) -> int | None:
    if family.attention is Attention.CAUSAL or family.is_uniform:
        return None
    for mask_id in (
        fields.get("mask_token_id"),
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
