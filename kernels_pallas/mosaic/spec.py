"""What is fixed when an attention kernel is compiled, and the types and launcher that all the kernels share."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from meshserve.kernels_pallas.attention.interface import AttentionParams
from meshserve.kernels_pallas.fp8.interface import FP8
from meshserve.kernels_pallas.mosaic.card import Card
from meshserve.kernels_pallas.mosaic.tiling import ELEMENT_BYTES, WARPGROUP_COLUMNS, Step, Tiling, Workload

# Pallas has no public types for these.
Ref = Any
Layout = Any

Scalar = Int[Array, ""]

MMA_COLUMNS = 8
_NARROWEST_SWIZZLE = 32


@dataclass(frozen=True)
class KernelSpec:
    """An attention kernel's card, block sizes and layer shape, and the sizes that follow from them."""

    card: Card
    tiling: Tiling
    params: AttentionParams
    heads: int
    kv_heads: int
    head_dim: int
    page_size: int
    dtype: DTypeLike
    fp8_cache: bool
    interpret: plgpu.InterpretGPUParams | None
    # Whether decode merges the rows that it splits itself, with no second kernel.
    fused: bool = False

    def workload(self, step: Step) -> Workload:
        return Workload(step, self.head_dim, self.fp8_cache, latent=self.params.latent_size is not None)

    @property
    def is_wide(self) -> bool:
        return self.workload("prefill").is_wide

    @property
    def pools(self) -> int:
        return self.workload("prefill").pools

    @property
    def value_dim(self) -> int:
        """The width of a head's values and outputs."""
        return self.params.latent_size or self.head_dim

    @property
    def strip_columns(self) -> int:
        """The columns of the outputs that one warpgroup computes in prefill."""
        return min(self.value_dim, WARPGROUP_COLUMNS)

    @property
    def tile_queries(self) -> int:
        """The queries of a prefill tile."""
        return self.tiling.queries(self.workload("prefill"))

    @property
    def tile_blocks(self) -> int:
        """The thread blocks of a prefill tile and KV head. A lone warpgroup takes only one strip of a wide head."""
        return self.value_dim // self.strip_columns if self.tiling.warpgroups == 1 else 1

    @property
    def group(self) -> int:
        """The query heads that share a KV head."""
        return self.heads // self.kv_heads

    @property
    def all_heads(self) -> int:
        """The heads of a token's queries, keys and values together."""
        return self.heads + 2 * self.kv_heads

    @property
    def decode_queries(self) -> int:
        """The query heads that a decode block attends with, counting padding."""
        tiles = pl.cdiv(self.group, self.workload("decode").most_decode_queries)
        return pl.cdiv(self.group, tiles * MMA_COLUMNS) * MMA_COLUMNS

    @property
    def decode_tiles(self) -> int:
        """The decode blocks that a group's query heads take."""
        return pl.cdiv(self.group, self.decode_queries)

    @property
    def decode_workers(self) -> int:
        """The splits that a decode step's keys are cut into."""
        return max(self.resident_blocks // (self.kv_heads * self.decode_tiles), 1)

    @property
    def padded_group(self) -> int:
        return self.decode_tiles * self.decode_queries

    @property
    def padded_heads(self) -> int:
        return self.kv_heads * self.padded_group

    @property
    def resident_blocks(self) -> int:
        """The thread blocks that fill the card."""
        return self.card.multiprocessors * self.tiling.residents

    @property
    def copy_keys(self) -> int:
        """The keys that one copy moves: a page, unless a block is smaller."""
        return min(self.page_size, self.tiling.keys)

    @property
    def copies_per_block(self) -> int:
        return self.tiling.keys // self.copy_keys

    @property
    def swizzle(self) -> int:
        """The width in bytes of a shared-memory tile: the widest that divides a head."""
        # cp.async divides a page among four warps, so it needs an even number of tiles across.
        tiles_across = 1 if self.card.has_tma else 2
        return math.gcd(128, self.head_dim * ELEMENT_BYTES // tiles_across)

    def shared_heads(self, *shape: int) -> Any:
        """Shared memory for `shape` heads, laid out as the tensor cores read it."""
        return swizzled((*shape, self.head_dim), self.dtype, self.swizzle)

    def shared_pages(self, *shape: int) -> Any:
        """`shared_heads` in the cache's type. An FP8 tile has the same elements as the one that it is widened into."""
        if not self.fp8_cache:
            return self.shared_heads(*shape)
        shape = (*shape, self.head_dim)
        swizzle = self.swizzle // ELEMENT_BYTES
        return swizzled(shape, FP8, swizzle) if swizzle >= _NARROWEST_SWIZZLE else plgpu.SMEM(shape, FP8)

    def first_visible_page(self, positions: Int[Array, "*shape"]) -> Int[Array, "*shape"]:
        """The position at which the first page that each query can see starts."""
        if self.params.window is None:
            return jnp.zeros_like(positions)
        first_visible = jnp.maximum(positions - self.params.window + 1, 0)
        return first_visible - lax.rem(first_visible, self.page_size)

    def fence(self) -> None:
        """Orders ordinary loads and stores in shared memory before what the copy engine or wgmma does there next."""
        if self.card.has_tma or self.interpret:
            plgpu.commit_smem()

    def kernel(self, body: Callable[..., None], **options: Any) -> Callable[..., Any]:
        return lane_kernel(body, interpret=self.interpret, **options)


def swizzled(shape: tuple[int, ...], dtype: DTypeLike, swizzle: int) -> Any:
    """Shared memory in tiles of 8 rows and `swizzle` bytes."""
    transforms = (
        plgpu.TilingTransform((8, swizzle // jnp.dtype(dtype).itemsize)),  # type: ignore[abstract]
        plgpu.SwizzleTransform(swizzle),  # type: ignore[abstract]
    )
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def lane_kernel(body: Callable[..., None], reduction_bytes: int = 0, **options: Any) -> Callable[..., Any]:
    # Lane semantics takes register layouts as written, where the default would infer them.
    # Only a reduction across warps needs scratch.
    params = plgpu.CompilerParams(
        lowering_semantics=plgpu.LoweringSemantics.Lane, approx_math=True, reduction_scratch_bytes=reduction_bytes
    )
    return plgpu.kernel(body, compiler_params=params, **options)
