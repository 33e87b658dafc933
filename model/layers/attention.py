"""Self-attention over the paged cache, or without one for tuning."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from meshserve.kernels_pallas.attention.dense import packed_attention
from meshserve.kernels_pallas.attention.interface import AttentionParams, KVPages, PagedAttention, Sinks
from meshserve.kernels_pallas.attention.xla_gpu import xla_attention
from meshserve.model.layers.batch import Batch, PackedBatch, PagedBatch
from meshserve.model.layers.cache_scales import HasCacheScales
from meshserve.model.layers.cache_spec import CacheSpec, FullKV, SlidingKV
from meshserve.model.layers.config import DecoderConfig
from meshserve.model.layers.linear import Linear, LoRASlotIds
from meshserve.model.layers.norm import RMSNorm
from meshserve.model.layers.rope import Rope, Rotation
from meshserve.model.layers.weight import Placement, WeightSlice
from meshserve.sharding.dims import Dim, split, split_heads, unsplit
from meshserve.sharding.mesh import partition, platform


@dataclass(frozen=True)
class AttentionConfig:
    """The sizes and options of one layer's grouped-query attention."""

    heads: int
    kv_heads: int
    head_dim: int
    params: AttentionParams
    rope: Rope
    qkv_bias: bool = False
    output_bias: bool = False
    # Whether each head's queries and keys are normalized.
    qk_norm: bool = False
    # Whether `q_proj` also gives each head a gate, whose sigmoid multiplies the head's output.
    output_gate: bool = False
    # Of its input, where that is not the decoder's hidden size.
    input_size: int | None = None

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.heads} attention heads cannot be shared among {self.kv_heads} KV heads")

    def cache_spec(self, placement: Placement) -> CacheSpec:
        _, kv_heads = split_heads(placement.mesh, self.heads, self.kv_heads)
        window = self.params.window
        return SlidingKV(kv_heads, self.head_dim, window) if window else FullKV(kv_heads, self.head_dim)

    def build(self, decoder: DecoderConfig, placement: Placement) -> "SelfAttention":
        return SelfAttention(self, decoder, placement)


class SelfAttention(HasCacheScales, nnx.Module):
    """Grouped-query self-attention with rotary embeddings, split over the mesh by heads."""

    adaptable = "qkv_proj", "o_proj"

    def __init__(
        self, config: AttentionConfig, decoder: DecoderConfig, placement: Placement, projections: str = "qkv"
    ) -> None:
        """`projections` says which of q, k and v have weights. With only q, it reads a cache that others write."""
        self.mesh = placement.mesh
        self.params = config.params
        self.head_dim = config.head_dim
        self.rotated = 2 * len(config.rope.frequencies)
        self.output_gate = config.output_gate
        self.heads, self.kv_heads = split_heads(placement.mesh, config.heads, config.kv_heads)
        hidden = split(placement.mesh, "hidden", decoder.hidden_size)
        queries = self.heads.times(config.head_dim * (2 if config.output_gate else 1))
        outputs: dict[str, Dim] = {
            f"{name}_proj": queries if name == "q" else self.kv_heads.times(config.head_dim) for name in projections
        }
        inputs = split(placement.mesh, "hidden", config.input_size or decoder.hidden_size)
        self.qkv_proj = Linear(inputs, outputs, placement, bias=config.qkv_bias, stored_fused=decoder.stored_fused)
        norm = unsplit(config.head_dim), decoder.norm_eps, placement, decoder.norm_offset
        self.q_norm = RMSNorm(*norm) if config.qk_norm else None
        self.k_norm = RMSNorm(*norm) if config.qk_norm and "k" in projections else None
        self.sinks = placement.weight(WeightSlice((self.heads,))) if config.params.has_sinks else None
        self.o_proj = Linear(self.heads.times(config.head_dim), hidden, placement, bias=config.output_bias)

    def __call__(
        self, x: Float[Array, "tokens hidden"], rotation: Rotation, cache: KVPages, batch: Batch
    ) -> tuple[Float[Array, "tokens hidden"], KVPages]:
        kernels = None if isinstance(batch, PackedBatch) else kernels_for(self, batch, cache.keys, x.dtype)
        gate = None
        if kernels and kernels.fused_store and not (self.q_norm or self.output_gate or self.has_cache_scales):
            # Left fused: split here, q, k and v would each be copied on the way into the kernel.
            qkv = [self.qkv_proj(x, adapters=batch.adapters).reshape(len(x), -1, self.head_dim)]
        else:
            qkv, gate = self._project(x, batch.adapters)
            # Keys and values are cached divided by their scales, and the queries make up for the keys'.
            scales = ("k_scale", 1), ("k_scale", -1), ("v_scale", -1)
            # A layer that reads another's cache has only queries.
            qkv = [self.scaled(each, name, power) for each, (name, power) in zip(qkv, scales, strict=False)]

        def attend(
            qkv: list[Array], cache: KVPages, sinks: Sinks, rotation: Rotation, batch: Batch
        ) -> tuple[Array, KVPages]:
            if kernels is None or isinstance(batch, PackedBatch):
                rotated = rotation(qkv[0]), rotation(qkv[1]), qkv[2]
                return packed_attention(*rotated, batch.positions, self.params, sinks), cache
            # Layers of other sizes may share the pool.
            own = KVPages(*(pool.reshape(-1, self.kv_heads.width, pool.shape[2], self.head_dim) for pool in cache))
            attended, own = self._store_and_attend(kernels, qkv, own, sinks, rotation, batch)
            return attended, KVPages(*(pool.reshape(cache.keys.shape) for pool in own))

        by_head = partition(None, "heads")
        in_specs = by_head, by_head, partition("heads"), partition(), partition()
        sharded = jax.shard_map(attend, mesh=self.mesh, in_specs=in_specs, out_specs=by_head, check_vma=False)
        attended, cache = sharded(qkv, cache, None if self.sinks is None else self.sinks[...], rotation, batch)
        attended = self.scaled(attended, "v_scale")
        if gate is not None:
            attended *= jax.nn.sigmoid(gate.astype(jnp.float32)).astype(x.dtype)
        return self.o_proj(attended.reshape(len(x), -1), adapters=batch.adapters), cache

    def _project(self, x: Float[Array, "tokens hidden"], adapters: LoRASlotIds) -> tuple[list[Array], Array | None]:
        """Returns the queries, keys and values by head, before rope, and the output's gate."""
        queries, *rest = self.qkv_proj.split_outputs(x, adapters)
        queries = queries.reshape(len(x), self.heads.size, -1)
        keys, values = (y.reshape(len(x), -1, self.head_dim) for y in rest)
        queries, gate = jnp.split(queries, 2, axis=2) if self.output_gate else (queries, None)
        if self.q_norm and self.k_norm:
            queries = self.q_norm(queries)
            keys = self.k_norm(keys)
        return [queries, keys, values], gate

    def _store_and_attend(
        self,
        kernels: PagedAttention,
        qkv: list[Array],
        cache: KVPages,
        sinks: Sinks,
        rotation: Rotation,
        batch: PagedBatch,
    ) -> tuple[Array, KVPages]:
        """One device's part."""
        if len(self.qkv_proj.outputs) == 1:
            queries = rotation(qkv[0])
        elif kernels.fused_store:
            arguments = jnp.concatenate(qkv, axis=1), rotation, cache, batch.token_pages, batch.positions
            if batch.can_fuse and kernels.fused_decode:
                return kernels.fused_decode(*arguments, batch.rows, self.params, sinks)
            queries, cache = kernels.fused_store(*arguments)
        else:
            queries = rotation(qkv[0])
            keys = rotation(qkv[1])
            cache = KVPages(write_to_cache(cache.keys, keys, batch), write_to_cache(cache.values, qkv[2], batch))
        return paged_attention(kernels, queries, cache, batch, self.params, sinks), cache


def kernels_for(layer: Any, batch: PagedBatch, pool: Array, dtype: DTypeLike) -> PagedAttention:
    """The step's attention backend, or XLA if that does not take this layer."""
    reason = batch.attention.unsupported(layer.head_dim, dtype, pool.shape[2], pool.dtype, layer.params)
    return xla_attention(platform(layer.mesh)) if reason else batch.attention


def paged_attention(
    kernels: PagedAttention,
    queries: Array,
    cache: KVPages,
    batch: PagedBatch,
    params: AttentionParams,
    sinks: Sinks = None,
) -> Array:
    if batch.is_decode:
        return kernels.decode(queries, cache, batch.rows, params, sinks)
    lookaheads = batch.lookaheads if params.bidirectional_images else None
    return kernels.prefill(queries, cache, batch.rows, params, sinks, lookaheads)


def write_to_cache(
    pool: Float[Array, "pages kv_heads page_size head_dim"],
    new: Float[Array, "tokens kv_heads head_dim"],
    batch: PagedBatch,
) -> Float[Array, "pages kv_heads page_size head_dim"]:
    _, kv_heads, page_size, _ = pool.shape
    # Indexing all three leading axes keeps XLA from transposing the pool.
    entries = pool.at[batch.token_pages[:, None], jnp.arange(kv_heads), batch.positions[:, None] % page_size]
    # A page outlives its request, and a NaN left in it would survive the next owner's mask.
    largest = min(float(jnp.finfo(array.dtype).max) for array in (pool, new))
    return entries.set(jnp.where(jnp.isnan(new), 0, new.clip(-largest, largest)).astype(pool.dtype), mode="drop")
