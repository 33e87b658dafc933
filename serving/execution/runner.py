"""Turns planned steps into orders, and dispatches them without waiting for the devices."""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from meshserve.model.architecture import Architecture
from meshserve.serving.constraints.masks import allowing_all
from meshserve.serving.execution import settings
from meshserve.serving.execution.buckets import Buckets
from meshserve.serving.execution.executor import Executor
from meshserve.serving.execution.orders import Forward, ReadOut, Rows, SlotSetup, TileBatch
from meshserve.serving.execution.packing import StepLayout, pack_step
from meshserve.serving.execution.results import PendingStep
from meshserve.serving.scheduling.capacity import Capacity
from meshserve.serving.scheduling.scheduler import Chunk, StepPlan


class _Row(NamedTuple):
    """A position whose logits are needed."""

    chunk: Chunk
    position: int
    # Among the step's tokens.
    token_index: int


class Runner:
    def __init__(self, architecture: Architecture, capacity: Capacity, buckets: Buckets, executor: Executor) -> None:
        self.capacity, self.executor, self._buckets = capacity, executor, buckets
        self._vocab_size = architecture.config.vocab_size
        self._pixel_type = architecture.vision.tiling.pixel_type if architecture.vision else None
        # By slot. The extra row pads batches.
        self._no_slot = capacity.max_sequences
        self._settings = settings.idle_settings(self._no_slot + 1, self._no_slot)
        self._steps = 0

    def forward(self, plan: StepPlan) -> None:
        """Runs the model. `read_out` must follow."""
        if plan.tokens == len(plan.chunks):
            step, size = "decode", self._buckets.for_rows(plan.tokens)
        else:
            step, size = "prefill", self._buckets.for_tokens(plan.tokens)
        packed = pack_step(plan, StepLayout.of(size, self.capacity), self.capacity)
        setups = list(map(self._set_up_slot, plan.admitted))
        self._steps += 1
        self.executor.forward(Forward(self._steps, step, size, packed, setups, self._tile_batches(plan.images.tiles)))

    def read_out(self, plan: StepPlan, allowed: Mapping[int, np.ndarray]) -> PendingStep:
        """Turns the model's output into tokens and scores. `allowed` has the masks of the requests that have one."""
        sampled, scored = [], []
        for chunk, end in zip(plan.chunks, itertools.accumulate(c.end - c.start for c in plan.chunks), strict=True):
            if chunk.samples:
                sampled.append(_Row(chunk, chunk.end - 1, end - 1))
            scored += [_Row(chunk, position, end - (chunk.end - position)) for position in chunk.scored]
        most = self.capacity.max_sequences
        scored_batches = [scored[first : first + most] for first in range(0, len(scored), most)]
        batches = [*map(self._to_score, scored_batches), *([self._to_sample(sampled, allowed)] if sampled else [])]
        return PendingStep(
            self.executor.read_out(ReadOut(batches)),
            [[row.chunk.sequence for row in rows] for rows in scored_batches],
            [row.chunk.sequence for row in sampled],
        )

    def _set_up_slot(self, chunk: Chunk) -> SlotSetup:
        sequence = chunk.sequence
        self._settings[chunk.slot] = settings.settings_row(sequence.request, chunk.slot, self._vocab_size)
        pages = [np.array([0] * run.first + [*run.pages], np.int32) for run in sequence.runs if chunk.start > 0]
        history = settings.history_row(sequence, self._vocab_size) if settings.uses_history(sequence.request) else ()
        return SlotSetup(chunk.slot, pages, [*history])

    def _tile_batches(self, tiles: Mapping[int, np.ndarray]) -> list[TileBatch]:
        waiting, batches = list(tiles), []
        while waiting:
            size = self._buckets.for_tiles(len(waiting))
            slots, waiting = waiting[:size], waiting[size:]
            pixels = np.stack([tiles[slot] for slot in slots], dtype=self._pixel_type)
            batches.append(TileBatch(pixels, np.array(slots, np.int32)))
        return batches

    def _to_sample(self, rows: list[_Row], allowed: Mapping[int, np.ndarray]) -> Rows:
        requests = [row.chunk.sequence.request for row in rows]
        picked = self._picked(rows, [row.chunk.slot for row in rows])
        scored, size = any(request.params.logprobs is not None for request in requests), picked.shape[1]
        chosen = self._settings[picked[1]]
        if not (allowed or chosen["temperature"].any() or chosen["uses_history"].any()):
            return Rows(picked, scored)
        chosen["position"][: len(rows)] = [row.position + 1 for row in rows]
        masks = None
        if allowed:
            masks = allowing_all(size, self._vocab_size)
            for number, request in enumerate(requests):
                if request.id in allowed:
                    masks[number] = allowed[request.id]
        return Rows(picked, scored, settings=chosen.view(np.int32).reshape(size, -1), masks=masks)

    def _to_score(self, rows: list[_Row]) -> Rows:
        picked, next_ids = self._picked(rows, []), [row.chunk.sequence.token_ids[row.position + 1] for row in rows]
        return Rows(picked, scored=True, token_ids=_padded(next_ids, picked.shape[1], 0))

    def _picked(self, rows: list[_Row], slots: list[int]) -> np.ndarray:
        size = self._buckets.for_rows(len(rows))
        return np.stack([_padded([row.token_index for row in rows], size, 0), _padded(slots, size, self._no_slot)])


def _padded(values: list[int], size: int, padding: int) -> np.ndarray:
    padded = np.full(size, padding, np.int32)
    padded[: len(values)] = values
    return padded
