"""The trial of our product for experts and packed layers. See `triton_trials.py`."""

from typing import Any

import torch

from dfastllm.engine.kernels.comparison import check_close, random_tensor, row_errors
from dfastllm.engine.kernels.layer_ops import ACTIVATIONS, LayerOps, quantize_rows
from dfastllm.engine.kernels.layer_parts import activation_of
from dfastllm.engine.kernels.packed import Packed
from dfastllm.engine.models.model import Model
from dfastllm.engine.warmup.child import Trial
from dfastllm.engine.weights.formats import STACKS, QuantizedLinear, stored_weight
from dfastllm.engine.weights.reader import randomise_packed

_EXPERTS, _WIDTH = 4, 288  # the kernel's code is the same for any width that 16 divides
_TOKENS = (5, 60, 150)  # for each size of tile

# What decides the kernel's code, in values that JSON holds: the depth, the values' type, and for
# 4 bits the number of groups and their scales' type.
_Form = tuple[int, str] | tuple[int, str, int, str]


def try_products(
    device: str, dtype: str, forms: list[tuple[str, _Form]], activation: str | None
) -> float:
    """Try each form with each size of tile, as one of `STACKS` or else as a dense layer."""
    from dfastllm.engine.kernels.triton_experts import Routing, grouped_product

    errors, numbers = [], getattr(torch, dtype)
    for role, form in forms:
        stack = _random_stack(*form)
        exact = stack.expanded(torch.float32)
        weights = Packed(*(each if each is None else each.to(device) for each in stack))  # type: ignore[arg-type]
        for tokens in _TOKENS:
            inputs = random_tensor("cpu", numbers, tokens, form[0])
            every, inputs = inputs.float() @ exact.mT, inputs.to(device)
            shares, chosen = random_tensor("cpu", numbers, tokens, _EXPERTS).topk(2)
            routing = Routing.of(chosen.to(device), _EXPERTS)
            expected: Any = every[chosen, torch.arange(tokens)[:, None]].flatten(0, 1)
            if role not in STACKS:
                actual, expected = grouped_product(inputs, weights.at(0)), every[0]
            elif activation and role == "gate_up_proj":
                actual = grouped_product(inputs, weights, routing, activation=activation)
                expected = LayerOps().activate(activation, *expected.chunk(2, -1))
            else:
                actual = grouped_product(inputs, weights, routing, shares=shares.to(device))
                expected *= shares.view(-1, 1)
            errors.append(row_errors(actual, expected))
    return check_close(torch.cat(errors).max())


def _random_stack(depth: int, storage: str, num_groups: int = 0, scales: str = "") -> Packed:
    dtype, rows = getattr(torch, storage), (_EXPERTS, _WIDTH)
    if not num_groups:
        weights = random_tensor("cpu", torch.float32, *rows, depth) / 16
        if dtype.itemsize == 1:
            return Packed(*quantize_rows(weights, dtype=dtype))
        return Packed(weights.to(dtype))
    stack = Packed(
        torch.empty(*rows, depth // 2, dtype=dtype),
        torch.empty(*rows, 1),
        torch.empty(*rows, num_groups, dtype=getattr(torch, scales)),
    )
    randomise_packed(stack, torch.Generator().manual_seed(0))
    return stack


def _form_of(packed: Packed) -> _Form:
    form, groups = (packed.shape[-1], _type_of(packed.values)), packed.group_scales
    return form if groups is None else (*form, groups.shape[-1], _type_of(groups))


def _type_of(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def experts_trial(model: Model) -> Trial | None:
    """Return the trial for a model's experts, if it has any that the kernel can run."""
    kinds = kinds_of_experts(model)
    if not kinds or (activation := activation_of(kinds[0].config)) not in ACTIVATIONS:
        return None
    forms = {(name, _form_of(stored_weight(each, name))) for each in kinds for name in STACKS}
    return try_products, [str(model.device), model.dtype_name, sorted(forms), activation]


def dense_trial(format_name: str, model: Model) -> Trial | None:
    """Return the trial for a model's dense layers, if it has any in that format and in 4 bits."""
    layers = (each.packed for each in model.module.modules() if isinstance(each, QuantizedLinear))
    forms = {("dense", _form_of(each)) for each in layers if each.group_scales is not None}
    if not (forms and model.weight_format and model.weight_format.name == format_name):
        return None
    return try_products, [str(model.device), model.dtype_name, sorted(forms), None]


def kinds_of_experts(model: Model) -> list[Any]:
    """Return one layer's experts for each way in which the model holds stacks of them."""
    blocks = (each for path, each in model.module.named_modules() if path.endswith(".experts"))
    kinds = {
        tuple(_form_of(stored_weight(each, name)) for name in STACKS): each
        for each in blocks
        if hasattr(each, "num_experts")
    }
    return list(kinds.values())
