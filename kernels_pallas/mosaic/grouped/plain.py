"""The grouped matmul kernel for 16-bit weights."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from meshserve.kernels_pallas.mosaic.card import Card
from meshserve.kernels_pallas.mosaic.matmul.epilogue import Sums
from meshserve.kernels_pallas.mosaic.matmul.mainloop import BlockScales, Operands, multiply_tiles
from meshserve.kernels_pallas.mosaic.matmul.plan import Plan
from meshserve.kernels_pallas.mosaic.spec import Ref
from meshserve.kernels_pallas.mosaic.tensor_cores import multiply_add


# Under jit, layers of one shape share a trace of the kernel.
@partial(jax.jit, static_argnames=("card", "dtype"))
def plain_matmul(
    card: Card,
    x: Float[Array, "tokens in"],
    weight: Float[Array, "stacked_out in"],
    group_sizes: Int[Array, " groups"],
    dtype: DTypeLike | None = None,
) -> Float[Array, "tokens out"]:
    groups = len(group_sizes)
    size = x.dtype.itemsize
    plan = Plan(card, len(x), len(weight) // groups, x.shape[1], 128, size, weight_bytes=size, groups=groups)
    operands = Operands(weight, jnp.pad(x, ((0, plan.padded_tokens - len(x)), (0, 0))))
    add_step = _add_with_wgmma if card.has_wgmma else _add_with_mma
    return multiply_tiles(plan, "grouped", add_step, operands, None, dtype or x.dtype, group_sizes)


def _add_with_wgmma(sums: Sums, step: Operands, _scales: BlockScales) -> Sums:
    def add(total: Ref) -> None:
        plgpu.wgmma(total, step.weight, step.x.transpose((1, 0)))

    return pl.run_state(add)(plgpu.ACC.init(sums))


def _add_with_mma(sums: Sums, step: Operands, _scales: BlockScales) -> Sums:
    weights = plgpu.load(step.weight, layout=plgpu.Layout.MMA_LHS(step.weight.dtype))
    return multiply_add(sums, weights, step.x.transpose((1, 0)))
