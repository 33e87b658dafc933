"""The kernels behind the `PagedAttention` protocol."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from meshserve.kernels_pallas.mosaic.card import Card
from meshserve.kernels_pallas.mosaic.decode import decode
from meshserve.kernels_pallas.mosaic.prefill import prefill
from meshserve.kernels_pallas.mosaic.spec import KernelSpec
from meshserve.kernels_pallas.mosaic.tiling import Tiling, decode_tiling, prefill_tiling
from meshserve.kernels_pallas.paged import KVPages, PagedRows, ScoreRule

HEAD_DIMS = 64, 96, 128, 256
PAGE_SIZES = 16, 32, 64


@dataclass(frozen=True)
class MosaicAttention:
    card: Card
    # Runs the kernels on the CPU.
    interpret: plgpu.InterpretGPUParams | None = None
    # These replace the block sizes chosen for the card.
    decode_tiling: Tiling | None = None
    prefill_tiling: Tiling | None = None

    def __post_init__(self) -> None:
        if self.decode_tiling and self.decode_tiling.warpgroups > 1:
            raise ValueError("Decode runs one warpgroup a block.")
        if self.prefill_tiling and self.prefill_tiling.warpgroups > 1 and not self.card.has_wgmma:
            raise ValueError("Prefill runs two warpgroups a block only on Hopper.")
        if self.card.has_wgmma and any(t and t.keys < 64 for t in (self.decode_tiling, self.prefill_tiling)):
            raise ValueError("wgmma needs blocks of at least 64 keys.")

    @property
    def name(self) -> str:
        return f"Mosaic GPU ({'wgmma' if self.card.has_wgmma else 'mma'})"

    @property
    def interpreted(self) -> bool:
        return self.interpret is not None

    def unsupported(
        self, head_dim: int, dtype: DTypeLike, page_size: int, cache_dtype: DTypeLike | None = None
    ) -> str | None:
        """Why the kernels cannot serve this case, if they cannot."""
        if reason := self.card.unsupported(dtype):
            return reason
        if cache_dtype is not None and jnp.dtype(cache_dtype) != jnp.dtype(dtype):
            return f"the kernels take a cache of the queries' type, not {jnp.dtype(cache_dtype).name}"
        if head_dim not in HEAD_DIMS:
            return f"the kernels take head sizes {HEAD_DIMS}, not {head_dim}"
        if page_size not in PAGE_SIZES:
            return f"the kernels take page sizes {PAGE_SIZES}, not {page_size}"
        needed = max(tiling.shared_bytes(head_dim) for tiling in self.tilings(head_dim))
        if needed > self.card.shared_bytes:
            return f"the kernels need {needed} bytes of shared memory, and the card has {self.card.shared_bytes}"
        return None

    def tilings(self, head_dim: int) -> tuple[Tiling, Tiling]:
        """The block sizes of decode and of prefill."""
        return (
            self.decode_tiling or decode_tiling(self.card, head_dim),
            self.prefill_tiling or prefill_tiling(self.card, head_dim),
        )

    def decode(
        self, queries: Float[Array, "rows heads head_dim"], cache: KVPages, rows: PagedRows, rule: ScoreRule
    ) -> Float[Array, "rows heads head_dim"]:
        tiling, _ = self.tilings(queries.shape[-1])
        return decode(self._spec(tiling, queries, cache, rule), queries, cache, rows)

    def prefill(
        self, queries: Float[Array, "tokens heads head_dim"], cache: KVPages, rows: PagedRows, rule: ScoreRule
    ) -> Float[Array, "tokens heads head_dim"]:
        _, tiling = self.tilings(queries.shape[-1])
        return prefill(self._spec(tiling, queries, cache, rule), queries, cache, rows)

    def _spec(self, tiling: Tiling, queries: Array, cache: KVPages, rule: ScoreRule) -> KernelSpec:
        heads, (_, kv_heads, page_size, head_dim) = queries.shape[1], cache.keys.shape
        if reason := self.unsupported(head_dim, queries.dtype, page_size):
            raise ValueError(f"{self.name}: {reason}.")
        if cache.keys.dtype != queries.dtype:
            raise ValueError(f"The queries are {queries.dtype}, but the cache is {cache.keys.dtype}.")
        if heads % kv_heads:
            raise ValueError(f"{heads} query heads cannot be shared out among {kv_heads} KV heads.")
        return KernelSpec(self.card, tiling, rule, heads, kv_heads, head_dim, page_size, queries.dtype, self.interpret)
