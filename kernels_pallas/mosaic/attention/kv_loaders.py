"""Prefill's KV loaders, which bring a tile's keys and values into shared memory for the warpgroups that attend."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from meshserve.kernels_pallas.attention.interface import KVPages
from meshserve.kernels_pallas.mosaic.attention.pipelines import (
    Block,
    PageCopy,
    Pipeline,
    PipelineReader,
    Side,
    TmaPipeline,
)
from meshserve.kernels_pallas.mosaic.attention.widen import widen_block
from meshserve.kernels_pallas.mosaic.spec import KernelSpec, Ref, Scalar


class KeyRange(NamedTuple):
    """The keys at positions [start, stop) of one row and KV head. `start` is the start of a page."""

    page_table: Ref
    row: Scalar
    kv_head: Scalar
    start: Scalar
    stop: Scalar

    def blocks(self, spec: KernelSpec) -> Scalar:
        return pl.cdiv(self.stop - self.start, spec.tiling.keys)

    def copies(self, spec: KernelSpec, block: Scalar) -> list[PageCopy]:
        """The copies that load a block. Past the range's end the last is repeated, to stay inside the page table."""
        size = spec.copy_keys
        per_page = spec.page_size // spec.copy_keys
        first = lax.div(self.start + block * spec.tiling.keys, size)
        last = lax.div(self.stop - 1, size)
        indices = (jnp.minimum(first + i, last) for i in range(spec.copies_per_block))
        return [
            PageCopy(self.page_table[self.row, lax.div(index, per_page)], self.kv_head, lax.rem(index, per_page) * size)
            for index in indices
        ]

    def start_fetching(self, pipeline: Pipeline) -> None:
        blocks = self.blocks(pipeline.spec)

        @pl.loop(0, jnp.minimum(blocks, pipeline.stages))
        def _(number: Scalar) -> None:
            pipeline.fetch_both(self.copies(pipeline.spec, number), Block(number, blocks))


class KVLoader(Protocol):
    """Gives a warpgroup the blocks of a range of keys, in shared memory."""

    def begin(self, key_range: KeyRange) -> None: ...

    def reading(self, key_range: KeyRange, block: Scalar, side: Side) -> AbstractContextManager[Ref]:
        """The block's buffer, in the queries' type. Blocks are read in order, the keys before the values."""


@dataclass(frozen=True)
class SingleWarpgroupLoader:
    """The loader of a thread block with one warpgroup, which issues its own copies."""

    spec: KernelSpec
    reader: PipelineReader

    def begin(self, key_range: KeyRange) -> None:
        key_range.start_fetching(self.reader.pipeline)

    def reading(self, key_range: KeyRange, block: Scalar, side: Side) -> AbstractContextManager[Ref]:
        successor = key_range.copies(self.spec, block + self.reader.pipeline.stages)
        by_wgmma = self.spec.card.has_wgmma
        return self.reader.reading(Block(block, key_range.blocks(self.spec)), side, successor, by_wgmma=by_wgmma)


@dataclass(frozen=True)
class WarpSpecializedLoader:
    """The loader on Hopper, where a producer warpgroup does nothing but load for the consumers, which attend.

    Consumers call `open` once, first. The producer calls `fill` for each range that they read, and then `close`.
    """

    spec: KernelSpec
    pipeline: TmaPipeline  # Where pages land. For a 16-bit cache, its buffers are the consumers'.
    buffers: Ref
    filled: Ref
    emptied: Ref

    @classmethod
    def scratch(cls, spec: KernelSpec) -> tuple[Any, ...]:
        slots = spec.tiling.stages * spec.pools
        emptied = plgpu.Barrier(num_arrivals=spec.tiling.warpgroups, num_barriers=slots)
        if not spec.fp8_cache:
            return emptied, TmaPipeline.scratch(spec, spec.tiling.stages)
        widened = spec.shared_heads(slots, spec.tiling.keys), plgpu.Barrier(num_barriers=slots)
        return emptied, TmaPipeline.scratch(spec, stages=1), *widened

    @classmethod
    def over(
        cls, spec: KernelSpec, cache: KVPages, emptied: Ref, pipeline_scratch: tuple[Ref, Ref], *widened: Ref
    ) -> "WarpSpecializedLoader":
        """Builds it on the memory that was allocated for `scratch`."""
        buffers, filled = widened or pipeline_scratch
        return cls(spec, TmaPipeline(spec, cache, *pipeline_scratch), buffers, filled, emptied)

    def open(self) -> None:
        for slot in range(self.buffers.shape[0]):
            plgpu.barrier_arrive(self.emptied.at[slot])

    def begin(self, key_range: KeyRange) -> None:
        """Does nothing: the producer may already be a range ahead."""

    @contextmanager
    def reading(self, key_range: KeyRange, block: Scalar, side: Side) -> Iterator[Ref]:
        slot = Block(block, key_range.blocks(self.spec)).slot(self.spec, self.spec.tiling.stages, side)
        if side.opens_buffer(self.spec):
            plgpu.barrier_wait(self.filled.at[slot])
        yield self.buffers.at[slot]
        if side.closes_buffer(self.spec):
            plgpu.barrier_arrive(self.emptied.at[slot])

    def fill(self, key_range: KeyRange) -> None:
        if self.spec.fp8_cache:
            key_range.start_fetching(self.pipeline)

        @pl.loop(0, key_range.blocks(self.spec))
        def _(number: Scalar) -> None:
            for side in Side.fetched(self.spec):
                load = self._widen if self.spec.fp8_cache else self._fetch
                load(key_range, Block(number, key_range.blocks(self.spec)), side)

    def close(self) -> None:
        """Waits for the consumers' last arrivals. A card does not need that, but JAX 0.11's interpreter does."""
        if self.spec.interpret:
            for slot in range(self.buffers.shape[0]):
                plgpu.barrier_wait(self.emptied.at[slot])

    def _fetch(self, key_range: KeyRange, block: Block, side: Side) -> None:
        # Looking the pages up first hides that latency behind the wait.
        copies = key_range.copies(self.spec, block.number)
        plgpu.barrier_wait(self.emptied.at[block.slot(self.spec, self.spec.tiling.stages, side)])
        self.pipeline.fetch(copies, block, side)

    def _widen(self, key_range: KeyRange, block: Block, side: Side) -> None:
        slot = block.slot(self.spec, self.spec.tiling.stages, side)
        plgpu.barrier_wait(self.emptied.at[slot])
        # The producer has registers for 32 numbers a thread.
        keys_at_once = 32 if self.spec.head_dim <= 128 else 16
        widen_block(self.spec, self.pipeline.wait(block, side), self.buffers.at[slot], keys_at_once)
        plgpu.barrier_arrive(self.filled.at[slot])
        self.pipeline.refill(block, side, key_range.copies(self.spec, block.number + self.pipeline.stages))
