"""Paged attention in plain XLA for a GPU: the path for cards, types and head sizes that no kernel serves.

A GPU waits for the host at every iteration of a loop whose length is data. So all of a step's work, over every row, is
laid end to end as items of one size, and each iteration takes as many items as a bounded amount of memory holds.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from meshserve.helpers import cdiv
from meshserve.kernels_pallas.attention.interface import AttentionParams, KVPages, PagedRows, Sinks
from meshserve.kernels_pallas.attention.reference import Partial, XlaAttention, attend, first_visible
from meshserve.kernels_pallas.runs import ITERATION_BYTES, locate

_DECODE_KEYS = 128
_PREFILL_KEYS = 256
_PREFILL_QUERIES = 128


class _Tiles(NamedTuple):
    """Runs of at most `width` queries, each within one row. A tile and one block of its keys are an item of work."""

    width: int
    rows: Int[Array, " tiles"]
    first_queries: Int[Array, " tiles"]
    first_positions: Int[Array, " tiles"]
    # Zero for those that are not used.
    lengths: Int[Array, " tiles"]


@dataclass(frozen=True)
class GpuXlaAttention(XlaAttention):
    """`XlaAttention` in a few large iterations, with keys and values kept in the queries' type."""

    iteration_bytes: int = ITERATION_BYTES

    def decode(
        self,
        queries: Float[Array, "rows heads head_dim"],
        cache: KVPages,
        rows: PagedRows,
        params: AttentionParams,
        sinks: Sinks = None,
    ) -> Float[Array, "rows heads head_dim"]:
        numbers = jnp.arange(len(queries))
        tiles = _Tiles(1, numbers, numbers, rows.context_lens - 1, jnp.minimum(rows.context_lens, 1))
        block = max(_DECODE_KEYS, cache.keys.shape[2])
        most = self._most_items(queries, cache, rows, tiles, block)
        # The count of rows says little about their contexts, so an iteration's size is chosen as it runs.
        sizes = sorted({max(most // divisor, 1) for divisor in (16, 4, 1)})
        return _attend_in_loop(queries, cache, rows, params, tiles, block, sizes, sinks, jnp.zeros_like(numbers))

    def attend_in_tiles(
        self,
        queries: Float[Array, "tokens heads head_dim"],
        cache: KVPages,
        rows: PagedRows,
        params: AttentionParams,
        query_counts: Int[Array, " rows"],
        sinks: Sinks,
        lookaheads: Int[Array, " tokens"],
    ) -> Float[Array, "tokens heads head_dim"]:
        width = min(max(len(queries) // 4, 1), _PREFILL_QUERIES)
        full_tiles = cdiv(len(queries), width)
        row, number = locate(jnp.arange(full_tiles + len(query_counts)), cdiv(query_counts, width))
        offsets = number * width
        tiles = _Tiles(
            width,
            row,
            first_queries=rows.query_starts[row] + offsets,
            first_positions=(rows.context_lens - query_counts)[row] + offsets,
            lengths=jnp.clip(query_counts[row] - offsets, 0, width),
        )
        block = max(_PREFILL_KEYS, cache.keys.shape[2])
        size = min(self._most_items(queries, cache, rows, tiles, block), 4 * full_tiles)
        return _attend_in_loop(queries, cache, rows, params, tiles, block, [size], sinks, lookaheads)

    def _most_items(self, queries: Array, cache: KVPages, rows: PagedRows, tiles: _Tiles, block: int) -> int:
        """The items of one iteration: those that fit in `iteration_bytes`, and that the page table has keys for."""
        _, heads, head_dim = queries.shape
        _, kv_heads, page_size, _ = cache.keys.shape
        keys_and_values = 2 * kv_heads * block * head_dim * queries.dtype.itemsize
        # Scores and outputs, each in float32 and once more in the queries' type.
        results = heads * tiles.width * (block + head_dim) * (4 + queries.dtype.itemsize)
        blocks_in_row = cdiv(rows.page_table.shape[1] * page_size, block)
        return min(max(self.iteration_bytes // (keys_and_values + results), 1), len(tiles.rows) * blocks_in_row)


def xla_attention(platform: str) -> XlaAttention:
    return XlaAttention() if platform == "cpu" else GpuXlaAttention()


def _attend_in_loop(
    queries: Float[Array, "tokens heads head_dim"],
    cache: KVPages,
    rows: PagedRows,
    params: AttentionParams,
    tiles: _Tiles,
    block: int,
    sizes: list[int],
    sinks: Sinks,
    lookaheads: Int[Array, " tokens"],
) -> Float[Array, "tokens heads head_dim"]:
    """Each iteration takes the largest of the ascending `sizes` that it can more than half fill, or the smallest."""
    tokens, _, head_dim = queries.shape
    grouped = queries.reshape(tokens, cache.keys.shape[1], -1, head_dim)
    first_blocks = first_visible(tiles.first_positions, params) // block
    lanes = jnp.arange(tiles.width)
    ahead = lookaheads.at[tiles.first_queries[:, None] + lanes].get(mode="clip")
    furthest = jnp.where(lanes < tiles.lengths[:, None], lanes + ahead, 0).max(axis=1)
    last_blocks = (tiles.first_positions + furthest) // block
    block_counts = jnp.where(tiles.lengths > 0, last_blocks + 1 - first_blocks, 0)
    items = block_counts.sum()

    def take_items(size: int, done: Array, so_far: Partial) -> tuple[Array, Partial]:
        tile, number = locate(done + jnp.arange(size), block_counts)
        is_real = (lanes < tiles.lengths[tile, None]) & (number < block_counts[tile])[:, None]
        owners = jnp.where(is_real, tiles.first_queries[tile, None] + lanes, tokens)
        positions = tiles.first_positions[tile, None] + lanes
        first_keys = (first_blocks[tile] + number) * block
        own = grouped.at[owners].get(mode="clip").swapaxes(1, 2)
        keys = cache, rows.page_table, tiles.rows[tile], first_keys, block
        new = attend(own, positions, *keys, params, queries.dtype, ahead[tile])
        return done + size, _merged(so_far, jax.tree.map(lambda part: part.swapaxes(1, 2), new), owners)

    def iterate(state: tuple[Array, Partial]) -> tuple[Array, Partial]:
        left = items - state[0]
        choice = sum(2 * left > size for size in sizes[1:])
        return lax.switch(choice, [functools.partial(take_items, size) for size in sizes], *state)

    empty = Partial.empty(grouped, None if sinks is None else sinks.reshape(*grouped.shape[1:3], 1))
    _, attended = lax.while_loop(lambda state: state[0] < items, iterate, (jnp.int32(0), empty))
    return attended.normalized().astype(queries.dtype).reshape(queries.shape)[..., : params.latent_size]


def _merged(so_far: Partial, new: Partial, owners: Int[Array, "items width"]) -> Partial:
    """Adds each new result to the token that owns it. An owner past the end drops it."""
    max_score = so_far.max_score.at[owners].max(new.max_score, mode="drop")
    so_far = so_far.rescaled(max_score)
    new = new.rescaled(max_score.at[owners].get(mode="clip"))
    return Partial(
        max_score,
        so_far.total.at[owners].add(new.total, mode="drop"),
        so_far.weighted.at[owners].add(new.weighted, mode="drop"),
    )
