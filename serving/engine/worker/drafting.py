"""The programs of a speculation head, whose cache shares the page table of a group of full attention.

After each step, `head_prefill` or `head_decode` runs it on the same tokens. `draft` goes on from there, for all of a
draft's tokens in one program.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.stages import Lowered
from jaxtyping import Array, Float, Int

from meshserve.kernels_pallas.attention.interface import PagedRows
from meshserve.model.layers.batch import PagedBatch
from meshserve.model.layers.cache_spec import LayerCache
from meshserve.model.text.draft_head import DraftNetwork
from meshserve.serving.engine.worker import sampler
from meshserve.serving.engine.worker.lowering import lower
from meshserve.serving.engine.worker.packing import StepLayout
from meshserve.serving.engine.worker.settings import SETTING_NAMES
from meshserve.serving.engine.worker.shapes import StageSpec
from meshserve.sharding.mesh import sharding


def lower_next_tokens(spec: StageSpec, rows: int) -> Lowered:
    """Puts the sampled tokens among those that the host knew to follow."""

    def next_tokens(known: Array, sampled_rows: Array, sampled: Array) -> Array:
        return known.at[sampled_rows[0]].set(sampled, mode="drop")

    shapes = spec.array(spec.capacity.max_step_tokens), spec.array(3, rows), spec.array(rows)
    return jax.jit(next_tokens, out_shardings=sharding(spec.mesh)).lower(*shapes)


def lower_head_step(step: str, spec: StageSpec, size: int) -> Lowered:
    capacity = spec.capacity
    layout = StepLayout.of(step, size, capacity)
    shapes, structure = jax.tree.flatten(DraftNetwork(spec.model))
    is_decode = step == "decode"

    def head_step(
        own: tuple[LayerCache, Array], weights: list[Array], features: Array, table: Array, packed: Array, ids: Array
    ) -> tuple[LayerCache, Array]:
        cache, states = own
        network = jax.tree.unflatten(structure, weights)
        fields = layout.fields(packed)
        pages = fields.token_pages.reshape(layout.groups, -1)[capacity.full_group]
        rows = PagedRows(table[fields.row_slots], fields.context_lens, fields.query_starts)
        can_fuse = is_decode and capacity.max_decoded_chunk == 1
        batch = PagedBatch(fields.positions, pages, rows, None, None, None, spec.attention, is_decode, can_fuse)
        is_real = fields.token_slots < capacity.max_sequences
        new, cache = network(ids[:size], network.head.merge(features[:size]), cache, batch, is_real)
        return cache, lax.dynamic_update_slice(states, new, (0, 0))

    state = spec.state.model
    own = state.caches[-1], state.head_states
    inputs = spec.array(layout.size), spec.array(capacity.max_step_tokens)
    return lower(head_step, own, shapes, state.head_inputs, state.page_tables[capacity.full_group], *inputs, gives=own)


def lower_draft(spec: StageSpec, size: int) -> Lowered:
    capacity = spec.capacity
    tokens = capacity.draft_sizes[size]
    shapes, structure = jax.tree.flatten(DraftNetwork(spec.model))

    def draft(
        cache: LayerCache, weights: list[Array], states: Array, table: Array, rows: Array, packed_settings: Array
    ) -> tuple[LayerCache, Int[Array, "rows tokens"]]:
        network = jax.tree.unflatten(structure, weights)
        settings = sampler.unpack_settings(packed_settings)
        is_real = settings["slot"] < capacity.max_sequences
        query_starts = jnp.minimum(jnp.arange(size + 1), is_real.sum())
        table = table[settings["slot"]]
        state = states.at[rows[0]].get(mode="fill", fill_value=0)
        drafts = [_choose(spec, network, state, settings, 0)]
        for number in range(1, tokens):
            # The head's position is two before that of the token that it predicts.
            positions = jnp.where(is_real, settings["position"] + number - 2, 0)
            pages = rows[number]
            table = table.at[jnp.arange(size), positions // capacity.page_size].set(jnp.where(is_real, pages, 0))
            paged = PagedRows(table, (positions + 1) * is_real, query_starts)
            batch = PagedBatch(positions, pages, paged, None, None, None, spec.attention, is_decode=True, can_fuse=True)
            state, cache = network(drafts[-1], state, cache, batch, is_real)
            drafts.append(_choose(spec, network, state, settings, number))
        return cache, jnp.stack(drafts, axis=1)

    state = spec.state.model
    cache = state.caches[-1]
    inputs = state.page_tables[capacity.full_group], spec.array(tokens, size), spec.array(size, len(SETTING_NAMES))
    return lower(draft, cache, shapes, state.head_states, *inputs, gives=(cache, spec.array()))


def _choose(
    spec: StageSpec, network: DraftNetwork, state: Float[Array, "rows hidden"], settings: sampler.Settings, number: int
) -> Int[Array, " rows"]:
    """Draws with the noise that the sampler will use, so that the two agree wherever their logits nearly do."""
    logits = lax.with_sharding_constraint(network.logits(state), sharding(spec.mesh))
    temperatures = settings["temperature"][:, None]
    token_ids = network.token_ids

    def with_noise() -> Array:
        noise = sampler.gumbel_noise({**settings, "position": settings["position"] + number}, spec.vocab_size)
        return logits + temperatures * noise[:, token_ids]

    return token_ids[lax.cond(temperatures.any(), with_noise, lambda: logits).argmax(axis=1)]
