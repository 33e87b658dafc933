"""Dispatches planned steps to the devices without waiting for them."""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from meshserve.model.text.decoder import Decoder
from meshserve.serving.constraints.masks import mask_words
from meshserve.serving.execution import settings
from meshserve.serving.execution.buckets import Buckets
from meshserve.serving.execution.packing import StepLayout, pack_step
from meshserve.serving.execution.programs import Programs
from meshserve.serving.execution.results import PendingRows, PendingStep
from meshserve.serving.execution.steps import DeviceState, Steps
from meshserve.serving.scheduling.scheduler import Chunk, StepPlan
from meshserve.sharding.mesh import sharding


class _Row(NamedTuple):
    """A position whose logits are needed."""

    chunk: Chunk
    position: int
    # Among the step's tokens.
    token_index: int


class Runner:
    def __init__(self, model: Decoder, steps: Steps) -> None:
        self.capacity, self._vocab_size = steps.capacity, steps.vocab_size
        self.model_config, self._interpreted = model.config, steps.interpreted
        self._buckets = Buckets(steps.capacity, steps.encoder_batch)
        self._programs = Programs(steps, self._buckets)
        self._weights, self._head_weights = jax.tree.leaves(model), jax.tree.leaves(model.head)
        self._vision_weights = jax.tree.leaves(model.vision)
        self._pixel_type = model.vision.config.tiling.pixel_type if model.vision else None
        zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype, device=leaf.sharding), steps.state_shapes)
        self._model_state, self._last_tokens, self._history = zeros
        # By slot. The extra row pads batches.
        self._no_slot = steps.capacity.max_sequences
        self._settings = settings.idle_settings(self._no_slot + 1, self._no_slot)
        self._mesh = steps.mesh
        # By size, masks that allow everything, which stay on the devices.
        self._no_masks: dict[int, Array] = {}

    @property
    def state(self) -> DeviceState:
        return DeviceState(self._model_state, self._last_tokens, self._history)

    def forward(self, plan: StepPlan) -> Array:
        """Runs the model. `read_out` must follow."""
        for chunk in plan.admitted:
            self._set_up_slot(chunk)
        self._encode(plan.images.tiles)
        if plan.tokens == len(plan.chunks):
            step, size = "decode", self._buckets.for_rows(plan.tokens)
        else:
            step, size = "prefill", self._buckets.for_tokens(plan.tokens)
        packed = pack_step(plan, StepLayout.of(size, self.capacity), self.capacity)
        forward = self._programs.get(step, size)
        self._model_state, finished = forward(self._model_state, self._weights, self._last_tokens, packed)
        # Pallas's interpreter runs programs of its own, which would wait forever behind any queued after this one.
        return finished.block_until_ready() if self._interpreted else finished

    def read_out(self, plan: StepPlan, finished: Array, allowed: Mapping[int, np.ndarray]) -> PendingStep:
        """Turns the model's output into tokens and scores. `allowed` has the masks of the requests that have one."""
        sampled, scored = [], []
        for chunk, end in zip(plan.chunks, itertools.accumulate(c.end - c.start for c in plan.chunks), strict=True):
            if chunk.samples:
                sampled.append(_Row(chunk, chunk.end - 1, end - 1))
            scored += [_Row(chunk, position, end - (chunk.end - position)) for position in chunk.scored]
        most = self.capacity.max_sequences
        return PendingStep(
            finished,
            [self._score_prompts(scored[first : first + most]) for first in range(0, len(scored), most)],
            self._sample(sampled, allowed) if sampled else None,
        )

    def warm_up(self) -> None:
        """After this, no request causes a compile."""
        self._programs.compile_all()

    def close(self) -> None:
        for array in jax.tree.leaves((self._weights, self.state, self._no_masks)):
            if not array.is_deleted():
                array.delete()

    def _set_up_slot(self, chunk: Chunk) -> None:
        sequence, slot = chunk.sequence, np.int32(chunk.slot)
        self._settings[slot] = settings.settings_row(sequence.request, chunk.slot, self._vocab_size)
        if chunk.start > 0:
            tables = self._model_state.page_tables
            rows = [_padded([0] * run.first + [*run.pages], tables[0].shape[1], 0) for run in sequence.runs]
            self._model_state = self._model_state._replace(
                page_tables=self._programs.get("set_pages")(tables, slot, *rows)
            )
        if settings.uses_history(sequence.request):
            row = settings.history_row(sequence, self._vocab_size)
            self._history = self._programs.get("set_history")(self._history, slot, *row)

    def _encode(self, tiles: Mapping[int, np.ndarray]) -> None:
        waiting = list(tiles)
        while waiting:
            size = self._buckets.for_tiles(len(waiting))
            slots, waiting = waiting[:size], waiting[size:]
            pixels = np.stack([tiles[slot] for slot in slots], dtype=self._pixel_type)
            features = self._programs.get("encode", size)(
                self._model_state.features, self._vision_weights, pixels, np.array(slots, np.int32)
            )
            self._model_state = self._model_state._replace(features=features)

    def _sample(self, rows: list[_Row], allowed: Mapping[int, np.ndarray]) -> PendingRows:
        size = self._buckets.for_rows(len(rows))
        sequences = [row.chunk.sequence for row in rows]
        slots = _padded([row.chunk.slot for row in rows], size, self._no_slot)
        token_ids, logits = self._pick(rows, slots)
        chosen = self._settings[slots]
        if allowed or chosen["temperature"].any() or chosen["uses_history"].any():
            chosen["position"][: len(rows)] = [row.position + 1 for row in rows]
            packed = chosen.view(np.int32).reshape(size, -1)
            state = self._last_tokens, self._history
            (self._last_tokens, self._history), token_ids = self._programs.get("sample", size)(
                state,
                logits,
                packed,
                self._masks(size, [allowed.get(s.request.id) for s in sequences] if allowed else []),
            )
        counts = [sequence.request.params.logprobs for sequence in sequences]
        wants_scores = any(count is not None for count in counts)
        scores = self._programs.get("score", size)(logits, token_ids) if wants_scores else None
        return PendingRows(sequences, token_ids, scores, counts)

    def _masks(self, size: int, rows: list[np.ndarray | None]) -> Array | np.ndarray:
        if not rows and size in self._no_masks:
            return self._no_masks[size]
        masks = np.full((size, mask_words(self._vocab_size)), 0xFFFFFFFF, np.uint32)
        for number, row in enumerate(rows):
            if row is not None:
                masks[number] = row
        if not rows:
            self._no_masks[size] = jax.make_array_from_callback(masks.shape, sharding(self._mesh), masks.__getitem__)
        return masks

    def _score_prompts(self, rows: list[_Row]) -> PendingRows:
        size = self._buckets.for_rows(len(rows))
        _, logits = self._pick(rows, _padded([], size, self._no_slot))
        next_ids = _padded([row.chunk.sequence.token_ids[row.position + 1] for row in rows], size, 0)
        sequences = [row.chunk.sequence for row in rows]
        counts = [sequence.request.params.prompt_logprobs for sequence in sequences]
        return PendingRows(sequences, next_ids, self._programs.get("score", size)(logits, next_ids), counts)

    def _pick(self, rows: list[_Row], slots: np.ndarray) -> tuple[Array, Array]:
        packed = np.stack([_padded([row.token_index for row in rows], len(slots), 0), slots])
        self._last_tokens, token_ids, logits = self._programs.get("pick", len(slots))(
            self._last_tokens, self._head_weights, self._model_state.hidden, packed
        )
        return token_ids, logits


def _padded(values: list[int], size: int, padding: int) -> np.ndarray:
    padded = np.full(size, padding, np.int32)
    padded[: len(values)] = values
    return padded
