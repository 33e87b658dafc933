"""What the encoders of whole images share: patches with their places in the image, and attention among them."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from meshserve.kernels_pallas.attention.segments import CPU_TILE, GPU_TILE, segment_attention
from meshserve.sharding.mesh import partition, platform


class Patches(NamedTuple):
    """An image's patches, square by square, and then padding."""

    pixels: Float[Array, "patches size size 3"]
    rows: Int[Array, " patches"]
    columns: Int[Array, " patches"]
    # Zero for the image's own, and -1 for padding.
    segments: Int[Array, " patches"]

    @classmethod
    def of(cls, tiles: Float[Array, "tiles squares side side 3"], grid: Int[Array, " 2"], merge: int) -> "Patches":
        size = tiles.shape[2] // merge
        pixels = tiles.reshape(-1, merge, size, merge, size, 3).swapaxes(2, 3).reshape(-1, size, size, 3)
        square, within = jnp.divmod(jnp.arange(len(pixels)), merge**2)
        rows = square // grid[1] * merge + within // merge
        columns = square % grid[1] * merge + within % merge
        return cls(pixels, rows, columns, jnp.where(square < grid[0] * grid[1], 0, -1))


def axial_angles(coordinates: Int[Array, " patches"], head_dim: int, theta: float) -> Float[Array, "patches 1 quarter"]:
    """The angles of the half of a head that rope turns by one coordinate."""
    frequencies = 1 / (theta ** (np.arange(0, head_dim // 2, 2) / (head_dim // 2))).astype(np.float32)
    return coordinates[:, None, None].astype(jnp.float32) * frequencies


def attend(mesh: Mesh, qkv: list[Array], segments: Array, scale: float) -> Float[Array, "patches heads*head_dim"]:
    """Bidirectional attention within segments, split over the mesh by heads."""
    kernel: Any = functools.partial(
        segment_attention, scale=scale, tile=CPU_TILE if platform(mesh) == "cpu" else GPU_TILE
    )
    by_head = partition(None, "heads")
    in_specs = by_head, by_head, by_head, partition()
    attended = jax.shard_map(kernel, mesh=mesh, in_specs=in_specs, out_specs=by_head, check_vma=False)(*qkv, segments)
    return attended.reshape(len(segments), -1)
