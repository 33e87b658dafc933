"""The store kernel: rope on a step's queries and keys, and the writes of its keys and values into the cache."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from meshserve.kernels_pallas.attention.interface import KVPages
from meshserve.kernels_pallas.fp8.interface import FP8
from meshserve.kernels_pallas.mosaic.rows import (
    SKIP,
    WARPS,
    across,
    gather_elements,
    gather_rows,
    row_numbers,
    scatter_rows,
    warp_per_row,
)
from meshserve.kernels_pallas.mosaic.spec import KernelSpec, Layout, Ref

_MOST_HEADS_PER_BLOCK = 16


class NewTokens(NamedTuple):
    """A step's projections, with what it takes to rotate and cache them. Arrays in XLA, and references in a kernel."""

    projected: Ref  # [tokens * all heads, head_dim]: a token's queries, then its keys, then its values.
    cos: Ref
    sin: Ref
    entries: Ref  # Each token's row in a pool, for the first KV head. `SKIP` for padding.

    @classmethod
    def of(
        cls,
        projected: Float[Array, "tokens heads+2*kv_heads head_dim"],
        rotation: tuple[Float[Array, "tokens 1 half"], Float[Array, "tokens 1 half"]],
        cache: KVPages,
        pages: Int[Array, " tokens"],
        positions: Int[Array, " tokens"],
    ) -> "NewTokens":
        num_pages, kv_heads, page_size, head_dim = cache.keys.shape
        # XLA works these out once for all layers.
        entries = jnp.where(pages < num_pages, pages * (kv_heads * page_size) + positions % page_size, SKIP)
        cos, sin = rotation
        return cls(projected.reshape(-1, head_dim), cos.ravel(), sin.ravel(), entries)

    @property
    def token_count(self) -> int:
        return self.entries.shape[0]

    @property
    def half(self) -> int:
        """Half the features of a head that rope rotates."""
        return self.cos.shape[0] // self.token_count

    def layout(self, spec: KernelSpec) -> Layout:
        return warp_per_row(self._neighbours(spec))

    def loads_per_head(self, spec: KernelSpec) -> int:
        """The loads that each thread of a warp makes to read one head."""
        return spec.head_dim // 32 // self._neighbours(spec)

    def _neighbours(self, spec: KernelSpec) -> int:
        """The features that a thread loads together. They must lie in the same half of a head."""
        return math.gcd(spec.head_dim // 32, self.half, 4)


def rotate_and_store(
    spec: KernelSpec, new: NewTokens, cache: KVPages
) -> tuple[Float[Array, "tokens heads head_dim"], KVPages]:
    """The store as a kernel of its own. Gives the rotated queries, and the cache."""
    block_heads = min(pl.cdiv(spec.all_heads, WARPS) * WARPS, WARPS if spec.is_wide else _MOST_HEADS_PER_BLOCK)
    pools: Any = KVPages._make(jax.new_ref(pool.reshape(-1, spec.head_dim)) for pool in cache)

    def rope_and_store(new: NewTokens, queries: Ref) -> None:
        heads = lax.axis_index("heads") * block_heads + row_numbers(block_heads, new.layout(spec))
        tokens = plgpu.layout_cast(jnp.full(block_heads, lax.axis_index("token")), new.layout(spec).reduce(1))
        store_heads(spec, new, pools, queries, tokens=tokens, heads=heads, query_tokens=tokens)

    queries = spec.kernel(
        rope_and_store,
        out_type=jax.ShapeDtypeStruct((new.token_count * spec.heads, spec.head_dim), spec.dtype),
        grid=(new.token_count, pl.cdiv(spec.all_heads, block_heads)),
        grid_names=("token", "heads"),
    )(new)
    written = KVPages._make(jax.freeze(pool).reshape(cache.keys.shape) for pool in pools)
    return queries.reshape(new.token_count, spec.heads, spec.head_dim), written


def store_heads(
    spec: KernelSpec,
    new: NewTokens,
    pools: KVPages,
    queries: Ref,
    *,
    tokens: Int[Array, " items"],
    heads: Int[Array, " items"],
    query_tokens: Int[Array, " items"],
) -> None:
    """Rotates and stores one head of one token for each item. A head past the last is skipped.

    A key or a value goes into its pool, and a query into `queries` as that of token `query_tokens`.
    """
    layout = new.layout(spec)
    entries = gather_rows(spec, new.entries, tokens, layout)
    rotated = _rotated(spec, new, tokens, jnp.minimum(heads, spec.all_heads - 1))
    scatter_rows(spec, queries, jnp.where(heads < spec.heads, query_tokens * spec.heads + heads, SKIP), rotated, layout)

    cached = _for_cache(spec, rotated)
    for pool, first_head in zip(pools, (spec.heads, spec.heads + spec.kv_heads), strict=True):
        kv_heads = heads - first_head
        is_written = (kv_heads >= 0) & (kv_heads < spec.kv_heads) & (entries != SKIP)
        scatter_rows(spec, pool, jnp.where(is_written, entries + kv_heads * spec.page_size, SKIP), cached, layout)


def _rotated(
    spec: KernelSpec, new: NewTokens, tokens: Int[Array, " items"], heads: Int[Array, " items"]
) -> Float[Array, "items head_dim"]:
    """Applies rope to each item's head. Values, and the features that rope leaves alone, come back as they are."""
    layout = new.layout(spec)

    def load(source: Ref, *indices: Array) -> Array:
        return gather_elements(spec, source, indices, layout).astype(jnp.float32)

    rows = across(tokens * spec.all_heads + heads, spec.head_dim, layout)
    columns = plgpu.broadcasted_iota(jnp.int32, rows.shape, 1, layout=layout)
    in_first_half = columns < new.half
    own = load(new.projected, rows, columns)
    partner = load(new.projected, rows, jnp.where(in_first_half, columns + new.half, columns - new.half))
    angles = across(tokens * new.half, spec.head_dim, layout) + lax.rem(columns, new.half)
    rotated = own * load(new.cos, angles) + jnp.where(in_first_half, -partner, partner) * load(new.sin, angles)
    rotates = (columns < 2 * new.half) & (across(heads, spec.head_dim, layout) < spec.heads + spec.kv_heads)
    return jnp.where(rotates, rotated, own).astype(spec.dtype)


def _for_cache(spec: KernelSpec, new: Array) -> Array:
    """Converts to the cache's type and to finite numbers: a NaN left in a page would survive its next owner's mask."""
    wide = new.astype(jnp.float32)
    largest = float(jnp.finfo(FP8 if spec.fp8_cache else spec.dtype).max)
    finite = jnp.where(wide == wide, jnp.minimum(jnp.maximum(wide, -largest), largest), 0.0)
    if not spec.fp8_cache:
        return finite.astype(spec.dtype)
    # A card stores the bytes as they are, and the interpreter minds their type.
    return lax.bitcast_convert_type(fp8_codes(finite), FP8) if spec.interpret else fp8_codes(finite)


def fp8_codes(numbers: Float[Array, "*shape"]) -> Int[Array, "*shape"]:
    """The bytes of the nearest FP8 numbers, from float32 within FP8's range. Ampere has no instruction for this."""
    narrow = jnp.finfo(FP8)
    wide = jnp.finfo(jnp.float32)
    dropped = wide.nmant - narrow.nmant
    size = jnp.abs(numbers)
    bits = lax.bitcast_convert_type(size, jnp.int32)
    to_even = (bits + (1 << (dropped - 1)) - 1 + ((bits >> dropped) & 1)) >> dropped
    normal = to_even - ((narrow.minexp - wide.minexp) << narrow.nmant)
    # The last bit of a sum with this number is worth the least subnormal, so the addition does the rounding.
    subnormal = lax.bitcast_convert_type(size + 2.0 ** (narrow.minexp + dropped), jnp.int32) & 0xF
    codes = jnp.where(size < 2.0**narrow.minexp, subnormal, normal)
    return jnp.where(numbers < 0, codes - 0x80, codes).astype(jnp.int8)
