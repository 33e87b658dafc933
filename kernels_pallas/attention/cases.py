"""Random attention problems, and how far an implementation's answer is from the right one."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int

from meshserve.helpers import cdiv
from meshserve.kernels_pallas.attention.interface import AttentionParams, KVPages, PagedAttention, PagedRows
from meshserve.kernels_pallas.attention.reference import XlaAttention
from meshserve.kernels_pallas.random_data import random_normal

# Wide enough that a wrong key changes its weight severalfold, and narrow enough that every page has some weight.
_SCORE_DEVIATION = 1.4
# The keys that share a mark. With two marks a page, a wrong page is very unlikely to have the same ones.
_MARKED_KEYS = 8
# Far above the other channels of a value, and within the range of FP8.
_MARK_SIZES = 128, 448
# Outputs smaller than this are compared absolutely.
_SMALLEST_MAGNITUDE = 2**-6
# A latent's marks are in its keys too. Queries this much smaller there keep them from deciding the weights.
_LATENT_MARK_DAMPING = 16


class Case(NamedTuple):
    """The arguments of `decode` or `prefill`."""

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
        query_lens = [min(length, 1) for length in context_lens]
        tokens = len(context_lens)
    page_counts = [cdiv(length, page_size) for length in context_lens]
    num_pages = sum(page_counts) + 1

    page_table = rng.integers(num_pages, size=(len(context_lens), max(page_counts) + 1))
    for row, pages in enumerate(np.split(rng.permutation(num_pages), np.cumsum(page_counts))[:-1]):
        page_table[row, : len(pages)] = pages

    def normal(dtype: DTypeLike, *shape: int) -> Array:
        return jnp.asarray(random_normal(rng, shape, dtype))

    pool = num_pages, kv_heads, page_size, head_dim
    rows = page_table, context_lens, np.cumsum([0, *query_lens])
    return Case(
        normal(dtype, tokens or sum(query_lens), heads, head_dim),
        KVPages(*(normal(dtype if cache_dtype is None else cache_dtype, *pool) for _ in range(2))),
        PagedRows(*(jnp.asarray(np.asarray(array, np.int32)) for array in rows)),
    )


def marked_case(
    context_lens: Sequence[int], query_lens: Sequence[int] | None = None, *, params: AttentionParams, **shape: Any
) -> Case:
    """A `random_case` in which one misread page shows, however long the context.

    Among thousands of plain random values, a page moves the output by less than bfloat16's rounding does. Here each
    run of a few values is large in one channel, so an output channel depends on only a few pages.
    """
    queries, cache, rows = random_case(context_lens, query_lens, **shape)
    rng = np.random.default_rng(1)
    values = np.array(cache.values)
    runs = values.reshape(-1, math.gcd(_MARKED_KEYS, values.shape[2]), values.shape[3])
    latent = params.latent_size
    channels = 2 * rng.integers(latent // 2, size=len(runs)) if latent else rng.integers(runs.shape[2], size=len(runs))
    signs = rng.choice([-1, 1], (len(runs), 1))
    runs[np.arange(len(runs)), :, channels] = signs * rng.uniform(*_MARK_SIZES, runs.shape[:2])

    scaled = np.asarray(queries, np.float32) * _query_size(params, queries.shape[-1])
    marked = jnp.asarray(values)
    if latent:
        scaled[..., :latent:2] /= _LATENT_MARK_DAMPING
    return Case(jnp.asarray(scaled.astype(queries.dtype)), KVPages(marked if latent else cache.keys, marked), rows)


def random_extras(step: str, case: Case, params: AttentionParams) -> dict[str, Array]:
    """The `sinks` and `lookaheads` that such a layer would pass to `decode` or `prefill`, by name."""
    rng = np.random.default_rng(2)
    tokens, heads, _ = case.queries.shape
    extras = {}
    if params.has_sinks:
        # The largest weighs about as much as all the keys of the longest row, and the smallest less than one key.
        keys = min(np.asarray(case.rows.context_lens).max(), params.window or math.inf)
        extras["sinks"] = rng.permutation(np.linspace(math.log(keys) + 1, -1, heads)).astype(case.queries.dtype)
    if params.bidirectional_images and step == "prefill":
        extras["lookaheads"] = np.zeros(tokens, np.int32)
        for start, stop in itertools.pairwise(np.asarray(case.rows.query_starts)):
            # A row has a long image, some text, and a short image at its very end.
            first, text, second = (start + (stop - start) * eighths // 8 for eighths in (1, 6, 7))
            for image in np.arange(first, text), np.arange(second, stop):
                extras["lookaheads"][image] = np.arange(len(image))[::-1]
    return {name: jnp.asarray(array) for name, array in extras.items()}


def _query_size(params: AttentionParams, head_dim: int) -> float:
    return _SCORE_DEVIATION / (params.scale * math.sqrt(head_dim))


def attention_error(step: str, case: Case, params: AttentionParams, outputs: ArrayLike, **extras: Array) -> float:
    """How far these outputs of `decode` or `prefill` are from XLA's in float32. NaN counts as infinitely far.

    Each difference is divided by the weighted mean of its values' magnitudes, to which rounding is proportional.
    """
    expected, magnitudes = (np.asarray(_reference(step, case, params, absolute, extras)) for absolute in (False, True))
    return _largest(np.abs(np.asarray(outputs, np.float32) - expected) / (magnitudes + _SMALLEST_MAGNITUDE))


def largest_error(attention: PagedAttention, step: str, case: Case, params: AttentionParams) -> float:
    """Runs `decode` or `prefill`, and gives its `attention_error`."""
    return attention_error(step, case, params, _run(attention, step, case, params))


@functools.partial(jax.jit, static_argnums=(0, 1, 3))
def _run(attention: PagedAttention, step: str, case: Case, params: AttentionParams) -> Array:
    return getattr(attention, step)(*case, params)


@functools.partial(jax.jit, static_argnums=(0, 2))
def _reference(step: str, case: Case, params: AttentionParams, absolute: bool, extras: dict[str, Array]) -> Array:
    """Given float32 queries, XLA's attention widens each block as it reads it."""
    keys, values = case.cache
    cache = KVPages(keys, jnp.where(absolute, jnp.abs(values), values))
    return getattr(XlaAttention(), step)(case.queries.astype(jnp.float32), cache, case.rows, params, **extras)


def _largest(errors: np.ndarray) -> float:
    largest = float(errors.max())
    return math.inf if math.isnan(largest) else largest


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
        num_pages, kv_heads, page_size, _ = keys.shape
        half = cos.shape[-1]
        a, b, _ = np.split(x[:, :-kv_heads], [half, 2 * half], axis=-1)
        x[:, :-kv_heads, : 2 * half] = np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)
        queries, *new = np.split(x.astype(self.projected.dtype).astype(np.float32), [-2 * kv_heads, -kv_heads], axis=1)

        real = np.asarray(self.pages) < num_pages
        pages, positions = (np.asarray(array)[real] for array in (self.pages, self.positions))
        dtype = self.cache.keys.dtype
        largest = float(jnp.finfo(dtype).max)
        for pool, entries in zip((keys, values), new, strict=True):
            pool[pages, :, positions % page_size] = np.nan_to_num(entries[real]).clip(-largest, largest).astype(dtype)
        return queries, keys, values


def random_store_case(tokens: int, rotated: int | None = None, **shape: Any) -> StoreCase:
    """The last token is padding, and the first has values that are not finite. `shape` is as for `random_case`."""
    case = random_case([tokens + 30], **shape)
    num_pages, _, page_size, _ = case.cache.keys.shape
    positions = 30 + np.arange(tokens, dtype=np.int32)
    pages = np.array(case.rows.page_table)[0, positions // page_size]
    pages[-1] = num_pages
    return _store_case(case, pages, positions, rotated, first_values=[np.nan, np.inf, -np.inf])


def store_case_before(decode: Case, params: AttentionParams, rotated: int | None = None) -> StoreCase:
    """Writes the last token of each row of a decode step."""
    num_pages, _, page_size, head_dim = decode.cache.keys.shape
    page_table, context_lens, _ = map(np.asarray, decode.rows)
    positions = np.maximum(context_lens - 1, 0)
    pages = np.where(context_lens > 0, page_table[np.arange(len(positions)), positions // page_size], num_pages)
    query_size = 2.0 ** round(math.log2(_query_size(params, head_dim)))
    return _store_case(decode, pages, positions, rotated, first_values=[np.nan], query_size=query_size)


def _store_case(
    case: Case,
    pages: np.ndarray,
    positions: np.ndarray,
    rotated: int | None,
    first_values: list[float],
    query_size: float = 1,
) -> StoreCase:
    rng = np.random.default_rng(positions.sum())
    _, heads, head_dim = case.queries.shape
    kv_heads = case.cache.keys.shape[1]
    # Sixteenths multiply exactly, so that the result does not depend on whether products are fused with sums.
    projected = rng.integers(-32, 33, (len(pages), heads + 2 * kv_heads, head_dim)) / 16
    projected[:, :heads] *= query_size
    projected[0, -1, : len(first_values)] = first_values
    cos, sin = rng.integers(-16, 17, (2, len(pages), 1, (rotated or head_dim) // 2)).astype(np.float32) / 16
    return StoreCase(
        jnp.asarray(projected.astype(case.queries.dtype)),
        (jnp.asarray(cos), jnp.asarray(sin)),
        case.cache,
        jnp.asarray(pages),
        jnp.asarray(positions),
    )


def store_error(case: StoreCase, result: tuple[ArrayLike, KVPages]) -> float:
    """The largest difference in the queries and both pools, including the entries that must not change."""
    queries, cache = result
    pairs = zip((queries, *cache), case.expected(), strict=True)
    return max(_largest(np.abs(np.asarray(got, np.float32) - expected)) for got, expected in pairs)


def largest_store_error(attention: Any, case: StoreCase) -> float:
    """Runs `store`, and gives its `store_error`."""
    return store_error(case, jax.jit(attention.store)(*case))
