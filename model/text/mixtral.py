"""Mixtral: Mistral, with experts for its MLPs."""

from meshserve.model.checkpoints.folder import StoredConfig
from meshserve.model.layers.config import DecoderConfig, ExpertsConfig
from meshserve.model.text import llama, mistral

_DEFAULTS = {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "sliding_window": None}
_STORED_AS = {"mlp": "block_sparse_moe", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


def read_config(stored: StoredConfig) -> DecoderConfig:
    config = mistral.read_config(StoredConfig(_DEFAULTS | stored))
    count = stored.size("num_local_experts", default=8)
    per_token = stored.size("num_experts_per_tok", default=2)
    return config.with_experts(ExpertsConfig(count, per_token, stored.size("intermediate_size")))


def stored_name(name: str) -> str:
    return ".".join(_STORED_AS.get(part, part) for part in llama.stored_name(name).split("."))
