"""The host arrays that a speculation head's programs take."""

import numpy as np

from meshserve.serving.engine.scheduler.capacity import Capacity
from meshserve.serving.engine.scheduler.output import SchedulerOutput
from meshserve.serving.engine.scheduler.sequence import Sequence
from meshserve.serving.protocol.step_inputs import DraftInput


class HeadInputs:
    """Makes those arrays, and remembers where each sequence's tokens were in the last step."""

    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        # From a position in a sequence to its index among that step's tokens.
        self._offsets: dict[Sequence, int] = {}

    def next_token_ids(self, batch: SchedulerOutput) -> np.ndarray:
        """For each token of a step, the one that follows it, if that is known. Speculation has no fast-path decodes."""
        token_ids = np.zeros(self._capacity.max_step_tokens, np.int32)
        self._offsets = {}
        first = 0
        for chunk in batch.chunks:
            known = chunk.sequence.token_ids[chunk.start + 1 : chunk.end + 1]
            token_ids[first : first + len(known)] = known
            self._offsets[chunk.sequence] = first - chunk.start
            first += chunk.end - chunk.start
        return token_ids

    def has_state(self, sequence: Sequence) -> bool:
        return sequence in self._offsets

    def for_drafts(self, sequences: list[Sequence], size: int, settings: np.ndarray) -> DraftInput:
        """`settings` are those of every slot, and last those of a row that only pads."""
        capacity = self._capacity
        # Padding reads a state past the end, and writes to a page past the end.
        rows = np.full((capacity.draft_sizes[size], size), capacity.num_pages, np.int32)
        rows[0] = capacity.max_step_tokens
        chosen = settings.take([*(sequence.slot or 0 for sequence in sequences), *[-1] * (size - len(sequences))])
        for number, sequence in enumerate(sequences):
            last = sequence.computed - 1
            run = sequence.runs[capacity.full_group]
            pages = [run[(last + later) // capacity.page_size] for later in range(1, len(rows))]
            rows[:, number] = self._offsets[sequence] + last, *pages
            chosen["position"][number] = sequence.length
        return DraftInput(rows, chosen.view(np.int32).reshape(size, -1))
