"""Merging the results that decode's workers leave for parts of a row."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from meshserve.kernels_pallas.mosaic.flash import Softmax
from meshserve.kernels_pallas.mosaic.rows import (
    SKIP,
    WARPS,
    across,
    gather_rows,
    row_numbers,
    scatter_rows,
    warp_per_row,
)
from meshserve.kernels_pallas.mosaic.spec import KernelSpec, Ref, Scalar

_HEADS_PER_BLOCK = WARPS
SLOTS_PER_STEP = 8  # Their loads are in flight together, so a long row waits for memory less often.


class Partials(NamedTuple):
    """Slots that no worker wrote are uninitialised."""

    outputs: Float[Array, "slots*heads head_dim"]
    log_totals: Float[Array, " slots*kv_heads*padded_group"]


def merge(
    spec: KernelSpec, partials: Partials, first_slots: Int[Array, " rows"], slot_counts: Int[Array, " rows"]
) -> Float[Array, "rows*heads head_dim"]:
    layout = warp_per_row(spec.head_dim // 32)

    def merge_partials(partials: Partials, first_slots: Ref, slot_counts: Ref, merged: Ref) -> None:
        row = lax.axis_index("row")
        heads = lax.axis_index("heads") * _HEADS_PER_BLOCK + row_numbers(_HEADS_PER_BLOCK, layout)
        first_slot, count = first_slots[row], slot_counts[row]
        real_heads = jnp.minimum(heads, spec.heads - 1)
        padded_heads = real_heads + lax.div(real_heads, spec.group) * (spec.padded_group - spec.group)

        def load(index: Scalar) -> tuple[Array, Array]:
            slot = first_slot + jnp.minimum(index, count - 1)
            outputs = gather_rows(spec, partials.outputs, slot * spec.heads + real_heads, layout)
            log_total = gather_rows(spec, partials.log_totals, slot * spec.padded_heads + padded_heads, layout)
            return outputs, log_total + jnp.where(index < count, 0.0, -jnp.inf)

        def merge_step(step: Scalar, softmax: Softmax) -> Softmax:
            for outputs, log_total in [load(step * SLOTS_PER_STEP + i) for i in range(SLOTS_PER_STEP)]:
                peak = jnp.maximum(softmax.peak, log_total)
                decay, weight = jnp.exp2(softmax.peak - peak), jnp.exp2(log_total - peak)
                weighted = softmax.weighted * across(decay, spec.head_dim, layout)
                weighted += outputs * across(weight, spec.head_dim, layout)
                softmax = Softmax(peak, softmax.total * decay + weight, weighted)
            return softmax

        empty = Softmax.empty(_HEADS_PER_BLOCK, spec.head_dim, layout)
        softmax = lax.fori_loop(0, pl.cdiv(count, SLOTS_PER_STEP), merge_step, empty)
        targets = jnp.where(heads < spec.heads, row * spec.heads + heads, SKIP)
        scatter_rows(spec, merged, targets, softmax.outputs(layout).astype(spec.dtype), layout)

    return spec.kernel(
        merge_partials,
        out_type=jax.ShapeDtypeStruct((len(first_slots) * spec.heads, spec.head_dim), spec.dtype),
        grid=(len(first_slots), pl.cdiv(spec.heads, _HEADS_PER_BLOCK)),
        grid_names=("row", "heads"),
    )(partials, first_slots, slot_counts)
