"""The text models of Qwen2.5-VL and Qwen3-VL: Qwen2, Qwen3 and Qwen3-MoE with M-RoPE."""

from collections.abc import Sequence

from meshserve.model.checkpoints.folder import StoredConfig
from meshserve.model.layers.config import DecoderConfig
from meshserve.model.text import llama, qwen2, qwen3, qwen3_moe

_QWEN3_DEFAULTS = {"rope_theta": 5e5, "max_position_embeddings": 128000}
_QWEN3_SECTIONS = 24, 20, 20


def read_qwen2_5_config(stored: StoredConfig) -> DecoderConfig:
    stored = StoredConfig({"rope_theta": 1e6, "rms_norm_eps": 1e-5} | stored)
    for key in ("rope_scaling", "rope_parameters"):
        rope = stored.section(key)
        if (rope.get("rope_type") or rope.get("type")) == "mrope":
            stored[key] = rope | {"rope_type": "default"}
    return with_mrope(qwen2.read_config(stored), stored, default_sections=(16, 24, 24), interleaved=False)


def read_qwen3_config(stored: StoredConfig) -> DecoderConfig:
    config = qwen3.read_config(StoredConfig(_QWEN3_DEFAULTS | stored))
    return with_mrope(config, stored, _QWEN3_SECTIONS, interleaved=True)


def read_qwen3_moe_config(stored: StoredConfig) -> DecoderConfig:
    config = qwen3_moe.read_config(StoredConfig(_QWEN3_DEFAULTS | stored | {"norm_topk_prob": True}))
    return with_mrope(config, stored, _QWEN3_SECTIONS, interleaved=True)


def with_mrope(
    config: DecoderConfig, stored: StoredConfig, default_sections: Sequence[int], *, interleaved: bool
) -> DecoderConfig:
    (rope,) = config.ropes
    sections = llama.rope_setting(stored, "mrope_section", default_sections)
    return config.with_mixers(rope=rope.with_sections(sections, interleaved=interleaved))
