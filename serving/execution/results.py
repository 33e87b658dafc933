"""The results of a dispatched step, on their way back from the devices."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from meshserve.serving.execution.sampler import Scores
from meshserve.serving.messages import TokenScores
from meshserve.serving.scheduling.sequence import Sequence


class PendingRows:
    def __init__(
        self,
        sequences: list[Sequence],
        token_ids: jax.Array | np.ndarray,
        scores: Scores | None,
        top_counts: list[int | None],
    ) -> None:
        self._sequences, self._token_ids, self._scores, self._top_counts = sequences, token_ids, scores, top_counts
        # Started now, the copies do not queue behind the next step.
        for array in (token_ids, *(scores or ())):
            if isinstance(array, jax.Array):
                array.copy_to_host_async()

    def read(self) -> Iterator[tuple[Sequence, int, TokenScores | None]]:
        """Waits for the step."""
        token_ids = np.asarray(self._token_ids).tolist()
        columns = [np.asarray(array).tolist() for array in self._scores or ()]
        for row, (sequence, count) in enumerate(zip(self._sequences, self._top_counts, strict=True)):
            scores = None
            if count is not None:
                logprob, rank, top_ids, top_logprobs = (column[row] for column in columns)
                scores = TokenScores(token_ids[row], logprob, rank, top_ids[:count], top_logprobs[:count])
            yield sequence, token_ids[row], scores


class PendingStep(NamedTuple):
    # Something to wait for even in a step that gives no token, or a long prompt would be queued whole.
    finished: jax.Array
    prompt_rows: list[PendingRows]
    # None if every chunk ends partway through a prompt.
    sampled_rows: PendingRows | None
