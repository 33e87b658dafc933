"""Weights that are declared before they are loaded, each with its shape, sharding and source in a checkpoint."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jax.typing import DTypeLike

from meshserve.kernels_pallas.fp8.interface import FP8
from meshserve.sharding.dims import ALIGNMENT, Dim
from meshserve.sharding.mesh import sharding


class WeightSlice(NamedTuple):
    """One stored tensor of a weight. A fused weight has several, stacked on each device along the first axis."""

    dims: tuple[Dim, ...]
    # The module that holds it in a checkpoint, where that is not the weight's own.
    module: str | None = None


class Weight(nnx.Param):
    """A parameter that knows which stored tensors it is made of. It holds only a shape until it is loaded."""

    slices: tuple[WeightSlice, ...]


@dataclass(frozen=True)
class Placement:
    """The mesh that a model's weights and KV cache live on, and their types."""

    mesh: Mesh
    dtype: np.dtype
    fp8_cache: bool = False
    # Matrices that are stored in this 16-bit type stay so on the device, and are widened as they are used.
    narrow_dtype: np.dtype | None = None
    # Whether each device has whole experts, and not a slice of every one.
    expert_parallel: bool = False
    # Each device's part of an MLP is a multiple of this, so that it holds whole groups of a 4-bit weight.
    mlp_alignment: int = ALIGNMENT

    @property
    def cache_dtype(self) -> np.dtype:
        return FP8 if self.fp8_cache else self.dtype

    def weight(self, *slices: WeightSlice, dtype: DTypeLike | None = None) -> Weight:
        """Declares a weight, with a shape and a sharding but no data yet."""
        dims = slices[0].dims
        # No shard has more rows than the first.
        rows = sum(each.dims[0].width_on(0) for each in slices) * len(dims[0].runs)
        shape = (rows, *(dim.size for dim in dims[1:]))
        on_mesh = sharding(self.mesh, *(dim.axis for dim in dims))
        return Weight(jax.ShapeDtypeStruct(shape, dtype or self.dtype, sharding=on_mesh), slices=slices)
