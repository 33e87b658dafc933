"""Multi-head latent attention (MLA), which caches one short vector a token for all its heads.

Keys and values are never expanded. The matrix that would make the keys is applied to the queries instead, and the one
that would make the values to the result, so the kernels see many query heads over a single KV head.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from meshserve.kernels_pallas.attention.dense import packed_attention
from meshserve.kernels_pallas.attention.interface import AttentionParams, KVPages
from meshserve.model.layers.attention import kernels_for, paged_attention, write_to_cache
from meshserve.model.layers.batch import Batch, PackedBatch
from meshserve.model.layers.cache_scales import HasCacheScales
from meshserve.model.layers.cache_spec import CacheSpec, LatentKV
from meshserve.model.layers.config import DecoderConfig
from meshserve.model.layers.linear import Linear
from meshserve.model.layers.norm import RMSNorm
from meshserve.model.layers.rope import Rope, Rotation
from meshserve.model.layers.weight import Placement, WeightSlice
from meshserve.sharding.dims import split_heads, unsplit
from meshserve.sharding.mesh import partition

# Whatever the model's other norms have.
_NORM_EPS = 1e-6


@dataclass(frozen=True)
class LatentAttentionConfig:
    """The sizes and options of latent attention."""

    heads: int
    # The size of the queries' own bottleneck, if they have one.
    query_rank: int | None
    latent_size: int
    # A head's queries and keys have plain channels, and then rotary ones. All heads share the keys' rotary part.
    plain_dim: int
    rotary_dim: int
    value_dim: int
    scale: float
    rope: Rope
    # Whether rope pairs neighbouring channels, and not those of the two halves.
    adjacent_pairs: bool
    bias: bool

    def cache_spec(self, placement: Placement) -> CacheSpec:
        return LatentKV(self.latent_size + self.rotary_dim)

    def build(self, decoder: DecoderConfig, placement: Placement) -> "LatentAttention":
        return LatentAttention(self, decoder, placement)


class LatentAttention(HasCacheScales, nnx.Module):
    """Latent attention, split over the mesh by heads. Every device computes and caches the whole latent."""

    def __init__(self, config: LatentAttentionConfig, decoder: DecoderConfig, placement: Placement) -> None:
        self.config = config
        self.mesh = placement.mesh
        self.params = AttentionParams(config.scale, latent_size=config.latent_size)
        self.head_dim = config.latent_size + config.rotary_dim
        self.rotated = config.rotary_dim
        self.heads, _ = split_heads(placement.mesh, config.heads, config.heads)
        self.kv_heads = unsplit(1)
        hidden = unsplit(decoder.hidden_size)
        latent = unsplit(config.latent_size)
        queries = self.heads.times(config.plain_dim + config.rotary_dim)
        if config.query_rank:
            self.q_a_proj = Linear(hidden, unsplit(config.query_rank), placement, bias=config.bias)
            self.q_a_layernorm = RMSNorm(unsplit(config.query_rank), _NORM_EPS, placement)
            self.q_b_proj = Linear(unsplit(config.query_rank), queries, placement)
        else:
            self.q_proj = Linear(hidden, queries, placement)
        self.kv_a_proj_with_mqa = Linear(hidden, unsplit(self.head_dim), placement, bias=config.bias)
        self.kv_a_layernorm = RMSNorm(latent, _NORM_EPS, placement)
        # The two parts of the checkpoint's kv_b_proj.
        self.key_up = placement.weight(WeightSlice((self.heads, unsplit(config.plain_dim), latent)))
        self.value_up = placement.weight(WeightSlice((self.heads, unsplit(config.value_dim), latent)))
        self.o_proj = Linear(self.heads.times(config.value_dim), hidden, placement, bias=config.bias)

    @property
    def adaptable(self) -> tuple[str, ...]:
        return *(("q_a_proj", "q_b_proj") if self.config.query_rank else ("q_proj",)), "kv_a_proj_with_mqa", "o_proj"

    def __call__(
        self, x: Float[Array, "tokens hidden"], rotation: Rotation, pool: Array, batch: Batch
    ) -> tuple[Float[Array, "tokens hidden"], Array]:
        config = self.config
        adapters = batch.adapters
        if config.query_rank:
            queries = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x, adapters=adapters)), adapters=adapters)
        else:
            queries = self.q_proj(x, adapters=adapters)
        latent, rotary = jnp.split(self.kv_a_proj_with_mqa(x, adapters=adapters)[:, None], [config.latent_size], axis=2)
        entries = jnp.concatenate([self.kv_a_layernorm(latent), self._rotated(rotary, rotation)], axis=2)

        by_head = partition(None, "heads")
        in_specs = by_head, partition("heads"), partition("heads"), *[partition()] * 4
        attend = jax.shard_map(
            self._attend, mesh=self.mesh, in_specs=in_specs, out_specs=(by_head, partition()), check_vma=False
        )
        # The latent is both key and value, so it has one scale.
        entries = self.scaled(entries, "k_scale", -1)
        queries = self.scaled(queries, "k_scale").reshape(len(x), self.heads.size, -1)
        attended, pool = attend(queries, self.key_up[...], self.value_up[...], entries, rotation, pool, batch)
        return self.o_proj(self.scaled(attended, "k_scale").reshape(len(x), -1), adapters=adapters), pool

    def _attend(
        self,
        queries: Float[Array, "tokens heads plain+rotary"],
        key_up: Float[Array, "heads plain latent"],
        value_up: Float[Array, "heads value latent"],
        entries: Float[Array, "tokens 1 latent+rotary"],
        rotation: Rotation,
        pool: Array,
        batch: Batch,
    ) -> tuple[Float[Array, "tokens heads value"], Array]:
        # By default a GPU rounds float32 operands to 10 bits.
        precision = lax.Precision.HIGHEST if queries.dtype == jnp.float32 else None
        plain, rotary = jnp.split(queries, [self.config.plain_dim], axis=2)
        absorbed = jnp.einsum("thp,hpl->thl", plain, key_up, precision=precision)
        queries = jnp.concatenate([absorbed, self._rotated(rotary, rotation)], axis=2)
        if isinstance(batch, PackedBatch):
            attended = packed_attention(queries, entries, entries, batch.positions, self.params)
            attended = attended[..., : self.config.latent_size]
        else:
            pool = write_to_cache(pool, entries, batch)
            kernels = kernels_for(self, batch, pool, queries.dtype)
            attended = paged_attention(kernels, queries, KVPages(pool, pool), batch, self.params)
        return jnp.einsum("thl,hvl->thv", attended, value_up, precision=precision), pool

    def _rotated(self, x: Float[Array, "tokens heads rotary"], rotation: Rotation) -> Array:
        """Queries and keys are reordered alike, which leaves their products as they were."""
        return rotation(jnp.concatenate([x[..., ::2], x[..., 1::2]], axis=2) if self.config.adjacent_pairs else x)
