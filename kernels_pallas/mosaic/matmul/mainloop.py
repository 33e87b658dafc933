"""The main loop that every matmul kernel runs.

A thread block computes a tile of `weight @ x.T`. The tensor cores' left operand has at least 64 rows and their right
one as few as 8 columns, so with the weight on the left a few tokens waste little.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from meshserve.kernels_pallas.mosaic.matmul import tile_scheduler
from meshserve.kernels_pallas.mosaic.matmul.epilogue import SUMS_LAYOUT, Sums, store_tokens, store_transposed
from meshserve.kernels_pallas.mosaic.matmul.panels import PANEL_OUTPUTS, TILE_PANELS
from meshserve.kernels_pallas.mosaic.matmul.pipeline import OperandPipeline
from meshserve.kernels_pallas.mosaic.matmul.plan import BLOCK, STEP_BYTES, Plan
from meshserve.kernels_pallas.mosaic.matmul.tile_scheduler import Schedule, WorkTile
from meshserve.kernels_pallas.mosaic.rows import across
from meshserve.kernels_pallas.mosaic.spec import Ref, Scalar, lane_kernel, swizzled


class Operands(NamedTuple):
    """A matmul's inputs: the whole arrays, or one step's slices in shared memory."""

    weight: Any  # A `Ref`, which whole is [groups * out, in], or `Panels`.
    x: Ref
    token_scales: Ref | None = None  # Whole, they are [token tiles, steps, at least a tile's tokens].


# A step's block scales: none, one for the whole tile, or one for each half of its outputs.
BlockScales = list[Float[Array, ""]]
# Adds a step's matmul to the sums.
AddStep = Callable[[Sums, Operands, BlockScales], Sums]


def zero_sums(plan: Plan) -> Sums:
    return plgpu.layout_cast(jnp.zeros((BLOCK, plan.tile_tokens), jnp.float32), SUMS_LAYOUT)


def multiply_tiles(
    plan: Plan,
    name: str,
    add_step: AddStep,
    operands: Operands,
    scale: Float[Array, "..."] | None,
    dtype: DTypeLike,
    group_sizes: Int[Array, " groups"] | None = None,
) -> Float[Array, "tokens out"]:
    """Launches a matmul kernel, named `name`, whose main loop calls `add_step`.

    `scale` has an entry for each row of the weight, or for each block of 128 x 128 or 64 x 128.
    """
    schedule = None if group_sizes is None or plan.groups == 1 else tile_scheduler.schedule_groups(plan, group_sizes)
    grid = tile_scheduler.dense_grid(plan) if schedule is None else tile_scheduler.grouped_grid(plan)

    def body(whole: Operands, scale: Ref | None, schedule: Schedule | None, results: Ref, *scratch: Any) -> None:
        def compute(tile: WorkTile) -> None:
            sums = _sum_tile(plan, add_step, tile, whole, scale, *scratch).astype(results.dtype)
            tokens = pl.ds(tile.first_token, plan.tile_tokens)
            outputs = pl.ds(tile.first_output, BLOCK)
            target = results.at[lax.axis_index("split"), tokens, outputs]
            if tile.owned is None:
                store_transposed(target, sums)
            else:
                store_tokens(target, sums, *tile.owned)

        if schedule is None:
            compute(tile_scheduler.dense_tile(plan))
        else:
            has_work, tile = tile_scheduler.grouped_tile(
                plan, schedule, *map(lax.axis_index, ("token_tile", "output_tile"))
            )
            pl.when(has_work)(lambda: compute(tile))

    shape = plan.splits, plan.padded_tokens, plan.outputs
    results = lane_kernel(
        body,
        kernel_name=name,
        out_type=jax.ShapeDtypeStruct(shape, jnp.float32 if plan.splits > 1 else dtype),
        scratch_types=_scratch(plan, operands),
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
    )(operands, scale, schedule)
    return results[:, : plan.tokens].sum(axis=0).astype(dtype)


def _sum_tile(
    plan: Plan,
    add_step: AddStep,
    tile: WorkTile,
    whole: Operands,
    scale: Ref | None,
    buffers: Sequence[Ref],
    filled: Ref | None = None,
) -> Sums:
    weight_rows = pl.ds(tile.first_weight_row, BLOCK)
    tokens = pl.ds(tile.first_token, plan.tile_tokens)
    split = lax.axis_index("split")
    token_tile = lax.axis_index("token_tile")

    def sources(step: Scalar) -> list[Ref]:
        inputs = pl.ds(step * plan.depth, plan.depth)
        if isinstance(whole.weight, tuple):
            return [whole.x.at[tokens, inputs], *(_own_panels(plan, array, tile, step) for array in whole.weight)]
        scales = [] if whole.token_scales is None else [whole.token_scales.at[token_tile, step]]
        return [whole.weight.at[weight_rows, inputs], whole.x.at[tokens, inputs], *scales]

    start, stop = (lax.div(edge * plan.steps, plan.splits) for edge in (split, split + 1))
    pipeline = OperandPipeline(plan, start, stop, sources, buffers, filled)

    def block_scales(step: Scalar) -> BlockScales:
        if scale is None or scale.ndim == 1:
            return []
        rows = plan.groups * plan.outputs // scale.shape[0]
        return [scale[lax.div(tile.first_weight_row, rows) + block, step] for block in range(BLOCK // rows)]

    def take_step(step: Scalar, sums: Sums) -> Sums:
        # Asking for the scales first hides their latency behind the wait.
        scales = block_scales(step)
        full = pipeline.wait(step)
        operands = Operands(tuple(full[1:]), full[0]) if isinstance(whole.weight, tuple) else Operands(*full)
        sums = add_step(sums, operands, scales)
        pipeline.release(step)
        return sums

    pipeline.begin()
    sums = lax.fori_loop(start, stop, take_step, zero_sums(plan))
    if scale is not None and scale.ndim == 1:
        row_scales = plgpu.load(scale.at[weight_rows], layout=SUMS_LAYOUT.reduce(1), optimized=False)
        sums *= across(row_scales, plan.tile_tokens, SUMS_LAYOUT)
    return sums


def _own_panels(plan: Plan, array: Ref, tile: WorkTile, step: Scalar) -> Ref:
    lines = array.shape[1] // plan.steps
    return array.at[pl.ds(lax.div(tile.first_weight_row, PANEL_OUTPUTS), TILE_PANELS), pl.ds(step * lines, lines)]


def _panel_buffer(plan: Plan, array: Array) -> Any:
    _, lines, width = array.shape
    return plgpu.SMEM((plan.stages, TILE_PANELS, lines // plan.steps, width), array.dtype)


def _scratch(plan: Plan, operands: Operands) -> list[Any]:
    x = swizzled((plan.stages, plan.tile_tokens, plan.depth), operands.x.dtype, plan.token_swizzle)
    if isinstance(operands.weight, tuple):
        buffers = [x, *(_panel_buffer(plan, array) for array in operands.weight)]
    else:
        buffers = [swizzled((plan.stages, BLOCK, plan.depth), operands.weight.dtype, STEP_BYTES), x]
    if operands.token_scales is not None:
        buffers.append(plgpu.SMEM((plan.stages, operands.token_scales.shape[-1]), jnp.float32))
    if not plan.card.has_tma:
        return [buffers]
    return [buffers, plgpu.Barrier(num_arrivals=len(buffers), num_barriers=plan.stages)]
