"""The jitted programs that make up a step, each lowered for one size.

`prefill` and `decode` run the model and leave hidden states behind. `compute_logits` turns the ones that matter into
logits and their likeliest tokens; `sample` and `logprobs` follow only if a request needs them. `encode` comes first
in a step that meets new tiles of an image. A pooling model has only `prefill`, and then `pool`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.stages import Lowered
from jaxtyping import Array, Float

from meshserve.kernels_pallas.cpu.matmul import cpu_argmax
from meshserve.model.layers.pooler import PooledRows
from meshserve.serving.constraints.masks import mask_words
from meshserve.serving.engine.worker import drafting, page_copies, sampler
from meshserve.serving.engine.worker.forward import forward, input_shapes
from meshserve.serving.engine.worker.lowering import lower
from meshserve.serving.engine.worker.packing import StepLayout
from meshserve.serving.engine.worker.sampler import History, Logprobs
from meshserve.serving.engine.worker.settings import SETTING_NAMES
from meshserve.serving.engine.worker.shapes import ModelState, StageSpec
from meshserve.sharding.mesh import platform, sharding


def lower_program(spec: StageSpec, name: str, size: int | None = None) -> Lowered:
    """Lowers a program for `size` tokens, rows or tiles. The programs that set up a slot have no size."""
    return _LOWERINGS[name](spec) if size is None else _LOWERINGS[name](spec, size)


def _lower_forward(step: str, spec: StageSpec, size: int) -> Lowered:
    # Flat lists cross into a program far faster than modules do.
    shapes, structure = jax.tree.flatten(spec.model)

    def run(state: ModelState, weights: list[Array], source: Any, packed: Array) -> tuple[ModelState, Array]:
        return forward(spec, step, size, state, jax.tree.unflatten(structure, weights), source, packed)

    run.__name__ = step
    state = spec.state.model
    return lower(run, state, shapes, *input_shapes(spec, step, size), gives=(state, spec.array()))


def _lower_encode(spec: StageSpec, tiles: int) -> Lowered:
    assert spec.model.vision
    shapes, structure = jax.tree.flatten(spec.model.vision)
    tiling = spec.model.vision.config.tiling

    def encode(table: Array, weights: list[Array], pixels: Array, slots: Array, grid: Array) -> Array:
        encoder = jax.tree.unflatten(structure, weights)
        rows = slots[:, None] * tiling.tile_features + jnp.arange(tiling.tile_features)
        table = table.at[rows].set(encoder(pixels, grid), mode="drop")
        if separators := len(encoder.config.separator_axes):
            table = table.at[-separators:].set(encoder.separators())
        return table

    table = spec.state.model.features
    pixels = spec.array(tiles, *tiling.tile_shape, dtype=tiling.pixel_type)
    return lower(encode, table, shapes, pixels, spec.array(tiles), spec.array(2), gives=table)


def _lower_compute_logits(spec: StageSpec, rows: int) -> Lowered:
    shapes, structure = jax.tree.flatten(spec.model.head)
    argmax = cpu_argmax if platform(spec.mesh) == "cpu" else partial(jnp.argmax, axis=1)

    def compute_logits(last_tokens: Array, weights: list[Array], hidden: Array, packed: Array) -> tuple[Array, ...]:
        token_indices, slots, adapters = packed
        logits = jax.tree.unflatten(structure, weights)(
            hidden.at[token_indices].get(mode="fill", fill_value=0), adapters
        )
        in_vocabulary = jnp.arange(logits.shape[1]) < spec.vocab_size
        token_ids = argmax(jnp.where(in_vocabulary, logits, -jnp.inf)).astype(jnp.int32)
        return last_tokens.at[slots].set(token_ids, mode="drop"), token_ids, logits

    state, last_tokens, *_ = spec.state
    gives = last_tokens, spec.array(rows), spec.logits(rows)
    return lower(compute_logits, last_tokens, shapes, state.hidden, spec.array(3, rows), gives=gives)


def _lower_pool(spec: StageSpec, tokens: int) -> Lowered:
    shapes, structure = jax.tree.flatten(spec.model.pooler)

    def pool(partials: Array, weights: list[Array], hidden: Array, packed: Array) -> tuple[Array, Array]:
        return jax.tree.unflatten(structure, weights)(hidden[:tokens], PooledRows(*packed), partials)

    partials = spec.state.pooled
    packed = spec.array(len(PooledRows._fields), StepLayout.of("prefill", tokens, spec.capacity).rows)
    return lower(pool, partials, shapes, spec.state.model.hidden, packed, gives=(spec.array(), partials))


def _lower_sample(spec: StageSpec, rows: int) -> Lowered:
    max_draft_tokens = spec.capacity.max_draft_tokens

    def sample(
        state: tuple[Array, History], logits: Array, packed: Array, masks: Array
    ) -> tuple[tuple[Array, History], Array]:
        last_tokens, history = state
        settings = sampler.unpack_settings(packed)
        whole = _gathered(spec, logits)
        token_ids = sampler.sample(whole, history, settings, masks, max_draft_tokens, on_gpu=spec.capacity.on_gpu)
        last_tokens = last_tokens.at[settings["slot"]].set(token_ids, mode="drop")
        return (last_tokens, sampler.update_history(history, settings, token_ids, max_draft_tokens)), token_ids

    state = spec.state.last_tokens, spec.state.history
    settings = spec.array(rows, len(SETTING_NAMES))
    masks = spec.array(rows, mask_words(spec.vocab_size), dtype=jnp.uint32)
    return lower(sample, state, spec.logits(rows), settings, masks, gives=(state, spec.array(rows)))


def _lower_logprobs(spec: StageSpec, rows: int) -> Lowered:
    def logprobs(logits: Array, token_ids: Array) -> Logprobs:
        return sampler.compute_logprobs(_gathered(spec, logits), token_ids, spec.max_logprobs)

    return jax.jit(logprobs, out_shardings=sharding(spec.mesh)).lower(spec.logits(rows), spec.array(rows))


def _lower_set_row(spec: StageSpec, tables: Any) -> Lowered:
    """Writes one slot's row of each of these tables."""

    def set_row(tables: Any, slot: Array, *rows: Array) -> Any:
        leaves, structure = jax.tree.flatten(tables)
        return jax.tree.unflatten(structure, [a.at[slot].set(row) for a, row in zip(leaves, rows, strict=True)])

    rows = [spec.array(table.shape[1], dtype=table.dtype) for table in jax.tree.leaves(tables)]
    return lower(set_row, tables, spec.array(), *rows, gives=tables)


def _gathered(spec: StageSpec, logits: Float[Array, "rows padded"]) -> Float[Array, "rows vocab"]:
    # One gather costs less than a collective in each pass over the vocabulary.
    whole = lax.with_sharding_constraint(logits, sharding(spec.mesh))
    if spec.capacity.on_gpu and spec.mesh.size > 1:
        # The gather leaves them column-major, and the sampler's reductions would then overflow shared memory.
        whole = with_layout_constraint(whole, Layout(major_to_minor=(0, 1)))
    return whole[:, : spec.vocab_size]


_LOWERINGS: dict[str, Callable[..., Lowered]] = {
    "prefill": partial(_lower_forward, "prefill"),
    "decode": partial(_lower_forward, "decode"),
    "encode": _lower_encode,
    "compute_logits": _lower_compute_logits,
    "pool": _lower_pool,
    "sample": _lower_sample,
    "logprobs": _lower_logprobs,
    "next_tokens": drafting.lower_next_tokens,
    "head_prefill": partial(drafting.lower_head_step, "prefill"),
    "head_decode": partial(drafting.lower_head_step, "decode"),
    "draft": drafting.lower_draft,
    "read_pages": page_copies.lower_read_pages,
    "write_pages": page_copies.lower_write_pages,
    "set_pages": lambda spec: _lower_set_row(spec, spec.state.model.page_tables),
    "set_history": lambda spec: _lower_set_row(spec, spec.state.history),
}
