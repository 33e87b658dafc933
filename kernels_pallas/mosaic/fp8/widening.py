"""The matmul kernel for 16-bit activations and FP8 weights, which it widens in registers and multiplies with mma."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from meshserve.kernels_pallas.mosaic.card import Card
from meshserve.kernels_pallas.mosaic.fp8.bits import widen
from meshserve.kernels_pallas.mosaic.matmul.epilogue import Sums
from meshserve.kernels_pallas.mosaic.matmul.mainloop import BlockScales, Operands, multiply_tiles, zero_sums
from meshserve.kernels_pallas.mosaic.matmul.plan import BLOCK, HALF_BLOCK, Plan
from meshserve.kernels_pallas.mosaic.tensor_cores import multiply_add

_HALF = BLOCK // 2


# Under jit, layers of one shape share a trace of the kernel.
@partial(jax.jit, static_argnames=("card", "dtype"))
def widening_matmul(
    card: Card,
    x: Float[Array, "tokens in"],
    weight: Float[Array, "stacked_out in"],
    scale: Float[Array, "row_blocks column_blocks"],
    dtype: DTypeLike,
    group_sizes: Int[Array, " groups"] | None = None,
) -> Float[Array, "tokens out"]:
    """`x @ weight.T`, scaled. With `group_sizes` it is a grouped matmul, whose weights and scales are stacked."""
    groups = 1 if group_sizes is None else len(group_sizes)
    if scale.shape[1] == 1:
        scale = jnp.repeat(scale[:, 0], len(weight) // len(scale))
    # Block scales need a second set of sums. A lone step is compiled without a loop, and needs more registers too.
    most_tokens = 128 if scale.ndim == 1 and x.shape[1] > BLOCK else 64
    outputs = len(weight) // groups
    plan = Plan(card, len(x), outputs, x.shape[1], most_tokens, x.dtype.itemsize, groups=groups)
    # Widening separates a step's even columns from its odd ones. Ordering x to match is cheaper than mixing them again.
    reordered = x.reshape(len(x), -1, _HALF, 2).swapaxes(2, 3).reshape(x.shape)
    operands = Operands(weight, jnp.pad(reordered, ((0, plan.padded_tokens - len(x)), (0, 0))))
    return multiply_tiles(plan, "fp8_widening", partial(_add_step, plan), operands, scale, dtype, group_sizes)


def _add_step(plan: Plan, sums: Sums, step: Operands, block_scales: BlockScales) -> Sums:
    if not block_scales:
        return _add_unscaled(sums, step)
    unscaled = _add_unscaled(zero_sums(plan), step)
    return sums + jnp.concatenate([unscaled[:HALF_BLOCK] * block_scales[0], unscaled[HALF_BLOCK:] * block_scales[-1]])


def _add_unscaled(sums: Sums, step: Operands) -> Sums:
    codes = plgpu.load(step.weight, layout=plgpu.Layout.MMA_LHS(step.weight.dtype))
    for start, weights in zip((0, _HALF), widen(codes, step.x.dtype), strict=True):
        sums = multiply_add(sums, weights, step.x.at[:, start : start + _HALF].transpose((1, 0)))
    return sums
