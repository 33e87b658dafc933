"""Mistral: Llama, with a sliding window on every layer in the first releases."""

from meshserve.model.checkpoints.folder import StoredConfig
from meshserve.model.layers.config import DecoderConfig
from meshserve.model.text import llama


def read_config(stored: StoredConfig) -> DecoderConfig:
    config = llama.read_config(StoredConfig({"num_key_value_heads": 8, "max_position_embeddings": 131072} | stored))
    sliding = llama.sliding_layers(stored, default=range(config.num_layers))
    return llama.with_window(config, stored.optional_size("sliding_window", default=4096), sliding)
