"""gpt-oss: attention sinks, short windows in every other layer, and biased experts with a clamped activation."""

from dataclasses import replace

from meshserve.model.checkpoints.folder import StoredConfig
from meshserve.model.layers.config import ClampedSwiGLU, DecoderConfig, ExpertsConfig
from meshserve.model.text import llama

_DEFAULTS = {
    "head_dim": 64,
    "attention_bias": True,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
    "max_position_embeddings": 131072,
}
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def read_config(stored: StoredConfig) -> DecoderConfig:
    stored = StoredConfig(_DEFAULTS | stored | {"hidden_act": "silu"})
    if not (stored.get("rope_scaling") or stored.get("rope_parameters")):
        stored["rope_scaling"] = _YARN
    attention = llama.read_attention(stored)
    config = llama.read_config(stored, replace(attention, params=replace(attention.params, has_sinks=True)))
    experts = ExpertsConfig(
        count=stored.size("num_local_experts", default=128),
        per_token=stored.size("num_experts_per_tok", default=4),
        mlp_size=stored.size("intermediate_size"),
        bias=True,
        clamped=ClampedSwiGLU(float(stored.get("swiglu_limit", 7)), float(stored.get("swiglu_alpha", 1.702))),
    )
    sliding = llama.sliding_layers(stored, default=range(0, config.num_layers, 2))
    return llama.with_window(config.with_experts(experts), stored.optional_size("sliding_window", default=128), sliding)


def stored_name(name: str) -> str:
    return llama.stored_name(name.replace(".mlp.gate.", ".mlp.router."))
