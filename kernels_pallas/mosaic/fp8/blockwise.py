"""The FP8 x FP8 matmul kernel for Hopper, where both sides have a scale for every 128 inputs."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from meshserve.kernels_pallas.fp8.interface import FP8, quantize
from meshserve.kernels_pallas.mosaic.card import Card
from meshserve.kernels_pallas.mosaic.matmul.epilogue import SUMS_LAYOUT, Sums
from meshserve.kernels_pallas.mosaic.matmul.mainloop import BlockScales, Operands, multiply_tiles
from meshserve.kernels_pallas.mosaic.matmul.plan import BLOCK, HALF_BLOCK, Plan
from meshserve.kernels_pallas.mosaic.spec import Ref

_FEWEST_SCALES = 32  # Pallas copies multiples of 128 bytes.


# Under jit, layers of one shape share a trace of the kernel.
@partial(jax.jit, static_argnames=("card", "cap", "dtype"))
def blockwise_matmul(
    card: Card,
    x: Float[Array, "tokens in"],
    weight: Float[Array, "out in"],
    scale: Float[Array, "row_blocks column_blocks"],
    cap: float | None,
    dtype: DTypeLike,
) -> Float[Array, "tokens out"]:
    plan = Plan(card, len(x), len(weight), x.shape[1], most_tokens=128, activation_bytes=FP8.itemsize)
    padded = jnp.pad(x, ((0, plan.padded_tokens - len(x)), (0, 0)))
    rounded, token_scales = quantize(padded.reshape(-1, plan.steps, BLOCK), cap)
    token_scales = token_scales.reshape(plan.token_tiles, plan.tile_tokens, plan.steps).swapaxes(1, 2)
    token_scales = jnp.pad(token_scales, ((0, 0), (0, 0), (0, max(_FEWEST_SCALES - plan.tile_tokens, 0))))
    operands = Operands(weight, rounded.reshape(padded.shape), token_scales)
    return multiply_tiles(plan, "fp8_blockwise", _add_step, operands, scale, dtype)


def _add_step(sums: Sums, step: Operands, block_scales: BlockScales) -> Sums:
    shape = HALF_BLOCK, sums.shape[1]

    def add_rows(rows: slice, block_scale: Array, step_sums: Ref) -> Sums:
        assert step.token_scales is not None
        # Loaded for each half, since there are no registers to keep them for the second.
        per_token = plgpu.load(step.token_scales.at[: shape[1]], layout=SUMS_LAYOUT.reduce(0)) * block_scale
        scales = plgpu.layout_cast(lax.broadcast_in_dim(per_token, shape, (1,)), SUMS_LAYOUT)
        plgpu.wgmma(step_sums, step.weight.at[rows], step.x.transpose((1, 0)))
        # Without the barrier the compiler may put this off until after the next matmul, and run out of registers.
        return lax.optimization_barrier(sums[rows] + step_sums[...] * scales)

    # Half the rows at a time: a step's sums for all of them would not fit in registers beside the running ones.
    halves = (slice(0, HALF_BLOCK), block_scales[0]), (slice(HALF_BLOCK, BLOCK), block_scales[-1])
    return jnp.concatenate([pl.run_scoped(partial(add_rows, *half), plgpu.ACC(shape, jnp.float32)) for half in halves])
