"""Record `tests/fixtures/four-bit` from compressed-tensors and nvidia-modelopt.

Install both, and run `python -m tests.support.record_four_bit FOLDER`.
"""

import json
import sys
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from compressed_tensors.compressors import NVFP4PackedCompressor, PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from modelopt.recipe import load_recipe
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
from modelopt.torch.quantization import quantize
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from safetensors.torch import load_file, save_file
from transformers import DiffusionGemmaForBlockDiffusion

from tests.support.four_bit import GEMMA, GEMMA_IGNORES, LAYOUTS, digest, is_packed, source_weights
from tests.support.tiny import FIXTURES

RECIPE = "models/google/diffusiongemma-26B-A4B-it/ptq/nvfp4_experts_only-kv_fp8_cast"
FORMATS = {"nvfp4": "nvfp4-pack-quantized", "int4": "pack-quantized"}


def scheme_of(layout):
    scheme = preset_name_to_scheme("NVFP4" if layout == "nvfp4" else "W4A16", ["Linear"])
    scheme.weights.group_size = 16 if layout == "nvfp4" else 32
    return scheme


def config_of(layout, ignore):
    if layout == "modelopt":
        fields = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ignore}
        return convert_hf_quant_config_format({"quantization": fields})
    groups = {"group_0": scheme_of(layout)}
    config = QuantizationConfig(config_groups=groups, format=FORMATS[layout], ignore=ignore)
    return config.model_dump(mode="json")


def modelopt_decoded(tensors):
    values = tensors["weight"]
    packed = NVFP4QTensor(torch.Size([len(values), 2 * values.shape[1]]), torch.bfloat16, values)
    scales = {"scale": tensors["weight_scale"], "double_scale": tensors["weight_scale_2"]}
    return packed.dequantize(**scales, block_sizes={-1: 16})


def packed_and_decoded(weight, layout):
    if layout == "modelopt":
        packed, scales, overall = NVFP4QTensor.quantize(weight, 16)
        tensors = {"weight": packed._quantized_data, "weight_scale": scales}
        tensors["weight_scale_2"] = overall
        return tensors, modelopt_decoded(tensors)
    scheme, compressor, state = scheme_of(layout), PackedQuantizationCompressor, {}
    if layout == "nvfp4":
        weight, compressor = weight.float(), NVFP4PackedCompressor
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    groups = weight.unflatten(1, (-1, scheme.weights.group_size))
    scales, _ = calculate_qparams(groups.amin(2), groups.amax(2), scheme.weights, *state.values())
    tensors = compressor.compress(state | {"weight": weight, "weight_scale": scales}, scheme)
    return tensors, compressor.decompress(tensors, scheme)["weight"]


def record_packers(name, layout):
    ignore, stored, decoded = GEMMA_IGNORES[layout] if name == GEMMA else [], {}, {}
    for key, weight in source_weights(name, layout).items():
        if is_packed(key, ignore):
            tensors, decoded[key] = packed_and_decoded(weight, layout)
            stored |= {key.removesuffix("weight") + end: each for end, each in tensors.items()}
    config = config_of(layout, ignore)
    return {"config": config, "stored": digest(stored), "decoded": digest(decoded)}


def record_export(folder):
    """Run ModelOpt's recipe for the published copy. Keep the tensors that the source lacks."""
    torch.manual_seed(0)
    model = DiffusionGemmaForBlockDiffusion.from_pretrained(FIXTURES / GEMMA, dtype=torch.bfloat16)
    prompts, canvases = torch.randint(6, 100, (2, 4, 16))
    recipe = load_recipe(RECIPE).quantize.model_dump()
    quantize(model, recipe, lambda each: each(input_ids=prompts, decoder_input_ids=canvases))
    with TemporaryDirectory() as export:
        export_hf_checkpoint(model, export_dir=export)
        config = json.loads(Path(export, "config.json").read_text())["quantization_config"]
        stored = load_file(Path(export, "model.safetensors"))
    source = load_file(FIXTURES / GEMMA / "model.safetensors")
    save_file({k: v for k, v in stored.items() if k not in source}, folder / "export.safetensors")
    decoded = {
        key: modelopt_decoded({f"weight{s}": stored[key + s] for s in ("", "_scale", "_scale_2")})
        for key in stored
        if f"{key}_scale_2" in stored
    }
    return {"config": config, "stored": digest(stored), "decoded": digest(decoded)}


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir()
    reference = {
        "versions": {name: version(name) for name in ("compressed-tensors", "nvidia-modelopt")},
        "export": record_export(folder),
    } | {
        name: {layout: record_packers(name, layout) for layout in LAYOUTS}
        for name in (GEMMA, "tiny-llada", "tiny-llada2-moe")
    }
    (folder / "reference.json").write_text(json.dumps(reference) + "\n")
