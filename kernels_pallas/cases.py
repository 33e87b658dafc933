"""Random attention problems, for comparing one implementation with another."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from meshserve.kernels_pallas.paged import KVPages, PagedRows


class Case(NamedTuple):
    queries: Float[Array, "tokens heads head_dim"]
    cache: KVPages
    rows: PagedRows


def random_case(
    context_lens: Sequence[int],
    query_lens: Sequence[int] | None = None,
    *,
    heads: int,
    kv_heads: int,
    head_dim: int,
    dtype: DTypeLike,
    cache_dtype: DTypeLike | None = None,
    page_size: int = 16,
    tokens: int | None = None,
    seed: int = 0,
) -> Case:
    """Rows with scattered pages. Without `query_lens` it is a decode step; `tokens` pads a prefill step's queries.

    The cache has the queries' type unless `cache_dtype` is given.
    """
    rng = np.random.default_rng(seed)
    if query_lens is None:
        query_lens, tokens = [min(length, 1) for length in context_lens], len(context_lens)
    page_counts = [-(-length // page_size) for length in context_lens]
    num_pages = sum(page_counts) + 1

    page_table = rng.integers(num_pages, size=(len(context_lens), max(page_counts) + 1))
    for row, pages in enumerate(np.split(rng.permutation(num_pages), np.cumsum(page_counts))[:-1]):
        page_table[row, : len(pages)] = pages

    def normal(dtype: DTypeLike, *shape: int) -> Array:
        return jnp.asarray(rng.standard_normal(shape, np.float32).astype(dtype))

    pool = num_pages, kv_heads, page_size, head_dim
    rows = page_table, context_lens, np.cumsum([0, *query_lens])
    return Case(
        normal(dtype, tokens or sum(query_lens), heads, head_dim),
        KVPages(*(normal(dtype if cache_dtype is None else cache_dtype, *pool) for _ in range(2))),
        PagedRows(*(jnp.asarray(np.asarray(array, np.int32)) for array in rows)),
    )


class StoreCase(NamedTuple):
    """The arguments of the kernel that rotates a step's queries and keys and writes to the cache."""

    projected: Float[Array, "tokens heads+2*kv_heads head_dim"]
    rotation: tuple[Float[Array, "tokens 1 half"], Float[Array, "tokens 1 half"]]
    cache: KVPages
    pages: Int[Array, " tokens"]
    positions: Int[Array, " tokens"]

    def expected(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The queries and the two pools, worked out on the host."""
        x, cos, sin, keys, values = (np.array(a, np.float32) for a in (self.projected, *self.rotation, *self.cache))
        (num_pages, kv_heads, page_size, _), half = keys.shape, cos.shape[-1]
        a, b, _ = np.split(x[:, :-kv_heads], [half, 2 * half], axis=-1)
        x[:, :-kv_heads, : 2 * half] = np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)
        queries, *new = np.split(x.astype(self.projected.dtype).astype(np.float32), [-2 * kv_heads, -kv_heads], axis=1)

        pages, positions, dtype = np.asarray(self.pages), np.asarray(self.positions), self.cache.keys.dtype
        real, largest = pages < num_pages, float(jnp.finfo(dtype).max)
        for pool, entries in zip((keys, values), new, strict=True):
            finite = np.nan_to_num(entries[real]).clip(-largest, largest)
            pool[pages[real], :, positions[real] % page_size] = finite.astype(dtype)
        return queries, keys, values


def random_store_case(tokens: int, rotated: int | None = None, **shape: Any) -> StoreCase:
    """The last token is padding, and the first has values that are not finite. `shape` is as for `random_case`."""
    rng, (_, cache, rows) = np.random.default_rng(0), random_case([tokens + 30], **shape)
    (num_pages, kv_heads, page_size, head_dim), positions = cache.keys.shape, 30 + np.arange(tokens, dtype=np.int32)
    pages = np.array(rows.page_table)[0, positions // page_size]
    pages[-1] = num_pages
    # Sixteenths multiply exactly, so that the result does not depend on whether products are fused with sums.
    projected = rng.integers(-32, 33, (tokens, shape["heads"] + 2 * kv_heads, head_dim)) / 16
    projected[0, -1, :3] = np.nan, np.inf, -np.inf
    cos, sin = rng.integers(-16, 17, (2, tokens, 1, (rotated or head_dim) // 2)).astype(np.float32) / 16
    rotation = jnp.asarray(cos), jnp.asarray(sin)
    return StoreCase(
        jnp.asarray(projected.astype(shape["dtype"])), rotation, cache, *map(jnp.asarray, (pages, positions))
    )
