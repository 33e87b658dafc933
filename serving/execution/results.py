"""The results of a dispatched step, on their way back from the devices."""

from collections.abc import Iterator
from typing import NamedTuple

from meshserve.serving.execution.executor import Pending
from meshserve.serving.execution.orders import Outcome
from meshserve.serving.messages import TokenScores
from meshserve.serving.scheduling.sequence import Sequence

_Result = tuple[Sequence, int, TokenScores | None]


class PendingStep(NamedTuple):
    wait: Pending
    # The owner of each row: in the batches of prompt positions, and in the last batch, whose tokens are chosen.
    scored: list[list[Sequence]]
    sampled: list[Sequence]

    def read(self) -> tuple[list[_Result], list[_Result]]:
        """Waits for the step. Gives the prompts' positions, and the sampled ones."""
        outcomes = self.wait()
        scored = [row for batch in zip(self.scored, outcomes, strict=False) for row in _rows(*batch, "prompt_logprobs")]
        return scored, [*_rows(self.sampled, outcomes[-1], "logprobs")] if self.sampled else []


def _rows(sequences: list[Sequence], outcome: Outcome, setting: str) -> Iterator[_Result]:
    token_ids, columns = outcome.token_ids.tolist(), [array.tolist() for array in outcome.scores]
    for row, sequence in enumerate(sequences):
        scores = None
        if (count := getattr(sequence.request.params, setting)) is not None:
            logprob, rank, top_ids, top_logprobs = (column[row] for column in columns)
            scores = TokenScores(token_ids[row], logprob, rank, top_ids[:count], top_logprobs[:count])
        yield sequence, token_ids[row], scores
