"""A tiny model in each 4-bit and int8 format. Needs neither JAX nor torch.

`references/quantized/` has the tensors and settings that each format's own library wrote for its linear layers.
"""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors
from safetensors.numpy import save_file

from tests.tiny_models import FAMILIES, random_tensors, write_model
from tests.tiny_recent import LAYOUTS, RECENT_FAMILIES, random_tensor, write_recent_model

STORED = Path(__file__).with_name("references") / "quantized"
# One dense layer and one of experts. Two devices cut the attention's groups of 32 in half.
CONFIG = FAMILIES["qwen3_moe"] | {
    "hidden_size": 64,
    "intermediate_size": 160,
    "moe_intermediate_size": 32,
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "torch_dtype": "float16",
}
GPT_OSS = RECENT_FAMILIES["gpt_oss"] | {"hidden_size": 64, "intermediate_size": 96}
QUANTIZED_MODELS = (
    *("awq", "gptq", "gptq_mixed", "w4a16", "w4a16_asymmetric", "w8a8"),
    *("compressed_nvfp4", "compressed_mxfp4", "modelopt_nvfp4", "gpt_oss_mxfp4"),
)
_TYPES = {"F8_E4M3": ml_dtypes.float8_e4m3fn, "BF16": ml_dtypes.bfloat16, "F16": "f2", "F32": "f4"}
_TYPES |= {"I8": "i1", "U8": "u1", "I32": "i4", "I64": "i8"}


def write_quantized_model(name, folder):
    if name == "gpt_oss_mxfp4":
        folder = write_recent_model("gpt_oss", folder)
        config = GPT_OSS | {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}}
        tensors = gpt_oss_tensors()
    else:
        folder = write_model("qwen3_moe", folder)
        config = CONFIG | {"quantization_config": json.loads((STORED / f"{name}.json").read_text())}
        packed = _read(STORED / f"{name}.safetensors")
        modules = {key.rpartition(".")[0] for key in packed}
        tensors = {
            key: x for key, x in random_tensors(CONFIG).items() if key.rpartition(".")[0] not in modules
        } | packed
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder


def gpt_oss_tensors():
    """Any bytes are valid MXFP4, so the experts need no writer."""
    rng = np.random.RandomState(0)
    tensors = {}
    for name, shape in json.loads((LAYOUTS / "gpt_oss.json").read_text()).items():
        sizes = [{48: 64, 76: 96, 152: 192}.get(size, size) for size in shape]
        if name.endswith("_proj"):
            blocks = sizes[0], sizes[2], sizes[1] // 32
            tensors[f"{name}_blocks"] = rng.randint(256, size=(*blocks, 16)).astype(np.uint8)
            tensors[f"{name}_scales"] = rng.randint(121, 124, size=blocks).astype(np.uint8)
        else:
            tensors[name] = random_tensor(rng, name, sizes)
    return tensors


def _read(file):
    stored = safetensors.deserialize(file.read_bytes())
    return {name: np.frombuffer(each["data"], _TYPES[each["dtype"]]).reshape(each["shape"]) for name, each in stored}
