"""A step's metadata as one int32 array, because each transfer to a device has a fixed cost."""

import itertools
from typing import Any, NamedTuple

from meshserve.serving.engine.scheduler.capacity import Capacity

# Stands for a token that the previous step is still sampling.
ON_DEVICE = -1
# In place of a row of the feature table.
TEXT = -1


class StepFields(NamedTuple):
    """Views into a packed array, on the host or on the device."""

    token_ids: Any
    positions: Any
    token_slots: Any
    # For each group of layers in turn.
    token_pages: Any
    # For each token the slot of state that its row reads, and then the one that it writes. Empty without recurrence.
    state_slots: Any
    # M-RoPE's three offsets for each token in turn, or longrope's mark of a long sequence, or empty.
    rope_inputs: Any
    # Empty unless an image's tokens see each other, or an encoder's.
    lookaheads: Any
    # Empty but for an encoder.
    token_types: Any
    # Empty for a text model.
    feature_rows: Any
    # Empty without LoRA.
    adapters: Any
    row_slots: Any
    context_lens: Any
    query_starts: Any


class StepLayout(NamedTuple):
    """Where each field lies in a step's packed array."""

    tokens: int
    rows: int
    # These five count the numbers that each token has.
    groups: int
    state_slots: int
    rope_inputs: int
    lookaheads: int
    token_types: int
    has_images: bool
    has_adapters: bool

    @classmethod
    def of(cls, step: str, tokens: int, capacity: Capacity) -> "StepLayout":
        """A prefill step has a row for each chunk, and a decode step one for each token."""
        rows = tokens if step == "decode" else min(tokens, capacity.max_sequences)
        return cls(
            tokens,
            rows,
            groups=len(capacity.windows),
            state_slots=2 if capacity.state_slots else 0,
            rope_inputs=3 if capacity.has_mrope else min(capacity.short_context, 1),
            lookaheads=int(capacity.whole_image_tokens > 0 or capacity.whole_prompts),
            token_types=int(capacity.whole_prompts),
            has_images=capacity.tile_features > 0,
            has_adapters=capacity.adapter_slots > 0,
        )

    @property
    def size(self) -> int:
        return self._offsets[-1]

    def fields(self, packed: Any) -> StepFields:
        return StepFields(*(packed[start:end] for start, end in itertools.pairwise(self._offsets)))

    @property
    def _offsets(self) -> list[int]:
        by_model = self.groups, self.state_slots, self.rope_inputs, self.lookaheads, self.token_types
        sizes = [self.tokens * count for count in (1, 1, 1, *by_model, self.has_images, self.has_adapters)]
        sizes += [self.rows, self.rows, self.rows + 1]
        return [0, *itertools.accumulate(sizes)]
