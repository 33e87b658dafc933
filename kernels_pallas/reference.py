"""Paged attention in plain XLA: the reference for the kernels, and the path for CPUs and older cards.

The work is a list of items, each one tile of a row's queries against one block of its keys. A loop takes a few items
at a time and stops at the end of the list, so the cost follows the real context lengths.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from meshserve.kernels_pallas.paged import KVPages, PagedRows, ScoreRule

_MASKED = -1e30


class _Tiling(NamedTuple):
    queries: int
    keys: int
    items_at_once: int


class _Softmax(NamedTuple):
    """A softmax-weighted sum of values that can take in more keys."""

    peak: Float[Array, "tokens kv_heads group"]
    total: Float[Array, "tokens kv_heads group"]
    weighted: Float[Array, "tokens kv_heads group head_dim"]


@dataclass(frozen=True)
class XlaAttention:
    name = "XLA"

    def decode(
        self, queries: Float[Array, "rows heads head_dim"], cache: KVPages, rows: PagedRows, rule: ScoreRule
    ) -> Float[Array, "rows heads head_dim"]:
        rows = rows._replace(query_starts=jnp.arange(len(queries) + 1))
        counts = jnp.minimum(rows.context_lens, 1)
        return _attend(queries, cache, rows, rule, [(_single_query_tiling(len(queries)), counts)])

    def prefill(
        self, queries: Float[Array, "tokens heads head_dim"], cache: KVPages, rows: PagedRows, rule: ScoreRule
    ) -> Float[Array, "tokens heads head_dim"]:
        counts = jnp.diff(rows.query_starts)
        # A decode riding along would waste all but one row of a wide tile, so those get a pass of their own.
        passes = [
            (_Tiling(queries=min(len(queries), 64), keys=64, items_at_once=2), jnp.where(counts > 1, counts, 0)),
            (_single_query_tiling(len(counts)), jnp.where(counts == 1, 1, 0)),
        ]
        return _attend(queries, cache, rows, rule, passes)


def _single_query_tiling(rows: int) -> _Tiling:
    return _Tiling(queries=1, keys=64, items_at_once=min(2 * rows, 16))


def _attend(
    queries: Float[Array, "tokens heads head_dim"],
    cache: KVPages,
    rows: PagedRows,
    rule: ScoreRule,
    passes: list[tuple[_Tiling, Int[Array, " rows"]]],
) -> Float[Array, "tokens heads head_dim"]:
    tokens, _, head_dim = queries.shape
    grouped = queries.reshape(tokens, cache.keys.shape[1], -1, head_dim)
    softmax = _Softmax(
        jnp.full(grouped.shape[:3], _MASKED, jnp.float32),
        jnp.zeros(grouped.shape[:3], jnp.float32),
        jnp.zeros(grouped.shape, jnp.float32),
    )
    for tiling, query_counts in passes:
        softmax = _run_pass(softmax, grouped, cache, rows, rule, tiling, query_counts)
    total = jnp.where(softmax.total > 0, softmax.total, 1)
    return (softmax.weighted / total[..., None]).astype(queries.dtype).reshape(queries.shape)


def _run_pass(
    softmax: _Softmax,
    queries: Float[Array, "tokens kv_heads group head_dim"],
    cache: KVPages,
    rows: PagedRows,
    rule: ScoreRule,
    tiling: _Tiling,
    query_counts: Int[Array, " rows"],
) -> _Softmax:
    tokens, page_size = len(queries), cache.keys.shape[2]
    block = max(tiling.keys, page_size)
    precision = lax.Precision.HIGHEST if queries.dtype == jnp.float32 else None

    most_tiles = len(query_counts) + (tokens // tiling.queries if tiling.queries > 1 else 0)
    tile_row, tile_number = _locate(jnp.arange(most_tiles), -(-query_counts // tiling.queries))
    skipped = tile_number * tiling.queries
    tile_size = jnp.clip(query_counts[tile_row] - skipped, 0, tiling.queries)
    tile_token = rows.query_starts[tile_row] + skipped
    tile_position = (rows.context_lens - query_counts)[tile_row] + skipped
    first_block = jnp.maximum(tile_position - rule.window + 1, 0) // block if rule.window else 0 * tile_position
    block_counts = jnp.where(tile_size > 0, (tile_position + tile_size - 1) // block + 1 - first_block, 0)

    def take_items(turn: Array, softmax: _Softmax) -> _Softmax:
        tile, block_number = _locate(turn * tiling.items_at_once + jnp.arange(tiling.items_at_once), block_counts)
        lane = jnp.arange(tiling.queries)
        real = (lane < tile_size[tile, None]) & (block_number < block_counts[tile])[:, None]
        token = jnp.where(real, tile_token[tile, None] + lane, tokens)

        first_key = (first_block[tile] + block_number) * block
        page_numbers = first_key[:, None] // page_size + jnp.arange(block // page_size)
        pages = rows.page_table.at[tile_row[tile, None], page_numbers].get(mode="clip")
        keys, values = (_gather_pages(pool, pages) for pool in cache)

        tile_queries = queries.at[token].get(mode="clip")
        scores = rule.scale * jnp.einsum(
            "iqhgd,ihkd->ihqgk", tile_queries, keys, precision=precision, preferred_element_type=jnp.float32
        )
        if rule.soft_cap:
            scores = rule.soft_cap * jnp.tanh(scores / rule.soft_cap)
        distance = (tile_position[tile, None] + lane)[:, :, None] - (first_key[:, None, None] + jnp.arange(block))
        visible = (distance >= 0) & (distance < rule.window) if rule.window else distance >= 0
        scores = jnp.where(visible[:, None, :, None], scores, 2 * _MASKED)

        peak = softmax.peak.at[token].max(scores.max(-1).swapaxes(1, 2), mode="drop")
        weights = jnp.exp(scores - peak.at[token].get(mode="clip").swapaxes(1, 2)[..., None])
        weighted = jnp.einsum(
            "ihqgk,ihkd->iqhgd", weights.astype(values.dtype), values,
            precision=precision, preferred_element_type=jnp.float32,
        )  # fmt: skip
        decay = jnp.exp(softmax.peak - peak)
        return _Softmax(
            peak,
            (softmax.total * decay).at[token].add(weights.sum(-1).swapaxes(1, 2), mode="drop"),
            (softmax.weighted * decay[..., None]).at[token].add(weighted, mode="drop"),
        )

    return lax.fori_loop(0, -(-block_counts.sum() // tiling.items_at_once), take_items, softmax)


def _locate(items: Int[Array, " items"], sizes: Int[Array, " groups"]) -> tuple[Array, Array]:
    """The group of each item and its place there, with groups laid end to end. Extra items overrun the last."""
    ends = jnp.cumsum(sizes)
    group = (items[:, None] >= ends[:-1]).sum(axis=1)
    return group, items - (ends - sizes)[group]


def _gather_pages(
    pool: Float[Array, "pages kv_heads page_size head_dim"], pages: Int[Array, "items block_pages"]
) -> Float[Array, "items kv_heads keys head_dim"]:
    _, kv_heads, _, head_dim = pool.shape
    gathered = pool.at[pages[:, None], jnp.arange(kv_heads)[:, None]].get(mode="promise_in_bounds")
    return gathered.reshape(len(pages), kv_heads, -1, head_dim)
