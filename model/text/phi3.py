"""Phi-3: Llama, stored with its projections fused, and stretched by longrope."""

from dataclasses import replace

from meshserve.model.checkpoints.folder import StoredConfig
from meshserve.model.layers.config import DecoderConfig
from meshserve.model.text import llama

_DEFAULTS = {"rms_norm_eps": 1e-5, "max_position_embeddings": 4096, "original_max_position_embeddings": 4096}


def read_config(stored: StoredConfig) -> DecoderConfig:
    stored = StoredConfig(_DEFAULTS | stored)
    if stored.section("rope_scaling").get("type") == "yarn":
        # What one early release called longrope.
        stored["rope_scaling"] = stored["rope_scaling"] | {"rope_type": "longrope"}
    attention = llama.read_attention(stored, llama.rope_setting(stored, "partial_rotary_factor", 1))
    config = replace(llama.read_config(stored, attention), stored_fused=True)
    return llama.with_window(config, stored.optional_size("sliding_window"))
