"""Qwen3-MoE: Qwen3, with many small experts in most layers or all."""

from meshserve.model.checkpoints.folder import StoredConfig
from meshserve.model.layers.config import DecoderConfig, ExpertsConfig
from meshserve.model.text import qwen3


def read_config(stored: StoredConfig) -> DecoderConfig:
    # Here a window, if there is one, is on every layer.
    config = qwen3.read_config(StoredConfig({"head_dim": None} | stored | {"max_window_layers": 0}))
    step = stored.size("decoder_sparse_step", default=1)
    skipped = (number for number in range(config.num_layers) if (number + 1) % step)
    experts = ExpertsConfig(
        count=stored.size("num_experts", default=stored.get("num_local_experts")),
        per_token=stored.size("num_experts_per_tok", default=8),
        mlp_size=stored.size("moe_intermediate_size"),
        renormalized=stored.get("norm_topk_prob", False),
    )
    return config.with_experts(experts, dense_layers=[*skipped, *(stored.get("mlp_only_layers") or ())])
