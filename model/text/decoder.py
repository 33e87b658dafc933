"""The pre-norm decoder that text families share."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
from flax import nnx
from jaxtyping import Array, Float, Int

from meshserve.kernels_pallas.paged import KVPages, ScoreRule
from meshserve.model.layers.attention import PagedBatch, SelfAttention
from meshserve.model.layers.linear import Embedding, Linear
from meshserve.model.layers.mlp import GatedMLP
from meshserve.model.layers.norm import RMSNorm
from meshserve.model.layers.rope import Rope, Rotation
from meshserve.model.layers.weight import Placement
from meshserve.sharding.dims import split, split_heads
from meshserve.sharding.mesh import sharding


@dataclass(frozen=True)
class DecoderConfig:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_dim: int
    # One for each layer.
    score_rules: tuple[ScoreRule, ...]
    rope: Rope
    norm_eps: float
    tied_head: bool
    attention_bias: bool = False
    mlp_bias: bool = False

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.heads} attention heads cannot be shared among {self.kv_heads} KV heads")


class DecoderLayer(nnx.Module):
    def __init__(self, config: DecoderConfig, rule: ScoreRule, place: Placement) -> None:
        hidden = split(place.mesh, "hidden", config.hidden_size)
        heads, kv_heads = split_heads(place.mesh, config.heads, config.kv_heads)
        self.input_layernorm = RMSNorm(hidden, config.norm_eps, place)
        self.self_attn = SelfAttention(
            hidden, heads, kv_heads, config.head_dim, rule, place, bias=config.attention_bias
        )
        self.post_attention_layernorm = RMSNorm(hidden, config.norm_eps, place)
        self.mlp = GatedMLP(hidden, split(place.mesh, "mlp", config.mlp_size), place, bias=config.mlp_bias)

    # Jitted so that layers of one kind are traced once. XLA inlines the calls.
    @jax.jit
    def __call__(
        self, x: Float[Array, "tokens hidden"], rotate: Rotation, cache: KVPages, batch: PagedBatch
    ) -> tuple[Float[Array, "tokens hidden"], KVPages]:
        attended, cache = self.self_attn(self.input_layernorm(x), rotate, cache, batch)
        x += attended
        return x + self.mlp(self.post_attention_layernorm(x)), cache


class Decoder(nnx.Module):
    def __init__(self, config: DecoderConfig, place: Placement) -> None:
        self.config, self.place = config, place
        self.heads, self.kv_heads = split_heads(place.mesh, config.heads, config.kv_heads)
        hidden, vocab = split(place.mesh, "hidden", config.hidden_size), split(place.mesh, "vocab", config.vocab_size)
        self.embed_tokens = Embedding(hidden, vocab, place)
        self.layers = nnx.List(DecoderLayer(config, rule, place) for rule in config.score_rules)
        self.norm = RMSNorm(hidden, config.norm_eps, place)
        self.lm_head = None if config.tied_head else Linear(hidden, vocab, place)

    def __call__(
        self, token_ids: Int[Array, " tokens"], caches: Sequence[KVPages], batch: PagedBatch
    ) -> tuple[Float[Array, "tokens hidden"], list[KVPages]]:
        x, rotate = self.embed_tokens.lookup(token_ids), self.config.rope.at(batch.positions)
        written = []
        for layer, cache in zip(self.layers, caches, strict=True):
            x, cache = layer(x, rotate, cache, batch)
            written.append(cache)
        return self.norm(x), written

    @property
    def head(self) -> Linear:
        """From hidden states to logits over the padded vocabulary."""
        return self.embed_tokens if self.lm_head is None else self.lm_head

    def cache_shapes(self, num_pages: int, page_size: int) -> list[KVPages]:
        shape = (num_pages, self.kv_heads.size, page_size, self.config.head_dim)
        pool = jax.ShapeDtypeStruct(shape, self.place.dtype, sharding=sharding(self.place.mesh, None, "heads"))
        return [KVPages(pool, pool) for _ in self.layers]  # type: ignore[arg-type]
