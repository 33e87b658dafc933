"""The encoder cache: which image tiles have their features on the devices."""

from collections import OrderedDict
from dataclasses import dataclass, field

import numpy as np

from meshserve.serving.engine.scheduler.capacity import Capacity
from meshserve.serving.protocol.engine_messages import PromptImage

_Key = tuple[bytes, int]


@dataclass
class StepImages:
    """What one step needs of images. A tile is encoded by the first step that needs it."""

    # By slot, the pixels to encode before the step.
    tiles: dict[int, np.ndarray] = field(default_factory=dict)
    # The images to encode whole before the step, each with its tiles' slots.
    whole: list[tuple[PromptImage, np.ndarray]] = field(default_factory=list)
    # Indices among the step's tokens, and the rows of the feature table that stand there.
    features: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)
    used: set[_Key] = field(default_factory=set)


class TileCache:
    """Assigns tiles to slots of the feature table, which has a run of rows for each slot and then the separators."""

    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        # Least recently used first.
        self._slots: OrderedDict[_Key, int] = OrderedDict()

    def has_room(self, step: StepImages) -> bool:
        return len(step.used) + max(self._capacity.whole_image_tiles, 1) <= self._capacity.max_step_tiles

    def take(self, step: StepImages, images: tuple[PromptImage, ...], chunk: range, first_index: int) -> int:
        """Adds what these positions need to the step. Returns their end, or where the step ran out of tiles."""
        per_tile = self._capacity.tile_features
        end = chunk.stop
        for image in images:
            first, last = np.searchsorted(image.positions, (chunk.start, end))
            if first >= last:
                continue
            positions = image.positions[first:last]
            features = image.features[first:last]
            slots = np.zeros(len(image.tiles), np.int32)
            tiles, first_uses = np.unique(features // per_tile, return_index=True)
            for first_use, tile in sorted(zip(first_uses[tiles >= 0], tiles[tiles >= 0].tolist(), strict=True)):
                if (image.digest, tile) not in step.used and not self.has_room(step):
                    end = int(positions[first_use])
                    positions = positions[:first_use]
                    features = features[:first_use]
                    break
                if self._capacity.whole_image_tiles:
                    slots = self._slots_for_whole(step, image)
                    break
                slots[tile] = self._slot(step, image, tile)
            rows = slots[features.clip(0) // per_tile] * per_tile + features % per_tile
            rows = np.where(features < 0, self._capacity.tile_slots * per_tile + ~features, rows)
            step.features.append((first_index + positions - chunk.start, rows))
        return end

    def _slots_for_whole(self, step: StepImages, image: PromptImage) -> np.ndarray:
        """A slot for every tile. If any was missing, the whole image is encoded again."""
        slots = np.array([self._slot(step, image, tile) for tile in range(len(image.tiles))], np.int32)
        if step.tiles:
            step.tiles.clear()
            step.whole.append((image, slots))
        return slots

    def _slot(self, step: StepImages, image: PromptImage, tile: int) -> int:
        step.used.add(key := (image.digest, tile))
        if key not in self._slots:
            full = len(self._slots) == self._capacity.tile_slots
            self._slots[key] = self._slots.popitem(last=False)[1] if full else len(self._slots)
            step.tiles[self._slots[key]] = image.tiles[tile]
        self._slots.move_to_end(key)
        return self._slots[key]
