"""The shared-memory pipeline that streams a matmul's operands, with cp.async or TMA."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from meshserve.kernels_pallas.mosaic.matmul.panels import copy_panels
from meshserve.kernels_pallas.mosaic.matmul.plan import Plan
from meshserve.kernels_pallas.mosaic.spec import Ref, Scalar


@dataclass(frozen=True)
class OperandPipeline:
    """Buffers that hold the operands of the next few steps of a thread block's main loop.

    A reader calls `begin`, and then `wait` and `release` for each step from `start`, short of `stop`.
    """

    plan: Plan
    start: Scalar
    stop: Scalar
    # What a step copies into each of the buffers. Panels cannot be first, since their copy does not sync.
    sources: Callable[[Scalar], Sequence[Ref]]
    buffers: Sequence[Ref]
    filled: Ref | None  # The copy engine's barriers. cp.async has none.

    def begin(self) -> None:
        pl.loop(self.start, jnp.minimum(self.start + self.plan.stages, self.stop))(self._fetch)

    def wait(self, step: Scalar) -> list[Ref]:
        """Returns the step's buffers, once they are full."""
        if self.filled is None:
            # A thread can only wait for all but its newest copies.
            newer_copies = (self.plan.stages - 1) * len(self.buffers)
            is_full = step + self.plan.stages <= self.stop
            lax.cond(is_full, lambda: plgpu.wait_gmem_to_smem(newer_copies), lambda: plgpu.wait_gmem_to_smem(0))
        else:
            plgpu.barrier_wait(self.filled.at[self._slot(step)])
        return [buffer.at[self._slot(step)] for buffer in self.buffers]

    def release(self, step: Scalar) -> None:
        if self.filled is not None:
            plgpu.commit_smem()  # The copy engine needs a fence before it refills what ordinary loads have read.
        # Pallas syncs the warpgroup before a copy, so no warp is still reading the buffers.
        successor = step + self.plan.stages
        pl.when(successor < self.stop)(partial(self._fetch, successor))

    def _fetch(self, step: Scalar) -> None:
        slot = self._slot(step)
        for source, buffer in zip(self.sources(step), self.buffers, strict=True):
            if self.filled is not None:
                plgpu.copy_gmem_to_smem(source, buffer.at[slot], self.filled.at[slot])
            elif len(source.shape) == 3:
                copy_panels(source, buffer.at[slot])
            else:
                plgpu.copy_gmem_to_smem(source, buffer.at[slot], oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)

    def _slot(self, step: Scalar) -> Scalar:
        return lax.rem(step, self.plan.stages)
