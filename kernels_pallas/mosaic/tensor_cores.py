"""Prefill's two matmuls, queries by keys and weights by values, with wgmma and with mma."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from meshserve.kernels_pallas.mosaic.spec import KernelSpec, Layout, Ref
from meshserve.kernels_pallas.mosaic.tiling import ELEMENT_BYTES

Scores = Float[Array, "queries keys"]
Outputs = Float[Array, "queries columns"]

_MMA_DEPTH = 16


@dataclass(frozen=True)
class Wgmma:
    """Hopper's asynchronous matmuls, which read keys and values straight from shared memory."""

    spec: KernelSpec

    @property
    def layout(self) -> Layout:
        return plgpu.Layout.WGMMA

    def score(self, queries: Ref, keys: Ref, meanwhile: Callable[[], None]) -> Scores:
        if self.spec.is_wide:
            # With known addresses, the descriptors of its many steps are hoisted out of the caller's loop, and spill.
            columns = pl.ds(lax.optimization_barrier(jnp.int32(0)) * self.spec.head_dim, self.spec.head_dim)
            queries = queries.at[:, columns]
            keys = keys.at[:, columns]

        def multiply(scores: Ref) -> Scores:
            plgpu.wgmma(scores, queries, keys.transpose((1, 0)))
            meanwhile()
            return scores[...]

        return pl.run_scoped(multiply, plgpu.ACC((queries.shape[0], keys.shape[0]), jnp.float32))

    def accumulate(self, outputs: Outputs, weights: Scores, values: Ref) -> Outputs:
        if self.spec.interpret and jax.__version_info__ < (0, 12):  # That interpreter has no wgmma from registers.
            outputs = Mma(self.spec).accumulate(outputs, weights, values)
            self.spec.fence()
            return outputs
        return pl.run_state(lambda total: plgpu.wgmma(total, weights, values))(plgpu.ACC.init(outputs))


@dataclass(frozen=True)
class Mma:
    """The synchronous matmuls of every card since Ampere, which take their operands from registers.

    Operands are loaded a slice at a time: whole, they would not fit beside the outputs.
    """

    spec: KernelSpec

    @property
    def layout(self) -> Layout:
        return plgpu.Layout.MMA_ACC(self.spec.dtype)

    def score(self, queries: Ref, keys: Ref, meanwhile: Callable[[], None]) -> Scores:
        scores = plgpu.layout_cast(jnp.zeros((queries.shape[0], keys.shape[0]), jnp.float32), self.layout)
        depth = self.spec.swizzle // ELEMENT_BYTES
        for start in range(0, self.spec.head_dim, depth):
            left = plgpu.load(queries.at[:, start : start + depth], layout=plgpu.Layout.MMA_LHS(self.spec.dtype))
            scores = self._multiply_add(scores, left, keys.at[:, start : start + depth].transpose((1, 0)))
        meanwhile()
        return scores

    def accumulate(self, outputs: Outputs, weights: Scores, values: Ref) -> Outputs:
        weights = self._as_left_operand(weights)
        for start in range(0, values.shape[0], _MMA_DEPTH):
            keys = slice(start, start + _MMA_DEPTH)
            outputs = self._multiply_add(outputs, weights[:, keys], values.at[keys])
        return outputs

    def _multiply_add(self, total: Array, left: Array, right_tile: Ref) -> Array:
        return multiply_add(total, left, right_tile, self.spec.interpret is not None)

    def _as_left_operand(self, weights: Scores) -> Scores:
        """Relabels the registers. Each thread already holds the right elements, but Pallas has no such cast."""
        if self.spec.interpret:
            return weights
        left = plgpu.Layout.MMA_LHS(self.spec.dtype)
        result_type = plgpu.ShapeDtypeStruct(weights.shape, weights.dtype, left)

        @plgpu.inline_mgpu(arg_types=(self.layout,), return_type=result_type)
        def relabel(_: Any, weights: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
            layout = left.to_mgpu()
            registers = weights.registers.reshape(layout.registers_shape(weights.shape))
            return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)

        return relabel(weights)


def multiply_add(total: Array, left: Array, right_tile: Ref, interpret: bool = False) -> Array:
    """`total + left @ right_tile` with mma, for a tile in shared memory."""
    return mma(total, left, plgpu.load(right_tile, layout=plgpu.Layout.MMA_RHS(right_tile.dtype)), interpret)


def mma(total: Array, left: Array, right: Array, interpret: bool) -> Array:
    if interpret:  # It has no mma.
        return total + jnp.dot(left.astype(jnp.float32), right.astype(jnp.float32))
    return plgpu.mma(total, left, right)


def matmuls_for(spec: KernelSpec) -> Wgmma | Mma:
    return Wgmma(spec) if spec.card.has_wgmma else Mma(spec)
