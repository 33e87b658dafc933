"""Prefill's tile scheduler: cuts a step into work for thread blocks. XLA does this once for all layers.

Each row's queries are cut into tiles. Where a few tiles have most of the keys, as when a short chunk follows a long
context, their keys are split too (split-KV), so that the whole card has work.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Int

from meshserve.kernels_pallas.attention.interface import Lookaheads, PagedRows
from meshserve.kernels_pallas.mosaic.spec import KernelSpec
from meshserve.kernels_pallas.runs import locate

# In place of a slot, for a tile whose keys are not split.
WHOLE = -1

# The parts of split tiles fill the card at most this many times.
_MOST_WAVES = 4
# Starting a part and merging its result take about as long as attending to this many keys.
_OVERHEAD_KEYS = 256
_SHORTEST_PART_KEYS = 512


class Tiles(NamedTuple):
    """Tiles of queries, each with a range of its row's keys. Entries from `total` on mean nothing."""

    total: Int[Array, " 1"]
    rows: Int[Array, " tiles"]
    query_starts: Int[Array, " tiles"]
    query_stops: Int[Array, " tiles"]
    position_offsets: Int[Array, " tiles"]
    key_starts: Int[Array, " tiles"]
    key_stops: Int[Array, " tiles"]
    # Where each leaves its partial result.
    slots: Int[Array, " tiles"]


class SplitTiles(NamedTuple):
    """The tiles whose keys were split, and the slots to merge for each. Entries from `total` on mean nothing."""

    total: Int[Array, " 1"]
    query_starts: Int[Array, " tiles"]
    query_stops: Int[Array, " tiles"]
    first_slots: Int[Array, " tiles"]
    slot_counts: Int[Array, " tiles"]


def prefill_workers(spec: KernelSpec, tokens: int) -> int:
    """The thread blocks for each KV head.

    Every row may add a tile that is not full. Even an idle block takes time to launch, so there is room for only a few
    of those, and when there are more a worker takes several tiles.
    """
    return _full_tiles(spec, tokens) + 2 * _wave(spec)


def slot_count(spec: KernelSpec) -> int:
    return _MOST_WAVES * _wave(spec)


def schedule_tiles(
    spec: KernelSpec, rows: PagedRows, tokens: int, lookaheads: Lookaheads = None
) -> tuple[Tiles, SplitTiles]:
    """A step's tiles, and those to merge afterwards. It leaves the rows of one token to the decode kernel."""
    tiles = _cut_queries(spec, rows, tokens, lookaheads)
    is_real = jnp.arange(len(tiles.rows)) < tiles.total
    blocks = jnp.where(is_real, pl.cdiv(tiles.key_stops - tiles.key_starts, spec.tiling.keys), 0)
    parts = _choose_parts(spec, blocks, is_real)
    is_split = parts > 1
    slot_counts = jnp.where(is_split, parts, 0)
    first_slots = jnp.cumsum(slot_counts) - slot_counts

    tile, part = locate(jnp.arange(len(parts) + slot_count(spec)), parts)

    def key_edge(part: Array) -> Array:
        return tiles.key_starts[tile] + lax.div(blocks[tile] * part, jnp.maximum(parts[tile], 1)) * spec.tiling.keys

    work = Tiles(
        parts.sum(keepdims=True),
        tiles.rows[tile],
        tiles.query_starts[tile],
        tiles.query_stops[tile],
        tiles.position_offsets[tile],
        key_starts=key_edge(part),
        key_stops=jnp.minimum(key_edge(part + 1), tiles.key_stops[tile]),
        slots=jnp.where(is_split[tile], first_slots[tile] + part, WHOLE),
    )
    split, _ = locate(jnp.arange(slot_count(spec) // 2), is_split.astype(jnp.int32))
    fields = tiles.query_starts, tiles.query_stops, first_slots, slot_counts
    return work, SplitTiles(is_split.sum(keepdims=True), *(field[split] for field in fields))


def _cut_queries(spec: KernelSpec, rows: PagedRows, tokens: int, lookaheads: Lookaheads) -> Tiles:
    """Tiles that have all the keys that they can see."""
    # The padding tokens form one more row. It has no keys, so its tiles write zeros.
    token_starts = rows.query_starts
    token_stops = jnp.append(rows.query_starts[1:], tokens)
    context_lens = jnp.append(rows.context_lens, 0)
    token_counts = token_stops - token_starts
    is_decoded = (token_counts == 1) & (context_lens > 0)
    tile_counts = jnp.where(is_decoded, 0, pl.cdiv(token_counts * spec.group, spec.tile_queries))

    most_tiles = _full_tiles(spec, tokens) + min(len(rows.context_lens), tokens // 2)
    row, number = locate(jnp.arange(most_tiles), tile_counts)
    # A row's last queries see the most keys. They go first, so that the step ends on short tiles.
    query_starts = token_starts[row] * spec.group + (tile_counts[row] - 1 - number) * spec.tile_queries
    query_stops = jnp.minimum(query_starts + spec.tile_queries, token_stops[row] * spec.group)
    position_offsets = context_lens[row] - token_stops[row]
    seen_stops = pl.cdiv(query_stops, spec.group)
    if lookaheads is not None:
        own = jnp.minimum(query_starts[:, None] + jnp.arange(spec.tile_queries), query_stops[:, None] - 1) // spec.group
        seen_stops = jnp.minimum((own + lookaheads.at[own].get(mode="clip")).max(axis=1) + 1, token_stops[row])
    return Tiles(
        tile_counts.sum(keepdims=True),
        row,
        query_starts,
        query_stops,
        position_offsets,
        key_starts=spec.first_visible_page(lax.div(query_starts, spec.group) + position_offsets),
        key_stops=jnp.maximum(seen_stops + position_offsets, 0),
        slots=jnp.full(most_tiles, WHOLE),
    )


def _choose_parts(spec: KernelSpec, blocks: Int[Array, " tiles"], is_real: Array) -> Int[Array, " tiles"]:
    """How many parts each tile's key blocks are cut into: enough for as many waves as would finish soonest."""
    waves = jnp.arange(1, _MOST_WAVES + 1)[:, None]
    length = jnp.maximum(pl.cdiv(blocks.sum(), waves * _wave(spec)), _SHORTEST_PART_KEYS // spec.tiling.keys)
    parts = jnp.maximum(lax.div(blocks[None], length), 1)
    longest_keys = pl.cdiv(blocks[None], parts).max(axis=1) * spec.tiling.keys
    parts = jnp.where(is_real, parts, 0)
    durations = pl.cdiv(parts.sum(axis=1), _wave(spec)) * (longest_keys + _OVERHEAD_KEYS)
    return parts[durations.argmin()]


def _full_tiles(spec: KernelSpec, tokens: int) -> int:
    return pl.cdiv(tokens * spec.group, spec.tile_queries)


def _wave(spec: KernelSpec) -> int:
    """The tiles that the card runs at once. Each takes its thread blocks for every KV head."""
    return max(spec.resident_blocks // (spec.kv_heads * spec.tile_blocks), 1)
