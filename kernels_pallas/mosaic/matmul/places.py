"""Which tile of a product each thread block works out.

In a grouped product the weights are stacked, and each group's run of tokens is cut into tiles of its own. The sizes of
the groups are known only on the device, so the grid has room for the worst case and the spare blocks leave at once.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Bool, Int

from meshserve.kernels_pallas.mosaic.matmul.plan import TOKEN_ALIGNMENT, Plan
from meshserve.kernels_pallas.mosaic.spec import Scalar
from meshserve.kernels_pallas.runs import locate


class Place(NamedTuple):
    weight_tile: Scalar
    output_tile: Scalar
    first_token: Scalar
    # The start and stop of the tokens that are the block's to store, counted from its first. None means all.
    owned: tuple[Scalar, Scalar] | None = None


class Schedule(NamedTuple):
    """For each tile of tokens, the facts of its group."""

    groups: Int[Array, " tiles"]
    starts: Int[Array, " tiles"]
    stops: Int[Array, " tiles"]
    tile_counts: Int[Array, " tiles"]
    tile_numbers: Int[Array, " tiles"]  # Within the group.


def dense_grid(plan: Plan) -> dict[str, int]:
    # The last axis varies fastest, so the blocks that read one tile of the weight run together.
    return {"split": plan.splits, "output_tile": plan.output_tiles, "token_tile": plan.token_tiles}


def dense_place(plan: Plan) -> Place:
    output_tile = lax.axis_index("output_tile")
    return Place(output_tile, output_tile, lax.axis_index("token_tile") * plan.tile_tokens)


def grouped_grid(plan: Plan) -> dict[str, int]:
    # The spare blocks come last, so the others are spread evenly over the card.
    return {"token_tile": plan.token_tiles, "split": plan.splits, "output_tile": plan.output_tiles}


def schedule_groups(plan: Plan, group_sizes: Int[Array, " groups"]) -> Schedule:
    sizes = group_sizes.astype(jnp.int32)
    stops = jnp.cumsum(sizes)
    starts = stops - sizes
    tile_counts = jnp.where(sizes > 0, pl.cdiv(stops - _aligned(starts), plan.tile_tokens), 0)
    groups, tile_numbers = locate(jnp.arange(plan.token_tiles), tile_counts)
    return Schedule(groups, starts[groups], stops[groups], tile_counts[groups], tile_numbers)


def is_needed(tile: Schedule) -> Bool[Array, ""]:
    """`tile` is one entry of the schedule."""
    return tile.tile_numbers < tile.tile_counts


def grouped_place(plan: Plan, tile: Schedule, column: Scalar) -> Place:
    """`tile` is one entry of the schedule, and `column` is a block's index on the grid's last axis."""
    # A group's blocks are dealt out again, so that those which read one tile of its weight run together.
    block = tile.tile_numbers * plan.output_tiles + column
    output_tile, number = lax.div(block, tile.tile_counts), lax.rem(block, tile.tile_counts)
    start = _aligned(tile.starts) + number * plan.tile_tokens
    # cp.async would read past the end of x.
    first_token = jnp.minimum(start, plan.padded_tokens - plan.tile_tokens)
    owned = jnp.maximum(start, tile.starts) - first_token, jnp.minimum(tile.stops - first_token, plan.tile_tokens)
    return Place(tile.groups * plan.output_tiles + output_tile, output_tile, first_token, owned)


def _aligned(tokens: Int[Array, "..."]) -> Int[Array, "..."]:
    return tokens - lax.rem(tokens, TOKEN_ALIGNMENT)
