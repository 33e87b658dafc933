"""Rope on a step's queries and keys, and the writes of its keys and values into the cache, as one kernel."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from meshserve.kernels_pallas.fp8.product import FP8
from meshserve.kernels_pallas.mosaic.rows import (
    SKIP,
    WARPS,
    across,
    gather_elements,
    row_numbers,
    scatter_rows,
    warp_per_row,
)
from meshserve.kernels_pallas.mosaic.spec import KernelSpec, Layout, Ref
from meshserve.kernels_pallas.paged import KVPages

_MOST_HEADS_PER_BLOCK = 16


def rotate_and_store(
    spec: KernelSpec,
    projected: Float[Array, "tokens heads+2*kv_heads head_dim"],
    rotation: tuple[Float[Array, "tokens 1 half"], Float[Array, "tokens 1 half"]],
    cache: KVPages,
    pages: Int[Array, " tokens"],
    positions: Int[Array, " tokens"],
) -> tuple[Float[Array, "tokens heads head_dim"], KVPages]:
    (tokens, all_heads, _), half = projected.shape, rotation[0].shape[-1]
    first_value = spec.heads + spec.kv_heads
    block_heads = min(pl.cdiv(all_heads, WARPS) * WARPS, _MOST_HEADS_PER_BLOCK)
    # A register's neighbours must lie in the same half of a head.
    layout = warp_per_row(math.gcd(spec.head_dim // 32, half))
    keys, values = (jax.new_ref(pool.reshape(-1, spec.head_dim)) for pool in cache)

    def rope_and_store(projected: Ref, cos: Ref, sin: Ref, entries: Ref, queries: Ref) -> None:
        token = lax.axis_index("token")
        entry, heads = entries[token], lax.axis_index("heads") * block_heads + row_numbers(block_heads, layout)
        rows = across(token * all_heads + jnp.minimum(heads, all_heads - 1), spec.head_dim, layout)
        columns = plgpu.broadcasted_iota(jnp.int32, rows.shape, 1, layout=layout)

        in_first_half = columns < half
        partners = jnp.where(in_first_half, columns + half, columns - half)
        own, partner = (_load(spec, projected, (rows, at), layout) for at in (columns, partners))
        angles = (token * half + lax.rem(columns, half),)
        cosine, sine = (_load(spec, table, angles, layout) for table in (cos, sin))
        rotated = own * cosine + jnp.where(in_first_half, -partner, partner) * sine
        rotates = (columns < 2 * half) & (rows < token * all_heads + first_value)
        result = jnp.where(rotates, rotated, own).astype(spec.dtype)

        scatter_rows(spec, queries, jnp.where(heads < spec.heads, token * spec.heads + heads, SKIP), result, layout)
        cached = _for_cache(spec, result)
        for pool, kv_heads in (keys, heads - spec.heads), (values, heads - first_value):
            is_written = (kv_heads >= 0) & (kv_heads < jnp.where(entry == SKIP, 0, spec.kv_heads))
            scatter_rows(spec, pool, jnp.where(is_written, entry + kv_heads * spec.page_size, SKIP), cached, layout)

    # Each token's row in a pool, for the first KV head. XLA works it out once for all layers.
    entries = pages * (spec.kv_heads * spec.page_size) + positions % spec.page_size
    queries = spec.kernel(
        rope_and_store,
        out_type=jax.ShapeDtypeStruct((tokens * spec.heads, spec.head_dim), spec.dtype),
        grid=(tokens, pl.cdiv(all_heads, block_heads)),
        grid_names=("token", "heads"),
    )(
        projected.reshape(-1, spec.head_dim),
        *map(jnp.ravel, rotation),
        jnp.where(pages < len(cache.keys), entries, SKIP),
    )
    written = KVPages._make(jax.freeze(pool).reshape(cache.keys.shape) for pool in (keys, values))
    return queries.reshape(tokens, spec.heads, spec.head_dim), written


def _load(spec: KernelSpec, source: Ref, indices: tuple[Array, ...], layout: Layout) -> Array:
    return gather_elements(spec, source, indices, layout).astype(jnp.float32)


def _for_cache(spec: KernelSpec, new: Array) -> Array:
    """A page outlives its request, and a NaN left in it would survive the next owner's mask."""
    wide, largest = new.astype(jnp.float32), float(jnp.finfo(FP8 if spec.fp8_cache else spec.dtype).max)
    finite = jnp.where(wide == wide, jnp.minimum(jnp.maximum(wide, -largest), largest), 0.0)
    if not spec.fp8_cache:
        return finite.astype(spec.dtype)
    # A card stores the bytes as they are, and the interpreter minds their type.
    return lax.bitcast_convert_type(fp8_codes(finite), FP8) if spec.interpret else fp8_codes(finite)


def fp8_codes(numbers: Float[Array, "*shape"]) -> Int[Array, "*shape"]:
    """The bytes of the nearest FP8 numbers, from float32 within FP8's range. Ampere has no instruction for this."""
    narrow, wide = jnp.finfo(FP8), jnp.finfo(jnp.float32)
    dropped, size = wide.nmant - narrow.nmant, jnp.abs(numbers)
    bits = lax.bitcast_convert_type(size, jnp.int32)
    to_even = (bits + (1 << (dropped - 1)) - 1 + ((bits >> dropped) & 1)) >> dropped
    normal = to_even - ((narrow.minexp - wide.minexp) << narrow.nmant)
    # The last bit of a sum with this number is worth the least subnormal, so the addition does the rounding.
    subnormal = lax.bitcast_convert_type(size + 2.0 ** (narrow.minexp + dropped), jnp.int32) & 0xF
    codes = jnp.where(size < 2.0**narrow.minexp, subnormal, normal)
    return jnp.where(numbers < 0, codes - 0x80, codes).astype(jnp.int8)
