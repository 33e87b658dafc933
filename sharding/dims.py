"""How a dimension of any size is split over any number of devices.

Each device holds one run of the stored dimension, followed by zeros up to a common width. Zero weights add nothing to
a matmul, so the padded model computes what the stored one does.
"""

import itertools
from dataclasses import dataclass, replace

from jax.sharding import Mesh

from meshserve.helpers import cdiv
from meshserve.sharding.mesh import shard_count

# Tensor cores want 16-byte rows.
ALIGNMENT = 8


@dataclass(frozen=True)
class Dim:
    """One dimension of a weight, and the indices of it that each shard holds."""

    axis: str
    stored_size: int
    # The stored indices that each shard holds. Runs may repeat, or be empty.
    runs: tuple[range, ...]
    width: int
    # Whether it takes no room on a shard whose run is empty, where others are padded.
    exclusive: bool = False

    @property
    def size(self) -> int:
        return self.width * len(self.runs)

    def width_on(self, shard: int) -> int:
        return 0 if self.exclusive and not self.runs[shard] else self.width

    def times(self, unit: int) -> "Dim":
        """This dimension with each entry widened to `unit` entries, as a head is to its features."""
        runs = tuple(range(run.start * unit, run.stop * unit) for run in self.runs)
        return replace(self, stored_size=self.stored_size * unit, runs=runs, width=self.width * unit)

    def in_groups_of(self, unit: int) -> "Dim":
        """The reverse of `times`. `unit` must divide the width and the start of every run."""
        runs = tuple(range(run.start // unit, cdiv(run.stop, unit)) if run else range(0) for run in self.runs)
        return replace(self, stored_size=cdiv(self.stored_size, unit), runs=runs, width=self.width // unit)


def unsplit(size: int) -> Dim:
    return Dim("whole", size, (range(size),), size)


def stacked(*dims: Dim) -> tuple[Dim, ...]:
    """The same dimensions, where one stored tensor holds them end to end."""
    *starts, total = itertools.accumulate((dim.stored_size for dim in dims), initial=0)
    return tuple(
        Dim(dim.axis, total, tuple(range(start + run.start, start + run.stop) for run in dim.runs), dim.width)
        for dim, start in zip(dims, starts, strict=True)
    )


def split(mesh: Mesh, axis: str, size: int, alignment: int = ALIGNMENT) -> Dim:
    """Splits a dimension evenly, with all the padding at the end, so that every index keeps its place."""
    shards = shard_count(mesh, axis)
    if shards == 1:
        return Dim(axis, size, (range(size),), size)
    return _consecutive(axis, size, shards, width=cdiv(size, shards * alignment) * alignment)


def on_one_shard(mesh: Mesh, axis: str, size: int, shard: int) -> Dim:
    """A dimension that one shard holds whole, as under expert parallelism."""
    runs = tuple(range(size if number == shard else 0) for number in range(shard_count(mesh, axis)))
    return Dim(axis, size, runs, size, exclusive=True)


def split_heads(mesh: Mesh, heads: int, kv_heads: int) -> tuple[Dim, Dim]:
    """The query and KV heads, placed so that every query head is on a device with its KV head."""
    shards = shard_count(mesh, "heads")
    group = heads // kv_heads
    if shards <= kv_heads:
        kv = _consecutive("heads", kv_heads, shards, width=cdiv(kv_heads, shards))
        return kv.times(group), kv

    # More devices than KV heads: each is copied to several, which divide its query heads.
    copies = shards // kv_heads
    in_group = _consecutive("heads", group, copies, width=cdiv(group, copies))
    idle = (range(0),) * (shards - copies * kv_heads)
    query_runs = [range(h * group + run.start, h * group + run.stop) for h in range(kv_heads) for run in in_group.runs]
    kv_runs = [range(h, h + 1) for h in range(kv_heads) for _ in range(copies)]
    return Dim("heads", heads, (*query_runs, *idle), in_group.width), Dim("heads", kv_heads, (*kv_runs, *idle), 1)


def _consecutive(axis: str, size: int, shards: int, width: int) -> Dim:
    runs = tuple(range(min(i * width, size), min((i + 1) * width, size)) for i in range(shards))
    return Dim(axis, size, runs, width)
