"""DeepSeek-V3 and R1, and Kimi-K2: latent attention, and grouped experts beside a shared one."""

import math

from meshserve.model.checkpoints.folder import StoredConfig
from meshserve.model.layers.config import DecoderConfig, ExpertsConfig, GroupedRouting
from meshserve.model.layers.latent_attention import LatentAttentionConfig
from meshserve.model.layers.rope import Rope
from meshserve.model.text import llama

_DEFAULTS = {"n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5, "first_k_dense_replace": 3}


def read_config(stored: StoredConfig) -> DecoderConfig:
    plain_dim = stored.size("qk_nope_head_dim", default=128)
    rotary_dim = stored.size("qk_rope_head_dim", default=64)
    # YaRN's sharpening goes on the whole score, and not only on its rotary part.
    stretch = max(llama.rope_setting(stored, "factor", 1), 1)
    sharpening = 1 + 0.1 * llama.rope_setting(stored, "mscale_all_dim", 0) * math.log(stretch)
    attention = LatentAttentionConfig(
        heads=stored.size("num_attention_heads"),
        query_rank=stored.optional_size("q_lora_rank", default=1536),
        latent_size=stored.size("kv_lora_rank", default=512),
        plain_dim=plain_dim,
        rotary_dim=rotary_dim,
        value_dim=stored.size("v_head_dim", default=128),
        scale=sharpening**2 * (plain_dim + rotary_dim) ** -0.5,
        rope=Rope.from_config(stored, rotary_dim, stored.size("max_position_embeddings", default=4096)),
        adjacent_pairs=stored.get("rope_interleave", True),
        bias=stored.get("attention_bias", False),
    )
    return with_experts(llama.read_config(stored, attention), StoredConfig(_DEFAULTS | stored))


def with_experts(config: DecoderConfig, stored: StoredConfig) -> DecoderConfig:
    stored.require("scoring_func", "sigmoid")
    stored.require("topk_method", "noaux_tc")
    stored.require("moe_layer_freq", 1)
    # DeepSeek-V3.2's sparse attention.
    stored.require("index_topk")
    mlp_size = stored.size("moe_intermediate_size")
    experts = ExpertsConfig(
        count=stored.size("n_routed_experts"),
        per_token=stored.size("num_experts_per_tok", default=8),
        mlp_size=mlp_size,
        renormalized=stored.get("norm_topk_prob", True),
        routing=GroupedRouting(
            groups=stored.size("n_group", default=1),
            groups_per_token=stored.size("topk_group", default=1),
            scale=float(stored.get("routed_scaling_factor", 1)),
        ),
        shared_size=mlp_size * (stored.get("n_shared_experts", 1) or 0),
    )
    return config.with_experts(experts, dense_layers=range(stored.get("first_k_dense_replace", 1)))
