"""The post-norm encoder of BERT and XLM-RoBERTa, in which every token of a prompt sees every other.

It runs as a decoder's prefill does, on the same attention kernels. No later step reads its keys and values, so all of a
stage's layers write them to one pool in turn.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Int

from meshserve.model.layers.batch import Batch, PagedBatch
from meshserve.model.layers.cache_spec import CacheSpec, LayerCache, SharedKV
from meshserve.model.layers.config import DecoderConfig, LayerConfig
from meshserve.model.layers.mlp import PlainMLP
from meshserve.model.layers.norm import LayerNorm
from meshserve.model.layers.rope import Rotation
from meshserve.model.layers.weight import Placement, WeightSlice
from meshserve.model.text.decoder import Decoder, DecoderLayer, Hidden
from meshserve.sharding.dims import unsplit


@dataclass(frozen=True, kw_only=True)
class EncoderConfig(DecoderConfig):
    """An encoder's sizes, with those of its tables of positions and token types."""

    position_rows: int
    token_types: int
    # RoBERTa counts positions from after this token's id, and passes over the token itself.
    padding_id: int | None = None

    is_encoder = True


class EncoderLayer(DecoderLayer):
    """Attention and a plain MLP, each followed by a norm of its sum with its input."""

    def __init__(self, own: LayerConfig, config: EncoderConfig, placement: Placement) -> None:
        hidden = config.hidden_size
        self.mixer_name = "self_attn"
        self.self_attn = own.mixer.build(config, placement)
        self.attention_norm = LayerNorm(unsplit(hidden), config.norm_eps, placement)
        self.feed_forward = PlainMLP((hidden, own.mlp_size, hidden), config.activation, placement, bias=True)
        self.output_norm = LayerNorm(unsplit(hidden), config.norm_eps, placement)

    @jax.jit
    def __call__(
        self, x: Hidden, rotation: Rotation | None, cache: LayerCache, batch: Batch, extra: Array | None = None
    ) -> tuple[Hidden, LayerCache]:
        assert isinstance(batch, PagedBatch)
        # The native matmuls skip padding only while it is zeros, which the biases would change.
        is_real = jnp.arange(len(x))[:, None] < batch.rows.query_starts[-1]
        with jax.named_scope("attention"):
            attended, cache = self.self_attn(x, rotation, cache, batch)
            x = jnp.where(is_real, self.attention_norm(x + attended), 0)
        with jax.named_scope("mlp"):
            mlp = self.feed_forward
            inner = jnp.where(is_real, mlp.activate(mlp.fc1(x)), 0)
            return jnp.where(is_real, self.output_norm(x + mlp.fc2(inner)), 0), cache


class PositionEmbeddings(nnx.Module):
    """Adds learned vectors for a token's position and type to its embedding, and normalizes the sum."""

    def __init__(self, config: EncoderConfig, placement: Placement) -> None:
        hidden = unsplit(config.hidden_size)
        self.padding_id = config.padding_id
        self.positions = placement.weight(WeightSlice((unsplit(config.position_rows), hidden)))
        self.token_types = placement.weight(WeightSlice((unsplit(config.token_types), hidden)))
        self.norm = LayerNorm(hidden, config.norm_eps, placement)

    def __call__(
        self,
        x: Hidden,
        token_ids: Int[Array, " tokens"],
        positions: Int[Array, " tokens"],
        types: Int[Array, " tokens"],
    ) -> Hidden:
        if self.padding_id is not None:
            counted = token_ids != self.padding_id
            so_far = jnp.cumsum(counted)
            in_earlier_prompts = (so_far - counted)[jnp.arange(len(x)) - positions]
            positions = self.padding_id + counted * (so_far - in_earlier_prompts)
        x += self.token_types[...].at[types].get(mode="clip")
        return self.norm(x + self.positions[...].at[positions].get(mode="clip"))


class Encoder(Decoder):
    """An encoder, or one pipeline stage of it."""

    layer_class = EncoderLayer

    def __init__(self, config: EncoderConfig, placement: Placement, vision: None, span: range | None) -> None:
        super().__init__(config, placement, vision, span)
        self.embeddings = PositionEmbeddings(config, placement) if self.is_first else None

    @property
    def embedders(self) -> list[nnx.Module]:
        return [module for module in (self.embed_tokens, self.embeddings) if module]

    def _cache_specs(self) -> list[CacheSpec]:
        first = self.span.start
        return [spec if number == first else SharedKV(first) for number, spec in enumerate(super()._cache_specs())]
