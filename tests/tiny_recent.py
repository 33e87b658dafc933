"""Tiny random checkpoints of the families since 2025. Needs neither JAX nor torch.

Their tensors' names and shapes are those that transformers saves for the config, which `references/layouts/` records.
"""

import json
import re
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from tests.tiny_models import WINDOW, byte_level_tokenizer

LAYOUTS = Path(__file__).with_name("references") / "layouts"
IMAGE_TOKEN, OPENS_IMAGE, CLOSES_IMAGE = range(301, 304)
_TEXT = {
    "vocab_size": 307,
    "hidden_size": 48,
    "intermediate_size": 76,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "dtype": "bfloat16",
}
_GEMMA3 = _TEXT | {
    "model_type": "gemma3_text",
    "query_pre_attn_scalar": 40,
    "sliding_window": WINDOW,
    "sliding_window_pattern": 3,
    "rope_theta": 3000.0,
    "rope_local_base_freq": 50.0,
    "rope_scaling": {"rope_type": "linear", "factor": 4.0},
}
_SLIDING, _FULL = "sliding_attention", "full_attention"
_GEMMA4 = _TEXT | {"model_type": "gemma4_text", "sliding_window": WINDOW, "final_logit_softcapping": 4.0}
_QWEN3_VL = _TEXT | {"rope_theta": 300.0, "rope_scaling": {"rope_type": "default", "mrope_section": [4, 2, 2]}}
_QWEN3_5 = _TEXT | {
    "layer_types": ["linear_attention", "linear_attention", _FULL],
    "num_hidden_layers": 3,
    "head_dim": 24,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 10,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 300.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 2, 2],
    },
}
_QWEN_TOWER = {
    "depth": 2,
    "hidden_size": 24,
    "intermediate_size": 44,
    "num_heads": 3,
    "patch_size": 4,
    "out_hidden_size": 48,
}
_QWEN3_TOWER = _QWEN_TOWER | {"num_position_embeddings": 25}
_QWEN = {"image_token_id": IMAGE_TOKEN, "vision_start_token_id": OPENS_IMAGE, "vision_end_token_id": CLOSES_IMAGE}
_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 20}
_GROUPED = {
    "n_routed_experts": 10,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 20,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.7,
}
_DEEPSEEK = (
    {key: value for key, value in _TEXT.items() if key != "head_dim"}
    | _GROUPED
    | {
        "model_type": "deepseek_v3",
        "num_attention_heads": 5,
        "num_key_value_heads": 5,
        "q_lora_rank": 28,
        "kv_lora_rank": 24,
        "qk_nope_head_dim": 12,
        "qk_rope_head_dim": 8,
        "v_head_dim": 10,
        "n_group": 5,
        "topk_group": 2,
        "n_shared_experts": 2,
        "num_nextn_predict_layers": 1,
        "rope_theta": 300.0,
        "rope_scaling": {
            "type": "yarn",
            "factor": 8.0,
            "original_max_position_embeddings": 64,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
        },
    }
)
RECENT_FAMILIES = {
    # Five sliding layers and two full ones: groups that need padding, and a CPU's step in two segments.
    "gemma3_text": _GEMMA3 | {"num_hidden_layers": 7},
    # An image is longer than the window.
    "gemma3": {
        "model_type": "gemma3",
        "text_config": _GEMMA3 | {"num_hidden_layers": 3, "sliding_window": 12},
        "vision_config": {
            "model_type": "siglip_vision_model",
            "hidden_size": 24,
            "intermediate_size": 44,
            "num_attention_heads": 3,
            "num_hidden_layers": 2,
            "image_size": 32,
            "patch_size": 4,
            "vision_use_head": False,
        },
        "mm_tokens_per_image": 16,
        "image_token_index": IMAGE_TOKEN,
        "boi_token_index": OPENS_IMAGE,
        "eoi_token_index": CLOSES_IMAGE,
    },
    # Like the large ones. On one device, two full layers share a page.
    "gemma4_text": _GEMMA4
    | {
        "num_hidden_layers": 3,
        "layer_types": [_FULL, _SLIDING, _FULL],
        "num_key_value_heads": 6,
        "global_head_dim": 24,
        "num_global_key_value_heads": 2,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 7,
        "top_k_experts": 3,
        "moe_intermediate_size": 20,
    },
    # Like the small ones.
    "gemma4": {
        "model_type": "gemma4",
        "text_config": _GEMMA4
        | {
            "num_hidden_layers": 5,
            "layer_types": [_SLIDING, _FULL, _SLIDING, _SLIDING, _FULL],
            "global_head_dim": 32,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 10,
            "vocab_size_per_layer_input": 307,
            "use_bidirectional_attention": "vision",
        },
        "vision_config": {
            "hidden_size": 24,
            "intermediate_size": 44,
            "num_attention_heads": 3,
            "num_key_value_heads": 3,
            "head_dim": 12,
            "num_hidden_layers": 2,
            "patch_size": 4,
            "position_embedding_size": 256,
            "use_clipped_linears": True,
            "standardize": True,
        },
        "image_token_id": IMAGE_TOKEN,
        "boi_token_id": OPENS_IMAGE,
        "eoi_token_id": CLOSES_IMAGE,
    },
    "qwen3_5": _QWEN
    | {
        "model_type": "qwen3_5",
        "text_config": _QWEN3_5 | {"tie_word_embeddings": True},
        "vision_config": _QWEN3_TOWER,
        "tie_word_embeddings": True,
    },
    "qwen3_5_moe": _QWEN
    | {
        "model_type": "qwen3_5_moe",
        "text_config": _QWEN3_5 | _EXPERTS | {"shared_expert_intermediate_size": 36},
        "vision_config": _QWEN3_TOWER,
    },
    "qwen3_vl": _QWEN
    | {
        "model_type": "qwen3_vl",
        "text_config": _QWEN3_VL | {"num_hidden_layers": 3},
        "vision_config": _QWEN3_TOWER | {"depth": 3, "deepstack_visual_indexes": [0, 1]},
    },
    "qwen3_vl_moe": _QWEN
    | {
        "model_type": "qwen3_vl_moe",
        "text_config": _QWEN3_VL | _EXPERTS | {"tie_word_embeddings": False},
        "vision_config": _QWEN3_TOWER | {"deepstack_visual_indexes": [0]},
    },
    # Flat, as the published ones are. A window is three squares on a side.
    "qwen2_5_vl": _QWEN
    | {key: value for key, value in _TEXT.items() if key != "head_dim"}
    | {
        "model_type": "qwen2_5_vl",
        "rope_theta": 300.0,
        "rope_scaling": {"type": "mrope", "mrope_section": [1, 2, 1]},
        "vision_config": _QWEN_TOWER | {"depth": 3, "window_size": 24, "fullatt_block_indexes": [1]},
    },
    "gpt_oss": _TEXT
    | {
        "model_type": "gpt_oss",
        "sliding_window": WINDOW,
        "num_local_experts": 7,
        "num_experts_per_tok": 3,
        "swiglu_limit": 1.0,
        "rope_theta": 300.0,
        "rope_scaling": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64, "truncate": False},
    },
    "deepseek_v3": _DEEPSEEK,
    "kimi_k25": {
        "model_type": "kimi_k25",
        "text_config": _DEEPSEEK
        | {"model_type": "kimi_k2", "n_group": 1, "topk_group": 1, "q_lora_rank": None, "rms_norm_eps": 0.01},
    },
    "glm4_moe": _TEXT
    | _GROUPED
    | {"model_type": "glm4_moe", "attention_bias": True, "use_qk_norm": True, "num_nextn_predict_layers": 1},
}
# Its blocks cut no dimension evenly, and are cut by every mesh.
RECENT_FAMILIES["deepseek_v3_fp8"] = _DEEPSEEK | {
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [16, 16]}
}

_QWEN_PIXELS = {"patch_size": 4, "min_pixels": 4 * 64, "max_pixels": 150 * 64}
PROCESSORS = {"gemma3": {"size": {"height": 32, "width": 32}}, "gemma4": {"patch_size": 4, "max_soft_tokens": 70}}
_IMAGE_TOKENS = {
    "gemma3": ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
    "gemma4": ["<|image|>", "<|image>", "<image|>"],
}
_QWEN_TOKENS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"]
# What published checkpoints have besides, and the engine must pass over in silence.
_UNREAD = {
    "gemma4": ["model.audio_tower.output_proj.weight", "model.language_model.layers.4.self_attn.k_proj.weight"],
    "qwen3_5": ["mtp.fc.weight"],
    "deepseek_v3": ["model.layers.2.eh_proj.weight"],
    "glm4_moe": ["model.layers.2.eh_proj.weight"],
    "kimi_k25": ["vision_tower.encoder.final_layernorm.weight", "mm_projector.proj.0.weight"],
}


def has_images(name):
    return "vision_config" in RECENT_FAMILIES[name]


def write_recent_model(name, folder):
    folder = Path(folder)
    tokenizer = byte_level_tokenizer()
    tokenizer.add_special_tokens(_IMAGE_TOKENS.get(name, _QWEN_TOKENS))
    tokenizer.save(str(folder / "tokenizer.json"))
    files = {
        "config.json": RECENT_FAMILIES[name],
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": "<s>",
            "eos_token": "</s>",
        },
    }
    if has_images(name):
        files["preprocessor_config.json"] = PROCESSORS.get(name, _QWEN_PIXELS)
    for file, contents in files.items():
        (folder / file).write_text(json.dumps(contents))
    unread = {tensor: np.ones((2, 2), np.float32) for tensor in _UNREAD.get(name, ())}
    save_file(recent_tensors(name) | unread, folder / "model.safetensors", {"format": "pt"})
    return folder


def recent_tensors(name):
    # NumPy promises a stable stream for this generator only.
    rng = np.random.RandomState(0)
    layout = json.loads((LAYOUTS / f"{name.removesuffix('_fp8')}.json").read_text())
    tensors = {tensor: random_tensor(rng, tensor, shape) for tensor, shape in layout.items()}
    for tensor in layout if name.endswith("_fp8") else ():
        if re.search(r"_proj(_with_mqa)?\.weight$", tensor):
            blocks = [-(-size // 16) for size in layout[tensor]]
            tensors[tensor] = (tensors[tensor].astype(np.float32) * 64).astype(ml_dtypes.float8_e4m3fn)
            tensors[f"{tensor}_scale_inv"] = rng.uniform(0.5 / 64, 1.5 / 64, blocks).astype(np.float32)
    return tensors


def random_tensor(rng, name, shape):
    """Large enough that every tensor matters to the output, and that clamps bite."""
    if name.endswith(("A_log", "e_score_correction_bias")):
        return rng.normal(*((-2, 1.5) if name.endswith("A_log") else (0, 0.1)), shape).astype(np.float32)
    if name.endswith(("_min", "_max")):
        mean, deviation = (1.5 if name.endswith("_max") else -1.5), 0.2
    elif name.endswith("sinks"):
        mean, deviation = 2, 1
    elif name.endswith("bias") or re.search("embed_tokens|lm_head|pos_embed|position_embedding", name):
        mean, deviation = 0, 0.2
    elif len(shape) == 1:
        mean, deviation = 0.8, 0.2
    else:
        mean, deviation = 0, 1.4 * (np.prod(shape[1:]) if len(shape) > 3 else shape[-1]) ** -0.5
    return np.asarray(rng.normal(mean, deviation, shape)).astype(ml_dtypes.bfloat16)
