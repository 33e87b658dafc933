"""Gemma 3: five sliding layers to each full one, with a rope for each kind, and norms on queries and keys."""

from collections.abc import Collection
from dataclasses import replace

from meshserve.kernels_pallas.attention.interface import AttentionParams
from meshserve.model.checkpoints.folder import StoredConfig
from meshserve.model.layers.config import DecoderConfig
from meshserve.model.text import gemma2, llama

# The published configs leave out whatever equals these.
DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}


def read_config(stored: StoredConfig) -> DecoderConfig:
    stored = StoredConfig(DEFAULTS | stored)
    stored.require("use_bidirectional_attention", False, "vision")
    stored.require("attn_logit_softcapping")
    ropes = stored.section("rope_parameters")
    full_rope = {"rope_theta": stored.get("rope_theta", 1e6), "rope_parameters": ropes.get("full_attention")}
    sliding_rope = {
        "rope_theta": stored.get("rope_local_base_freq", 1e4),
        "rope_parameters": ropes.get("sliding_attention"),
        "rope_scaling": None,
    }
    full, sliding = (llama.read_attention(StoredConfig(stored | rope)) for rope in (full_rope, sliding_rope))
    params = AttentionParams(
        scale=stored.get("query_pre_attn_scalar", 256) ** -0.5,
        bidirectional_images=stored.get("use_bidirectional_attention") == "vision",
    )
    # The scaling is what stretched the model to its stated context, and does not stretch that further.
    rope = replace(full.rope, max_positions=sliding.rope.max_positions)
    config = gemma2.read_decoder(stored, replace(full, params=params, rope=rope, qk_norm=True))
    window = stored.optional_size("sliding_window", default=4096)
    return config.with_mixers(sliding_layers(stored), params=replace(params, window=window), rope=sliding.rope)


def sliding_layers(stored: StoredConfig) -> Collection[int]:
    period = stored.size("sliding_window_pattern", default=6)
    return llama.sliding_layers(stored, [n for n in range(stored.size("num_hidden_layers")) if (n + 1) % period])
