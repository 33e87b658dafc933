"""Llama 2, 3 and 3.1, and the models that share their architecture. The other families start from it."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from meshserve.kernels_pallas.attention.interface import AttentionParams
from meshserve.model.checkpoints.folder import StoredConfig
from meshserve.model.layers.attention import AttentionConfig
from meshserve.model.layers.config import DecoderConfig, LayerConfig, MixerConfig
from meshserve.model.layers.rope import Rope


def read_config(stored: StoredConfig, mixer: MixerConfig | None = None) -> DecoderConfig:
    stored.require("is_causal", True)
    layer = LayerConfig(mixer or read_attention(stored), stored.size("intermediate_size"))
    return DecoderConfig(
        vocab_size=stored.size("vocab_size"),
        hidden_size=stored.size("hidden_size"),
        layers=(layer,) * stored.size("num_hidden_layers"),
        norm_eps=float(stored.get("rms_norm_eps", 1e-6)),
        tied_head=stored.get("tie_word_embeddings", False),
        activation=stored.get("hidden_act", "silu"),
        mlp_bias=stored.get("mlp_bias", False),
    )


def read_attention(stored: StoredConfig, rotary_fraction: float = 1) -> AttentionConfig:
    heads = stored.size("num_attention_heads")
    head_dim = stored.size("head_dim", default=stored.size("hidden_size") // heads)
    max_positions = stored.size("max_position_embeddings", default=2048)
    return AttentionConfig(
        heads=heads,
        kv_heads=stored.size("num_key_value_heads", default=heads),
        head_dim=head_dim,
        params=AttentionParams(scale=head_dim**-0.5),
        rope=Rope.from_config(stored, int(head_dim * rotary_fraction), max_positions),
        qkv_bias=stored.get("attention_bias", False),
        output_bias=stored.get("attention_bias", False),
    )


def rope_setting(stored: StoredConfig, key: str, default: Any) -> Any:
    """A setting of rope, from the top of the config, its `rope_scaling`, or the newer `rope_parameters`."""
    return (stored | stored.section("rope_parameters") | stored.section("rope_scaling")).get(key) or default


def stored_name(name: str) -> str:
    name = name.replace("mlp_input_norm", "post_attention_layernorm")
    return name if name.startswith("lm_head.") else f"model.{name}"


def with_window(config: DecoderConfig, window: int | None, layers: Collection[int] | None = None) -> DecoderConfig:
    """Gives these layers a sliding window, or all of them. They must be alike."""
    if window is None or window >= config.max_positions:
        return config
    attention = config.layers[0].mixer
    assert isinstance(attention, AttentionConfig)
    return config.with_mixers(layers, params=replace(attention.params, window=window))


def layers_of_type(stored: StoredConfig, kind: str, default: Collection[int]) -> Collection[int]:
    """The layers that are not of full attention: by `layer_types` in newer configs, or else the family's default."""
    if (kinds := stored.get("layer_types")) is None:
        return default
    if len(kinds) != stored["num_hidden_layers"] or not {*kinds} <= {"full_attention", kind}:
        raise ValueError(f"layer_types must have full_attention or {kind} for each layer")
    return [number for number, own in enumerate(kinds) if own == kind]


def sliding_layers(stored: StoredConfig, default: Collection[int]) -> Collection[int]:
    return layers_of_type(stored, "sliding_attention", default)
