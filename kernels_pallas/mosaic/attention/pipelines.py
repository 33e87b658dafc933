"""The shared-memory pipelines that stream pages of keys and values from the cache, with cp.async or TMA.

Block after block, a reader takes the keys and then the values. The two are refilled separately, so even a pipeline of
one stage fetches one while the other is in use. In latent attention they are one buffer, which is fetched once.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from meshserve.kernels_pallas.attention.interface import KVPages
from meshserve.kernels_pallas.mosaic.attention.widen import widen_block
from meshserve.kernels_pallas.mosaic.spec import KernelSpec, Ref, Scalar


class Side(IntEnum):
    """Keys or values: an index into `KVPages`, and into each stage's pair of buffers."""

    KEYS = 0
    VALUES = 1

    @classmethod
    def fetched(cls, spec: KernelSpec) -> list["Side"]:
        """Those that have a buffer of their own."""
        return list(cls)[: spec.pools]

    def opens_buffer(self, spec: KernelSpec) -> bool:
        """Whether this side is the first to read its buffer."""
        return spec.pools > 1 or self is Side.KEYS

    def closes_buffer(self, spec: KernelSpec) -> bool:
        """Whether this side is the last to read its buffer."""
        return spec.pools > 1 or self is Side.VALUES


class PageCopy(NamedTuple):
    """What one copy moves: a page, unless a block is smaller.

    A block's copies must fill its buffer: stale shared memory may hold a NaN, which a weight of zero would not cancel.
    """

    page: Scalar
    kv_head: Scalar
    first_key: Scalar | int = 0


class Block(NamedTuple):
    """One of the consecutively numbered blocks that pass through a pipeline."""

    number: Scalar
    stop: Scalar

    @property
    def exists(self) -> Scalar:
        return self.number < self.stop

    def later(self, count: int) -> "Block":
        return Block(self.number + count, self.stop)

    def slot(self, spec: KernelSpec, stages: int, side: Side) -> Scalar:
        return lax.rem(self.number, stages) * spec.pools + side.value % spec.pools


@dataclass(frozen=True)
class Pipeline(ABC):
    """A circular buffer in shared memory, of a few stages that each hold a block's keys and values.

    Its user starts with `fetch_both` for as many blocks as there are stages.
    """

    spec: KernelSpec
    cache: KVPages
    buffers: Ref

    @classmethod
    def scratch(cls, spec: KernelSpec, stages: int) -> tuple[Any, ...]:
        """What to allocate for the fields from `buffers` on."""
        return (spec.shared_pages(stages * spec.pools, spec.tiling.keys),)

    @property
    def stages(self) -> int:
        return self.buffers.shape[0] // self.spec.pools

    def fetch_both(self, copies: list[PageCopy], block: Block) -> None:
        for side in Side.fetched(self.spec):
            self.fetch(copies, block, side)

    def fetch(self, copies: list[PageCopy], block: Block, side: Side) -> None:
        # Pallas syncs the warpgroup before a copy, so no warp is still reading the buffer.
        slot = block.slot(self.spec, self.stages, side)
        size = self.spec.copy_keys
        pool: Ref = self.cache[side % self.spec.pools]
        for i, copy in enumerate(copies):
            page = pool.at[copy.page, copy.kv_head]
            source = page if size == self.spec.page_size else page.at[pl.ds(copy.first_key, size)]
            self._copy(source, self.buffers.at[slot].at[pl.ds(i * size, size)], slot)

    def buffer(self, block: Block, side: Side) -> Ref:
        return self.buffers.at[block.slot(self.spec, self.stages, side)]

    @abstractmethod
    def wait(self, block: Block, side: Side) -> Ref:
        """Returns the block's buffer, once it is full."""

    def refill(self, block: Block, side: Side, successor: list[PageCopy]) -> None:
        """Starts loading the block that is `stages` later, if there is one, into this block's buffer."""
        later = block.later(self.stages)
        pl.when(later.exists)(partial(self.fetch, successor, later, side))

    @abstractmethod
    def _copy(self, source: Ref, target: Ref, slot: Scalar) -> None: ...


@dataclass(frozen=True)
class CpAsyncPipeline(Pipeline):
    """The pipeline before Hopper: every thread copies a part, and can only wait for all but its newest copies."""

    def wait(self, block: Block, side: Side) -> Ref:
        newer_copies = (self.stages * self.spec.pools - 1) * self.spec.copies_per_block
        is_full = block.later(self.stages).exists
        lax.cond(is_full, lambda: plgpu.wait_gmem_to_smem(newer_copies), lambda: plgpu.wait_gmem_to_smem(0))
        return self.buffer(block, side)

    def _copy(self, source: Ref, target: Ref, slot: Scalar) -> None:
        plgpu.copy_gmem_to_smem(source, target, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)


@dataclass(frozen=True)
class TmaPipeline(Pipeline):
    """The pipeline from Hopper on: TMA fetches pages, and counts them on each buffer's barrier."""

    filled: Ref

    @classmethod
    def scratch(cls, spec: KernelSpec, stages: int) -> tuple[Any, ...]:
        filled = plgpu.Barrier(num_arrivals=spec.copies_per_block, num_barriers=stages * spec.pools)
        return *super().scratch(spec, stages), filled

    def wait(self, block: Block, side: Side) -> Ref:
        slot = block.slot(self.spec, self.stages, side)
        plgpu.barrier_wait(self.filled.at[slot])
        return self.buffers.at[slot]

    def _copy(self, source: Ref, target: Ref, slot: Scalar) -> None:
        plgpu.copy_gmem_to_smem(source, target, self.filled.at[slot])


@dataclass(frozen=True)
class PipelineReader:
    """Hands a pipeline's blocks to the warpgroup that fetched them, in the queries' type."""

    pipeline: Pipeline
    widened: Ref | None = None  # Only for an FP8 cache.

    @classmethod
    def scratch(cls, spec: KernelSpec) -> tuple[Any, ...]:
        widened = [spec.shared_heads(spec.tiling.keys)] if spec.fp8_cache else []
        return _pipeline_type(spec).scratch(spec, spec.tiling.stages), *widened

    @classmethod
    def over(
        cls, spec: KernelSpec, cache: KVPages, pipeline_scratch: tuple[Ref, ...], *widened: Ref
    ) -> "PipelineReader":
        """Builds it on the memory that was allocated for `scratch`."""
        return cls(_pipeline_type(spec)(spec, cache, *pipeline_scratch), *widened)

    @contextmanager
    def reading(self, block: Block, side: Side, successor: list[PageCopy], *, by_wgmma: bool = False) -> Iterator[Ref]:
        """Gives the block's buffer once it is full. `successor` refills it as soon as it has been read."""
        pipeline = self.pipeline
        spec = pipeline.spec
        if self.widened is None:
            yield pipeline.wait(block, side) if side.opens_buffer(spec) else pipeline.buffer(block, side)
            if side.closes_buffer(spec):
                if not by_wgmma:
                    spec.fence()
                pipeline.refill(block, side, successor)
        else:
            if side.opens_buffer(spec):
                widen_block(spec, pipeline.wait(block, side), self.widened, keys_at_once=32)
                pipeline.refill(block, side, successor)
            yield self.widened


def _pipeline_type(spec: KernelSpec) -> type[Pipeline]:
    """TMA where the card has it, and in the interpreter, which has no cp.async."""
    return TmaPipeline if spec.card.has_tma or spec.interpret else CpAsyncPipeline
