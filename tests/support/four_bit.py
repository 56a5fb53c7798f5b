"""Write checkpoints in the three published 4-bit layouts, without their makers' packages.

`tests/engine/test_four_bit.py` checks that these are the very bytes that the makers' packers write.
"""

import hashlib
import json
import re

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import copy_checkpoint
from tests.support.tiny import FIXTURES

LAYOUTS = ("modelopt", "nvfp4", "int4")  # the last two are compressed-tensors'
GEMMA = "tiny-diffusion-gemma"
# What each published copy of DiffusionGemma leaves in 16 bits.
GEMMA_IGNORES = {
    "modelopt": ["*.mlp*", "*.self_attn*", "*.router*", "*self_conditioning*", "*vision*"],
    "nvfp4": ["re:.*self_attn.*", "re:.*router.*", "re:.*self_conditioning.*", "re:.*vision.*"],
    "int4": [r"re:.*\.mlp\..*", "re:.*router.*", "re:.*self_conditioning.*", "re:.*vision.*"],
}
_LINEAR = re.compile(r".+(_proj|\.attn_out|\d\.ff_out|\.query_key_value|\.dense)\.weight")
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def quantization_config(layout, ignore=(), **weight_fields):
    weights = {"num_bits": 4, "type": "float", "group_size": 16, "dynamic": False}
    top = {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}
    if layout == "modelopt":
        top = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    elif layout == "nvfp4":
        weights |= {"strategy": "tensor_group", "symmetric": True}
    else:
        top["format"] = "pack-quantized"
        weights |= {"type": "int", "group_size": 32, "strategy": "group", "symmetric": True}
    group = {"targets": ["Linear"], "weights": weights | weight_fields}
    return top | {"config_groups": {"group_0": group}, "ignore": ["lm_head", *ignore]}


def four_bit_copy(name, folder, layout, ignore=None, linear=_LINEAR, **weight_fields):
    """Write a fixture to `folder` in 4 bits. Return a float32 copy of what that stands for."""
    ignore = (GEMMA_IGNORES[layout] if name == GEMMA else []) if ignore is None else ignore
    config = quantization_config(layout, ignore, **weight_fields)
    group_size = config["config_groups"]["group_0"]["weights"]["group_size"]
    stored, decoded = {}, {}
    for key, weight in source_weights(name, layout).items():
        if not is_packed(key, ignore, linear):
            stored[key] = decoded[key] = weight
            continue
        tensors, decoded[key] = pack(weight, layout, group_size)
        stored |= {key.removesuffix("weight") + suffix: each for suffix, each in tensors.items()}
    copy_checkpoint(name, folder, quantization_config=config)
    save_file(stored, folder / "model.safetensors")
    expanded = copy_checkpoint(name, folder.with_name(f"decoded-{folder.name}"))
    save_file(decoded, expanded / "model.safetensors")
    return expanded


def source_weights(name, layout):
    """Return a fixture's weights with the experts one by one. The INT4 copy is in float16."""
    weights = {}
    for key, tensor in load_file(FIXTURES / name / "model.safetensors").items():
        tensor = tensor.to(torch.float16 if layout == "int4" else torch.bfloat16)
        if not (match := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", key)):
            weights[key] = tensor
        for number, expert in enumerate(tensor) if match else ():
            parts = match[2].split("_")
            for part, rows in zip(parts, expert.chunk(len(parts)), strict=True):
                weights[f"{match[1]}.{number}.{part}_proj.weight"] = rows.clone()
    return weights


def is_packed(key, ignore, linear=_LINEAR):
    patterns = (p[3:] if p.startswith("re:") else re.escape(p).replace(r"\*", ".*") for p in ignore)
    return bool(re.fullmatch(linear, key)) and not any(re.match(p, key) for p in patterns)


def pack(weight, layout, group_size):
    """Return one module's tensors by their suffixes, and the float32 weight that they stand for."""
    groups = weight.unflatten(1, (-1, group_size))
    largest, one = groups.abs().amax(2, keepdim=True), torch.ones(())
    if layout == "int4":
        scales = largest / 7.5
        numbers = (groups / scales).nan_to_num().round().clamp(-8, 7)
        tensors = {
            "weight_packed": _bytes(numbers + 8).view(torch.int32),
            "weight_scale": scales[..., 0],
            "weight_shape": torch.tensor(weight.shape),
        }
        return tensors, (numbers.float() * scales.float()).flatten(1)
    groups, largest = groups.float(), largest.float()
    if layout == "modelopt":
        overall = largest.max() / (6 * 448)
        scales = (largest / (6 * overall)).to(torch.float8_e4m3fn)
        steps, values = scales.float() * overall, "weight"
        tensors = {"weight_scale_2": overall, "input_scale": one}
    else:
        overall = (6 * 448 / largest.max()).reshape(1)
        scales = (overall * (largest / 6)).to(torch.float8_e4m3fn)
        steps, values = scales.float() / overall, "weight_packed"
        tensors = {"weight_global_scale": overall, "input_global_scale": one}
    evens_first = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])  # since a tie goes to the even code
    codes = evens_first[((groups / steps).abs()[..., None] - _E2M1[evens_first]).abs().argmin(-1)]
    tensors |= {values: _bytes(codes + 8 * (groups < 0)), "weight_scale": scales[..., 0]}
    return tensors, (_E2M1[codes].copysign(groups) * steps).flatten(1)


def _bytes(nibbles):
    nibbles = nibbles.flatten(1).to(torch.uint8)
    return nibbles[:, 0::2] | nibbles[:, 1::2] << 4


def digest(tensors):
    """Tell some tensors from any others, by their names, types, shapes and bytes."""
    total = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        total.update(json.dumps([name, str(tensor.dtype), tensor.shape]).encode())
        if tensor.dtype in (torch.float16, torch.bfloat16):
            tensor = tensor + 0.0  # the makers disagree on the sign of a zero
        total.update(tensor.contiguous().flatten().view(torch.uint8).numpy().tobytes())
    return total.hexdigest()
