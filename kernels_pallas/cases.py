"""Random attention problems, for comparing one implementation with another."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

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
