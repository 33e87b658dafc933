"""GLM-4.5 to 4.7: attention with rope on half of each head, and DeepSeek's experts."""

from dataclasses import replace

from meshserve.model.checkpoints.folder import StoredConfig
from meshserve.model.layers.config import DecoderConfig
from meshserve.model.text import deepseek_v3, llama


def read_config(stored: StoredConfig) -> DecoderConfig:
    stored = StoredConfig({"rms_norm_eps": 1e-5, "max_position_embeddings": 131072} | stored)
    attention = llama.read_attention(stored, llama.rope_setting(stored, "partial_rotary_factor", 0.5))
    attention = replace(attention, output_bias=False, qk_norm=stored.get("use_qk_norm", False))
    return deepseek_v3.with_experts(llama.read_config(stored, attention), stored)
