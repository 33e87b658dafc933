"""The merge that ends split-KV attention: from results over parts of a query's keys to the result over them all."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from meshserve.kernels_pallas.mosaic.attention.flash import PerQuery, Softmax
from meshserve.kernels_pallas.mosaic.rows import WARPS, across, gather_rows, scatter_rows, warp_per_row
from meshserve.kernels_pallas.mosaic.spec import KernelSpec, Layout, Ref, Scalar

MERGED_QUERIES = WARPS
SLOTS_PER_STEP = 8  # Their loads are in flight together, so a long row waits for memory less often.


class Partials(NamedTuple):
    """The partial results of split-KV attention. A slot holds one split's, and is uninitialised until it is written."""

    outputs: Float[Array, "slots*queries value_dim"]
    # The log-sum-exp of each query's scores, in base 2.
    lse: Float[Array, " slots*queries"]

    @classmethod
    def shapes(cls, size: int, value_dim: int) -> "Partials":
        return cls._make(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((size, value_dim), (size,)))


def merge_layout(spec: KernelSpec) -> Layout:
    return warp_per_row(spec.value_dim // 32)


def merge(
    spec: KernelSpec,
    partials: Partials,
    outputs: Ref,
    *,
    sources: Int[Array, " queries"],
    targets: Int[Array, " queries"],
    slots: Scalar,
    slot_size: int,
    sinks: PerQuery | None,
) -> None:
    """Merges `MERGED_QUERIES` queries over consecutive slots. `sources` has their rows in the first of those.

    Partial results leave the sinks out, so that they count once, here.
    """
    layout = merge_layout(spec)

    def load(slot: Scalar) -> tuple[Array, Array]:
        rows = sources + jnp.minimum(slot, slots - 1) * slot_size
        lse = gather_rows(spec, partials.lse, rows, layout) + jnp.where(slot < slots, 0.0, -jnp.inf)
        return gather_rows(spec, partials.outputs, rows, layout), lse

    def merge_step(step: Scalar, softmax: Softmax) -> Softmax:
        for part, lse in [load(step * SLOTS_PER_STEP + i) for i in range(SLOTS_PER_STEP)]:
            max_score = jnp.maximum(softmax.max_score, lse)
            decay = jnp.exp2(softmax.max_score - max_score)
            weight = jnp.exp2(lse - max_score)
            weighted = softmax.weighted * across(decay, spec.value_dim, layout)
            weighted += part * across(weight, spec.value_dim, layout)
            softmax = Softmax(max_score, softmax.total * decay + weight, weighted)
        return softmax

    empty = Softmax.empty(MERGED_QUERIES, spec.value_dim, layout)
    softmax = lax.fori_loop(0, pl.cdiv(slots, SLOTS_PER_STEP), merge_step, empty)
    scatter_rows(spec, outputs, targets, softmax.outputs(layout, sinks).astype(spec.dtype), layout)
