"""Has each format's own library pack and dequantize `tests/quantized_models.py`, and writes transformers' outputs.

From the repository's root, in an environment with torch, transformers, ml_dtypes, Pillow, compressed-tensors 0.21,
autoawq 0.2.7, auto-gptq 0.7.1 and nvidia-modelopt 0.49:

    python -m tests.references.make_quantized [NAME...]
"""

import functools
import importlib
import importlib.util
import json
import sys
import tempfile
import types
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from compressed_tensors import ModelCompressor, quantization
from compressed_tensors.compressors.nvfp4 import base as nvfp4
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.quantized_models import CONFIG, GPT_OSS, QUANTIZED_MODELS, STORED, gpt_oss_tensors
from tests.references.make import load_model, reference_case, write_cases
from tests.tiny_models import VOCAB_SIZE, random_tensors

GROUP = 32
SKIPPED = "model.layers.1.self_attn.o_proj"


def import_alone(name):
    """Imports a module without its packages' `__init__`, which need a GPU or an older transformers."""
    for depth in range(1, name.count(".") + 1):
        package = ".".join(name.split(".")[:depth])
        if package not in sys.modules:
            paths = importlib.util.find_spec(package).submodule_search_locations
            sys.modules[package] = types.ModuleType(package)
            sys.modules[package].__path__ = paths
    return importlib.import_module(name)


def linear_of(weight):
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
    linear.weight.data = weight
    return linear


def rounded(weight, group, bits=4, symmetric=False):
    """A weight on its grid, with its scales and zero points. Scales have few bits, so float16 holds the products."""
    groups = weight.reshape(len(weight), -1, group)
    top = 2**bits - 1
    low, high = (-groups.abs().amax(2), groups.abs().amax(2)) if symmetric else groups.aminmax(dim=2)
    mantissa, exponent = torch.frexp((high - low) / top)
    scales = torch.ldexp((mantissa * 8).ceil() / 8, exponent)
    zeros = torch.full_like(scales, 2 ** (bits - 1)) if symmetric else (-low / scales).round().clip(1, top)
    codes = ((groups / scales[..., None]).round() + zeros[..., None]).clip(0, top)
    return ((codes - zeros[..., None]) * scales[..., None]).reshape(weight.shape), scales, zeros


def awq(module, weight):
    weight, scales, zeros = rounded(weight, GROUP)
    writer = import_alone("awq.modules.linear.gemm").WQLinear_GEMM
    packed = writer.from_linear(linear_of(weight), 4, GROUP, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
    return packed.state_dict(), weight


def gptq(module, weight, *, mixed=False):
    bits = 8 if mixed and "down_proj" in module else 4
    group = weight.shape[1] if mixed and "self_attn" in module else GROUP
    weight, scales, zeros = rounded(weight, group, bits, symmetric=mixed)
    writer = import_alone("auto_gptq.nn_modules.qlinear.qlinear_cuda_old").QuantLinear
    packed = writer(bits, group, *weight.shape[::-1], bias=True)
    packed.pack(linear_of(weight.half()), scales, zeros, None)
    return packed.state_dict(), weight


def modelopt(module, weight):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    packed, scale, scale_2 = NVFP4QTensor.quantize(weight, 16)
    tensors = {"weight": packed._quantized_data, "weight_scale": scale, "weight_scale_2": scale_2}
    weight = packed.dequantize(scale=scale, double_scale=scale_2, block_sizes={-1: 16})
    return tensors | {"input_scale": torch.tensor(0.01)}, weight


def by_layer(pack, settings, weights):
    results = {module: pack(module, weight) for module, weight in weights.items() if module != SKIPPED}
    tensors = {f"{module}.{leaf}": x for module, (packed, _) in results.items() for leaf, x in packed.items()}
    return settings, tensors, {module: weight for module, (_, weight) in results.items()}


def compressed_tensors(preset, weights):
    model = torch.nn.Module()
    for name, weight in weights.items():
        parent = model
        for part in name.split(".")[:-1]:
            parent.add_module(part, getattr(parent, part, torch.nn.Module()))
            parent = getattr(parent, part)
        parent.add_module(name.rpartition(".")[2], linear_of(weight))
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    if preset.startswith("W4"):
        scheme.weights.group_size = GROUP
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=[SKIPPED])
    quantization.apply_quantization_config(model, config)
    layers = {name: model.get_submodule(name) for name in weights if name != SKIPPED}
    for layer in layers.values():
        groups = layer.weight.data.reshape(*layer.weight_scale.shape, -1)
        overall = None
        if hasattr(layer, "weight_global_scale"):
            layer.weight_global_scale.data = overall = generate_gparam(groups.min(), groups.max())
        scale, zero_point = calculate_qparams(*groups.aminmax(dim=2), scheme.weights, overall)
        layer.weight_scale.data = scale
        layer.weight_zero_point.data = zero_point
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    tensors = {key: x.clone() for key, x in model.state_dict().items() if not key.startswith(SKIPPED)}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text("{}")
        compressor.update_config(folder)
        settings = json.loads(Path(folder, "config.json").read_text())["quantization_config"]
    settings["ignore"] += ["lm_head"]
    # Or it would round NVFP4's weights to bfloat16.
    with mock.patch.object(
        nvfp4, "unpack_fp4_from_uint8", functools.partial(unpack_fp4_from_uint8, dtype=torch.float32)
    ):
        compressor.decompress_model(model)
    return settings, tensors, {name: layer.weight.data for name, layer in layers.items()}


_AWQ = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm", "zero_point": True}
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "desc_act": False, "sym": False}
_SKIPS = {f"-:{SKIPPED}": {}}
_MIXED = {"sym": True, "dynamic": _SKIPS | {"+:.*down_proj": {"bits": 8}, "+:.*self_attn": {"group_size": -1}}}
_MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head", f"{SKIPPED}*"]}
WRITERS = {
    "awq": functools.partial(by_layer, awq, _AWQ | {"modules_to_not_convert": ["1.self_attn.o_proj"]}),
    "gptq": functools.partial(by_layer, gptq, _GPTQ | {"dynamic": _SKIPS}),
    "gptq_mixed": functools.partial(by_layer, functools.partial(gptq, mixed=True), _GPTQ | _MIXED),
    "w4a16": functools.partial(compressed_tensors, "W4A16"),
    "w4a16_asymmetric": functools.partial(compressed_tensors, "W4A16_ASYM"),
    "w8a8": functools.partial(compressed_tensors, "W8A8"),
    "compressed_nvfp4": functools.partial(compressed_tensors, "NVFP4A16"),
    "compressed_mxfp4": functools.partial(compressed_tensors, "MXFP4A16"),
    "modelopt_nvfp4": functools.partial(by_layer, modelopt, _MODELOPT),
}


def as_torch(tensors):
    return {key: torch.from_numpy(x if x.dtype == np.uint8 else x.astype(np.float32)) for key, x in tensors.items()}


def dequantized_model(name):
    """Its config and its float32 tensors. On the way, it stores what the library wrote."""
    if name == "gpt_oss_mxfp4":
        tensors = as_torch(gpt_oss_tensors())
        for key in [key.removesuffix("_blocks") for key in tensors if key.endswith("_blocks")]:
            tensors[key] = convert_moe_packed_tensors(tensors.pop(f"{key}_blocks"), tensors.pop(f"{key}_scales"))
        return GPT_OSS, tensors
    tensors = as_torch(random_tensors(CONFIG))
    settings, packed, weights = WRITERS[name]({key[:-7]: x for key, x in tensors.items() if "_proj" in key})
    (STORED / f"{name}.json").write_text(json.dumps(settings, sort_keys=True) + "\n")
    save_file({key: x.contiguous() for key, x in packed.items()}, STORED / f"{name}.safetensors")
    return CONFIG, tensors | {f"{module}.weight": weight for module, weight in weights.items()}


if __name__ == "__main__":
    STORED.mkdir(exist_ok=True)
    rng = np.random.RandomState(1)
    prompts = [rng.randint(VOCAB_SIZE, size=length).tolist() for length in (5, 45)]
    for name in sys.argv[1:] or QUANTIZED_MODELS:
        config, tensors = dequantized_model(name)
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(config))
            floats = {key: x.float().contiguous() for key, x in tensors.items()}
            save_file(floats, Path(folder, "model.safetensors"), {"format": "pt"})
            write_cases(name, [reference_case(load_model(folder), prompt, 8) for prompt in prompts])
