"""The Mosaic GPU attention backend: which layers it takes, and which kernels each step launches."""

from dataclasses import dataclass
from typing import get_args

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from meshserve.kernels_pallas.attention.interface import (
    AttentionParams,
    KVPages,
    Lookaheads,
    PagedRows,
    Sinks,
    Store,
    StoreAndDecode,
)
from meshserve.kernels_pallas.fp8.interface import FP8
from meshserve.kernels_pallas.mosaic.attention.decode import decode, store_and_decode
from meshserve.kernels_pallas.mosaic.attention.prefill import prefill
from meshserve.kernels_pallas.mosaic.attention.store import NewTokens, rotate_and_store
from meshserve.kernels_pallas.mosaic.card import Card
from meshserve.kernels_pallas.mosaic.spec import KernelSpec
from meshserve.kernels_pallas.mosaic.tiling import Step, Tiling, Workload, choose_tiling

HEAD_DIMS = 64, 96, 128, 256, 512
# The size of the latent, and that of a key, which adds the rotary channels.
LATENT_DIMS = 512, 576
PAGE_SIZES = 16, 32, 64


@dataclass(frozen=True)
class MosaicAttention:
    """`PagedAttention` in Mosaic GPU kernels, for one card."""

    card: Card
    # Runs the kernels on the CPU.
    interpret: plgpu.InterpretGPUParams | None = None
    # These replace the block sizes chosen for the card.
    decode_tiling: Tiling | None = None
    prefill_tiling: Tiling | None = None
    # Off if `store` has failed its self-check.
    stores: bool = True
    # Whether a decode layer is one kernel, where it would be three. The interpreter lacks the atomics for it.
    fused: bool = True

    def __post_init__(self) -> None:
        if self.decode_tiling and self.decode_tiling.warpgroups > 1:
            raise ValueError("Decode runs one warpgroup a block.")
        if self.prefill_tiling and self.prefill_tiling.warpgroups > 1 and not self.card.has_wgmma:
            raise ValueError("Prefill runs two warpgroups a block only on Hopper.")
        if self.decode_tiling and self.decode_tiling.keys < 64:
            raise ValueError("Decode needs blocks of at least 64 keys.")
        if self.prefill_tiling and self.prefill_tiling.keys < 64 and self.card.has_wgmma:
            raise ValueError("wgmma needs blocks of at least 64 keys.")

    @property
    def name(self) -> str:
        return f"Mosaic GPU ({'wgmma' if self.card.has_wgmma else 'mma'}{'' if self.fused else ', unfused'})"

    @property
    def interpreted(self) -> bool:
        return self.interpret is not None

    @property
    def fused_store(self) -> Store | None:
        return self.store if self.stores else None

    @property
    def fused_decode(self) -> StoreAndDecode | None:
        return self.store_and_decode if self.stores and self._fuses else None

    @property
    def _fuses(self) -> bool:
        return self.fused and not self.interpreted

    def unsupported(
        self,
        head_dim: int,
        dtype: DTypeLike,
        page_size: int,
        cache_dtype: DTypeLike | None = None,
        params: AttentionParams | None = None,
    ) -> str | None:
        """Why the kernels cannot serve this case, if they cannot."""
        if reason := self.card.unsupported(dtype):
            return reason
        cache_dtype = jnp.dtype(dtype if cache_dtype is None else cache_dtype)
        if cache_dtype not in (jnp.dtype(dtype), FP8):
            return f"the kernels take a cache of the queries' type or {FP8.name}, not {cache_dtype.name}"
        latent = params.latent_size if params else None
        if latent and (latent, head_dim) != LATENT_DIMS:
            return "the kernels take a latent of {} in keys of {}, not {} in {}".format(*LATENT_DIMS, latent, head_dim)
        if not latent and head_dim not in HEAD_DIMS:
            return f"the kernels take head sizes {HEAD_DIMS}, not {head_dim}"
        if page_size not in PAGE_SIZES:
            return f"the kernels take page sizes {PAGE_SIZES}, not {page_size}"
        workloads = [Workload(step, head_dim, cache_dtype == FP8, bool(latent)) for step in get_args(Step)]
        needed = max(self.tiling(workload).shared_bytes(workload) for workload in workloads)
        if needed > self.card.shared_bytes:
            return f"the kernels need {needed} bytes of shared memory, and the card has {self.card.shared_bytes}"
        return None

    def tiling(self, workload: Workload) -> Tiling:
        """The block sizes that were given for the workload's step, or else those chosen for the card."""
        given = self.decode_tiling if workload.step == "decode" else self.prefill_tiling
        return given or choose_tiling(self.card, workload)

    def decode(
        self,
        queries: Float[Array, "rows heads head_dim"],
        cache: KVPages,
        rows: PagedRows,
        params: AttentionParams,
        sinks: Sinks = None,
    ) -> Float[Array, "rows heads value_dim"]:
        return decode(self._spec("decode", queries, cache, params), queries, cache, rows, sinks)

    def prefill(
        self,
        queries: Float[Array, "tokens heads head_dim"],
        cache: KVPages,
        rows: PagedRows,
        params: AttentionParams,
        sinks: Sinks = None,
        lookaheads: Lookaheads = None,
    ) -> Float[Array, "tokens heads value_dim"]:
        if params.bidirectional_images and lookaheads is None:
            # So that such a layer has one kernel, the one that the self-check has run.
            lookaheads = jnp.zeros(len(queries), jnp.int32)
        spec = self._spec("prefill", queries, cache, params)
        return prefill(spec, self._spec("decode", queries, cache, params), queries, cache, rows, sinks, lookaheads)

    def store(
        self,
        projected: Float[Array, "tokens heads+2*kv_heads head_dim"],
        rotation: tuple[Array, Array],
        cache: KVPages,
        pages: Int[Array, " tokens"],
        positions: Int[Array, " tokens"],
    ) -> tuple[Float[Array, "tokens heads head_dim"], KVPages]:
        """Applies rope, and writes the keys and values to the cache. Returns the rotated queries and the cache.

        A token whose page is past the end of the cache is not written.
        """
        queries = projected[:, : -2 * cache.keys.shape[1]]
        spec = self._spec("decode", queries, cache, AttentionParams(1.0))
        return rotate_and_store(spec, NewTokens.of(projected, rotation, cache, pages, positions), cache)

    def store_and_decode(
        self,
        projected: Float[Array, "rows heads+2*kv_heads head_dim"],
        rotation: tuple[Array, Array],
        cache: KVPages,
        pages: Int[Array, " rows"],
        positions: Int[Array, " rows"],
        rows: PagedRows,
        params: AttentionParams,
        sinks: Sinks = None,
    ) -> tuple[Float[Array, "rows heads head_dim"], KVPages]:
        """`store` and then `decode`, as one kernel. Each row's token is its last, and no other row may read it."""
        if not self._fuses or params.latent_size:
            raise ValueError(f"{self.name} has no fused decode kernel here.")
        spec = self._spec("decode", projected[:, : -2 * cache.keys.shape[1]], cache, params)
        return store_and_decode(spec, NewTokens.of(projected, rotation, cache, pages, positions), cache, rows, sinks)

    def _spec(self, step: Step, queries: Array, cache: KVPages, params: AttentionParams) -> KernelSpec:
        heads = queries.shape[1]
        (_, kv_heads, page_size, head_dim) = cache.keys.shape
        if reason := self.unsupported(head_dim, queries.dtype, page_size, cache.keys.dtype, params):
            raise ValueError(f"{self.name}: {reason}.")
        if heads % kv_heads:
            raise ValueError(f"{heads} query heads cannot be shared out among {kv_heads} KV heads.")
        workload = Workload(step, head_dim, fp8_cache=cache.keys.dtype == FP8, latent=params.latent_size is not None)
        shape = heads, kv_heads, head_dim, page_size
        return KernelSpec(
            self.card,
            self.tiling(workload),
            params,
            *shape,
            queries.dtype,
            workload.fp8_cache,
            self.interpret,
            self._fuses,
        )
