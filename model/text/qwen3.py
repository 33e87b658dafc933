"""Qwen3: Qwen2, with norms on each head's queries and keys in place of the biases."""

from meshserve.model.checkpoints.folder import StoredConfig
from meshserve.model.layers.config import DecoderConfig
from meshserve.model.text import qwen2


def read_config(stored: StoredConfig) -> DecoderConfig:
    config = qwen2.read_config(StoredConfig({"head_dim": 128} | stored))
    bias = stored.get("attention_bias", False)
    return config.with_mixers(qk_norm=True, qkv_bias=bias, output_bias=bias)
