"""The loop that both FP8 kernels run.

A thread block works out a tile of `weight @ x.T`. The tensor cores' left operand has at least 64 rows and their right
one as few as 8 columns, so with the weight on the left a few tokens waste little.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxtyping import Array, Float

from meshserve.kernels_pallas.mosaic.fp8.plan import BLOCK, Plan
from meshserve.kernels_pallas.mosaic.fp8.ring import OperandRing
from meshserve.kernels_pallas.mosaic.rows import across
from meshserve.kernels_pallas.mosaic.spec import Ref, Scalar, lane_kernel, swizzled

Sums = Float[Array, "tile_outputs tile_tokens"]

# mma leaves its sums in the same layout.
SUMS_LAYOUT = plgpu.Layout.WGMMA
_SWIZZLE = 128


class Operands(NamedTuple):
    """Whole, or in shared memory for one step."""

    weight: Ref
    x: Ref
    token_scales: Ref | None = None  # Whole, they are [token tiles, steps, at least a tile's tokens].


# Adds a step's product to the sums. It is given the block's scale, or None where each row has one.
AddStep = Callable[[Sums, Operands, Float[Array, ""] | None], Sums]


def zero_sums(plan: Plan) -> Sums:
    return plgpu.layout_cast(jnp.zeros((BLOCK, plan.tile_tokens), jnp.float32), SUMS_LAYOUT)


def multiply_tiles(
    plan: Plan, name: str, add_step: AddStep, operands: Operands, scale: Float[Array, "..."], dtype: DTypeLike
) -> Float[Array, "tokens out"]:
    """`scale` is [out] or [out / 128, in / 128]."""
    splits, has_row_scales = plan.splits, scale.ndim == 1

    def body(whole: Operands, scale: Ref, results: Ref, buffers: Sequence[Ref], filled: Ref | None = None) -> None:
        split, output_tile, token_tile = map(lax.axis_index, ("split", "output_tile", "token_tile"))
        outputs, tokens = pl.ds(output_tile * BLOCK, BLOCK), pl.ds(token_tile * plan.tile_tokens, plan.tile_tokens)

        def sources(step: Scalar) -> list[Ref]:
            inputs = pl.ds(step * BLOCK, BLOCK)
            scales = [] if whole.token_scales is None else [whole.token_scales.at[token_tile, step]]
            return [whole.weight.at[outputs, inputs], whole.x.at[tokens, inputs], *scales]

        start, stop = (lax.div(edge * plan.steps, splits) for edge in (split, split + 1))
        ring = OperandRing(plan, start, stop, sources, buffers, filled)

        def take_step(step: Scalar, sums: Sums) -> Sums:
            # Asking for the scale first hides its latency behind the wait.
            block_scale = None if has_row_scales else scale[output_tile, step]
            sums = add_step(sums, Operands(*ring.wait(step)), block_scale)
            ring.release(step)
            return sums

        ring.begin()
        sums = lax.fori_loop(start, stop, take_step, zero_sums(plan))
        if has_row_scales:
            row_scales = plgpu.load(scale.at[outputs], layout=SUMS_LAYOUT.reduce(1), optimized=False)
            sums *= across(row_scales, plan.tile_tokens, SUMS_LAYOUT)
        _store_transposed(plan, results.at[split, tokens, outputs], sums.astype(results.dtype))

    results = lane_kernel(
        body,
        kernel_name=name,
        interpret=plan.interpret,
        out_type=jax.ShapeDtypeStruct((splits, plan.padded_tokens, plan.outputs), jnp.float32 if splits > 1 else dtype),
        scratch_types=_scratch(plan, operands),
        # The last axis varies fastest, so the blocks that read one tile of the weight run together.
        grid=(splits, plan.outputs // BLOCK, plan.token_tiles),
        grid_names=("split", "output_tile", "token_tile"),
    )(operands, scale)
    return results[:, : plan.tokens].sum(axis=0).astype(dtype)


def _scratch(plan: Plan, operands: Operands) -> list[Any]:
    buffers = [
        swizzled((plan.stages, BLOCK, BLOCK), operands.weight.dtype, _SWIZZLE),
        swizzled((plan.stages, plan.tile_tokens, BLOCK), operands.x.dtype, _SWIZZLE),
    ]
    if operands.token_scales is not None:
        buffers.append(plgpu.SMEM((plan.stages, operands.token_scales.shape[-1]), jnp.float32))
    if not plan.uses_tma:
        return [buffers]
    return [buffers, plgpu.Barrier(num_arrivals=len(buffers), num_barriers=plan.stages)]


def _store_transposed(plan: Plan, target: Ref, sums: Sums) -> None:
    """`target[...] = sums.T`. JAX 0.11's Pallas cannot store through a transposed view of global memory."""
    if plan.interpret:
        target[...] = sums.T
        return

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), SUMS_LAYOUT))
    def store(_: Any, target: ir.Value, sums: mgpu.FragmentedArray) -> None:
        transposed = sums.to_layout(mgpu.WGMMA_TRANSPOSED_LAYOUT)
        transposed.store_untiled(mgpu.memref_transpose(target, (1, 0)), optimized=False)

    store(target, sums)
