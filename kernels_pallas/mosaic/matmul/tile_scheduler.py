"""The matmuls' tile scheduler: which tile of the result each thread block computes.

In a grouped matmul the weights are stacked, and each group's run of tokens is cut into tiles of its own. The sizes of
the groups are known only on the device, so the grid has room for the worst case and the spare blocks exit at once.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Bool, Int

from meshserve.kernels_pallas.mosaic.matmul.plan import BLOCK, HALF_BLOCK, TOKEN_ALIGNMENT, Plan
from meshserve.kernels_pallas.mosaic.spec import Scalar


class WorkTile(NamedTuple):
    """One thread block's tile: where its weights, outputs and tokens start."""

    first_weight_row: Scalar
    first_output: Scalar
    first_token: Scalar
    # The start and stop of the tokens that are the block's to store, counted from its first. None means all.
    owned: tuple[Scalar, Scalar] | None = None


class Schedule(NamedTuple):
    """The groups' tiles of tokens, laid end to end."""

    groups: Int[Array, " tiles"]  # Spare tiles overrun the last.
    starts: Int[Array, " groups"]
    sizes: Int[Array, " groups"]
    first_tiles: Int[Array, " groups"]


def dense_grid(plan: Plan) -> dict[str, int]:
    # The last axis varies fastest, so the blocks that read one tile of the weight run together.
    return {"split": plan.splits, "output_tile": plan.output_tiles, "token_tile": plan.token_tiles}


def dense_tile(plan: Plan) -> WorkTile:
    first_output = _first_output(plan, lax.axis_index("output_tile"))
    return WorkTile(first_output, first_output, lax.axis_index("token_tile") * plan.tile_tokens)


def grouped_grid(plan: Plan) -> dict[str, int]:
    # The spare blocks come last, so the others are spread evenly over the card.
    return {"token_tile": plan.token_tiles, "split": plan.splits, "output_tile": plan.output_tiles}


def schedule_groups(plan: Plan, group_sizes: Int[Array, " groups"]) -> Schedule:
    sizes = group_sizes.astype(jnp.int32)
    starts = _sums_before(sizes)
    first_tiles = _sums_before(_tile_counts(plan, starts, sizes))
    groups = (jnp.arange(plan.token_tiles)[:, None] >= first_tiles[1:]).sum(axis=1)
    return Schedule(groups, starts, sizes, first_tiles)


def grouped_tile(plan: Plan, schedule: Schedule, tile: Scalar, column: Scalar) -> tuple[Bool[Array, ""], WorkTile]:
    """Whether the block at these indices of the grid's first and last axes has work, and if so where."""
    group = schedule.groups[tile]
    start = schedule.starts[group]
    size = schedule.sizes[group]
    row = tile - schedule.first_tiles[group]
    tile_count = _tile_counts(plan, start, size)
    # A group's blocks are renumbered, so that those which read one tile of its weight run together.
    block = row * plan.output_tiles + column
    divisor = jnp.maximum(tile_count, 1)
    first_output = _first_output(plan, lax.div(block, divisor))
    tile_start = _aligned(start) + lax.rem(block, divisor) * plan.tile_tokens
    # cp.async would read past the end of x.
    first = jnp.minimum(tile_start, plan.padded_tokens - plan.tile_tokens)
    owned = jnp.maximum(tile_start, start) - first, jnp.minimum(start + size - first, plan.tile_tokens)
    return row < tile_count, WorkTile(group * plan.outputs + first_output, first_output, first, owned)


def _first_output(plan: Plan, output_tile: Scalar) -> Scalar:
    """A last tile of half the size starts early, and stores the same numbers as its neighbour where they overlap."""
    if plan.outputs % BLOCK:
        return jnp.minimum(2 * output_tile, (plan.outputs - BLOCK) // HALF_BLOCK) * HALF_BLOCK
    return output_tile * BLOCK


def _tile_counts(plan: Plan, starts: Int[Array, "..."], sizes: Int[Array, "..."]) -> Int[Array, "..."]:
    return jnp.where(sizes > 0, pl.cdiv(starts + sizes - _aligned(starts), plan.tile_tokens), 0)


def _sums_before(values: Int[Array, " groups"]) -> Int[Array, " groups"]:
    """XLA makes one launch of this, and two of a cumulative sum."""
    return jnp.where(jnp.tri(len(values), k=-1, dtype=bool), values, 0).sum(axis=1)


def _aligned(tokens: Int[Array, "..."]) -> Int[Array, "..."]:
    return tokens - lax.rem(tokens, TOKEN_ALIGNMENT)
