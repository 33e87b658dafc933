"""Gemma 2: sliding and full layers in turn, soft caps on scores and logits, and norms on both sides of each block."""

from dataclasses import replace

from meshserve.kernels_pallas.attention.interface import AttentionParams
from meshserve.model.checkpoints.folder import StoredConfig
from meshserve.model.layers.attention import AttentionConfig
from meshserve.model.layers.config import DecoderConfig
from meshserve.model.text import llama

_DEFAULTS = {
    "head_dim": 256,
    "num_key_value_heads": 4,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
    "final_logit_softcapping": 30.0,
}
_STORED_AS = {
    "attention_output_norm": "post_attention_layernorm",
    "mlp_input_norm": "pre_feedforward_layernorm",
    "mlp_output_norm": "post_feedforward_layernorm",
}


def read_config(stored: StoredConfig) -> DecoderConfig:
    stored.require("use_bidirectional_attention", False)
    params = AttentionParams(
        scale=stored.get("query_pre_attn_scalar", 256) ** -0.5, soft_cap=stored.get("attn_logit_softcapping", 50.0)
    )
    stored = StoredConfig(_DEFAULTS | stored)
    config = read_decoder(stored, replace(llama.read_attention(stored), params=params))
    sliding = llama.sliding_layers(stored, default=range(0, config.num_layers, 2))
    return llama.with_window(config, stored.optional_size("sliding_window", default=4096), sliding)


def read_decoder(stored: StoredConfig, attention: AttentionConfig) -> DecoderConfig:
    """What all of Gemma's generations have."""
    config = llama.read_config(stored, attention)
    return replace(
        config,
        activation=stored.get("hidden_activation") or "gelu_pytorch_tanh",
        sandwich_norms=True,
        norm_offset=1,
        embedding_scale=config.hidden_size**0.5,
        logit_cap=stored.get("final_logit_softcapping"),
        overflows_float16=True,
    )


def stored_name(name: str) -> str:
    return llama.stored_name(".".join(_STORED_AS.get(part, part) for part in name.split(".")))
