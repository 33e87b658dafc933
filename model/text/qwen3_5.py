"""Qwen3.5 and 3.6, dense or with experts: three layers of gated DeltaNet to each of gated attention."""

from dataclasses import replace

from meshserve.model.checkpoints.folder import StoredConfig
from meshserve.model.layers.config import DecoderConfig, ExpertsConfig
from meshserve.model.layers.delta_net import DeltaNetConfig
from meshserve.model.text import llama, qwen_vl

# The multi-token prediction head.
IGNORED_TENSORS = r"^mtp\."


def read_config(stored: StoredConfig) -> DecoderConfig:
    stored = StoredConfig({"head_dim": 256, "max_position_embeddings": 32768} | stored)
    stored.require("attn_output_gate", True)
    stored.require("hidden_act", "silu")
    attention = llama.read_attention(stored, llama.rope_setting(stored, "partial_rotary_factor", 0.25))
    config = llama.read_config(stored, replace(attention, qk_norm=True, output_gate=True))
    config = qwen_vl.with_mrope(config, stored, default_sections=(11, 11, 10), interleaved=True)
    delta_net = DeltaNetConfig(
        heads=stored.size("linear_num_value_heads", default=32),
        key_heads=stored.size("linear_num_key_heads", default=16),
        key_dim=stored.size("linear_key_head_dim", default=128),
        value_dim=stored.size("linear_value_head_dim", default=128),
        conv_width=stored.size("linear_conv_kernel_dim", default=4),
    )
    period = stored.size("full_attention_interval", default=4)
    linear = llama.layers_of_type(stored, "linear_attention", [n for n in range(config.num_layers) if (n + 1) % period])
    if len(linear) == config.num_layers:
        raise ValueError("layer_types with no full_attention is not supported")
    layers = (replace(layer, mixer=delta_net) if n in linear else layer for n, layer in enumerate(config.layers))
    return replace(config, layers=tuple(layers), norm_offset=1)


def read_moe_config(stored: StoredConfig) -> DecoderConfig:
    stored.require("mlp_only_layers", [])
    experts = ExpertsConfig(
        count=stored.size("num_experts", default=256),
        per_token=stored.size("num_experts_per_tok", default=8),
        mlp_size=stored.size("moe_intermediate_size", default=512),
        shared_size=stored.size("shared_expert_intermediate_size", default=512),
        shared_gate=True,
    )
    return read_config(StoredConfig(stored | {"intermediate_size": experts.shared_size})).with_experts(experts)


def stored_name(name: str) -> str:
    return llama.stored_name(name.replace(".shared_experts.", ".shared_expert."))
