"""Streaming a row's pages through a ring of shared-memory buffers.

A reader calls `begin` for a run of keys. Then, block after block, it calls `wait` and `release` for the keys and then
for the values. The two sides are refilled apart, so even a ring of one stage fetches one while the other is in use.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Int

from meshserve.kernels_pallas.mosaic.spec import KernelSpec, Ref, Scalar
from meshserve.kernels_pallas.paged import KVPages


class Side(IntEnum):
    KEYS = 0
    VALUES = 1


class KeyRun(NamedTuple):
    """Positions [start, stop) of one row and KV head. `start` is a whole number of blocks past the start of a page."""

    row: Scalar
    kv_head: Scalar
    start: Scalar
    stop: Scalar

    def blocks(self, spec: KernelSpec) -> Scalar:
        return pl.cdiv(self.stop - self.start, spec.tiling.keys)


def run_start(spec: KernelSpec, positions: Int[Array, "*shape"]) -> Int[Array, "*shape"]:
    """The start of the first page that a query at each position can see."""
    if spec.rule.window is None:
        return jnp.zeros_like(positions)
    first_visible = jnp.maximum(positions - spec.rule.window + 1, 0)
    return first_visible - lax.rem(first_visible, spec.page_size)


@dataclass(frozen=True)
class Ring(ABC):
    spec: KernelSpec
    cache: KVPages
    page_table: Ref
    buffers: Ref

    @classmethod
    def scratch(cls, spec: KernelSpec) -> tuple[Any, ...]:
        """What to allocate for the fields from `buffers` on."""
        return (spec.shared_heads(spec.tiling.stages * len(Side), spec.tiling.keys),)

    def begin(self, run: KeyRun) -> None:
        @pl.loop(0, jnp.minimum(run.blocks(self.spec), self.spec.tiling.stages))
        def _(block: Scalar) -> None:
            for side in Side:
                self._fetch(run, block, side)

    @abstractmethod
    def wait(self, run: KeyRun, block: Scalar, side: Side) -> Ref:
        """Returns the block's buffer, once it is full."""

    def release(self, run: KeyRun, block: Scalar, side: Side) -> None:
        # Pallas syncs the warpgroup before a copy, so no warp is still reading the buffer.
        successor = block + self.spec.tiling.stages
        pl.when(successor < run.blocks(self.spec))(partial(self._fetch, run, successor, side))

    @abstractmethod
    def _fetch(self, run: KeyRun, block: Scalar, side: Side) -> None: ...

    def _slot(self, block: Scalar, side: Side) -> Scalar:
        return lax.rem(block, self.spec.tiling.stages) * len(Side) + side.value

    def _copies(self, run: KeyRun, block: Scalar, side: Side) -> list[tuple[Ref, Ref]]:
        """The source and target of each copy of a block.

        Past the run's end the last copy is repeated. That stays inside the page table and fills the whole buffer:
        stale shared memory may hold a NaN, which a weight of zero would not cancel.
        """
        size, copies_per_page = self.spec.copy_keys, self.spec.page_size // self.spec.copy_keys
        first, last = lax.div(run.start + block * self.spec.tiling.keys, size), lax.div(run.stop - 1, size)
        pool: Ref = self.cache[side]
        buffer = self.buffers.at[self._slot(block, side)]

        def source(index: Scalar) -> Ref:
            page = pool.at[self.page_table[run.row, lax.div(index, copies_per_page)], run.kv_head]
            return page if copies_per_page == 1 else page.at[pl.ds(lax.rem(index, copies_per_page) * size, size)]

        return [
            (source(jnp.minimum(first + i, last)), buffer.at[pl.ds(i * size, size)])
            for i in range(self.spec.copies_per_block)
        ]


@dataclass(frozen=True)
class CpAsyncRing(Ring):
    """Before Hopper every thread copies its share, and can only wait for all but its newest copies."""

    def wait(self, run: KeyRun, block: Scalar, side: Side) -> Ref:
        stages = self.spec.tiling.stages
        newer_copies = (stages * len(Side) - 1) * self.spec.copies_per_block
        ring_is_full = block + stages < run.blocks(self.spec)
        lax.cond(ring_is_full, lambda: plgpu.wait_gmem_to_smem(newer_copies), lambda: plgpu.wait_gmem_to_smem(0))
        return self.buffers.at[self._slot(block, side)]

    def _fetch(self, run: KeyRun, block: Scalar, side: Side) -> None:
        for source, target in self._copies(run, block, side):
            plgpu.copy_gmem_to_smem(source, target, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)


@dataclass(frozen=True)
class TmaRing(Ring):
    """The copy engine fetches pages, and counts them on each buffer's barrier."""

    filled: Ref

    @classmethod
    def scratch(cls, spec: KernelSpec) -> tuple[Any, ...]:
        slots = spec.tiling.stages * len(Side)
        return *super().scratch(spec), plgpu.Barrier(num_arrivals=spec.copies_per_block, num_barriers=slots)

    def wait(self, run: KeyRun, block: Scalar, side: Side) -> Ref:
        slot = self._slot(block, side)
        plgpu.barrier_wait(self.filled.at[slot])
        return self.buffers.at[slot]

    def _fetch(self, run: KeyRun, block: Scalar, side: Side) -> None:
        self._start(self._copies(run, block, side), self._slot(block, side))

    def _start(self, copies: list[tuple[Ref, Ref]], slot: Scalar) -> None:
        for source, target in copies:
            plgpu.copy_gmem_to_smem(source, target, self.filled.at[slot])


@dataclass(frozen=True)
class SharedRing(TmaRing):
    """Read by several warpgroups, and filled by another that does nothing else.

    Readers call `open` once, first. The filler calls `fill` for each run that they read, and then `close`.
    """

    emptied: Ref

    @classmethod
    def scratch(cls, spec: KernelSpec) -> tuple[Any, ...]:
        slots = spec.tiling.stages * len(Side)
        return *super().scratch(spec), plgpu.Barrier(num_arrivals=spec.tiling.warpgroups, num_barriers=slots)

    def open(self) -> None:
        for slot in range(self.buffers.shape[0]):
            plgpu.barrier_arrive(self.emptied.at[slot])

    def begin(self, run: KeyRun) -> None:
        """The filler needs no prompting: it may already be a run ahead."""

    def release(self, run: KeyRun, block: Scalar, side: Side) -> None:
        plgpu.barrier_arrive(self.emptied.at[self._slot(block, side)])

    def fill(self, run: KeyRun) -> None:
        @pl.loop(0, run.blocks(self.spec))
        def _(block: Scalar) -> None:
            for side in Side:
                # Looking the pages up first hides that latency behind the wait.
                copies, slot = self._copies(run, block, side), self._slot(block, side)
                plgpu.barrier_wait(self.emptied.at[slot])
                self._start(copies, slot)

    def close(self) -> None:
        """A card does not mind barriers left with arrivals that nobody waited for, but JAX 0.11's interpreter does."""
        if self.spec.interpret:
            for slot in range(self.buffers.shape[0]):
                plgpu.barrier_wait(self.emptied.at[slot])


def private_ring(spec: KernelSpec) -> type[Ring]:
    """The ring for a warpgroup that fetches for itself. The interpreter has no cp.async."""
    return TmaRing if spec.card.has_tma or spec.interpret else CpAsyncRing
