"""Timing attention as a step runs it: several layers in one program, which share one plan."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from meshserve.kernels_pallas.cases import Case, random_case
from meshserve.kernels_pallas.paged import KVPages, PagedRows, ScoreRule
from meshserve.serving.execution.hardware import best_seconds

LLAMA_8B_HEADS = {"heads": 32, "kv_heads": 8, "head_dim": 128, "dtype": jnp.bfloat16}
TINY_HEADS = {"heads": 2, "kv_heads": 1, "head_dim": 64, "dtype": jnp.bfloat16}
_LAYERS, _PAGE_SIZE = 8, 16


def timed_cases(step: str, batches: Sequence[list[int]], shape: Mapping[str, Any]) -> list[Case]:
    """A case for each list of context lengths. They share their arrays' shapes, so one program runs them all."""
    count, each_rows = max(map(len, batches)), []
    for contexts in batches:
        padded = contexts + [0] * (count - len(contexts))
        # Only its scattered pages are wanted: the host would take seconds over gigabytes of random numbers.
        thin = random_case(padded, padded if step == "prefill" else None, heads=1, kv_heads=1, head_dim=1, dtype="f4")
        each_rows.append(thin.rows)
    width = max(rows.page_table.shape[1] for rows in each_rows)
    pages = 1 + max(int(rows.page_table.max()) for rows in each_rows)

    def normal(seed: int, dtype: Any, *sizes: int) -> jax.Array:
        return jax.random.normal(jax.random.key(seed), (*sizes, shape["head_dim"]), shape["dtype"]).astype(dtype)

    def widened(rows: PagedRows) -> PagedRows:
        return rows._replace(page_table=jnp.pad(rows.page_table, [(0, 0), (0, width - rows.page_table.shape[1])]))

    queries = normal(0, shape["dtype"], max(map(sum, batches)) if step == "prefill" else count, shape["heads"])
    pool = shape.get("cache_dtype", shape["dtype"]), pages, shape["kv_heads"], _PAGE_SIZE
    cache = KVPages(normal(1, *pool), normal(2, *pool))
    return [Case(queries, cache, widened(rows)) for rows in each_rows]


def layer_timer(attend: Callable[..., jax.Array], tiny: bool) -> Callable[..., float]:
    """`attend` takes queries first. The timer takes the same arguments, and gives the seconds of one layer."""
    layers, traced_once = 1 if tiny else _LAYERS, jax.jit(attend)

    @jax.jit
    def in_turn(queries: jax.Array, *rest: Any) -> jax.Array:
        for _ in range(layers):
            queries = traced_once(queries, *rest)
        return queries

    timing = {"trials": 1} if tiny else {"calls": 5, "trials": 3}
    return lambda *arguments: best_seconds(in_turn, *arguments, **timing) / layers


def kernel_timer(attention: Any, step: str, head_dim: int, tiny: bool) -> Callable[..., float]:
    return layer_timer(functools.partial(getattr(attention, step), rule=ScoreRule(head_dim**-0.5)), tiny)
