"""The barriers between a thread block's two warpgroups: ping-pong on the tensor cores, or around shared queries."""

from dataclasses import dataclass

from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from meshserve.kernels_pallas.mosaic.spec import Ref, Scalar


class WarpgroupBarrier:
    """The points at which a warpgroup may wait for another. This base is for a lone warpgroup, which never waits."""

    def join(self) -> None:
        """Called before a range of keys."""

    def swap(self) -> None:
        """Called when the warpgroup has queued its matmuls, and again before it queues the next."""

    def leave(self) -> None:
        """Called after a range of keys."""


@dataclass(frozen=True)
class PingPongBarrier(WarpgroupBarrier):
    """Keeps two warpgroups half a block apart: one multiplies while the other computes its softmax."""

    warpgroup: Scalar
    barrier: Ref

    def join(self) -> None:
        pl.when(self.warpgroup == 1)(self.swap)

    def swap(self) -> None:
        _meet(self.barrier)

    def leave(self) -> None:
        pl.when(self.warpgroup == 0)(self.swap)


@dataclass(frozen=True)
class SharedQueriesBarrier(WarpgroupBarrier):
    """For two warpgroups that read one tile of queries, of which each loads a part and later overwrites it.

    They do not ping-pong. That holds each buffer for longer, and a wide head leaves room for too few.
    """

    barrier: Ref

    def join(self) -> None:
        _meet(self.barrier)

    def leave(self) -> None:
        _meet(self.barrier)


def _meet(barrier: Ref) -> None:
    plgpu.barrier_arrive(barrier)
    plgpu.barrier_wait(barrier)
