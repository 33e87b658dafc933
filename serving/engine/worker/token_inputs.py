"""The inputs that only some models have for each token: slots of state, rope's positions, lookaheads and types."""

import numpy as np

from meshserve.serving.engine.scheduler.capacity import Capacity
from meshserve.serving.engine.scheduler.output import Chunk, StateAccess
from meshserve.serving.protocol.engine_messages import PromptImage


def further_inputs(chunk: Chunk, capacity: Capacity) -> np.ndarray:
    """A column for each of the chunk's tokens, with the rows in the order of `StepFields`."""
    positions = np.arange(chunk.start, chunk.end)
    images = chunk.sequence.request.images
    rows = []
    if chunk.states:
        rows += _state_slots(chunk.states, positions, no_slot=capacity.state_slots)
    if capacity.has_mrope:
        rows += list(mrope_offsets(images, positions))
    elif capacity.short_context:
        rows.append(np.full_like(positions, chunk.sequence.is_long))
    if capacity.whole_image_tokens:
        rows.append(_lookaheads(images, positions))
    if capacity.whole_prompts and (spans := chunk.sequence.request.pooling):
        rows += [chunk.end - 1 - positions, positions >= spans.second_type]
    return np.array(rows, np.int32)


def _state_slots(access: StateAccess, positions: np.ndarray, no_slot: int) -> list[np.ndarray]:
    writes = np.full_like(positions, no_slot)
    for length, slot in access.writes.items():
        writes[length - 1 - positions[0]] = slot
    return [np.full_like(positions, no_slot if access.read is None else access.read), writes]


def mrope_offsets(images: tuple[PromptImage, ...], positions: np.ndarray) -> np.ndarray:
    """From each position to its time, row and column. An image has one time, and text resumes past its side."""
    offsets = np.zeros((3, len(positions)), np.int64)
    for image in images:
        assert image.grid
        rows, columns = image.grid
        index = positions - image.positions[0]
        within = np.stack([np.zeros_like(index), *divmod(index, columns)]) - index
        offsets += np.select([index >= rows * columns, index >= 0], [max(rows, columns) - rows * columns, within])
    return offsets


def _lookaheads(images: tuple[PromptImage, ...], positions: np.ndarray) -> np.ndarray:
    lookaheads = np.zeros_like(positions)
    for image in images:
        lookaheads += np.where(positions >= image.positions[0], image.positions[-1] - positions, 0).clip(0)
    return lookaheads
