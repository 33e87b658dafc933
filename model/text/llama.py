"""Llama 2, 3 and 3.1, and the models that share their architecture."""

from meshserve.kernels_pallas.paged import ScoreRule
from meshserve.model.checkpoints.folder import StoredConfig
from meshserve.model.layers.rope import Rope
from meshserve.model.text.decoder import DecoderConfig


def read_config(stored: StoredConfig) -> DecoderConfig:
    if (activation := stored.get("hidden_act", "silu")) != "silu":
        raise ValueError(f"hidden_act is {activation!r}, but Llama models use 'silu'")
    hidden_size, heads = stored.size("hidden_size"), stored.size("num_attention_heads")
    head_dim = stored.size("head_dim", default=hidden_size // heads)
    return DecoderConfig(
        vocab_size=stored.size("vocab_size"),
        hidden_size=hidden_size,
        mlp_size=stored.size("intermediate_size"),
        heads=heads,
        kv_heads=stored.size("num_key_value_heads", default=heads),
        head_dim=head_dim,
        score_rules=(ScoreRule(scale=head_dim**-0.5),) * stored.size("num_hidden_layers"),
        rope=Rope.from_config(stored, head_dim, stored.size("max_position_embeddings", default=2048)),
        norm_eps=float(stored.get("rms_norm_eps", 1e-6)),
        tied_head=stored.get("tie_word_embeddings", False),
        attention_bias=stored.get("attention_bias", False),
        mlp_bias=stored.get("mlp_bias", False),
    )


def stored_name(name: str) -> str:
    return name if name.startswith("lm_head.") else f"model.{name}"
