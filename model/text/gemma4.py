"""Gemma 4: wider heads in the full layers, shared KV, per-layer embeddings, and experts beside the MLP."""

import re
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Int

from meshserve.kernels_pallas.attention.interface import AttentionParams
from meshserve.model.checkpoints.folder import StoredConfig
from meshserve.model.layers.activations import activation
from meshserve.model.layers.attention import AttentionConfig, SelfAttention
from meshserve.model.layers.cache_spec import CacheSpec, SharedKV
from meshserve.model.layers.config import DecoderConfig, ExpertsConfig, LayerConfig
from meshserve.model.layers.experts import Experts
from meshserve.model.layers.linear import Embedding, Linear, LoRASlotIds
from meshserve.model.layers.mixture import Router
from meshserve.model.layers.norm import RMSNorm, rms_normalized
from meshserve.model.layers.weight import Placement, WeightSlice
from meshserve.model.text import gemma2, gemma3, llama
from meshserve.model.text.decoder import Decoder, DecoderLayer, Hidden, ImageFeatures, hidden_norm
from meshserve.model.vision.encoder import ImageEncoder
from meshserve.sharding.dims import split, unsplit

# Some checkpoints keep these for the layers that share another's.
IGNORED_TENSORS = r"\.self_attn\.[kv]_(proj|norm)\."
_DEFAULTS = gemma3.DEFAULTS | {"vocab_size": 262144, "num_hidden_layers": 30, "hidden_size_per_layer_input": 256}
_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


@dataclass(frozen=True)
class Gemma4Config(DecoderConfig):
    """A decoder's config, with the sizes of the table that has an embedding for every layer."""

    # Zero if there is none.
    per_layer_size: int = 0
    per_layer_vocab_size: int = 0
    # Whose row an image's tokens take.
    pad_token_id: int = 0


@dataclass(frozen=True)
class Gemma4AttentionConfig(AttentionConfig):
    """Attention whose values may come from its keys' projection, or whose cache may be another layer's."""

    values_from_keys: bool = False
    shared_layer: int | None = None

    def cache_spec(self, placement: Placement) -> CacheSpec:
        return super().cache_spec(placement) if self.shared_layer is None else SharedKV(self.shared_layer)

    def build(self, decoder: DecoderConfig, placement: Placement) -> SelfAttention:
        projections = "q" if self.shared_layer is not None else "qk" if self.values_from_keys else "qkv"
        return Gemma4Attention(self, decoder, placement, projections)


def read_config(stored: StoredConfig) -> DecoderConfig:
    stored = StoredConfig(_DEFAULTS | stored)
    stored.require("use_bidirectional_attention", "vision")
    count = stored.size("num_hidden_layers")
    sliding = {*gemma3.sliding_layers(stored)} - {count - 1}
    first_shared = count - (stored.get("num_kv_shared_layers") or 0)
    experts = None
    if stored.get("enable_moe_block"):
        experts = ExpertsConfig(
            stored.size("num_experts"), stored.size("top_k_experts"), stored.size("moe_intermediate_size")
        )
    layers = []
    for number in range(count):
        attention = _read_attention(stored, number, is_sliding=number in sliding)
        mlp_size = stored.size("intermediate_size")
        if number >= first_shared:
            alike = [other for other in range(first_shared) if (other in sliding) == (number in sliding)]
            if not alike:
                raise ValueError(f"num_kv_shared_layers leaves layer {number} no earlier layer of its type")
            attention = replace(attention, shared_layer=alike[-1])
            mlp_size *= 2 if stored.get("use_double_wide_mlp") else 1
        layers.append(LayerConfig(attention, mlp_size, experts))
    return Gemma4Config(
        **vars(replace(gemma2.read_decoder(stored, attention), layers=tuple(layers), norm_offset=0)),
        per_layer_size=stored.get("hidden_size_per_layer_input") or 0,
        per_layer_vocab_size=stored.size("vocab_size_per_layer_input", default=262144),
        pad_token_id=stored.get("pad_token_id") or 0,
    )


def _read_attention(stored: StoredConfig, number: int, *, is_sliding: bool) -> Gemma4AttentionConfig:
    values_from_keys = bool(stored.get("attention_k_eq_v")) and not is_sliding
    own = {
        "rope_parameters": stored.section("rope_parameters", **_ROPES)[
            "sliding_attention" if is_sliding else "full_attention"
        ]
    }
    if "per_layer_config" in stored:
        changes = {int(key): value for key, value in stored.section("per_layer_config").items()}.get(number, {})
        for key in changes.keys() - {"head_dim", "num_key_value_heads"}:
            raise ValueError(f"{key} in per_layer_config is not supported")
        own |= changes
    elif not is_sliding:
        own["head_dim"] = stored.size("global_head_dim", default=512)
        if values_from_keys and (kv_heads := stored.optional_size("num_global_key_value_heads")):
            own["num_key_value_heads"] = kv_heads
    params = AttentionParams(
        scale=1,
        window=stored.size("sliding_window", default=512) if is_sliding else None,
        bidirectional_images=is_sliding and stored.get("use_bidirectional_attention") == "vision",
    )
    attention = replace(llama.read_attention(StoredConfig(stored | own)), params=params, qk_norm=True)
    return Gemma4AttentionConfig(**vars(attention), values_from_keys=values_from_keys)


def stored_name(name: str) -> str:
    return gemma2.stored_name(re.sub(r"\.(mixture|per_layer)\.", ".", name))


class Gemma4Attention(SelfAttention):
    """Self-attention that normalizes its values too."""

    def _project(self, x: Hidden, adapters: LoRASlotIds) -> tuple[list[Array], None]:
        assert self.q_norm
        queries, *rest = (y.reshape(len(x), -1, self.head_dim) for y in self.qkv_proj.split_outputs(x, adapters))
        if not self.k_norm:
            return [self.q_norm(queries)], None
        values = rms_normalized(rest[-1], self.k_norm.eps).astype(x.dtype)
        return [self.q_norm(queries), self.k_norm(rest[0]), values], None


class _Mixture(Experts):
    """The experts that run beside a layer's dense MLP, with the norms that join the two."""

    def __init__(self, config: ExpertsConfig, decoder: DecoderConfig, placement: Placement) -> None:
        super().__init__(config, decoder, placement)
        self.router: Any = nnx.Dict(
            proj=Router(config, decoder.hidden_size, placement),
            scale=placement.weight(WeightSlice((unsplit(decoder.hidden_size),))),
            per_expert_scale=placement.weight(WeightSlice((unsplit(config.count),))),
        )
        self.pre_feedforward_layernorm_2 = hidden_norm(decoder, placement)
        self.post_feedforward_layernorm_1 = hidden_norm(decoder, placement)
        self.post_feedforward_layernorm_2 = hidden_norm(decoder, placement)

    def __call__(self, x: Hidden, dense_output: Hidden) -> Hidden:
        normed = rms_normalized(x, self.pre_feedforward_layernorm_2.eps).astype(x.dtype)
        topk_ids, weights = self.router["proj"].choose(normed * self.router["scale"][...] * x.shape[1] ** -0.5)
        weights *= self.router["per_expert_scale"][...][topk_ids]
        routed = self.mix(self.pre_feedforward_layernorm_2(x), topk_ids, weights)
        return self.post_feedforward_layernorm_1(dense_output) + self.post_feedforward_layernorm_2(routed)


class _PerLayerInput(nnx.Module):
    """Adds a layer's own embedding of each token, through a gate."""

    def __init__(self, config: Gemma4Config, placement: Placement) -> None:
        hidden = unsplit(config.hidden_size)
        self.activate = activation(config.activation)
        self.per_layer_input_gate = Linear(hidden, unsplit(config.per_layer_size), placement)
        self.per_layer_projection = Linear(unsplit(config.per_layer_size), hidden, placement)
        self.post_per_layer_input_norm = hidden_norm(config, placement)

    def __call__(self, x: Hidden, embedding: Array) -> Hidden:
        gated = self.activate(self.per_layer_input_gate(x)) * embedding
        return x + self.post_per_layer_input_norm(self.per_layer_projection(gated))


class Gemma4Layer(DecoderLayer):
    """A decoder layer with those two additions, whose whole output is scaled."""

    def __init__(self, own: LayerConfig, config: Gemma4Config, placement: Placement) -> None:
        super().__init__(replace(own, experts=None), config, placement)
        self.mixture = _Mixture(own.experts, config, placement) if own.experts else None
        self.per_layer = _PerLayerInput(config, placement) if config.per_layer_size else None
        self.layer_scalar = placement.weight(WeightSlice((unsplit(1),)))

    def _feed_forward(self, x: Hidden, adapters: LoRASlotIds) -> Hidden:
        dense_output = super()._feed_forward(x, adapters)
        return self.mixture(x, dense_output) if self.mixture else dense_output

    def _finish(self, x: Hidden, extra: Array | None) -> Hidden:
        return (self.per_layer(x, extra) if self.per_layer and extra is not None else x) * self.layer_scalar[...]


class Gemma4(Decoder):
    """The decoder, with an embedding of each token for every layer."""

    config: Gemma4Config
    layer_class = Gemma4Layer

    def __init__(
        self, config: Gemma4Config, placement: Placement, vision: ImageEncoder | None, span: range | None
    ) -> None:
        if config.per_layer_size and span and len(span) < config.num_layers:
            raise ValueError("a model with per-layer embeddings cannot be cut into stages; use tensor_parallel_size")
        super().__init__(config, placement, vision, span)
        if config.per_layer_size:
            all_layers = unsplit(config.num_layers * config.per_layer_size)
            vocab = split(placement.mesh, "vocab", config.per_layer_vocab_size)
            self.embed_tokens_per_layer = Embedding(all_layers, vocab, placement)
            self.per_layer_model_projection = Linear(unsplit(config.hidden_size), all_layers, placement)
            self.per_layer_projection_norm = RMSNorm(unsplit(config.per_layer_size), config.norm_eps, placement)

    @property
    def embedders(self) -> list[nnx.Module]:
        if not self.config.per_layer_size:
            return super().embedders
        own = self.embed_tokens_per_layer, self.per_layer_model_projection, self.per_layer_projection_norm
        return [*super().embedders, *own]

    @jax.named_scope("embedding")
    def embed(
        self, token_ids: Int[Array, " tokens"], images: ImageFeatures | None = None
    ) -> tuple[Hidden, list[Array | None]]:
        config = self.config
        x, extras = super().embed(token_ids, images)
        if not config.per_layer_size:
            return x, extras
        if images:
            token_ids = jnp.where(images.is_image[:, 0], config.pad_token_id, token_ids)
        by_layer = len(x), config.num_layers, config.per_layer_size
        looked_up = self.embed_tokens_per_layer.lookup(token_ids).astype(x.dtype) * config.per_layer_size**0.5
        projected = self.per_layer_model_projection(x) * config.hidden_size**-0.5
        both = self.per_layer_projection_norm(projected.reshape(by_layer)) + looked_up.reshape(by_layer)
        return x, list(jnp.unstack(both * 0.5**0.5, axis=1))
