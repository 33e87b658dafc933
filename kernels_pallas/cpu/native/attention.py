"""The native paged attention. csrc/attention.inc and csrc/store.cc have the kernels."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from meshserve.kernels_pallas.attention.interface import AttentionParams, KVPages, Lookaheads, PagedRows, Sinks, Store

# The kernels read this many adjacent keys at a time.
_RUN_KEYS = 16


@dataclass(frozen=True)
class NativeAttention:
    """`PagedAttention` that reads pages in place, for any head size and type of cache. It computes in float32."""

    name: str
    interpreted = False
    fused_decode = None

    @property
    def fused_store(self) -> Store:
        return self.store

    def unsupported(self, head_dim: int, dtype: DTypeLike, page_size: int, *_: object) -> str | None:
        return f"the page size must be a multiple of {_RUN_KEYS}, not {page_size}" if page_size % _RUN_KEYS else None

    def store(
        self,
        qkv: Float[Array, "tokens heads+2*kv_heads head_dim"],
        rotation: tuple[Float[Array, "tokens 1 half"], Float[Array, "tokens 1 half"]],
        cache: KVPages,
        pages: Int[Array, " tokens"],
        positions: Int[Array, " tokens"],
    ) -> tuple[Float[Array, "tokens heads head_dim"], KVPages]:
        """Applies rope, writes the keys and values into their pages in place, and returns the queries."""
        tokens, all_heads, head_dim = qkv.shape
        queries = jax.ShapeDtypeStruct((tokens, all_heads - 2 * cache.keys.shape[1], head_dim), jnp.float32)
        pool = jax.ShapeDtypeStruct(cache.keys.shape, cache.keys.dtype)
        call = jax.ffi.ffi_call("meshserve_store", (queries, pool, pool), input_output_aliases={3: 1, 4: 2})
        rotated, keys, values = call(qkv.astype(jnp.float32), *rotation, *cache, pages, positions)
        return rotated.astype(qkv.dtype), KVPages(keys, values)

    def decode(
        self, queries: Array, cache: KVPages, rows: PagedRows, params: AttentionParams, sinks: Sinks = None
    ) -> Array:
        # No starts tell the kernel that each row has one query.
        return self.prefill(queries, cache, rows._replace(query_starts=jnp.zeros(0, jnp.int32)), params, sinks)

    def prefill(
        self,
        queries: Array,
        cache: KVPages,
        rows: PagedRows,
        params: AttentionParams,
        sinks: Sinks = None,
        lookaheads: Lookaheads = None,
    ) -> Array:
        call = jax.ffi.ffi_call("meshserve_attention", jax.ShapeDtypeStruct(queries.shape, jnp.float32))
        outputs = call(
            queries.astype(jnp.float32),
            *cache,
            *rows,
            # An empty array is how the FFI is given None.
            jnp.zeros(0, jnp.float32) if sinks is None else sinks.astype(jnp.float32),
            jnp.zeros(0, jnp.int32) if lookaheads is None else lookaheads,
            scale=np.float32(params.scale),
            window=np.int64(params.window or 0),
            soft_cap=np.float32(params.soft_cap or 0),
        )
        return outputs[..., : params.latent_size].astype(queries.dtype)
