"""A LoRA in PEFT's format, which is merged into the weights as they are read."""

import hashlib
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from safetensors.torch import load_file

from dfastllm.engine.models.catalog import Family
from dfastllm.engine.models.checkpoint import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Checkpoint
from dfastllm.errors import ModelLoadError

_FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_(embedding_)?([AB])(?:\.weight)?")
# PEFT also saves an embedding or a head that it has adapted, since a trainer may have changed it.
_SAVED_BASE = re.compile(r"base_model\.model\.(.+)\.base_layer\.weight")
_STACKS = ("gate_up_proj", "down_proj")  # in the order in which PEFT wraps them
_FIRST_WITH_STACKS = (0, 19, 1)  # before it, a stack's factors were transposed
# What a merge can honour, or has no need of. Any other option that is set is refused.
_UNDERSTOOD = frozenset(
    {"peft_type", "peft_version", "task_type", "auto_mapping", "inference_mode", "runtime_config"}
    | {"base_model_name_or_path", "revision", "r", "lora_alpha", "lora_dropout", "use_rslora"}
    | {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "eva_config"}
    | {"rank_pattern", "alpha_pattern", "fan_in_fan_out", "target_parameters"}
    | {"megatron_core", "qalora_group_size"}
)
# Other values of `init_lora_weights` change the base's weights before training.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_NEVER_MERGED = {
    r"(\b|_)d2f(\b|_)": "a D2F adapter needs its makers' own decoder",
    "linear_spec_lora": "this adapter is only for the draft passes of self-speculation",
}

# [outputs, rank] and [rank, inputs], or stacks of them. The change is their product.
_Factors = tuple[torch.Tensor, torch.Tensor]


class Adapter:
    """Its changes, by the names that the base architecture gives the weights.

    Attributes:
        digest: Tells it from other adapters.
    """

    def __init__(self, checkpoint: Checkpoint, family: Family) -> None:
        config = checkpoint.read_json(ADAPTER_CONFIG)
        _check_config(config, checkpoint.name, family)
        [path] = checkpoint.files([ADAPTER_WEIGHTS])
        pairs: dict[tuple[str, bool], dict[str, torch.Tensor]] = defaultdict(dict)
        digest = hashlib.sha256()
        self._bases: dict[str, torch.Tensor] = {}
        for name, tensor in sorted(load_file(path).items()):
            if match := _SAVED_BASE.fullmatch(name):
                self._bases[family.renamed(f"{match[1]}.weight")] = tensor
                digest.update(tensor.view(torch.uint8).numpy().data)
            elif match := _FACTOR.fullmatch(name):
                pairs[match[1], bool(match[2])][match[3]] = tensor.float()
            else:
                raise _refusal(f"it holds {name}, which is no LoRA factor")
        self._factors: dict[str, _Factors] = {}
        for (module, is_embedding), pair in pairs.items():
            if len(pair) < 2 or pair["A"].dim() != 2 or pair["B"].shape[1:] != pair["A"].shape[:1]:
                raise _refusal(f"its factors for {module} do not fit each other")
            target = _targeted_parameter(config, module)
            name = family.renamed(target or f"{module}.weight")
            if target and target.endswith(_STACKS):
                left, right = self._factors[name] = _of_experts(config, target, pair)
            else:
                left = pair["B"] * _scale(config, target or module, len(right := pair["A"]))
                is_conv = config.get("fan_in_fan_out") and module != "lm_head" and not target
                is_transposed = is_embedding or is_conv
                self._factors[name] = (right.T, left.T) if is_transposed else (left, right)
            digest.update(name.encode() + left.numpy().tobytes() + right.numpy().tobytes())
        for name, base in self._bases.items():
            if name not in self._factors or list(base.shape) != _shape(self._factors[name]):
                raise _refusal(f"it holds {name}, and no factors that fit it")
        if not pairs:
            raise _refusal("it holds no weights")
        self.digest = digest.hexdigest()

    def check_fit(self, shapes: Mapping[str, list[int]], tied: Collection[str]) -> None:
        """Raise unless the checkpoint has an untied weight of the right shape for each change."""
        given, self._factors = self._factors, {}
        for name, factors in given.items():
            # An adapter that was trained without the head lacks the first part of each name.
            forms = (f"model.{name}", _expert_name(f"model.{name}", 0))
            own = forms[0] if any(each in shapes or each in tied for each in forms) else name
            if own in tied:
                raise _refusal(f"it changes {name}, which the embedding and the head share")
            if name in self._bases:
                self._bases[own] = self._bases.pop(name)
            parts = {own: factors} if own in shapes else dict(_by_expert(own, factors))
            lacks_experts = own not in shapes and _expert_name(own, len(factors[0])) in shapes
            if lacks_experts or any(shapes.get(n) != _shape(each) for n, each in parts.items()):
                raise _refusal(
                    f"the model has no weight {name} of its shape, so its base is another"
                )
            self._factors |= parts

    def merge(self, name: str, place: tuple[slice, ...], values: torch.Tensor) -> torch.Tensor:
        """Return the values at some rows and columns of a weight, with any change to them."""
        if name not in self._factors:
            return values
        *experts, rows, columns = place
        left, right = (each[tuple(experts)].to(values.device) for each in self._factors[name])
        base = self._bases[name][place].to(values.device) if name in self._bases else values
        return (left[..., rows, :] @ right[..., columns]).add_(base)


def _shape(factors: _Factors) -> list[int]:
    return [*factors[0].shape[:-1], factors[1].shape[-1]]


def _targeted_parameter(config: Mapping[str, Any], wrapper: str) -> str | None:
    """Return which of `target_parameters` some factors are for.

    Their name does not say. PEFT wraps a module once for each, the first one innermost.
    """
    module, depth = wrapper.replace(".base_layer", ""), wrapper.count(".base_layer")
    leaves = _STACKS if module.endswith(".experts") else ("weight",)
    targets = tuple(f".{each}" for each in config.get("target_parameters") or ())
    names = [name for leaf in leaves if f".{(name := f'{module}.{leaf}')}".endswith(targets)]
    return names[-1 - depth] if depth < len(names) else None


def _of_experts(config: Mapping[str, Any], name: str, pair: Mapping[str, torch.Tensor]) -> _Factors:
    """Return each expert's factors, as two stacks."""
    version = config.get("peft_version") or ""
    if tuple(map(int, re.findall(r"\d+", version)[:3])) < _FIRST_WITH_STACKS:
        raise _refusal("a PEFT older than 0.19.1 saved its factors for experts, in another order")
    rank = _setting(config, "rank_pattern", name, config.get("r", 8))
    if len(pair["A"]) % rank:
        raise _refusal(f"its factors for {name} do not have the rank {rank}")
    left = pair["B"].unflatten(1, (rank, -1)).permute(2, 0, 1)
    return left * _scale(config, name, rank), pair["A"].unflatten(0, (-1, rank))


def _by_expert(name: str, factors: _Factors) -> Iterator[tuple[str, _Factors]]:
    """Yield a weight's factors by the names that it has where experts are stored one by one."""
    if factors[0].dim() == 2:
        yield name, factors
        return
    parts = name.rpartition(".")[2].split("_")[:-1]
    for number, (left, right) in enumerate(zip(*factors, strict=True)):
        for part, rows in zip(parts, left.chunk(len(parts)), strict=True):
            yield _expert_name(name, number, part), (rows, right)


def _expert_name(stack: str, number: int, part: str = "down") -> str:
    return f"{stack.rpartition('.')[0]}.{number}.{part}_proj.weight"


def _check_config(config: Mapping[str, Any], name: str, family: Family) -> None:
    if not config:
        raise _refusal(f"it has no {ADAPTER_CONFIG}")
    if config.get("peft_type") != "LORA":
        raise _refusal(f"it is {config.get('peft_type')}, and not a LoRA")
    for option, value in config.items():
        if not _can_merge(option, value):
            raise _refusal(f"it has {option}={value!r}")
    for pattern, reason in _NEVER_MERGED.items():
        if re.search(pattern, name, re.IGNORECASE):
            raise ModelLoadError(f"the adapter cannot be merged: {reason}")
    if family.self_conditions:
        raise ModelLoadError(
            "the adapter cannot be merged: DiffusionGemma's encoder and decoder share their "
            "weights, and an adapter changes them apart"
        )


def _can_merge(option: str, value: Any) -> bool:
    if option == "init_lora_weights":
        return value in _PLAIN_STARTS
    if option == "bias":
        return bool(value == "none")
    return not value or option in _UNDERSTOOD


def _setting(config: Mapping[str, Any], option: str, target: str, usual: Any) -> Any:
    patterns = (config.get(option) or {}).items()
    return next(
        (v for pattern, v in patterns if re.fullmatch(rf"(.*\.)?({pattern})", target)), usual
    )


def _scale(config: Mapping[str, Any], target: str, rank: int) -> float:
    alpha = _setting(config, "alpha_pattern", target, config.get("lora_alpha", 8))
    return float(alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))


def _refusal(reason: str) -> ModelLoadError:
    return ModelLoadError(
        f"the adapter cannot be merged: {reason}. If PEFT can merge it, save that as a checkpoint"
    )
