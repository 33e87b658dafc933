"""Turns a scheduled batch into host arrays, and dispatches them without waiting for the devices."""

from collections.abc import Mapping

import numpy as np

from meshserve.model.loader.architecture import Architecture
from meshserve.serving.constraints.masks import allowing_all
from meshserve.serving.engine.interface import Masks, PageFormat, StepFuture
from meshserve.serving.engine.scheduler.capacity import Capacity
from meshserve.serving.engine.scheduler.output import Chunk, SchedulerOutput
from meshserve.serving.engine.scheduler.sequence import Sequence
from meshserve.serving.engine.worker import settings
from meshserve.serving.engine.worker.buckets import Buckets
from meshserve.serving.engine.worker.executor import Executor
from meshserve.serving.engine.worker.head_inputs import HeadInputs
from meshserve.serving.engine.worker.input_batch import InputBatch
from meshserve.serving.engine.worker.packing import StepLayout
from meshserve.serving.engine.worker.results import PendingPooling, PendingStep, Row
from meshserve.serving.protocol.engine_messages import PromptImage, Task
from meshserve.serving.protocol.step_inputs import ForwardInput, LogitsBatch, SampleInput, SlotSetup, TileBatch

_NO_SLOTS = np.zeros(0, np.intp)


class ModelRunner:
    """The `Runner` for a model on devices. It keeps each slot's sampling settings, and builds the executor's inputs."""

    def __init__(self, architecture: Architecture, capacity: Capacity, buckets: Buckets, executor: Executor) -> None:
        self.capacity = capacity
        self.executor = executor
        self._buckets = buckets
        self.draft: ModelRunner | None = None
        # Set if its KV pages are copied.
        self.page_format: PageFormat | None = None
        self.vocab_size = architecture.config.vocab_size
        self._pixel_type = architecture.loaded_vision.tiling.pixel_type if architecture.loaded_vision else None
        # By slot. The extra row pads batches.
        self._no_slot = capacity.max_sequences
        self._settings = settings.idle_settings(self._no_slot + 1, self._no_slot)
        self._needs_sampler = np.zeros(self._no_slot + 1, bool)
        # Its token is past the end, so it reads zeros.
        self._padding_row = np.array([[capacity.max_step_tokens], [self._no_slot], [0]], np.int32)
        self._token_indices = np.arange(capacity.max_sequences, dtype=np.int32)
        self._inputs = InputBatch(capacity)
        self._head_inputs = HeadInputs(capacity)
        # Of the step being dispatched.
        self._decode_slots = _NO_SLOTS
        self._steps = 0

    def execute(self, batch: SchedulerOutput) -> None:
        step, size = self._buckets.for_step(batch)
        self._decode_slots = np.array(batch.decode_slots, np.intp)
        packed = self._inputs.pack(batch, self._decode_slots, step, size)
        tiles = self._tile_batches(batch.images.tiles) + [self._whole_image(*each) for each in batch.images.whole]
        setups = list(map(self._set_up_slot, batch.admitted))
        self._steps += 1
        self.executor.forward(
            ForwardInput(self._steps, step, size, packed, setups, tiles, batch.adapters, self.executor.is_draft)
        )

    def sample(self, batch: SchedulerOutput, masks: Masks) -> StepFuture:
        if self.capacity.pools:
            return self._pool(batch)
        sampled, prompt = logits_rows(batch, masks)
        most = self.capacity.max_rows
        prompt_batches = [prompt[first : first + most] for first in range(0, len(prompt), most)]
        batches = list(map(self._prompt_batch, prompt_batches))
        if sampled or batch.decodes:
            batches.append(self._sampled_batch(self._decode_slots, sampled, masks))
        next_token_ids = self._head_inputs.next_token_ids(batch) if self.capacity.has_draft_head else None
        wait = self.executor.sample(SampleInput(batches, next_token_ids=next_token_ids))
        return PendingStep(wait, prompt_batches, len(batch.decodes), sampled, batch.draft_tokens > 0)

    def draft_with_head(self, sequences: list[Sequence]) -> dict[Sequence, list[int]]:
        if not (sequences := list(filter(self._head_inputs.has_state, sequences))):
            return {}
        inputs = self._head_inputs.for_drafts(sequences, self._buckets.for_drafts(len(sequences)), self._settings)
        (output,) = self.executor.draft_with_head(inputs)()
        return dict(zip(sequences, output.token_ids.tolist(), strict=False))

    def run_task(self, task: Task) -> str | None:
        return self.executor.run_task(task)

    def _pool(self, batch: SchedulerOutput) -> PendingPooling:
        step, size = self._buckets.for_step(batch)
        rows = [(self._no_slot, 0, 0, 0)] * StepLayout.of(step, size, self.capacity).rows
        for number, chunk in enumerate(batch.chunks):
            spans = chunk.sequence.request.pooling
            assert spans
            rows[number] = chunk.slot, chunk.start, chunk.end, spans.first_pooled
        packed = np.ascontiguousarray(np.array(rows, np.int32).T)
        return PendingPooling(self.executor.sample(SampleInput([], size, packed)), batch.chunks)

    def _set_up_slot(self, chunk: Chunk) -> SlotSetup:
        sequence = chunk.sequence
        self._settings[chunk.slot] = settings.settings_row(sequence.request, chunk.slot, self.vocab_size)
        own = self._settings[chunk.slot]
        self._needs_sampler[chunk.slot] = own["temperature"] or own["uses_history"]
        pages = [np.array([0] * run.first + [*run.pages], np.int32) for run in sequence.runs if chunk.start > 0]
        history = settings.history_row(sequence, self.vocab_size) if settings.uses_history(sequence.request) else ()
        return SlotSetup(chunk.slot, pages, [*history])

    def _tile_batches(self, tiles: Mapping[int, np.ndarray]) -> list[TileBatch]:
        waiting = list(tiles)
        batches = []
        while waiting:
            size = self._buckets.for_tiles(len(waiting))
            slots = waiting[:size]
            waiting = waiting[size:]
            pixels = np.stack([tiles[slot] for slot in slots], dtype=self._pixel_type)
            batches.append(TileBatch(pixels, np.array(slots, np.int32), np.zeros(2, np.int32)))
        return batches

    def _whole_image(self, image: PromptImage, slots: np.ndarray) -> TileBatch:
        padding = self._buckets.for_whole_image(len(slots)) - len(slots)
        pixels = np.stack([*image.tiles, *[np.zeros_like(image.tiles[0])] * padding])
        # The padding's slot is past the end, so its features are dropped.
        slots = np.pad(slots, (0, padding), constant_values=self.capacity.tile_slots)
        return TileBatch(pixels, slots, np.array(image.grid, np.int32))

    def _sampled_batch(self, decode_slots: np.ndarray, rows: list[Row], masks: Masks) -> LogitsBatch:
        packed = self._packed_rows(decode_slots, rows, keeps_tokens=True)
        slots = packed[1]
        wants_logprobs = any(chunk.sequence.request.params.logprobs is not None for chunk, _, _ in rows)
        if not (masks or np.count_nonzero(self._needs_sampler.take(slots))):
            return LogitsBatch(packed, wants_logprobs)
        chosen = self._settings.take(slots)
        positions = chosen["position"]
        positions[: len(decode_slots)] = self._inputs.next_positions(decode_slots)
        bitmasks = allowing_all(len(slots), self.vocab_size) if masks else None
        for number, (chunk, position, _) in enumerate(rows, len(decode_slots)):
            positions[number] = position + 1
            if draft_count := chunk.draft and chunk.draft_tokens_up_to(position):
                chosen["draft_count"][number] = draft_count
                chosen["draft_token"][number] = chunk.draft[draft_count - 1]
            if bitmasks is not None and (own := masks.get(chunk.sequence.request.id)):
                bitmasks[number] = own[draft_count or 0]
        return LogitsBatch(
            packed, wants_logprobs, settings=chosen.view(np.int32).reshape(len(slots), -1), masks=bitmasks
        )

    def _prompt_batch(self, rows: list[Row]) -> LogitsBatch:
        packed = self._packed_rows(_NO_SLOTS, rows, keeps_tokens=False)
        next_ids = [chunk.sequence.token_ids[at + 1] for chunk, at, _ in rows]
        return LogitsBatch(
            packed, wants_logprobs=True, token_ids=np.array(next_ids + [0] * (packed.shape[1] - len(rows)), np.int32)
        )

    def _packed_rows(self, decode_slots: np.ndarray, rows: list[Row], *, keeps_tokens: bool) -> np.ndarray:
        decodes = len(decode_slots)
        count = decodes + len(rows)
        packed = np.empty((3, self._buckets.for_rows(count)), np.int32)
        packed[:] = self._padding_row
        packed[0, :decodes] = self._token_indices[:decodes]
        packed[1, :decodes] = decode_slots
        if self.capacity.adapter_slots:
            packed[2, :decodes] = self._inputs.adapters(decode_slots)
        if rows:
            packed.T[decodes:count] = [
                (token_index, chunk.slot if keeps_tokens else self._no_slot, chunk.sequence.adapter_slot)
                for chunk, _, token_index in rows
            ]
        return packed


def logits_rows(batch: SchedulerOutput, masks: Masks) -> tuple[list[Row], list[Row]]:
    """Of the batch's chunks, the rows that sample a token, and those that give prompt logprobs."""
    sampled: list[Row] = []
    prompt: list[Row] = []
    end = len(batch.decodes)
    for chunk in batch.chunks:
        end += chunk.end - chunk.start
        if chunk.draft:
            positions = range(chunk.end - len(chunk.draft) - 1, chunk.end)
            if own := masks.get(chunk.sequence.request.id):
                positions = positions[: len(own)]
            sampled += [(chunk, position, end - chunk.end + position) for position in positions]
        elif chunk.samples:
            sampled.append((chunk, chunk.end - 1, end - 1))
        if chunk.logprob_positions:
            prompt += [(chunk, position, end - chunk.end + position) for position in chunk.logprob_positions]
    return sampled, prompt
