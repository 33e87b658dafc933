"""The traced pass through the model that prefill and decode share."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from meshserve.kernels_pallas.attention.interface import PagedRows
from meshserve.kernels_pallas.delta.interface import StateRows
from meshserve.model.layers.batch import PagedBatch
from meshserve.model.text.decoder import Decoder, ImageFeatures, LayerInputs, run_layers
from meshserve.model.text.encoder import Encoder
from meshserve.serving.engine.scheduler.capacity import Capacity
from meshserve.serving.engine.worker.packing import ON_DEVICE, TEXT, StepFields, StepLayout
from meshserve.serving.engine.worker.shapes import ModelState, StageSpec
from meshserve.sharding.mesh import platform

# XLA pads a GPU's matmuls to a multiple of this many tokens, with further kernels around each.
_MATMUL_TOKENS = 8


def input_shapes(spec: StageSpec, step: str, size: int) -> tuple[Any, Any]:
    """The shapes of `forward`'s `source` and `packed`."""
    source = spec.state.last_tokens if spec.model.is_first else spec.hidden(size)
    return source, spec.array(StepLayout.of(step, size, spec.capacity).size)


def forward(
    spec: StageSpec, step: str, size: int, state: ModelState, model: Decoder, source: Array | None, packed: Array
) -> tuple[ModelState, Array]:
    """Runs a stage's layers on a prefill or decode step of this many tokens.

    `source` is the stage before's hidden states, or else each slot's last token, if those are kept.
    """
    state, inputs = before_layers(spec, step, size, state, model, source, packed)
    if spare := _spare_tokens(model, size):
        inputs = _padded(inputs, spare, spec.capacity)
    x, caches, tapped = run_layers(model.own_layers, model.routes, state.caches, inputs, model.span.start)
    return after_layers(state._replace(caches=caches), model, x[:size], [each[:size] for each in tapped])


def before_layers(
    spec: StageSpec, step: str, size: int, state: ModelState, model: Decoder, source: Array | None, packed: Array
) -> tuple[ModelState, LayerInputs]:
    """Unpacks the step, adds its pages to the page tables, and embeds its tokens."""
    capacity = spec.capacity
    layout = StepLayout.of(step, size, capacity)
    fields = layout.fields(packed)
    is_decode = step == "decode"
    shared: dict[str, Any] = {
        "adapters": fields.adapters if layout.has_adapters else None,
        "lookaheads": fields.lookaheads if layout.lookaheads else None,
        "states": _state_rows(fields) if layout.state_slots else None,
        "attention": spec.attention,
        "is_decode": is_decode,
        "can_fuse": is_decode and capacity.max_decoded_chunk == 1,
    }
    page_tables = []
    batches = []
    for table, pages in zip(state.page_tables, fields.token_pages.reshape(layout.groups, -1), strict=True):
        page_tables.append(table.at[fields.token_slots, fields.positions // capacity.page_size].set(pages, mode="drop"))
        rows = PagedRows(page_tables[-1][fields.row_slots], fields.context_lens, fields.query_starts)
        batches.append(PagedBatch(fields.positions, pages, rows, **shared))
    x = source
    extras: list[Array | None] = [None] * len(model.span)
    if model.is_first:
        x, extras = _embedded(model, fields, source, state.features)
    assert x is not None
    if isinstance(model, Encoder) and model.embeddings:
        x = model.embeddings(x, fields.token_ids, fields.positions, fields.token_types)
    if platform(spec.mesh) == "cpu":
        # Padding that starts as zeros stays so in every layer, and the native matmuls skip it.
        x = jnp.where(fields.token_slots[:, None] < capacity.max_sequences, x, 0)
    offsets = fields.rope_inputs.reshape(3, -1) if capacity.has_mrope else None
    is_long = fields.rope_inputs if capacity.short_context else None
    # XLA would otherwise work out the sines again in every layer, for every head.
    rotations = lax.optimization_barrier([rope.at(fields.positions, offsets, is_long) for rope in model.config.ropes])
    return state._replace(page_tables=page_tables), LayerInputs(x, rotations, batches, extras)


def _state_rows(fields: StepFields) -> StateRows:
    reads, writes = fields.state_slots.reshape(2, -1)
    starts = fields.query_starts[:-1]
    return StateRows(starts, jnp.diff(fields.query_starts), reads.at[starts].get(mode="clip"), writes)


def after_layers(state: ModelState, model: Decoder, x: Array, tapped: list[Array]) -> tuple[ModelState, Array]:
    """Returns the next stage's input. The last stage keeps its hidden states, and returns something to wait for."""
    if state.hidden is None:
        return state, x
    hidden = lax.dynamic_update_slice(state.hidden, model.norm(x) if model.norm else x, (0, 0))
    if state.tapped is not None:
        state = state._replace(tapped=lax.dynamic_update_slice(state.tapped, jnp.hstack(tapped), (0, 0)))
    return state._replace(hidden=hidden), hidden[0, 0]


def _spare_tokens(model: Decoder, tokens: int) -> int:
    """How many tokens to pad with. On a GPU they are free, unless they would choose experts of their own."""
    if platform(model.placement.mesh) == "cpu" or any(model.config.layers[n].experts for n in model.span):
        return 0
    return -tokens % _MATMUL_TOKENS


def _padded(inputs: LayerInputs, count: int, capacity: Capacity) -> LayerInputs:
    """Appends tokens, and as many rows, that see nothing and write nothing."""

    def pad(array: Array, **fill: Any) -> Array:
        return jnp.pad(array, [(0, count)] + [(0, 0)] * (array.ndim - 1), **fill)

    def pad_batch(batch: PagedBatch) -> PagedBatch:
        table, context_lens, query_starts = batch.rows
        states = batch.states
        return replace(
            batch,
            **jax.tree.map(pad, {name: getattr(batch, name) for name in ("positions", "adapters", "lookaheads")}),
            token_pages=pad(batch.token_pages, constant_values=capacity.num_pages),
            rows=PagedRows(pad(table), pad(context_lens), pad(query_starts, mode="edge")),
            states=states and states._replace(writes=pad(states.writes, constant_values=capacity.state_slots)),
        )

    return jax.tree.map(pad, inputs._replace(batches=[]))._replace(batches=list(map(pad_batch, inputs.batches)))


def _embedded(
    model: Decoder, fields: StepFields, last_tokens: Array | None, features: Array | None
) -> tuple[Array, list[Array | None]]:
    token_ids = fields.token_ids
    if last_tokens is not None:
        token_ids = jnp.where(token_ids == ON_DEVICE, last_tokens.at[fields.token_slots].get(mode="clip"), token_ids)
    if features is None:
        return model.embed(token_ids)
    return model.embed(token_ids, ImageFeatures(fields.feature_rows[:, None] != TEXT, features[fields.feature_rows]))
