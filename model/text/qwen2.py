"""Qwen2 and 2.5: Llama, with biases on q, k and v. The later layers can slide."""

from meshserve.model.checkpoints.folder import StoredConfig
from meshserve.model.layers.config import DecoderConfig
from meshserve.model.text import llama


def read_config(stored: StoredConfig) -> DecoderConfig:
    stored.require("dual_chunk_attention_config")
    config = llama.read_config(StoredConfig({"max_position_embeddings": 32768} | stored))
    window = stored.optional_size("sliding_window", default=4096) if stored.get("use_sliding_window") else None
    sliding = llama.sliding_layers(stored, default=range(stored.get("max_window_layers", 28), config.num_layers))
    return llama.with_window(config.with_mixers(qkv_bias=True, output_bias=False), window, sliding)
