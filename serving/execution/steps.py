"""The jitted steps, and the state that they keep on the devices.

Prefill and decode run the model and leave hidden states behind. `pick` turns the ones that matter into logits and
their likeliest tokens; `sample` and `score` follow only if a request needs them. `encode` comes first
in a step that meets new tiles of an image. Each is compiled by one size alone.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.stages import Lowered
from jaxtyping import Array, Float, Int

from meshserve.kernels_pallas.paged import KVPages, PagedAttention, PagedRows
from meshserve.model.layers.attention import PagedBatch
from meshserve.model.text.decoder import Decoder
from meshserve.serving.constraints.masks import mask_words
from meshserve.serving.execution import sampler
from meshserve.serving.execution.packing import ON_DEVICE, TEXT, StepFields, StepLayout
from meshserve.serving.execution.sampler import History, Scores
from meshserve.serving.execution.settings import GENERATED_ONCE, SETTING_NAMES
from meshserve.serving.planning.needs import encoder_batch, feature_table
from meshserve.serving.scheduling.capacity import Capacity
from meshserve.sharding.mesh import sharding


class ModelState(NamedTuple):
    caches: list[KVPages]
    # One for each group of layers. Patched by each step, so that what the host sends does not grow with max_model_len.
    page_tables: list[Int[Array, "slots max_pages"]]
    # The last step's output, at the top of a buffer whose shape is the same for every bucket.
    hidden: Float[Array, "max_tokens hidden"] | None
    # Of the tiles that were encoded lately. None for a text model.
    features: Float[Array, "rows hidden"] | None


class DeviceState(NamedTuple):
    """In a pipeline, only the last stage has what logits and sampling need."""

    model: ModelState
    # Lets a step be dispatched before the host has seen the tokens that it starts from.
    last_tokens: Int[Array, " slots"] | None
    history: History | None


class Steps:
    """Lowers each program from shapes alone, so it needs neither weights nor a device to run on."""

    def __init__(self, model: Decoder, attention: PagedAttention, capacity: Capacity, max_logprobs: int) -> None:
        self._attention, self.capacity, self.mesh = attention, capacity, model.place.mesh
        self.interpreted = attention.interpreted
        self.vocab_size = model.config.vocab_size
        self._max_logprobs = min(max_logprobs, self.vocab_size)
        self.is_first, self.is_last = model.is_first, model.is_last
        self._head_size = model.head.linear.weight.shape[0] if model.head else 0
        self._hidden_size, self._dtype = model.config.hidden_size, model.place.dtype
        self._rope = model.config.rope.within(capacity.max_model_len)
        self._vision, self.encoder_batch = model.vision, encoder_batch(model, capacity)
        # Flat lists cross into a program far faster than modules do.
        self._weights, self._model_structure = jax.tree.flatten(model)
        self._head_weights, self._head_structure = jax.tree.flatten(model.head)

        slots, max_pages = capacity.max_sequences, -(-capacity.max_model_len // capacity.page_size)
        history = History(self._shape(slots, self.vocab_size), self._shape(slots, self.vocab_size, dtype=jnp.float32))
        self.state_shapes = DeviceState(
            ModelState(
                model.cache_shapes(capacity.num_pages, capacity.page_size),
                [self._shape(slots, max_pages) for _ in capacity.windows],
                self._hidden(capacity.max_step_tokens) if self.is_last else None,
                feature_table(model, capacity),
            ),
            self._shape(slots) if self.is_last else None,
            history if self.is_last else None,
        )

    def prefill(self, tokens: int) -> Lowered:
        return self._forward("prefill", self._attention.prefill, StepLayout.of(tokens, self.capacity))

    def decode(self, rows: int) -> Lowered:
        return self._forward("decode", self._attention.decode, StepLayout.of(rows, self.capacity))

    def _forward(self, name: str, kernel: Callable[..., Array], layout: StepLayout) -> Lowered:
        def forward(state: ModelState, weights: list[Array], source: Any, packed: Array) -> tuple[Any, Array]:
            """`source` is the stage before's hidden states, or else each slot's last token, if those are kept."""
            step = layout.fields(packed)
            page_tables, batches = [], []
            for table, pages in zip(state.page_tables, step.token_pages.reshape(layout.groups, -1), strict=True):
                entries = table.at[step.token_slots, step.positions // self.capacity.page_size]
                page_tables.append(entries.set(pages, mode="drop"))
                rows = PagedRows(page_tables[-1][step.row_slots], step.context_lens, step.query_starts)
                batches.append(PagedBatch(step.positions, pages, rows, kernel))

            model = jax.tree.unflatten(self._model_structure, weights)
            x = _embedded(model, step, source, state.features) if self.is_first else source
            hidden, caches = model(x, self._rope.at(step.positions), state.caches, batches)
            if state.hidden is None:
                return ModelState(caches, page_tables, None, state.features), hidden
            hidden = lax.dynamic_update_slice(state.hidden, hidden, (0, 0))
            return ModelState(caches, page_tables, hidden, state.features), hidden[0, 0]

        forward.__name__ = name
        state, last_tokens, _ = self.state_shapes
        source = last_tokens if self.is_first else self._hidden(layout.tokens)
        gives = state, self._shape()
        return _lower(forward, state, self._weights, source, self._shape(layout.size), gives=gives)

    def encode(self, tiles: int) -> Lowered:
        assert self._vision
        (shapes, structure), tiling = jax.tree.flatten(self._vision), self._vision.config.tiling

        def encode(table: Array, weights: list[Array], pixels: Array, slots: Array) -> Array:
            encoder = jax.tree.unflatten(structure, weights)
            rows = slots[:, None] * tiling.tile_features + jnp.arange(tiling.tile_features)
            table = table.at[rows].set(encoder(pixels), unique_indices=True)
            if separators := len(encoder.config.separator_axes):
                table = table.at[-separators:].set(encoder.separators())
            return table

        table = self.state_shapes.model.features
        pixels = self._shape(tiles, tiling.size, tiling.size, 3, dtype=tiling.pixel_type)
        return _lower(encode, table, shapes, pixels, self._shape(tiles), gives=table)

    def pick(self, rows: int) -> Lowered:
        def pick(last_tokens: Array, head_weights: list[Array], hidden: Array, packed: Array) -> tuple[Array, ...]:
            token_indices, slots = packed
            logits = jax.tree.unflatten(self._head_structure, head_weights)(hidden[token_indices])
            in_vocabulary = jnp.arange(self._head_size) < self.vocab_size
            token_ids = jnp.argmax(jnp.where(in_vocabulary, logits, -jnp.inf), axis=1).astype(jnp.int32)
            return last_tokens.at[slots].set(token_ids, mode="drop"), token_ids, logits

        state, last_tokens, _ = self.state_shapes
        gives = last_tokens, self._shape(rows), self._logits(rows)
        return _lower(pick, last_tokens, self._head_weights, state.hidden, self._shape(2, rows), gives=gives)

    def sample(self, rows: int) -> Lowered:
        def sample(
            state: tuple[Array, History], logits: Array, packed: Array, masks: Array
        ) -> tuple[tuple[Array, History], Array]:
            (last_tokens, history), settings = state, sampler.unpack_settings(packed)
            token_ids = sampler.sample(self._whole(logits), history, settings, masks)
            marks = history.marks.at[settings["slot"], token_ids].add(GENERATED_ONCE, mode="drop")
            last_tokens = last_tokens.at[settings["slot"]].set(token_ids, mode="drop")
            return (last_tokens, history._replace(marks=marks)), token_ids

        state = self.state_shapes.last_tokens, self.state_shapes.history
        settings = self._shape(rows, len(SETTING_NAMES))
        masks = self._shape(rows, mask_words(self.vocab_size), dtype=jnp.uint32)
        return _lower(sample, state, self._logits(rows), settings, masks, gives=(state, self._shape(rows)))

    def score(self, rows: int) -> Lowered:
        def score(logits: Array, token_ids: Array) -> Scores:
            return sampler.score(self._whole(logits), token_ids, self._max_logprobs)

        return jax.jit(score, out_shardings=sharding(self.mesh)).lower(self._logits(rows), self._shape(rows))

    def set_pages(self) -> Lowered:
        """Gives a slot the pages that it has found in the prefix cache."""
        return self._set_row(self.state_shapes.model.page_tables)

    def set_history(self) -> Lowered:
        return self._set_row(self.state_shapes.history)

    def _set_row(self, tables: Any) -> Lowered:
        def set_row(tables: Any, slot: Array, *rows: Array) -> Any:
            leaves, structure = jax.tree.flatten(tables)
            return jax.tree.unflatten(structure, [a.at[slot].set(row) for a, row in zip(leaves, rows, strict=True)])

        rows = [self._shape(table.shape[1], dtype=table.dtype) for table in jax.tree.leaves(tables)]
        return _lower(set_row, tables, self._shape(), *rows, gives=tables)

    def _whole(self, logits: Float[Array, "rows padded"]) -> Float[Array, "rows vocab"]:
        # One gather costs less than a collective in each pass over the vocabulary.
        return lax.with_sharding_constraint(logits, sharding(self.mesh))[:, : self.vocab_size]

    def _hidden(self, tokens: int) -> Any:
        return self._shape(tokens, self._hidden_size, dtype=self._dtype)

    def _logits(self, rows: int) -> Any:
        return jax.ShapeDtypeStruct((rows, self._head_size), jnp.float32, sharding=sharding(self.mesh, None, "vocab"))

    def _shape(self, *shape: int, dtype: Any = jnp.int32) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding(self.mesh))


def _embedded(model: Decoder, step: StepFields, last_tokens: Array | None, features: Array | None) -> Array:
    token_ids = step.token_ids
    if last_tokens is not None:
        token_ids = jnp.where(token_ids == ON_DEVICE, last_tokens.at[step.token_slots].get(mode="clip"), token_ids)
    x = model.embed(token_ids)
    return x if features is None else jnp.where(step.feature_rows[:, None] == TEXT, x, features[step.feature_rows])


def _lower(function: Callable[..., Any], state: Any, *arguments: Any, gives: Any) -> Lowered:
    """The first argument is donated, and so updated in place."""
    placed = jax.tree.map(lambda leaf: leaf.sharding, gives)
    return jax.jit(function, donate_argnums=0, out_shardings=placed).lower(state, *arguments)
