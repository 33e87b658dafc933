"""The checks of the attention kernels, sized so that they reach every path that a full card takes."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from meshserve.kernels_pallas.attention.cases import (
    Case,
    StoreCase,
    attention_error,
    marked_case,
    random_extras,
    random_store_case,
    store_case_before,
    store_error,
)
from meshserve.kernels_pallas.attention.interface import AttentionParams, KVPages, PagedRows
from meshserve.kernels_pallas.fp8.interface import FP8
from meshserve.kernels_pallas.self_check.check import Check

if TYPE_CHECKING:
    from meshserve.kernels_pallas.mosaic import MosaicAttention

SATURATED_ROWS = 256
# Of each stage of a decode worker's shared-memory pipeline.
_FILLS = 4
# Few enough keys for each channel of a head that one page of them shows in the output.
_KEYS_PER_CHANNEL = 32
_MOST_KEYS = 8192
# A window up to this long is checked with a context that outgrows it.
_LONGEST_WINDOW = 8192
_SMALLEST_BUCKET = 32

# A layer's sinks and lookaheads, by name, if it has them.
Extras = dict[str, Any]


class AttentionShape(NamedTuple):
    """One device's shard of an attention layer."""

    heads: int
    kv_heads: int
    head_dim: int
    dtype: DTypeLike
    cache_dtype: DTypeLike
    page_size: int
    params: AttentionParams
    # The channels of a head that rope rotates. None for all.
    rotated: int | None = None
    # Of the fullest step.
    rows: int = SATURATED_ROWS

    def case(self, context_lens: list[int], query_lens: list[int] | None = None, tokens: int | None = None) -> Case:
        return marked_case(context_lens, query_lens, tokens=tokens, params=self.params, **self.layout)

    @property
    def layout(self) -> dict[str, Any]:
        """As `random_case` takes it."""
        names = "heads", "kv_heads", "head_dim", "dtype", "cache_dtype", "page_size"
        return {name: getattr(self, name) for name in names}


def decode_cases(attention: "MosaicAttention", shape: AttentionShape) -> dict[str, Case]:
    """A full step and one long row, by name. They have the same shapes, and so share a program."""
    if attention.interpreted:
        return {"a few rows": shape.case([130, 1, 77, 0])}
    full = shape.case(_saturating_lengths(attention, shape))
    first_alone = np.where(np.arange(shape.rows) == 0, full.rows.context_lens, 0)
    # With other queries, or memory that the kernel fails to write could still hold the right answer.
    queries = jnp.asarray(np.roll(full.queries, 1, axis=0))
    alone = Case(queries, full.cache, full.rows._replace(context_lens=jnp.asarray(first_alone)))
    return {f"{shape.rows} rows": full, "one long row": alone}


def prefill_cases(attention: "MosaicAttention", shape: AttentionShape) -> dict[str, Case]:
    if attention.interpreted:
        return {"a few rows": shape.case([130, 77, 21, 0], [8, 1, 21, 0], tokens=40)}
    rng = np.random.default_rng(0)
    long = _long_context(attention, shape)

    # A chunk of two or three tokens takes a whole tile. With so many, thread blocks take a second tile.
    query_lens = rng.choice([1, 2, 3], shape.rows, p=[0.25, 0.5, 0.25])
    context_lens = query_lens + rng.geometric(1 / 80, shape.rows) - 1
    query_lens[:3] = long // 16, long // 24, 1
    context_lens[:3] = long // 3, long // 24, long
    query_lens[-1] = 0
    context_lens[-1] = 0
    tokens = (query_lens.sum() // _SMALLEST_BUCKET + 1) * _SMALLEST_BUCKET
    mixed = shape.case(context_lens.tolist(), query_lens.tolist(), int(tokens))

    padding = [0] * (shape.rows - 3)
    short = shape.case([long, long // 5, 40, *padding], [19, 1, 9, *padding], _SMALLEST_BUCKET)
    return {f"a mixed step of {shape.rows} rows": mixed, "a short chunk over a long context": short}


def decode_checks(attention: "MosaicAttention", shape: AttentionShape) -> Iterator[Check]:
    return _checks(attention, "decode", decode_cases(attention, shape), shape.params)


def prefill_checks(attention: "MosaicAttention", shape: AttentionShape) -> Iterator[Check]:
    return _checks(attention, "prefill", prefill_cases(attention, shape), shape.params)


def store_checks(attention: "MosaicAttention", shape: AttentionShape) -> Iterator[Check]:
    if shape.params.latent_size:  # Such a layer writes its cache in XLA.
        return
    tokens = 4 if attention.interpreted else 2 * _SMALLEST_BUCKET
    case = random_store_case(tokens, shape.rotated, **shape.layout)
    yield Check(f"{tokens} tokens", attention.store, tuple(case), functools.partial(store_error, case))


def store_and_decode_checks(attention: "MosaicAttention", shape: AttentionShape) -> Iterator[Check]:
    """Checks the fused kernel against a store on the host followed by XLA's attention, and compares both pools."""
    if shape.params.latent_size:
        return

    def layer(store: StoreCase, rows: PagedRows, extras: Extras) -> Any:
        return attention.store_and_decode(*store, rows, shape.params, **extras)

    def error(store: StoreCase, rows: PagedRows, extras: Extras, result: tuple[jax.Array, KVPages]) -> float:
        outputs, cache = result
        queries, *pools = store.expected()
        if not all(np.array_equal(np.asarray(got, np.float32), pool) for got, pool in zip(cache, pools, strict=True)):
            return math.inf
        return attention_error("decode", Case(jnp.asarray(queries), cache, rows), shape.params, outputs, **extras)

    def errors(store: StoreCase, rows: PagedRows, extras: Extras, results: Any) -> float:
        layers = store, store._replace(projected=-store.projected)
        return max(error(each, rows, extras, result) for each, result in zip(layers, results, strict=True))

    kernel = _in_two_layers(layer)
    for name, case in decode_cases(attention, shape).items():
        store = store_case_before(case, shape.params, shape.rotated)
        arguments = store, case.rows, random_extras("decode", case, shape.params)
        yield Check(name, kernel, arguments, functools.partial(errors, *arguments))


def _checks(
    attention: "MosaicAttention", step: str, cases: dict[str, Case], params: AttentionParams
) -> Iterator[Check]:
    def layer(case: Case, extras: Extras) -> jax.Array:
        return getattr(attention, step)(*case, params, **extras)

    def errors(case: Case, extras: Extras, results: Any) -> float:
        layers = zip((case, case._replace(queries=-case.queries)), results, strict=False)
        return max(attention_error(step, each, params, result, **extras) for each, result in layers)

    # A second layer would double the interpreter's minutes, and it has nothing to reset.
    kernel = (lambda *arguments: [layer(*arguments)]) if attention.interpreted else _in_two_layers(layer)
    for name, case in cases.items():
        arguments = case, random_extras(step, case, params)
        yield Check(name, kernel, arguments, functools.partial(errors, *arguments))


def _in_two_layers(layer: Callable[..., Any]) -> Callable[..., list[Any]]:
    """Runs a layer twice, so that the second call meets the first's counters and partial results, as in a model.

    The first array of its case is negated, so that those are wrong for it.
    """
    traced_once = jax.jit(layer)

    def both(case: Any, *rest: Any) -> list[Any]:
        result = traced_once(case, *rest)
        first, *others = case
        # A real dependence, since the two share counters and so must not overlap. XLA drops a barrier too early.
        negated = jnp.where(jnp.isnan(jax.tree.leaves(result)[0].ravel()[0]), first, -first)
        return [result, traced_once(type(case)(negated, *others), *rest)]

    return both


def _saturating_lengths(attention: "MosaicAttention", shape: AttentionShape) -> list[int]:
    """Uneven contexts that give every decode worker the same number of key blocks. The last row is padding."""
    from meshserve.kernels_pallas.mosaic import Workload  # Older versions of JAX cannot import it.

    is_fp8 = jnp.dtype(shape.cache_dtype) == FP8
    tiling = attention.tiling(Workload("decode", shape.head_dim, is_fp8, latent=shape.params.latent_size is not None))
    workers = max(attention.card.multiprocessors * tiling.residents // shape.kv_heads, 1)
    chosen = [_long_context(attention, shape), 1, tiling.keys, tiling.keys + 1]
    chosen_blocks = sum(math.ceil(length / tiling.keys) for length in chosen)
    others = shape.rows - len(chosen) - 1
    blocks_each = max(_FILLS * tiling.stages, math.ceil((chosen_blocks + 1.5 * others) / workers))

    rng = np.random.default_rng(0)
    spare_blocks = workers * blocks_each - chosen_blocks - others
    blocks = 1 + rng.multinomial(spare_blocks, rng.dirichlet(np.full(others, 3)))
    lengths = blocks * tiling.keys - rng.integers(tiling.keys, size=others)
    return [*chosen, *lengths.tolist(), 0]


def _long_context(attention: "MosaicAttention", shape: AttentionShape) -> int:
    """A long context's length, which ends partway through a page. It is shorter on the tests' small cards."""
    length = min(_KEYS_PER_CHANNEL * shape.head_dim, _MOST_KEYS, 256 * attention.card.multiprocessors)
    window = shape.params.window or 0
    return max(length, window + 200 if window <= _LONGEST_WINDOW else 0) - 5
